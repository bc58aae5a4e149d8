//! Marks what can be reached, as LeakSanitizer does: conservatively, with interior pointers.

use super::Block;
use super::scan::Scan;
use crate::model::Leak;
use std::ops::Range;

fn range_of(&(address, block): &(u64, Block)) -> Range<u64> {
    address..address.saturating_add(block.extent())
}

/// The index of the block, in a sorted list, that holds the address.
fn index_containing(blocks: &[(u64, Block)], address: u64) -> Option<usize> {
    let index = blocks.partition_point(|&(start, _)| start <= address).checked_sub(1)?;
    if range_of(&blocks[index]).contains(&address) { Some(index) } else { None }
}

/// glibc points to a free chunk by its header, which overlaps the last word of the block before.
fn is_next_chunk((address, block): (u64, Block), pointer: u64) -> bool {
    // A chunk is the block and an 8-byte size, rounded up. Its header starts 16 bytes before the block.
    let chunk_size = (block.size() + 8).next_multiple_of(16).max(32);
    pointer == address + (chunk_size - 16)
}

/// The blocks, and then the mappings, that nothing reaches. One that another lost block
/// points to is lost indirectly, and so is every member of a cycle.
pub fn unreachable_blocks(mut scan: Scan) -> Vec<(Block, Leak)> {
    scan.blocks.sort_unstable_by_key(|&(address, _)| address);
    let mut marks = Marks {
        scan: &scan,
        block_reached: vec![false; scan.blocks.len()],
        mapping_reached: vec![false; scan.mappings.len()],
        pending: Vec::new(),
    };
    marks.follow_roots();
    marks.follow_pending();

    let indirect = marks.pointed_to_by_lost_blocks();
    let mut lost = Vec::new();
    for (index, &(_, block)) in scan.blocks.iter().enumerate() {
        if !marks.block_reached[index] {
            lost.push((block, if indirect[index] { Leak::Indirect } else { Leak::Direct }));
        }
    }
    for (index, &(_, mapping)) in scan.mappings.iter().enumerate() {
        if !marks.mapping_reached[index] {
            lost.push((mapping, Leak::Direct));
        }
    }
    lost
}

struct Marks<'a> {
    scan: &'a Scan,
    block_reached: Vec<bool>,
    /// A mapping is always a root too, since a runtime may find its own heap without a pointer.
    mapping_reached: Vec<bool>,
    /// The indices of blocks that have been reached, and whose own pointers are still to be followed.
    pending: Vec<usize>,
}

impl Marks<'_> {
    fn follow_roots(&mut self) {
        let scan = self.scan;
        for &pointer in &scan.outside_memory {
            self.follow(None, pointer);
        }
        // Whatever lies between the blocks is a root, unless it is dead. A block from before tracing may be there.
        let mut gap_start = 0;
        for block in scan.blocks.iter().map(range_of) {
            self.follow_roots_in(gap_start..block.start);
            gap_start = block.end;
        }
        self.follow_roots_in(gap_start..u64::MAX);
    }

    fn follow_roots_in(&mut self, gap: Range<u64>) {
        let scan = self.scan;
        for (place, pointer) in scan.pointers_in(gap) {
            if scan.dead.contains(&place) {
                continue;
            }
            let is_to_free_chunk = scan.glibc_data.contains(&place)
                && index_containing(&scan.blocks, pointer)
                    .is_some_and(|index| is_next_chunk(scan.blocks[index], pointer));
            if !is_to_free_chunk {
                self.follow(Some(place), pointer);
            }
        }
    }

    fn follow_pending(&mut self) {
        let scan = self.scan;
        while let Some(index) = self.pending.pop() {
            for (place, pointer) in scan.pointers_in(range_of(&scan.blocks[index])) {
                self.follow(Some(place), pointer);
            }
        }
    }

    /// Marks what the pointer points into. `place` is where the pointer is stored, if that is in memory.
    fn follow(&mut self, place: Option<u64>, pointer: u64) {
        if let Some(index) = index_containing(&self.scan.blocks, pointer)
            && !self.block_reached[index]
        {
            self.block_reached[index] = true;
            self.pending.push(index);
        }
        if let Some(index) = index_containing(&self.scan.mappings, pointer) {
            // Every mapping is searched for pointers, so one that points into itself must not count as reached.
            let is_from_itself = place.is_some_and(|place| range_of(&self.scan.mappings[index]).contains(&place));
            if !is_from_itself {
                self.mapping_reached[index] = true;
            }
        }
    }

    /// For each block, whether a lost block other than itself points to it.
    fn pointed_to_by_lost_blocks(&self) -> Vec<bool> {
        let blocks = &self.scan.blocks;
        let mut pointed_to = vec![false; blocks.len()];
        for (index, block) in blocks.iter().enumerate() {
            if self.block_reached[index] {
                continue;
            }
            for (_, pointer) in self.scan.pointers_in(range_of(block)) {
                if let Some(target) = index_containing(blocks, pointer)
                    && target != index
                {
                    pointed_to[target] = true;
                }
            }
        }
        pointed_to
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        /// Forty blocks of 200 bytes, which straddle pages and mask words, with roots between them.
        #[test]
        fn verdicts_match_a_plain_search(stores in prop::collection::vec((0..1400usize, 1..11_200u64), 0..60)) {
            let blocks: Vec<(u64, Block)> = (0..40).map(|n| (1000 + 216 * u64::from(n), Block::new(200, 0, n, 0))).collect();
            let mut words = vec![0; 1536];
            for (at, value) in stores {
                words[at] = value;
            }
            let owner = |address: u64| blocks.iter().position(|block| range_of(block).contains(&address));
            let edges: Vec<_> = words.iter().enumerate().filter_map(|(at, &value)| Some((owner(8 * at as u64), owner(value)?))).collect();
            let mut reached = [false; 40];
            for (from, to) in edges.iter().cycle().take(edges.len() * 40) {
                reached[*to] |= from.is_none_or(|from| reached[from]);
            }
            let kind = |n| if edges.iter().any(|&(from, to)| to == n && from != Some(n)) { Leak::Indirect } else { Leak::Direct };
            let lost = blocks.iter().enumerate().filter(|&(n, _)| !reached[n]);
            let expected: Vec<_> = lost.map(|(n, &(_, block))| (block, kind(n))).collect();
            prop_assert_eq!(unreachable_blocks(Scan::of_words(blocks.clone(), &words)), expected);
        }
    }
}
