//! `PbsReservation`: nodes that are set aside for a time.

use jiff::Timestamp;
use kube::CustomResource;
use pbs_syntax::Scalar;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Condition;

/// Which nodes are set aside, when, and for whom.
#[serde_with::apply(
    Option => #[serde(skip_serializing_if = "Option::is_none")],
    Vec => #[serde(default, skip_serializing_if = "Vec::is_empty")],
)]
#[derive(CustomResource, Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "kube-pbs.io",
    version = "v1alpha1",
    kind = "PbsReservation",
    status = "PbsReservationStatus",
    category = "pbs",
    shortname = "pr",
    doc = "Whole nodes that are set aside for a time. Other jobs start on them only if their walltime \
           ends before then. One that names no users, groups, accounts or queues is a maintenance window.",
    printcolumn(name = "State", type_ = "string", json_path = ".status.conditions[0].reason"),
    printcolumn(name = "From", type_ = "string", json_path = ".status.from"),
    printcolumn(name = "Until", type_ = "string", json_path = ".status.until"),
    printcolumn(name = "Nodes", type_ = "integer", json_path = ".status.nodeCount"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct PbsReservationSpec {
    /// When it first begins, such as `2030-12-24T08:00:00Z`.
    pub start: Timestamp,
    /// How long it lasts each time, as `HH:MM:SS` or seconds.
    pub duration: Scalar,
    /// How it repeats. Left out, it happens once.
    pub repeat: Option<Recurrence>,
    /// Names or properties of its nodes; a node needs one of them. Left out, any node will do.
    pub nodes: Vec<String>,
    /// How many of those nodes it takes. Defaults to all.
    #[schemars(range(min = 1, max = 1_000_000))]
    pub node_count: Option<u32>,
    /// Users whose jobs may run in it. With `-l advres=NAME` a job runs nowhere else.
    pub users: Vec<String>,
    /// Groups whose jobs may run in it.
    pub groups: Vec<String>,
    /// Accounts whose jobs may run in it. Anyone may name any account.
    pub accounts: Vec<String>,
    /// Queues whose jobs may run in it.
    pub queues: Vec<String>,
}

#[serde_with::apply(Option => #[serde(skip_serializing_if = "Option::is_none")])]
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Recurrence {
    /// The days on which it begins again, at the same time of day: `mon` to `sun`. Left out, every day.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(inner(regex(pattern = "^(mon|tue|wed|thu|fri|sat|sun)$")))]
    pub days: Vec<String>,
    /// The zone whose clocks it follows, such as `Europe/Berlin`. Defaults to UTC.
    pub time_zone: Option<String>,
    /// It does not begin after this time.
    pub until: Option<Timestamp>,
}

/// Where the reservation stands.
#[serde_with::apply(Option => #[serde(skip_serializing_if = "Option::is_none")])]
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct PbsReservationStatus {
    /// Generation of the spec that this status describes.
    pub observed_generation: i64,
    /// Start of the present or next window.
    pub from: Option<Timestamp>,
    /// End of that window.
    pub until: Option<Timestamp>,
    /// The nodes that it has been given.
    pub nodes: Vec<String>,
    /// How many those are.
    pub node_count: u64,
    /// `Ready`, for the reason `Pending`, `Active` or `Over`; or `Stalled` with what cannot be met.
    pub conditions: Vec<Condition>,
}
