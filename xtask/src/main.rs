//! The project's chores, as `cargo xtask <chore>`.

mod bench;
mod chaos;
mod clients;
mod dist;
mod fuzz;
mod shell;

use std::{fs, process::Command};

use anyhow::{Result, ensure};
use clap::Parser;

use crate::shell::{cargo, is_root, run};

#[derive(Parser)]
enum Chore {
    /// Run every test that this machine and user can, and say which were left out
    Test {
        /// Run only the tests whose names contain one of these
        filters: Vec<String>,
    },
    /// Test the node agent in a virtual machine with systemd and cgroup v2; needs root
    TestVm,
    /// Build the container image, as an archive in the target directory
    Image(dist::Options),
    /// Build a release: the program, the chart, the image and their checksums
    Dist(dist::Options),
    /// Install workflow tools from PyPI, and run a workflow with each on the sandbox
    TestClients(clients::Options),
    /// Run jobs through faults, and check the promises; needs root
    Chaos(chaos::Options),
    /// Fuzz the parsers
    Fuzz(fuzz::Options),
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
        Chore::TestClients(options) => clients::run(&options),
        Chore::Chaos(options) => chaos::run(&options),
        Chore::Fuzz(options) => fuzz::run(&options),
        Chore::TestVm => test_vm(),
        Chore::Image(options) => dist::image(&options),
        Chore::Dist(options) => dist::everything(&options),
        Chore::Bench(options) => bench::run(&options),
    }
}

fn test(filters: &[String]) -> Result<()> {
    // One message if a prerequisite is missing, rather than one from every test.
    run(&mut cargo(&["test", "--workspace", "--no-run"]))?;
    run(Command::new(shell::binary("debug")?).args(["sandbox", "--nodes=1", "--", "true"]))?;

    let mut command = cargo(&["test", "--workspace", "--no-fail-fast", "--"]);
    command.args(filters);
    // Each test starts an API server, which wants a core or two to itself.
    let cores = std::thread::available_parallelism()?.get();
    command.arg(format!("--test-threads={}", cores.min(8)));
    // Otherwise the tests that need root are listed as ignored, each with that reason.
    let mut left_out = Vec::new();
    let has_cgroups = fs::File::options().write(true).open("/sys/fs/cgroup/cpuset/tasks").is_ok();
    if is_root() {
        left_out.push(("vm::", "`cargo xtask test-vm` runs them"));
        if !has_cgroups {
            left_out.extend(
                ["kubelets::", "mpi::", "sharing::", "submit_hosts::", "root::under_cgroups"]
                    .map(|tests| (tests, "this machine has no writable cgroup v1")),
            );
        }
        command
            .arg("--include-ignored")
            .args(left_out.iter().flat_map(|(tests, _)| ["--skip", tests]));
    }
    let mut result = run(&mut command);
    if !has_cgroups {
        left_out.push(("chaos", "it needs root and cgroup v1"));
    } else if filters.is_empty() {
        result = result.and(chaos::run_briefly());
    }
    left_out.iter().for_each(|(tests, reason)| println!("Left out {tests}*: {reason}"));
    result
}

fn test_vm() -> Result<()> {
    ensure!(is_root(), "the virtual machine's network needs root");
    let machine = shell::unpack_debian("vm", &["qemu-system-x86", "debootstrap"])?;
    run(Command::new("sh").arg(shell::repository().join("xtask/vm/build.sh")).arg(&machine))?;
    run(cargo(&["test", "--workspace", "--test", "sandbox", "--", "--ignored", "vm::"])
        .env("KUBE_PBS_VM", machine))
}
