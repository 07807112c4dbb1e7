//! Asking for jobs, and the facts about one that several commands show.

use std::borrow::Cow;

use jiff::{Timestamp, tz::TimeZone};
use pbs_crds::{Dialect, PbsQueue, Phase};
use pbs_protocol::{JobQuery, JobView, QueueView, Selector};
use pbs_syntax::{Duration, IndexSet, JobId, Refusal};

use crate::{cluster, server::Server};

pub async fn list(
    server: &Server,
    query: &JobQuery,
) -> Result<(Vec<JobView>, Vec<Refusal>), Refusal> {
    list_as(server, query, |job| Some(*job)).await
}

/// See [`Server::list_as`].
pub async fn list_as<Kept>(
    server: &Server,
    query: &JobQuery,
    digest: impl Fn(Box<JobView>) -> Option<Kept>,
) -> Result<(Vec<Kept>, Vec<Refusal>), Refusal> {
    server.list_as(async |server| server.jobs(query.clone()).await, digest).await
}

/// The queues whose jobs `-e` leaves out; none unless `is_asked`.
pub async fn route_queues(server: &Server, is_asked: bool) -> Result<Vec<QueueView>, Refusal> {
    let all = if is_asked { cluster::queues(server).await? } else { Vec::new() };
    Ok(all.into_iter().filter(|queue| queue.spec.is_route()).collect())
}

pub fn is_in_any(job: &JobView, queues: &[QueueView]) -> bool {
    queues.iter().any(|view| queue(job).is_some_and(|own| PbsQueue::object_name(own) == view.name))
}

/// The jobs of `queue`, `queue@server` or `@server`.
pub fn destination(text: &str) -> Selector {
    match local_part(text) {
        "" => Selector::All,
        queue => Selector::Queue(queue.to_owned()),
    }
}

/// One malformed id does not keep a command from the others.
pub fn read_ids(operands: &[String]) -> (Vec<JobId>, Vec<Refusal>) {
    let (mut ids, mut refusals) = (Vec::new(), Vec::new());
    for operand in operands {
        match operand.parse() {
            Ok(id) => ids.push(id),
            Err(refusal) => refusals.push(refusal),
        }
    }
    (ids, refusals)
}

/// The `name` of `name@host`. There is only one server.
pub fn local_part(name: &str) -> &str {
    name.split('@').next().unwrap_or(name)
}

pub fn is_finished(job: &JobView) -> bool {
    job.status.phase.is_some_and(Phase::is_final)
}

pub fn state(job: &JobView, dialect: Dialect) -> char {
    let has_begun = job.status.array.is_some() && job.status.started_at.is_some();
    match (job.status.phase.unwrap_or(Phase::Queued), dialect) {
        (Phase::Queued | Phase::Running, Dialect::OpenPbs) if has_begun => 'B',
        (Phase::Queued, _) => 'Q',
        (Phase::Held, _) => 'H',
        (Phase::Waiting, _) => 'W',
        (Phase::Running, _) => 'R',
        (Phase::Suspended, _) => 'S',
        (Phase::Exiting, _) => 'E',
        (Phase::Succeeded | Phase::Failed | Phase::Cancelled, Dialect::Torque) => 'C',
        (_, Dialect::OpenPbs) if job.id.index().is_some() => 'X',
        (_, Dialect::OpenPbs) => 'F',
    }
}

/// Torque adds an element's index.
pub fn name(job: &JobView, dialect: Dialect) -> Cow<'_, str> {
    let name = job.options.job_name.as_deref().unwrap_or_default();
    match (job.id.index(), dialect) {
        (Some(index), Dialect::Torque) => format!("{name}-{index}").into(),
        _ => name.into(),
    }
}

pub fn queue(job: &JobView) -> Option<&str> {
    job.status.queue.as_deref().or(job.options.queue.as_deref())
}

pub fn group(job: &JobView) -> &str {
    job.options.group.as_deref().unwrap_or(&job.group)
}

pub fn session(job: &JobView) -> Option<i32> {
    job.session.filter(|session| *session > 0)
}

pub fn estimated_start(job: &JobView) -> Option<Timestamp> {
    job.outlook.as_ref()?.estimated_start
}

/// The job's `walltime` or `cput`.
pub fn time_limit(job: &JobView, resource: &str) -> Option<Duration> {
    job.options.resources.value(resource)?.parse().ok()
}

/// What `-a` said. A manifest's date counts from its creation, in UTC.
pub fn earliest_start(job: &JobView) -> Option<Timestamp> {
    let date = job.options.execution_time.as_ref()?;
    pbs_syntax::read_date(&date.0, &job.created_at.to_zoned(TimeZone::UTC)).ok()
}

/// The job's nodes, each with its number of cores there.
pub fn hosts(job: &JobView) -> impl Iterator<Item = (&str, u64)> {
    let entries = job.status.exec_host.iter().flat_map(|list| list.split('+'));
    entries.filter_map(|entry| {
        let (host, slots) = entry.split_once('/')?;
        Some((host, slots.parse::<IndexSet>().ok()?.len()))
    })
}

pub fn exec_host(job: &JobView, dialect: Dialect) -> Option<String> {
    let counted = |(host, cores)| match cores {
        1 => format!("{host}/0"),
        _ => format!("{host}/0*{cores}"),
    };
    match dialect {
        Dialect::Torque => job.status.exec_host.clone(),
        Dialect::OpenPbs => hosts(job).map(counted).reduce(|all, next| all + "+" + &next),
    }
}

/// Scripts split the rows of a table at blanks, so a value must stay one word.
pub fn word(text: &str) -> Cow<'_, str> {
    let parts_words = |c: char| c.is_whitespace() || c.is_control();
    if text.contains(parts_words) { text.replace(parts_words, "_").into() } else { text.into() }
}
