//! Decides which jobs start where. Pure: no Kubernetes, no async, no clock.
//!
//! Jobs are taken in the order given. One that does not fit is passed over, so it blocks nobody.

mod explain;
mod node;
mod placement;

use std::collections::{BTreeMap, BTreeSet};

pub use explain::{WaitReason, explain};
use node::Node;
use pbs_syntax::{NodeName, Request, Slice};

/// Everything that decides whether a job can start.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Cluster {
    pub scheduling: bool,
    pub nodes: BTreeMap<NodeName, Node>,
    pub queues: BTreeMap<String, Queue>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Queue {
    pub started: bool,
    pub max_running: Option<u64>,
    pub running: u64,
}

/// A job, or the elements of an array, ready to start.
#[derive(Debug, Clone, Copy)]
pub struct Candidate<'a> {
    pub queue: &'a str,
    pub request: &'a Request,
    /// How many copies may start now: 1 for a job, and for an array what its `%limit` leaves.
    pub copies: u64,
}

impl Cluster {
    pub fn book(&mut self, slice: &Slice) {
        self.nodes.entry(slice.node.clone()).or_default().book(slice);
    }

    pub fn release(&mut self, slice: &Slice) {
        if let Some(node) = self.nodes.get_mut(&slice.node) {
            node.release(slice);
        }
    }

    /// The cluster as if batch held all that it could of every shared node. A plan for it shows
    /// what is worth claiming.
    pub fn stretched(&self) -> Self {
        let nodes = self
            .nodes
            .iter()
            .map(|(name, node)| (name.clone(), node.clone().stretched()))
            .collect();
        Self { scheduling: self.scheduling, nodes, queues: self.queues.clone() }
    }

    fn free_cores(&self) -> u64 {
        self.nodes.values().filter(|node| node.available).map(Node::free_cores).sum()
    }

    /// What keeps a candidate from starting, whatever the nodes have free.
    fn policy_against(&self, candidate: &Candidate) -> Option<WaitReason> {
        let queue = || candidate.queue.to_owned();
        match self.queues.get(candidate.queue) {
            _ if !self.scheduling => Some(WaitReason::SchedulingOff),
            None => Some(WaitReason::QueueMissing { queue: queue() }),
            Some(Queue { started: false, .. }) => Some(WaitReason::QueueStopped { queue: queue() }),
            Some(&Queue { max_running: Some(limit), running, .. }) if running >= limit => {
                Some(WaitReason::QueueLimit { queue: queue(), limit })
            }
            Some(_) => (candidate.copies == 0).then_some(WaitReason::ArrayLimit),
        }
    }
}

/// Returns what starts now, with its share of each node, and books it in `cluster`.
pub fn plan<'a, Key: Clone>(
    cluster: &mut Cluster,
    candidates: impl IntoIterator<Item = (Key, Candidate<'a>)>,
) -> Vec<(Key, Vec<Slice>)> {
    let mut starts = Vec::new();
    let mut free_cores = if cluster.scheduling { cluster.free_cores() } else { 0 };
    // Room only shrinks during a cycle, so a request that failed once is not tried again.
    let mut misfits = BTreeSet::new();
    for (key, mut candidate) in candidates {
        if free_cores == 0 {
            break;
        }
        while candidate.request.cores() <= free_cores
            && !misfits.contains(candidate.request)
            && cluster.policy_against(&candidate).is_none()
        {
            let available = cluster.nodes.iter().filter(|(_, node)| node.available);
            let Some(slices) = placement::place(available, candidate.request) else {
                misfits.insert(candidate.request);
                break;
            };
            for slice in &slices {
                cluster.book(slice);
                free_cores -= slice.cores.len();
            }
            if let Some(queue) = cluster.queues.get_mut(candidate.queue) {
                queue.running += 1;
            }
            candidate.copies -= 1;
            starts.push((key.clone(), slices));
        }
    }
    starts
}
