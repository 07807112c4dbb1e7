//! `tracejob`: a job's history, put together from its status and its accounting records.

use std::{
    collections::HashMap,
    io::{self, Write},
    path::PathBuf,
};

use clap::ValueEnum;
use jiff::{Timestamp, ToSpan, Zoned, tz::TimeZone};
use pbs_protocol::{JobQuery, JobView, Record, RecordQuery, Selector};
use pbs_syntax::{Duration, ErrorCode, JobId, Size};

use crate::{
    Failure,
    attributes::one_line,
    jobs,
    report::{read_records, torque},
    server::Route,
};

/// The column in which messages begin.
const INDENT: usize = 26;

/// Show a job's history
#[derive(clap::Parser)]
pub struct Args {
    /// Show only the last DAYS days, of which today is the first [default: all]
    #[arg(short = 'n', value_parser = clap::value_parser!(u16).range(1..))]
    days: Option<u16>,
    /// Wrap lines at this column
    #[arg(short = 'w', value_name = "COLUMNS", value_parser = clap::value_parser!(u16).range(40..))]
    width: Option<u16>,
    /// Leave out the accounting lines (A)
    #[arg(short = 'a')]
    no_accounting: bool,
    /// Leave out the server's lines (S)
    #[arg(short = 's')]
    no_server: bool,
    /// Leave out the scheduler's lines (L)
    #[arg(short = 'l')]
    no_scheduler: bool,
    /// Leave out the nodes' lines (M)
    #[arg(short = 'm')]
    no_nodes: bool,
    /// Leave out this class of event; may be repeated
    #[arg(short = 'f', value_name = "CLASS")]
    hidden: Vec<Class>,
    /// Show one message at most COUNT times
    #[arg(short = 'c', default_value = "15")]
    count: usize,
    /// Show a message however often it is repeated
    #[arg(short = 'z')]
    all_repeats: bool,
    /// Do not complain of what cannot be found
    #[arg(short = 'q')]
    quiet: bool,
    /// Say how many records were found
    #[arg(short = 'v')]
    verbose: bool,
    /// Refused, as there are no log files
    #[arg(short = 'p', value_name = "DIRECTORY")]
    home: Option<PathBuf>,
    #[arg(required = true, value_name = "ID")]
    jobs: Vec<JobId>,
}

/// Torque's classes. Only `job`, `job_usage` and `sched` have events here.
#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
enum Class {
    Error,
    System,
    Admin,
    Job,
    JobUsage,
    Security,
    Sched,
    Debug,
    Debug2,
}

struct Event {
    at: Timestamp,
    /// The letter of the log in which Torque would have it.
    log: char,
    class: Class,
    message: String,
}

/// `records` are in the order of their ends.
fn events(job: &JobView, records: &[Record], now: Timestamp) -> Vec<Event> {
    let mut events = Vec::new();
    let mut add = |at, log, class, message| events.push(Event { at, log, class, message });
    let JobView { id, owner, created_at, options, status, .. } = job;
    let name = options.job_name.as_deref().unwrap_or_default();
    let queue = jobs::queue(job).unwrap_or_default();
    let message = format!("Job Queued, owner = {owner}, job name = {name}, queue = {queue}");
    add(*created_at, 'S', Class::Job, message);
    for warning in &status.warnings {
        add(*created_at, 'S', Class::Job, format!("warning: {warning}"));
    }
    let run = |hosts: &Option<String>| {
        hosts.as_ref().map_or("Job Run".to_owned(), |hosts| format!("Job Run on {hosts}"))
    };
    for record @ Record { head, close, used, .. } in records {
        // The lines of a whole array would otherwise not say which element they are about.
        let element = head.element.filter(|_| id.index().is_none());
        let mut add = |at, log, class, message: String| {
            let label = element.map(|index| format!("[{index}] ")).unwrap_or_default();
            add(at, log, class, label + &message);
        };
        if let Some(at) = head.started_at {
            add(at, 'S', Class::Job, run(&head.exec_host));
            let (cput, walltime) = (Duration(used.cpu_time), Duration(used.walltime));
            let status = close.exit_status.map(|status| format!("Exit_status={status} "));
            let message = format!(
                "{}resources_used.cput={cput} resources_used.mem={}kb resources_used.walltime={walltime}",
                status.unwrap_or_default(),
                Size(used.peak_memory).kilobytes()
            );
            add(close.ended_at, 'M', Class::JobUsage, message);
        }
        let word = if close.requeued { "requeued" } else { "ended" };
        add(close.ended_at, 'S', Class::Job, format!("Job {word}: {}", close.comment));
        for line in torque::lines(record).into_iter().filter(|line| !line.text.is_empty()) {
            add(line.at, 'A', Class::Job, line.text);
        }
    }
    // What has no record yet.
    let has_ended = records.iter().any(|record| !record.close.requeued);
    let latest = status.runs.last().filter(|_| id.index().is_none() && status.array.is_none());
    let start = latest.map(|run| run.started_at).or(status.started_at);
    if let Some(at) = start.filter(|_| !has_ended && status.exec_host.is_some()) {
        add(at, 'S', Class::Job, run(&status.exec_host));
    }
    match (&status.comment, jobs::is_finished(job)) {
        (Some(comment), false) => add(now, 'L', Class::Sched, comment.clone()),
        (comment, true) if !has_ended => {
            let phase = status.phase.map(|phase| format!("{phase:?}"));
            let message =
                format!("Job has ended: {}", comment.clone().or(phase).unwrap_or_default());
            add(status.finished_at.unwrap_or(now), 'S', Class::Job, message);
        }
        _ => {}
    }
    events.sort_by_key(|event| event.at);
    events
}

