//! What a job starts on its other nodes, and on a terminal.

use std::{
    fs::File,
    io::{Read, Write},
    net::TcpStream,
    process::Stdio,
};

use crate::harness::{Sandbox, UNTIL_GATE, assert_has, await_gone};

#[test]
fn tasks_run_on_the_jobs_slots_with_their_stdio_and_status() {
    let pbs = Sandbox::start();
    let job = pbs.qsub(
        "-l nodes=n1:ppn=2+n2",
        r#"pbsdsh sh -c 'echo $PBS_NODENUM:$PBS_VNODENUM' | sort | xargs
           pbsdsh -u sh -c 'test -d $TMPDIR && echo scratch' | xargs
           pbsdsh -n 2 sh -c 'echo oops >&2; exit 7'; echo $?
           seq 200000 | pbs_tmrsh n2 'tac | head -n 1; echo $PBS_NODENUM'
           ssh -o BatchMode=yes n2 'echo $PBS_NODENUM; exit 3' < /dev/null; echo $?
           pbs_tmrsh n9 true; echo $?
           mkdir real; printf '#!/bin/sh\necho real $*' > real/rsh; chmod +x real/rsh; PATH=${PATH%%:*}:real rsh elsewhere date
           PBS_JOBCOOKIE=$(echo $PBS_JOBCOOKIE | tr 0-9a-f 1-9a-f0) pbs_tmrsh n2 echo stranger < /dev/null || echo refused
           echo true | qsub"#,
    );
    pbs.await_state(&job, 'C');
    assert_eq!(
        pbs.read(&format!("job.o{job}")),
        "0:0 0:1 1:2\nscratch scratch\n7\n200000\n1\n1\n3\n255\nreal elsewhere date\nrefused\n2.pbs"
    );
    let errors = pbs.read(&format!("job.e{job}"));
    assert_has(&errors, "oops");
    assert_has(&errors, "n9 is not one of this job's nodes");
}

#[test]
fn a_remote_task_outlives_its_agent_and_ends_with_its_job() {
    let pbs = Sandbox::start();
    let task = format!(
        "trap \"\" TERM; echo $TMPDIR > scratch; mkdir -p $TMPDIR/a/b; echo $$ > pid; {UNTIL_GATE}; echo late > late; sleep 600"
    );
    let job = pbs.qsub("-l nodes=n1+n2", &format!("pbs_tmrsh n2 '{task}'"));
    let pid = pbs.await_file("pid");
    pbs.restart("n2");
    pbs.open_gate();
    pbs.await_file("late");
    pbs.sh(&format!("test -d $(cat scratch); qdel {job}"));
    pbs.await_state(&job, 'C');
    await_gone(&pid);
    pbs.until("test -e $(cat scratch) || echo removed", "removed");
}

#[test]
fn strangers_at_the_task_port_cost_a_job_nothing() {
    let pbs = Sandbox::start();
    let job = pbs.qsub(
        "-l mem=50mb",
        &format!("echo $PBS_TASK_ADDRESS > address; {UNTIL_GATE}; pbsdsh echo served"),
    );
    let address = pbs.await_file("address");
    let call = |_| {
        let mut stream = TcpStream::connect(&address).unwrap();
        stream.read_exact(&mut [0; 21]).unwrap();
        // The head of a proof of 4 MiB.
        stream.write_all(&[1, 0, 64, 0, 0]).map(|()| stream).unwrap()
    };
    let _strangers: Vec<_> = (0..600).map(call).collect();
    pbs.open_gate();
    assert_has(&pbs.await_state(&job, 'C'), "exit_status = 0");
    assert_eq!(pbs.read("job.o1"), "served");
}

#[test]
fn an_interactive_job_has_a_real_terminal() {
    let pbs = Sandbox::start();
    let session = "tty > tty; stty rows 30 cols 100; qsub -I -d $PWD -S /bin/bash";
    let mut client = pbs.shell(&format!("exec script -qec '{session}' /dev/null"));
    let screen = File::create(pbs.directory.path().join("screen")).unwrap();
    let mut client = client.stdin(Stdio::piped()).stdout(screen).spawn().unwrap();
    let mut keys = client.stdin.take().unwrap();
    let mut press = |text: &str| keys.write_all(text.as_bytes()).unwrap();

    pbs.until("cat screen", "ready");
    press("echo $PBS_ENVIRONMENT $(stty size) $(ssh -n $(cat $PBS_NODEFILE) echo inside)\n");
    pbs.until("cat screen", "PBS_INTERACTIVE 30 100 inside");
    press("until [ \"$(stty size)\" = '40 120' ]; do sleep 0.1; done; echo > size\n");
    pbs.sh("stty -F $(cat tty) rows 40 cols 120");
    pbs.await_file("size");

    press("sh -c 'echo $$ > sleeping; exec sleep 600'\n");
    let sleeper = pbs.await_file("sleeping");
    pbs.restart("operator");
    press("\x1a");
    pbs.until("cat screen", "Stopped");
    press("fg\n");
    pbs.until(&format!("ps -o stat= -p {sleeper}"), "S+");
    press("\x03");
    await_gone(&sleeper);
    press("exit 5\n");
    pbs.until("cat screen", "completed");
    assert_eq!(client.wait().unwrap().code(), Some(5));
    assert_has(&pbs.sh("script -qec 'qsub -I -x \"test -t 0 && expr 6 \\* 7\"' /dev/null"), "42");

    // Not SIGTERM, on which `qsub` would delete the job too.
    let endless = "timeout -s KILL 120 qsub -I -d . -S /bin/sh -x 'echo $PBS_JOBID > yes.id; echo $$ > yes.pid; exec yes'";
    pbs.sh(&format!("({endless} && echo 0 > code || echo $? > code) | grep -m 1 ^y"));
    assert_eq!(pbs.read("code"), "0", "qsub did not end quietly when its pipe closed");
    assert_has(&pbs.await_state(&pbs.read("yes.id"), 'C'), "deleted at request of");
    await_gone(&pbs.read("yes.pid"));
}
