//! A job's status, as it is stored and as `qstat` is shown it.

use std::{collections::BTreeMap, ops::Bound};

use jiff::SignedDuration;
use pbs_crds::{Condition, PbsJobStatus, Phase, Reason};
use pbs_scheduler::{Candidate, WaitReason, explain};
use pbs_syntax::{Request, abridged};

use super::{
    State,
    job::{Job, Remark},
    runs::Run,
};

/// Per tick, how many jobs have their reason looked at, and how many of those may be written.
const REVIEWED: usize = 200;
const LAZY_WRITES: usize = 5;
/// Most `qsub` jobs start within this time, and then never need a write to say that they wait.
const PATIENCE: SignedDuration = SignedDuration::from_secs(2);
const MOST_WARNINGS: usize = 20;

/// Reasons worked out for one state of the cluster. Like jobs wait for like reasons.
pub struct Reasons {
    with_amounts: bool,
    known: BTreeMap<(String, Request, bool), Remark>,
}

impl Reasons {
    pub fn for_status() -> Self {
        Self { with_amounts: false, known: BTreeMap::new() }
    }

    pub fn for_caller() -> Self {
        Self { with_amounts: true, known: BTreeMap::new() }
    }

    pub fn of(&mut self, state: &State, candidate: &Candidate) -> Remark {
        let work_out = || {
            let wait = explain(&state.cluster, candidate);
            let reason = match wait {
                WaitReason::SchedulingOff => Reason::SchedulingOff,
                WaitReason::QueueMissing { .. } => Reason::NoQueue,
                WaitReason::QueueStopped { .. } => Reason::QueueStopped,
                WaitReason::QueueLimit { .. } => Reason::QueueLimit,
                WaitReason::ArrayLimit => Reason::ArrayLimit,
                WaitReason::NeverFits { .. } => Reason::NeverFits,
                WaitReason::NodesUnavailable { .. } => Reason::NodesUnavailable,
                WaitReason::Claiming => Reason::Claiming,
                WaitReason::Pods { .. } => Reason::Pods,
                WaitReason::Busy { .. } => Reason::Resources,
            };
            Remark::new(
                reason,
                if self.with_amounts {
                    format!("Not Running: {wait:#}")
                } else {
                    format!("Not Running: {wait}")
                },
            )
        };
        let key = (candidate.queue.to_owned(), candidate.request.clone(), candidate.copies == 0);
        self.known.entry(key).or_insert_with(work_out).clone()
    }
}

/// The phase of one element of an array.
pub fn element_phase(status: &PbsJobStatus, index: u32) -> Phase {
    match (&status.array, status.runs.iter().find(|run| run.index == Some(index))) {
        (_, Some(run)) if run.cancelled.is_some() || run.requeued.is_some() => Phase::Exiting,
        (_, Some(run)) if run.suspension.is_some() => Phase::Suspended,
        (_, Some(_)) => Phase::Running,
        (Some(array), _) if array.queued.contains(index) => match status.reason {
            Some(Reason::Dependency | Reason::PolicyMissing) => Phase::Held,
            _ if !status.amendments.holds_on(Some(index)).0.is_empty() => Phase::Held,
            Some(Reason::ExecutionTime) => Phase::Waiting,
            _ => Phase::Queued,
        },
        (Some(array), _) if array.failed.contains(index) => Phase::Failed,
        (Some(array), _) if array.cancelled.contains(index) => Phase::Cancelled,
        (Some(_), _) => Phase::Succeeded,
        (None, _) => Phase::Queued,
    }
}

impl State {
    /// Why those of the job's elements that wait do so.
    pub(super) fn why_waiting(&self, job: &Job, reasons: &mut Reasons) -> Option<Remark> {
        let scheduled = || {
            job.candidate(self.settings.max_slot_limit)
                .map(|candidate| reasons.of(self, &candidate))
        };
        job.obstacle.clone().or_else(|| job.restraint()).or_else(scheduled)
    }

