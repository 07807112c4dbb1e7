//! What happens around a job: prologues, warnings, mail, files, GPUs and the node's health.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    sync::mpsc,
    thread,
    time::Duration,
};

use serde_json::{Value, json};

use crate::harness::{Sandbox, UNTIL_GATE, assert_has};

fn set_template(pbs: &Sandbox, mut template: Value) {
    template["name"] = json!("all");
    pbs.patch("pbsserver/pbs", json!({"nodeTemplates": [template]}));
}

fn write_program(pbs: &Sandbox, name: &str, body: &str) {
    let here = pbs.directory.path().display();
    pbs.write(name, format!("#!/bin/sh\ncd {here}\n{body}\n"));
    pbs.sh(&format!("chmod 755 {name}"));
}

#[test]
fn prologues_and_epilogues_follow_torques_rules() {
    let pbs = Sandbox::start();
    set_template(&pbs, json!({"scriptDir": pbs.directory.path(), "scriptTimeout": 2}));
    write_program(&pbs, "prologue", "echo before $1 $4 $6; test $4 != doomed");
    write_program(&pbs, "epilogue", "echo after $8 ${10}; touch undone-$4");
    let job = pbs.qsub("-N calc", "echo during; exit 4");
    pbs.await_state(&job, 'C');
    assert_eq!(pbs.read("calc.o1"), "before 1.pbs calc batch\nduring\nafter batch 4");

    let job = pbs.qsub("-N doomed", "touch ran");
    assert_has(&pbs.await_state(&job, 'C'), "prologue");
    pbs.sh("test -e undone-doomed; mkfifo hung");
    let job = pbs.qsub("-o hung", "touch ran");
    assert_has(&pbs.await_state(&job, 'C'), "did not open on");

    // A failure on the second node starts nothing on the first, and the job is tried again.
    write_program(
        &pbs,
        "prologue.parallel",
        "echo >> tries; test $(wc -l < tries) -gt 1 || exec sleep 600",
    );
    let job = pbs.qsub("-l nodes=2", "echo >> once");
    assert_has(&pbs.await_state(&job, 'C'), "exit_status = 0");
    assert_eq!(pbs.sh("test ! -e ran; wc -l < tries; wc -l < once"), "2\n1");

    write_program(&pbs, "prologue.parallel", "exit 2");
    let job = pbs.qsub("-l nodes=2", "touch ran");
    assert_has(&pbs.await_state(&job, 'C'), "prologue.parallel");
    pbs.sh("test ! -e ran");
}

#[test]
fn a_job_is_warned_before_its_walltime() {
    let pbs = Sandbox::start();
    let trap = "trap 'ps -o stat= -p $! | grep -qv Z && echo saved; exit 0' USR1";
    let script = format!("{trap}; sleep 600 & echo > ready; {UNTIL_GATE}");
    let job = pbs.qsub("-l walltime=600,signal=USR1@300", &script);
    // The warning comes due only once the trap is set.
    pbs.await_file("ready");
    pbs.sh(&format!("qalter -l walltime=302 {job}"));
    assert_has(&pbs.await_state(&job, 'C'), "exit_status = 0");
    assert_eq!(pbs.read("job.o1"), "saved");
}

#[test]
fn a_sick_node_is_out_of_service_until_it_recovers() {
    let pbs = Sandbox::start();
    write_program(&pbs, "check", "test -e gate || echo ERROR the fan has stopped");
    set_template(
        &pbs,
        json!({"health": {"script": pbs.directory.path().join("check"), "intervalSeconds": 1}}),
    );
    for node in ["n1", "n2"] {
        pbs.until(&format!("pbsnodes {node}"), "the fan has stopped");
    }
    let job = pbs.qsub("", "true");
    assert_has(&pbs.await_state(&job, 'Q'), "down or offline");
    pbs.open_gate();
    assert_has(&pbs.await_state(&job, 'C'), "exit_status = 0");

    set_template(
        &pbs,
        json!({"health": {"mounts": ["/proc", pbs.directory.path()], "intervalSeconds": 1}}),
    );
    pbs.until("pbsnodes n1", &format!("{} is not mounted", pbs.directory.path().display()));
}

#[test]
fn a_node_that_fails_launch_after_launch_takes_itself_out() {
    let pbs = Sandbox::start();
    set_template(&pbs, json!({"scriptDir": pbs.directory.path()}));
    write_program(&pbs, "prologue", &format!("{UNTIL_GATE}; exit 2"));
    let jobs = [(); 4].map(|()| pbs.qsub("-l nodes=n1", "true"));
    pbs.open_gate();
    pbs.until("pbsnodes n1", "launch after launch has failed");
    jobs.iter().for_each(|job| drop(pbs.await_state(job, 'Q')));
}

