//! The node agent: it tells the operator what the node has, carries out its orders through
//! supervisors, and passes local users' commands on to it.
//!
//! The agent holds nothing that matters. Jobs and their results are with the supervisors and on
//! disk, so it may be killed at any time.

mod accounts;
mod agent;
mod environment;
mod host;
mod operator;
mod run;
mod socket;
mod spawner;
mod spool;
mod topology;

use std::{io, path::PathBuf, sync::Arc};

pub use spool::take_apart;

use crate::{host::Host, operator::Operator};

#[derive(Debug, Clone, clap::Args)]
pub struct Settings {
    /// URL of the operator
    #[arg(long)]
    pub operator: String,
    /// File with the certificate that vouches for the operator
    #[arg(long)]
    pub ca_file: PathBuf,
    /// File with this node's service account token
    #[arg(long)]
    pub token_file: PathBuf,
    /// Directory for job records, scripts and guests' files
    #[arg(long)]
    pub state_dir: PathBuf,
    /// Socket for the PBS commands
    #[arg(long, default_value = pbs_protocol::DEFAULT_SOCKET)]
    pub socket: PathBuf,
    /// Directory of the PBS commands, for the jobs' PATH
    #[arg(long)]
    pub commands_dir: PathBuf,
    /// Name of the jobs' cgroup, below the agent's own
    #[arg(long)]
    pub cgroup: String,
    /// Be one of several nodes on this machine: POSITION/NODES:CORES
    #[arg(long)]
    pub share: Option<topology::Share>,
    /// Account that stands in for every guest
    #[arg(long)]
    pub guest_account: String,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {0}")]
    Host(&'static str, #[source] io::Error),
    #[error("the supervisors' spawner ended")]
    SpawnerEnded,
}

/// Runs until something on the host fails that a restart may mend.
pub async fn run(settings: Settings) -> Result<(), Error> {
    let failed = |what| move |error| Error::Host(what, error);
    let host = Arc::new(Host::open(settings.clone()).map_err(failed("set the node up"))?);
    let mut spawner = host.spawner.start().map_err(failed("start the spawner"))?;
    let operator = Arc::new(Operator::new(&settings));
    let listener = socket::listen(&settings.socket).map_err(failed("open the local socket"))?;
    let agent = agent::Agent::adopt(host.clone()).map_err(failed("read the job records"))?;
    tokio::select! {
        never = socket::serve(listener, host, operator.clone()) => match never {},
        never = agent.obey(&operator) => match never {},
        _ = spawner.wait() => Err(Error::SpawnerEnded),
    }
}
