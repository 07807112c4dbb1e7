//! `--jobs`: a row for each record.

use pbs_protocol::Record;

use super::{
    sheet::{Cell, Row},
    user_of,
};

/// The columns of `--jobs` that fit a terminal.
pub const IN_TABLE: &[&str] = &[
    "id",
    "name",
    "user",
    "queue",
    "cores",
    "ended",
    "wait",
    "walltime",
    "cpu_time",
    "peak_memory",
    "exit_status",
    "reason",
];

pub fn row_of(record: &Record) -> Row {
    let Record { head, close, used, .. } = record;
    let resources = head.options.resources.iter().map(|(name, value)| format!("{name}={value}"));
    vec![
        ("id", Cell::text(record.id())),
        ("attempt", u64::from(head.attempt).into()),
        ("jobs", record.tally().total().into()),
        ("name", Cell::text(&head.job_name)),
        ("user", Cell::text(user_of(head))),
        ("group", Cell::text(&head.group_name)),
        ("account", Cell::Text(head.account.clone())),
        ("project", Cell::Text(head.project.clone())),
        ("queue", Cell::Text(head.queue.clone())),
        ("resources", Cell::text(resources.collect::<Vec<_>>().join(","))),
        ("nodes", head.nodes.into()),
        ("cores", head.cores.into()),
        ("gpus", head.gpus.into()),
        ("requested_memory", Cell::Bytes(head.requested_memory)),
        ("requested_walltime", Cell::Seconds(head.requested_walltime)),
        ("exec_host", Cell::Text(head.exec_host.clone())),
        ("submitted", Cell::Time(Some(head.created_at))),
        ("started", Cell::Time(head.started_at)),
        ("ended", Cell::Time(Some(close.ended_at))),
        ("wait", Cell::Seconds(record.wait())),
        ("walltime", Cell::Seconds(Some(used.walltime))),
        ("cpu_time", Cell::Seconds(Some(used.cpu_time))),
        ("peak_memory", Cell::Bytes(Some(used.peak_memory))),
        ("bytes_read", Cell::Bytes(Some(used.bytes_read))),
        ("bytes_written", Cell::Bytes(Some(used.bytes_written))),
        ("exit_status", Cell::Whole(close.exit_status.map(i64::from))),
        ("reason", Cell::text(format!("{:?}", close.reason))),
        ("comment", Cell::text(&close.comment)),
    ]
}
