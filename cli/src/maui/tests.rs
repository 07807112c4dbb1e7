use clap::Parser;
use pbs_protocol::NodeView;
use serde_json::{from_value, json};

use super::*;
use crate::samples;

#[test]
fn showq_showstart_and_checkjob() {
    let (clock, jobs) = (Clock(samples::now()), samples::jobs());
    let node = |name, jobs| {
        let status = pbs_crds::PbsNodeStatus { np: 8, ..Default::default() };
        let view = json!({"name": name, "spec": {}, "status": status, "jobs": jobs});
        from_value::<NodeView>(view).unwrap()
    };
    let nodes = [node("n01", json!([["0-3", "101"], ["4", "103[2]"]])), node("n03", json!([]))];
    let mut text = String::new();
    for line in ["showq", "showq -i", "showq -b"] {
        let report = clock.queue(&showq::Args::parse_from(line.split(' ')), &jobs, &nodes);
        text += &format!("$ {line}\n{report}");
    }
    for job in &jobs[..4] {
        let start = clock.start(job).unwrap_or_else(|refusal| format!("{refusal}\n"));
        let id = short(job.id);
        text += &format!("$ showstart {id}\n{start}$ checkjob -v {id}\n{}", clock.check(job, true));
    }
    insta::assert_snapshot!(text);
}
