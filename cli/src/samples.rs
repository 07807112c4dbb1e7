//! Jobs and a server as the operator describes them, for the tests of what is printed.

use jiff::Zoned;
use pbs_protocol::{JobView, ServerView};
use serde_json::{Value, from_value, json};

pub fn now() -> Zoned {
    "2024-03-04T11:05:14+01:00[+01:00]".parse().unwrap()
}

pub fn server() -> ServerView {
    let view = json!({
        "spec": {"serverName": "srv", "defaultQueue": "batch", "comment": "down on Friday"},
        "status": {}, "jobs": {"running": 2, "queued": 1, "completed": 4}, "version": "1.2.3",
    });
    from_value(view).unwrap()
}

fn job(id: &str, owner: &str, options: Value, mut status: Value, more: Value) -> JobView {
    status["observedGeneration"] = 1.into();
    status["queue"] = "batch".into();
    let mut job = json!({
        "id": id, "owner": owner, "group": "users", "created_at": "2024-03-04T10:00:00Z",
        "node_count": 1, "cores": 1, "options": options, "status": status,
    });
    job.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    from_value(job).unwrap()
}

/// One that runs, an element that waits, an array under way, one held, and two that have ended.
pub fn jobs() -> Vec<JobView> {
    let started = "2024-03-04T10:00:02Z";
    let run = |index: Option<u32>| {
        let node = json!({"node": "n01", "cores": "0-3", "gpus": "1", "memory": [], "ranks": 4, "incarnation": ""});
        json!({"attempt": 1, "index": index, "startedAt": started, "nodes": [node]})
    };
    let outlook = |position, start: &str| {
        json!({"outlook": {
            "estimated_start": start, "is_reserved": position == 0, "position": position,
            "priority": [["queue", 100.0], ["waiting time", 5.2 - f64::from(position)]],
        }})
    };
    vec![
        job(
            "101.srv",
            "alice",
            json!({
                "jobName": "sim", "workDir": "/home/alice", "resources": {"nodes": "2:ppn=4", "walltime": 3600},
                "env": {"PBS_O_HOME": "/home/alice", "PBS_O_LOGNAME": "alice", "LIST": "a,b\njob_state = C"},
                "binaryEnv": {"LATIN": "Y2Fm6Q=="},
            }),
            json!({
                "phase": "Running", "execHost": "n01/0-3+n02/0-3", "attempts": 1, "runs": [run(None)],
                "eligibleAt": "2024-03-04T10:00:00Z", "startedAt": started,
                "usage": {"walltime": "312", "cput": "41:10", "mem": "812344kb"},
            }),
            json!({
                "node_count": 2, "cores": 8, "session": 4242,
                "submission": {"number": 101, "host": "login1", "args": "sim.sh"},
            }),
        ),
        job(
            "102[7].srv",
            "bob",
            json!({"jobName": "postprocess the results", "resources": {"mem": "4Gi", "walltime": "30:00"}}),
            json!({"phase": "Queued", "comment": "Not Running: 1 core is needed and 0 are free"}),
            outlook(1, "2024-03-06T14:00:00Z"),
        ),
        job(
            "103[].old",
            "alice",
            json!({"jobName": "sweep", "array": "1-4%1"}),
            json!({
                "phase": "Running", "startedAt": started, "runs": [run(Some(2))], "attempts": 2,
                "array": {"queued": "3-4", "failed": "1", "succeeded": 0},
            }),
            outlook(0, "2024-03-04T11:00:02Z"),
        ),
        job(
            "104.srv",
            "a_user_with_a_long_name",
            json!({
                "jobName": "later", "account": "chem", "project": "p1", "priority": -5, "rerunnable": false,
                "executionTime": "2024-03-09T08:00:00Z", "depend": "afterok:101.srv", "umask": "022",
                "join": "oe", "outputPath": "/tmp/later.log", "mailUsers": "a@example.org",
            }),
            json!({"phase": "Held", "comment": "Not Running: waits for 101.srv", "warnings": ["no mail is sent"]}),
            json!({"holds": ["system", "user"]}),
        ),
        job(
            "105.srv",
            "bob",
            json!({"jobName": "slow", "resources": {"walltime": 120}}),
            json!({
                "phase": "Failed", "exitStatus": -11, "execHost": "n02/5", "attempts": 1, "startedAt": started,
                "finishedAt": "2024-03-04T10:02:03Z", "usage": {"walltime": "121", "cput": "2", "mem": "1mb"},
            }),
            json!({}),
        ),
        job(
            "106.srv",
            "bob",
            json!({"jobName": "123"}),
            json!({"phase": "Cancelled", "finishedAt": started, "comment": "deleted at request of bob"}),
            json!({}),
        ),
    ]
}
