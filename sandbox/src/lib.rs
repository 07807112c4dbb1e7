//! A local cluster for trying and testing kube-pbs: a real etcd and API server, the operator, and
//! several node agents on this one machine.

mod control_plane;
mod demo;
mod local;
mod processes;
mod programs;

use std::{
    env,
    ffi::OsString,
    fs::{self, Permissions},
    os::unix::fs::{DirBuilderExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
pub use demo::demo;

use crate::{control_plane::ControlPlane, processes::Processes, programs::Programs};

const NAMESPACE: &str = "kube-pbs";

#[derive(Debug, Clone, clap::Args)]
pub struct Settings {
    /// Number of nodes, named n1, n2, ...
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u16).range(1..=64))]
    pub nodes: u16,
    /// Cores of each node; those beyond the machine's are mapped onto the real ones
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub cores: u16,
    /// Command to run in the sandbox [default: a shell]
    #[arg(last = true, value_name = "CMD")]
    pub command: Vec<OsString>,
}

/// The sandbox's directory. Users can reach the commands and the nodes in it, but not `private`.
#[derive(Clone)]
struct Layout(PathBuf);

impl Layout {
    fn create(root: &Path) -> Result<Self> {
        let layout = Self(root.canonicalize()?);
        fs::DirBuilder::new().mode(0o700).create(layout.private(""))?;
        fs::create_dir(layout.bin())?;
        fs::set_permissions(layout.bin(), Permissions::from_mode(0o755))?;
        fs::set_permissions(root, Permissions::from_mode(0o711))?;
        Ok(layout)
    }

    fn private(&self, name: &str) -> PathBuf {
        self.0.join("private").join(name)
    }

    fn bin(&self) -> PathBuf {
        self.0.join("bin")
    }

    fn node(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    fn socket(&self, node: &str) -> PathBuf {
        self.0.join(format!("{node}.sock"))
    }

    /// Unique on this machine, as the directory's name is.
    fn cgroup(&self, node: &str) -> String {
        format!("{}-{node}", self.0.file_name().unwrap_or_default().display())
    }
}

/// Runs the command in a new sandbox, and returns its exit code.
pub fn run(settings: &Settings) -> Result<u8> {
    let mut words = settings.command.clone();
    if words.is_empty() {
        words.push(env::var_os("SHELL").unwrap_or("/bin/sh".into()));
    }
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    run_command(settings, command)
}

fn run_command(settings: &Settings, mut command: Command) -> Result<u8> {
    let programs = Programs::find()?;
    let mut processes = Processes::new()?;
    let directory = tempfile::Builder::new()
        .prefix("kube-pbs-")
        .tempdir()
        .context("cannot make a temporary directory")?;
    let layout = Layout::create(directory.path())?;
    let nodes: Vec<_> = (1..=settings.nodes).map(|number| format!("n{number}")).collect();

    let mut use_sandbox = || {
        link_commands(&layout, &programs)?;
        let control_plane = ControlPlane::start(&layout, &programs, &mut processes)?;
        local::install(&layout, &control_plane, &nodes, settings.cores, &mut processes)?;
        if settings.command.is_empty() && command.get_args().next().is_none() {
            eprintln!(
                "The sandbox is up. Try `pbsnodes`, `echo hostname | qsub` or `kubectl get pbs -A`; `exit` ends it."
            );
        }
        let path = env::var_os("PATH").unwrap_or_default();
        command.env(
            "PATH",
            env::join_paths([layout.bin()].into_iter().chain(env::split_paths(&path)))?,
        );
        command.envs(control_plane.client_environment());
        command
            .env(pbs_protocol::SOCKET_VARIABLE, layout.socket(&nodes[0]))
            .env("KUBE_PBS_SANDBOX", &layout.0);
        processes.run_to_end(&mut command)
    };
    let result = use_sandbox();

    let interruption = processes.stop();
    let take_apart = |node: &String| {
        pbs_node_agent::take_apart(&layout.node(node), &layout.cgroup(node), "the sandbox ended")
    };
    let cleaned: Vec<_> = nodes.iter().map(take_apart).collect();
    let code = interruption.map_or(result, Ok)?;
    cleaned
        .into_iter()
        .collect::<Result<(), _>>()
        .and_then(|()| directory.close())
        .context("cannot clean up after the sandbox")?;
    Ok(code)
}

fn link_commands(layout: &Layout, programs: &Programs) -> Result<()> {
    // A copy, so that rebuilding the program or running jobs as other users cannot break the sandbox.
    let own = layout.bin().join("kube-pbs");
    fs::copy("/proc/self/exe", &own).context("cannot copy this program into the sandbox")?;
    fs::set_permissions(&own, Permissions::from_mode(0o755))?;
    for name in pbs_cli::LINKS {
        symlink("kube-pbs", layout.bin().join(name))?;
    }
    ["kubectl", "helm"]
        .into_iter()
        .try_for_each(|name| Ok(symlink(programs.path(name), layout.bin().join(name))?))
}
