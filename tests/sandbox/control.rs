//! Changing jobs that have been submitted, and making them wait for each other.

use serde_json::json;

use crate::harness::{Sandbox, UNTIL_GATE, assert_has, is_alive};

/// Runs until the gate opens, and notes each start.
pub fn noted(name: &str) -> String {
    format!("echo $$ >> {name}.starts; {UNTIL_GATE}")
}

#[test]
fn holds_and_changes_outlive_the_operator_and_a_second_apply() {
    let pbs = Sandbox::start();
    pbs.sh("qmgr -c 'create queue short queue_type=e, enabled=true, started=true, resources_max.walltime=600'");
    let held =
        pbs.qsub("-h -l walltime=3600", "echo $PBS_QUEUE $PBS_NP $PBS_JOBNAME $X > held.out");
    assert_has(&pbs.await_state(&held, 'H'), "Hold_Types = u");
    pbs.refuses(&format!("qmove none {held}"), 172, "Unknown queue");
    pbs.sh(&format!("qalter -l nodes=1:ppn=3,walltime=60 -N renamed -v X=1 {held}"));
    pbs.sh(&format!("qmove short {held}; qhold -h o {held}"));
    pbs.refuses(&format!("qalter -l walltime=601 {held}"), 190, "queue short max walltime");

    let array = pbs.qsub("-h -t 1-4", "echo $PBS_ARRAYID >> array.out");
    pbs.sh(&format!("qrls '{array}[2]'; qrls -t 4 '{array}[]'"));
    let early = pbs.qsub("-a 203912241830", "true");
    pbs.apply("git", json!({"script": "true", "hold": true}));
    let git = pbs.await_phase("git", "Held")["id"].as_str().unwrap().to_owned();
    pbs.sh(&format!("qhold -h s {git}; qalter -p 7 {git}; kubectl apply -f git.json"));
    pbs.await_state(&format!("{array}[4]"), 'C');

    pbs.restart("operator");
    assert_has(&pbs.await_state(&held, 'H'), "Hold_Types = ou");
    pbs.sh(&format!("qrls -h uo {held}"));
    assert_eq!(pbs.await_file("held.out"), "short 3 renamed 1");

    for (index, state) in [(2, 'C'), (3, 'H'), (4, 'C')] {
        pbs.await_state(&format!("{array}[{index}]"), state);
    }
    assert_eq!(pbs.sh("sort array.out"), "2\n4");
    pbs.sh(&format!("qrerun '{array}[2]'; qrls '{array}[]'"));
    pbs.await_state(&array, 'C');
    assert_eq!(pbs.sh("sort array.out | xargs"), "1 2 2 3 4");

    assert_has(&pbs.await_state(&early, 'W'), "Execution_Time = Sat Dec 24 18:30:00 2039");
    pbs.sh(&format!("qalter -a $(date -d '2 seconds' +%Y%m%d%H%M.%S) {early}"));
    assert_has(&pbs.await_state(&early, 'C'), "exit_status = 0");

    assert_has(&pbs.await_state(&git, 'H'), "Priority = 7");
    pbs.patch("pbsjob/git", json!({"hold": false}));
    assert_has(&pbs.await_state(&git, 'H'), "Hold_Types = s\n");
    pbs.sh(&format!("qrls -h s {git}"));
    pbs.await_phase("git", "Succeeded");
    pbs.refuses(&format!("qhold {git}"), 170, "invalid state for job - COMPLETE");
}

