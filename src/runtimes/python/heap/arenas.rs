//! pymalloc's arenas, which are cut into pools that each have blocks of one size.
//!
//! The table of arenas has no symbol in a stripped build, and moves from version to version. But a
//! pool's header has stayed the same and has much that must agree, so pools are found by that.

use super::memory::Memory;
use crate::arch::as_bytes;
use crate::image::PageMap;
use crate::runtimes::Subject;
use anyhow::Result;

pub const POOL_SIZE: u64 = 16 << 10;
const HEADER_WORDS: usize = 6;
const HEADER_SIZE: u64 = 8 * HEADER_WORDS as u64;
const ALIGNMENT: u64 = 16;
const SIZE_CLASSES: u64 = 32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pool {
    pub start: u64,
    pub block_size: u64,
    used: u64,
    first_free: u64,
    /// The blocks from this offset on have never been handed out.
    next_offset: u64,
}

impl Pool {
    fn parse(start: u64, header: [u64; HEADER_WORDS]) -> Option<Self> {
        let [used, first_free, _next, _previous, indexes, offsets] = header;
        let size_class = indexes >> 32;
        let pool = Self {
            start,
            block_size: ALIGNMENT * (size_class + 1),
            used: u64::from(used as u32),
            first_free,
            next_offset: u64::from(offsets as u32),
        };
        let is_sound = size_class < SIZE_CLASSES
            && offsets >> 32 == POOL_SIZE - pool.block_size
            && (HEADER_SIZE..=POOL_SIZE).contains(&pool.next_offset)
            && (pool.next_offset - HEADER_SIZE).is_multiple_of(pool.block_size)
            && pool.used <= pool.capacity() as u64
            && (first_free == 0 || first_free.wrapping_sub(start) < POOL_SIZE);
        is_sound.then_some(pool)
    }

    pub fn capacity(&self) -> usize {
        ((POOL_SIZE - HEADER_SIZE) / self.block_size) as usize
    }

    pub fn block(&self, index: usize) -> u64 {
        self.start + HEADER_SIZE + index as u64 * self.block_size
    }

    /// That of the block which has the address.
    #[inline]
    pub fn index_of(&self, address: u64) -> Option<usize> {
        let offset = address.wrapping_sub(self.start + HEADER_SIZE);
        let index = offset as u32 / self.block_size as u32;
        let end = (u64::from(index) + 1) * self.block_size;
        (offset < POOL_SIZE && end <= POOL_SIZE - HEADER_SIZE).then_some(index as usize)
    }

    /// Whether each block is in use. The header is read again, to be of one moment with the list.
    pub fn usage(&mut self, memory: &mut Memory<'_>) -> Vec<bool> {
        let header = std::array::from_fn(|index| memory.field(self.start, 8 * index as u64));
        let Some(now) = Self::parse(self.start, header) else {
            return vec![false; self.capacity()];
        };
        *self = now;
        let is_handed_out =
            |index| self.used > 0 && self.block(index) - self.start < self.next_offset;
        let mut is_used: Vec<bool> = (0..self.capacity()).map(is_handed_out).collect();
        let mut free = self.first_free;
        while let Some(index) = self.index_of(free).filter(|&index| is_used[index]) {
            is_used[index] = false;
            free = memory.word(free);
        }
        is_used
    }
}

/// In the order of their addresses. An empty pool keeps its header until its arena is unmapped.
pub fn find_pools(subject: &Subject<'_>) -> Result<Vec<Pool>> {
    let memory = subject.process.memory()?;
    let page_map = PageMap::of(subject.process)?;
    let mut pools = Vec::new();
    for start in subject.aligned_outside_malloc(&page_map, POOL_SIZE)? {
        let mut header = [0; HEADER_WORDS];
        if memory.read_some(start, as_bytes(&mut header)) == HEADER_SIZE as usize {
            pools.extend(Pool::parse(start, header));
        }
    }
    Ok(pools)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::image::{Bytes, ProcessImage};
    use proptest::prelude::*;

    const START: u64 = 1 << 30;

    fn header(block_size: u64, used: u64, first_free: u64, handed_out: u64) -> [u64; 6] {
        let class = block_size / ALIGNMENT - 1;
        let offsets = ((POOL_SIZE - block_size) << 32) + HEADER_SIZE + handed_out * block_size;
        [used, first_free, 0, 0, class << 32, offsets]
    }

    #[test]
    fn a_block_is_in_use_unless_it_is_new_or_on_the_free_list() {
        let block = |index: u64| START + HEADER_SIZE + 64 * index;
        let header = header(64, 3, block(3), 5);
        let mut image = Bytes::default();
        image.map(START..START + (1 << 20), None);
        image.write(START, &header);
        image.write(block(3), &[block(1)]);
        // A list that changes while it is read can seem to go round.
        image.write(block(1), &[block(3)]);
        let mappings = image.detailed_mappings().unwrap();
        let memory = &mut Memory::new(&image, &mappings, 1 << 20).unwrap();
        let usage = Pool::parse(START, header).unwrap().usage(memory);
        let used: Vec<_> = (0..usage.len()).filter(|&index| usage[index]).collect();
        assert_eq!(used, [0, 2, 4]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn other_memory_is_not_taken_for_a_pool(words: [u64; 6], class in 0..SIZE_CLASSES) {
            let mut words = words;
            words[4] = class << 32;
            prop_assert_eq!(Pool::parse(START, words), None);
        }

        #[test]
        fn an_address_is_in_the_block_that_is_found(
            class in 1..=SIZE_CLASSES,
            address in START - POOL_SIZE..START + 2 * POOL_SIZE,
        ) {
            let size = ALIGNMENT * class;
            let pool = Pool::parse(START, header(size, 1, 0, 1)).unwrap();
            let has_it = |&index: &usize| (pool.block(index)..pool.block(index) + size).contains(&address);
            prop_assert_eq!(pool.index_of(address), (0..pool.capacity()).find(has_it));
        }
    }
}
