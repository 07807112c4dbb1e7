//! Which jobs start where, and what the others say.

use serde_json::json;

use crate::harness::{Sandbox, UNTIL_GATE, assert_has};

#[test]
fn a_request_that_no_node_can_meet_waits_and_blocks_nobody() {
    let pbs = Sandbox::start();
    let wide = pbs.qsub("-l nodes=99:ppn=1", "true");
    assert_has(&pbs.await_state(&pbs.qsub("", "true"), 'C'), "exit_status = 0");
    assert_has(
        &pbs.await_state(&wide, 'Q'),
        "comment = Not Running: it needs 99 nodes, and the cluster has 2",
    );
    pbs.until("kubectl get pbsjobs -A", "NeverFits");

    let picky = pbs.qsub("-l nodes=1:ib", "true");
    assert_has(&pbs.await_state(&picky, 'Q'), "no node has the name or property ib");
    pbs.patch("pbsnode/n2", json!({"properties": ["ib"], "offline": true}));
    assert_has(&pbs.await_state(&picky, 'Q'), "down or offline");
    assert_eq!(pbs.sh("pbsnodes -l").split_whitespace().collect::<Vec<_>>(), ["n2", "offline"]);
    pbs.patch("pbsnode/n2", json!({"offline": false}));
    assert_has(&pbs.await_state(&picky, 'C'), "exec_host = n2/0");
}

#[test]
fn switches_hold_jobs_back_and_say_so_and_priority_comes_before_arrival() {
    let pbs = Sandbox::start();
    // By fair share the guest would go ahead as soon as the others had used a second.
    pbs.patch("pbsserver/pbs", json!({"scheduling": false, "policy": {"fairShareWeight": 0}}));
    let first = pbs.qsub("", "echo first >> order");
    assert_has(&pbs.await_state(&first, 'Q'), "scheduling is off");

    pbs.patch("pbsqueue/batch", json!({"started": false, "maxRunning": 1, "maxQueuable": 3}));
    pbs.patch("pbsserver/pbs", json!({"scheduling": true}));
    assert_has(&pbs.await_state(&first, 'Q'), "queue batch is stopped");
    pbs.qsub("", "echo second >> order");
    pbs.qsub("-p 10", "echo urgent >> order");
    pbs.refuses("qsub job", 200, "holds at most 3");
    pbs.apply("outside", json!({"script": "echo outside >> $PBS_O_WORKDIR/order"}));
    pbs.await_status("pbsjob/outside", "reason", "QueueFull");

    pbs.patch("pbsqueue/batch", json!({"started": true}));
    pbs.await_phase("outside", "Succeeded");
    assert_eq!(pbs.read("order"), "urgent\nfirst\nsecond\noutside");
}

#[test]
fn a_queue_with_an_unreadable_setting_says_so_and_fails_no_job() {
    let pbs = Sandbox::start();
    pbs.patch("pbsqueue/batch", json!({"routeDestinations": ["other"]}));
    pbs.until("kubectl get pbsqueue batch -o json", "only a route queue has routeDestinations");
    pbs.patch(
        "pbsqueue/batch",
        json!({"routeDestinations": null, "resourcesMax": {"walltime": "1h"}}),
    );
    pbs.until("kubectl get pbsqueue batch -o json", "the limit on walltime");
    pbs.sh("kubectl wait --for=condition=Stalled pbsqueue/batch");
    pbs.apply("patient", json!({"script": "echo $PBS_WALLTIME"}));
    pbs.await_status("pbsjob/patient", "reason", "QueueDisabled");
    pbs.patch("pbsqueue/batch", json!({"resourcesMax": {"walltime": "1:00:00"}}));
    pbs.await_phase("patient", "Succeeded");
    assert_eq!(pbs.sh("kube-pbs logs patient"), "3600");
}

#[test]
fn concurrent_jobs_are_pinned_apart() {
    jobs_are_pinned_apart_in(&Sandbox::start());
}

pub fn jobs_are_pinned_apart_in(pbs: &Sandbox) {
    let script =
        format!("grep Cpus_allowed_list /proc/self/status > cpus.$PBS_JOBID; {UNTIL_GATE}");
    let cpus = [pbs.qsub("", &script), pbs.qsub("", &script)]
        .map(|job| pbs.await_file(&format!("cpus.{job}.pbs")));
    assert_ne!(cpus[0], cpus[1]);
    pbs.open_gate();
}

#[test]
fn a_job_holds_all_its_nodes_or_none() {
    let pbs = Sandbox::start();
    let first = pbs.qsub(
        "-l nodes=2:ppn=2",
        &format!("cat $PBS_NODEFILE > copy; mv copy nodes; {UNTIL_GATE}"),
    );
    assert_eq!(pbs.await_file("nodes"), "n1\nn1\nn2\nn2");
    assert_eq!(pbs.sh("pbsnodes | grep -c 'jobs = 0-1/1.pbs$'"), "2");
    pbs.await_status("pbsnode/n2", "used", 2);

    let second = pbs.qsub("-l nodes=n2:ppn=1+n1:ppn=3", "true");
    assert_has(&pbs.await_state(&second, 'Q'), "it needs 4 cores; 4 cores and");
    assert!(!pbs.sh("pbsnodes").contains("2.pbs"));
    let hungry = pbs.qsub(
        &format!("-l mem={}", pbs.sh("kubectl get pbsnode n1 -o jsonpath={.status.memory}")),
        "true",
    );
    assert_has(&pbs.await_state(&hungry, 'Q'), "waiting for other jobs to end");

    pbs.open_gate();
    for job in [first, second, hungry] {
        assert_has(&pbs.await_state(&job, 'C'), "exit_status = 0");
    }
    pbs.await_idle();
}
