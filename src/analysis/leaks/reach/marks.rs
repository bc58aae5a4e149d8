//! Marks what can be reached, as LeakSanitizer does: conservatively, with interior pointers.

use super::first_words::FirstWords;
use super::holders::{Holders, holders};
use super::links::{Census, Inward, is_in_old_batch};
use super::pointers::untagged;
use super::scan::Scan;
use super::{Block, Placed, index_containing, range_of};
use crate::analysis::stacks::StackIndex;
use crate::analysis::thread_stacks::Revival;
use crate::arch::{RED_ZONE, SAVED_ADDRESS_AT};
use crate::model::Leak;
use foldhash::HashMap;
use std::ops::Range;

const MOST_PASSES: u32 = 4;
/// The most that a header, or the usual alignments, put before a block's contents.
const LONGEST_PADDING: u64 = 4096;

pub struct LostBlock {
    pub block: Block,
    /// None if it is kept, but only by doubtful words. It then has the stack of the block that such
    /// a word leads to, so that one rule can suppress all that lies behind the word.
    pub leak: Option<Leak>,
    pub holders: Holders,
}

/// The blocks, and then the mappings, that nothing reaches. One that another lost block
/// points to is lost indirectly, and so is every member of a cycle. Last come the blocks that are
/// in doubt.
pub fn lost_blocks(mut scan: Scan) -> Vec<LostBlock> {
    scan.blocks.sort_unstable_by_key(|&(address, _)| address);
    // The first pass trusts every pointer, and gathers the doubtful ones. Once some of those are
    // ignored, blocks are reached in other ways, which can bring more to light.
    let mut census = Census::default();
    let first_words = FirstWords::of(&scan);
    let mut doubtful = Vec::new();
    let mut passes = 1;
    let mut surely_lost = HashMap::default();
    loop {
        let marks = Marks::of(&scan, &census, &first_words, Doubts::Trusted);
        for ((_, block), _) in scan
            .blocks
            .iter()
            .zip(&marks.blocks)
            .filter(|it| passes == 1 && *it.1 == Held::No)
        {
            *surely_lost.entry(block.stack).or_default() += 1;
        }
        doubtful.extend(&marks.inward);
        let better = Census::of(&scan, &mut doubtful, &surely_lost);
        if better.links() == census.links() || passes == MOST_PASSES {
            let has_met_doubt = marks.has_met_doubt;
            let mut found = marks.lost();
            if has_met_doubt {
                found.extend(
                    Marks::of(&scan, &census, &first_words, Doubts::PutOff(Vec::new())).in_doubt(),
                );
            }
            return found;
        }
        census = better;
        passes += 1;
    }
}

/// A small `int` that is stored over an old address leaves that address's high half. The word then
/// leads into whatever block lies across that multiple of 4 GiB. On arm64, so does one that is
/// followed by -1, which looks like a tag and the high half of most addresses.
fn may_be_half_of_address(scan: &Scan, pointer: u64, &(start, _): &Placed) -> bool {
    // A program that aligns a block itself can come to such an address too. It has then skipped
    // little, or has noted the block's start just below.
    let is_aligned_by_program = || {
        pointer.saturating_sub(start) <= LONGEST_PADDING
            || scan.pointers.at(pointer.saturating_sub(8)) == Some(start)
    };
    pointer as u32 <= u16::MAX.into() && !is_aligned_by_program()
}

/// Only a zero is evidence enough, and the rest are in doubt. So is a block of 4 GiB or more, which
/// a program may have asked for in order to be sure of such an address in it.
fn is_half_of_address(scan: &Scan, pointer: u64, target: &Placed) -> bool {
    pointer as u32 == 0
        && target.1.size() < 1 << 32
        && may_be_half_of_address(scan, pointer, target)
}

/// The best pointer to a block that has been found so far.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Held {
    No,
    /// By a pointer that might be an old link of glibc's.
    Inwardly,
    Surely,
}

/// What is done with a word that may be left over, as from the allocator or in a vector register.
enum Doubts {
    Trusted,
    /// It is noted with the index of its block, and not followed.
    PutOff(Vec<usize>),
    /// It is followed, and every block that is reached from now on is noted.
    Noted(Vec<usize>),
}

