//! Claims: the nodes and the time at which a blocked job is to start, and what they leave to others.
//!
//! A *firm* claim goes by walltimes, so nothing that starts after it is made can delay it. Under
//! the default policy that is for protected jobs. Others get a claim that goes by expected run
//! times, which wastes less and may slip.

use pbs_syntax::{JobNumber, JobOrder};

use crate::{
    NEVER, Seconds,
    misfits::{Attempt, Misfits},
    pass::Pass,
    placement::{Layout, cores_of},
    protection::Pin,
    reservation::Gate,
    room::Room,
    site::{Presence, Span},
    turns::Turn,
};

pub(crate) struct Claim {
    pub job: JobNumber,
    /// From its start.
    pub span: Span,
    pub layout: Layout,
    pub terms: Terms,
    /// Whether its time rests on a guess at the end of some run.
    pub is_guess: bool,
    /// Whether it is due before any reservation's window changes which nodes the job may use.
    pub is_direct: bool,
    /// Whether backfill cannot delay it.
    pub is_reserved: bool,
}

/// What may run on claimed room until the claim is due.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Terms {
    /// What may well end in time.
    Soft,
    /// What has a walltime that ends in time, or has none and should end in half the time. This is
    /// for a protected job that waits for runs with no walltime, so that its time is a guess anyway.
    /// Where nobody gives walltimes, firm claims would end all backfill and the backlog would grow.
    Lenient,
    /// What has a walltime that ends in time.
    Firm,
}

#[derive(Default)]
pub(crate) struct Claims {
    pub list: Vec<Claim>,
    /// By node: the claims on it, each with what is free there beside it when its time comes.
    spare: Vec<Vec<(usize, Room)>>,
    /// How many are for jobs that wait for other jobs, and for jobs that wait for a reservation.
    /// They are counted apart, or a job for next week could use up the depth.
    made: [usize; 2],
    /// What fits nowhere even when all runs have ended: with the reservations of now, and of any time.
    hopeless: [Misfits; 2],
}

impl Claim {
    fn is_outlasted_by(&self, span: Span) -> bool {
        let length = match self.terms {
            Terms::Soft => span.hopeful,
            Terms::Lenient => span.walltime.unwrap_or(2 * span.expected),
            Terms::Firm => span.walltime.unwrap_or(NEVER),
        };
        span.since + length > self.span.since
    }
}

impl Claims {
    /// How many claims on each kind of terms come due while something runs.
    pub fn outlasted_by(&self, span: Span) -> [i64; 3] {
        let mut counts = [0; 3];
        for claim in self.list.iter().filter(|claim| claim.is_outlasted_by(span)) {
            counts[claim.terms as usize] += 1;
        }
        counts
    }

    /// What the claims on a node leave of `room` to something that runs for `span`.
    pub fn leave(&self, site: usize, room: Room, span: Span) -> Room {
        let spares = self.spare.get(site).into_iter().flatten();
        let outlasted = spares.filter(|(claim, _)| self.list[*claim].is_outlasted_by(span));
        outlasted.fold(room, |room, (_, spare)| room.min(*spare))
    }

    pub fn note_start(&mut self, site: usize, room: Room, span: Span) {
        for (claim, spare) in self.spare.get_mut(site).into_iter().flatten() {
            if self.list[*claim].is_outlasted_by(span) {
                *spare -= room;
            }
        }
    }
}

/// How the end of a run is told.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Ends {
    /// By its walltime. With none it never ends.
    Certain,
    /// By its walltime, or else as expected.
    Latest,
    Expected,
}

/// Room that comes free on a node.
pub(crate) struct Release {
    pub at: Seconds,
    pub site: usize,
    pub room: Room,
}

/// Adds to `rooms` the fewest of the earliest `releases` with which `fits` holds, and returns the
/// time of the last. If all are not enough, all are added. Halving costs far less than sorting.
pub(crate) fn release_until(
    rooms: &mut [Room],
    mut releases: &mut [Release],
    fits: impl Fn(&[Room]) -> bool,
) -> Option<Seconds> {
    while !releases.is_empty() {
        let middle = releases.len() / 2;
        let at = releases.select_nth_unstable_by_key(middle, |release| release.at).1.at;
        // Those of the same time go together.
        let mut end = middle + 1;
        for later in middle + 1..releases.len() {
            if releases[later].at == at {
                releases.swap(end, later);
                end += 1;
            }
        }
        releases[..end].iter().for_each(|release| rooms[release.site] += release.room);
        if fits(rooms) {
            releases[..end].iter().for_each(|release| rooms[release.site] -= release.room);
            let mut earlier = 0;
            for index in 0..middle {
                if releases[index].at < at {
                    releases.swap(earlier, index);
                    earlier += 1;
                }
            }
            let (before, last) = releases[..end].split_at_mut(earlier);
            return release_until(rooms, before, fits).or_else(|| {
                last.iter().for_each(|release| rooms[release.site] += release.room);
                Some(at)
            });
        }
        releases = &mut releases[end..];
    }
    None
}

