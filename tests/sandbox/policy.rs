//! The scheduling policy with real jobs: backfill, fair share, preemption, reservations and limits.

use serde_json::{Value, json};

use crate::{
    control::noted,
    harness::{Sandbox, UNTIL_GATE, assert_has},
};

fn create(pbs: &Sandbox, kind: &str, name: &str, spec: Value) {
    let object = json!({"apiVersion": "kube-pbs.io/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec});
    pbs.write("object.json", object.to_string());
    pbs.sh("kubectl apply -f object.json");
    pbs.await_status(&format!("{kind}/{name}"), "observedGeneration", 1);
}

fn one_node() -> Sandbox {
    Sandbox::with_options(&["--nodes=1"])
}

#[test]
fn a_short_job_is_backfilled_and_the_lesser_user_of_the_cluster_goes_first() {
    let pbs = one_node();
    pbs.patch("pbsserver/pbs", json!({"policy": {"order": "easy"}}));
    let running =
        pbs.qsub("-A heavy -l nodes=1:ppn=3,walltime=1:00:00", &format!("sleep 2; {UNTIL_GATE}"));
    let wide = pbs.qsub("-A heavy -l nodes=1:ppn=4,walltime=1:00:00", "echo wide >> order");
    let long = pbs.qsub("-A heavy -l walltime=2:00:00", "echo long >> order");
    let short = pbs.qsub("-A heavy -l walltime=10:00", "echo short >> order");
    pbs.await_state(&short, 'C');
    assert_has(&pbs.await_state(&long, 'Q'), &format!("the free cores are kept for job {wide}"));
    pbs.until(&format!("showstart {wide} | grep 'Earliest start'"), " 00:5");
    assert_has(&pbs.sh(&format!("checkjob {wide}")), "it needs 4 cores");
    assert_has(&pbs.sh("showq"), &running);
    pbs.open_gate();
    pbs.await_state(&long, 'C');
    assert_eq!(pbs.sh("xargs < order"), "short wide long");

    pbs.until("kubectl get configmap kube-pbs-usage -n kube-pbs -o jsonpath={.data}", "heavy");
    pbs.restart("operator");
    let shares = json!({"heavy": {"share": 50}, "light": {"share": 50}});
    pbs.patch(
        "pbsserver/pbs",
        json!({"scheduling": false, "policy": {"order": null, "accounts": shares}}),
    );
    let jobs = ["heavy", "light"].map(|account| {
        pbs.qsub(&format!("-A {account} -l nodes=1:ppn=4"), &format!("echo {account} >> shared"))
    });
    pbs.patch("pbsserver/pbs", json!({"scheduling": true}));
    pbs.await_state(&jobs[0], 'C');
    assert_eq!(pbs.sh("xargs < shared"), "light heavy");
}

#[test]
fn jobs_of_a_lower_queue_give_way_only_where_it_says_so() {
    let pbs = one_node();
    create(&pbs, "PbsQueue", "urgent", json!({"priority": 10}));
    let [small, large] = [("small", 1), ("large", 3)]
        .map(|(name, cores)| pbs.qsub(&format!("-l nodes=1:ppn={cores},mem=64mb"), &noted(name)));
    let large_pid = pbs.await_file("large.starts");
    let urgent = |gate: &str| {
        pbs.qsub(
            "-q urgent -l nodes=1:ppn=2,mem=64mb",
            &format!("until [ -e {gate} ]; do sleep 0.1; done"),
        )
    };
    let first = urgent("one");
    assert_has(&pbs.await_state(&first, 'Q'), "waiting for other jobs to end");

    pbs.patch("pbsqueue/batch", json!({"preemptible": "suspend"}));
    pbs.await_state(&first, 'R');
    assert_has(&pbs.await_state(&large, 'S'), &format!("it gave way to job {first}"));
    pbs.write("one", "");
    pbs.await_state(&large, 'R');
    assert_eq!(pbs.read("large.starts"), large_pid);

    pbs.patch("pbsqueue/batch", json!({"preemptible": "requeue"}));
    pbs.await_state(&urgent("two"), 'R');
    assert_has(&pbs.await_state(&large, 'Q'), "requeued because it gave way");
    pbs.write("two", "");
    pbs.until("wc -l < large.starts", "2");
    pbs.open_gate();
    for job in [&small, &large] {
        assert_has(&pbs.await_state(job, 'C'), "exit_status = 0");
    }
    assert_eq!(pbs.sh("wc -l < small.starts"), "1");
}

#[test]
fn jobs_are_steered_around_reservations_routed_and_held_to_limits() {
    let pbs = Sandbox::start();
    let from_now = |seconds| jiff::Timestamp::now() + jiff::SignedDuration::from_secs(seconds);
    create(
        &pbs,
        "PbsReservation",
        "repairs",
        json!({"start": from_now(3600), "duration": "2:00:00"}),
    );
    let long = pbs.qsub("-l walltime=1:30:00", "true");
    pbs.await_state(&pbs.qsub("-l walltime=10:00", "true"), 'C');
    assert_has(&pbs.await_state(&long, 'Q'), "reservation repairs has the nodes that it needs");
    pbs.sh("kubectl delete pbsreservation repairs");
    pbs.await_state(&long, 'C');

    let class =
        json!({"start": from_now(4), "duration": 600, "nodes": ["n2"], "accounts": ["class"]});
    create(&pbs, "PbsReservation", "class", class);
    let student = pbs.qsub("-A class -l advres=class,walltime=60", "true");
    let outsider = pbs.qsub("-l nodes=2,walltime=60", "true");
    assert_has(&pbs.await_state(&student, 'C'), "exec_host = n2/");
    pbs.until("kubectl get pbsreservations", "Active");
    assert_has(&pbs.await_state(&outsider, 'Q'), "reservation class");
    pbs.refuses("qsub -l advres=none job", 168, "there is no reservation none");
    pbs.sh(&format!("qdel {outsider}; kubectl delete pbsreservation class"));

    let quick = json!({"resourcesMax": {"walltime": 600}, "fromRouteOnly": true, "needNodes": ["n2"], "maxUserRun": 1, "maxUserQueuable": 2});
    create(&pbs, "PbsQueue", "quick", quick);
    create(
        &pbs,
        "PbsQueue",
        "any",
        json!({"queueType": "route", "routeDestinations": ["staff", "quick"]}),
    );
    create(&pbs, "PbsQueue", "staff", json!({"aclGroups": ["staff"]}));
    pbs.refuses("qsub -q quick job", 159, "only from route queues");
    pbs.refuses("qsub -q any -l walltime=601 job", 193, "queue quick max walltime");
    let [first, second, third] = [(); 3].map(|()| pbs.qsub("-q any", UNTIL_GATE));
    assert_has(&pbs.await_state(&first, 'R'), "exec_host = n2/");
    assert_has(&pbs.await_state(&second, 'Q'), "at most 1");
    pbs.restart("operator");
    assert_has(&pbs.await_state(&third, 'Q'), "no destination of queue any takes the job");
    pbs.open_gate();
    let shown = pbs.await_state(&third, 'C');
    assert_has(&shown, "queue = quick");
    assert_has(&shown, "PBS_O_QUEUE=any");
}