    fn standing(&self, job: &Job, reasons: &mut Reasons) -> (Phase, Option<Remark>) {
        if let Some(ending) = &job.ending {
            return (ending.phase(), Some(ending.remark.clone()));
        }
        if job.stored.parked_until.is_some() && job.runs.is_empty() {
            return (
                Phase::Queued,
                Some(Remark::new(
                    Reason::StatusRejected,
                    "the API server has refused the job's status; see its Events",
                )),
            );
        }
        let waiting = self.why_waiting(job, reasons);
        if job.runs.is_empty() {
            let phase = match waiting.as_ref().map(|remark| remark.reason) {
                Some(Reason::Dependency | Reason::PolicyMissing | Reason::Hold) => Phase::Held,
                Some(Reason::ExecutionTime) => Phase::Waiting,
                _ => Phase::Queued,
            };
            let with_setback = |remark: Remark| match &job.setback {
                Some(setback) => Remark::new(
                    remark.reason,
                    format!("{}; requeued because {setback}", remark.comment),
                ),
                None => remark,
            };
            return (phase, waiting.map(with_setback));
        }
        let is_ending = |run: &Run| {
            run.status.cancelled.is_some()
                || run.status.requeued.is_some()
                || run.outcomes().next().is_some()
        };
        let is_exiting = waiting.is_none() && job.runs.values().all(is_ending);
        let suspensions: Option<Vec<_>> =
            job.runs.values().map(|run| run.status.suspension.as_ref()).collect();
        if let (Some([suspension, ..]), false) = (suspensions.as_deref(), is_exiting) {
            let next = if suspension.wants_to_resume {
                "it goes on when its cores are free"
            } else {
                "qsig -s resume lets it go on"
            };
            return (
                Phase::Suspended,
                Some(Remark::new(Reason::Suspended, format!("{}; {next}", suspension.cause))),
            );
        }
        let silent = job
            .runs
            .values()
            .flat_map(|run| run.node_names())
            .find(|node| !self.is_connected(node));
        let remark = match (silent, waiting) {
            (Some(node), _) => Some(Remark::new(
                Reason::NodeDown,
                format!(
                    "{node} is down; the job is left as it is until the node says what became of it, or is declared out of service"
                ),
            )),
            (None, Some(Remark { reason, comment })) => {
                Some(Remark::new(reason, comment.replace("Not Running", "More elements wait")))
            }
            (None, None) => None,
        };
        (if is_exiting { Phase::Exiting } else { Phase::Running }, remark)
    }

    pub(super) fn status_of(&self, job: &Job, reasons: &mut Reasons) -> PbsJobStatus {
        let (phase, remark) = self.standing(job, reasons);
        let (reason, comment) =
            remark.map(|remark| (remark.reason, abridged(&remark.comment))).unzip();
        let word = reason.map_or_else(|| format!("{phase:?}"), |reason| format!("{reason:?}"));
        let condition = |kind, holds| {
            let message = comment.as_deref().unwrap_or_default();
            Condition::new(kind, holds, &word, message, self.now)
                .continuing(&job.stored.status.conditions)
        };
        let conditions = match phase {
            Phase::Succeeded => vec![condition("Ready", true)],
            Phase::Failed | Phase::Cancelled => {
                vec![condition("Ready", false), condition("Stalled", true)]
            }
            _ => vec![condition("Ready", false), condition("Reconciling", true)],
        };
        let mut elements = job.is_array().then(|| job.elements.clone());
        elements
            .iter_mut()
            .flat_map(|elements| &mut elements.failures)
            .for_each(|failure| failure.comment = abridged(&failure.comment));
        PbsJobStatus {
            observed_generation: job.generation,
            id: Some(job.id()),
            phase: Some(phase),
            reason,
            comment,
            warnings: job
                .warnings
                .iter()
                .take(MOST_WARNINGS)
                .map(|warning| abridged(warning))
                .chain(self.mail_warning(job))
                .collect(),
            conditions,
            queue: job.queue.clone(),
            defaults: job.defaults.clone(),
            eligible_at: job.eligible_at,
            started_at: job.started_at,
            finished_at: job.ending.as_ref().map(|ending| ending.at),
            attempts: job.attempts,
            preemptions: job.preemptions,
            exec_host: job.exec_host.clone(),
            exit_status: job.ending.as_ref().and_then(|ending| ending.exit_status),
            usage: job.usage,
            output_hosts: job.output_hosts.clone(),
            runs: job.runs.values().map(|run| run.status.clone()).collect(),
            array: elements,
            amendments: job.amendments.clone(),
            term: self.term,
            seal: job.queue.as_ref().map(|_| job.seal.clone()),
        }
    }

    /// Walks the unfinished jobs a few at a time, and writes those whose reason has changed.
    pub(super) fn review_reasons(&mut self) {
        let mut reasons = Reasons::for_status();
        let after = self.lazy_cursor.take().map_or(Bound::Unbounded, Bound::Excluded);
        let mut stale = Vec::new();
        for (seen, (number, uid)) in (1..).zip(self.unfinished.range((after, Bound::Unbounded))) {
            let Some(job) = self.jobs.get(uid) else { continue };
            let stored = &job.stored.status;
            if stored.id.is_some() || self.now >= job.created_at + PATIENCE {
                let (phase, remark) = self.standing(job, &mut reasons);
                let comment = remark.map(|remark| abridged(&remark.comment));
                stale.extend(
                    (stored.id.is_none()
                        || stored.phase != Some(phase)
                        || stored.comment != comment)
                        .then_some(*uid),
                );
            }
            if seen == REVIEWED || stale.len() == LAZY_WRITES {
                self.lazy_cursor = Some(*number);
                break;
            }
        }
        stale.into_iter().for_each(|uid| self.queue_write(uid));
    }
}
