//! What all the address spaces share: the cap on blocks, and each stack's running total.

use super::Block;
use super::growth::Growth;
use crate::model::Weight;

pub struct Usage {
    /// How many more blocks can be tracked.
    room: usize,
    /// Allocations that came when there was no room.
    pub turned_away: u64,
    pub growth: Option<Growth>,
}

impl Usage {
    pub fn new(room: usize, with_growth: bool) -> Self {
        Self { room, turned_away: 0, growth: with_growth.then(Growth::default) }
    }

    /// Returns false if there is no room for the block.
    pub fn admit(&mut self, block: Block, weight: Weight) -> bool {
        if self.room == 0 {
            self.turned_away += 1;
            return false;
        }
        self.room -= 1;
        self.add(block, weight);
        true
    }

    pub fn release(&mut self, block: Block, weight: Weight) {
        self.make_room(1);
        self.subtract(block, weight);
    }

    pub fn make_room(&mut self, blocks: usize) {
        self.room += blocks;
    }

    /// These two change only the running total. Mappings take no room.
    pub fn add(&mut self, block: Block, weight: Weight) {
        if let Some(growth) = &mut self.growth {
            growth.add(block.stack, weight.bytes(block.size()));
        }
    }

    pub fn subtract(&mut self, block: Block, weight: Weight) {
        if let Some(growth) = &mut self.growth {
            growth.subtract(block.stack, weight.bytes(block.size()));
        }
    }
}
