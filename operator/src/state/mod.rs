//! Everything the operator knows, and every decision it takes. No I/O and no clock.
//!
//! Events change the state and mark jobs as touched. [`State::step`] then brings those jobs up to
//! date, schedules, and returns the writes that the API server must see.

mod access;
pub mod accounting;
mod admission;
mod alteration;
mod ballast;
mod cancellation;
mod cluster_views;
pub mod configuration;
mod control;
mod dependencies;
mod entry;
mod files;
mod guests;
mod holds;
mod job;
mod lost;
mod mail;
mod nodes;
pub mod overview;
mod pods;
mod quotas;
mod reservations;
mod restoration;
mod retention;
mod runs;
mod scheduling;
mod sharing;
mod status;
mod steering;
mod submission;
mod summaries;
mod sync;
mod templates;
#[cfg(test)]
mod tests;
mod views;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

pub use access::Caller;
pub use admission::{Guard, Secret};
pub use control::Changes;
pub use files::{Place, Reach};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::ResourceExt;
pub use mail::Mail;
use pbs_crds::{
    JobCounts, PbsJob, PbsNodeStatus, PbsQueue, PbsQueueStatus, PbsReservationStatus, PbsServer,
    PbsServerSpec, PbsServerStatus,
};
use pbs_scheduler::Scheduler;
use pbs_syntax::{JobNumber, NodeName, ServerName};
pub use pods::{NODE_ANNOTATION, Requests};
pub use sync::{ObjectKey, WriteResult};
pub use templates::DEDICATED_TAINT;
use uuid::Uuid;

use self::nodes::NodeEntry;
pub use crate::connection::Connection;

/// How many job numbers are reserved in the ledger at a time.
pub const NUMBER_BLOCK: u64 = 1000;

/// Keeps many jobs that wait for a full queue from taking all the time there is.
const REST_PER_JOB_OUTSIDE: std::time::Duration = std::time::Duration::from_micros(100);

/// Something for the API server.
#[derive(Debug)]
pub enum Effect {
    /// Replace the status if the object still has this `resourceVersion`; answer with [`State::written`].
    WriteStatus(ObjectKey, Box<PbsJob>),
    /// Read the object anew; answer with [`State::written`].
    Refetch(ObjectKey),
    DeleteJob(ObjectKey),
    /// Move the ledger on to this number; answer with [`State::numbers_reserved`].
    ReserveNumbers(u64),
    /// Count the ledger's mark up; answer with [`State::marked`].
    Mark,
    /// Move the ledger on at least this far, and begin a new term.
    Leap(pbs_protocol::Milestone),
    /// Give the namespace with this UID a guest; answer with [`State::set_guest`].
    ReserveGuest {
        key: String,
        /// Those of namespaces that no longer exist, which the ledger can drop.
        gone: Vec<String>,
    },
    /// Let the `PbsNode` outlive its Node.
    KeepNode(NodeName),
    /// With the UID of the Node, which owns it.
    CreateNode(NodeName, Option<String>),
    /// If that fails, answer with [`State::give_up_block`].
    CreateBallast {
        name: String,
        node: NodeName,
        node_uid: String,
        requests: Requests,
    },
    /// With the job, which gets an Event if the mail cannot be sent.
    Mail(Box<ObjectReference>, Mail),
    DeleteBallast(String),
    /// Put the taint of a dedicated node on, or take it off.
    Taint(NodeName, bool),
    NodeStatus(NodeName, Box<PbsNodeStatus>),
    QueueStatus(String, PbsQueueStatus),
    ReservationStatus(String, PbsReservationStatus),
    ServerStatus(PbsServerStatus),
    /// The scheduler's history, as JSON.
    StoreUsage(String),
    Warn {
        about: Box<ObjectReference>,
        reason: String,
        note: String,
    },
    /// Another operator has written a job's status, so what is in memory cannot be trusted.
    Resign(String),
}

#[derive(Default)]
pub struct State {
    pub now: Timestamp,
    /// A finer clock, from any start, that never goes back.
    pub instant: std::time::Duration,
    started_at: Timestamp,
    term: u64,
    /// The operator's own namespace, where `qsub` jobs live.
    namespace: String,
    numbers: Numbers,
    guard: Option<Guard>,
    guard_changed_at: Timestamp,
    secret: Secret,
    guests: guests::Guests,

