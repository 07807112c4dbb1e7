//! Ballast: idle pods that request what the jobs hold, so that kube-scheduler gives it to no other.
//!
//! They also make `kubectl drain` wait, since a disruption budget forbids evicting them. For that
//! alone, a dedicated node has one that requests nothing.

use jiff::{SignedDuration, Timestamp};
use pbs_scheduler::Amount;
use pbs_syntax::{NodeName, Size};

use super::{
    Effect, State,
    nodes::NodeEntry,
    pods::{Place, PodFacts, Requests},
};

/// How long ballast that no job needs is kept for the next one.
const LINGER: SignedDuration = SignedDuration::from_secs(10);
const RETRY: SignedDuration = SignedDuration::from_secs(3);
/// A node is claimed in about this many blocks, and given back by the block.
const BLOCKS_PER_NODE: u64 = 8;
/// It is also the pod's limit, within which its process must start.
const LEAST_MEMORY: u64 = 32 << 20;

pub struct Block {
    pub requests: Requests,
    /// `None` until the pod has been seen.
    pub uid: Option<String>,
    pub is_running: bool,
    is_unschedulable: bool,
    needed_at: Timestamp,
}

impl NodeEntry {
    pub fn has_ballast_in_motion(&self) -> bool {
        self.tenancy.retry_at.is_some() || self.is_shared && !self.tenancy.blocks.is_empty()
    }
}

impl State {
    /// A block that is leaving or has ended is no longer one, and counts for nobody.
    pub(super) fn ballast_changed(&mut self, node: &NodeName, name: &str, pod: Option<&PodFacts>) {
        let blocks = &mut self.nodes.entry(node.clone()).or_default().tenancy.blocks;
        let needed_at = blocks.remove(name).map_or(self.now, |block| block.needed_at);
        match pod {
            None | Some(PodFacts { is_leaving: true, .. }) => _ = self.released.remove(name),
            // Its creation may have gone through only after the deletion.
            Some(_) if self.released.contains(name) => self.release_block(node, name),
            Some(PodFacts { place: Place::Nowhere, .. }) => self.give_up_block(node, name),
            Some(pod) => {
                let is_unschedulable =
                    matches!(pod.place, Place::WaitsForRoom(_) | Place::Unschedulable);
                let block = Block {
                    requests: pod.requests,
                    uid: Some(pod.uid.clone()),
                    is_running: pod.is_running,
                    is_unschedulable,
                    needed_at,
                };
                blocks.insert(name.to_owned(), block);
            }
        }
        if self.nodes.get(node).is_some_and(|entry| !entry.is_shared) {
            self.update_node(node);
            self.should_schedule = true;
        }
    }

    /// Kubernetes has not taken this block, so another is not tried at once.
    pub fn give_up_block(&mut self, node: &NodeName, name: &str) {
        self.nodes.entry(node.clone()).or_default().tenancy.retry_at = Some(self.now + RETRY);
        self.release_block(node, name);
    }

    fn release_block(&mut self, node: &NodeName, name: &str) {
        self.nodes.entry(node.clone()).or_default().tenancy.blocks.remove(name);
        self.released.insert(name.to_owned());
        self.effects.push(Effect::DeleteBallast(name.to_owned()));
    }

    /// What the node keeps for batch even while no job runs.
    pub(super) fn floor_of(&self, name: &NodeName, node: &NodeEntry) -> Requests {
        let cores = node
            .template
            .as_ref()
            .and_then(|template| template.min_cores)
            .filter(|_| !node.is_offline());
        let floor = cores
            .zip(self.scheduler.node(name))
            .map(|(cores, books)| books.share_of(books.cores().min(cores.into())));
        node.as_requests(floor.unwrap_or_default())
    }

    /// Claims ballast for the jobs that could start with more, and gives back what none needs.
    pub(super) fn balance_ballast(&mut self) {
        for name in self.nodes.keys().cloned().collect::<Vec<_>>() {
            let wanted = self.scheduler.wanted(&name);
            self.nodes
                .entry(name.clone())
                .and_modify(|node| _ = node.tenancy.retry_at.take_if(|at| *at <= self.now));
            match self.nodes.get(&name) {
                Some(node) if node.is_shared => {
                    let wanted = node.as_requests(wanted).max(self.floor_of(&name, node));
                    self.shrink(&name, wanted);
                    self.grow(&name, wanted);
                }
                Some(_) => self.guard_dedicated(&name),
                None => {}
            }
        }
    }

    fn shrink(&mut self, name: &NodeName, wanted: Requests) {
        let (Some(node), Some(books)) = (self.nodes.get(name), self.scheduler.node(name)) else {
            return;
        };
        // Until its agent has spoken, a node may hold runs that the operator does not know of.
        if node.connection.is_none() && node.machine.is_some() && !self.has_heard_from_nodes() {
            return;
        }
        let (in_use, is_in_demand) = (
            node.as_requests(books.used()),
            node.is_offline() || node.tenancy.claimed != Requests::default(),
        );
        let mut left = node.ballast();
        let mut blocks: Vec<_> =
            node.tenancy.blocks.iter().filter(|(_, block)| block.uid.is_some()).collect();
        blocks
            .sort_by_key(|(_, block)| (block.is_running, std::cmp::Reverse(block.requests.bytes)));
        let mut verdicts = Vec::new();
        for (pod, block) in blocks {
            let granted = node.granted([block].into_iter()).unwrap_or_default();
            let has_a_job =
                node.holds.values().any(|slice| !slice.cores.intersection(&granted).is_empty());
            let is_spare = !has_a_job
                && left.less(block.requests).covers(if block.is_unschedulable {
                    in_use
                } else {
                    wanted
                });
            if is_spare {
                left = left.less(block.requests);
            }
            let is_due =
                is_in_demand || block.is_unschedulable || self.now >= block.needed_at + LINGER;
            verdicts.push((pod.clone(), is_spare, is_due, block.is_unschedulable));
        }
        for (pod, is_spare, is_due, is_unschedulable) in verdicts {
            match (is_spare, is_due) {
                (true, true) if is_unschedulable => self.give_up_block(name, &pod),
                (true, true) => self.release_block(name, &pod),
                (true, false) => {}
                (false, _) => {
                    _ = self
                        .nodes
                        .get_mut(name)
                        .and_then(|node| node.tenancy.blocks.get_mut(&pod))
                        .map(|block| block.needed_at = self.now)
                }
            }
        }
    }

