//! The life of one run on one node: prepare, start, watch, end, record.

use std::{
    fs::{self, Permissions},
    io::{self, Write},
    os::unix::{fs::PermissionsExt, net::UnixStream, process::ExitStatusExt},
    process::ExitStatus,
    time::{Duration, Instant, SystemTime},
};

use pbs_syntax::{Cause, Outcome, RunState, Stop, Usage};
use rustix::process::Pid;

use crate::{
    Command, Exec, Task, at,
    family::Family,
    hooks::Printed,
    isolation::Cell,
    launch, line,
    link::Link,
    output,
    processes::Traffic,
    record::Record,
    scratch,
    tasks::{PEERS_FILE, SECRET_VARIABLE, door::Door},
    watch::Watch,
};

/// Time for what a script leaves behind, such as a `tee` of its output, to finish by itself.
const STRAGGLERS: Duration = Duration::from_millis(250);
/// A result that reaches the API server this soon is never synced here, which spares short jobs
/// a disk flush each.
const SYNC_AFTER: Duration = Duration::from_millis(500);
const LAST_WORD_TIMEOUT: Duration = Duration::from_secs(10);
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(600);
/// The exit code with which the fork that writes the last word says that a disk is full.
const DISK_FULL: i32 = 28;

const SKIPPED: &str = "the login shell ended before it ran the script; its profile must neither \
                       exit nor read from standard input";

/// The supervisor's next task, and the agent that gave it.
type Next = Option<(Box<Task>, UnixStream)>;

/// Supervises one run after another, for as long as the agent has one at hand.
pub(crate) fn supervise(task: Box<Task>, agent: UnixStream) -> io::Result<()> {
    let mut next = Some((task, agent));
    while let Some((task, agent)) = next {
        next = supervise_one(&task, agent)?;
    }
    Ok(())
}

fn supervise_one(task: &Task, mut agent: UnixStream) -> io::Result<Next> {
    // One for the run's script, tasks and prologues, made by root so that it counts against no user's quota.
    crate::sys::join_new_keyring();
    let cell = Cell::of(&task.header);
    let mut supervisor = match Supervisor::prepare(task, &cell, agent.try_clone()?) {
        Ok(supervisor) => supervisor,
        Err(error) => {
            let _ = cell.remove();
            return agent.write_all(&line(&RunState::Ended(not_started(&error)))).map(|()| None);
        }
    };
    drop(agent);
    // An agent that died before this point may have a successor that never saw the directory.
    let is_known = supervisor.family.link.publish(RunState::Preparing);
    let protection = scratch::protect(&task.header.scratch);
    let mut outcome = is_known
        .then(|| supervisor.run_between_hooks().unwrap_or_else(|error| not_started(&error)));
    drop(protection);
    let _ = cell.remove();
    let (path, node) = (&task.header.scratch, &task.header.slice.node);
    scratch::release(path, node, || {
        let remove = || i32::from(crate::remove_users_tree(path).is_err());
        let is_gone = fs::remove_dir(path).is_ok()
            || supervisor
                .family
                .run_aside(REMOVAL_TIMEOUT, false, None, remove)
                .is_some_and(|status| status.success());
        // For a run that did not start, a message would count against the node.
        if let Some(outcome) =
            outcome.as_mut().filter(|it| !is_gone && it.cause != Cause::NotStarted)
        {
            outcome.add_note(&format!("{} on {node} could not be removed", path.display()));
        }
    });
    match outcome {
        Some(outcome) => supervisor.hand_over(outcome),
        None => fs::remove_dir_all(&task.directory).map(|()| None),
    }
}

fn not_started(error: &io::Error) -> Outcome {
    Outcome::new(Cause::NotStarted, error.to_string())
}

struct Supervisor<'a> {
    task: &'a Task,
    cell: &'a Cell,
    record: Record,
    family: Family<'a>,
    /// The pid of the job's top process, once it has one here.
    session: Option<Pid>,
}

impl<'a> Supervisor<'a> {
    fn prepare(task: &'a Task, cell: &'a Cell, agent: UnixStream) -> io::Result<Self> {
        let directory = &task.directory;
        at(directory, fs::create_dir(directory))?;
        fs::set_permissions(directory, Permissions::from_mode(0o711))?;
        let family = Family::new(task, cell, Link::open(directory, agent)?)?;
        let record = Record::open(directory)?;
        at(directory, record.append(&task.header))?;
        cell.create(task)?;
        launch::stage(task)?;
        Ok(Self { task, cell, record, family, session: None })
    }

