//! Every way a job ends leaves its cause, and no process.

use serde_json::json;

use crate::harness::{Sandbox, assert_has, is_alive};

/// Starts a daemon that ignores SIGTERM, and writes its pid to `<job name>.pid`.
const DAEMON: &str = "cd $PBS_O_WORKDIR\n(setsid env -i sh -c \"trap '' TERM; echo \\$\\$ > $PBS_JOBNAME.pid; exec sleep 600\" &)\n\
                      until [ -s $PBS_JOBNAME.pid ]; do sleep 0.05; done\n";

#[test]
fn limits_end_a_job() {
    limits_end_jobs_in(&Sandbox::start());
}

pub fn limits_end_jobs_in(pbs: &Sandbox) {
    let jobs = [
        ("walltime", "-l nodes=2,walltime=600", "sleep 600", "-11", "exceeded limit 2"),
        (
            "memory",
            "-l mem=50mb",
            "head -c 200000000 /dev/zero | tail | sleep 600",
            "-10",
            "mem exceeded limit 50mb",
        ),
        ("cput", "-l cput=1", "while :; do :; done", "-12", "exceeded limit 1"),
    ];
    let numbers = jobs.map(|(name, options, script, ..)| {
        pbs.qsub(&format!("-N {name} -K 1 {options}"), &format!("{DAEMON}{script}"))
    });
    // The time runs out only once there is a daemon to leave behind.
    pbs.await_file("walltime.pid");
    pbs.sh(&format!("qalter -l walltime=2 {}", numbers[0]));
    for (number, (name, _, _, status, cause)) in numbers.iter().zip(jobs) {
        let full = pbs.await_state(number, 'C');
        assert_has(&full, &format!("exit_status = {status}"));
        assert_has(&full, cause);
        let last_line = pbs.read(&format!("{name}.e{number}")).lines().last().unwrap().to_owned();
        assert!(
            last_line.starts_with("=>> PBS: job killed: ") && last_line.contains(cause),
            "{last_line}"
        );
        assert!(!is_alive(&pbs.read(&format!("{name}.pid"))), "{name} left its daemon");
    }
    pbs.await_idle();
}

#[test]
fn qdel_sends_sigterm_and_after_the_delay_sigkill() {
    let pbs = Sandbox::start();
    let script = format!(
        "trap 'sleep 1; echo saved > state; exit' TERM\n{DAEMON}echo ready > ready; sleep 600 & wait"
    );
    let running = pbs.qsub("-N victim -l nodes=2:ppn=4 -K 3", &script);
    let queued = pbs.qsub("", "touch ran");
    pbs.await_file("ready");
    pbs.sh(&format!("qdel {queued} {running}"));

    let full = pbs.await_state(&running, 'C');
    assert_has(&full, "exit_status = 271");
    assert_has(&full, "comment = deleted at request of");
    assert_has(&pbs.read("victim.e1"), "job killed: deleted at request of");
    assert_eq!(pbs.read("state"), "saved");
    assert!(!is_alive(&pbs.read("victim.pid")));
    assert!(!pbs.await_state(&queued, 'C').contains("exit_status"));
    let stored = "kubectl get pbsjobs -A -o jsonpath='[{.items[*].status.phase}]'";
    pbs.until(stored, "[Cancelled Cancelled]");
    pbs.await_idle();
    pbs.sh("test ! -e ran");
}

#[test]
fn kubectl_can_delete_or_cancel_a_running_job() {
    let pbs = Sandbox::start();
    let whole_cluster =
        json!({"script": format!("{DAEMON}sleep 600"), "resources": {"nodes": "2:ppn=4"}});
    pbs.apply("deleted", whole_cluster.clone());
    let daemon = pbs.await_file("deleted.pid");
    pbs.apply("cancelled", whole_cluster);
    pbs.sh("kubectl delete pbsjob deleted");

    let second_daemon = pbs.await_file("cancelled.pid");
    assert!(
        !is_alive(&daemon),
        "the cores were given out while the deleted job still had a process"
    );
    assert_has(&pbs.read("deleted.e1"), "job killed: its PbsJob was deleted");

    pbs.patch("pbsjob/cancelled", json!({"cancel": true}));
    assert_has(
        pbs.await_phase("cancelled", "Cancelled")["comment"].as_str().unwrap(),
        "spec.cancel",
    );
    assert!(!is_alive(&second_daemon));
    pbs.await_idle();
}