    server: Option<PbsServer>,
    settings: PbsServerSpec,
    queues: BTreeMap<String, PbsQueue>,
    nodes: BTreeMap<NodeName, NodeEntry>,
    /// Those that count against the limit, and are within it.
    batch_nodes: BTreeSet<NodeName>,
    pub outside_hosts: crate::submit_hosts::OutsideHosts,
    scheduler: Scheduler,
    agenda: scheduling::Agenda,
    reservations: reservations::Reservations,
    sharing: sharing::Sharing,
    blocks_made: u64,
    /// Ballast that has been given back, though the watch may not say so yet.
    released: BTreeSet<String>,

    jobs: job::Jobs,
    by_number: BTreeMap<JobNumber, Uuid>,
    by_name: HashMap<(String, String), Uuid>,
    unfinished: BTreeMap<JobNumber, Uuid>,
    /// Jobs that no queue has let in yet.
    outside: BTreeSet<Uuid>,
    /// Whether a job has left a queue since those were last tried, and when they may next be.
    has_made_room: bool,
    retry_outside_at: std::time::Duration,
    /// Jobs whose earliest start has not come.
    sleepers: BTreeSet<(Timestamp, Uuid)>,
    /// Runs that have been cancelled, and when.
    stopping: VecDeque<(Timestamp, pbs_syntax::RunId)>,
    counts: HashMap<String, JobCounts>,
    tally: quotas::Tally,
    dependents: dependencies::Dependents,
    /// The `qsub` jobs being created, by object name.
    creating: HashMap<String, submission::Creation>,
    retention: retention::Retention,
    restoration: restoration::Restoration,

    touched: BTreeSet<(JobNumber, Uuid)>,
    should_schedule: bool,
    write_queue: VecDeque<Uuid>,
    writes_in_flight: usize,
    lazy_cursor: Option<JobNumber>,
    summaries: summaries::Summaries,
    overview: overview::Overview,
    accounts: accounting::Accounts,
    effects: Vec<Effect>,
}

/// Numbers are handed out at once, but none is shown or stored before the ledger covers it.
#[derive(Default)]
struct Numbers {
    next: u64,
    reserved_until: u64,
    is_reserving: bool,
}

impl State {
    /// `first_number` starts a block that is already reserved.
    pub fn new(
        namespace: String,
        term: u64,
        first_number: u64,
        secret: Secret,
        now: Timestamp,
    ) -> Self {
        let numbers = Numbers {
            next: first_number,
            reserved_until: first_number + NUMBER_BLOCK,
            is_reserving: false,
        };
        let mut state =
            Self { now, started_at: now, term, namespace, numbers, secret, ..Self::default() };
        state.set_server(None);
        state
    }

    pub fn step(&mut self) -> Vec<Effect> {
        self.count_witnesses();
        if self.instant >= self.retry_outside_at && std::mem::take(&mut self.has_made_room) {
            self.retry_outside_at = self.instant + REST_PER_JOB_OUTSIDE * self.outside.len() as u32;
            self.reconsider_outside();
        }
        self.settle_touched();
        if std::mem::take(&mut self.should_schedule) {
            self.schedule_among_pods();
            self.settle_touched();
        }
        self.send_statements();
        self.start_writes();
        let numbers = &mut self.numbers;
        if !numbers.is_reserving && numbers.next + NUMBER_BLOCK / 2 > numbers.reserved_until {
            numbers.is_reserving = true;
            self.effects.push(Effect::ReserveNumbers(numbers.next + NUMBER_BLOCK));
        }
        std::mem::take(&mut self.effects)
    }

    /// Says that the nodes have kubelets, and so may have pods.
    pub fn share_with_pods(&mut self) {
        self.sharing.is_possible = true;
    }

    fn schedule_among_pods(&mut self) {
        if !self.sharing.is_possible {
            return self.schedule();
        }
        self.settle_claims();
        self.update_shares();
        self.schedule();
        self.balance_ballast();
        self.update_shares();
    }

    /// The work that can wait: reasons, summaries and pruning. Call it a few times a second.
    pub fn tick(&mut self) {
        self.resume_nodes();
        self.wake_due_jobs();
        self.follow_agenda();
        self.keep_marks();
        // Ballast lingers, and is tried again, by the clock.
        self.should_schedule |= self.nodes.values().any(NodeEntry::has_ballast_in_motion)
            || !self.sharing.waiting.is_empty();
        if self.has_heard_from_nodes() {
            if self.require_sound_store().is_ok() {
                self.review_silent_nodes();
            }
            self.review_reasons();
            self.write_summaries();
        }
        self.prune();
    }

    pub fn numbers_reserved(&mut self, until: u64) {
        self.numbers.reserved_until = until;
        self.numbers.is_reserving = false;
    }

