//! The commands that change jobs: which jobs are meant, who may, and when the change is durable.

use std::collections::HashSet;

use pbs_crds::Role;
use pbs_protocol::{Action, Control, Refusals};
use pbs_syntax::{ErrorCode, Hold, HoldSet, IndexSet, JobId, Part, Refusal};
use tokio::sync::oneshot;
use uuid::Uuid;

use super::{Caller, State, access::Rights, job::Job};

/// The refusals, and what to wait for before the other changes are stored.
pub type Changes = (Refusals, Vec<oneshot::Receiver<()>>);

/// A job, or some elements of an array.
pub struct Target {
    pub uid: Uuid,
    pub only: Option<IndexSet>,
}

impl Target {
    pub fn elements_of(&self, job: &Job) -> IndexSet {
        self.only.as_ref().map_or_else(|| job.indices(), |only| only.intersection(&job.indices()))
    }

    /// Elements share their array's options, queue and place.
    pub fn require_whole(&self) -> Result<(), Refusal> {
        self.only.is_none().then_some(()).ok_or_else(|| {
            ErrorCode::InvalidRequest.because("this can be done only to the whole array, not to")
        })
    }
}

pub fn bad_state(state: &str) -> Refusal {
    ErrorCode::BadState.because(format!("invalid state for job - {state}"))
}

/// Torque's commands end a complaint with the id.
pub fn about(id: JobId) -> impl Fn(Refusal) -> Refusal {
    move |refusal| match refusal.code {
        ErrorCode::UnknownJob => refusal,
        code => code.because(format!("{} {id}", refusal.detail)),
    }
}

impl State {
    pub fn control_jobs(&mut self, caller: &Caller, control: &Control) -> Changes {
        let rights = match self.authorise(caller) {
            Ok(rights) => rights,
            Err(refusal) => return (vec![refusal], Vec::new()),
        };
        let token = Some(control.token.simple().to_string());
        let jobs = control.jobs.iter().filter_map(|id| self.find(*id));
        let already_done: HashSet<_> = jobs
            .filter(|job| job.amendments.last_command == token)
            .map(|job| job.key.uid)
            .collect();
        let (mut refusals, mut changed) = (Vec::new(), Vec::new());
        for id in &control.jobs {
            let result = self.target(&rights, *id, control.indices.as_ref()).and_then(|target| {
                if !already_done.contains(&target.uid) {
                    changed.extend(self.act(&rights, &target, &control.action)?);
                }
                Ok(target.uid)
            });
            match result {
                Ok(uid) => changed.push(uid),
                Err(refusal) => refusals.push(about(*id)(refusal)),
            }
        }
        let commit = |uid| {
            if let Some(job) = self.jobs.get_mut(&uid) {
                job.amendments.last_command = token.clone();
            }
            self.commit(uid)
        };
        (refusals, changed.into_iter().map(commit).collect())
    }

    /// Returns the other job that has changed, if there is one.
    fn act(
        &mut self,
        rights: &Rights,
        target: &Target,
        action: &Action,
    ) -> Result<Option<Uuid>, Refusal> {
        let each = |holds: &HoldSet, is_held| {
            holds.0.iter().map(|hold| (*hold, is_held)).collect::<Vec<_>>()
        };
        if !matches!(action, Action::Rerun { .. }) || self.job_mut(target.uid)?.ending.is_some() {
            self.require_live(target)?;
        }
        if matches!(
            action,
            Action::Rerun { .. } | Action::Suspend | Action::Resume | Action::Run { .. }
        ) {
            rights.require_role(Role::Operator)?;
        }
        match action {
            Action::Hold(holds) => self.change_holds(rights, target, &each(holds, true)),
            Action::Release(holds) => self.change_holds(rights, target, &each(holds, false)),
            Action::Alter { options, holds } => {
                let index =
                    target.only.as_ref().filter(|only| only.len() == 1).and_then(IndexSet::first);
                let present = self.job_mut(target.uid)?.amendments.holds_on(index).0;
                let changes = holds
                    .iter()
                    .flat_map(|holds| Hold::ALL.map(|hold| (hold, holds.0.contains(&hold))));
                let changes: Vec<_> =
                    changes.filter(|(hold, is_held)| *is_held || present.contains(hold)).collect();
                let alteration = self.check_alteration(rights, target, (**options).clone())?;
                self.change_holds(rights, target, &changes)?;
                alteration.map_or(Ok(()), |alteration| self.alter(target.uid, alteration))
            }
            Action::Move(queue) => self.move_job(rights, target, queue),
            Action::Swap(other) => return self.swap_places(rights, target, *other).map(Some),
            Action::Rerun { force, message } => {
                self.rerun(rights, target, *force, message.as_deref())
            }
            Action::Signal(signal) => self.signal(target, *signal),
            Action::Suspend => self.suspend_for_caller(rights, target),
            Action::Resume => self.resume_for_caller(target),
            Action::Run { hosts } => self.run_now(target, hosts),
        }
        .map(|()| None)
    }

    pub(super) fn target(
        &self,
        rights: &Rights,
        id: JobId,
        indices: Option<&IndexSet>,
    ) -> Result<Target, Refusal> {
        let job = self.find(id).ok_or_else(|| ErrorCode::UnknownJob.because(id.to_string()))?;
        rights.require(Rights::may_end, job)?;
        let only = match (id.part, indices) {
            (Part::Element(index), None) => Some(IndexSet::from_iter([index])),
            (Part::Job | Part::Array, Some(indices)) if job.is_array() => Some(indices.clone()),
            (_, Some(_)) => return Err(ErrorCode::BadInput.because("-t needs a whole array, not")),
            (_, None) => None,
        };
        Ok(Target { uid: job.key.uid, only })
    }

    pub(super) fn require_live(&self, target: &Target) -> Result<(), Refusal> {
        let is_live =
            |job: &Job| !target.elements_of(job).intersection(&job.live_elements()).is_empty();
        self.jobs
            .get(&target.uid)
            .is_some_and(is_live)
            .then_some(())
            .ok_or_else(|| bad_state("COMPLETE"))
    }

    pub(super) fn job_mut(&mut self, uid: Uuid) -> Result<&mut Job, Refusal> {
        self.jobs.get_mut(&uid).ok_or_else(|| ErrorCode::UnknownJob.because(uid.to_string()))
    }

    /// Returns what to wait for until the job is stored as it is now.
    pub(super) fn commit(&mut self, uid: Uuid) -> oneshot::Receiver<()> {
        let (waiter, commit) = oneshot::channel();
        if let Some(job) = self.jobs.get_mut(&uid) {
            job.stored.waiters.push(waiter);
        }
        self.queue_write(uid);
        self.touch(uid);
        commit
    }
}
