//! The agent's side of one run: it relays between the operator and the run's supervisor.

use std::{fs, io, sync::Arc, time::Duration};

use pbs_protocol::{Launch, Stage, Transfer};
use pbs_supervisor::{CONTROL, Command, close_abandoned, line, record, tasks::Peers};
use pbs_syntax::{Cause, Course, Outcome, RunId, RunState, Stop};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
    sync::{mpsc, watch},
};

use crate::{
    host::{Host, decline, refuse},
    spawner::connect_to,
};

const RETRY: Duration = Duration::from_secs(1);

/// What a run has been told that is safe to repeat. Each stands until a newer one of its kind comes.
#[derive(Clone, Default)]
pub struct Orders {
    pub start: Option<Peers>,
    pub course: Option<Course>,
    pub stop: Option<Stop>,
}

impl Orders {
    fn commands(self) -> Vec<Command> {
        match self.stop {
            Some(stop) => vec![Command::Stop(stop)],
            None => self
                .course
                .map(Command::Steer)
                .into_iter()
                .chain(self.start.map(Command::Start))
                .collect(),
        }
    }
}

pub struct Relay {
    pub id: RunId,
    pub host: Arc<Host>,
    /// It closes when the run may be forgotten.
    pub orders: watch::Receiver<Orders>,
    pub signals: mpsc::Receiver<i32>,
    /// See [`record::Header::borrows_slot`].
    pub borrows_slot: bool,
    pub states: mpsc::Sender<(RunId, RunState)>,
    /// False until a command has gone out, unless the run is an earlier agent's.
    pub may_have_started: bool,
    /// Whether the supervisor is this agent's own, and has got as far as taking commands.
    pub is_reusable: bool,
    /// False if the run is known to leave nothing to deliver, which spares reading its record.
    pub may_have_files: bool,
}

impl Relay {
    /// Follows the run to its end. Without a `launch`, an earlier agent has started it.
    pub async fn follow(mut self, launch: Option<Launch>) {
        let mut supervisor = None;
        let ticket = self.host.outbox.ticket(self.id, launch.as_ref());
        let mut outcome = self.outcome(launch, &mut supervisor).await;
        if self.may_have_files {
            self.deliver(&mut outcome).await;
        }
        self.host.neighbours().remove(self.id);
        self.host.outbox.run_ended(self.id, ticket, &outcome);
        let _ = self.states.send((self.id, RunState::Ended(outcome))).await;
        while self.orders.changed().await.is_ok() {}
        let _ = fs::remove_dir_all(self.host.spool.run_directory(self.id));
        if let Some(supervisor) = supervisor.filter(|_| self.is_reusable) {
            self.host.spawner.offer(supervisor).await;
        }
    }

    /// The result is reported only after this, so a job that has ended has its output in place.
    async fn deliver(&self, outcome: &mut Outcome) {
        let Ok(Some((header, _))) = record::read(&self.host.spool.run_directory(self.id)) else {
            return;
        };
        let spool = self.host.spool.kept_output(self.id.job);
        let has_spooled =
            || header.spools && fs::read_dir(&spool).is_ok_and(|mut files| files.next().is_some());
        if outcome.cause == Cause::NotStarted {
            return;
        }
        let transfer = |stage| self.host.operator.transfer(Transfer { run: self.id, stage });
        if header.stages_out
            && let Some(trouble) = transfer(Stage::Files).await
        {
            // Nothing tries again, and jobs that depend on this one would start without the files.
            if (outcome.cause, outcome.exit_status) == (Cause::Exited, Some(0)) {
                outcome.exit_status = Some(Outcome::BAD_STAGE_OUT);
            }
            outcome.add_note(&format!("cannot stage a file out: {trouble}"));
        }
        if has_spooled()
            && let Some(trouble) = transfer(Stage::Output).await
        {
            let later = has_spooled().then(|| self.host.spool.mark_undelivered(self.id.job).ok());
            self.host.delivery_failed.notify_one();
            let kept = later.flatten().map(|later| {
                format!(
                    "; until a later try succeeds, the output is kept in {} on {}, and once the job is deleted in {}",
                    spool.display(),
                    header.slice.node,
                    later.display()
                )
            });
            outcome.add_note(&format!(
                "not all files were delivered: {trouble}{}",
                kept.unwrap_or_default()
            ));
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
            let error = match connect_to(&directory, CONTROL).await {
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
        let plan = async {
            let task = self.host.task(&launch, self.borrows_slot).await?;
            let stages_in = launch.position == 0 && launch.job.options.stage_in.is_some();
            let stage_in = stages_in
                .then(|| self.host.operator.transfer(Transfer { run: self.id, stage: Stage::In }));
            match futures::future::OptionFuture::from(stage_in).await.flatten() {
                Some(trouble) => Err(refuse(format!("cannot stage a file in: {trouble}"))),
                None => Ok(task),
            }
        };
        let task = tokio::select! {
            task = plan => task?,
            _ = self.orders.wait_for(|orders| orders.stop.is_some()) => {
                return Err(Outcome::new(Cause::NotStarted, ""));
            }
        };
        self.may_have_files = task.header.spools || task.header.stages_out;
        self.host.spawner.supervise(Box::new(task)).await.map_err(decline)
    }

    /// Returns the outcome, or `None` if the connection ends first.
    async fn relay(&mut self, connection: &mut UnixStream) -> Option<Outcome> {
        let (reader, mut writer) = connection.split();
        let mut lines = BufReader::new(reader).lines();
        // A supervisor speaks first, and may have missed what an earlier connection carried.
        let mut has_spoken = false;
        self.orders.mark_changed();
        loop {
            tokio::select! {
                text = lines.next_line() => match serde_json::from_str(&text.ok()??).ok()? {
                    RunState::Ended(outcome) => {
                        self.is_reusable &= has_spoken;
                        return Some(outcome);
                    }
                    state => has_spoken = self.states.send((self.id, state)).await.is_ok(),
                },
                Ok(()) = self.orders.changed(), if has_spoken => {
                    let commands = self.orders.borrow_and_update().clone().commands();
                    self.may_have_started |= !commands.is_empty();
                    // If it fails, what the supervisor said last is still to be read.
                    let _ = writer.write_all(&commands.iter().flat_map(line).collect::<Vec<_>>()).await;
                }
                Some(signal) = self.signals.recv(), if has_spoken => {
                    let _ = writer.write_all(&line(&Command::Signal(signal))).await;
                }
            }
        }
    }
}
