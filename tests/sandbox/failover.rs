//! Two operators: whatever happens to the leader or to the store, no job notices.

use std::fs;

use crate::{
    control::noted,
    harness::{Sandbox, assert_has, eventually, is_alive},
    restarts::{assert_ran_once, gated},
};

fn start() -> Sandbox {
    Sandbox::with_options(&["--operators=2"])
}

/// The sandbox's name for the operator that holds the lease.
fn leader(pbs: &Sandbox) -> String {
    let read = "kubectl get lease kube-pbs --namespace kube-pbs -o jsonpath={.spec.holderIdentity}";
    pbs.until(read, "@").split('@').next().unwrap().to_owned()
}

fn log_of(pbs: &Sandbox, service: &str) -> String {
    fs::read_to_string(pbs.root().join(format!("private/{service}.log"))).unwrap()
}

fn await_renewals(pbs: &Sandbox, count: usize) {
    let read = || pbs.sh("kubectl get lease kube-pbs -n kube-pbs -o jsonpath={.spec.renewTime}");
    for _ in 0..count {
        let last = read();
        eventually(
            || if read() == last { Err(format!("not renewed since {last}")) } else { Ok(()) },
        );
    }
}

fn await_standby(pbs: &Sandbox) {
    let standby = if leader(pbs) == "operator" { "operator2" } else { "operator" };
    eventually(|| match log_of(pbs, standby) {
        log if log.rfind("standing by") > log.rfind("leading") => Ok(()),
        log => Err(log),
    });
}

#[test]
fn the_standby_takes_over_however_the_leader_goes_and_each_qsub_makes_one_job() {
    let pbs = start();
    pbs.apply("survivor", gated("2"));
    pbs.await_file("survivor.starts");
    pbs.write("job", "echo $PBS_JOBID >> started");
    let submit = "until [ -e enough ]; do qsub -d . -o /dev/null -j oe job >> accepted; qstat | grep -q survivor; sleep 0.2; done";
    let mut user = pbs.shell(submit).spawn().unwrap();
    let await_next_job = || {
        let count: usize = pbs.sh("cat started | wc -l").parse().unwrap();
        pbs.await_lines("started", count + 2);
    };

    let private = "$KUBE_PBS_SANDBOX/private";
    for (fault, repair) in [
        ("touch NAME.down; kill -TERM $(cat NAME.pid)", "rm NAME.down"),
        ("touch NAME.down; kill -KILL $(cat NAME.pid)", "rm NAME.down"),
        ("kill -STOP $(cat NAME.pid)", "kill -CONT $(cat NAME.pid)"),
        ("touch NAME.cut", "rm NAME.cut"),
    ] {
        await_standby(&pbs);
        let old = leader(&pbs);
        pbs.sh(&format!("cd {private}; {}", fault.replace("NAME", &old)));
        eventually(
            || if leader(&pbs) == old { Err(format!("{fault}: {old} leads")) } else { Ok(()) },
        );
        await_next_job();
        pbs.sh(&format!("cd {private}; {}", repair.replace("NAME", &old)));
    }
    await_standby(&pbs);
    pbs.write("enough", "");
    assert!(user.wait().unwrap().success(), "a command failed, or qstat missed a job");

    pbs.open_gate();
    assert_ran_once(&pbs, "survivor");
    pbs.until("qstat > listed; grep -q ' [QR] ' listed || echo done", "done");
    let accepted = pbs.sh("sort accepted");
    assert_eq!(pbs.sh("sort started"), accepted);
    let stored = pbs.sh("kubectl get pbsjobs --namespace kube-pbs -o name");
    assert_eq!(stored.lines().count(), accepted.lines().count());

    // With nothing to do, only the lease is written. Five renewals outlast the delay of the last
    // summary, and that of the stored usage.
    let versions = "kubectl get pbsjobs,pbsnodes,pbsqueues,pbsservers,configmaps,secrets,events -A -o jsonpath={.items[*].metadata.resourceVersion}";
    await_renewals(&pbs, 5);
    let before = pbs.sh(versions);
    await_renewals(&pbs, 2);
    assert_eq!(pbs.sh(versions), before);
}

