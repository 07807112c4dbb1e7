//! Runs that give way to the jobs of a queue with a higher priority, and suspended runs that go on.

use std::{cmp::Reverse, collections::BTreeMap};

use pbs_syntax::{IndexSet, JobNumber, NodeName, Preemption, RunId};

use crate::{
    Eviction, Queue, Scheduler, Seconds,
    backfill::{Release, release_until},
    misfits::Misfits,
    pass::{Pass, Within},
    placement::{Layout, cores_of},
    reservation::Visit,
    room::{Demand, Room},
    runs::{Part, Run},
    site::{Presence, Span},
    turns::Turn,
};

/// Choosing victims looks at every run. The cycles that their ends bring on choose more.
const MOST_PREEMPTORS: usize = 64;

/// Room that goes to a job as soon as its victims have left it.
#[derive(Clone)]
pub(crate) struct Pledge {
    pub job: JobNumber,
    nodes: Vec<(NodeName, Demand)>,
}

pub(crate) struct Preempting<'a> {
    /// Of the queues that give way.
    lowest_priority: Option<i32>,
    misfits: Misfits,
    /// By node: free cores that suspended runs wait for, and the queues of those runs.
    earmarks: BTreeMap<usize, Vec<(i64, Option<&'a Queue>)>>,
    /// What the victims of this pass will leave.
    vacated: Vec<(usize, Room)>,
    preemptors: usize,
    pub pledges: Vec<Pledge>,
    pub evictions: Vec<Eviction>,
}

impl Queue {
    fn gives_way_to(&self, other: &Self) -> Option<Preemption> {
        self.preemptible.filter(|_| other.priority > self.priority)
    }
}

impl<'a> Preempting<'a> {
    pub fn new(scheduler: &Scheduler) -> Self {
        let yielding = scheduler.queues.values().filter(|queue| queue.preemptible.is_some());
        Self {
            lowest_priority: yielding.map(|queue| queue.priority).min(),
            misfits: Misfits::default(),
            earmarks: BTreeMap::new(),
            vacated: Vec::new(),
            preemptors: 0,
            pledges: Vec::new(),
            evictions: Vec::new(),
        }
    }

    pub fn is_possible(&self) -> bool {
        self.lowest_priority.is_some() && self.preemptors < MOST_PREEMPTORS
    }

    /// How many of a node's free cores are kept from the jobs of `queue`.
    pub fn earmarked(&self, site: usize, queue: &Queue) -> i64 {
        let is_kept = |own: Option<&Queue>| own.is_none_or(|own| own.gives_way_to(queue).is_none());
        let earmarks = self.earmarks.get(&site).into_iter().flatten();
        earmarks.filter(|(_, own)| is_kept(*own)).map(|(cores, _)| cores).sum()
    }
}

struct Victim {
    run: RunId,
    how: Preemption,
    cores: i64,
    /// What it would leave on each node.
    rooms: Vec<(usize, Room)>,
}

impl<'a> Pass<'a> {
    /// Starts the jobs whose victims have gone, and keeps the others' room from everyone else.
    pub fn honour_pledges(&mut self) {
        for pledge in self.scheduler.pledges.iter().filter(|_| self.scheduler.scheduling) {
            let Some((turn, layout)) = self.still_stands(pledge) else { continue };
            let is_ready = layout.iter().all(|(site, need)| self.ready[*site].covers(need.room));
            self.give(turn, &layout, Within::Ready);
            *self.served.entry(pledge.job).or_default() += 1;
            if is_ready {
                self.starts.push((pledge.job, layout));
            } else {
                self.preempting.pledges.push(pledge.clone());
            }
        }
    }

