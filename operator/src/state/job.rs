//! One job in memory. A plain job is treated as an array whose only index is 0.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use jiff::Timestamp;
use kube::ResourceExt;
use pbs_crds::{
    Amendments, ArrayStatus, ElementFailure, JobCounts, PbsJob, PbsQueue, Phase, Reason, Submission,
};
use pbs_protocol::{JobContext, RunAs};
use pbs_syntax::{
    ErrorCode, IndexSet, JobId, JobNumber, JobOptions, NodeName, Part, Refusal, ResourceList,
    RunId, ServerName, Terms, Usage,
};
use uuid::Uuid;

use super::{
    ObjectKey,
    admission::{self, Secret, VOUCH_ANNOTATION},
    entry::Submitter,
    guests::Guests,
    quotas::Party,
    runs::Run,
    sync::Stored,
};

pub const GUEST: &str = "guest";
const FAILURES_KEPT: usize = 20;

/// Why a job waits or why it ended.
#[derive(Debug, Clone, PartialEq)]
pub struct Remark {
    pub reason: Reason,
    pub comment: String,
}

impl Remark {
    pub fn new(reason: Reason, comment: impl ToString) -> Self {
        Self { reason, comment: comment.to_string() }
    }
}

/// How a job or an element ended.
#[derive(Debug, Clone, PartialEq)]
pub struct Ending {
    pub remark: Remark,
    pub exit_status: Option<i32>,
    pub at: Timestamp,
}

impl Ending {
    pub fn phase(&self) -> Phase {
        match self.remark.reason {
            Reason::Completed => Phase::Succeeded,
            Reason::Cancelled | Reason::DependencyFailed => Phase::Cancelled,
            _ => Phase::Failed,
        }
    }
}

/// Where the state's indexes have the job, so that it can be taken out of them again.
#[derive(Default)]
pub struct Listing {
    pub counts: Option<(Party, JobCounts)>,
    pub wakes_at: Option<Timestamp>,
}

pub struct Job {
    pub key: ObjectKey,
    pub generation: i64,
    pub created_at: Timestamp,
    pub number: JobNumber,
    pub server: ServerName,
    /// `None` for the namespace's guest.
    pub user: Option<String>,
    pub submission: Option<Submission>,
    /// The word with which a manager has vouched for the job.
    pub vouched_under: Option<String>,
    /// The operator's signature on the spec.
    pub spec_seal: String,
    /// Stored with the job once it is admitted, to show that this very spec was, with these amendments.
    pub seal: String,
    pub amendments: Amendments,
    /// Whether the checks that are needed only once are still to be made.
    pub has_new_dependencies: bool,
    /// Its earliest start, until that has come.
    pub not_before: Option<Timestamp>,
    /// What it counts for against the budget of stored bytes.
    pub bytes: usize,

    /// With directives applied, and once the job is in a queue, that queue's name and defaults.
    pub options: Arc<JobOptions>,
    /// `None` if the options are not sound; the job has then ended.
    pub terms: Option<Terms>,
    pub warnings: Vec<String>,

    pub queue: Option<String>,
    pub defaults: ResourceList,
    /// What keeps the job out of its queue, or holds it there.
    pub obstacle: Option<Remark>,
    pub eligible_at: Option<Timestamp>,

    pub elements: ArrayStatus,
    pub runs: BTreeMap<u32, Run>,
    pub attempts: u32,
    pub preemptions: u32,
    /// Why the job was last queued again.
    pub setback: Option<String>,
    /// For each element, how many attempts in a row have failed in a prologue or been lost.
    pub mishaps: BTreeMap<Option<u32>, u32>,
    /// Whether a script of the job is known to have started.
    pub has_begun: bool,
    pub started_at: Option<Timestamp>,
    pub exec_host: Option<String>,
    pub output_hosts: Vec<NodeName>,
    pub usage: Option<Usage>,
    pub ending: Option<Ending>,
    /// Elements that have ended while they waited, until accounting has taken note of them.
    pub dropped: Vec<(IndexSet, Ending)>,

    pub stored: Stored,
    /// Something has changed that must reach the API server now.
    pub must_write: bool,
    pub listing: Listing,
}

/// Every job, by its UID. A job is large, so each has a box and the table's empty places cost little.
#[derive(Default)]
pub struct Jobs(HashMap<Uuid, Box<Job>>);

impl Jobs {
    pub fn get(&self, uid: &Uuid) -> Option<&Job> {
        self.0.get(uid).map(Box::as_ref)
    }

