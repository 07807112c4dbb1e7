//! The life of a run: booked, committed, prepared on every node, started, ended on every node.

use std::sync::Arc;

use jiff::Timestamp;
use pbs_crds::{PbsQueue, Placement, Reason, RunStatus, attributes::Acl};
use pbs_protocol::{Launch, Order, RunTerms};
use pbs_syntax::{
    Cause, Course, IndexSet, NodeName, Outcome, RunId, RunState, Size, Slice, Stop, Usage,
    exec_host,
};
use uuid::Uuid;

use super::{
    State,
    job::{Ending, Job, Remark},
};

const DEFAULT_KILL_DELAY: u32 = 2;
/// Otherwise `-K` would be a way to run on past a walltime, a reservation or a preemption.
const LONGEST_OWN_KILL_DELAY: u32 = 60;
const PROLOGUE_TRIES: u32 = 3;
/// A job that brings nodes down must not go on to bring them all down.
const MOST_LOSSES: u32 = 5;
/// Enough to find any element's output on a cluster with a shared file system, or a small one.
const MOST_OUTPUT_HOSTS: usize = 256;

pub struct Run {
    pub status: RunStatus,
    /// `None` until the run is in the stored status; until then no node knows of it.
    /// After that, what each of `status.nodes` last said.
    pub peers: Option<Vec<Peer>>,
    /// Why the operator ends it, other than for a cancellation.
    order: Option<Stop>,
    /// The last course that is in the stored status, and so may be sent.
    pub stored_course: u32,
    /// The nodes on which it is taken for over without their word.
    pub unconfirmed: Vec<NodeName>,
}

#[derive(Clone)]
pub struct Peer {
    pub state: RunState,
    /// Whether these orders have gone out on the node's present connection.
    pub told_to_start: bool,
    pub told_to_stop: bool,
    pub told_course: u32,
}

impl Run {
    /// A run that is in the stored status, and so may be anywhere in its life.
    pub fn resumed(status: RunStatus) -> Self {
        let peers = vec![
            Peer {
                state: RunState::Preparing,
                told_to_start: false,
                told_to_stop: false,
                told_course: 0
            };
            status.nodes.len()
        ];
        Self { peers: Some(peers), stored_course: status.course, ..Self::booked(status) }
    }

    fn booked(status: RunStatus) -> Self {
        Self { status, peers: None, order: None, stored_course: 0, unconfirmed: Vec::new() }
    }

    pub fn has_followed_course(&self) -> bool {
        let is_done = |peer: &Peer| matches!(peer.state, RunState::Running { course, .. } if course == self.status.course);
        self.peers.iter().flatten().all(is_done)
    }

    pub fn element(&self) -> u32 {
        self.status.index.unwrap_or(0)
    }

