//! Every command, once. Dispatch, help, manual pages and completions all come from here.

use std::{
    ffi::OsString,
    io::{self, Write},
    iter,
    process::{self, ExitCode},
};

use clap::{ArgMatches, CommandFactory, FromArgMatches, error::ErrorKind};
use pbs_syntax::{ErrorCode, Refusal};

use crate::{
    Failure, Route,
    control::{self, Holds},
    dashboard, deciding, doctor, import, logs,
    maui::{checkjob, showq, showstart},
    pbsnodes, qalter, qdel, qmgr, qselect, qstat, qsub, report, simulate, submit_host, switches,
    tasks::{pbsdsh, remote_shell},
    tracejob,
};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// A subcommand of `kube-pbs`. Those in [`pbs_protocol::COMMANDS`] are also links to it.
pub struct Command {
    name: &'static str,
    definition: fn() -> clap::Command,
    run: fn(&Command, Vec<OsString>, Route) -> Result<u8, Failure>,
    exits: Exits,
}

/// Torque's commands disagree on how to exit.
#[derive(Clone, Copy)]
enum Exits {
    /// With the low byte of the error's number, or 2 for a mistake of usage.
    ByError,
    Fixed {
        usage: u8,
        failure: u8,
        unreachable: u8,
    },
}

const SWITCH: Exits = Exits::Fixed { usage: 1, failure: 2, unreachable: 2 };
const QMGR: Exits = Exits::Fixed { usage: 1, failure: 2, unreachable: 3 };
const ONE: Exits = Exits::Fixed { usage: 1, failure: 1, unreachable: 1 };
const AS_SSH: Exits = Exits::Fixed { usage: 255, failure: 255, unreachable: 255 };

/// The command with this definition and this `run(name, args, route)`, or with those of a module.
macro_rules! command {
    ($name:literal, $module:ident) => {
        command!($name, $module::Args::command, $module::run)
    };
    ($name:literal, $definition:expr, $run:path) => {
        Command::new($name, $definition, |command, words, route| {
            block_on($run(command.name, command.parse(words), route))
        })
    };
}

static COMMANDS: &[Command] = &[
    Command::new("qsub", qsub::definition, |command, words, route| {
        command.answer_help(&words);
        block_on(qsub::run(words, route))
    }),
    command!("qstat", qstat),
    command!("qselect", qselect),
    command!("qdel", qdel),
    command!("qhold", || Holds::definition("Keep jobs from starting"), control::hold),
    command!("qrls", || Holds::definition("Release jobs from holds"), control::release),
    Command::new("qalter", qalter::definition, |command, words, route| {
        block_on(qalter::run(command.name, command.matches(words), route))
    }),
    command!("qmove", control::Move::command, control::move_to),
    command!("qorder", control::Order::command, control::order),
    command!("qsig", control::Signal::command, control::signal),
    command!("qrerun", control::Rerun::command, control::rerun),
    command!("qrun", control::Run::command, control::run).exiting(SWITCH),
    command!("showq", showq).exiting(ONE),
    command!("showstart", showstart).exiting(ONE),
    command!("checkjob", checkjob).exiting(ONE),
    command!("logs", logs),
    command!("tracejob", tracejob).exiting(ONE),
    // These talk only to the job's supervisors, and MPI start-up waits for them: no runtime.
    Command::new("pbsdsh", pbsdsh::Args::command, |command, words, _| {
        Ok(pbsdsh::run(&command.parse(words))?)
    })
    .exiting(ONE),
    Command::new("pbs_tmrsh", remote_shell::tmrsh_definition, |command, words, _| {
        command.answer_help(&words);
        Ok(remote_shell::tmrsh(&words)?)
    })
    .exiting(AS_SSH),
    Command::new("ssh", hidden, stand_in).exiting(AS_SSH),
    Command::new("rsh", hidden, stand_in).exiting(AS_SSH),
    command!("pbsnodes", pbsnodes).exiting(ONE),
    command!("qnodes", || pbsnodes::Args::command().about("The same as pbsnodes"), pbsnodes::run)
        .exiting(ONE),
    command!("qmgr", qmgr).exiting(QMGR),
    command!("qstart", || switch("Let queues start jobs"), switches::run).exiting(SWITCH),
    command!("qstop", || switch("Keep queues from starting jobs"), switches::run).exiting(SWITCH),
    command!("qenable", || switch("Let queues accept jobs"), switches::run).exiting(SWITCH),
    command!("qdisable", || switch("Close queues to new jobs"), switches::run).exiting(SWITCH),
    command!("qterm", switches::Term::command, switches::terminate).exiting(SWITCH),
    command!("import", import),
    command!("submit-host", submit_host),
    command!("dashboard", dashboard),
    command!("report", report),
    command!("doctor", doctor),
    command!("simulate", simulate),
];