#[test]
fn a_leader_that_wakes_after_its_lease_has_run_out_starts_nothing() {
    let pbs = start();
    pbs.patch("pbsserver/pbs", serde_json::json!({"scheduling": false}));
    pbs.apply("waiting", gated("1"));
    pbs.await_phase("waiting", "Queued");
    await_standby(&pbs);
    let old = leader(&pbs);
    let new = if old == "operator" { "operator2" } else { "operator" };

    // It wakes to agents that have obeyed nobody else, and to news that would let it start the job.
    ["n1", "n2", &old].iter().for_each(|service| pbs.signal(service, "STOP"));
    eventually(|| {
        if log_of(&pbs, new).contains("leading") { Ok(()) } else { Err("no takeover".into()) }
    });
    pbs.patch("pbsserver/pbs", serde_json::json!({"scheduling": true}));
    pbs.signal(&old, "CONT");
    await_standby(&pbs);
    assert_has(&log_of(&pbs, &old), "starting afresh as a standby");
    assert_eq!(pbs.sh("kubectl get pbsjob waiting -o jsonpath={.status.attempts}"), "");

    ["n1", "n2"].iter().for_each(|service| pbs.signal(service, "CONT"));
    pbs.open_gate();
    assert_ran_once(&pbs, "waiting");
}

#[test]
fn restoring_etcd_under_running_jobs_kills_none_and_reruns_none_unasked() {
    let pbs = start();
    let on = |node: &str| format!("-l nodes={node}:ppn=4");
    let throughout = pbs.qsub(&on("n1"), &noted("throughout"));
    let ended = pbs.qsub(&on("n2"), &noted("ended").replace("gate", "enough"));
    let ran = pbs.qsub(&on("n2"), "echo $$ >> ran.starts");
    let stored = "kubectl get pbsjobs -A -o jsonpath={..phase} | tr ' ' '\\n' | sort | xargs";
    pbs.until(stored, "Queued Running Running");
    let etcd = pbs.sh("readlink /proc/$(cat $KUBE_PBS_SANDBOX/private/etcd.pid)/exe");
    let etcdctl = format!("cd $KUBE_PBS_SANDBOX/private; {etcd}ctl");
    pbs.sh(&format!("{etcdctl} --endpoints=unix://etcd:0 snapshot save backup"));

    let memory = "cat $KUBE_PBS_SANDBOX/n2/milestone";
    let at_backup = pbs.attempt(memory).stdout;
    pbs.write("enough", "");
    let newer = pbs.qsub(&on("n2"), &noted("newer"));
    let pids = ["throughout", "newer"].map(|name| pbs.await_file(&format!("{name}.starts")));
    pbs.until(stored, "Running Running Succeeded Succeeded");
    eventually(|| {
        if pbs.attempt(memory).stdout == at_backup { Err("no new mark".into()) } else { Ok(()) }
    });
    await_renewals(&pbs, 1);

    let services = ["kube-apiserver", "etcd"];
    services.iter().for_each(|service| pbs.take_down(service));
    let peer = "unix://etcd-peer:0";
    pbs.sh(&format!(
        "{etcdctl} snapshot restore backup --data-dir=restored --initial-cluster=default={peer} --initial-advertise-peer-urls={peer}
         rm -r etcd; mv restored etcd"
    ));
    services.iter().for_each(|service| pbs.bring_back(service));

    let notice = pbs.until(
        "kubectl get pbsserver pbs -o jsonpath={.status.conditions[0].message}",
        "restore from a backup",
    );
    pbs.sh(notice.rsplit_once("runs: ").unwrap().1);
    pbs.until("pbsnodes -l job-exclusive | grep -vc down", "2");
    assert!(pids.iter().all(|pid| is_alive(pid)));
    pbs.open_gate();
    assert_has(&pbs.await_state(&throughout, 'C'), "exit_status = 0");
    pbs.await_idle();
    let later = pbs.qsub(&on("n2"), "true");
    pbs.await_state(&later, 'C');
    assert!(later.parse::<u64>().unwrap() > newer.parse().unwrap(), "a job number was used again");
    assert_eq!(pbs.sh("cat *.starts | wc -l"), "4");

    // What ran after the backup runs again only when a manager says so.
    assert_has(&pbs.await_state(&ended, 'C'), "its result was lost with the store");
    assert_has(&pbs.await_state(&ran, 'H'), "Hold_Types = s");
    pbs.sh(&format!("qrls -h s {ran}"));
    pbs.until("wc -l < ran.starts", "2");
}
