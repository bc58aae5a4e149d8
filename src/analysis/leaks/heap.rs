//! The outstanding blocks and mappings of one address space.

mod handover;

use super::freed_pages::FreedPages;
use super::reach::Births;
use super::{Time, Usage};
use crate::allocators::glibc::FreePeriods;
use crate::analysis::stacks::StackIndex;
use crate::model::Weight;
use foldhash::HashMap;
use rangemap::{RangeMap, RangeSet};
use std::ops::Range;

const SIZE_BITS: u32 = 48;
/// A table of this many stays in the cache by itself.
const CACHED_BLOCKS: usize = 16 << 10;

/// Sixteen bytes, since there can be tens of millions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    size_and_slack: u64,
    pub stack: StackIndex,
    pub born: Time,
}

impl Block {
    pub fn new(size: u64, slack: u64, stack: StackIndex, born: Time) -> Self {
        Self {
            size_and_slack: size.min((1 << SIZE_BITS) - 1)
                | slack.min(u16::MAX.into()) << SIZE_BITS,
            stack,
            born,
        }
    }

    /// As requested.
    pub fn size(self) -> u64 {
        self.size_and_slack & ((1 << SIZE_BITS) - 1)
    }

    /// What the program may use. Even an empty block has an address of its own.
    pub fn extent(self) -> u64 {
        (self.size() + (self.size_and_slack >> SIZE_BITS)).max(1)
    }
}

/// Who made a mapping.
#[derive(Clone, Copy, PartialEq)]
pub enum Owner {
    /// The program, and it is to be reported.
    Program(StackIndex),
    /// The allocator, all of whose blocks in it are tracked.
    Allocator,
    Other,
}

/// The number keeps neighbouring mappings from merging.
type Mapping = (u64, StackIndex, Time);

#[derive(Default)]
pub struct Heap {
    blocks: HashMap<u64, Block>,
    /// Of the blocks that stand for more than themselves. They are kept apart so that the others
    /// stay small.
    weights: HashMap<u64, Weight>,
    /// By thread and address: blocks whose realloc has begun, and which it may yet keep.
    resizing: HashMap<(u32, u64), (Block, Weight)>,
    mappings: RangeMap<u64, Mapping>,
    /// By thread: what an munmap or mremap has begun to take away.
    leaving: HashMap<u32, Vec<(Range<u64>, Mapping)>>,
    mappings_made: u64,
    /// Kept only if every block is tracked.
    pub(super) freed_pages: Option<FreedPages>,
    /// Kept only for reachability.
    pub(super) history: Option<History>,
}

/// What is known of the memory outside the blocks.
#[derive(Default)]
pub(super) struct History {
    /// Its contents mean nothing.
    pub dead: RangeSet<u64>,
    pub free_periods: FreePeriods,
    pub births: Births,
}

fn piece(range: &Range<u64>, &(_, stack, born): &Mapping) -> Block {
    Block::new(range.end - range.start, 0, stack, born)
}

impl Heap {
    pub fn new(has_every_block: bool, for_reachability: bool) -> Self {
        let freed_pages = has_every_block.then(FreedPages::default);
        let history = for_reachability.then(History::default);
        Self {
            freed_pages,
            history,
            ..Self::default()
        }
    }

    /// Takes a block out of the table. It still counts as used.
    fn take(&mut self, address: u64) -> Option<(Block, Weight)> {
        let block = self.blocks.remove(&address)?;
        let weight = if self.weights.is_empty() {
            None
        } else {
            self.weights.remove(&address)
        };
        Some((block, weight.unwrap_or(Weight::EXACT)))
    }

    /// Returns the block that was still at that address.
    fn put(&mut self, address: u64, block: Block, weight: Weight) -> Option<(Block, Weight)> {
        let stale = self.blocks.insert(address, block);
        let stale_weight = if weight != Weight::EXACT {
            self.freed_pages = None;
            self.weights.insert(address, weight)
        } else if stale.is_some() {
            self.weights.remove(&address)
        } else {
            None
        };
        Some((stale?, stale_weight.unwrap_or(Weight::EXACT)))
    }

