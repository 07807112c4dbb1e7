//! HyperQueue, through its Python package: no cgroups, no change of user and no journal.

use std::{path::PathBuf, process::Command};

use anyhow::{Result, ensure};

use super::{CORES, system::System};
use crate::shell;

const PACKAGE: &str = "hyperqueue==0.27.0";

/// The stopwatch leaves out starting the cluster and describing the tasks. It stops at the last
/// task's mark, since `wait_for_jobs` looks only once a second.
const PROGRAM: &str = "
import os, sys, time
from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig

job, tasks = Job(), int(sys.argv[2])
for _ in range(tasks):
    job.program(['./job'])
open('ran', 'w').close()
with LocalCluster(worker_config=WorkerConfig(cores=int(sys.argv[1]))) as cluster:
    client, first = cluster.client(), Job()
    first.program(['true'])
    client.wait_for_jobs([client.submit(first)])
    since = time.monotonic()
    client.submit(job)
    while os.path.getsize('ran') < tasks and time.monotonic() - since < 600:
        time.sleep(0.005)
    open('took', 'w').write(str(time.monotonic() - since))
";

fn tools() -> Result<PathBuf> {
    Ok(shell::target_directory()?.join("hyperqueue"))
}

pub fn install() -> Result<()> {
    let pip = tools()?.join("bin/pip");
    if !pip.exists() {
        shell::run(Command::new("python3").args(["-m", "venv"]).arg(tools()?))?;
    }
    shell::run(Command::new(pip).args([
        "install",
        "--quiet",
        "--disable-pip-version-check",
        PACKAGE,
    ]))
}

pub fn rate(system: &System, count: usize) -> Result<Vec<f64>> {
    let place = system.workplace("echo >> $here/ran")?;
    let mut python = Command::new(tools()?.join("bin/python"));
    python.args(["-c", PROGRAM, &CORES.to_string(), &count.to_string()]);
    let output = python.current_dir(place.path()).output()?;
    ensure!(
        place.marks() == count,
        "HyperQueue failed: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(vec![count as f64 / place.read("took").parse::<f64>()?])
}
