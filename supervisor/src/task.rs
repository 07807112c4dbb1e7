//! What the node agent asks of the host, with every name already resolved.

use std::{collections::BTreeMap, path::PathBuf};

use pbs_syntax::{IndexSet, Limits, OutputFile, Stop};
use serde::{Deserialize, Serialize};

use crate::record::Header;

/// The first line on a connection to the spawner.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Request {
    /// Answered by a `RunState` line for each change, while [`Command`] lines go the other way.
    Supervise(Box<Task>),
    /// Answered by one [`ReadReply`], which is empty if `file` turns out to be `unless`.
    Read { account: Account, file: OutputFile, unless: Option<OutputFile>, offset: u64 },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Command {
    Start,
    Stop(Stop),
    /// The run is forgotten, and the supervisor takes on another.
    Next(Box<Task>),
}

#[serde_with::serde_as]
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum ReadReply {
    Bytes(#[serde_as(as = "serde_with::base64::Base64")] Vec<u8>),
    Missing,
    Failed(String),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Task {
    /// A new directory for the run's record, control socket, script and node file.
    pub directory: PathBuf,
    pub header: Header,
    pub cpus: IndexSet,
    pub numa_nodes: IndexSet,
    /// `None` on all but the run's first node.
    pub program: Option<Program>,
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

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Program {
    pub account: Account,
    pub exec: Exec,
    pub env: BTreeMap<String, String>,
    pub start_directory: PathBuf,
    pub umask: u32,
    pub stdout: OutputFile,
    pub stderr: OutputFile,
    /// Whether the files hold the output of an earlier attempt, which is kept.
    pub is_rerun: bool,
    pub node_file: PathBuf,
    pub node_file_text: String,
    pub limits: Limits,
    /// Seconds from SIGTERM to SIGKILL.
    pub kill_delay: u32,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Exec {
    Script { shell: PathBuf, text: String, args: Vec<String>, commands_dir: PathBuf },
    Command(Vec<String>),
}
