//! `PbsQueue`: defaults, limits and switches for a class of jobs.

use kube::CustomResource;
use pbs_syntax::{Caps, Preemption, ResourceList};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Condition;

/// The queue's settings, as `qmgr` calls them.
#[serde_with::apply(
    Option => #[serde(skip_serializing_if = "Option::is_none")],
    Vec => #[serde(default, skip_serializing_if = "Vec::is_empty")],
    ResourceList => #[serde(default, skip_serializing_if = "ResourceList::is_empty")],
)]
#[derive(CustomResource, Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "kube-pbs.io",
    version = "v1alpha1",
    kind = "PbsQueue",
    status = "PbsQueueStatus",
    category = "pbs",
    shortname = "pq",
    doc = "A queue: the defaults and limits of the jobs in it. Capitals and underscores in a job's \
           queue name match lower case and dashes here.",
    printcolumn(name = "Enabled", type_ = "boolean", json_path = ".spec.enabled"),
    printcolumn(name = "Started", type_ = "boolean", json_path = ".spec.started"),
    printcolumn(name = "Priority", type_ = "integer", json_path = ".spec.priority"),
    printcolumn(name = "Running", type_ = "integer", json_path = ".status.jobs.running"),
    printcolumn(name = "Queued", type_ = "integer", json_path = ".status.jobs.queued"),
    printcolumn(name = "Held", type_ = "integer", json_path = ".status.jobs.held"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct PbsQueueSpec {
    /// Whether new jobs may enter. If not, `qsub` refuses them and manifests wait outside.
    #[serde(default = "crate::yes")]
    pub enabled: bool,
    /// Whether the queue's jobs are started. Running jobs go on either way.
    #[serde(default = "crate::yes")]
    pub started: bool,
    /// Jobs of a queue with a higher priority are considered first.
    #[serde(default)]
    #[schemars(range(min = -1_000_000, max = 1_000_000))]
    pub priority: i32,
    /// Resources for jobs that do not name them, such as `{walltime: "01:00:00"}`.
    pub resources_default: ResourceList,
    /// The least that a job may ask for.
    pub resources_min: ResourceList,
    /// The most that a job may ask for: `walltime`, `cput`, `mem`, `nodect` (nodes), `procct`
    /// (cores) and so on. A job that names no walltime gets the maximum.
    pub resources_max: ResourceList,
    #[serde(flatten)]
    pub caps: Caps,
    /// `execution`, the default, or `route` for a queue that only passes jobs on.
    pub queue_type: Option<QueueType>,
    /// For a route queue, the queues to try in order. The first that admits a job gets it.
    pub route_destinations: Vec<String>,
    /// Whether jobs may enter only through a route queue.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub from_route_only: bool,
    /// Kinds of job that the queue refuses: `interactive`, `batch`, `rerunable`, `nonrerunable`
    /// and `job_array`.
    pub disallowed_types: Vec<JobType>,
    /// Properties or a name that every node of the queue's jobs must have (`resources_default.neednodes`).
    #[schemars(length(max = 16), inner(regex(pattern = crate::node::PROPERTY)))]
    pub need_nodes: Vec<String>,
    /// Set to `requeue` or `suspend` to have the queue's running jobs give way to jobs of queues
    /// with a higher priority. By default they never do.
    pub preemptible: Option<Preemption>,
    /// Seconds that a finished job stays in the plain `qstat` table. Defaults to the server's value.
    #[schemars(range(max = 1_000_000_000))]
    pub keep_completed: Option<u32>,
    /// Seconds between SIGTERM and SIGKILL when a job is ended. Defaults to the server's value.
    #[schemars(range(max = 3600))]
    pub kill_delay: Option<u32>,
    /// Whether the queue's running jobs are ended and queued again when a pod needs their room.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub scavenger: bool,
    /// If set, the Unix users who may use the queue. `guest` stands for every guest, and `-name`
    /// shuts one user out.
    pub acl_users: Vec<String>,
    /// If set, a job's user must also be in one of these groups. The node checks this at launch.
    pub acl_groups: Vec<String>,
    /// If set, the queue takes jobs only from `qsub` on these nodes. `-name` shuts one node out.
    pub acl_hosts: Vec<String>,
    /// Set to false to switch `aclUsers` off.
    pub acl_user_enable: Option<bool>,
    /// Set to false to switch `aclGroups` off.
    pub acl_group_enable: Option<bool>,
    /// Set to false to switch `aclHosts` off.
    pub acl_host_enable: Option<bool>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum QueueType {
    Execution,
    Route,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum JobType {
    Interactive,
    Batch,
    Rerunable,
    Nonrerunable,
    JobArray,
}

impl PbsQueueSpec {
    pub fn is_route(&self) -> bool {
        self.queue_type == Some(QueueType::Route)
    }
}

impl PbsQueue {
    /// The object name for a queue as old scripts spell it: `short_cpuQ` is `short-cpuq`.
    pub fn object_name(queue: &str) -> String {
        queue.to_ascii_lowercase().replace('_', "-")
    }
}

/// What is in the queue. It is written at most every few seconds.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct PbsQueueStatus {
    /// Generation of the spec that this status describes.
    pub observed_generation: i64,
    /// Jobs by state; each array element counts.
    pub jobs: JobCounts,
    /// `Ready`, or `Stalled` with the setting that cannot be read.
    pub conditions: Vec<Condition>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct JobCounts {
    pub queued: u64,
    pub held: u64,
    /// Those whose earliest start has not come.
    pub waiting: u64,
    pub running: u64,
    pub completed: u64,
}

impl JobCounts {
    /// Applies `operation` to each count and its like in `other`.
    pub fn combine(&mut self, other: &Self, operation: fn(u64, u64) -> u64) {
        self.queued = operation(self.queued, other.queued);
        self.held = operation(self.held, other.held);
        self.waiting = operation(self.waiting, other.waiting);
        self.running = operation(self.running, other.running);
        self.completed = operation(self.completed, other.completed);
    }

    pub fn unfinished(&self) -> u64 {
        self.queued + self.held + self.waiting + self.running
    }
}