    fn grow(&mut self, name: &NodeName, wanted: Requests) {
        let (Some(node), Some(books)) = (self.nodes.get(name), self.scheduler.node(name)) else {
            return;
        };
        let (per_slot, mut have) = (node.millicpus_per_slot(), node.ballast());
        let most = Requests { millicpus: books.cores() * per_slot, bytes: u64::MAX };
        let most = node.reachable().less(node.reachable().less(most)).max(wanted);
        let mut blocks = Vec::new();
        while have.millicpus < wanted.millicpus {
            let cores = books
                .cores()
                .div_ceil(BLOCKS_PER_NODE)
                .min(most.less(have).millicpus / per_slot)
                .max(1);
            let bytes = books.share_of(cores).memory.min(most.less(have).bytes).max(LEAST_MEMORY);
            blocks.push(node.as_requests(Amount { cores, memory: bytes }));
            have = have + Requests { millicpus: cores * per_slot, bytes };
        }
        // Memory beyond the cores' share is a block of its own, which can go back while they stay.
        if let bytes @ 1.. = wanted.less(have).bytes {
            blocks.push(Requests { millicpus: 0, bytes: bytes.max(LEAST_MEMORY) });
        }
        blocks.into_iter().for_each(|requests| self.add_block(name, requests));
    }

    fn guard_dedicated(&mut self, name: &NodeName) {
        let Some(node) = self.nodes.get(name) else { return };
        let is_needed = node.machine.is_some()
            && (!node.holds.is_empty() || node.facts.is_some() && !node.is_offline());
        let is_guard = |block: &Block| block.requests == Requests::default();
        // What it held as a shared node goes only when its jobs of that time have ended, and the
        // guard has taken over.
        let is_guarded =
            !node.holds.values().any(|slice| slice.fenced) && node.running_blocks().any(is_guard);
        let spare = node.tenancy.blocks.iter().filter(|(_, block)| {
            block.uid.is_some() && (!is_needed || is_guarded && !is_guard(block))
        });
        let (spare, has_guard): (Vec<_>, _) = (
            spare.map(|(pod, _)| pod.clone()).collect(),
            node.tenancy.blocks.values().any(is_guard),
        );
        spare.iter().for_each(|pod| self.release_block(name, pod));
        if is_needed && !has_guard {
            self.add_block(name, Requests::default());
        }
    }

    fn add_block(&mut self, node: &NodeName, requests: Requests) {
        let NodeEntry { tenancy, machine, .. } = self.nodes.entry(node.clone()).or_default();
        let Some(node_uid) = machine
            .as_ref()
            .and_then(|machine| machine.uid.clone())
            .filter(|_| tenancy.retry_at.is_none())
        else {
            return;
        };
        self.blocks_made += 1;
        let name = format!("kube-pbs-ballast-{}-{}", self.term, self.blocks_made);
        tenancy.blocks.insert(
            name.clone(),
            Block {
                requests,
                uid: None,
                is_running: false,
                is_unschedulable: false,
                needed_at: self.now,
            },
        );
        self.effects.push(Effect::CreateBallast { name, node: node.clone(), node_uid, requests });
    }

    /// Who holds what of a shared node, as `pbsnodes` shows it: cores, then memory.
    pub(super) fn holdings(&self, name: &NodeName, node: &NodeEntry) -> Option<(String, String)> {
        let (facts, books) =
            (node.facts.as_ref()?, self.scheduler.node(name).filter(|_| node.is_shared)?);
        let whole = Requests {
            millicpus: facts.cores.iter().map(|threads| 1000 * threads.len()).sum(),
            bytes: facts.domains.iter().map(|domain| domain.memory.0).sum(),
        };
        let (jobs, pods) = (node.as_requests(books.used()), node.tenancy.pods);
        let offered =
            node.as_requests(Amount { cores: books.cores(), memory: books.memory().0 }).less(jobs);
        let free = offered.less(offered.less(node.allocatable().less(jobs + pods)));
        let parts = [
            ("jobs", jobs),
            ("pods", pods),
            ("system", whole.less(jobs + pods + free)),
            ("free", free),
        ];
        let list = |show: &dyn Fn(Requests) -> String| {
            parts.map(|(holder, part)| format!("{holder}:{}", show(part))).join(",")
        };
        let slots =
            |part: Requests| (part.millicpus as f64 / node.millicpus_per_slot() as f64).to_string();
        Some((list(&slots), list(&|part| Size(part.bytes).roughly().to_string())))
    }
}
