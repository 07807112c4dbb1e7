//! Why a job waits, and the words for it.

use std::{fmt, ops::Range};

use jiff::Timestamp;
use pbs_syntax::{JobNumber, Size};

use crate::{Limit, Unit};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Wait {
    SchedulingOff,
    QueueMissing {
        queue: String,
    },
    QueueStopped {
        queue: String,
    },
    /// A limit on running jobs or on cores, of a queue or of the server.
    Limit {
        limit: Limit,
        used: u64,
        needed: u64,
    },
    /// Its victims have been told to go.
    Preempting,
    /// There is room, but a job ahead of it needs it, or with `is_strict` goes first anyway.
    Behind {
        job: Option<JobNumber>,
        is_strict: bool,
    },
    /// There is room, but a suspended run waits for it.
    Resuming,
    /// It would run into a reservation that does not admit it.
    Reserved {
        name: String,
        window: Option<Range<Timestamp>>,
        has_walltime: bool,
        /// Whether every later window is in its way too.
        is_for_ever: bool,
    },
    /// The reservation that it asks for has not begun.
    ReservationAhead {
        name: String,
        from: Timestamp,
    },
    /// It can never run in the reservation that it asks for.
    ReservationUnusable {
        name: String,
        why: &'static str,
    },
    ArrayLimit,
    /// Not even an idle cluster could run the job.
    NeverFits {
        obstacle: String,
    },
    /// The job needs nodes that are down or offline.
    NodesUnavailable {
        unavailable: usize,
    },
    /// There is room on shared nodes, which is being claimed from Kubernetes.
    Claiming,
    /// No job stands in the way, but what pods request does.
    Pods {
        cores: u64,
        pod_cores: u64,
        pod_memory: Size,
        free_cores: u64,
        free_memory: Size,
    },
    Busy {
        cores: u64,
        free_cores: u64,
        memory: Option<Size>,
        free_memory: Size,
    },
}

/// The alternate form, `{:#}`, adds what is free at this moment, which would go stale in a status.
impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SchedulingOff => write!(f, "scheduling is off on the server"),
            Self::QueueMissing { queue } => write!(f, "queue {queue} does not exist"),
            Self::QueueStopped { queue } => write!(f, "queue {queue} is stopped (not started)"),
            Self::Limit { limit, used, needed } => {
                write!(f, "{limit}")?;
                if *needed > u64::from(limit.most) && limit.unit == Unit::Cores {
                    write!(f, ", and the job alone needs {needed}")
                } else if f.alternate() && limit.unit == Unit::Cores {
                    write!(f, "; {used} are in use and the job needs {needed}")
                } else {
                    Ok(())
                }
            }
            Self::Preempting => write!(f, "jobs of a lower queue are giving way to it"),
            Self::Behind { job, is_strict } => {
                let whom = job.filter(|_| f.alternate());
                let whom = whom.map_or("a job ahead of it".into(), |job| format!("job {}", job.0));
                if *is_strict {
                    write!(f, "jobs start strictly in order, and {whom} is waiting")
                } else {
                    write!(f, "the free cores are kept for {whom}")
                }
            }
            Self::Resuming => write!(f, "the free cores are kept for a suspended job"),
            Self::Reserved { name, window, has_walltime, is_for_ever } => {
                write!(f, "reservation {name} has the nodes that it needs")?;
                if let Some(Range { start, end }) = window.as_ref().filter(|_| f.alternate()) {
                    write!(f, " from {start:.0} until {end:.0}")?;
                }
                match (is_for_ever, has_walltime) {
                    (true, true) => {
                        write!(f, "; its walltime never fits between two windows, so ask for less")
                    }
                    (true, false) => write!(
                        f,
                        "; with no walltime it never fits between two windows, so give it one"
                    ),
                    (false, true) => Ok(()),
                    (false, false) => write!(f, "; with a walltime it may start before then"),
                }
            }
            Self::ReservationAhead { name, from } => {
                write!(f, "it waits for reservation {name} to begin")?;
                if f.alternate() { write!(f, " at {from:.0}") } else { Ok(()) }
            }
            Self::ReservationUnusable { name, why } => write!(f, "reservation {name} {why}"),
            Self::ArrayLimit => write!(f, "the array has as many elements running as it may"),
            Self::NeverFits { obstacle } => {
                write!(f, "{obstacle}; the job waits for nodes to join")
            }
            Self::NodesUnavailable { unavailable } => {
                write!(f, "it needs nodes that are down or offline ({unavailable} are)")
            }
            Self::Claiming => {
                write!(f, "its cores are being claimed from Kubernetes, with ballast pods")
            }
            Self::Pods { cores, pod_cores, pod_memory, free_cores, free_memory } => {
                write!(f, "waiting for pods to leave room: it needs {cores} of the cores")?;
                if !f.alternate() {
                    return Ok(());
                }
                let (pod_memory, free_memory) = (pod_memory.roughly(), free_memory.roughly());
                write!(
                    f,
                    "; pods request {pod_cores} and {pod_memory}, and {free_cores} and {free_memory} are free"
                )
            }
            Self::Busy { cores, free_cores, memory, free_memory } => {
                let plural = if *cores == 1 { "" } else { "s" };
                write!(f, "waiting for other jobs to end: it needs {cores} core{plural}")?;
                if let Some(memory) = memory {
                    write!(f, " and {}", memory.roughly())?;
                }
                write!(
                    f,
                    "; {free_cores} cores and {} are free over all nodes",
                    free_memory.roughly()
                )
            }
        }
    }
}
