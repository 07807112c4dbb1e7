//! Finds nodes for all the chunks of a request, or for none.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, VecDeque},
};

use pbs_syntax::{Request, Spread};

use crate::{
    room::{Demand, Room},
    site::Site,
};

/// A node's position, and the room that may be used there.
pub(crate) type Offer = (usize, Room);
/// The first node has the request's first chunk, where the script runs.
pub(crate) type Layout = Vec<(usize, Demand)>;

/// How many chunks there is room for under a switch, and on which nodes.
type Switch = (i64, Vec<Offer>);

/// A switch is looked for among this many nodes first, or each start would cost a walk over the cluster.
const FIRST_LOOK: usize = 256;

pub(crate) fn cores_of(layout: &Layout) -> i64 {
    layout.iter().map(|(_, demand)| demand.room.cores).sum()
}

#[derive(Clone, Copy)]
pub(crate) struct Placer<'a> {
    pub sites: &'a [Site],
    pub request: &'a Request,
    /// What every node must be called.
    pub need_nodes: &'a [String],
}

impl Placer<'_> {
    /// Nodes are filled in the order given.
    pub fn place(&self, offers: impl Iterator<Item = Offer>) -> Option<Layout> {
        let mut usable = self.usable(offers);
        if self.needs_one_node() {
            return usable.find_map(|offer| self.lay_out(&[offer]));
        }
        let [chunk] = self.request.chunks.as_slice() else {
            return self.lay_out(&usable.collect::<Vec<_>>());
        };
        let (mut taken, mut missing) = (Vec::new(), i64::from(chunk.count));
        while missing > 0 {
            let offer = usable.next()?;
            missing -= self.sites[offer.0].copies_of(chunk, offer.1);
            taken.push(offer);
        }
        self.lay_out(&taken)
    }

    pub fn fits(&self, offers: impl Iterator<Item = Offer>) -> bool {
        match self.request.chunks.as_slice() {
            [chunk] if !self.needs_one_node() => {
                let mut missing = i64::from(chunk.count);
                self.usable(offers).any(|(site, room)| {
                    missing -= self.sites[site].copies_of(chunk, room);
                    missing <= 0
                })
            }
            _ => self.place(offers).is_some(),
        }
    }

    /// Like [`Self::place`], under as few switches as it can: one that holds it all, the less
    /// room the better, or else the roomiest first.
    pub fn place_near(&self, offers: impl Iterator<Item = Offer>) -> Option<Layout> {
        if self.needs_one_node() {
            return self.place(offers);
        }
        let needed = self.request.node_count() as i64;
        let under_one = |switches: &[Switch]| {
            let mut large = switches.iter().filter(|(copies, _)| *copies >= needed);
            large.find_map(|(_, offers)| self.place(offers.iter().copied()))
        };
        let mut rest = self.usable(offers);
        let mut usable = Vec::from_iter(rest.by_ref().take(FIRST_LOOK));
        if usable.len() == FIRST_LOOK
            && let Some(layout) = under_one(&self.by_switch(&usable).0)
        {
            return Some(layout);
        }
        usable.extend(rest);
        let (switches, strays) = self.by_switch(&usable);
        under_one(&switches).or_else(|| {
            self.place(switches.iter().rev().flat_map(|(_, offers)| offers).chain(&strays).copied())
        })
    }

    /// The switches, least room first, and the nodes with none, which are not known to be near each other.
    fn by_switch(&self, offers: &[Offer]) -> (Vec<Switch>, Vec<Offer>) {
        let mut switches = BTreeMap::<_, Switch>::new();
        let switch_of = |position: usize| self.sites[position].node.switch.as_deref();
        // Idle nodes come in order of name, and so mostly switch by switch, which saves look-ups.
        for neighbours in offers.chunk_by(|one, next| switch_of(one.0) == switch_of(next.0)) {
            let (copies, offers) = switches.entry(switch_of(neighbours[0].0)).or_default();
            for &(position, room) in neighbours {
                let (site, chunks) = (&self.sites[position], self.request.chunks.iter());
                *copies += chunks.map(|chunk| site.copies_of(chunk, room)).sum::<i64>();
            }
            offers.extend_from_slice(neighbours);
        }
        let strays = switches.remove(&None).unwrap_or_default().1;
        let mut switches = Vec::from_iter(switches.into_values());
        switches.sort_by_key(|(copies, _)| *copies);
        (switches, strays)
    }

    pub fn needs_one_node(&self) -> bool {
        self.request.spread == Spread::Pack || self.request.node_count() == 1
    }

    /// Whether some chunk could go there.
    pub fn is_usable(&self, (position, room): Offer) -> bool {
        let site = &self.sites[position];
        let mut chunks = self.request.chunks.iter();
        (!self.request.exclusive || room.cores >= site.whole.cores)
            && chunks.any(|chunk| room.covers(site.charge(chunk)) && site.has_all(&chunk.names))
            && site.has_all(self.need_nodes)
    }

    fn usable(&self, offers: impl Iterator<Item = Offer>) -> impl Iterator<Item = Offer> {
        offers.filter(|offer| offer.1.cores > 0 && self.is_usable(*offer))
    }

    fn lay_out(&self, offers: &[Offer]) -> Option<Layout> {
        let mut draft = Draft { placer: self, offers, used: vec![None; offers.len()] };
        draft.match_chunks_to_own_nodes()?;
        draft.pack_other_chunks()?;
        let used = offers.iter().zip(draft.used);
        let mut used: Vec<_> = used.filter_map(|((site, _), used)| Some((*site, used?))).collect();
        used.sort_by_key(|(_, (chunk, _))| *chunk);
        let finish = |(site, (_, mut demand)): (usize, (usize, Demand))| {
            if self.request.exclusive {
                demand.room.cores = self.sites[site].whole.cores;
            }
            (site, demand)
        };
        Some(used.into_iter().map(finish).collect())
    }
}

