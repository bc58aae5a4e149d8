//! The blocks in threads' caches. The program has freed them, or not had them yet, but their
//! extents say "in use".
//!
//! jemalloc keeps the state of each thread in thread-local storage, and links the states in a ring
//! from a static pointer. A state has a *bin* for each size class, and a bin has a stack of blocks.
//! The stacks lie end to end. Where the links and the bins are in a state depends on the build, so
//! both are found by their shape.

use super::extents::{Contents, Extent};
use super::metadata::{Metadata, Version};
use super::stale::keys_of_leaves;
use super::tree::Tree;
use crate::allocators::slabs::{ADDRESS_LIMIT, is_address, statics};
use crate::image::WordReader;
use rangemap::RangeSet;
use std::collections::BTreeSet;
use std::ops::Range;

/// Enough to hold the links and the bins of any build.
const STATE_WORDS: usize = 640;
const BIN_WORDS: usize = 3;
/// No other data lines up this many by chance.
const FEWEST_BINS: usize = 8;
/// Before 5.3, other fields come between the bins of small blocks and those of large ones.
const LONGEST_GAP_WORDS: usize = 24;
const LARGEST_STACK: u64 = 64 << 10;
const MOST_THREADS: usize = 1 << 16;
/// The table of explicit caches has room for 4,094, but the first free place is always reused.
const EXPLICIT_CACHES: usize = 256;

/// Marks the blocks in caches as free. A cache that cannot be found or read is no error: its blocks
/// stay in use.
pub struct Caches<'a> {
    tree: &'a Tree,
    /// In order.
    extents: &'a mut [Extent],
    /// The blocks that jemalloc has allocated to hold the stacks. They are marked as free too.
    pub own_blocks: Vec<Range<u64>>,
    pub structures: RangeSet<u64>,
}

impl<'a> Caches<'a> {
    pub fn new(tree: &'a Tree, extents: &'a mut [Extent]) -> Self {
        Self {
            tree,
            extents,
            own_blocks: Vec::new(),
            structures: RangeSet::new(),
        }
    }

    pub fn empty_those_of_threads(
        &mut self,
        reader: &mut WordReader,
        data: &Range<u64>,
        anonymous: &RangeSet<u64>,
    ) {
        // Most pointers in a program's data lead to its blocks. The first thread's state is not in
        // one.
        let pointers = statics::pointers(reader, data, |to| {
            anonymous.contains(&to) && self.index_of(to).is_none()
        });
        let firsts: BTreeSet<u64> = pointers.iter().map(|pointer| pointer.to).collect();
        let mut states = BTreeSet::new();
        for first in firsts {
            let words = reader.words(first, STATE_WORDS).unwrap_or_default();
            if !stacks_in(&words, self.tree.build.version).is_empty() {
                states.extend(ring_from(reader, first, &words));
            }
        }
        for state in states {
            self.empty(reader, state);
        }
    }

    /// Those that the program has made with `tcache.create`. Each is in a block of its own, to which
    /// only a table in the metadata points.
    pub fn empty_explicit_ones(
        &mut self,
        reader: &mut WordReader,
        data: &Range<u64>,
        metadata: &Metadata,
    ) {
        let tables = statics::pointers(reader, data, |to| metadata.area_of(to).is_some());
        let mut caches = BTreeSet::new();
        for table in tables {
            let entries = reader.words(table.to, EXPLICIT_CACHES).unwrap_or_default();
            // A place that is free links to another, and one whose cache was flushed has a 1.
            let is_vacant = |entry: u64| entry <= 1 || entry.wrapping_sub(table.to) < 8 << 12;
            let taken = entries.into_iter().filter(|&entry| !is_vacant(entry));
            caches.extend(taken.take_while(|&entry| self.index_of(entry).is_some()));
        }
        for cache in caches {
            self.empty(reader, cache);
        }
    }

    fn index_of(&self, address: u64) -> Option<usize> {
        let index = self.extents.partition_point(|it| it.pages.end <= address);
        let extent = self.extents.get(index)?;
        extent.pages.contains(&address).then_some(index)
    }

