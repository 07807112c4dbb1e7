//! The admission policy, and the tokens of nodes.

use std::fs;

use pbs_protocol::{
    CALLER_HEADER, Everything, GRPC_PORT, OPERATOR_NAME, agents_client::AgentsClient,
    commands_client::CommandsClient,
};
use serde_json::json;
use tonic::{
    Code, Request,
    transport::{Certificate, ClientTlsConfig, Endpoint},
};

use crate::harness::{Sandbox, assert_has};

#[test]
fn nobody_runs_as_a_user_without_a_grant() {
    let pbs = Sandbox::start();
    pbs.patch("pbsqueue/batch", json!({"started": false}));
    pbs.sh("kubectl create rolebinding ann --clusterrole=cluster-admin --user=ann");
    pbs.until("kubectl auth can-i create pbsjobs --as ann", "yes");
    pbs.manifest("guest", json!({"script": "true"}));
    pbs.refuses("kubectl --as ann apply -f guest.json", 1, "may not act as the Unix user guest");

    let grant = json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": {"name": "as-ann"},
        "rules": [{"apiGroups": ["kube-pbs.io"], "resources": ["unixusers"], "resourceNames": ["ann"], "verbs": ["use"]}]});
    pbs.sh(&format!("echo '{grant}' | kubectl apply -f -; kubectl create clusterrolebinding as-ann --clusterrole=as-ann --user=ann"));
    pbs.manifest("own", json!({"script": "true", "user": "ann"}));
    pbs.until("kubectl --as ann apply -f own.json", "created");

    pbs.apply("bobs", json!({"script": "true", "user": "bob"}));
    pbs.manifest("root", json!({"script": "true", "user": "root"}));
    for (command, words) in [
        ("apply -f root.json", "may not act as the Unix user root"),
        (
            r#"patch pbsjob bobs --type=merge -p '{"spec": {"script": "id"}}'"#,
            "may not act as the Unix user bob",
        ),
        ("delete pbsjob bobs", "may not act as the Unix user bob"),
        (
            r#"patch pbsjob own --type=merge -p '{"spec": {"user": "bob"}}'"#,
            "user cannot be changed",
        ),
        (
            r#"patch pbsjob own --subresource=status --type=merge -p '{"status": {"id": "7.pbs"}}'"#,
            "only the kube-pbs operator may write status",
        ),
        ("annotate pbsjob own kube-pbs.io/submission={}", "may give a job its number"),
        ("annotate pbsjob own kube-pbs.io/vouch=x", "only a manager"),
    ] {
        pbs.refuses(&format!("kubectl --as ann {command}"), 1, words);
    }
    pbs.sh("kubectl --as ann delete pbsjob own");
}

#[test]
fn a_job_that_the_policy_did_not_see_is_held_for_a_manager() {
    let pbs = Sandbox::start();
    let actions = |action| {
        format!(
            r#"kubectl patch validatingadmissionpolicybinding kube-pbs --type=merge -p '{{"spec": {{"validationActions": ["{action}"]}}}}'"#
        )
    };
    pbs.sh(&format!("{}; kubectl wait --for=condition=Stalled pbsserver/pbs", actions("Audit")));
    pbs.refuses("echo true | qsub", 198, "admission policy");
    pbs.apply("unchecked", json!({"script": "true"}));
    pbs.await_phase("unchecked", "Held");
    let forge = r#"kubectl patch pbsjob unchecked --subresource=status --type=merge -p '{"status": {"queue": "batch", "comment": "forged"}}'"#;
    pbs.until(forge, "patched");
    pbs.restart("operator");

    pbs.sh("kubectl delete -f $REPO/crds/policy.yaml; kubectl apply -f $REPO/crds/");
    let comment =
        pbs.until("kubectl get pbsjob unchecked -o jsonpath={.status.comment}", "kubectl annotate");
    pbs.sh(comment.split_once("with: ").unwrap().1);
    pbs.await_phase("unchecked", "Succeeded");
}

#[tokio::test]
async fn the_operator_takes_a_node_only_from_a_token_bound_to_it() {
    let pbs = Sandbox::start();
    let address = pbs
        .sh("tr '\\0' '\\n' < /proc/$(cat $KUBE_PBS_SANDBOX/private/n1.pid)/cmdline | grep ^127");
    let url = format!("https://{address}:{GRPC_PORT}");
    let authority = Certificate::from_pem(fs::read(pbs.root().join("private/ca.crt")).unwrap());
    let tls = ClientTlsConfig::new().ca_certificate(authority).domain_name(OPERATOR_NAME);
    let channel = Endpoint::from_shared(url.clone())
        .unwrap()
        .tls_config(tls)
        .unwrap()
        .connect()
        .await
        .unwrap();
    let ask = async |channel, token: &str| {
        let mut request = Request::new(Everything {});
        request.metadata_mut().insert("authorization", format!("Bearer {token}").parse().unwrap());
        request.metadata_mut().insert(CALLER_HEADER, "0:root".parse().unwrap());
        CommandsClient::new(channel)
            .queues(request)
            .await?
            .into_inner()
            .message()
            .await
            .map(Option::unwrap)
    };

    let mint = |account: &str, options: &str| {
        pbs.sh(&format!("kubectl create token -n kube-pbs {account} {options}"))
    };
    let bound = |node| format!("--bound-object-kind=Node --bound-object-name={node}");
    let audience = format!("--audience={OPERATOR_NAME}");
    for token in [
        "nonsense".to_owned(),
        mint("kube-pbs-agent", &audience),
        mint("kube-pbs-agent", &bound("n1")),
        mint("kube-pbs-operator", &format!("{audience} {}", bound("n1"))),
    ] {
        assert_eq!(ask(channel.clone(), &token).await.unwrap_err().code(), Code::Unauthenticated);
    }
    let [first, second] =
        ["n1", "n2"].map(|node| mint("kube-pbs-agent", &format!("{audience} {}", bound(node))));
    assert_eq!(ask(channel.clone(), &first).await.unwrap().unwrap().name, "batch");
    assert_has(
        &ask(channel, &second).await.unwrap().unwrap_err().detail,
        "n2 is not a submit host",
    );
    let plain = Endpoint::from_shared(url.replace("https", "http")).unwrap().connect_lazy();
    assert!(ask(plain, &first).await.is_err(), "the operator answered without TLS");

    // The socket lends the node's token to users, so it must not lead to the agents' stream.
    let socket =
        Endpoint::from_shared(format!("unix://{}", pbs.root().join("n1/agent.sock").display()))
            .unwrap()
            .connect()
            .await
            .unwrap();
    let attached = AgentsClient::new(socket).attach(tokio_stream::empty()).await;
    assert_eq!(attached.unwrap_err().code(), Code::PermissionDenied);
    assert_eq!(
        pbs.attempt(
            "kubectl auth can-i list pbsjobs --as system:serviceaccount:kube-pbs:kube-pbs-agent"
        )
        .stdout,
        "no"
    );
}
