//! A host as production has them: cgroup v2, systemd, sibling threads and two NUMA nodes.

use std::env;

use serde_json::json;

use crate::{
    harness::{Sandbox, assert_has},
    kubelets::{add_users, jobs_outlive_their_agent_on},
    root, sharing,
};

const SHOW: &str = "grep -E '^(Cpus|Mems)_allowed_list' /proc/$$/status | cut -f2 | xargs";

#[test]
#[ignore = "run by `cargo xtask test-vm`"]
fn on_a_host_with_systemd_and_cgroup_v2() {
    let machine = env::var("KUBE_PBS_VM")
        .expect("`cargo xtask test-vm` builds the machine and names it in KUBE_PBS_VM");
    let pbs = Sandbox::with_options(&["--kubelet", "--vm", &machine]);
    add_users(&pbs, &["n2"]);
    assert_has(&pbs.on_node("n2", "ps -o cgroup:200= -C kube-pbs"), "kubepods-burstable.slice");
    pbs.patch("pbsserver/pbs", json!({"nodeTemplates": [{"name": "all", "mode": "dedicated"}]}));
    let facts = &pbs.await_status("pbsnode/n2", "np", 4)["facts"];
    assert_eq!(
        (&facts["isolation"], &facts["cores"]),
        (&json!("cgroup-v2"), &json!(["0-1", "2-3", "4-5", "6-7"]))
    );
    let submit = |name: &str, resources: &str, script: &str| {
        let script = format!("#PBS -l host=n2,{resources}\n{script}");
        pbs.apply(name, json!({"user": "ann", "workDir": "/var/lib/home/ann", "script": script}));
    };
    let output = |name: &str, words| pbs.until(&format!("kube-pbs logs {name}"), words);

    // One core with both its threads; then two, which fit only on the other socket, with its memory.
    let daemon = "(setsid env -i sh -c \"trap '' TERM; sleep 6000 & sleep 6000\" &)";
    submit(
        "tree",
        "ncpus=1,mem=200mb",
        &format!(
            "{daemon}; {SHOW}; until [ -e reloaded ]; do sleep 0.5; done; taskset -pc 0-7 $$ > /dev/null; {SHOW}; echo again; sleep 6000"
        ),
    );
    assert_eq!(output("tree", "0"), "0-1 0");
    let pages = "grep -o 'N[01]=' <(grep anon= /proc/$$/numa_maps) | sort -u";
    submit(
        "local",
        "ncpus=2,mem=200mb",
        &format!("{SHOW}; {pages}; ulimit -l; cut -d/ -f2-4 /proc/$$/cgroup; which qsub"),
    );
    pbs.await_phase("local", "Succeeded");
    assert_eq!(
        output("local", "qsub"),
        "4-7 1\nN1=\nunlimited\nkubepbs.slice/kube-pbs.service/jobs\n/var/lib/kube-pbs/bin/in-job/qsub"
    );

    pbs.on_node("n2", "systemctl daemon-reload; touch /var/lib/home/ann/reloaded");
    assert_eq!(output("tree", "again"), "0-1 0\n0-1 0\nagain");
    submit("hungry", "mem=50mb", "head -c 200000000 /dev/zero | tail");
    assert_eq!(pbs.await_phase("hungry", "Failed")["reason"], "OutOfMemory");

    pbs.patch(
        "pbsserver/pbs",
        json!({"nodeTemplates": [{"name": "threads", "slots": "threads", "mode": "dedicated"}]}),
    );
    submit("thread", "ncpus=1", SHOW);
    pbs.await_status("pbsjob/thread", "reason", "NodesUnavailable");
    pbs.sh("kubectl delete pbsjob tree");
    pbs.await_phase("thread", "Succeeded");
    assert_eq!(output("thread", "0"), "0 0-1");
    assert_eq!(pbs.on_node("n2", "pgrep -u 61001 || ls -d /sys/fs/cgroup/kubepbs.slice/kube-pbs.service/jobs/*/ 2> /dev/null || echo none"), "none");

    jobs_outlive_their_agent_on(&pbs, "n2");
    root::other_gpus_are_denied_on(&pbs, "n2");

    pbs.patch("pbsserver/pbs", json!({"nodeTemplates": null}));
    sharing::fence_holds_on(&pbs, "n2", "Partition");
    sharing::static_cpu_manager_is_followed_on(&pbs, "n2", "0-1");
    sharing::guaranteed_pod_stays_pinned_on(&pbs, "n2");

    pbs.sh("helm uninstall kube-pbs --namespace kube-pbs --wait; kubectl delete pods --all --namespace kube-pbs");
    pbs.until("on-node n2 '/usr/local/bin/kube-pbs clean-host && echo clean'", "clean");
    pbs.until("on-node n2 'pgrep -x kube-pbs || echo none'", "none");
    pbs.on_node("n2", "test ! -e /sys/fs/cgroup/kubepbs.slice; test ! -e /var/lib/kube-pbs");
}