impl<'a> Pass<'a> {
    pub fn depth(&self) -> usize {
        let settings = &self.scheduler.settings;
        if settings.order == JobOrder::Fifo { 1 } else { settings.depth }
    }

    pub fn wants_claims(&self) -> bool {
        self.claims.made[0] < self.depth()
    }

    /// What stands for the job among the hopeless: now, if its reservation is open, and at any time.
    fn prospects(&self, turn: Turn) -> (Option<Attempt>, Attempt) {
        let (scheduler, visit) = (self.scheduler, self.visit(turn));
        let now = scheduler.gate(visit, self.now).map(|gate| self.attempt_with(turn, gate, [0; 3]));
        let only =
            visit.wanted.map(|name| scheduler.reservation_called(name).unwrap_or(usize::MAX));
        let lengths = match visit.walltime {
            _ if scheduler.reservations.is_empty() => [0; 3],
            Some(walltime) => [walltime, walltime, 0],
            None => [scheduler.settings.assumed_walltime, 1, 0],
        };
        (now, self.attempt_with(turn, Gate { closed: visit.barred.to_vec(), only }, lengths))
    }

    #[inline]
    pub fn may_claim(&self, turn: Turn) -> bool {
        self.wants_claims() && self.has_prospects(turn)
    }

    fn has_prospects(&self, turn: Turn) -> bool {
        let ((now, ever), hopeless) = (self.prospects(turn), &self.claims.hopeless);
        !hopeless[1].rule_out(&ever)
            && (self.claims.made[1] < self.depth()
                || now.is_some_and(|now| !hopeless[0].rule_out(&now)))
    }

    /// Makes a claim if the depth allows. Returns whether the job waits only for other jobs.
    pub fn claim_for(&mut self, turn: Turn<'a>) -> Option<bool> {
        if !self.may_claim(turn) {
            return None;
        }
        let (now, ever) = self.prospects(turn);
        let waits_for_jobs = now.as_ref().is_some_and(|now| self.fits_in_the_end(turn, &now.gate));
        if !waits_for_jobs {
            now.into_iter().for_each(|now| self.claims.hopeless[0].add(now));
            if self.claims.made[1] >= self.depth() {
                return None;
            }
        }
        let is_firm = self.scheduler.settings.order != JobOrder::Default || self.is_protected(turn);
        let Some((claim, rooms)) = self.plan(turn, is_firm) else {
            self.claims.hopeless[1].add(ever);
            return None;
        };
        let (limits, cores) = (&self.parties[turn.party].limits, cores_of(&claim.layout));
        if !self.budget.allows(limits, cores) {
            return None;
        }
        // Backfill that took the job to a limit, however briefly, would cost it its claim. But
        // a job for next week should not use up a limit today.
        if claim.is_direct {
            self.budget.spend(limits, cores);
        }
        let is_reserved = is_firm && (claim.is_direct || limits.is_empty());
        self.claims.made[usize::from(!waits_for_jobs)] += 1;
        self.stake(Claim { is_reserved, ..claim }, &rooms);
        Some(waits_for_jobs)
    }

    pub fn stake(&mut self, claim: Claim, rooms: &[Room]) {
        let claims = &mut self.claims;
        claims.spare.resize(rooms.len(), Vec::new());
        for &(site, demand) in &claim.layout {
            claims.spare[site].push((claims.list.len(), rooms[site] - demand.room));
        }
        claims.list.push(claim);
    }

    fn fits_in_the_end(&self, turn: Turn<'a>, gate: &Gate) -> bool {
        let sites = self.scheduler.sites.iter().enumerate();
        let open = sites.filter(|(_, site)| site.node.available && gate.lets_onto(site));
        self.placer(turn).fits(open.map(|(position, site)| (position, site.eventual)))
    }

