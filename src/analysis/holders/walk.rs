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

/// One more than the most that an edge can cost.
const ROUNDS: usize = 8;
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
}

impl<'a> Walk<'a, '_> {
    fn go_on(&mut self) {
        let mut idle_rounds = 0;
        while idle_rounds < ROUNDS {
            self.round = (self.round + 1) % ROUNDS;
            idle_rounds += 1;
            for cost in 1..ROUNDS {
                for source in std::mem::take(&mut self.rounds[self.round][cost]) {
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

    fn edges(&self, source: Source) -> Reader<'a> {
        match self.piece(source) {
            Some(piece) => self.graph.root_edges.of(piece),
            None => self.graph.edges.of(source),
        }
    }

    #[inline]
    fn turn(&self, source: Source, edge: Edge) -> Turn {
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
        Turn::After(1 + u8::from(edge.inset > 0) + for_position)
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
        for edge in self.edges(source) {
            if self.nodes[edge.target as usize] == Tree::UNREACHED
                && self.turn(source, edge) == turn
            {
                self.claim(source, edge);
                while let Some(block) = self.linked.pop() {
                    self.schedule(block);
                }
            }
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
