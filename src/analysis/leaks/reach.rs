//! Marks what can be reached, as LeakSanitizer does: conservatively, with interior pointers.

use super::Block;
use super::scan::Scan;
use crate::model::Leak;
use std::ops::Range;

fn range_of(&(address, block): &(u64, Block)) -> Range<u64> {
    address..address.saturating_add(block.extent())
}

/// The index of the block, in a sorted list, that holds the address.
fn holder(blocks: &[(u64, Block)], address: u64) -> Option<usize> {
    blocks
        .partition_point(|block| block.0 <= address)
        .checked_sub(1)
        .filter(|&index| range_of(&blocks[index]).contains(&address))
}

/// glibc points to a free chunk by its header, which overlaps the last word of the block before.
fn is_next_chunk((address, block): (u64, Block), pointer: u64) -> bool {
    pointer == address + ((block.size() + 8).next_multiple_of(16).max(32) - 16)
}

/// The blocks, and then the mappings, that nothing reaches. One that another lost block
/// points to is lost indirectly, and so is every member of a cycle.
pub fn unreachable_blocks(mut scan: Scan) -> Vec<(Block, Leak)> {
    scan.blocks.sort_unstable_by_key(|block| block.0);
    let (scan, blocks, mappings) = (&scan, &scan.blocks[..], &scan.mappings[..]);
    let mut marks = Marks {
        scan,
        reached: vec![false; blocks.len()],
        mapping_reached: vec![false; mappings.len()],
        pending: Vec::new(),
    };

    for &pointer in &scan.outside_memory {
        marks.follow(0, pointer);
    }
    // Whatever lies between the blocks is a root, unless it is dead. A block from before tracing may be there.
    let (starts, ends) = (blocks.iter().map(|block| range_of(block).end), blocks.iter().map(|block| block.0));
    for gap in [0].into_iter().chain(starts).zip(ends.chain([u64::MAX])).map(|(start, end)| start..end) {
        for (place, pointer) in scan.pointers_in(gap).filter(|(place, _)| !scan.dead.contains(place)) {
            let is_glibcs = scan.glibc_data.contains(&place)
                && holder(blocks, pointer).is_some_and(|it| is_next_chunk(blocks[it], pointer));
            if !is_glibcs {
                marks.follow(place, pointer);
            }
        }
    }
    while let Some(index) = marks.pending.pop() {
        for (place, pointer) in scan.pointers_in(range_of(&blocks[index])) {
            marks.follow(place, pointer);
        }
    }

    let lost = || (0..blocks.len()).filter(|&index| !marks.reached[index]);
    let mut indirect = vec![false; blocks.len()];
    for index in lost() {
        let targets = scan.pointers_in(range_of(&blocks[index])).filter_map(|(_, pointer)| holder(blocks, pointer));
        for target in targets.filter(|&target| target != index) {
            indirect[target] = true;
        }
    }
    let lost_blocks =
        lost().map(|index| (blocks[index].1, if indirect[index] { Leak::Indirect } else { Leak::Direct }));
    let lost_mappings = mappings.iter().zip(&marks.mapping_reached).filter(|(_, reached)| !**reached);
    lost_blocks.chain(lost_mappings.map(|(mapping, _)| (mapping.1, Leak::Direct))).collect()
}

struct Marks<'a> {
    scan: &'a Scan,
    reached: Vec<bool>,
    /// A mapping is always a root too, since a runtime may find its own heap without a pointer.
    mapping_reached: Vec<bool>,
    pending: Vec<usize>,
}

impl Marks<'_> {
    fn follow(&mut self, place: u64, pointer: u64) {
        if let Some(index) = holder(&self.scan.blocks, pointer).filter(|&index| !self.reached[index]) {
            self.reached[index] = true;
            self.pending.push(index);
        }
        if let Some(index) = holder(&self.scan.mappings, pointer) {
            self.mapping_reached[index] |= !range_of(&self.scan.mappings[index]).contains(&place);
        }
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
            let expected: Vec<_> = (0..40).filter(|&n| !reached[n]).map(|n| (blocks[n].1, kind(n))).collect();
            prop_assert_eq!(unreachable_blocks(Scan::of_words(blocks.clone(), &words)), expected);
        }
    }
}
