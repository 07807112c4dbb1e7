//! What `qsub`, `qstat` and the other commands ask, and what they are told.

use jiff::Timestamp;
use pbs_crds::{JobCounts, PbsJobStatus, PbsNodeSpec, PbsNodeStatus, PbsQueueSpec, Submission};
use pbs_syntax::{IndexSet, JobId, JobOptions, NodeName, Refusal, Stream, TerminalRequest};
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

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Cancel {
    /// `None` stands for every job that the caller may cancel.
    pub jobs: Option<Vec<JobId>>,
    /// Only these elements of each array.
    pub indices: Option<IndexSet>,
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
}

/// A job or an array element as it stands now, which may be ahead of the API server.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct JobView {
    pub id: JobId,
    pub owner: String,
    pub created_at: Timestamp,
    /// With directives and defaults applied, and without the script.
    pub options: JobOptions,
    pub submission: Option<Submission>,
    pub status: PbsJobStatus,
    pub node_count: u64,
    pub cores: u64,
    pub session: Option<i32>,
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
}
