//! Keeping memory and the API server in step.
//!
//! Memory is always at or ahead of what is stored, and each job has at most one write under way.
//! A write of unknown outcome is therefore settled by reading the object and writing again.

use std::time::Duration;

use k8s_openapi::api::core::v1::ObjectReference;
use kube::{Resource, ResourceExt, api::ObjectMeta};
use pbs_crds::{PbsJob, PbsJobStatus, Phase, Reason, Submission};
use pbs_protocol::Order;
use pbs_syntax::{NodeName, RunId, ServerName};
use tokio::sync::oneshot;
use uuid::Uuid;

use super::{
    Effect, State, admission::VOUCH_ANNOTATION, job::Job, nodes, status::Reasons,
    submission::stored_status,
};

const MOST_WRITES_IN_FLIGHT: usize = 16;
/// An array of short elements is written this often, or when half its runs have turned over.
const BATCH_INTERVAL: Duration = Duration::from_millis(100);
const PARKED_FOR: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ObjectKey {
    pub uid: Uuid,
    pub namespace: String,
    pub name: String,
}

impl ObjectKey {
    pub fn of(metadata: &ObjectMeta) -> Option<Self> {
        Some(Self {
            uid: metadata.uid.as_ref()?.parse().ok()?,
            namespace: metadata.namespace.clone()?,
            name: metadata.name.clone()?,
        })
    }

    pub fn reference(&self) -> ObjectReference {
        self.shell().object_ref(&())
    }

    /// An object with nothing but this identity.
    fn shell(&self) -> PbsJob {
        let mut object = PbsJob::new(&self.name, Default::default());
        (object.metadata.namespace, object.metadata.uid) =
            (Some(self.namespace.clone()), Some(self.uid.to_string()));
        object
    }
}

#[derive(Debug)]
pub enum WriteResult {
    /// The metadata and the status after the write.
    Stored(Box<PbsJob>),
    /// The object as read after a write that failed or may have.
    Found(Box<PbsJob>),
    /// The API server will not have this write, and says why.
    Rejected(String),
    Gone,
}

/// What the API server has of a job, and what waits for it to have more.
#[derive(Default)]
pub struct Stored {
    pub status: PbsJobStatus,
    version: u64,
    is_queued: bool,
    next_batch_at: Duration,
    /// Set from a rejected write until one goes through.
    pub parked_until: Option<Duration>,
    in_flight: Option<InFlight>,
    /// Runs that are over, whose nodes must keep the result until it is stored.
    pub concluded: Vec<(u32, Vec<NodeName>)>,
    /// Told when what is in memory now has been stored.
    pub waiters: Vec<oneshot::Sender<()>>,
}

#[derive(Default)]
struct InFlight {
    waiters: Vec<oneshot::Sender<()>>,
    /// What the watch brought meanwhile.
    deferred: Option<Box<PbsJob>>,
}

/// The resource versions of one kind are numbers that only rise.
fn version_of(object: &PbsJob) -> u64 {
    object.metadata.resource_version.as_ref().and_then(|version| version.parse().ok()).unwrap_or(0)
}

/// Someone else's finalizer keeps a deleted job's object, but is no reason to keep it running.
fn is_cancelled(object: &PbsJob) -> bool {
    object.spec.cancel || object.metadata.deletion_timestamp.is_some()
}

impl Stored {
    pub fn of(object: &PbsJob) -> Self {
        Self { status: stored_status(object), version: version_of(object), ..Self::default() }
    }

    /// From here on the API server refuses any change to the spec but `cancel`.
    pub fn is_frozen(&self) -> bool {
        self.status.started_at.is_some() || self.status.finished_at.is_some()
    }
}

impl Job {
    /// Whether a write now would be mostly a copy of the one just made.
    fn is_filling_a_batch(&self, now: Duration) -> bool {
        let unchanged = self.runs.values().filter(|run| run.peers.is_some()).count();
        now < self.stored.next_batch_at
            && self.stored.waiters.is_empty()
            && 2 * unchanged > self.stored.status.runs.len().max(2)
    }
}