fn hidden() -> clap::Command {
    clap::Command::default().hide(true)
}

fn stand_in(command: &Command, words: Vec<OsString>, _: Route) -> Result<u8, Failure> {
    Ok(remote_shell::stand_in(command.name, &words)?)
}

fn switch(about: &'static str) -> clap::Command {
    switches::Args::command().about(about)
}

fn block_on<T>(work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}

impl Command {
    const fn new(
        name: &'static str,
        definition: fn() -> clap::Command,
        run: fn(&Self, Vec<OsString>, Route) -> Result<u8, Failure>,
    ) -> Self {
        Self { name, definition, run, exits: Exits::ByError }
    }

    const fn exiting(self, exits: Exits) -> Self {
        Self { exits, ..self }
    }

    pub fn named(name: &str) -> Option<&'static Self> {
        COMMANDS.iter().find(|command| command.name == name)
    }

    /// Each as a subcommand of `kube-pbs`.
    pub fn definitions() -> impl Iterator<Item = clap::Command> {
        COMMANDS.iter().map(Self::definition).filter(|definition| !definition.is_hide_set())
    }

    fn definition(&self) -> clap::Command {
        (self.definition)().name(self.name).version(VERSION)
    }

    pub fn run(&self, words: Vec<OsString>, route: Route) -> ExitCode {
        let refusals = match (self.run)(self, words, route) {
            Ok(code) => return code.into(),
            Err(Failure(refusals)) => refusals,
        };
        for refusal in &refusals {
            let _ = writeln!(io::stderr(), "{}: {}", self.name, self.complaint(refusal));
        }
        deciding(&refusals).map_or(0, |refusal| self.exit_code(refusal.code)).into()
    }

    fn parse<T: FromArgMatches>(&self, words: Vec<OsString>) -> T {
        T::from_arg_matches(&self.matches(words)).unwrap_or_else(|error| self.exit(&error))
    }

    fn matches(&self, words: Vec<OsString>) -> ArgMatches {
        let is_link = pbs_protocol::COMMANDS.contains(&self.name);
        let called = if is_link { self.name.to_owned() } else { format!("kube-pbs {}", self.name) };
        // As with getopt, an option may be repeated, and the last one stands.
        let definition = self.definition().bin_name(called).args_override_self(true);
        let words = iter::once(self.name.into()).chain(words);
        definition.try_get_matches_from(words).unwrap_or_else(|error| self.exit(&error))
    }

    /// Prints the help, the version or a mistake of usage.
    fn exit(&self, error: &clap::Error) -> ! {
        let _ = match error.kind() {
            ErrorKind::DisplayVersion => writeln!(io::stdout(), "Version: {VERSION}"),
            _ => error.print(),
        };
        process::exit(if error.use_stderr() { self.exit_code(ErrorCode::Usage).into() } else { 0 })
    }

    /// For a command that reads its words itself.
    fn answer_help(&self, words: &[OsString]) {
        if let Some(word) = words.first().filter(|word| *word == "--help" || *word == "--version") {
            self.matches(vec![word.clone()]);
        }
    }

    fn exit_code(&self, code: ErrorCode) -> u8 {
        match (self.exits, code) {
            (Exits::ByError, _) => code.exit_code(),
            (Exits::Fixed { usage, .. }, ErrorCode::Usage) => usage,
            (Exits::Fixed { unreachable, .. }, ErrorCode::Unreachable) => unreachable,
            (Exits::Fixed { failure, .. }, _) => failure,
        }
    }

    /// Torque's wording, which differs from one command to the next.
    fn complaint(&self, refusal: &Refusal) -> String {
        match (self.name, refusal.code) {
            ("qsub", code) if code.server_text().is_some() => {
                format!("submit error ({})", refusal.torque_text())
            }
            ("qdel", ErrorCode::UnknownJob) => format!("nonexistent job id: {}", refusal.detail),
            (_, ErrorCode::UnknownJob) => format!("Unknown Job Id Error {}", refusal.detail),
            _ => refusal.torque_text(),
        }
    }
}
