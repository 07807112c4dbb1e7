//! The life of a run: booked, committed, prepared on every node, started, ended on every node.

use jiff::Timestamp;
use pbs_crds::{Placement, Reason, RunStatus};
use pbs_protocol::{Launch, Order, ScriptLaunch};
use pbs_syntax::{
    Cause, IndexSet, NodeName, Outcome, RunId, RunState, Slice, Stop, Usage, exec_host,
};
use uuid::Uuid;

use super::{
    State,
    job::{Ending, Job, Remark},
};

const DEFAULT_KILL_DELAY: u32 = 2;
/// Enough to find any element's output on a cluster with a shared file system, or a small one.
const MOST_OUTPUT_HOSTS: usize = 256;

pub struct Run {
    pub status: RunStatus,
    /// `None` until the run is in the stored status; until then no node knows of it.
    /// After that, what each of `status.nodes` last said.
    pub peers: Option<Vec<Peer>>,
    /// Why it must give way to a pod, if it must.
    preemption: Option<String>,
}

#[derive(Clone)]
pub struct Peer {
    pub state: RunState,
    /// Whether the order to stop has gone out on the node's present connection.
    pub told_to_stop: bool,
}

impl Run {
    /// A run that is in the stored status, and so may be anywhere in its life.
    pub fn resumed(status: RunStatus) -> Self {
        let peers =
            vec![Peer { state: RunState::Preparing, told_to_stop: false }; status.nodes.len()];
        Self { status, peers: Some(peers), preemption: None }
    }

    pub fn node_names(&self) -> impl Iterator<Item = &NodeName> {
        self.status.nodes.iter().map(|placement| &placement.slice.node)
    }

    pub fn peer_mut(&mut self, node: &NodeName) -> Option<&mut Peer> {
        let position = self.node_names().position(|name| name == node)?;
        self.peers.as_mut()?.get_mut(position)
    }

    /// The nodes on which the run is over, in order.
    pub fn outcomes(&self) -> impl Iterator<Item = (&NodeName, &Outcome)> {
        self.node_names().zip(self.peers.iter().flatten()).filter_map(|(node, peer)| {
            match &peer.state {
                RunState::Ended(outcome) => Some((node, outcome)),
                _ => None,
            }
        })
    }

    /// The session and usage that the first node last reported.
    pub fn progress(&self) -> Option<(i32, Usage)> {
        match self.peers.as_ref()?.first()?.state {
            RunState::Running { session, usage } => Some((session, usage)),
            _ => None,
        }
    }

    /// A run is on all its nodes or on none, so its end on one ends it on the others.
    pub fn reason_to_stop(&self) -> Option<Stop> {
        let cancelled =
            self.status.cancelled.clone().map(|message| Stop { cause: Cause::Cancelled, message });
        let preempted =
            || self.preemption.clone().map(|message| Stop { cause: Cause::Preempted, message });
        cancelled.or_else(preempted).or_else(|| {
            let (node, outcome) = self.outcomes().next()?;
            Some(Stop {
                cause: Cause::Lost,
                message: format!("the job lost its place on {node}: {}", outcome.message),
            })
        })
    }

    /// How the run ended, given that it has on every node; `None` if it may be tried again.
    fn verdict(&self, is_rerunnable: bool, now: Timestamp) -> Option<Ending> {
        let (_, first) = self.outcomes().next()?;
        let mut outcomes = self.outcomes().map(|(_, outcome)| outcome);
        let outcome = match (first.cause, &self.status.cancelled) {
            (Cause::Preempted, None) if is_rerunnable => return None,
            (Cause::NotStarted | Cause::Preempted, Some(message)) => {
                &Outcome::new(Cause::Cancelled, message)
            }
            (Cause::NotStarted, None) => {
                outcomes.find(|outcome| outcome.cause == Cause::LaunchFailed)?
            }
            _ => first,
        };
        let because = |reason| Remark::new(reason, &outcome.message);
        let remark = match (outcome.cause, outcome.exit_status) {
            (Cause::Exited, Some(0)) => Remark::new(Reason::Completed, "exited with status 0"),
            (Cause::Exited, Some(status @ 257..)) => {
                Remark::new(Reason::NonZeroExit, format!("killed by signal {}", status - 256))
            }
            (Cause::Exited, status) => Remark::new(
                Reason::NonZeroExit,
                format!("exited with status {}", status.unwrap_or(-1)),
            ),
            (Cause::Walltime, _) => because(Reason::Walltime),
            (Cause::CpuTime, _) => because(Reason::CpuTime),
            (Cause::Memory, _) => because(Reason::OutOfMemory),
            (Cause::Cancelled, _) => because(Reason::Cancelled),
            (Cause::Preempted, _) => because(Reason::Preempted),
            (Cause::LaunchFailed, _) => because(Reason::LaunchFailed),
            (Cause::Lost | Cause::NotStarted, _) => because(Reason::Lost),
        };
        let at = outcome.ended_at.and_then(|second| Timestamp::from_second(second).ok());
        Some(Ending {
            remark,
            exit_status: outcome.exit_status,
            at: at.unwrap_or(now).max(self.status.started_at),
        })
    }
}