    /// An error means that the job did not start.
    fn run_between_hooks(&mut self) -> io::Result<Outcome> {
        let (task, cell) = (self.task, self.cell);
        let (hooks, timeout) =
            (&task.hooks, Duration::from_secs(task.hooks.timeout_seconds.into()));
        let (mut preamble, mut refusal) = (<[Vec<u8>; 2]>::default(), None);
        if !hooks.prologues.is_empty() {
            let (printed, args) = (Printed::new()?, hooks.prologue_args(task));
            let verdict = hooks.prologues.iter().try_for_each(|hook| {
                let status = self.family.run_aside(timeout, true, Some(&printed), || {
                    hook.exec(&args, task, cell, &printed)
                });
                if self.family.stop.is_some() {
                    Ok(())
                } else {
                    hook.verdict(status, &task.header.slice.node)
                }
            });
            preamble = printed.texts();
            if let Err(mut failure) = verdict {
                self.family.terminate(Duration::ZERO);
                let said = String::from_utf8_lossy(&preamble[1]);
                failure.message.extend(
                    said.lines()
                        .next_back()
                        .map(|last| format!(": {}", pbs_syntax::abridged(last))),
                );
                refusal = Some(failure);
            }
            (self.family.reaped_cpu_time, self.family.largest_process) = (Duration::ZERO, 0);
        }

        // The epilogues run either way, since an earlier prologue may have left something to undo.
        let mut outcome = refusal
            .unwrap_or_else(|| self.run(&preamble).unwrap_or_else(|error| not_started(&error)));
        let mut last_words = <[Vec<u8>; 2]>::default();
        if let Some(Ok(printed)) = (!hooks.epilogues.is_empty()).then(Printed::new) {
            let args = hooks.epilogue_args(task, self.session.map_or(0, Pid::as_raw_pid), &outcome);
            hooks.epilogues.iter().for_each(|hook| {
                _ = self.family.run_aside(timeout, false, Some(&printed), || {
                    hook.exec(&args, task, cell, &printed)
                })
            });
            last_words = printed.texts();
        }
        if self.session.is_some()
            && !matches!(outcome.cause, Cause::LaunchFailed | Cause::NotStarted)
        {
            self.leave_last_words(last_words, &mut outcome);
        }
        self.family.terminate(Duration::ZERO);
        Ok(outcome)
    }

    fn run(&mut self, preamble: &[Vec<u8>; 2]) -> io::Result<Outcome> {
        let program = &self.task.program;
        let door = Door::open(self.task.address, &program.env[SECRET_VARIABLE])?;
        let address = door.address;
        self.family.link.publish(RunState::Prepared { address });
        let peers = loop {
            match (&self.family.stop, self.family.start.take()) {
                (Some(_), _) => return Ok(Outcome::new(Cause::NotStarted, "")),
                (None, Some(peers)) => break peers,
                (None, None) => self.family.wait(None),
            };
        };
        if peers.len() > 1 {
            // Into room that was set aside, since the script may be running on its node already.
            let path = self.task.directory.join(PEERS_FILE);
            at(
                &path,
                fs::File::options()
                    .write(true)
                    .open(&path)
                    .and_then(|mut file| file.write_all(&line(&peers))),
            )?;
            if program.exec.is_some() {
                let header = &self.task.header;
                at(&header.scratch, scratch::claim(&header.scratch, &header.slice.node))?;
            }
        }
        // Recorded first: whoever finds this run without its supervisor must not take it for unstarted.
        let running = |session| RunState::Running {
            address,
            session,
            usage: Usage::default(),
            course: 0,
            is_suspended: false,
        };
        self.record.append(&running(0))?;
        let mut watch = Watch::start(self.task, self.cell, &self.record, address);
        let top = program
            .exec
            .as_ref()
            .map(|exec| launch::launch(self.task, exec, self.cell, address, preamble))
            .transpose()?;
        self.session = top.as_ref().map(|top| top.pid);
        if let Some(top) = self.session {
            self.family.follow(top);
            let _ = self.record.append(&running(top.as_raw_pid()));
        }

        self.family.door = Some(door);
        let stop = watch.until_end(&mut self.family, top.as_ref());
        self.family.door = None;
        let is_cut_short = stop.is_some();
        if !is_cut_short {
            watch.record_end_of_script();
        }
        if watch.pace.is_held() {
            self.family.kill();
            self.cell.thaw();
        } else if stop.is_some() || !self.family.wait_until_empty(STRAGGLERS) {
            let seconds = |delay: u32| Duration::from_secs(delay.into());
            let delay = stop.as_ref().and_then(|stop| stop.kill_delay);
            // Being deleted gives a job no longer than running into its walltime would.
            let left = watch.pace.walltime().saturating_sub(watch.pace.elapsed());
            let longest = left.saturating_add(seconds(program.kill_delay));
            self.family.terminate(seconds(delay.unwrap_or(program.kill_delay)).min(longest));
        }
        let is_skipped = top.as_ref().is_some_and(|top| !top.has_begun());
        if let Some(failure) = top.and_then(|mut top| top.failure()) {
            return Ok(failure);
        }
        // The kernel's kill may be what ended the job, or may have come since the last look.
        let is_out_of_memory = stop.as_ref().is_none_or(|stop| stop.cause == Cause::Lost)
            && self.cell.is_out_of_memory(0, None);
        let mut outcome = match if is_out_of_memory { Some(watch.out_of_memory()) } else { stop } {
            None if is_skipped => {
                let is_silent = self.family.status.is_some_and(|status| status.success());
                let exit_status = is_silent.then_some(Outcome::BAD_COMMAND);
                Outcome { exit_status, ..Outcome::new(Cause::Exited, SKIPPED) }
            }
            None => Outcome::new(Cause::Exited, ""),
            // The status tells the operator to give up after a few tries.
            Some(Stop { cause: cause @ Cause::NotStarted, message, .. }) => {
                return Ok(Outcome {
                    exit_status: Some(Outcome::BAD_OUTPUT),
                    ..Outcome::new(cause, message)
                });
            }
            Some(stop) => Outcome::new(stop.cause, stop.message),
        };
        watch.note_on_forks().inspect(|note| outcome.add_note(note));
        let own_status = self
            .family
            .status
            .zip(program.exec.as_ref())
            .and_then(|(status, exec)| torque_status(status, exec, outcome.cause));
        let usage = watch.usage(&self.family, self.family.reaped_cpu_time, Traffic::default());
        Ok(Outcome {
            exit_status: outcome.exit_status.or(own_status),
            usage,
            is_cut_short,
            ..outcome
        })
    }

