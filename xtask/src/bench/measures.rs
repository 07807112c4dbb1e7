//! What is measured, in the same way for any batch system.

use std::{
    fs,
    os::unix::{
        fs::{PermissionsExt, chown},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::Command,
    thread,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Result, ensure};
use tempfile::TempDir;

use super::USER;
use crate::shell;

const LATENCY_SAMPLES: u32 = 10;
const JOBS: usize = 600;
const ELEMENTS: usize = 1000;
const DEADLINE: Duration = Duration::from_secs(120);

pub struct Measure {
    pub name: &'static str,
    pub unit: &'static str,
    pub take: fn(&System) -> Result<Vec<f64>>,
}

pub const ALL: [Measure; 4] = [
    Measure { name: "Submit to start", unit: "ms", take: submit_to_start },
    Measure { name: "Separate jobs, submit to end", unit: "a second", take: separate_jobs },
    Measure {
        name: "Array elements, through a login bash",
        unit: "a second",
        take: |system| array(system, &[]),
    },
    Measure {
        name: "Array elements, no login shell",
        unit: "a second",
        take: |system| array(system, system.without_login_shell),
    },
];

pub struct System {
    pub submit: PathBuf,
    pub array_option: &'static str,
    /// What to put before the script so that it is run directly, as Slurm always does.
    pub without_login_shell: &'static [&'static str],
    /// The options that ask for four slots and start the job in its own directory.
    pub slots: &'static [&'static str],
    pub on_every_slot: &'static str,
    pub on_one_slot: &'static str,
    pub start_mpi: &'static str,
    /// A shell command that prints something while any job is unfinished.
    pub unfinished: String,
    pub env: Vec<(&'static str, PathBuf)>,
    pub home: PathBuf,
}

/// Polls until `is_done` says so.
pub fn wait(interval: Duration, mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    let since = Instant::now();
    while !is_done()? {
        ensure!(since.elapsed() < DEADLINE, "gave up waiting");
        thread::sleep(interval);
    }
    Ok(())
}

impl System {
    fn as_user(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        command.uid(USER).gid(USER).envs(self.env.clone()).env("HOME", &self.home);
        command
    }

    /// A directory of the user's with a script `job` that does `action`.
    pub fn workplace(&self, action: impl FnOnce(&Path) -> String) -> Result<TempDir> {
        let directory = tempfile::tempdir_in(&self.home)?;
        chown(&directory, Some(USER), None)?;
        fs::write(
            directory.path().join("job"),
            format!("#!/bin/sh\n{}\n", action(directory.path())),
        )?;
        fs::set_permissions(directory.path().join("job"), fs::Permissions::from_mode(0o755))?;
        Ok(directory)
    }

    pub fn submit(&self, directory: &TempDir, options: &[&str]) -> Result<()> {
        shell::output(self.as_user(&self.submit).args(options).arg("./job").current_dir(directory))
            .map(drop)
    }

    pub fn await_idle(&self) -> Result<()> {
        let is_idle = || {
            Ok(shell::output(self.as_user("sh".as_ref()).args(["-ec", &self.unfinished]))?
                .is_empty())
        };
        wait(Duration::from_millis(20), is_idle)
    }

    /// Jobs a second, from the first submission until the system says that all have ended.
    fn rate(&self, count: usize, submit: impl FnOnce(&TempDir) -> Result<()>) -> Result<Vec<f64>> {
        // Each job leaves one byte, so none counts that did not run.
        let directory =
            self.workplace(|directory| format!("echo >> {}/ran", directory.display()))?;
        let ran = || {
            fs::metadata(directory.path().join("ran")).map_or(0, |metadata| metadata.len() as usize)
        };
        let since = Instant::now();
        submit(&directory)?;
        wait(Duration::from_millis(5), || Ok(ran() >= count))?;
        self.await_idle()?;
        let rate = count as f64 / since.elapsed().as_secs_f64();
        ensure!(ran() == count, "{} jobs ran instead of {count}", ran());
        Ok(vec![rate])
    }
}

/// Milliseconds from before the submit command is started to the script's first command.
pub fn start_delay(system: &System) -> Result<f64> {
    let directory =
        system.workplace(|directory| format!("date +%s%N > {}/started", directory.display()))?;
    let submitted = SystemTime::UNIX_EPOCH.elapsed()?;
    system.submit(&directory, &[])?;
    let read = || fs::read_to_string(directory.path().join("started")).unwrap_or_default();
    wait(Duration::from_millis(20), || Ok(read().ends_with('\n')))?;
    system.await_idle()?;
    Ok((Duration::from_nanos(read().trim().parse()?) - submitted).as_secs_f64() * 1000.0)
}

fn submit_to_start(system: &System) -> Result<Vec<f64>> {
    let sample = |position: u32| {
        // Submissions are spread evenly over a second, so that a scheduler's tick favours nobody.
        let phase = Duration::from_secs(1) * position / LATENCY_SAMPLES;
        thread::sleep(
            Duration::from_secs(1)
                - Duration::new(0, (SystemTime::UNIX_EPOCH.elapsed()? - phase).subsec_nanos()),
        );
        start_delay(system)
    };
    (0..LATENCY_SAMPLES).map(sample).collect()
}

fn separate_jobs(system: &System) -> Result<Vec<f64>> {
    system.rate(JOBS, |directory| (0..JOBS).try_for_each(|_| system.submit(directory, &[])))
}

fn array(system: &System, more: &[&str]) -> Result<Vec<f64>> {
    let range = format!("1-{ELEMENTS}");
    system.rate(ELEMENTS, |directory| {
        system.submit(directory, &[&[system.array_option, &range], more].concat())
    })
}

/// The same work with no batch system at all: scripts a second through a login bash, on every core.
pub fn login_shell_limit(system: &System) -> Result<Vec<f64>> {
    let script = format!("seq {ELEMENTS} | xargs -P $(nproc) -n 1 bash -lc 'exec ./job'");
    system.rate(ELEMENTS, |directory| {
        shell::run(
            system
                .as_user("sh".as_ref())
                .args(["-c", &script])
                .current_dir(directory)
                .env_clear()
                .env("HOME", &system.home),
        )
    })
}
