//! A job's status, as it is stored and as `qstat` is shown it.

use std::ops::Bound;

use jiff::SignedDuration;
use pbs_crds::{Condition, PbsJobStatus, Phase, Reason};
use pbs_scheduler::{Forecast, Limit, Scope, Wait};
use pbs_syntax::abridged;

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
pub const MOST_WARNINGS: usize = 20;

/// Reasons worked out for one state of the cluster. Like jobs wait for like reasons.
pub struct Reasons<'a> {
    is_asked: bool,
    with_amounts: bool,
    pub forecast: Forecast<'a>,
}

impl<'a> Reasons<'a> {
    pub fn for_status(state: &'a State) -> Self {
        Self { is_asked: true, with_amounts: false, forecast: state.scheduler.forecast(state.now) }
    }

    pub fn for_caller(state: &'a State) -> Self {
        Self { with_amounts: true, ..Self::for_status(state) }
    }

    /// For when only the phase is wanted, which for a plain job the scheduler has no say in.
    pub fn unasked(state: &'a State) -> Self {
        Self { is_asked: false, ..Self::for_status(state) }
    }

    fn of(&mut self, job: &Job) -> Option<Remark> {
        let wait = self.is_asked.then(|| self.forecast.reason(job.number))??;
        let reason = match wait {
            Wait::SchedulingOff => Reason::SchedulingOff,
            Wait::QueueMissing { .. } => Reason::NoQueue,
            Wait::QueueStopped { .. } => Reason::QueueStopped,
            Wait::Limit { limit: Limit { scope: Scope { queue: Some(_), .. }, .. }, .. } => {
                Reason::QueueLimit
            }
            Wait::Limit { .. } => Reason::Limit,
            Wait::Preempting => Reason::Preempting,
            Wait::Behind { .. } | Wait::Resuming => Reason::Behind,
            Wait::Reserved { .. }
            | Wait::ReservationAhead { .. }
            | Wait::ReservationUnusable { .. } => Reason::Reservation,
            Wait::ArrayLimit => Reason::ArrayLimit,
            Wait::NeverFits { .. } => Reason::NeverFits,
            Wait::NodesUnavailable { .. } => Reason::NodesUnavailable,
            Wait::Claiming => Reason::Claiming,
            Wait::Pods { .. } => Reason::Pods,
            Wait::Busy { .. } => Reason::Resources,
        };
        Some(Remark::new(
            reason,
            if self.with_amounts {
                format!("Not Running: {wait:#}")
            } else {
                format!("Not Running: {wait}")
            },
        ))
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
        let frozen = || {
            self.restore_notice()
                .filter(|_| !job.elements.queued.is_empty())
                .map(|notice| Remark::new(Reason::SchedulingOff, notice))
        };
        job.obstacle.clone().or_else(|| job.restraint()).or_else(frozen).or_else(|| reasons.of(job))
    }

    pub(super) fn standing(&self, job: &Job, reasons: &mut Reasons) -> (Phase, Option<Remark>) {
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
            let next = if !job.runs.values().all(Run::has_followed_course) {
                "its nodes have yet to confirm that it has stopped"
            } else if suspension.wants_to_resume {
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

    /// The status to store.
    pub(super) fn status_of(&self, job: &Job, reasons: &mut Reasons) -> PbsJobStatus {
        let facts = self.facts_of(job, reasons);
        let PbsJobStatus { phase, reason, comment, .. } = &facts;
        let phase = phase.unwrap_or(Phase::Queued);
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
        let seal = job.queue.as_ref().map(|_| job.seal.clone());
        PbsJobStatus { conditions, term: self.term, seal, ..facts }
    }

    /// The status without what only Kubernetes and the next operator read.
    pub(super) fn facts_of(&self, job: &Job, reasons: &mut Reasons) -> PbsJobStatus {
        let (phase, remark) = self.standing(job, reasons);
        let (reason, comment) =
            remark.map(|remark| (remark.reason, abridged(&remark.comment))).unzip();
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
            ..PbsJobStatus::default()
        }
    }

    /// Walks the unfinished jobs a few at a time, and writes those whose reason has changed.
    pub(super) fn review_reasons(&mut self) {
        let after = self.lazy_cursor.take().map_or(Bound::Unbounded, Bound::Excluded);
        let (mut reasons, mut cursor) = (Reasons::for_status(self), None);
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
                cursor = Some(*number);
                break;
            }
        }
        self.lazy_cursor = cursor;
        stale.into_iter().for_each(|uid| self.queue_write(uid));
    }
}
