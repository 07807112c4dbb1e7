//! Tasks: programs that a job starts on its own nodes, as `pbsdsh` and MPI launchers do.
//!
//! A task's stream goes straight to the supervisor on its node, so no agent or operator is in its
//! way. The caller proves that it knows the job's secret, which only the job's user can read.

pub mod client;
pub(crate) mod door;
pub(crate) mod server;

use std::{
    collections::BTreeMap,
    io::{self, Read, Write},
    net::SocketAddr,
    path::{Path, PathBuf},
};

use pbs_syntax::NodeName;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub const SECRET_VARIABLE: &str = "PBS_JOBCOOKIE";
/// Where this node's supervisor listens.
pub const ADDRESS_VARIABLE: &str = "PBS_TASK_ADDRESS";
/// Beside the node file of a job of several nodes: where each of their supervisors listens.
pub(crate) const PEERS_FILE: &str = "peers";
const LARGEST_FRAME: usize = 4 << 20;
const CHUNK: usize = 128 << 10;

pub type Peers = Vec<(NodeName, SocketAddr)>;

/// The file of these nodes' [`Peers`] as it is until their addresses are known: blanks that take the room.
pub fn blank_peers<'a>(
    directory: &Path,
    nodes: impl Iterator<Item = &'a NodeName>,
) -> (PathBuf, String) {
    const LONGEST_ADDRESS_AND_PUNCTUATION: usize = 72;
    let length = nodes.map(|node| node.as_str().len() + LONGEST_ADDRESS_AND_PUNCTUATION).sum();
    (directory.join(PEERS_FILE), " ".repeat(length))
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Spawn {
    /// A program and its arguments.
    pub words: Vec<String>,
    /// Laid over the job's environment, except for what describes the node.
    pub env: BTreeMap<String, String>,
    /// Where to start, if it exists there. Otherwise the task starts where the script did.
    pub directory: Option<PathBuf>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Frame {
    Challenge,
    Proof,
    Spawn,
    /// Empty at the end of the input.
    Input,
    Output,
    Error,
    Exit,
}

impl Frame {
    fn send(self, stream: &mut impl Write, payload: &[u8]) -> io::Result<()> {
        stream.write_all(
            &[&[self as u8][..], &(payload.len() as u32).to_be_bytes(), payload].concat(),
        )
    }

    fn receive(stream: &mut impl Read, payload: &mut Vec<u8>) -> io::Result<Self> {
        let mut header = [0; 5];
        stream.read_exact(&mut header)?;
        let [kind, length @ ..] = header;
        let kinds = [
            Self::Challenge,
            Self::Proof,
            Self::Spawn,
            Self::Input,
            Self::Output,
            Self::Error,
            Self::Exit,
        ];
        let length = u32::from_be_bytes(length) as usize;
        let kind = kinds
            .get(usize::from(kind))
            .filter(|_| length <= LARGEST_FRAME)
            .ok_or(io::ErrorKind::InvalidData)?;
        payload.resize(length, 0);
        stream.read_exact(payload).map(|()| *kind)
    }

    fn expect(self, stream: &mut impl Read) -> io::Result<Vec<u8>> {
        let mut payload = Vec::new();
        if Self::receive(stream, &mut payload)? == self {
            Ok(payload)
        } else {
            Err(io::ErrorKind::InvalidData.into())
        }
    }
}

/// Passes on all that `source` gives, a chunk at a time.
fn pump(mut source: impl Read, mut send: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
    let mut chunk = vec![0; CHUNK];
    loop {
        match source.read(&mut chunk)? {
            0 => return Ok(()),
            length => send(&chunk[..length])?,
        }
    }
}

/// Good only at the address that was dialled, so whoever takes over a port cannot pass it on.
fn proof(secret: &str, address: SocketAddr, challenge: &[u8]) -> Vec<u8> {
    Sha256::new()
        .chain_update(format!("{address}\n"))
        .chain_update(challenge)
        .chain_update(secret)
        .finalize()
        .to_vec()
}
