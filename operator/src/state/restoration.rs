//! Noticing that the API server's store has been put back to a backup, and going on from there.
//!
//! Shortly after any job changes, the ledger's mark counts up and the nodes are told. A node that
//! remembers a higher mark than a new leader has found knows of work that the store has lost.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use pbs_protocol::{Milestone, Order};
use pbs_syntax::{Cause, ErrorCode, Hold, NodeName, Refusal, Stop};

use super::{Effect, NUMBER_BLOCK, State, nodes};

/// On the `PbsServer`. With the right value it confirms a restore; with any it spares unknown runs.
const ANNOTATION: &str = "kube-pbs.io/restored";
/// Marks are a second apart, and a second more for each this many nodes that must be told.
const NODES_PER_SECOND: i64 = 500;
/// How far the ledger is moved beyond what the nodes that have spoken remember, for those that have not.
const LEAP: Milestone = Milestone { term: 1000, mark: 10_000_000, next_number: 10 * NUMBER_BLOCK };
/// No node's word takes the ledger anywhere near an overflow.
const HIGHEST: u64 = 1 << 48;

#[derive(Default)]
pub struct Restoration {
    opening_mark: u64,
    /// Set once enough nodes have found nothing wrong with this term.
    is_vouched_for: bool,
    ahead: BTreeMap<NodeName, Milestone>,
    /// Whether a job has changed since the last mark.
    pub has_news: bool,
    is_writing: bool,
    next_mark_at: Timestamp,
    has_held_jobs: bool,
}

impl State {
    pub fn open_at(&mut self, mark: u64) {
        self.restoration.opening_mark = mark;
    }

    pub fn node_is_ahead(&mut self, node: NodeName, memory: Milestone) {
        self.restoration.ahead.insert(node, memory);
        self.apply_policy();
    }

    /// Whether the nodes have yet to say if the store is as they remember it.
    pub(super) fn awaits_witnesses(&self) -> bool {
        !self.restoration.is_vouched_for && self.restoration.ahead.is_empty()
    }

    /// What an administrator must do, if nodes remember more than the store has. Under any other
    /// field manager, Flux would take the annotation off again.
    pub(super) fn restore_notice(&self) -> Option<String> {
        let (node, _) = self.restoration.ahead.first_key_value()?;
        Some(format!(
            "{node} remembers a later state than the API server has, as after a restore from a backup, so nothing \
             is started or ended; to go on, a manager runs: kubectl annotate --overwrite pbsserver pbs {ANNOTATION}={} \
             --field-manager=flux-client-side-apply",
            self.restoration.opening_mark
        ))
    }

    pub(super) fn require_sound_store(&self) -> Result<(), Refusal> {
        let waiting = || {
            self.awaits_witnesses()
                .then(|| "the operator is waiting for the nodes to connect".to_owned())
        };
        self.restore_notice()
            .or_else(waiting)
            .map_or(Ok(()), |cause| Err(ErrorCode::Unavailable.because(cause)))
    }

    fn confirmation(&self) -> Option<&String> {
        self.server.as_ref()?.annotations().get(ANNOTATION)
    }

    /// Whether what the store lacks may have been lost, so that its absence proves nothing.
    pub(super) fn may_have_lost_jobs(&self) -> bool {
        !self.restoration.ahead.is_empty() || self.confirmation().is_some()
    }

    /// Call it when a node has connected or is gone for good.
    pub(super) fn witness_changed(&mut self, name: &NodeName) {
        let was_ahead = self.restoration.ahead.remove(name).is_some();
        if was_ahead {
            self.apply_policy();
        }
        self.count_witnesses();
        self.end_strays(name);
    }

    pub(super) fn count_witnesses(&mut self) {
        if self.restoration.is_vouched_for {
            return;
        }
        let known = self.nodes.values().filter(|node| node.facts.is_some());
        let (all, connected) = known
            .fold((0, 0), |(all, up), node| (all + 1, up + usize::from(node.connection.is_some())));
        if 2 * connected >= all || self.has_heard_from_nodes() {
            self.restoration.is_vouched_for = true;
            self.apply_policy();
            self.end_all_strays();
        }
    }

    pub(super) fn end_all_strays(&mut self) {
        self.nodes
            .keys()
            .cloned()
            .collect::<Vec<_>>()
            .iter()
            .for_each(|name| self.end_strays(name));
    }

    /// Has a node end the runs, and drop the output, that no job accounts for.
    fn end_strays(&mut self, name: &NodeName) {
        if !self.restoration.is_vouched_for || self.may_have_lost_jobs() {
            return;
        }
        let Some(node) = self.nodes.get_mut(name).filter(|node| node.connection.is_some()) else {
            return;
        };
        let (outputs, runs) =
            (std::mem::take(&mut node.kept_outputs), Vec::from_iter(node.holds.keys().copied()));
        for id in runs {
            let stop = match self.run(id) {
                Some(run)
                    if run.peers.is_none() || run.nodes_at_work().any(|node| node == name) =>
                {
                    continue;
                }
                _ if !self.jobs.contains_key(&id.job) => nodes::deleted(),
                _ => Stop::new(
                    Cause::Cancelled,
                    "it was deleted or queued again while this node was down",
                ),
            };
            self.send(name, Order::Stop(id, stop));
        }
        for job in outputs.into_iter().filter(|job| !self.jobs.contains_key(job)) {
            self.send(name, Order::DiscardOutput(job));
        }
    }

    pub(super) fn keep_marks(&mut self) {
        if self.restoration.is_writing {
            return;
        }
        if !self.restoration.ahead.is_empty() {
            return self.follow_confirmation();
        }
        let marks = &mut self.restoration;
        if marks.is_vouched_for
            && self.now >= marks.next_mark_at
            && std::mem::take(&mut marks.has_news)
        {
            marks.is_writing = true;
            marks.next_mark_at = self.now
                + SignedDuration::from_secs(1 + self.nodes.len() as i64 / NODES_PER_SECOND);
            self.effects.push(Effect::Mark);
        }
    }

    pub fn marked(&mut self, milestone: Milestone) {
        self.restoration.is_writing = false;
        self.nodes.keys().for_each(|name| _ = self.send(name, Order::Remember(milestone)));
    }

    /// Any job that waits may have run since the backup, so all are held before the nodes are let back in.
    fn follow_confirmation(&mut self) {
        if self.confirmation() != Some(&self.restoration.opening_mark.to_string()) {
            return;
        }
        if !std::mem::replace(&mut self.restoration.has_held_jobs, true) {
            for uid in self.unfinished.values().copied().collect::<Vec<_>>() {
                if let Some(job) =
                    self.jobs.get_mut(&uid).filter(|job| !job.elements.queued.is_empty())
                {
                    job.set_hold(Hold::System, &job.elements.queued.clone(), true);
                    self.commit(uid);
                }
            }
        } else if self.write_queue.is_empty() && self.writes_in_flight == 0 {
            let beyond = |field: fn(&Milestone) -> u64| {
                self.restoration.ahead.values().map(field).max().unwrap_or(0).min(HIGHEST)
                    + field(&LEAP)
            };
            let least = Milestone {
                term: beyond(|at| at.term),
                mark: beyond(|at| at.mark),
                next_number: beyond(|at| at.next_number),
            };
            self.restoration.is_writing = true;
            self.effects.push(Effect::Leap(least));
        }
    }

    pub fn resign(&mut self, reason: &str) {
        self.effects.push(Effect::Resign(reason.to_owned()));
    }
}