    pub fn get_mut(&mut self, uid: &Uuid) -> Option<&mut Job> {
        self.0.get_mut(uid).map(Box::as_mut)
    }

    pub fn contains_key(&self, uid: &Uuid) -> bool {
        self.0.contains_key(uid)
    }

    pub fn values(&self) -> impl Iterator<Item = &Job> {
        self.0.values().map(Box::as_ref)
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut Job> {
        self.0.values_mut().map(Box::as_mut)
    }

    pub fn insert(&mut self, job: Job) {
        self.0.insert(job.key.uid, Box::new(job));
    }

    pub fn remove(&mut self, uid: &Uuid) -> Option<Job> {
        self.0.remove(uid).map(|job| *job)
    }
}

impl Job {
    /// The job as the API server has it.
    pub fn from_object(
        key: ObjectKey,
        object: PbsJob,
        (number, server): (JobNumber, ServerName),
        secret: &Secret,
        now: Timestamp,
    ) -> Self {
        // An early start is in `stored`.
        let submission =
            Submission::of(&object).map(|submission| Submission { start: None, ..submission });
        let generation = object.metadata.generation.unwrap_or(0);
        let stored = Stored::of(&object);
        let status = stored.status.clone();
        // An edited job goes through admission again, unless it has started and only `cancel` can differ.
        let is_current = status.observed_generation == generation || stored.is_frozen();
        let mut amendments = status.amendments;
        amendments.options.take_if(|_| !is_current);
        let spec_seal = secret.sign(&(key.uid, &object.spec.user, &object.spec.options));
        let mut job = Self {
            server,
            seal: secret.seal(&spec_seal, &amendments),
            spec_seal,
            amendments,
            not_before: None,
            has_new_dependencies: false,
            bytes: object.spec.options.size(),
            generation,
            created_at: object.creation_timestamp().map_or(now, |time| time.0),
            number,
            vouched_under: object.annotations().get(VOUCH_ANNOTATION).cloned(),
            // A grant for `guest` must not reach a Unix user of that name.
            user: object.spec.user.filter(|user| user != GUEST || submission.is_some()),
            options: Arc::default(),
            terms: None,
            warnings: submission
                .as_ref()
                .map(|submission| submission.warnings.clone())
                .unwrap_or_default(),
            queue: None,
            defaults: ResourceList::default(),
            obstacle: None,
            eligible_at: None,
            elements: ArrayStatus::default(),
            runs: status.runs.iter().map(|run| (run.attempt, Run::resumed(run.clone()))).collect(),
            attempts: status.attempts,
            preemptions: status.preemptions,
            setback: None,
            mishaps: BTreeMap::new(),
            has_begun: status.usage.is_some(),
            started_at: status.started_at,
            exec_host: status.exec_host,
            output_hosts: status.output_hosts,
            usage: status.usage,
            ending: status.finished_at.zip(status.reason).map(|(at, reason)| Ending {
                remark: Remark::new(reason, status.comment.unwrap_or_default()),
                exit_status: status.exit_status,
                at,
            }),
            // A `qsub` job has its number already, and may well start before it needs a status.
            must_write: status.observed_generation != generation
                && (submission.is_none() || status.id.is_some()),
            dropped: Vec::new(),
            listing: Listing::default(),
            stored,
            submission,
            key,
        };

        // Options from a status that the operator did not sign are nobody's.
        if job.amendments.options.is_some() && status.seal.as_ref() != Some(&job.seal) {
            (job.amendments.options, job.seal) = (None, job.spec_seal.clone());
        }
        let mut result = job.read_options(object.spec.options);
        job.follow_spec_hold();
        // Without the policy, a status can be forged. An early start has none yet, and is the operator's own.
        let is_admitted = status.seal.as_ref() == Some(&job.seal)
            || status.id.is_none() && job.submission.is_some();
        if let (true, Ok(()), Some(queue)) = (is_current && is_admitted, &result, status.queue) {
            result = job.enter(queue, status.defaults);
            job.eligible_at = status.eligible_at;
        }
        match status.array {
            Some(elements) if is_current => job.elements = elements,
            earlier => {
                // A hold on all that waited is on the job, whichever elements it has now.
                let waited =
                    earlier.as_ref().map_or(IndexSet::from_iter([0]), |array| array.queued.clone());
                let all = job.indices();
                let holds = job.amendments.holds.values_mut();
                holds
                    .filter(|held| held.intersection(&waited) == waited)
                    .for_each(|held| *held = all.clone());
                job.elements.queued = job.indices();
                job.elements.cancelled =
                    earlier.unwrap_or_default().cancelled.intersection(&job.elements.queued);
                job.elements.queued.remove_all(&job.elements.cancelled);
                if job.ending.is_some() || !job.runs.is_empty() {
                    job.elements.queued = IndexSet::default();
                }
            }
        }
        if let Err(refusal) = result {
            job.drop_queued(None, Remark::new(Reason::Refused, refusal), now);
        }
        if job.ending.is_none() && job.live_elements().is_empty() {
            let remark = Remark::new(Reason::Cancelled, "all its elements were deleted");
            job.end_if_done(Ending { remark, exit_status: None, at: now });
        }
        job
    }

