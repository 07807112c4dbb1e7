//! What the dashboard and the metrics show, copied out of the state so that others can format it.
//!
//! Nothing that is kept here is stored, and no decision depends on it.

#[cfg(test)]
mod generated;
mod jobs;
mod nodes;
mod tallies;
#[cfg(test)]
mod tests;

use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};

use pbs_dashboard::{Address, Content, NodeMap, NodeSummary, QueueSummary, Snapshot, Totals};
use pbs_protocol::Answer;
use pbs_syntax::{NodeName, RunId};
pub use tallies::Tallies;

use super::{Caller, State, access::Rights};

/// The cluster's totals are kept for an hour.
const SAMPLE_INTERVAL: Duration = Duration::from_secs(15);
const SAMPLES: usize = 240;

#[derive(Default)]
pub struct Overview {
    readings: HashMap<NodeName, nodes::Recent>,
    totals: VecDeque<Totals>,
    sampled_at: Duration,
    tallies: Tallies,
    /// When each run was sent to its nodes, until its script runs.
    launching: HashMap<RunId, Duration>,
}

/// What the metrics are made of. It names no user and no job.
pub struct Census {
    pub is_scheduling: bool,
    /// Seconds since the oldest start was decided that the API server has yet to store.
    pub unstored_for: u64,
    pub nodes: Vec<NodeSummary>,
    pub queues: Vec<QueueSummary>,
    pub tallies: Tallies,
}

impl State {
    /// Notes how long a [`State::step`] took.
    pub fn stepped(&mut self, took: Duration) {
        self.overview.tallies.steps.observe(took.as_secs_f64());
        if self.instant < self.overview.sampled_at + SAMPLE_INTERVAL {
            return;
        }
        let totals = self.totals(&self.node_summaries());
        let overview = &mut self.overview;
        overview.sampled_at = self.instant;
        push_within(SAMPLES, &mut overview.totals, totals);
        overview.readings.retain(|_, recent| recent.is_fresh(self.instant));
        overview.launching.retain(|run, _| self.jobs.contains_key(&run.job));
    }

    pub fn census(&self) -> Census {
        let unfinished = self.jobs.values().filter(|job| job.ending.is_none());
        let unstored =
            unfinished.flat_map(|job| job.runs.values()).filter(|run| run.peers.is_none());
        Census {
            is_scheduling: self.settings.scheduling,
            unstored_for: unstored.map(|run| self.age(run.status.started_at)).max().unwrap_or(0),
            nodes: self.node_summaries(),
            queues: self.queue_summaries(),
            tallies: self.overview.tallies.clone(),
        }
    }

    /// A caller who is not let in gets no page at all. Any other refusal is shown on one.
    pub fn snapshot(&self, caller: &Caller, address: Answer<Address>) -> Answer<Snapshot> {
        let rights = self.authorise(caller)?;
        Ok(Snapshot {
            now: self.now,
            viewer: rights.name(),
            is_scheduling: self.settings.scheduling,
            content: address.and_then(|address| self.content(caller, &rights, address)),
        })
    }

    fn content(&self, caller: &Caller, rights: &Rights, address: Address) -> Answer<Content> {
        Ok(match address {
            Address::Nodes { measure, filter } => {
                let mut nodes = self.node_summaries();
                let totals = self.overview.totals.iter().copied().chain([self.totals(&nodes)]);
                let word = filter.to_lowercase();
                nodes.retain(|node| self.node_answers_to(&node.name, &word));
                Content::Nodes(NodeMap { measure, filter, nodes, totals: totals.collect() })
            }
            Address::Node(name) => Content::Node(Box::new(self.node_detail(rights, &name)?)),
            Address::Queues => Content::Queues(self.queue_summaries()),
            Address::Jobs { search, standing, page } => {
                Content::Jobs(self.job_list(caller, rights, search, standing, page))
            }
            Address::Job(id) => Content::Job(Box::new(self.job_page(caller, id)?)),
            Address::Timeline { search, span } => {
                Content::Timeline(self.timeline(rights, search, span))
            }
        })
    }

    fn totals(&self, nodes: &[NodeSummary]) -> Totals {
        let mut totals = Totals::default();
        for node in nodes {
            totals.nodes += 1;
            totals.nodes_up += u64::from(node.outage.is_none());
            totals.slots += node.slots;
            totals.used += node.used;
        }
        for counts in self.counts.values() {
            totals.running += counts.running;
            totals.waiting += counts.unfinished() - counts.running;
        }
        totals
    }

    /// In seconds.
    fn age(&self, since: jiff::Timestamp) -> u64 {
        self.now.duration_since(since).as_secs().max(0).unsigned_abs()
    }
}

fn push_within<T>(most: usize, past: &mut VecDeque<T>, latest: T) {
    if past.len() == most {
        past.pop_front();
    }
    past.push_back(latest);
}