impl State {
    /// Takes in an object from the watch or from any call. Older copies are passed over.
    pub fn observe(&mut self, mut object: PbsJob) {
        let Some(key) = ObjectKey::of(&object.metadata) else { return };
        if key.namespace != self.namespace {
            // Only someone who got past the policy can have put it there.
            object.annotations_mut().remove(Submission::ANNOTATION);
        }
        let Some(job) = self.jobs.get_mut(&key.uid) else { return self.add_job(key, object) };
        match &mut job.stored.in_flight {
            _ if version_of(&object) <= job.stored.version => {}
            Some(InFlight { deferred, .. })
                if deferred
                    .as_deref()
                    .is_some_and(|newer| version_of(newer) > version_of(&object)) => {}
            Some(InFlight { deferred, .. }) => *deferred = Some(Box::new(object)),
            None => self.absorb(key, object),
        }
    }

    /// Takes in a complete list. A job that is missing may only be newer than the list, so it is looked up.
    pub fn observe_all(&mut self, objects: Vec<impl Into<Box<PbsJob>>>) {
        let mut objects: Vec<Box<PbsJob>> = objects.into_iter().map(Into::into).collect();
        // A store that has been put back shows first as a list.
        self.restoration.has_news = true;
        let known = objects
            .iter()
            .filter_map(|object| object.status.as_ref()?.id)
            .map(|id| id.number.0 + 1);
        self.numbers.next = known.fold(self.numbers.next, u64::max);
        let listed: std::collections::HashSet<_> = objects
            .iter()
            .filter_map(|object| Some(ObjectKey::of(&object.metadata)?.uid))
            .collect();
        for job in self
            .jobs
            .values_mut()
            .filter(|job| !listed.contains(&job.key.uid) && job.stored.in_flight.is_none())
        {
            job.stored.in_flight = Some(InFlight::default());
            self.writes_in_flight += 1;
            self.effects.push(Effect::Refetch(job.key.clone()));
        }
        objects.sort_by_cached_key(|object| (object.creation_timestamp(), version_of(object)));
        objects.into_iter().for_each(|object| self.observe(*object));
    }

    fn number_of(object: &PbsJob) -> Option<pbs_syntax::JobNumber> {
        let stored = object.status.as_ref().and_then(|status| status.id).map(|id| id.number);
        stored.or_else(|| Some(Submission::of(object)?.number))
    }

    fn add_job(&mut self, key: ObjectKey, object: PbsJob) {
        // A copy of another job's object, made while the policy was away, gets a number of its own.
        let number = Self::number_of(&object).filter(|number| !self.by_number.contains_key(number));
        let number = number.unwrap_or_else(|| self.take_number());
        let named = Submission::of(&object)
            .map(|submission| ServerName::or_default(&submission.server.unwrap_or_default()));
        let server =
            object.status.as_ref().and_then(|status| status.id).map(|id| id.server).or(named);
        let server = server.unwrap_or(self.server_name());
        let is_cancelled = is_cancelled(&object);
        let (uid, is_still_booked) = (
            key.uid,
            key.namespace == self.namespace && self.abandon_submission(&key.name) == Some(number),
        );
        self.insert_job(
            Job::from_object(key, object, (number, server), &self.secret, self.now),
            is_cancelled,
        );
        self.settle_early_start(uid, is_still_booked);
    }

    fn insert_job(&mut self, job: Job, is_cancelled: bool) {
        let uid = job.key.uid;
        for run in job.runs.values() {
            let id = RunId { job: uid, attempt: run.status.attempt };
            run.status.nodes.iter().for_each(|placement| self.hold(id, &placement.slice));
            self.stopping.extend(run.status.cancelled.is_some().then_some((self.now, id)));
        }
        self.restoration.has_news = true;
        self.by_number.insert(job.number, uid);
        self.by_name.insert((job.key.namespace.clone(), job.key.name.clone()), uid);
        self.retention.add(&job);
        self.jobs.insert(job);
        self.describe_runs(uid);
        self.spec_changed(uid, is_cancelled);
        self.reindex(uid);
        self.link(uid);
    }

    fn spec_changed(&mut self, uid: Uuid, is_cancelled: bool) {
        if is_cancelled {
            self.cancel(uid, None, "cancelled through spec.cancel, or deleted");
        }
        self.touch(uid);
    }

