//! Names for jobs, their runs and nodes.

use std::{fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{ErrorCode, Refusal, digits};

/// The sequence number that every job gets once and that never repeats.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct JobNumber(pub u64);

impl fmt::Display for JobNumber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// What an id refers to: `12`, `12[]` or `12[7]`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Part {
    Job,
    Array,
    Element(u32),
}

/// The name of the server, which ends every id. It is `pbs` unless the site has chosen another.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ServerName(arrayvec::ArrayString<64>);

impl ServerName {
    pub const DEFAULT: &str = "pbs";

    /// The default stands in for a name that is empty or too long.
    pub fn or_default(name: &str) -> Self {
        let read = |name| arrayvec::ArrayString::from(name).ok().filter(|name| !name.is_empty());
        Self(read(name).or_else(|| read(Self::DEFAULT)).unwrap_or_default())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for ServerName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A job id as users see it: `12.pbs`, `12[].pbs` or `12[7].pbs`.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    serde_with::SerializeDisplay,
    serde_with::DeserializeFromStr,
)]
pub struct JobId {
    pub number: JobNumber,
    pub part: Part,
    /// The server's name when the job was submitted. Jobs are found by their numbers alone.
    pub server: ServerName,
}

impl JobId {
    pub fn index(self) -> Option<u32> {
        match self.part {
            Part::Element(index) => Some(index),
            Part::Job | Part::Array => None,
        }
    }

    fn read(text: &str) -> Option<Self> {
        let text = text.split('@').next()?;
        let (local, server) = text.split_once('.').unwrap_or((text, ""));
        let (number, part) = match local.split_once('[') {
            None => (local, Part::Job),
            Some((number, "]")) => (number, Part::Array),
            Some((number, index)) => (number, Part::Element(digits(index.strip_suffix(']')?)?)),
        };
        Some(Self {
            number: JobNumber(digits(number)?),
            part,
            server: ServerName::or_default(server),
        })
    }
}

impl FromStr for JobId {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self, Refusal> {
        Self::read(text).ok_or_else(|| {
            ErrorCode::BadInput.because(format!("illegally formed job identifier: {text}"))
        })
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.part {
            Part::Job => write!(f, "{}.{}", self.number, self.server),
            Part::Array => write!(f, "{}[].{}", self.number, self.server),
            Part::Element(index) => write!(f, "{}[{index}].{}", self.number, self.server),
        }
    }
}

/// One attempt to run a job or an array element. Attempts count up across a whole array.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    serde_with::SerializeDisplay,
    serde_with::DeserializeFromStr,
)]
pub struct RunId {
    /// The UID of the `PbsJob`; its name may be used again for another job.
    pub job: Uuid,
    pub attempt: u32,
}

impl FromStr for RunId {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self, Refusal> {
        let read = |(job, attempt)| {
            Some(Self { job: Uuid::parse_str(job).ok()?, attempt: digits(attempt)? })
        };
        text.split_once('.')
            .and_then(read)
            .ok_or_else(|| ErrorCode::BadInput.because(format!("{text:?} does not name a run")))
    }
}

impl fmt::Display for RunId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.job, self.attempt)
    }
}

/// The name of a Kubernetes Node and of its `PbsNode`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeName(Arc<str>);

impl NodeName {
    /// No Node's name has a colon.
    const OUTSIDE: &str = "outside:";

    /// A submit host outside Kubernetes. It reads like a Node of that name, but never equals one.
    pub fn outside(name: &str) -> Self {
        Self(format!("{}{name}", Self::OUTSIDE).into())
    }

    pub fn is_outside(&self) -> bool {
        self.0.starts_with(Self::OUTSIDE)
    }

    pub fn as_str(&self) -> &str {
        self.0.strip_prefix(Self::OUTSIDE).unwrap_or(&self.0)
    }

    /// Whether `name` is this name in full, or its part before the first dot.
    pub fn answers_to(&self, name: &str) -> bool {
        self.as_str().eq_ignore_ascii_case(name)
            || self
                .as_str()
                .split_once('.')
                .is_some_and(|(short, _)| short.eq_ignore_ascii_case(name))
    }
}

impl From<&str> for NodeName {
    fn from(name: &str) -> Self {
        Self(name.into())
    }
}

impl fmt::Display for NodeName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(f)
    }
}

/// Whether `uid` is root's, a daemon's or `nobody`'s, none of which may run jobs by default.
pub fn is_system_uid(uid: u32) -> bool {
    uid < 1000 || uid == 65_534
}

crate::scalar::text_schema!(JobId);
crate::scalar::text_schema!(NodeName);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_id_prints_in_full() {
        for (text, full) in [
            ("12", "12.pbs"),
            ("12.srv.example.org@other", "12.srv.example.org"),
            ("12[]", "12[].pbs"),
            ("12[7].pbs", "12[7].pbs"),
        ] {
            assert_eq!(text.parse::<JobId>().unwrap().to_string(), full);
        }
        for text in ["", "x12", "12[", "12[a]", "+12", "12x"] {
            assert!(text.parse::<JobId>().is_err(), "{text}");
        }
    }
}
