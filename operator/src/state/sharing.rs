//! How much of each shared node is batch's: what ballast holds, what pods have, and what is left.
//!
//! Jobs start only within ballast that is running. A pod that waits for room has a claim on one
//! node, which comes before any job that has not started.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use jiff::{SignedDuration, Timestamp};
use pbs_scheduler::{Amount, Share};
use pbs_syntax::{IndexSet, NodeName, RunId};

use super::{
    State,
    ballast::Block,
    nodes::NodeEntry,
    pods::{Place, PodFacts, Requests, could_run_on},
};

/// A pod that leaves room unused for this long is kept off the node by something else.
const CLAIM_PATIENCE: SignedDuration = SignedDuration::from_secs(30);

#[derive(Default)]
pub struct Sharing {
    /// False where there are no kubelets, and so no pods to share with.
    pub is_possible: bool,
    /// By `namespace/name`.
    pods: HashMap<String, PodFacts>,
    pub waiting: BTreeMap<String, Claim>,
}

#[derive(Default)]
pub struct Claim {
    node: Option<NodeName>,
    room_since: Option<Timestamp>,
    declined: BTreeSet<NodeName>,
}

/// One node's part in all this.
#[derive(Default)]
pub struct Tenancy {
    /// Requests of the pods there, other than ballast that is meant to stay.
    pub pods: Requests,
    /// Requests of the waiting pods that have a claim on it.
    pub claimed: Requests,
    /// By pod name.
    pub blocks: BTreeMap<String, Block>,
    /// No ballast is made before this, after Kubernetes has turned some down.
    pub retry_at: Option<Timestamp>,
}

impl NodeEntry {
    pub fn millicpus_per_slot(&self) -> u64 {
        let threads =
            self.facts.iter().flat_map(|facts| &facts.cores).map(IndexSet::len).max().unwrap_or(1);
        1000 * if self.has_thread_slots() { 1 } else { threads }
    }

    pub fn as_requests(&self, amount: Amount) -> Requests {
        Requests { millicpus: amount.cores * self.millicpus_per_slot(), bytes: amount.memory }
    }

    pub fn as_amount(&self, requests: Requests) -> Amount {
        Amount { cores: requests.millicpus / self.millicpus_per_slot(), memory: requests.bytes }
    }

    pub fn allocatable(&self) -> Requests {
        self.machine.as_ref().map(|machine| machine.allocatable).unwrap_or_default()
    }

    /// What batch could have, if it took all that pods have not requested or claimed.
    pub fn reachable(&self) -> Requests {
        self.allocatable().less(self.tenancy.pods + self.tenancy.claimed)
    }

    pub fn ballast(&self) -> Requests {
        self.tenancy.blocks.values().map(|block| block.requests).sum()
    }

    pub fn running_blocks(&self) -> impl Iterator<Item = &Block> {
        self.tenancy.blocks.values().filter(|block| block.is_running)
    }

    /// Under the static CPU manager, the slots that the kubelet has granted to these blocks.
    pub fn granted<'a>(&self, blocks: impl Iterator<Item = &'a Block>) -> Option<IndexSet> {
        let grants = self.host_report.grants.as_ref()?;
        let cpus: IndexSet = blocks
            .filter_map(|block| grants.get(block.uid.as_ref()?))
            .flat_map(IndexSet::iter)
            .collect();
        let cores = (0..).zip(self.facts.iter().flat_map(|facts| &facts.cores));
        let whole = cores
            .filter(|(_, threads)| threads.intersection(&cpus) == **threads)
            .map(|(core, _)| core);
        Some(if self.has_thread_slots() { cpus.clone() } else { whole.collect() })
    }

    fn share(&self) -> Share {
        let held = self.running_blocks().map(|block| block.requests).sum();
        let reachable = self.reachable();
        // Ballast comes in blocks, so one is free for a waiting pod only if no new job moves into it.
        let must_shrink =
            self.tenancy.claimed != Requests::default() && !reachable.covers(self.ballast());
        let unless_shrinking =
            |requests| if must_shrink { Amount::default() } else { self.as_amount(requests) };
        Share {
            held: unless_shrinking(held),
            only: self.granted(self.running_blocks()),
            reachable: unless_shrinking(reachable.max(held)),
            pods: Amount {
                cores: (self.tenancy.pods + self.tenancy.claimed)
                    .millicpus
                    .div_ceil(self.millicpus_per_slot()),
                memory: (self.tenancy.pods + self.tenancy.claimed).bytes,
            },
        }
    }
}

