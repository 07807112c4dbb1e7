//! Samples the machine for the dashboard and the metrics.

mod kernel;
mod storage;

use std::{
    convert::Infallible,
    path::{Path, PathBuf},
    process::Stdio,
    sync::Arc,
    time::{Duration, Instant},
};

use pbs_protocol::Readings;
use tokio::{
    process::Command,
    sync::watch,
    time::{sleep, timeout},
};

use self::kernel::Counters;
use crate::host::Host;

/// At 5,000 nodes the operator then takes in 500 readings a second.
const INTERVAL: Duration = Duration::from_secs(10);
/// So that a node is on the map soon after its agent starts.
const FIRST_INTERVAL: Duration = Duration::from_secs(1);
/// For what costs a file server a call, or the node a process.
const SLOW_INTERVAL: Duration = Duration::from_secs(60);

type Latest = watch::Sender<Readings>;

/// Each source has a loop of its own, so one that hangs holds up no other.
pub fn start(host: Arc<Host>) -> watch::Receiver<Readings> {
    let (latest, readings) = watch::channel(Readings::default());
    if !host.topology.gpus.is_empty() {
        tokio::spawn(follow_gpus(latest.clone()));
    }
    tokio::spawn(follow_storage(host, latest.clone()));
    tokio::spawn(follow_kernel(latest));
    readings
}

/// Changes the readings, which go out with the kernel's next.
fn note(latest: &Latest, change: impl FnOnce(&mut Readings)) {
    latest.send_if_modified(|readings| {
        change(readings);
        false
    });
}

async fn follow_kernel(latest: Latest) -> Infallible {
    let root = Path::new("/");
    note(&latest, |readings| readings.sockets = kernel::sockets(root));
    let (mut before, mut since) = (Counters::read(root), Instant::now());
    sleep(FIRST_INTERVAL).await;
    loop {
        let counters = Counters::read(root);
        let levels = kernel::levels(root, &before, &counters, since.elapsed());
        (before, since) = (counters, Instant::now());
        latest.send_modify(|readings| {
            readings.levels = pbs_protocol::Levels { gpu: readings.levels.gpu, ..levels }
        });
        sleep(INTERVAL).await;
    }
}

async fn follow_storage(host: Arc<Host>, latest: Latest) -> Infallible {
    let mut orders = host.checks.subscribe();
    loop {
        let (checks, scratch) = orders.borrow_and_update().clone();
        let scratch = scratch.map_or_else(|| host.default_scratch(), PathBuf::from);
        let (kubelet_dir, latest) = (host.settings.kubelet_dir.clone(), latest.clone());
        // A dead file server keeps this one thread, and no other is started.
        let look = tokio::task::spawn_blocking(move || {
            let scratch = storage::measure(&scratch);
            note(&latest, |readings| readings.scratch = scratch);
            let mounts = procfs::mounts().unwrap_or_default();
            let paths = storage::shared_paths(&mounts, &checks.mounts, &kubelet_dir);
            let shared = paths.into_iter().filter_map(storage::measure).collect();
            note(&latest, |readings| readings.shared = shared);
        });
        let _ = look.await;
        let _ = timeout(SLOW_INTERVAL, orders.changed()).await;
    }
}

/// NVIDIA's driver tells only its own library, which a static program cannot load.
async fn follow_gpus(latest: Latest) -> Infallible {
    let mut command = Command::new("nvidia-smi");
    command
        .args(["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"])
        .env_clear()
        .env("PATH", pbs_supervisor::ROOT_PATH)
        .stdin(Stdio::null());
    loop {
        let output = command.output().await.ok();
        let gpu = output.and_then(|output| mean_use(&String::from_utf8_lossy(&output.stdout)));
        note(&latest, |readings| readings.levels.gpu = gpu);
        sleep(SLOW_INTERVAL).await;
    }
}

fn mean_use(percentages: &str) -> Option<f32> {
    let each: Vec<u8> = percentages.lines().filter_map(|line| line.trim().parse().ok()).collect();
    let sum: f32 = each.iter().copied().map(f32::from).sum();
    (!each.is_empty()).then(|| sum / 100.0 / each.len() as f32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gpus_that_give_no_figure_are_left_out_of_the_mean() {
        assert_eq!(mean_use("100\n[N/A]\n50\n"), Some(0.75));
        assert_eq!(mean_use("NVIDIA-SMI has failed\n"), None);
    }
}
