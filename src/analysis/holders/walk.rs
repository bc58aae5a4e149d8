//! Gives each block that can be reached to one holder.
//!
//! Dominators, which the tools for Java use, are of no use here: stale words give nearly every
//! block a second owner, and it would all be "shared". So a block goes to the nearest root of the
//! best rank. Distance is counted in pointers, but a whole list or tree is one step, and so goes to
//! one holder.

use super::edges::{Edge, Reader};
use super::graph::Graph;
use super::roots::{HolderNames, Rank};
use super::structures::Position;
use super::table::BlockId;
use super::tree::{NodeId, Tree};
use std::hint::black_box;

/// One more than the most that an edge can cost.
const ROUNDS: usize = 8;
const BATCH: usize = 32;
const RANKS: usize = Rank::ALL.len();

/// What is done with an edge: it is followed after so many rounds, or left for a later rank.
#[derive(Clone, Copy, PartialEq)]
enum Turn {
    After(u8),
    Later(Rank),
}

/// A block, or a piece of a root, whose numbers follow those of the blocks.
type Source = u32;

/// Returns each block's node in the tree, or `Tree::UNREACHED`.
pub fn walk(
    graph: &Graph,
    positions: &[Position],
    names: &HolderNames,
    tree: &mut Tree<'_>,
) -> Vec<NodeId> {
    let mut walk = Walk {
        graph,
        positions,
        names,
        tree,
        nodes: vec![Tree::UNREACHED; graph.table.len()],
        rank: Rank::Variable,
        round: 0,
        rounds: Default::default(),
        later: Default::default(),
        linked: Vec::new(),
        batch: Vec::new(),
    };
    let late = graph.table.blocks.len()..graph.table.len();
    for id in late
        .clone()
        .filter(|&id| graph.table.place(id as BlockId).size() == 0)
    {
        walk.nodes[id] = Tree::UNPLACED;
    }
    for (source, root) in (graph.table.len() as Source..).zip(&graph.pieces) {
        walk.later[root.rank as usize].push(source);
    }
    for rank in Rank::ALL {
        walk.rank = rank;
        for source in std::mem::take(&mut walk.later[rank as usize]) {
            walk.schedule(source);
        }
        walk.go_on();
    }
    // A block that has just been allocated is not lost yet.
    for node in walk.nodes[late]
        .iter_mut()
        .filter(|node| **node == Tree::UNREACHED)
    {
        *node = Tree::UNPLACED;
    }
    walk.nodes
}

struct Walk<'a, 't> {
    graph: &'a Graph,
    positions: &'a [Position],
    names: &'a HolderNames,
    tree: &'a mut Tree<'t>,
    nodes: Vec<NodeId>,
    rank: Rank,
    round: usize,
    /// The sources that are due in each of the next rounds, by the cost of the edges to follow.
    /// Sources wait here and not edges, since one array can have millions of those.
    rounds: [[Vec<Source>; ROUNDS]; ROUNDS],
    later: [Vec<Source>; RANKS],
    /// The nodes of the structure that is being claimed, whose links have yet to be followed.
    linked: Vec<BlockId>,
    batch: Vec<BlockId>,
}

