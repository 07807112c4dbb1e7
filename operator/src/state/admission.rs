//! Letting a job into a queue: the policy's word, the queue's switches, its defaults and its limits.

use jiff::{SignedDuration, Timestamp};
use pbs_crds::{PbsQueue, Reason};
use pbs_syntax::{ErrorCode, JobOptions, NodeName, Refusal, ResourceList, Terms};
use serde::Serialize;
use sha2::{Digest, Sha256};
use uuid::Uuid;

use super::{
    State,
    job::{Job, Remark},
};

pub const VOUCH_ANNOTATION: &str = "kube-pbs.io/vouch";
pub const NO_POLICY: &str = "the admission policy kube-pbs is not in force, so no new job is accepted; \
                             an administrator must apply it again";

/// The admission policy, while it is known to be in force.
#[derive(Debug, Clone, PartialEq)]
pub struct Guard {
    pub since: Timestamp,
}

/// A key that only the operator's namespace holds.
#[derive(Debug, Clone, Default)]
pub struct Secret(pub [u64; 2]);

impl Secret {
    /// The hash is cut short, which also keeps it from being extended.
    pub fn sign(&self, message: &impl Serialize) -> String {
        let digest = Sha256::digest(serde_json::to_vec(&(self.0, message)).unwrap_or_default());
        format!("{digest:x}")[..32].to_owned()
    }
}

pub fn apply_defaults(
    options: &mut JobOptions,
    queue: &str,
    defaults: &ResourceList,
) -> Result<Terms, Refusal> {
    options.queue = Some(queue.to_owned());
    options.resources.fill_from(defaults);
    options.validate(&mut Vec::new())
}

impl State {
    pub fn set_guard(&mut self, guard: Option<Guard>) {
        (self.guard, self.guard_changed_at) = (guard, self.now);
        self.reconsider_outside();
    }

    /// Whether the policy may merely have been edited, as by an upgrade, and be back in a moment.
    pub(super) fn is_policy_settling(&self) -> bool {
        self.guard.is_none() && self.now < self.guard_changed_at + SignedDuration::from_secs(6)
    }

    /// Whether a session from that time is too old for the policy, and a new one will soon do.
    pub fn wants_session_after(&self, since: Timestamp) -> bool {
        self.is_policy_settling() || self.guard.as_ref().is_some_and(|guard| guard.since > since)
    }

    /// Lets a job that is outside into its queue, keeps it waiting, or fails it.
    pub(super) fn admit(&mut self, uid: Uuid) {
        let Some(job) =
            self.jobs.get(&uid).filter(|job| job.queue.is_none() && job.ending.is_none())
        else {
            return;
        };
        let entry = match (self.doubt_about(job), &job.options.queue) {
            // `qsub` has told its user that the job is in, so no later setting can keep it out.
            (_, Some(queue)) if job.submission.is_some() && job.generation == 1 => {
                Ok((PbsQueue::object_name(queue), ResourceList::default()))
            }
            (Some(doubt), _) => Err(Remark::new(Reason::PolicyMissing, doubt)),
            (None, _) => self
                .entry_for(&job.options, job.elements.queued.len(), (job.owner(), None))
                .map_err(remark_for),
        };
        let guest = job.user.is_none().then(|| job.guest_namespace().to_owned());
        let entry =
            entry.and_then(|entry| match guest.filter(|namespace| !self.ensure_guest(namespace)) {
                Some(namespace) => Err(Remark::new(
                    Reason::NoGuest,
                    format!("namespace {namespace} is being given its guest"),
                )),
                None => Ok(entry),
            });
        let now = self.now;
        let Some(job) = self.jobs.get_mut(&uid) else { return };
        match entry.and_then(|(queue, defaults)| job.enter(queue, defaults).map_err(remark_for)) {
            Ok(()) => {}
            Err(remark) if remark.reason == Reason::Refused => job.drop_queued(None, remark, now),
            Err(remark) => job.obstacle = Some(remark),
        }
    }

    /// Only the policy checks who may run as whom, so a job that it may not have seen cannot be trusted.
    fn doubt_about(&self, job: &Job) -> Option<String> {
        let Some(guard) = &self.guard else { return Some(NO_POLICY.to_owned()) };
        if job.created_at >= guard.since {
            return None;
        }
        // Nobody can have known this word while the policy was away.
        let word = self.secret.sign(&(guard.since, &job.seal));
        (job.vouched_under.as_ref() != Some(&word)).then(|| {
            format!(
                "the job is older than the admission policy; a manager who has checked it can release it \
                 with: kubectl annotate --overwrite pbsjob -n {} {} {VOUCH_ANNOTATION}={word}",
                job.key.namespace, job.key.name
            )
        })
    }

