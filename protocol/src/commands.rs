//! What `qsub`, `qstat` and the other commands ask, and what they are told.

use jiff::Timestamp;
use pbs_crds::{
    JobCounts, PbsJobStatus, PbsNodeSpec, PbsNodeStatus, PbsQueueSpec, PbsServerSpec,
    PbsServerStatus, Submission,
};
use pbs_syntax::{
    HoldSet, IndexSet, JobId, JobOptions, NodeName, Refusal, Stream, TerminalRequest,
};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// A refusal is an answer. A gRPC error means that there was none, and the call may be repeated.
pub type Answer<T> = Result<T, Refusal>;
pub type Refusals = Vec<Refusal>;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Everything {}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Submit {
    /// Becomes the object's name, so repeating the call cannot make a second job.
    pub token: Uuid,
    pub options: JobOptions,
    pub args: String,
    pub warnings: Vec<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Cancel {
    /// `None` stands for every job that the caller may cancel.
    pub jobs: Option<Vec<JobId>>,
    /// Only these elements of each array.
    pub indices: Option<IndexSet>,
    /// Seconds between SIGTERM and SIGKILL, for jobs that name none themselves. An operator's beats theirs.
    #[serde(default)]
    pub kill_delay: Option<u32>,
    /// Added to the job's comment and mail.
    #[serde(default)]
    pub message: Option<String>,
    /// End the jobs now, without waiting for their nodes. For operators and managers.
    #[serde(default)]
    pub purge: bool,
}

/// One change to each of some jobs.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Control {
    /// The same on every repetition of the call, so that the change is made once.
    pub token: Uuid,
    pub jobs: Vec<JobId>,
    /// Only these elements of each array.
    pub indices: Option<IndexSet>,
    pub action: Action,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Action {
    Hold(HoldSet),
    Release(HoldSet),
    /// The options that are set replace the job's, resource by resource and variable by variable.
    /// An `array` of the form `%N` changes the slot limit. `holds` replaces the job's holds.
    Alter {
        options: Box<JobOptions>,
        holds: Option<HoldSet>,
    },
    /// `force` is the caller's word that the run is dead on any node that is down.
    Rerun {
        force: bool,
        message: Option<String>,
    },
    Signal(i32),
    Suspend,
    Resume,
    /// To this queue.
    Move(String),
    /// Trade places with this job.
    Swap(JobId),
    /// Start now, whatever the policy says; on these hosts, if any are named.
    Run {
        hosts: Vec<String>,
    },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Selector {
    /// Unfinished jobs, and those that ended in the last few minutes.
    All,
    Id(JobId),
    Queue(String),
    Object {
        namespace: String,
        name: String,
    },
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct JobQuery {
    pub selectors: Vec<Selector>,
    /// Empty for all owners.
    pub owners: Vec<String>,
    /// List each element in place of its array.
    pub elements: bool,
    /// Include the variables and arguments, which are large.
    pub full: bool,
    /// List every finished job that is still kept, not only those of the last few minutes.
    #[serde(default)]
    pub history: bool,
    /// Work out the [`Outlook`] of the jobs that wait.
    #[serde(default)]
    pub outlook: bool,
    /// Of a job that is no array, only the id, name, owner, queue, phase and usage are wanted.
    #[serde(default)]
    pub brief: bool,
}

/// A job or an array element as it stands now, which may be ahead of the API server.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct JobView {
    pub id: JobId,
    pub owner: String,
    pub created_at: Timestamp,
    /// With directives and defaults applied, and without the script.
    pub options: JobOptions,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub submission: Option<Submission>,
    pub status: PbsJobStatus,
    pub node_count: u64,
    pub cores: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session: Option<i32>,
    /// The group that limits and fair share count the job under.
    #[serde(default)]
    pub group: String,
    /// With a system hold for a dependency that is not met.
    #[serde(default)]
    pub holds: HoldSet,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub outlook: Option<Outlook>,
}

/// Where a waiting job stands with the scheduler.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Outlook {
    /// `None` if something other than time stands in its way.
    pub estimated_start: Option<Timestamp>,
    /// Whether nodes are kept for it. The time is still a guess where their jobs have no walltime.
    pub is_reserved: bool,
    /// Its place in the order of the jobs that could start, from 0.
    pub position: Option<u64>,
    /// The named parts of its priority, which add up to it.
    pub priority: Vec<(String, f64)>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ServerView {
    pub spec: PbsServerSpec,
    pub status: PbsServerStatus,
    pub jobs: JobCounts,
    /// The operator's.
    pub version: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct QueueView {
    pub name: String,
    pub spec: PbsQueueSpec,
    pub jobs: JobCounts,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NodeView {
    pub name: NodeName,
    pub spec: PbsNodeSpec,
    pub status: PbsNodeStatus,
    pub jobs: Vec<(IndexSet, JobId)>,
    /// How many of those are suspended.
    #[serde(default)]
    pub suspended_jobs: u64,
    #[serde(default)]
    pub used_memory: pbs_syntax::Size,
    #[serde(default)]
    pub used_gpus: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct OutputQuery {
    pub job: JobId,
    pub stream: Stream,
    pub offset: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TerminalCall {
    pub job: JobId,
    pub request: TerminalRequest,
}

#[serde_with::serde_as]
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct OutputChunk {
    /// Empty at the end of what has been written so far.
    #[serde_as(as = "serde_with::base64::Base64")]
    pub bytes: Vec<u8>,
    /// The mode of the plain file that it was read from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<u32>,
}
