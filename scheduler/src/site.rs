//! A node as a pass sees it: amounts that are kept ready, and who leaves when.

use pbs_syntax::{Chunk, IndexSet, NodeName, RunId, Slice};

use crate::{Node, Reservation, Seconds, history::Estimate, room::Room};

pub(crate) struct Site {
    pub name: NodeName,
    pub node: Node,
    pub tenants: Vec<Tenant>,
    /// Positions of the reservations that it is in.
    pub reserved_by: Vec<usize>,
    /// What it offers, were there no jobs and no pods.
    pub whole: Room,
    /// What batch could have of that beside the pods.
    pub most: Room,
    /// What the runs leave of `most`.
    pub reach: Room,
    /// The part of `reach` that can be given out now. On a shared node, ballast decides.
    pub ready: Room,
    /// What is left of `most` when only the runs that stay suspended are there.
    pub eventual: Room,
    memory_per_core: u64,
}

/// A run's part of a node.
#[derive(Clone, Copy)]
pub(crate) struct Tenant {
    pub run: RunId,
    /// With the cores that it has given up, if it is suspended.
    pub room: Room,
    pub span: Span,
    pub presence: Presence,
    pub is_exclusive: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Presence {
    Running,
    /// It is being ended.
    Leaving,
    /// It has been told to give up its cores.
    Pausing,
    Suspended,
    /// Suspended, and waiting for its cores.
    Resuming,
}

/// How long something runs.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Span {
    /// The start, moved on by the time spent suspended.
    pub since: Seconds,
    pub walltime: Option<Seconds>,
    pub expected: Seconds,
    pub hopeful: Seconds,
}

impl Span {
    pub fn new(since: Seconds, walltime: Option<Seconds>, estimate: Estimate) -> Self {
        Self { since, walltime, expected: estimate.run_time, hopeful: estimate.hopeful }
    }

    /// A guess, which doubles each time that it is outlived.
    pub fn expected_end(&self, now: Seconds) -> Seconds {
        let mut length = self.expected.max(1);
        while self.since + length <= now {
            length *= 2;
        }
        (self.since + length.min(self.walltime.unwrap_or(length))).max(now)
    }

    pub fn latest_end(&self, now: Seconds) -> Option<Seconds> {
        Some((self.since + self.walltime?).max(now))
    }
}

impl Tenant {
    pub fn room_of(slice: &Slice) -> Room {
        Room::new(slice.cores.len(), crate::Amount::of(slice).memory, slice.gpus.len())
    }

    pub fn has_cores(&self) -> bool {
        !matches!(self.presence, Presence::Suspended | Presence::Resuming)
    }
}

impl Site {
    pub fn new(name: NodeName, reservations: &[Reservation]) -> Self {
        let none = Room::default();
        let mut site = Self {
            name,
            node: Node::default(),
            tenants: Vec::new(),
            reserved_by: Vec::new(),
            whole: none,
            most: none,
            reach: none,
            ready: none,
            eventual: none,
            memory_per_core: 0,
        };
        site.note_reservations(reservations);
        site
    }

    pub fn note_reservations(&mut self, reservations: &[Reservation]) {
        let is_in = |&index: &usize| reservations[index].nodes.contains(&self.name);
        self.reserved_by = (0..reservations.len()).filter(is_in).collect();
    }

    /// Works the amounts out anew. Call it after any change to the node or its tenants.
    pub fn measure(&mut self) {
        let node = &self.node;
        self.memory_per_core = node.share_of(1).memory;
        self.whole = Room::new(node.cores(), node.memory().0, node.gpus());
        self.most = node.share.as_ref().map_or(self.whole, |share| {
            self.whole.min(Room::new(share.reachable.cores, share.reachable.memory, u64::MAX))
        });
        (self.reach, self.eventual) = (self.most, self.most);
        for tenant in &self.tenants {
            self.reach -= self.taken_by(tenant);
            if matches!(tenant.presence, Presence::Suspended | Presence::Pausing) {
                self.eventual -= Room { cores: 0, ..tenant.room };
            }
        }
        self.ready = self.reach.min(Room::new(node.free_cores(), node.free_memory().0, u64::MAX));
    }

    /// What others cannot have because of `tenant`.
    pub fn taken_by(&self, tenant: &Tenant) -> Room {
        match tenant {
            _ if !tenant.has_cores() => Room { cores: 0, ..tenant.room },
            // Also the cores that the node has gained since.
            Tenant { is_exclusive: true, room, .. } => {
                Room { cores: room.cores.max(self.whole.cores), ..*room }
            }
            Tenant { room, .. } => *room,
        }
    }

    pub fn is_called(&self, name: &str) -> bool {
        self.name.answers_to(name) || self.node.properties.iter().any(|property| property == name)
    }

    pub fn has_all(&self, names: &[String]) -> bool {
        names.iter().all(|name| self.is_called(name))
    }

    /// What one copy of `chunk` takes here. One that names no memory is charged its cores' share.
    pub fn charge(&self, chunk: &Chunk) -> Room {
        let share = || self.memory_per_core.saturating_mul(chunk.cores.into());
        let memory = chunk.memory.map_or_else(share, |size| size.0);
        Room::new(chunk.cores.into(), memory, chunk.gpus.into())
    }

    pub fn copies_of(&self, chunk: &Chunk, room: Room) -> i64 {
        let charge = self.charge(chunk);
        match room.covers(charge) && self.has_all(&chunk.names) {
            true if chunk.own_node => 1,
            true => room.copies_of(charge),
            false => 0,
        }
    }
}

impl crate::Scheduler {
    /// The cores on a node that suspended runs were on.
    pub(crate) fn cores_of_suspended(&self, site: &Site) -> IndexSet {
        let mut cores = IndexSet::default();
        for tenant in site.tenants.iter().filter(|tenant| !tenant.has_cores()) {
            let part = self.runs.get(&tenant.run).and_then(|run| run.parts.get(&site.name));
            part.into_iter().for_each(|part| cores.add_all(&part.slice.cores));
        }
        cores
    }
}