struct Marks<'a> {
    doubts: Doubts,
    /// Whether any block was first reached by such a word.
    has_met_doubt: bool,
    scan: &'a Scan,
    census: &'a Census,
    first_words: &'a FirstWords,
    blocks: Vec<Held>,
    /// A mapping is always a root too, since a runtime may find its own heap without a pointer.
    mapping_reached: Vec<bool>,
    /// For each unused stack, where its dead part ends. That falls as suspended frames are found.
    dead_until: Vec<u64>,
    /// The indices of blocks that have been reached, and whose own pointers are still to be
    /// followed.
    pending: Vec<usize>,
    /// The same for parts of stacks.
    revived: Vec<Range<u64>>,
    /// The place and value of each inward pointer that was met before its block was surely held.
    inward: Vec<(u64, u64)>,
}

impl<'a> Marks<'a> {
    fn of(scan: &'a Scan, census: &'a Census, first_words: &'a FirstWords, doubts: Doubts) -> Self {
        let mut marks = Self {
            doubts,
            has_met_doubt: false,
            scan,
            census,
            first_words,
            blocks: vec![Held::No; scan.blocks.len()],
            mapping_reached: vec![false; scan.mappings.len()],
            dead_until: scan
                .unused_stacks
                .iter()
                .map(|unused| unused.range.end)
                .collect(),
            pending: Vec::new(),
            revived: Vec::new(),
            inward: Vec::new(),
        };
        marks.follow_roots();
        marks.follow_pending();
        marks.follow_vectors();
        marks.keep_idle_storage();
        marks
    }

    fn follow_roots(&mut self) {
        let scan = self.scan;
        for &pointer in &scan.outside_memory {
            self.follow(None, pointer);
        }
        // Whatever lies between the blocks is a root, unless it is dead. A block from before
        // tracing may be there.
        let mut gap_start = 0;
        for placed in &scan.blocks {
            self.follow_roots_in(gap_start..placed.0);
            gap_start = range_of(placed).end;
            if scan.origin(placed.1).is_allocators {
                self.follow(None, placed.0);
            }
        }
        self.follow_roots_in(gap_start..u64::MAX);
    }

    /// These come last, so that they matter only for blocks that nothing else has reached.
    fn follow_vectors(&mut self) {
        let scan = self.scan;
        for &word in &scan.in_vectors {
            for index in self
                .targets(word)
                .filter(|&index| self.blocks[index] == Held::No)
            {
                self.has_met_doubt = true;
                if let Doubts::PutOff(indices) = &mut self.doubts {
                    indices.push(index);
                }
            }
            if matches!(self.doubts, Doubts::Trusted) {
                self.follow(None, word);
            } else {
                self.revive(None, word);
            }
        }
        self.follow_pending();
    }

    fn follow_roots_in(&mut self, gap: Range<u64>) {
        let scan = self.scan;
        for (place, pointer) in scan.pointers.stored_in(gap) {
            if !scan.dead.contains(&place) && self.unused_stack_at(place).is_none() {
                self.follow(Some(place), pointer);
            }
        }
    }

    fn follow_pending(&mut self) {
        let scan = self.scan;
        while let Some(range) = self
            .pending
            .pop()
            .map(|index| range_of(&scan.blocks[index]))
            .or_else(|| self.revived.pop())
        {
            for (place, pointer) in scan.pointers.stored_in(range) {
                self.follow(Some(place), pointer);
            }
        }
    }

    /// The tables, and the blocks in them, are glibc's. But what an exited thread has left in those
    /// holds nothing.
    fn keep_idle_storage(&mut self) {
        let blocks = &self.scan.blocks;
        for table in self
            .scan
            .idle_tables
            .iter()
            .filter_map(|&table| index_containing(blocks, table))
        {
            self.blocks[table] = Held::Surely;
            for (_, pointer) in self.scan.pointers.stored_in(range_of(&blocks[table])) {
                if let Some(storage) = index_containing(blocks, pointer) {
                    self.blocks[storage] = Held::Surely;
                }
            }
        }
    }

    /// The blocks that a pointer keeps. The end of an empty array may also be the start of the next
    /// block.
    fn targets(&self, pointer: u64) -> impl Iterator<Item = usize> + use<> {
        let blocks = &self.scan.blocks;
        let plain = untagged(pointer);
        let inside = index_containing(blocks, plain).or_else(|| {
            if plain == pointer {
                None
            } else {
                index_containing(blocks, pointer)
            }
        });
        let inside = inside.filter(|&index| !is_half_of_address(self.scan, plain, &blocks[index]));
        let count = self
            .scan
            .empty_arrays
            .binary_search(&plain.wrapping_sub(8))
            .ok();
        inside
            .into_iter()
            .chain(count.and_then(|_| index_containing(blocks, plain - 8)))
    }

