//! Arrays, each of which is one object.

use serde_json::json;

use crate::harness::{Sandbox, UNTIL_GATE, assert_has};

#[test]
fn an_array_keeps_to_its_limit_and_remembers_every_outcome() {
    let pbs = Sandbox::start();
    let script = format!(
        "cd $PBS_O_WORKDIR; echo $PBS_ARRAYID >> started; echo $PBS_ARRAY_INDEX; {UNTIL_GATE}; exit $((PBS_ARRAYID % 2 * 3))"
    );
    pbs.apply("sweep", json!({"script": script, "array": "1-60%3"}));
    pbs.until("wc -l < started", "3");
    let states = "qstat -t | awk 'NR > 2 { printf $5 }'";
    assert_eq!(pbs.sh(states), "R".repeat(3) + &"Q".repeat(57));
    assert_eq!(pbs.sh("qstat | awk 'NR > 2 { print $1, $5 }'"), "1[].pbs R");

    pbs.sh("qdel '1[2]'; qdel -t 51-60 '1[]'");
    pbs.await_state("1[2]", 'C');
    pbs.open_gate();
    let status = pbs.await_phase("sweep", "Failed");
    let array = &status["array"];
    assert_eq!(
        (&array["failed"], &array["cancelled"], &array["succeeded"]),
        (&json!("1-49:2"), &json!("2,51-60"), &json!(24))
    );
    assert_eq!(array["failures"].as_array().unwrap().len(), 20);
    assert_eq!(pbs.sh("sort -n started"), pbs.sh("seq 50"));
    assert_has(&pbs.await_state("1[1]", 'C'), "exit_status = 3");
    assert_eq!(
        (pbs.read("sweep.o1-7"), pbs.sh("kube-pbs logs 'sweep[8]'")),
        ("7".into(), "8".into())
    );

    let again = pbs
        .qsub(&format!("-t {}", array["failed"].as_str().unwrap()), "echo $PBS_ARRAYID >> again");
    pbs.await_state(&again, 'C');
    assert_eq!(pbs.sh("sort -n again"), pbs.sh("seq 1 2 49"));

    only_elements_that_run_again_keep_their_output(&pbs);
}

/// Element 1 is requeued while it runs, 2 is rerun after its end, and only then does 3 start.
fn only_elements_that_run_again_keep_their_output(pbs: &Sandbox) {
    pbs.sh("for index in 1 2 3; do echo old > out-$index; done; touch leave-2 leave-3");
    let array = pbs.qsub(
        "-h -t 1-3 -o out",
        "echo new; echo >> starts-$PBS_ARRAYID; until [ -e leave-$PBS_ARRAYID ]; do sleep 0.1; done",
    );
    pbs.sh(&format!("qrls -t 1-2 '{array}[]'"));
    pbs.await_file("starts-1");
    pbs.await_state(&format!("{array}[2]"), 'C');
    pbs.sh(&format!("qrerun '{array}[1]' '{array}[2]'"));
    pbs.await_lines("starts-1", 2);
    pbs.sh(&format!("touch leave-1; qrls '{array}[]'"));
    pbs.await_state(&array, 'C');
    let outputs = ["out-1", "out-2", "out-3"].map(|file| pbs.read(file));
    assert_eq!(outputs, ["new\nnew", "new\nnew", "new"]);
}

#[test]
fn the_largest_array_is_one_small_object() {
    let pbs = Sandbox::start();
    let array = pbs.qsub("-t 1-100000 -o /dev/null -e /dev/null", "sleep 600");
    pbs.await_state(&array, 'R');
    assert!(pbs.sh("kubectl get pbsjobs -A -o json").len() < 20_000);
    pbs.sh("qdel all");
    assert_has(&pbs.await_state(&array, 'C'), "100000 were cancelled");
    pbs.await_idle();
}
