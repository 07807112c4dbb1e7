//! Starting a task, from inside a job.

use std::{
    env, fs,
    io::{self, BufReader, Write},
    net::TcpStream,
    path::PathBuf,
    thread,
};

use pbs_syntax::NodeName;

use super::{ADDRESS_VARIABLE, Frame, PEERS_FILE, Peers, SECRET_VARIABLE, Spawn, proof, pump};
use crate::at;

/// The job that this process is part of.
pub struct Allocation {
    /// The lines of the node file.
    pub slots: Vec<NodeName>,
    peers: Peers,
    secret: String,
}

impl Allocation {
    pub fn own() -> io::Result<Self> {
        let variable =
            |name| env::var(name).map_err(|_| io::Error::other("not executing under PBS"));
        let (secret, node_file) =
            (variable(SECRET_VARIABLE)?, PathBuf::from(variable("PBS_NODEFILE")?));
        // Scripts often point PBS_NODEFILE at a copy of their own, so the job's is found by this name.
        let node_file = env::var_os("PBS_TASK_NODEFILE").map_or(node_file, PathBuf::from);
        let slots: Vec<NodeName> =
            at(&node_file, fs::read_to_string(&node_file))?.lines().map(Into::into).collect();
        let peers = match fs::read(node_file.with_file_name(PEERS_FILE)) {
            Ok(bytes) => serde_json::from_slice(&bytes)?,
            Err(_) => {
                let address = variable(ADDRESS_VARIABLE)?.parse().map_err(io::Error::other)?;
                slots.first().map(|node| (node.clone(), address)).into_iter().collect()
            }
        };
        Ok(Self { slots, peers, secret })
    }

    /// The job's node that goes by this name or address.
    pub fn find(&self, host: &str) -> Option<&NodeName> {
        let is_called = |node: &NodeName| {
            node.answers_to(host) || NodeName::from(host).answers_to(node.as_str())
        };
        self.peers
            .iter()
            .find(|(node, address)| is_called(node) || address.ip().to_string() == host)
            .map(|(node, _)| node)
    }

    /// Runs a task with this process's output, and its input if asked. Returns its exit code.
    pub fn run(&self, node: &NodeName, task: &Spawn, with_input: bool) -> io::Result<u8> {
        let (_, address) =
            self.peers.iter().find(|(name, _)| name == node).ok_or(io::ErrorKind::NotFound)?;
        let mut stream = TcpStream::connect(address)?;
        stream.set_nodelay(true)?;
        let challenge = Frame::Challenge.expect(&mut stream)?;
        Frame::Proof.send(&mut stream, &proof(&self.secret, *address, &challenge))?;
        Frame::Spawn.send(&mut stream, &serde_json::to_vec(task)?)?;
        if with_input {
            let mut stream = stream.try_clone()?;
            thread::spawn(move || {
                let _ = pump(io::stdin(), |bytes| Frame::Input.send(&mut stream, bytes));
                Frame::Input.send(&mut stream, &[])
            });
        } else {
            Frame::Input.send(&mut stream, &[])?;
        }

        let (mut stream, mut payload) = (BufReader::new(stream), Vec::new());
        loop {
            let ended = |_| {
                io::Error::other(
                    "the connection ended before the task did; the job is ending, or the secret is not its own",
                )
            };
            match Frame::receive(&mut stream, &mut payload).map_err(ended)? {
                Frame::Output => {
                    let mut stdout = io::stdout().lock();
                    stdout.write_all(&payload).and_then(|()| stdout.flush())?;
                }
                Frame::Error => io::stderr().write_all(&payload)?,
                _ => return Ok(payload.first().copied().unwrap_or(255)),
            }
        }
    }
}
