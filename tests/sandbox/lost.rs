//! Nodes that stop answering, and a store that has gone back.

use serde_json::json;

use crate::{
    control::noted,
    harness::{Sandbox, assert_has, await_gone, is_alive},
};

#[test]
fn a_job_on_a_silent_node_runs_again_only_on_someones_word() {
    let pbs = Sandbox::start();
    pbs.patch("pbsnode/n1", json!({"offline": true}));
    let names = ["deleted", "forced", "declared", "fragile"];
    let [deleted, forced, declared, fragile] =
        names.map(|name| pbs.qsub(if name == "fragile" { "-r n" } else { "" }, &noted(name)));
    let pids = names.map(|name| pbs.await_file(&format!("{name}.starts")));
    pbs.patch("pbsnode/n1", json!({"offline": false}));
    pbs.take_down("n2");
    pbs.until(&format!("qstat -f -1 {declared}"), "n2 is down");

    pbs.refuses(&format!("qdel {deleted}"), 0, "have not confirmed it: n2");
    assert_has(&pbs.await_state(&deleted, 'C'), "not confirmed by n2");
    pbs.refuses(&format!("qrerun {forced}"), 224, "use qrerun -f");
    pbs.sh(&format!("qrerun -f {forced}"));
    pbs.until("wc -l < forced.starts", "2");
    pbs.await_state(&declared, 'R');
    assert_eq!(pbs.read("declared.starts"), pids[2]);

    pbs.sh("kubectl taint node n2 node.kubernetes.io/out-of-service=nodeshutdown:NoExecute");
    pbs.until("wc -l < declared.starts", "2");
    assert_has(&pbs.await_state(&fragile, 'C'), "n2 was declared out of service");

    assert!(pids.iter().all(|pid| is_alive(pid)));
    pbs.sh("kubectl taint node n2 node.kubernetes.io/out-of-service-");
    pbs.bring_back("n2");
    pids.iter().for_each(|pid| await_gone(pid));
    pbs.await_state(&pbs.qsub("-l nodes=n2:ppn=4", "true"), 'C');

    pbs.patch("pbsserver/pbs", json!({"requeueAfterSilence": 1}));
    pbs.take_down("n1");
    pbs.until("wc -l < declared.starts", "3");
    pbs.bring_back("n1");
}

#[test]
fn nothing_starts_or_ends_after_the_ledger_has_gone_back_until_a_manager_confirms() {
    let pbs = Sandbox::start();
    let ledger = "configmap kube-pbs-ledger --namespace kube-pbs";
    pbs.apply("first", json!({"script": "true"}));
    pbs.await_phase("first", "Succeeded");
    let backup = pbs.sh(&format!("kubectl get {ledger} -o jsonpath={{.data}}"));
    for name in ["known", "unknown"] {
        pbs.apply(name, json!({"script": format!("cd $PBS_O_WORKDIR; {}", noted(name)), "resources": {"nodes": "1:ppn=4"}}));
    }
    pbs.apply("waiting", json!({"script": "true"}));
    let waiting = pbs.await_phase("waiting", "Queued")["id"].as_str().unwrap().to_owned();
    let [_, unknown] = ["known.starts", "unknown.starts"].map(|file| pbs.await_file(file));
    let mark = serde_json::from_str::<serde_json::Value>(&backup).unwrap()["mark"]
        .as_str()
        .unwrap_or("0")
        .to_owned();
    pbs.until(
        &format!("cat $KUBE_PBS_SANDBOX/n?/milestone 2>/dev/null | grep -vc '\"mark\":{mark},'"),
        "2",
    );

    pbs.take_down("operator");
    pbs.sh(&format!("kubectl delete pbsjob unknown; kubectl patch {ledger} --type=json -p '[{{\"op\": \"replace\", \"path\": \"/data\", \"value\": {backup}}}]'"));
    pbs.bring_back("operator");
    let notice = pbs.until(
        "kubectl get pbsserver pbs -o jsonpath={.status.conditions[0].message}",
        "restore from a backup",
    );
    assert!(is_alive(&unknown));

    pbs.sh(notice.rsplit_once("runs: ").unwrap().1);
    assert_has(&pbs.await_state(&waiting, 'H'), "Hold_Types = s");
    pbs.until("pbsnodes -l job-exclusive | grep -vc down", "2");
    assert!(is_alive(&unknown));
    pbs.sh(&format!("kubectl annotate pbsserver pbs kube-pbs.io/restored-; qrls -h s {waiting}"));
    await_gone(&unknown);
    pbs.await_phase("waiting", "Succeeded");
    pbs.open_gate();
    assert_eq!(pbs.await_phase("known", "Succeeded")["attempts"], 1);
}
