//! Jobs through `kubectl`.

use serde_json::json;

use crate::harness::{Sandbox, UNTIL_GATE, assert_has};

#[test]
fn a_manifest_ends_with_its_scripts_result() {
    let pbs = Sandbox::start();
    pbs.sh("kubectl apply -f $REPO/examples/hello.yaml && kubectl wait --for=condition=Ready pbsjob/hello");
    assert_eq!(pbs.await_phase("hello", "Succeeded")["exitStatus"], 0);
    assert_eq!(pbs.sh("kube-pbs logs hello"), "Hello from job 1.pbs on n1");
    assert_has(&pbs.sh("kubectl apply -f $REPO/examples/hello.yaml"), "unchanged");
    assert_has(
        &pbs.sh("kubectl get pbsjobs").split_whitespace().collect::<Vec<_>>().join(" "),
        "hello 1.pbs batch Succeeded Completed 0",
    );
    assert_has(&pbs.sh("kubectl explain pbsjob.spec.array"), "$PBS_ARRAYID");

    pbs.apply("broken", json!({"script": "echo oops >&2; exit 7"}));
    pbs.sh("kubectl wait --for=condition=Stalled pbsjob/broken");
    assert_eq!(pbs.await_phase("broken", "Failed")["exitStatus"], 7);
    assert_eq!(pbs.attempt("kube-pbs logs broken").stderr, "oops");
    pbs.until("kubectl events --for pbsjob/broken", "exited with status 7");

    assert_ne!(pbs.sh("ls $KUBE_PBS_SANDBOX/n1/output"), "");
    pbs.sh("kubectl delete pbsjobs --all");
    pbs.until("echo \"[$(ls $KUBE_PBS_SANDBOX/n1/output)]\"", "[]");
}

#[test]
fn fields_beat_directives_and_values_are_read_as_written() {
    let pbs = Sandbox::start();
    let script = "\u{feff}#!/bin/sh\r\n#PBS -N old -l nodes=1:ppn=4,walltime=5,qos=high -j oe\r\necho $PBS_JOBNAME $PBS_NP $PBS_WALLTIME $N\r\n";
    let resources = json!({"nodes": 2, "walltime": 3600, "mem": "1Gi"});
    pbs.apply(
        "mixed",
        json!({"script": script, "jobName": "né w", "resources": resources, "env": {"N": 5}}),
    );
    let status = pbs.await_phase("mixed", "Succeeded");
    assert_eq!(pbs.read("né w.o1"), "né w 2 3600 5");
    assert_eq!(status["warnings"], json!(["resource qos=high is stored but has no effect"]));

    pbs.apply("direct", json!({"command": ["printf", "%s|", "a b", "$HOME;"]}));
    pbs.await_phase("direct", "Succeeded");
    assert_eq!(pbs.sh("kube-pbs logs direct"), "a b|$HOME;|");
}

#[test]
fn a_bad_manifest_fails_alone_and_says_why() {
    let pbs = Sandbox::start();
    for (spec, words) in [
        (json!({}), "either a script or a command"),
        (
            json!({"script": "true", "resources": {"walltime": "1h"}}),
            "walltime must be written like",
        ),
        (json!({"script": "true", "resources": {"mem": "4qb"}}), "mem must be written like"),
        (json!({"script": "true", "priority": 5000}), "spec.priority"),
    ] {
        pbs.manifest("refused", spec);
        pbs.refuses("kubectl apply -f refused.json", 1, words);
    }
    for (name, spec, words) in [
        ("typo", json!({"script": "#PBS -l waltime=60\ntrue"}), "write walltime=60"),
        ("terminal", json!({"script": "#PBS -I\ntrue"}), "use qsub -I"),
        ("range", json!({"script": "true", "array": "9-1"}), "\"9-1\" is not a range"),
        (
            "user",
            json!({"script": "true", "user": "no-such-user", "resources": {"nodes": 2}}),
            "no user no-such-user on n",
        ),
        ("output", json!({"script": "true", "workDir": "/no/such"}), "/no/such"),
        ("start", json!({"script": "true", "initDir": "/no/where"}), "/no/where"),
        ("program", json!({"command": ["no-such-program"]}), "no-such-program"),
    ] {
        pbs.apply(name, spec);
        assert_has(pbs.await_phase(name, "Failed")["comment"].as_str().unwrap(), words);
    }
    pbs.apply("good", json!({"script": "true"}));
    pbs.await_phase("good", "Succeeded");
    pbs.await_idle();
}

#[test]
fn manifests_may_be_applied_in_any_order_and_edited_until_they_start() {
    let pbs = Sandbox::start();
    pbs.apply(
        "child",
        json!({"script": "echo draft", "queue": "short", "depend": "afterok:parent"}),
    );
    pbs.apply("fallback", json!({"script": "true", "depend": "afternotok:parent"}));
    let id = pbs.await_status("pbsjob/child", "reason", "NoQueue")["id"].clone();
    pbs.sh("kubectl apply -f $REPO/examples/queue.yaml");
    pbs.await_phase("child", "Held");

    pbs.apply(
        "parent",
        json!({"script": format!("{UNTIL_GATE}; echo parent > $PBS_O_WORKDIR/order")}),
    );
    pbs.await_phase("parent", "Running");
    pbs.manifest("parent", json!({"script": "true"}));
    pbs.refuses("kubectl apply -f parent.json", 1, "under a new name");
    pbs.patch("pbsjob/child", json!({"script": "cat $PBS_O_WORKDIR/order; echo $PBS_WALLTIME"}));

    pbs.open_gate();
    assert_eq!(pbs.await_phase("child", "Succeeded")["id"], id);
    assert_eq!(pbs.sh("kube-pbs logs child"), "parent\n600");
    assert_eq!(pbs.await_phase("fallback", "Cancelled")["reason"], "DependencyFailed");
}

#[test]
fn a_finalizer_does_not_keep_a_deleted_job_running() {
    let pbs = Sandbox::start();
    pbs.apply("kept", json!({"script": "sleep 600"}));
    pbs.await_phase("kept", "Running");
    pbs.sh(r#"kubectl patch pbsjob kept --type=merge -p '{"metadata": {"finalizers": ["example.org/keep"]}}'; kubectl delete pbsjob kept --wait=false"#);
    pbs.await_phase("kept", "Cancelled");
}
