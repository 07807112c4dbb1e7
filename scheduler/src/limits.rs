//! Limits on running jobs and on their cores, and what counts against them.

use std::{collections::BTreeMap, fmt, sync::Arc};

use pbs_syntax::{Allowance, Caps};

use crate::{Owner, Queue, Scheduler};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Who {
    Everyone,
    User(Arc<str>),
    Group(Arc<str>),
    Account(Arc<str>),
}

/// The runs that a limit counts.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Scope {
    pub who: Who,
    /// `None` for all queues together.
    pub queue: Option<Arc<str>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unit {
    Jobs,
    Cores,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Limit {
    pub scope: Scope,
    pub unit: Unit,
    pub most: u32,
}

impl Unit {
    /// What one run with this many cores counts as.
    pub(crate) fn count(self, cores: i64) -> i64 {
        if self == Self::Jobs { 1 } else { cores }
    }
}

impl Owner {
    fn scopes(&self) -> impl Iterator<Item = Scope> {
        let whos = [Who::Everyone, Who::User(self.user.clone()), Who::Group(self.group.clone())];
        let in_queue = whos.clone().map(|who| Scope { who, queue: Some(self.queue.clone()) });
        let whos = whos.into_iter().chain(self.account.clone().map(Who::Account));
        in_queue.into_iter().chain(whos.map(|who| Scope { who, queue: None }))
    }
}

/// Runs and their cores. A suspended run still counts, so that resuming it breaks no limit.
#[derive(Default)]
pub(crate) struct Loads(BTreeMap<Scope, (i64, i64)>);

impl Loads {
    pub fn add(&mut self, owner: &Owner, jobs: i64, cores: i64) {
        for scope in owner.scopes() {
            let load = self.0.entry(scope.clone()).or_default();
            *load = (load.0 + jobs, load.1 + cores);
            if *load == (0, 0) {
                self.0.remove(&scope);
            }
        }
    }

    pub fn against(&self, limit: &Limit) -> i64 {
        let (jobs, cores) = self.0.get(&limit.scope).copied().unwrap_or_default();
        if limit.unit == Unit::Jobs { jobs } else { cores }
    }
}

impl Scheduler {
    pub(crate) fn limits_on(&self, owner: &Owner, queue: &Queue) -> Vec<Limit> {
        let settings = &self.settings;
        let general = |caps: &Caps, who: &Who| match who {
            Who::Everyone => [caps.max_running, caps.max_cores],
            Who::User(_) => [caps.max_user_run, caps.max_user_cores],
            Who::Group(_) => [caps.max_group_run, caps.max_group_cores],
            Who::Account(_) => [None, None],
        };
        let own = |who: &Who| match who {
            Who::Everyone => None,
            Who::User(name) => settings.users.get(&**name),
            Who::Group(name) => settings.groups.get(&**name),
            Who::Account(name) => settings.accounts.get(&**name),
        };
        let mut limits = Vec::new();
        for scope in owner.scopes() {
            let caps = if scope.queue.is_some() { &queue.caps } else { &settings.caps };
            let [mut jobs, mut cores] = general(caps, &scope.who);
            if let Some(Allowance { max_running, max_cores, .. }) =
                own(&scope.who).filter(|_| scope.queue.is_none())
            {
                (jobs, cores) = (max_running.or(jobs), max_cores.or(cores));
            }
            for (unit, most) in [(Unit::Jobs, jobs), (Unit::Cores, cores)] {
                limits.extend(most.map(|most| Limit { scope: scope.clone(), unit, most }));
            }
        }
        limits
    }
}

/// What is left under each limit during a pass.
#[derive(Default)]
pub(crate) struct Budget {
    positions: BTreeMap<Limit, usize>,
    headrooms: Vec<(Unit, i64)>,
}

impl Budget {
    /// Returns the positions by which the other methods know these limits.
    pub fn track(&mut self, limits: Vec<Limit>, loads: &Loads) -> Vec<usize> {
        let track = |limit| {
            *self.positions.entry(limit).or_insert_with_key(|limit: &Limit| {
                let left = i64::from(limit.most) - loads.against(limit);
                self.headrooms.push((limit.unit, left));
                self.headrooms.len() - 1
            })
        };
        limits.into_iter().map(track).collect()
    }

    pub fn allows(&self, limits: &[usize], cores: i64) -> bool {
        let mut headrooms = limits.iter().map(|&limit| self.headrooms[limit]);
        headrooms.all(|(unit, left)| unit.count(cores) <= left)
    }

    pub fn spend(&mut self, limits: &[usize], cores: i64) {
        for &limit in limits {
            let (unit, left) = &mut self.headrooms[limit];
            *left -= unit.count(cores);
        }
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.scope.queue {
            Some(queue) => write!(f, "queue {queue}")?,
            None => write!(f, "the server")?,
        }
        match self.unit {
            Unit::Jobs => write!(f, " runs at most {} jobs", self.most)?,
            Unit::Cores => write!(f, " uses at most {} cores", self.most)?,
        }
        match &self.scope.who {
            Who::Everyone => write!(f, " at once"),
            Who::User(name) => write!(f, " at once for user {name}"),
            Who::Group(name) => write!(f, " at once for group {name}"),
            Who::Account(name) => write!(f, " at once for account {name}"),
        }
    }
}
