//! Nodes: their agents' connections, and what runs hold on them.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use kube::Resource;
use pbs_crds::{Gpu, HealthChecks, Mode, NodeFacts, NodeTemplate, PbsNode, SlotKind};
use pbs_protocol::{FenceState, Hello, HostReport, NodeSetup, Order};
use pbs_scheduler::Share;
use pbs_syntax::{Cause, IndexSet, NodeName, Outcome, RunId, RunState, Size, Slice, Stop};

use super::{
    Connection, State,
    sharing::Tenancy,
    templates::{self, Machine},
};

/// After a launch fails through a node's own fault, other nodes get the jobs for this long.
const REST: SignedDuration = SignedDuration::from_secs(5);
const LONG_REST: SignedDuration = SignedDuration::from_mins(10);
const FAILURES_IN_A_ROW: usize = 4;
const MOST_NODES: usize = 5000;
/// How long agents have to find a new operator before their nodes are written down as down.
const RECONNECT_GRACE: SignedDuration = SignedDuration::from_secs(5);

#[derive(Default)]
pub struct NodeEntry {
    pub object: Option<PbsNode>,
    pub machine: Option<Machine>,
    /// `None` if no template selects the node.
    pub template: Option<NodeTemplate>,
    /// Why the node offers nothing, if its settings are the cause.
    pub problem: Option<String>,
    pub connection: Option<Connection>,
    /// When its connection ended, if that was in this term.
    pub silent_since: Option<Timestamp>,
    pub facts: Option<NodeFacts>,
    pub incarnation: String,
    pub is_shared: bool,
    pub tenancy: Tenancy,
    pub host_report: HostReport,
    /// The limit on its jobs' memory that the agent has been given.
    memory_limit: u64,
    /// Every run that may have processes here, including those of deleted jobs.
    pub holds: BTreeMap<RunId, Slice>,
    /// The jobs whose output it kept when it connected, until they have been checked.
    pub kept_outputs: Vec<uuid::Uuid>,
    resting_until: Option<Timestamp>,
    /// The jobs and users whose launches have failed here since one last succeeded.
    failures: BTreeSet<String>,
    /// Why it is out of service until its rest is over.
    disgrace: Option<String>,
    /// The checks that its agent has been given.
    checks: Option<(HealthChecks, Option<String>)>,
}

impl NodeEntry {
    /// Whether there should be a `PbsNode` for it.
    pub fn is_expected(&self) -> bool {
        self.template.is_some()
            && self
                .machine
                .as_ref()
                .is_some_and(|machine| machine.is_open || self.connection.is_some())
    }

    /// Whether commands and the dashboard show it.
    pub fn is_listed(&self) -> bool {
        self.object.is_some() || self.is_expected()
    }

    /// Why the node has taken itself out of service, if it has.
    pub fn trouble(&self) -> Option<&str> {
        self.host_report
            .trouble
            .as_deref()
            .or(self.disgrace.as_deref().filter(|_| self.resting_until.is_some()))
    }

    pub fn gpus(&self) -> &[Gpu] {
        self.template
            .as_ref()
            .and_then(|template| template.gpus.as_deref())
            .or(self.facts.as_ref().map(|facts| &facts.gpus[..]))
            .unwrap_or_default()
    }

    pub fn setup(&self, shared_paths: &[String], is_alone: bool) -> NodeSetup {
        let template = self.template.as_ref();
        let address =
            self.machine.as_ref().and_then(|machine| machine.address).filter(|_| !is_alone);
        NodeSetup {
            address: address.unwrap_or(std::net::Ipv4Addr::LOCALHOST.into()),
            gpu_devices: self.gpus().iter().map(|gpu| gpu.device.clone()).collect(),
            scratch_dir: template.and_then(|template| template.scratch_dir.clone()),
            script_dir: template.and_then(|template| template.script_dir.clone()),
            script_timeout: template.and_then(|template| template.script_timeout),
            shared_paths: shared_paths.to_vec(),
        }
    }

    pub fn has_thread_slots(&self) -> bool {
        self.template.as_ref().is_some_and(|template| template.slots == Some(SlotKind::Threads))
    }

    pub fn limit_memory(&mut self, bytes: u64) {
        if let Some(connection) =
            self.connection.as_ref().filter(|_| bytes > 0 && bytes != self.memory_limit)
        {
            let _ = connection.send(Order::LimitMemory(Size(bytes)));
            self.memory_limit = bytes;
        }
    }

    pub fn is_offline(&self) -> bool {
        let is_marked = self.object.as_ref().is_some_and(|object| object.spec.offline);
        is_marked
            || self.problem.is_some()
            || self
                .machine
                .as_ref()
                .is_some_and(|machine| machine.is_cordoned || machine.is_out_of_service())
    }
}

