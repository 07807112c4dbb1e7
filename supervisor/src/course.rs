//! Following a run's [`Course`]: suspending it, resuming it, and the clock that stands still meanwhile.

use std::time::{Duration, Instant};

use pbs_syntax::{Course, Limits};
use rustix::process::Signal;

use crate::{isolation::Cell, processes, sys};

/// As in Torque, a program that handles SIGTSTP has this long to act on it.
const NOTICE: Duration = Duration::from_secs(5);
const WHILE_STOPPING: Duration = Duration::from_millis(50);
/// Without a cgroup, a SIGCONT from outside wakes a process for up to this long.
const STOP_AGAIN_AFTER: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running,
    Notified { until: Instant },
    Stopping,
    Suspended { since: Instant },
}

pub(crate) struct Pace<'a> {
    cell: &'a Cell,
    /// At a terminal, SIGTSTP would send the user's program to the background.
    gives_notice: bool,
    started: Instant,
    stood_still: Duration,
    phase: Phase,
    /// The latest course, whose limits hold at once.
    pub course: Course,
    /// The number of the latest one that is carried out in full.
    pub done: u32,
}

impl<'a> Pace<'a> {
    pub fn start(cell: &'a Cell, limits: &Limits, gives_notice: bool) -> Self {
        let Limits { walltime, cpu_time, .. } = *limits;
        Self {
            cell,
            gives_notice,
            started: Instant::now(),
            stood_still: Duration::ZERO,
            phase: Phase::Running,
            course: Course { walltime, cpu_time, ..Course::default() },
            done: 0,
        }
    }

    /// The time that counts against the run's walltime.
    pub fn elapsed(&self) -> Duration {
        let until =
            if let Phase::Suspended { since } = self.phase { since } else { Instant::now() };
        (until - self.started).saturating_sub(self.stood_still)
    }

    pub fn walltime(&self) -> Duration {
        self.course.walltime.map_or(Duration::MAX, |limit| limit.to_std())
    }

    pub fn is_suspended(&self) -> bool {
        matches!(self.phase, Phase::Suspended { .. })
    }

    /// Whether the run's processes are stopped, or some of them.
    pub fn is_held(&self) -> bool {
        self.is_suspended() || self.phase == Phase::Stopping
    }

    /// How soon [`Self::follow`] has more to do.
    pub fn patience(&self) -> Duration {
        match self.phase {
            Phase::Notified { .. } | Phase::Stopping => WHILE_STOPPING,
            Phase::Suspended { .. } if self.cell.0.is_none() => STOP_AGAIN_AFTER,
            Phase::Suspended { .. } | Phase::Running => Duration::MAX,
        }
    }

    /// Takes the next step, and returns whether that completed a course. It never blocks.
    pub fn follow(&mut self, ordered: Option<Course>) -> bool {
        self.course = ordered.filter(|new| new.number > self.course.number).unwrap_or(self.course);
        let now = Instant::now();
        self.phase = match (self.course.is_suspended, self.phase) {
            (false, Phase::Running) => Phase::Running,
            (false, phase) => {
                if let Phase::Suspended { since } = phase {
                    self.stood_still += now - since;
                }
                self.cell.thaw();
                self.cell.signal(Signal::CONT);
                Phase::Running
            }
            (true, Phase::Running) if self.gives_notice && give_notice() => {
                Phase::Notified { until: now + NOTICE }
            }
            (true, Phase::Notified { until }) if now < until => self.phase,
            (true, Phase::Suspended { .. }) => {
                self.cell.freeze();
                self.phase
            }
            (true, _) if self.cell.freeze() => Phase::Suspended { since: now },
            (true, _) => Phase::Stopping,
        };
        self.course.is_suspended == self.is_suspended()
            && std::mem::replace(&mut self.done, self.course.number) != self.done
    }
}

/// Returns whether any process handles SIGTSTP, and so got it.
fn give_notice() -> bool {
    let handlers = processes::descendants()
        .into_iter()
        .filter(|process| process.sigcatch & (1 << (libc::SIGTSTP - 1)) != 0);
    handlers.map(|process| sys::send_signal(process.pid, libc::SIGTSTP)).count() > 0
}