#[test]
fn running_jobs_are_signalled_suspended_extended_and_run_again() {
    let pbs = Sandbox::with_options(&["--nodes=1"]);
    let script = format!("trap 'echo caught >> caught' USR1; echo attempt; {}", noted("wide"));
    let wide = pbs.qsub("-l nodes=1:ppn=4,mem=64mb,walltime=1000 -o wide.out", &script);
    let pid = pbs.await_file("wide.starts");
    pbs.until(&format!("qsig -s USR1 {wide} && echo sent"), "sent");
    pbs.await_file("caught");
    pbs.refuses(&format!("qalter -l nodes=2 {wide}"), 169, "while job running");

    let [first, second] = ["first", "second"].map(|name| {
        pbs.qsub(
            "-l nodes=1:ppn=4,mem=64mb",
            &format!("echo {name} >> order; until [ -e go ]; do sleep 0.1; done"),
        )
    });
    pbs.sh(&format!("qorder {first} {second}; qsig -s suspend {wide}"));
    // `qstat` shows a start before it is stored, and the next operator would not know of it.
    assert_eq!(pbs.await_file("order"), "second");
    assert!(is_alive(&pid));
    pbs.restart("operator");
    pbs.sh(&format!("qsig -s resume {wide}"));
    pbs.until(&format!("qstat -f -1 {wide}"), "it goes on when its cores are free");
    pbs.write("go", "");
    pbs.await_state(&wide, 'R');
    pbs.await_state(&first, 'Q');

    pbs.sh(&format!("qstop batch; qrerun {wide}"));
    assert_has(&pbs.await_state(&wide, 'Q'), "requeued at request of");
    pbs.sh(&format!("qrun -H n1 {wide}"));
    pbs.until("wc -l < wide.starts", "2");
    pbs.refuses(&format!("qrun {first}"), 2, "waiting for other jobs to end");
    pbs.sh(&format!("qalter -l walltime=1 {wide}; qstart batch"));
    assert_has(&pbs.await_state(&wide, 'C'), "exit_status = -11");
    pbs.await_state(&first, 'C');
    assert_eq!(pbs.sh("xargs < order; grep -c attempt wide.out"), "second first\n2");
}

#[test]
fn a_chain_applied_backwards_runs_forwards_and_what_cannot_be_met_ends() {
    let pbs = Sandbox::start();
    let step = |name: &str, depend: &str| {
        let script = format!("echo {name} >> $PBS_O_WORKDIR/order");
        pbs.apply(
            name,
            if depend.is_empty() {
                json!({"script": script})
            } else {
                json!({"script": script, "depend": depend})
            },
        );
    };
    step("fifth", "on:1");
    step("fourth", "afterany:third,beforeok:fifth");
    step("third", "afterok:second");
    step("second", "afterok:first");
    step("hen", "afterok:egg");
    assert_has(
        pbs.await_phase("second", "Held")["comment"].as_str().unwrap(),
        "does not exist yet",
    );
    step("egg", "afterok:hen");
    step("first", "");
    pbs.await_phase("fifth", "Succeeded");
    assert_eq!(pbs.sh("xargs < order"), "first second third fourth fifth");
    pbs.await_phase("hen", "Cancelled");
    assert_has(
        pbs.await_phase("egg", "Cancelled")["comment"].as_str().unwrap(),
        "waits for this one",
    );

    let array =
        pbs.qsub("-t 1-3", &format!("[ $PBS_ARRAYID = 3 ] || exit 0; {UNTIL_GATE}; exit 1"));
    let after = |depend: &str| pbs.qsub(&format!("-W 'depend={depend}'"), "true");
    let [two, all, any] = ["afterokarray:@[][2]", "afterokarray:@[]", "afteranyarray:@[]"]
        .map(|depend| after(&depend.replace('@', &array)));
    let too_late = pbs.qsub(&format!("-h -W 'depend=beforeanyarray:{array}[]'"), "true");
    assert_has(&pbs.await_state(&two, 'C'), "exit_status = 0");
    assert_has(&pbs.await_state(&any, 'H'), "Hold_Types = s");
    pbs.open_gate();
    assert_has(&pbs.await_state(&any, 'C'), "exit_status = 0");
    assert_has(&pbs.await_state(&all, 'C'), "which ended otherwise");
    assert_has(&pbs.await_state(&too_late, 'C'), "got that far before this job started");
    assert_has(&pbs.await_state(&after(&format!("afterok:{two}")), 'C'), "exit_status = 0");
    assert_has(&pbs.await_state(&after(&format!("afternotok:{two}")), 'C'), "ended otherwise");

    let leader = after("synccount:1");
    pbs.await_state(&leader, 'H');
    assert_has(&pbs.await_state(&after(&format!("syncwith:{leader}")), 'C'), "exit_status = 0");
    pbs.refuses(&format!("qsub -W depend=beforeok:{two} job"), 208, "depend=on:COUNT");
}
