//! The runs, and what each holds on each of its nodes.

use std::collections::BTreeMap;

use jiff::Timestamp;
use pbs_syntax::{Duration, NodeName, RunId, Slice};

use crate::{
    Job, Scheduler, Seconds,
    site::{Presence, Span, Tenant},
};

#[derive(Default)]
pub(crate) struct Run {
    /// `None` for a run whose job is gone, or has not been told of yet.
    pub job: Option<Job>,
    pub parts: BTreeMap<NodeName, Part>,
    pub span: Span,
    /// Since when its walltime has stood still.
    pub suspended_at: Option<Seconds>,
    pub is_leaving: bool,
    pub is_pausing: bool,
    pub wants_resume: bool,
}

pub(crate) struct Part {
    pub slice: Slice,
    pub is_suspended: bool,
}

impl Run {
    pub fn cores(&self) -> i64 {
        self.parts.values().map(|part| part.slice.cores.len() as i64).sum()
    }

    pub fn cores_at_work(&self) -> i64 {
        let at_work = self.parts.values().filter(|part| !part.is_suspended);
        at_work.map(|part| part.slice.cores.len() as i64).sum()
    }

    /// Whether all its nodes have stopped it, and it waits for its cores.
    pub fn is_resuming(&self) -> bool {
        self.wants_resume && !self.is_leaving && self.parts.values().all(|part| part.is_suspended)
    }

    fn tenant(&self, id: RunId, part: &Part) -> Tenant {
        let presence = match part.is_suspended {
            true if self.wants_resume && !self.is_leaving => Presence::Resuming,
            true => Presence::Suspended,
            false if self.is_leaving || self.job.is_none() => Presence::Leaving,
            false if self.is_pausing => Presence::Pausing,
            false => Presence::Running,
        };
        let is_exclusive = self.job.as_ref().is_some_and(|job| job.request.exclusive);
        Tenant {
            run: id,
            room: Tenant::room_of(&part.slice),
            span: self.span,
            presence,
            is_exclusive,
        }
    }
}

impl Scheduler {
    /// Books a slice of a run that the scheduler did not start, unless the run has one on that node
    /// already. Until [`Self::describe_run`], it is a run with no job, which is taken to end soon.
    pub fn hold(&mut self, id: RunId, slice: &Slice, now: Timestamp) {
        let run = self.runs.entry(id).or_default();
        if run.parts.contains_key(&slice.node) {
            return;
        }
        let part = Part { slice: slice.clone(), is_suspended: false };
        let (tenant, jobs) = (run.tenant(id, &part), i64::from(run.parts.is_empty()));
        run.parts.insert(slice.node.clone(), part);
        let site = self.site_mut(&slice.node);
        site.node.book(slice);
        site.tenants.push(tenant);
        site.measure();
        self.count(id, (jobs, tenant.room.cores, tenant.room.cores), now);
    }

    /// Says whose a run is, once it holds something: after a restart, or when its job is altered.
    /// The walltime is that of the job's request, and counts from `started_at`, which for a run
    /// that has been suspended is its start moved on by the time that it stood still.
    pub fn describe_run(&mut self, id: RunId, job: &Job, started_at: Timestamp, now: Timestamp) {
        let Some(run) = self.runs.get(&id) else { return };
        let (cores, at_work) = (run.cores(), run.cores_at_work());
        self.count(id, (-1, -cores, -at_work), now);
        let span = self.span_of(job, started_at.as_second());
        self.change_run(id, |run| (run.job, run.span) = (Some(job.clone()), span));
        self.count(id, (1, cores, at_work), now);
    }

    /// Says that a run has been told to end. It is then no victim, and no other run is preempted
    /// for room that it will leave.
    pub fn run_is_ending(&mut self, id: RunId) {
        self.change_run(id, |run| run.is_leaving = true);
    }

    /// Frees what a run holds on one node, on that node's word. Returns whether it held anything.
    pub fn release(&mut self, id: RunId, node: &NodeName, now: Timestamp) -> bool {
        let Some(run) = self.runs.get_mut(&id) else { return false };
        let Some(Part { slice, is_suspended }) = run.parts.remove(node) else { return false };
        let (is_last, cores) = (run.parts.is_empty(), slice.cores.len() as i64);
        let site = self.site_mut(node);
        if !is_suspended {
            site.node.release_cores(&slice.cores);
        }
        site.node.release_memory_and_gpus(&slice);
        site.tenants.retain(|tenant| tenant.run != id);
        site.measure();
        self.count(id, (-i64::from(is_last), -cores, if is_suspended { 0 } else { -cores }), now);
        if is_last {
            self.runs.remove(&id);
            self.suspended.remove(&id);
        }
        true
    }

