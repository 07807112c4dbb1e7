//! The life of one run on one node: prepare, start, watch, end, record.

use std::{
    fs::{self, File, Permissions},
    io::{self, Read, Write},
    os::{
        fd::AsFd,
        unix::{fs::PermissionsExt, net::UnixStream, process::ExitStatusExt},
    },
    process::ExitStatus,
    time::{Duration, Instant, SystemTime},
};

use pbs_syntax::{Cause, Outcome, RunState, Size, Stop, Usage};
use rustix::process::{self, Signal};

use crate::{
    Command, Exec, Program, Task, at,
    isolation::Cell,
    launch::{self, Launched},
    line,
    link::Link,
    output,
    record::Record,
    sys,
};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_BETWEEN_REPORTS: Duration = Duration::from_secs(30);
/// Time for what a script leaves behind, such as a `tee` of its output, to finish by itself.
const STRAGGLERS: Duration = Duration::from_millis(250);
/// A result that reaches the API server this soon is never synced here, which spares short jobs
/// a disk flush each.
const SYNC_AFTER: Duration = Duration::from_millis(500);
const LAST_WORD_TIMEOUT: Duration = Duration::from_secs(10);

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
    if !supervisor.link.publish(RunState::Prepared) {
        return cell.remove().and(fs::remove_dir_all(&task.directory)).map(|()| None);
    }
    let outcome = supervisor.run().unwrap_or_else(|error| not_started(&error));
    let _ = cell.remove();
    supervisor.hand_over(outcome)
}

fn not_started(error: &io::Error) -> Outcome {
    Outcome::new(Cause::NotStarted, error.to_string())
}

struct Supervisor<'a> {
    task: &'a Task,
    cell: &'a Cell,
    record: Record,
    link: Link,
    child_events: File,
    peak_memory: u64,
    reaped_cpu_time: Duration,
    /// How the job's top process ended.
    top_status: Option<ExitStatus>,
}

impl<'a> Supervisor<'a> {
    fn prepare(task: &'a Task, cell: &'a Cell, agent: UnixStream) -> io::Result<Self> {
        let directory = &task.directory;
        let child_events = sys::watch_children()?;
        process::set_child_subreaper(Some(process::getpid()))?;
        at(directory, fs::create_dir(directory))?;
        fs::set_permissions(directory, Permissions::from_mode(0o711))?;
        let link = Link::open(directory, agent)?;
        let mut record = Record::open(directory)?;
        at(directory, record.append(&task.header))?;
        task.program.iter().try_for_each(|program| launch::stage(directory, program))?;
        cell.create(task)?;
        Ok(Self {
            task,
            cell,
            record,
            link,
            child_events,
            peak_memory: 0,
            reaped_cpu_time: Duration::ZERO,
            top_status: None,
        })
    }

    /// An error means that the job did not start.
    fn run(&mut self) -> io::Result<Outcome> {
        let program = loop {
            match (self.link.wait(None, None), &self.task.program) {
                (Some(Command::Start), Some(program)) => break program,
                (Some(Command::Stop(_)), _) => return Ok(Outcome::new(Cause::NotStarted, "")),
                _ => {}
            }
        };
        // Recorded first: whoever finds this run without its supervisor must not take it for unstarted.
        self.record.append(&RunState::Running { session: 0, usage: Usage::default() })?;
        let started = Instant::now();
        let mut top = launch::launch(self.task, program, self.cell)?;

        let stop = self.watch(program, &top, started);
        if stop.is_some() || !self.wait_until_empty(&top, STRAGGLERS) {
            self.terminate(&top, Duration::from_secs(program.kill_delay.into()));
        }
        if let Some(failure) = top.failure() {
            return Ok(failure);
        }
        // A job that ended by itself failed only if the kernel killed part of it.
        let stop =
            stop.or_else(|| self.cell.is_out_of_memory(0, None).then(|| self.out_of_memory()));
        let usage = self.usage(started, self.reaped_cpu_time);
        let outcome = match stop {
            None => Outcome::new(Cause::Exited, ""),
            Some(stop) => {
                self.leave_last_word(program, &top, &stop.message);
                Outcome::new(stop.cause, stop.message)
            }
        };
        let own_status =
            self.top_status.and_then(|status| torque_status(status, &program.exec, outcome.cause));
        Ok(Outcome { exit_status: outcome.exit_status.or(own_status), usage, ..outcome })
    }

