//! Finding a job's processes in `/proc`, for hosts where no cgroup lists them.

use std::{collections::HashMap, ffi::OsStr, fs, path::Path, time::Duration};

use procfs::{
    FromRead,
    process::{Io, Process, Stat, all_processes},
};
use rustix::process::Pid;

/// Everything below this process. A supervisor is a subreaper, so daemons are included.
pub(crate) fn descendants() -> Vec<Stat> {
    let mut children: HashMap<i32, Vec<Stat>> = HashMap::new();
    for stat in every_process().filter_map(|process| process.stat().ok()) {
        children.entry(stat.ppid).or_default().push(stat);
    }
    let mut found = children.remove(&(std::process::id() as i32)).unwrap_or_default();
    let mut visited = 0;
    while let Some(parent) = found.get(visited).map(|stat| stat.pid) {
        found.extend(children.remove(&parent).unwrap_or_default());
        visited += 1;
    }
    found
}

/// The processes whose node file is in `directory`: what is left to go by when the supervisor is dead.
pub(crate) fn started_from(directory: &Path) -> Vec<Pid> {
    let belongs = |process: &Process| {
        let environment = process.environ().unwrap_or_default();
        environment
            .get(OsStr::new("PBS_NODEFILE"))
            .is_some_and(|file| Path::new(file).starts_with(directory))
    };
    every_process().filter(belongs).filter_map(|process| Pid::from_raw(process.pid)).collect()
}

fn every_process() -> impl Iterator<Item = Process> {
    all_processes().into_iter().flatten().flatten()
}

/// CPU time of these processes and of the children they have reaped.
pub(crate) fn cpu_time(processes: &[Stat]) -> Duration {
    let ticks: u64 = processes
        .iter()
        .map(|stat| stat.utime + stat.stime + (stat.cutime + stat.cstime) as u64)
        .sum();
    Duration::from_millis(ticks * 1000 / procfs::ticks_per_second())
}

/// Resident bytes, with a page that several processes share counted once.
pub(crate) fn memory(processes: &[Stat]) -> u64 {
    let proportional = |stat: &Stat| {
        let rollup = Process::new(stat.pid).ok()?.smaps_rollup().ok()?;
        rollup.memory_map_rollup.0.first()?.extension.map.get("Pss").copied()
    };
    processes.iter().filter_map(proportional).sum()
}

/// Whether a process runs kube-pbs itself, in this version or one that has replaced it.
pub(crate) fn runs_this_program(pid: i32) -> bool {
    let program = |process: &str| {
        let path = fs::read_link(format!("/proc/{process}/exe")).ok()?;
        Some(path.to_string_lossy().trim_end_matches(" (deleted)").to_owned())
    };
    program(&pid.to_string()) == program("self")
}

/// Bytes that have passed through `read`, `write` and their kin.
#[derive(Clone, Copy, Default)]
pub(crate) struct Traffic {
    pub read: u64,
    pub written: u64,
}

impl Traffic {
    fn at(process: impl std::fmt::Display) -> Self {
        let counts = Io::from_file(format!("/proc/{process}/io"));
        counts.map_or(Self::default(), |io| Self { read: io.rchar, written: io.wchar })
    }

    /// That of these processes and of the children they have reaped.
    pub fn of(processes: &[Pid]) -> Self {
        processes.iter().map(|pid| Self::at(pid.as_raw_pid())).fold(Self::default(), |sum, one| {
            Self { read: sum.read + one.read, written: sum.written + one.written }
        })
    }

    /// The kernel adds a reaped child's counts to those of the process, but not of its one thread.
    pub fn of_reaped() -> Self {
        let (own, all) = (Self::at("thread-self"), Self::at("self"));
        Self {
            read: all.read.saturating_sub(own.read),
            written: all.written.saturating_sub(own.written),
        }
    }
}
