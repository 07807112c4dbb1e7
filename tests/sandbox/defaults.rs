//! Settings left alone or mistyped, which must not cost a result or open a way around a limit.

use serde_json::json;

use crate::harness::{Sandbox, assert_has};

#[test]
#[ignore = "needs root"]
fn a_script_directory_may_be_closed_to_users() {
    let pbs = Sandbox::start();
    pbs.sh("mkdir -m 700 closed");
    let template = json!({"name": "all", "scriptDir": pbs.directory.path().join("closed")});
    pbs.patch("pbsserver/pbs", json!({"nodeTemplates": [template], "systemUsers": ["daemon"]}));
    pbs.apply("plain", json!({"command": ["true"], "user": "daemon"}));
    pbs.await_phase("plain", "Succeeded");
}

#[test]
fn no_job_gets_a_wrong_result_or_escapes_a_limit() {
    let pbs = Sandbox::start();
    let here = pbs.directory.path().display();

    let parent = pbs.qsub(&format!("-h -W stageout={here}/missing@n1:{here}/copy"), "true");
    let child = pbs.qsub(&format!("-W depend=afterok:{parent}"), "touch ran");
    pbs.sh(&format!("qrls {parent}"));
    let shown = pbs.await_state(&parent, 'C');
    assert_has(&shown, "cannot stage a file out: there is no");
    assert_has(&shown, "exit_status = -2");
    pbs.await_state(&child, 'C');
    pbs.sh("test ! -e ran");

    // As a profile does that calls `ssh`.
    pbs.sh("printf '#!/bin/sh\\ncat > /dev/null; exec sh\\n' > greedy; chmod +x greedy");
    let job = pbs.qsub(&format!("-S {here}/greedy"), "touch ran");
    let shown = pbs.await_state(&job, 'C');
    assert_has(&shown, "the login shell ended before it ran the script");
    assert_has(&shown, "exit_status = -8");

    // As one does that logs the session.
    pbs.sh("printf '#!/bin/sh\\ncat | sh\\n' > relay; chmod +x relay");
    let job = pbs.qsub(&format!("-S {here}/relay"), "true");
    assert_has(&pbs.await_state(&job, 'C'), "exit_status = 0");

    let job = pbs.qsub("", "test -z \"$(cat /dev/stdin)\"");
    assert_has(&pbs.await_state(&job, 'C'), "exit_status = 0");

    let job = pbs.qsub("-l walltime=5", "trap '' TERM; echo > began; sleep 600");
    // On a slow machine the walltime may come before either step.
    pbs.await_file_or_end("began", &job);
    pbs.attempt(&format!("qdel -W 3600 {job}"));
    pbs.await_state(&job, 'C');

    pbs.patch("pbsqueue/batch", json!({"resourcesMax": {"mem": "100mb"}}));
    let job = pbs.qsub("", "head -c 300000000 /dev/zero | tail | sleep 600");
    assert_has(&pbs.await_state(&job, 'C'), "the queue's limit of 100mb");

    let template = json!({"name": "all", "scriptDir": format!("{here}/mistyped")});
    pbs.patch("pbsserver/pbs", json!({"nodeTemplates": [template]}));
    let job = pbs.qsub("", "touch ran");
    assert_has(&pbs.await_state(&job, 'C'), "mistyped: No such file");
    pbs.sh("test ! -e ran");
}