/// What a node says that it holds is booked number by number.
fn is_plausible(slice: &Slice) -> bool {
    slice.cores.len() <= 16_384 && slice.gpus.len() <= 1024 && slice.memory.len() <= 1024
}

pub fn deleted() -> Stop {
    Stop::new(Cause::Cancelled, "its PbsJob was deleted")
}

impl State {
    pub fn set_node(&mut self, name: NodeName, object: Option<PbsNode>) {
        let node = self.nodes.entry(name.clone()).or_default();
        if node.connection.is_none() {
            node.facts = object.as_ref().and_then(|object| object.status.as_ref()?.facts.clone());
        }
        node.object = object;
        self.update_node(&name);
    }

    pub fn set_machine(&mut self, name: NodeName, machine: Option<Machine>) {
        let node = self.nodes.entry(name.clone()).or_default();
        if node.machine != machine {
            node.machine = machine;
            self.update_node(&name);
        }
    }

    /// Tells the scheduler what the node offers now.
    pub(super) fn update_node(&mut self, name: &NodeName) {
        let Some(node) = self.nodes.get_mut(name) else { return };
        if node.object.is_none()
            && node.machine.is_none()
            && node.connection.is_none()
            && node.holds.is_empty()
            && node.tenancy.blocks.is_empty()
        {
            self.nodes.remove(name);
            self.batch_nodes.remove(name);
            self.scheduler.remove_node(name);
            self.witness_changed(name);
            self.reservations.nodes_changed();
            return;
        }
        let labels =
            node.machine.as_ref().map(|machine| machine.labels.clone()).unwrap_or_default();
        node.template = templates::template_for(&self.settings.node_templates, &labels);
        let spec = node.object.as_ref().map(|object| object.spec.clone()).unwrap_or_default();
        if let (Some(template), Some(facts)) = (&mut node.template, &node.facts)
            && template.slots == Some(SlotKind::Auto)
            && spec.np.or(template.np).is_some_and(|np| np as usize > facts.cores.len())
        {
            template.slots = Some(SlotKind::Threads);
        }
        node.is_shared = self.sharing.is_possible
            && node
                .template
                .as_ref()
                .is_some_and(|template| template.mode != Some(Mode::Dedicated));
        if let Some(template) = node.template.as_mut().filter(|_| node.is_shared) {
            // Pods must have somewhere to run. The static CPU manager sees to that, with cores of its choice.
            template.reserved_cores = node
                .host_report
                .grants
                .is_none()
                .then(|| template.reserved_cores.unwrap_or(0).max(1));
        }
        if node.template.is_none() || node.facts.is_none() {
            self.batch_nodes.remove(name);
        } else if self.batch_nodes.len() < MOST_NODES {
            self.batch_nodes.insert(name.clone());
        }
        let offer = match (&node.template, &node.facts) {
            (Some(_), Some(_)) if !self.batch_nodes.contains(name) => Err(format!(
                "the server holds its limit of {MOST_NODES} nodes; remove one, and restart this node's agent"
            )),
            (None, _) => Err("no node template selects it".to_owned()),
            (Some(template), Some(facts)) => templates::offer(facts, template, spec.np),
            (Some(_), None) => Ok(Vec::new()),
        };
        node.problem = offer.as_ref().err().cloned();

        let template = node.template.clone().unwrap_or_default();
        let earlier = self.scheduler.node(name);
        let mut books = earlier.cloned().unwrap_or_default();
        books.switch = self
            .settings
            .policy
            .switch_label
            .as_ref()
            .and_then(|label| labels.get(label))
            .map(|switch| switch.as_str().into());
        books.properties = template
            .properties
            .into_iter()
            .chain(spec.properties)
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect();
        books.threads = node.has_thread_slots();
        // Cores and threads are numbered differently, and a fence would shut unfenced jobs out.
        let is_changing_over = node
            .holds
            .values()
            .any(|slice| slice.threads != books.threads || slice.fenced && !node.is_shared);
        // A drain waits only for ballast that is there, so no job may start before it.
        let awaits_guard =
            self.sharing.is_possible && !node.is_shared && node.running_blocks().next().is_none();
        books.available = node.connection.is_some()
            && !awaits_guard
            && node.resting_until.is_none()
            && !node.is_offline()
            && !is_changing_over
            && node.trouble().is_none();
        (books.share, books.ceiling, books.kept_cores) = (None, None, 0);
        let mut domains = offer.unwrap_or_default();
        // Kubernetes hands out the GPUs that it knows of, and ballast cannot say which one it wants.
        let are_for_pods = node.is_shared
            && node.machine.as_ref().is_some_and(|machine| machine.gives_gpus_to_pods);
        for (number, gpu) in (0..).zip(node.gpus()).filter(|_| !are_for_pods) {
            let position =
                (gpu.numa_node.unwrap_or(0) as usize).min(domains.len().saturating_sub(1));
            domains.get_mut(position).into_iter().for_each(|domain| domain.gpus.insert(number));
        }
        books.offer(domains);
        let checks = (template.health.unwrap_or_default(), template.scratch_dir);
        if let Some(connection) =
            node.connection.as_ref().filter(|_| node.checks.as_ref() != Some(&checks))
        {
            let _ = connection.send(Order::Examine(checks.0.clone(), checks.1.clone()));
            node.checks = Some(checks);
        }
        if node.is_shared {
            let threads: u64 =
                node.facts.iter().flat_map(|facts| &facts.cores).map(IndexSet::len).sum();
            books.kept_cores =
                (1000 * threads / node.millicpus_per_slot()).saturating_sub(books.cores());
            books.ceiling = Some(
                node.as_amount(node.allocatable())
                    .cores
                    .min(template.max_cores.map_or(u64::MAX, u64::from)),
            );
            books.share = Some(Share::default());
        } else {
            node.limit_memory(books.memory().0);
        }
        if earlier.is_none_or(|earlier| earlier.properties != books.properties) {
            self.reservations.nodes_changed();
        }
        self.scheduler.update_node(name, |old| *old = books);
        self.should_schedule = true;
    }

