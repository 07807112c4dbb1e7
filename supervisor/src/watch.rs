//! Watching a run that has started: its limits, its course, signals for it, and what it uses.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use pbs_syntax::{Cause, RunState, Size, Stop, Usage};
use rustix::process::Signal;

use crate::{
    Exec, Task,
    course::Pace,
    family::Family,
    flood::Flood,
    isolation::Cell,
    launch::Launched,
    processes::{self, Traffic},
    record::{Record, SCRIPT_ENDED},
    sys,
};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_BETWEEN_REPORTS: Duration = Duration::from_secs(30);
/// From then on a run's record outlasts a crash of the node. Short jobs are spared the disk flush.
const SYNC_AFTER: Duration = Duration::from_secs(2);
/// The other nodes let the first be the one to say that the time is up, unless it cannot.
const OTHER_NODES_GRACE: Duration = Duration::from_secs(30);
/// A signal is meant for the script, so it waits this long for the login shell to get there.
const LONGEST_PROFILE: Duration = Duration::from_secs(60);

pub(crate) struct Watch<'a> {
    task: &'a Task,
    cell: &'a Cell,
    record: &'a Record,
    is_synced: bool,
    address: SocketAddr,
    pub pace: Pace<'a>,
    flood: Flood<'a>,
    peak_memory: u64,
    refused_forks_before: u64,
    /// What earlier runs and the prologues have read and written.
    traffic_before: Traffic,
}

impl<'a> Watch<'a> {
    /// The run's time counts from here.
    pub fn start(task: &'a Task, cell: &'a Cell, record: &'a Record, address: SocketAddr) -> Self {
        let pace = Pace::start(cell, &task.program.limits, !task.program.is_interactive());
        Self {
            task,
            cell,
            record,
            is_synced: false,
            address,
            pace,
            flood: Flood::new(task),
            peak_memory: 0,
            refused_forks_before: cell.refused_forks(),
            traffic_before: Traffic::of_reaped(),
        }
    }

    /// Returns when the top process ends, or with the reason to end the job before that.
    pub fn until_end(&mut self, family: &mut Family, top: Option<&Launched>) -> Option<Stop> {
        self.publish(family, top, Usage::default());
        let (mut next_poll, mut next_report) = (Instant::now() + POLL_INTERVAL, POLL_INTERVAL);
        let mut warned_of = None;
        loop {
            if family.status.is_some() {
                return None;
            } else if let Some(stop) = &family.stop {
                return Some(stop.clone());
            }
            let has_turned = self.pace.follow(family.course.take());
            family.takes_tasks = !self.pace.course.is_suspended;
            if has_turned {
                self.report(family, top);
            }
            self.pass_signals(family, top);

            let elapsed = self.pace.elapsed();
            let walltime = self.pace.walltime();
            let grace = if top.is_some() { Duration::ZERO } else { OTHER_NODES_GRACE };
            let left = walltime.saturating_add(grace).saturating_sub(elapsed);
            if left.is_zero() {
                return Some(over_limit(Cause::Walltime, "walltime", elapsed, walltime));
            }
            if Instant::now() >= next_poll {
                next_poll = Instant::now() + POLL_INTERVAL;
                if let Some(((signal, lead), top)) = self.task.program.limits.warning.zip(top)
                    && left <= lead.to_std()
                    && !self.pace.is_held()
                    && top.has_begun()
                    && warned_of.replace(walltime) != Some(walltime)
                {
                    sys::send_signal(top.pid.as_raw_pid(), signal);
                }
                if !self.is_synced && elapsed >= SYNC_AFTER {
                    self.is_synced = self.record.sync(&self.task.directory).is_ok();
                }
                if let Some(stop) = self.check(family, top) {
                    return Some(stop);
                }
                if elapsed >= next_report {
                    next_report = elapsed + (elapsed / 2).min(LONGEST_BETWEEN_REPORTS);
                    self.report(family, top);
                }
            }
            let left = if self.pace.is_suspended() { Duration::MAX } else { left };
            let until_poll = next_poll.saturating_duration_since(Instant::now());
            family.wait(Some(until_poll.min(left).min(self.pace.patience())));
        }
    }

    /// After a crash, a record that says only "running" gets the job run again.
    pub fn record_end_of_script(&self) {
        if self.record.append(&SCRIPT_ENDED).is_ok() && self.is_synced {
            let _ = self.record.sync(&self.task.directory);
        }
    }

