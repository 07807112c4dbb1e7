//! Changes to the server, its queues, its nodes and its reservations.

use pbs_crds::{PbsReservationSpec, PbsReservationStatus};
use pbs_syntax::qmgr::{Kind, Setting};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// One change to one object, made whole or not at all. The next command sees it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Configure {
    /// The same on every repetition of the call, so that the change is made once.
    pub token: Uuid,
    pub kind: Kind,
    /// As the caller typed it.
    pub name: String,
    pub change: Change,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Change {
    Create(Vec<Setting>),
    Edit(Vec<Setting>),
    /// Succeeds if there is no such object, since an earlier try may have deleted it.
    Delete,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Configured {
    /// What the caller may not expect, such as that Helm also sets the field.
    pub notices: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ReservationView {
    pub name: String,
    pub spec: PbsReservationSpec,
    pub status: PbsReservationStatus,
}
