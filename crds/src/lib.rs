//! The custom resources of kube-pbs. Their doc comments are the text of `kubectl explain`.
//!
//! `cargo xtask generate` writes their definitions to the YAML files beside this crate.

// Clippy takes the arguments of two `printcolumn`s for one attribute written twice.
#![allow(clippy::duplicated_attributes)]

pub mod attributes;
mod condition;
mod definitions;
mod job;
mod job_status;
mod node;
mod queue;
#[cfg(test)]
mod reference;
mod reservation;
mod server;
mod session;
mod template;

pub use condition::Condition;
pub use definitions::{definitions, to_yaml};
pub use job::{EarlyStart, PbsJob, PbsJobSpec, Submission};
pub use job_status::{
    Amendments, ArrayStatus, ElementFailure, PbsJobStatus, Phase, Placement, Reason, RunStatus,
    Suspension,
};
pub use node::{IsolationKind, NodeFacts, PbsNode, PbsNodeSpec, PbsNodeStatus};
pub use queue::{JobCounts, JobType, PbsQueue, PbsQueueSpec, PbsQueueStatus, QueueType};
pub use reservation::{PbsReservation, PbsReservationSpec, PbsReservationStatus, Recurrence};
pub use server::{Dialect, MailSettings, PbsServer, PbsServerSpec, PbsServerStatus};
pub use session::{PbsSession, PbsSessionSpec, Role};
pub use template::{Gpu, HealthChecks, Mode, NodeTemplate, SlotKind};

fn yes() -> bool {
    true
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
