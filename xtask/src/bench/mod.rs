//! `cargo xtask bench`: kube-pbs and its peers, side by side in one run.
//!
//! Each part has a sandbox of its own, in mount and network namespaces of its own, so the
//! benchmark's user and the peers' ports exist nowhere else.

mod array;
mod cluster;
mod hyperqueue;
mod idle;
mod jobs;
mod kubeconfig;
mod queue;
mod scale;
mod sharing;
mod sheet;
mod slurm;
mod system;
mod tasks;

use std::{env, fs, os::unix::fs::PermissionsExt, process::Command, time::Instant};

use anyhow::{Result, ensure};
use clap::ValueEnum;

use self::{sheet::Sheet, system::System};
use crate::shell::{self, cargo};

const CORES: u32 = 64;
const USER: u32 = 61_000;

const ENTER: &str = "
    ip link set lo up; ip address add 127.0.0.2/8 dev lo
    mkdir $0/home; chown 61000 $0/home
    (cat /etc/passwd; echo bench:x:61000:61000::$0/home:/bin/bash) > $0/passwd; mount --bind $0/passwd /etc/passwd
    (cat /etc/group; echo bench:x:61000:) > $0/group; mount --bind $0/group /etc/group
    mkdir $0/slurm; mount --bind $1 $0/slurm; cd $0; shift; exec \"$@\"";

#[derive(clap::Args)]
pub struct Options {
    /// The parts to run [default: all]
    parts: Vec<Part>,
    /// How often each measure is taken; the median counts
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    /// Take only the measures whose name has these words; may be repeated
    #[arg(long)]
    only: Vec<String>,
    /// Divide the numbers of jobs and nodes by this, to try the benchmark itself
    #[arg(long, default_value_t = 1)]
    shrink: usize,
    /// Measure the programs as they were last built
    #[arg(long)]
    no_build: bool,
    /// The part whose namespaces and sandbox are there
    #[arg(long, hide = true)]
    inside: Option<Part>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// Latencies and rates, beside Slurm, HyperQueue and xargs
    Jobs,
    /// Commands over 1,000 and 10,000 waiting jobs, beside Slurm and bare API writes
    Queue,
    /// An array of 100,000
    Array,
    /// What an idle cluster uses
    Idle,
    /// 50 simulated nodes and 1,000 jobs
    Small,
    /// 500 and 10,000
    Medium,
    /// 5,000 and 100,000
    Large,
    /// On a real kubelet, beside pods and Kubernetes' Jobs
    Sharing,
    /// Commands through a kubeconfig, which takes a real kubelet too
    Kubeconfig,
    /// The scheduler alone
    Scheduler,
}

pub fn run(options: &Options) -> Result<()> {
    if let Some(part) = options.inside {
        return measure(part, options);
    }
    ensure!(
        shell::is_root(),
        "the benchmark needs root, for cgroups and for its own user and network"
    );
    if !options.no_build {
        shell::run(&mut cargo(&["build", "--release", "-p", "kube-pbs", "-p", "pbs-swarm"]))?;
    }
    let mut failed = Vec::new();
    for &part in if options.parts.is_empty() { Part::value_variants() } else { &options.parts } {
        let name = part.to_possible_value().map(|value| value.get_name().to_owned());
        let (name, since) = (name.unwrap_or_default(), Instant::now());
        println!("\n## {name}\n");
        if let Err(error) = enter(part, &name) {
            eprintln!("{error:#}");
            failed.push(name);
        }
        println!("\nThat took {} s.", since.elapsed().as_secs());
    }
    ensure!(failed.is_empty(), "these parts failed: {}", failed.join(", "));
    Ok(())
}

/// Runs this program again with the same options, inside the part's namespaces and sandbox.
fn enter(part: Part, name: &str) -> Result<()> {
    let nodes = match part {
        Part::Scheduler => {
            return shell::run(&mut cargo(&["bench", "--quiet", "-p", "pbs-scheduler"]));
        }
        Part::Sharing | Part::Kubeconfig => "--kubelet".to_owned(),
        _ => format!("--cores={CORES}"),
    };
    let (binary, slurm) = (shell::binary("release")?, slurm::install()?);
    let sandbox = ["sandbox", "--nodes=1", &nodes, "--"];
    // Whatever must be downloaded is, while there is a network.
    let kind = if nodes == "--kubelet" { "kubelet" } else { "plain" };
    let tried = shell::target_directory()?.join(format!("bench-{kind}-sandbox-has-run"));
    if fs::metadata(&tried).and_then(|tried| tried.modified()).ok()
        < binary.metadata()?.modified().ok()
    {
        shell::run(Command::new(&binary).args(sandbox).arg("true"))?;
        fs::write(tried, "")?;
    }
    if part == Part::Jobs {
        hyperqueue::install()?;
    }

    let directory = tempfile::tempdir()?;
    fs::set_permissions(&directory, fs::Permissions::from_mode(0o755))?;
    let mut command = Command::new("unshare");
    command.args(["--mount", "--net", "sh", "-ec", ENTER]).arg(directory.path());
    command.args([&slurm, &binary]).args(sandbox).arg(env::current_exe()?);
    shell::run(command.args(env::args_os().skip(1)).args(["--inside", name]))
}

fn measure(part: Part, options: &Options) -> Result<()> {
    let (sheet, ours) = (Sheet::begin(options), System::ours()?);
    match part {
        Part::Jobs => jobs::measure(&sheet, &ours),
        Part::Queue => queue::measure(&sheet, &ours),
        Part::Array => array::measure(&sheet, &ours),
        Part::Idle => idle::measure(&sheet, &ours),
        Part::Small => scale::measure(&sheet, &ours, 50),
        Part::Medium => scale::measure(&sheet, &ours, sheet.size(500)),
        Part::Large => scale::measure(&sheet, &ours, sheet.size(5000)),
        Part::Sharing => sharing::measure(&sheet, &ours),
        Part::Kubeconfig => kubeconfig::measure(&sheet, &ours),
        Part::Scheduler => Ok(()),
    }?;
    sheet.end()
}
