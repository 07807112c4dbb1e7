//! The calls that start jobs: each makes a pass and books what it decided.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use pbs_syntax::{JobNumber, JobOrder, NodeName, Preemption, RunId, Slice};

use crate::{
    Amount, Job, NEVER, Scheduler, Wait,
    pass::{Pass, Within},
    placement::{Layout, Placer},
    room::Room,
    timestamp,
    waiting::Line,
};

/// What a cycle has decided. It is all booked already.
#[derive(Debug, Default, PartialEq)]
pub struct Decisions {
    pub starts: Vec<Start>,
    pub evictions: Vec<Eviction>,
    /// Suspended runs that have their cores again.
    pub resumes: Vec<RunId>,
    /// When to make another cycle even if nothing happens.
    pub next_cycle: Option<Timestamp>,
}

#[derive(Debug, PartialEq)]
pub struct Start {
    pub job: JobNumber,
    pub run: RunId,
    /// The script runs on the first.
    pub slices: Vec<Slice>,
}

/// A run that must give way. Its room is kept for the job until [`Scheduler::release`] or
/// [`Scheduler::suspended_on`] frees it, and a later cycle starts the job there.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Eviction {
    pub run: RunId,
    pub how: Preemption,
    pub for_job: JobNumber,
}

/// What the last cycle found out, for the questions that follow it.
#[derive(Default)]
pub(crate) struct Aftermath {
    /// The jobs with a claim, in order.
    pub claimants: Vec<JobNumber>,
    pub stopped_at: Option<JobNumber>,
    /// The jobs that wait only for ballast, and what they add up to on each node.
    pub stretched: BTreeSet<JobNumber>,
    wanted: BTreeMap<NodeName, Room>,
}

impl Scheduler {
    /// Decides what happens now. `name_run` is asked for the id of each run that starts.
    pub fn cycle(
        &mut self,
        now: Timestamp,
        mut name_run: impl FnMut(JobNumber) -> RunId,
    ) -> Decisions {
        let second = now.as_second();
        let next_edge = self.next_edge(second);
        if !self.has_waiting() && self.suspended.is_empty() {
            (self.last, self.pledges) = Default::default();
            return Decisions { next_cycle: next_edge.and_then(timestamp), ..Decisions::default() };
        }
        self.renew_ceilings(second);
        let mut pass = Pass::new(self, second);
        // A full cluster needs no claims, but for the promise that comes with one.
        pass.walk(
            self.settings.order == JobOrder::Default
                && self.protections.promises.len() < pass.depth(),
        );
        let (last, protections) = (pass.aftermath(), pass.protections());
        // When a guess is outlived the claim moves, which may let others in.
        let guesses = pass.claims.list.iter().filter(|claim| claim.is_guess);
        let due = guesses.map(|claim| claim.span.since).chain(next_edge);
        let due = due.chain(protections.promises.values().copied());
        let next = due.filter(|at| *at > second).fold(pass.next_protection, i64::min);
        let Pass { starts, resumes, preempting, .. } = pass;
        let (pledges, evictions) = (preempting.pledges, preempting.evictions);

        (self.last, self.pledges, self.protections) = (last, pledges, protections);
        for &Eviction { run, how, .. } in &evictions {
            self.suspended.extend((how == Preemption::Suspend).then_some(run));
            self.change_run(run, |run| match how {
                Preemption::Requeue => run.is_leaving = true,
                Preemption::Suspend => (run.is_pausing, run.wants_resume) = (true, true),
            });
        }
        resumes.iter().for_each(|run| self.resume(*run, now));
        let start = |(number, layout)| {
            let (job, run) = (self.waiting.take_copy(number, &self.history)?, name_run(number));
            self.protections.forget(number);
            Some(Start { job: number, run, slices: self.book(run, &job, &layout, now) })
        };
        let starts = starts.into_iter().filter_map(start).collect();
        let next_cycle = (next < NEVER).then_some(next).and_then(timestamp);
        Decisions { starts, evictions, resumes, next_cycle }
    }

