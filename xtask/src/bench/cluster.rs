//! The sandbox as its manager sees it: the operator's process, and what is in the store.

use std::{env, fs, path::PathBuf, process::Command, time::Duration};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};

use super::sheet::wait;
use crate::shell;

/// Copies are numbered from here, far from the jobs that `qsub` numbers.
pub const FIRST_COPY: usize = 1_000_000;

pub fn sh(script: &str) -> Result<String> {
    let mut command = Command::new("sh");
    let output = shell::output(command.args(["-ec", script]).env("swarm", swarm()?))?;
    Ok(output.trim().to_owned())
}

pub fn until(script: &str, is_done: impl Fn(&str) -> bool) -> Result<()> {
    wait(Duration::from_millis(250), || Ok(is_done(&sh(script)?)))
}

pub fn swarm() -> Result<PathBuf> {
    Ok(shell::binary("release")?.with_file_name("pbs-swarm"))
}

fn private(name: &str) -> Result<PathBuf> {
    Ok(PathBuf::from(env::var("KUBE_PBS_SANDBOX")?).join("private").join(name))
}

pub fn pid_of(service: &str) -> Result<String> {
    Ok(fs::read_to_string(private(&format!("{service}.pid"))?)?)
}

pub fn stop_operator() -> Result<()> {
    fs::write(private("operator.down")?, "")?;
    let pid = Pid::from_raw(pid_of("operator")?.parse()?).context("the operator is not running")?;
    kill_process(pid, Signal::TERM)?;
    wait(Duration::from_millis(20), || Ok(pid_of("operator")?.is_empty()))
}

/// Returns as soon as there is a process.
pub fn start_operator() -> Result<()> {
    fs::remove_file(private("operator.down")?)?;
    wait(Duration::from_millis(10), || Ok(!pid_of("operator")?.is_empty()))
}

pub fn without_operator<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    stop_operator()?;
    let result = work();
    start_operator()?;
    until("pbsnodes n1", |node| node.contains("state = free"))?;
    result
}

/// In MiB. `field` is `VmRSS`, or `VmHWM` for the peak.
pub fn memory_of(pid: &str, field: &str) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let line = status.lines().find(|line| line.starts_with(field));
    let kilobytes = line.and_then(|line| line.split_whitespace().nth(1));
    Ok(kilobytes.context("the process has no memory")?.parse::<f64>()? / 1024.0)
}

/// What the threads that the process has now have used.
pub fn cpu_seconds_of(pid: &str) -> Result<f64> {
    let of_thread = |thread: std::io::Result<fs::DirEntry>| {
        let figures = fs::read_to_string(thread.ok()?.path().join("schedstat")).ok()?;
        figures.split(' ').next()?.parse::<f64>().ok()
    };
    Ok(fs::read_dir(format!("/proc/{pid}/task"))?.filter_map(of_thread).sum::<f64>() / 1e9)
}

/// Saves the one `qsub` job in this phase as the file `original.json`, once there is one.
pub fn choose_original(phase: &str) -> Result<()> {
    let list =
        format!("kubectl get pbsjobs -n kube-pbs -o name --field-selector status.phase={phase}");
    until(&list, |names| !names.is_empty())?;
    sh(&format!(
        "kubectl get -n kube-pbs -o json --show-managed-fields $({list} | head -n 1) > original.json"
    ))
    .map(drop)
}

/// Stores copies of the original, and returns when the API server has them all.
pub fn copy_jobs(first: usize, count: usize, options: &str) -> Result<()> {
    sh(&format!("$swarm copy {first} {count} {options} < original.json"))?;
    let last = format!("namespaces/kube-pbs/pbsjobs/qsub-{:032}", first + count - 1);
    // With this version the answer comes from its cache.
    until(
        &format!(
            "kubectl get --raw '/apis/kube-pbs.io/v1alpha1/{last}?resourceVersion=0' 2>&1 || true"
        ),
        |answer| answer.starts_with('{'),
    )
}

/// Seconds to create this many copies of the original, give them its status, cancel them and delete
/// them. The operator must be stopped.
pub fn bare_writes(count: usize) -> Result<[f64; 4]> {
    let times: Result<Vec<_>, _> =
        sh(&format!("$swarm bare {count} < original.json"))?.lines().map(str::parse).collect();
    times?.try_into().ok().context("four times were expected")
}

/// Returns when the API server has done with what went before, and uses under a tenth of a core.
pub fn await_quiet() -> Result<()> {
    const INTERVAL: Duration = Duration::from_millis(500);
    let (server, mut used) = (pid_of("kube-apiserver")?, 0.0);
    wait(INTERVAL, || {
        let before = std::mem::replace(&mut used, cpu_seconds_of(&server)?);
        Ok(used - before < INTERVAL.as_secs_f64() / 10.0)
    })
}
