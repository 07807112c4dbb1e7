//! One interface to the ways of confining a job.

use std::{io, time::Duration};

use pbs_syntax::{IndexSet, Size};
use rustix::{
    process::{Pid, Signal, kill_process},
    thread::{CpuSet, sched_setaffinity},
};
use serde::{Deserialize, Serialize};

use crate::{Task, cgroup_v1::CgroupV1, processes, record::Header};

/// The part of a node that all its jobs together are held to.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Pool {
    CgroupV1(CgroupV1),
    /// Only a CPU mask, which a job can widen, and memory that is polled.
    Affinity,
}

impl Pool {
    /// The pool called `name` below this process's cgroup, if cgroups are to be had.
    pub fn named(name: &str) -> Self {
        let cgroup = CgroupV1::own().filter(CgroupV1::is_writable);
        cgroup.map_or(Self::Affinity, |own| Self::CgroupV1(own.child(name)))
    }

    pub fn create(&self, cpus: &IndexSet, numa_nodes: &IndexSet, memory: Size) -> io::Result<()> {
        match self {
            Self::CgroupV1(cgroup) => cgroup.create(cpus, numa_nodes, Some(memory)),
            Self::Affinity => Ok(()),
        }
    }

    pub fn remove(&self) -> io::Result<()> {
        match self {
            Self::CgroupV1(cgroup) => cgroup.remove_pool(),
            Self::Affinity => Ok(()),
        }
    }
}

impl Header {
    pub(crate) fn cell(&self) -> Cell {
        match &self.pool {
            Pool::CgroupV1(pool) => {
                Cell::CgroupV1(pool.cell(self.run, self.slice.cores.first().unwrap_or(0)))
            }
            Pool::Affinity => Cell::Affinity,
        }
    }
}

/// The part of a pool that one run is held to.
pub(crate) enum Cell {
    CgroupV1(CgroupV1),
    Affinity,
}

impl Cell {
    pub fn create(&self, task: &Task) -> io::Result<()> {
        match self {
            Self::CgroupV1(cgroup) => {
                cgroup.create(&task.cpus, &task.numa_nodes, task.header.slice.memory_limit())
            }
            Self::Affinity => Ok(()),
        }
    }

    /// Confines the calling process, which must have one thread.
    pub fn enter(&self, cpus: &IndexSet) -> io::Result<()> {
        let mut mask = CpuSet::new();
        match self {
            Self::CgroupV1(cgroup) => {
                cgroup.enter()?;
                // The cpuset decides; a mask inherited from the agent would narrow it further.
                (0..CpuSet::MAX_CPU).for_each(|cpu| mask.set(cpu));
            }
            Self::Affinity => cpus.iter().for_each(|cpu| mask.set(cpu as usize)),
        }
        Ok(sched_setaffinity(None, &mask)?)
    }

    /// Signals every process of the run. Only its supervisor can find them all.
    pub fn signal(&self, signal: Signal) {
        let send = || {
            let descendants =
                processes::descendants().into_iter().filter_map(|stat| Pid::from_raw(stat.pid));
            descendants.for_each(|pid| _ = kill_process(pid, signal));
        };
        match self {
            Self::CgroupV1(cgroup) if signal == Signal::KILL => cgroup.while_frozen(send),
            _ => send(),
        }
    }

    /// CPU time so far, given that of the supervisor's `reaped` children, and resident bytes now.
    pub fn measure(&self, reaped: Duration) -> (Duration, u64) {
        match self {
            Self::CgroupV1(cgroup) => (cgroup.cpu_time(), cgroup.memory()),
            Self::Affinity => {
                let live = processes::descendants();
                (reaped + processes::cpu_time(&live), processes::memory(&live))
            }
        }
    }

    /// Whether the run has outgrown its memory, given the highest figure measured.
    pub fn is_out_of_memory(&self, peak: u64, limit: Option<Size>) -> bool {
        match self {
            Self::CgroupV1(cgroup) => cgroup.oom_kills() > 0,
            Self::Affinity => limit.is_some_and(|limit| peak > limit.0),
        }
    }

    pub fn remove(&self) -> io::Result<()> {
        match self {
            Self::CgroupV1(cgroup) => cgroup.remove_cell(),
            Self::Affinity => Ok(()),
        }
    }
}