#[test]
fn a_job_that_succeeds_leaves_no_daemon_and_loses_no_output() {
    let pbs = Sandbox::start();
    let job = pbs
        .qsub("-N tidy", &format!("{DAEMON}mkfifo pipe; cat pipe & exec > pipe; echo last words"));
    assert_has(&pbs.await_state(&job, 'C'), "exit_status = 0");
    assert!(!is_alive(&pbs.read("tidy.pid")));
    assert_eq!(pbs.read("tidy.o1"), "last words");
    pbs.until("ls $KUBE_PBS_SANDBOX/n1/runs | tr '\\n' '|' | sed 's/^/|/'", "|incarnation|");
}

#[test]
fn a_job_gets_its_variables_exactly_and_its_traffic_is_counted() {
    let pbs = Sandbox::start();
    // The login shell is Dash on Debian, which drops such a name.
    let env = json!({"BASH_FUNC_greet%%": "() {  echo \"hello, $1\"\n}"});
    let script = "#!/bin/bash\ncd $PBS_O_WORKDIR; greet you; printenv RAW > here; pbsdsh -n 1 printenv RAW > there
                  head -c 30000000 /dev/zero > big; cat big big > /dev/null";
    pbs.apply("exact", json!({"script": script, "env": env, "binaryEnv": {"RAW": "Y2Fm6Sz/"}, "resources": {"nodes": 2}}));
    let used = pbs.await_phase("exact", "Succeeded")["usage"].clone();
    assert_eq!(pbs.read("exact.o1"), "hello, you");
    for file in ["here", "there"] {
        assert_eq!(std::fs::read(pbs.directory.path().join(file)).unwrap(), b"caf\xe9,\xff\n");
    }
    let used: pbs_syntax::Usage = serde_json::from_value(used).unwrap();
    assert_eq!([used.read.0 / 10_000_000, used.written.0 / 10_000_000], [9, 9], "{used:?}");

    pbs.apply("garbled", json!({"script": "true", "binaryEnv": {"RAW": "?"}}));
    assert_has(pbs.await_phase("garbled", "Failed")["comment"].as_str().unwrap(), "not base64");
}

#[test]
fn a_launch_that_hangs_is_tried_again_and_output_is_delivered_late() {
    let pbs = Sandbox::start();
    pbs.patch(
        "pbsserver/pbs",
        json!({"sharedPaths": [], "nodeTemplates": [{"name": "all", "scriptTimeout": 1}]}),
    );
    // Opening a pipe hangs as a mount does.
    pbs.sh("mkfifo hung");
    let job = pbs.qsub("-l nodes=n1 -o hung", "echo once");
    pbs.until("kubectl get events -A", "did not open on n1");
    pbs.sh("rm hung; mkdir away");
    assert_has(&pbs.await_state(&job, 'C'), "exit_status = 0");
    assert_eq!(pbs.read("hung"), "once");

    let job =
        pbs.qsub("-l nodes=n2 -o away/out -e away/err", "rmdir away; echo late; echo sorry >&2");
    assert_has(&pbs.await_state(&job, 'C'), "not all files were delivered");
    pbs.restart("n2");
    pbs.sh("mkdir back; echo newer > back/err; echo earlier > back/err.2.pbs.ER; mv back away");
    pbs.until("ls $KUBE_PBS_SANDBOX/n2/undelivered | wc -l", "0");
    assert_eq!(
        pbs.sh("cd away; ls; cat *"),
        "err\nerr.2.pbs.ER\nerr.2.pbs.ER.2\nout\nnewer\nearlier\nsorry\nlate"
    );
}
