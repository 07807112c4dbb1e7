//! `showq`: the jobs that run, those that wait their turn, and those that are blocked.

use std::fmt::Write;

use jiff::{Timestamp, Zoned};
use pbs_crds::{Dialect, Phase};
use pbs_protocol::{JobQuery, JobView, NodeView, Selector};
use pbs_syntax::{JobId, Part};

use super::{
    Clock, comment, is_reserved, plural, position, priority, short, span_or_infinity, state, waits,
    walltime,
};
use crate::{Failure, cluster, finish, jobs, server::Route};

/// Show the running jobs, those that wait their turn in that order, and those that are blocked
#[derive(clap::Parser)]
pub struct Args {
    /// Only the running jobs
    #[arg(short = 'r', group = "only")]
    running: bool,
    /// Only those that wait their turn, with their priorities; * marks a reserved start
    #[arg(short = 'i', group = "only")]
    idle: bool,
    /// Only the blocked jobs, with the reasons
    #[arg(short = 'b', group = "only")]
    blocked: bool,
    /// Only this user's jobs
    #[arg(short = 'u')]
    user: Option<String>,
}

pub async fn run(_: &str, args: Args, route: Route) -> Result<u8, Failure> {
    let query = JobQuery {
        selectors: vec![Selector::All],
        owners: Vec::from_iter(args.user.clone()),
        outlook: !args.running,
        ..JobQuery::default()
    };
    let server = route.server().await?;
    let ((jobs, refusals), nodes) =
        tokio::try_join!(jobs::list(&server, &query), cluster::nodes(&server))?;
    if !refusals.is_empty() {
        return Err(Failure(refusals));
    }
    finish(&Clock(Zoned::now()).queue(&args, &jobs, &nodes), refusals).map(|()| 0)
}

impl Clock {
    pub(super) fn queue(&self, args: &Args, jobs: &[JobView], nodes: &[NodeView]) -> String {
        let (mut idle, blocked): (Vec<_>, Vec<_>) =
            jobs.iter().filter(|job| waits(job)).partition(|job| position(job).is_some());
        idle.sort_by_key(|job| position(job));
        // An array has one row, and each element that waits is a job.
        let count = |jobs: &[&JobView]| -> u64 {
            let each = jobs.iter().map(|job| job.status.array.as_ref());
            each.map(|array| array.map_or(1, |array| array.queued.len())).sum()
        };
        let active: u64 = jobs.iter().map(|job| job.status.runs.len() as u64).sum();
        let (idle_count, blocked_count) = (count(&idle), count(&blocked));
        let is_whole = !(args.running || args.idle || args.blocked);

        let mut text = String::new();
        if is_whole || args.running {
            self.write_active(&mut text, jobs);
            write_use(&mut text, active, nodes);
        }
        if is_whole || args.idle {
            let standing = |job: &JobView| {
                format!("{:.0}{}", priority(job), if is_reserved(job) { "*" } else { "" })
            };
            text += "IDLE JOBS----------------------\n";
            self.write_waiting(&mut text, &idle, args.idle.then_some(("PRIORITY", standing)));
            let _ = writeln!(text, "{idle_count} Idle Job{}\n", plural(idle_count));
        }
        if is_whole || args.blocked {
            text += "BLOCKED JOBS----------------\n";
            self.write_waiting(&mut text, &blocked, args.blocked.then_some(("REASON", comment)));
        }
        if is_whole {
            let _ = writeln!(
                text,
                "Total Jobs: {}   Active Jobs: {active}   Idle Jobs: {idle_count}   Blocked Jobs: {blocked_count}",
                active + idle_count + blocked_count
            );
        }
        text
    }

    /// A row for each run, the soonest to end first.
    fn write_active(&self, text: &mut String, jobs: &[JobView]) {
        *text += "ACTIVE JOBS--------------------\n\
                  JOBNAME            USERNAME      STATE  PROC   REMAINING            STARTTIME\n\n";
        let mut rows = Vec::new();
        for (job, run) in
            jobs.iter().flat_map(|job| job.status.runs.iter().map(move |run| (job, run)))
        {
            let used = run.elapsed(self.0.timestamp()).0 as i64;
            rows.push((walltime(job).map(|limit| limit - used), job, run));
        }
        rows.sort_by_key(|(remaining, ..)| remaining.unwrap_or(i64::MAX));
        for (remaining, job, run) in rows {
            let id = short(JobId { part: run.index.map_or(Part::Job, Part::Element), ..job.id });
            let state = if job.status.phase == Some(Phase::Held) { "Running" } else { state(job) };
            self.write_row(text, &id, job, state, remaining, run.started_at);
            text.push('\n');
        }
    }

    fn write_waiting(
        &self,
        text: &mut String,
        jobs: &[&JobView],
        extra: Option<(&str, impl Fn(&JobView) -> String)>,
    ) {
        *text += "JOBNAME            USERNAME      STATE  PROC     WCLIMIT            QUEUETIME";
        text.extend(extra.iter().flat_map(|(title, _)| ["  ", title]));
        *text += "\n\n";
        for job in jobs {
            let state =
                if "HW".contains(jobs::state(job, Dialect::Torque)) { state(job) } else { "Idle" };
            self.write_row(text, &short(job.id), job, state, walltime(job), job.created_at);
            text.extend(extra.iter().map(|(_, value)| format!("  {}", value(job))));
            text.push('\n');
        }
        text.push('\n');
    }

    fn write_row(
        &self,
        text: &mut String,
        id: &str,
        JobView { owner, cores, .. }: &JobView,
        state: &str,
        seconds: Option<i64>,
        since: Timestamp,
    ) {
        let (time, date) = (span_or_infinity(seconds), self.date(since));
        let _ = write!(text, "{id:18} {owner:>8} {state:>10} {cores:>5} {time:>11}  {date}");
    }
}

fn write_use(text: &mut String, jobs: u64, nodes: &[NodeView]) {
    let cores_used = nodes.iter().flat_map(|node| &node.jobs).map(|(cores, _)| cores.len()).sum();
    let cores = nodes.iter().map(|node| node.status.np).sum();
    let nodes_used = nodes.iter().filter(|node| !node.jobs.is_empty()).count();
    let share = |what, used: u64, all: u64| {
        format!("{used:>5} of {all:>4} {what:17} ({:.2}%)", 100.0 * used as f64 / all.max(1) as f64)
    };
    let _ = writeln!(
        text,
        "\n{jobs:>6} Active Job{:1}   {}\n{:21}{}\n",
        plural(jobs),
        share("Processors Active", cores_used, cores),
        "",
        share("Nodes Active", nodes_used as u64, nodes.len() as u64)
    );
}
