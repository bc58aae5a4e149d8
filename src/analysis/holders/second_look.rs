//! Looks again at the blocks that no root was seen to reach.
//!
//! The process runs while it is read. It can move a pointer from memory that has yet to be read to
//! memory that has been, and it can free a block that was listed as in use. So a block stays a
//! suspect only if it is still in use, has not been written to, and nothing but other suspects
//! points to it. A look can miss a pointer as the first reading did, but it only ever adds to what
//! is known, and so each leaves a part of the mistakes of the last.

use super::edges::Edge;
use super::graph::Graph;
use super::late::LatePointers;
use super::pointers::{Checksum, Pointers};
use super::roots::{HolderNames, Roots};
use super::sweep::{Sight, Sweep};
use super::table::BlockId;
use super::tree::{NodeId, Tree};
use crate::allocators::heap::{BlockList, Place};
use anyhow::Result;

pub struct Look<'a, 't> {
    graph: &'a Graph,
    tree: &'a mut Tree<'t>,
    nodes: &'a mut [NodeId],
    pending: Vec<BlockId>,
    /// The size of the suspects that have turned out to be in the program's hands.
    pub cleared_bytes: u64,
    /// Whether something that may hold pointers could not be read.
    pub is_blind: bool,
}

impl<'a, 't> Look<'a, 't> {
    pub fn new(graph: &'a Graph, tree: &'a mut Tree<'t>, nodes: &'a mut [NodeId]) -> Self {
        Self {
            graph,
            tree,
            nodes,
            pending: Vec::new(),
            cleared_bytes: 0,
            is_blind: false,
        }
    }

    pub fn at_roots(
        &mut self,
        roots: &Roots,
        names: &HolderNames,
        sweep: &mut Sweep,
    ) -> Result<()> {
        for piece in &roots.pieces {
            let mut pointers = Pointers::in_root(&self.graph.table, piece.root.start);
            let sight = piece.read(sweep, |address, words| {
                pointers.add(address, words, &mut LatePointers::default(), |edge| {
                    if has_no_holder(self.nodes[edge.target as usize]) {
                        let from = self.tree.of_root(names, piece.root, false);
                        self.clear(from, edge);
                    }
                });
            })?;
            self.is_blind |= sight == Sight::Blind;
        }
        Ok(())
    }

    /// `now` are the blocks that are in use now.
    pub fn at_blocks(&mut self, now: &BlockList, sweep: &mut Sweep) -> Result<()> {
        let table = &self.graph.table;
        let mut old = table.ids().take(table.blocks.len()).peekable();
        for place in now.iter() {
            while let Some(freed) = old.next_if(|&id| table.place(id).start < place.start) {
                self.forget(freed);
            }
            match old.next_if(|&id| table.place(id) == place) {
                Some(id) => self.at_old_block(id, place, sweep)?,
                None => self.at_source(place, Tree::UNPLACED, sweep)?,
            }
        }
        old.for_each(|freed| self.forget(freed));
        Ok(())
    }

    fn forget(&mut self, block: BlockId) {
        if self.nodes[block as usize] == Tree::UNREACHED {
            self.nodes[block as usize] = Tree::UNPLACED;
        }
    }

    /// If it has not been written to, its pointers have been followed already.
    #[inline]
    fn at_old_block(&mut self, id: BlockId, place: Place, sweep: &mut Sweep) -> Result<()> {
        let mut checksum = Checksum::default();
        let sight = sweep.read(place.usable(), |address, words| {
            checksum.add(place, address, words)
        })?;
        let is_same = checksum.finish() == self.graph.checksums[id as usize];
        match (self.nodes[id as usize], sight) {
            (_, Sight::Whole) if is_same => return Ok(()),
            (Tree::UNREACHED, Sight::Blind) => return Ok(()),
            (Tree::UNREACHED, Sight::Whole) => {
                let edge = Edge {
                    target: id,
                    ..Edge::default()
                };
                self.clear(Tree::UNPLACED, edge);
            }
            _ => {}
        }
        self.at_source(place, self.nodes[id as usize], sweep)
    }

    fn at_source(&mut self, place: Place, node: NodeId, sweep: &mut Sweep) -> Result<()> {
        let mut pointers = Pointers::in_block(&self.graph.table, place);
        let sight = sweep.read(place.usable(), |address, words| {
            pointers.add(address, words, &mut LatePointers::default(), |edge| {
                self.clear(node, edge)
            });
        })?;
        self.is_blind |= sight == Sight::Blind;
        Ok(())
    }

    /// Clears the target, and all that it was seen to point to.
    #[inline]
    fn clear(&mut self, from: NodeId, edge: Edge) {
        self.place(from, edge);
        while let Some(block) = self.pending.pop() {
            for edge in self.graph.edges.of(block) {
                self.place(self.nodes[block as usize], edge);
            }
        }
    }

    #[inline]
    fn place(&mut self, from: NodeId, edge: Edge) {
        let node = self.nodes[edge.target as usize];
        if !has_no_holder(node) || node == from {
            return;
        }
        if node == Tree::UNREACHED {
            self.cleared_bytes += self.graph.table.place(edge.target).size();
        }
        // This look has not told links from other pointers, so one that could be a link is one.
        let edge = Edge {
            is_link: edge.is_link || edge.is_alike,
            ..edge
        };
        self.nodes[edge.target as usize] = self.tree.step(self.graph, from, edge);
        self.pending.push(edge.target);
    }
}

#[inline]
fn has_no_holder(node: NodeId) -> bool {
    node == Tree::UNREACHED || node == Tree::UNPLACED
}
