//! `showstart`: when jobs are expected to start and to end.

use jiff::{SignedDuration, Zoned};
use pbs_protocol::JobView;
use pbs_syntax::{ErrorCode, Refusal};

use super::{Clock, comment, plural, short, span, span_or_infinity, waits, walltime, with_outlook};
use crate::{Failure, finish, jobs, server::Route};

/// Show when jobs are expected to start
#[derive(clap::Parser)]
pub struct Args {
    /// Ids such as 12 or 12[]
    #[arg(required = true, value_name = "JOB")]
    jobs: Vec<String>,
}

pub async fn run(_: &str, args: Args, route: Route) -> Result<u8, Failure> {
    let (jobs, mut refusals) = with_outlook(&args.jobs, route).await?;
    let clock = Clock(Zoned::now());
    let starts = jobs.iter().map(|job| clock.start(job).map_err(|refusal| refusals.push(refusal)));
    let text: String = starts.flatten().collect();
    finish(&text, refusals).map(|()| 0)
}

impl Clock {
    pub(super) fn start(&self, job: &JobView) -> Result<String, Refusal> {
        let id = short(job.id);
        let start = if waits(job) { jobs::estimated_start(job) } else { job.status.started_at };
        let start = start.ok_or_else(|| {
            let why = comment(job);
            ErrorCode::BadInput.because(format!("cannot determine start time for job {id}: {why}"))
        })?;
        let limit = walltime(job).map(SignedDuration::from_secs);
        let end = job.status.finished_at.or(limit.and_then(|limit| start.checked_add(limit).ok()));
        let when = |time| format!("{:>11} on {}", span(self.seconds_to(time)), self.date(time));
        Ok(format!(
            "job {id} requires {} proc{} for {}\n\
             Earliest start in      {}\n\
             Earliest completion in {}\n\
             Best Partition: DEFAULT\n",
            job.cores,
            plural(job.cores),
            span_or_infinity(walltime(job)),
            when(start),
            end.map_or(format!("{:>11}", "INFINITY"), when),
        ))
    }
}
