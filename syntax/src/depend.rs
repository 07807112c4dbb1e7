//! Dependencies: `afterok:12:13,afterany:prepare`.

use std::fmt;

use crate::{ErrorCode, JobId, Refusal};

/// What a job must have done for a dependency to be met.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Trigger {
    Submitted,
    Started,
    Succeeded,
    Failed,
    Ended,
}

/// The other job of a dependency.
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

/// How many elements of an array must have met a trigger.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Quorum {
    All,
    AtLeast(u64),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Relation {
    /// This job waits for the other.
    After,
    /// This job must start before the other meets the trigger, or never.
    Until,
    /// This job's meeting the trigger counts towards the other's `on:N`.
    Releases,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Dependency {
    pub relation: Relation,
    pub trigger: Trigger,
    pub parent: Parent,
    /// Set by the types that end in `array`.
    pub quorum: Option<Quorum>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Dependencies {
    pub list: Vec<Dependency>,
    /// `on:N`: how many other jobs must release this one.
    pub releases_needed: u32,
}

impl Dependencies {
    pub(crate) fn parse(text: &str) -> Result<Self, Refusal> {
        let mut all = Self::default();
        for clause in text.split(',').map(str::trim) {
            all.read_clause(clause)
                .map_err(|fix| ErrorCode::BadDependency.because(format!("depend={text}: {fix}")))?;
        }
        Ok(all)
    }

    fn read_clause(&mut self, clause: &str) -> Result<(), String> {
        let (written, operands) = clause.split_once(':').unwrap_or((clause, ""));
        let kind = written.to_ascii_lowercase();
        if matches!(kind.as_str(), "on" | "synccount") {
            let count = crate::digits::<u32>(operands).filter(|count| *count > 0);
            let count =
                count.ok_or_else(|| format!("{operands:?} is not a count; write {kind}:2"))?;
            self.releases_needed = self.releases_needed.saturating_add(count);
            return Ok(());
        }
        let meanings = meanings(&kind).ok_or_else(|| {
            format!("{written:?} is not a type of dependency; use one such as after, afterok, afternotok or afterany")
        })?;
        for operand in operands.split(':') {
            let (job, quorum) = match kind.ends_with("array") {
                true => with_quorum(operand),
                false => (operand, None),
            };
            let is_name = |c: char| c.is_ascii_alphanumeric() || "-.".contains(c);
            let parent = match job.parse() {
                Ok(id) => Parent::Id(id),
                Err(_) if !job.is_empty() && job.chars().all(is_name) => {
                    Parent::Name(job.to_owned())
                }
                Err(_) => return Err(format!("{operand:?} is not a job; write {kind}:12")),
            };
            self.list.extend(meanings.iter().map(|&(relation, trigger)| Dependency {
                relation,
                trigger,
                parent: parent.clone(),
                quorum,
            }));
        }
        Ok(())
    }
}

fn meanings(kind: &str) -> Option<Vec<(Relation, Trigger)>> {
    if kind == "syncwith" {
        // As in Torque, the set waits until it is whole, and then its members start one after another.
        return Some(vec![
            (Relation::Releases, Trigger::Submitted),
            (Relation::After, Trigger::Started),
        ]);
    }
    let (kind, is_array) = kind.strip_suffix("array").map_or((kind, false), |kind| (kind, true));
    let (relation, event) = match kind.strip_prefix("after") {
        Some(event) => (Relation::After, event),
        None if is_array => (Relation::Until, kind.strip_prefix("before")?),
        None => (Relation::Releases, kind.strip_prefix("before")?),
    };
    let trigger = match (event, is_array) {
        ("", false) | ("start", true) => Trigger::Started,
        ("ok", _) => Trigger::Succeeded,
        ("notok", _) => Trigger::Failed,
        ("any", _) => Trigger::Ended,
        _ => return None,
    };
    Some(vec![(relation, trigger)])
}

/// Takes the count off `12[][5]`, `12[].pbs[5]` or `sweep[5]`.
fn with_quorum(operand: &str) -> (&str, Option<Quorum>) {
    let counted = operand.strip_suffix(']').and_then(|rest| rest.rsplit_once('['));
    let counted = counted
        .filter(|(job, _)| job.contains("[]") || job.parse::<JobId>().is_err())
        .and_then(|(job, count)| Some((job, Quorum::AtLeast(crate::digits(count)?))));
    let (job, quorum) = counted.unwrap_or((operand, Quorum::All));
    (job, Some(quorum))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_type_of_torque_is_read() {
        let text = "on:2,beforeok:7,syncwith:8,afterokarray:9[].pbs[3]:sweep[4],beforeanyarray:9[],after:9[1]";
        let all = Dependencies::parse(text).unwrap();
        let describe = |Dependency { relation, trigger, parent, quorum }: &Dependency| {
            format!("{relation:?} {trigger:?} {parent} {quorum:?}")
        };
        assert_eq!(all.releases_needed, 2);
        assert_eq!(
            all.list.iter().map(describe).collect::<Vec<_>>(),
            [
                "Releases Succeeded 7.pbs None",
                "Releases Submitted 8.pbs None",
                "After Started 8.pbs None",
                "After Succeeded 9[].pbs Some(AtLeast(3))",
                "After Succeeded sweep Some(AtLeast(4))",
                "Until Ended 9[].pbs Some(All)",
                "After Started 9[1].pbs None",
            ]
        );
        for text in ["on:0", "on", "afterstart:1", "afterarray:1[]", "afterok:1[][2]", "afterok:"] {
            assert!(Dependencies::parse(text).is_err(), "{text}");
        }
    }
}
