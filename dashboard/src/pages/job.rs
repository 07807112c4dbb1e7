//! One job: why it waits or ended, what it asked for, what it has used, and what has happened.
//!
//! Fields are picked one by one, so nothing that a job gains is shown by accident.

use askama::Template;
use jiff::Timestamp;
use pbs_crds::Phase;
use pbs_protocol::JobView;
use pbs_syntax::{Duration, Part, ResourceList, Size};

use crate::{
    charts::{Command, Meter},
    words::{self, count, counted},
};

const MOST_HOSTS: usize = 60;

#[derive(Template)]
#[template(path = "job.html")]
pub struct JobPage<'a> {
    job: &'a JobView,
    history: Vec<Event>,
    usage: Vec<Meter>,
    elements: Vec<Meter>,
    /// Each with the slots there.
    hosts: Vec<(String, String)>,
    more_hosts: usize,
    priority: Vec<(String, String)>,
    facts: Vec<(String, String)>,
    commands: Vec<Command>,
}

struct Event {
    label: String,
    at: Timestamp,
    distance: String,
    is_expected: bool,
}

pub fn phase(job: &JobView) -> String {
    format!("{:?}", job.status.phase.unwrap_or(Phase::Queued))
}

/// In seconds.
pub fn walltime_limit(job: &JobView) -> Option<u64> {
    Some(job.options.resources.value("walltime")?.parse::<Duration>().ok()?.0)
}

pub fn resources(list: &ResourceList) -> Vec<(String, String)> {
    list.keys().filter_map(|name| Some((name.clone(), list.shown(name)?))).collect()
}

pub fn page(job: &JobView, now: Timestamp) -> JobPage<'_> {
    let status = &job.status;
    let placed = status.exec_host.iter().flat_map(|hosts| hosts.split('+'));
    let placed = placed.filter_map(|host| host.split_once('/'));
    let mut hosts: Vec<_> = placed.map(|(node, slots)| (node.into(), slots.into())).collect();
    if hosts.is_empty() {
        let slices = status.runs.iter().flat_map(|run| &run.nodes).map(|placed| &placed.slice);
        hosts.extend(slices.map(|slice| (slice.node.to_string(), slice.cores.to_string())));
    }
    let more_hosts = hosts.drain(hosts.len().min(MOST_HOSTS)..).count();

    let outlook = job.outlook.clone().unwrap_or_default();
    let place = outlook.position.map(|ahead| ("Place in line".to_owned(), count(ahead + 1)));
    let parts = outlook.priority.iter().filter(|(_, part)| part.abs() >= 0.05);
    let parts = parts.map(|(name, part)| (words::sentence(name), format!("{part:+.1}")));

    let size = format!("{} on {}", counted(job.cores, "core"), counted(job.node_count, "node"));
    let facts = [
        ("Size", Some(size).filter(|_| job.cores > 0)),
        ("Array", job.options.array.as_ref().map(|array| array.0.clone())),
        ("Account", job.options.account.clone()),
        ("Project", job.options.project.clone()),
        ("Priority", job.options.priority.map(|priority| priority.to_string())),
        ("Depends on", job.options.depend.clone()),
    ];
    let facts = facts.into_iter().filter_map(|(label, text)| Some((label.to_owned(), text?)));
    JobPage {
        job,
        history: history(job, now),
        usage: usage(job),
        elements: elements(job),
        hosts,
        more_hosts,
        priority: place.into_iter().chain(parts).collect(),
        facts: facts.chain(resources(&job.options.resources)).collect(),
        commands: commands(job),
    }
}

