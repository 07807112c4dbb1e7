//! The layouts, to the column. Trailing blanks are part of them.

use jiff::tz::TimeZone;
use pbs_protocol::{JobView, QueueView};
use serde_json::{from_value, json};

use super::{full, queues, tables};

fn jobs() -> Vec<JobView> {
    let jobs = json!([
        {
            "id": "101", "owner": "alice", "created_at": "2024-03-04T10:00:00Z", "node_count": 2, "cores": 8, "session": 4242,
            "options": {
                "jobName": "sim", "workDir": "/home/alice", "resources": {"nodes": "2:ppn=4", "walltime": 3600},
                "env": {"PBS_O_HOME": "/home/alice", "PBS_O_LOGNAME": "alice", "LIST": "a,b\njob_state = C"},
            },
            "submission": {"number": 101, "host": "login1", "args": "sim.sh"},
            "status": {
                "observedGeneration": 1, "phase": "Running", "queue": "batch", "execHost": "n01/0-3+n02/0-3", "attempts": 1,
                "startedAt": "2024-03-04T10:00:02Z", "usage": {"walltime": "312", "cput": "41:10", "mem": "812344kb"},
            },
        },
        {
            "id": "102[7]", "owner": "bob", "created_at": "2024-03-04T10:00:00Z", "node_count": 1, "cores": 1,
            "options": {"jobName": "postprocess the results", "resources": {"mem": "4Gi", "walltime": "30:00"}},
            "status": {"observedGeneration": 1, "phase": "Queued", "queue": "batch"},
        },
    ]);
    from_value(jobs).unwrap()
}

#[test]
fn job_tables() {
    insta::assert_snapshot!(tables::plain(&jobs()) + &tables::wide(&jobs(), true));
}

#[test]
fn job_in_full() {
    insta::assert_snapshot!(full::job(&jobs()[0], &TimeZone::UTC));
}

#[test]
fn queue_views() {
    let views: Vec<QueueView> = from_value(json!([
        {"name": "batch", "spec": {"resourcesMax": {"walltime": "24:00:00"}}, "jobs": {"running": 2, "queued": 1}},
        {
            "name": "debug", "jobs": {},
            "spec": {"enabled": false, "started": false, "maxRunning": 4, "resourcesMax": {"mem": "8gb", "walltime": 1800, "nodect": 2}},
        },
    ]))
    .unwrap();
    insta::assert_snapshot!(
        queues::limits(&views) + &queues::counts(&views) + &queues::full(&views[0])
    );
}