    /// The nodes that have been sent the run, and on which it is not over.
    pub fn nodes_at_work(&self) -> impl Iterator<Item = &NodeName> {
        let peers = self.node_names().zip(self.peers.iter().flatten());
        peers.filter(|(_, peer)| !matches!(peer.state, RunState::Ended(_))).map(|(node, _)| node)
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

    /// The script's session, and what the run has used on all its nodes, while the script runs.
    pub fn progress(&self) -> Option<(i32, Usage)> {
        match self.peers.as_ref()?.first()?.state {
            RunState::Running { session, .. } => Some((session, self.usage())),
            _ => None,
        }
    }

    fn usage(&self) -> Usage {
        let each = self.peers.iter().flatten().filter_map(|peer| match &peer.state {
            RunState::Running { usage, .. } | RunState::Ended(Outcome { usage, .. }) => {
                Some(*usage)
            }
            RunState::Preparing | RunState::Prepared { .. } => None,
        });
        each.reduce(Usage::beside).unwrap_or_default()
    }

    /// A run is on all its nodes or on none, so its end on one ends it on the others.
    pub fn reason_to_stop(&self) -> Option<Stop> {
        let RunStatus { cancelled, requeued, kill_delay, .. } = &self.status;
        let cancelled = cancelled.as_ref().map(|message| Stop {
            kill_delay: *kill_delay,
            ..Stop::new(Cause::Cancelled, message)
        });
        let requeued = || requeued.as_ref().map(|message| Stop::new(Cause::Preempted, message));
        cancelled.or(self.order.clone()).or_else(requeued).or_else(|| {
            let (node, outcome) = self.outcomes().next()?;
            Some(match outcome.cause {
                cause @ (Cause::Memory | Cause::CpuTime | Cause::Walltime) => {
                    Stop::new(cause, &outcome.message)
                }
                _ => Stop::new(
                    Cause::Lost,
                    format!("the job lost its place on {node}: {}", outcome.message),
                ),
            })
        })
    }

    /// How the run ended, given that it has on every node; `None` if it may be tried again.
    fn verdict(&self, is_rerunnable: bool, now: Timestamp) -> Option<Ending> {
        let (_, first) = self.outcomes().next()?;
        let mut outcomes = self.outcomes().map(|(_, outcome)| outcome);
        let outcome = match (first.cause, &self.status.cancelled) {
            (Cause::Preempted, None) if is_rerunnable => return None,
            (Cause::Lost, None) if is_rerunnable && first.is_cut_short => return None,
            (Cause::NotStarted | Cause::Preempted | Cause::Lost, Some(message)) => {
                &Outcome::new(Cause::Cancelled, message)
            }
            (Cause::NotStarted, None) => {
                outcomes.find(|outcome| outcome.cause == Cause::LaunchFailed)?
            }
            // A rank that the kernel killed ends the script before its node can say why.
            (Cause::Exited, _) => {
                outcomes.find(|outcome| outcome.cause == Cause::Memory).unwrap_or(first)
            }
            _ => first,
        };
        let mut ending = Ending::of(outcome, now);
        if !self.unconfirmed.is_empty() {
            let names: Vec<_> = self.unconfirmed.iter().map(NodeName::as_str).collect();
            ending.remark.comment.extend(["; not confirmed by ", &names.join(", ")]);
        }
        Some(Ending { at: ending.at.max(self.status.started_at), ..ending })
    }
}

impl Ending {
    /// What one node's outcome amounts to.
    pub fn of(outcome: &Outcome, now: Timestamp) -> Self {
        let because = |reason| Remark::new(reason, &outcome.message);
        let mut remark = match (outcome.cause, outcome.exit_status) {
            (Cause::Exited, Some(0)) => Remark::new(Reason::Completed, "exited with status 0"),
            (Cause::Exited, Some(Outcome::BAD_STAGE_OUT)) => {
                Remark::new(Reason::NonZeroExit, "failed after it exited with status 0")
            }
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
        if outcome.cause == Cause::Exited && !outcome.message.is_empty() {
            remark.comment.extend(["; ", &outcome.message]);
        }
        let at = outcome.ended_at.and_then(|second| Timestamp::from_second(second).ok());
        Self { remark, exit_status: outcome.exit_status, at: at.unwrap_or(now) }
    }
}

impl Job {
    /// Puts a run's element back among those that wait.
    pub fn requeue(&mut self, run: &Run) {
        self.elements.queued.insert(run.element());
        if run
            .outcomes()
            .next()
            .is_some_and(|(_, first)| matches!(first.cause, Cause::Preempted | Cause::Lost))
        {
            self.preemptions += 1;
            self.elements.rerun.insert(run.element());
            self.account_for(run);
        }
        self.exec_host = None;
        self.started_at.take_if(|_| self.runs.is_empty() && self.usage.is_none());
        self.must_write = true;
    }

