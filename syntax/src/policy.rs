//! The scheduling policy, as an administrator writes it and the scheduler reads it.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Scalar;

/// How waiting jobs are ordered and placed.
#[serde_with::apply(
    Option => #[serde(skip_serializing_if = "Option::is_none")],
    BTreeMap => #[serde(default, skip_serializing_if = "BTreeMap::is_empty")],
)]
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Policy {
    /// `default`, `easy` or `fifo`.
    pub order: Option<JobOrder>,
    /// How many blocked jobs get a reservation.
    pub reservation_depth: Option<u32>,
    /// Weight of the queue's priority.
    pub queue_weight: Option<u32>,
    /// Weight of `qsub -p`.
    pub job_weight: Option<u32>,
    /// Weight of the time waited.
    pub wait_weight: Option<u32>,
    /// Weight of the job's size.
    pub size_weight: Option<u32>,
    /// Weight of fair share.
    pub fair_share_weight: Option<u32>,
    /// Time after which usage counts half, as `HH:MM:SS` or seconds.
    pub fair_share_half_life: Option<Scalar>,
    /// Shares and limits of single users.
    pub users: BTreeMap<String, Allowance>,
    /// Shares and limits of single groups.
    pub groups: BTreeMap<String, Allowance>,
    /// Shares and limits of single accounts.
    pub accounts: BTreeMap<String, Allowance>,
    /// The Node label that names a node's network switch.
    pub switch_label: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum JobOrder {
    #[default]
    Default,
    Easy,
    Fifo,
}

/// What one user, group or account may have over all queues, instead of the server's general limits.
#[serde_with::apply(Option => #[serde(skip_serializing_if = "Option::is_none")])]
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Allowance {
    /// Fair share, in percent of the cluster's use.
    #[schemars(range(min = 0, max = 100))]
    pub share: Option<f64>,
    /// How many jobs may run at once.
    #[schemars(range(max = 1_000_000_000))]
    pub max_running: Option<u32>,
    /// How many cores they may hold.
    #[schemars(range(max = 1_000_000_000))]
    pub max_cores: Option<u32>,
    /// How many unfinished jobs there may be.
    #[schemars(range(max = 1_000_000_000))]
    pub max_queuable: Option<u32>,
}

/// The limits of a queue or of the server. Each array element counts as a job.
#[serde_with::apply(Option => #[serde(skip_serializing_if = "Option::is_none")] #[schemars(range(max = 1_000_000_000))])]
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Caps {
    /// How many jobs may run at once. Each array element counts.
    pub max_running: Option<u32>,
    /// How many jobs of one user may run at once.
    pub max_user_run: Option<u32>,
    /// How many jobs of one group may run at once.
    pub max_group_run: Option<u32>,
    /// How many cores all running jobs may hold.
    pub max_cores: Option<u32>,
    /// How many cores one user's running jobs may hold.
    pub max_user_cores: Option<u32>,
    /// How many cores one group's running jobs may hold.
    pub max_group_cores: Option<u32>,
    /// How many unfinished jobs there may be. Each array element counts.
    pub max_queuable: Option<u32>,
    /// How many unfinished jobs one user may have.
    pub max_user_queuable: Option<u32>,
    /// How many unfinished jobs one group may have.
    pub max_group_queuable: Option<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Preemption {
    Requeue,
    Suspend,
}