    /// A block that is still at that address was freed unseen, and is returned.
    pub fn allocate(
        &mut self,
        address: u64,
        block: Option<(Block, Weight)>,
        usage: &mut Usage,
    ) -> Option<Block> {
        if let (Some(history), Some((block, _))) = (&mut self.history, block) {
            history.free_periods.allocated(address, block.size());
            let is_reuse = history.dead.contains(&address);
            history.births.allocated(address, is_reuse);
        }
        let (stale, weight) = match block {
            Some((block, weight)) if usage.admit(block, weight) => {
                self.put(address, block, weight)?
            }
            _ => self.take(address)?,
        };
        usage.release(stale, weight);
        Some(stale)
    }

    pub fn free(&mut self, address: u64, usage: &mut Usage) {
        if let Some((block, weight)) = self.take(address) {
            usage.release(block, weight);
            self.note_freed(address, block);
        }
    }

    /// Brings the table's entries for these addresses into the processor's cache. In a loop this
    /// short their cache misses overlap, which they cannot do in the real work.
    pub fn warm(&self, addresses: impl Iterator<Item = u64>) {
        if self.blocks.len() > CACHED_BLOCKS {
            let known = addresses.filter(|address| self.blocks.contains_key(address));
            std::hint::black_box(known.count());
        }
    }

    pub fn block_at(&self, address: u64) -> Option<(Block, Weight)> {
        let block = *self.blocks.get(&address)?;
        let weight = self.weights.get(&address).copied();
        Some((block, weight.unwrap_or(Weight::EXACT)))
    }

    fn note_freed(&mut self, address: u64, block: Block) {
        if let Some(pages) = &mut self.freed_pages {
            pages.add(address, block.size());
        }
        let Some(History {
            dead,
            free_periods,
            births,
        }) = &mut self.history
        else {
            return;
        };
        births.freed(address);
        free_periods.freed(address, block.size());
        let range = address..address.saturating_add(block.extent());
        if !range.is_empty() && dead.get(&address).is_none_or(|known| known.end < range.end) {
            dead.insert(range);
        }
    }

    pub fn begin_resize(&mut self, tid: u32, address: u64, usage: &mut Usage) {
        if let Some(taken) = self.take(address)
            && let Some((abandoned, weight)) = self.resizing.insert((tid, address), taken)
        {
            usage.release(abandoned, weight);
        }
    }

    /// Ends the thread's realloc of `address`.
    pub fn end_resize(&mut self, tid: u32, address: u64, kept: bool, usage: &mut Usage) {
        let Some((block, weight)) = self.resizing.remove(&(tid, address)) else {
            return;
        };
        if !kept {
            usage.release_resized(block, weight);
            self.note_freed(address, block);
        } else if let Some((stale, weight)) = self.put(address, block, weight) {
            usage.release(stale, weight);
        }
    }

    /// Drops the samples below `floor`, and gives the others their weight.
    pub fn thin(&mut self, floor: u8, usage: &mut Usage) {
        let mut changes = Vec::new();
        let mut keep = |block: Block, weight: &mut Weight| {
            let new = weight.thinned(floor);
            changes.push((block, *weight, new));
            *weight = new.unwrap_or(*weight);
            new.is_some()
        };
        self.resizing
            .retain(|_, (block, weight)| keep(*block, weight));
        self.weights.retain(|address, weight| {
            let stays = self
                .blocks
                .get(address)
                .is_some_and(|&block| keep(block, weight));
            if !stays {
                self.blocks.remove(address);
            }
            stays
        });
        usage.reweigh(&changes);
    }

    /// Every stack that it refers to, many times over.
    pub fn stacks(&self) -> impl Iterator<Item = StackIndex> {
        let blocks = self
            .blocks
            .values()
            .chain(self.resizing.values().map(|(block, _)| block));
        let leaving = self.leaving.values().flatten().map(|(_, mapping)| mapping);
        let mappings = self
            .mappings
            .iter()
            .map(|(_, mapping)| mapping)
            .chain(leaving);
        blocks
            .map(|block| block.stack)
            .chain(mappings.map(|&(_, stack, _)| stack))
    }

