//! Answers to "why" and "when", for one state of the scheduler.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap},
    sync::Arc,
};

use jiff::Timestamp;
use pbs_syntax::{JobNumber, NodeName};

use crate::{
    Scheduler, Seconds, Wait,
    backfill::Claim,
    limits::Budget,
    misfits::Shape,
    pass::Pass,
    priority::Ranking,
    room::Room,
    timestamp,
    turns::{Turn, Turns},
    waiting::{Line, Member},
};

/// So many jobs are planned node by node. The starts of the rest are estimated from sums.
const PLANNED: usize = 24;

/// Where a waiting job stands.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Outlook {
    /// `None` if something other than time stands in its way.
    pub estimated_start: Option<Timestamp>,
    /// Whether that time is reserved for it, so that no job with a walltime can delay it by backfill.
    pub is_reserved: bool,
    /// Its place in the order of the jobs whose queue is started, from 0.
    pub position: Option<u64>,
    /// The named parts of its priority, which add up to it.
    pub priority: Vec<(String, f64)>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct PlannedStart {
    pub job: JobNumber,
    pub start: Timestamp,
    /// By its walltime, or else as expected.
    pub end: Timestamp,
    pub is_reserved: bool,
    /// With the number of cores on each.
    pub nodes: Vec<(NodeName, u64)>,
}

/// Costs nothing to make. Keep one for a batch of questions, since it remembers its working.
pub struct Forecast<'a> {
    scheduler: &'a Scheduler,
    now: Seconds,
    hindrances: BTreeMap<Case, Option<Wait>>,
    schedule: Option<Schedule>,
}

/// Jobs that agree in this wait for the same reason: shape, queue, and how reservations see them.
type Case = (Shape, Arc<str>, Option<(Vec<usize>, Option<Arc<str>>, Option<Seconds>)>);

#[derive(Default)]
struct Schedule {
    planned: Vec<PlannedStart>,
    /// Position and estimated start.
    places: BTreeMap<JobNumber, (u64, Option<Seconds>)>,
}

impl Scheduler {
    pub fn forecast(&self, now: Timestamp) -> Forecast<'_> {
        let now = now.as_second();
        Forecast { scheduler: self, now, hindrances: BTreeMap::new(), schedule: None }
    }
}

impl Forecast<'_> {
    /// Why a job that the last cycle did not start is waiting. Cheap: it makes no plan.
    pub fn reason(&mut self, number: JobNumber) -> Option<Wait> {
        let (scheduler, job) = (self.scheduler, self.scheduler.job(number)?);
        let queue = match scheduler.clearance(number, job) {
            Ok(queue) => queue,
            Err(wait) => return Some(wait),
        };
        let barred = scheduler.barred(&job.owner);
        let visit = (!barred.is_empty() || job.reservation.is_some())
            .then(|| (barred, job.reservation.clone(), job.walltime()));
        let case = (Shape::of(&job.request), job.owner.queue.clone(), visit);
        let hindrance = self
            .hindrances
            .entry(case)
            .or_insert_with(|| scheduler.hindrance(job, queue, self.now));
        Some(hindrance.clone().unwrap_or_else(|| scheduler.precedence(number)))
    }

    /// The first call plans ahead for all jobs.
    pub fn outlook(&mut self, number: JobNumber) -> Option<Outlook> {
        let (scheduler, job) = (self.scheduler, self.scheduler.job(number)?);
        let earliest = match self.reason(number)? {
            Wait::Busy { .. } | Wait::Behind { .. } | Wait::Resuming => Some(self.now),
            Wait::Claiming | Wait::Preempting => Some(self.now),
            Wait::Reserved { is_for_ever: false, window: Some(window), .. } => {
                Some(window.end.as_second())
            }
            Wait::ReservationAhead { from, .. } => Some(from.as_second()),
            _ => None,
        };
        let mut priority = Vec::new();
        if let Some(queue) = scheduler.queues.get(&job.owner.queue) {
            let ranking = Ranking::new(scheduler, self.now);
            let (standing, line) =
                (ranking.standing(&job.owner, queue), Line::new(number, job, &scheduler.history));
            priority = ranking.parts(standing, &line, Member::of(number, job));
        }
        let schedule = self.schedule();
        let planned = schedule.planned.iter().find(|planned| planned.job == number);
        let place = schedule.places.get(&number);
        let estimate = || timestamp(place?.1?.max(earliest?));
        Some(Outlook {
            estimated_start: earliest.and(planned.map(|planned| planned.start)).or_else(estimate),
            is_reserved: planned.is_some_and(|planned| planned.is_reserved),
            position: place.map(|(position, _)| *position),
            priority,
        })
    }

    /// The next starts with their nodes: those that are reserved, and two dozen more.
    pub fn planned(&mut self) -> &[PlannedStart] {
        &self.schedule().planned
    }

    fn schedule(&mut self) -> &Schedule {
        self.schedule.get_or_insert_with(|| Schedule::make(self.scheduler, self.now))
    }
}