impl Job {
    /// Puts a run's element back among those that wait.
    pub fn requeue(&mut self, run: &Run) {
        self.elements.queued.insert(run.status.index.unwrap_or(0));
        if run.outcomes().next().is_some_and(|(_, first)| first.cause == Cause::Preempted) {
            self.preemptions += 1;
            self.account_for(run);
        }
        self.exec_host = None;
        self.started_at.take_if(|_| self.runs.is_empty() && self.usage.is_none());
        self.must_write = true;
    }

    fn account_for(&mut self, run: &Run) {
        let Some((node, outcome)) = run.outcomes().next() else { return };
        let total = self.usage.get_or_insert_default();
        total.walltime = total.walltime.saturating_add(outcome.usage.walltime);
        total.cput = total.cput.saturating_add(outcome.usage.cput);
        total.mem = total.mem.max(outcome.usage.mem);
        if self.output_hosts.len() < MOST_OUTPUT_HOSTS && !self.output_hosts.contains(node) {
            self.output_hosts.push(node.clone());
        }
    }
}

impl State {
    pub(super) fn schedule(&mut self) {
        for (name, queue) in &mut self.cluster.queues {
            queue.running = self.counts.get(name).map_or(0, |counts| counts.running);
        }
        let candidates =
            self.ready.values().filter_map(|uid| Some((*uid, self.jobs.get(uid)?.candidate()?)));
        for (uid, slices) in pbs_scheduler::plan(&mut self.cluster, candidates) {
            self.book(uid, slices);
        }
    }

    pub(super) fn placement(&self, slice: Slice) -> Placement {
        let incarnation =
            self.nodes.get(&slice.node).map(|node| node.incarnation.clone()).unwrap_or_default();
        Placement { slice, incarnation }
    }

    /// Notes a start that the scheduler has booked. Nothing is sent before it is stored.
    fn book(&mut self, uid: Uuid, slices: Vec<Slice>) {
        let nodes: Vec<_> = slices.iter().map(|slice| self.placement(slice.clone())).collect();
        let Some(job) = self.jobs.get_mut(&uid) else { return };
        let Some(index) = job.elements.queued.first() else { return };
        job.elements.queued.remove(index);
        job.attempts += 1;
        job.started_at.get_or_insert(self.now);
        job.exec_host = (!job.is_array()).then(|| exec_host(&slices));
        let id = RunId { job: uid, attempt: job.attempts };
        for Placement { slice, .. } in &nodes {
            self.nodes.entry(slice.node.clone()).or_default().holds.insert(id, slice.clone());
        }
        let index = job.is_array().then_some(index);
        let status =
            RunStatus { attempt: id.attempt, index, started_at: self.now, nodes, cancelled: None };
        job.runs.insert(id.attempt, Run { status, peers: None, preemption: None });
        job.must_write = true;
        self.touch(uid);
    }

    /// Sends a run that has just been stored to its nodes.
    pub(super) fn launch(&mut self, id: RunId) {
        let Some(job) = self.jobs.get_mut(&id.job) else { return };
        let Some(run) = job.runs.get_mut(&id.attempt) else { return };
        *run = Run::resumed(run.status.clone());
        let status = run.status.clone();
        let Some(terms) = &job.terms else { return };

        let queue = job.queue.as_ref().and_then(|name| self.queues.get(name));
        let kill_delay = job
            .options
            .kill_delay
            .or(queue.and_then(|queue| queue.spec.kill_delay))
            .or(self.settings.kill_delay);
        let mut script = Some(ScriptLaunch {
            ranks: status
                .nodes
                .iter()
                .map(|placement| (placement.slice.node.clone(), placement.slice.ranks))
                .collect(),
            limits: terms.request.limits.clone(),
            kill_delay: kill_delay.unwrap_or(DEFAULT_KILL_DELAY),
            umask: terms.umask,
            is_rerun: job.preemptions > 0,
            cores_per_node: terms.request.chunks[0].cores,
            threads: terms.request.chunks[0].threads,
            alone: status.nodes.len() == 1,
        });
        let context = job.context(status.index, &self.settings.system_users, &self.guests);
        let acl_groups = queue.map(|queue| queue.spec.acl_groups.clone()).unwrap_or_default();

        let mut unsent = Vec::new();
        for Placement { slice, incarnation } in status.nodes {
            let node = slice.node.clone();
            let Some(job) = context.clone() else {
                unsent.push((
                    node,
                    Outcome::new(Cause::LaunchFailed, "the namespace of the job's guest is gone"),
                ));
                continue;
            };
            let launch = Launch {
                run: id,
                job,
                slice,

                acl_groups: acl_groups.clone(),
                script: script.take(),
            };
            let is_wanted = status.cancelled.is_none()
                && self.nodes.get(&node).is_some_and(|node| node.incarnation == incarnation);
            if !(is_wanted && self.send(&node, Order::Prepare(Box::new(launch)))) {
                unsent.push((node, Outcome::new(Cause::NotStarted, "")));
            }
        }
        for (node, outcome) in unsent {
            self.run_changed(&node, id, RunState::Ended(outcome));
        }
    }

