//! `qalter`, `qmove` and `qorder`.

use std::sync::Arc;

use pbs_crds::{PbsQueue, Role};
use pbs_syntax::{Duration, ErrorCode, JobId, JobOptions, Refusal, ResourceList, Terms};
use uuid::Uuid;

use super::{
    State,
    access::Rights,
    control::{Target, bad_state},
    entry::{Applicant, Entry},
    job::Job,
};

/// A change that has passed every check.
pub struct Alteration {
    changes: JobOptions,
    shown_name: Option<String>,
    options: JobOptions,
    terms: Terms,
    warnings: Vec<String>,
}

/// Refuses what cannot reach a job whose processes are already there.
fn check_while_running(changes: &JobOptions) -> Result<(), Refusal> {
    let mut rest = JobOptions {
        execution_time: None,
        mail_points: None,
        mail_users: None,
        priority: None,
        rerunnable: None,
        array: None,
        ..changes.clone()
    };
    rest.resources.retain(|name, _| !matches!(name.as_str(), "walltime" | "cput"));
    (rest == JobOptions::default()).then_some(()).ok_or_else(|| {
        ErrorCode::JobRunning
            .because("only -a, -h, -m, -M, -N, -p, -r, walltime and cput can change for")
    })
}

fn is_raised(old: Option<Duration>, new: Option<Duration>) -> bool {
    old.is_some_and(|old| new.is_none_or(|new| new > old))
}

/// Turns `%N` into the array's request with that slot limit.
fn with_slot_limit(job: &Job, asked: &str) -> Result<String, Refusal> {
    let ranges = job.options.array.as_ref().and_then(|array| array.0.split('%').next());
    ranges.filter(|_| asked.starts_with('%')).map(|ranges| format!("{ranges}{asked}")).ok_or_else(
        || {
            ErrorCode::BadArray
                .because("-t changes only the slot limit of an array, as in -t %10, for")
        },
    )
}

impl State {
    /// Returns `None` if nothing is to change.
    pub(super) fn check_alteration(
        &self,
        rights: &Rights,
        target: &Target,
        mut changes: JobOptions,
    ) -> Result<Option<Alteration>, Refusal> {
        let Some(job) = self.jobs.get(&target.uid).filter(|_| changes != JobOptions::default())
        else {
            return Ok(None);
        };
        target.require_whole()?;
        let (Some(queue), Some(old)) = (&job.queue, &job.terms) else {
            return Err(bad_state("TRANSIT"));
        };
        if changes.queue.is_some()
            || changes.script.is_some()
            || !changes.command.is_empty()
            || changes.interactive
            || changes.hold
        {
            return Err(ErrorCode::ReadOnly
                .because("qalter cannot change the script, the queue or the kind of"));
        }
        changes.resources = changes.resources.normalised();
        // Whatever else a job has decides what runs under its owner's name, or where that writes.
        let mut for_owner =
            JobOptions { account: None, project: None, depend: None, ..changes.clone() };
        for_owner.resources.retain(|name, _| matches!(name.as_str(), "prologue" | "epilogue"));
        if check_while_running(&for_owner).is_err() {
            rights.require(Rights::may_read, job)?;
        }
        if let Some(array) = &mut changes.array {
            array.0 = with_slot_limit(job, &array.0)?;
        }
        let mut warnings = Vec::new();
        (*job.options).clone().altered_by(changes.clone()).validate(&mut Vec::new())?;
        let shown_name = changes.job_name.take_if(|_| job.started_at.is_some());
        let options = (*job.options).clone().altered_by(changes.clone());
        let terms = options.validate(&mut warnings)?;
        options.not_before(job.created_at)?;
        if job.elements.queued.is_empty() {
            check_while_running(&changes)?;
        } else if !job.runs.is_empty() && (changes.group.is_some() || changes.account.is_some()) {
            return Err(ErrorCode::JobRunning
                .because("the group and the account cannot change while elements run of"));
        }
        let (old, new) = (&old.request.limits, &terms.request.limits);
        let is_extension = !job.runs.is_empty()
            && (is_raised(old.walltime, new.walltime) || is_raised(old.cpu_time, new.cpu_time));
        if is_extension && rights.role < Role::Operator {
            return Err(ErrorCode::Unauthorized
                .because("only an operator or a manager may raise a limit of the running job"));
        }
        if let Some(spec) =
            self.queues.get(queue).filter(|_| !is_extension).map(|queue| &queue.spec)
        {
            if !changes.resources.is_empty() {
                self.check_resources((queue, spec), &options.resources)?;
            }
            if changes.rerunnable.is_some() || changes.array.is_some() {
                self.check_kind((queue, spec), &options)?;
            }
        }
        let party = job.party(queue);
        let moved = super::quotas::Party {
            account: options.account.clone(),
            group: options.group.clone().unwrap_or(party.group.clone()),
            ..party.clone()
        };
        self.check_quotas(&moved, job.counts().unfinished(), Some(&party))?;
        if changes.depend.is_some() {
            self.check_parents(&job.key.namespace, &terms, |other| other.has_owner_of(job))?;
        }
        if job.submission.is_some() {
            self.check_budget(job.owner(), changes.size())?;
        }
        Ok(Some(Alteration { changes, shown_name, options, terms, warnings }))
    }

