//! Reservations: their windows and nodes for the scheduler, and their statuses.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use pbs_crds::{PbsQueue, PbsReservation, PbsReservationStatus};
use pbs_scheduler::{Access, Reservation};
use pbs_syntax::NodeName;

use super::State;

#[derive(Default)]
pub struct Reservations {
    entries: BTreeMap<String, Entry>,
    /// When their windows or their nodes must be worked out again.
    review_at: Option<Timestamp>,
}

struct Entry {
    object: PbsReservation,
    plan: Reservation,
    problem: Option<(&'static str, String)>,
}

impl Reservations {
    pub fn has(&self, name: &str) -> bool {
        self.entries.contains_key(&PbsQueue::object_name(name))
    }

    pub fn objects(&self) -> impl Iterator<Item = (&String, &PbsReservation)> {
        self.entries.iter().map(|(name, entry)| (name, &entry.object))
    }

    pub fn nodes_changed(&mut self) {
        self.review_at = Some(Timestamp::MIN);
    }
}

impl State {
    pub fn set_reservation(&mut self, name: String, object: Option<PbsReservation>) {
        let earlier = self.reservations.entries.remove(&name).map(|entry| entry.plan);
        if let Some(object) = object {
            let stored = object.status.iter().flat_map(|status| &status.nodes);
            let nodes = stored.map(|node| NodeName::from(node.as_str())).collect();
            let plan = earlier.unwrap_or(Reservation { nodes, ..Reservation::default() });
            self.reservations.entries.insert(name, Entry { object, plan, problem: None });
        }
        self.reservations.nodes_changed();
        self.reconsider_outside();
    }

    pub(super) fn review_reservations(&mut self) {
        if self.reservations.review_at.take_if(|at| *at <= self.now).is_none() {
            return;
        }
        for name in self.reservations.entries.keys().cloned().collect::<Vec<_>>() {
            self.review_reservation(name);
        }
        let plans = self.reservations.entries.values().map(|entry| entry.plan.clone());
        self.scheduler.set_reservations(plans.collect());
        let next =
            self.reservations.entries.values().filter_map(|entry| entry.plan.windows.first());
        self.reservations.review_at = next.map(|window| window.end).min();
    }

    fn review_reservation(&mut self, name: String) {
        let Some(entry) = self.reservations.entries.get_mut(&name) else { return };
        let spec = &entry.object.spec;
        let access = Access {
            users: spec.users.clone(),
            groups: spec.groups.clone(),
            accounts: spec.accounts.clone(),
            queues: spec.queues.iter().map(|queue| PbsQueue::object_name(queue)).collect(),
        };
        let windows = spec.windows(self.now);
        entry.problem = windows.as_ref().err().map(|refusal| ("BadSetting", refusal.to_string()));
        let (windows, goes_on) =
            windows.map(|windows| (windows.times, windows.goes_on)).unwrap_or_default();
        let mut plan = Reservation { name, nodes: BTreeSet::new(), access, windows, goes_on };
        plan.nodes = self.scheduler.pick_nodes(
            &plan,
            (&spec.nodes, spec.node_count),
            &entry.plan.nodes,
            self.now,
        );
        let (found, wanted) = (plan.nodes.len(), spec.node_count.unwrap_or(1) as usize);
        if found < wanted && !plan.windows.is_empty() {
            entry.problem =
                Some(("TooFewNodes", format!("it needs {wanted} nodes, and {found} match")));
        }
        let has_new_nodes = plan.nodes != entry.plan.nodes;
        entry.plan = plan;
        if has_new_nodes {
            // So that the next one is given other nodes, if it can be.
            self.scheduler.set_reservations(
                self.reservations.entries.values().map(|entry| entry.plan.clone()).collect(),
            );
        }
    }

    /// Each reservation with the status that it should have.
    pub(super) fn reservation_statuses(
        &self,
    ) -> impl Iterator<Item = (&PbsReservation, PbsReservationStatus)> {
        self.reservations.entries.values().map(|Entry { object, plan, problem }| {
            let window = plan.windows.first();
            let state =
                window.map_or(
                    "Over",
                    |window| if window.start <= self.now { "Active" } else { "Pending" },
                );
            let earlier = object.status.as_ref().map_or(&[][..], |status| &status.conditions);
            let status = PbsReservationStatus {
                observed_generation: object.metadata.generation.unwrap_or(0),
                from: window.map(|window| window.start),
                until: window.map(|window| window.end),
                nodes: plan.nodes.iter().map(NodeName::to_string).collect(),
                node_count: plan.nodes.len() as u64,
                conditions: self.health(state, problem.clone(), earlier),
            };
            (object, status)
        })
    }
}
