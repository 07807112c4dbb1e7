//! The project's chores, as `cargo xtask <chore>`.

mod bench;
mod chaos;
mod clients;
mod dist;
mod fuzz;
mod shell;

use std::{fs, path::Path, process::Command};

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
    if filters.is_empty() {
        require_login_account()?;
    }

    let mut command = cargo(&["test", "--workspace", "--no-fail-fast", "--"]);
    command.args(filters);
    // Each test starts an API server, which wants a core or two to itself.
    let cores = std::thread::available_parallelism()?.get();
    command.arg(format!("--test-threads={}", cores.min(8)));
    let left_out = left_out();
    command.args(left_out.iter().flat_map(|(tests, _)| ["--skip", *tests]));
    // Otherwise the tests that need root are listed as ignored, each with that reason.
    command.args(is_root().then_some("--include-ignored"));
    let mut result = run(&mut command);
    if !is_root() || !has_cgroups() {
        println!("Left out the chaos run: it needs root and cgroup v1");
    } else if filters.is_empty() {
        result = result.and(chaos::run_briefly());
    }
    left_out.iter().for_each(|(tests, reason)| println!("Left out {tests}*: {reason}"));
    if !is_root() {
        println!("Left out the tests that are listed as ignored: they need root");
    }
    result
}

/// A job starts in its user's home and login shell, whatever `HOME` and `SHELL` say.
fn require_login_account() -> Result<()> {
    let uid = rustix::process::geteuid().as_raw().to_string();
    let entry = shell::output(Command::new("getent").args(["passwd", &uid]))?;
    let mut fields = entry.trim().rsplit(':');
    let (login, home) = (fields.next().unwrap_or_default(), fields.next().unwrap_or_default());
    ensure!(
        Path::new(home).is_dir() && !login.ends_with("/nologin") && !login.ends_with("/false"),
        "the tests run jobs as you, which takes a home directory that exists and a login shell, \
         but your account has {home} and {login}; mend that, or use another account"
    );
    Ok(())
}

fn has_cgroups() -> bool {
    fs::File::options().write(true).open("/sys/fs/cgroup/cpuset/tasks").is_ok()
}

/// The beginnings of the names of the tests that cannot run here, each with the reason.
fn left_out() -> Vec<(&'static str, &'static str)> {
    let has = |program: &str| which::which(program).is_ok();
    let mut left_out = vec![("vm::", "`cargo xtask test-vm` runs them")];
    if is_root() && !has_cgroups() {
        left_out.push(("root::under_cgroups", "this machine has no writable cgroup v1"));
    }
    if is_root() && fs::read("/proc/keys").unwrap_or_default().is_empty() {
        left_out.push(("root::a_keyring", "this machine has no keyrings, or hides them"));
    }
    if is_root() && !(has_cgroups() && has("apt-get")) {
        let tests =
            ["doctor::separate_hosts", "kubelets::", "mpi::", "sharing::", "submit_hosts::"];
        left_out.extend(tests.map(|tests| (tests, "kubelets need cgroup v1 and apt-get")));
    }
    if !(has("apt-get") || has("tcsh") && has("zsh")) {
        left_out.push(("shells::", "it needs tcsh and zsh, or apt-get"));
    }
    if !has("promtool") && !has("apt-get") {
        left_out.push(("metrics::promtool", "it needs promtool or apt-get"));
    }
    // A Chromium that is only unpacked has no setuid helper to confine itself with.
    let has_namespaces = || {
        let probe = Command::new("unshare").args(["--map-root-user", "--pid", "true"]).output();
        probe.is_ok_and(|probe| probe.status.success())
    };
    let can_unpack_chromium = has("apt-get") && (is_root() || has_namespaces());
    if !has("chromium") && !can_unpack_chromium {
        left_out
            .push(("dashboard::a_browser", "it needs chromium, or apt-get and user namespaces"));
    }
    left_out
}

fn test_vm() -> Result<()> {
    ensure!(is_root(), "the virtual machine's network needs root");
    let machine = shell::unpack_debian("vm", &["qemu-system-x86", "debootstrap"])?;
    run(Command::new("sh").arg(shell::repository().join("xtask/vm/build.sh")).arg(&machine))?;
    run(cargo(&["test", "--workspace", "--test", "sandbox", "--", "--ignored", "vm::"])
        .env("KUBE_PBS_VM", machine))
}
