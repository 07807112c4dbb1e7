//! The statuses of nodes, queues and the server. Nothing depends on them, so they are written sparingly.

use std::{collections::HashMap, ops::Bound};

use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use pbs_crds::{
    Condition, JobCounts, PbsNodeStatus, PbsQueue, PbsQueueStatus, PbsServer, PbsServerStatus,
};
use pbs_protocol::FenceState;
use pbs_syntax::NodeName;

use super::{
    Effect, State,
    admission::NO_POLICY,
    nodes::NodeEntry,
    templates::{self, DEDICATED_TAINT},
};

/// The least time between two writes of one object: if only its counts have changed, and otherwise.
const COUNTS_INTERVAL: SignedDuration = SignedDuration::from_secs(5);
const NEWS_INTERVAL: SignedDuration = SignedDuration::from_secs(1);
const MOST_PER_TICK: usize = 20;
/// On a large cluster some counts have always changed, and jobs need the API server more.
const MOST_COUNTS_PER_TICK: usize = 5;
/// So that a tick takes no longer with more nodes. 5,000 are gone through in five seconds.
const NODES_PER_TICK: usize = 250;
const REMEMBERED_FOR: SignedDuration = SignedDuration::from_hours(1);

#[derive(Default)]
pub struct Summaries {
    /// When each object was last written, by kind and name.
    written: HashMap<(&'static str, String), Timestamp>,
    /// Where the next tick goes on among the nodes.
    next_node: Option<NodeName>,
}

impl State {
    pub(super) fn node_status(&self, name: &NodeName, node: &NodeEntry) -> PbsNodeStatus {
        let books = self.scheduler.node(name);
        let (np, free) = books.map_or((0, 0), |books| {
            (books.cores(), books.cores().saturating_sub(books.used().cores))
        });
        let (is_up, is_new) = (node.connection.is_some(), node.facts.is_none());
        let flags = [
            (is_new, "preparing"),
            (!is_up && !is_new || node.trouble().is_some(), "down"),
            (node.is_offline(), "offline"),
            (np > 0 && free == 0, "job-exclusive"),
        ];
        let flags: Vec<_> =
            flags.into_iter().filter_map(|(is_set, flag)| is_set.then_some(flag)).collect();
        let (reason, message) = match &node.problem {
            Some(problem) => ("BadSetting", problem.as_str()),
            None if is_new => ("Preparing", "waiting for the node agent's first report"),
            None if !is_up => ("Down", "the node agent is not connected"),
            None if let Some(trouble) = node.trouble() => ("Unhealthy", trouble),
            None if node.machine.as_ref().is_some_and(|machine| machine.is_cordoned) => {
                ("Cordoned", "the Node is cordoned")
            }
            None => ("Connected", ""),
        };
        let stored = node.object.as_ref().and_then(|object| object.status.as_ref());
        let ready = Condition::new(
            "Ready",
            is_up && node.problem.is_none() && node.trouble().is_none(),
            reason,
            message,
            self.now,
        );
        let fenced = node.host_report.fence.as_ref().filter(|_| node.is_shared).map(|fence| {
            let (reason, message) = match fence {
                FenceState::Partition => ("Partition", "the jobs' cores are a cpuset partition"),
                FenceState::NarrowedPods => {
                    ("NarrowedPods", "the jobs' cores are taken out of the pods' cpuset")
                }
                FenceState::StaticCpuManager => (
                    "StaticCpuManager",
                    "jobs use the cores that the kubelet grants to their ballast",
                ),
                FenceState::Open(cause) => ("Open", cause.as_str()),
            };
            Condition::new("Fenced", reason != "Open", reason, message, self.now)
        });
        let (cores_held, memory_held) = self.holdings(name, node).unzip();
        let earlier = stored.map_or(&[][..], |status| &status.conditions);
        PbsNodeStatus {
            cores_held,
            memory_held,
            observed_generation: node
                .object
                .as_ref()
                .and_then(|object| object.metadata.generation)
                .unwrap_or(0),
            state: if flags.is_empty() { "free".to_owned() } else { flags.join(",") },
            template: node
                .template
                .as_ref()
                .map(|template| template.name.clone())
                .filter(|name| !name.is_empty()),
            properties: books.map(|books| books.properties.clone()).unwrap_or_default(),
            np,
            gpus: books.map_or(0, |books| books.gpus()),
            used: np - free,
            memory: books.map(|books| books.memory()).unwrap_or_default(),
            facts: node.facts.clone(),
            conditions: [ready]
                .into_iter()
                .chain(fenced)
                .map(|condition| condition.continuing(earlier))
                .collect(),
        }
    }

    pub(super) fn health(
        &self,
        good: &str,
        problem: Option<(&str, String)>,
        stored: &[Condition],
    ) -> Vec<Condition> {
        let conditions = match &problem {
            None => vec![Condition::new("Ready", true, good, "", self.now)],
            Some((reason, message)) => [("Ready", false), ("Stalled", true)]
                .map(|(kind, holds)| Condition::new(kind, holds, reason, message, self.now))
                .into(),
        };
        conditions.into_iter().map(|condition| condition.continuing(stored)).collect()
    }

    fn queue_status(
        &self,
        name: &str,
        queue: &PbsQueue,
        stored: &PbsQueueStatus,
    ) -> PbsQueueStatus {
        let problem = self.problem_with(&queue.spec).map(|refusal| ("BadSetting", refusal.detail));
        PbsQueueStatus {
            observed_generation: queue.metadata.generation.unwrap_or(0),
            jobs: self.counts_of(name),
            conditions: self.health("Usable", problem, &stored.conditions),
        }
    }

