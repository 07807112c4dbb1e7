//! One walk through the waiting jobs. It changes nothing but its own books.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use pbs_syntax::{JobNumber, JobOrder, RunId};

use crate::{
    NEVER, Owner, Queue, Scheduler, Seconds,
    backfill::Claims,
    limits::Budget,
    misfits::{Attempt, Misfits},
    placement::{Layout, Placer, cores_of},
    preemption::Preempting,
    priority::{Ranking, Standing},
    reservation::{Gate, Visit},
    room::Room,
    site::Span,
    turns::{Turn, Turns},
};

/// What holds for all the jobs of one owner.
pub(crate) struct Party<'a> {
    pub user: Arc<str>,
    pub queue: &'a Queue,
    queue_position: usize,
    pub standing: Standing,
    pub limits: Vec<usize>,
    barred: Vec<usize>,
}

/// Where a job may look for room.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Within {
    /// What can be given out now.
    Ready,
    /// That, and what ballast could be claimed for.
    Reach,
}

pub(crate) struct Pass<'a> {
    pub scheduler: &'a Scheduler,
    pub now: Seconds,
    pub ranking: Ranking<'a>,
    pub parties: Vec<Party<'a>>,
    pub budget: Budget,
    /// By node, as in [`crate::site::Site`].
    pub ready: Vec<Room>,
    pub reach: Vec<Room>,
    /// The nodes with cores in reach, the fullest first: filling those keeps the others whole.
    open: BTreeSet<(i64, i64, usize)>,
    free_cores: i64,
    has_switches: bool,
    can_stretch: bool,
    /// What this pass has given out or set aside on each node.
    pub taken: Vec<(usize, Room, Span)>,
    /// How many copies of each job have been dealt with.
    pub served: BTreeMap<JobNumber, u64>,
    misfits: [Misfits; 2],
    pub claims: Claims,
    pub preempting: Preempting<'a>,

    pub starts: Vec<(JobNumber, Layout)>,
    /// The jobs that would start if batch held more of the shared nodes.
    pub stretched: Vec<(JobNumber, Layout)>,
    pub resumes: Vec<RunId>,
    /// The job at which strict order stopped the pass.
    pub stopped_at: Option<JobNumber>,
    pub next_protection: Seconds,
    /// What changes in [`crate::protection::Protections::rations`].
    pub rations: BTreeMap<Arc<str>, Seconds>,
    /// Whether every job that could have a claim has been looked at.
    pub is_complete: bool,
}

impl<'a> Pass<'a> {
    pub fn new(scheduler: &'a Scheduler, now: Seconds) -> Self {
        let sites = &scheduler.sites;
        let (mut ready, mut reach) = (Vec::new(), Vec::new());
        let (mut has_switches, mut can_stretch) = (false, false);
        for site in sites {
            let rooms =
                if site.node.available { (site.ready, site.reach) } else { Default::default() };
            ready.push(rooms.0);
            reach.push(rooms.1);
            has_switches |= site.node.switch.is_some();
            can_stretch |= rooms.0 != rooms.1;
        }
        let keys = reach.iter().enumerate().map(|(site, room)| (room.cores, room.gpus, site));
        let open: BTreeSet<_> = keys.filter(|(cores, ..)| *cores > 0).collect();
        Self {
            scheduler,
            now,
            ranking: Ranking::new(scheduler, now),
            parties: Vec::new(),
            budget: Budget::default(),
            ready,
            reach,
            free_cores: open.iter().map(|(cores, ..)| cores).sum(),
            open,
            has_switches,
            can_stretch,
            taken: Vec::new(),
            served: BTreeMap::new(),
            misfits: Default::default(),
            claims: Claims::default(),
            preempting: Preempting::new(scheduler),
            starts: Vec::new(),
            stretched: Vec::new(),
            resumes: Vec::new(),
            stopped_at: None,
            next_protection: NEVER,
            rations: BTreeMap::new(),
            is_complete: false,
        }
    }

    /// With `to_the_end` it goes on making claims when no core is left that they could be kept from.
    pub fn walk(&mut self, to_the_end: bool) {
        self.honour_pledges();
        self.resume_runs();
        let is_over = |pass: &Self| {
            pass.free_cores == 0
                && !pass.preempting.is_possible()
                && !(to_the_end && pass.wants_claims())
        };
        if !self.scheduler.scheduling || is_over(self) {
            return;
        }
        let mut turns = Turns::new(self);
        while !is_over(self) && self.stopped_at.is_none() {
            let Some(turn) = turns.pop(self, Self::is_worth_trying) else {
                self.is_complete = true;
                return;
            };
            let served = self.served.get(&turn.member.number).copied().unwrap_or(0);
            if turn.line.members.get(&turn.member).is_none_or(|copies| served >= *copies) {
                turns.extend(self.next_in_line(turn));
            } else if self.serve(turn) {
                // Otherwise the line drops out: what stops one of its jobs stops the rest.
                *self.served.entry(turn.member.number).or_default() += 1;
                turns.extend(Some(turn));
                if self.note_rescue(turn) {
                    turns.rank_anew(self);
                }
            }
        }
        self.is_complete = !self.wants_claims();
    }

    /// `None` if the owner's queue starts nothing.
    pub fn admit(&mut self, owner: &Owner) -> Option<usize> {
        let scheduler = self.scheduler;
        let mut queues = scheduler.queues.iter().enumerate();
        let (queue_position, (_, queue)) =
            queues.find(|(_, (name, queue))| **name == owner.queue && queue.started)?;
        self.parties.push(Party {
            user: owner.user.clone(),
            queue,
            queue_position,
            standing: self.ranking.standing(owner, queue),
            limits: self.budget.track(scheduler.limits_on(owner, queue), &scheduler.loads),
            barred: scheduler.barred(owner),
        });
        Some(self.parties.len() - 1)
    }