impl<'a> Walk<'a, '_> {
    fn go_on(&mut self) {
        let mut idle_rounds = 0;
        while idle_rounds < ROUNDS {
            self.round = (self.round + 1) % ROUNDS;
            idle_rounds += 1;
            for cost in 1..ROUNDS {
                let mut sources = std::mem::take(&mut self.rounds[self.round][cost]);
                // In this order the tables are read from end to end.
                sources.sort_unstable();
                for source in sources {
                    idle_rounds = 0;
                    self.follow(source, Turn::After(cost as u8));
                }
            }
        }
    }

    /// The number of the piece, if it is not a block.
    fn piece(&self, source: Source) -> Option<u32> {
        source.checked_sub(self.graph.table.len() as Source)
    }

    #[inline]
    fn edges(&self, source: Source) -> Reader<'a> {
        match self.piece(source) {
            Some(piece) => self.graph.root_edges.of(piece),
            None => self.graph.edges.of(source),
        }
    }

    #[inline]
    fn turn(&mut self, source: Source, edge: Edge) -> Turn {
        if edge.is_weak && self.rank < Rank::Weak {
            return Turn::Later(Rank::Weak);
        }
        let root = self.piece(source).map(|it| self.graph.pieces[it as usize]);
        let for_position = match self.positions[edge.target as usize] {
            Position::Top => 0,
            Position::End => 2 + root.map_or(0, |root| root.likeness_to_a_cursor),
            Position::Middle if self.rank < Rank::Cursor => return Turn::Later(Rank::Cursor),
            Position::Middle => 3 + root.map_or(0, |root| root.likeness_to_a_cursor),
        };
        // A stale word mostly leads into the middle of whatever is there now.
        let for_inset = match edge.inset {
            0 => 0,
            _ if root.is_none()
                && self
                    .tree
                    .declares_no_pointer(self.nodes[source as usize], edge.offset) =>
            {
                4
            }
            _ => 1,
        };
        Turn::After((1 + for_inset + for_position).min(ROUNDS as u8 - 1))
    }

    /// Claims what the source has links to, and notes when its other edges are due.
    #[inline]
    fn schedule(&mut self, source: Source) {
        for edge in self.edges(source) {
            if self.nodes[edge.target as usize] != Tree::UNREACHED {
                continue;
            }
            if edge.is_link {
                self.claim(source, edge);
                continue;
            }
            let waiting = match self.turn(source, edge) {
                Turn::After(cost) => {
                    &mut self.rounds[(self.round + cost as usize) % ROUNDS][cost as usize]
                }
                Turn::Later(rank) => &mut self.later[rank as usize],
            };
            if waiting.last() != Some(&source) {
                waiting.push(source);
            }
        }
    }

    fn follow(&mut self, source: Source, turn: Turn) {
        let mut edges = self.edges(source);
        while !edges.is_empty() {
            if edges.has_about(BATCH) {
                self.fetch(edges.clone().take(BATCH).map(|edge| edge.target));
            }
            for edge in edges.by_ref().take(BATCH) {
                if self.nodes[edge.target as usize] == Tree::UNREACHED
                    && self.turn(source, edge) == turn
                {
                    self.claim(source, edge);
                }
            }
            // A breadth of links can be fetched together, and one long list cannot.
            while !self.linked.is_empty() {
                let first = self.linked.len().saturating_sub(BATCH);
                let mut batch = std::mem::take(&mut self.batch);
                batch.extend(self.linked.drain(first..));
                self.fetch_targets(&batch);
                batch.drain(..).for_each(|block| self.schedule(block));
                self.batch = batch;
            }
        }
    }

    fn fetch_targets(&self, sources: &[Source]) {
        if sources.len() > 1 {
            let firsts = sources.iter().filter_map(|&it| self.edges(it).next());
            self.fetch(firsts.map(|edge| edge.target));
        }
    }

    /// The blocks of a hash table are all over the heap, so each of the tables misses the cache for
    /// each block. In a loop with no branches the processor waits for many of those at once.
    #[inline]
    fn fetch(&self, blocks: impl Iterator<Item = BlockId>) {
        for block in blocks {
            let index = block as usize;
            black_box((
                self.nodes[index],
                self.positions[index],
                self.graph.classes[index],
                self.graph.table.place(block).start,
                self.graph.edges.of(block).position(),
            ));
        }
    }

    #[inline]
    fn claim(&mut self, source: Source, edge: Edge) {
        let from = match self.piece(source) {
            Some(piece) => {
                let is_array = self.edges(source).has_about(Tree::MOST_MEMBERS);
                self.tree
                    .of_root(self.names, self.graph.pieces[piece as usize], is_array)
            }
            None => self.nodes[source as usize],
        };
        self.nodes[edge.target as usize] = self.tree.step(self.graph, from, edge);
        self.linked.push(edge.target);
    }
}
