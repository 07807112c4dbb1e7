//! A supervisor's line to the node agent, which may go away and come back at any time.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Write},
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd},
        unix::net::{UnixListener, UnixStream},
    },
    path::{Path, PathBuf},
    time::Duration,
};

use pbs_syntax::RunState;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::Serialize;

use crate::{Command, at};

/// An agent that is paused must not keep a supervisor from enforcing limits.
const PATIENCE: Option<Duration> = Some(Duration::from_millis(500));

/// A message as it goes over a socket or into a record.
pub fn line(message: &impl Serialize) -> Vec<u8> {
    let mut bytes =
        serde_json::to_vec(message).expect("messages have only text keys and UTF-8 paths");
    bytes.push(b'\n');
    bytes
}

pub const CONTROL: &str = "control";

pub fn socket_in(directory: &Path) -> io::Result<(File, PathBuf)> {
    socket_named(directory, CONTROL)
}

/// The path of a socket in `directory`, valid while the file returned stays open.
/// It goes through `/proc` because socket paths are limited to 107 bytes.
pub fn socket_named(directory: &Path, name: &str) -> io::Result<(File, PathBuf)> {
    let handle = at(directory, File::open(directory))?;
    let path = format!("/proc/self/fd/{}/{name}", handle.as_raw_fd());
    Ok((handle, path.into()))
}

pub(crate) struct Link {
    listener: UnixListener,
    agent: Option<BufReader<UnixStream>>,
    /// What an agent is told when it connects.
    state: RunState,
}

impl Link {
    pub fn open(directory: &Path, agent: UnixStream) -> io::Result<Self> {
        let (_handle, path) = socket_in(directory)?;
        let listener = at(directory, UnixListener::bind(path))?;
        Ok(Self { listener, agent: Some(impatient(agent)?), state: RunState::Preparing })
    }

    pub fn is_connected(&self) -> bool {
        self.agent.is_some()
    }

    pub fn into_agent(self) -> Option<UnixStream> {
        self.agent.map(BufReader::into_inner)
    }

    /// Returns whether an agent was there to be told.
    pub fn publish(&mut self, state: RunState) -> bool {
        self.state = state;
        self.agent.take_if(|agent| agent.get_mut().write_all(&line(&self.state)).is_err());
        self.is_connected()
    }

    /// Waits for a command, for one of `others` to turn readable, or for the time to pass.
    pub fn wait(&mut self, others: &[BorrowedFd], timeout: Option<Duration>) -> Option<Command> {
        if self.agent.as_ref().is_none_or(|agent| agent.buffer().is_empty()) {
            let agent = self.agent.as_ref().map(|agent| agent.get_ref().as_fd());
            let watched = [Some(self.listener.as_fd()), agent]
                .into_iter()
                .flatten()
                .chain(others.iter().copied());
            let mut fds: Vec<_> =
                watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
            poll(&mut fds, timeout.and_then(|timeout| Timespec::try_from(timeout).ok()).as_ref())
                .ok()?;
            let is_ready = |position: usize| !fds[position].revents().is_empty();
            if !(agent.is_some() && is_ready(1)) {
                if is_ready(0) {
                    self.agent =
                        self.listener.accept().and_then(|(agent, _)| impatient(agent)).ok();
                    self.publish(self.state.clone());
                }
                return None;
            }
        }
        let mut text = String::new();
        if !matches!(self.agent.as_mut()?.read_line(&mut text), Ok(1..)) {
            self.agent = None;
        }
        serde_json::from_str(&text).ok()
    }
}

fn impatient(stream: UnixStream) -> io::Result<BufReader<UnixStream>> {
    stream.set_read_timeout(PATIENCE)?;
    stream.set_write_timeout(PATIENCE)?;
    Ok(BufReader::new(stream))
}
