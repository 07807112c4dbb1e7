//! Conditions in the form that `kubectl wait`, Flux and Helm read.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    /// `Ready`, `Reconciling` (in progress) or `Stalled` (failed).
    #[serde(rename = "type")]
    pub kind: String,
    /// `True` or `False`.
    pub status: String,
    /// The cause, in one word.
    pub reason: String,
    /// The cause, in plain words.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// When `status` last changed.
    pub last_transition_time: Timestamp,
}

impl Condition {
    pub fn new(kind: &str, holds: bool, reason: &str, message: &str, since: Timestamp) -> Self {
        Self {
            kind: kind.to_owned(),
            status: if holds { "True" } else { "False" }.to_owned(),
            reason: reason.to_owned(),
            message: message.to_owned(),
            last_transition_time: since,
        }
    }

    /// Keeps the time of an `earlier` condition that says the same, so that nothing is rewritten.
    pub fn continuing(mut self, earlier: &[Self]) -> Self {
        if let Some(same) =
            earlier.iter().find(|old| old.kind == self.kind && old.status == self.status)
        {
            self.last_transition_time = same.last_transition_time;
        }
        self
    }
}
