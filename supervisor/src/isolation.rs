//! One interface to the ways of confining a job.

use std::{
    fs, io,
    time::{Duration, Instant},
};

use pbs_syntax::{IndexSet, RunId, Size};
use rustix::{
    fs::{major, minor},
    process::{Pid, Signal, kill_process},
    thread::{CpuSet, sched_setaffinity},
};
use serde::{Deserialize, Serialize};

use crate::{
    Task, cgroup::Cgroup, cgroup_v1::CgroupV1, cgroup_v2::CgroupV2, keeper, processes,
    record::Header,
};

const PROCESSES_PER_CPU: u64 = 4096;

/// How many processes and threads the machine has room for, pods' and the system's included.
#[derive(Clone, Copy)]
pub struct ProcessTable(u64);

impl ProcessTable {
    pub fn of_host() -> io::Result<Self> {
        use procfs::sys::kernel::{pid_max, threads_max};
        let most = pid_max().and_then(|pids| Ok(threads_max()?.min(pids.unsigned_abs())));
        most.map(|most| Self(most.into())).map_err(io::Error::other)
    }

    /// It is also well below the kernel's default limit for one user, whose other jobs go on.
    pub fn share_of_run(self, cpus: &IndexSet) -> u64 {
        (PROCESSES_PER_CPU * cpus.len()).min(self.0 / 4)
    }
}

/// The part of a node that all its jobs together are held to.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Pool {
    CgroupV2(CgroupV2),
    CgroupV1(CgroupV1),
    /// Only a CPU mask, which a job can widen, and memory that is polled.
    Affinity,
}

impl Pool {
    /// A sandbox node's pool: below this process's cgroup, if cgroups are to be had there.
    pub fn named(name: &str) -> Self {
        CgroupV1::find(true).map_or(Self::Affinity, |own| Self::CgroupV1(own.child(name)))
    }

    /// The pool of a real host, which never goes without cgroups.
    pub fn of_host() -> io::Result<Self> {
        let v2 =
            keeper::service_cgroup().map(|service| Self::CgroupV2(CgroupV2(service.join("jobs"))));
        let v1 = || CgroupV1::find(false).map(|top| Self::CgroupV1(top.child("kube-pbs")));
        v2.or_else(v1).ok_or_else(|| io::Error::other("the host has neither cgroup v2 nor the v1 controllers cpuset, memory, cpuacct, freezer and devices"))
    }

    /// The CPUs that a host's pool may have, whatever the agent's own pod is held to.
    pub fn host_cpus(&self) -> io::Result<IndexSet> {
        let list = match self {
            Self::CgroupV1(pool) => pool.cpus_of_parent(),
            _ => fs::read_to_string("/sys/devices/system/cpu/online")?,
        };
        list.trim().parse().map_err(io::Error::other)
    }

    pub fn create(&self, cpus: &IndexSet, numa_nodes: &IndexSet) -> io::Result<()> {
        match self {
            // The fence may have made it a partition of fewer CPUs, which must stay as it is.
            Self::CgroupV2(pool) if pool.0.exists() => pool.hand_down_controllers(),
            Self::CgroupV2(pool) => {
                pool.create(cpus, numa_nodes).and_then(|()| pool.hand_down_controllers())
            }
            Self::CgroupV1(pool) => pool.create(cpus, numa_nodes),
            Self::Affinity => Ok(()),
        }
    }

    fn cgroup(&self) -> Option<&dyn Cgroup> {
        match self {
            Self::CgroupV2(pool) => Some(pool),
            Self::CgroupV1(pool) => Some(pool),
            Self::Affinity => None,
        }
    }

    /// Leaves the rest of the machine a quarter.
    pub fn limit_processes(&self, ProcessTable(size): ProcessTable) -> io::Result<()> {
        self.cgroup().map_or(Ok(()), |pool| pool.limit_processes(size / 4 * 3))
    }

    /// Returns false, and does nothing, if the jobs use more than that now.
    pub fn limit_memory(&self, limit: Size) -> io::Result<bool> {
        let Some(pool) = self.cgroup() else { return Ok(true) };
        if pool.memory() > limit.0 { Ok(false) } else { pool.limit_memory(limit).map(|()| true) }
    }

    /// Kills the runs that are not `known`, and returns them. With its record a run has lost its
    /// socket, so it would be reported lost and yet go on using cores that are given out again.
    /// For the same reason, one that outlasts `patience` is an error.
    pub fn end_strays(&self, known: &[RunId], patience: Duration) -> io::Result<Vec<RunId>> {
        let directory = match self {
            Self::CgroupV2(pool) => &pool.0,
            Self::CgroupV1(pool) => pool.runs_directory(),
            Self::Affinity => return Ok(Vec::new()),
        };
        let names = crate::at(directory, fs::read_dir(directory))?.flatten();
        let runs = names.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let strays: Vec<RunId> = runs.filter(|run| !known.contains(run)).collect();
        for name in strays.iter().map(RunId::to_string) {
            let since = Instant::now();
            while let members @ [_, ..] = &crate::cgroup::members(&directory.join(&name))[..] {
                members.iter().for_each(|pid| _ = kill_process(*pid, Signal::KILL));
                if let Self::CgroupV1(pool) = self {
                    pool.thaw_any_of(members);
                }
                if since.elapsed() > patience {
                    return Err(io::Error::other(format!(
                        "process {} of run {name}, whose record is gone, does not die; mend the file system or device that it waits for, or reboot",
                        members[0].as_raw_pid()
                    )));
                }
                std::thread::sleep(Duration::from_millis(20));
            }
            // Nor can its supervisor start anything now.
            let _ = crate::cgroup::remove_tree(&directory.join(name));
        }
        Ok(strays)
    }