fn history(job: &JobView, now: Timestamp) -> Vec<Event> {
    let status = &job.status;
    let is_plain = status.array.is_none();
    let started = match status.attempts {
        attempts @ 2.. if is_plain => format!("Started, {attempts} attempts in all"),
        _ => "Started".to_owned(),
    };
    let ended = match status.exit_status {
        Some(code) => format!("{}, with exit status {code}", phase(job)),
        None => phase(job),
    };
    let outlook = job.outlook.clone().unwrap_or_default();
    let start = if outlook.is_reserved { "Reserved start" } else { "Estimated start" };
    let deadline = status.usage.zip(walltime_limit(job)).and_then(|(usage, limit)| {
        let left = Duration(limit.saturating_sub(usage.walltime.0));
        now.checked_add(left.to_std()).ok()
    });
    let is_running = is_plain && status.phase == Some(Phase::Running);
    let events = [
        ("Submitted".to_owned(), Some(job.created_at), false),
        ("Free to start".to_owned(), status.eligible_at, false),
        (started, status.started_at, false),
        (ended, status.finished_at, false),
        (start.to_owned(), outlook.estimated_start, true),
        ("Walltime ends".to_owned(), deadline.filter(|_| is_running), true),
    ];
    let event = |(label, at, is_expected): (String, Option<Timestamp>, bool)| {
        Some(Event { label, at: at?, distance: words::relative(at?, now), is_expected })
    };
    events.into_iter().filter_map(event).collect()
}

fn usage(job: &JobView) -> Vec<Meter> {
    let Some(usage) = job.status.usage else { return Vec::new() };
    let against = |label, used: u64, limit: Option<u64>, show: fn(u64) -> String| match limit {
        Some(limit) => {
            let text = format!("{} of {}", show(used), show(limit));
            let meter = Meter::new(label, text, used as f64, limit as f64);
            Meter { is_alarming: meter.percent >= Some(95.0), ..meter }
        }
        None => Meter::new(label, show(used), 0.0, 0.0),
    };
    // An array's times are sums over its elements, which no one limit applies to.
    let walltime = walltime_limit(job).filter(|_| job.status.array.is_none());
    let memory = job.options.resources.value("mem").and_then(|size| size.parse::<Size>().ok());
    let (used, held) = (usage.cput.0 as f64, usage.walltime.0 as f64 * job.cores as f64);
    let cpu = match words::duration(usage.cput.0) {
        time if held > 0.0 => format!("{time} · {} of its cores", words::percent(used / held)),
        time => time,
    };
    let bytes = |size| words::bytes(size as f64);
    vec![
        against("Walltime", usage.walltime.0, walltime, words::duration),
        Meter::new("CPU time", cpu, used, held),
        against("Peak memory", usage.mem.0, memory.map(|size| size.0), bytes),
        against("Read", usage.read.0, None, bytes),
        against("Written", usage.written.0, None, bytes),
    ]
}

fn elements(job: &JobView) -> Vec<Meter> {
    let Some(array) = &job.status.array else { return Vec::new() };
    let parts = [
        ("Waiting", array.queued.len()),
        ("Running", job.status.runs.len() as u64),
        ("Succeeded", array.succeeded),
        ("Failed", array.failed.len()),
        ("Cancelled", array.cancelled.len()),
    ];
    let all: u64 = parts.iter().map(|(_, part)| part).sum();
    let meter = |(label, part)| Meter {
        is_alarming: label == "Failed",
        ..Meter::new(label, count(part), part as f64, all as f64)
    };
    parts.into_iter().filter(|(_, part)| *part > 0).map(meter).collect()
}

fn commands(job: &JobView) -> Vec<Command> {
    let phase = job.status.phase.unwrap_or(Phase::Queued);
    let has_output = job.status.started_at.is_some() && job.id.part != Part::Array;
    let commands = [
        ("Show it in full", "qstat -f", true),
        ("Read its output", "kube-pbs logs", has_output),
        ("Show its records", "tracejob", true),
        ("Hold it", "qhold", matches!(phase, Phase::Queued | Phase::Waiting)),
        ("Release it", "qrls", phase == Phase::Held),
        ("Resume it", "qsig -s resume", phase == Phase::Suspended),
        ("Run it again", "qrerun", phase == Phase::Running),
        ("Cancel it", "qdel", !phase.is_final()),
    ];
    let fitting = commands.into_iter().filter(|(.., fits)| *fits);
    fitting.map(|(purpose, program, _)| Command::new(purpose, program, job.id)).collect()
}