    fn read_options(&mut self, written: JobOptions) -> Result<(), Refusal> {
        let name = || Some(self.key.name.clone());
        self.options = Arc::new(JobOptions {
            job_name: written.job_name.clone().or_else(name),
            ..JobOptions::default()
        });
        let mut options = written.with_directives(&mut self.warnings)?;
        options.job_name = options.job_name.or_else(name);
        if let Some(changes) = &self.amendments.options {
            self.bytes += changes.size();
            options = options.altered_by((**changes).clone());
        }
        let terms = options.validate(&mut self.warnings);
        self.options = Arc::new(options);
        if self.options.interactive && self.submission.is_none() {
            return Err(ErrorCode::BadInput
                .because("a manifest has no terminal, so it cannot be interactive; use qsub -I"));
        }
        self.terms = Some(terms?);
        self.not_before = self.options.not_before(self.created_at)?;
        Ok(())
    }

    /// Puts the job in a queue.
    pub fn enter(&mut self, queue: String, defaults: ResourceList) -> Result<(), Refusal> {
        let options = Arc::make_mut(&mut self.options);
        self.terms = Some(admission::apply_defaults(options, &queue, &defaults)?);
        (self.queue, self.defaults, self.obstacle) = (Some(queue), defaults, None);
        Ok(())
    }

    pub fn is_array(&self) -> bool {
        self.terms.as_ref().is_some_and(|terms| terms.array.is_some())
    }

    pub fn indices(&self) -> IndexSet {
        let array = self.terms.as_ref().and_then(|terms| terms.array.as_ref());
        array.map_or_else(|| IndexSet::from_iter([0]), |array| array.indices.clone())
    }

    pub fn id(&self) -> JobId {
        JobId {
            number: self.number,
            part: if self.is_array() { Part::Array } else { Part::Job },
            server: self.server,
        }
    }

    pub fn id_of(&self, index: Option<u32>) -> JobId {
        index.map_or(self.id(), |index| JobId { part: Part::Element(index), ..self.id() })
    }

    pub fn owner(&self) -> &str {
        self.user.as_deref().unwrap_or(GUEST)
    }

    /// Only a submit host can say which group a user is in. Elsewhere it is taken to have their name.
    pub fn group(&self) -> &str {
        let primary = self.submission.as_ref().and_then(|submission| submission.group.as_deref());
        self.options.group.as_deref().or(primary).unwrap_or(self.owner())
    }

    pub fn has_owner_of(&self, other: &Self) -> bool {
        self.user == other.user
            && (self.user.is_some() || self.guest_namespace() == other.guest_namespace())
    }

    pub fn submitter(&self) -> Submitter<'_> {
        let host = self.submission.as_ref().and_then(|submission| submission.host.as_ref());
        Submitter { user: self.owner(), group: self.group(), host }
    }

    /// The queue that it is in, or the route queue that has yet to pass it on.
    pub fn listed_queue(&self) -> Option<String> {
        let is_routing =
            self.obstacle.as_ref().is_some_and(|remark| remark.reason == Reason::Routing);
        let route =
            || self.options.queue.as_deref().filter(|_| is_routing).map(PbsQueue::object_name);
        self.queue.clone().or_else(route)
    }

    /// Where it stands among jobs of equal priority.
    pub fn place(&self) -> JobNumber {
        self.amendments.place.map_or(self.number, JobNumber)
    }

    /// The elements that have not ended.
    pub fn live_elements(&self) -> IndexSet {
        let mut live = self.elements.queued.clone();
        self.runs.values().for_each(|run| live.insert(run.element()));
        live
    }

    pub fn guest_namespace(&self) -> &str {
        self.submission
            .as_ref()
            .and_then(|submission| submission.guest_of.as_ref())
            .unwrap_or(&self.key.namespace)
    }

