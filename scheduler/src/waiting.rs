//! The jobs that wait. Those that are alike stand in one line, so that a pass looks at them once.

use std::{
    collections::BTreeMap,
    ops::Bound::{Excluded, Unbounded},
    sync::Arc,
};

use jiff::Timestamp;
use pbs_syntax::{JobNumber, Request};

use crate::{History, Scheduler, Seconds, history::Estimate, misfits::Shape, priority::Ceiling};

/// Whose limits, shares and reservations a job counts under.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Owner {
    pub user: Arc<str>,
    pub group: Arc<str>,
    pub account: Option<Arc<str>>,
    pub queue: Arc<str>,
}

/// A job, or the elements of an array.
#[derive(Debug, Clone, PartialEq)]
pub struct Job {
    pub owner: Owner,
    pub request: Arc<Request>,
    /// `qsub -p`.
    pub priority: i32,
    /// Of jobs with the same priority the lowest goes first. `qorder` swaps this and `eligible_at`.
    pub arrival: u64,
    /// Since when it has been free to start.
    pub eligible_at: Timestamp,
    /// How many copies may start now: 1 for a job, and for an array what its `%limit` leaves.
    pub copies: u64,
    /// The reservation outside which it does not run (`advres`).
    pub reservation: Option<Arc<str>>,
    /// Whether it may be preempted by requeueing.
    pub rerunnable: bool,
}

impl Job {
    pub(crate) fn walltime(&self) -> Option<Seconds> {
        self.request.limits.walltime.map(|walltime| walltime.0 as Seconds)
    }

    fn likeness(&self) -> Likeness {
        (self.priority, self.request.clone(), self.reservation.clone())
    }
}

type Likeness = (i32, Arc<Request>, Option<Arc<str>>);

/// A job's place in its line.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Member {
    pub arrival: u64,
    pub number: JobNumber,
    pub eligible_at: Seconds,
}

/// Jobs that differ only in when they came. All that a pass needs to rank them is right here.
pub(crate) struct Line {
    pub head: Member,
    pub priority: i32,
    pub walltime: Option<Seconds>,
    pub estimate: Estimate,
    /// The logarithm of its cores.
    pub width: f64,
    pub shape: Shape,
    pub request: Arc<Request>,
    pub reservation: Option<Arc<str>>,
    /// With how many copies of each may start.
    pub members: BTreeMap<Member, u64>,
}

impl Member {
    pub fn of(number: JobNumber, job: &Job) -> Self {
        Self { arrival: job.arrival, number, eligible_at: job.eligible_at.as_second() }
    }
}

impl Line {
    /// A line for jobs like this one, with nobody in it.
    pub fn new(number: JobNumber, job: &Job, history: &History) -> Self {
        let shape = Shape::of(&job.request);
        Self {
            head: Member::of(number, job),
            priority: job.priority,
            walltime: job.walltime(),
            estimate: history.habits(&job.owner.user).estimate(shape.cores, job.walltime()),
            width: (shape.cores as f64).log2(),
            shape,
            request: job.request.clone(),
            reservation: job.reservation.clone(),
            members: BTreeMap::new(),
        }
    }

    fn likeness(&self) -> Likeness {
        (self.priority, self.request.clone(), self.reservation.clone())
    }

    pub fn after(&self, member: Member) -> Option<Member> {
        self.members.range((Excluded(member), Unbounded)).next().map(|(member, _)| *member)
    }
}

/// The lines of one owner, side by side in memory, since a pass may read them all.
#[derive(Default)]
pub(crate) struct Lines {
    pub all: Vec<Line>,
    positions: BTreeMap<Likeness, usize>,
    /// `None` after a change.
    pub ceiling: Option<Ceiling>,
}

#[derive(Default)]
pub(crate) struct Waiting {
    pub jobs: BTreeMap<JobNumber, Job>,
    /// Only the jobs with copies that may start.
    pub lines: BTreeMap<Owner, Lines>,
}

impl Waiting {
    pub fn line_of(&self, job: &Job) -> Option<&Line> {
        let lines = self.lines.get(&job.owner)?;
        Some(&lines.all[*lines.positions.get(&job.likeness())?])
    }

    fn insert(&mut self, number: JobNumber, job: Job, history: &History) {
        if job.copies > 0 {
            let Lines { all, positions, ceiling } =
                self.lines.entry(job.owner.clone()).or_default();
            let position = *positions.entry(job.likeness()).or_insert_with(|| {
                all.push(Line::new(number, &job, history));
                all.len() - 1
            });
            let (line, member) = (&mut all[position], Member::of(number, &job));
            line.members.insert(member, job.copies);
            (line.head, *ceiling) = (line.head.min(member), None);
        }
        self.jobs.insert(number, job);
    }

    fn remove(&mut self, number: JobNumber) -> Option<Job> {
        let job = self.jobs.remove(&number)?;
        if job.copies == 0 {
            return Some(job);
        }
        let Lines { all, positions, ceiling } = self.lines.get_mut(&job.owner)?;
        let position = *positions.get(&job.likeness())?;
        let line = &mut all[position];
        line.members.remove(&Member::of(number, &job));
        *ceiling = None;
        if let Some((head, _)) = line.members.first_key_value() {
            line.head = *head;
        } else if all.len() == 1 {
            self.lines.remove(&job.owner);
        } else {
            positions.remove(&all.swap_remove(position).likeness());
            positions.extend(all.get(position).map(|moved| (moved.likeness(), position)));
        }
        Some(job)
    }

    /// Notes that one copy has started, and returns the job.
    pub fn take_copy(&mut self, number: JobNumber, history: &History) -> Option<Job> {
        let job = self.remove(number)?;
        self.insert(number, Job { copies: job.copies.saturating_sub(1), ..job.clone() }, history);
        Some(job)
    }

    /// Estimates anew the jobs of one user, or of all.
    pub fn reconsider(&mut self, user: Option<&Arc<str>>, history: &History) {
        let first = Owner { user: user.cloned().unwrap_or_default(), ..Owner::default() };
        let owners = self.lines.range_mut(first..);
        for (owner, lines) in owners.take_while(|(owner, _)| user.is_none_or(|u| *u == owner.user))
        {
            let habits = history.habits(&owner.user);
            lines.ceiling = None;
            for line in &mut lines.all {
                line.estimate = habits.estimate(line.shape.cores, line.walltime);
            }
        }
    }
}

impl Scheduler {
    /// Adds a job that waits, changes it, or with `None` takes it out. Returns whether that
    /// changed anything.
    ///
    /// Each start counts the job's `copies` down. At 0 it stays, as an array at its limit would,
    /// until it is taken out.
    pub fn set_job(&mut self, number: JobNumber, job: Option<Job>) -> bool {
        if self.waiting.jobs.get(&number) == job.as_ref() {
            return false;
        }
        let before = self.waiting.remove(number);
        let shape = |job: &Job| (job.owner.clone(), job.likeness());
        if before.as_ref().map(shape) != job.as_ref().map(shape) {
            self.pledges.retain(|pledge| pledge.job != number);
            self.protections.forget(number);
        }
        job.into_iter().for_each(|job| self.waiting.insert(number, job, &self.history));
        true
    }

    pub fn job(&self, number: JobNumber) -> Option<&Job> {
        self.waiting.jobs.get(&number)
    }

    /// Whether any job has a copy that could start.
    pub fn has_waiting(&self) -> bool {
        !self.waiting.lines.is_empty()
    }
}