    fn account_for(&mut self, run: &Run) {
        let Some((node, _)) = run.outcomes().next() else { return };
        self.usage = Some(self.usage.unwrap_or_default().then(run.usage()));
        if self.output_hosts.len() < MOST_OUTPUT_HOSTS && !self.output_hosts.contains(node) {
            self.output_hosts.push(node.clone());
        }
    }
}

impl State {
    pub(super) fn placement(&self, slice: Slice) -> Placement {
        let incarnation =
            self.nodes.get(&slice.node).map(|node| node.incarnation.clone()).unwrap_or_default();
        Placement { slice, incarnation }
    }

    /// Notes a start that the scheduler has booked. Nothing is sent before it is stored.
    pub(super) fn book(&mut self, id: RunId, index: Option<u32>, slices: Vec<Slice>) {
        let uid = id.job;
        let nodes: Vec<_> = slices.iter().map(|slice| self.placement(slice.clone())).collect();
        let Some(job) = self.jobs.get_mut(&uid) else { return };
        let Some(index) = index.or_else(|| job.unheld().first()) else { return };
        job.elements.queued.remove(index);
        job.started_at.get_or_insert(self.now);
        job.exec_host = (!job.is_array()).then(|| exec_host(&slices));
        for Placement { slice, .. } in &nodes {
            self.nodes.entry(slice.node.clone()).or_default().holds.insert(id, slice.clone());
        }
        let index = job.is_array().then_some(index);
        job.runs
            .insert(id.attempt, Run::booked(RunStatus::new(id.attempt, index, self.now, nodes)));
        job.must_write = true;
        self.touch(uid);
    }

    /// Sends a run that has just been stored to its nodes.
    pub(super) fn launch(&mut self, id: RunId) {
        let Some(job) = self.jobs.get_mut(&id.job) else { return };
        let Some(run) = job.runs.get_mut(&id.attempt) else { return };
        *run = Run { stored_course: 0, ..Run::resumed(run.status.clone()) };
        let status = run.status.clone();
        let Some(job) = self.jobs.get(&id.job) else { return };
        self.overview.run_launched(job, id, self.instant);
        let Some(terms) = &job.terms else { return };

        let queue = job.queue.as_ref().and_then(|name| self.queues.get(name));
        let usual = queue.and_then(|queue| queue.spec.kill_delay).or(self.settings.kill_delay);
        let longest = usual.unwrap_or(0).max(LONGEST_OWN_KILL_DELAY);
        let kill_delay = job.options.kill_delay.map(|own| own.min(longest)).or(usual);
        let most_memory =
            queue.and_then(|queue| self.maximum_of(&queue.spec).value("mem")?.parse::<Size>().ok());
        let terms = Arc::new(RunTerms {
            // Divided as a job's own `mem` is.
            memory_cap: most_memory.map(|most| Size(most.0.div_ceil(status.nodes.len() as u64))),
            slices: status.nodes.iter().map(|placement| placement.slice.clone()).collect(),
            limits: terms.request.limits.clone(),
            kill_delay: kill_delay.unwrap_or(DEFAULT_KILL_DELAY),
            cores_per_node: terms.request.chunks[0].cores,
            threads: terms.request.chunks[0].threads,
        });
        let context = job.context(status.index, &self.settings.system_users, &self.guests);
        let acl_groups = queue
            .filter(|PbsQueue { spec, .. }| {
                Acl::new(&spec.acl_groups, spec.acl_group_enable).is_in_force()
            })
            .map(|queue| queue.spec.acl_groups.clone())
            .unwrap_or_default();
        let secret = self.secret.sign(&("tasks", id));

        let send = |(position, Placement { slice, incarnation }): (usize, &Placement)| {
            let name = &slice.node;
            let Some(job) = context.clone() else {
                return Some((
                    name.clone(),
                    Outcome::new(Cause::LaunchFailed, "the namespace of the job's guest is gone"),
                ));
            };
            let node = self.nodes.get(name).filter(|node| {
                status.cancelled.is_none()
                    && status.requeued.is_none()
                    && node.incarnation == *incarnation
            });
            let is_sent = node.is_some_and(|node| {
                let setup = node.setup(&self.settings.shared_paths, terms.slices.len() == 1);
                let (slice, acl_groups, secret, terms) =
                    (slice.clone(), acl_groups.clone(), secret.clone(), terms.clone());
                self.send(
                    name,
                    Order::Prepare(Box::new(Launch {
                        run: id,
                        job,
                        slice,
                        position,
                        acl_groups,
                        secret,
                        terms,
                        setup,
                        ticket: self.ticket(id, position),
                    })),
                )
            });
            (!is_sent).then(|| (name.clone(), Outcome::new(Cause::NotStarted, "")))
        };
        let unsent: Vec<_> = status.nodes.iter().enumerate().filter_map(send).collect();
        for (node, outcome) in unsent {
            self.run_changed(&node, id, RunState::Ended(outcome));
        }
    }

