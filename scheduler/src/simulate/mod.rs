//! Replays a workload trace through the real scheduler, which learns a run time only when the job ends.
//!
//! A trace does not say how its machine was divided, so that is one node with all the cores.

mod swf;

use std::{cmp::Reverse, collections::BinaryHeap, sync::Arc};

use jiff::Timestamp;
use pbs_syntax::{
    Caps, Chunk, Domain, Duration, ErrorCode, IndexSet, JobNumber, Limits, NodeName, Policy,
    Refusal, Request, RunId, Size, Spread,
};
use serde::Serialize;
pub use swf::{Trace, TracedJob};
use uuid::Uuid;

use crate::{Job, Owner, Queue, Scheduler};

const MOST_CORES: u64 = 10_000_000;
/// A shorter job counts as this long in its slowdown, or the shortest would be all that counts.
const SLOWDOWN_BOUND: i64 = 10;

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Report {
    pub jobs: usize,
    /// Jobs of the trace that are incomplete or wider than the machine.
    pub dropped: usize,
    /// The mean of `max(1, (wait + run) / max(run, 10 s))`.
    pub mean_bounded_slowdown: f64,
    pub mean_wait_s: f64,
    pub max_wait_s: i64,
    /// The part of the cores that was in use, from the first submission to the last end.
    pub utilization: f64,
}

pub fn replay(trace: &Trace, cores: u64, policy: &Policy) -> Result<Report, Refusal> {
    let refuse = |detail: String| ErrorCode::BadInput.because(detail);
    if !(1..=MOST_CORES).contains(&cores) {
        return Err(refuse(format!("the machine must have 1 to {MOST_CORES} cores, not {cores}")));
    }
    let mut jobs: Vec<_> = trace.jobs.iter().copied().filter(|job| job.cores <= cores).collect();
    if jobs.is_empty() {
        return Err(refuse(format!(
            "the trace has no job with a run time and up to {cores} cores"
        )));
    }
    jobs.sort_by_key(|job| job.submitted);
    let starts = start_times(&jobs, cores, policy)?;

    let runs = || jobs.iter().zip(&starts).map(|(job, start)| (job, start - job.submitted));
    let mean = |of: fn(&TracedJob, i64) -> f64| {
        runs().map(|(job, wait)| of(job, wait)).sum::<f64>() / jobs.len() as f64
    };
    let last_end = runs().map(|(job, wait)| job.submitted + wait + job.run_time).max().unwrap_or(0);
    let work: f64 = jobs.iter().map(|job| job.cores as f64 * job.run_time as f64).sum();
    Ok(Report {
        jobs: jobs.len(),
        dropped: trace.incomplete + trace.jobs.len() - jobs.len(),
        mean_bounded_slowdown: mean(|job, wait| {
            ((wait + job.run_time) as f64 / job.run_time.max(SLOWDOWN_BOUND) as f64).max(1.0)
        }),
        mean_wait_s: mean(|_, wait| wait as f64),
        max_wait_s: runs().map(|(_, wait)| wait).max().unwrap_or(0),
        utilization: work / cores as f64 / (last_end - jobs[0].submitted) as f64,
    })
}

/// `jobs` are in order of submission.
fn start_times(jobs: &[TracedJob], cores: u64, policy: &Policy) -> Result<Vec<i64>, Refusal> {
    let mut scheduler = Scheduler { scheduling: true, ..Scheduler::default() };
    scheduler.set_policy(policy, Caps::default())?;
    scheduler.set_queue("", Some(Queue { started: true, ..Queue::default() }));
    let machine = NodeName::from("machine");
    let cores = format!("0-{}", cores - 1).parse()?;
    scheduler.update_node(&machine, |node| {
        node.available = true;
        node.offer(vec![Domain { cores, memory: Size(0), gpus: IndexSet::default() }]);
    });

    let run_of = |JobNumber(number)| RunId { job: Uuid::from_u128(number.into()), attempt: 1 };
    let (mut arrivals, mut ends) =
        ((0..).zip(jobs).peekable(), BinaryHeap::<Reverse<(i64, u64)>>::new());
    let (mut starts, mut next_cycle) = (vec![0; jobs.len()], None);
    loop {
        let events =
            [arrivals.peek().map(|(_, job)| job.submitted), ends.peek().map(|end| end.0.0)];
        let Some(event) = events.into_iter().flatten().min() else { break };
        let second = event.min(next_cycle.unwrap_or(event));
        let now = Timestamp::from_second(second)
            .map_err(|_| ErrorCode::BadInput.because("the trace runs on for thousands of years"))?;
        while let Some(&Reverse((_, number))) = ends.peek().filter(|end| end.0.0 <= second) {
            let traced = &jobs[number as usize];
            ends.pop();
            scheduler.release(run_of(JobNumber(number)), &machine, now);
            scheduler.learn(&job_of(traced, number, now), Duration(traced.run_time as u64), now);
        }
        while let Some((number, traced)) = arrivals.next_if(|(_, job)| job.submitted <= second) {
            scheduler.set_job(JobNumber(number), Some(job_of(traced, number, now)));
        }
        let decisions = scheduler.cycle(now, run_of);
        next_cycle = decisions.next_cycle.map(Timestamp::as_second);
        for JobNumber(number) in decisions.starts.into_iter().map(|start| start.job) {
            scheduler.set_job(JobNumber(number), None);
            starts[number as usize] = second;
            ends.push(Reverse((second + jobs[number as usize].run_time, number)));
        }
    }
    let stuck = scheduler.waiting.jobs.keys().next();
    match stuck.and_then(|job| scheduler.forecast(Timestamp::UNIX_EPOCH).reason(*job)) {
        Some(reason) => {
            Err(ErrorCode::BadInput.because(format!("a job can never start: {reason}")))
        }
        None => Ok(starts),
    }
}

fn job_of(traced: &TracedJob, arrival: u64, now: Timestamp) -> Job {
    let walltime = traced.walltime.map(|seconds| Duration(seconds as u64));
    let limits = Limits { walltime, ..Limits::default() };
    let (user, group) = (traced.user.to_string().into(), traced.group.to_string().into());
    Job {
        owner: Owner { user, group, ..Owner::default() },
        request: Arc::new(Request {
            chunks: vec![Chunk::new(1, traced.cores as u32)],
            spread: Spread::Free,
            exclusive: false,
            limits,
        }),
        priority: 0,
        arrival,
        eligible_at: now,
        copies: 1,
        reservation: None,
        rerunnable: true,
    }
}