    /// Takes the job out of memory. What it holds on nodes that know of it stays held.
    fn take_job(&mut self, uid: Uuid) -> Option<Job> {
        self.unlink(uid);
        self.unlist(uid);
        let job = self.jobs.remove(&uid)?;
        self.restoration.has_news = true;
        self.by_number.remove(&job.number);
        self.should_schedule |= self.scheduler.set_job(job.number, None);
        let name = (job.key.namespace.clone(), job.key.name.clone());
        if self.by_name.get(&name) == Some(&uid) {
            self.by_name.remove(&name);
        }
        self.retention.remove(&job);
        for run in job.runs.values().filter(|run| run.peers.is_none()) {
            run.node_names().for_each(|node| {
                _ = self.release(node, RunId { job: uid, attempt: run.status.attempt })
            });
        }
        Some(job)
    }

    pub fn job_deleted(&mut self, uid: Uuid) {
        let Some(mut job) = self.take_job(uid) else { return };
        self.accounts.job_deleted(&mut job, self.now);
        for (attempt, run) in job.runs.iter().filter(|(_, run)| run.peers.is_some()) {
            let id = RunId { job: uid, attempt: *attempt };
            self.scheduler.run_is_ending(id);
            if run.nodes_at_work().any(|node| !self.is_connected(node)) {
                self.disown(id, run);
            }
            run.node_names()
                .for_each(|node| _ = self.send(node, Order::Stop(id, nodes::deleted())));
            run.outcomes().for_each(|(node, _)| _ = self.send(node, Order::Forget(id)));
        }
        for (attempt, nodes) in &job.stored.concluded {
            nodes.iter().for_each(|node| {
                _ = self.send(node, Order::Forget(RunId { job: uid, attempt: *attempt }))
            });
        }
        // A node that is down, or has more of an array's than these lists name, is told when it next connects.
        let hosts = job
            .output_hosts
            .iter()
            .chain(job.runs.values().filter_map(|run| run.node_names().next()));
        hosts.for_each(|node| _ = self.send(node, Order::DiscardOutput(uid)));
        self.has_made_room = true;
    }

    /// Takes in a newer copy of a known job, with no write under way.
    fn absorb(&mut self, key: ObjectKey, object: PbsJob) {
        let uid = key.uid;
        let Some(job) = self.jobs.get_mut(&uid) else { return };
        let status = stored_status(&object);
        if status != job.stored.status && status.term != self.term {
            return self.effects.push(Effect::Resign(format!(
                "the operator of term {} has written job {}",
                status.term,
                job.id()
            )));
        }
        let had_ended = job.stored.status.finished_at.is_some();
        (job.stored.status, job.stored.version) = (status, version_of(&object));
        job.vouched_under = object.annotations().get(VOUCH_ANNOTATION).cloned();

        let (generation, is_cancelled) =
            (object.metadata.generation.unwrap_or(0), is_cancelled(&object));
        if generation != job.generation && !job.stored.is_frozen() {
            // No node knows of the job, so it starts over from its new spec.
            self.after_commit(uid, had_ended);
            if let Some(old) = self.take_job(uid) {
                let mut job =
                    Job::from_object(key, object, (old.number, old.server), &self.secret, self.now);
                (job.attempts, job.must_write) = (old.attempts, true);
                self.insert_job(job, is_cancelled);
            }
            return;
        }
        job.must_write |= generation != job.generation;
        job.generation = generation;
        self.spec_changed(uid, is_cancelled);
        self.after_commit(uid, had_ended);
    }

    /// Does what had to wait for the stored status to catch up.
    fn after_commit(&mut self, uid: Uuid, had_ended: bool) {
        let Some(job) = self.jobs.get_mut(&uid) else { return };
        let stored: std::collections::HashSet<_> =
            job.stored.status.runs.iter().map(|run| run.attempt).collect();
        let unsent = job
            .runs
            .iter()
            .filter(|(attempt, run)| run.peers.is_none() && stored.contains(attempt));
        let unsent: Vec<_> =
            unsent.map(|(attempt, _)| RunId { job: uid, attempt: *attempt }).collect();
        let safe: Vec<_> =
            job.stored.concluded.extract_if(.., |(attempt, _)| !stored.contains(attempt)).collect();

        let status = &job.stored.status;
        let has_just_ended = !had_ended && status.finished_at.is_some();
        if has_just_ended {
            self.retention.job_ended(job);
            // Scripts exit non-zero all the time, and a `qsub` user never looks at Events.
            let is_routine = job.submission.is_some()
                && matches!(status.reason, Some(Reason::NonZeroExit | Reason::ElementsFailed));
            if let (Some(Phase::Failed), Some(reason), Some(comment), false) =
                (status.phase, status.reason, status.comment.clone(), is_routine)
            {
                let about = job.key.reference();
                self.warn(about, format!("{reason:?}"), comment);
            }
        }
        if has_just_ended {
            self.mail_end(uid);
        }
        unsent.into_iter().for_each(|id| self.launch(id));
        self.send_stored_courses(uid);
        for (attempt, nodes) in safe {
            nodes
                .iter()
                .for_each(|node| _ = self.send(node, Order::Forget(RunId { job: uid, attempt })));
        }
        self.touch_dependents(uid);
    }

