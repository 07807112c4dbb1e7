//! The budget of `qsub` jobs in etcd, and the pruning of finished ones.
//!
//! Manifests are left alone: their owners delete them, and a ResourceQuota bounds them.

use std::collections::{BTreeSet, HashMap};

use jiff::{SignedDuration, Timestamp};
use pbs_syntax::{ErrorCode, Refusal};
use uuid::Uuid;

use super::{Effect, State, job::Job};

const MOST_UNFINISHED: usize = 100_000;
const MOST_FINISHED: usize = 20_000;
const KEPT_FOR: SignedDuration = SignedDuration::from_hours(7 * 24);
const BUDGET: usize = 512 << 20;
const USERS_SHARE: usize = BUDGET / 2;
/// Finished jobs make way above this, so that they never cause a refusal.
const CROWDED: usize = BUDGET / 4 * 3;
/// Roughly what an object takes beside its script and environment.
const OVERHEAD: usize = 1024;
const DELETES_PER_TICK: usize = 100;

#[derive(Default)]
pub struct Retention {
    bytes: usize,
    users: HashMap<String, Holdings>,
}

#[derive(Default)]
struct Holdings {
    unfinished_bytes: usize,
    finished: BTreeSet<(Timestamp, Uuid)>,
}

fn bytes_of(job: &Job) -> usize {
    job.bytes + OVERHEAD
}

impl Retention {
    fn holdings(&mut self, job: &Job) -> Option<&mut Holdings> {
        job.submission.as_ref().map(|_| self.users.entry(job.owner().to_owned()).or_default())
    }

    pub fn add(&mut self, job: &Job) {
        let Some(holdings) = self.holdings(job) else { return };
        holdings.unfinished_bytes += bytes_of(job);
        self.bytes += bytes_of(job);
        self.job_ended(job);
    }

    pub fn job_ended(&mut self, job: &Job) {
        if let (Some(holdings), Some(at)) = (self.holdings(job), job.stored.status.finished_at) {
            holdings.unfinished_bytes -= bytes_of(job);
            holdings.finished.insert((at, job.key.uid));
        }
    }

    pub fn remove(&mut self, job: &Job) {
        let Some(holdings) = self.holdings(job) else { return };
        match job.stored.status.finished_at {
            Some(at) => _ = holdings.finished.remove(&(at, job.key.uid)),
            None => holdings.unfinished_bytes -= bytes_of(job),
        }
        self.bytes -= bytes_of(job);
    }
}

impl State {
    /// Whether there is room for one more job of `size` bytes.
    pub(super) fn check_budget(&self, user: &str, size: usize) -> Result<(), Refusal> {
        let own = self.retention.users.get(user).map_or(0, |holdings| holdings.unfinished_bytes);
        let limit = if self.unfinished.len() >= MOST_UNFINISHED {
            format!("the server holds its limit of {MOST_UNFINISHED} unfinished jobs")
        } else if own + size > USERS_SHARE {
            format!("the unfinished jobs of {user} fill their share of {} MiB", USERS_SHARE >> 20)
        } else if self.retention.bytes + size > BUDGET {
            format!("stored jobs fill their budget of {} MiB", BUDGET >> 20)
        } else {
            return Ok(());
        };
        Err(ErrorCode::TooManyJobs
            .because(format!("{limit}; wait for some to end, or use an array")))
    }

    /// Deletes what is too old, and then from the user with the most until the rest fits.
    pub(super) fn prune(&mut self) {
        let (mut count, mut bytes) = (
            self.retention.users.values().map(|user| user.finished.len()).sum::<usize>(),
            self.retention.bytes,
        );
        for _ in 0..DELETES_PER_TICK {
            let is_crowded = count > MOST_FINISHED || bytes > CROWDED;
            let oldest = self.retention.users.values().filter_map(|holdings| {
                let due = holdings
                    .finished
                    .iter()
                    .take_while(|(at, _)| is_crowded || *at + KEPT_FOR <= self.now);
                let job = due
                    .filter_map(|(_, uid)| self.jobs.get(uid))
                    .find(|job| !self.is_awaited(job))?;
                Some((holdings.finished.len(), job))
            });
            let chosen = oldest.max_by_key(|(finished, _)| *finished).map(|(_, job)| job.key.uid);
            let Some(job) = chosen.and_then(|uid| self.jobs.get(&uid)) else { return };
            (count, bytes) = (count - 1, bytes.saturating_sub(bytes_of(job)));
            self.effects.push(Effect::DeleteJob(job.key.clone()));
            if let (Some(holdings), Some(at)) =
                (self.retention.users.get_mut(job.owner()), job.stored.status.finished_at)
            {
                holdings.finished.remove(&(at, job.key.uid));
            }
        }
    }
}
