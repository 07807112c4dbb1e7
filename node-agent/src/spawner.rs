//! Getting a supervisor: one that has just finished a run, or a new one from the spawner.

use std::{
    collections::BTreeMap,
    io,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use pbs_supervisor::{CONTROL, Command, Request, Task, line, socket_in, socket_named};
use tokio::{io::AsyncWriteExt, net::UnixStream, process::Child, sync::Mutex};

use crate::{Settings, install::PROGRAM};

/// How long a supervisor is kept for another run.
const LINGER: Duration = Duration::from_secs(1);

pub struct Spawner {
    directory: PathBuf,
    idle: Mutex<BTreeMap<Instant, UnixStream>>,
}

/// Connects to a socket in `directory`.
pub async fn connect_to(directory: &Path, name: &str) -> io::Result<UnixStream> {
    let (_handle, socket) = socket_named(directory, name)?;
    UnixStream::connect(socket).await
}

impl Spawner {
    pub fn new(directory: PathBuf) -> Self {
        Self { directory, idle: Mutex::default() }
    }

    pub fn start(&self, settings: &Settings) -> io::Result<Child> {
        let (_handle, socket) = socket_in(&self.directory)?;
        // Whoever can connect can run anything as anyone.
        let listener = crate::socket::bind_with_mode(&socket, 0o600)?;
        let mut command = std::process::Command::new(settings.commands_dir().join(PROGRAM));
        command
            .arg("supervisor")
            .args(settings.is_pod().then(|| settings.places.keeper()))
            .env_clear()
            .stdin(OwnedFd::from(listener));
        pbs_supervisor::die_with_parent(&mut command);
        tokio::process::Command::from(command).spawn()
    }

    pub async fn ask(&self, request: &Request) -> io::Result<UnixStream> {
        let mut connection = connect_to(&self.directory, CONTROL).await?;
        connection.write_all(&line(request)).await?;
        Ok(connection)
    }

    pub async fn supervise(&self, task: Box<Task>) -> io::Result<UnixStream> {
        let idle = self.idle.lock().await.pop_last();
        if let Some((_, mut supervisor)) = idle
            && supervisor.write_all(&line(&Command::Next(task.clone()))).await.is_ok()
        {
            return Ok(supervisor);
        }
        self.ask(&Request::Supervise(task)).await
    }

    /// Keeps a supervisor for a moment. It exits when its connection is dropped.
    pub async fn offer(&self, supervisor: UnixStream) {
        let since = Instant::now();
        self.idle.lock().await.insert(since, supervisor);
        tokio::time::sleep(LINGER).await;
        self.idle.lock().await.remove(&since);
    }
}
