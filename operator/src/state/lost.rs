//! Runs on nodes that do not answer. Silence proves nothing, so they stay as they are until someone
//! vouches that they are dead, or wants them to be.

use std::collections::BTreeSet;

use jiff::SignedDuration;
use pbs_syntax::{Cause, NodeName, Outcome, RunId, RunState};

use super::{State, runs::Run};

/// A cancelled job waits this long for a node whose agent may only be restarting.
const RESTART_GRACE: SignedDuration = SignedDuration::from_secs(5);
/// And this long, beyond the longest kill delay, for a node that is there but cannot end it.
const KILL_PATIENCE: SignedDuration = SignedDuration::from_mins(70);

impl State {
    pub(super) fn silent_nodes_of(&self, runs: &[RunId]) -> Vec<String> {
        let nodes = runs.iter().filter_map(|id| self.run(*id)).flat_map(Run::nodes_at_work);
        let silent: BTreeSet<_> = nodes.filter(|node| !self.is_connected(node)).collect();
        silent.into_iter().map(NodeName::to_string).collect()
    }

    /// Takes a run for over on the nodes that `is_meant` picks, without their word. What it holds
    /// there stays held, and they are told to end it when they next connect.
    pub(super) fn write_off(
        &mut self,
        id: RunId,
        cause: &str,
        is_meant: impl Fn(&Self, &NodeName) -> bool,
    ) {
        let nodes = self.run(id).into_iter().flat_map(Run::nodes_at_work);
        let nodes: Vec<_> = nodes.filter(|node| is_meant(self, node)).cloned().collect();
        let Some(run) = self.jobs.get_mut(&id.job).and_then(|job| job.runs.get_mut(&id.attempt))
        else {
            return;
        };
        let mut outcome = match run.reason_to_stop() {
            Some(stop) if matches!(stop.cause, Cause::Cancelled | Cause::Preempted) => {
                Outcome::new(stop.cause, stop.message)
            }
            _ => Outcome { is_cut_short: true, ..Outcome::new(Cause::Lost, cause) },
        };
        for node in nodes {
            let Some(peer) = run.peer_mut(&node) else { continue };
            if let RunState::Running { usage, .. } = peer.state {
                outcome.usage = usage;
            }
            peer.state = RunState::Ended(outcome.clone());
            run.unconfirmed.push(node);
        }
        self.advance(id);
    }

    /// Keeps what a run holds on nodes that may never answer from counting against its owner.
    pub(super) fn disown(&mut self, id: RunId, run: &Run) {
        let held: Vec<_> =
            run.node_names().filter_map(|node| self.nodes.get(node)?.holds.get(&id)).collect();
        held.iter().for_each(|slice| _ = self.scheduler.release(id, &slice.node, self.now));
        held.iter().for_each(|slice| self.scheduler.hold(id, slice, self.now));
        self.should_schedule = true;
    }

    pub(super) fn review_silent_nodes(&mut self) {
        let timeout = self
            .settings
            .requeue_after_silence
            .map(|seconds| SignedDuration::from_secs(seconds.into()));
        let mut verdicts = Vec::new();
        for (name, node) in self.nodes.iter().filter(|(_, node)| !node.holds.is_empty()) {
            let silence = node
                .connection
                .is_none()
                .then(|| self.now.duration_since(node.silent_since.unwrap_or(self.started_at)));
            let is_out_of_service =
                node.machine.as_ref().is_some_and(|machine| machine.is_out_of_service());
            let cause = match silence {
                Some(silence) if silence < RESTART_GRACE => continue,
                Some(_) if is_out_of_service => Some(format!("{name} was declared out of service")),
                Some(silence) if timeout.is_some_and(|timeout| silence >= timeout) => {
                    Some(format!("{name} was silent for longer than requeueAfterSilence"))
                }
                Some(_) => None,
                None => continue,
            };
            let is_cancelled =
                |id: &RunId| self.run(*id).is_some_and(|run| run.status.cancelled.is_some());
            let runs = node.holds.keys().filter(|id| {
                self.run(**id).is_some_and(|run| run.nodes_at_work().any(|own| own == name))
            });
            let runs = runs.filter(|id| cause.is_some() || is_cancelled(id));
            verdicts.extend(runs.map(|id| (*id, name.clone(), cause.clone().unwrap_or_default())));
        }
        for (id, name, cause) in verdicts {
            self.write_off(id, &cause, |_, node| *node == name);
        }
        while let Some((_, id)) =
            self.stopping.pop_front_if(|(since, _)| *since + KILL_PATIENCE <= self.now)
        {
            self.write_off(id, "", |_, _| true);
        }
    }
}
