//! The checks that take a node out of service, and back in.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use pbs_crds::HealthChecks;
use tokio::{
    io::{self, AsyncReadExt},
    process::Command,
    task::JoinHandle,
    time::timeout,
};

const DEFAULT_INTERVAL: u32 = 30;
const TIMEOUT: Duration = Duration::from_secs(30);
const MOST_SAID: u64 = 4096;
/// A scratch disk with less than this left is full.
const LEAST_SCRATCH: u64 = 16 << 20;

#[derive(Default)]
pub struct Doctor {
    is_busy: bool,
    /// A look at the disks that has not come back. No other is started, since each would hang too.
    disks: Option<JoinHandle<Option<String>>>,
}

pub fn interval(checks: &HealthChecks) -> Duration {
    Duration::from_secs(checks.interval_seconds.unwrap_or(DEFAULT_INTERVAL).into())
}

impl Doctor {
    /// What is wrong with the node, if anything.
    pub async fn examine(&mut self, checks: &HealthChecks, scratch: PathBuf) -> Option<String> {
        let mounts = checks.mounts.clone();
        let disks = self.disks.get_or_insert_with(|| {
            tokio::task::spawn_blocking(move || check_disks(&mounts, &scratch))
        });
        let Ok(found) = timeout(TIMEOUT, disks).await else {
            return Some("a file system does not answer".to_owned());
        };
        self.disks = None;
        let load = fs::read_to_string("/proc/loadavg")
            .ok()
            .and_then(|text| text.split(' ').next()?.parse().ok());
        match (
            found.ok().flatten().or(self.check_load(checks, load.unwrap_or(0.0))),
            &checks.script,
        ) {
            (None, Some(script)) => run_script(script).await,
            (trouble, _) => trouble,
        }
    }

    fn check_load(&mut self, checks: &HealthChecks, load: f64) -> Option<String> {
        let most = checks.max_load?;
        let ideal = checks.ideal_load.unwrap_or(most);
        self.is_busy = load >= if self.is_busy { ideal } else { most };
        self.is_busy.then(|| format!("the load has reached {most}, and is not yet below {ideal}"))
    }
}

fn check_disks(mounts: &[String], scratch: &Path) -> Option<String> {
    // Entering it first wakes an automounter.
    let is_mounted = |path: &&String| {
        let mount_of = |path: &Path| {
            rustix::fs::statx(
                rustix::fs::CWD,
                path,
                rustix::fs::AtFlags::empty(),
                rustix::fs::StatxFlags::MNT_ID,
            )
            .map(|found| (found.stx_mnt_id, found.stx_dev_major, found.stx_dev_minor))
        };
        let path = Path::new(path);
        rustix::fs::statvfs(path).is_ok() && mount_of(&path.join(".")) != mount_of(&path.join(".."))
    };
    if let Some(missing) = mounts.iter().find(|path| !is_mounted(path)) {
        return Some(format!("{missing} is not mounted"));
    }
    match rustix::fs::statvfs(scratch) {
        Ok(space) if space.f_bavail * space.f_frsize < LEAST_SCRATCH => {
            Some(format!("the scratch disk {} is full", scratch.display()))
        }
        Ok(_) => None,
        Err(error) => Some(format!("the scratch directory {}: {error}", scratch.display())),
    }
}

/// As in Torque, output that begins with `ERROR` is a failure. So is a script that cannot finish.
async fn run_script(script: &str) -> Option<String> {
    let mut command = Command::new(script);
    command
        .env_clear()
        .env("PATH", pbs_supervisor::ROOT_PATH)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .kill_on_drop(true);
    let run = async {
        let (mut child, mut said) = (command.spawn()?, Vec::new());
        if let Some(mut output) = child.stdout.take() {
            (&mut output).take(MOST_SAID).read_to_end(&mut said).await?;
            io::copy(&mut output, &mut io::sink()).await?;
        }
        io::Result::Ok((child.wait().await?, said))
    };
    match timeout(TIMEOUT, run).await {
        Err(_) => Some(format!("the check script {script} did not end in time")),
        Ok(Err(error)) => Some(format!("the check script {script}: {error}")),
        Ok(Ok((status, said))) => {
            let said = String::from_utf8_lossy(&said);
            let failure = (!status.success())
                .then(|| format!("the check script {script} ended with {status}"));
            said.lines()
                .next()
                .filter(|first| first.starts_with("ERROR"))
                .map(pbs_syntax::abridged)
                .or(failure)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_node_comes_back_only_below_its_ideal_load() {
        let checks =
            HealthChecks { max_load: Some(8.0), ideal_load: Some(4.0), ..HealthChecks::default() };
        let mut doctor = Doctor::default();
        assert_eq!(
            [6.0, 8.0, 6.0, 3.9, 6.0].map(|load| doctor.check_load(&checks, load).is_some()),
            [false, true, true, false, false]
        );
    }
}
