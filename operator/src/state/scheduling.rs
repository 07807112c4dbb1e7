//! Driving the scheduler: telling it of jobs and runs, and carrying out what it decides.

use jiff::{SignedDuration, Timestamp};
use pbs_crds::{PbsQueue, Reason};
use pbs_scheduler::{Decisions, Eviction, History, Owner, Start};
use pbs_syntax::{ErrorCode, JobOptions, NodeName, Preemption, Refusal, RunId, RunState, Terms};
use uuid::Uuid;

use super::{
    Effect, State,
    control::{Target, bad_state},
    job::{Ending, Job},
    quotas::Party,
    runs::Run,
};

/// Each running element is listed in the array's status, which must fit in one etcd value.
const MOST_SLICES: u64 = 2500;
/// Usage is stored this long after a run has ended, and a second later for each 2 KB of it.
const STORE_AFTER: SignedDuration = SignedDuration::from_secs(5);
/// And this often while jobs only run.
const STORE_EVERY: SignedDuration = SignedDuration::from_mins(10);

#[derive(Default)]
pub struct Agenda {
    /// When the scheduler wants another cycle even if nothing happens.
    next_cycle: Option<Timestamp>,
    store_usage_at: Option<Timestamp>,
    usage_bytes: usize,
    /// What cannot be read of the policy.
    pub problem: Option<Refusal>,
}

/// One copy of a job that has waited since `eligible_at`.
pub fn for_scheduler(
    party: &Party,
    options: &JobOptions,
    terms: &Terms,
    (arrival, eligible_at): (u64, Timestamp),
) -> pbs_scheduler::Job {
    let Party { queue, user, group, account } = party;
    pbs_scheduler::Job {
        owner: Owner {
            user: user.as_str().into(),
            group: group.as_str().into(),
            account: account.as_deref().map(Into::into),
            queue: queue.as_str().into(),
        },
        request: terms.request.clone(),
        priority: options.priority.unwrap_or(0),
        arrival,
        eligible_at,
        copies: 1,
        reservation: options
            .resources
            .value("advres")
            .map(|name| PbsQueue::object_name(name).into()),
        rerunnable: options.is_rerunnable(),
    }
}

fn most_runs(request: &pbs_syntax::Request) -> u64 {
    (MOST_SLICES / request.node_count()).max(1)
}

impl Job {
    fn for_scheduler(&self) -> Option<pbs_scheduler::Job> {
        let since = (self.place().0, self.eligible_at.unwrap_or(self.created_at));
        Some(for_scheduler(
            &self.party(self.queue.as_ref()?),
            &self.options,
            self.terms.as_ref()?,
            since,
        ))
    }

    /// How many more of its elements may run now; `None` if none waits for the scheduler.
    fn copies(&self, most_slots: Option<u32>) -> Option<u64> {
        let (terms, _) = self.terms.as_ref().zip(self.eligible_at)?;
        let limits =
            terms.array.iter().flat_map(|array| array.slot_limit.into_iter().chain(most_slots));
        let room = limits.map(u64::from).fold(most_runs(&terms.request), u64::min);
        let free = self.unheld().len();
        (free > 0 && self.not_before.is_none() && self.stored.parked_until.is_none())
            .then(|| free.min(room.saturating_sub(self.runs.len() as u64)))
    }
}

impl State {
    /// Tells the scheduler what of the job is free to start.
    pub(super) fn offer(&mut self, uid: Uuid) {
        let Some(job) = self.jobs.get(&uid) else { return };
        let copies = job.copies(self.settings.max_slot_limit);
        let offer =
            copies.and_then(|copies| Some(pbs_scheduler::Job { copies, ..job.for_scheduler()? }));
        self.should_schedule |= self.scheduler.set_job(job.number, offer);
    }

    /// Tells the scheduler whose the job's runs are, and how they stand.
    pub(super) fn describe_runs(&mut self, uid: Uuid) {
        let Some(job) = self.jobs.get(&uid).filter(|job| !job.runs.is_empty()) else { return };
        let Some(described) = job.for_scheduler() else { return };
        for Run { status, .. } in job.runs.values() {
            let id = RunId { job: uid, attempt: status.attempt };
            let start = status.started_at + SignedDuration::from_secs(status.paused_seconds as i64);
            self.scheduler.describe_run(id, &described, start, self.now);
            if status.cancelled.is_some() || status.requeued.is_some() {
                self.scheduler.run_is_ending(id);
            }
        }
        self.should_schedule = true;
    }

