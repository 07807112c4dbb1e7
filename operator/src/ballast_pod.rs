//! What a ballast pod looks like.

use k8s_openapi::api::core::v1::Pod;
use pbs_syntax::NodeName;
use serde_json::json;

use crate::state::{NODE_ANNOTATION, Requests};

/// The name of its service account and its priority class, which the chart provides.
const BALLAST: &str = "kube-pbs-ballast";

pub fn ballast_pod(
    name: &str,
    node: &NodeName,
    node_uid: &str,
    requests: Requests,
    image: &str,
) -> serde_json::Result<Pod> {
    let amounts = [("cpu", requests.millicpus, "m"), ("memory", requests.bytes, "")]
        .into_iter()
        .filter(|(_, amount, _)| *amount > 0);
    let amounts: serde_json::Map<_, _> = amounts
        .map(|(resource, amount, unit)| (resource.to_owned(), json!(format!("{amount}{unit}"))))
        .collect();
    let on_node =
        json!([{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}]);
    serde_json::from_value(json!({
        "metadata": {
            "name": name,
            "labels": {"app.kubernetes.io/name": "kube-pbs", "app.kubernetes.io/component": "ballast"},
            "annotations": {NODE_ANNOTATION: node},
            // Without a controller, `kubectl drain` would ask for --force instead of waiting.
            "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": node, "uid": node_uid, "controller": true}],
        },
        "spec": {
            // kube-scheduler places it, and so is the one judge of what fits.
            "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": on_node}}},
            "tolerations": [{"operator": "Exists"}],
            "priorityClassName": BALLAST,
            "serviceAccountName": BALLAST,
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            // It opens no socket, and so need not wait for an address or use one up.
            "hostNetwork": true,
            "terminationGracePeriodSeconds": 1,
            "containers": [{
                "name": "ballast",
                "image": image,
                "imagePullPolicy": "IfNotPresent",
                // Equal, so that the static CPU manager grants it cores.
                "resources": {"requests": amounts, "limits": amounts},
                "securityContext": {
                    "runAsUser": 65532,
                    "allowPrivilegeEscalation": false,
                    "readOnlyRootFilesystem": true,
                    "capabilities": {"drop": ["ALL"]},
                },
            }],
        },
    }))
}
