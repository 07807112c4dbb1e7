//! The cgroup v2 back end.

use std::{fs, io, path::PathBuf, time::Duration};

use pbs_syntax::{IndexSet, Size};
use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use crate::{
    at,
    cgroup::{self, Cgroup, remove_tree, sum_of, write},
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CgroupV2(pub(crate) PathBuf);

impl CgroupV2 {
    /// Gives the cgroups below this one the controllers that jobs need.
    pub(crate) fn hand_down_controllers(&self) -> io::Result<()> {
        write(&self.0, "cgroup.subtree_control", "+cpuset +memory")
    }
}

impl Cgroup for CgroupV2 {
    fn create(&self, cpus: &IndexSet, numa_nodes: &IndexSet) -> io::Result<()> {
        at(&self.0, fs::create_dir_all(&self.0))?;
        write(&self.0, "cpuset.mems", numa_nodes)?;
        write(&self.0, "cpuset.cpus", cpus)
    }

    fn limit_memory(&self, Size(bytes): Size) -> io::Result<()> {
        write(&self.0, "memory.max", bytes)?;
        // It exists only where swap is accounted.
        if self.0.join("memory.swap.max").exists() {
            write(&self.0, "memory.swap.max", 0)
        } else {
            Ok(())
        }
    }

    fn enter(&self) -> io::Result<()> {
        write(&self.0, "cgroup.procs", 0)
    }

    fn members(&self) -> Vec<Pid> {
        cgroup::members(&self.0)
    }

    fn kill(&self) {
        // Before Linux 5.14 there is no such file, and the caller's own signals must do.
        let _ = write(&self.0, "cgroup.kill", 1);
    }

    fn cpu_time(&self) -> Duration {
        Duration::from_micros(sum_of(&self.0, "cpu.stat", &["usage_usec"]))
    }

    fn memory(&self) -> u64 {
        sum_of(&self.0, "memory.stat", &["anon", "file_mapped"])
    }

    fn oom_kills(&self) -> u64 {
        sum_of(&self.0, "memory.events", &["oom_kill"])
    }

    fn remove(&self) -> io::Result<()> {
        remove_tree(&self.0)
    }
}
