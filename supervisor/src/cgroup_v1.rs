//! The cgroup v1 back end: one directory in each of four hierarchies.

use std::{
    fmt::Display,
    fs,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    time::Duration,
};

use pbs_syntax::{IndexSet, RunId, Size};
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
            Some(mount.mount_point.join(Path::new(&group.pathname).strip_prefix(&mount.root).ok()?))
        };
        Some(Self {
            cpuset: find("cpuset")?,
            memory: find("memory")?,
            cpuacct: find("cpuacct")?,
            freezer: find("freezer")?,
        })
    }

    /// A run's cgroup in this pool. Making and removing cgroups is most of what a short job costs,
    /// so those that carry nothing over are kept, for whichever run next has the same first slot.
    pub fn cell(&self, run: RunId, first_slot: u32) -> Self {
        Self {
            memory: self.memory.join(run.to_string()),
            ..self.child(&format!("slot-{first_slot}"))
        }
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
        write(self.cpuacct.join("cpuacct.usage"), 0)?;
        self.directories().into_iter().try_for_each(|directory| write(directory.join("tasks"), 0))
    }

    pub fn members(&self) -> Vec<Pid> {
        let pids = fs::read_to_string(self.memory.join("cgroup.procs")).unwrap_or_default();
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

    pub fn remove_cell(&self) -> io::Result<()> {
        remove_tree(&self.memory)
    }

    pub fn remove_pool(&self) -> io::Result<()> {
        self.directories().into_iter().try_for_each(|directory| remove_tree(directory))
    }
}

/// A cgroup goes with its files, but not with the cgroups below it.
fn remove_tree(cgroup: &Path) -> io::Result<()> {
    match fs::remove_dir(cgroup) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        Err(error) if error.kind() == ErrorKind::ResourceBusy => {}
        result => return at(cgroup, result),
    }
    let mut children =
        fs::read_dir(cgroup)?.flatten().map(|entry| entry.path()).filter(|path| path.is_dir());
    children.try_for_each(|child| remove_tree(&child))?;
    at(cgroup, fs::remove_dir(cgroup))
}