    pub(super) fn queue_write(&mut self, uid: Uuid) {
        if let Some(job) = self.jobs.get_mut(&uid).filter(|job| !job.stored.is_queued) {
            job.stored.is_queued = true;
            self.write_queue.push_back(uid);
        }
    }

    pub(super) fn start_writes(&mut self) {
        let mut postponed = Vec::new();
        while self.writes_in_flight < MOST_WRITES_IN_FLIGHT
            && let Some(uid) = self.write_queue.pop_front()
        {
            let Some(job) = self.jobs.get(&uid) else { continue };
            let is_unreserved =
                job.stored.status.id.is_none() && job.number.0 >= self.numbers.reserved_until;
            if job.stored.in_flight.is_some()
                || is_unreserved
                || job.is_filling_a_batch(self.instant)
                || job.stored.parked_until.is_some_and(|until| self.instant < until)
            {
                postponed.push(uid);
                continue;
            }
            let status = self.status_of(job, &mut Reasons::for_status(self));
            let Some(job) = self.jobs.get_mut(&uid) else { continue };
            job.stored.is_queued = false;
            let waiters = std::mem::take(&mut job.stored.waiters);
            if status == job.stored.status {
                waiters.into_iter().for_each(|waiter| _ = waiter.send(()));
                self.touched.extend(job.stored.parked_until.take().map(|_| (job.number, uid)));
                continue;
            }
            job.stored.in_flight = Some(InFlight { waiters, deferred: None });
            job.stored.next_batch_at = self.instant + BATCH_INTERVAL;
            self.writes_in_flight += 1;
            // A status write takes nothing from the spec, so the script need not travel.
            let mut object = job.key.shell();
            (object.metadata.resource_version, object.status) =
                (Some(job.stored.version.to_string()), Some(status));
            self.effects.push(Effect::WriteStatus(job.key.clone(), Box::new(object)));
        }
        postponed.into_iter().rev().for_each(|uid| self.write_queue.push_front(uid));
    }

    /// Sets aside a job whose status cannot be stored, so that it holds neither cores nor a writer.
    fn park(&mut self, uid: Uuid, cause: &str) {
        let Some(job) = self.jobs.get_mut(&uid) else { return };
        job.stored.parked_until = Some(self.instant + PARKED_FOR);
        let unsent: Vec<_> = job.runs.extract_if(.., |_, run| run.peers.is_none()).collect();
        unsent.iter().for_each(|(_, run)| job.requeue(run));
        let about = job.key.reference();
        for (attempt, run) in unsent {
            run.node_names().for_each(|node| _ = self.release(node, RunId { job: uid, attempt }));
        }
        self.warn(
            about,
            "StatusRejected",
            format!("the job can make no progress while its status is refused: {cause}"),
        );
        self.queue_write(uid);
        self.touch(uid);
    }

    pub fn written(&mut self, uid: Uuid, result: WriteResult) {
        self.writes_in_flight -= 1;
        let Some(job) = self.jobs.get_mut(&uid) else { return };
        let InFlight { waiters, deferred } = job.stored.in_flight.take().unwrap_or_default();
        match result {
            WriteResult::Gone => return self.job_deleted(uid),
            WriteResult::Stored(object) => {
                self.restoration.has_news = true;
                job.stored.parked_until = None;
                waiters.into_iter().for_each(|waiter| _ = waiter.send(()));
                self.observe(*object);
            }
            WriteResult::Rejected(cause) => {
                job.stored.waiters.extend(waiters);
                self.park(uid, &cause);
            }
            WriteResult::Found(object) if version_of(&object) < job.stored.version => {
                return self.resign("a job is older than it was; has the store been restored?");
            }
            WriteResult::Found(object) => {
                job.stored.waiters.extend(waiters);
                self.observe(*object);
                self.queue_write(uid);
            }
        }
        deferred.into_iter().for_each(|object| self.observe(*object));
    }
}
