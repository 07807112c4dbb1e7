//! The nodes, with their recent readings.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use pbs_dashboard::{NodeDetail, NodeSummary, Tenant};
use pbs_protocol::{Answer, FenceState, Levels, Readings};
use pbs_syntax::{ErrorCode, IndexSet, NodeName, RunId, Slice};

use super::push_within;
use crate::state::{State, access::Rights, nodes::NodeEntry, templates};

/// Five minutes' worth.
const KEPT: usize = 30;
const FRESH_FOR: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Recent {
    at: Duration,
    latest: Arc<Readings>,
    past: VecDeque<Levels>,
}

impl Recent {
    pub fn is_fresh(&self, instant: Duration) -> bool {
        instant < self.at + FRESH_FOR
    }
}

/// The slots that pods' requests leave to batch, used or not.
fn slots_for_batch(node: &NodeEntry, slots: u64) -> u64 {
    if node.is_shared { slots.min(node.as_amount(node.reachable()).cores) } else { slots }
}

impl State {
    pub fn readings_reported(&mut self, node: &NodeName, mut readings: Readings) {
        readings.shared.truncate(Readings::MOST_SHARED);
        let recent = self.overview.readings.entry(node.clone()).or_default();
        push_within(KEPT, &mut recent.past, readings.levels);
        (recent.at, recent.latest) = (self.instant, Arc::new(readings));
    }

    /// Whether the word is in the node's name, or is one of its properties.
    pub(super) fn node_answers_to(&self, name: &NodeName, word: &str) -> bool {
        let has_it = |books: &pbs_scheduler::Node| {
            books.properties.iter().any(|property| property.eq_ignore_ascii_case(word))
        };
        name.as_str().contains(word) || self.scheduler.node(name).is_some_and(has_it)
    }

    pub(super) fn node_summaries(&self) -> Vec<NodeSummary> {
        let listed = self.nodes.iter().filter(|(_, node)| node.is_listed());
        listed.map(|(name, node)| self.node_summary(name, node)).collect()
    }

    /// Much cheaper than the node's status, which copies its topology.
    fn node_summary(&self, name: &NodeName, node: &NodeEntry) -> NodeSummary {
        let books = self.scheduler.node(name);
        let (slots, used) = books.map_or((0, 0), |books| (books.cores(), books.used().cores));
        let is_connected = node.connection.is_some();
        let outage = if is_connected { node.trouble() } else { Some("its agent is not connected") };
        let spec = node.object.as_ref().map(|object| &object.spec).filter(|spec| spec.offline);
        let mark =
            spec.map(|spec| spec.note.as_deref().unwrap_or("an administrator has marked it"));
        let recent = self.overview.readings.get(name);
        let fence = node.host_report.fence.as_ref().filter(|_| node.is_shared && is_connected);
        NodeSummary {
            name: name.clone(),
            outage: outage.map(str::to_owned),
            offline: node
                .is_offline()
                .then(|| node.problem.as_deref().or(mark).unwrap_or("it is cordoned").to_owned()),
            is_fenced: fence.map(|fence| !matches!(fence, FenceState::Open(_))),
            slots,
            used,
            idle: match books.is_some_and(|books| books.available) {
                true => slots_for_batch(node, slots).saturating_sub(used),
                false => 0,
            },
            readings: recent
                .filter(|recent| is_connected && recent.is_fresh(self.instant))
                .map(|recent| recent.latest.clone()),
        }
    }

    pub(super) fn node_detail(&self, rights: &Rights, name: &NodeName) -> Answer<NodeDetail> {
        let node = self.nodes.get(name).filter(|node| node.is_listed());
        let node =
            node.ok_or_else(|| ErrorCode::UnknownNode.because(format!("there is no node {name}")))?;
        let tenant = |(run, slice): (&RunId, &Slice)| {
            let job = self.jobs.get(&run.job);
            let status = job.and_then(|job| job.runs.get(&run.attempt)).map(|run| &run.status);
            Tenant {
                id: job.map(|job| job.id_of(status.and_then(|status| status.index))),
                is_suspended: status.is_some_and(|status| status.suspension.is_some()),
                identity: job.filter(|job| rights.may_list(job)).map(|job| {
                    (job.options.job_name.clone().unwrap_or_default(), job.owner().to_owned())
                }),
                slice: slice.clone(),
            }
        };
        let mut tenants: Vec<_> = node.holds.iter().map(tenant).collect();
        tenants.sort_by_key(|tenant| tenant.slice.cores.first());

        let np = node.object.as_ref().and_then(|object| object.spec.np);
        let domains = (node.facts.as_ref().zip(node.template.as_ref()))
            .and_then(|(facts, template)| templates::offer(facts, template, np).ok());
        let offered: IndexSet =
            domains.iter().flatten().flat_map(|domain| domain.cores.iter()).collect();
        let summary = self.node_summary(name, node);
        let withheld = offered.len() - slots_for_batch(node, offered.len());
        let recent = self.overview.readings.get(name);
        Ok(NodeDetail {
            summary,
            status: self.node_status(name, node),
            has_thread_slots: node.has_thread_slots(),
            pod_slots: withheld
                .min(node.tenancy.pods.millicpus.div_ceil(node.millicpus_per_slot())),
            offered,
            tenants,
            past: recent.iter().flat_map(|recent| &recent.past).copied().collect(),
        })
    }
}
