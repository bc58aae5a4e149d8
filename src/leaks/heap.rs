//! The outstanding blocks and mappings of one address space.

use super::{Ledger, Time};
use crate::stacks::StackIndex;
use foldhash::HashMap;
use rangemap::{RangeMap, RangeSet};
use std::ops::Range;

const SIZE_BITS: u32 = 48;

/// Sixteen bytes, since there can be tens of millions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    size_and_slack: u64,
    pub stack: StackIndex,
    pub born: Time,
}

impl Block {
    pub fn new(size: u64, slack: u64, stack: StackIndex, born: Time) -> Self {
        Self { size_and_slack: size.min((1 << SIZE_BITS) - 1) | slack.min(u16::MAX.into()) << SIZE_BITS, stack, born }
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
    /// By thread and address: blocks whose realloc has begun, and which it may yet keep.
    resizing: HashMap<(u32, u64), Block>,
    mappings: RangeMap<u64, Mapping>,
    /// By thread: what an munmap or mremap has begun to take away.
    leaving: HashMap<u32, Vec<(Range<u64>, Mapping)>>,
    mappings_made: u64,
    /// Memory whose contents mean nothing, outside the blocks. Kept only for reachability.
    pub(super) dead: Option<RangeSet<u64>>,
    /// The last stack pointers of threads that have exited.
    pub(super) dead_stacks: RangeSet<u64>,
}

fn piece(range: &Range<u64>, &(_, stack, born): &Mapping) -> Block {
    Block::new(range.end - range.start, 0, stack, born)
}

impl Heap {
    pub fn new(for_reachability: bool) -> Self {
        Self { dead: for_reachability.then(RangeSet::new), ..Self::default() }
    }

    /// A block that is still at that address was freed unseen, and is returned.
    pub fn allocate(&mut self, address: u64, block: Option<Block>, ledger: &mut Ledger) -> Option<Block> {
        let stale = match block.filter(|&block| ledger.admit(block)) {
            Some(block) => self.blocks.insert(address, block),
            None => self.blocks.remove(&address),
        };
        stale.inspect(|&block| ledger.release(block))
    }

    pub fn free(&mut self, address: u64, ledger: &mut Ledger) {
        if let Some(block) = self.blocks.remove(&address) {
            self.bury(address, block, ledger);
        }
    }

    fn bury(&mut self, address: u64, block: Block, ledger: &mut Ledger) {
        ledger.release(block);
        let range = address..address.saturating_add(block.extent());
        if let Some(dead) = &mut self.dead
            && !range.is_empty()
            && dead.get(&address).is_none_or(|known| known.end < range.end)
        {
            dead.insert(range);
        }
    }

    pub fn begin_resize(&mut self, tid: u32, address: u64, ledger: &mut Ledger) {
        if let Some(abandoned) =
            self.blocks.remove(&address).and_then(|block| self.resizing.insert((tid, address), block))
        {
            ledger.release(abandoned);
        }
    }

    /// Ends the thread's realloc of `address`.
    pub fn end_resize(&mut self, tid: u32, address: u64, kept: bool, ledger: &mut Ledger) {
        match self.resizing.remove(&(tid, address)) {
            Some(block) if kept => {
                self.blocks.insert(address, block).into_iter().for_each(|stale| ledger.release(stale))
            }
            Some(block) => self.bury(address, block, ledger),
            None => {}
        }
    }

    pub fn is_resizing(&self) -> bool {
        !self.resizing.is_empty()
    }

    pub fn set_usable_size(&mut self, address: u64, usable: u64) {
        if let Some(block) = self.blocks.get_mut(&address) {
            *block = Block::new(block.size(), usable.saturating_sub(block.size()), block.stack, block.born);
        }
    }

    fn take_mappings(&mut self, range: &Range<u64>, ledger: &mut Ledger) -> Vec<(Range<u64>, Mapping)> {
        let clip = |(whole, mapping): (&Range<u64>, &Mapping)| {
            (whole.start.max(range.start)..whole.end.min(range.end), *mapping)
        };
        let taken: Vec<_> = self.mappings.overlapping(range).map(clip).collect();
        taken.iter().for_each(|(range, mapping)| ledger.shrink(piece(range, mapping)));
        self.mappings.remove(range.clone());
        taken
    }

    fn put_mapping(&mut self, range: Range<u64>, mapping: Mapping, ledger: &mut Ledger) {
        ledger.grow(piece(&range, &mapping));
        self.mappings.insert(range, mapping);
    }

    pub fn map(&mut self, range: Range<u64>, owner: Owner, now: Time, ledger: &mut Ledger) {
        if range.is_empty() {
            return;
        }
        self.take_mappings(&range, ledger);
        self.dead_stacks.remove(range.clone());
        if let Some(dead) = &mut self.dead {
            if owner == Owner::Allocator { dead.insert(range.clone()) } else { dead.remove(range.clone()) }
        }
        if let Owner::Program(stack) = owner {
            self.mappings_made += 1;
            self.put_mapping(range, (self.mappings_made, stack, now), ledger);
        }
    }

