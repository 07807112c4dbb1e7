//! `PbsServer`: settings for the whole cluster.

use kube::CustomResource;
use pbs_syntax::{Caps, Policy, ResourceList};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Condition, NodeTemplate};

/// The server's settings, as `qmgr` calls them.
#[serde_with::apply(
    Option => #[serde(skip_serializing_if = "Option::is_none")],
    Vec => #[serde(default, skip_serializing_if = "Vec::is_empty")],
    ResourceList => #[serde(default, skip_serializing_if = "ResourceList::is_empty")],
)]
#[derive(CustomResource, Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "kube-pbs.io",
    version = "v1alpha1",
    kind = "PbsServer",
    status = "PbsServerStatus",
    category = "pbs",
    doc = "Settings for the whole batch system. There is one, named pbs.",
    printcolumn(name = "Scheduling", type_ = "boolean", json_path = ".spec.scheduling"),
    printcolumn(name = "Default queue", type_ = "string", json_path = ".spec.defaultQueue"),
    printcolumn(name = "State", type_ = "string", json_path = ".status.conditions[0].reason"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct PbsServerSpec {
    /// Whether jobs are started. If not, they are still accepted, and running jobs go on.
    #[serde(default = "crate::yes")]
    pub scheduling: bool,
    /// Queue for jobs that name none.
    pub default_queue: Option<String>,
    /// Resources for jobs when neither they nor their queue name them.
    pub resources_default: ResourceList,
    /// The most that a job may ask for, where its queue sets no maximum.
    pub resources_max: ResourceList,
    /// Seconds between SIGTERM and SIGKILL when a job is ended. Defaults to 2.
    #[schemars(range(max = 3600))]
    pub kill_delay: Option<u32>,
    /// Unix users who, on a submit host, may do what operators may, change the settings with `qmgr`,
    /// and read the output of guests. Root there is always a manager.
    pub managers: Vec<String>,
    /// Unix users who, on a submit host, may list, change and delete any job, and edit queues and nodes.
    pub operators: Vec<String>,
    /// If set, the Unix users who may submit jobs. `guest` stands for every guest, and `-name`
    /// shuts one user out.
    pub acl_users: Vec<String>,
    /// Nodes, by name, whose users may run the PBS commands. Any other node speaks only for users
    /// who have a job running on it.
    pub submit_hosts: Vec<String>,
    /// Root and other system accounts (uid below 1000, and `nobody`) that may run jobs.
    pub system_users: Vec<String>,
    /// Whether `qstat` lists other users' jobs. Their variables and arguments stay hidden.
    #[serde(default)]
    pub query_other_jobs: bool,
    /// Which Nodes join, and what they offer. The first template that selects a Node applies. A
    /// Node that none selects runs no jobs, unless there are no templates at all.
    pub node_templates: Vec<NodeTemplate>,
    /// Directories that are the same on every node (`$usecp`). Output goes straight to these, as it
    /// does to network file systems, and is otherwise delivered to the submit host afterwards.
    #[schemars(inner(regex(pattern = "^/")))]
    pub shared_paths: Vec<String>,
    /// How mail is sent. Left out, none is.
    pub mail: Option<MailSettings>,
    /// The name that ends the ids of new jobs. Defaults to `pbs`.
    #[schemars(regex(pattern = "^[A-Za-z][A-Za-z0-9.-]{0,63}$"))]
    pub server_name: Option<String>,
    /// Whose output the commands print where the two collide: `torque`, the default, or `openpbs`.
    /// `$PBS_DIALECT` overrides it for one caller.
    pub dialect: Option<Dialect>,
    /// A line that `qstat -a` shows above the jobs.
    pub comment: Option<String>,
    /// Seconds that a finished job stays in the plain `qstat` table, unless it is pruned first, as
    /// a `qsub` job is after 7 days. Defaults to 300.
    #[schemars(range(max = 1_000_000_000))]
    pub keep_completed: Option<u32>,
    /// The least number for new jobs, so that they go on from an old server's.
    #[schemars(range(max = 1_000_000_000))]
    pub next_job_number: Option<u32>,
    /// The most elements that an array may have, if that is to be under 100,000.
    #[schemars(range(min = 1, max = 1_000_000_000))]
    pub max_job_array_size: Option<u32>,
    /// The most elements of one array that may run at once. An array with a higher `%N` is refused.
    #[schemars(range(min = 1, max = 1_000_000_000))]
    pub max_slot_limit: Option<u32>,
    /// Set to false to switch `aclUsers` off.
    pub acl_user_enable: Option<bool>,
    /// With `aclHostEnable`, the only hosts that `qsub` works on, nodes whose jobs call it included.
    /// `-name` shuts one out. Manifests and kubeconfigs are not affected.
    pub acl_hosts: Vec<String>,
    /// Set to true to switch `aclHosts` on.
    pub acl_host_enable: Option<bool>,
    #[serde(flatten)]
    pub caps: Caps,
    /// How waiting jobs are ordered and placed.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub policy: Policy,
    /// Seconds after which the jobs of a silent node are queued again. **A node that is only cut off
    /// keeps running them, so a job can then run twice.** Left out, they wait for proof.
    #[schemars(range(min = 1, max = 1_000_000_000))]
    pub requeue_after_silence: Option<u32>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Dialect {
    #[default]
    Torque,
    OpenPbs,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct MailSettings {
    /// A relay that needs no password: `smtp://host:25`, `smtp://host?tls=required` or `smtps://host`.
    #[schemars(regex(pattern = "^smtps?://[^@]+$"))]
    pub relay: String,
    /// Added to a user's name to make an address (`mail_domain`).
    pub domain: String,
    /// The sender (`mail_from`). Defaults to `adm` in that domain.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from: Option<String>,
}

impl Default for PbsServerSpec {
    fn default() -> Self {
        serde_json::from_str("{}").expect("every setting has a default")
    }
}

/// Whether the batch system is at work.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct PbsServerStatus {
    /// Generation of the spec that this status describes.
    pub observed_generation: i64,
    /// `Ready`, or `Stalled` with what keeps jobs from starting.
    pub conditions: Vec<Condition>,
}
