//! Which jobs a search finds.

use pbs_protocol::Answer;
use pbs_syntax::{ErrorCode, JobId, JobNumber};

/// Every word is tried on every job, in the task that also schedules.
const MOST_WORDS: usize = 8;
const MOST_BYTES: usize = 256;

/// The states by which the list of jobs is divided.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Standing {
    Running,
    Waiting,
    Succeeded,
    Failed,
    Cancelled,
}

impl Standing {
    pub const ALL: [Self; 5] =
        [Self::Running, Self::Waiting, Self::Succeeded, Self::Failed, Self::Cancelled];

    pub(crate) fn key(self) -> &'static str {
        ["running", "waiting", "succeeded", "failed", "cancelled"][self as usize]
    }
}

/// What a search looks at.
pub struct JobFacts<'a> {
    pub number: JobNumber,
    pub name: &'a str,
    pub owner: &'a str,
    pub queue: &'a str,
    pub account: &'a str,
}

pub struct Search {
    pub(crate) text: String,
    terms: Vec<Term>,
}

enum Term {
    User(String),
    Queue(String),
    Account(String),
    /// In lower case, and as a job's number if it can be read as an id.
    Word(String, Option<JobNumber>),
}

impl Search {
    pub(crate) fn parse(text: &str) -> Answer<Self> {
        if text.len() > MOST_BYTES || text.split_whitespace().count() > MOST_WORDS {
            let limit = format!("a search may have {MOST_WORDS} words and {MOST_BYTES} bytes");
            return Err(ErrorCode::BadInput.because(limit));
        }
        let term = |word: &str| match word.split_once(':') {
            Some(("user", name)) => Term::User(name.to_owned()),
            Some(("queue", name)) => Term::Queue(pbs_crds::PbsQueue::object_name(name)),
            Some(("account", name)) => Term::Account(name.to_owned()),
            _ => Term::Word(word.to_lowercase(), word.parse().ok().map(|id: JobId| id.number)),
        };
        Ok(Self { text: text.to_owned(), terms: text.split_whitespace().map(term).collect() })
    }

    pub fn finds(&self, job: &JobFacts) -> bool {
        self.terms.iter().all(|term| match term {
            Term::User(name) => job.owner == name,
            Term::Queue(name) => job.queue == name,
            Term::Account(name) => job.account == name,
            Term::Word(word, number) => {
                *number == Some(job.number)
                    || [job.name, job.owner, job.queue, job.account]
                        .iter()
                        .any(|field| has_word(field, word))
            }
        })
    }
}

fn has_word(field: &str, word: &str) -> bool {
    // Most fields need no copy.
    if field.bytes().all(|byte| byte.is_ascii() && !byte.is_ascii_uppercase()) {
        field.contains(word)
    } else {
        field.to_lowercase().contains(word)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_word_must_match_somewhere() {
        let job = JobFacts {
            number: JobNumber(42),
            name: "Écoulement-300K",
            owner: "alice",
            queue: "short-cpu",
            account: "physics",
        };
        for (text, is_found) in [
            ("", true),
            ("42[].pbs", true),
            ("4", false),
            ("éCOUL\t300k ali", true),
            ("300k bob", false),
            ("user:alice queue:Short_CPU account:physics", true),
            ("user:ali", false),
        ] {
            assert_eq!(Search::parse(text).unwrap().finds(&job), is_found, "{text}");
        }
    }
}
