//! A supervisor's children, and its waiting: for them, for the agent, and for tasks.

use std::{
    fs::File,
    io::{self, Read},
    os::fd::{AsFd, AsRawFd},
    process::ExitStatus,
    time::{Duration, Instant},
};

use pbs_syntax::{Course, Stop};
use rustix::process::{self, Pid, Signal};

use crate::{
    Command, Task,
    hooks::Printed,
    isolation::Cell,
    launch,
    link::Link,
    sys,
    tasks::{self, door::Door},
};

const KILL_AGAIN_AFTER: Duration = Duration::from_millis(250);
const TRIM_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) struct Family<'a> {
    task: &'a Task,
    cell: &'a Cell,
    pub link: Link,
    child_events: File,
    /// Set while the job may start tasks here.
    pub door: Option<Door<'a>>,
    /// While this is false, callers at the door wait.
    pub takes_tasks: bool,
    /// The child whose end is of interest, and how it ended.
    awaited: Option<Pid>,
    pub status: Option<ExitStatus>,
    pub reaped_cpu_time: Duration,
    pub largest_process: u64,
    /// Commands are kept here, since they may come during any wait.
    pub start: Option<tasks::Peers>,
    pub stop: Option<Stop>,
    pub course: Option<Course>,
    /// As in the kernel, a signal that is pending already is not added again.
    pub signals: Vec<i32>,
}

impl<'a> Family<'a> {
    pub fn new(task: &'a Task, cell: &'a Cell, link: Link) -> io::Result<Self> {
        process::set_child_subreaper(Some(process::getpid()))?;
        let child_events = sys::watch_children()?;
        let reaped_cpu_time = Duration::ZERO;
        Ok(Self {
            task,
            cell,
            link,
            child_events,
            door: None,
            takes_tasks: true,
            awaited: None,
            status: None,
            reaped_cpu_time,
            largest_process: 0,
            start: None,
            stop: None,
            course: None,
            signals: Vec::new(),
        })
    }

    pub fn follow(&mut self, child: Pid) {
        (self.awaited, self.status) = (Some(child), None);
    }

    /// Waits for anything to happen, and returns whether no child is left. As a subreaper has a
    /// child for as long as it has any descendant, that means the whole job is gone.
    pub fn wait(&mut self, timeout: Option<Duration>) -> bool {
        let sockets = self.door.iter().filter(|_| self.takes_tasks).flat_map(Door::sockets);
        match self
            .link
            .wait(&sockets.chain([self.child_events.as_fd()]).collect::<Vec<_>>(), timeout)
        {
            Some(Command::Start(peers)) => self.start = Some(peers),
            Some(Command::Stop(stop)) => _ = self.stop.get_or_insert(stop),
            Some(Command::Steer(course)) => self.course = Some(course),
            Some(Command::Signal(signal)) if !self.signals.contains(&signal) => {
                self.signals.push(signal)
            }
            Some(Command::Signal(_) | Command::Next(_)) | None => {}
        }
        let _ = self.child_events.read(&mut [0; 1024]);
        self.take_tasks();
        self.reap()
    }

    /// A caller's request is read only once its process has become the job's.
    fn take_tasks(&mut self) {
        let Some(door) = self.door.as_mut().filter(|_| self.takes_tasks) else { return };
        let address = door.address;
        for stream in door.admit() {
            let _ = sys::fork(|| {
                sys::close_all_but(&[stream.as_raw_fd()]);
                sys::forget_inheritance();
                sys::ignore_broken_pipes();
                let is_in =
                    process::setsid().is_ok() && launch::enter_job(self.task, self.cell).is_ok();
                i32::from(
                    !is_in || tasks::server::serve(stream, &self.task.program, address).is_err(),
                )
            });
        }
    }

    fn reap(&mut self) -> bool {
        loop {
            match sys::reap() {
                Ok(Some(child)) => {
                    self.reaped_cpu_time += child.cpu_time;
                    self.largest_process = self.largest_process.max(child.largest_process);
                    if self.awaited.take_if(|awaited| *awaited == child.pid).is_some() {
                        self.status = Some(child.status);
                    }
                }
                Ok(None) => return false,
                Err(_) => return true,
            }
        }
    }

    pub fn wait_until_empty(&mut self, timeout: Duration) -> bool {
        let (since, mut is_empty) = (Instant::now(), self.reap());
        while !is_empty && let Some(left) = timeout.checked_sub(since.elapsed()) {
            is_empty = self.wait(Some(left));
        }
        is_empty
    }

    /// Ends every process: SIGTERM, then after `delay` SIGKILL until none is left.
    pub fn terminate(&mut self, delay: Duration) {
        if self.reap() {
            return;
        }
        self.cell.signal(Signal::TERM);
        // A stopped process acts on SIGTERM only once it runs.
        self.cell.signal(Signal::CONT);
        if !self.wait_until_empty(delay) {
            self.kill();
        }
    }

    pub fn kill(&mut self) {
        self.cell.signal(Signal::KILL);
        while !self.wait_until_empty(KILL_AGAIN_AFTER) {
            self.cell.signal(Signal::KILL);
        }
    }

    /// Runs `work` in a fork. Returns `None` if the time is up first, or if `gives_way` and the run
    /// is stopped; the fork and its process group are then killed.
    pub fn run_aside(
        &mut self,
        timeout: Duration,
        gives_way: bool,
        printed: Option<&Printed>,
        work: impl FnOnce() -> i32,
    ) -> Option<ExitStatus> {
        let (since, child) = (Instant::now(), sys::fork(work).ok()?);
        self.follow(child);
        while self.status.is_none() {
            let Some(left) =
                timeout.checked_sub(since.elapsed()).filter(|_| !gives_way || self.stop.is_none())
            else {
                let _ = (
                    process::kill_process_group(child, Signal::KILL),
                    process::kill_process(child, Signal::KILL),
                );
                return None;
            };
            self.wait(Some(left.min(TRIM_INTERVAL)));
            printed.inspect(|printed| printed.trim());
        }
        self.status.take()
    }
}
