//! `PbsJob`: one job or one whole array.

use kube::{CustomResource, ResourceExt};
use pbs_syntax::{JobNumber, JobOptions, NodeName};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{PbsJobStatus, RunStatus};

/// What to run, as whom, and on how much of the cluster.
#[derive(CustomResource, Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "kube-pbs.io",
    version = "v1alpha1",
    kind = "PbsJob",
    namespaced,
    status = "PbsJobStatus",
    category = "pbs",
    shortname = "pj",
    doc = "A batch job: a script or command run as a Unix user on pinned cores of the hosts.",
    selectable = ".status.phase",
    selectable = ".status.queue",
    printcolumn(name = "ID", type_ = "string", json_path = ".status.id"),
    printcolumn(name = "User", type_ = "string", json_path = ".spec.user"),
    printcolumn(name = "Queue", type_ = "string", json_path = ".status.queue"),
    printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.reason"),
    printcolumn(name = "Exit", type_ = "integer", json_path = ".status.exitStatus"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Hosts", type_ = "string", json_path = ".status.execHost", priority = 1),
    printcolumn(name = "Comment", type_ = "string", json_path = ".status.comment", priority = 1)
)]
#[serde(rename_all = "camelCase")]
pub struct PbsJobSpec {
    /// Unix user that the job runs as. It cannot be changed, and whoever applies the job needs
    /// the right to `use` the `unixusers` resource of this name. Left out, the job runs as its
    /// namespace's guest.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 256), regex(pattern = r"^[A-Za-z0-9_][A-Za-z0-9_.@\\$-]*$"))]
    pub user: Option<String>,
    #[serde(flatten)]
    pub options: JobOptions,
    /// Set to true to end the job and keep its record, as `qdel` does.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub cancel: bool,
}

/// What the operator notes on a job that it creates for `qsub`. Only the operator may set it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Submission {
    pub number: JobNumber,
    /// `None` for a job that came through a kubeconfig.
    pub host: Option<NodeName>,
    /// For a job with no user, the namespace whose guest it runs as.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub guest_of: Option<String>,
    /// The user's uid on the submit host; a node that disagrees refuses the job.
    pub uid: Option<u32>,
    /// The user's primary group on the submit host.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    /// The server's name at the time, if the site had chosen one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub server: Option<String>,
    /// The command line of `qsub`.
    pub args: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start: Option<Box<EarlyStart>>,
}

/// A start that was booked before the job was created, and is stored by the same write.
/// It stands in for the job's status until there is one.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct EarlyStart {
    pub term: u64,
    pub run: RunStatus,
}

impl Submission {
    pub const ANNOTATION: &str = "kube-pbs.io/submission";

    pub fn of(job: &PbsJob) -> Option<Self> {
        serde_json::from_str(job.annotations().get(Self::ANNOTATION)?).ok()
    }
}