struct Draft<'a> {
    placer: &'a Placer<'a>,
    offers: &'a [Offer],
    /// For each node in use, the earliest chunk on it and what they all add up to.
    used: Vec<Option<(usize, Demand)>>,
}

impl Draft<'_> {
    fn copies(&self, node: usize, chunk: usize) -> i64 {
        let (site, room) = self.offers[node];
        let used = self.used[node].map(|(_, demand)| demand.room).unwrap_or_default();
        self.placer.sites[site].copies_of(&self.placer.request.chunks[chunk], room - used)
    }

    fn put(&mut self, node: usize, index: usize, copies: u32) {
        let (site, chunk) = (self.offers[node].0, &self.placer.request.chunks[index]);
        let (earliest, demand) = self.used[node].get_or_insert((index, Demand::default()));
        *earliest = index.min(*earliest);
        demand.room += self.placer.sites[site].charge(chunk).times(copies.into());
        demand.ranks += chunk.ranks * copies;
        demand.unbounded |= chunk.memory.is_none();
    }

    /// A bipartite matching: first fit alone would give `1+1:big` the only big node for its first part.
    fn match_chunks_to_own_nodes(&mut self) -> Option<()> {
        let chunks = &self.placer.request.chunks;
        let fitting = |chunk: usize| -> Vec<usize> {
            (0..self.offers.len())
                .filter(|&node| chunks[chunk].own_node && self.copies(node, chunk) > 0)
                .collect()
        };
        let fitting: Vec<_> = (0..chunks.len()).map(fitting).collect();
        let mut owners = vec![None; self.offers.len()];
        for (index, chunk) in chunks.iter().enumerate().filter(|(_, chunk)| chunk.own_node) {
            let mut untried = fitting[index].iter();
            for _ in 0..chunk.count {
                match untried.find(|&&node| owners[node].is_none()) {
                    Some(&node) => owners[node] = Some(index),
                    None => make_way(index, &fitting, &mut owners)?,
                }
            }
        }
        for (node, owner) in owners.into_iter().enumerate() {
            if let Some(chunk) = owner {
                self.put(node, chunk, 1);
            }
        }
        Some(())
    }

    /// First fit, the chunks that are hardest to place first.
    fn pack_other_chunks(&mut self) -> Option<()> {
        let chunks = self.placer.request.chunks.iter();
        let mut chunks: Vec<_> = chunks.enumerate().filter(|(_, chunk)| !chunk.own_node).collect();
        chunks.sort_by_key(|(_, chunk)| Reverse((chunk.names.len(), chunk.cores, chunk.memory)));
        for (index, chunk) in chunks {
            let mut left = chunk.count;
            let mut nodes = 0..self.offers.len();
            while left > 0 {
                let node = nodes.next()?;
                let copies = self.copies(node, index).min(left.into()) as u32;
                if copies > 0 {
                    self.put(node, index, copies);
                    left -= copies;
                }
            }
        }
        Some(())
    }
}

/// Wins one more node for `wanting` by moving other chunks along to a node that is still free.
fn make_way(wanting: usize, fitting: &[Vec<usize>], owners: &mut [Option<usize>]) -> Option<()> {
    // For each chunk reached: the chunk that wants one of its nodes, and that node.
    let mut displaced_by = vec![None; fitting.len()];
    let mut frontier = VecDeque::from([wanting]);
    while let Some(chunk) = frontier.pop_front() {
        for &node in &fitting[chunk] {
            match owners[node] {
                Some(owner) if owner == wanting || displaced_by[owner].is_some() => {}
                Some(owner) => {
                    displaced_by[owner] = Some((chunk, node));
                    frontier.push_back(owner);
                }
                None => {
                    let mut step = Some((chunk, node));
                    while let Some((chunk, node)) = step {
                        owners[node] = Some(chunk);
                        step = displaced_by[chunk];
                    }
                    return Some(());
                }
            }
        }
    }
    None
}
