//! One node's books: what it offers, what is held, and which cores and memory to give next.

use std::{borrow::Cow, collections::BTreeMap};

use pbs_syntax::{Domain, IndexSet, NodeName, Size, Slice};

use crate::room::Demand;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Node {
    pub properties: Vec<String>,
    /// The network switch that it hangs on.
    pub switch: Option<String>,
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
    held: IndexSet,
    /// After a restart an ended run and its successor may both be on record for a core.
    further_holders: BTreeMap<u32, u32>,
    gpu_holders: BTreeMap<u32, u32>,
    charged: Vec<u64>,
    free: IndexSet,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Amount {
    pub cores: u64,
    pub memory: u64,
}

impl Amount {
    pub fn of(slice: &Slice) -> Self {
        Self { cores: slice.cores.len(), memory: slice.memory.iter().map(|size| size.0).sum() }
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Share {
    /// What is kept from pods now. Jobs start only within it.
    pub held: Amount,
    /// The slots that it consists of, if the kubelet chooses them.
    pub only: Option<IndexSet>,
    /// What could be held, as pods have not asked for it.
    pub reachable: Amount,
    /// What pods have asked for.
    pub pods: Amount,
}

impl Node {
    /// Sets what the node offers. What is held stays held.
    pub fn offer(&mut self, domains: Vec<Domain>) {
        self.free = IndexSet::default();
        domains.iter().for_each(|domain| self.free.add_all(&domain.cores));
        self.free.remove_all(&self.held);
        self.domains = domains;
    }

    pub fn cores(&self) -> u64 {
        self.offered_cores().min(self.ceiling.unwrap_or(u64::MAX))
    }

    fn offered_cores(&self) -> u64 {
        self.domains.iter().map(|domain| domain.cores.len()).sum()
    }

    pub fn used(&self) -> Amount {
        Amount { cores: self.held.len(), memory: self.charged.iter().sum() }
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
        self.free_slots().len().min(most.unwrap_or(u64::MAX).saturating_sub(self.held.len()))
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
        self.book_cores(&slice.cores);
        slice.gpus.iter().for_each(|gpu| *self.gpu_holders.entry(gpu).or_default() += 1);
        self.charged.resize(self.charged.len().max(slice.memory.len()), 0);
        self.charged.iter_mut().zip(&slice.memory).for_each(|(charged, size)| *charged += size.0);
    }

    pub(crate) fn book_cores(&mut self, cores: &IndexSet) {
        let again = self.held.intersection(cores);
        again.iter().for_each(|core| *self.further_holders.entry(core).or_default() += 1);
        self.held.add_all(cores);
        self.free.remove_all(cores);
    }

    pub(crate) fn release_cores(&mut self, cores: &IndexSet) {
        let mut freed = cores.clone();
        self.further_holders.retain(|core, holders| {
            if cores.contains(*core) {
                freed.remove(*core);
                *holders -= 1;
            }
            *holders > 0
        });
        self.held.remove_all(&freed);
        for domain in &self.domains {
            self.free.add_all(&domain.cores.intersection(&freed));
        }
    }

    pub(crate) fn release_memory_and_gpus(&mut self, slice: &Slice) {
        slice
            .gpus
            .iter()
            .for_each(|gpu| _ = self.gpu_holders.entry(gpu).and_modify(|holders| *holders -= 1));
        self.gpu_holders.retain(|_, holders| *holders > 0);
        for (charged, size) in self.charged.iter_mut().zip(&slice.memory) {
            *charged = charged.saturating_sub(size.0);
        }
    }

    /// Whether all of `cores` could be given out now.
    pub(crate) fn has_free(&self, cores: &IndexSet) -> bool {
        self.free_among(cores) == cores.len()
    }

    pub(crate) fn free_among(&self, cores: &IndexSet) -> u64 {
        self.free_slots().intersection(cores).len()
    }

    /// How many of `cores` no run holds.
    pub(crate) fn unheld_among(&self, cores: &IndexSet) -> u64 {
        self.free.intersection(cores).len()
    }

    /// Picks cores and memory for a demand that fits: from the fullest NUMA domain that holds all
    /// of it, or else from as few domains as possible. A domain with the GPUs comes first.
    /// Cores of `spared` are taken only if the others are too few.
    pub(crate) fn carve(&self, name: &NodeName, wanted: Demand, spared: &IndexSet) -> Slice {
        let demand = Amount { cores: wanted.room.cores as u64, memory: wanted.room.memory as u64 };
        let gpus = wanted.room.gpus as u64;
        let mut slots = self.free_slots();
        if !spared.is_empty() && slots.len() - self.free_among(spared) >= demand.cores {
            slots.to_mut().remove_all(spared);
        }
        let free: Vec<_> =
            self.domains.iter().map(|domain| domain.cores.intersection(&slots)).collect();
        let mut order: Vec<_> = (0..free.len()).collect();
        order.sort_by_key(|&domain| {
            let cores = free[domain].len();
            let holds_all = cores >= demand.cores && self.free_memory_in(domain) >= demand.memory;
            let lacks_gpus = gpus.saturating_sub(self.free_gpus_in(domain).count() as u64);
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
                .take(gpus as usize)
                .collect(),
            threads: self.threads,
            fenced: self.share.is_some(),
            memory,
            bounded: !wanted.unbounded,
            ranks: wanted.ranks,
        }
    }
}
