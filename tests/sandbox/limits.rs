//! Just past each limit the answer is a refusal that names it, and one user's flood holds up nobody else.
//! The limits on counts that are too large to reach here are tested on the operator's state.

use std::{io::Read, os::unix::net::UnixStream};

use pbs_protocol::{JobQuery, Selector, commands_client::CommandsClient};
use serde_json::json;

use crate::harness::{Sandbox, assert_has};

const AS_NOBODY: &str = "setpriv --reuid=65534 --regid=65534 --clear-groups";
const SERVICES: &str = "cd $KUBE_PBS_SANDBOX/private; cat operator.pid; echo; cat n1.pid; echo";

/// The operator and the submit host's agent abort if they allocate more than 128 MiB.
fn start_under_a_memory_cap() -> (Sandbox, String) {
    let pbs = Sandbox::start();
    let pids = pbs.sh(SERVICES);
    pids.lines().for_each(|pid| _ = pbs.sh(&format!("prlimit --pid {pid} --data={}", 128 << 20)));
    (pbs, pids)
}

#[test]
fn each_limit_is_reached_and_refused_by_name() {
    let (pbs, services) = start_under_a_memory_cap();
    pbs.patch("pbsserver/pbs", json!({"scheduling": false}));
    let script_of = |bytes: usize| format!("#{}", "x".repeat(bytes - 1));
    let parts = |count| vec!["1"; count].join("+");
    pbs.write("small", "true");
    pbs.write("within", script_of(255 << 10));
    pbs.write("beyond", script_of((256 << 10) + 1));
    let capped = |command: &str| format!("ulimit -d {}; {command}", 64 << 10);

    for command in
        ["qsub -t 1-100000 small", "qsub within", &format!("qsub -l nodes={} small", parts(5000))]
    {
        pbs.sh(&capped(command));
    }
    for (command, words) in [
        ("qsub -t 0-100000 small", "limit is 100000"),
        ("qsub -t 1-4000000000:2 small", "limit is 100000"),
        ("qsub beyond", "256 KiB"),
        ("yes | qsub", "256 KiB"),
        ("MORE=$(head -c 2000 within) qsub -v MORE within", "256 KiB"),
        (&format!("qsub -l nodes={} small", parts(5001)), "limit is 5000 parts"),
    ] {
        let ran = pbs.attempt(&capped(command));
        assert!(
            ran.code > 0 && ran.stdout.is_empty() && ran.stderr.contains(words),
            "{words}: {ran:#?}"
        );
    }

    // What the schema cannot count fails that one job.
    for (name, spec, words) in [
        ("array", json!({"script": "true", "array": "0-100000"}), "limit is 100000"),
        (
            "size",
            json!({"script": script_of(255 << 10), "env": {"MORE": script_of(2000)}}),
            "256 KiB",
        ),
    ] {
        pbs.manifest(name, spec);
        pbs.sh(&format!("kubectl create -f {name}.json"));
        assert_has(pbs.await_phase(name, "Failed")["comment"].as_str().unwrap(), words);
    }
    assert_eq!(pbs.sh("qstat | grep -c ' Q '"), "3");
    assert_eq!(pbs.sh(SERVICES), services);
}

#[tokio::test]
#[ignore = "needs root"]
async fn one_users_flood_holds_up_nobody_else() {
    let (pbs, services) = start_under_a_memory_cap();
    let socket = pbs.root().join("n1/agent.sock");
    let array = pbs.qsub("-t 1-100000 -l nodes=99", "true");

    // Far more commands at once than the socket or the operator admits. Each gets its turn.
    pbs.sh("seq 150 | xargs -P 150 -I N qsub -l nodes=99 -- true > accepted");
    assert_eq!(pbs.sh("sort -u accepted | wc -l; qstat | grep -c ' Q '"), "150\n151");

    // Listings of 100,000 lines that nobody reads. They share a connection with the node's orders.
    let query = JobQuery { selectors: vec![Selector::All], elements: true, ..JobQuery::default() };
    let mut unread = Vec::new();
    for _ in 0..3 {
        let mut client =
            CommandsClient::connect(format!("unix://{}", socket.display())).await.unwrap();
        unread.push(client.jobs(query.clone()).await.unwrap());
    }
    let mut next = pbs.shell(&format!("qstat '{array}[]' > listed")).spawn().unwrap();
    pbs.qsub("-l nodes=n1", "echo ran > ran");
    pbs.await_file("ran");
    pbs.sh(&format!("qdel $(cat accepted); {AS_NOBODY} qstat; {AS_NOBODY} pbsnodes"));
    assert!(next.try_wait().unwrap().is_none(), "a fourth listing did not wait for its turn");
    drop(unread);
    assert!(tokio::task::spawn_blocking(move || next.wait()).await.unwrap().unwrap().success());

    // Connections that never say anything.
    let mut idle: Vec<_> = (0..600).map(|_| UnixStream::connect(&socket).unwrap()).collect();
    assert_eq!(idle[599].read(&mut [0]).unwrap(), 0, "the agent kept more than a user's share");
    pbs.sh(&format!("{AS_NOBODY} qstat"));
    assert_eq!(pbs.sh(SERVICES), services);
}
