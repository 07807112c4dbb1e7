//! Accounting records, and the form in which they wait on a node's disk.
//!
//! The fields of a record are named as the database's columns. Times are seconds and sizes bytes.

use jiff::Timestamp;
use pbs_crds::Reason;
use pbs_syntax::{JobId, JobNumber, JobOptions, NodeName, Outcome, Part, ServerName, Usage};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// The operator's variables for the database's URL, and for the PEM of who vouches for it.
pub const DATABASE_URL_VARIABLE: &str = "KUBE_PBS_DATABASE_URL";
pub const DATABASE_CA_VARIABLE: &str = "KUBE_PBS_DATABASE_CA";

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct RecordQuery {
    /// One job, one element, or all the elements of an array.
    pub job: Option<JobId>,
    /// Bounds on the time of the end. `until` is not included.
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    /// Empty for all owners.
    pub owners: Vec<String>,
    /// Leave the database out, and answer from the jobs that the API server still has.
    pub only_kept: bool,
    /// Go on after the record that has this [`Record::place`].
    pub after: Option<Place>,
}

/// Where a record stands in the database's order: its end, and then a serial number.
pub type Place = (Timestamp, i64);

/// One attempt at a job or an element, or the end of one that was waiting.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Record {
    #[serde(flatten)]
    pub head: Head,
    #[serde(flatten)]
    pub close: Close,
    #[serde(flatten)]
    pub used: Used,
    /// Set if the record stands for a whole array, whose times are then added up.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub array: Option<Tally>,
    /// Set on the last record of an answer if more follow it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub place: Option<Place>,
}

/// What is known of an attempt when it starts.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Head {
    pub uid: Uuid,
    pub number: u64,
    pub server: String,
    pub element: Option<u32>,
    /// Counts up across a whole array. It is 0 for an end that came while the job waited.
    pub attempt: u32,
    pub owner: String,
    /// For a guest, whose it is.
    pub guest_of: Option<String>,
    pub group_name: String,
    pub submit_host: Option<NodeName>,
    pub job_name: String,
    pub queue: Option<String>,
    pub account: Option<String>,
    pub project: Option<String>,
    /// What the attempt held, or else what was asked for.
    pub nodes: u64,
    pub cores: u64,
    pub gpus: u64,
    pub requested_memory: Option<u64>,
    pub requested_walltime: Option<u64>,
    pub created_at: Timestamp,
    pub eligible_at: Option<Timestamp>,
    pub started_at: Option<Timestamp>,
    pub exec_host: Option<String>,
    /// The resources and the files. Never the script, variables or arguments.
    pub options: JobOptions,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Close {
    pub ended_at: Timestamp,
    pub reason: Reason,
    pub comment: String,
    pub exit_status: Option<i32>,
    /// Whether the job went back to its queue, so that a later record has its end.
    pub requeued: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Used {
    pub walltime: u64,
    pub cpu_time: u64,
    pub peak_memory: u64,
    pub bytes_read: u64,
    pub bytes_written: u64,
}

/// How the elements of an array ended.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    pub succeeded: u64,
    pub failed: u64,
    pub cancelled: u64,
}

impl Tally {
    pub fn total(self) -> u64 {
        self.succeeded + self.failed + self.cancelled
    }
}

impl Record {
    pub fn id(&self) -> JobId {
        let whole = if self.array.is_some() { Part::Array } else { Part::Job };
        JobId {
            number: JobNumber(self.head.number),
            part: self.head.element.map_or(whole, Part::Element),
            server: ServerName::or_default(&self.head.server),
        }
    }

    /// The jobs and elements that ended with this record.
    pub fn tally(&self) -> Tally {
        let none = Tally::default();
        self.array.unwrap_or(match self.close.reason {
            _ if self.close.requeued => none,
            Reason::Completed => Tally { succeeded: 1, ..none },
            Reason::Cancelled | Reason::DependencyFailed => Tally { cancelled: 1, ..none },
            _ => Tally { failed: 1, ..none },
        })
    }

    /// Seconds from being free to start until the start.
    pub fn wait(&self) -> Option<u64> {
        let since = self.head.eligible_at.unwrap_or(self.head.created_at);
        Some(self.head.started_at?.duration_since(since).as_secs().max(0) as u64)
    }
}

impl Used {
    /// The usage of two runs together: amounts add up, and the higher peak counts.
    pub fn then(self, next: Self) -> Self {
        Usage::from(self).then(next.into()).into()
    }
}

impl From<Usage> for Used {
    fn from(usage: Usage) -> Self {
        Self {
            walltime: usage.walltime.0,
            cpu_time: usage.cput.0,
            peak_memory: usage.mem.0,
            bytes_read: usage.read.0,
            bytes_written: usage.written.0,
        }
    }
}

impl From<Used> for Usage {
    fn from(used: Used) -> Self {
        Self {
            walltime: pbs_syntax::Duration(used.walltime),
            cput: pbs_syntax::Duration(used.cpu_time),
            mem: pbs_syntax::Size(used.peak_memory),
            read: pbs_syntax::Size(used.bytes_read),
            written: pbs_syntax::Size(used.bytes_written),
        }
    }
}

/// Words of the operator's that a node keeps and hands back, and cannot change.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Sealed {
    pub text: String,
    pub signature: String,
}

/// A line of a node's outbox.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub sealed: Sealed,
    /// How the run ended there, if `sealed` is the ticket of a launch.
    pub outcome: Option<Outcome>,
}

/// Once the call is answered, all is in the database that the answer does not refuse.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct RecordBatch {
    pub entries: Vec<Entry>,
}
