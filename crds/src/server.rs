//! `PbsServer`: settings for the whole cluster.

use kube::CustomResource;
use pbs_syntax::ResourceList;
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
    /// Unix users who, on a submit host, may list and delete any job and read the output of
    /// guests. Root there is always a manager.
    pub managers: Vec<String>,
    /// Unix users who, on a submit host, may list and delete any job.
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
        Self {
            scheduling: true,
            default_queue: None,
            resources_default: ResourceList::default(),
            resources_max: ResourceList::default(),
            kill_delay: None,
            managers: Vec::new(),
            operators: Vec::new(),
            acl_users: Vec::new(),
            node_templates: Vec::new(),
            shared_paths: Vec::new(),
            mail: None,
            submit_hosts: Vec::new(),
            system_users: Vec::new(),
            query_other_jobs: false,
        }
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
