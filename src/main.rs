//! The one binary of kube-pbs. What it is depends on its name or its first argument.

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result};
use clap::Parser;
use pbs_cli::Route;
use tokio::signal::unix::{SignalKind, signal};

/// A Torque-compatible batch system for Kubernetes
#[derive(Parser)]
#[command(
    version,
    after_help = "\
Job commands (all but logs also answer to a link of their name):
  qsub      Submit a job
  qstat     Show jobs or queues
  qdel      End jobs
  pbsnodes  Show nodes; also qnodes
  pbsdsh    Inside a job: run a program on its slots; also pbs_tmrsh
  logs      Print a job's output"
)]
enum Role {
    /// Run the examples in a sandbox
    Demo,
    /// Start a local cluster, and run a command or a shell in it
    Sandbox(pbs_sandbox::Settings),
    /// Run the operator
    Operator(pbs_operator::Settings),
    /// Run a node agent
    Agent(pbs_node_agent::Settings),
    /// Remove kube-pbs from this host, after the chart has been uninstalled
    CleanHost {
        #[command(flatten)]
        places: pbs_node_agent::Places,
        /// End the jobs that are still running, instead of refusing
        #[arg(long)]
        kill_jobs: bool,
    },
    /// Build a container image archive around this program
    Image(pbs_sandbox::Image),
    /// Bring the cluster's resource definitions up to this version
    ApplyDefinitions,
    /// Started by the node agent
    #[command(hide = true)]
    Supervisor { keeper: Option<PathBuf> },
    /// Started by the node agent
    #[command(hide = true)]
    Keeper { directory: PathBuf },
    /// Does nothing until it is killed, as the first process of a pod must
    #[command(hide = true)]
    Idle,
}

fn main() -> ExitCode {
    pbs_supervisor::use_builtin_name_services();
    let mut args: Vec<OsString> = env::args_os().collect();
    let is_plugin = args.first().is_some_and(|program| Path::new(program).ends_with("kubectl-pbs"));
    let route = if is_plugin { Route::Kubeconfig } else { Route::Nearest };
    for position in 0..args.len().min(2) {
        let name = Path::new(&args[position])
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned();
        if pbs_cli::is_command(&name) {
            return pbs_cli::run(&name, args.split_off(position + 1), route);
        }
    }
    run(Role::parse_from(args)).map_or_else(
        |error| {
            eprintln!("kube-pbs: {error:#}");
            ExitCode::FAILURE
        },
        ExitCode::from,
    )
}

fn run(role: Role) -> Result<u8> {
    match role {
        Role::Demo => return pbs_sandbox::demo(),
        Role::Sandbox(settings) => return pbs_sandbox::run(&settings),
        Role::Operator(settings) => serve(pbs_operator::run(settings))?,
        Role::Agent(settings) => serve(pbs_node_agent::run(settings))?,
        Role::CleanHost { places, kill_jobs } => pbs_node_agent::clean_host(&places, kill_jobs)?,
        Role::Image(image) => image.build()?,
        Role::ApplyDefinitions => serve(pbs_operator::apply_definitions())?,
        Role::Supervisor { keeper } => pbs_supervisor::spawner::serve(keeper.as_deref())?,
        Role::Keeper { directory } => pbs_supervisor::keeper::keep(&directory)?,
        Role::Idle => serve(async {
            signal(SignalKind::terminate())?.recv().await.context("cannot wait for SIGTERM")
        })?,
    }
    Ok(0)
}

fn serve<T, E: Into<anyhow::Error>>(service: impl Future<Output = Result<T, E>>) -> Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).init();
    // Handing work between threads costs these services more than a second thread gains them.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(service);
    runtime.shutdown_background();
    result.map(drop).map_err(Into::into)
}
