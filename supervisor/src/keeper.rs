//! The keeper: the process that holds a real host's place for jobs open, whatever becomes of pods.
//!
//! It is the main process of the delegated systemd unit, and the first process of the PID namespace
//! that all the node's jobs share. From in there no pod's process can be seen or signalled, even
//! one with the job's uid. One namespace for all keeps pids, and names like `/tmp/x.$$`, unique.

use std::{
    ffi::CString,
    fs::{self, File},
    io,
    os::{
        fd::AsFd,
        unix::net::{UnixListener, UnixStream},
    },
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use procfs::{FromBufRead, MountEntry};
use rustix::{
    fs::Mode,
    mount::{self, MountFlags, MountPropagationFlags},
    process::{self, Pid, Resource, Rlimit, Signal, WaitOptions},
    thread::{UnshareFlags, move_into_link_name_space},
};

use crate::{at, cgroup, cgroup_v2::CgroupV2, socket_in, sys};

const SLICE: &str = "kubepbs.slice";
const UNIT: &str = "kube-pbs.service";
const TIMEOUT: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(20);
/// Room for MPI's sockets, without slowing programs that close every possible descriptor.
const OPEN_FILES: u64 = 65_536;

/// The unit's cgroup, on a host with cgroup v2. Without systemd the same path is made by hand.
pub(crate) fn service_cgroup() -> Option<PathBuf> {
    let root = Path::new(cgroup::ROOT);
    root.join("cgroup.controllers").exists().then(|| root.join(SLICE).join(UNIT))
}

fn is_delegated() -> bool {
    service_cgroup().is_some() && Path::new("/run/systemd/system").exists()
}

/// The keeper's pid, if one is listening in `directory`.
fn find(directory: &Path) -> io::Result<Pid> {
    let (_handle, socket) = socket_in(directory)?;
    Ok(rustix::net::sockopt::socket_peercred(UnixStream::connect(socket)?)?.pid)
}

fn wait_until(mut is_done: impl FnMut() -> io::Result<()>) -> io::Result<()> {
    let since = Instant::now();
    loop {
        match is_done() {
            Err(_) if since.elapsed() < TIMEOUT => thread::sleep(POLL),
            result => return result,
        }
    }
}

/// Starts `program` as the keeper, unless one is running.
pub fn ensure(program: &Path, directory: &Path) -> io::Result<()> {
    if find(directory).is_ok() {
        // It may be of a version that needed fewer.
        return service_cgroup().map_or(Ok(()), |service| hand_down_controllers(&service));
    }
    at(directory, fs::create_dir_all(directory))?;
    let mut command = Command::new(if is_delegated() { Path::new("systemd-run") } else { program });
    if is_delegated() {
        command.args([
            "--quiet",
            "--collect",
            "--unit",
            UNIT,
            "--slice",
            SLICE,
            "--description=kube-pbs jobs",
        ]);
        let properties =
            ["Delegate=yes", "TasksMax=infinity", "OOMPolicy=continue", "KillSignal=SIGKILL"];
        command.args(properties.map(|property| format!("--property={property}"))).arg(program);
    }
    command
        .arg("keeper")
        .arg(directory)
        .env_clear()
        .env("PATH", "/usr/bin:/bin")
        .stdin(Stdio::null());
    let mut starter = at(Path::new(command.get_program()).to_owned().as_path(), command.spawn())?;
    let result = wait_until(|| match starter.try_wait()? {
        Some(status) if !status.success() => Ok(()),
        _ => find(directory).map(drop),
    });
    result
        .and(find(directory).map(drop))
        .map_err(|error| io::Error::other(format!("the keeper did not start: {error}")))
}

/// Kills the keeper, and with it every process of every job.
pub fn stop(directory: &Path) -> io::Result<()> {
    if let Ok(keeper) = find(directory) {
        process::kill_process(keeper, Signal::KILL)?;
    }
    match service_cgroup() {
        Some(_) if is_delegated() => {
            Command::new("systemctl").args(["stop", SLICE]).status().map(drop)
        }
        Some(service) => wait_until(|| cgroup::remove_tree(service.parent().unwrap_or(&service))),
        None => wait_until(|| crate::Pool::of_host()?.remove()),
    }
}

/// Takes this process out of the cgroups of the pod that started it, which die with that pod.
fn leave_pod() -> io::Result<()> {
    let _ = fs::write("/proc/self/oom_score_adj", "-1000");
    let Some(service) = service_cgroup() else {
        let mut hierarchies = fs::read_dir(cgroup::ROOT)?
            .flatten()
            .map(|entry| entry.path())
            .filter(|top| top.join("cgroup.procs").exists());
        return hierarchies.try_for_each(|top| cgroup::write(&top, "cgroup.procs", 0));
    };
    // Processes may live only in leaves.
    let leaf = service.join("supervisors");
    at(&leaf, fs::create_dir_all(&leaf))?;
    cgroup::write(&leaf, "cgroup.procs", 0)?;
    hand_down_controllers(&service)
}

fn hand_down_controllers(service: &Path) -> io::Result<()> {
    // Above a delegated unit, only systemd may write.
    let ours: Vec<_> = service.ancestors().take(if is_delegated() { 1 } else { 3 }).collect();
    ours.into_iter()
        .rev()
        .try_for_each(|cgroup| CgroupV2(cgroup.to_owned()).hand_down_controllers())
}

/// Is the keeper.
pub fn keep(directory: &Path) -> io::Result<()> {
    // Under systemd it leads a session already.
    let _ = process::setsid();
    process::chdir("/")?;
    process::umask(Mode::from(0o022));
    leave_pod()?;
    process::umask(Mode::from(0o077));
    sys::outlive_polite_signals();
    sys::unshare(UnshareFlags::NEWPID | UnshareFlags::NEWNS)?;
    // What the host mounts later still reaches the jobs, and nothing goes the other way.
    mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    let first = sys::fork(|| {
        let Err(error) = hold_namespace(directory);
        eprintln!("kube-pbs: the keeper failed: {error}");
        1
    })?;
    crate::spawner::leave_pods_log()?;
    process::waitpid(Some(first), WaitOptions::empty())?;
    Err(io::Error::other("the jobs' namespace has ended"))
}

/// Where the host hides users' processes from each other, so must the jobs' own `/proc`.
fn hosts_proc_options() -> io::Result<CString> {
    // Any user can make a FUSE mount whose name is not UTF-8.
    let table = String::from_utf8_lossy(&fs::read("/proc/mounts")?).into_owned();
    let mounts = Vec::<MountEntry>::from_buf_read(table.as_bytes()).map_err(io::Error::other)?;
    let options =
        mounts.into_iter().rfind(|mount| mount.fs_file == "/proc").map(|top| top.fs_mntops);
    let hiding =
        options.into_iter().flatten().filter(|(name, _)| name == "hidepid" || name == "gid");
    let words: Vec<_> =
        hiding.filter_map(|(name, value)| Some(format!("{name}={}", value?))).collect();
    Ok(CString::new(words.join(","))?)
}

fn hold_namespace(directory: &Path) -> io::Result<std::convert::Infallible> {
    mount::mount(
        "proc",
        "/proc",
        "proc",
        MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC,
        hosts_proc_options()?.as_c_str(),
    )?;
    sys::disown_children();
    let (_handle, socket) = socket_in(directory)?;
    let _ = fs::remove_file(&socket);
    let listener = at(directory, UnixListener::bind(socket))?;
    crate::spawner::leave_pods_log()?;
    // A caller wants only the pid that the kernel gives it on connecting.
    loop {
        let _ = listener.accept();
    }
}

/// Makes this process's later children the host's rather than the pod's, and puts them where jobs live.
pub(crate) fn join(directory: &Path) -> io::Result<()> {
    leave_pod()?;
    take_hosts_limits()?;
    let keeper = find(directory)?.as_raw_pid();
    let namespaces = ["pid", "mnt"].map(|kind| File::open(format!("/proc/{keeper}/ns/{kind}")));
    namespaces
        .into_iter()
        .try_for_each(|namespace| Ok(move_into_link_name_space(namespace?.as_fd(), None)?))
}

/// The limits of the host's first process, with all the locked memory that RDMA wants.
fn take_hosts_limits() -> io::Result<()> {
    let hosts = procfs::process::Process::new(1)
        .and_then(|first| first.limits())
        .map_err(io::Error::other)?;
    let value = |limit| match limit {
        procfs::process::LimitValue::Value(value) => Some(value),
        procfs::process::LimitValue::Unlimited => None,
    };
    let same = |limit: procfs::process::Limit| Rlimit {
        current: value(limit.soft_limit),
        maximum: value(limit.hard_limit),
    };
    let files = same(hosts.max_open_files);
    let limits = [
        (Resource::Core, same(hosts.max_core_file_size)),
        (Resource::Stack, same(hosts.max_stack_size)),
        (Resource::Nproc, same(hosts.max_processes)),
        (
            Resource::Nofile,
            Rlimit { current: files.maximum.map(|most| most.min(OPEN_FILES)), ..files },
        ),
        (Resource::Memlock, same(hosts.max_locked_memory)),
        (Resource::Memlock, Rlimit { current: None, maximum: None }),
    ];
    // A host that is itself a container may forbid raising one.
    limits.into_iter().for_each(|(resource, limit)| _ = process::setrlimit(resource, limit));
    Ok(())
}
