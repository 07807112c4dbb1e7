//! `cargo xtask test-clients`: workflow tools from PyPI, unmodified, each on a sandbox of its own.

use std::{env, iter, path::Path, process::Command};

use anyhow::{Result, ensure};

use crate::shell::{self, cargo};

/// Each is `tests/clients/with_<name>.py`.
const CLIENTS: [&str; 5] = ["dask", "parsl", "psij", "snakemake", "cylc"];
/// A tool that misreads an answer tends to wait for ever.
const SECONDS_ALLOWED: &str = "600";

#[derive(clap::Args)]
pub struct Options {
    /// Run only these
    #[arg(value_parser = CLIENTS, default_values = CLIENTS)]
    clients: Vec<String>,
}

pub fn run(options: &Options) -> Result<()> {
    let tests = shell::repository().join("tests/clients");
    let tools = shell::target_directory()?.join("clients");
    install(&tools, &tests.join("requirements.txt"))?;
    shell::run(&mut cargo(&["build", "--workspace"]))?;

    let path = env::var_os("PATH").unwrap_or_default();
    let path = env::join_paths(iter::once(tools.join("bin")).chain(env::split_paths(&path)))?;
    let mut failed = Vec::new();
    for client in &options.clients {
        // The tools keep state in the home directory, which is not theirs to litter.
        let home = tempfile::tempdir()?;
        let outcome = shell::run(
            Command::new(shell::binary("debug")?)
                .args(["sandbox", "--", "timeout", SECONDS_ALLOWED, "env"])
                .arg(format!("HOME={}", home.path().display()))
                .args(["python3", "-B"])
                .arg(tests.join(format!("with_{client}.py")))
                .current_dir(&home)
                .env("PATH", &path),
        );
        match outcome {
            Ok(()) => println!("{client}: ok"),
            Err(_) => {
                println!("{client}: FAILED; its files are in {}", home.keep().display());
                failed.push(client.as_str());
            }
        }
    }
    ensure!(failed.is_empty(), "failed: {}", failed.join(", "));
    Ok(())
}

/// Needs Python 3.11 or newer, and the network only the first time.
fn install(tools: &Path, requirements: &Path) -> Result<()> {
    if !tools.join("bin/pip").exists() {
        shell::run(Command::new("python3").args(["-m", "venv"]).arg(tools))?;
    }
    shell::run(
        Command::new(tools.join("bin/pip"))
            .args(["install", "--quiet", "--disable-pip-version-check", "--requirement"])
            .arg(requirements),
    )
}
