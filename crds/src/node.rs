//! `PbsNode`: a machine as the batch system sees it.

use kube::CustomResource;
use pbs_syntax::{Domain, IndexSet, Size};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Condition, Gpu};

pub(crate) const PROPERTY: &str = r"^[A-Za-z0-9][A-Za-z0-9._-]*$";

/// What an administrator says about the node.
#[derive(CustomResource, Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "kube-pbs.io",
    version = "v1alpha1",
    kind = "PbsNode",
    status = "PbsNodeStatus",
    category = "pbs",
    shortname = "pn",
    doc = "A machine that runs jobs, named as its Node. It is created when a Node matches a template.",
    printcolumn(name = "State", type_ = "string", json_path = ".status.state"),
    printcolumn(name = "NP", type_ = "integer", json_path = ".status.np"),
    printcolumn(name = "Used", type_ = "integer", json_path = ".status.used"),
    printcolumn(name = "Memory", type_ = "string", json_path = ".status.memory"),
    printcolumn(name = "Isolation", type_ = "string", json_path = ".status.facts.isolation"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(
        name = "Properties",
        type_ = "string",
        json_path = ".status.properties",
        priority = 1
    ),
    printcolumn(name = "Template", type_ = "string", json_path = ".status.template", priority = 1),
    printcolumn(
        name = "Message",
        type_ = "string",
        json_path = ".status.conditions[0].message",
        priority = 1
    ),
    printcolumn(name = "Note", type_ = "string", json_path = ".spec.note", priority = 1)
)]
#[serde(rename_all = "camelCase")]
pub struct PbsNodeSpec {
    /// Words that jobs can ask for, as in `nodes=2:ppn=8:ib`, besides those of the node's template.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(inner(regex(pattern = PROPERTY)))]
    pub properties: Vec<String>,
    /// How many slots to offer, instead of what the template says. More than the machine has is refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 1_000_000))]
    pub np: Option<u32>,
    /// Set to true to start no more jobs here, as cordoning the Node does. Running jobs go on.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub offline: bool,
    /// Free text that `pbsnodes` shows, such as why the node is offline.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
}

/// What was found on the node, and how much of it is in use.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct PbsNodeStatus {
    /// Generation of the spec that this status describes.
    pub observed_generation: i64,
    /// `free` (also when partly used), or any of `preparing` (no agent has reported yet), `down`,
    /// `offline` and `job-exclusive`.
    pub state: String,
    /// The node template that applies.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub template: Option<String>,
    /// The properties of the template and of the spec together.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub properties: Vec<String>,
    /// Slots that the node offers to jobs.
    pub np: u64,
    /// GPUs that the node offers to jobs.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub gpus: u64,
    /// Slots that jobs hold. It lags by seconds, and among thousands of nodes by minutes;
    /// `pbsnodes` does not.
    pub used: u64,
    /// Memory that the node offers to jobs.
    pub memory: Size,
    /// On a shared node, who holds its slots: jobs, pods, the system, or nobody.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cores_held: Option<String>,
    /// On a shared node, who holds its memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_held: Option<String>,
    /// What the node's agent last reported.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub facts: Option<NodeFacts>,
    /// `Ready` while the node's agent is connected and its settings can be met. On a shared node,
    /// `Fenced` while the kernel confirms that pods are kept off the jobs' cores.
    pub conditions: Vec<Condition>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeFacts {
    /// Cores and memory of each NUMA node, before any are reserved.
    pub domains: Vec<Domain>,
    /// The kernel's CPUs for each core, in order.
    pub cores: Vec<IndexSet>,
    /// The NVIDIA GPUs that the driver lists.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gpus: Vec<Gpu>,
    /// How jobs are confined. Under `affinity` a job can widen its own CPU mask, and its memory is
    /// polled rather than capped.
    pub isolation: IsolationKind,
    /// The kernel, as `uname -snrm` prints it.
    pub uname: String,
    /// Anything unusual, such as more slots than the machine has cores.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum IsolationKind {
    CgroupV2,
    CgroupV1,
    Affinity,
}

impl IsolationKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::CgroupV2 => "cgroup-v2",
            Self::CgroupV1 => "cgroup-v1",
            Self::Affinity => "affinity",
        }
    }
}