    pub fn is_resizing(&self) -> bool {
        !self.resizing.is_empty()
    }

    pub fn set_usable_size(&mut self, address: u64, usable: u64) {
        if let Some(block) = self.blocks.get_mut(&address) {
            *block = Block::new(
                block.size(),
                usable.saturating_sub(block.size()),
                block.stack,
                block.born,
            );
        }
    }

    fn take_mappings(
        &mut self,
        range: &Range<u64>,
        usage: &mut Usage,
    ) -> Vec<(Range<u64>, Mapping)> {
        let clip = |(whole, mapping): (&Range<u64>, &Mapping)| {
            (
                whole.start.max(range.start)..whole.end.min(range.end),
                *mapping,
            )
        };
        let taken: Vec<_> = self.mappings.overlapping(range).map(clip).collect();
        for (whole, mapping) in self.mappings.overlapping(range) {
            let ends = [whole.start..range.start, range.end..whole.end]
                .into_iter()
                .filter(|end| !end.is_empty());
            usage.cut(
                piece(whole, mapping),
                ends.map(|end| piece(&end, mapping)).collect(),
            );
        }
        self.mappings.remove(range.clone());
        taken
    }

    fn put_mapping(&mut self, range: Range<u64>, mapping: Mapping, usage: &mut Usage) {
        let whole = piece(&range, &mapping);
        if usage.counts(whole) {
            usage.add(whole, Weight::EXACT);
        }
        self.mappings.insert(range, mapping);
    }

    pub fn map(&mut self, range: Range<u64>, owner: Owner, now: Time, usage: &mut Usage) {
        if range.is_empty() {
            return;
        }
        self.take_mappings(&range, usage);
        if let Some(History { dead, .. }) = &mut self.history {
            if owner == Owner::Allocator {
                dead.insert(range.clone())
            } else {
                dead.remove(range.clone())
            }
        }
        if let Owner::Program(stack) = owner {
            self.mappings_made += 1;
            self.put_mapping(range, (self.mappings_made, stack, now), usage);
        }
    }

    pub fn begin_unmap(&mut self, tid: u32, range: Range<u64>, usage: &mut Usage) {
        if !range.is_empty() {
            let taken = self.take_mappings(&range, usage);
            self.leaving.entry(tid).or_default().extend(taken);
            if let Some(History { dead, .. }) = &mut self.history {
                dead.remove(range);
            }
        }
    }

    /// Returns whether any of it was a reported mapping.
    pub fn end_unmap(&mut self, tid: u32, kept: bool, usage: &mut Usage) -> bool {
        let taken = self.leaving.remove(&tid).unwrap_or_default();
        if kept {
            for (range, mapping) in &taken {
                self.take_mappings(range, usage);
                self.put_mapping(range.clone(), *mapping, usage);
            }
        }
        !taken.is_empty()
    }

    /// The blocks whose address is certain.
    pub(super) fn settled(&self) -> impl Iterator<Item = (u64, Block)> {
        self.blocks
            .iter()
            .map(|(&address, &block)| (address, block))
    }

    pub fn blocks(&self) -> impl Iterator<Item = (Block, Weight)> {
        let placed = self.placed().map(|(_, block, weight)| (block, weight));
        placed.chain(self.resizing.values().copied())
    }

    /// With their addresses, and so without those that a realloc is moving.
    pub fn placed(&self) -> impl Iterator<Item = (u64, Block, Weight)> {
        let weight = |address| self.weights.get(address).copied().unwrap_or(Weight::EXACT);
        self.blocks
            .iter()
            .map(move |(address, &block)| (*address, block, weight(address)))
    }

    pub fn mappings(&self) -> impl Iterator<Item = (u64, Block)> {
        self.mappings
            .iter()
            .map(|(range, mapping)| (range.start, piece(range, mapping)))
    }