    pub(super) fn alter(&mut self, uid: Uuid, alteration: Alteration) -> Result<(), Refusal> {
        let Alteration { changes, shown_name, options, terms, warnings } = alteration;
        self.unlink(uid);
        let job = self.job_mut(uid)?;
        let has_new_limits =
            job.terms.as_ref().is_some_and(|old| old.request.limits != terms.request.limits);
        if changes.depend.is_some() {
            job.eligible_at = None;
        }
        if changes.execution_time.is_some() {
            job.not_before = options.not_before(job.created_at)?;
        }
        job.amendments.shown_name = shown_name.or(job.amendments.shown_name.take());
        let new: Vec<_> =
            warnings.into_iter().filter(|warning| !job.warnings.contains(warning)).collect();
        job.warnings.extend(new);
        (job.options, job.terms) = (Arc::new(options), Some(terms));
        job.runs.values_mut().filter(|_| has_new_limits).for_each(|run| run.status.course += 1);
        self.record_changes(uid, changes);
        self.link(uid);
        self.describe_runs(uid);
        Ok(())
    }

    /// Adds to what a restarted operator lays over the spec.
    fn record_changes(&mut self, uid: Uuid, changes: JobOptions) {
        let Some(job) = self.jobs.get_mut(&uid) else { return };
        self.retention.remove(job);
        let earlier = job.amendments.options.take();
        job.bytes -= earlier.as_ref().map_or(0, |earlier| earlier.size());
        let all = earlier.unwrap_or_default().altered_by(changes);
        job.bytes += all.size();
        job.amendments.options = Some(Box::new(all));
        job.seal = self.secret.seal(&job.spec_seal, &job.amendments);
        self.retention.add(job);
    }

    pub(super) fn move_job(
        &mut self,
        rights: &Rights,
        target: &Target,
        queue: &str,
    ) -> Result<(), Refusal> {
        let job = self.waiting_job(target)?;
        let name = PbsQueue::object_name(queue);
        let Some(present) = job.queue.as_ref().map(|queue| job.party(queue)) else {
            return Err(bad_state("TRANSIT"));
        };
        if present.queue == name {
            return Ok(());
        }
        let options = JobOptions { queue: Some(queue.to_owned()), ..(*job.options).clone() };
        let is_execution = self.queues.get(&name).is_some_and(|queue| !queue.spec.is_route());
        let (queue, defaults) = match rights.role == Role::Manager && is_execution {
            true => (name, ResourceList::default()),
            false => {
                let (submitter, elements) = (job.submitter(), job.elements.queued.len());
                match self.entry_for(&Applicant {
                    options: &options,
                    elements,
                    submitter,
                    counted_as: Some(&present),
                })? {
                    Entry::Queue(queue, defaults) => (queue, defaults),
                    Entry::Routing(_, cause) => return Err(cause),
                }
            }
        };
        let job = self.job_mut(target.uid)?;
        let (mut all, obstacle) = (job.defaults.clone(), job.obstacle.clone());
        all.fill_from(&defaults);
        job.enter(queue.clone(), all)?;
        job.obstacle = obstacle;
        self.record_changes(target.uid, JobOptions { queue: Some(queue), ..JobOptions::default() });
        Ok(())
    }

    /// Returns the other job.
    pub(super) fn swap_places(
        &mut self,
        rights: &Rights,
        target: &Target,
        other: JobId,
    ) -> Result<Uuid, Refusal> {
        let other = self.target(rights, other, None)?;
        self.require_live(&other)?;
        let places = [self.waiting_job(&other)?.place(), self.waiting_job(target)?.place()];
        // Time spent held back earns no priority, and so none to pass on.
        let since = |job: &Job| {
            job.eligible_at.map(|at| if job.restraint().is_some() { self.now } else { at })
        };
        let times = [since(self.waiting_job(&other)?), since(self.waiting_job(target)?)];
        for ((uid, place), since) in [target.uid, other.uid].into_iter().zip(places).zip(times) {
            let job = self.job_mut(uid)?;
            job.amendments.place = Some(place.0).filter(|_| place != job.number);
            // The time waited is much of a job's priority, so it goes with the place.
            job.eligible_at = job.eligible_at.map(|own| since.unwrap_or(own));
        }
        Ok(other.uid)
    }

    fn waiting_job(&self, target: &Target) -> Result<&Job, Refusal> {
        target.require_whole()?;
        self.jobs
            .get(&target.uid)
            .filter(|job| job.runs.is_empty())
            .ok_or_else(|| bad_state("RUNNING"))
    }
}
