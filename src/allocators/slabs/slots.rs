//! Which blocks of a slab are free.

use crate::allocators::heap::Slab;
use std::ops::Range;

/// Blocks of one size that lie end to end: those of a slab, or a single large one.
pub struct Slots {
    start: u64,
    size: u64,
    count: u64,
    /// A bit for each block, set if it is free.
    free: Vec<u64>,
}

impl Slots {
    pub fn all_in_use(start: u64, size: u64, count: u64) -> Self {
        Self::with_free(start, size, count, vec![0; count.div_ceil(64) as usize])
    }

    pub fn with_free(start: u64, size: u64, count: u64, free: Vec<u64>) -> Self {
        Self {
            start,
            size,
            count,
            free,
        }
    }

    pub fn free_count(&self) -> u64 {
        self.free
            .iter()
            .map(|bits| u64::from(bits.count_ones()))
            .sum()
    }

    /// The block, free or not, that the address is in.
    pub fn around(&self, address: u64) -> Option<Range<u64>> {
        let index = address.checked_sub(self.start)? / self.size;
        (index < self.count).then(|| self.block(index))
    }

    /// Returns whether a block starts at the address, and was in use until now.
    #[inline]
    pub fn mark_as_free(&mut self, address: u64) -> bool {
        let offset = address.wrapping_sub(self.start);
        let index = offset / self.size;
        if index >= self.count || !offset.is_multiple_of(self.size) || self.is_free(index) {
            return false;
        }
        self.free[(index / 64) as usize] |= 1 << (index % 64);
        true
    }

    #[inline]
    fn is_free(&self, index: u64) -> bool {
        self.free[(index / 64) as usize] >> (index % 64) & 1 == 1
    }

    #[inline]
    fn block(&self, index: u64) -> Range<u64> {
        let start = self.start + index * self.size;
        start..start + self.size
    }
}

impl Slab for Slots {
    fn used_bytes(&self) -> u64 {
        (self.count - self.free_count()) * self.size
    }

    fn in_use(&self) -> impl Iterator<Item = Range<u64>> {
        (0..self.count)
            .filter(|&index| !self.is_free(index))
            .map(|index| self.block(index))
    }
}
