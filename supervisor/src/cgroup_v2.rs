//! The cgroup v2 back end.

use std::{fs, io, path::PathBuf, time::Duration};

use pbs_syntax::{IndexSet, Size};
use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use crate::{
    at,
    cgroup::{self, Cgroup, make_readable, remove_tree, sum_of, write},
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CgroupV2(pub(crate) PathBuf);

impl CgroupV2 {
    /// Gives the cgroups below this one the controllers that jobs need.
    pub(crate) fn hand_down_controllers(&self) -> io::Result<()> {
        write(&self.0, "cgroup.subtree_control", "+cpuset +memory +pids")
    }
}

impl Cgroup for CgroupV2 {
    fn create(&self, cpus: &IndexSet, numa_nodes: &IndexSet) -> io::Result<()> {
        make_readable(&self.0)?;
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

    fn limit_processes(&self, most: u64) -> io::Result<()> {
        write(&self.0, "pids.max", most)
    }

    fn refused_forks(&self) -> u64 {
        sum_of(&self.0, "pids.events", &["max"])
    }

    fn deny(&self, devices: &[(u32, u32)]) -> io::Result<()> {
        let instruction = |code: u8, registers: u8, offset: i16, value: u32| {
            let ([a, b], [c, d, e, f]) = (offset.to_le_bytes(), value.to_le_bytes());
            [code, registers, a, b, c, d, e, f]
        };
        let load = |register: u8, offset| instruction(0x61, 0x10 | register, offset, 0);
        let skip_unless = |register, value, count| instruction(0x55, register, count, value);
        let answer = |is_allowed: bool| {
            [instruction(0xb7, 0, 0, is_allowed.into()), instruction(0x95, 0, 0, 0)]
        };
        // The kernel passes the kind of device in the low half of a word, then its major and minor number.
        const CHARACTER: u32 = 2;
        let mut program = vec![load(2, 0), instruction(0x57, 2, 0, 0xffff), load(3, 4), load(4, 8)];
        for &(major, minor) in devices {
            program.extend([
                skip_unless(2, CHARACTER, 4),
                skip_unless(3, major, 3),
                skip_unless(4, minor, 2),
            ]);
            program.extend(answer(false));
        }
        program.extend(answer(true));
        at(&self.0, crate::sys::filter_devices(&fs::File::open(&self.0)?, &program))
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

    fn freeze(&self) -> bool {
        write(&self.0, "cgroup.freeze", 1).is_ok()
            && sum_of(&self.0, "cgroup.events", &["frozen"]) == 1
    }

    fn thaw(&self) {
        let _ = write(&self.0, "cgroup.freeze", 0);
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

#[cfg(test)]
mod tests {
    use std::{process::Command, thread};

    use procfs::process::Process;

    use super::*;

    /// Freezing needs no controller, so it also works where they are all taken by cgroup v1.
    #[test]
    #[ignore = "needs root"]
    fn a_frozen_process_ignores_sigcont_and_can_be_killed() {
        let me = Process::myself().unwrap();
        let mount = me.mountinfo().unwrap().into_iter().find(|mount| mount.fs_type == "cgroup2");
        let own = me.cgroups().unwrap().0.into_iter().find(|group| group.hierarchy == 0).unwrap();
        let top = mount.unwrap().mount_point;
        let cgroup =
            CgroupV2(format!("{}{}/kube-pbs-test-{}", top.display(), own.pathname, me.pid).into());
        fs::create_dir(&cgroup.0).unwrap();
        let mut busy = Command::new("sh").args(["-c", "while :; do :; done"]).spawn().unwrap();
        write(&cgroup.0, "cgroup.procs", busy.id()).unwrap();
        let within_seconds = |is_so: &dyn Fn() -> bool| {
            (0..1000).any(|_| {
                thread::sleep(Duration::from_millis(10));
                is_so()
            })
        };

        let is_frozen = within_seconds(&|| cgroup.freeze());
        crate::sys::send_signal(busy.id() as i32, libc::SIGCONT);
        let (is_still_frozen, used) = (within_seconds(&|| cgroup.freeze()), cgroup.cpu_time());
        cgroup.thaw();
        let has_resumed = within_seconds(&|| cgroup.cpu_time() > used + Duration::from_millis(20));
        cgroup.freeze();
        cgroup.kill();
        let is_dead = within_seconds(&|| cgroup.members().is_empty());
        busy.kill().and_then(|()| busy.wait()).and_then(|_| cgroup.remove()).unwrap();
        assert_eq!([is_frozen, is_still_frozen, has_resumed, is_dead], [true; 4]);
    }
}