    /// Returns when the top process ends, or with the reason to end the job before that.
    fn watch(&mut self, program: &Program, top: &Launched, started: Instant) -> Option<Stop> {
        let session = top.pid.as_raw_pid();
        self.link.publish(RunState::Running { session, usage: Usage::default() });
        let walltime = program.limits.walltime.map_or(Duration::MAX, |limit| limit.to_std());
        let (mut next_poll, mut next_report) = (POLL_INTERVAL, POLL_INTERVAL);
        loop {
            let command = self.wait(next_poll.min(walltime).saturating_sub(started.elapsed()));
            self.reap(top);
            let elapsed = started.elapsed();
            if self.top_status.is_some() {
                return None;
            } else if let Some(Command::Stop(stop)) = command {
                return Some(stop);
            } else if elapsed >= walltime {
                return Some(over_limit(Cause::Walltime, "walltime", elapsed, walltime));
            } else if elapsed < next_poll {
                continue;
            }
            next_poll = elapsed + POLL_INTERVAL;
            let (cpu_time, memory) = self.cell.measure(self.reaped_cpu_time);
            self.peak_memory = self.peak_memory.max(memory);
            if self.cell.is_out_of_memory(memory, self.task.header.slice.memory_limit()) {
                return Some(self.out_of_memory());
            }
            if let Some(limit) = program.limits.cpu_time.filter(|limit| cpu_time >= limit.to_std())
            {
                return Some(over_limit(Cause::CpuTime, "cput", cpu_time, limit.to_std()));
            }
            if elapsed >= next_report {
                next_report = elapsed + (elapsed / 2).min(LONGEST_BETWEEN_REPORTS);
                self.link
                    .publish(RunState::Running { session, usage: self.usage(started, cpu_time) });
            }
        }
    }

    fn usage(&self, started: Instant, cpu_time: Duration) -> Usage {
        let seconds = |time: Duration| pbs_syntax::Duration(time.as_secs());
        Usage {
            walltime: seconds(started.elapsed()),
            cput: seconds(cpu_time),
            mem: Size(self.peak_memory),
        }
    }

    fn out_of_memory(&self) -> Stop {
        let slice = &self.task.header.slice;
        let message = match slice.memory_limit() {
            Some(limit) => format!(
                "mem exceeded limit {} on {}; ask for more with -l mem=",
                limit.roughly(),
                slice.node
            ),
            None => format!("{} had no mem left for jobs; reserve some with -l mem=", slice.node),
        };
        Stop { cause: Cause::Memory, message: format!("out of memory: {message}") }
    }

    /// Ends every process: SIGTERM, then after `delay` SIGKILL until none is left.
    fn terminate(&mut self, top: &Launched, delay: Duration) {
        self.cell.signal(Signal::TERM);
        // A stopped process acts on SIGTERM only once it runs.
        self.cell.signal(Signal::CONT);
        let mut patience = delay;
        while !self.wait_until_empty(top, patience) {
            self.cell.signal(Signal::KILL);
            patience = STRAGGLERS;
        }
    }

    /// Puts the cause at the end of the job's standard error, from a process that is the user's.
    fn leave_last_word(&mut self, program: &Program, top: &Launched, message: &str) {
        let write = || {
            launch::become_user(&program.account)?;
            writeln!(output::open(&program.stderr, false)?, "=>> PBS: job killed: {message}")
        };
        if let Ok(writer) = sys::fork(|| i32::from(write().is_err()))
            && !self.wait_until_empty(top, LAST_WORD_TIMEOUT)
        {
            let _ = process::kill_process(writer, Signal::KILL);
        }
    }

    fn wait(&mut self, timeout: Duration) -> Option<Command> {
        let command = self.link.wait(Some(self.child_events.as_fd()), Some(timeout));
        let _ = self.child_events.read(&mut [0; 1024]);
        command
    }

    /// Collects ended children, and returns whether none is left. As a subreaper has a child
    /// for as long as it has any descendant, that means the whole job is gone.
    fn reap(&mut self, top: &Launched) -> bool {
        loop {
            match sys::reap() {
                Ok(Some(child)) => {
                    self.reaped_cpu_time += child.cpu_time;
                    self.peak_memory = self.peak_memory.max(child.largest_process);
                    self.top_status =
                        self.top_status.or((child.pid == top.pid).then_some(child.status));
                }
                Ok(None) => return false,
                Err(_) => return true,
            }
        }
    }

    fn wait_until_empty(&mut self, top: &Launched, timeout: Duration) -> bool {
        let since = Instant::now();
        while !self.reap(top) {
            let Some(left) = timeout.checked_sub(since.elapsed()) else { return false };
            self.wait(left);
        }
        true
    }

    /// Stays until the result is in the API server or safe on this disk, and no agent has more to say.
    fn hand_over(mut self, outcome: Outcome) -> io::Result<Next> {
        let now = SystemTime::UNIX_EPOCH.elapsed().map(|since| since.as_secs() as i64);
        let state = RunState::Ended(Outcome { ended_at: now.ok(), ..outcome });
        let mut is_written = self.record.append(&state).is_ok();
        self.link.publish(state.clone());
        let mut sync_at = Some(Instant::now() + SYNC_AFTER);
        while self.link.is_connected() || sync_at.is_some() && !self.record.is_forgotten() {
            let timeout = sync_at.map(|at| at.saturating_duration_since(Instant::now()));
            if let Some(Command::Next(task)) = self.link.wait(None, timeout) {
                return Ok(self.link.into_agent().map(|agent| (task, agent)));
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
        (Some(signal), Exec::Command(_), _) => Some(256 + signal),
        (None, ..) => status.code(),
    }
}

fn over_limit(cause: Cause, resource: &str, used: Duration, limit: Duration) -> Stop {
    Stop {
        cause,
        message: format!("{resource} {} exceeded limit {}", used.as_secs(), limit.as_secs()),
    }
}