    /// `None` if the job is a guest's whose namespace is gone.
    pub fn context(
        &self,
        index: Option<u32>,
        system_users: &[String],
        guests: &Guests,
    ) -> Option<JobContext> {
        let run_as = match &self.user {
            Some(name) => RunAs::User {
                name: name.clone(),
                uid: self.submission.as_ref().and_then(|submission| submission.uid),
                may_be_system: system_users.contains(name),
            },
            None => RunAs::Guest(guests.of(self.guest_namespace(), self.created_at)?),
        };
        Some(JobContext {
            uid: self.key.uid,
            id: self.id_of(index),
            run_as,
            options: self.options.clone(),
            submit_host: self.submission.as_ref().and_then(|submission| submission.host.clone()),
            umask: self.terms.as_ref().map_or(0o077, |terms| terms.umask),
            is_rerun: index
                .map_or(self.preemptions > 0, |index| self.elements.rerun.contains(index)),
        })
    }

    /// Takes the next attempt's number.
    pub fn next_run(&mut self) -> RunId {
        self.attempts += 1;
        RunId { job: self.key.uid, attempt: self.attempts }
    }

    pub fn counts(&self) -> JobCounts {
        let (waiting, running) = (self.elements.queued.len(), self.runs.len() as u64);
        let is_dependent = self.queue.is_some() && self.eligible_at.is_none();
        let free = if is_dependent { 0 } else { self.unheld().len() };
        let early = if self.not_before.is_some() { free } else { 0 };
        JobCounts {
            queued: free - early,
            held: waiting - free,
            waiting: early,
            running,
            completed: self.indices().len().saturating_sub(waiting + running),
        }
    }

    /// Ends the elements among `only`, or all, that have not started.
    pub fn drop_queued(&mut self, only: Option<&IndexSet>, remark: Remark, at: Timestamp) {
        let dropped = only
            .map_or(self.elements.queued.clone(), |only| only.intersection(&self.elements.queued));
        if dropped.is_empty() {
            return;
        }
        self.elements.queued.remove_all(&dropped);
        let ending = Ending { remark, exit_status: None, at };
        match ending.phase() {
            Phase::Cancelled => self.elements.cancelled.add_all(&dropped),
            _ => self.elements.failed.add_all(&dropped),
        }
        self.dropped.push((dropped, ending.clone()));
        self.end_if_done(ending);
    }

    /// Puts elements that have ended back among those that wait.
    pub fn revive(&mut self, ended: &IndexSet) {
        let elements = &mut self.elements;
        let unsuccessful = ended.intersection(&elements.failed).len()
            + ended.intersection(&elements.cancelled).len();
        elements.succeeded = elements.succeeded.saturating_sub(ended.len() - unsuccessful);
        elements.failed.remove_all(ended);
        elements.cancelled.remove_all(ended);
        elements.failures.retain(|failure| !ended.contains(failure.index));
        elements.queued.add_all(ended);
        elements.rerun.add_all(ended);
        self.preemptions += u32::from(!ended.is_empty());
    }

    /// Records how the run of one element ended.
    pub fn finish_element(&mut self, index: u32, ending: Ending) {
        let elements = &mut self.elements;
        match ending.phase() {
            Phase::Succeeded => elements.succeeded += 1,
            Phase::Cancelled => elements.cancelled.insert(index),
            _ => {
                elements.failed.insert(index);
                if elements.failures.len() < FAILURES_KEPT {
                    let Remark { reason, comment } = ending.remark.clone();
                    elements.failures.push(ElementFailure {
                        index,
                        reason,
                        comment,
                        exit_status: ending.exit_status,
                    });
                }
            }
        }
        self.end_if_done(ending);
    }

    fn end_if_done(&mut self, last: Ending) {
        self.must_write = true;
        if !self.elements.queued.is_empty() || !self.runs.is_empty() {
            return;
        }
        let ArrayStatus { failed, cancelled, succeeded, failures, .. } = &self.elements;
        let tally = format!(
            "{succeeded} elements succeeded, {} failed and {} were cancelled",
            failed.len(),
            cancelled.len()
        );
        let summary = |reason, comment, exit_status| Ending {
            remark: Remark::new(reason, comment),
            exit_status,
            at: last.at,
        };
        self.ending = Some(match failures.first() {
            _ if !self.is_array() || self.started_at.is_none() => last,
            Some(first) => summary(
                Reason::ElementsFailed,
                format!("{tally}; element {}: {}", first.index, first.comment),
                first.exit_status,
            ),
            None if !failed.is_empty() => summary(Reason::ElementsFailed, tally, None),
            None if cancelled.is_empty() => summary(Reason::Completed, tally, Some(0)),
            None => summary(Reason::Cancelled, tally, None),
        });
    }
}