    /// The queue that takes a job of this many elements, and the resources that it fills in.
    pub(super) fn entry_for(
        &self,
        options: &JobOptions,
        elements: u64,
        (user, host): (&str, Option<&NodeName>),
    ) -> Result<(String, ResourceList), Refusal> {
        let asked =
            options.queue.as_ref().or(self.settings.default_queue.as_ref()).ok_or_else(|| {
                ErrorCode::NoDefaultQueue.because(
                    "the job names no queue and the server has no default; name one from qstat -q",
                )
            })?;
        let name = PbsQueue::object_name(asked);
        let queue = &self
            .queues
            .get(&name)
            .ok_or_else(|| {
                ErrorCode::UnknownQueue.because(format!(
                    "requested queue not found: {asked}; pick a queue from qstat -q, or create it"
                ))
            })?
            .spec;
        if let Some(problem) = self.problem_with(queue) {
            return Err(ErrorCode::QueueDisabled
                .because(format!("queue {name} is not usable until it is corrected: {problem}")));
        }
        if !queue.enabled {
            return Err(ErrorCode::QueueDisabled.because(format!(
                "queue is disabled: queue {name}; pick another from qstat -q, or enable it"
            )));
        }

        self.check_acls((&name, queue), user, host)?;

        let most = self.maximum_of(queue);
        let mut resources = options.resources.clone();
        resources.fill_from(&self.defaults_of(queue));
        let mut defaults = resources.clone();
        defaults.retain(|resource, _| !options.resources.contains_key(resource));
        let request = pbs_syntax::Request::parse(&resources, &mut Vec::new())?;
        request.check_bounds(
            &resources,
            (&queue.resources_min, &most),
            &format!("queue {name}"),
        )?;

        let creating =
            self.creating.values().filter(|job| job.queue == name).map(|job| job.elements);
        let present =
            self.counts.get(&name).map_or(0, |counts| counts.unfinished()) + creating.sum::<u64>();
        match queue.caps.max_queuable.map(u64::from) {
            Some(limit) if elements > limit => Err(ErrorCode::BadArray.because(format!(
                "the job has {elements} elements and queue {name} holds at most {limit}; split it, or pick another queue"
            ))),
            Some(limit) if present + elements > limit => Err(ErrorCode::TooManyJobs.because(format!(
                "total number of jobs in queue exceeds the queue limit: queue {name} holds at most {limit}; wait for some to end"
            ))),
            _ => Ok((name, defaults)),
        }
    }

    fn maximum_of(&self, queue: &pbs_crds::PbsQueueSpec) -> ResourceList {
        let mut most = self.settings.resources_max.normalised();
        most.extend(
            queue
                .resources_max
                .normalised()
                .iter()
                .map(|(name, value)| (name.clone(), value.clone())),
        );
        most
    }

    fn defaults_of(&self, queue: &pbs_crds::PbsQueueSpec) -> ResourceList {
        let mut defaults = queue.resources_default.normalised();
        defaults.fill_from(&self.settings.resources_default.normalised());
        // Otherwise leaving a time out would be a way around its limit.
        let mut longest = self.maximum_of(queue);
        longest.retain(|name, _| matches!(name.as_str(), "walltime" | "cput"));
        defaults.fill_from(&longest);
        defaults
    }

    /// The default or limit that cannot be read, if there is one. That is no fault of any job.
    pub(super) fn problem_with(&self, queue: &pbs_crds::PbsQueueSpec) -> Option<Refusal> {
        let bounds =
            self.maximum_of(queue).check_as_bounds().and(queue.resources_min.check_as_bounds());
        bounds
            .and_then(|()| pbs_syntax::Request::parse(&self.defaults_of(queue), &mut Vec::new()))
            .err()
    }
}

/// What `qsub` is refused for, a manifest waits for, if applying something else may mend it.
fn remark_for(refusal: Refusal) -> Remark {
    let reason = match refusal.code {
        ErrorCode::NoDefaultQueue | ErrorCode::UnknownQueue => Reason::NoQueue,
        ErrorCode::QueueDisabled => Reason::QueueDisabled,
        ErrorCode::TooManyJobs => Reason::QueueFull,
        _ => Reason::Refused,
    };
    Remark::new(reason, refusal)
}
