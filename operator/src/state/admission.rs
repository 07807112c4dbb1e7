//! Letting a stored job in: the admission policy's word, and then a queue's.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use pbs_crds::{Amendments, PbsQueue, Reason};
use pbs_syntax::{ErrorCode, JobOptions, Refusal, ResourceList, Terms};
use serde::Serialize;
use sha2::{Digest, Sha256};
use uuid::Uuid;

use super::{
    State,
    entry::{Applicant, Entry, reason_to_wait},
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
pub struct Secret(pub String);

impl Secret {
    /// The hash is cut short, which also keeps it from being extended.
    pub fn sign(&self, message: &impl Serialize) -> String {
        let digest = Sha256::digest(serde_json::to_vec(&(&self.0, message)).unwrap_or_default());
        format!("{digest:x}")[..32].to_owned()
    }

    /// Extends the signature on a spec to the options that `qalter` has laid over it.
    pub fn seal(&self, spec_seal: &str, amendments: &Amendments) -> String {
        amendments
            .options
            .as_ref()
            .map_or_else(|| spec_seal.to_owned(), |options| self.sign(&(spec_seal, options)))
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
        let counted_as = job.listing.counts.as_ref().map(|(party, _)| party);
        let applicant = Applicant {
            options: &job.options,
            elements: job.elements.queued.len(),
            submitter: job.submitter(),
            counted_as,
        };
        // `qsub` has told its user that the job is in, so no later setting can keep it out.
        let accepted_by = job
            .options
            .queue
            .as_deref()
            .filter(|_| job.submission.is_some() && job.generation == 1);
        let entry = match (
            self.doubt_about(job),
            accepted_by.map(PbsQueue::object_name).or_else(|| job.listed_queue()),
        ) {
            (_, Some(name)) => match self.queues.get(&name) {
                Some(queue) => self
                    .pass_on((&name, &queue.spec), &applicant, job.options.resources.clone())
                    .map_err(remark_for),
                None if job.listed_queue().is_some() => {
                    let cause =
                        ErrorCode::UnknownQueue.because(format!("there is no queue {name}"));
                    Ok(Entry::Routing(name, cause))
                }
                None => Ok(Entry::Queue(name, ResourceList::default())),
            },
            (Some(doubt), None) => Err(Remark::new(Reason::PolicyMissing, doubt)),
            (None, None) => self.entry_for(&applicant).map_err(remark_for),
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
        let enter = |entry| match entry {
            Entry::Queue(queue, defaults) => job.enter(queue, defaults).map_err(remark_for),
            Entry::Routing(queue, cause) => {
                Arc::make_mut(&mut job.options).queue = Some(queue);
                Err(Remark::new(Reason::Routing, cause))
            }
        };
        match entry.and_then(enter) {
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
        let word = self.secret.sign(&(guard.since, &job.spec_seal));
        (job.vouched_under.as_ref() != Some(&word)).then(|| {
            format!(
                "the job is older than the admission policy; a manager who has checked it can release it \
                 with: kubectl annotate --overwrite pbsjob -n {} {} {VOUCH_ANNOTATION}={word}",
                job.key.namespace, job.key.name
            )
        })
    }
}

fn remark_for(refusal: Refusal) -> Remark {
    Remark::new(reason_to_wait(&refusal).unwrap_or(Reason::Refused), refusal)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Stored jobs and accounting records carry signatures, which a later version must accept.
    #[test]
    fn a_signature_is_half_the_sha256_of_the_key_and_the_message_as_json() {
        assert_eq!(Secret("key".into()).sign(&("tasks", 7)), "0c0c0d8293a9c647caec4e785f8b6c0c");
    }
}
