//! `cargo xtask bench`: kube-pbs and tuned Slurm, side by side in one run; then `sharing`.
//!
//! Both get one node declared as 64 cores, the same ordinary user and the same scripts. They run
//! in mount and network namespaces of their own, so the user and Slurm's ports exist nowhere else.

mod measures;
mod sharing;
mod slurm;
mod tasks;

use std::{env, fs, os::unix::fs::PermissionsExt, path::Path, process::Command};

use anyhow::{Result, ensure};

use self::measures::System;
use crate::shell::{self, cargo};

const CORES: u32 = 64;
const USER: u32 = 61_000;

const ENTER: &str = "
    ip link set lo up; ip address add 127.0.0.2/8 dev lo
    mkdir $0/home; chown 61000 $0/home
    (cat /etc/passwd; echo bench:x:61000:61000::$0/home:/bin/bash) > $0/passwd; mount --bind $0/passwd /etc/passwd
    mkdir $0/slurm; mount --bind $1 $0/slurm; cd $0; shift; exec \"$@\"";

#[derive(clap::Args)]
pub struct Options {
    /// The parts to run
    #[arg(default_values = ["slurm", "sharing"])]
    parts: Vec<Part>,
    /// How often each measure is taken; the median counts
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    /// Take only those measures beside Slurm whose name has these words
    #[arg(long, default_value = "")]
    only: String,
    /// Set once the namespaces and the sandbox are there
    #[arg(long, hide = true)]
    inside: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Part {
    Slurm,
    Sharing,
}

pub fn run(options: &Options) -> Result<()> {
    if options.inside {
        let directory = env::current_dir()?;
        let ours = System {
            submit: which::which("qsub")?,
            array_option: "-t",
            without_login_shell: &["--"],
            slots: &["-l", "nodes=1:ppn=4", "-d", "."],
            on_every_slot: "pbsdsh",
            on_one_slot: "pbsdsh -n 0",
            start_mpi: "mpiexec.hydra",
            unfinished: "qstat -Q | awk 'NR > 2 && $6 + $7 > 0'".to_owned(),
            env: Vec::new(),
            home: directory.join("home"),
        };
        return options.parts.iter().try_for_each(|part| match part {
            Part::Slurm => compare(options.rounds, &options.only, &ours, &directory),
            Part::Sharing => sharing::compare(options.rounds, &ours),
        });
    }
    ensure!(
        shell::is_root(),
        "the benchmark needs root, for cgroups and for its own user and network"
    );
    shell::run(&mut cargo(&["build", "--release"]))?;
    let (binary, slurm) = (shell::binary("release")?, slurm::install()?);
    for part in &options.parts {
        let (name, nodes) = match part {
            Part::Slurm => ("slurm", format!("--cores={CORES}")),
            Part::Sharing => ("sharing", "--kubelet".to_owned()),
        };
        let sandbox = ["sandbox", "--nodes=1", &nodes, "--"];
        // Whatever must be downloaded is, while there is a network.
        shell::run(Command::new(&binary).args(sandbox).arg("true"))?;

        let directory = tempfile::tempdir()?;
        fs::set_permissions(&directory, fs::Permissions::from_mode(0o755))?;
        let mut command = Command::new("unshare");
        command
            .args(["--mount", "--net", "sh", "-ec", ENTER])
            .arg(directory.path())
            .args([&slurm, &binary]);
        command.args(sandbox).arg(env::current_exe()?);
        shell::run(command.args([
            "bench",
            "--inside",
            name,
            &format!("--rounds={}", options.rounds),
            &format!("--only={}", options.only),
        ]))?;
    }
    Ok(())
}

fn compare(rounds: usize, only: &str, ours: &System, directory: &Path) -> Result<()> {
    let (_daemons, slurm) = slurm::start(directory)?;
    println!("| Measure | kube-pbs | Slurm, tuned | Ratio |\n| --- | --- | --- | --- |");
    for measure in
        measures::ALL.iter().chain(&tasks::ALL).filter(|measure| measure.name.contains(only))
    {
        let mut samples = [Vec::new(), Vec::new()];
        for _ in 0..rounds {
            for (system, samples) in [ours, &slurm].into_iter().zip(&mut samples) {
                samples.extend((measure.take)(system)?);
            }
        }
        let [ours, theirs] = samples.map(median);
        let ratio = if measure.unit == "ms" { theirs / ours } else { ours / theirs };
        println!(
            "| {} | {ours:.1} {unit} | {theirs:.1} {unit} | {ratio:.1} |",
            measure.name,
            unit = measure.unit
        );
    }
    let limit =
        (0..rounds).map(|_| measures::login_shell_limit(ours)).collect::<Result<Vec<_>>>()?;
    println!(
        "\nxargs alone runs {:.1} scripts a second through a login bash.",
        median(limit.concat())
    );
    Ok(())
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}
