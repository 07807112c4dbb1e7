//! The cgroup v1 back end: one directory in each of four hierarchies.

use std::{
    fmt::Display,
    fs,
    io::{self, ErrorKind},
    path::PathBuf,
    time::Duration,
};

use pbs_syntax::{IndexSet, Size};
use procfs::process::Process;
use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use crate::at;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CgroupV1 {
    cpuset: PathBuf,
    memory: PathBuf,
    cpuacct: PathBuf,
    freezer: PathBuf,
}

fn write(path: PathBuf, value: impl Display) -> io::Result<()> {
    at(&path, fs::write(&path, value.to_string()))
}

/// The number after `key` in a file of `key value` lines.
fn field(text: &str, key: &str) -> u64 {
    text.lines()
        .find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok())
        .unwrap_or(0)
}

impl CgroupV1 {
    /// The cgroup of this process, if the four controllers are mounted as v1.
    pub fn own() -> Option<Self> {
        let me = Process::myself().ok()?;
        let (groups, mounts) = (me.cgroups().ok()?.0, me.mountinfo().ok()?.0);
        let find = |controller: &str| {
            let group = groups
                .iter()
                .find(|group| group.controllers.iter().any(|name| name == controller))?;
            // A later mount hides an earlier one at the same place.
            let mount = mounts.iter().rfind(|mount| {
                mount.fs_type == "cgroup" && mount.super_options.contains_key(controller)
            })?;
            Some(
                mount
                    .mount_point
                    .join(std::path::Path::new(&group.pathname).strip_prefix(&mount.root).ok()?),
            )
        };
        Some(Self {
            cpuset: find("cpuset")?,
            memory: find("memory")?,
            cpuacct: find("cpuacct")?,
            freezer: find("freezer")?,
        })
    }

    pub fn is_writable(&self) -> bool {
        self.directories()
            .iter()
            .all(|directory| rustix::fs::access(*directory, rustix::fs::Access::WRITE_OK).is_ok())
    }

    pub fn child(&self, name: &str) -> Self {
        let [cpuset, memory, cpuacct, freezer] =
            self.directories().map(|directory| directory.join(name));
        Self { cpuset, memory, cpuacct, freezer }
    }

    fn directories(&self) -> [&PathBuf; 4] {
        [&self.cpuset, &self.memory, &self.cpuacct, &self.freezer]
    }

    pub fn create(
        &self,
        cpus: &IndexSet,
        numa_nodes: &IndexSet,
        memory: Option<Size>,
    ) -> io::Result<()> {
        for directory in self.directories() {
            at(directory, fs::create_dir_all(directory))?;
        }
        // The root cpuset balances these CPUs already. With the flag set here as well, the kernel
        // would rebuild its scheduling domains for every job.
        write(self.cpuset.join("cpuset.sched_load_balance"), 0)?;
        write(self.cpuset.join("cpuset.mems"), numa_nodes)?;
        write(self.cpuset.join("cpuset.cpus"), cpus)?;
        let Some(Size(bytes)) = memory else { return Ok(()) };
        // Without a limit on swap a job over its limit would crawl instead of ending. That limit
        // exists only where swap is accounted, and may never be below the other.
        let with_swap = self.memory.join("memory.memsw.limit_in_bytes");
        let has_swap = with_swap.exists();
        if has_swap {
            write(with_swap.clone(), -1)?;
        }
        write(self.memory.join("memory.limit_in_bytes"), bytes)?;
        if has_swap { write(with_swap, bytes) } else { Ok(()) }
    }

    /// Moves the calling thread in. Unlike `cgroup.procs`, this takes no system-wide lock.
    pub fn enter(&self) -> io::Result<()> {
        self.directories().into_iter().try_for_each(|directory| write(directory.join("tasks"), 0))
    }

    pub fn members(&self) -> Vec<Pid> {
        let pids = fs::read_to_string(self.freezer.join("cgroup.procs")).unwrap_or_default();
        pids.lines().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)).collect()
    }

    /// Runs `action` while no member can fork.
    pub fn while_frozen(&self, action: impl FnOnce()) {
        let _ = write(self.freezer.join("freezer.state"), "FROZEN");
        action();
        let _ = write(self.freezer.join("freezer.state"), "THAWED");
    }

    pub fn cpu_time(&self) -> Duration {
        let nanoseconds =
            fs::read_to_string(self.cpuacct.join("cpuacct.usage")).unwrap_or_default();
        Duration::from_nanos(nanoseconds.trim().parse().unwrap_or(0))
    }

    /// Leaves out the page cache, which the kernel takes back when the job needs the room.
    pub fn memory(&self) -> u64 {
        let stat = fs::read_to_string(self.memory.join("memory.stat")).unwrap_or_default();
        field(&stat, "total_rss") + field(&stat, "total_mapped_file")
    }

    pub fn oom_kills(&self) -> u64 {
        field(
            &fs::read_to_string(self.memory.join("memory.oom_control")).unwrap_or_default(),
            "oom_kill",
        )
    }

    pub fn remove(&self) -> io::Result<()> {
        self.directories().into_iter().try_for_each(|directory| match fs::remove_dir(directory) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            result => at(directory, result),
        })
    }
}
