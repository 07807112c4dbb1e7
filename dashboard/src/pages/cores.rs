//! Who has each of a node's slots, socket by socket.

use std::collections::BTreeMap;

use crate::{NodeDetail, Tenant};

/// As many as there are `j` classes in the style sheet.
const COLOURS: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Holder {
    /// The tenant at this position.
    Job(usize),
    Pods,
    System,
    Free,
}

impl Holder {
    pub fn class(self) -> String {
        match self {
            Self::Job(position) => format!("j{}", position % COLOURS),
            other => format!("{other:?}").to_lowercase(),
        }
    }
}

/// The slots that share a socket and a NUMA node.
pub struct Group {
    pub title: String,
    pub slots: Vec<(u32, Holder)>,
}

pub fn groups(node: &NodeDetail) -> Vec<Group> {
    let Some(facts) = &node.status.facts else { return Vec::new() };
    let sockets = node.summary.readings.as_ref().map_or(&[][..], |readings| &readings.sockets);
    let mut places = BTreeMap::<_, Vec<_>>::new();
    for (numa, domain) in facts.domains.iter().enumerate() {
        for core in domain.cores.iter() {
            let Some(cpus) = facts.cores.get(core as usize) else { break };
            let socket =
                sockets.iter().position(|socket| cpus.iter().any(|cpu| socket.contains(cpu)));
            let slots = if node.has_thread_slots { cpus.iter().collect() } else { vec![core] };
            let held = slots.into_iter().map(|slot| (slot, holder_of(node, slot)));
            places.entry((socket, numa)).or_default().extend(held);
        }
    }
    // Pods run on any core that no job holds. They are drawn on those that jobs would get last.
    let free = places.values_mut().flatten().rev().filter(|(_, holder)| *holder == Holder::Free);
    free.take(node.pod_slots as usize).for_each(|(_, holder)| *holder = Holder::Pods);

    let group = |((socket, numa), slots)| Group {
        title: match socket {
            Some(socket) => format!("Socket {socket} · NUMA node {numa}"),
            None => format!("NUMA node {numa}"),
        },
        slots,
    };
    places.into_iter().map(group).collect()
}

fn holder_of(node: &NodeDetail, slot: u32) -> Holder {
    let has_it = |tenant: &Tenant| !tenant.is_suspended && tenant.slice.cores.contains(slot);
    match node.tenants.iter().position(has_it) {
        Some(position) => Holder::Job(position),
        None if node.offered.contains(slot) => Holder::Free,
        None => Holder::System,
    }
}