    /// Takes a node's word on a run.
    pub(super) fn run_changed(&mut self, node: &NodeName, id: RunId, state: RunState) {
        if let RunState::Ended(outcome) = &state
            && self.release(node, id)
        {
            self.judge_node(node, id, outcome);
        }
        self.note_suspension(id, node, &state);
        let job = self.jobs.get_mut(&id.job);
        let is_unstored = job.as_ref().is_some_and(|job| {
            job.stored.concluded.iter().any(|(attempt, _)| *attempt == id.attempt)
        });
        match job.and_then(|job| job.runs.get_mut(&id.attempt)?.peer_mut(node)) {
            Some(Peer { state: RunState::Ended(_), .. }) => {}
            Some(peer) => {
                let has_begun = !matches!(peer.state, RunState::Running { .. })
                    && matches!(state, RunState::Running { session: 1.., usage, .. } if usage == Usage::default());
                peer.state = state;
                if has_begun {
                    self.overview.run_began(id, self.instant);
                }
                if has_begun
                    && self
                        .jobs
                        .get_mut(&id.job)
                        .is_some_and(|job| !std::mem::replace(&mut job.has_begun, true))
                {
                    self.mail_begin(id.job);
                }
                self.advance(id);
            }
            None if matches!(state, RunState::Ended(_)) && !is_unstored => {
                _ = self.send(node, Order::Forget(id))
            }
            None => {}
        }
    }

    /// Gives whatever order the run's nodes now need, or concludes it.
    pub(super) fn advance(&mut self, id: RunId) {
        let Some(job) = self.jobs.get_mut(&id.job) else { return };
        let Some(run) = job.runs.get_mut(&id.attempt) else { return };
        if run.outcomes().count() == run.status.nodes.len() {
            return self.conclude(id);
        }
        // Each node holds its own part to the limit; only here are they added up.
        let used = run.usage().cput;
        if let Some(limit) = job
            .terms
            .as_ref()
            .and_then(|terms| terms.request.limits.cpu_time)
            .filter(|limit| used >= *limit)
        {
            run.order.get_or_insert(Stop::new(
                Cause::CpuTime,
                format!("cput {} exceeded limit {}", used.0, limit.0),
            ));
        }
        let limits = job.terms.as_ref().map(|terms| &terms.request.limits);
        let course =
            limits.filter(|_| run.stored_course == run.status.course).map(|limits| Course {
                number: run.status.course,
                is_suspended: run.status.suspension.is_some(),
                walltime: limits.walltime,
                cpu_time: limits.cpu_time,
            });
        let stop = run.reason_to_stop();
        let Some(peers) = &mut run.peers else { return };
        let address_of = |(placement, peer): (&Placement, &Peer)| match peer.state {
            RunState::Prepared { address } | RunState::Running { address, .. } => {
                Some((placement.slice.node.clone(), address))
            }
            RunState::Preparing | RunState::Ended(_) => None,
        };
        let awaits_start =
            |peer: &Peer| !peer.told_to_start && matches!(peer.state, RunState::Prepared { .. });
        let addresses = peers.iter().any(awaits_start).then(|| {
            run.status.nodes.iter().zip(&*peers).map(address_of).collect::<Option<Vec<_>>>()
        });
        let addresses = addresses.flatten().map(Arc::new);
        let mut orders = Vec::new();
        for (placement, peer) in run.status.nodes.iter().zip(peers) {
            match &stop {
                Some(stop) if !peer.told_to_stop && !matches!(peer.state, RunState::Ended(_)) => {
                    peer.told_to_stop = true;
                    orders.push((placement.slice.node.clone(), Order::Stop(id, stop.clone())));
                }
                None if let Some(addresses) = addresses.clone().filter(|_| awaits_start(peer)) => {
                    peer.told_to_start = true;
                    orders.push((placement.slice.node.clone(), Order::Start(id, addresses)));
                }
                None if let (Some(course), RunState::Running { course: followed, .. }) =
                    (course, &peer.state)
                    && course.number > peer.told_course.max(*followed) =>
                {
                    peer.told_course = course.number;
                    orders.push((placement.slice.node.clone(), Order::Steer(id, course)));
                }
                _ => {}
            }
        }
        if orders.iter().any(|(_, order)| matches!(order, Order::Stop(..))) {
            self.scheduler.run_is_ending(id);
        }
        orders.into_iter().for_each(|(node, order)| _ = self.send(&node, order));
    }