    fn hold_by(&self, place: Option<u64>, pointer: u64, target: usize) -> Held {
        let scan = self.scan;
        let target = &self.scan.blocks[target];
        if place.is_some_and(|place| is_in_old_batch(scan, place, pointer, target)) {
            return Held::No;
        }
        let Some(place) = place.filter(|&place| Inward::is(scan, place, pointer, target)) else {
            return Held::Surely;
        };
        let is_stale = self.census.has_doubts_about(target.1.stack)
            && self
                .census
                .is_stale(&Inward::new(scan, place, pointer, target));
        if is_stale { Held::No } else { Held::Inwardly }
    }

    /// For the first word that holds a block: whether it is not to be followed now.
    fn puts_off(&mut self, place: Option<u64>, pointer: u64, index: usize) -> bool {
        let scan = self.scan;
        let target = &scan.blocks[index];
        let first_words = self.first_words;
        let may_be_link = |place: u64| {
            first_words.may_be_link(scan, place, pointer, target)
                || (Inward::is(scan, place, pointer, target)
                    && Inward::new(scan, place, pointer, target).is_backed())
        };
        let is_doubtful = || {
            may_be_half_of_address(scan, untagged(pointer), target)
                || place.is_some_and(may_be_link)
        };
        match &mut self.doubts {
            Doubts::Trusted => self.has_met_doubt = self.has_met_doubt || is_doubtful(),
            Doubts::PutOff(indices) if is_doubtful() => {
                indices.push(index);
                return true;
            }
            Doubts::PutOff(_) => {}
            Doubts::Noted(indices) => indices.push(index),
        }
        false
    }

    /// Follows the words that were put off, and returns the blocks that only they lead to.
    fn in_doubt(mut self) -> Vec<LostBlock> {
        let mut found = Vec::new();
        let Doubts::PutOff(heads) = std::mem::replace(&mut self.doubts, Doubts::Trusted) else {
            return found;
        };
        for head in heads {
            if self.blocks[head] != Held::No {
                continue;
            }
            self.blocks[head] = Held::Surely;
            self.pending.push(head);
            self.doubts = Doubts::Noted(vec![head]);
            self.follow_pending();
            let stack = self.scan.blocks[head].1.stack;
            if let Doubts::Noted(indices) = &self.doubts {
                found.extend(indices.iter().map(|&it| self.doubtful_block(it, stack)));
            }
        }
        found
    }

    fn doubtful_block(&self, index: usize, stack: StackIndex) -> LostBlock {
        let mut block = self.scan.blocks[index].1;
        block.stack = stack;
        LostBlock {
            block,
            leak: None,
            holders: Holders::default(),
        }
    }

    /// Marks what the pointer points into. `place` is where the pointer is stored, if that is in
    /// memory.
    fn follow(&mut self, place: Option<u64>, pointer: u64) {
        for index in self.targets(pointer) {
            let before = self.blocks[index];
            // A block cannot hold itself.
            let is_from_itself =
                place.is_some_and(|place| range_of(&self.scan.blocks[index]).contains(&place));
            if before == Held::Surely || is_from_itself {
                continue;
            }
            let held = self.hold_by(place, pointer, index);
            if before == Held::No && held != Held::No && self.puts_off(place, pointer, index) {
                continue;
            }
            if held == Held::Inwardly {
                self.inward.extend(place.map(|place| (place, pointer)));
            }
            if held > before {
                self.blocks[index] = held;
                self.pending.extend((before == Held::No).then_some(index));
            }
        }
        if let Some(index) = index_containing(&self.scan.mappings, untagged(pointer)) {
            // Every mapping is searched for pointers, so one that points into itself must not count
            // as reached.
            let is_from_itself =
                place.is_some_and(|place| range_of(&self.scan.mappings[index]).contains(&place));
            if !is_from_itself {
                self.mapping_reached[index] = true;
            }
        }
        self.revive(place, pointer);
    }

    fn unused_stack_at(&self, address: u64) -> Option<usize> {
        let stacks = &self.scan.unused_stacks;
        let index = stacks
            .partition_point(|unused| unused.range.start <= address)
            .checked_sub(1)?;
        stacks[index].range.contains(&address).then_some(index)
    }

