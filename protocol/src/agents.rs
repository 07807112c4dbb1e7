//! The stream between the operator and a node agent.
//!
//! It opens with [`Order::Welcome`], which the agent answers with [`Report::Hello`].

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use pbs_crds::{HealthChecks, NodeFacts};
use pbs_syntax::{
    Course, IndexSet, JobId, JobOptions, Limits, NodeName, RunId, RunState, Size, Slice, Stop,
    Stream, TerminalRequest,
};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::OutputChunk;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Order {
    /// An agent obeys no operator with a lower term than one it has obeyed, nor another `leader` of
    /// the same term, nor one that found a lower mark in the ledger than the agent has been told of.
    /// It answers those with [`Report::Ahead`].
    Welcome {
        term: u64,
        leader: Uuid,
        node: NodeName,
        #[serde(default)]
        opening_mark: u64,
    },
    /// The ledger has got this far.
    Remember(Milestone),
    /// What all the node's jobs together may use.
    LimitMemory(Size),
    /// Take a share of the node for a run. Sent once, after the run is in the job's status.
    Prepare(Box<Launch>),
    /// Start the script; every node of the run has prepared. May be repeated.
    /// It goes to each of them, with the addresses at which they all take tasks.
    Start(RunId, Arc<Vec<(NodeName, SocketAddr)>>),
    /// End the run. May be repeated.
    Stop(RunId, Stop),
    /// Carry on differently. May be repeated. A node that would resume a run on cores that
    /// another has leaves the order undone until they are free.
    Steer(RunId, Course),
    /// Send the run's processes a signal. Sent once.
    Signal(RunId, i32),
    /// The run's result is in the API server, so the node may drop it.
    Forget(RunId),
    /// Keep this among the node's accounting records until the database has it.
    Keep(crate::Sealed),
    /// The job is gone, and so may be the output that the node kept for it.
    DiscardOutput(Uuid),
    /// What to check, and the scratch directory if it is not the default.
    Examine(HealthChecks, Option<String>),
    Ask {
        ticket: u64,
        question: Box<Question>,
    },
}

/// A state of the ledger. Nodes remember the last, which shows when the store has been put back.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Milestone {
    pub term: u64,
    /// Counts up shortly after any job has changed.
    pub mark: u64,
    /// No job has this number or a higher one.
    pub next_number: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Question {
    /// Done as the job's user.
    File {
        job: JobContext,
        file: JobFile,
        operation: FileOperation,
    },
    Terminal {
        run: RunId,
        request: TerminalRequest,
    },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum JobFile {
    Output(Stream),
    /// The same, long after the job. It replaces no file.
    LateOutput(Stream),
    /// Output that waits to be delivered.
    Spool(Stream),
    /// A path as the job names it, from the user's home.
    Staged(String),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum FileOperation {
    Read {
        offset: u64,
    },
    Write {
        chunk: OutputChunk,
        is_first: bool,
        /// Set for output that is appended, where starting again would double it.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        origin: Option<ChunkOrigin>,
    },
    /// Makes what was written durable, and puts it in its place.
    Finish {
        /// The original's, which only a staged file takes on.
        mode: Option<u32>,
    },
    Remove,
}

/// Which attempt's spooled output a chunk is of, and where in that it starts.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct ChunkOrigin {
    pub attempt: u32,
    pub offset: u64,
}

/// A node's request to have a run's files copied. The answer says what could not be.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Transfer {
    pub run: RunId,
    pub stage: Stage,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Stage {
    In,
    /// Standard output and error.
    Output,
    /// The files that the job stages out.
    Files,
    /// Output that could not be delivered when this element ended. The attempt does not matter.
    Late {
        index: Option<u32>,
    },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Report {
    Hello(Hello),
    /// The node knows of a later state than the operator does.
    Ahead(Milestone),
    Run(RunId, RunState),
    Host(HostReport),
    Readings(crate::Readings),
    /// `None` if the node has no such file.
    Answer {
        ticket: u64,
        reply: Result<Option<OutputChunk>, String>,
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
    pub host: HostReport,
}

/// How the node is, and how it keeps pods and jobs apart.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct HostReport {
    /// What a health check has found wrong.
    pub trouble: Option<String>,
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
    pub submit_host: Option<NodeName>,
    pub umask: u32,
    /// Whether an earlier attempt has written output, which is kept.
    pub is_rerun: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Launch {
    pub run: RunId,
    pub job: JobContext,
    pub slice: Slice,
    /// The node's place among the run's. The script runs on the first.
    pub position: usize,
    /// Unless empty, the user must be in one of these groups.
    pub acl_groups: Vec<String>,
    /// What the job's tasks prove themselves with.
    pub secret: String,
    pub terms: Arc<RunTerms>,
    pub setup: NodeSetup,
    /// To be handed back with the outcome, if there is an accounting database.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ticket: Option<crate::Sealed>,
}

/// What is the same on all the nodes of a run.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RunTerms {
    pub slices: Vec<Slice>,
    pub limits: Limits,
    pub kill_delay: u32,
    /// What the run may use on each node where it named no memory. None of it is reserved.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory_cap: Option<Size>,
    /// Cores and `OMP_NUM_THREADS` of the request's first chunk.
    pub cores_per_node: u32,
    pub threads: Option<u32>,
}

/// What the server and the node's template say about running a job there.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NodeSetup {
    /// Where the run's other nodes reach this one.
    pub address: IpAddr,
    pub gpu_devices: Vec<String>,
    pub scratch_dir: Option<String>,
    pub script_dir: Option<String>,
    pub script_timeout: Option<u32>,
    pub shared_paths: Vec<String>,
}
