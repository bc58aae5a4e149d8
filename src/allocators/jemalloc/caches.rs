//! The blocks in threads' caches. The program has freed them, or not had them yet, but their
//! extents say "in use".
//!
//! jemalloc keeps the state of each thread in thread-local storage, and links the states in a ring
//! from a static pointer. A state has a *bin* for each size class, and a bin has a stack of blocks.
//! The stacks lie end to end. Where the links and the bins are in a state depends on the build, so
//! both are found by their shape.

use super::extents::{Contents, Extent};
use super::metadata::Version;
use super::statics;
use super::words::ADDRESS_LIMIT;
use crate::image::WordReader;
use anyhow::Result;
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

/// The extents are in order. A cache that cannot be found or read is no error: its blocks stay in
/// use.
pub fn mark_as_free(
    reader: &mut WordReader,
    data: &Range<u64>,
    anonymous: &RangeSet<u64>,
    version: Version,
    extents: &mut [Extent],
) -> Result<()> {
    // Most pointers in a program's data lead to its blocks. The first thread's state is not in one.
    let pointers = statics::pointers(reader, data, |to| {
        anonymous.contains(&to) && index_of(extents, to).is_none()
    })?;
    let firsts: BTreeSet<u64> = pointers.iter().map(|pointer| pointer.to).collect();
    let mut done = BTreeSet::new();
    for first in firsts {
        let Ok(words) = reader.words(first, STATE_WORDS) else {
            continue;
        };
        if stacks_in(&words, version).is_empty() {
            continue;
        }
        for state in ring_from(reader, first, &words) {
            if done.insert(state) {
                empty_cache(reader, state, version, extents);
            }
        }
    }
    Ok(())
}

fn index_of(extents: &[Extent], address: u64) -> Option<usize> {
    let index = extents.partition_point(|extent| extent.pages.end <= address);
    extents
        .get(index)?
        .pages
        .contains(&address)
        .then_some(index)
}

/// Marks only what is a block of its bin's class, so a bin that was misread or is changing does no
/// harm.
fn empty_cache(reader: &mut WordReader, state: u64, version: Version, extents: &mut [Extent]) {
    let words = reader.words(state, STATE_WORDS).unwrap_or_default();
    for (class, stack) in stacks_in(&words, version).into_iter().enumerate() {
        for block in reader
            .words(stack.start, ((stack.end - stack.start) / 8) as usize)
            .unwrap_or_default()
        {
            if let Some(index) = index_of(extents, block)
                && let Contents::Blocks(blocks) = &mut extents[index].contents
            {
                blocks.mark_as_free(block, class as u64);
            }
        }
    }
}

/// The states of all threads, given the words of the first. The list is empty if it is in no ring.
fn ring_from(reader: &mut WordReader, first: u64, words: &[u64]) -> Vec<u64> {
    let is_address =
        |word: u64| (LARGEST_STACK..ADDRESS_LIMIT).contains(&word) && word.is_multiple_of(8);
    let may_be_links = |&index: &usize| is_address(words[index]) && is_address(words[index + 1]);
    for offset in (0..words.len() - 1)
        .filter(may_be_links)
        .map(|index| 8 * index as u64)
    {
        // The link to the next state comes first, and then the link back.
        let mut ring = vec![first];
        let mut state = first;
        while ring.len() < MOST_THREADS
            && let Ok(next) = reader.word(state + offset)
            && is_address(next)
            && reader
                .word(next + offset + 8)
                .is_ok_and(|back| back == state)
        {
            if next == first {
                return ring;
            }
            ring.push(next);
            state = next;
        }
    }
    Vec::new()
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