    /// If the pointer could be the saved stack pointer of suspended frames, those are roots after
    /// all.
    fn revive(&mut self, place: Option<u64>, pointer: u64) {
        let Some(index) = self.unused_stack_at(pointer) else {
            return;
        };
        let unused = &self.scan.unused_stacks[index];
        let has_code_at = |distance: &i64| {
            let word =
                place.and_then(|place| self.scan.pointers.at(place.checked_add_signed(*distance)?));
            word.is_some_and(|word| self.scan.code.contains(&word))
        };
        let counts = match unused.revival {
            // The thread's descriptor points to the very start of its stack, and so may its first
            // frame.
            _ if pointer == unused.range.start => false,
            Revival::Never => false,
            Revival::BySavedContext => SAVED_ADDRESS_AT.iter().any(has_code_at),
            Revival::ByAnyPointer => true,
        };
        let lowest = pointer.saturating_sub(RED_ZONE).max(unused.range.start);
        if counts && lowest < self.dead_until[index] {
            self.revived.push(lowest..self.dead_until[index]);
            self.dead_until[index] = lowest;
        }
    }

    fn lost(self) -> Vec<LostBlock> {
        let scan = self.scan;
        let lost: Vec<usize> = (0..scan.blocks.len())
            .filter(|&index| self.blocks[index] == Held::No)
            .collect();
        // From here on a block's number is its place in that list.
        let mut edges = Vec::new();
        for (from, &index) in lost.iter().enumerate() {
            for (place, pointer) in scan.pointers.stored_in(range_of(&scan.blocks[index])) {
                for target in self.targets(pointer).filter(|&target| target != index) {
                    if let Ok(to) = lost.binary_search(&target)
                        && self.hold_by(Some(place), pointer, target) != Held::No
                    {
                        edges.push((from as u32, to as u32));
                    }
                }
            }
        }
        let mut leaks = vec![Leak::Direct; lost.len()];
        for &(_, to) in &edges {
            leaks[to as usize] = Leak::Indirect;
        }
        let stacks: Vec<_> = lost
            .iter()
            .map(|&index| scan.blocks[index].1.stack)
            .collect();
        let mut found = Vec::new();
        for ((index, leak), holders) in lost.into_iter().zip(leaks).zip(holders(&stacks, &edges)) {
            found.push(LostBlock {
                block: scan.blocks[index].1,
                leak: Some(leak),
                holders,
            });
        }
        for (&(_, block), reached) in scan.mappings.iter().zip(self.mapping_reached) {
            if !reached {
                found.push(LostBlock {
                    block,
                    leak: Some(Leak::Direct),
                    holders: Holders::default(),
                });
            }
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use super::super::pointers::{CHUNK, WORDS};
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn half_of_an_address_keeps_only_a_block_that_the_program_may_have_aligned() {
        const HALF: u64 = 0x7f88 << 32;
        const FAR: u64 = HALF - (1 << 20);
        let verdict = |start, size, pointer, word_below| {
            let mut scan = Scan::of_words(vec![(start, Block::new(size, 0, 0, 0))], &[]);
            let mut words = [0; WORDS];
            words[WORDS - 1] = word_below;
            scan.pointers.sieve.add(start..start + size);
            scan.pointers.add(HALF - CHUNK, &words);
            scan.outside_memory.push(pointer);
            lost_blocks(scan).first().map(|it| it.leak)
        };
        let (kept, in_doubt, lost) = (None, Some(None), Some(Some(Leak::Direct)));
        assert_eq!(verdict(FAR, 2 << 20, HALF, 0), lost);
        assert_eq!(verdict(FAR, 2 << 20, HALF + 8, 0), in_doubt);
        assert_eq!(verdict(FAR, 2 << 20, HALF + (1 << 16), 0), kept);
        assert_eq!(verdict(HALF, 200, HALF, 0), kept);
        assert_eq!(verdict(HALF - 64, 200, HALF, 0), kept);
        assert_eq!(verdict(FAR, 2 << 20, HALF, FAR), kept);
        assert_eq!(verdict(FAR, 1 << 32, HALF, 0), in_doubt);
        assert_eq!(verdict(FAR, 1 << 32, HALF, FAR), kept);
    }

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
            let expected: Vec<_> = lost.map(|(n, &(_, block))| (block, Some(kind(n)))).collect();
            let found = lost_blocks(Scan::of_words(blocks.clone(), &words));
            prop_assert_eq!(found.into_iter().map(|lost| (lost.block, lost.leak)).collect::<Vec<_>>(), expected);
        }
    }
}
