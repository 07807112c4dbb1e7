//! How no job starves. A *protected* job goes before all others of its queue's priority, and its
//! claim is firm. A job is protected once it has waited the starvation time, or much longer than it
//! was promised when it got a claim.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use pbs_syntax::{JobNumber, NodeName};

use crate::{
    Seconds,
    backfill::{Claim, Terms},
    pass::Pass,
    turns::Turn,
};

/// How many times the promised wait a job bears, on top of its own expected run time.
const PATIENCE: Seconds = 3;
/// How many of one user's jobs are protected for their age in one starvation time. Without a bound,
/// a backlog of old jobs would go before everyone else's new ones, whatever the fair share.
const RATION: Seconds = 32;

#[derive(Clone, Default)]
pub(crate) struct Protections {
    /// The jobs that have had a claim, as many as the depth, and when each becomes protected.
    pub promises: BTreeMap<JobNumber, Seconds>,
    pub pins: BTreeMap<JobNumber, Pin>,
    /// By user: the time before which no further job is protected for its age.
    pub rations: BTreeMap<Arc<str>, Seconds>,
}

/// The nodes that are being emptied for a protected job that waits for runs with no walltime.
///
/// Guesses change, and a claim that followed them from node to node might never be met. So it stays
/// until the job's wait has doubled, which in the end outlasts any run.
#[derive(Clone)]
pub(crate) struct Pin {
    pub nodes: Arc<BTreeSet<NodeName>>,
    pub until: Seconds,
    /// When [`Terms::Lenient`] ends.
    pub lenient_until: Seconds,
}

impl Protections {
    pub fn forget(&mut self, job: JobNumber) {
        self.promises.remove(&job);
        self.pins.remove(&job);
    }
}

impl Pass<'_> {
    pub fn is_protected(&self, turn: Turn) -> bool {
        self.ranking.protected_from(self.parties[turn.party].standing, turn.member) <= self.now
    }

    /// Counts a start that a job owes to its age. Returns whether that used up its user's ration.
    pub fn note_rescue(&mut self, turn: Turn) -> bool {
        let (party, time) = (&self.parties[turn.party], self.scheduler.settings.starvation_time);
        // With a claim made, the job has either not started or has only backfilled.
        let is_rescue = self.ranking.protected_by_age(party.standing, turn.member.eligible_at)
            <= self.now
            && self.claims.list.is_empty()
            && self.starts.last().is_some_and(|(job, _)| *job == turn.member.number);
        if !is_rescue {
            return false;
        }
        let user = party.user.clone();
        let until = party.standing.rationed_until.max(self.now - time) + (time / RATION).max(1);
        for party in self.parties.iter_mut().filter(|party| party.user == user) {
            party.standing.rationed_until = until;
        }
        self.rations.insert(user, until);
        until > self.now
    }

    /// The protections as this pass leaves them.
    pub fn protections(&self) -> Protections {
        let (mut protections, settings) =
            (self.scheduler.protections.clone(), &self.scheduler.settings);
        let Protections { promises, pins, rations } = &mut protections;
        rations.extend(self.rations.clone());
        rations.retain(|_, until| *until + settings.starvation_time > self.now);
        // A job that a limit holds back, say, makes way for the next.
        promises.retain(|job, due| {
            *due > self.now || !self.is_complete || self.served.contains_key(job)
        });
        for claim in &self.claims.list {
            if claim.terms == Terms::Soft {
                if claim.is_direct && promises.len() < settings.depth {
                    let patience = PATIENCE * (claim.span.since - self.now) + claim.span.expected;
                    promises.entry(claim.job).or_insert(self.now + patience);
                }
            } else if claim.is_guess {
                let pin = self.pin(claim, pins.remove(&claim.job));
                pins.insert(claim.job, pin);
            }
        }
        protections
    }

    fn pin(&self, claim: &Claim, old: Option<Pin>) -> Pin {
        let (scheduler, now) = (self.scheduler, self.now);
        let names = || claim.layout.iter().map(|(site, _)| &scheduler.sites[*site].name);
        match old {
            Some(old) if old.until > now && names().all(|name| old.nodes.contains(name)) => old,
            _ => {
                let since = scheduler.job(claim.job).map_or(now, |job| job.eligible_at.as_second());
                let lenient_until = now + scheduler.settings.starvation_time / 2;
                Pin {
                    nodes: Arc::new(names().cloned().collect()),
                    until: now + (now - since).max(60),
                    lenient_until: old.map_or(lenient_until, |old| old.lenient_until),
                }
            }
        }
    }
}
