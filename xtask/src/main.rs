//! The project's chores, as `cargo xtask <chore>`.

mod bench;
mod shell;

use std::{fs, path::Path};

use anyhow::Result;
use clap::Parser;

use crate::shell::{cargo, is_root, run};

#[derive(Parser)]
enum Chore {
    /// Run every test that this machine and user can, and say which were left out
    Test {
        /// Run only the tests whose names contain one of these
        filters: Vec<String>,
    },
    /// Rewrite the generated files
    Generate,
    /// Measure kube-pbs beside tuned Slurm; needs root
    Bench(bench::Options),
}

fn main() -> Result<()> {
    match Chore::parse() {
        Chore::Test { filters } => test(&filters),
        Chore::Generate => run(cargo(&["test", "--workspace", "--lib", "generated_files"])
            .env("KUBE_PBS_GENERATE", "1")),
        Chore::Bench(options) => bench::run(&options),
    }
}

fn test(filters: &[String]) -> Result<()> {
    // One message if a prerequisite is missing, rather than one from every test.
    run(&mut cargo(&["test", "--workspace", "--no-run"]))?;
    run(std::process::Command::new(shell::binary("debug")?).args([
        "sandbox",
        "--nodes=1",
        "--",
        "true",
    ]))?;

    let mut command = cargo(&["test", "--workspace", "--no-fail-fast", "--"]);
    command.args(filters);
    // Each test starts an API server, which wants a core or two to itself.
    let cores = std::thread::available_parallelism()?.get();
    command.arg(format!("--test-threads={}", cores.min(8)));
    // Otherwise the tests that need root are listed as ignored, each with that reason.
    if is_root() {
        command.arg("--include-ignored");
        if !Path::new("/sys/fs/cgroup/cpuset/tasks").exists()
            || fs::File::options().write(true).open("/sys/fs/cgroup/cpuset/tasks").is_err()
        {
            println!("Left out, for want of writable cgroups: the tests named under_cgroups_*");
            command.args(["--skip", "under_cgroups_"]);
        }
    }
    run(&mut command)
}
