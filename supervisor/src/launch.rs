//! From a fork of the supervisor to the job's first program.
//!
//! Whatever can hang (a home directory, an output file) is touched only in that fork.

use std::{
    fs::{self, File, Permissions},
    io::{self, PipeReader, Read, Write},
    net::SocketAddr,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::{
            fs::{PermissionsExt, fchown},
            net::UnixListener,
            process::CommandExt,
        },
    },
    path::{Path, PathBuf},
};

use pbs_syntax::{Cause, Limits, Outcome};
use rustix::{
    event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd},
    fs::Mode,
    process::{self, Gid, Pid, Resource, Rlimit, Uid},
    stdio, thread,
};

use crate::{
    Account, Exec, Task, at,
    isolation::Cell,
    line, link, scratch,
    shell::{Mark, command_for, set_path},
    sys, tasks, terminal,
};

fn write_new(path: &Path, bytes: &[u8], mode: u32) -> io::Result<File> {
    let write = || {
        let mut file = File::create_new(path)?;
        file.write_all(bytes)?;
        file.set_permissions(Permissions::from_mode(mode)).map(|()| file)
    };
    at(path, write())
}

/// Writes a file in the run's directory that belongs to the job's user.
pub(crate) fn give(account: &Account, path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    at(path, fchown(write_new(path, bytes, mode)?, Some(account.uid), None))
}

/// Makes the job's files and its scratch directory.
pub(crate) fn stage(task: &Task) -> io::Result<()> {
    let account = &task.program.account;
    // These are not the user's to change, since root's epilogues read the node file.
    for (path, text) in &task.program.files {
        write_new(path, text.as_bytes(), 0o644)?;
    }
    if let Some(Exec::Script { text, .. }) = &task.program.exec {
        give(account, &script_in(&task.directory), text.as_bytes(), 0o500)?;
        Mark::of(task).create(account)?;
    }
    at(&task.header.scratch, scratch::make(&task.header.scratch, account.uid))
}

pub(crate) fn script_in(directory: &Path) -> PathBuf {
    directory.join("script")
}

/// The job's top process.
pub(crate) struct Launched {
    pub pid: Pid,
    complaint: PipeReader,
    permit: Permit,
    /// `None` unless the job is a script.
    mark: Option<Mark>,
}

/// The supervisor and the fork both have it, and whoever takes it decides whether the job's program runs.
struct Permit(OwnedFd);

