//! Limits on how many unfinished jobs a queue, a user, a group or an account may have.

use std::collections::HashMap;

use pbs_syntax::{Allowance, Caps, ErrorCode, Refusal};

use super::{State, job::Job};

/// Everything that a job is counted under.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Party {
    pub queue: String,
    pub user: String,
    pub group: String,
    pub account: Option<String>,
}

/// Unfinished jobs; each array element counts.
#[derive(Default)]
pub struct Tally(HashMap<Party, u64>);

impl Tally {
    pub fn add(&mut self, party: &Party, jobs: u64) {
        if jobs > 0 {
            *self.0.entry(party.clone()).or_default() += jobs;
        }
    }

    pub fn take(&mut self, party: &Party, jobs: u64) {
        match self.0.get_mut(party) {
            Some(count) if *count > jobs => *count -= jobs,
            _ => _ = self.0.remove(party),
        }
    }
}

impl Job {
    pub fn party(&self, queue: &str) -> Party {
        let (user, group) = (self.owner().to_owned(), self.group().to_owned());
        Party { queue: queue.to_owned(), user, group, account: self.options.account.clone() }
    }
}

#[derive(Clone, Copy)]
enum Holder {
    Everyone,
    User,
    Group,
    Account,
}

impl Holder {
    fn name(self, party: &Party) -> Option<&str> {
        match self {
            Self::Everyone => None,
            Self::User => Some(&party.user),
            Self::Group => Some(&party.group),
            Self::Account => party.account.as_deref(),
        }
    }

    fn limit(self, caps: &Caps) -> Option<u32> {
        match self {
            Self::Everyone => caps.max_queuable,
            Self::User => caps.max_user_queuable,
            Self::Group => caps.max_group_queuable,
            Self::Account => None,
        }
    }
}

impl State {
    fn allowance(&self, holder: Holder, party: &Party) -> Option<&Allowance> {
        let policy = &self.settings.policy;
        let named = match holder {
            Holder::Everyone => return None,
            Holder::User => &policy.users,
            Holder::Group => &policy.groups,
            Holder::Account => &policy.accounts,
        };
        named.get(holder.name(party)?)
    }

    /// Whether `party` may have `elements` more jobs. If they are counted already, under
    /// `counted_as`, only the limits that are new to them apply.
    pub(super) fn check_quotas(
        &self,
        party: &Party,
        elements: u64,
        counted_as: Option<&Party>,
    ) -> Result<(), Refusal> {
        let queue = self.queues.get(&party.queue).map(|queue| queue.spec.caps).unwrap_or_default();
        for holder in [Holder::Everyone, Holder::User, Holder::Group, Holder::Account] {
            let own = self.allowance(holder, party).and_then(|allowance| allowance.max_queuable);
            for (in_queue, limit) in
                [(true, holder.limit(&queue)), (false, own.or(holder.limit(&self.settings.caps)))]
            {
                let shares_limit = |other: &Party| {
                    (!in_queue || other.queue == party.queue)
                        && holder.name(other) == holder.name(party)
                };
                let Some(limit) =
                    limit.map(u64::from).filter(|_| !counted_as.is_some_and(shares_limit))
                else {
                    continue;
                };
                let present: u64 = self
                    .tally
                    .0
                    .iter()
                    .filter(|(other, _)| shares_limit(other))
                    .map(|(_, jobs)| jobs)
                    .sum();
                if present + elements > limit {
                    let place = if in_queue {
                        format!("queue {}", party.queue)
                    } else {
                        "the server".to_owned()
                    };
                    return Err(refusal(holder, party, &place, elements, limit));
                }
            }
        }
        Ok(())
    }
}

fn refusal(holder: Holder, party: &Party, place: &str, elements: u64, limit: u64) -> Refusal {
    let name = holder.name(party).unwrap_or_default();
    let (code, kind, whose) = match holder {
        Holder::Everyone => (ErrorCode::TooManyJobs, "jobs in queue", String::new()),
        Holder::User => {
            (ErrorCode::TooManyForUser, "current user's jobs", format!(" of user {name}"))
        }
        Holder::Group => {
            (ErrorCode::TooManyForUser, "the group's jobs", format!(" of group {name}"))
        }
        Holder::Account => {
            (ErrorCode::TooManyForUser, "the account's jobs", format!(" of account {name}"))
        }
    };
    let rule = format!("{place} holds at most {limit}{whose}");
    match elements > limit {
        true => ErrorCode::BadArray.because(format!(
            "the job has {elements} elements and {rule}; split it, or pick another queue"
        )),
        false => code.because(format!(
            "total number of {kind} exceeds the queue limit: {rule}; wait for some to end"
        )),
    }
}
