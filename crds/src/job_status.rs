//! The status of a `PbsJob`: everything the operator must know about it after a restart.

use std::collections::BTreeMap;

use jiff::Timestamp;
use pbs_syntax::{
    Duration, Hold, HoldSet, IndexSet, JobId, JobOptions, NodeName, ResourceList, Slice, Usage,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Condition;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Phase {
    Queued,
    Held,
    Waiting,
    Running,
    Suspended,
    Exiting,
    Succeeded,
    Failed,
    Cancelled,
}

impl Phase {
    pub fn is_final(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed | Self::Cancelled)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Reason {
    PolicyMissing,
    StatusRejected,
    NoGuest,
    NoQueue,
    QueueDisabled,
    QueueFull,
    Routing,
    Dependency,
    Hold,
    ExecutionTime,
    Suspended,
    SchedulingOff,
    QueueStopped,
    QueueLimit,
    Limit,
    Preempting,
    Behind,
    Reservation,
    ArrayLimit,
    NeverFits,
    NodesUnavailable,
    Resources,
    Pods,
    Claiming,
    NodeDown,
    Completed,
    NonZeroExit,
    Refused,
    LaunchFailed,
    Walltime,
    CpuTime,
    OutOfMemory,
    Cancelled,
    DependencyFailed,
    ElementsFailed,
    Preempted,
    Lost,
}

/// Where the job stands. Only the operator writes it.
#[serde_with::apply(
    Option => #[serde(skip_serializing_if = "Option::is_none")],
    Vec => #[serde(default, skip_serializing_if = "Vec::is_empty")],
)]
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PbsJobStatus {
    /// Generation of the spec that this status describes; -1 until the operator has seen the job.
    pub observed_generation: i64,
    /// The id that `qstat` and `qdel` know, such as `42.pbs` or, for an array, `42[].pbs`.
    pub id: Option<JobId>,
    /// `Queued`, `Held`, `Waiting`, `Running`, `Suspended` or `Exiting`; then for good
    /// `Succeeded`, `Failed` or `Cancelled`.
    pub phase: Option<Phase>,
    /// Why the job waits or why it ended, in one word.
    pub reason: Option<Reason>,
    /// Why the job waits or why it ended, in plain words.
    pub comment: Option<String>,
    /// Parts of the request that were accepted but have no effect.
    pub warnings: Vec<String>,
    /// `Reconciling` while the job waits or runs, then `Ready` if it succeeded and `Stalled` if not.
    pub conditions: Vec<Condition>,
    /// The queue that accepted the job.
    pub queue: Option<String>,
    /// Resources that the queue and the server filled in.
    #[serde(default, skip_serializing_if = "ResourceList::is_empty")]
    pub defaults: ResourceList,
    /// When the job was in its queue with its dependencies met.
    pub eligible_at: Option<Timestamp>,
    /// When the job, or an array's first element, started.
    pub started_at: Option<Timestamp>,
    /// When the job reached its final phase.
    pub finished_at: Option<Timestamp>,
    /// How many times the job, or an element of the array, has been sent to nodes.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub attempts: u32,
    /// How many attempts were ended after they had started, and queued again.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub preemptions: u32,
    /// Nodes and slots, such as `n1/0-7+n2/0-7`. The script runs on the first.
    pub exec_host: Option<String>,
    /// The exit code; 256 plus the number of a fatal signal; or, as in Torque, -10 (memory),
    /// -11 (walltime), -12 (CPU time), -4 (lost), or -1, -2, -8, -9 and -14 (could not start).
    pub exit_status: Option<i32>,
    /// What the job consumed. For an array, the elements' times added up and their highest memory.
    pub usage: Option<Usage>,
    /// Nodes where the script has run, and its output was written.
    pub output_hosts: Vec<NodeName>,
    /// The attempts that hold cores now.
    pub runs: Vec<RunStatus>,
    /// The elements of an array.
    pub array: Option<ArrayStatus>,
    /// What `qhold`, `qalter`, `qmove` and `qorder` have changed. It is kept here rather than in the
    /// spec, so that applying the manifest again undoes none of it.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub amendments: Amendments,
    /// Term of office of the operator that wrote this status.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub term: u64,
    /// The operator's signature on the spec that it admitted.
    pub seal: Option<String>,
}