    /// An agent has said what it has. That list is complete, and replaces what was known.
    pub fn node_connected(&mut self, name: &NodeName, connection: Connection, hello: Hello) {
        let node = self.nodes.entry(name.clone()).or_default();
        (node.connection, node.facts, node.incarnation) =
            (Some(connection), Some(hello.facts), hello.incarnation.clone());
        (node.host_report, node.memory_limit, node.checks) = (hello.host, 0, None);
        // Restarting its agent is how an administrator says that a node has been mended.
        node.resting_until = None;
        node.kept_outputs = hello.outputs;
        let reported: BTreeSet<_> = hello.runs.iter().map(|run| run.id).collect();
        let untraced: Vec<_> =
            node.holds.keys().filter(|id| !reported.contains(id)).copied().collect();
        self.update_node(name);

        for id in untraced {
            let run = self.run(id);
            if run.is_some_and(|run| run.peers.is_none()) {
                continue;
            }
            let mut placements = run.into_iter().flat_map(|run| &run.status.nodes);
            let outcome = match placements.any(|placement| {
                placement.slice.node == *name && placement.incarnation == hello.incarnation
            }) {
                true if self.may_have_lost_jobs() => Outcome::new(
                    Cause::Lost,
                    "its result was lost with the store that was restored",
                ),
                true => Outcome::new(Cause::NotStarted, ""),
                false => Outcome::new(
                    Cause::Lost,
                    format!("{name} restarted or lost its records, so the job's result is unknown"),
                ),
            };
            self.run_changed(name, id, RunState::Ended(outcome));
        }
        for run in hello.runs {
            let is_live = !matches!(run.state, RunState::Ended(_));
            let is_sparing = self.may_have_lost_jobs();
            if let Some(job) = self.jobs.get_mut(&run.id.job) {
                if let Some(peer) =
                    job.runs.get_mut(&run.id.attempt).and_then(|known| known.peer_mut(name))
                {
                    (peer.told_to_start, peer.told_to_stop, peer.told_course) = (false, false, 0);
                }
                // An attempt that the store has lost keeps its number.
                if is_sparing && run.id.attempt < u32::MAX / 2 {
                    job.attempts = job.attempts.max(run.id.attempt);
                }
            }
            if let Some(slice) =
                run.slice.filter(|slice| is_live && slice.node == *name && is_plausible(slice))
            {
                self.hold(run.id, &slice);
            }
            self.run_changed(name, run.id, run.state);
        }
        self.witness_changed(name);
    }

    fn is_current(&self, name: &NodeName, connection: &Connection) -> bool {
        self.nodes
            .get(name)
            .and_then(|node| node.connection.as_ref())
            .is_some_and(|current| current.same_channel(connection))
    }

    pub fn node_reported(
        &mut self,
        name: &NodeName,
        connection: &Connection,
        id: RunId,
        state: RunState,
    ) {
        if self.is_current(name, connection) {
            self.run_changed(name, id, state);
        }
    }

