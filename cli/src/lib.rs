//! `qsub` and the other commands. Each is the `kube-pbs` binary under another name, or a subcommand of it.

mod dashboard;
mod doctor;
mod import;
mod interactive;
mod kubeconfig;
mod logs;
mod pbsnodes;
mod qdel;
mod qmgr;
mod qstat;
mod qsub;
mod report;
mod server;
mod simulate;
mod submit_host;
mod switches;
mod tasks;
mod tracejob;

use std::{
    ffi::OsString,
    io::{self, Write},
    process::ExitCode,
};

use pbs_syntax::{ErrorCode, Refusal};
pub use server::Route;

pub fn is_command(name: &str) -> bool {
    matches!(
        name,
        "qmgr"
            | "import"
            | "simulate"
            | "dashboard"
            | "report"
            | "doctor"
            | "tracejob"
            | "submit-host"
            | "qstart"
            | "qstop"
            | "qenable"
            | "qdisable"
            | "qterm"
            | "qsub"
            | "qstat"
            | "qdel"
            | "pbsnodes"
            | "qnodes"
            | "logs"
            | "pbsdsh"
            | "pbs_tmrsh"
            | "ssh"
            | "rsh"
    )
}

/// Runs the command `name`, which [`is_command`] has accepted.
pub fn run(name: &str, args: Vec<OsString>, route: Route) -> ExitCode {
    // These talk only to the job's supervisors, and MPI start-up waits for them.
    let in_job = match name {
        "pbsdsh" => Some((tasks::pbsdsh(&parse(name, args.clone())), 1)),
        "pbs_tmrsh" => Some((tasks::tmrsh(&args), 255)),
        "ssh" | "rsh" => Some((tasks::stand_in(name, &args), 255)),
        _ => None,
    };
    if let Some((result, on_failure)) = in_job {
        return result
            .inspect_err(|error| eprintln!("{name}: {error}"))
            .unwrap_or(on_failure)
            .into();
    }
    let command = async {
        match name {
            "qsub" => return qsub::run(args, route).await,
            "qmgr" => return qmgr::run(name, parse(name, args), route).await,
            "import" => return import::run(name, parse(name, args), route).await,
            "simulate" => return simulate::run(name, parse(name, args), route).await,
            "dashboard" => return dashboard::run(name, parse(name, args), route).await,
            "report" => return report::run(name, parse(name, args), route).await,
            "doctor" => return doctor::run(name, parse(name, args), route).await,
            "tracejob" => return tracejob::run(name, parse(name, args), route).await,
            "submit-host" => return submit_host::run(name, parse(name, args), route).await,
            "qstart" | "qstop" | "qenable" | "qdisable" | "qterm" => {
                return switches::run(name, parse(name, args), route).await;
            }
            "qstat" => qstat::run(parse(name, args), route).await,
            "qdel" => qdel::run(parse(name, args), route).await,
            "logs" => logs::run(parse("kube-pbs logs", args), route).await,
            _ => pbsnodes::run(parse(name, args), route).await,
        }
        .map(|()| 0)
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let refusals =
        match runtime.map_err(Failure::from).and_then(|runtime| runtime.block_on(command)) {
            Ok(code) => return ExitCode::from(code),
            Err(Failure(refusals)) => refusals,
        };
    for refusal in &refusals {
        let _ = writeln!(io::stderr(), "{name}: {}", complaint(name, refusal));
    }
    ExitCode::from(refusals.first().map_or(0, |refusal| match name {
        "pbsnodes" | "qnodes" => 1,
        _ => refusal.code.exit_code(),
    }))
}

fn parse<T: clap::Parser>(name: &str, args: Vec<OsString>) -> T {
    T::parse_from([name.into()].into_iter().chain(args))
}

/// Torque's wording, which differs from one command to the next.
fn complaint(command: &str, refusal: &Refusal) -> String {
    match (command, refusal.code) {
        ("qsub", code) if code.server_text().is_some() => {
            format!("submit error ({})", refusal.torque_text())
        }
        ("qdel", ErrorCode::UnknownJob) => format!("nonexistent job id: {}", refusal.detail),
        (_, ErrorCode::UnknownJob) => format!("Unknown Job Id Error {}", refusal.detail),
        _ => refusal.torque_text(),
    }
}

/// What went wrong, in order. The first decides the exit code.
#[derive(Debug, Default)]
struct Failure(Vec<Refusal>);

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self(vec![refusal])
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            // As in `qstat | head`.
            io::ErrorKind::BrokenPipe => Self::default(),
            _ => ErrorCode::BadInput.because(error.to_string()).into(),
        }
    }
}

/// Prints `text`, and then fails with the refusals if there are any.
fn finish(text: &str, refusals: Vec<Refusal>) -> Result<(), Failure> {
    io::stdout().write_all(text.as_bytes())?;
    if refusals.is_empty() { Ok(()) } else { Err(Failure(refusals)) }
}
