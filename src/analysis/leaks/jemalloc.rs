//! Recognises jemalloc's own bookkeeping by its shape. It keeps stale pointers to live blocks,
//! which would hide leaks wherever that memory was mapped before tracing began.

use std::ops::Range;

const HUGE_PAGE: u64 = 2 << 20;
const BIN_WORDS: usize = 3;
/// A thread's cache has about 40 bins. No other data lines up this many by chance.
const FEWEST_BINS: usize = 16;

/// The block of metadata that starts on this page, if one does. Its header has its size, a
/// link, and the start and length of its unused rest, which ends where the block does.
pub fn metadata_at(address: u64, page: &[u64]) -> Option<Range<u64>> {
    let &[size, _, _, rest, rest_size, ..] = page else { return None };
    let block = address..address.checked_add(size)?;
    let fits = block.contains(&rest) && rest > address && rest.checked_add(rest_size) == Some(block.end);
    (address.is_multiple_of(HUGE_PAGE) && size.is_multiple_of(HUGE_PAGE) && fits).then_some(block)
}

/// In jemalloc 5.3 a bin has the top of its stack of free blocks, a counter, and the low 16
/// bits of three more addresses, of which the last two are that stack's ends.
fn stack_of(bin: &[u64]) -> Option<Range<u64>> {
    let (top, full, empty) = (bin[0], (bin[2] >> 16) as u16, (bin[2] >> 32) as u16);
    let stack = top.checked_sub((top as u16).wrapping_sub(full).into())?
        ..top.checked_add(empty.wrapping_sub(top as u16).into())?;
    Some(stack).filter(|stack| top > 1 << 16 && !stack.is_empty())
}

/// The stacks of a thread's cache, given its thread-local storage. They lie end to end.
pub fn thread_cache(words: &[u64]) -> Option<Range<u64>> {
    (0..words.len()).find_map(|start| {
        let mut stacks = words[start..].chunks_exact(BIN_WORDS).map_while(stack_of);
        let (mut all, mut bins) = (stacks.next()?, 1);
        while let Some(next) = stacks.next().filter(|next| next.start == all.end) {
            (all.end, bins) = (next.end, bins + 1);
        }
        (bins >= FEWEST_BINS).then_some(all)
    })
}
