//! The command that starts a job, and the lines that its login shell is given.

use std::{
    ffi::OsStr,
    fs::File,
    io,
    os::unix::{fs::FileExt, process::CommandExt},
    path::Path,
    process::Command,
};

use crate::{Exec, Program, Task, launch::script_in};

fn login(shell: &Path) -> Command {
    let mut command = Command::new(shell);
    command.env_clear().arg0(format!("-{}", shell.file_name().unwrap_or_default().display()));
    command
}

/// A line for after the profile, which often sets `PATH` from nothing.
pub(crate) fn set_path(shell: &Path, commands_dir: &Path) -> io::Result<String> {
    let set =
        if shell.to_string_lossy().ends_with("csh") { "setenv PATH " } else { "export PATH=" };
    let commands = commands_dir.to_string_lossy();
    Ok(format!("{set}{}:\"$PATH\"", shlex::try_quote(&commands).map_err(io::Error::other)?))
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

/// Whether the login shell with this input got through its profile, which may exit or take the input.
pub(crate) fn has_reached_script(input: &File) -> bool {
    let (length, mut end) = (input.metadata().map_or(0, |input| input.len()), [0; 2]);
    input.read_exact_at(&mut end, length.saturating_sub(2)).is_ok() && end == *b"\n\n"
}

pub(crate) fn command_for(exec: &Exec, task: &Task, input: Option<&File>) -> io::Result<Command> {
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
        // The `echo` leaves the mark that `has_reached_script` looks for.
        Exec::Script { shell, args, commands_dir, .. } => {
            let script = script_in(&task.directory).display().to_string();
            let words = shlex::try_join([&script].into_iter().chain(args).map(String::as_str))
                .map_err(io::Error::other)?;
            let input = input.ok_or(io::ErrorKind::InvalidInput)?.try_clone()?;
            command = login(shell);
            let restore = carry_functions(shell, &task.program, &mut command);
            let path = set_path(shell, commands_dir)?;
            let line = format!("{path}; echo >> /dev/stdin; exec {restore}{words} < /dev/null\n");
            input.write_all_at(line.as_bytes(), 0)?;
            command.stdin(input);
        }
    }
    Ok(command)
}
