use clap::Parser;
use insta::assert_snapshot;
use serde_json::{from_value, json};

use super::*;

fn nodes() -> Vec<NodeView> {
    let facts = json!({"domains": [], "cores": ["0,4", "1,5", "2,6", "3,7"], "isolation": "cgroup-v2", "uname": "Linux n01 6.1.0 x86_64"});
    from_value(json!([
        {
            "name": "n01", "spec": {}, "jobs": [["0-1,3", "101.srv"], ["2", "103[1].srv"]],
            "used_memory": "6gb", "used_gpus": 1, "suspended_jobs": 1,
            "status": {"state": "job-exclusive", "np": 4, "used": 4, "gpus": 2, "memory": "64gb", "properties": ["ib", "big"], "facts": facts},
        },
        {
            "name": "n02.cluster.example.org", "spec": {"offline": true, "note": "fan <b> & \"psu\" | ticket\n     np = 9"}, "jobs": [],
            "status": {"state": "preparing,offline"},
        },
    ]))
    .unwrap()
}

#[test]
fn as_torque() {
    let nodes = nodes();
    let views = [
        blocks(&nodes, torque::attributes),
        torque::states(&nodes, false),
        torque::states(&nodes, true),
        torque::xml(&nodes),
    ];
    assert_snapshot!(views.join("\n"));
}

#[test]
fn as_openpbs() {
    let nodes = nodes();
    let site = Site::new(
        from_value(json!({"spec": {}, "status": {}, "jobs": {}, "version": "1.0"})).unwrap(),
        None,
    );
    let summary = |with_jobs, is_long| Summary { with_jobs, is_long };
    let views = [
        blocks(&nodes, openpbs::attributes),
        openpbs::states(&nodes),
        openpbs::table(&nodes, summary(false, false)),
        openpbs::table(&nodes, summary(true, true)),
        openpbs::dsv(&nodes, None, "|"),
        openpbs::dsv(&nodes, Some(summary(true, false)), ";"),
        openpbs::json(&nodes, None, &site, jiff::Timestamp::UNIX_EPOCH),
        openpbs::json(&nodes[..1], Some(summary(true, false)), &site, jiff::Timestamp::UNIX_EPOCH),
    ];
    assert_snapshot!(views.join("\n"));
}

#[test]
fn filters_follow_torque() {
    let states = ["free", "job-exclusive", "offline,job-exclusive", "down", "preparing"];
    let listed = |filter| states.map(|state| u8::from(is_in(state, filter).unwrap()));
    assert_eq!(listed("up"), [1, 1, 0, 0, 0]);
    assert_eq!(listed("unusable"), [0, 0, 1, 1, 1]);
    assert_eq!(listed("down"), [0, 0, 0, 1, 1]);
    assert_eq!(listed("active"), [0, 1, 1, 0, 0]);
    assert_eq!(is_in("free", "n01"), None);
}

#[test]
fn a_delimiter_is_not_empty() {
    let read = |delimiter| Args::try_parse_from(["pbsnodes", "-F", "dsv", "-D", delimiter]);
    assert!(read(";").is_ok() && read("").is_err());
}
