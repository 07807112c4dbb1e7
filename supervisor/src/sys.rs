//! The system calls that have no safe wrapper. This is the project's only unsafe code.

use std::{
    ffi::{c_char, c_int},
    fs::File,
    io, mem,
    os::{
        fd::{AsRawFd, FromRawFd},
        unix::process::{CommandExt, ExitStatusExt},
    },
    process::{Command, ExitStatus},
    ptr,
    time::Duration,
};

use rustix::{
    process::{Pid, Signal},
    thread::UnshareFlags,
};

fn check(result: c_int) -> io::Result<c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Runs `child` in a copy of this process, which then exits with the code returned.
///
/// Only the spawner, supervisors and the keeper call this, and none of them ever starts a thread.
pub(crate) fn fork(child: impl FnOnce() -> i32) -> io::Result<Pid> {
    // SAFETY: with a single thread, no lock can be held by a thread that the child lacks.
    match Pid::from_raw(check(unsafe { libc::fork() })?) {
        Some(pid) => Ok(pid),
        None => {
            // A panic must not unwind into the parent's code.
            let code = std::panic::catch_unwind(std::panic::AssertUnwindSafe(child)).unwrap_or(101);
            // SAFETY: ends the process without running the parent's exit handlers.
            unsafe { libc::_exit(code) }
        }
    }
}

/// Takes any signal's number, real-time ones included. A process that is gone is no error.
pub(crate) fn send_signal(pid: i32, signal: c_int) {
    // SAFETY: touches no memory, and callers never name this process.
    unsafe { libc::kill(pid, signal) };
}

fn set_disposition(signal: c_int, handler: libc::sighandler_t) {
    // SAFETY: callers pass SIG_IGN or SIG_DFL, so no code runs in a handler.
    unsafe { libc::signal(signal, handler) };
}

/// Lets the kernel reap this process's children.
pub(crate) fn disown_children() {
    set_disposition(libc::SIGCHLD, libc::SIG_IGN);
}

pub(crate) fn die_after(seconds: u32) {
    set_disposition(libc::SIGALRM, libc::SIG_DFL);
    // SAFETY: only sets a timer.
    unsafe { libc::alarm(seconds) };
}

pub(crate) fn outlive_polite_signals() {
    block_only(&[libc::SIGTERM, libc::SIGINT, libc::SIGHUP]);
}

/// Replaces the session keyring, which would otherwise be the agent's container's, and so every
/// job's. It fails only where keyrings are of no use to a job either.
pub(crate) fn join_new_keyring() {
    // SAFETY: a null name asks for a keyring without one.
    unsafe {
        libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, ptr::null::<c_char>())
    };
}

/// Puts the user's own keyring within the session's reach, as a login does.
pub(crate) fn link_users_keyring() {
    let (user, session) = (libc::KEY_SPEC_USER_KEYRING, libc::KEY_SPEC_SESSION_KEYRING);
    // SAFETY: touches no memory.
    unsafe { libc::syscall(libc::SYS_keyctl, libc::KEYCTL_LINK, user, session) };
}

pub(crate) fn unshare(namespaces: UnshareFlags) -> io::Result<()> {
    // SAFETY: only unsharing the table of descriptors is unsafe, and that flag is taken out.
    Ok(unsafe { rustix::thread::unshare_unsafe(namespaces - UnshareFlags::FILES) }?)
}

/// Moves the calling thread, and all that it starts, into an empty network of its own.
pub fn isolate_network() -> io::Result<()> {
    unshare(UnshareFlags::NEWNET)
}

fn signal_set(signals: &[c_int]) -> libc::sigset_t {
    // SAFETY: a signal set is plain data, and these calls only write into it.
    unsafe {
        let mut set = mem::zeroed();
        libc::sigemptyset(&mut set);
        for &signal in signals {
            libc::sigaddset(&mut set, signal);
        }
        set
    }
}

fn block_only(signals: &[c_int]) {
    // SAFETY: the set is initialised, and the old mask is not asked for.
    unsafe { libc::sigprocmask(libc::SIG_SETMASK, &signal_set(signals), ptr::null_mut()) };
}

/// Returns a file that turns readable when a child ends. Polite signals are blocked as well,
/// since a supervisor that dies takes its job's result with it.
pub(crate) fn watch_children() -> io::Result<File> {
    set_disposition(libc::SIGCHLD, libc::SIG_DFL);
    block_only(&[libc::SIGCHLD, libc::SIGTERM, libc::SIGINT, libc::SIGHUP]);
    let flags = libc::SFD_CLOEXEC | libc::SFD_NONBLOCK;
    // SAFETY: the set is initialised, and the new descriptor has no other owner.
    unsafe {
        Ok(File::from_raw_fd(check(libc::signalfd(-1, &signal_set(&[libc::SIGCHLD]), flags))?))
    }
}

/// Undoes what `exec` would hand down to a job: ignored and blocked signals, and open files.
pub(crate) fn forget_inheritance() {
    (1..libc::SIGRTMIN()).for_each(|signal| set_disposition(signal, libc::SIG_DFL));
    block_only(&[]);
    // SAFETY: only marks descriptors close-on-exec. Ours are so already, should the kernel be too old.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
}

pub(crate) fn ignore_broken_pipes() {
    set_disposition(libc::SIGPIPE, libc::SIG_IGN);
}

