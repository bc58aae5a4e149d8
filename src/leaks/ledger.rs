//! What all the address spaces share: the cap on blocks, and each stack's running total.

use super::Block;
use super::growth::Growth;

pub struct Ledger {
    room: usize,
    sample: u64,
    /// Allocations that came when there was no room.
    pub turned_away: u64,
    pub growth: Option<Growth>,
}

impl Ledger {
    pub fn new(room: usize, sample: u64, with_growth: bool) -> Self {
        Self { room, sample, turned_away: 0, growth: with_growth.then(Growth::default) }
    }

    /// What a sampled block stands for.
    fn bytes(&self, block: Block) -> u64 {
        if block.size() == 0 { 0 } else { block.size().max(self.sample) }
    }

    pub(super) fn admit(&mut self, block: Block) -> bool {
        let Some(room) = self.room.checked_sub(1) else {
            self.turned_away += 1;
            return false;
        };
        self.room = room;
        let bytes = self.bytes(block);
        self.growth.iter_mut().for_each(|growth| growth.add(block.stack, bytes));
        true
    }

    pub(super) fn release(&mut self, block: Block) {
        self.room += 1;
        let bytes = self.bytes(block);
        self.growth.iter_mut().for_each(|growth| growth.subtract(block.stack, bytes));
    }

    /// For mappings, which are never sampled and take no room.
    pub(super) fn grow(&mut self, piece: Block) {
        self.growth.iter_mut().for_each(|growth| growth.add(piece.stack, piece.size()));
    }

    pub(super) fn shrink(&mut self, piece: Block) {
        self.growth.iter_mut().for_each(|growth| growth.subtract(piece.stack, piece.size()));
    }

    pub(super) fn make_room(&mut self, blocks: usize) {
        self.room += blocks;
    }
}
