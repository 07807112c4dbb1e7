//! Signals for a job, and what suspending it and changing its limits do on its nodes.

use std::{fs::File, io::Write, process::Stdio};

use serde_json::json;

use crate::harness::{Sandbox, UNTIL_GATE, assert_has, is_alive};

/// Adds a line to a file of its node's, ten times a second.
const TICK: &str =
    "echo $$ > pid.$PBS_NODENUM; while :; do echo >> ticks.$PBS_NODENUM; sleep 0.1; done";

/// `qsig` is refused until each node has reported the start, which may be after the job's first lines.
#[track_caller]
fn signal_once_started(pbs: &Sandbox, signal: &str, job: &str) {
    pbs.until(&format!("qsig -s {signal} {job} && echo sent"), "sent");
}

#[test]
fn a_signal_waits_for_the_script_and_spares_what_carries_its_tasks() {
    let pbs = Sandbox::start();
    let shell = pbs.directory.path().join("slow-shell");
    // SIGWINCH does no harm in the moment before the trap is set, and the stand-in profile tells on it.
    pbs.write("slow-shell", format!("#!/bin/sh\ntrap 'echo > too-early' WINCH; echo > in-profile; {UNTIL_GATE}; read -r line; eval \"$line\""));
    pbs.sh("chmod 755 slow-shell");
    pbs.write(
        "task",
        "trap 'echo task >> got' USR1; echo > ready; until [ -e done ]; do sleep 0.1; done",
    );
    let job = pbs.qsub(
        &format!("-S {}", shell.display()),
        "trap 'echo script >> got' USR1; pbsdsh -n 0 sh task & until wait $!; do :; done; echo over",
    );
    pbs.await_file("in-profile");
    signal_once_started(&pbs, "WINCH", &job);
    // By the time that another job has been through, the signal has reached the node.
    pbs.await_state(&pbs.qsub("-l nodes=2", "true"), 'C');
    pbs.open_gate();
    pbs.await_file("ready");
    pbs.sh(&format!("test ! -e too-early; qsig -s USR1 {job}"));
    pbs.until("sort got | xargs", "script task");
    pbs.write("done", "");
    assert_has(&pbs.await_state(&job, 'C'), "exit_status = 0");
    assert_eq!(pbs.read("job.o1"), "over");
}

#[test]
fn a_suspended_job_stands_still_on_all_its_nodes() {
    suspension_holds_in(&Sandbox::start());
}

pub fn suspension_holds_in(pbs: &Sandbox) {
    pbs.write("tick", TICK);
    let job = pbs.qsub("-N long -l nodes=2:ppn=4,mem=500mb,walltime=600", "pbsdsh -u sh tick");
    let pids = ["pid.0", "pid.1"].map(|file| pbs.await_file(file));
    signal_once_started(pbs, "suspend", &job);

    // Another job gets the same cores, and starting is the sign that the first has stopped.
    let guest = "echo > lodged; sleep 3; until [ -e leave ]; do sleep 0.1; done";
    let lodger = pbs.qsub("-l nodes=2:ppn=4,mem=100mb", guest);
    pbs.await_file("lodged");
    let ticks = || pbs.sh("cat ticks.0 | wc -l; cat ticks.1 | wc -l");
    let walltime = || pbs.sh(&format!("qstat -f {job} | grep resources_used.walltime"));
    let (before, used) = (ticks(), walltime());
    if pbs.sh("kubectl get pbsnodes").contains("cgroup") {
        pbs.sh(&format!("kill -CONT {}", pids.join(" ")));
    }
    ["n1", "n2"].into_iter().for_each(|agent| pbs.restart(agent));
    pbs.await_nodes_up();
    pbs.await_state(&job, 'S');
    pbs.write("leave", "");
    assert_has(&pbs.await_state(&lodger, 'C'), "exit_status = 0");
    assert_eq!((ticks(), walltime()), (before.clone(), used));

    pbs.sh(&format!("qsig -s resume {job}"));
    for (node, count) in before.lines().enumerate() {
        pbs.await_lines(&format!("ticks.{node}"), count.parse::<usize>().unwrap() + 1);
    }
    pbs.sh(&format!("qsig -s suspend {job}"));
    pbs.await_state(&pbs.qsub("-l nodes=2:ppn=4,mem=100mb", "true"), 'C');
    pbs.sh(&format!("qdel {job}"));
    assert_has(&pbs.await_state(&job, 'C'), "exit_status = 271");
    assert!(!pids.iter().any(|pid| is_alive(pid)));
    assert_has(
        &pbs.await_state(&pbs.qsub("-l nodes=2:ppn=4", "pbsdsh true"), 'C'),
        "exit_status = 0",
    );
}

