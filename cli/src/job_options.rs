//! The help for the options of `qsub` and `qalter`. [`pbs_syntax::QsubArgs`] reads them.

use clap::{Arg, ArgAction, ArgMatches, arg};

/// Each option's letter, the name of its value if it takes one, and its meaning.
const OPTIONS: &[(&str, &str, &str)] = &[
    ("l", "LIST", "Resources: nodes=2:ppn=8, select=, procs=, ncpus=, mem=, pmem=, walltime=, ..."),
    ("L", "TASKS", "Resources by task: tasks=N[:lprocs=N][:memory=SIZE]"),
    ("n", "", "Use whole nodes"),
    ("E", "", "The same as -n"),
    ("q", "QUEUE", "Queue"),
    ("N", "NAME", "Job name"),
    ("t", "RANGE", "Run as an array, such as 1-100, or 1-100%10 for ten at a time"),
    ("J", "RANGE", "The same as -t"),
    ("a", "DATE", "Earliest start, in local time: [[[[CC]YY]MM]DD]hhmm[.SS]"),
    ("h", "", "Hold the job until qrls"),
    ("o", "PATH", "Where standard output goes"),
    ("e", "PATH", "Where standard error goes"),
    ("j", "oe|eo|n", "Join both in the output file, or in the error file"),
    ("k", "o|e|oe|n", "Write these streams in the home directory"),
    ("d", "DIR", "Start in DIR instead of the home directory"),
    ("w", "DIR", "Set $PBS_O_WORKDIR"),
    ("S", "SHELL", "Login shell that starts the script"),
    ("F", "ARGS", "Arguments for the script"),
    ("v", "LIST", "Pass variables: NAME=value, or NAME for its present value"),
    ("V", "", "Pass the whole environment"),
    ("p", "NUMBER", "Priority, -1024 to 1023"),
    ("A", "ACCOUNT", "Account to charge"),
    ("P", "PROJECT", "Project"),
    ("u", "USER", "User to run as, who must be you"),
    ("r", "y|n", "Whether the job may be run again"),
    ("K", "SECONDS", "Time between SIGTERM and SIGKILL"),
    ("m", "POINTS", "Mail on abort (a), begin (b), end (e) or failure (f), or never (n)"),
    ("M", "ADDRESSES", "Whom to mail"),
    (
        "W",
        "KEY=VALUE",
        "depend=afterok:ID, group_list=GROUP, umask=022, stagein= or stageout=PATH@HOST:PATH; \
         block=true waits for the job and exits with its status",
    ),
    ("I", "", "Run a shell on a terminal"),
    ("x", "", "With -I: the operand is a command to run"),
    ("c", "LIST", "Checkpointing: n or u; anything else gives a warning, since none is done"),
    ("C", "PREFIX", "Start of directive lines"),
    ("b", "SECONDS", "Keep trying to reach the server for this long"),
    ("z", "", "Do not print the job's id"),
];

/// Adds the options whose letters are `wanted`. `-h` and `-V` are Torque's, so clap's go.
pub fn with_options(command: clap::Command, wanted: impl Fn(char) -> bool) -> clap::Command {
    let describe = |&(id, value, help): &(&'static str, &'static str, &'static str)| {
        let option = Arg::new(id).short(id.chars().find(|letter| wanted(*letter))?).help(help);
        Some(match value {
            "" => option.action(ArgAction::SetTrue),
            _ => option.action(ArgAction::Append).value_name(value).allow_hyphen_values(true),
        })
    };
    long_help_only(command.args(OPTIONS.iter().filter_map(describe)))
}

/// The options among `letters` that were given, as words again.
pub fn words(matches: &ArgMatches, letters: &str) -> Vec<String> {
    let mut words = Vec::new();
    for &(id, value, _) in OPTIONS.iter().filter(|(id, ..)| letters.contains(id)) {
        if value.is_empty() {
            words.extend(matches.get_flag(id).then(|| format!("-{id}")));
        } else {
            let values = matches.get_many::<String>(id).into_iter().flatten();
            words.extend(values.flat_map(|value| [format!("-{id}"), value.clone()]));
        }
    }
    words
}

/// For a command in which `-h` or `-V` has a meaning of its own.
pub fn long_help_only(command: clap::Command) -> clap::Command {
    command.disable_help_flag(true).disable_version_flag(true).args([
        arg!(--help "Print help").action(ArgAction::Help).display_order(999),
        arg!(--version "Print version").action(ArgAction::Version).display_order(999),
    ])
}

#[cfg(test)]
mod tests {
    use pbs_syntax::QsubArgs;

    use super::*;

    #[test]
    fn the_help_has_the_options_that_the_parser_has() {
        for letter in ('a'..='z').chain('A'..='Z').filter(|letter| !"fiRTX".contains(*letter)) {
            let takes_value = match QsubArgs::default().read_words(vec![format!("-{letter}")]) {
                Ok(_) => Some(false),
                Err(refusal) => refusal.detail.starts_with("missing argument").then_some(true),
            };
            let described = OPTIONS.iter().find(|(id, ..)| id.starts_with(letter));
            assert_eq!(described.map(|(_, value, _)| !value.is_empty()), takes_value, "-{letter}");
        }
    }
}