    pub fn remove(&self) -> io::Result<()> {
        match self {
            Self::CgroupV2(pool) => pool.remove(),
            Self::CgroupV1(pool) => pool.remove_pool(),
            Self::Affinity => Ok(()),
        }
    }
}

/// The part of a pool that one run is held to: a cgroup, or else a CPU mask.
pub(crate) struct Cell(pub Option<Box<dyn Cgroup>>);

impl Cell {
    pub fn of(header: &Header) -> Self {
        Self(match &header.pool {
            Pool::CgroupV2(pool) => Some(Box::new(CgroupV2(pool.0.join(header.run.to_string())))),
            Pool::CgroupV1(pool) if header.borrows_slot => {
                Some(Box::new(pool.child(&header.run.to_string())))
            }
            Pool::CgroupV1(pool) => {
                Some(Box::new(pool.cell(header.run, header.slice.cores.first().unwrap_or(0))))
            }
            Pool::Affinity => None,
        })
    }

    pub fn create(&self, task: &Task) -> io::Result<()> {
        let Some(cgroup) = &self.0 else { return Ok(()) };
        cgroup.create(&task.cpus, &task.numa_nodes)?;
        cgroup.limit_processes(task.most_processes)?;
        if !task.denied_devices.is_empty() {
            let numbers = |path: &std::path::PathBuf| {
                crate::at(path, rustix::fs::stat(path))
                    .map(|found| (major(found.st_rdev), minor(found.st_rdev)))
            };
            cgroup
                .deny(&task.denied_devices.iter().map(numbers).collect::<io::Result<Vec<_>>>()?)?;
        }
        task.memory_limit.map_or(Ok(()), |limit| cgroup.limit_memory(limit))
    }

    /// Confines the calling process, which must have one thread.
    pub fn enter(&self, cpus: &IndexSet) -> io::Result<()> {
        let mut mask = CpuSet::new();
        match &self.0 {
            Some(cgroup) => {
                cgroup.enter()?;
                // The cpuset decides; a mask inherited from the agent would narrow it further.
                (0..CpuSet::MAX_CPU).for_each(|cpu| mask.set(cpu));
            }
            None => cpus.iter().for_each(|cpu| mask.set(cpu as usize)),
        }
        Ok(sched_setaffinity(None, &mask)?)
    }

    /// Signals every process of the run. Only its supervisor can find them all.
    pub fn signal(&self, signal: Signal) {
        self.0.iter().filter(|_| signal == Signal::KILL).for_each(|cgroup| cgroup.kill());
        let descendants =
            processes::descendants().into_iter().filter_map(|stat| Pid::from_raw(stat.pid));
        descendants.for_each(|pid| _ = kill_process(pid, signal));
    }

    /// Has every process stop, and returns whether all have. Without a cgroup, that lasts only until
    /// someone sends SIGCONT.
    pub fn freeze(&self) -> bool {
        if let Some(cgroup) = &self.0 {
            return cgroup.freeze();
        }
        let mut awake = processes::descendants();
        awake.retain(|process| !matches!(process.state, 'T' | 't'));
        awake.iter().for_each(|process| crate::sys::send_signal(process.pid, libc::SIGSTOP));
        // One that waits in the kernel, as for a stopped child of `vfork`, stops on its way out.
        awake.iter().all(|process| matches!(process.state, 'D' | 'Z'))
    }

    /// Follow it with SIGCONT, for a run without a cgroup.
    pub fn thaw(&self) {
        self.0.iter().for_each(|cgroup| cgroup.thaw());
    }

    pub fn refused_forks(&self) -> u64 {
        self.0.as_ref().map_or(0, |cgroup| cgroup.refused_forks())
    }

    pub fn members(&self) -> Vec<Pid> {
        let below =
            || processes::descendants().iter().filter_map(|stat| Pid::from_raw(stat.pid)).collect();
        self.0.as_ref().map_or_else(below, |cgroup| cgroup.members())
    }

    /// CPU time so far, given that of the supervisor's `reaped` children, and resident bytes now.
    pub fn measure(&self, reaped: Duration) -> (Duration, u64) {
        match &self.0 {
            Some(cgroup) => (cgroup.cpu_time(), cgroup.memory()),
            None => {
                let live = processes::descendants();
                (reaped + processes::cpu_time(&live), processes::memory(&live))
            }
        }
    }

    /// Whether the run has outgrown its memory, given what it uses now.
    pub fn is_out_of_memory(&self, used: u64, limit: Option<Size>) -> bool {
        self.0
            .as_ref()
            .map_or(limit.is_some_and(|limit| used > limit.0), |cgroup| cgroup.oom_kills() > 0)
    }

    pub fn remove(&self) -> io::Result<()> {
        self.0.as_ref().map_or(Ok(()), |cgroup| cgroup.remove())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stray_that_stays_is_named() {
        let top = tempfile::tempdir().unwrap();
        let run = top.path().join("7b0c7f0e-2f0b-4c0e-9f63-0d6f4f5a8a11.1");
        fs::create_dir(&run).unwrap();
        // A plain file goes on listing it, as the kernel does one that cannot die.
        let mut stray = std::process::Command::new("sleep").arg("600").spawn().unwrap();
        fs::write(run.join("cgroup.procs"), stray.id().to_string()).unwrap();
        let result = Pool::CgroupV2(CgroupV2(top.path().into())).end_strays(&[], Duration::ZERO);
        stray.kill().and_then(|()| stray.wait()).unwrap();
        assert!(result.unwrap_err().to_string().contains(&format!("process {} ", stray.id())));
    }
}
