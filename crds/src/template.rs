//! Node templates: which machines join, and what they offer.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use pbs_syntax::Scalar;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[serde_with::apply(Option => #[serde(skip_serializing_if = "Option::is_none")])]
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeTemplate {
    /// Shown on the nodes that the template applies to.
    pub name: String,
    /// The labels of the Nodes that it applies to. Left out, it applies to all.
    pub selector: Option<LabelSelector>,
    /// Words that jobs can ask for, as in `nodes=2:ppn=8:ib`, besides those of the PbsNode.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(inner(regex(pattern = crate::node::PROPERTY)))]
    pub properties: Vec<String>,
    /// `shared` (the default) lets jobs have what pods have not requested, and keeps pods off
    /// their cores. `dedicated` taints the node, and offers all of it.
    pub mode: Option<Mode>,
    /// On a shared node, slots that are kept for batch even while no job runs.
    #[schemars(range(max = 1_000_000))]
    pub min_cores: Option<u32>,
    /// On a shared node, the most slots that batch may have.
    #[schemars(range(min = 1, max = 1_000_000))]
    pub max_cores: Option<u32>,
    /// What a slot is: one of the `cores` with its sibling threads (the default), or one of the
    /// `threads`; with `auto`, threads where `np` is more than the cores. A node changes over when its running jobs have ended.
    pub slots: Option<SlotKind>,
    /// How many slots to offer. Defaults to all that are not reserved; more than that is refused.
    #[schemars(range(min = 1, max = 1_000_000))]
    pub np: Option<u32>,
    /// How many cores, from the first on, are kept from jobs. A shared node always keeps one,
    /// unless the kubelet's static CPU manager does the reserving.
    #[schemars(range(max = 1_000_000))]
    pub reserved_cores: Option<u32>,
    /// Memory that is kept from jobs, such as `4gb`. Defaults to a sixteenth of the machine's.
    pub reserved_memory: Option<Scalar>,
    /// The GPUs, numbered from 0 in this order, instead of the NVIDIA ones that the agent finds.
    pub gpus: Option<Vec<Gpu>>,
    /// Directory in which each job gets its `$TMPDIR`, best on a local disk. Defaults to `/tmp`.
    #[schemars(regex(pattern = "^/"))]
    pub scratch_dir: Option<String>,
    /// Directory on the hosts with Torque's `prologue` and `epilogue` scripts, as in `mom_priv`.
    #[schemars(regex(pattern = "^/"))]
    pub script_dir: Option<String>,
    /// Seconds that each of those may take (`$prologalarm`), as may opening a job's files. Defaults to 300.
    #[schemars(range(min = 1, max = 86_400))]
    pub script_timeout: Option<u32>,
    /// What takes a node out of service until it recovers, besides a full scratch disk.
    pub health: Option<HealthChecks>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Gpu {
    /// Its device file, such as `/dev/nvidia0`, which other jobs are denied.
    pub device: String,
    /// The NUMA node that it is attached to, counted from 0 among the machine's.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = 1023))]
    pub numa_node: Option<u32>,
}

#[serde_with::apply(Option => #[serde(skip_serializing_if = "Option::is_none")])]
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HealthChecks {
    /// A program on the hosts, run as root (`$node_check_script`). It fails by printing `ERROR` and a
    /// reason, by exiting non-zero, or by taking over 30 seconds.
    #[schemars(regex(pattern = "^/"))]
    pub script: Option<String>,
    /// Paths that must be mount points.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub mounts: Vec<String>,
    /// Load average at which the node takes no more jobs (`$max_load`).
    pub max_load: Option<f64>,
    /// Load average below which it takes them again (`$ideal_load`). Defaults to `maxLoad`, and
    /// has no effect without it.
    pub ideal_load: Option<f64>,
    /// Seconds between checks. Defaults to 30.
    #[schemars(range(min = 1, max = 86_400))]
    pub interval_seconds: Option<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum SlotKind {
    Cores,
    Threads,
    Auto,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    Shared,
    Dedicated,
}
