//! What the two versions of cgroups have in common.

use std::{
    fmt::Display,
    fs,
    io::{self, ErrorKind},
    os::unix::fs::PermissionsExt,
    path::Path,
    time::Duration,
};

use pbs_syntax::{IndexSet, Size};
use rustix::process::Pid;

use crate::at;

pub(crate) const ROOT: &str = "/sys/fs/cgroup";

/// Whatever the umask, a job's user must be able to read its limits: an `mpirun` that cannot
/// starts a rank for each core of the machine.
pub(crate) fn make_readable(directory: &Path) -> io::Result<()> {
    at(directory, fs::create_dir_all(directory))?;
    at(directory, fs::set_permissions(directory, fs::Permissions::from_mode(0o755)))
}

pub(crate) trait Cgroup {
    /// Safe to repeat.
    fn create(&self, cpus: &IndexSet, numa_nodes: &IndexSet) -> io::Result<()>;
    /// Swap counts too, or a job over its limit would crawl instead of ending.
    fn limit_memory(&self, limit: Size) -> io::Result<()>;
    fn limit_processes(&self, most: u64) -> io::Result<()>;
    /// A count that goes up with each fork that the limit refuses.
    fn refused_forks(&self) -> u64;
    /// Forbids these character devices, given by major and minor number.
    fn deny(&self, devices: &[(u32, u32)]) -> io::Result<()>;
    /// Moves the calling process in. It must have one thread.
    fn enter(&self) -> io::Result<()>;
    fn members(&self) -> Vec<Pid>;
    /// Kills every member, and lets none fork its way out.
    fn kill(&self);
    /// Has every member stop, which no signal undoes, and returns whether all have.
    fn freeze(&self) -> bool;
    fn thaw(&self);
    fn cpu_time(&self) -> Duration;
    /// Leaves out the page cache, which the kernel takes back when the job needs the room.
    fn memory(&self) -> u64;
    fn oom_kills(&self) -> u64;
    fn remove(&self) -> io::Result<()>;
}

pub(crate) fn write(cgroup: &Path, file: &str, value: impl Display) -> io::Result<()> {
    let path = cgroup.join(file);
    at(&path, fs::write(&path, value.to_string()))
}

/// Empty if the cgroup is gone.
pub(crate) fn read(cgroup: &Path, file: &str) -> String {
    fs::read_to_string(cgroup.join(file)).unwrap_or_default()
}

/// The sum of these keys in a file of `key value` lines.
pub(crate) fn sum_of(cgroup: &Path, file: &str, keys: &[&str]) -> u64 {
    let text = read(cgroup, file);
    let fields = text.lines().filter_map(|line| line.split_once(' '));
    fields
        .filter(|(key, _)| keys.contains(key))
        .filter_map(|(_, value)| value.parse::<u64>().ok())
        .sum()
}

pub(crate) fn members(cgroup: &Path) -> Vec<Pid> {
    read(cgroup, "cgroup.procs")
        .lines()
        .filter_map(|pid| Pid::from_raw(pid.parse().ok()?))
        .collect()
}

/// A cgroup goes with its files, but not with the cgroups below it.
pub fn remove_tree(cgroup: &Path) -> io::Result<()> {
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
