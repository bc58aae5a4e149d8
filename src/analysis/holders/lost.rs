//! Groups the blocks that no root reaches into structures, each under its head.

use super::graph::Graph;
use super::table::BlockId;
use super::tree::{NodeId, Tree};

/// Marks the blocks that are not reached, as it comes to them.
struct Flood<'a> {
    graph: &'a Graph,
    is_done: Vec<bool>,
    pending: Vec<BlockId>,
}

impl<'a> Flood<'a> {
    fn new(graph: &'a Graph, nodes: &[NodeId]) -> Self {
        Self {
            graph,
            is_done: nodes.iter().map(|&node| node != Tree::UNREACHED).collect(),
            pending: Vec::new(),
        }
    }

    /// Returns the size of all that is new. None if the block itself is not.
    fn from(&mut self, head: BlockId) -> Option<u64> {
        if std::mem::replace(&mut self.is_done[head as usize], true) {
            return None;
        }
        let mut bytes = 0;
        self.pending.push(head);
        while let Some(block) = self.pending.pop() {
            bytes += self.graph.table.place(block).size();
            for edge in self.graph.edges.of(block).filter(|edge| !edge.is_weak) {
                if !std::mem::replace(&mut self.is_done[edge.target as usize], true) {
                    self.pending.push(edge.target);
                }
            }
        }
        Some(bytes)
    }
}

/// Visits each head, with the size of its structure. A head is a block that no other lost block
/// points to, or the first block of a cycle that none points into.
///
/// The first pass starts from every block that it has not come to yet. No start can be reached from
/// an earlier one. So when they are taken again in reverse, any that is under another is covered
/// before its turn.
pub fn for_each_head(graph: &Graph, nodes: &[NodeId], mut visit: impl FnMut(BlockId, u64)) {
    let mut flood = Flood::new(graph, nodes);
    let starts: Vec<_> = graph
        .table
        .ids()
        .filter(|&block| flood.from(block).is_some())
        .collect();
    flood = Flood::new(graph, nodes);
    for head in starts.into_iter().rev() {
        if let Some(bytes) = flood.from(head) {
            visit(head, bytes);
        }
    }
}

pub fn largest_structure(graph: &Graph, nodes: &[NodeId]) -> u64 {
    let mut largest = 0;
    for_each_head(graph, nodes, |_, bytes| largest = largest.max(bytes));
    largest
}

/// Gives a node to every block that has none. Structures of `too_large` bytes or more are not
/// called lost, and the sum of those is returned.
pub fn place(graph: &Graph, tree: &mut Tree<'_>, nodes: &mut [NodeId], too_large: u64) -> u64 {
    let mut heads = Vec::new();
    let mut left_out = 0;
    for_each_head(graph, nodes, |head, bytes| {
        heads.push((head, bytes >= too_large));
        left_out += if bytes >= too_large { bytes } else { 0 };
    });
    let mut pending = Vec::new();
    for (head, is_too_large) in heads {
        nodes[head as usize] = if is_too_large {
            Tree::UNPLACED
        } else {
            tree.of_lost(graph, head)
        };
        pending.push(head);
        while let Some(block) = pending.pop() {
            for edge in graph.edges.of(block).filter(|edge| !edge.is_weak) {
                if nodes[edge.target as usize] == Tree::UNREACHED {
                    nodes[edge.target as usize] = tree.step(graph, nodes[block as usize], edge);
                    pending.push(edge.target);
                }
            }
        }
    }
    left_out
}
