//! `qsub` and the other commands. Each is the `kube-pbs` binary under another name, or a subcommand of it.

mod attributes;
mod cluster;
mod control;
mod dashboard;
mod dialect;
mod doctor;
mod import;
mod interactive;
mod job_options;
mod jobs;
mod kubeconfig;
mod logs;
mod manuals;
mod maui;
mod pbsnodes;
mod qalter;
mod qdel;
mod qmgr;
mod qselect;
mod qstat;
mod qsub;
mod report;
#[cfg(test)]
mod samples;
mod server;
mod simulate;
mod submit_host;
mod surroundings;
mod switches;
mod table;
mod tasks;
mod tracejob;

use std::{
    env,
    io::{self, Write},
    time::Duration,
};

pub use manuals::write_manuals;
use pbs_syntax::{ErrorCode, Refusal};
pub use server::Route;
pub use table::Command;

/// What went wrong, in order.
#[derive(Debug, Default)]
struct Failure(Vec<Refusal>);

/// The refusal that decides the exit code: the first that is more than a notice.
fn deciding(refusals: &[Refusal]) -> Option<&Refusal> {
    refusals.iter().find(|refusal| refusal.code != ErrorCode::Notice)
}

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

/// `retry_seconds` is `-b`: how long to wait for a server that is away.
async fn server_for(route: Route, retry_seconds: Option<u64>) -> Result<server::Server, Refusal> {
    let server = route.server().await?;
    Ok(match retry_seconds.or_else(|| env::var("PBS_CLIENTRETRY").ok()?.parse().ok()) {
        Some(seconds) => server.with_patience(Duration::from_secs(seconds)),
        None => server,
    })
}

/// Prints `text`, and then fails with the refusals if there are any.
fn finish(text: &str, refusals: Vec<Refusal>) -> Result<(), Failure> {
    io::stdout().write_all(text.as_bytes())?;
    if refusals.is_empty() { Ok(()) } else { Err(Failure(refusals)) }
}
