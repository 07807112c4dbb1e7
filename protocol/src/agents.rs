//! The stream between the operator and a node agent.
//!
//! It opens with [`Order::Welcome`], which the agent answers with [`Report::Hello`].

use std::{collections::BTreeMap, sync::Arc};

use pbs_crds::NodeFacts;
use pbs_syntax::{
    IndexSet, JobId, JobOptions, Limits, NodeName, RunId, RunState, Size, Slice, Stop, Stream,
};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::OutputChunk;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Order {
    /// An agent obeys no operator with a lower term than one it has obeyed, nor another
    /// `leader` of the same term, which means that the ledger has gone back.
    Welcome {
        term: u64,
        leader: Uuid,
        node: NodeName,
    },
    /// What all the node's jobs together may use.
    LimitMemory(Size),
    /// Take a share of the node for a run. Sent once, after the run is in the job's status.
    Prepare(Box<Launch>),
    /// Start the script; every node of the run has prepared. May be repeated.
    Start(RunId),
    /// End the run. May be repeated.
    Stop(RunId, Stop),
    /// The run's result is in the API server, so the node may drop it.
    Forget(RunId),
    /// The job is gone, and so may be the output that the node kept for it.
    DiscardOutput(Uuid),
    ReadOutput {
        ticket: u64,
        job: Box<JobContext>,
        stream: Stream,
        offset: u64,
    },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Report {
    Hello(Hello),
    Run(RunId, RunState),
    Pods(PodReport),
    /// `None` if the node has no such file.
    Output {
        ticket: u64,
        chunk: Result<Option<OutputChunk>, String>,
    },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Hello {
    pub incarnation: String,
    pub facts: NodeFacts,
    /// Every run that the node holds or has a result for.
    pub runs: Vec<KnownRun>,
    /// Jobs whose output the node keeps.
    pub outputs: Vec<Uuid>,
    pub pods: PodReport,
}

/// How the node keeps pods and jobs apart.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct PodReport {
    pub fence: Option<FenceState>,
    /// Under the static CPU manager, the CPUs that each pod has to itself, by its UID.
    pub grants: Option<BTreeMap<String, IndexSet>>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum FenceState {
    Partition,
    NarrowedPods,
    StaticCpuManager,
    Open(String),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct KnownRun {
    pub id: RunId,
    /// `None` if a crash left the run's record empty.
    pub slice: Option<Slice>,
    pub state: RunState,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum RunAs {
    /// `uid` is the one on the submit host, if the job came from one.
    User {
        name: String,
        uid: Option<u32>,
        may_be_system: bool,
    },
    Guest(Guest),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Guest {
    pub uid: u32,
    /// Names the guest's home directory.
    pub key: String,
}

/// Enough of a job to work out its account, its environment and its output files.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct JobContext {
    pub uid: Uuid,
    pub id: JobId,
    pub run_as: RunAs,
    /// With directives and defaults applied.
    pub options: Arc<JobOptions>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Launch {
    pub run: RunId,
    pub job: JobContext,
    pub slice: Slice,
    /// Unless empty, the user must be in one of these groups.
    pub acl_groups: Vec<String>,
    /// Only for the run's first node; the others just hold their share.
    pub script: Option<ScriptLaunch>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ScriptLaunch {
    /// Each of the run's nodes with its number of lines in the node file.
    pub ranks: Vec<(NodeName, u32)>,
    pub limits: Limits,
    pub kill_delay: u32,
    pub umask: u32,
    pub is_rerun: bool,
    /// Cores and `OMP_NUM_THREADS` of the request's first chunk.
    pub cores_per_node: u32,
    pub threads: Option<u32>,
    /// Whether to start without waiting for [`Order::Start`], as there is no other node.
    pub alone: bool,
}
