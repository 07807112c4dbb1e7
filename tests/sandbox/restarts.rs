//! SIGKILL for any part of the system changes no job's result.

use serde_json::json;

use crate::harness::{Sandbox, UNTIL_GATE, assert_has, await_gone, is_alive};

pub fn gated(nodes: &str) -> serde_json::Value {
    let script = format!(
        "cd $PBS_O_WORKDIR; echo $$ >> $PBS_JOBNAME.starts; echo before; {UNTIL_GATE}; echo after; exit 42"
    );
    json!({"script": script, "resources": {"nodes": nodes}})
}

#[track_caller]
pub fn assert_ran_once(pbs: &Sandbox, job: &str) {
    assert_eq!(pbs.await_phase(job, "Failed")["exitStatus"], 42);
    assert_eq!(pbs.sh(&format!("kube-pbs logs {job}; wc -l < {job}.starts")), "before\nafter\n1");
}

#[test]
fn a_running_job_outlives_every_service() {
    let pbs = Sandbox::start();
    pbs.apply("survivor", gated("2:ppn=4"));
    pbs.await_file("survivor.starts");
    let waiting = pbs.qsub("", "test -e gate");
    for service in ["operator", "n1", "n2", "kube-apiserver", "operator"] {
        pbs.restart(service);
        pbs.until("pbsnodes -l job-exclusive | grep -vc down", "2");
        pbs.await_state(&waiting, 'Q');
    }
    pbs.open_gate();
    assert_ran_once(&pbs, "survivor");
    assert_has(&pbs.await_state(&waiting, 'C'), "exit_status = 0");
    assert!(pbs.qsub("", "true").parse::<u64>().unwrap() > 2, "a job number was used again");
}

#[test]
fn what_happens_while_nobody_listens_is_not_lost() {
    let pbs = Sandbox::start();
    pbs.apply("ends", gated("2"));
    pbs.apply("overruns", json!({"script": "sleep 600", "resources": {"walltime": 4}}));
    pbs.apply("deleted", json!({"script": "echo $$ > $PBS_O_WORKDIR/deleted.pid; exec sleep 600"}));
    let [ends, deleted] = ["ends.starts", "deleted.pid"].map(|file| pbs.await_file(file));
    // The supervisor makes this file, even if the time is up before the script's first line.
    pbs.until("ls", "overruns.e");

    let services = ["operator", "n1", "n2"];
    services.iter().for_each(|service| pbs.signal(service, "STOP"));
    pbs.open_gate();
    pbs.sh("kubectl delete pbsjob deleted");
    await_gone(&ends);
    pbs.until("cat overruns.e*", "job killed: walltime");
    assert!(is_alive(&deleted));
    services.iter().for_each(|service| pbs.restart(service));

    assert_ran_once(&pbs, "ends");
    assert_eq!(pbs.await_phase("overruns", "Failed")["reason"], "Walltime");
    await_gone(&deleted);
    pbs.await_idle();
}

#[test]
fn every_element_runs_once_whenever_the_kills_fall() {
    let pbs = Sandbox::start();
    let script = "echo $PBS_NP.$PBS_ARRAYID >> $PBS_O_WORKDIR/starts; sleep 0.05";
    for (name, nodes) in [("narrow", "1"), ("wide", "2")] {
        pbs.apply(name, json!({"script": script, "array": "1-250%3", "resources": {"nodes": nodes}, "join": "oe", "outputPath": "/dev/null"}));
    }
    for (round, service) in (1..).zip(["operator", "n1", "n2", "n1", "operator", "n1", "operator"])
    {
        pbs.await_lines("starts", round * 50);
        pbs.restart(service);
    }
    for name in ["narrow", "wide"] {
        pbs.await_phase(name, "Succeeded");
    }
    assert_eq!(pbs.sh("wc -l < starts; sort -u starts | wc -l"), "500\n500");
}

#[test]
fn a_killed_supervisor_takes_its_job_with_it_and_the_job_says_so() {
    supervisor_is_killed_in(&Sandbox::start());
}

pub fn supervisor_is_killed_in(pbs: &Sandbox) {
    pbs.apply("orphan", json!({"command": ["sh", "-c", "echo $$ >> orphan.pid; echo $PPID >> supervisor.pid; exec sleep 600"]}));
    // The supervisor records the job's pid after the job has begun, and then reports it.
    let status = pbs.await_phase("orphan", "Running");
    pbs.until(&format!("qstat -f {}", status["id"].as_str().unwrap()), "session_id = ");
    pbs.sh(&format!("kill -KILL {}", pbs.await_file("supervisor.pid")));
    pbs.until("wc -l < orphan.pid", "2");
    assert!(!is_alive(&pbs.sh("head -1 orphan.pid")));

    // With its script gone as well, nobody can tell whether the job had finished.
    let second = pbs.until("tail -n +2 supervisor.pid | grep .", "");
    pbs.sh(&format!("kill -STOP {second}; kill -KILL $(tail -1 orphan.pid)"));
    await_gone(&pbs.sh("tail -1 orphan.pid"));
    pbs.sh(&format!("kill -KILL {second}"));
    let status = pbs.await_phase("orphan", "Failed");
    assert_eq!((&status["reason"], &status["attempts"]), (&json!("Lost"), &json!(2)));
    pbs.await_idle();
}