    /// The reason to end the run, if it is stuck or has used too much.
    fn check(&mut self, family: &Family, top: Option<&Launched>) -> Option<Stop> {
        let (patience, slice) = (self.task.hooks.timeout_seconds, &self.task.header.slice);
        if self.pace.elapsed().as_secs() >= patience.into()
            && let Some(top) = top.filter(|top| top.is_stuck())
        {
            let message = format!(
                "its output files or starting directory did not open on {} within {patience} seconds",
                slice.node
            );
            // Another node may try only if it is certain that nothing of the job has run here.
            let cause = if top.call_off() { Cause::NotStarted } else { Cause::LaunchFailed };
            return Some(Stop::new(cause, message));
        }
        if let Some(stop) = self.flood.check() {
            return Some(stop);
        }
        let (cpu_time, memory) = self.cell.measure(family.reaped_cpu_time);
        self.peak_memory = self.peak_memory.max(memory);
        if self.cell.is_out_of_memory(memory, self.task.memory_limit) {
            return Some(self.out_of_memory());
        }
        let limit = self.pace.course.cpu_time?.to_std();
        (cpu_time >= limit).then(|| over_limit(Cause::CpuTime, "cput", cpu_time, limit))
    }

    /// A suspended run gets its signals when it resumes, except for the one that needs no CPU.
    fn pass_signals(&self, family: &mut Family, top: Option<&Launched>) {
        if family.signals.contains(&libc::SIGKILL) {
            family.signals.clear();
            return self.cell.signal(Signal::KILL);
        }
        let is_early = |top: &Launched| self.pace.elapsed() < LONGEST_PROFILE && !top.has_begun();
        if family.signals.is_empty() || self.pace.is_held() || top.is_some_and(is_early) {
            return;
        }
        // What holds the job's terminal or carries its tasks would die of a signal that the job handles.
        let command = top.filter(|_| matches!(self.task.program.exec, Some(Exec::Command(_))));
        let mut targets = processes::descendants();
        targets.retain(|process| {
            command.is_some_and(|top| top.pid.as_raw_pid() == process.pid)
                || !processes::runs_this_program(process.pid)
        });
        for signal in family.signals.drain(..) {
            targets.iter().for_each(|process| sys::send_signal(process.pid, signal));
        }
    }

    fn report(&self, family: &mut Family, top: Option<&Launched>) {
        let (cpu_time, _) = self.cell.measure(family.reaped_cpu_time);
        let usage = self.usage(family, cpu_time, Traffic::of(&self.cell.members()));
        self.publish(family, top, usage);
    }

    fn publish(&self, family: &mut Family, top: Option<&Launched>, usage: Usage) {
        family.link.publish(RunState::Running {
            address: self.address,
            session: top.map_or(0, |top| top.pid.as_raw_pid()),
            usage,
            course: self.pace.done,
            is_suspended: self.pace.is_suspended(),
        });
    }

    /// `live` is the traffic of the processes that have not been reaped.
    pub fn usage(&self, family: &Family, cpu_time: Duration, live: Traffic) -> Usage {
        let seconds = |time: Duration| pbs_syntax::Duration(time.as_secs());
        let (reaped, before) = (Traffic::of_reaped(), self.traffic_before);
        Usage {
            walltime: seconds(self.pace.elapsed()),
            cput: seconds(cpu_time),
            mem: Size(self.peak_memory.max(family.largest_process)),
            read: Size((reaped.read + live.read).saturating_sub(before.read)),
            written: Size((reaped.written + live.written).saturating_sub(before.written)),
        }
    }

    /// What the job's owner should know, if a fork of the job has failed.
    pub fn note_on_forks(&self) -> Option<String> {
        let (most, node) = (self.task.most_processes, &self.task.header.slice.node);
        (self.cell.refused_forks() > self.refused_forks_before)
            .then(|| format!("it was refused more processes on {node}, where it may have {most}"))
    }

    pub fn out_of_memory(&self) -> Stop {
        let slice = &self.task.header.slice;
        let message = match self.task.memory_limit {
            // Such a job is also the first to go when the node runs out, and the kernel counts both alike.
            Some(limit) if !slice.bounded => format!(
                "mem exceeded the queue's limit of {} on {}, or that node had none left; reserve some with -l mem=, or pick another queue",
                limit.roughly(),
                slice.node
            ),
            Some(limit) => format!(
                "mem exceeded limit {} on {}; ask for more with -l mem=",
                limit.roughly(),
                slice.node
            ),
            None => format!("{} had no mem left for jobs; reserve some with -l mem=", slice.node),
        };
        Stop::new(Cause::Memory, format!("out of memory: {message}"))
    }
}

fn over_limit(cause: Cause, resource: &str, used: Duration, limit: Duration) -> Stop {
    Stop::new(cause, format!("{resource} {} exceeded limit {}", used.as_secs(), limit.as_secs()))
}
