//! What the node agent asks of the host, with every name already resolved.

use std::{collections::BTreeMap, ffi::OsStr, net::IpAddr, os::unix::ffi::OsStrExt, path::PathBuf};

use pbs_syntax::{Course, IndexSet, Limits, OutputFile, Size, Stop};
use serde::{Deserialize, Serialize};
use serde_with::{base64::Base64, serde_as};

use crate::{Hooks, record::Header, tasks::Peers};

/// The first line on a connection to the spawner.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Request {
    /// Answered by a `RunState` line for each change, while [`Command`] lines go the other way.
    Supervise(Box<Task>),
    /// Answered by one [`FileReply`].
    File(Box<FileRequest>),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Command {
    /// With the supervisors of all the run's nodes, if there are several.
    Start(Peers),
    Stop(Stop),
    Steer(Course),
    /// The one command that is not safe to repeat.
    Signal(i32),
    /// The run is forgotten, and the supervisor takes on another.
    Next(Box<Task>),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FileRequest {
    pub account: Account,
    pub umask: u32,
    pub file: OutputFile,
    /// If `file` is the job's standard error: its standard output, which may turn out to be the same.
    pub output_file: Option<OutputFile>,
    /// If set, this is appended to the file's name, as is `.part` until [`FileAction::Place`].
    pub aside: Option<String>,
    pub action: FileAction,
}

#[serde_as]
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum FileAction {
    Read {
        offset: u64,
    },
    Append {
        #[serde_as(as = "Base64")]
        bytes: Vec<u8>,
        truncate: bool,
    },
    /// Appends only what `bookmark`, a file of the agent's, does not show to have arrived.
    AppendOnce {
        #[serde_as(as = "Base64")]
        bytes: Vec<u8>,
        /// Where `bytes` start in their source.
        offset: u64,
        bookmark: PathBuf,
    },
    /// Adds to a file that only the user can open until [`FileAction::Rename`].
    Draft {
        #[serde_as(as = "Base64")]
        bytes: Vec<u8>,
        is_first: bool,
    },
    Sync,
    /// Gives a file that was written aside its proper name, unless another has that.
    Place,
    Rename {
        to: PathBuf,
        mode: Option<u32>,
    },
    Remove,
}

#[serde_as]
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum FileReply {
    Bytes(#[serde_as(as = "Base64")] Vec<u8>),
    /// Part of a plain file.
    Part {
        #[serde_as(as = "Base64")]
        bytes: Vec<u8>,
        mode: u32,
    },
    Missing,
    Failed(String),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Task {
    /// A new directory for the run's record, sockets, script and node file.
    pub directory: PathBuf,
    /// Where the job's output is, if it stays in the node's state directory.
    pub kept_output: PathBuf,
    pub header: Header,
    pub cpus: IndexSet,
    pub numa_nodes: IndexSet,
    /// What the job named, or else its share of its queue's maximum.
    pub memory_limit: Option<Size>,
    /// Threads count too.
    pub most_processes: u64,
    /// The device files of the GPUs that are not the run's.
    pub denied_devices: Vec<PathBuf>,
    /// Where to listen for the job's tasks.
    pub address: IpAddr,
    pub program: Program,
    pub hooks: Hooks,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: PathBuf,
    pub shell: PathBuf,
}

#[serde_as]
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Program {
    pub account: Account,
    /// `None` on all but the run's first node, where only tasks run.
    pub exec: Option<Exec>,
    pub env: BTreeMap<String, String>,
    /// The true values of those in `env` that are not text.
    #[serde_as(as = "BTreeMap<_, Base64>")]
    pub binary_env: BTreeMap<String, Vec<u8>>,
    pub start_directory: PathBuf,
    pub umask: u32,
    /// Standard output and error, where the script runs and is not interactive.
    pub streams: Option<[Destination; 2]>,
    /// Whether the files hold the output of an earlier attempt, which is kept.
    pub is_rerun: bool,
    /// The node file and the GPU file, with their texts.
    pub files: Vec<(PathBuf, String)>,
    pub limits: Limits,
    /// Seconds from SIGTERM to SIGKILL.
    pub kill_delay: u32,
}

impl Program {
    pub(crate) fn is_interactive(&self) -> bool {
        matches!(self.exec, Some(Exec::Interactive { .. }))
    }

    pub(crate) fn variables(&self) -> impl Iterator<Item = (&str, &OsStr)> {
        self.env.iter().map(|(name, text)| {
            let bytes = self.binary_env.get(name).map_or(text.as_bytes(), Vec::as_slice);
            (name.as_str(), OsStr::from_bytes(bytes))
        })
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Destination {
    pub file: OutputFile,
    /// If the job came from another host: the file to use instead, and the paths under which there
    /// is no need to.
    pub spool: Option<(PathBuf, Vec<PathBuf>)>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Exec {
    Script {
        shell: PathBuf,
        text: String,
        args: Vec<String>,
        commands_dir: PathBuf,
    },
    Command(Vec<String>),
    /// A login shell on a terminal, or a command line for one.
    Interactive {
        shell: PathBuf,
        command: Option<String>,
        commands_dir: PathBuf,
    },
}
