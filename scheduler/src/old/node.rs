//! One node's books: what it offers, what is held, and which cores and memory to give next.

use std::{borrow::Cow, collections::BTreeMap};

use pbs_syntax::{Chunk, Domain, IndexSet, NodeName, Size, Slice};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Node {
    pub properties: Vec<String>,
    /// Whether jobs may start here now.
    pub available: bool,
    /// Whether its slots are threads rather than cores.
    pub threads: bool,
    /// Batch's part, if the node also runs pods.
    pub share: Option<Share>,
    /// The most slots that batch may ever have of those on offer.
    pub ceiling: Option<u64>,
    /// Slots that are not on offer, though the memory that goes with them is.
    pub kept_cores: u64,
    domains: Vec<Domain>,
    /// Holders of each core. After a restart an ended run and its successor may both be on record.
    holders: BTreeMap<u32, u32>,
    gpu_holders: BTreeMap<u32, u32>,
    charged: Vec<u64>,
    free: IndexSet,
}

use crate::{Amount, Share};

/// What the chunks placed on one node add up to.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Demand {
    cores: u64,
    gpus: u64,
    memory: u64,
    ranks: u32,
    unbounded: bool,
}

impl Node {
    /// Sets what the node offers. What is held stays held.
    pub fn offer(&mut self, domains: Vec<Domain>) {
        let cores = domains.iter().flat_map(|domain| domain.cores.iter());
        self.free = cores.filter(|core| !self.holders.contains_key(core)).collect();
        self.domains = domains;
    }

    pub fn cores(&self) -> u64 {
        self.offered_cores().min(self.ceiling.unwrap_or(u64::MAX))
    }

    fn offered_cores(&self) -> u64 {
        self.domains.iter().map(|domain| domain.cores.len()).sum()
    }

    pub fn used(&self) -> Amount {
        Amount { cores: self.holders.len() as u64, memory: self.charged.iter().sum() }
    }

    /// This many cores with the memory that goes with them.
    pub fn share_of(&self, cores: u64) -> Amount {
        Amount {
            cores,
            memory: Size(self.memory().0 / (self.offered_cores() + self.kept_cores).max(1))
                .roughly()
                .0
                * cores,
        }
    }