    pub(super) fn schedule(&mut self) {
        self.review_reservations();
        let (jobs, by_number) = (&mut self.jobs, &self.by_number);
        let Decisions { starts, evictions, resumes, next_cycle } =
            self.scheduler.cycle(self.now, |number| {
                let job = by_number.get(&number).and_then(|uid| jobs.get_mut(uid));
                job.map_or(RunId { job: Uuid::nil(), attempt: 0 }, Job::next_run)
            });
        self.agenda.next_cycle = next_cycle;
        for Start { run, slices, .. } in starts {
            self.book(run, None, slices);
        }
        for Eviction { run, how, for_job } in evictions {
            let cause = format!("it gave way to job {for_job} of a higher queue");
            match how {
                Preemption::Requeue => self.preempt(run, cause),
                // One that `qsig` is suspending already stays so until it is told otherwise.
                Preemption::Suspend => {
                    match self.run(run).and_then(|run| run.status.suspension.clone()) {
                        Some(earlier) => self.suspend(run, earlier.cause, earlier.wants_to_resume),
                        None => self.suspend(run, cause, true),
                    }
                }
            }
        }
        resumes.into_iter().for_each(|run| self.resume(run));
    }

    /// `qrun`. Of an array it starts the elements that are meant, for as long as there is room.
    pub(super) fn run_now(&mut self, target: &Target, hosts: &[String]) -> Result<(), Refusal> {
        self.require_sound_store()?;
        let job = self.job_mut(target.uid)?;
        let elements = target.elements_of(job).intersection(&job.unheld());
        let Some(described) =
            job.for_scheduler().filter(|_| job.eligible_at.is_some() && !elements.is_empty())
        else {
            return Err(bad_state(if job.runs.is_empty() { "HELD" } else { "RUNNING" }));
        };
        let room = most_runs(&described.request).saturating_sub(job.runs.len() as u64);
        for (started, index) in elements.iter().take(room as usize).enumerate() {
            let run = RunId { job: target.uid, attempt: self.job_mut(target.uid)?.attempts + 1 };
            match self.scheduler.start_now(run, &described, hosts, self.now) {
                Ok(slices) => {
                    self.job_mut(target.uid)?.next_run();
                    self.book(run, Some(index), slices);
                }
                Err(_) if started > 0 => break,
                Err(wait) => return Err(ErrorCode::Unavailable.because(format!("{wait:#}; job"))),
            }
        }
        Ok(())
    }

    /// Frees the cores of a suspended run on a node that says that it has stopped.
    pub(super) fn note_suspension(&mut self, id: RunId, node: &NodeName, state: &RunState) {
        if let (Some(Run { status, .. }), RunState::Running { course, .. }) = (self.run(id), state)
            && let Some(suspension) =
                status.suspension.as_ref().filter(|_| *course == status.course)
        {
            let wants_to_resume = suspension.wants_to_resume;
            self.scheduler.suspended_on(id, node, self.now);
            self.scheduler.set_resuming(id, wants_to_resume);
            self.should_schedule = true;
        }
    }

    pub(super) fn learn_from(&mut self, uid: Uuid, run: &Run, ending: Option<&Ending>) {
        let is_whole = |ending: &&Ending| {
            matches!(
                ending.remark.reason,
                Reason::Completed | Reason::NonZeroExit | Reason::Walltime
            )
        };
        if let Some((ending, job)) =
            ending.filter(is_whole).zip(self.jobs.get(&uid).and_then(Job::for_scheduler))
        {
            self.scheduler.learn(&job, run.status.elapsed(ending.at), self.now);
        }
        let soon = self.now
            + STORE_AFTER
            + SignedDuration::from_secs(self.agenda.usage_bytes as i64 / 2048);
        self.agenda.store_usage_at =
            Some(self.agenda.store_usage_at.map_or(soon, |at| at.min(soon)));
    }

    pub fn restore_usage(&mut self, history: History) {
        self.scheduler.restore(history, self.now);
    }

    /// What the scheduler needs done by the clock.
    pub(super) fn follow_agenda(&mut self) {
        self.should_schedule |= self.agenda.next_cycle.take_if(|at| *at <= self.now).is_some();
        if self.agenda.store_usage_at.take_if(|at| *at <= self.now).is_some() {
            let usage = serde_json::json!(self.scheduler.history(self.now)).to_string();
            self.agenda.usage_bytes = usage.len();
            self.effects.push(Effect::StoreUsage(usage));
        }
        if self.counts.values().any(|counts| counts.running > 0) {
            self.agenda.store_usage_at.get_or_insert(self.now + STORE_EVERY);
        }
    }

    pub(super) fn apply_policy(&mut self) {
        self.scheduler.scheduling = self.settings.scheduling && self.require_sound_store().is_ok();
        self.agenda.problem =
            self.scheduler.set_policy(&self.settings.policy, self.settings.caps).err();
        self.should_schedule = true;
    }

    pub(super) fn apply_queue(&mut self, name: &str) {
        let queue = self.queues.get(name).map(|PbsQueue { spec, .. }| pbs_scheduler::Queue {
            started: spec.started && !spec.is_route(),
            priority: spec.priority,
            caps: spec.caps,
            need_nodes: spec.need_nodes.clone(),
            preemptible: spec.preemptible,
        });
        self.scheduler.set_queue(name, queue);
    }
}
