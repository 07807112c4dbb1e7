//! `kube-pbs doctor` on a sound cluster, and with each fault that it must name.

use serde_json::json;

use crate::harness::{Sandbox, assert_has};

/// Asserts that the doctor stops at this layer, with these words and a fix, and leaves no job.
#[track_caller]
fn assert_names(pbs: &Sandbox, options: &str, layer: &str, words: &str) {
    let ran = pbs.attempt(&format!("kube-pbs doctor {options}"));
    let [.., failure, fix] = ran.stdout.lines().collect::<Vec<_>>()[..] else { panic!("{ran:#?}") };
    let is_named = failure.starts_with(&format!("FAIL  {layer} ")) && failure.contains(words);
    assert!(ran.code == 1 && is_named && fix.trim().starts_with("fix "), "{}", ran.stdout);
    assert_eq!(pbs.sh("kubectl get pbsjobs --all-namespaces --output=name"), "");
}

#[test]
fn each_fault_is_named_with_its_fix() {
    let pbs = Sandbox::start();
    let said = pbs.sh("mkdir shared; kube-pbs doctor --path $PWD/shared");
    for layer in ["API", "policy", "clocks", "shared paths", "real job", "impossible job"] {
        assert_has(&said, &format!("ok    {layer} "));
    }
    assert_has(&said, "skip  names ");
    assert_eq!(pbs.sh("ls -A shared; kubectl get pbsjobs --output=name"), "");

    assert_names(&pbs, "--user no-such-user", "users", "there is no user no-such-user on n1, n2");
    // A guest starts in its home, which each node has for itself.
    assert_names(&pbs, "--path /proc/self/cwd", "shared paths", "/proc/self/cwd is not shared");
    assert_eq!(pbs.sh("find $KUBE_PBS_SANDBOX/n?/guests -name '.kube-pbs-doctor-*'"), "");

    pbs.patch("pbsserver/pbs", json!({"scheduling": false}));
    assert_names(&pbs, "", "scheduling", "scheduling is off");
    pbs.patch("pbsserver/pbs", json!({"scheduling": true}));
    pbs.patch("pbsqueue/batch", json!({"started": false}));
    assert_names(&pbs, "", "scheduling", "queue batch is stopped");
    pbs.patch("pbsqueue/batch", json!({"started": true}));

    pbs.take_down("n2");
    pbs.await_status("pbsnode/n2", "state", "down");
    assert_names(&pbs, "", "agents", "the agent is down on n2");
    pbs.patch("pbsnode/n2", json!({"offline": true}));
    assert_has(&pbs.sh("kube-pbs doctor"), "not checked: offline: n2");

    pbs.sh("kubectl delete validatingadmissionpolicy kube-pbs");
    assert_names(&pbs, "", "policy", "the admission policy is missing");
    pbs.sh("kubectl delete crd pbssessions.kube-pbs.io");
    pbs.until("kube-pbs doctor || true", "there is no CRD for PbsSession");
}

/// What a burn-in says in which no load fails. On a busy machine, either node may stand out.
#[track_caller]
fn burn_in(pbs: &Sandbox, options: &str) -> String {
    let said = pbs.attempt(&format!("kube-pbs doctor --burn-in 4s {options}")).stdout;
    assert!(!said.contains("failed"), "{said}");
    said
}

#[test]
fn a_burn_in_measures_every_load_and_can_be_interrupted() {
    let pbs = Sandbox::start();
    let said = burn_in(&pbs, "--path $PWD --mpi-setup PATH=/nowhere");
    assert_has(&said, "skip  burn-in         not checked: MPI");
    for measure in [
        "MFLOP/s of the slowest CPU",
        "TCP MiB/s",
        "MiB/s written in $TMPDIR",
        "MiB/s read in /",
        "40 short jobs in",
    ] {
        assert_has(&said, measure);
    }

    let mut doctor = pbs.shell("exec kube-pbs doctor --burn-in 1h > /dev/null").spawn().unwrap();
    pbs.until("kubectl get pbsjobs --output=jsonpath={..command}", "Cpu");
    pbs.sh(&format!("kill -TERM {}", doctor.id()));
    assert_eq!(doctor.wait().unwrap().code(), Some(143));
    assert_eq!(pbs.sh("ls -A; kubectl get pbsjobs --output=name"), "");
    pbs.await_idle();
}

#[test]
#[ignore = "needs root and cgroup v1"]
fn separate_hosts_are_burnt_in_with_mpi_and_named_when_they_differ() {
    let pbs = Sandbox::with_options(&["--kubelet"]);
    crate::mpi::install(&pbs);
    let setup = r#"mpicc() { mpicc.openmpi "$@"; }; mpirun() { mpirun.openmpi "$@"; }"#;
    let said = burn_in(&pbs, &format!("--mpi-setup '{setup}'"));
    for part in ["ok    names ", "TCP MiB/s", "MPI round trips/s", "MPI all-to-all MiB/s"] {
        assert_has(&said, part);
    }

    assert_names(&pbs, "--path /dev/shm", "shared paths", "what n1 wrote there is not on n2");
    for (node, uid) in [("n1", 4001), ("n2", 4002)] {
        pbs.on_node(node, &format!("echo doctored:x:{uid}:100::/:/bin/sh >> /etc/passwd"));
    }
    assert_names(&pbs, "--user doctored", "users", "doctored has uid 4001 on n1 but 4002 on n2");
    pbs.on_node("n2", "echo 127.0.1.1 n1 > /etc/hosts");
    assert_names(&pbs, "", "names", "n2 takes n1 for 127.0.1.1");
}
