//! What a run holds and how it ends, as the scheduler, the API and the nodes all speak of it.

use std::net::SocketAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Duration, IndexSet, NodeName, Size};

/// The cores and memory that one NUMA node offers to jobs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Domain {
    /// Slot numbers, as they appear in `exec_host`.
    pub cores: IndexSet,
    pub memory: Size,
    /// The numbers of the GPUs that are attached to it.
    #[serde(default, skip_serializing_if = "IndexSet::is_empty")]
    pub gpus: IndexSet,
}

/// What a run holds on one node.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Slice {
    pub node: NodeName,
    /// Slot numbers on that node.
    pub cores: IndexSet,
    #[serde(default, skip_serializing_if = "IndexSet::is_empty")]
    pub gpus: IndexSet,
    /// Whether a slot is a thread, numbered as the kernel does, rather than a core.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub threads: bool,
    /// Whether the node also runs pods, which must be kept off these cores.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub fenced: bool,
    /// Memory charged to each of the node's NUMA domains, in order.
    pub memory: Vec<Size>,
    /// Whether the job named this memory, and is therefore held to it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub bounded: bool,
    /// Lines in the node file.
    pub ranks: u32,
}

impl Slice {
    pub fn memory_limit(&self) -> Option<Size> {
        self.bounded.then(|| Size(self.memory.iter().map(|size| size.0).sum()))
    }
}

/// Torque's `exec_host`: `n1/0-3+n2/0,2`.
pub fn exec_host<'a>(slices: impl IntoIterator<Item = &'a Slice>) -> String {
    let hosts = slices.into_iter().map(|slice| format!("{}/{}", slice.node, slice.cores));
    hosts.collect::<Vec<_>>().join("+")
}

/// What a run has consumed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Usage {
    /// Time since the start, without the time spent suspended.
    pub walltime: Duration,
    /// CPU time of all processes.
    pub cput: Duration,
    /// Peak resident memory.
    pub mem: Size,
    /// Bytes that its processes have read, from files and pipes alike, cached or not.
    #[serde(default, skip_serializing_if = "is_nothing")]
    pub read: Size,
    /// Bytes that they have written.
    #[serde(default, skip_serializing_if = "is_nothing")]
    pub written: Size,
}

fn is_nothing(size: &Size) -> bool {
    size.0 == 0
}

impl Usage {
    /// With what the same run has used on another node. The time stays this node's.
    pub fn beside(self, other: Self) -> Self {
        let mem = Size(self.mem.0.saturating_add(other.mem.0));
        Self { walltime: self.walltime, mem, ..self.then(other) }
    }

    /// With what another run has used: another attempt, or another element of an array.
    pub fn then(self, other: Self) -> Self {
        Self {
            walltime: self.walltime.saturating_add(other.walltime),
            cput: self.cput.saturating_add(other.cput),
            mem: self.mem.max(other.mem),
            read: Size(self.read.0.saturating_add(other.read.0)),
            written: Size(self.written.0.saturating_add(other.written.0)),
        }
    }
}

/// Why a run is over on a node.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    /// The script or command ended by itself.
    Exited,
    Walltime,
    CpuTime,
    Memory,
    /// Someone cancelled or deleted the job.
    Cancelled,
    /// The run gives way to a pod or another job, or someone asked for a rerun.
    Preempted,
    /// The job cannot start as it is written, so another attempt would fail too.
    LaunchFailed,
    /// Nothing of the job ran on this node.
    NotStarted,
    /// The job may have run, and its result is unknown.
    Lost,
}

/// An order to end a run.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stop {
    pub cause: Cause,
    /// Goes to the job's comment and its standard error.
    pub message: String,
    /// Seconds between SIGTERM and SIGKILL, instead of the run's own. A suspended run gets none,
    /// since its cores may be another's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kill_delay: Option<u32>,
}

impl Stop {
    pub fn new(cause: Cause, message: impl Into<String>) -> Self {
        Self { cause, message: message.into(), kill_delay: None }
    }
}

/// What has changed for a run since its launch. A node follows the highest number that it is told.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Course {
    pub number: u32,
    /// Its processes are stopped, its walltime stands still, and its cores may go to others.
    pub is_suspended: bool,
    /// The limits as they are now.
    pub walltime: Option<Duration>,
    pub cpu_time: Option<Duration>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    pub cause: Cause,
    /// As in Torque: the exit code, 256 plus a signal, or a negative code of the batch system.
    pub exit_status: Option<i32>,
    pub message: String,
    pub usage: Usage,
    /// Seconds since the epoch; the report may arrive much later.
    pub ended_at: Option<i64>,
    /// Set for a failure that the job's user cannot have brought about.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_nodes_fault: bool,
    /// For a run that is lost: whether it is certain that its script did not run to its end.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_cut_short: bool,
}

impl Outcome {
    /// Torque's status for a start that failed before the output files existed.
    pub const BAD_START: i32 = -1;
    pub const BAD_DIRECTORY: i32 = -2;
    pub const BAD_COMMAND: i32 = -8;
    pub const BAD_OUTPUT: i32 = -9;
    pub const BAD_PROLOGUE: i32 = -14;
    /// Torque's status for a failure after the output files existed. It replaces a script's 0.
    pub const BAD_STAGE_OUT: i32 = -2;

    /// Adds something that the job's owner should know, and that changes nothing of the result.
    pub fn add_note(&mut self, note: &str) {
        self.message.extend([if self.message.is_empty() { "" } else { "; " }, note]);
    }

    /// An outcome with the exit status that Torque gives its cause.
    pub fn new(cause: Cause, message: impl Into<String>) -> Self {
        let exit_status = match cause {
            Cause::Exited | Cause::Cancelled | Cause::Preempted | Cause::NotStarted => None,
            Cause::LaunchFailed => Some(Self::BAD_START),
            Cause::Lost => Some(-4),
            Cause::Memory => Some(-10),
            Cause::Walltime => Some(-11),
            Cause::CpuTime => Some(-12),
        };
        Self {
            cause,
            exit_status,
            message: crate::abridged(&message.into()),
            usage: Usage::default(),
            ended_at: None,
            is_nodes_fault: false,
            is_cut_short: false,
        }
    }
}

/// Where a run stands on one node.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum RunState {
    Preparing,
    /// The node holds the run's share, and waits for the order to start or to let go.
    /// `address` is where it takes the job's tasks.
    Prepared {
        address: SocketAddr,
    },
    Running {
        address: SocketAddr,
        session: i32,
        usage: Usage,
        /// The number of the last [`Course`] that the node has carried out.
        #[serde(default)]
        course: u32,
        /// Whether that course has all its processes on the node stopped.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_suspended: bool,
    },
    /// No process of the run remains on the node.
    Ended(Outcome),
}

/// One exchange with an interactive job's terminal. Offsets count bytes from its start.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct TerminalRequest {
    pub rows: u16,
    pub columns: u16,
    pub input_offset: u64,
    pub input: Vec<u8>,
    /// If set, waits a while for output from here on, and confirms what came before.
    pub output_offset: Option<u64>,
}
