//! Recognises jemalloc's own metadata by its shape. It keeps stale pointers to live blocks,
//! which would hide leaks wherever that memory was mapped before tracing began.

use super::caches::stack_ends_before_5_3;
use crate::allocators::slabs::is_address;
use std::ops::Range;

const HUGE_PAGE: u64 = 2 << 20;
/// The size of one bin of a thread's cache. A bin keeps the free blocks of one size.
const BIN_WORDS: usize = 3;
/// A thread's cache has about 40 bins. No other data lines up this many by chance.
const FEWEST_BINS: usize = 16;
/// A thread remembers this many leaves of the tree that maps pages to their extents.
const REMEMBERED_LEAVES: usize = 24;
/// A leaf covers this many bytes of addresses, or a multiple in builds for other addresses or pages.
const SMALLEST_COVER: u64 = 128 << 20;

/// The block of metadata that starts on this page, if one does. Its header has its size, a
/// link, and the start and length of its unused rest, which ends where the block does.
pub fn metadata_at(address: u64, page: &[u64]) -> Option<Range<u64>> {
    let &[size, _, _, rest, rest_size, ..] = page else {
        return None;
    };
    let block = address..address.checked_add(size)?;
    let fits =
        block.contains(&rest) && rest > address && rest.checked_add(rest_size) == Some(block.end);
    let is_aligned = address.is_multiple_of(HUGE_PAGE) && size.is_multiple_of(HUGE_PAGE);
    if is_aligned && fits {
        Some(block)
    } else {
        None
    }
}

/// Where the keys are in a thread's cache of leaves, given its thread-local storage. A key is the
/// first address that its leaf covers, so it looks like a pointer into whatever block lies there.
pub fn keys_of_leaves(address: u64, words: &[u64]) -> Vec<Range<u64>> {
    let is_taken = |entry: &[u64]| {
        entry[0].is_multiple_of(SMALLEST_COVER) && is_address(entry[0]) && is_address(entry[1])
    };
    let is_entry = |entry: &[u64]| entry == [1, 0] || is_taken(entry);
    let mut keys = Vec::new();
    for (cache, start) in words
        .windows(2 * REMEMBERED_LEAVES)
        .zip((address..).step_by(8))
    {
        if cache.chunks(2).all(is_entry) {
            let entries = cache.chunks(2).zip((start..).step_by(16));
            let taken = entries.filter(|(entry, _)| is_taken(entry));
            keys.extend(taken.map(|(_, key)| key..key + 8));
        }
    }
    keys
}

/// In jemalloc 5.3 a bin has the top of its stack of free blocks, a counter, and the low 16
/// bits of three more addresses, of which the last two are that stack's ends.
fn stack_of(bin: &[u64]) -> Option<Range<u64>> {
    let top = bin[0];
    let top_bits = top as u16;
    let full_bits = (bin[2] >> 16) as u16;
    let empty_bits = (bin[2] >> 32) as u16;
    // The stack grows down, and is smaller than 64 KiB. So the differences of the low bits are
    // the distances from the top to its two ends, even where those bits wrap around.
    let start = top.checked_sub(top_bits.wrapping_sub(full_bits).into())?;
    let end = top.checked_add(empty_bits.wrapping_sub(top_bits).into())?;
    let is_address = top > 1 << 16;
    if is_address && start < end {
        Some(start..end)
    } else {
        None
    }
}

/// The stacks of a thread's cache, given its thread-local storage. The bins may start at any word.
pub fn thread_cache(words: &[u64]) -> Option<Range<u64>> {
    (0..words.len())
        .find_map(|start| stacks_of_bins(&words[start..]))
        .or_else(|| stacks_before_5_3(words))
}

/// There a bin has only the end of its stack, which is little to go by. But the stacks have fixed
/// lengths: the longest for the smallest blocks, and the shortest for large ones.
fn stacks_before_5_3(words: &[u64]) -> Option<Range<u64>> {
    const LONGEST: u64 = 200 * 8;
    const SHORTEST: u64 = 20 * 8;
    let ends = stack_ends_before_5_3(words);
    let lengths: Vec<u64> = ends.windows(2).map(|pair| pair[1] - pair[0]).collect();
    let is_cache = lengths.len() >= FEWEST_BINS
        && lengths.first() == Some(&LONGEST)
        && lengths.last() == Some(&SHORTEST)
        && lengths
            .iter()
            .all(|length| (SHORTEST..=LONGEST).contains(length));
    is_cache.then(|| ends[0] - LONGEST..ends[ends.len() - 1])
}

/// The memory of all the stacks, if the words start with enough bins whose stacks lie end to end.
fn stacks_of_bins(words: &[u64]) -> Option<Range<u64>> {
    let mut stacks = words.chunks_exact(BIN_WORDS).map_while(stack_of);
    let mut all = stacks.next()?;
    let mut bins = 1;
    for stack in stacks {
        if stack.start != all.end {
            break;
        }
        all.end = stack.end;
        bins += 1;
    }
    if bins >= FEWEST_BINS { Some(all) } else { None }
}
