//! What all the address spaces share: the cap on blocks, and each stack's running total.

use super::growth::Growth;
use super::peak::Peak;
use super::{Block, Time};
use crate::model::Weight;
use std::ops::RangeInclusive;

pub struct Usage {
    /// How many more blocks can be tracked.
    room: usize,
    /// Allocations that came when there was no room.
    pub turned_away: u64,
    pub growth: Option<Growth>,
    pub peak: Option<Peak>,
    /// Of all blocks and mappings. It wraps around, since only its changes are used.
    pub total: u64,
    /// The time of the event in hand.
    pub now: Time,
    /// Mappings of other sizes do not count. They are still followed, since a piece of one may come to.
    pub mapping_sizes: RangeInclusive<u64>,
}

impl Usage {
    pub fn new(room: usize, with_growth: bool) -> Self {
        let growth = with_growth.then(Growth::default);
        Self { room, turned_away: 0, growth, peak: None, total: 0, now: 0, mapping_sizes: 0..=u64::MAX }
    }

    pub fn counts(&self, mapping: Block) -> bool {
        self.mapping_sizes.contains(&mapping.size())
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
        self.total = self.total.wrapping_add(weight.bytes(block.size()));
        if let Some(growth) = &mut self.growth {
            growth.add(block.stack, weight.bytes(block.size()));
        }
        if let Some(peak) = &mut self.peak {
            peak.add(block, weight, self.now);
        }
    }

    pub fn subtract(&mut self, block: Block, weight: Weight) {
        self.total = self.total.wrapping_sub(weight.bytes(block.size()));
        if let Some(growth) = &mut self.growth {
            growth.subtract(block.stack, weight.bytes(block.size()));
        }
        self.leave_peak(block, weight);
    }

    /// A block of a process that has exited is no part of any later peak, though it stays in the report.
    pub fn leave_peak(&mut self, block: Block, weight: Weight) {
        if let Some(peak) = &mut self.peak {
            peak.subtract(block, weight);
        }
    }

    /// Some of a mapping is gone, and these pieces of it are left.
    pub fn cut(&mut self, mapping: Block, mut left: Vec<Block>) {
        left.retain(|&piece| self.counts(piece));
        if !self.counts(mapping) {
            return left.into_iter().for_each(|piece| self.add(piece, Weight::EXACT));
        }
        let gone = mapping.size() - left.iter().map(|piece| piece.size()).sum::<u64>();
        self.total = self.total.wrapping_sub(gone);
        if let Some(growth) = &mut self.growth {
            growth.subtract(mapping.stack, gone);
        }
        if let Some(peak) = &mut self.peak {
            peak.subtract(mapping, Weight::EXACT);
            for piece in left {
                peak.add(piece, Weight::EXACT, self.now);
            }
        }
    }

    /// Each block had the first weight, and now has the second or is dropped. On the way, no stack's total may dip,
    /// which would look like the end of its growth, and the whole may not rise, which would look like a peak.
    pub fn reweigh(&mut self, changes: &[(Block, Weight, Option<Weight>)]) {
        let kept = || changes.iter().filter_map(|&(block, _, new)| Some((block, new?)));
        self.make_room(changes.len() - kept().count());
        for &(block, old, new) in changes {
            let now = new.map_or(0, |new| new.bytes(block.size()));
            self.total = self.total.wrapping_add(now).wrapping_sub(old.bytes(block.size()));
        }
        if let Some(growth) = &mut self.growth {
            for (block, new) in kept() {
                growth.add(block.stack, new.bytes(block.size()));
            }
            for &(block, old, _) in changes {
                growth.subtract(block.stack, old.bytes(block.size()));
            }
        }
        if let Some(peak) = &mut self.peak {
            for &(block, old, _) in changes {
                peak.subtract(block, old);
            }
            for (block, new) in kept() {
                peak.add(block, new, self.now);
            }
        }
    }
}
