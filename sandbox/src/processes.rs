//! The sandbox's processes. Like a kubelet, it restarts any of its services that dies, though
//! not while there is a file `<service>.down` beside its log.

use std::{
    fs::{self, File},
    os::unix::process::{CommandExt, ExitStatusExt},
    path::PathBuf,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::{
    consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM},
    iterator::Signals,
};

use crate::Layout;

const POLL: Duration = Duration::from_millis(50);
const RESTART_PAUSE: Duration = Duration::from_millis(200);
/// How long the user's command has to end after an interruption.
const GRACE: Duration = Duration::from_secs(5);

struct Service {
    command: Command,
    child: Child,
    /// Its pid is in a file of the same name that ends in `.pid`.
    log: PathBuf,
}

pub struct Processes {
    services: Vec<Service>,
    signals: Signals,
    interruption: Option<i32>,
    start_timeout: Duration,
}

fn spawn(command: &mut Command, log: &std::path::Path) -> Result<Child> {
    let file = File::options().create(true).append(true).open(log)?;
    let child = command.stdout(file.try_clone()?).stderr(file).spawn();
    let child =
        child.with_context(|| format!("cannot start {}", command.get_program().display()))?;
    fs::write(log.with_extension("pid"), child.id().to_string())?;
    Ok(child)
}

impl Processes {
    pub fn new(start_timeout: Duration) -> Result<Self> {
        Ok(Self {
            services: Vec::new(),
            signals: Signals::new([SIGINT, SIGTERM, SIGHUP, SIGCHLD])?,
            interruption: None,
            start_timeout,
        })
    }

    pub fn start(&mut self, layout: &Layout, name: &str, mut command: Command) -> Result<()> {
        // In a group of its own, Ctrl-C at the terminal does not reach it.
        pbs_supervisor::die_with_parent(command.process_group(0).stdin(Stdio::null()));
        let log = layout.private(&format!("{name}.log"));
        let child = spawn(&mut command, &log)?;
        self.services.push(Service { command, child, log });
        Ok(())
    }

    /// Polls until `probe` succeeds. A service that ends meanwhile has failed to start.
    pub fn wait_for<T>(&mut self, what: &str, mut probe: impl FnMut() -> Result<T>) -> Result<T> {
        let since = Instant::now();
        loop {
            self.interruption =
                self.interruption.or(self.signals.pending().find(|signal| *signal != SIGCHLD));
            ensure!(self.interruption.is_none(), "interrupted");
            for service in &mut self.services {
                if let Some(status) = service.child.try_wait()? {
                    bail!(
                        "a service of the sandbox ended with {status}:\n{}",
                        service.last_words()
                    );
                }
            }
            match probe() {
                Err(_) if since.elapsed() < self.start_timeout => thread::sleep(POLL),
                result => {
                    let logs = || {
                        self.services.iter().map(Service::last_words).collect::<Vec<_>>().join("\n")
                    };
                    return result
                        .with_context(|| format!("gave up waiting for {what}\n{}", logs()));
                }
            }
        }
    }

    /// Runs the user's command, and returns its exit code as a shell would.
    pub fn run_to_end(&mut self, command: &mut Command) -> Result<u8> {
        let child = pbs_supervisor::die_with_parent(command).spawn();
        let mut child =
            child.with_context(|| format!("cannot run {}", command.get_program().display()))?;
        let mut is_any_down = false;
        loop {
            if let Some(status) = child.try_wait()? {
                return Ok(
                    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8,
                );
            }
            let mut signals =
                if is_any_down { self.signals.pending() } else { self.signals.wait() };
            self.interruption = signals.find(|signal| *signal != SIGCHLD);
            if let Some(signal) = self.interruption.and_then(Signal::from_named_raw) {
                kill_process(Pid::from_child(&child), signal)?;
                let since = Instant::now();
                while child.try_wait()?.is_none() && since.elapsed() < GRACE {
                    thread::sleep(POLL);
                }
                child.kill()?;
                child.wait()?;
            }
            is_any_down = false;
            for service in &mut self.services {
                if service.child.try_wait()?.is_none() {
                    continue;
                }
                // So that nobody signals a pid that may be another's by now.
                fs::write(service.log.with_extension("pid"), "")?;
                thread::sleep(RESTART_PAUSE);
                if service.log.with_extension("down").exists() {
                    is_any_down = true;
                } else {
                    service.child = spawn(&mut service.command, &service.log)?;
                }
            }
        }
    }

    /// Ends the services, whose state is of no further use. Returns the exit code for an interruption.
    pub fn stop(&mut self) -> Option<u8> {
        for mut service in self.services.drain(..).rev() {
            let _ = service.child.kill().and_then(|()| service.child.wait());
        }
        self.interruption.map(|signal| 128 + signal as u8)
    }
}

impl Service {
    fn last_words(&self) -> String {
        let log = fs::read_to_string(&self.log).unwrap_or_default();
        let lines: Vec<_> = log.lines().collect();
        format!(
            "--- {}\n{}",
            self.log.file_name().unwrap_or_default().display(),
            lines[lines.len().saturating_sub(8)..].join("\n")
        )
    }
}
