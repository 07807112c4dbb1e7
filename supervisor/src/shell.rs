//! The command that starts a job, and the lines that its login shell is given.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io,
    os::unix::{fs::FileExt, process::CommandExt},
    path::{Path, PathBuf},
    process::Command,
};

use rustix::fs::{MemfdFlags, memfd_create};

use crate::{
    Account, Exec, Program, Task,
    launch::{give, script_in},
};

fn login(shell: &Path) -> Command {
    let mut command = Command::new(shell);
    command.env_clear().arg0(format!("-{}", shell.file_name().unwrap_or_default().display()));
    command
}

fn is_csh(shell: &Path) -> bool {
    shell.to_string_lossy().ends_with("csh")
}

/// A line for after the profile, which often sets `PATH` from nothing.
pub(crate) fn set_path(shell: &Path, commands_dir: &Path) -> io::Result<String> {
    let set = if is_csh(shell) { "setenv PATH " } else { "export PATH=" };
    Ok(format!("{set}{}:\"$PATH\"", quoted(shell, commands_dir)?))
}

/// Dash drops the variables in which Bash exports functions, as it cannot name them. They get past it
/// under other names, and the words returned put them back.
fn carry_functions(shell: &Path, program: &Program, command: &mut Command) -> String {
    let is_dash = shell.ends_with("sh") || shell.ends_with("dash");
    let functions =
        program.variables().filter(|(name, _)| is_dash && name.starts_with("BASH_FUNC_"));
    let (mut unset, mut set) = (String::new(), String::new());
    for (number, (name, body)) in functions.enumerate() {
        let carrier = format!("PBS_FUNCTION_{number}");
        command.env(&carrier, [name.as_ref(), body].join(OsStr::new("=")));
        unset += &format!("-u {carrier} ");
        set += &format!("\"${carrier}\" ");
    }
    if set.is_empty() { set } else { format!("/usr/bin/env {unset}{set}") }
}

/// A file that the login shell adds to once it is through its profile, which may exit or take its input.
pub(crate) struct Mark(PathBuf);

impl Mark {
    /// It is not empty, so that adding to it takes no room on a full disk.
    const UNTOUCHED: &[u8] = b"\n";

    pub fn of(task: &Task) -> Self {
        Self(task.directory.join("begun"))
    }

    pub fn create(&self, account: &Account) -> io::Result<()> {
        give(account, &self.0, Self::UNTOUCHED, 0o600)
    }

    pub fn is_untouched(&self) -> bool {
        fs::metadata(&self.0).is_ok_and(|file| file.len() == Self::UNTOUCHED.len() as u64)
    }

    /// Without a word to print, some `csh`s print no newline either.
    fn command(&self, shell: &Path) -> io::Result<String> {
        Ok(format!("echo . >> {}", quoted(shell, &self.0)?))
    }
}

fn quoted(shell: &Path, word: impl AsRef<OsStr>) -> io::Result<String> {
    let word = word.as_ref().to_string_lossy();
    // This also refuses what no shell can take.
    let for_sh = shlex::try_quote(&word).map_err(io::Error::other)?;
    if !is_csh(shell) || word.is_empty() {
        return Ok(for_sh.into());
    }
    // Within quotes, csh still expands `!` and has other rules for backslashes.
    let escape = |letter: char| match letter {
        '\n' => "'\\\n'".to_owned(),
        _ if letter.is_ascii_alphanumeric() || !letter.is_ascii() => letter.to_string(),
        _ => format!("\\{letter}"),
    };
    Ok(word.chars().map(escape).collect())
}

pub(crate) fn command_for(exec: &Exec, task: &Task) -> io::Result<Command> {
    let mut command;
    match exec {
        Exec::Command(words) => {
            let (program, args) = words.split_first().ok_or(io::ErrorKind::InvalidInput)?;
            command = Command::new(program);
            command.env_clear().args(args);
        }
        Exec::Interactive { shell, command: line, commands_dir } => {
            command = login(shell);
            if let Some(line) = line {
                command.arg("-c").arg(format!("{}; {line}", set_path(shell, commands_dir)?));
            }
        }
        // As in Torque, a login shell reads the script's path from its input. That works for
        // every shell, and leaves the script's `#!` line in force. `exec` saves a process.
        Exec::Script { shell, args, commands_dir, .. } => {
            let script = script_in(&task.directory).display().to_string();
            let words = [&script].into_iter().chain(args).map(|word| quoted(shell, word));
            let words = words.collect::<io::Result<Vec<_>>>()?.join(" ");
            let input = File::from(memfd_create("job", MemfdFlags::CLOEXEC)?);
            command = login(shell);
            let restore = carry_functions(shell, &task.program, &mut command);
            let (path, mark) = (set_path(shell, commands_dir)?, Mark::of(task).command(shell)?);
            let line = format!("{path}; {mark}; exec {restore}{words} < /dev/null\n");
            input.write_all_at(line.as_bytes(), 0)?;
            command.stdin(input);
        }
    }
    Ok(command)
}
