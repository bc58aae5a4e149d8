//! Every pointer to a block, from one pass over the roots and the heap.

use super::TooLarge;
use super::edges::Edges;
use super::late::LatePointers;
use super::pointers::{Checksum, Pointers};
use super::roots::{Root, Roots};
use super::sweep::{Sight, Sweep};
use super::table::{BlockId, Table};
use crate::allocators::heap::{Framing, Place};
use crate::analysis::classes::{ClassId, Classes};
use anyhow::{Result, ensure};

/// For an address that has turned out to be in no late block.
const NO_PLACE: Place = Place {
    start: 0,
    end: 0,
    framing: Framing::Bare,
};

pub struct Graph {
    pub table: Table,
    pub edges: Edges,
    /// For each block.
    pub classes: Vec<ClassId>,
    pub checksums: Vec<u32>,
    /// The edges of the roots' pieces, and the root of each piece.
    pub root_edges: Edges,
    pub pieces: Vec<Root>,
    /// The blocks that could not be read whole.
    pub hidden_blocks: Vec<BlockId>,
    pub is_a_root_hidden: bool,
    late: LatePointers,
    /// How many bytes the edges may take.
    room: u64,
}

impl Graph {
    /// Unless `late` is the default, `add_late_blocks` has to follow.
    pub fn read(
        table: Table,
        roots: &Roots,
        late: LatePointers,
        sweep: &mut Sweep,
        classes: &mut Classes<'_>,
        room: u64,
    ) -> Result<Self> {
        let mut graph = Self {
            edges: Edges::default(),
            classes: Vec::new(),
            checksums: Vec::new(),
            table,
            root_edges: Edges::default(),
            pieces: Vec::new(),
            hidden_blocks: Vec::new(),
            is_a_root_hidden: false,
            late,
            room: room.min(Edges::MOST_BYTES / 2),
        };
        graph.read_roots(roots, sweep)?;
        graph.room -= graph.root_edges.bytes();
        for id in graph.table.ids() {
            graph.read_block(id, sweep, classes)?;
        }
        Ok(graph)
    }

    pub fn may_have_late_blocks(&self) -> bool {
        !self.late.addresses.is_empty()
    }

    /// `now` has the blocks that are in use now.
    pub fn add_late_blocks(
        &mut self,
        now: &Table,
        sweep: &mut Sweep,
        classes: &mut Classes<'_>,
    ) -> Result<()> {
        self.late.make_room();
        let mut is_taken = vec![false; now.len()];
        while let Some(&address) = self.late.addresses.get_index(self.table.late.len()) {
            let is_new = |&(id, place): &(BlockId, Place)| {
                self.table
                    .find(place.start)
                    .is_none_or(|(_, old)| old != place)
                    && !std::mem::replace(&mut is_taken[id as usize], true)
            };
            let place = now
                .find(address)
                .filter(is_new)
                .map_or(NO_PLACE, |(_, place)| place);
            self.table.late.push(place);
            self.read_block(self.table.len() as BlockId - 1, sweep, classes)?;
        }
        self.late = LatePointers::default();
        Ok(())
    }

    fn read_roots(&mut self, roots: &Roots, sweep: &mut Sweep) -> Result<()> {
        for piece in &roots.pieces {
            let edges = &mut self.root_edges;
            let before = edges.bytes();
            let mut pointers = Pointers::in_root(&self.table, piece.root.start);
            let sight = piece.read(sweep, |address, words| {
                if edges.bytes() <= self.room {
                    pointers.add(address, words, &mut self.late, |edge| edges.add(edge));
                }
            })?;
            ensure!(edges.bytes() <= self.room, TooLarge);
            self.is_a_root_hidden |= sight == Sight::Blind;
            if edges.bytes() > before {
                edges.end_source();
                self.pieces.push(piece.root);
            }
        }
        Ok(())
    }

    #[inline]
    fn read_block(
        &mut self,
        id: BlockId,
        sweep: &mut Sweep,
        classes: &mut Classes<'_>,
    ) -> Result<()> {
        let place = self.table.place(id);
        let edges = &mut self.edges;
        let mut pointers = Pointers::in_block(&self.table, place);
        let mut checksum = Checksum::default();
        let mut first_word = 0;
        let preview = |address, words: &[u64]| self.table.fetch(address, words);
        let sight = sweep.read_with_preview(place.usable(), preview, |address, words| {
            if address == place.start {
                first_word = words[0];
            }
            checksum.add(place, address, words);
            if edges.bytes() <= self.room {
                pointers.add(address, words, &mut self.late, |edge| edges.add(edge));
            }
        })?;
        ensure!(edges.bytes() <= self.room, TooLarge);
        edges.end_source();
        self.classes.push(classes.of_first_word(first_word));
        self.checksums.push(checksum.finish());
        if sight == Sight::Blind {
            self.hidden_blocks.push(id);
        }
        Ok(())
    }
}
