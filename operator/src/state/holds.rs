//! Holds and earliest starts: what keeps a job in its queue from being offered to the scheduler.

use std::borrow::Cow;

use pbs_crds::{Reason, Role};
use pbs_syntax::{ErrorCode, Hold, HoldSet, IndexSet, Refusal};
use uuid::Uuid;

use super::{
    State,
    access::Rights,
    control::Target,
    job::{Job, Remark},
};

/// The held elements are listed in the status, which must fit in one etcd value.
const LONGEST_LIST: usize = 64 << 10;

impl Job {
    /// The elements that wait, and that no hold keeps.
    pub fn unheld(&self) -> Cow<'_, IndexSet> {
        let mut free = Cow::Borrowed(&self.elements.queued);
        self.amendments.holds.values().for_each(|held| free.to_mut().remove_all(held));
        free
    }

    /// The holds on one element, or on any.
    pub fn holds_on(&self, index: Option<u32>) -> HoldSet {
        let mut holds = self.amendments.holds_on(index);
        let by_system =
            |remark: &Remark| matches!(remark.reason, Reason::Dependency | Reason::PolicyMissing);
        holds.0.extend(self.obstacle.as_ref().is_some_and(by_system).then_some(Hold::System));
        holds
    }

    pub fn set_hold(&mut self, hold: Hold, elements: &IndexSet, is_held: bool) {
        let held = self.amendments.holds.entry(hold).or_default();
        if is_held {
            held.add_all(elements)
        } else {
            held.remove_all(elements)
        }
        self.amendments.holds.retain(|_, held| !held.is_empty());
    }

    /// A change to the spec's `hold` acts once, as `qhold` or `qrls` would.
    pub fn follow_spec_hold(&mut self) {
        if std::mem::replace(&mut self.amendments.has_spec_hold, self.options.hold)
            != self.options.hold
        {
            self.set_hold(Hold::User, &self.indices(), self.options.hold);
        }
    }

    /// Why the elements that wait are not offered to the scheduler, if a hold or the time is why.
    pub fn restraint(&self) -> Option<Remark> {
        if self.elements.queued.is_empty() {
            None
        } else if self.unheld().is_empty() {
            let holds = self.amendments.holds_on(None);
            Some(Remark::new(
                Reason::Hold,
                format!("held; release it with qrls -h {holds} '{}'", self.id()),
            ))
        } else {
            self.not_before.map(|time| {
                Remark::new(Reason::ExecutionTime, format!("it may not start before {time}"))
            })
        }
    }

    /// Time spent held back earns no priority.
    pub fn start_waiting_anew(&mut self, now: jiff::Timestamp) {
        self.eligible_at =
            self.eligible_at.map(|since| if self.started_at.is_none() { now } else { since });
    }
}

fn role_for(hold: Hold) -> Role {
    match hold {
        Hold::User => Role::User,
        Hold::Operator => Role::Operator,
        Hold::System => Role::Manager,
    }
}

impl State {
    /// Puts holds on and takes them off, all or none.
    pub(super) fn change_holds(
        &mut self,
        rights: &Rights,
        target: &Target,
        changes: &[(Hold, bool)],
    ) -> Result<(), Refusal> {
        changes.iter().try_for_each(|(hold, _)| rights.require_role(role_for(*hold)))?;
        let (now, job) = (self.now, self.job_mut(target.uid)?);
        let elements = target.elements_of(job);
        let (before, was_held) = (job.amendments.holds.clone(), job.unheld().is_empty());
        changes.iter().for_each(|(hold, is_held)| job.set_hold(*hold, &elements, *is_held));
        let length = |holds: &std::collections::BTreeMap<_, IndexSet>| {
            holds.values().map(|held| held.compact().len()).sum::<usize>()
        };
        if length(&job.amendments.holds) > LONGEST_LIST.max(length(&before)) {
            job.amendments.holds = before;
            return Err(ErrorCode::BadArray.because(format!(
                "the list of held elements would be over its limit of {} KiB; hold whole ranges",
                LONGEST_LIST >> 10
            )));
        }
        if was_held && !job.unheld().is_empty() {
            job.start_waiting_anew(now);
        }
        // As in Torque, this overrides dependencies; but not if there was a hold to take off.
        let overrides =
            changes.contains(&(Hold::System, false)) && !before.contains_key(&Hold::System);
        if overrides && target.only.is_none() && job.queue.is_some() {
            job.eligible_at.get_or_insert(now);
            job.obstacle = None;
        }
        Ok(())
    }

    pub(super) fn check_time(&mut self, uid: Uuid) {
        if let Some(job) = self.jobs.get_mut(&uid)
            && let Some(time) = job.not_before.take_if(|time| *time <= self.now)
        {
            job.start_waiting_anew(job.eligible_at.unwrap_or(time).max(time));
        }
    }

    pub(super) fn wake_due_jobs(&mut self) {
        let due = self.sleepers.iter().take_while(|(time, _)| *time <= self.now);
        due.map(|(_, uid)| *uid).collect::<Vec<_>>().into_iter().for_each(|uid| self.touch(uid));
    }
}
