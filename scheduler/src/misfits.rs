//! Remembers what has found no room in a pass. Room only shrinks, so nothing larger need be tried.

use std::hash::{DefaultHasher, Hash, Hasher};

use pbs_syntax::Request;

use crate::{Seconds, reservation::Gate};

/// A request in brief. Of two of the same kind, the one with no smaller size is no easier to place.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Shape {
    kind: u64,
    /// Copies, cores, memory and GPUs of the first chunk.
    size: [u64; 4],
    pub cores: i64,
    /// No node with fewer free cores is of any use.
    pub least_cores: i64,
}

impl Shape {
    pub fn of(request: &Request) -> Self {
        let mut kind = DefaultHasher::new();
        (request.spread as u8, request.exclusive).hash(&mut kind);
        let mut size = [0; 4];
        for (index, chunk) in request.chunks.iter().enumerate() {
            (&chunk.names, chunk.own_node, chunk.memory.is_some()).hash(&mut kind);
            let memory = chunk.memory.map_or(0, |size| size.0);
            let amounts = [chunk.count.into(), chunk.cores.into(), memory, chunk.gpus.into()];
            if index == 0 { size = amounts } else { amounts.hash(&mut kind) }
        }
        let least_cores = request.chunks.iter().map(|chunk| chunk.cores).min().unwrap_or(1).into();
        let cores = request.cores().min(1 << 50) as i64;
        Self { kind: kind.finish(), size, cores, least_cores }
    }
}

/// All that decides whether a job finds room.
#[derive(Clone)]
pub(crate) struct Attempt {
    pub shape: Shape,
    /// Stands for the queue, which may bind it to nodes and lets it preempt.
    pub queue: usize,
    pub gate: Gate,
    /// Measures of how long it stays. Longer is never easier.
    pub lengths: [Seconds; 3],
}

#[derive(Default)]
pub(crate) struct Misfits(Vec<Attempt>);

impl Attempt {
    fn is_no_easier_than(&self, other: &Self) -> bool {
        self.shape.kind == other.shape.kind
            && self.shape.size.iter().zip(other.shape.size).all(|(own, other)| *own >= other)
            && self.lengths.iter().zip(other.lengths).all(|(own, other)| *own >= other)
            && self.queue == other.queue
            && self.gate.only == other.gate.only
            // Comparing empty slices with `==` calls memcmp, which some processors take long over.
            && self.gate.closed.iter().eq(&other.gate.closed)
    }
}

impl Misfits {
    pub fn rule_out(&self, attempt: &Attempt) -> bool {
        self.0.iter().any(|failed| attempt.is_no_easier_than(failed))
    }

    pub fn add(&mut self, attempt: Attempt) {
        self.0.retain(|failed| !failed.is_no_easier_than(&attempt));
        self.0.push(attempt);
    }
}
