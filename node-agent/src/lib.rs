//! The node agent: it tells the operator what the node has, carries out its orders through
//! supervisors, and passes local users' commands on to it.
//!
//! The agent holds nothing that matters. Jobs and their results are with the supervisors and on
//! disk, so it may be killed at any time.

mod accounting;
mod accounts;
mod agent;
mod credential;
mod environment;
mod files;
mod health;
mod host;
mod identity;
mod install;
mod late;
mod neighbours;
mod operator;
mod plan;
mod readings;
mod reports;
mod run;
mod socket;
mod spawner;
mod spool;
mod submit_only;
mod topology;

use std::{io, net::IpAddr, path::PathBuf, sync::Arc};

pub use install::{Places, clean_host, place_commands};
pub use pbs_supervisor::require_static_binary;
pub use spool::take_apart;
pub use submit_only::{SubmitSettings, run_submit_only};

use crate::{host::Host, install::Pod};

#[derive(Debug, Clone, clap::Args)]
pub struct Settings {
    /// Address of the operator
    #[arg(long)]
    operator: IpAddr,
    /// File with the certificate that vouches for the operator
    #[arg(long)]
    ca_file: PathBuf,
    /// File with this node's service account token
    #[arg(long)]
    token_file: PathBuf,
    /// Set for a submit host outside Kubernetes.
    #[arg(skip)]
    credential: Option<credential::CredentialFile>,
    #[command(flatten)]
    places: Places,
    /// The kubelet's directory, where its CPU manager keeps its state
    #[arg(long, default_value = "/var/lib/kubelet")]
    kubelet_dir: PathBuf,
    /// Socket for the PBS commands
    #[arg(long, default_value = pbs_protocol::DEFAULT_SOCKET)]
    socket: PathBuf,
    /// Loopback port to keep open while connected to the operator
    #[arg(long)]
    ready_port: Option<u16>,
    #[command(flatten)]
    sandbox: Option<SandboxNode>,
}

/// With these the agent is a plain process that shares its machine. Without them it is a
/// privileged pod that has a host to itself.
#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "As a node of a sandbox")]
#[group(requires_all = ["share", "cgroup", "commands_dir", "guest_account"])]
struct SandboxNode {
    /// This node's part of the machine: POSITION/NODES:CORES
    #[arg(long, required = false)]
    share: topology::Share,
    /// Name of the jobs' cgroup, below the agent's own
    #[arg(long, required = false)]
    cgroup: String,
    /// Directory of this program and the PBS commands
    #[arg(long, required = false)]
    commands_dir: PathBuf,
    /// Account that stands in for every guest
    #[arg(long, required = false)]
    guest_account: String,
}

impl Settings {
    /// Whether this is a real node, with a kubelet and a keeper.
    fn is_pod(&self) -> bool {
        self.sandbox.is_none() && self.credential.is_none()
    }

    /// The commands with the stand-ins for `ssh` and `rsh`, which only jobs have on their PATH.
    fn job_commands_dir(&self) -> PathBuf {
        self.commands_dir().join(install::IN_JOB)
    }

    fn commands_dir(&self) -> PathBuf {
        self.sandbox
            .as_ref()
            .map_or_else(|| self.places.commands(), |sandbox| sandbox.commands_dir.clone())
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {0}")]
    Host(&'static str, #[source] io::Error),
    #[error("the supervisors' spawner ended")]
    SpawnerEnded,
    #[error(
        "the operator has been out of reach for long; starting again, in case its address has changed"
    )]
    Stranded,
}

/// Runs until something fails that a restart may mend. Call it before any thread is started.
pub async fn run(mut settings: Settings) -> Result<(), Error> {
    let failed = |what| move |error| Error::Host(what, error);
    let pod = settings
        .sandbox
        .is_none()
        .then(Pod::leave)
        .transpose()
        .map_err(failed("enter the host; the pod must be privileged, with hostPID"))?;
    if let Some(pod) = &pod {
        (settings.ca_file, settings.token_file) =
            (pod.path_to(&settings.ca_file), pod.path_to(&settings.token_file));
    }
    let host = Arc::new(Host::open(settings.clone()).map_err(failed("set the node up"))?);
    let mut spawner = host.spawner.start(&settings).map_err(failed("start the spawner"))?;
    let listener = socket::listen(&settings.socket).map_err(failed("open the local socket"))?;
    let agent = agent::Agent::adopt(host.clone()).map_err(failed("read the job records"))?;
    host.tend();
    tokio::select! {
        never = host.watch_health() => match never {},
        never = host.outbox.deliver(&host.operator) => match never {},
        never = host.deliver_late() => match never {},
        never = host.tend_neighbours() => match never {},
        never = socket::serve(listener, host.clone()) => match never {},
        () = agent.obey(settings.ready_port) => Err(Error::Stranded),
        _ = spawner.wait() => Err(Error::SpawnerEnded),
    }
}