    fn free_slots(&self) -> Cow<'_, IndexSet> {
        match self.share.as_ref().and_then(|share| share.only.as_ref()) {
            Some(only) => Cow::Owned(self.free.intersection(only)),
            None => Cow::Borrowed(&self.free),
        }
    }

    pub fn free_cores(&self) -> u64 {
        let most =
            self.share.as_ref().map(|share| share.held.cores).into_iter().chain(self.ceiling).min();
        self.free_slots()
            .len()
            .min(most.unwrap_or(u64::MAX).saturating_sub(self.holders.len() as u64))
    }

    pub fn gpus(&self) -> u64 {
        self.domains.iter().map(|domain| domain.gpus.len()).sum()
    }

    fn free_gpus_in(&self, domain: usize) -> impl Iterator<Item = u32> {
        self.domains[domain].gpus.iter().filter(|gpu| !self.gpu_holders.contains_key(gpu))
    }

    pub fn memory(&self) -> Size {
        Size(self.domains.iter().map(|domain| domain.memory.0).sum())
    }

    pub fn free_memory(&self) -> Size {
        let free: u64 = (0..self.domains.len()).map(|domain| self.free_memory_in(domain)).sum();
        Size(
            self.share.as_ref().map_or(free, |share| {
                free.min(share.held.memory.saturating_sub(self.used().memory))
            }),
        )
    }

    fn free_memory_in(&self, domain: usize) -> u64 {
        self.domains[domain].memory.0.saturating_sub(self.charged.get(domain).copied().unwrap_or(0))
    }

    pub(crate) fn book(&mut self, slice: &Slice) {
        slice.cores.iter().for_each(|core| *self.holders.entry(core).or_default() += 1);
        slice.gpus.iter().for_each(|gpu| *self.gpu_holders.entry(gpu).or_default() += 1);
        self.free.remove_all(&slice.cores);
        self.charged.resize(self.charged.len().max(slice.memory.len()), 0);
        self.charged.iter_mut().zip(&slice.memory).for_each(|(charged, size)| *charged += size.0);
    }

    pub(crate) fn release(&mut self, slice: &Slice) {
        for core in slice.cores.iter() {
            match self.holders.get_mut(&core) {
                Some(holders @ 2..) => *holders -= 1,
                _ => {
                    self.holders.remove(&core);
                    if self.domains.iter().any(|domain| domain.cores.contains(core)) {
                        self.free.insert(core);
                    }
                }
            }
        }
        slice
            .gpus
            .iter()
            .for_each(|gpu| _ = self.gpu_holders.entry(gpu).and_modify(|holders| *holders -= 1));
        self.gpu_holders.retain(|_, holders| *holders > 0);
        for (charged, size) in self.charged.iter_mut().zip(&slice.memory) {
            *charged = charged.saturating_sub(size.0);
        }
    }

    /// This node with no job running on it.
    pub(crate) fn emptied(&self) -> Self {
        let mut node = Self {
            holders: BTreeMap::new(),
            gpu_holders: BTreeMap::new(),
            charged: Vec::new(),
            ..self.clone()
        };
        node.offer(self.domains.clone());
        node
    }

    /// This node as if batch held all that it could.
    pub(crate) fn stretched(mut self) -> Self {
        self.share.iter_mut().for_each(|share| (share.held, share.only) = (share.reachable, None));
        self
    }

    pub(crate) fn is_called(&self, own_name: &NodeName, name: &str) -> bool {
        own_name.answers_to(name) || self.properties.iter().any(|property| property == name)
    }

    /// How many copies of `chunk` fit beside `demand`.
    pub(crate) fn room_for(&self, chunk: &Chunk, demand: Demand) -> u64 {
        let free_gpus =
            || (0..self.domains.len()).flat_map(|domain| self.free_gpus_in(domain)).count() as u64;
        let by_gpus = if chunk.gpus == 0 {
            u64::MAX
        } else {
            free_gpus().saturating_sub(demand.gpus) / u64::from(chunk.gpus)
        };
        let by_cores =
            by_gpus.min(self.free_cores().saturating_sub(demand.cores) / u64::from(chunk.cores));
        if by_cores == 0 {
            return 0;
        }
        by_cores.min(self.free_memory().0.saturating_sub(demand.memory) / self.charge(chunk).max(1))
    }

    /// A chunk that names no memory is charged its cores' share of the node's.
    fn charge(&self, chunk: &Chunk) -> u64 {
        chunk.memory.map_or_else(|| self.share_of(chunk.cores.into()).memory, |size| size.0)
    }

    pub(crate) fn add(&self, demand: &mut Demand, chunk: &Chunk, copies: u32) {
        demand.cores += u64::from(chunk.cores) * u64::from(copies);
        demand.gpus += u64::from(chunk.gpus) * u64::from(copies);
        demand.memory += self.charge(chunk) * u64::from(copies);
        demand.ranks += chunk.ranks * copies;
        demand.unbounded |= chunk.memory.is_none();
    }

    /// Picks cores and memory for a demand that fits: from the fullest NUMA domain that holds all
    /// of it, or else from as few domains as possible. A domain with the GPUs comes first.
    pub(crate) fn carve(&self, name: &NodeName, mut demand: Demand, exclusive: bool) -> Slice {
        if exclusive {
            demand.cores = self.free_cores();
        }
        let free: Vec<_> = self
            .domains
            .iter()
            .map(|domain| domain.cores.intersection(&self.free_slots()))
            .collect();
        let mut order: Vec<_> = (0..free.len()).collect();
        order.sort_by_key(|&domain| {
            let cores = free[domain].len();
            let holds_all = cores >= demand.cores && self.free_memory_in(domain) >= demand.memory;
            let lacks_gpus = demand.gpus.saturating_sub(self.free_gpus_in(domain).count() as u64);
            (lacks_gpus, if holds_all { cores } else { u64::MAX - cores })
        });
        let cores: IndexSet = order
            .iter()
            .flat_map(|&domain| free[domain].iter())
            .take(demand.cores as usize)
            .collect();

        // Each domain first gives memory in proportion to its cores, so that all of them have some near.
        let mut memory = vec![Size(0); free.len()];
        let mut needed = demand.memory;
        for in_proportion in [true, false] {
            for &domain in &order {
                let near = demand.memory / demand.cores * free[domain].intersection(&cores).len();
                let wanted = if in_proportion { near } else { needed };
                let taken = wanted.min(self.free_memory_in(domain) - memory[domain].0);
                memory[domain].0 += taken;
                needed -= taken;
            }
        }
        Slice {
            node: name.clone(),
            cores,
            gpus: order
                .iter()
                .flat_map(|&domain| self.free_gpus_in(domain))
                .take(demand.gpus as usize)
                .collect(),
            threads: self.threads,
            fenced: self.share.is_some(),
            memory,
            bounded: !demand.unbounded,
            ranks: demand.ranks,
        }
    }
}
