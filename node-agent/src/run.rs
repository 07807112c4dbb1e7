//! The agent's side of one run: it relays between the operator and the run's supervisor.

use std::{io, sync::Arc, time::Duration};

use pbs_protocol::Launch;
use pbs_supervisor::{Command, close_abandoned, line};
use pbs_syntax::{Cause, Outcome, RunId, RunState};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
    sync::{mpsc, watch},
};

use crate::{
    host::{Host, decline},
    spawner::connect,
};

const RETRY: Duration = Duration::from_secs(1);

pub struct Relay {
    pub id: RunId,
    pub host: Arc<Host>,
    /// The latest command for the supervisor. It closes when the run may be forgotten.
    pub command: watch::Receiver<Option<Command>>,
    pub states: mpsc::UnboundedSender<(RunId, RunState)>,
    /// False until a command has gone out, unless the run is an earlier agent's.
    pub may_have_started: bool,
    /// Whether the supervisor is this agent's own, and has got as far as taking commands.
    pub is_reusable: bool,
}

impl Relay {
    /// Follows the run to its end. Without a `launch`, an earlier agent has started it.
    pub async fn follow(mut self, launch: Option<Launch>) {
        let mut supervisor = None;
        let outcome = self.outcome(launch, &mut supervisor).await;
        self.host.neighbours().remove(self.id);
        let _ = self.states.send((self.id, RunState::Ended(outcome)));
        while self.command.changed().await.is_ok() {}
        let _ = std::fs::remove_dir_all(self.host.spool.run_directory(self.id));
        if let Some(supervisor) = supervisor.filter(|_| self.is_reusable) {
            self.host.spawner.offer(supervisor).await;
        }
    }

    async fn outcome(
        &mut self,
        launch: Option<Launch>,
        supervisor: &mut Option<UnixStream>,
    ) -> Outcome {
        if let Some(launch) = launch {
            match self.spawn(launch).await {
                Ok(connection) => *supervisor = Some(connection),
                Err(outcome) => return outcome,
            }
        }
        loop {
            if let Some(connection) = supervisor
                && let Some(outcome) = self.relay(connection).await
            {
                return outcome;
            }
            self.is_reusable = false;
            let (directory, host) = (self.host.spool.run_directory(self.id), self.host.clone());
            let error = match connect(&directory).await {
                Ok(connection) => {
                    *supervisor = Some(connection);
                    continue;
                }
                // Only these two prove that the supervisor is gone.
                Err(error)
                    if matches!(
                        error.kind(),
                        io::ErrorKind::ConnectionRefused | io::ErrorKind::NotFound
                    ) =>
                {
                    let closing = tokio::task::spawn_blocking(move || {
                        close_abandoned(&directory, &host.spool.incarnation)
                    });
                    match closing.await.map_err(io::Error::other).flatten() {
                        Ok(Some(outcome)) => return outcome,
                        Ok(None) if self.may_have_started => {
                            return Outcome::new(Cause::Lost, "its record on the node is gone");
                        }
                        Ok(None) => return decline("its supervisor could not be started"),
                        Err(error) => error,
                    }
                }
                Err(error) => error,
            };
            tracing::warn!(run = %self.id, %error, "cannot reach the supervisor");
            *supervisor = None;
            tokio::time::sleep(RETRY).await;
        }
    }

    async fn spawn(&mut self, launch: Launch) -> Result<UnixStream, Outcome> {
        let task = tokio::select! {
            task = self.host.task(launch) => task?,
            _ = self.command.wait_for(|command| matches!(command, Some(Command::Stop(_)))) => {
                return Err(Outcome::new(Cause::NotStarted, ""));
            }
        };
        self.host.spawner.supervise(Box::new(task)).await.map_err(decline)
    }

    /// Returns the outcome, or `None` if the connection ends first.
    async fn relay(&mut self, connection: &mut UnixStream) -> Option<Outcome> {
        let (reader, mut writer) = connection.split();
        let mut lines = BufReader::new(reader).lines();
        // A supervisor speaks first, and commands are safe to repeat.
        let mut has_spoken = false;
        self.command.mark_changed();
        loop {
            tokio::select! {
                text = lines.next_line() => match serde_json::from_str(&text.ok()??).ok()? {
                    RunState::Ended(outcome) => {
                        self.is_reusable &= has_spoken;
                        return Some(outcome);
                    }
                    state => has_spoken = self.states.send((self.id, state)).is_ok(),
                },
                Ok(()) = self.command.changed(), if has_spoken => {
                    let command = self.command.borrow_and_update().clone();
                    if let Some(command) = command {
                        self.may_have_started = true;
                        // If it fails, what the supervisor said last is still to be read.
                        let _ = writer.write_all(&line(&command)).await;
                    }
                }
            }
        }
    }
}
