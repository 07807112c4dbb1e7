//! Refusals, with the numbers and wording that scripts written for Torque look for.

use serde::{Deserialize, Serialize};

/// The kind of a refusal. Each has Torque's text and exit code.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ErrorCode {
    Usage,
    BadInput,
    BadVariableList,
    BadWorkDir,
    ConflictingOptions,
    UnknownJob,
    UnknownAttribute,
    InvalidRequest,
    Unauthorized,
    IllegalValue,
    BadState,
    UnknownQueue,
    QueueDisabled,
    BadUser,
    UnknownResource,
    OverLimit,
    NoDefaultQueue,
    Unavailable,
    TooManyJobs,
    BadDependency,
    UnknownNode,
    BadArray,
    BadSyntax,
    Unreachable,
    ReadOnly,
    UnknownSignal,
    JobRunning,
    QueueExists,
    QueueBusy,
    NotRerunnable,
    RouteRejected,
    NodeExists,
    NodeUnreachable,
    TooManyForUser,
    TypeDisallowed,
    UnknownReservation,
    /// Not a refusal: the request was carried out, and there is something that the caller should know.
    Notice,
}

impl ErrorCode {
    /// Torque's number, and its text where the server rather than the command refuses.
    fn torque(self) -> (u16, Option<&'static str>) {
        match self {
            Self::Notice => (0, None),
            Self::BadInput => (1, None),
            Self::Usage => (2, None),
            Self::BadVariableList | Self::BadWorkDir => (3, None),
            Self::ConflictingOptions => (4, None),
            Self::Unreachable => (111, None),
            Self::UnknownJob => (15001, Some("Unknown Job Id Error")),
            Self::UnknownAttribute => (15002, Some("Undefined attribute ")),
            Self::InvalidRequest => (15004, Some("Invalid request")),
            Self::Unauthorized => (15007, Some("Unauthorized Request ")),
            Self::IllegalValue | Self::UnknownReservation => {
                (15016, Some("Illegal attribute or resource value for"))
            }
            Self::BadState => (15018, Some("Request invalid for state of job")),
            Self::UnknownQueue => (15020, Some("Unknown queue")),
            Self::QueueDisabled => (15023, Some("Queue is not enabled")),
            Self::BadUser => (15025, Some("Bad UID for job execution")),
            Self::UnknownResource => (15037, Some("Unknown resource type ")),
            Self::OverLimit => (15038, Some("Job exceeds queue resource limits")),
            Self::NoDefaultQueue => (15039, Some("No default queue specified")),
            Self::Unavailable => (15046, Some("Resource temporarily unavailable")),
            Self::TooManyJobs => (15048, Some("Maximum number of jobs already in queue")),
            Self::BadDependency => (15056, Some("Invalid Job Dependency")),
            Self::UnknownNode => (15064, Some("Unknown node ")),
            Self::BadArray => (15083, Some("Bad Job Array Request")),
            Self::ReadOnly => {
                (15003, Some("Cannot set attribute, read only or insufficient permission "))
            }
            Self::UnknownSignal => (15015, Some("Unknown/illegal signal name")),
            Self::JobRunning => (15017, Some("Cannot modify attribute while job running ")),
            Self::QueueExists => (15027, Some("Queue already exists")),
            Self::QueueBusy => (15029, Some("Cannot delete busy queue")),
            Self::NotRerunnable => (15040, Some("job is not rerunnable")),
            Self::RouteRejected => (
                15041,
                Some(
                    "Job rejected by all possible destinations (check syntax, queue resources, ...)",
                ),
            ),
            Self::NodeExists => (15068, Some("Node name already exists")),
            Self::NodeUnreachable => (15072, Some("Server could not connect to MOM")),
            Self::TooManyForUser => {
                (15076, Some("Maximum number of jobs already in queue for user"))
            }
            Self::TypeDisallowed => (15078, Some("Queue does not allow this type of job")),
            Self::BadSyntax => (15131, Some("Command syntax invalid")),
        }
    }

    /// Commands exit with the error's number, of which the shell sees the low byte.
    pub fn exit_code(self) -> u8 {
        self.torque().0 as u8
    }

    /// The server's standard text; `None` for what a command refuses by itself.
    pub fn server_text(self) -> Option<&'static str> {
        self.torque().1
    }

    pub fn because(self, detail: impl Into<String>) -> Refusal {
        Refusal { code: self, detail: crate::abridged(&detail.into()) }
    }
}

/// Why a request is refused. `detail` names the value and the fix.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{detail}")]
pub struct Refusal {
    pub code: ErrorCode,
    pub detail: String,
}

impl Refusal {
    /// Says where the value stood, such as `walltime` or `line 3`.
    pub fn within(self, place: impl std::fmt::Display) -> Self {
        self.code.because(format!("{place}: {}", self.detail))
    }

    /// The refusal as Torque's commands print it: `<text> MSG=<detail>`.
    pub fn torque_text(&self) -> String {
        match self.code.server_text() {
            Some(text) => format!("{text} MSG={}", self.detail),
            None => self.detail.clone(),
        }
    }
}