impl Args {
    fn show(&self, id: JobId, events: &[Event], now: &Zoned) -> String {
        let earliest = self.days.and_then(|days| {
            let day = now.start_of_day().ok()?.checked_sub((i64::from(days) - 1).days());
            day.ok().map(|day| day.timestamp())
        });
        let mut repeats = HashMap::new();
        let shown = events.iter().filter(|event| {
            let is_left_out = match event.log {
                'A' => self.no_accounting,
                'S' => self.no_server,
                'L' => self.no_scheduler,
                _ => self.no_nodes,
            };
            let seen = repeats.entry(&event.message).or_insert(0);
            *seen += 1;
            !is_left_out
                && !self.hidden.contains(&event.class)
                && earliest.is_none_or(|earliest| earliest <= event.at)
                && (self.all_repeats || *seen <= self.count)
        });
        let rows: String = shown.map(|event| self.row(event, now.time_zone())).collect();
        format!("\nJob: {id}\n\n{rows}")
    }

    /// Wraps between words, and only if asked, so that `grep` finds a whole event.
    fn row(&self, event: &Event, zone: &TimeZone) -> String {
        let mut row = format!("{:<20} {:<5}", torque::time(event.at, zone), event.log);
        let (width, mut column) = (self.width.map_or(usize::MAX, usize::from), INDENT);
        for word in one_line(&event.message).split_whitespace() {
            let length = word.chars().count();
            if column > INDENT && column + 1 + length > width {
                row += &format!("\n{:INDENT$}", "");
                column = INDENT;
            } else if column > INDENT {
                row.push(' ');
                column += 1;
            }
            row += word;
            column += length;
        }
        row + "\n"
    }
}

/// As in Torque, finding nothing is no failure.
pub async fn run(name: &str, args: Args, route: Route) -> Result<u8, Failure> {
    if args.home.is_some() {
        return Err(ErrorCode::Usage.because("there are no log files to search; remove -p").into());
    }
    let (server, now) = (route.server().await?, Zoned::now());
    for id in args.jobs.iter().copied() {
        let query =
            JobQuery { selectors: vec![Selector::Id(id)], history: true, ..Default::default() };
        let (jobs, mut complaints) = jobs::list(&server, &query).await?;
        let mut records = Vec::new();
        for only_kept in [false, true] {
            let query = RecordQuery { job: Some(id), only_kept, ..RecordQuery::default() };
            let take = |record| {
                records.push(record);
                Ok(())
            };
            let Err(Failure(refusals)) = read_records(&server, &query, take).await else { break };
            complaints.extend(refusals);
            records.clear();
        }
        complaints.dedup();
        for complaint in complaints.iter().filter(|_| !args.quiet) {
            writeln!(io::stderr(), "{name}: {}", complaint.torque_text())?;
        }
        if args.verbose {
            writeln!(io::stderr(), "{name}: {id} has {} accounting records", records.len())?;
        }
        if let Some(job) = jobs.first() {
            let events = events(job, &records, now.timestamp());
            io::stdout().write_all(args.show(job.id, &events, &now).as_bytes())?;
        }
    }
    Ok(0)
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_requeued_job_as_it_waits_and_when_it_is_over() {
        let (records, now) = (crate::report::tests::history(), "2024-03-05T09:00Z[UTC]");
        let now: Zoned = now.parse().unwrap();
        let show = |options: &str, status: serde_json::Value, records: &[Record]| {
            let job = json!({
                "id": "2.pbs", "owner": "bob", "created_at": records[0].head.created_at,
                "options": {"jobName": "sim", "queue": "batch"}, "status": status,
                "node_count": 1, "cores": 2,
            });
            let job: JobView = serde_json::from_value(job).unwrap();
            let args = Args::parse_from(format!("tracejob {options} 2").split_whitespace());
            format!(
                "$ tracejob {options}{}",
                args.show(job.id, &events(&job, records, now.timestamp()), &now)
            )
        };
        let waiting = json!({"observedGeneration": 1, "phase": "Queued", "comment": "Not Running"});
        let over = json!({"observedGeneration": 1, "phase": "Succeeded"});
        let texts = [
            show("-a", waiting.clone(), &records[1..2]),
            show("-n 1", waiting, &records[1..2]),
            show("-w 80", over.clone(), &records[1..3]),
            show("-a -f job_usage -c 1", over, &records[1..3]),
        ];
        insta::assert_snapshot!(texts.join("\n"));
    }
}
