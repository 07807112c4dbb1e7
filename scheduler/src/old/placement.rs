//! Finds nodes for all the chunks of a request, or for none.

use std::{cmp::Reverse, collections::VecDeque};

use pbs_syntax::{Chunk, NodeName, Request, Slice, Spread};

use super::node::{Demand, Node};

type Named<'a> = (&'a NodeName, &'a Node);

/// Nodes are filled in the order given, which keeps the later ones whole for wide jobs.
/// The first slice holds the request's first chunk, where the script runs.
pub(crate) fn place<'a>(
    nodes: impl Iterator<Item = Named<'a>>,
    request: &Request,
) -> Option<Vec<Slice>> {
    let mut usable = nodes.filter(|(_, node)| match node.free_cores() {
        0 => false,
        free => !request.exclusive || free == node.cores(),
    });
    if request.spread == Spread::Pack || request.node_count() == 1 {
        usable.find_map(|node| Layout::new(&[node], request).complete())
    } else {
        Layout::new(&usable.collect::<Vec<_>>(), request).complete()
    }
}

struct Layout<'a> {
    nodes: &'a [Named<'a>],
    request: &'a Request,
    /// For each node in use, the earliest chunk on it and what they all add up to.
    used: Vec<Option<(usize, Demand)>>,
}

impl<'a> Layout<'a> {
    fn new(nodes: &'a [Named<'a>], request: &'a Request) -> Self {
        Self { nodes, request, used: vec![None; nodes.len()] }
    }

    fn complete(mut self) -> Option<Vec<Slice>> {
        self.match_chunks_to_own_nodes()?;
        self.pack_other_chunks()?;
        let mut used: Vec<_> = self
            .nodes
            .iter()
            .zip(&self.used)
            .filter_map(|(node, used)| Some((node, (*used)?)))
            .collect();
        used.sort_by_key(|(_, (chunk, _))| *chunk);
        let exclusive = self.request.exclusive;
        Some(
            used.into_iter()
                .map(|((name, node), (_, demand))| node.carve(name, demand, exclusive))
                .collect(),
        )
    }

    fn room(&self, node: usize, chunk: &Chunk) -> u64 {
        let (name, books) = self.nodes[node];
        if !chunk.names.iter().all(|wanted| books.is_called(name, wanted)) {
            return 0;
        }
        books.room_for(chunk, self.used[node].map(|(_, demand)| demand).unwrap_or_default())
    }

    fn put(&mut self, node: usize, chunk: usize, copies: u32) {
        let (earliest, demand) = self.used[node].get_or_insert((chunk, Demand::default()));
        *earliest = chunk.min(*earliest);
        self.nodes[node].1.add(demand, &self.request.chunks[chunk], copies);
    }

    /// A bipartite matching: first fit alone would give `1+1:big` the only big node for its first part.
    fn match_chunks_to_own_nodes(&mut self) -> Option<()> {
        let chunks = &self.request.chunks;
        let fitting = |chunk: &Chunk| -> Vec<usize> {
            (0..self.nodes.len())
                .filter(|&node| chunk.own_node && self.room(node, chunk) > 0)
                .collect()
        };
        let fitting: Vec<_> = chunks.iter().map(fitting).collect();
        let mut owners = vec![None; self.nodes.len()];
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
        let request = self.request;
        let mut chunks: Vec<_> =
            request.chunks.iter().enumerate().filter(|(_, chunk)| !chunk.own_node).collect();
        chunks.sort_by_key(|(_, chunk)| Reverse((chunk.names.len(), chunk.cores, chunk.memory)));
        for (index, chunk) in chunks {
            let mut left = chunk.count;
            let mut nodes = 0..self.nodes.len();
            while left > 0 {
                let node = nodes.next()?;
                let copies = self.room(node, chunk).min(left.into()) as u32;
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