    fn conclude(&mut self, id: RunId) {
        let Some(job) = self.jobs.get_mut(&id.job) else { return };
        let Some(run) = job.runs.remove(&id.attempt) else { return };
        job.stored.concluded.push((id.attempt, run.node_names().cloned().collect()));
        let setback = run
            .outcomes()
            .map(|(_, outcome)| outcome)
            .find(|outcome| outcome.cause == Cause::NotStarted && !outcome.message.is_empty());
        let first = run.outcomes().next().map(|(_, first)| first);
        let interruption =
            first.filter(|first| matches!(first.cause, Cause::Lost | Cause::Preempted));
        job.setback = setback.or(interruption).map(|outcome| outcome.message.clone());
        // A prologue that failed, or a launch that hung on a mount.
        let prologue = setback.filter(|outcome| outcome.exit_status.is_some());
        let is_lost = first.is_some_and(|first| first.cause == Cause::Lost);
        let tries = job.mishaps.remove(&run.status.index).unwrap_or(0) + 1;
        job.mishaps.extend((is_lost || prologue.is_some()).then_some((run.status.index, tries)));
        let given_up = prologue.filter(|_| tries >= PROLOGUE_TRIES).map(|outcome| Ending {
            remark: Remark::new(
                Reason::LaunchFailed,
                format!("{}; tried {PROLOGUE_TRIES} times", outcome.message),
            ),
            exit_status: outcome.exit_status,
            at: self.now,
        });
        let is_rerunnable = job.options.is_rerunnable() && !(is_lost && tries >= MOST_LOSSES);
        let verdict = run.verdict(is_rerunnable, self.now).or(given_up);
        self.accounts.run_ended(job, &run, verdict.as_ref(), self.now);
        self.overview.run_ended(job, &run, verdict.as_ref());
        self.disown(id, &run);
        self.learn_from(id.job, &run, verdict.as_ref());
        let Some(job) = self.jobs.get_mut(&id.job) else { return };
        match verdict {
            None => job.requeue(&run),
            Some(ending) => {
                job.mishaps.remove(&run.status.index);
                job.account_for(&run);
                job.finish_element(run.element(), ending);
            }
        }
        self.touch(id.job);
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
        self.stopping.extend(stopping.iter().map(|id| (self.now, *id)));
        stopping.into_iter().for_each(|id| self.advance(id));
        self.touch(uid);
    }
}