    /// From a process that is the user's: appends the cause of a kill and what the epilogues
    /// printed to the job's files, and looks whether a job that failed had a full disk.
    fn leave_last_words(&mut self, mut words: [Vec<u8>; 2], outcome: &mut Outcome) {
        let task = self.task;
        let Some(streams) = &task.program.streams else { return };
        if outcome.cause != Cause::Exited || !outcome.message.is_empty() {
            let fate = match outcome.cause {
                Cause::Exited => "ended",
                // Whether it will run again is not the node's to know.
                Cause::Preempted => "interrupted",
                _ => "killed",
            };
            words[1]
                .splice(..0, format!("=>> PBS: job {fate}: {}\n", outcome.message).into_bytes());
        }
        // A shell that cannot write its output may well exit with 0.
        let is_suspect = outcome.exit_status != Some(0) || outcome.usage.walltime.0 > 0;
        if !is_suspect && words.iter().all(Vec::is_empty) {
            return;
        }
        let write = || {
            if launch::become_user(&task.program.account).is_err() {
                return 1;
            }
            for (stream, bytes) in streams.iter().zip(&words).filter(|(_, bytes)| !bytes.is_empty())
            {
                let _ = stream.reopen().and_then(|mut file| file.write_all(bytes));
            }
            let mut places =
                streams.iter().map(|stream| stream.path()).chain([task.header.scratch.clone()]);
            if places.any(|place| output::is_full(&place)) { DISK_FULL } else { 0 }
        };
        if self
            .family
            .run_aside(LAST_WORD_TIMEOUT, false, None, write)
            .and_then(|status| status.code())
            == Some(DISK_FULL)
        {
            outcome.add_note(&format!(
                "the disk for its output or $TMPDIR on {} is full",
                task.header.slice.node
            ));
        }
    }

    /// Stays until the result is in the API server or safe on this disk, and no agent has more to say.
    fn hand_over(mut self, outcome: Outcome) -> io::Result<Next> {
        let now = SystemTime::UNIX_EPOCH.elapsed().map(|since| since.as_secs() as i64);
        let state = RunState::Ended(Outcome { ended_at: now.ok(), ..outcome });
        let mut is_written = self.record.append(&state).is_ok();
        self.family.link.publish(state.clone());
        let mut sync_at = Some(Instant::now() + SYNC_AFTER);
        while self.family.link.is_connected() || sync_at.is_some() && !self.record.is_forgotten() {
            let timeout = sync_at.map(|at| at.saturating_duration_since(Instant::now()));
            if let Some(Command::Next(task)) = self.family.link.wait(&[], timeout) {
                return Ok(self.family.link.into_agent().map(|agent| (task, agent)));
            }
            if sync_at.is_some_and(|at| at <= Instant::now()) {
                is_written = is_written || self.record.append(&state).is_ok();
                let is_safe = self.record.is_forgotten()
                    || is_written && self.record.sync(&self.task.directory).is_ok();
                sync_at = (!is_safe).then(|| Instant::now() + SYNC_AFTER);
            }
        }
        Ok(None)
    }
}

/// Torque reports how the login shell ended, as the parent of the script.
fn torque_status(status: ExitStatus, exec: &Exec, cause: Cause) -> Option<i32> {
    match (status.signal(), exec, cause) {
        (_, Exec::Script { .. }, Cause::Cancelled | Cause::Preempted) => Some(256 + libc::SIGTERM),
        (Some(signal), Exec::Script { .. }, _) => Some(128 + signal),
        (Some(signal), Exec::Command(_) | Exec::Interactive { .. }, _) => Some(256 + signal),
        (None, ..) => status.code(),
    }
}