impl State {
    pub fn set_pod(&mut self, key: String, pod: Option<PodFacts>) {
        let name = key.strip_prefix(&self.namespace).and_then(|rest| rest.strip_prefix('/'));
        let pod = pod
            .map(|pod| PodFacts { ballast_for: pod.ballast_for.filter(|_| name.is_some()), ..pod });
        if self.sharing.pods.get(&key) == pod.as_ref() {
            return;
        }
        let old = self.sharing.pods.remove(&key);
        if let Some(old) = &old {
            self.count_pod(old, Requests::less);
        }
        if let Some(pod) = &pod {
            self.count_pod(pod, |sum, requests| sum + requests);
        }
        if let Some((name, node)) =
            name.zip(pod.as_ref().or(old.as_ref()).and_then(|pod| pod.ballast_for.clone()))
        {
            self.ballast_changed(&node, name, pod.as_ref());
        }
        match &pod {
            Some(PodFacts {
                place: Place::WaitsForRoom(_),
                ballast_for: None,
                is_leaving: false,
                ..
            }) => _ = self.sharing.waiting.entry(key.clone()).or_default(),
            _ => _ = self.sharing.waiting.remove(&key),
        }
        self.sharing.pods.extend(pod.map(|pod| (key, pod)));
        self.should_schedule = true;
    }

    fn count_pod(&mut self, pod: &PodFacts, change: fn(Requests, Requests) -> Requests) {
        if let (Place::On(node), None) = (&pod.place, &pod.ballast_for) {
            let tenancy = &mut self.nodes.entry(node.clone()).or_default().tenancy;
            tenancy.pods = change(tenancy.pods, pod.requests);
        }
    }

    /// Tells the scheduler how much of each shared node it may use.
    pub(super) fn update_shares(&mut self) {
        for (name, node) in self.nodes.iter_mut().filter(|(_, node)| node.is_shared) {
            let share = node.share();
            let ballast: u64 = node.running_blocks().map(|block| block.requests.bytes).sum();
            // Jobs keep what they were given even if their ballast is deleted.
            let booked = self.scheduler.node(name).map_or(0, |books| books.used().memory);
            if ballast > 0 {
                node.limit_memory(ballast.max(booked));
            }
            self.scheduler.update_node(name, |books| books.share = Some(share));
        }
    }

    /// Gives each waiting pod a claim on the node where room for it is nearest.
    pub(super) fn settle_claims(&mut self) {
        self.nodes.values_mut().for_each(|node| node.tenancy.claimed = Requests::default());
        let mut waiting = std::mem::take(&mut self.sharing.waiting);
        for (key, claim) in &mut waiting {
            let Some(PodFacts { place: Place::WaitsForRoom(spec), requests, .. }) =
                self.sharing.pods.get(key)
            else {
                continue;
            };
            let candidates = self.nodes.iter().filter(|(name, node)| {
                let is_allowed =
                    node.machine.as_ref().is_some_and(|machine| could_run_on(spec, name, machine));
                node.is_shared
                    && is_allowed
                    && !claim.declined.contains(name)
                    && node.reachable().less(self.floor_of(name, node)).covers(*requests)
            });
            let distance = |(name, node): &(&NodeName, &NodeEntry)| {
                let room = node.reachable().less(*requests);
                let (all, lasting) = (
                    self.held_on(node, |_| true),
                    self.held_on(node, |run| !self.is_scavenger(run)),
                );
                (!room.covers(all), !room.covers(lasting), claim.node.as_ref() != Some(name))
            };
            claim.node = candidates.min_by_key(distance).map(|(name, _)| name.clone());

            let requests = *requests;
            let Some((name, node)) =
                claim.node.as_ref().and_then(|name| Some((name, self.nodes.get_mut(name)?)))
            else {
                continue;
            };
            node.tenancy.claimed = node.tenancy.claimed + requests;
            claim.room_since = node
                .reachable()
                .covers(node.ballast())
                .then(|| claim.room_since.unwrap_or(self.now));
            if claim.room_since.take_if(|since| self.now > *since + CLAIM_PATIENCE).is_some() {
                claim.declined.insert(name.clone());
            }
            self.evict_scavengers(name, key);
        }
        self.sharing.waiting = waiting;
    }

    fn held_on(&self, node: &NodeEntry, counts: impl Fn(RunId) -> bool) -> Requests {
        node.holds
            .iter()
            .filter(|(run, _)| counts(**run))
            .map(|(_, slice)| node.as_requests(Amount::of(slice)))
            .sum()
    }

    fn is_scavenger(&self, run: RunId) -> bool {
        let queue = self.jobs.get(&run.job).and_then(|job| self.queues.get(job.queue.as_ref()?));
        queue.is_some_and(|queue| queue.spec.scavenger)
    }

    /// Requeues as few of the youngest scavengers as make room for the claims, if any number does.
    fn evict_scavengers(&mut self, name: &NodeName, pod: &str) {
        let Some(node) = self.nodes.get(name) else { return };
        let room = node.reachable();
        if !room.covers(self.held_on(node, |run| !self.is_scavenger(run))) {
            return;
        }
        let run_of = |id: &RunId| self.run(*id);
        let mut staying: Vec<_> = node
            .holds
            .keys()
            .filter(|id| run_of(id).is_some_and(|run| run.reason_to_stop().is_none()))
            .copied()
            .collect();
        staying.sort_by_key(|id| {
            (self.is_scavenger(*id), run_of(id).map(|run| run.status.started_at))
        });
        let mut victims = Vec::new();
        while !room.covers(self.held_on(node, |run| staying.contains(&run))) {
            victims.extend(staying.pop());
        }
        victims
            .into_iter()
            .for_each(|run| self.preempt(run, format!("the pod {pod} needs its room on {name}")));
    }
}
