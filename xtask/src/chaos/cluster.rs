//! The sandbox from inside: its commands, its services and its nodes' processes.

use std::{
    collections::BTreeSet,
    env, fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, bail, ensure};
use rustix::{
    process::{Pid, Signal, kill_process},
    thread::{CpuSet, sched_getaffinity},
};
use serde_json::json;

/// For whatever must come about once the faults allow it.
const PATIENCE: Duration = Duration::from_secs(120);

pub struct Cluster {
    root: PathBuf,
    pub nodes: Vec<String>,
}

pub fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

/// No more than the machine has, so that each core of a node is a different real one, and the
/// kernel's word shows whether two jobs share it.
pub fn cores_per_node() -> Result<usize> {
    let allowed = sched_getaffinity(None)?;
    let siblings = (0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu)).map(|cpu| {
        fs::read_to_string(format!(
            "/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
        ))
    });
    Ok(siblings.collect::<Result<BTreeSet<_>, _>>()?.len().min(4))
}

pub fn eventually<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let since = Instant::now();
    loop {
        match attempt() {
            Err(_) if since.elapsed() < PATIENCE => thread::sleep(
                (since.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_secs(1)),
            ),
            result => return result,
        }
    }
}

/// What a command prints, or its complaint as the error.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command.stdin(Stdio::null()).output()?;
    ensure!(
        output.status.success(),
        "{command:?}: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(String::from_utf8(output.stdout)?.trim().to_owned())
}

/// All the processes there are, which in this PID namespace are all ours.
fn processes() -> impl Iterator<Item = (Pid, PathBuf)> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| {
        Some((Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?, entry.path()))
    })
}

/// Whether the process is a job's, and has this in its environment.
fn is_jobs(process: &Path, text: &str) -> bool {
    let environment = fs::read(process.join("environ")).unwrap_or_default();
    let environment = String::from_utf8_lossy(&environment);
    environment.contains("PBS_JOBID=") && environment.contains(text)
}

impl Cluster {
    /// Makes each node a submit host, with a small disk of its own.
    pub fn prepare(nodes: usize) -> Result<Self> {
        let root = env::var_os("KUBE_PBS_SANDBOX").context("this is not a sandbox")?.into();
        let first = fs::read_to_string("/proc/1/cmdline")?;
        ensure!(first.contains("\0chaos\0"), "this is not the run's own PID namespace");
        let this = Self { root, nodes: (1..=nodes).map(|number| format!("n{number}")).collect() };
        let hosts = json!({"spec": {"submitHosts": this.nodes}});
        this.insist(&format!("kubectl patch pbsserver pbs --type=merge --patch '{hosts}'"))?;
        for node in &this.nodes {
            this.take_down(node, Signal::KILL)?;
            output(
                Command::new("mount")
                    .args(["-t", "tmpfs", "-o", "size=32m", "spool"])
                    .arg(this.spool(node)),
            )?;
            this.bring_back(node)?;
        }
        this.nodes.iter().try_for_each(|node| {
            eventually(|| output(&mut this.command("qstat", node))).map(drop)
        })?;
        Ok(this)
    }