    fn still_stands(&mut self, pledge: &Pledge) -> Option<(Turn<'a>, Layout)> {
        let scheduler = self.scheduler;
        let served = self.served.get(&pledge.job).copied().unwrap_or(0);
        let job = scheduler.job(pledge.job).filter(|job| job.copies > served)?;
        let (party, line) = (self.admit(&job.owner)?, scheduler.waiting.line_of(job)?);
        let turn = self.turn(party, line, crate::waiting::Member::of(pledge.job, job));
        let gate = self.attempt(turn)?.gate;
        let locate = |(name, demand): &(NodeName, Demand)| {
            let position = scheduler.position(name).ok()?;
            let site = &scheduler.sites[position];
            let room = self.reach[position] + self.being_left(position);
            (site.node.available && gate.lets_onto(site) && room.covers(demand.room))
                .then_some((position, *demand))
        };
        let layout = pledge.nodes.iter().map(locate).collect::<Option<Layout>>()?;
        self.is_within_limits(turn, cores_of(&layout)).then_some((turn, layout))
    }

    /// The room that runs on a node have been told to leave.
    fn being_left(&self, position: usize) -> Room {
        let site = &self.scheduler.sites[position];
        site.tenants.iter().fold(Room::default(), |sum, tenant| match tenant.presence {
            Presence::Leaving => sum + site.taken_by(tenant),
            Presence::Pausing => sum + site.taken_by(tenant).only_cores(),
            _ => sum,
        })
    }

    /// Resumes the runs whose cores are free, and earmarks the free cores of the others.
    pub fn resume_runs(&mut self) {
        let scheduler = self.scheduler;
        let runs = scheduler.suspended.iter().filter_map(|id| Some((*id, scheduler.runs.get(id)?)));
        let mut runs: Vec<_> =
            runs.filter(|(_, run)| run.wants_resume && !run.is_leaving).collect();
        let priority = |run| self.queue_of(run).map(|queue| queue.priority);
        runs.sort_by_key(|(_, run)| (Reverse(priority(run)), run.suspended_at));
        // Two suspended runs may have been on the same cores. The first in this order gets them.
        let mut spoken_for = BTreeMap::<usize, IndexSet>::new();
        for (id, run) in runs {
            let Some(parts) = self.open_parts(id, run) else { continue };
            let can_resume = run.is_resuming()
                && parts.iter().all(|&(site, cores)| {
                    scheduler.sites[site].node.has_free(cores)
                        && self.ready[site].cores >= cores.len() as i64
                        && spoken_for
                            .get(&site)
                            .is_none_or(|own| own.intersection(cores).is_empty())
                });
            for (site, cores) in parts {
                let (taken, mut unspoken) = (spoken_for.entry(site).or_default(), cores.clone());
                unspoken.remove_all(taken);
                taken.add_all(cores);
                if can_resume {
                    self.take(site, Room::new(cores.len(), 0, 0), self.rest_of(id), Within::Ready);
                } else {
                    let free = scheduler.sites[site].node.unheld_among(&unspoken) as i64;
                    let earmark = (free, self.queue_of(run));
                    self.preempting.earmarks.entry(site).or_default().push(earmark);
                }
            }
            self.resumes.extend(can_resume.then_some(id));
        }
    }

    /// The run's cores by node, unless one of the nodes is down or a reservation is in the way.
    fn open_parts(&self, id: RunId, run: &'a Run) -> Option<Vec<(usize, &'a IndexSet)>> {
        let (scheduler, now) = (self.scheduler, self.now);
        let locate = |(name, part): (_, &'a Part)| {
            let site = scheduler.position(name).ok()?;
            scheduler.sites[site].node.available.then_some((site, &part.slice.cores))
        };
        let parts = run.parts.iter().map(locate).collect::<Option<Vec<_>>>()?;
        let barred = run.job.as_ref().map(|job| scheduler.barred(&job.owner)).unwrap_or_default();
        let first_chance = |length: Seconds| {
            let visit = Visit { barred: &barred, wanted: None, walltime: Some(length.max(1)) };
            let mut gates = scheduler.gates(visit, now).into_iter();
            let open = gates.find(|(_, gate)| {
                parts.iter().all(|(site, _)| gate.lets_onto(&scheduler.sites[*site]))
            });
            open.map(|(times, _)| times.start)
        };
        // If the rest of it never fits between two windows, running into one beats never ending.
        let rest = self.rest_of(id).latest_end(now).map_or(0, |end| end - now);
        (first_chance(rest).or_else(|| first_chance(0)) == Some(now)).then_some(parts)
    }