#[test]
fn staged_files_keep_their_modes_and_delivered_output_follows_the_umask() {
    let pbs = Sandbox::start();
    pbs.patch("pbsserver/pbs", json!({"sharedPaths": []}));
    let here = pbs.directory.path().display();
    write_program(&pbs, "program", "echo secret > made; chmod 600 made");
    pbs.sh("chmod 6755 program");
    let staging = format!(
        "-W stagein={here}/tool@n1:{here}/program -W stageout={here}/made@n1:{here}/result"
    );
    let job = pbs.qsub(&format!("-l nodes=n2 -o out -W umask=027 {staging}"), "./tool");
    assert_has(&pbs.await_state(&job, 'C'), "exit_status = 0");
    assert_eq!(pbs.sh("cat result; stat -c %a tool result out"), "secret\n755\n600\n640");
}

#[test]
fn a_reruns_output_arrives_once_though_the_receiving_agent_restarts() {
    let pbs = Sandbox::start();
    pbs.patch("pbsserver/pbs", json!({"sharedPaths": []}));
    // The pipe holds the second delivery up once standard output has arrived.
    let script = "if [ ! -e began ]; then echo first; echo > began; exec sleep 600; fi
                  echo second; echo sorry >&2; rm -f err; mkfifo err
                  spool=$(readlink /proc/$$/fd/1); cp $spool saved; echo $spool > spool";
    let job = pbs.qsub("-l nodes=n2 -o out -e err", script);
    pbs.await_file("began");
    pbs.sh(&format!("qrerun {job}"));
    let spool = pbs.await_file("spool");
    pbs.until(&format!("test -e {spool} || echo delivered"), "delivered");

    // With its spool file back, that copy is one that was cut short before its last step.
    pbs.sh(&format!("cp saved {spool}"));
    pbs.take_down("n1");
    // Opening the pipe frees the process that waits on it.
    pbs.sh("mv err pipe; true <> pipe");
    pbs.bring_back("n1");
    assert_has(&pbs.await_state(&job, 'C'), "exit_status = 0");
    pbs.sh(&format!("test ! -e {spool}"));
    assert_eq!(pbs.read("out"), "first\nsecond");
}

/// Speaks SMTP on loopback, and passes on all that each client said.
fn listen_for_mail() -> (String, mpsc::Receiver<String>) {
    let (listener, (sender, mails)) = (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
    let relay = format!("smtp://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for mut client in listener.incoming().map(Result::unwrap) {
            let (mut said, mut is_in_data) = (String::new(), false);
            let _ = client.write_all(b"220 ready\r\n");
            for line in BufReader::new(client.try_clone().unwrap()).lines().map_while(Result::ok) {
                said += &format!("{line}\n");
                let reply = match (is_in_data, line.as_str()) {
                    (false, "DATA") => "354 go on\r\n",
                    (true, ".") => sender.send(said.clone()).map_or("", |()| "250 ok\r\n"),
                    (true, _) => continue,
                    (false, _) => "250 ok\r\n",
                };
                is_in_data = reply.starts_with("354");
                let _ = client.write_all(reply.as_bytes());
            }
        }
    });
    (relay, mails)
}

#[test]
fn mail_goes_out_for_the_events_asked_for() {
    let (pbs, (relay, mails)) = (Sandbox::start(), listen_for_mail());
    let next = || mails.recv_timeout(Duration::from_secs(60)).unwrap();
    pbs.patch("pbsserver/pbs", json!({"mail": {"relay": relay, "domain": "example.org"}}));
    pbs.await_state(&pbs.qsub("", "true"), 'C');
    pbs.qsub("-m be -M ann,bob@example.net", &format!("{UNTIL_GATE}; exit 3"));
    let begun = next();
    for part in ["TO:<ann@example.org>", "TO:<bob@example.net>", "2.pbs", "Begun execution"] {
        assert_has(&begun, part);
    }
    pbs.open_gate();
    assert_has(&next(), "Exit_status=3");
    pbs.qsub("-l walltime=1", "sleep 600");
    assert_has(&next(), "Aborted by PBS Server");
}

#[test]
fn jobs_get_gpus_of_their_own() {
    let pbs = Sandbox::start();
    set_template(&pbs, json!({"gpus": [{"device": "/dev/full"}, {"device": "/dev/random"}]}));
    let first = pbs.qsub("-l nodes=n2:gpus=1", UNTIL_GATE);
    pbs.await_state(&first, 'R');
    let second = pbs.qsub(
        "-l nodes=n1:gpus=2+n2:gpus=1",
        "cat $PBS_GPUFILE; pbsdsh -n 0 printenv CUDA_VISIBLE_DEVICES",
    );
    pbs.await_state(&second, 'C');
    assert_eq!(pbs.read("job.o2"), "n1-gpu0\nn1-gpu1\nn2-gpu1\n0,1");
    let third = pbs.qsub("-l select=1:ngpus=2:host=n2", "true");
    pbs.await_state(&third, 'Q');
    pbs.open_gate();
    pbs.await_state(&third, 'C');
}
