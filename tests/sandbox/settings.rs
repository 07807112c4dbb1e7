//! What administrators set: templates, access lists, the chart's values, and all of it from Git.

use serde_json::json;

use crate::harness::{Sandbox, UNTIL_GATE, assert_has};

#[test]
fn templates_decide_which_nodes_join_and_what_they_offer() {
    let pbs = Sandbox::start();
    let template = json!({"name": "fast", "selector": {"matchLabels": {"rack": "a"}}, "properties": ["ib"], "reservedCores": 1, "reservedMemory": "1Gi"});
    pbs.patch("pbsserver/pbs", json!({"nodeTemplates": [template]}));
    pbs.await_status("pbsnode/n2", "state", "offline");
    let job = pbs.qsub("-l nodes=1:ppn=3:ib", UNTIL_GATE);
    pbs.sh("kubectl label node n2 rack=a");
    assert_has(&pbs.await_state(&job, 'R'), "exec_host = n2/1-3");
    assert_eq!(pbs.await_status("pbsnode/n2", "template", "fast")["properties"], json!(["ib"]));

    pbs.sh("kubectl cordon n2");
    pbs.until("pbsnodes -l", "n2                   offline");
    let waiting = pbs.qsub("", "true");
    pbs.open_gate();
    assert_has(&pbs.await_state(&job, 'C'), "exit_status = 0");
    assert_has(&pbs.await_state(&waiting, 'Q'), "down or offline");

    pbs.patch("pbsnode/n2", json!({"np": 4}));
    pbs.sh("kubectl uncordon n2");
    assert_has(&pbs.sh("pbsnodes n2"), "np is 4 and the machine has 3 slots");
    pbs.await_state(&waiting, 'Q');
    pbs.patch("pbsnode/n2", json!({"np": 2}));
    pbs.await_state(&waiting, 'C');

    let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n3", "labels": {"rack": "a"}}});
    pbs.sh(&format!("echo '{node}' | kubectl create -f -"));
    pbs.await_status("pbsnode/n3", "state", "preparing");
}

#[test]
fn access_lists_keep_users_out_of_queues() {
    let pbs = Sandbox::start();
    let (me, group) = (pbs.sh("id -un"), pbs.sh("id -gn"));
    pbs.write("job", "true");
    for (object, list, words) in [
        ("pbsserver/pbs", json!({"aclUsers": ["someone-else"]}), "server's aclUsers"),
        ("pbsqueue/batch", json!({"aclUsers": [format!("-{me}")]}), "user ACL rejected"),
        ("pbsqueue/batch", json!({"aclHosts": ["n2"]}), "host ACL rejected"),
    ] {
        pbs.patch(object, list);
        pbs.refuses("qsub job", 159, words);
        pbs.patch(
            object,
            if object == "pbsserver/pbs" {
                json!({"aclUsers": null})
            } else {
                json!({"aclUsers": null, "aclHosts": null})
            },
        );
    }
    pbs.patch(
        "pbsqueue/batch",
        json!({"aclUsers": [me], "aclHosts": ["n1"], "aclGroups": ["no-such-group"]}),
    );
    assert_has(&pbs.await_state(&pbs.qsub("", "true"), 'C'), "group ACL rejected");
    pbs.apply("guest", json!({"script": "true"}));
    assert_has(
        pbs.await_phase("guest", "Failed")["comment"].as_str().unwrap(),
        "user guest, queue batch",
    );
    pbs.patch("pbsqueue/batch", json!({"aclGroups": ["no-such-group", group]}));
    pbs.refuses("echo 'echo oops >&2; exit 6' | qsub -W block=true -S /bin/sh", 6, "");
}

#[test]
fn applying_again_changes_nothing_and_a_deleted_queue_loses_no_job() {
    let pbs = Sandbox::start();
    let apply =
        "kubectl apply -k $REPO/examples/gitops; kubectl apply -f $REPO/examples/hello.yaml";
    pbs.sh(apply);
    pbs.await_phase("hello", "Succeeded");
    pbs.await_status("pbsnode/n1", "np", 2);
    let versions = "kubectl get pbs -o jsonpath='{.items[*].metadata.generation}'; kubectl get pbsjob hello -o jsonpath={.metadata.resourceVersion}";
    let before = pbs.sh(versions);
    pbs.restart("operator");
    pbs.until("pbsnodes -l free | wc -l", "2");
    assert_eq!(pbs.sh(apply).lines().find(|line| !line.ends_with("unchanged")), None);
    assert_eq!(pbs.sh(versions), before);

    pbs.apply(
        "running",
        json!({"script": UNTIL_GATE, "queue": "debug", "resources": {"nodes": "2:ppn=2"}}),
    );
    pbs.await_phase("running", "Running");
    pbs.apply("queued", json!({"script": "true", "queue": "debug", "resources": {"nodes": 2}}));
    pbs.await_status("pbsjob/queued", "reason", "Resources");
    pbs.sh("kubectl delete pbsqueue debug");
    pbs.await_status("pbsjob/queued", "reason", "NoQueue");
    pbs.open_gate();
    pbs.await_phase("running", "Succeeded");
    pbs.sh(apply);
    pbs.await_phase("queued", "Succeeded");
}

#[test]
fn the_chart_renders_the_same_every_time_and_checks_its_values() {
    let pbs = Sandbox::start();
    let render = "helm template kube-pbs $REPO/charts/kube-pbs --namespace kube-pbs";
    pbs.sh("helm lint --strict $REPO/charts/kube-pbs");
    assert_eq!(pbs.sh(render), pbs.sh(render));
    assert_has(&pbs.sh(render), &format!("localhost/kube-pbs:{}", env!("CARGO_PKG_VERSION")));
    assert!(
        !pbs.sh(&format!("{render} --set server=null,queues.batch=null")).contains("kind: Pbs")
    );
    pbs.refuses(&format!("{render} --set agent.statedir=/x"), 1, "statedir");
    let grant = json!([{"name": "a", "subjects": [{"kind": "User", "name": "ann"}], "namespaces": ["kube-pbs"]}]);
    pbs.refuses(&format!("{render} --set-json 'access={grant}'"), 1, "holds everyone's qsub jobs");
}
