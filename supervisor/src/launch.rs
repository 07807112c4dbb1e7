//! From a fork of the supervisor to the job's first program.
//!
//! Whatever can hang (a home directory, an output file) is touched only in that fork.

use std::{
    convert::Infallible,
    fs::{self, File, Permissions},
    io::{self, PipeReader, Read, Write},
    os::unix::{
        fs::{PermissionsExt, fchown},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::Command,
};

use pbs_syntax::{Cause, Limits, Outcome};
use rustix::{
    fs::Mode,
    process::{self, Gid, Pid, Resource, Rlimit, Uid},
    stdio, thread,
};

use crate::{Account, Exec, Program, Task, at, isolation::Cell, line, output, sys};

/// Writes the files that the job reads from its run's directory.
pub(crate) fn stage(directory: &Path, program: &Program) -> io::Result<()> {
    let write = |path: &Path, text: &str, mode| {
        let mut file = File::create_new(path)?;
        file.write_all(text.as_bytes())?;
        file.set_permissions(Permissions::from_mode(mode))?;
        fchown(&file, Some(program.account.uid), None)
    };
    at(&program.node_file, write(&program.node_file, &program.node_file_text, 0o644))?;
    if let Exec::Script { text, .. } = &program.exec {
        let script = script_in(directory);
        at(&script, write(&script, text, 0o500))?;
    }
    Ok(())
}

fn script_in(directory: &Path) -> PathBuf {
    directory.join("script")
}

/// The job's top process.
pub(crate) struct Launched {
    pub pid: Pid,
    complaint: PipeReader,
}

impl Launched {
    /// Why the program never ran, if it did not. Ask only once the process has ended.
    pub fn failure(&mut self) -> Option<Outcome> {
        let mut bytes = Vec::new();
        self.complaint.read_to_end(&mut bytes).ok()?;
        serde_json::from_slice(&bytes).ok()
    }
}

pub(crate) fn launch(task: &Task, program: &Program, cell: &Cell) -> io::Result<Launched> {
    let (complaint, mut complain) = io::pipe()?;
    let pid = sys::fork(|| {
        let Err(failure) = become_job(task, program, cell);
        // Until the output files are open this goes nowhere.
        let _ = writeln!(io::stderr(), "=>> PBS: {}", failure.message);
        let _ = complain.write_all(&line(&failure));
        254
    })?;
    Ok(Launched { pid, complaint })
}

fn become_job(task: &Task, program: &Program, cell: &Cell) -> Result<Infallible, Outcome> {
    let node = &task.header.slice.node;
    let failed = |status: i32, what: &str, error: io::Error, fix: &str| Outcome {
        exit_status: Some(status),
        ..Outcome::new(Cause::LaunchFailed, format!("cannot {what} on {node}: {error}{fix}"))
    };
    // Nothing of the user's has been touched yet, so another node may try.
    confine(task, cell).map_err(|error| Outcome::new(Cause::NotStarted, error.to_string()))?;
    set_limits(&program.limits)
        .and_then(|()| become_user(&program.account))
        .map_err(|error| failed(Outcome::BAD_START, "set the job's limits and user", error, ""))?;
    process::umask(Mode::from(program.umask));

    let redirect = || {
        stdio::dup2_stderr(output::open(&program.stderr, !program.is_rerun)?)?;
        Ok(stdio::dup2_stdout(output::open(&program.stdout, !program.is_rerun)?)?)
    };
    redirect().map_err(|error| {
        failed(
            Outcome::BAD_OUTPUT,
            "write the job's output",
            error,
            "; name a directory that the user can write to there",
        )
    })?;
    at(&program.start_directory, process::chdir(&program.start_directory)).map_err(|error| {
        failed(
            Outcome::BAD_DIRECTORY,
            "enter the starting directory",
            error,
            "; create it, or name another with -d",
        )
    })?;

    let exec = || {
        let mut command = command_for(&program.exec, &task.directory)?;
        sys::forget_inheritance();
        let error = command.env_clear().envs(&program.env).exec();
        at(command.get_program().as_ref(), Err(error))
    };
    exec().map_err(|error| {
        failed(Outcome::BAD_COMMAND, "start the job", error, "; check the program's path")
    })
}

fn confine(task: &Task, cell: &Cell) -> io::Result<()> {
    process::setsid()?;
    cell.enter(&task.cpus)?;
    // When the pool runs out, jobs that named no memory die before those within their request.
    // Lowering the score can be forbidden, which leaves the job no worse off.
    let _ =
        fs::write("/proc/self/oom_score_adj", if task.header.slice.bounded { "0" } else { "1000" });
    Ok(())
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

fn command_for(exec: &Exec, directory: &Path) -> io::Result<Command> {
    match exec {
        Exec::Command(words) => {
            let (program, args) = words.split_first().ok_or(io::ErrorKind::InvalidInput)?;
            let mut command = Command::new(program);
            command.args(args);
            Ok(command)
        }
        // As in Torque, a login shell reads the script's path from its input. That works for
        // every shell, and leaves the script's `#!` line in force. `exec` saves a process.
        Exec::Script { shell, args, commands_dir, .. } => {
            let script = script_in(directory).display().to_string();
            let words = shlex::try_join([&script].into_iter().chain(args).map(String::as_str));
            let mut input =
                File::from(rustix::fs::memfd_create("job", rustix::fs::MemfdFlags::CLOEXEC)?);
            // This comes after the profile, which often sets PATH from nothing.
            let commands = shlex::try_quote(&commands_dir.to_string_lossy())
                .map_err(io::Error::other)?
                .into_owned();
            let set = if shell.to_string_lossy().ends_with("csh") {
                "setenv PATH "
            } else {
                "export PATH="
            };
            writeln!(
                input,
                "{set}{commands}:\"$PATH\"; exec {}",
                words.map_err(io::Error::other)?
            )?;
            io::Seek::rewind(&mut input)?;
            let mut command = Command::new(shell);
            command
                .arg0(format!("-{}", shell.file_name().unwrap_or_default().display()))
                .stdin(input);
            Ok(command)
        }
    }
}