#[serde_with::apply(Option => #[serde(skip_serializing_if = "Option::is_none")])]
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RunStatus {
    pub attempt: u32,
    /// The array element that this attempt runs.
    pub index: Option<u32>,
    pub started_at: Timestamp,
    /// What the attempt holds on each node.
    pub nodes: Vec<Placement>,
    /// Who cancelled the attempt, if it is being ended.
    pub cancelled: Option<String>,
    /// Why it is being ended, if it is to be queued again.
    pub requeued: Option<String>,
    /// Seconds between SIGTERM and SIGKILL for its cancellation.
    pub kill_delay: Option<u32>,
    /// Counts the times that it has been suspended, resumed or given other limits.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub course: u32,
    pub suspension: Option<Suspension>,
    /// Seconds that earlier suspensions lasted.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub paused_seconds: u64,
}

impl RunStatus {
    pub fn new(
        attempt: u32,
        index: Option<u32>,
        started_at: Timestamp,
        nodes: Vec<Placement>,
    ) -> Self {
        Self { attempt, index, started_at, nodes, ..Self::default() }
    }

    /// Its walltime so far, which stands still while it is suspended.
    pub fn elapsed(&self, now: Timestamp) -> Duration {
        let until = self.suspension.as_ref().map_or(now, |suspension| suspension.since);
        let seconds = until.duration_since(self.started_at).as_secs().max(0) as u64;
        Duration(seconds.saturating_sub(self.paused_seconds))
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Suspension {
    pub since: Timestamp,
    /// Who or what suspended it.
    pub cause: String,
    /// Whether it goes on as soon as its cores are free, or waits for `qsig -s resume`.
    pub wants_to_resume: bool,
}

#[serde_with::apply(Option => #[serde(skip_serializing_if = "Option::is_none")])]
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Amendments {
    /// The elements under each kind of hold: `user`, `operator` or `system`. A plain job is element 0.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub holds: BTreeMap<Hold, IndexSet>,
    /// Whether the spec's `hold` has been entered in `holds`.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub has_spec_hold: bool,
    /// Options that replace the spec's, until the spec is changed.
    pub options: Option<Box<JobOptions>>,
    /// The name that it was given after it had started. Its files keep the old one.
    pub shown_name: Option<String>,
    /// The job waits where the job of this number would.
    pub place: Option<u64>,
    /// The last command that must not take effect twice.
    pub last_command: Option<String>,
}

impl Amendments {
    /// The holds on one element, or on any.
    pub fn holds_on(&self, index: Option<u32>) -> HoldSet {
        let holds =
            self.holds.iter().filter(|(_, held)| index.is_none_or(|index| held.contains(index)));
        HoldSet(holds.map(|(hold, _)| *hold).collect())
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Placement {
    #[serde(flatten)]
    pub slice: Slice,
    /// Changes when the node reboots or loses its records. While it is the same, a node that
    /// knows nothing of the attempt proves that the attempt never started.
    pub incarnation: String,
}

/// Indices are lists that `qsub -t` accepts. Those in no list and in no run have succeeded.
#[serde_with::apply(IndexSet => #[serde(default, skip_serializing_if = "IndexSet::is_empty")])]
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ArrayStatus {
    /// Elements that have not started.
    pub queued: IndexSet,
    /// Elements that failed.
    pub failed: IndexSet,
    /// Elements that were cancelled.
    pub cancelled: IndexSet,
    /// Elements that have been queued again, and so add to their output files.
    pub rerun: IndexSet,
    /// How many elements succeeded.
    pub succeeded: u64,
    /// Details of the first 20 failures.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub failures: Vec<ElementFailure>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ElementFailure {
    pub index: u32,
    pub reason: Reason,
    pub comment: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_status: Option<i32>,
}
