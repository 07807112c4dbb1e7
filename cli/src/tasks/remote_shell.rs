//! `pbs_tmrsh`, and the `ssh` and `rsh` of a job.

use std::{env, ffi::OsString, fs, io, os::unix::process::CommandExt, process::Command};

use pbs_supervisor::tasks::{Spawn, client::Allocation};
use pbs_syntax::NodeName;

use super::{not_ours, own_environment};

/// The options of ssh and rsh that take a value.
const WITH_VALUE: &str = "BbcDEeFIiJLlmOoPpQRSWw";
/// The options that ask for more than running a command, which only the real program can do.
const FOR_REAL_SSH: &str = "DfGJLNOpRsWw";

/// `[options] [user@]host [options] [command...]`, as ssh and rsh read it.
#[derive(Debug, Default, PartialEq)]
struct RemoteCall {
    host: String,
    user: Option<String>,
    command: String,
    /// The options' letters.
    flags: String,
}

impl RemoteCall {
    fn read(args: &[OsString]) -> Option<Self> {
        let (mut call, mut words) =
            (Self::default(), args.iter().map(|word| word.to_string_lossy().into_owned()));
        while let Some(word) = words.next() {
            if let Some(letters) = word.strip_prefix('-') {
                let (flags, value) = letters.split_at(
                    letters
                        .find(|letter| WITH_VALUE.contains(letter))
                        .map_or(letters.len(), |at| at + 1),
                );
                call.flags += flags;
                if flags.ends_with(|letter| WITH_VALUE.contains(letter)) {
                    let value = if value.is_empty() { words.next()? } else { value.to_owned() };
                    call.user = flags.ends_with('l').then_some(value).or(call.user);
                }
            } else if call.host.is_empty() {
                let (user, host) = word
                    .rsplit_once('@')
                    .map_or((None, word.as_str()), |(user, host)| (Some(user.to_owned()), host));
                (call.user, call.host) = (user.or(call.user), host.to_owned());
            } else {
                call.command =
                    [word].into_iter().chain(words.by_ref()).collect::<Vec<_>>().join(" ");
            }
        }
        (!call.host.is_empty()).then_some(call)
    }

    /// Whether it asks only to run a command as this user.
    fn is_plain(&self) -> bool {
        !self.flags.contains(|flag| FOR_REAL_SSH.contains(flag))
            && (self.user.is_none() || self.user == env::var("USER").ok())
    }

    /// The command goes to the user's shell, with the caller's environment and directory.
    fn run(&self, job: &Allocation, node: &NodeName) -> io::Result<u8> {
        let mut words = vec![env::var("SHELL").unwrap_or("/bin/sh".into())];
        words.extend(
            ["-c", &self.command]
                .map(str::to_owned)
                .into_iter()
                .filter(|_| !self.command.is_empty()),
        );
        job.run(
            node,
            &Spawn { words, env: own_environment(), directory: env::current_dir().ok() },
            !self.flags.contains('n'),
        )
    }
}

/// For the help and the manual. The words are read as ssh reads them.
pub fn tmrsh_definition() -> clap::Command {
    clap::Command::default().about("Run a shell command on one of this job's nodes").args([
        clap::arg!(no_input: -n "Give the command no standard input"),
        clap::arg!(<HOST> "A node in $PBS_NODEFILE"),
        clap::arg!([COMMAND]... "Words for the user's shell"),
    ])
}

pub fn tmrsh(args: &[OsString]) -> io::Result<u8> {
    let call = RemoteCall::read(args)
        .ok_or_else(|| io::Error::other("usage: pbs_tmrsh [-n] HOST COMMAND..."))?;
    let job = Allocation::own()?;
    call.run(&job, job.find(&call.host).ok_or_else(|| not_ours(&call.host))?)
}

/// Stands in for `ssh` or `rsh`: what is for the job's own nodes stays inside the job.
pub fn stand_in(name: &str, args: &[OsString]) -> io::Result<u8> {
    if let (Some(call), Ok(job)) =
        (RemoteCall::read(args).filter(RemoteCall::is_plain), Allocation::own())
        && let Some(node) = job.find(&call.host)
    {
        return call.run(&job, node);
    }
    let is_real = |path: &std::path::PathBuf| {
        fs::canonicalize(path).is_ok_and(|target| !target.ends_with("kube-pbs"))
    };
    let real = env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .map(|directory| directory.join(name))
        .find(is_real);
    Err(Command::new(real.ok_or_else(|| {
        io::Error::other(format!(
            "the destination is outside this job, and there is no real {name} on PATH"
        ))
    })?)
    .args(args)
    .exec())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_not_a_command_is_left_to_the_real_program() {
        for (line, is_plain) in [
            ("-x n2 ls -s", true),
            ("-G n2", false),
            ("-s n2 sftp", false),
            ("-L 8080:localhost:80 n2", false),
        ] {
            let words: Vec<_> = line.split(' ').map(Into::into).collect();
            assert_eq!(RemoteCall::read(&words).unwrap().is_plain(), is_plain, "{line}");
        }
    }

    #[test]
    fn options_may_stand_on_either_side_of_the_host() {
        let words: Vec<_> =
            "-xq -o BatchMode=yes -lann n2 -n ls -l /".split(' ').map(Into::into).collect();
        let expected = RemoteCall {
            host: "n2".into(),
            user: Some("ann".into()),
            command: "ls -l /".into(),
            flags: "xqoln".into(),
        };
        assert_eq!(RemoteCall::read(&words), Some(expected));
    }
}
