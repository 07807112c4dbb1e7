//! The one binary of kube-pbs. What it is depends on its name or its first argument.

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result};
use clap::{CommandFactory, FromArgMatches, Parser};
use pbs_cli::{Command, Route};
use tokio::signal::unix::{SignalKind, signal};

/// A Torque-compatible batch system for Kubernetes
#[derive(Parser)]
#[command(version, after_help = "The PBS commands also answer to a link of their name.")]
enum Role {
    /// Run the examples in a sandbox
    Demo,
    /// Start a local cluster, and run a command or a shell in it
    Sandbox(pbs_sandbox::Settings),
    /// Run the operator
    Operator(pbs_operator::Settings),
    /// Run a node agent
    Agent(pbs_node_agent::Settings),
    /// Run the agent of a submit host outside Kubernetes
    SubmitAgent(pbs_node_agent::SubmitSettings),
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
    /// Write manual pages, and completions for bash, zsh and fish
    Manuals {
        /// Such as /usr/local/share or ~/.local/share
        directory: PathBuf,
    },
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
        if let Some(command) = Command::named(&name) {
            return command.run(args.split_off(position + 1), route);
        }
    }
    let role = Role::from_arg_matches(&program().get_matches_from(args));
    run(role.unwrap_or_else(|error| error.exit())).map_or_else(
        |error| {
            eprintln!("kube-pbs: {error:#}");
            ExitCode::FAILURE
        },
        ExitCode::from,
    )
}

fn program() -> clap::Command {
    Role::command().subcommands(Command::definitions())
}

fn run(role: Role) -> Result<u8> {
    match role {
        Role::Demo => return pbs_sandbox::demo(),
        Role::Sandbox(settings) => return pbs_sandbox::run(&settings),
        Role::Operator(settings) => serve(pbs_operator::run(settings))?,
        Role::Agent(settings) => serve(pbs_node_agent::run(settings))?,
        Role::SubmitAgent(settings) => serve(pbs_node_agent::run_submit_only(settings))?,
        Role::CleanHost { places, kill_jobs } => pbs_node_agent::clean_host(&places, kill_jobs)?,
        Role::Image(image) => image.build()?,
        Role::ApplyDefinitions => serve(pbs_operator::apply_definitions())?,
        Role::Manuals { directory } => pbs_cli::write_manuals(program(), &directory)
            .with_context(|| format!("cannot write to {}", directory.display()))?,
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
