//! A batch system as its user sees it, so that each measure is written once for all of them.

use std::{
    env, fs,
    os::unix::{
        fs::{PermissionsExt, chown},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Result, ensure};
use serde_json::json;
use tempfile::TempDir;

use super::{USER, sheet::wait};
use crate::shell;

#[derive(Clone, Copy, PartialEq)]
pub enum Interface {
    Local,
    Kubeconfig,
    Manifest,
}

#[derive(Clone)]
pub struct System {
    pub interface: Interface,
    pub submit: PathBuf,
    pub array_option: &'static str,
    pub hold_option: &'static str,
    /// To be followed by a job's id.
    pub after_option: &'static str,
    /// To be followed by a number.
    pub cores_option: &'static str,
    /// The options that ask for four slots and start the job in its own directory.
    pub slots: &'static [&'static str],
    pub on_every_slot: &'static str,
    pub on_one_slot: &'static str,
    pub start_mpi: &'static str,
    /// A shell command that prints something while any job is unfinished.
    pub unfinished: &'static str,
    pub env: Vec<(&'static str, PathBuf)>,
    pub home: PathBuf,
}

/// A directory of the user's with a script `job`.
pub struct Workplace(TempDir);

impl Workplace {
    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Empty until the file is there.
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path().join(name)).unwrap_or_default()
    }

    /// How many jobs have run `echo >> ran`.
    pub fn marks(&self) -> usize {
        fs::metadata(self.path().join("ran")).map_or(0, |metadata| metadata.len() as usize)
    }

    /// Writes this many manifests of the script, and returns the command that applies them.
    pub fn manifests(&self, count: usize, is_held: bool) -> Result<Command> {
        let spec = json!({"user": "bench", "workDir": self.path(), "script": self.read("job"), "hold": is_held});
        let manifest = |_| {
            let metadata = json!({"name": format!("job{}", fastrand::u64(..))});
            let job = json!({"apiVersion": "kube-pbs.io/v1alpha1", "kind": "PbsJob", "metadata": metadata, "spec": spec});
            format!("{job}\n")
        };
        let file = self.path().join("jobs.json");
        fs::write(&file, String::from_iter((0..count).map(manifest)))?;
        let mut kubectl = Command::new("kubectl");
        kubectl.args(["apply", "--filename"]).arg(file);
        Ok(kubectl)
    }

    /// Milliseconds from before `submit` to the script's `date +%s%N > started`.
    pub fn start_delay(&self, submit: impl FnOnce() -> Result<()>) -> Result<f64> {
        let submitted = SystemTime::UNIX_EPOCH.elapsed()?;
        submit()?;
        wait(Duration::from_millis(10), || Ok(self.read("started").ends_with('\n')))?;
        let started = Duration::from_nanos(self.read("started").trim().parse()?);
        Ok((started - submitted).as_secs_f64() * 1000.0)
    }
}

impl System {
    pub fn ours() -> Result<Self> {
        Ok(Self {
            interface: Interface::Local,
            submit: which::which("qsub")?,
            array_option: "-t",
            hold_option: "-h",
            after_option: "-Wdepend=afterok:",
            cores_option: "-lnodes=1:ppn=",
            slots: &["-l", "nodes=1:ppn=4", "-d", "."],
            on_every_slot: "pbsdsh",
            on_one_slot: "pbsdsh -n 0",
            start_mpi: "mpiexec.hydra",
            unfinished: "qstat -Q | awk 'NR > 2 && $6 + $7 > 0'",
            env: Vec::new(),
            home: env::current_dir()?.join("home"),
        })
    }

    pub fn through(&self, interface: Interface) -> Self {
        Self { interface, ..self.clone() }
    }

    /// Only root can read the sandbox's kubeconfig, and its jobs are the user's all the same.
    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.envs(self.env.clone()).env("HOME", &self.home).stdin(Stdio::null());
        match self.interface {
            Interface::Local => command.uid(USER).gid(USER),
            _ => command.env_remove("KUBE_PBS_SOCKET").env("KUBE_PBS_USER", "bench"),
        };
        command
    }

    pub fn sh(&self, script: &str) -> Result<String> {
        shell::output(self.command("sh").args(["-ec", script]).current_dir(&self.home))
    }

    /// `action` is the script, in which `$here` is its directory.
    pub fn workplace(&self, action: &str) -> Result<Workplace> {
        let directory = tempfile::tempdir_in(&self.home)?;
        chown(&directory, Some(USER), None)?;
        let (script, here) = (directory.path().join("job"), directory.path().to_string_lossy());
        fs::write(&script, format!("#!/bin/sh\n{}\n", action.replace("$here", &here)))?;
        fs::set_permissions(script, fs::Permissions::from_mode(0o755))?;
        Ok(Workplace(directory))
    }

    /// Returns the job's id.
    pub fn submit(&self, place: &Workplace, options: &[&str]) -> Result<String> {
        let mut submit = self.command(&self.submit);
        let said = shell::output(submit.args(options).arg("./job").current_dir(place.path()))?;
        Ok(said.split_whitespace().last().unwrap_or_default().to_owned())
    }

    /// Each with a command of its own, or as one file of manifests.
    pub fn submit_many(&self, place: &Workplace, count: usize) -> Result<()> {
        match self.interface {
            Interface::Manifest => shell::output(&mut place.manifests(count, false)?).map(drop),
            _ => (0..count).try_for_each(|_| self.submit(place, &[]).map(drop)),
        }
    }

    pub fn await_idle(&self) -> Result<()> {
        let local = self.through(Interface::Local);
        wait(Duration::from_millis(20), || Ok(local.sh(self.unfinished)?.is_empty()))
    }

    /// Jobs a second, from the first submission until the system says that all have ended.
    pub fn rate(
        &self,
        count: usize,
        submit: impl FnOnce(&Workplace) -> Result<()>,
    ) -> Result<Vec<f64>> {
        // Each job leaves one byte, so none counts that did not run.
        let place = self.workplace("echo >> $here/ran")?;
        let since = Instant::now();
        submit(&place)?;
        wait(Duration::from_millis(5), || Ok(place.marks() >= count))?;
        self.await_idle()?;
        let rate = count as f64 / since.elapsed().as_secs_f64();
        ensure!(place.marks() == count, "{} jobs ran instead of {count}", place.marks());
        Ok(vec![rate])
    }

    /// Milliseconds from before the submit command is started to the script's first command.
    pub fn start_delay(&self) -> Result<f64> {
        let place = self.workplace("date +%s%N > $here/started")?;
        let delay = place.start_delay(|| self.submit_many(&place, 1))?;
        self.await_idle().map(|()| delay)
    }

    pub fn start_delays(&self, count: usize) -> Result<Vec<f64>> {
        (0..count).map(|_| self.start_delay()).collect()
    }
}
