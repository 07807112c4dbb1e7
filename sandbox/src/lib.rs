//! A local cluster for trying and testing kube-pbs: a real etcd and API server, and several nodes
//! on this one machine. They are plain agents (`local`), or real `kubelets` that run the chart.

mod control_plane;
mod demo;
mod image;
mod kubelets;
mod local;
mod network;
mod processes;
mod programs;

use std::{
    env,
    ffi::OsString,
    fs::{self, Permissions},
    io::Write,
    os::unix::fs::{DirBuilderExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
pub use demo::demo;
pub use image::Image;
pub use programs::{Mpi, Unpacked, linters, postgresql};

use crate::{
    control_plane::ControlPlane, kubelets::Kubelets, processes::Processes, programs::Programs,
};

const NAMESPACE: &str = "kube-pbs";
const START_TIMEOUT: Duration = Duration::from_secs(180);

#[derive(Debug, Clone, clap::Args)]
pub struct Settings {
    /// Number of nodes, named n1, n2, ...
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u16).range(1..=64))]
    nodes: u16,
    /// Cores of each node; those beyond the machine's are mapped onto the real ones
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u16).range(1..=1024))]
    cores: u16,
    /// Replicas of the operator
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=5))]
    operators: u16,
    /// Run real kubelets and install the chart on them, in a network of their own; needs root
    #[arg(long, conflicts_with = "cores")]
    kubelet: bool,
    /// Make the last node the virtual machine that `cargo xtask test-vm` builds in this directory
    #[arg(long, requires = "kubelet", value_name = "DIR")]
    vm: Option<PathBuf>,
    /// Command to run in the sandbox [default: a shell]
    #[arg(last = true, value_name = "CMD")]
    command: Vec<OsString>,
}

/// The sandbox's directory. Users can reach the commands and the nodes in it, but not `private`.
#[derive(Clone)]
struct Layout(PathBuf);

impl Layout {
    fn create(root: &Path, programs: &Programs) -> Result<Self> {
        let layout = Self(root.canonicalize()?);
        fs::DirBuilder::new().mode(0o700).create(layout.private(""))?;
        fs::set_permissions(root, Permissions::from_mode(0o711))?;
        pbs_node_agent::place_commands(&layout.bin())?;
        ["kubectl", "helm"]
            .into_iter()
            .try_for_each(|name| symlink(programs.path(name), layout.bin().join(name)))?;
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
        self.node(node).join("agent.sock")
    }

    /// Unique on this machine, as the directory's name is.
    fn cgroup(&self, node: &str) -> String {
        format!("{}-{node}", self.0.file_name().unwrap_or_default().display())
    }
}

/// What a command prints, given this input. If it fails, its own message is the error.
fn output(command: &mut Command, input: &str) -> Result<String> {
    let program =
        Path::new(command.get_program()).file_name().unwrap_or_default().display().to_string();
    let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child = child.with_context(|| format!("cannot run {program}"))?;
    let _ = child.stdin.take().map(|mut stdin| stdin.write_all(input.as_bytes()));
    let output = child.wait_with_output()?;
    ensure!(
        output.status.success(),
        "{program}: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(String::from_utf8(output.stdout)?)
}

/// Runs the command in a new sandbox, and returns its exit code.
pub fn run(settings: &Settings) -> Result<u8> {
    let shell = [env::var_os("SHELL").unwrap_or("/bin/sh".into())];
    let words = if settings.command.is_empty() { &shell } else { &settings.command[..] };
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);

    let programs = Programs::find(settings.kubelet)?;
    let owner = output(Command::new("id").arg("-un"), "")
        .context("jobs run as a Unix user, so this uid must have a name")?;
    let mut processes =
        Processes::new(if settings.vm.is_some() { 5 * START_TIMEOUT } else { START_TIMEOUT })?;
    let directory = tempfile::Builder::new()
        .prefix("kube-pbs-")
        .tempdir()
        .context("cannot make a temporary directory")?;
    let layout = Layout::create(directory.path(), &programs)?;
    let nodes: Vec<_> = (1..=settings.nodes).map(|number| format!("n{number}")).collect();
    let kubelets =
        settings.kubelet.then(|| Kubelets::prepare(&layout, settings.vm.clone())).transpose()?;

    let mut use_sandbox = || {
        let address = if settings.kubelet { kubelets::API_ADDRESS } else { local::free_address()? };
        let cluster =
            ControlPlane::start(&layout, address, &nodes, owner.trim(), &programs, &mut processes)?;
        match &kubelets {
            Some(kubelets) => kubelets.install(
                &layout,
                &cluster,
                &programs,
                &nodes,
                settings.operators,
                &mut processes,
            )?,
            None => {
                local::install(&layout, &cluster, &nodes, settings, owner.trim(), &mut processes)?
            }
        }
        processes.wait_for("the nodes", || {
            thread::sleep(Duration::from_millis(if settings.kubelet { 500 } else { 0 }));
            let states = cluster.kubectl(
                &[
                    "get",
                    "pbsnodes,pbsservers",
                    "--output=jsonpath={.items[*].status.conditions[0].status}",
                ],
                "",
            )?;
            ensure!(states.matches("True").count() > nodes.len(), "not all are ready");
            Ok(())
        })?;
        if settings.command.is_empty() {
            eprintln!(
                "The sandbox is up. Try `pbsnodes`, `echo hostname | qsub` or `kubectl get pbs -A`; `exit` ends it."
            );
        }
        let path = env::var_os("PATH").unwrap_or_default();
        command.env(
            "PATH",
            env::join_paths([layout.bin()].into_iter().chain(env::split_paths(&path)))?,
        );
        command.envs(cluster.client_environment());
        command
            .env(pbs_protocol::SOCKET_VARIABLE, layout.socket(&nodes[0]))
            .env("KUBE_PBS_SANDBOX", &layout.0);
        processes.run_to_end(&mut command)
    };
    let result = use_sandbox();

    let interruption = processes.stop();
    let take_apart = |node: &String| match &kubelets {
        Some(kubelets) => kubelets.take_apart(&layout, node),
        None => pbs_node_agent::take_apart(
            &layout.node(node),
            &layout.cgroup(node),
            "the sandbox ended",
        ),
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
