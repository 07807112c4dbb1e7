//! `checkjob`: all about one job, and where it stands with the scheduler.

use jiff::Zoned;
use pbs_crds::Dialect;
use pbs_protocol::JobView;

use super::{
    Clock, comment, is_reserved, position, priority, short, span, span_or_infinity, state,
    walltime, with_outlook,
};
use crate::{Failure, attributes::one_line, finish, jobs, server::Route};

/// Show where jobs stand: why they wait, until when, and the parts of their priorities
#[derive(clap::Parser)]
pub struct Args {
    /// Also show the working directory, the resources and any warnings
    #[arg(short = 'v')]
    verbose: bool,
    /// Ids such as 12, 12[] or 12[7]
    #[arg(required = true, value_name = "JOB")]
    jobs: Vec<String>,
}

pub async fn run(_: &str, args: Args, route: Route) -> Result<u8, Failure> {
    let (jobs, refusals) = with_outlook(&args.jobs, route).await?;
    let clock = Clock(Zoned::now());
    let text: String = jobs.iter().map(|job| clock.check(job, args.verbose)).collect();
    finish(&text, refusals).map(|()| 0)
}

impl Clock {
    pub(super) fn check(&self, job: &JobView, is_verbose: bool) -> String {
        let JobView { options, status, owner, .. } = job;
        let account = options.account.iter().map(|account| format!("  account:{account}"));
        let waited_until = status.started_at.or(status.finished_at).unwrap_or(self.0.timestamp());
        let waited = |since| span(waited_until.duration_since(since).as_secs().max(0));
        let mut lines = vec![
            format!("\nchecking job {}\n", short(job.id)),
            format!("Name: {}", jobs::name(job, Dialect::Torque)),
            format!("State: {}", state(job)),
            format!(
                "Creds:  user:{owner}  group:{}{}  class:{}",
                jobs::group(job),
                account.collect::<String>(),
                jobs::queue(job).unwrap_or("[NONE]")
            ),
            format!(
                "WallTime: {} of {}",
                span(status.usage.map_or(0, |usage| usage.walltime.0 as i64)),
                span_or_infinity(walltime(job))
            ),
            format!("SubmitTime: {}", self.date(job.created_at)),
            format!(
                "  (Time Queued  Total: {}  Eligible: {})\n",
                waited(job.created_at),
                waited(status.eligible_at.unwrap_or(waited_until))
            ),
        ];
        lines.extend(status.started_at.map(|time| format!("StartTime: {}", self.date(time))));
        lines.extend(
            jobs::earliest_start(job).map(|time| format!("StartDate: {}", self.date(time))),
        );
        lines.push(format!("Total Tasks: {}\nNodeCount: {}", job.cores, job.node_count));
        let hosts: String =
            jobs::hosts(job).map(|(host, cores)| format!("[{host}:{cores}]")).collect();
        lines.extend((!hosts.is_empty()).then(|| format!("Allocated Nodes:\n{hosts}")));
        lines.push(format!("StartCount: {}", status.attempts));
        lines.extend(status.exit_status.map(|code| format!("Completion Code: {code}")));
        let holds: Vec<_> = job.holds.0.iter().map(|hold| format!("{hold:?}")).collect();
        lines.extend((!holds.is_empty()).then(|| format!("Holds:    {}", holds.join(" "))));
        if is_verbose {
            lines.push(format!("IWD: {}", options.work_dir.as_deref().unwrap_or("[NONE]")));
            let resources = options.resources.iter().map(|(name, value)| format!("{name}={value}"));
            lines.push(format!("Resources: {}", Vec::from_iter(resources).join(",")));
            lines.extend(
                status.warnings.iter().map(|warning| format!("WARNING: {}", one_line(warning))),
            );
        }
        lines.extend(self.outlook(job));
        lines.extend(status.comment.as_ref().map(|_| format!("\n{}", comment(job))));
        lines.join("\n") + "\n\n"
    }

    fn outlook(&self, job: &JobView) -> Vec<String> {
        let mut lines = Vec::new();
        if let Some(outlook) = job.outlook.as_ref().filter(|outlook| !outlook.priority.is_empty()) {
            lines.push(format!("\nStartPriority: {:.0}", priority(job)));
            lines.extend(
                outlook.priority.iter().map(|(name, part)| format!("  {name:20} {part:12.1}")),
            );
        }
        lines.extend(position(job).map(|position| format!("Jobs Ahead: {position}")));
        lines.extend(jobs::estimated_start(job).map(|start| {
            let kind = if is_reserved(job) { "Reserved" } else { "Estimated" };
            format!("{kind} Start: in {} on {}", span(self.seconds_to(start)), self.date(start))
        }));
        lines
    }
}