    pub fn begin_unmap(&mut self, tid: u32, range: Range<u64>, ledger: &mut Ledger) {
        if !range.is_empty() {
            let taken = self.take_mappings(&range, ledger);
            self.leaving.entry(tid).or_default().extend(taken);
            self.dead.iter_mut().for_each(|dead| dead.remove(range.clone()));
        }
    }

    /// Returns whether any of it was a reported mapping.
    pub fn end_unmap(&mut self, tid: u32, kept: bool, ledger: &mut Ledger) -> bool {
        let taken = self.leaving.remove(&tid).unwrap_or_default();
        for (range, mapping) in taken.iter().filter(|_| kept) {
            self.take_mappings(range, ledger);
            self.put_mapping(range.clone(), *mapping, ledger);
        }
        !taken.is_empty()
    }

    pub fn note_thread_exit(&mut self, sp: u64) {
        if self.dead.is_some() && sp < u64::MAX {
            self.dead_stacks.insert(sp..sp + 1);
        }
    }

    /// The blocks whose address is certain.
    pub(super) fn settled(&self) -> impl Iterator<Item = (u64, Block)> {
        self.blocks.iter().map(|(&address, &block)| (address, block))
    }

    pub fn blocks(&self) -> impl Iterator<Item = Block> {
        self.blocks.values().chain(self.resizing.values()).copied()
    }

    pub fn mappings(&self) -> impl Iterator<Item = (u64, Block)> {
        self.mappings.iter().map(|(range, mapping)| (range.start, piece(range, mapping)))
    }

    /// Gives the blocks' room back. The figures of a process that has exited stay as they were.
    pub fn close(self, discard: bool, ledger: &mut Ledger) {
        ledger.make_room(self.blocks.len() + self.resizing.len());
        if discard {
            self.blocks().chain(self.mappings().map(|(_, block)| block)).for_each(|block| ledger.shrink(block));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use std::collections::BTreeMap;

    fn block(size: u64) -> Option<Block> {
        Some(Block::new(size, 0, 1, 0))
    }

    #[test]
    fn an_address_can_change_hands_before_realloc_returns() {
        let (mut heap, ledger) = (Heap::default(), &mut Ledger::new(10, 0, false));
        heap.allocate(0x100, block(10), ledger);
        heap.begin_resize(1, 0x100, ledger);
        assert_eq!(heap.allocate(0x100, block(7), ledger), None);
        heap.end_resize(1, 0x100, false, ledger);
        heap.allocate(0x200, block(50), ledger);
        assert_eq!(heap.blocks().map(Block::size).sum::<u64>(), 57);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        /// Against a model in which each call is atomic, while here the threads' reallocs overlap.
        #[test]
        fn the_books_match_a_plain_model(steps in prop::collection::vec((0..4u8, 0..3u32, 1..12u64, 0..500u64), 0..200)) {
            let (mut heap, ledger) = (Heap::default(), &mut Ledger::new(100, 0, true));
            let (mut model, mut moving) = (BTreeMap::new(), BTreeMap::new());
            for (step, tid, address, size) in steps {
                match (step, moving.remove(&tid)) {
                    (_, Some((old, old_size))) => {
                        let failed = model.contains_key(&address) && !model.contains_key(&old);
                        heap.end_resize(tid, old, failed, ledger);
                        if failed {
                            model.insert(old, old_size);
                        } else {
                            heap.allocate(address, block(size), ledger);
                            model.insert(address, size);
                        }
                    }
                    (0, _) => {
                        heap.free(address, ledger);
                        model.remove(&address);
                    }
                    (1, _) => if let Some(size) = model.remove(&address) {
                        heap.begin_resize(tid, address, ledger);
                        moving.insert(tid, (address, size));
                    },
                    _ => prop_assert_eq!(heap.allocate(address, block(size), ledger).map(Block::size), model.insert(address, size)),
                }
                let expected: u64 = model.values().sum::<u64>() + moving.values().map(|(_, size)| size).sum::<u64>();
                prop_assert_eq!(heap.blocks().map(Block::size).sum::<u64>(), expected);
                prop_assert_eq!(ledger.growth.as_ref().unwrap().level(1), expected);
            }
        }

        #[test]
        fn mappings_match_a_model_of_pages(steps in prop::collection::vec((0..3u8, 0..30u64, 0..9u64), 0..60)) {
            let (mut heap, ledger) = (Heap::default(), &mut Ledger::new(100, 0, true));
            let mut pages = [false; 40];
            for (step, start, length) in steps {
                let range = start..start + length;
                if step == 0 {
                    heap.map(range.clone(), Owner::Program(1), 0, ledger);
                } else {
                    heap.begin_unmap(7, range.clone(), ledger);
                    heap.end_unmap(7, step == 2, ledger);
                }
                range.filter(|_| step != 2).for_each(|page| pages[page as usize] = step == 0);
                let expected = pages.iter().filter(|&&mapped| mapped).count() as u64;
                prop_assert_eq!(heap.mappings().map(|(_, block)| block.size()).sum::<u64>(), expected);
                prop_assert_eq!(ledger.growth.as_ref().unwrap().level(1), expected);
            }
        }
    }
}