impl Permit {
    fn new() -> io::Result<Self> {
        Ok(Self(eventfd(1, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    fn take(&self) -> bool {
        rustix::io::read(&self.0, &mut [0; 8]).is_ok()
    }
}

impl Launched {
    /// Whether the job's program runs, and a script's login shell is through with its profile.
    pub fn has_begun(&self) -> bool {
        !self.is_stuck() && !self.mark.as_ref().is_some_and(Mark::is_untouched)
    }

    /// Returns true if the job's program has not started, and now never will.
    pub fn call_off(&self) -> bool {
        self.permit.take()
    }

    /// Whether it has yet to reach the job's program, which closes the pipe.
    pub fn is_stuck(&self) -> bool {
        let mut pipe = [PollFd::new(&self.complaint, PollFlags::IN)];
        rustix::event::poll(&mut pipe, Some(&Timespec::default())) == Ok(0)
    }

    /// Why the program never ran, if it did not. Ask only once the process has ended.
    pub fn failure(&mut self) -> Option<Outcome> {
        let mut bytes = Vec::new();
        self.complaint.read_to_end(&mut bytes).ok()?;
        serde_json::from_slice(&bytes).ok()
    }
}

/// `address` is where tasks are taken, and `preamble` what the prologues printed.
pub(crate) fn launch(
    task: &Task,
    exec: &Exec,
    cell: &Cell,
    address: SocketAddr,
    preamble: &[Vec<u8>; 2],
) -> io::Result<Launched> {
    let (complaint, mut complain) = io::pipe()?;
    let permit = Permit::new()?;
    let pid = sys::fork(|| {
        become_job(task, exec, cell, address, preamble, &complain, &permit).unwrap_or_else(
            |failure| {
                // Until the output files are open this goes nowhere.
                let _ = writeln!(io::stderr(), "=>> PBS: {}", failure.message);
                let _ = complain.write_all(&line(&failure));
                254
            },
        )
    })?;
    let mark = matches!(exec, Exec::Script { .. }).then(|| Mark::of(task));
    Ok(Launched { pid, complaint, permit, mark })
}

fn failed(task: &Task, status: i32, what: &str, error: io::Error, fix: &str) -> Outcome {
    let message = format!("cannot {what} on {}: {error}{fix}", task.header.slice.node);
    Outcome { exit_status: Some(status), ..Outcome::new(Cause::LaunchFailed, message) }
}

/// Makes the calling process one of the job's: its cgroup, its limits and its user.
pub(crate) fn enter_job(task: &Task, cell: &Cell) -> Result<(), Outcome> {
    // Nothing of the user's has been touched yet, so another node may try.
    cell.enter(&task.cpus).map_err(|error| Outcome::new(Cause::NotStarted, error.to_string()))?;
    // When the pool runs out, jobs that named no memory die before those within their request.
    // Lowering the score can be forbidden, which leaves the job no worse off.
    let _ =
        fs::write("/proc/self/oom_score_adj", if task.header.slice.bounded { "0" } else { "1000" });
    set_limits(&task.program.limits).and_then(|()| become_user(&task.program.account)).map_err(
        |error| failed(task, Outcome::BAD_START, "set the job's limits and user", error, ""),
    )?;
    sys::link_users_keyring();
    process::umask(Mode::from(task.program.umask));
    Ok(())
}

/// Returns an exit code only from an interactive job, or one that was called off.
fn become_job(
    task: &Task,
    exec: &Exec,
    cell: &Cell,
    address: SocketAddr,
    preamble: &[Vec<u8>; 2],
    mut complaint: &io::PipeWriter,
    permit: &Permit,
) -> Result<i32, Outcome> {
    let program = &task.program;
    let listen = || {
        let (_handle, path) = link::socket_named(&task.directory, terminal::SOCKET)?;
        UnixListener::bind(path)
    };
    let terminal = process::setsid()
        .map_err(Into::into)
        .and_then(|_| matches!(exec, Exec::Interactive { .. }).then(listen).transpose());
    let terminal = terminal.map_err(|error| Outcome::new(Cause::NotStarted, error.to_string()))?;
    enter_job(task, cell)?;

    let redirect = |[stdout, stderr]: &[crate::Destination; 2]| {
        let (mut stderr, mut stdout) =
            (stderr.open(!program.is_rerun)?, stdout.open(!program.is_rerun)?);
        stdout.write_all(&preamble[0]).and(stderr.write_all(&preamble[1]))?;
        io::Result::Ok(stdio::dup2_stdout(stdout).and(stdio::dup2_stderr(stderr))?)
    };
    program.streams.iter().try_for_each(redirect).map_err(|error| {
        failed(
            task,
            Outcome::BAD_OUTPUT,
            "write the job's output",
            error,
            "; name a directory that the user can write to there",
        )
    })?;
    at(&program.start_directory, process::chdir(&program.start_directory)).map_err(|error| {
        failed(
            task,
            Outcome::BAD_DIRECTORY,
            "enter the starting directory",
            error,
            "; create it, or name another with -d",
        )
    })?;

    if !permit.take() {
        return Ok(1);
    }
    let start = || {
        let mut command = command_for(exec, task)?;
        // Only a typed line comes after the profile in every shell.
        let typed = match exec {
            Exec::Interactive { shell, command: None, commands_dir } => {
                format!(" {}\n", set_path(shell, commands_dir)?)
            }
            _ => String::new(),
        };
        command.envs(tasks::server::environment(program, address));
        sys::forget_inheritance();
        let result = match terminal {
            Some(listener) => {
                // The holder never closes the pipe, so it says this way that it is not stuck.
                complaint.write_all(b"\n")?;
                sys::close_all_but(&[listener.as_raw_fd(), complaint.as_raw_fd()]);
                return terminal::hold(listener, command, &typed);
            }
            None => Err(command.exec()),
        };
        at(command.get_program().as_ref(), result)
    };
    start().map_err(|error| {
        failed(task, Outcome::BAD_COMMAND, "start the job", error, "; check the program's path")
    })
}

fn set_limits(limits: &Limits) -> io::Result<()> {
    let asked = [
        (Resource::Cpu, limits.process_cpu_time.map(|time| time.0)),
        (Resource::As, limits.process_address_space.map(|size| size.0)),
        (Resource::Fsize, limits.file_size.map(|size| size.0)),
    ];
    for (resource, limit) in asked {
        if let Some(limit) = limit {
            let limit = Some(limit.min(process::getrlimit(resource).maximum.unwrap_or(u64::MAX)));
            process::setrlimit(resource, Rlimit { current: limit, maximum: limit })?;
        }
    }
    limits.nice.map_or(Ok(()), |nice| Ok(process::nice(nice).map(drop)?))
}

/// Takes on the account for good. The process must have one thread.
pub(crate) fn become_user(account: &Account) -> io::Result<()> {
    let (uid, gid) = (Uid::from_raw(account.uid), Gid::from_raw(account.gid));
    if !process::geteuid().is_root() {
        let refusal = format!("the node agent is not root, so it cannot act as {}", account.name);
        return if uid == process::geteuid() { Ok(()) } else { Err(io::Error::other(refusal)) };
    }
    thread::set_thread_groups(
        &account.groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>(),
    )?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    Ok(thread::set_thread_res_uid(uid, uid, uid)?)
}