    /// Starts a job that has not been added, under all limits and reservations, if nothing waits.
    pub fn start_early(&mut self, run: RunId, job: &Job, now: Timestamp) -> Option<Vec<Slice>> {
        if !self.scheduling || self.has_waiting() || !self.suspended.is_empty() {
            return None;
        }
        let line = Line::new(JobNumber(0), job, &self.history);
        let mut pass = Pass::new(self, now.as_second());
        let party = pass.admit(&job.owner)?;
        let layout = pass.find_room(pass.turn(party, &line, line.head), Within::Ready)?;
        Some(self.book(run, job, &layout, now))
    }

    /// Starts one copy of a job whatever the order, limits and reservations say, as `qrun` does.
    /// It goes on `hosts` if any are named, and else on nodes that its queue may use. The job need
    /// not have been added; if it has, set it anew afterwards.
    pub fn start_now(
        &mut self,
        run: RunId,
        job: &Job,
        hosts: &[String],
        now: Timestamp,
    ) -> Result<Vec<Slice>, Wait> {
        if let Some(host) = hosts.iter().find(|host| !self.sites.iter().any(|s| s.is_called(host)))
        {
            return Err(Wait::NeverFits { obstacle: format!("no node is called {host}") });
        }
        let queue = self.queues.get(&job.owner.queue).filter(|_| hosts.is_empty());
        let need_nodes = queue.map_or(&[][..], |queue| &queue.need_nodes);
        let placer = Placer { sites: &self.sites, request: &job.request, need_nodes };
        let rank = |site: usize| match hosts {
            [] => Some(self.sites[site].reach.cores),
            _ => Some(hosts.iter().position(|host| self.sites[site].is_called(host))? as i64),
        };
        let mut sites: Vec<_> =
            (0..self.sites.len()).filter(|site| rank(*site).is_some()).collect();
        sites.sort_by_key(|site| rank(*site));
        let offers = sites.iter().map(|&site| (site, &self.sites[site]));
        let offers =
            offers.filter(|(_, site)| site.node.available).map(|(at, site)| (at, site.ready));
        let layout =
            if hosts.is_empty() { placer.place_near(offers) } else { placer.place(offers) };
        match layout {
            Some(layout) => Ok(self.book(run, job, &layout, now)),
            None => Err(self.lack_of_room(placer, &sites).unwrap_or(Wait::Claiming)),
        }
    }

    /// What ballast should hold of a shared node after the last cycle: what its runs have, the
    /// cores that suspended runs will need again, and room for the jobs that only ballast holds up.
    pub fn wanted(&self, name: &NodeName) -> Amount {
        let Ok(site) = self.position(name).map(|site| &self.sites[site]) else {
            return Amount::default();
        };
        let (used, more) =
            (site.node.used(), self.last.wanted.get(name).copied().unwrap_or_default());
        let suspended = site.node.unheld_among(&self.cores_of_suspended(site));
        let cores = (more.cores as u64 + suspended).min(site.reach.cores.max(0) as u64);
        let memory = more.memory.min(site.reach.memory.max(0)) as u64;
        Amount { cores: used.cores + cores, memory: used.memory + memory }
    }

    fn book(&mut self, run: RunId, job: &Job, layout: &Layout, now: Timestamp) -> Vec<Slice> {
        let carve = |&(site, demand): &(usize, _)| {
            let site = &self.sites[site];
            site.node.carve(&site.name, demand, &self.cores_of_suspended(site))
        };
        let slices: Vec<_> = layout.iter().map(carve).collect();
        let span = self.span_of(job, now.as_second());
        self.runs
            .insert(run, crate::runs::Run { job: Some(job.clone()), span, ..Default::default() });
        slices.iter().for_each(|slice| self.hold(run, slice, now));
        slices
    }
}

impl Pass<'_> {
    fn aftermath(&self) -> Aftermath {
        let mut wanted = BTreeMap::<_, Room>::new();
        for (site, demand) in self.stretched.iter().flat_map(|(_, layout)| layout) {
            *wanted.entry(self.scheduler.sites[*site].name.clone()).or_default() += demand.room;
        }
        for (name, room) in self.preempting.pledges.iter().flat_map(|pledge| pledge.nodes()) {
            *wanted.entry(name.clone()).or_default() += room;
        }
        Aftermath {
            claimants: self.claims.list.iter().map(|claim| claim.job).collect(),
            stopped_at: self.stopped_at,
            stretched: self.stretched.iter().map(|(job, _)| *job).collect(),
            wanted,
        }
    }
}
