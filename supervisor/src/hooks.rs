//! Prologues and epilogues, under Torque's rules.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io::{self, Read, Seek},
    os::unix::{fs::MetadataExt, process::CommandExt},
    path::PathBuf,
    process::{Command, ExitStatus},
};

use pbs_syntax::{Cause, Outcome};
use rustix::{
    fs::{FallocateFlags, MemfdFlags},
    process,
};
use serde::{Deserialize, Serialize};

use crate::{Program, Task, at, isolation::Cell, launch, sys};

const MOST_OUTPUT: u64 = 64 << 10;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Hook {
    pub path: PathBuf,
    pub owner: HookOwner,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum HookOwner {
    /// An administrator's, run as root.
    Root,
    /// An administrator's, run as the job's user.
    RootForUser,
    /// The job's own.
    User,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Hooks {
    pub prologues: Vec<Hook>,
    pub epilogues: Vec<Hook>,
    /// For each script, and for the launch itself.
    pub timeout_seconds: u32,
    /// The job's id, user, group, name, request, queue and account.
    pub about: [String; 7],
}

impl Hooks {
    pub(crate) fn prologue_args(&self, task: &Task) -> Vec<String> {
        [&self.about[..], &[launch::script_in(&task.directory).display().to_string()]].concat()
    }

    pub(crate) fn epilogue_args(
        &self,
        task: &Task,
        session: i32,
        outcome: &Outcome,
    ) -> Vec<String> {
        let [id, user, group, name, request, queue, account] = self.about.clone();
        let usage = outcome.usage;
        let used = format!(
            "cput={},mem={}kb,walltime={}",
            usage.cput,
            usage.mem.kilobytes(),
            usage.walltime
        );
        let (status, script) = (
            outcome.exit_status.unwrap_or(0).to_string(),
            launch::script_in(&task.directory).display().to_string(),
        );
        vec![
            id,
            user,
            group,
            name,
            session.to_string(),
            request,
            used,
            queue,
            account,
            status,
            script,
        ]
    }
}

/// What the hooks print, on its way to the job's two files. Root never opens those itself.
pub(crate) struct Printed([File; 2]);

impl Printed {
    pub fn new() -> io::Result<Self> {
        let file = || rustix::fs::memfd_create("hook", MemfdFlags::CLOEXEC).map(File::from);
        Ok(Self([file()?, file()?]))
    }

    /// Gives back the memory of what will not be read, so that a script may print without end.
    pub fn trim(&self) {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        self.0.iter().for_each(|file| _ = rustix::fs::fallocate(file, flags, MOST_OUTPUT, 1 << 62));
    }

    pub fn texts(self) -> [Vec<u8>; 2] {
        self.0.map(|mut file| {
            let mut bytes = Vec::new();
            let _ = file.rewind().and_then(|()| file.take(MOST_OUTPUT).read_to_end(&mut bytes));
            bytes
        })
    }
}

impl Hook {
    /// Becomes the script. Call it in a fork; what it returns is that fork's exit code.
    pub(crate) fn exec(&self, args: &[String], task: &Task, cell: &Cell, printed: &Printed) -> i32 {
        let program = &task.program;
        let attempt = || -> io::Result<()> {
            process::setsid()?;
            rustix::stdio::dup2_stdout(&printed.0[0])
                .and(rustix::stdio::dup2_stderr(&printed.0[1]))?;
            // Before privileges are dropped, since the directory may be closed to the user.
            if self.owner != HookOwner::User && self.is_absent()? {
                return Ok(());
            }
            let owner = if self.owner == HookOwner::User {
                program.account.uid
            } else {
                process::geteuid().as_raw()
            };
            if self.owner != HookOwner::Root {
                launch::enter_job(task, cell)
                    .map_err(|failure| io::Error::other(failure.message))?;
            }
            let file = at(&self.path, fs::metadata(&self.path))?;
            if file.uid() != owner || file.mode() & 0o022 != 0 {
                return Err(io::Error::other(format!(
                    "{} must belong to uid {owner}, and be writable by nobody else",
                    self.path.display()
                )));
            }
            let mut command = Command::new(&self.path);
            process::umask(0o022.into());
            sys::forget_inheritance();
            at(
                &self.path,
                Err(command
                    .args(args)
                    .env_clear()
                    .envs(self.environment(program))
                    .current_dir(self.directory(program))
                    .exec()),
            )
        };
        let Err(error) = attempt() else { return 0 };
        eprintln!("=>> PBS: {error}");
        // A job's own script would be as wrong on any other node.
        if self.owner == HookOwner::User { 1 } else { 255 }
    }

    /// An administrator may leave a script out, but a missing directory is a mistake or a fault.
    fn is_absent(&self) -> io::Result<bool> {
        match (fs::symlink_metadata(&self.path), self.path.parent()) {
            (Err(error), Some(directory)) if error.kind() == io::ErrorKind::NotFound => {
                at(directory, fs::metadata(directory)).map(|_| true)
            }
            (found, _) => at(&self.path, found).map(|_| false),
        }
    }

    fn directory<'a>(&self, program: &'a Program) -> &'a std::path::Path {
        if self.owner == HookOwner::Root { "/".as_ref() } else { &program.account.home }
    }

    /// Root's scripts get none of the variables that the job's user chose.
    fn environment<'a>(&self, program: &'a Program) -> Vec<(&'a str, &'a OsStr)> {
        let safe = [
            "PBS_JOBID",
            "PBS_NODENUM",
            "PBS_NODEFILE",
            "PBS_GPUFILE",
            "PBS_O_WORKDIR",
            "PBS_NUM_NODES",
            "PBS_NUM_PPN",
            "PBS_NP",
            "TMPDIR",
        ];
        let all = program.variables();
        match self.owner {
            HookOwner::Root => all
                .filter(|(name, _)| safe.contains(name))
                .chain([("PATH", crate::ROOT_PATH.as_ref())])
                .collect(),
            HookOwner::RootForUser | HookOwner::User => all.collect(),
        }
    }

    /// Exit code 1 ends the job. Any other failure, or running out of time, queues it again.
    pub(crate) fn verdict(
        &self,
        status: Option<ExitStatus>,
        node: &pbs_syntax::NodeName,
    ) -> Result<(), Outcome> {
        let how = status
            .map_or("did not end in time".to_owned(), |status| format!("ended with {status}"));
        let message = format!("the prologue {} on {node} {how}", self.path.display());
        let (cause, exit_status) = match status.and_then(|status| status.code()) {
            Some(0) => return Ok(()),
            Some(1) => (Cause::LaunchFailed, Outcome::BAD_DIRECTORY),
            _ if self.owner == HookOwner::User => (Cause::LaunchFailed, Outcome::BAD_PROLOGUE),
            _ => (Cause::NotStarted, Outcome::BAD_PROLOGUE),
        };
        let is_nodes_fault = cause == Cause::NotStarted && self.owner == HookOwner::Root;
        Err(Outcome {
            exit_status: Some(exit_status),
            is_nodes_fault,
            ..Outcome::new(cause, message)
        })
    }
}
