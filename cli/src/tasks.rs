//! `pbsdsh`, `pbs_tmrsh`, and the `ssh` and `rsh` of a job: starting programs on its own nodes.

use std::{
    collections::BTreeMap, env, ffi::OsString, fs, io, os::unix::process::CommandExt,
    process::Command, thread,
};

use clap::ArgAction;
use pbs_supervisor::tasks::{SECRET_VARIABLE, Spawn, client::Allocation};
use pbs_syntax::NodeName;

/// The options of ssh and rsh that take a value.
const WITH_VALUE: &str = "BbcDEeFIiJLlmOoPpQRSWw";
/// The options that ask for more than running a command, which only the real program can do.
const FOR_REAL_SSH: &str = "DfJLNOpRWw";

/// Run a program on the slots of this job
#[derive(clap::Parser)]
#[command(disable_help_flag = true)]
pub struct Pbsdsh {
    /// Run only on the first COUNT slots
    #[arg(short = 'c', group = "where")]
    count: Option<usize>,
    /// Run only on this slot, counted from 0
    #[arg(short = 'n', group = "where")]
    slot: Option<usize>,
    /// Run once, on this host
    #[arg(short = 'h', group = "where")]
    host: Option<String>,
    /// Run once on each host
    #[arg(short = 'u', group = "where")]
    unique: bool,
    /// Run one copy after another
    #[arg(short = 's')]
    serial: bool,
    /// Send the tasks' output to that of pbsdsh, as is always done
    #[arg(short = 'o')]
    _output: bool,
    /// Pass these variables on: NAME or NAME=value
    #[arg(short = 'e', value_delimiter = ',')]
    variables: Vec<String>,
    /// Pass every variable on
    #[arg(short = 'E')]
    all_variables: bool,
    /// Report each task's end
    #[arg(short = 'v')]
    verbose: bool,
    /// Print help
    #[arg(long, action = ArgAction::Help)]
    help: Option<bool>,
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    words: Vec<String>,
}

fn own_environment() -> BTreeMap<String, String> {
    env::vars_os()
        .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
        // The other node has it already, and the stream is not encrypted.
        .filter(|(name, _)| name != SECRET_VARIABLE)
        .collect()
}

/// Returns the exit code of the first task that failed.
pub fn pbsdsh(args: &Pbsdsh) -> io::Result<u8> {
    let job = Allocation::own()?;
    let mut slots: Vec<_> = job.slots.iter().enumerate().collect();
    let too_few = || io::Error::other(format!("only {} nodes available", job.slots.len()));
    if let Some(count) = args.count {
        slots = slots.get(..count).ok_or_else(too_few)?.to_vec();
    } else if let Some(slot) = args.slot {
        slots = vec![*slots.get(slot).ok_or_else(too_few)?];
    } else if let Some(host) = &args.host {
        let node = job.find(host).ok_or_else(|| not_ours(host))?;
        slots = vec![(job.slots.iter().position(|own| own == node).unwrap_or(0), node)];
    } else if args.unique {
        slots.dedup_by_key(|(_, node)| *node);
    }

    let mut passed = if args.all_variables { own_environment() } else { BTreeMap::new() };
    for variable in &args.variables {
        let (name, value) = variable.split_once('=').map_or(
            (variable.as_str(), env::var(variable).unwrap_or_default()),
            |(name, value)| (name, value.into()),
        );
        passed.insert(name.to_owned(), value);
    }
    let run = |&(slot, node): &(usize, &NodeName)| {
        let mut task = Spawn { words: args.words.clone(), env: passed.clone(), directory: None };
        task.env.extend([
            ("PBS_VNODENUM".to_owned(), slot.to_string()),
            ("PBS_TASKNUM".to_owned(), (slot + 2).to_string()),
        ]);
        let code = job
            .run(node, &task, false)
            .inspect_err(|error| eprintln!("pbsdsh(): task {slot} on {node}: {error}"))
            .unwrap_or(1);
        if code != 0 || args.verbose {
            eprintln!("pbsdsh(): task {slot} exit status {code}");
        }
        code
    };
    let codes: Vec<_> = match args.serial {
        true => slots.iter().map(run).collect(),
        false => thread::scope(|scope| {
            let threads: Vec<_> = slots.iter().map(|slot| scope.spawn(|| run(slot))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap_or(1)).collect()
        }),
    };
    Ok(codes.into_iter().find(|code| *code != 0).unwrap_or(0))
}

fn not_ours(host: &str) -> io::Error {
    io::Error::other(format!("{host} is not one of this job's nodes"))
}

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
    let is_plain = |call: &RemoteCall| {
        !call.flags.contains(|flag| FOR_REAL_SSH.contains(flag))
            && (call.user.is_none() || call.user == env::var("USER").ok())
    };
    if let (Some(call), Ok(job)) = (RemoteCall::read(args).filter(is_plain), Allocation::own())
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