    /// Teaches the scheduler how long a job ran that has ended by itself or at its walltime.
    pub fn learn(&mut self, job: &Job, ran: Duration, now: Timestamp) {
        let sample = (job.request.cores() as i64, job.walltime(), ran.0 as Seconds);
        self.history.learn(&job.owner.user, sample, now.as_second());
        self.waiting.reconsider(Some(&job.owner.user), &self.history);
    }

    /// Frees a run's cores on one node, on that node's word that the run is stopped. It keeps its
    /// memory and GPUs, and its walltime stands still.
    pub fn suspended_on(&mut self, id: RunId, node: &NodeName, now: Timestamp) {
        let Some(run) = self.runs.get_mut(&id) else { return };
        let Some(part) = run.parts.get_mut(node).filter(|part| !part.is_suspended) else { return };
        part.is_suspended = true;
        let (cores, is_first) = (part.slice.cores.clone(), run.suspended_at.is_none());
        self.suspended.insert(id);
        self.site_mut(node).node.release_cores(&cores);
        self.count(id, (0, 0, -(cores.len() as i64)), now);
        if is_first {
            self.change_run(id, |run| {
                (run.suspended_at, run.is_pausing) = (Some(now.as_second()), true);
            });
        } else {
            self.seat(id, node);
        }
    }

    /// Says whether a suspended run should go on. One that the scheduler has preempted does by
    /// default. Its cores are then kept for it as they come free, and a cycle resumes it.
    pub fn set_resuming(&mut self, id: RunId, wants_resume: bool) {
        self.change_run(id, |run| run.wants_resume = wants_resume);
    }

    pub(crate) fn resume(&mut self, id: RunId, now: Timestamp) {
        let Some(run) = self.runs.get(&id) else { return };
        let slices: Vec<_> = run.parts.values().map(|part| part.slice.clone()).collect();
        self.count(id, (0, 0, run.cores()), now);
        slices.iter().for_each(|slice| self.site_mut(&slice.node).node.book_cores(&slice.cores));
        self.suspended.remove(&id);
        self.change_run(id, |run| {
            run.span.since += run.suspended_at.take().map_or(0, |at| now.as_second() - at);
            (run.is_pausing, run.wants_resume) = (false, false);
            run.parts.values_mut().for_each(|part| part.is_suspended = false);
        });
    }

    pub(crate) fn span_of(&self, job: &Job, since: Seconds) -> Span {
        let (habits, walltime) = (self.history.habits(&job.owner.user), job.walltime());
        Span::new(since, walltime, habits.estimate(job.request.cores() as i64, walltime))
    }

    pub(crate) fn change_run(&mut self, id: RunId, change: impl FnOnce(&mut Run)) {
        let Some(run) = self.runs.get_mut(&id) else { return };
        change(run);
        let nodes: Vec<_> = run.parts.keys().cloned().collect();
        nodes.iter().for_each(|node| self.seat(id, node));
    }

    /// Brings the run's tenant on a node up to date.
    fn seat(&mut self, id: RunId, node: &NodeName) {
        let run = self.runs.get(&id);
        let Some(new) = run.and_then(|run| Some(run.tenant(id, run.parts.get(node)?))) else {
            return;
        };
        let site = self.site_mut(node);
        site.tenants.iter_mut().filter(|tenant| tenant.run == id).for_each(|tenant| *tenant = new);
        site.measure();
    }

    /// Adds to what the run's owner has: runs and cores for the limits, cores at work for fair share.
    fn count(&mut self, id: RunId, (jobs, cores, at_work): (i64, i64, i64), now: Timestamp) {
        if let Some(job) = self.runs.get(&id).and_then(|run| run.job.as_ref()) {
            self.loads.add(&job.owner, jobs, cores);
            self.history.meter(&job.owner, at_work, now.as_second(), self.settings.half_life);
        }
    }
}