impl Schedule {
    /// All jobs in order, and whether the limits as they stand would let each start.
    fn order<'a>(pass: &mut Pass<'a>) -> Vec<(Turn<'a>, bool)> {
        pass.budget = Budget::default();
        let (mut order, mut turns) = (Vec::new(), Turns::new(pass));
        while let Some(turn) = turns.pop(pass, |_, _| true) {
            turns.extend(pass.next_in_line(turn));
            order.push((turn, pass.is_within_limits(turn, turn.line.shape.cores)));
        }
        order
    }

    fn make(scheduler: &Scheduler, now: Seconds) -> Self {
        let mut pass = Pass::new(scheduler, now);
        pass.walk(true);

        let order = Self::order(&mut pass);
        let unserved = order.iter().filter(|(turn, is_allowed)| {
            *is_allowed && !pass.served.contains_key(&turn.member.number)
        });
        for turn in unserved.take(PLANNED).map(|(turn, _)| *turn).collect::<Vec<_>>() {
            let Some((claim, rooms)) = pass.plan(turn, true) else { continue };
            pass.stake(claim, &rooms);
            *pass.served.entry(turn.member.number).or_default() += 1;
        }

        let mut schedule = Self::default();
        let describe = |claim: &Claim| {
            let nodes = claim.layout.iter().map(|(site, demand)| {
                (scheduler.sites[*site].name.clone(), demand.room.cores as u64)
            });
            let length = claim.span.walltime.unwrap_or(claim.span.expected);
            Some(PlannedStart {
                job: claim.job,
                start: timestamp(claim.span.since)?,
                end: timestamp(claim.span.since + length).unwrap_or(Timestamp::MAX),
                is_reserved: claim.is_reserved,
                nodes: nodes.collect(),
            })
        };
        schedule.planned.extend(pass.claims.list.iter().filter_map(describe));

        let mut pool = Pool::new(&pass);
        for (position, (turn, is_allowed)) in (0..).zip(order) {
            let number = turn.member.number;
            let served = pass.served.get(&number).copied().unwrap_or(0);
            let copies =
                turn.line.members.get(&turn.member).map_or(0, |all| all.saturating_sub(served));
            let start = is_allowed.then(|| pool.admit(turn.line, copies)).flatten();
            schedule.places.insert(number, (position, if served > 0 { Some(now) } else { start }));
        }
        schedule
    }
}

/// The whole cluster as one node, on which jobs start strictly in turn.
struct Pool {
    time: Seconds,
    free: Room,
    most: Room,
    ends: BinaryHeap<(Reverse<Seconds>, [i64; 3])>,
}

impl Pool {
    fn new(pass: &Pass) -> Self {
        let is_available = |site: usize| pass.scheduler.sites[site].node.available;
        let (rooms, mut releases) = pass.latest_releases();
        releases.retain(|release| is_available(release.site));
        let rooms = rooms.into_iter().enumerate().filter(|(site, _)| is_available(*site));
        let free = rooms.fold(Room::default(), |sum, (_, room)| sum + room);
        let ends =
            releases.iter().map(|r| (Reverse(r.at), [r.room.cores, r.room.memory, r.room.gpus]));
        let most = releases.iter().fold(free, |sum, release| sum + release.room);
        Self { time: pass.now, free, most, ends: ends.collect() }
    }

    /// Returns when the first of the copies starts.
    fn admit(&mut self, line: &Line, mut copies: u64) -> Option<Seconds> {
        let need = line.request.chunks.iter().fold(Room::default(), |sum, chunk| {
            let memory = chunk.memory.map_or(0, |size| size.0);
            sum + Room::new(chunk.cores.into(), memory, chunk.gpus.into()).times(chunk.count.into())
        });
        let length = line.walltime.unwrap_or(line.estimate.run_time);
        let mut first = None;
        while copies > 0 && self.most.covers(need) {
            while !self.free.covers(need) {
                let (Reverse(at), [cores, memory, gpus]) = self.ends.pop()?;
                (self.time, self.free) =
                    (self.time.max(at), self.free + Room { cores, memory, gpus });
            }
            let starting = copies.min(self.free.copies_of(need) as u64);
            let room = need.times(starting as i64);
            let end = (self.time + length).min(crate::NEVER);
            self.ends.push((Reverse(end), [room.cores, room.memory, room.gpus]));
            (self.free, copies) = (self.free - room, copies - starting);
            first.get_or_insert(self.time);
        }
        first
    }
}
