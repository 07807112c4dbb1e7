//! The load that `cargo xtask bench` cannot make with the product's own commands. It runs inside a
//! plain sandbox, and works on that only.

mod agent;
mod bare;
mod copies;
mod herd;

use std::{env, path::PathBuf};

use anyhow::{Context, Result};
use clap::Parser;
use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};

const NAMESPACE: &str = "kube-pbs";
/// As many as the operator has under way.
const WRITES_AT_ONCE: usize = 16;

#[derive(Parser)]
enum Task {
    /// Simulate agents. Answers each line of input with one: `join NODES`, `running`, `turn JOBS AT_ONCE`
    Agents,
    /// Write copies of a PbsJob or a PbsNode, given as JSON on standard input, straight into etcd
    Copy(copies::Options),
    /// With the operator stopped, print the seconds that it takes to create copies of the PbsJob on
    /// standard input, to give them its status, to cancel them and to delete them
    Bare { jobs: usize },
}

/// A file in the sandbox's private directory.
fn private(name: &str) -> Result<PathBuf> {
    let sandbox = env::var_os("KUBE_PBS_SANDBOX").context("run this inside a sandbox")?;
    Ok(PathBuf::from(sandbox).join("private").join(name))
}

async fn client_of(user: &str) -> Result<Client> {
    let file = Kubeconfig::read_from(private(&format!("{user}.kubeconfig"))?)?;
    Ok(Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?.try_into()?)
}

fn main() -> Result<()> {
    let task = Task::parse();
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        match task {
            Task::Agents => herd::obey().await,
            Task::Copy(options) => copies::write(&options).await,
            Task::Bare { jobs } => bare::measure(jobs).await,
        }
    })
}
