//! A scheduler with a clock, and jobs written as `qsub -l` takes them.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use pbs_scheduler::{Decisions, Job, Outlook, Owner, Queue, Scheduler};
use pbs_syntax::{
    Caps, Domain, Duration, JobNumber, JobOrder, NodeName, Policy, Request, RunId, Size, Slice,
    exec_host,
};

pub const GB: u64 = 1 << 30;
pub const HOUR: i64 = 3600;

pub fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

pub fn node(number: u32) -> NodeName {
    format!("n{number}.lab").as_str().into()
}

pub fn run_of(JobNumber(number): JobNumber) -> RunId {
    RunId { job: uuid::Uuid::from_u128(number.into()), attempt: 1 }
}

pub fn domain(cores: &str, gpus: &str) -> Domain {
    Domain { cores: cores.parse().unwrap(), memory: Size(8 * GB), gpus: gpus.parse().unwrap() }
}

pub fn ordered(order: JobOrder) -> Policy {
    Policy { order: Some(order), ..Policy::default() }
}

/// One of ann's, in queue `q`.
pub fn job(list: &str) -> Job {
    Job {
        owner: Owner { user: "ann".into(), group: "lab".into(), account: None, queue: "q".into() },
        request: Arc::new(Request::parse(&list.into(), &mut Vec::new()).unwrap()),
        priority: 0,
        arrival: 0,
        eligible_at: at(0),
        copies: 1,
        reservation: None,
        rerunnable: true,
    }
}

pub fn job_of(user: &str, queue: &str, list: &str) -> Job {
    let job = job(list);
    Job { owner: Owner { user: user.into(), queue: queue.into(), ..job.owner }, ..job }
}

pub struct Rig {
    pub scheduler: Scheduler,
    pub now: i64,
    /// With the time of the start.
    pub running: BTreeMap<JobNumber, (Job, Vec<Slice>, i64)>,
    pub last: Decisions,
    submitted: u64,
}

impl Rig {
    /// Nodes `n1.lab`, `n2.lab`, ..., each of two NUMA domains with 4 cores and 8 GB. The first is `big`.
    pub fn new(nodes: u32, policy: &Policy) -> Self {
        let mut scheduler = Scheduler::default();
        scheduler.scheduling = true;
        scheduler.set_policy(policy, Caps::default()).unwrap();
        scheduler.set_queue("q", Some(Queue { started: true, ..Queue::default() }));
        for number in 1..=nodes {
            scheduler.update_node(&node(number), |node| {
                node.available = true;
                node.properties.extend((number == 1).then(|| "big".into()));
                node.offer(vec![domain("0-3", ""), domain("4-7", "")]);
            });
        }
        Self {
            scheduler,
            now: 0,
            running: BTreeMap::new(),
            last: Decisions::default(),
            submitted: 0,
        }
    }

    pub fn easy(nodes: u32) -> Self {
        Self::new(nodes, &ordered(JobOrder::Easy))
    }

    /// Without a cycle.
    pub fn add(&mut self, job: Job) -> JobNumber {
        self.submitted += 1;
        let job = Job { arrival: self.submitted, eligible_at: at(self.now), ..job };
        self.scheduler.set_job(JobNumber(self.submitted), Some(job));
        JobNumber(self.submitted)
    }

    pub fn submit(&mut self, job: Job) -> JobNumber {
        let number = self.add(job);
        self.cycle();
        number
    }

    /// Returns what started.
    pub fn cycle(&mut self) -> Vec<JobNumber> {
        self.last = self.scheduler.cycle(at(self.now), run_of);
        for start in &self.last.starts {
            let job = self.scheduler.job(start.job).unwrap().clone();
            self.scheduler.set_job(start.job, None);
            self.running.insert(start.job, (job, start.slices.clone(), self.now));
        }
        self.last.starts.iter().map(|start| start.job).collect()
    }

    /// Returns what started in its place.
    pub fn end(&mut self, number: JobNumber) -> Vec<JobNumber> {
        let (job, slices, since) = self.running.remove(&number).unwrap();
        for slice in slices {
            assert!(self.scheduler.release(run_of(number), &slice.node, at(self.now)));
        }
        self.scheduler.learn(&job, Duration((self.now - since) as u64), at(self.now));
        self.cycle()
    }

    /// Where the job runs, or `-`.
    pub fn host(&self, number: JobNumber) -> String {
        self.running.get(&number).map_or("-".into(), |run| exec_host(&run.1).replace(".lab", ""))
    }

    /// Where each of the requests goes when they come one after the other.
    pub fn hosts(&mut self, lists: &[&str]) -> Vec<String> {
        let numbers: Vec<_> = lists.iter().map(|list| self.submit(job(list))).collect();
        numbers.into_iter().map(|number| self.host(number)).collect()
    }

    #[track_caller]
    pub fn assert_waits(&self, number: JobNumber, words: &str) {
        let reason = self.scheduler.forecast(at(self.now)).reason(number);
        let reason = format!("{:#}", reason.unwrap_or_else(|| panic!("{number:?} does not wait")));
        assert!(reason.contains(words), "{reason}");
    }

    pub fn outlook(&self, number: JobNumber) -> Outlook {
        self.scheduler.forecast(at(self.now)).outlook(number).unwrap()
    }
}
