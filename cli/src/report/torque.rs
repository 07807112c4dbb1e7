//! Records as the lines of Torque's accounting log.

use jiff::{Timestamp, tz::TimeZone};
use pbs_crds::Reason;
use pbs_protocol::Record;
use pbs_syntax::{Duration, JobId, Size};

/// In order of time, and within a second in the order of a job's life.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Line {
    pub at: Timestamp,
    id: JobId,
    /// The attempt, and the step within it.
    step: (u32, u8),
    kind: char,
    pub text: String,
}

impl Line {
    pub fn show(&self, zone: &TimeZone) -> String {
        format!("{};{};{};{}\n", time(self.at, zone), self.kind, self.id, self.text)
    }
}

pub fn time(at: Timestamp, zone: &TimeZone) -> String {
    at.to_zoned(zone.clone()).strftime("%m/%d/%Y %H:%M:%S").to_string()
}

/// The log has no quoting, so a blank or a semicolon in a job's name could forge a field.
fn field(name: &str, value: impl ToString) -> String {
    let is_separator = |c: char| c.is_whitespace() || c.is_control() || c == ';';
    format!("{name}={}", value.to_string()).replace(is_separator, "_") + " "
}

/// What the lines of the start and of the end both say.
fn beginning(record: &Record) -> String {
    let head = &record.head;
    let (created, resources) = (head.created_at.as_second(), &head.options.resources);
    let host = head.submit_host.as_ref().map_or(&*head.server, |host| host.as_str());
    let fields = [
        Some(field("user", &head.owner)),
        Some(field("group", &head.group_name)),
        head.account.as_ref().map(|account| field("account", account)),
        head.project.as_ref().map(|project| field("project", project)),
        Some(field("jobname", &head.job_name)),
        head.queue.as_ref().map(|queue| field("queue", queue)),
        Some(field("ctime", created)),
        Some(field("qtime", created)),
        Some(field("etime", head.eligible_at.map_or(created, |at| at.as_second()))),
        // An array's attempts are counted over all its elements.
        (head.element.is_none() && record.array.is_none())
            .then(|| field("start_count", head.attempt)),
        head.started_at.map(|at| field("start", at.as_second())),
        Some(field("owner", format!("{}@{host}", head.owner))),
        head.exec_host.as_ref().map(|hosts| field("exec_host", hosts)),
    ];
    let requested = resources
        .keys()
        .filter(|name| *name != "nodect")
        .filter_map(|name| Some(field(&format!("Resource_List.{name}"), resources.shown(name)?)));
    let nodes = field("Resource_List.nodect", head.nodes);
    fields.into_iter().flatten().chain(requested).chain([nodes]).collect()
}

fn end(record: &Record) -> String {
    let Record { head, close, used, .. } = record;
    let kilobytes = |bytes| format!("{}kb", Size(bytes).kilobytes());
    let fields = [
        beginning(record),
        field("total_execution_slots", head.cores),
        field("unique_node_count", head.nodes),
        field("end", close.ended_at.as_second()),
        // Readers expect a number, and this is Torque's for a job that was deleted.
        field("Exit_status", close.exit_status.unwrap_or(271)),
        field("resources_used.cput", Duration(used.cpu_time)),
        field("resources_used.mem", kilobytes(used.peak_memory)),
        field("resources_used.walltime", Duration(used.walltime)),
        field("resources_used.read", kilobytes(used.bytes_read)),
        field("resources_used.written", kilobytes(used.bytes_written)),
    ];
    fields.concat().trim_end().to_owned()
}

pub fn lines(record: &Record) -> Vec<Line> {
    let Record { head, close, .. } = record;
    // An end in the queue has no attempt, and comes after all of them.
    let (id, attempt) = (record.id(), head.attempt.wrapping_sub(1));
    let line = |at, step, kind, text: &str| Line { at, id, step, kind, text: text.to_owned() };
    let last = |step, kind, text: &str| line(close.ended_at, (attempt, step), kind, text);
    let requestor = close.comment.split_once("at request of ").map(|(_, rest)| rest);
    let requestor = requestor.and_then(|rest| rest.split([' ', ';', ':']).next());
    let queue = head.queue.as_ref().filter(|_| !close.requeued);
    let lines = [
        queue.map(|queue| line(head.created_at, (0, 0), 'Q', field("queue", queue).trim_end())),
        head.started_at.map(|at| line(at, (attempt, 1), 'S', &beginning(record))),
        match (close.reason, requestor) {
            _ if close.requeued => Some(last(2, 'R', "")),
            (Reason::Cancelled, requestor) => {
                let requestor = field("requestor", requestor.unwrap_or(&head.server));
                Some(last(2, 'D', requestor.trim_end()))
            }
            _ => head.started_at.is_none().then(|| last(2, 'A', "")),
        },
        head.started_at.filter(|_| !close.requeued).map(|_| last(3, 'E', &end(record))),
    ];
    lines.into_iter().flatten().collect()
}
