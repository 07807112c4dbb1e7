//! `showq`, `showstart` and `checkjob` are laid out as Maui's are. These are the words they share.

pub mod checkjob;
pub mod showq;
pub mod showstart;
#[cfg(test)]
mod tests;

use jiff::{Timestamp, Zoned};
use pbs_crds::Phase;
use pbs_protocol::{JobQuery, JobView, Selector};
use pbs_syntax::{Duration, JobId, Part, Refusal};

use crate::{attributes::one_line, jobs, server::Route};

async fn with_outlook(
    operands: &[String],
    route: Route,
) -> Result<(Vec<JobView>, Vec<Refusal>), Refusal> {
    let (ids, malformed) = jobs::read_ids(operands);
    let selectors = ids.into_iter().map(Selector::Id).collect();
    let query = JobQuery { selectors, outlook: true, ..JobQuery::default() };
    let (jobs, refused) = jobs::list(&route.server().await?, &query).await?;
    Ok((jobs, [malformed, refused].concat()))
}

/// Maui leaves the server's name off.
fn short(id: JobId) -> String {
    match id.part {
        Part::Job => id.number.to_string(),
        Part::Array => format!("{}[]", id.number),
        Part::Element(index) => format!("{}[{index}]", id.number),
    }
}

/// `[-][D:]HH:MM:SS`.
fn span(seconds: i64) -> String {
    let (sign, seconds) = (if seconds < 0 { "-" } else { "" }, seconds.unsigned_abs());
    match (seconds / 86_400, Duration(seconds % 86_400)) {
        (0, rest) => format!("{sign}{rest}"),
        (days, rest) => format!("{sign}{days}:{rest}"),
    }
}

fn walltime(job: &JobView) -> Option<i64> {
    jobs::time_limit(job, "walltime")?.0.try_into().ok()
}

fn span_or_infinity(seconds: Option<i64>) -> String {
    seconds.map_or("INFINITY".to_owned(), span)
}

fn plural(count: impl TryInto<u8>) -> &'static str {
    if count.try_into().is_ok_and(|count| count == 1) { "" } else { "s" }
}

/// Whether the job, or an element of the array, has yet to start.
fn waits(job: &JobView) -> bool {
    match &job.status.array {
        Some(array) => !array.queued.is_empty(),
        None => {
            matches!(job.status.phase, None | Some(Phase::Queued | Phase::Held | Phase::Waiting))
        }
    }
}

fn state(job: &JobView) -> &'static str {
    match job.status.phase.unwrap_or(Phase::Queued) {
        Phase::Queued => "Idle",
        Phase::Held => "Hold",
        Phase::Waiting => "Deferred",
        Phase::Running => "Running",
        Phase::Suspended => "Suspended",
        Phase::Exiting => "Exiting",
        Phase::Succeeded | Phase::Failed => "Completed",
        Phase::Cancelled => "Removed",
    }
}

fn position(job: &JobView) -> Option<u64> {
    job.outlook.as_ref()?.position
}

fn priority(job: &JobView) -> f64 {
    job.outlook.iter().flat_map(|outlook| &outlook.priority).fold(0.0, |sum, (_, part)| sum + part)
}

fn is_reserved(job: &JobView) -> bool {
    job.outlook.as_ref().is_some_and(|outlook| outlook.is_reserved)
}

fn comment(job: &JobView) -> String {
    one_line(job.status.comment.as_deref().unwrap_or_default()).into_owned()
}

/// The moment and the time zone that a report is for.
struct Clock(Zoned);

impl Clock {
    fn date(&self, time: Timestamp) -> String {
        self.0.time_zone().to_datetime(time).strftime("%a %b %e %H:%M:%S").to_string()
    }

    fn seconds_to(&self, time: Timestamp) -> i64 {
        time.as_second() - self.0.timestamp().as_second()
    }
}