/// For a fork that lives on without `exec`, and must not keep the supervisor's sockets open.
pub(crate) fn close_all_but(kept: &[c_int]) {
    let mut first = 3;
    while let Some(next) = kept.iter().copied().filter(|next| *next >= first).min() {
        close_range(first, next - 1);
        first = next + 1;
    }
    close_range(first, c_int::MAX);
}

fn close_range(first: c_int, last: c_int) {
    // A supervisor has a dozen files and the callers at its door, all with lower numbers.
    const HIGHEST: c_int = 1023;
    // SAFETY: their owners are in frames above the fork, which never returns to them.
    unsafe {
        // Linux has this call since 5.9.
        if first <= last && libc::syscall(libc::SYS_close_range, first, last, 0) < 0 {
            for descriptor in first..=last.min(HIGHEST) {
                libc::close(descriptor);
            }
        }
    }
}

/// Gives the command's process a session of its own, whose terminal is its standard input.
pub(crate) fn lead_terminal(command: &mut Command) -> &mut Command {
    let lead = || {
        Ok(rustix::process::setsid()
            .and_then(|_| rustix::process::ioctl_tiocsctty(rustix::stdio::stdin()))?)
    };
    // SAFETY: the closure makes two system calls and allocates nothing.
    unsafe { command.pre_exec(lead) }
}

/// Attaches a program of the kernel's eBPF machine that decides which devices a cgroup may open.
pub(crate) fn filter_devices(cgroup: &File, instructions: &[[u8; 8]]) -> io::Result<()> {
    const LOAD: c_int = 5;
    const ATTACH: c_int = 8;
    const PROGRAM_TYPE: u32 = 15;
    const ATTACH_TYPE: u32 = 6;
    const BESIDE_OTHERS: u32 = 2;
    #[repr(C)]
    struct Load(u32, u32, u64, u64);
    #[repr(C)]
    struct Attach(c_int, c_int, u32, u32);

    let load = Load(
        PROGRAM_TYPE,
        instructions.len() as u32,
        instructions.as_ptr() as u64,
        c"Apache-2.0".as_ptr() as u64,
    );
    // SAFETY: each struct is the start of `union bpf_attr` for its command, its pointers outlive the
    // call, and the program's descriptor has no other owner.
    unsafe {
        let program =
            File::from_raw_fd(check(
                libc::syscall(libc::SYS_bpf, LOAD, &load, size_of::<Load>()) as c_int
            )?);
        let attach = Attach(cgroup.as_raw_fd(), program.as_raw_fd(), ATTACH_TYPE, BESIDE_OTHERS);
        check(libc::syscall(libc::SYS_bpf, ATTACH, &attach, size_of::<Attach>()) as c_int).map(drop)
    }
}

/// A child that has ended, with what it and the children that it waited for consumed.
pub(crate) struct Reaped {
    pub pid: Pid,
    pub status: ExitStatus,
    pub cpu_time: Duration,
    pub largest_process: u64,
}

/// Collects one ended child without waiting. Fails if there are no children at all.
pub(crate) fn reap() -> io::Result<Option<Reaped>> {
    let mut status = 0;
    // SAFETY: `rusage` is plain data, and the call only fills in it and the status.
    let (pid, usage) = unsafe {
        let mut usage: libc::rusage = mem::zeroed();
        (check(libc::wait4(-1, &mut status, libc::WNOHANG | libc::__WALL, &mut usage))?, usage)
    };
    let time = |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
    Ok(Pid::from_raw(pid).map(|pid| Reaped {
        pid,
        status: ExitStatus::from_raw(status),
        cpu_time: time(usage.ru_utime) + time(usage.ru_stime),
        largest_process: usage.ru_maxrss as u64 * 1024,
    }))
}

/// Has the kernel kill the command's process when the thread that spawns it ends.
pub fn die_with_parent(command: &mut Command) -> &mut Command {
    let ask = || Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?);
    // SAFETY: the closure makes one system call and allocates nothing.
    unsafe { command.pre_exec(ask) }
}

/// Keeps glibc from loading the host's name service modules, which crash a static program.
/// Call it before any thread starts. Users and groups come from the host's `getent` instead.
pub fn use_builtin_name_services() {
    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
    }
    for (database, services) in
        [(c"hosts", c"files dns"), (c"passwd", c"files"), (c"group", c"files")]
    {
        // SAFETY: both are static C strings, as <nss.h> asks.
        unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
    }
}

#[cfg(test)]
mod tests {
    use rustix::{
        io::{fcntl_dupfd_cloexec, fcntl_getfd},
        process::{WaitOptions, waitpid},
    };

    use super::*;

    #[test]
    fn a_fork_keeps_only_the_descriptors_that_it_names() {
        let null = File::open("/dev/null").unwrap();
        let copies = [300, 500, 600].map(|least| fcntl_dupfd_cloexec(&null, least).unwrap());
        // The fork takes no lock, so the other tests' threads do not matter.
        let child = fork(|| {
            close_all_but(&[copies[1].as_raw_fd()]);
            i32::from(
                copies.each_ref().map(|copy| fcntl_getfd(copy).is_ok()) != [false, true, false],
            )
        });
        let (_, status) = waitpid(Some(child.unwrap()), WaitOptions::empty()).unwrap().unwrap();
        assert_eq!(status.exit_status(), Some(0));
    }
}
