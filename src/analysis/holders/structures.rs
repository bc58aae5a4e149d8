//! Recognises lists and trees by their shape, and where in one each block is.
//!
//! That tells an owner from a cursor. Both point into a list, but the owner points to its top, and
//! the cursor to a node that another node points to as well.

use super::edges::{Edge, Edges};
use super::graph::Graph;
use super::table::BlockId;
use foldhash::HashMap;

/// A block with about this many pointers is an array, and no node.
const MOST_POINTERS_OF_A_NODE: usize = 64;
/// Nodes of different sizes are a list if this many more follow at the same offset.
const CHAIN: usize = 3;
/// A member is judged by this many of its pointers.
const SAMPLE: u32 = 256;
const MOST_MEMBERS: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Position {
    /// No link leads to it, or it is the root of a tree whose nodes point to their parents.
    Top,
    /// An end of a list that is linked both ways, or a leaf of such a tree.
    End,
    Middle,
}

/// The links that lead to a block, in one byte.
#[derive(Clone, Copy, Default)]
struct Incoming(u8);

impl Incoming {
    const SEVERAL: u8 = 0x80;
    const MIXED: u8 = 0x7f;

    fn member(offset: u64) -> u8 {
        (offset / 8 % 126) as u8 + 1
    }

    fn add(&mut self, offset: u64) {
        let member = Self::member(offset);
        self.0 = match self.0 & !Self::SEVERAL {
            0 => member,
            earlier if earlier == member => member | Self::SEVERAL,
            _ => Self::MIXED,
        };
    }

    /// The top of a structure that is linked both ways lacks the link by which the others point
    /// back to it.
    fn position(self, own: impl Iterator<Item = Edge>) -> Position {
        match self.0 {
            0 => return Position::Top,
            Self::MIXED => return Position::Middle,
            _ => {}
        }
        let mut members = own
            .filter(|it| it.is_link)
            .map(|it| Self::member(it.offset))
            .peekable();
        if members.peek().is_none() || members.any(|it| it == self.0 & !Self::SEVERAL) {
            Position::Middle
        } else if self.0 & Self::SEVERAL == 0 {
            Position::End
        } else {
            Position::Top
        }
    }
}

/// Marks the links among the graph's edges, and returns the position of each block.
pub fn find(graph: &mut Graph) -> Vec<Position> {
    let members = sample_members(graph);
    let mut incoming = vec![Incoming::default(); graph.table.len()];
    let mut links = Vec::new();
    for block in graph.table.ids() {
        let mut edges = graph.edges.of(block);
        if edges.is_empty() || edges.has_about(MOST_POINTERS_OF_A_NODE) {
            continue;
        }
        let size = graph.table.place(block).size();
        while let (position, Some(edge)) = (edges.position(), edges.next()) {
            let is_recursive = || {
                members
                    .get(&(size, edge.offset))
                    .is_some_and(Tally::is_recursive)
            };
            if !edge.is_weak
                && ((edge.is_alike && is_recursive()) || starts_chain(&graph.edges, block, edge))
            {
                incoming[edge.target as usize].add(edge.offset);
                links.push(position);
            }
        }
        for position in links.drain(..) {
            graph.edges.mark_as_link(position);
        }
    }
    let with_blocks = incoming.into_iter().zip(0..);
    with_blocks
        .map(|(incoming, block)| incoming.position(graph.edges.of(block)))
        .collect()
}

/// Of the pointers at one offset, in blocks of one size, that lead to another such block.
#[derive(Default)]
struct Tally {
    all: u32,
    /// Those whose target has such a pointer too.
    continued: u32,
}

impl Tally {
    /// Half of a tree's nodes are leaves, and the chains of a hash table are short.
    fn is_recursive(&self) -> bool {
        self.continued > self.all / 8
    }
}

fn sample_members(graph: &Graph) -> HashMap<(u64, u64), Tally> {
    let mut members = HashMap::<_, Tally>::default();
    for block in graph.table.ids() {
        let edges = graph.edges.of(block);
        if edges.has_about(MOST_POINTERS_OF_A_NODE) || members.len() >= MOST_MEMBERS {
            continue;
        }
        for edge in edges.filter(|edge| edge.is_alike && !edge.is_weak) {
            let size = graph.table.place(block).size();
            let tally = members.entry((size, edge.offset)).or_default();
            // The first few need not be typical, so some are taken from all over the heap.
            if tally.all < SAMPLE || block % SAMPLE == 0 {
                let next = edge_at(&graph.edges, edge.target, edge.offset);
                tally.all += 1;
                tally.continued +=
                    u32::from(next.is_some_and(|it| it.is_alike && it.target != block));
            }
        }
    }
    members
}

#[inline]
fn starts_chain(edges: &Edges, block: BlockId, first: Edge) -> bool {
    let mut previous = block;
    let mut edge = first;
    for _ in 0..CHAIN {
        match edge_at(edges, edge.target, first.offset) {
            Some(next) if next.inset == first.inset && next.target != previous => {
                previous = edge.target;
                edge = next;
            }
            _ => return false,
        }
    }
    true
}

#[inline]
fn edge_at(edges: &Edges, block: BlockId, offset: u64) -> Option<Edge> {
    let mut edges = edges.of(block);
    if edges.has_about(MOST_POINTERS_OF_A_NODE) {
        return None;
    }
    edges
        .find(|edge| edge.offset >= offset)
        .filter(|edge| edge.offset == offset && !edge.is_weak)
}
