//! Finds the block that an address is in.

use crate::allocators::heap::{BlockList, Place};
use std::hint::black_box;
use std::ops::Range;

/// Blocks that are further apart than this are in different regions.
const WIDEST_GAP: u64 = 1 << 20;

pub type BlockId = u32;

/// The blocks, numbered in the order of their addresses.
pub struct Table {
    pub blocks: BlockList,
    /// Those that were allocated after the list was made. Their numbers follow, and `find` does not
    /// know them.
    pub late: Vec<Place>,
    regions: Vec<Region>,
    /// For each bucket of each region, and for the region's end: how many blocks start before it.
    buckets: Vec<BlockId>,
    /// Most words are not even in this range.
    span: Range<u64>,
}

/// It is cut into equal buckets, which are as large as a few of its blocks.
struct Region {
    range: Range<u64>,
    bucket_bits: u32,
    first_bucket: usize,
}

impl Table {
    /// The list has been sorted.
    pub fn new(blocks: BlockList) -> Self {
        let mut table = Self {
            blocks,
            late: Vec::new(),
            regions: Vec::new(),
            buckets: Vec::new(),
            span: 0..0,
        };
        let mut first = 0;
        for next in 1..=table.len() {
            let start = table.blocks.start(next - 1);
            if next == table.len() || table.blocks.start(next) - start > WIDEST_GAP {
                table.add_region(first..next);
                first = next;
            }
        }
        if let (Some(first), Some(last)) = (table.regions.first(), table.regions.last()) {
            table.span = first.range.start..last.range.end;
        }
        table
    }

    fn add_region(&mut self, ids: Range<usize>) {
        let range = self.blocks.start(ids.start)..self.blocks.get(ids.end - 1).usable().end;
        let length = range.end - range.start;
        let bucket_bits = (4 * length / ids.len() as u64).max(1).ilog2();
        let first_bucket = self.buckets.len();
        let mut before = ids.start;
        for bucket in 0..=(length >> bucket_bits) + 1 {
            let start = range.start + (bucket << bucket_bits);
            while before < ids.end && self.blocks.start(before) < start {
                before += 1;
            }
            self.buckets.push(before as BlockId);
        }
        self.regions.push(Region {
            range,
            bucket_bits,
            first_bucket,
        });
    }

    pub fn len(&self) -> usize {
        self.blocks.len() + self.late.len()
    }

    pub fn ids(&self) -> Range<BlockId> {
        0..self.len() as BlockId
    }

    #[inline]
    pub fn place(&self, id: BlockId) -> Place {
        match (id as usize).checked_sub(self.blocks.len()) {
            Some(index) => self.late[index],
            None => self.blocks.get(id as usize),
        }
    }

    #[inline(always)]
    pub fn find(&self, address: u64) -> Option<(BlockId, Place)> {
        if address.wrapping_sub(self.span.start) >= self.span.end - self.span.start {
            return None;
        }
        self.search(address)
    }

    /// Brings what `find` will need for these words into the cache. Left to itself it would wait for
    /// each miss in turn, and here the processor waits for many at once.
    pub fn fetch(&self, address: u64, words: &[u64]) {
        const NEAR: u64 = 1 << 20;
        let is_far = |word: &&u64| self.span.contains(word) && word.abs_diff(address) > NEAR;
        let buckets = words
            .iter()
            .filter(is_far)
            .filter_map(|&word| self.bucket_of(word));
        let buckets: Vec<_> = buckets.collect();
        let firsts: Vec<_> = buckets.iter().map(|&bucket| self.buckets[bucket]).collect();
        for first in firsts {
            black_box(self.blocks.start(first.saturating_sub(1) as usize));
        }
    }

    /// The address is in the span.
    #[inline]
    fn bucket_of(&self, address: u64) -> Option<usize> {
        let after = self.regions.partition_point(|it| it.range.start <= address);
        let region = &self.regions[after - 1];
        let bucket = (address - region.range.start) >> region.bucket_bits;
        (address < region.range.end).then(|| region.first_bucket + bucket as usize)
    }

    #[inline]
    fn search(&self, address: u64) -> Option<(BlockId, Place)> {
        let bucket = self.bucket_of(address)?;
        let among = self.buckets[bucket] as usize..self.buckets[bucket + 1] as usize;
        let id = self.blocks.first_after(among, address) - 1;
        let place = self.blocks.get(id);
        (address < place.usable().end).then_some((id as BlockId, place))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::allocators::heap::Framing;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn it_finds_what_a_plain_search_finds(
            gaps_and_sizes in prop::collection::vec((0..24u32, 0..24u32), 0..40),
        ) {
            let mut list = BlockList::with_room_for(usize::MAX);
            let mut end = 4096;
            for (gap, size) in gaps_and_sizes {
                let start = end + (8 << gap) - 8;
                end = start + (8 << size);
                list.add(Place { start, end, framing: Framing::Bare });
            }
            let table = Table::new(list);
            let edges = table.blocks.iter().flat_map(|it| [it.start - 1, it.start, it.end - 1, it.end]);
            for address in edges.chain([0, u64::MAX]) {
                let expected = table.blocks.iter().position(|it| it.usable().contains(&address));
                prop_assert_eq!(table.find(address).map(|(id, _)| id as usize), expected);
            }
        }
    }
}
