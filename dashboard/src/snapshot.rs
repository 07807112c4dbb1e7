//! What the operator copies out of its state for one page. It holds only what the viewer may see.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use pbs_crds::{PbsNodeStatus, Reason};
use pbs_protocol::{Answer, JobView, Levels, QueueView, Readings};
use pbs_syntax::{IndexSet, JobId, NodeName, Slice};

use crate::{Measure, Search, Span, Standing};

pub struct Snapshot {
    pub now: Timestamp,
    pub viewer: String,
    pub is_scheduling: bool,
    pub content: Answer<Content>,
}

pub enum Content {
    Nodes(NodeMap),
    Node(Box<NodeDetail>),
    Queues(Vec<QueueSummary>),
    Jobs(JobList),
    Job(Box<JobView>),
    Timeline(Timeline),
}

pub struct NodeMap {
    pub measure: &'static Measure,
    pub filter: String,
    pub nodes: Vec<NodeSummary>,
    /// The oldest first, and the present last.
    pub totals: Vec<Totals>,
}

/// The whole cluster at one time. Each element of an array counts as a job.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub nodes: u64,
    pub nodes_up: u64,
    pub slots: u64,
    pub used: u64,
    pub running: u64,
    pub waiting: u64,
}

pub struct NodeSummary {
    pub name: NodeName,
    /// Why it is down, if it is.
    pub outage: Option<String>,
    /// Why it is offline, if it is.
    pub offline: Option<String>,
    /// `None` where there are no pods to keep off the jobs' cores.
    pub is_fenced: Option<bool>,
    pub slots: u64,
    pub used: u64,
    /// The slots that a job could have, were it the only one to ask.
    pub idle: u64,
    /// `None` unless they are recent.
    pub readings: Option<Arc<Readings>>,
}

/// How full each shared file system is, by the node that finds it fullest.
pub fn shared_storage(nodes: &[NodeSummary]) -> BTreeMap<&str, f64> {
    let mut fullest = BTreeMap::new();
    for storage in nodes.iter().flat_map(|node| &node.readings).flat_map(|found| &found.shared) {
        let fullness = fullest.entry(storage.path.as_str()).or_default();
        *fullness = storage.fullness().max(*fullness);
    }
    fullest
}

pub struct NodeDetail {
    pub summary: NodeSummary,
    pub status: PbsNodeStatus,
    pub has_thread_slots: bool,
    /// The slots that jobs can be given.
    pub offered: IndexSet,
    /// How many of them are kept from jobs by what pods have requested.
    pub pod_slots: u64,
    pub tenants: Vec<Tenant>,
    /// The oldest first.
    pub past: Vec<Levels>,
}

/// A run on a node.
pub struct Tenant {
    /// `None` if the job has been deleted.
    pub id: Option<JobId>,
    /// The job's name and owner, if the viewer may list it.
    pub identity: Option<(String, String)>,
    pub slice: Slice,
    /// If so, its cores may be given to others.
    pub is_suspended: bool,
}

pub struct QueueSummary {
    pub queue: QueueView,
    /// Held by its running jobs.
    pub cores: u64,
    /// In seconds, among the jobs that are free to start and have not.
    pub longest_wait: u64,
    pub backlogs: Vec<Backlog>,
}

/// The jobs of a queue that wait for one reason.
pub struct Backlog {
    /// `None` for those whose reason has not been stored yet.
    pub reason: Option<Reason>,
    pub jobs: u64,
    /// What the smallest of them asks for.
    pub least_cores: u64,
}

impl Backlog {
    pub fn reason_name(&self) -> String {
        self.reason.map_or("Unreviewed".to_owned(), |reason| format!("{reason:?}"))
    }
}

pub struct JobList {
    pub search: Search,
    pub standing: Option<Standing>,
    /// How many jobs the search finds of each [`Standing`].
    pub counts: [usize; Standing::ALL.len()],
    /// How many come before the first of `jobs`.
    pub skipped: usize,
    pub jobs: Vec<JobView>,
}

impl JobList {
    pub const PAGE: usize = 50;
}

pub struct Timeline {
    pub search: Search,
    pub span: Option<&'static Span>,
    /// Every running job that the search finds.
    pub stays: Vec<Stay>,
    /// The largest of them.
    pub running: Vec<Booking>,
    /// Those that start next.
    pub planned: Vec<Booking>,
    /// How many waiting jobs the search finds.
    pub waiting: usize,
}

impl Timeline {
    /// The most of either kind that are shown one by one.
    pub const ROWS: usize = 20;
}

/// So many cores, from one time to another.
#[derive(Clone, Copy)]
pub struct Stay {
    pub cores: u64,
    pub start: Timestamp,
    /// `None` for a job with no walltime.
    pub end: Option<Timestamp>,
}

pub struct Booking {
    pub id: JobId,
    pub name: String,
    pub owner: String,
    pub stay: Stay,
    pub is_reserved: bool,
}