    fn take_number(&mut self) -> JobNumber {
        self.numbers.next += 1;
        JobNumber(self.numbers.next - 1)
    }

    fn server_name(&self) -> ServerName {
        ServerName::or_default(self.settings.server_name.as_deref().unwrap_or_default())
    }

    pub fn set_server(&mut self, server: Option<PbsServer>) {
        let most_slots = self.settings.max_slot_limit;
        self.settings = server.as_ref().map(|server| server.spec.clone()).unwrap_or_default();
        let was_sparing = self.may_have_lost_jobs();
        self.server = server;
        if was_sparing {
            self.end_all_strays();
        }
        self.numbers.next =
            self.numbers.next.max(self.settings.next_job_number.unwrap_or(0).into());
        if most_slots != self.settings.max_slot_limit {
            self.touched.extend(self.unfinished.clone());
        }
        self.apply_policy();
        self.nodes
            .keys()
            .cloned()
            .collect::<Vec<_>>()
            .iter()
            .for_each(|name| self.update_node(name));
        self.reconsider_outside();
    }

    pub fn set_queue(&mut self, name: String, queue: Option<PbsQueue>) {
        let generation = |queue: &PbsQueue| (queue.uid(), queue.metadata.generation);
        let has_changed = self.queues.get(&name).map(generation) != queue.as_ref().map(generation);
        match queue {
            Some(queue) => self.queues.insert(name.clone(), queue),
            None => self.queues.remove(&name),
        };
        if has_changed {
            self.apply_queue(&name);
            self.reconsider_outside();
        }
    }

    fn reconsider_outside(&mut self) {
        self.outside.clone().into_iter().for_each(|uid| self.touch(uid));
        self.should_schedule = true;
    }

    fn touch(&mut self, uid: Uuid) {
        self.touched.extend(self.jobs.get(&uid).map(|job| (job.number, uid)));
    }

    /// Takes each touched job as far as it can go, oldest first.
    fn settle_touched(&mut self) {
        while let Some((_, uid)) = self.touched.pop_first() {
            self.admit(uid);
            self.check_dependencies(uid);
            self.check_time(uid);
            self.reindex(uid);
        }
    }

    /// Brings the indexes and the queue's counts in line with the job.
    fn reindex(&mut self, uid: Uuid) {
        let Some(job) = self.jobs.get(&uid) else { return };
        let listing = job::Listing {
            counts: job.listed_queue().map(|queue| (job.party(&queue), job.counts())),
            wakes_at: job.not_before.filter(|_| job.ending.is_none()),
        };
        let (number, is_over, is_outside) = (job.number, job.ending.is_some(), job.queue.is_none());
        let before = job.listing.counts.as_ref().map_or(0, |(_, counts)| counts.unfinished());
        let party =
            |listing: &job::Listing| listing.counts.as_ref().map(|(party, _)| party.clone());
        let has_made_room = job.counts().unfinished() < before
            || before > 0 && party(&listing) != party(&job.listing);
        self.unlist(uid);
        self.offer(uid);
        if let Some((party, counts)) = &listing.counts {
            self.counts
                .entry(party.queue.clone())
                .or_default()
                .combine(counts, u64::saturating_add);
            self.tally.add(party, counts.unfinished());
        }
        self.sleepers.extend(listing.wakes_at.map(|time| (time, uid)));
        if !is_over {
            self.unfinished.insert(number, uid);
            self.outside.extend(is_outside.then_some(uid));
        }
        self.has_made_room |= has_made_room && !self.outside.is_empty();
        let Some(job) = self.jobs.get_mut(&uid) else { return };
        job.listing = listing;
        self.accounts.note_dropped(job);
        if std::mem::take(&mut job.must_write) {
            self.queue_write(uid);
        }
    }

    fn unlist(&mut self, uid: Uuid) {
        let Some(job) = self.jobs.get_mut(&uid) else { return };
        let listing = std::mem::take(&mut job.listing);
        if let Some((party, counts)) = listing.counts {
            self.tally.take(&party, counts.unfinished());
            self.counts.entry(party.queue).or_default().combine(&counts, u64::saturating_sub);
        }
        if let Some(time) = listing.wakes_at {
            self.sleepers.remove(&(time, uid));
        }
        self.unfinished.remove(&job.number);
        self.outside.remove(&uid);
    }

    fn warn(&mut self, about: ObjectReference, reason: impl ToString, note: impl ToString) {
        self.effects.push(Effect::Warn {
            about: Box::new(about),
            reason: reason.to_string(),
            note: note.to_string(),
        });
    }
}