#[test]
fn a_running_jobs_limits_and_kill_delay_can_be_changed() {
    let pbs = Sandbox::start();
    pbs.patch("pbsserver/pbs", json!({"killDelay": 150}));
    // A stall can use up the short walltime before the change reaches the node.
    assert!(outlives_walltime_once_extended(&pbs, 3) || outlives_walltime_once_extended(&pbs, 60));
    let shortened = pbs.qsub("-l walltime=600", "echo > 2; sleep 600");
    let stubborn = pbs.qsub("", "trap '' TERM; echo > 3; sleep 600");
    let again = pbs.qsub("-N again", &format!("echo >> 4; {UNTIL_GATE}"));
    ["2", "3", "4"].into_iter().for_each(|file| drop(pbs.await_file(file)));
    pbs.sh(&format!("qalter -l walltime=1 {shortened}; qdel -W 0 {stubborn}; qrerun {again}"));
    assert_has(&pbs.await_state(&shortened, 'C'), "exceeded limit 1");
    pbs.await_state(&stubborn, 'C');
    pbs.until("wc -l < 4", "2");
    assert_has(&pbs.read(&format!("again.e{again}")), "=>> PBS: job interrupted: ");
    pbs.open_gate();
    assert_has(&pbs.await_state(&again, 'C'), "exit_status = 0");
}

fn outlives_walltime_once_extended(pbs: &Sandbox, seconds: u32) -> bool {
    let began = format!("began-{seconds}");
    let script = format!("echo > {began}; sleep {}", seconds + 2);
    let job = pbs.qsub(&format!("-l walltime={seconds}"), &script);
    pbs.await_file_or_end(&began, &job);
    pbs.attempt(&format!("qalter -l walltime=600 {job}"));
    pbs.await_state(&job, 'C').contains("exit_status = 0")
}

#[test]
fn an_interactive_job_is_there_again_when_it_resumes() {
    let pbs = Sandbox::start();
    let mut client = pbs.shell(
        "exec script -qec \"qsub -I -d $PWD -S /bin/bash -l nodes=2:ppn=4,mem=500mb\" /dev/null",
    );
    let screen = File::create(pbs.directory.path().join("screen")).unwrap();
    let mut client = client.stdin(Stdio::piped()).stdout(screen).spawn().unwrap();
    let mut keys = client.stdin.take().unwrap();
    pbs.until("cat screen", "ready");
    keys.write_all(b"x=7; echo > typed\n").unwrap();
    pbs.await_file("typed");
    signal_once_started(&pbs, "WINCH", "1");
    pbs.sh("qsig -s suspend 1");
    pbs.await_state(&pbs.qsub("-l nodes=2,mem=100mb", "true"), 'C');
    pbs.sh("qsig -s resume 1");
    pbs.await_state("1", 'R');
    // Keys are dropped until the node has resumed it.
    crate::harness::eventually(|| {
        let _ = keys.write_all(b"exit $x\n");
        client.try_wait().unwrap().ok_or(pbs.read("screen"))
    });
    assert_has(&pbs.await_state("1", 'C'), "exit_status = 7");
    client.wait().unwrap();
}