    /// A quick test that is false only if [`Self::serve`] would be.
    fn is_worth_trying(&self, turn: Turn) -> bool {
        let may_start = || {
            turn.line.shape.cores <= self.free_cores
                && self.attempt(turn).is_some_and(|attempt| {
                    let widest = if self.can_stretch { Within::Reach } else { Within::Ready };
                    !self.misfits[widest as usize].rule_out(&attempt)
                })
        };
        (may_start() || self.may_claim(turn) || self.may_preempt(turn))
            && self.is_within_limits(turn, turn.line.shape.cores)
    }

    /// Does the best that can be done for one copy of a job. Returns whether that was anything.
    fn serve(&mut self, turn: Turn<'a>) -> bool {
        let number = turn.member.number;
        if let Some(layout) = self.find_room(turn, Within::Ready) {
            self.give(turn, &layout, Within::Ready);
            self.starts.push((number, layout));
        } else if let Some(layout) = self.find_room(turn, Within::Reach) {
            self.give(turn, &layout, Within::Reach);
            self.stretched.push((number, layout));
        } else if !self.preempt_for(turn) {
            let Some(waits_for_jobs) = self.claim_for(turn) else { return false };
            if waits_for_jobs && self.scheduler.settings.order == JobOrder::Fifo {
                self.stopped_at = Some(number);
            }
        }
        true
    }

    pub fn find_room(&mut self, turn: Turn<'a>, within: Within) -> Option<Layout> {
        let shape = turn.line.shape;
        if shape.cores > self.free_cores || within == Within::Reach && !self.can_stretch {
            return None;
        }
        let attempt = self.attempt(turn)?;
        if self.misfits[within as usize].rule_out(&attempt)
            || !self.is_within_limits(turn, shape.cores)
        {
            return None;
        }
        let offers = self.open.range((shape.least_cores, i64::MIN, 0)..).map(|&(.., site)| {
            let room = if within == Within::Ready { self.ready[site] } else { self.reach[site] };
            (site, self.usable(turn, &attempt.gate, site, room.min(self.reach[site])))
        });
        let layout = self.place(turn, offers);
        if layout.is_none() {
            self.misfits[within as usize].add(attempt);
        }
        // An exclusive job takes more cores than it asks for.
        layout.filter(|layout| self.is_within_limits(turn, cores_of(layout)))
    }

    pub fn place(
        &self,
        turn: Turn<'a>,
        offers: impl Iterator<Item = (usize, Room)>,
    ) -> Option<Layout> {
        let placer = self.placer(turn);
        if self.has_switches { placer.place_near(offers) } else { placer.place(offers) }
    }

    /// What the job may use of `room` on a node, beside what is kept there for others.
    pub fn usable(&self, turn: Turn, gate: &Gate, site: usize, mut room: Room) -> Room {
        if !gate.lets_onto(&self.scheduler.sites[site]) {
            return Room::default();
        }
        room.cores -= self.preempting.earmarked(site, self.parties[turn.party].queue);
        self.claims.leave(site, room, self.span(turn))
    }

    pub fn is_within_limits(&self, turn: Turn, cores: i64) -> bool {
        self.budget.allows(&self.parties[turn.party].limits, cores)
    }

    pub fn give(&mut self, turn: Turn, layout: &Layout, within: Within) {
        self.budget.spend(&self.parties[turn.party].limits, cores_of(layout));
        for &(site, demand) in layout {
            self.take(site, demand.room, self.span(turn), within);
        }
    }

    pub fn take(&mut self, site: usize, room: Room, span: Span, within: Within) {
        let before = self.reach[site];
        let after = before - room;
        self.reach[site] = after;
        self.free_cores -= before.cores.max(0) - after.cores.max(0);
        self.open.remove(&(before.cores, before.gpus, site));
        self.open.extend((after.cores > 0).then_some((after.cores, after.gpus, site)));
        if within == Within::Ready {
            self.ready[site] -= room;
        }
        self.claims.note_start(site, room, span);
        self.taken.push((site, room, span));
    }

    pub fn span(&self, turn: Turn) -> Span {
        Span::new(self.now, turn.line.walltime, turn.line.estimate)
    }

    pub fn visit<'b>(&'b self, turn: Turn<'b>) -> Visit<'b> {
        let (barred, wanted) = (&self.parties[turn.party].barred, turn.line.reservation.as_deref());
        Visit { barred, wanted, walltime: turn.line.walltime }
    }

    pub fn placer(&self, turn: Turn<'a>) -> Placer<'a> {
        let need_nodes = &self.parties[turn.party].queue.need_nodes;
        Placer { sites: &self.scheduler.sites, request: &turn.line.request, need_nodes }
    }

    /// `None` if the job's reservation is not open to it now.
    #[inline]
    pub fn attempt(&self, turn: Turn) -> Option<Attempt> {
        let gate = self.scheduler.gate(self.visit(turn), self.now)?;
        Some(self.attempt_with(turn, gate, self.claims.outlasted_by(self.span(turn))))
    }

    pub fn attempt_with(&self, turn: Turn, gate: Gate, lengths: [Seconds; 3]) -> Attempt {
        let queue = self.parties[turn.party].queue_position;
        Attempt { shape: turn.line.shape, queue, gate, lengths }
    }
}