    /// The job's earliest start, with the room that each node has by then.
    pub fn plan(&self, turn: Turn<'a>, is_firm: bool) -> Option<(Claim, Vec<Room>)> {
        let mut gates = self.scheduler.gates(self.visit(turn), self.now);
        let mut verdicts = std::collections::BTreeMap::new();
        gates.retain(|(_, gate)| {
            *verdicts.entry(gate.clone()).or_insert_with(|| self.fits_in_the_end(turn, gate))
        });
        let earliest = |ends, terms, pin: Option<&Pin>| {
            let (rooms, mut releases) = self.releases(ends);
            gates.iter().find_map(|(times, gate)| {
                let sites = self.scheduler.sites.iter().enumerate();
                let sites = sites.filter(|(_, site)| {
                    site.node.available
                        && gate.lets_onto(site)
                        && pin.is_none_or(|pin| pin.nodes.contains(&site.name))
                });
                let sites: Vec<_> = sites.map(|(position, _)| position).collect();
                let (at, layout, rooms) =
                    self.earliest_on(turn, sites, times.start, (rooms.clone(), &mut releases))?;
                let (job, span) = (turn.member.number, Span { since: at, ..self.span(turn) });
                let is_guess = ends != Ends::Certain;
                let is_direct = times.start == self.now;
                let claim =
                    Claim { job, span, layout, terms, is_guess, is_direct, is_reserved: false };
                (at < times.end).then_some((claim, rooms))
            })
        };
        if gates.is_empty() {
            return None;
        }
        if !is_firm {
            return earliest(Ends::Expected, Terms::Soft, None);
        }
        let pin = self.scheduler.protections.pins.get(&turn.member.number);
        let is_lenient = self.scheduler.settings.order == JobOrder::Default
            && pin.is_none_or(|pin| self.now < pin.lenient_until);
        let terms = if is_lenient { Terms::Lenient } else { Terms::Firm };
        earliest(Ends::Certain, Terms::Firm, None)
            .or_else(|| {
                earliest(Ends::Latest, terms, Some(pin.filter(|pin| pin.until > self.now)?))
            })
            .or_else(|| earliest(Ends::Latest, terms, None))
    }

    fn earliest_on(
        &self,
        turn: Turn<'a>,
        mut sites: Vec<usize>,
        from: Seconds,
        (mut rooms, releases): (Vec<Room>, &mut [Release]),
    ) -> Option<(Seconds, Layout, Vec<Room>)> {
        let placer = self.placer(turn);
        let fits = |rooms: &[Room]| placer.fits(sites.iter().map(|&site| (site, rooms[site])));
        let mut due = 0;
        for index in 0..releases.len() {
            if releases[index].at <= from {
                rooms[releases[index].site] += releases[index].room;
                releases.swap(due, index);
                due += 1;
            }
        }
        let at = if fits(&rooms) {
            from
        } else {
            release_until(&mut rooms, &mut releases[due..], fits)?
        };
        // Claiming the nodes that are busy anyway leaves the idle ones to backfill.
        sites.retain(|&site| placer.is_usable((site, rooms[site])));
        sites.sort_by_key(|&site| self.reach[site].cores);
        let layout = self.place(turn, sites.iter().map(|&site| (site, rooms[site])))?;
        Some((at, layout, rooms))
    }

    /// The room on each node now, and all that will come free. Earlier claims count as if their
    /// jobs ran already, so room only grows, and a later claim is never made in the gap before one.
    fn releases(&self, ends: Ends) -> (Vec<Room>, Vec<Release>) {
        let now = self.now;
        let end = |span: Span| match ends {
            Ends::Certain => span.latest_end(now),
            Ends::Latest => span.latest_end(now).or_else(|| Some(span.expected_end(now))),
            Ends::Expected => Some(span.expected_end(now)),
        };
        let (mut rooms, mut releases) = (self.reach.clone(), Vec::new());
        let mut add = |at: Option<Seconds>, site, room| {
            releases.extend(at.map(|at| Release { at, site, room }));
        };
        for (position, site) in self.scheduler.sites.iter().enumerate() {
            for tenant in &site.tenants {
                let room = site.taken_by(tenant);
                match tenant.presence {
                    Presence::Running => add(end(tenant.span), position, room),
                    Presence::Leaving => add(Some(now), position, room),
                    Presence::Pausing => add(Some(now), position, room.only_cores()),
                    Presence::Suspended => {}
                    Presence::Resuming => {
                        // If it resumes in this pass, its cores are among those taken.
                        let is_resumed = self.resumes.contains(&tenant.run);
                        let cores = tenant.room.only_cores().times((!is_resumed).into());
                        rooms[position] -= cores;
                        add(end(self.rest_of(tenant.run)), position, room + cores);
                    }
                }
            }
        }
        self.taken.iter().for_each(|&(site, room, span)| add(end(span), site, room));
        for claim in &self.claims.list {
            for &(site, demand) in &claim.layout {
                rooms[site] -= demand.room;
                add(end(claim.span), site, demand.room);
            }
        }
        (rooms, releases)
    }

    /// When room comes free by the walltimes, or by a guess where there is none.
    pub fn latest_releases(&self) -> (Vec<Room>, Vec<Release>) {
        self.releases(Ends::Latest)
    }
}