    fn queue_of(&self, run: &Run) -> Option<&'a Queue> {
        self.scheduler.queues.get(&run.job.as_ref()?.owner.queue)
    }

    /// The span of a suspended run, were it to go on now.
    pub fn rest_of(&self, id: RunId) -> Span {
        self.scheduler.runs.get(&id).map_or_else(Span::default, |run| {
            let stood_still = run.suspended_at.map_or(0, |at| self.now - at);
            Span { since: run.span.since + stood_still, ..run.span }
        })
    }

    #[inline]
    pub fn may_preempt(&self, turn: Turn) -> bool {
        let (preempting, queue) = (&self.preempting, self.parties[turn.party].queue);
        preempting.is_possible()
            && preempting.lowest_priority < Some(queue.priority)
            && self.attempt(turn).is_some_and(|attempt| !preempting.misfits.rule_out(&attempt))
    }

    /// Pledges the job room that is being left already, or else that of the fewest victims.
    pub fn preempt_for(&mut self, turn: Turn<'a>) -> bool {
        let Some(attempt) = self.attempt(turn).filter(|_| self.may_preempt(turn)) else {
            return false;
        };
        let sites = &self.scheduler.sites;
        let mut rooms: Vec<_> =
            (0..sites.len()).map(|site| self.reach[site] + self.being_left(site)).collect();
        self.preempting.vacated.iter().for_each(|&(site, room)| rooms[site] += room);
        let usable = |site: usize, room| match sites[site].node.available {
            true => self.usable(turn, &attempt.gate, site, room),
            false => Room::default(),
        };
        let victims = self.victims_for(self.parties[turn.party].queue);
        let orders = [self.node_by_node(turn, &victims, &rooms, usable), largest_first(&victims)];
        let choices = orders.iter().filter_map(|order| self.choose(turn, order, &rooms, usable));
        let cost =
            |victims: &[&Victim]| (victims.len(), victims.iter().map(|v| v.cores).sum::<i64>());
        let Some((layout, chosen)) = choices.min_by_key(|(_, chosen)| cost(chosen)) else {
            self.preempting.misfits.add(attempt);
            return false;
        };
        if !self.is_within_limits(turn, cores_of(&layout)) {
            return false;
        }
        self.give(turn, &layout, Within::Ready);
        let (job, preempting) = (turn.member.number, &mut self.preempting);
        for victim in chosen {
            preempting.vacated.extend(&victim.rooms);
            preempting.evictions.push(Eviction { run: victim.run, how: victim.how, for_job: job });
        }
        let nodes = layout.iter().map(|&(site, demand)| (sites[site].name.clone(), demand));
        preempting.pledges.push(Pledge { job, nodes: nodes.collect() });
        preempting.preemptors += 1;
        true
    }

    /// The runs that would give way to `queue`, the youngest first, since they lose the least.
    fn victims_for(&self, queue: &Queue) -> Vec<Victim> {
        let scheduler = self.scheduler;
        let as_victim = |(id, run): (&RunId, &Run)| {
            let how = self.queue_of(run)?.gives_way_to(queue)?;
            let is_spared = run.is_leaving
                || run.is_pausing
                || how == Preemption::Requeue && !run.job.as_ref()?.rerunnable
                || self.preempting.evictions.iter().any(|eviction| eviction.run == *id);
            let leaves = |name| {
                let position = scheduler.position(name).ok()?;
                let site = &scheduler.sites[position];
                let room = site.taken_by(site.tenants.iter().find(|tenant| tenant.run == *id)?);
                Some((position, if how == Preemption::Suspend { room.only_cores() } else { room }))
            };
            let rooms = (!is_spared).then(|| run.parts.keys().filter_map(leaves).collect())?;
            Some((Reverse(run.span.since), Victim { run: *id, how, cores: run.cores(), rooms }))
        };
        let mut victims: Vec<_> = scheduler.runs.iter().filter_map(as_victim).collect();
        victims.sort_by_key(|(age, _)| *age);
        victims.into_iter().map(|(_, victim)| victim).collect()
    }

    /// The victims that make each node of use, starting with the nodes that need the fewest.
    fn node_by_node<'v>(
        &self,
        turn: Turn<'a>,
        victims: &'v [Victim],
        rooms: &[Room],
        usable: impl Fn(usize, Room) -> Room,
    ) -> Vec<&'v Victim> {
        let placer = self.placer(turn);
        let mut by_node = BTreeMap::<usize, Vec<(&Victim, Room)>>::new();
        for victim in victims {
            victim
                .rooms
                .iter()
                .for_each(|&(site, room)| by_node.entry(site).or_default().push((victim, room)));
        }
        let pick = |(site, mut left): (usize, Vec<(&'v Victim, Room)>)| {
            let serves = |room| match (site, usable(site, room)) {
                offer if placer.needs_one_node() => placer.fits([offer].into_iter()),
                offer => placer.is_usable(offer),
            };
            let (mut room, mut picked) = (rooms[site], Vec::new());
            while !serves(room) {
                // The smallest that is enough, or else the largest.
                let enough = (0..left.len()).filter(|&index| serves(room + left[index].1));
                let next = enough.min_by_key(|&index| left[index].0.cores).or_else(|| {
                    (0..left.len()).min_by_key(|&index| Reverse(left[index].1.cores))
                })?;
                room += left[next].1;
                picked.push(left.remove(next).0);
            }
            Some(picked)
        };
        let mut picks: Vec<_> = by_node.into_iter().filter_map(pick).collect();
        picks.sort_by_key(|picked| {
            let youngest =
                picked.iter().map(|victim| self.scheduler.runs[&victim.run].span.since).min();
            (picked.len(), picked.iter().map(|victim| victim.cores).sum::<i64>(), Reverse(youngest))
        });
        let mut seen = std::collections::BTreeSet::new();
        picks.into_iter().flatten().filter(|victim| seen.insert(victim.run)).collect()
    }

    /// Takes victims in this order until the job fits, then spares those that it does not need.
    fn choose<'v>(
        &self,
        turn: Turn<'a>,
        order: &[&'v Victim],
        rooms: &[Room],
        usable: impl Fn(usize, Room) -> Room,
    ) -> Option<(Layout, Vec<&'v Victim>)> {
        let placer = self.placer(turn);
        let offer = |(site, room): (usize, &Room)| (site, usable(site, *room));
        let fits = |rooms: &[Room]| placer.fits(rooms.iter().enumerate().map(offer));
        let mut releases = Vec::new();
        for (at, victim) in (1..).zip(order) {
            releases.extend(victim.rooms.iter().map(|&(site, room)| Release { at, site, room }));
        }
        let mut rooms = rooms.to_vec();
        let count = if fits(&rooms) { 0 } else { release_until(&mut rooms, &mut releases, fits)? };
        let mut chosen = order[..count as usize].to_vec();
        for index in (0..chosen.len()).rev() {
            chosen[index].rooms.iter().for_each(|&(site, room)| rooms[site] -= room);
            if fits(&rooms) {
                chosen.remove(index);
            } else {
                chosen[index].rooms.iter().for_each(|&(site, room)| rooms[site] += room);
            }
        }
        Some((self.place(turn, rooms.iter().enumerate().map(offer))?, chosen))
    }
}

fn largest_first(victims: &[Victim]) -> Vec<&Victim> {
    let mut order: Vec<_> = victims.iter().collect();
    order.sort_by_key(|victim| Reverse(victim.cores));
    order
}

impl Pledge {
    pub fn nodes(&self) -> impl Iterator<Item = (&NodeName, Room)> {
        self.nodes.iter().map(|(name, demand)| (name, demand.room))
    }
}
