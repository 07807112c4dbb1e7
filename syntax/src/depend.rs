//! Dependencies: `afterok:12:13,afterany:prepare`.

use std::fmt;

use crate::{ErrorCode, JobId, Refusal};

/// What a parent must have done before its child may start.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Trigger {
    Started,
    Succeeded,
    Failed,
    Ended,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Parent {
    Id(JobId),
    /// The `metadata.name` of a job in the same namespace.
    Name(String),
}

impl fmt::Display for Parent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Id(id) => id.fmt(f),
            Self::Name(name) => name.fmt(f),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Dependency {
    pub trigger: Trigger,
    pub parent: Parent,
}

impl Dependency {
    pub(crate) fn parse_list(text: &str) -> Result<Vec<Self>, Refusal> {
        let bad = |fix: String| ErrorCode::BadDependency.because(format!("depend={text}: {fix}"));
        let mut list = Vec::new();
        for clause in text.split(',').map(str::trim) {
            let (kind, parents) = clause.split_once(':').unwrap_or((clause, ""));
            let trigger = match kind.to_ascii_lowercase().as_str() {
                "after" | "afterstartarray" => Trigger::Started,
                "afterok" | "afterokarray" => Trigger::Succeeded,
                "afternotok" | "afternotokarray" => Trigger::Failed,
                "afterany" | "afteranyarray" => Trigger::Ended,
                _ => {
                    return Err(bad(format!(
                        "{kind:?} is not supported; use after, afterok, afternotok or afterany"
                    )));
                }
            };
            for parent in parents.split(':') {
                let is_name = |c: char| c.is_ascii_alphanumeric() || "-.".contains(c);
                let parent = match parent.parse() {
                    Ok(id) => Parent::Id(id),
                    Err(_) if !parent.is_empty() && parent.chars().all(is_name) => {
                        Parent::Name(parent.to_owned())
                    }
                    Err(_) => {
                        return Err(bad(format!("{parent:?} is not a job; write {kind}:12")));
                    }
                };
                list.push(Self { trigger, parent });
            }
        }
        Ok(list)
    }
}
