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
    /// `default` weighs all the parts below and backfills. `easy` goes by queue, `-p` and arrival,
    /// and backfills; `fifo` does not even backfill. With those two, the weights of waiting, size,
    /// shortness and fair share default to 0.
    pub order: Option<JobOrder>,
    /// How many blocked jobs have nodes kept for them. Defaults to 1; with 0, wide jobs may starve.
    /// Maui's `RESERVATIONDEPTH`.
    #[schemars(range(max = 1000))]
    pub reservation_depth: Option<u32>,
    /// Points for each step of the queue's priority. Defaults to 1,000,000, which outweighs all else.
    #[schemars(range(max = 1_000_000_000))]
    pub queue_weight: Option<u32>,
    /// Points for each step of `qsub -p`. Defaults to 100.
    #[schemars(range(max = 1_000_000_000))]
    pub job_weight: Option<u32>,
    /// Points for each doubling of (time waited + expected run time) / expected run time, which
    /// Maui calls the expansion factor. Defaults to 100.
    #[schemars(range(max = 1_000_000_000))]
    pub wait_weight: Option<u32>,
    /// Points for each doubling of the job's cores. Defaults to -50, which favours narrow jobs.
    #[schemars(range(min = -1_000_000_000, max = 1_000_000_000))]
    pub size_weight: Option<i32>,
    /// Points for each halving of the time that the job is expected to run, going by its walltime
    /// and its user's finished jobs. Defaults to 100.
    #[schemars(range(max = 1_000_000_000))]
    pub short_weight: Option<u32>,
    /// Points for each percent of recent use by which a user, group or account is under its share.
    /// Defaults to 10.
    #[schemars(range(max = 1_000_000_000))]
    pub fair_share_weight: Option<u32>,
    /// Time after which usage counts half, as `HH:MM:SS` or seconds. Defaults to 7 days.
    pub fair_share_half_life: Option<Scalar>,
    /// The wait after which a job is protected: it goes before all others of its queue's priority,
    /// and backfill cannot delay it. As `HH:MM:SS` or seconds. Defaults to 48 hours, and with `easy` and `fifo` to never.
    pub starvation_time: Option<Scalar>,
    /// How long a job with no walltime is taken to run when it is kept clear of a `PbsReservation`.
    /// It is not ended then. As `HH:MM:SS` or seconds. Defaults to 7 days.
    pub assumed_walltime: Option<Scalar>,
    /// Shares and limits of single users.
    pub users: BTreeMap<String, Allowance>,
    /// Shares and limits of single groups.
    pub groups: BTreeMap<String, Allowance>,
    /// Shares and limits of single accounts.
    pub accounts: BTreeMap<String, Allowance>,
    /// The Node label that names a node's network switch. If set, a job's nodes are taken from as
    /// few switches as possible.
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
    /// Fair share, in percent of the cluster's use. Those without one divide the rest equally.
    /// Groups and accounts count only once one of them has a share.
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
