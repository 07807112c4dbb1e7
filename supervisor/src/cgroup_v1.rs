//! The cgroup v1 back end: one directory in each of six hierarchies.

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use pbs_syntax::{IndexSet, RunId, Size};
use procfs::process::Process;
use rustix::{
    fs::Access,
    process::{Pid, Signal, kill_process},
};
use serde::{Deserialize, Serialize};

use crate::{
    at,
    cgroup::{self, Cgroup, make_readable, read, remove_tree, sum_of, write},
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CgroupV1 {
    cpuset: PathBuf,
    memory: PathBuf,
    cpuacct: PathBuf,
    freezer: PathBuf,
    /// Made only for a run that is denied a device.
    devices: PathBuf,
    /// Records of earlier versions have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pids: Option<PathBuf>,
}

impl CgroupV1 {
    /// The top of the hierarchies, or this process's `own` place in them, if it can be written to.
    pub(crate) fn find(own: bool) -> Option<Self> {
        let me = Process::myself().ok()?;
        let (groups, mounts) = (me.cgroups().ok()?.0, me.mountinfo().ok()?.0);
        let find = |controller: &str| {
            // A later mount hides an earlier one at the same place.
            let mut mounts = mounts.iter().filter(|mount| {
                mount.fs_type == "cgroup" && mount.mount_point.starts_with(cgroup::ROOT)
            });
            let mount = mounts.rfind(|mount| mount.super_options.contains_key(controller))?;
            let group = groups
                .iter()
                .find(|group| group.controllers.iter().any(|name| name == controller))?;
            let below = if own {
                Path::new(&group.pathname).strip_prefix(&mount.root).ok()?
            } else {
                Path::new("")
            };
            Some(mount.mount_point.join(below))
                .filter(|directory| rustix::fs::access(directory, Access::WRITE_OK).is_ok())
        };
        Some(Self {
            cpuset: find("cpuset")?,
            memory: find("memory")?,
            cpuacct: find("cpuacct")?,
            freezer: find("freezer")?,
            devices: find("devices")?,
            pids: find("pids"),
        })
    }

    pub(crate) fn child(&self, name: &str) -> Self {
        Self {
            cpuset: self.cpuset.join(name),
            memory: self.memory.join(name),
            cpuacct: self.cpuacct.join(name),
            freezer: self.freezer.join(name),
            devices: self.devices.join(name),
            pids: self.pids.as_ref().map(|pids| pids.join(name)),
        }
    }

    /// A run's cgroup in this pool. Making and removing cgroups is most of what a short job costs,
    /// so those that carry nothing over are kept, for whichever run next has the same first slot.
    pub(crate) fn cell(&self, run: RunId, first_slot: u32) -> Self {
        Self {
            memory: self.memory.join(run.to_string()),
            devices: self.devices.join(run.to_string()),
            ..self.child(&format!("slot-{first_slot}"))
        }
    }

    fn directories(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.cpuset, &self.memory, &self.cpuacct, &self.freezer].into_iter().chain(&self.pids)
    }

    pub(crate) fn cpus_of_parent(&self) -> String {
        read(self.cpuset.parent().unwrap_or(&self.cpuset), "cpuset.cpus")
    }

    /// The one hierarchy in which every run has a cgroup of its own.
    pub(crate) fn runs_directory(&self) -> &Path {
        &self.memory
    }

    /// A frozen process dies only once it is thawed, and a run's name does not tell its freezer.
    pub(crate) fn thaw_any_of(&self, processes: &[Pid]) {
        for entry in fs::read_dir(&self.freezer).into_iter().flatten().flatten() {
            if cgroup::members(&entry.path()).iter().any(|pid| processes.contains(pid)) {
                let _ = write(&entry.path(), "freezer.state", "THAWED");
            }
        }
    }

    pub(crate) fn remove_pool(&self) -> io::Result<()> {
        self.directories().chain([&self.devices]).try_for_each(|directory| remove_tree(directory))
    }
}

impl Cgroup for CgroupV1 {
    fn create(&self, cpus: &IndexSet, numa_nodes: &IndexSet) -> io::Result<()> {
        self.directories().try_for_each(|directory| make_readable(directory))?;
        write(&self.cpuacct, "cpuacct.usage", 0)?;
        // The root cpuset balances these CPUs already. With the flag set here as well, the kernel
        // would rebuild its scheduling domains for every job.
        write(&self.cpuset, "cpuset.sched_load_balance", 0)?;
        write(&self.cpuset, "cpuset.mems", numa_nodes)?;
        write(&self.cpuset, "cpuset.cpus", cpus)
    }

    fn limit_memory(&self, Size(bytes): Size) -> io::Result<()> {
        // This one exists only where swap is accounted, and may never be below the other.
        const WITH_SWAP: &str = "memory.memsw.limit_in_bytes";
        let has_swap = self.memory.join(WITH_SWAP).exists();
        if has_swap {
            write(&self.memory, WITH_SWAP, -1)?;
        }
        write(&self.memory, "memory.limit_in_bytes", bytes)?;
        if has_swap { write(&self.memory, WITH_SWAP, bytes) } else { Ok(()) }
    }

    fn limit_processes(&self, most: u64) -> io::Result<()> {
        self.pids.iter().try_for_each(|pids| write(pids, "pids.max", most))
    }

    fn refused_forks(&self) -> u64 {
        self.pids.as_ref().map_or(0, |pids| sum_of(pids, "pids.events", &["max"]))
    }

    fn deny(&self, devices: &[(u32, u32)]) -> io::Result<()> {
        at(&self.devices, fs::create_dir_all(&self.devices))?;
        devices.iter().try_for_each(|(major, minor)| {
            write(&self.devices, "devices.deny", format!("c {major}:{minor} rwm"))
        })
    }

    fn enter(&self) -> io::Result<()> {
        // Unlike `cgroup.procs`, this takes no system-wide lock.
        let devices = Some(&self.devices).filter(|devices| devices.exists());
        self.directories().chain(devices).try_for_each(|directory| write(directory, "tasks", 0))
    }

    fn members(&self) -> Vec<Pid> {
        cgroup::members(&self.memory)
    }

    fn kill(&self) {
        self.freeze();
        self.members().into_iter().for_each(|pid| _ = kill_process(pid, Signal::KILL));
        self.thaw();
    }

    fn freeze(&self) -> bool {
        write(&self.freezer, "freezer.state", "FROZEN").is_ok()
            && read(&self.freezer, "freezer.state").trim() == "FROZEN"
    }

    fn thaw(&self) {
        let _ = write(&self.freezer, "freezer.state", "THAWED");
    }

    fn cpu_time(&self) -> Duration {
        Duration::from_nanos(read(&self.cpuacct, "cpuacct.usage").trim().parse().unwrap_or(0))
    }

    fn memory(&self) -> u64 {
        sum_of(&self.memory, "memory.stat", &["total_rss", "total_mapped_file"])
    }

    fn oom_kills(&self) -> u64 {
        sum_of(&self.memory, "memory.oom_control", &["oom_kill"])
    }

    fn remove(&self) -> io::Result<()> {
        // Those that are named as the run are its own.
        let all = self.directories().chain([&self.devices]);
        all.filter(|directory| directory.file_name() == self.memory.file_name())
            .map(|directory| remove_tree(directory))
            .fold(Ok(()), Result::and)
    }
}
