//! What matters here of a pod: where it is or could be, and what it requests.

use std::{collections::BTreeMap, iter::Sum, ops::Add};

use k8s_openapi::{
    api::core::v1::{Container, NodeSelectorRequirement, Pod, PodSpec, Taint, Toleration},
    apimachinery::pkg::api::resource::Quantity,
};
use pbs_syntax::NodeName;

use super::templates::Machine;

/// On a ballast pod, the node that it is for.
pub const NODE_ANNOTATION: &str = "kube-pbs.io/node";

/// CPU and memory as Kubernetes counts them: a core with two threads is 2000 millicpus.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Requests {
    pub millicpus: u64,
    pub bytes: u64,
}

impl Requests {
    pub fn of(list: Option<&BTreeMap<String, Quantity>>) -> Self {
        let read = |name| {
            list.and_then(|list| list.get(name))
                .and_then(|quantity| number(&quantity.0))
                .unwrap_or(0.0)
        };
        Self {
            millicpus: (read("cpu") * 1000.0).round() as u64,
            bytes: read("memory").ceil() as u64,
        }
    }

    pub fn less(self, other: Self) -> Self {
        Self {
            millicpus: self.millicpus.saturating_sub(other.millicpus),
            bytes: self.bytes.saturating_sub(other.bytes),
        }
    }

    pub fn covers(self, other: Self) -> bool {
        other.less(self) == Self::default()
    }

    pub fn max(self, other: Self) -> Self {
        self + other.less(self)
    }
}

impl Add for Requests {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            millicpus: self.millicpus.saturating_add(other.millicpus),
            bytes: self.bytes.saturating_add(other.bytes),
        }
    }
}

impl Sum for Requests {
    fn sum<I: Iterator<Item = Self>>(items: I) -> Self {
        items.fold(Self::default(), Add::add)
    }
}

fn number(quantity: &str) -> Option<f64> {
    let binary = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]
        .into_iter()
        .zip((1..).map(|power| 1024f64.powi(power)));
    let decimal = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]
        .into_iter()
        .zip((-3..).map(|power| 1000f64.powi(power)));
    binary.chain(decimal).find_map(|(suffix, factor)| {
        Some(quantity.strip_suffix(suffix)?.parse::<f64>().ok()? * factor)
    })
}

#[derive(Debug, Clone, PartialEq)]
pub struct PodFacts {
    pub uid: String,
    pub requests: Requests,
    pub place: Place,
    pub is_running: bool,
    pub is_leaving: bool,
    /// The node in its annotation, which means something only in the operator's namespace.
    pub ballast_for: Option<NodeName>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Place {
    On(NodeName),
    /// kube-scheduler has not tried it yet.
    Untried,
    /// kube-scheduler found no node, and for at least one the cause was CPU or memory.
    WaitsForRoom(Box<PodSpec>),
    Unschedulable,
    /// It has ended, and its requests count no more.
    Nowhere,
}

impl From<Pod> for PodFacts {
    fn from(pod: Pod) -> Self {
        let (spec, status) = (pod.spec.unwrap_or_default(), pod.status.unwrap_or_default());
        let refusal = status
            .conditions
            .iter()
            .flatten()
            .find(|condition| condition.reason.as_deref() == Some("Unschedulable"));
        let lacks_room = |message: &String| {
            message.contains("Insufficient cpu") || message.contains("Insufficient memory")
        };
        let requests = requests_of(&spec);
        let place = match (&spec.node_name, refusal) {
            _ if matches!(status.phase.as_deref(), Some("Succeeded" | "Failed")) => Place::Nowhere,
            (Some(node), _) => Place::On(node.as_str().into()),
            (None, None) => Place::Untried,
            (None, Some(refusal)) if refusal.message.as_ref().is_some_and(lacks_room) => {
                let PodSpec { node_selector, affinity, tolerations, .. } = spec;
                Place::WaitsForRoom(Box::new(PodSpec {
                    node_selector,
                    affinity,
                    tolerations,
                    ..PodSpec::default()
                }))
            }
            (None, Some(_)) => Place::Unschedulable,
        };
        Self {
            uid: pod.metadata.uid.unwrap_or_default(),
            requests,
            place,
            is_running: status.phase.as_deref() == Some("Running"),
            is_leaving: pod.metadata.deletion_timestamp.is_some(),
            ballast_for: pod
                .metadata
                .annotations
                .unwrap_or_default()
                .get(NODE_ANNOTATION)
                .map(|node| node.as_str().into()),
        }
    }
}

/// As kube-scheduler adds them up. A slip here costs only time, since it has the last word.
fn requests_of(spec: &PodSpec) -> Requests {
    let of = |container: &Container| {
        Requests::of(container.resources.as_ref().and_then(|resources| resources.requests.as_ref()))
    };
    let (mut sidecars, mut while_starting) = (Requests::default(), Requests::default());
    for container in spec.init_containers.iter().flatten() {
        while_starting = while_starting.max(sidecars + of(container));
        if container.restart_policy.as_deref() == Some("Always") {
            sidecars = sidecars + of(container);
        }
    }
    let whole_pod =
        Requests::of(spec.resources.as_ref().and_then(|resources| resources.requests.as_ref()));
    (sidecars + spec.containers.iter().map(of).sum()).max(while_starting).max(whole_pod)
        + Requests::of(spec.overhead.as_ref())
}

/// Whether the pod's node selector, required node affinity and tolerations allow this node.
pub fn could_run_on(spec: &PodSpec, name: &NodeName, machine: &Machine) -> bool {
    let affinity = spec.affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());
    let required = affinity
        .and_then(|affinity| affinity.required_during_scheduling_ignored_during_execution.as_ref());
    let is_wanted = required.is_none_or(|required| {
        required.node_selector_terms.iter().any(|term| {
            term.match_expressions
                .iter()
                .flatten()
                .all(|rule| is_met(rule, machine.labels.get(&rule.key).map(String::as_str)))
                && term.match_fields.iter().flatten().all(|rule| is_met(rule, Some(name.as_str())))
        })
    });
    let is_selected = spec
        .node_selector
        .iter()
        .flatten()
        .all(|(key, value)| machine.labels.get(key) == Some(value));
    let is_tolerated = |taint: &Taint| {
        spec.tolerations.iter().flatten().any(|toleration| tolerates(toleration, taint))
    };
    is_wanted && is_selected && machine.taints.iter().all(is_tolerated)
}