    /// Gives the blocks' room back. Unless they are discarded, the running totals stay as they were
    /// at the exit.
    pub fn close(self, discard: bool, usage: &mut Usage) {
        usage.make_room(self.blocks.len() + self.resizing.len());
        if !discard && usage.peak.is_none() {
            return;
        }
        let counted: Vec<_> = self
            .mappings()
            .filter(|&(_, mapping)| usage.counts(mapping))
            .collect();
        for (block, weight) in self
            .blocks()
            .chain(counted.into_iter().map(|(_, block)| (block, Weight::EXACT)))
        {
            if discard {
                usage.subtract(block, weight)
            } else {
                usage.leave_peak(block, weight)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::leaks::growth::Growth;
    use proptest::prelude::*;
    use std::collections::BTreeMap;

    fn block(size: u64) -> Option<(Block, Weight)> {
        Some((Block::new(size, 0, 1, 0), Weight::EXACT))
    }

    #[test]
    fn an_address_can_change_hands_before_realloc_returns() {
        let mut heap = Heap::default();
        let usage = &mut Usage::new(10, None);
        heap.allocate(0x100, block(10), usage);
        heap.begin_resize(1, 0x100, usage);
        assert_eq!(heap.allocate(0x100, block(7), usage), None);
        heap.end_resize(1, 0x100, false, usage);
        heap.allocate(0x200, block(50), usage);
        assert_eq!(
            heap.blocks().map(|(block, _)| block.size()).sum::<u64>(),
            57
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        /// Against a model in which each call is atomic, while here the threads' reallocs overlap.
        #[test]
        fn the_blocks_match_a_plain_model(steps in prop::collection::vec((0..4u8, 0..3u32, 1..12u64, 0..500u64), 0..200)) {
            let mut heap = Heap::default();
            let usage = &mut Usage::new(100, Some(Growth::new(None)));
            let mut model = BTreeMap::new();
            let mut moving = BTreeMap::new();
            for (step, tid, address, size) in steps {
                match (step, moving.remove(&tid)) {
                    (_, Some((old, old_size))) => {
                        let failed = model.contains_key(&address) && !model.contains_key(&old);
                        heap.end_resize(tid, old, failed, usage);
                        if failed {
                            model.insert(old, old_size);
                        } else {
                            heap.allocate(address, block(size), usage);
                            model.insert(address, size);
                        }
                    }
                    (0, _) => {
                        heap.free(address, usage);
                        model.remove(&address);
                    }
                    (1, _) => if let Some(size) = model.remove(&address) {
                        heap.begin_resize(tid, address, usage);
                        moving.insert(tid, (address, size));
                    },
                    _ => prop_assert_eq!(heap.allocate(address, block(size), usage).map(Block::size), model.insert(address, size)),
                }
                let expected: u64 = model.values().sum::<u64>() + moving.values().map(|(_, size)| size).sum::<u64>();
                prop_assert_eq!(heap.blocks().map(|(block, _)| block.size()).sum::<u64>(), expected);
                prop_assert_eq!(usage.growth.as_ref().unwrap().level(1), expected);
            }
        }

        #[test]
        fn mappings_match_a_model_of_pages(steps in prop::collection::vec((0..3u8, 0..30u64, 0..9u64), 0..60)) {
            let mut heap = Heap::default();
            let usage = &mut Usage::new(100, Some(Growth::new(None)));
            let mut pages = [false; 40];
            for (step, start, length) in steps {
                let range = start..start + length;
                if step == 0 {
                    heap.map(range.clone(), Owner::Program(1), 0, usage);
                } else {
                    heap.begin_unmap(7, range.clone(), usage);
                    heap.end_unmap(7, step == 2, usage);
                }
                if step != 2 {
                    pages[range.start as usize..range.end as usize].fill(step == 0);
                }
                let expected = pages.iter().filter(|&&mapped| mapped).count() as u64;
                prop_assert_eq!(heap.mappings().map(|(_, block)| block.size()).sum::<u64>(), expected);
                prop_assert_eq!(usage.growth.as_ref().unwrap().level(1), expected);
            }
        }
    }
}