    /// Keeps the logs in `directory`, and leaves the sandbox as it can clean up.
    pub fn take_apart(&self, directory: &Path) -> Result<()> {
        for node in &self.nodes {
            self.power_off(node)?;
            output(Command::new("umount").arg("--lazy").arg(self.spool(node)))?;
        }
        output(
            Command::new("sh")
                .args(["-c", r#"cp "$0"/*.log ."#])
                .arg(self.private(""))
                .current_dir(directory),
        )
        .map(drop)
    }

    pub fn private(&self, name: &str) -> PathBuf {
        self.root.join("private").join(name)
    }

    pub fn spool(&self, node: &str) -> PathBuf {
        self.root.join(node)
    }

    /// A PBS command, as typed on that node.
    pub fn command(&self, name: &str, node: &str) -> Command {
        let mut command = Command::new(name);
        command.env("KUBE_PBS_SOCKET", self.spool(node).join("agent.sock"));
        command
    }

    /// Repeats a shell command until it succeeds.
    pub fn insist(&self, script: &str) -> Result<String> {
        eventually(|| output(Command::new("sh").args(["-ec", script])))
    }

    /// The leader and the standby.
    pub fn operators(&self) -> Result<[&'static str; 2]> {
        let read =
            "kubectl get lease kube-pbs -n kube-pbs -o jsonpath={.spec.holderIdentity} | grep @";
        let is_first = self.insist(read)?.starts_with("operator@");
        Ok(if is_first { ["operator", "operator2"] } else { ["operator2", "operator"] })
    }

    pub fn pid(&self, service: &str) -> Result<Pid> {
        let pid = fs::read_to_string(self.private(&format!("{service}.pid")))?.parse();
        pid.ok().and_then(Pid::from_raw).with_context(|| format!("{service} does not run"))
    }

    pub fn signal(&self, service: &str, signal: Signal) -> Result<()> {
        eventually(|| Ok(kill_process(self.pid(service)?, signal)?))
    }

    pub fn take_down(&self, service: &str, signal: Signal) -> Result<()> {
        let pid = eventually(|| self.pid(service))?;
        fs::write(self.private(&format!("{service}.down")), "")?;
        kill_process(pid, signal)?;
        eventually(|| match fs::read_link(format!("/proc/{}/exe", pid.as_raw_pid())) {
            Ok(_) => bail!("{service} does not end"),
            Err(_) => Ok(()),
        })
    }

    pub fn bring_back(&self, service: &str) -> Result<()> {
        fs::remove_file(self.private(&format!("{service}.down")))?;
        eventually(|| Ok(fs::read_link(format!("/proc/{}/exe", self.pid(service)?.as_raw_pid()))?))
            .map(drop)
    }

    /// They are the processes that have a run's record open, other than the agent.
    pub fn supervisors(&self, node: &str) -> Vec<Pid> {
        let (runs, agent) = (self.spool(node).join("runs"), self.pid(node).ok());
        let has_record = |process: &Path| {
            let files = fs::read_dir(process.join("fd")).into_iter().flatten().flatten();
            files.filter_map(|file| fs::read_link(file.path()).ok()).any(|file| {
                file.starts_with(&runs)
                    && file
                        .file_name()
                        .is_some_and(|name| name.as_encoded_bytes().starts_with(b"record"))
            })
        };
        processes()
            .filter(|(pid, path)| Some(*pid) != agent && has_record(path))
            .map(|(pid, _)| pid)
            .collect()
    }

    /// The supervisors go before the jobs, so that none sees its job end.
    pub fn power_off(&self, node: &str) -> Result<()> {
        self.take_down(node, Signal::KILL)?;
        let own = format!("KUBE_PBS_SOCKET={}/", self.spool(node).display());
        let jobs =
            || processes().filter(|(_, path)| is_jobs(path, &own)).map(|(pid, _)| pid).collect();
        for find in [&(|| self.supervisors(node)) as &dyn Fn() -> Vec<Pid>, &jobs] {
            eventually(|| {
                let found = find();
                found.iter().for_each(|pid| _ = kill_process(*pid, Signal::KILL));
                ensure!(found.is_empty(), "the processes of {node} do not die");
                Ok(())
            })?;
        }
        Ok(())
    }

    /// How many jobs and elements wait or run, by the last line of `qstat -Q`.
    pub fn unfinished(&self, node: &str) -> Result<u64> {
        let table = output(self.command("qstat", node).arg("-Q"))?;
        let counts = table.lines().last().unwrap_or_default().split_whitespace().skip(5).take(6);
        Ok(counts.map(str::parse::<u64>).sum::<Result<_, _>>()?)
    }

    /// Gives up when no job has ended for long. The checker will then name those that are left.
    pub fn await_end_of_jobs(&self) {
        let mut fewest = u64::MAX;
        while fewest > 0 {
            let progress = eventually(|| match self.unfinished(&self.nodes[0])? {
                count if count < fewest => Ok(count),
                _ => bail!("no job ends"),
            });
            fewest = progress.unwrap_or(0);
        }
        // `qstat` is ahead of the API server, and knows nothing of jobs that were deleted.
        let unstored = "status.phase!=Succeeded,status.phase!=Failed,status.phase!=Cancelled";
        let since = Instant::now();
        while since.elapsed() < PATIENCE / 6
            && !(self.leftovers().is_empty()
                && self
                    .insist(&format!("kubectl get pbsjobs -A -o name --field-selector={unstored}"))
                    .is_ok_and(|names| names.is_empty()))
        {
            thread::sleep(Duration::from_millis(500));
        }
    }

    pub fn leftovers(&self) -> Vec<String> {
        let jobs = processes().filter(|(_, path)| is_jobs(path, ""));
        jobs.filter_map(|(_, path)| {
            Some(fs::read_to_string(path.join("cmdline")).ok()?.replace('\0', " "))
        })
        .collect()
    }
}
