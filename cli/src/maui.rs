//! `showq`, `showstart` and `checkjob`, laid out as Maui's are.

use std::fmt::Write;

use jiff::{SignedDuration, Timestamp, Zoned};
use pbs_crds::{Dialect, Phase};
use pbs_protocol::{JobQuery, JobView, NodeView, Selector};
use pbs_syntax::{Duration, ErrorCode, JobId, Part, Refusal};

use crate::{Failure, attributes::one_line, cluster, finish, jobs, server::Route};

/// Show the running jobs, those that wait their turn in that order, and those that are blocked
#[derive(clap::Parser)]
pub struct Showq {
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

/// Show when jobs are expected to start
#[derive(clap::Parser)]
pub struct Showstart {
    /// Ids such as 12 or 12[]
    #[arg(required = true, value_name = "JOB")]
    jobs: Vec<String>,
}

/// Show where jobs stand: why they wait, until when, and the parts of their priorities
#[derive(clap::Parser)]
pub struct Checkjob {
    /// Also show the working directory, the resources and any warnings
    #[arg(short = 'v')]
    verbose: bool,
    /// Ids such as 12, 12[] or 12[7]
    #[arg(required = true, value_name = "JOB")]
    jobs: Vec<String>,
}

pub async fn showq(_: &str, args: Showq, route: Route) -> Result<u8, Failure> {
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

pub async fn showstart(_: &str, args: Showstart, route: Route) -> Result<u8, Failure> {
    let (jobs, mut refusals) = with_outlook(&args.jobs, route).await?;
    let clock = Clock(Zoned::now());
    let starts = jobs.iter().map(|job| clock.start(job).map_err(|refusal| refusals.push(refusal)));
    let text: String = starts.flatten().collect();
    finish(&text, refusals).map(|()| 0)
}

pub async fn checkjob(_: &str, args: Checkjob, route: Route) -> Result<u8, Failure> {
    let (jobs, refusals) = with_outlook(&args.jobs, route).await?;
    let clock = Clock(Zoned::now());
    let text: String = jobs.iter().map(|job| clock.check(job, args.verbose)).collect();
    finish(&text, refusals).map(|()| 0)
}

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

    fn queue(&self, args: &Showq, jobs: &[JobView], nodes: &[NodeView]) -> String {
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

    fn start(&self, job: &JobView) -> Result<String, Refusal> {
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

    fn check(&self, job: &JobView, is_verbose: bool) -> String {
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

#[cfg(test)]
mod tests {
    use clap::Parser;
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
            let report = clock.queue(&Showq::parse_from(line.split(' ')), &jobs, &nodes);
            text += &format!("$ {line}\n{report}");
        }
        for job in &jobs[..4] {
            let start = clock.start(job).unwrap_or_else(|refusal| format!("{refusal}\n"));
            let id = short(job.id);
            text +=
                &format!("$ showstart {id}\n{start}$ checkjob -v {id}\n{}", clock.check(job, true));
        }
        insta::assert_snapshot!(text);
    }
}