    /// Marks only what is a block of its bin's class, so a bin that was misread or is changing does
    /// no harm.
    fn empty(&mut self, reader: &mut WordReader, state: u64) {
        let words = reader.fresh_words(state, STATE_WORDS).unwrap_or_default();
        let stacks = stacks_in(&words, self.tree.build.version);
        let (Some(first), Some(last)) = (stacks.first(), stacks.last()) else {
            return;
        };
        reader.fetch(&(first.start..last.end));
        for (bin, stack) in stacks.iter().enumerate() {
            let count = ((stack.end - stack.start) / 8) as usize;
            for block in reader.words(stack.start, count).unwrap_or_default() {
                if let Some(index) = self.index_of(block)
                    && let Contents::Blocks { class, slots } = &mut self.extents[index].contents
                    && *class == bin as u64
                {
                    slots.mark_as_free(block);
                }
            }
        }
        if let Some(index) = self.index_of(first.end - 8)
            && let Contents::Blocks { slots, .. } = &mut self.extents[index].contents
            && let Some(block) = slots.around(first.end - 8)
            && slots.mark_as_free(block.start)
        {
            self.own_blocks.push(block);
        }
        self.structures.extend(keys_of_leaves(state, &words));
    }
}

/// The states of all threads, given the words of the first. The list is empty if it is linked to
/// none. Where a thread has just come or gone, the ring is followed as far as it goes each way.
fn ring_from(reader: &mut WordReader, first: u64, words: &[u64]) -> BTreeSet<u64> {
    let may_be_links = |&index: &usize| is_address(words[index]) && is_address(words[index + 1]);
    let mut ring = BTreeSet::new();
    for offset in (0..words.len() - 1)
        .filter(may_be_links)
        .map(|index| 8 * index as u64)
    {
        // The link to the next state comes first, and then the link back.
        for (onward, back) in [(offset, offset + 8), (offset + 8, offset)] {
            let mut state = first;
            while ring.len() < MOST_THREADS
                && let Ok(next) = reader.word(state + onward)
                && is_address(next)
                && reader.word(next + back).is_ok_and(|it| it == state)
                && ring.insert(next)
            {
                state = next;
            }
        }
        if !ring.is_empty() {
            ring.insert(first);
            break;
        }
    }
    ring
}

/// Where each bin's stack ends, if the words have the bins of a thread's cache.
pub fn stack_ends_before_5_3(words: &[u64]) -> Vec<u64> {
    stacks_in(words, Version::Before5_3)
        .into_iter()
        .map(|stack| stack.end)
        .collect()
}

/// The filled part of each bin's stack, by size class.
fn stacks_in(words: &[u64], version: Version) -> Vec<Range<u64>> {
    for start in 0..words.len() {
        let Some(first) = stack_of(&words[start..], version) else {
            continue;
        };
        let mut stacks = vec![first];
        let mut index = start + BIN_WORDS;
        let mut gap = 0;
        while index < words.len() && gap <= LONGEST_GAP_WORDS {
            let end = stacks[stacks.len() - 1].end;
            let follows = |stack: &Range<u64>| {
                end <= stack.start && (1..LARGEST_STACK).contains(&(stack.end - end))
            };
            if let Some(stack) = stack_of(&words[index..], version).filter(follows) {
                stacks.push(stack);
                index += BIN_WORDS;
            } else if version == Version::Before5_3 && stacks.len() >= FEWEST_BINS {
                index += 1;
                gap += 1;
            } else {
                break;
            }
        }
        if stacks.len() >= FEWEST_BINS {
            return stacks;
        }
    }
    Vec::new()
}

/// The filled part of the stack, if the words start with a bin. A stack grows down from its end.
fn stack_of(words: &[u64], version: Version) -> Option<Range<u64>> {
    let &[first, _requests, last, ..] = words else {
        return None;
    };
    let stack = match version {
        // The count of blocks is the high half of the first word, and the last word is the end.
        Version::Before5_3 => last.checked_sub(8 * (first >> 32))?..last,
        // The first word is the top. The last has only the low 16 bits of the end, which is enough
        // to find it.
        Version::From5_3 => {
            first..first.checked_add(((last >> 32) as u16).wrapping_sub(first as u16).into())?
        }
    };
    let is_aligned = stack.start.is_multiple_of(8) && stack.end.is_multiple_of(8);
    let fits = stack.start >= LARGEST_STACK
        && stack.end < ADDRESS_LIMIT
        && stack.end - stack.start < LARGEST_STACK;
    (is_aligned && fits).then_some(stack)
}