fn is_met(rule: &NodeSelectorRequirement, value: Option<&str>) -> bool {
    let mut values = rule.values.iter().flatten().map(String::as_str);
    let numbers =
        || Some((value?.parse::<i64>().ok()?, rule.values.as_ref()?.first()?.parse::<i64>().ok()?));
    match rule.operator.as_str() {
        "In" => values.any(|listed| Some(listed) == value),
        "NotIn" => values.all(|listed| Some(listed) != value),
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => numbers().is_some_and(|(own, bound)| own > bound),
        _ => numbers().is_some_and(|(own, bound)| own < bound),
    }
}

fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    let allows = |field: &Option<String>, value: &str| {
        field.as_ref().is_none_or(|field| field.is_empty() || field == value)
    };
    let has_value = toleration.value.as_deref().unwrap_or_default()
        == taint.value.as_deref().unwrap_or_default();
    allows(&toleration.key, &taint.key)
        && allows(&toleration.effect, &taint.effect)
        && (toleration.operator.as_deref() == Some("Exists") || has_value)
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn sidecars_add_up_and_init_containers_count_alone() {
        let container = |cpu: &str, memory: &str| json!({"name": "c", "resources": {"requests": {"cpu": cpu, "memory": memory}}});
        let mut sidecar = container("100m", "1e6");
        sidecar["restartPolicy"] = json!("Always");
        let spec = json!({"initContainers": [sidecar, container("2", "1M")], "containers": [container("0.5", "1Gi"), container("1", "1Gi")]});
        assert_eq!(
            requests_of(&from_value(spec).unwrap()),
            Requests { millicpus: 2100, bytes: (2 << 30) + 1_000_000 }
        );
    }

    #[test]
    fn a_pod_claims_only_nodes_that_it_could_run_on() {
        let taints =
            from_value(json!([{"key": "gpu", "value": "yes", "effect": "NoSchedule"}])).unwrap();
        let machine =
            Machine { labels: [("rack".into(), "7".into())].into(), taints, ..Machine::default() };
        let could = |mut spec: serde_json::Value, tolerations| {
            (spec["containers"], spec["tolerations"]) = (json!([]), tolerations);
            could_run_on(&from_value(spec).unwrap(), &"n1".into(), &machine)
        };
        let racks = |operator| {
            let terms = json!([{"matchExpressions": [{"key": "rack", "operator": operator, "values": ["5"]}]}]);
            json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}})
        };
        let any = || json!([{"operator": "Exists"}]);
        assert!(
            could(racks("Gt"), any()) && could(json!({}), json!([{"key": "gpu", "value": "yes"}]))
        );
        assert!(
            !could(racks("In"), any()) && !could(json!({"nodeSelector": {"rack": "8"}}), any())
        );
        assert!(!could(json!({}), json!([{"key": "gpu", "value": "no"}])));
    }
}