    pub fn host_reported(&mut self, name: &NodeName, connection: &Connection, report: HostReport) {
        if self.is_current(name, connection) {
            if let Some(FenceState::Open(cause)) = &report.fence {
                self.warn_about_node(name, "FenceOpen", cause);
            }
            let old = std::mem::replace(
                &mut self.nodes.entry(name.clone()).or_default().host_report,
                report.clone(),
            );
            if let Some(trouble) = report.trouble.filter(|_| old.trouble.is_none()) {
                self.warn_about_node(name, "Unhealthy", &trouble);
            }
            self.update_node(name);
        }
    }

    /// The node's jobs stay as they are: silence proves nothing.
    pub fn node_disconnected(&mut self, name: &NodeName, connection: &Connection) {
        if self.is_current(name, connection) {
            let node = self.nodes.entry(name.clone()).or_default();
            (node.connection, node.silent_since) = (None, Some(self.now));
            self.warn_about_node(name, "NodeDown", "the node agent is no longer connected");
            self.update_node(name);
        }
    }

    pub(super) fn is_connected(&self, name: &NodeName) -> bool {
        self.nodes.get(name).is_some_and(|node| node.connection.is_some())
    }

    pub(super) fn has_heard_from_nodes(&self) -> bool {
        self.now >= self.started_at + RECONNECT_GRACE
            || self.nodes.values().all(|node| node.connection.is_some() || node.facts.is_none())
    }

    /// Returns false if the order certainly did not go out.
    pub(super) fn send(&self, name: &NodeName, order: Order) -> bool {
        self.nodes
            .get(name)
            .and_then(|node| node.connection.as_ref())
            .is_some_and(|connection| connection.send(order).is_ok())
    }

    pub(super) fn hold(&mut self, id: RunId, slice: &Slice) {
        let holds = &mut self.nodes.entry(slice.node.clone()).or_default().holds;
        if let std::collections::btree_map::Entry::Vacant(place) = holds.entry(id) {
            self.scheduler.hold(id, place.insert(slice.clone()), self.now);
        }
    }

    /// Returns whether the run held anything there.
    pub(super) fn release(&mut self, name: &NodeName, id: RunId) -> bool {
        if self.nodes.get_mut(name).and_then(|node| node.holds.remove(&id)).is_none() {
            return false;
        }
        self.scheduler.release(id, name, self.now);
        if self.scheduler.node(name).is_some_and(|books| !books.available) {
            self.update_node(name);
        }
        self.should_schedule = true;
        true
    }

    /// Rests a node that has turned a launch down, and for long one that fails launch after launch.
    pub(super) fn judge_node(&mut self, name: &NodeName, run: RunId, outcome: &Outcome) {
        let job = self.jobs.get(&run.job);
        let owner = job.map(|job| job.owner().to_owned()).unwrap_or_default();
        let node = self.nodes.entry(name.clone()).or_default();
        // One user's bad jobs must not be able to take a node out.
        let is_new_evidence = match outcome.cause {
            Cause::NotStarted if outcome.message.is_empty() => return,
            _ if outcome.is_nodes_fault => node.failures.insert(run.to_string()),
            Cause::NotStarted | Cause::LaunchFailed => node.failures.insert(owner),
            _ => return node.failures.clear(),
        };
        if is_new_evidence && node.failures.len() >= FAILURES_IN_A_ROW {
            // Everyone sees a node's trouble, and such a message names the user's paths.
            let last = match outcome.cause {
                Cause::LaunchFailed => {
                    job.map(|job| format!("; the comment of job {} says why", job.id()))
                }
                _ => Some(format!(", the last because {}", outcome.message)),
            };
            let cause = format!("launch after launch has failed{}", last.unwrap_or_default());
            node.failures.clear();
            (node.resting_until, node.disgrace) = (Some(self.now + LONG_REST), Some(cause.clone()));
            self.warn_about_node(name, "LaunchesFailing", &cause);
        } else if outcome.cause == Cause::NotStarted {
            node.resting_until = node.resting_until.max(Some(self.now + REST));
            self.warn_about_node(
                name,
                "LaunchDeclined",
                &format!("a job could not start here and was requeued: {}", outcome.message),
            );
        }
        self.update_node(name);
    }

    pub(super) fn resume_nodes(&mut self) {
        let now = self.now;
        let rested = |(name, node): (&NodeName, &mut NodeEntry)| {
            node.resting_until
                .take_if(|until| *until <= now)
                .inspect(|_| node.disgrace = None)
                .map(|_| name.clone())
        };
        for name in self.nodes.iter_mut().filter_map(rested).collect::<Vec<_>>() {
            self.update_node(&name);
        }
    }

    pub fn warn_about_node(&mut self, name: &NodeName, reason: &str, note: &str) {
        if let Some(object) = self.nodes.get(name).and_then(|node| node.object.as_ref()) {
            self.warn(object.object_ref(&()), reason, note);
        }
    }
}