    /// Takes a node's word on a run.
    pub(super) fn run_changed(&mut self, node: &NodeName, id: RunId, state: RunState) {
        if let RunState::Ended(outcome) = &state
            && self.release(node, id)
            && outcome.cause == Cause::NotStarted
            && !outcome.message.is_empty()
        {
            self.rest_node(node, &outcome.message);
        }
        let job = self.jobs.get_mut(&id.job);
        let is_unstored = job.as_ref().is_some_and(|job| {
            job.stored.concluded.iter().any(|(attempt, _)| *attempt == id.attempt)
        });
        match job.and_then(|job| job.runs.get_mut(&id.attempt)?.peer_mut(node)) {
            Some(Peer { state: RunState::Ended(_), .. }) => {}
            Some(peer) => {
                peer.state = state;
                self.advance(id);
            }
            None if matches!(state, RunState::Ended(_)) && !is_unstored => {
                _ = self.send(node, Order::Forget(id))
            }
            None => {}
        }
    }

    /// Gives whatever order the run's nodes now need, or concludes it.
    fn advance(&mut self, id: RunId) {
        let Some(run) = self.jobs.get_mut(&id.job).and_then(|job| job.runs.get_mut(&id.attempt))
        else {
            return;
        };
        if run.outcomes().count() == run.status.nodes.len() {
            return self.conclude(id);
        }
        let stop = run.reason_to_stop();
        let Some(peers) = &mut run.peers else { return };
        let all_prepared = peers.iter().all(|peer| peer.state == RunState::Prepared);
        let mut orders = Vec::new();
        for (placement, peer) in run.status.nodes.iter().zip(peers) {
            match &stop {
                Some(stop) if !peer.told_to_stop && !matches!(peer.state, RunState::Ended(_)) => {
                    peer.told_to_stop = true;
                    orders.push((placement.slice.node.clone(), Order::Stop(id, stop.clone())));
                }
                None if all_prepared && orders.is_empty() => {
                    orders.push((placement.slice.node.clone(), Order::Start(id)))
                }
                _ => {}
            }
        }
        orders.into_iter().for_each(|(node, order)| _ = self.send(&node, order));
    }

    fn conclude(&mut self, id: RunId) {
        let Some(job) = self.jobs.get_mut(&id.job) else { return };
        let Some(run) = job.runs.remove(&id.attempt) else { return };
        job.stored.concluded.push((id.attempt, run.node_names().cloned().collect()));
        match run.verdict(job.options.rerunnable != Some(false), self.now) {
            None => job.requeue(&run),
            Some(ending) => {
                job.account_for(&run);
                job.finish_element(run.status.index.unwrap_or(0), ending);
            }
        }
        self.touch(id.job);
    }

    /// Has a run give way. Its job is queued again once its nodes say that it is dead.
    pub(super) fn preempt(&mut self, id: RunId, cause: String) {
        if let Some(run) = self.jobs.get_mut(&id.job).and_then(|job| job.runs.get_mut(&id.attempt))
        {
            run.preemption = Some(cause);
            self.advance(id);
        }
    }

    /// Ends the elements among `only`, or the whole job. `message` says who wanted that.
    pub(super) fn cancel(&mut self, uid: Uuid, only: Option<&IndexSet>, message: &str) {
        let Some(job) = self.jobs.get_mut(&uid) else { return };
        job.drop_queued(only, Remark::new(Reason::Cancelled, message), self.now);
        let is_meant = |run: &&mut Run| {
            only.is_none_or(|only| run.status.index.is_some_and(|index| only.contains(index)))
        };
        let mut stopping = Vec::new();
        for run in
            job.runs.values_mut().filter(is_meant).filter(|run| run.status.cancelled.is_none())
        {
            run.status.cancelled = Some(message.to_owned());
            job.must_write = true;
            stopping.push(RunId { job: uid, attempt: run.status.attempt });
        }
        stopping.into_iter().for_each(|id| self.advance(id));
        self.touch(uid);
    }
}