    pub(super) fn counts_of(&self, queue: &str) -> JobCounts {
        self.counts.get(queue).copied().unwrap_or_default()
    }

    fn server_status(&self, server: &PbsServer, stored: &PbsServerStatus) -> PbsServerStatus {
        let bad_template = || {
            server
                .spec
                .node_templates
                .iter()
                .find_map(templates::problem_with)
                .map(|problem| ("BadSetting", problem))
        };
        let problem = self
            .guard
            .is_none()
            .then(|| ("PolicyMissing", NO_POLICY.to_owned()))
            .or_else(|| self.restore_notice().map(|notice| ("Restored", notice)))
            .or_else(bad_template)
            .or_else(|| {
                self.agenda.problem.as_ref().map(|refusal| ("BadSetting", refusal.to_string()))
            });
        PbsServerStatus {
            observed_generation: server.metadata.generation.unwrap_or(0),
            conditions: self.health(
                if server.spec.scheduling { "Active" } else { "Idle" },
                problem,
                &stored.conditions,
            ),
        }
    }

    pub(super) fn write_summaries(&mut self) {
        // Each with whether more than its counts has changed.
        let mut changes = Vec::new();
        if let Some(server) = self.server.as_ref().filter(|_| !self.is_policy_settling()) {
            let stored = server.status.clone().unwrap_or_default();
            let status = self.server_status(server, &stored);
            if status != stored {
                changes.push((("server", String::new()), true, Effect::ServerStatus(status)));
            }
        }
        for (name, queue) in &self.queues {
            let stored = queue.status.clone().unwrap_or_default();
            let status = self.queue_status(name, queue, &stored);
            if status != stored {
                let is_news = status != PbsQueueStatus { jobs: status.jobs, ..stored };
                changes.push((
                    ("queue", name.clone()),
                    is_news,
                    Effect::QueueStatus(name.clone(), status),
                ));
            }
        }
        for (object, status) in self
            .reservation_statuses()
            .filter(|(object, status)| object.status.as_ref() != Some(status))
        {
            changes.push((
                ("reservation", object.name_any()),
                true,
                Effect::ReservationStatus(object.name_any(), status),
            ));
        }
        let from = self.summaries.next_node.take().map_or(Bound::Unbounded, Bound::Included);
        let mut nodes = self.nodes.range((from, Bound::Unbounded));
        for (name, node) in nodes.by_ref().take(NODES_PER_TICK) {
            let is_tainted = node
                .machine
                .iter()
                .flat_map(|machine| &machine.taints)
                .any(|taint| taint.key == DEDICATED_TAINT);
            // Neither an agent that is away nor a new template may let pods onto unfenced jobs' cores.
            let is_still_needed = node.template.is_some() && !node.is_shared
                || node.holds.values().any(|slice| !slice.fenced);
            let is_dedicated = self.sharing.is_possible
                && if is_tainted { is_still_needed } else { node.is_expected() && !node.is_shared };
            if node.machine.is_some() && is_tainted != is_dedicated {
                changes.push((
                    ("taint", name.to_string()),
                    true,
                    Effect::Taint(name.clone(), is_dedicated),
                ));
            }
            let Some(object) = &node.object else {
                let create = Effect::CreateNode(
                    name.clone(),
                    node.machine.as_ref().and_then(|machine| machine.uid.clone()),
                );
                changes.extend(
                    node.is_expected().then(|| (("new node", name.to_string()), true, create)),
                );
                continue;
            };
            // A Node that registers anew must not take `offline` and the other settings away.
            let is_the_nodes = matches!(object.owner_references(), [owner] if owner.kind == "Node");
            if is_the_nodes && object.spec != Default::default() {
                changes.push((
                    ("kept node", name.to_string()),
                    true,
                    Effect::KeepNode(name.clone()),
                ));
            }
            let (stored, status) =
                (object.status.clone().unwrap_or_default(), self.node_status(name, node));
            if status != stored {
                let PbsNodeStatus { used, state, cores_held, memory_held, .. } = status.clone();
                let is_news =
                    status != PbsNodeStatus { used, state, cores_held, memory_held, ..stored };
                changes.push((
                    ("node", name.to_string()),
                    is_news,
                    Effect::NodeStatus(name.clone(), Box::new(status)),
                ));
            }
        }

        self.summaries.next_node = nodes.next().map(|(name, _)| name.clone());

        let (now, written) = (self.now, &mut self.summaries.written);
        let long_ago = now - REMEMBERED_FOR;
        written.retain(|_, at| *at > long_ago);
        changes.retain(|(key, is_news, _)| {
            let interval = if *is_news { NEWS_INTERVAL } else { COUNTS_INTERVAL };
            written.get(key).is_none_or(|at| now >= *at + interval)
        });
        changes.sort_by_cached_key(|(key, is_news, _)| {
            (!is_news, key.0 == "node", written.get(key).copied())
        });
        let news = changes.iter().filter(|(_, is_news, _)| *is_news).count();
        for (key, _, effect) in
            changes.into_iter().take(MOST_PER_TICK.min(news + MOST_COUNTS_PER_TICK))
        {
            written.insert(key, now);
            self.effects.push(effect);
        }
    }
}
