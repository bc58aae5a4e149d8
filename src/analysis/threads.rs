//! Where a process's threads have their stacks.

use crate::arch::descriptor::{self, FIELDS, MOST_ABOVE};
use crate::target::{self, WordReader};
use procfs::process::{MMPermissions, MMapPath, MemoryMap};
use rangemap::RangeSet;
use std::ops::Range;

/// The words at these distances from the thread pointer.
pub fn words_around(reader: &mut WordReader, thread_pointer: u64, distances: Range<i64>) -> Option<Vec<u64>> {
    reader.words(thread_pointer.saturating_add_signed(distances.start), distances.step_by(8).count()).ok()
}

/// The memory that was given to a thread: its stack, its storage and its descriptor. Both glibc and musl keep the start
/// and the size side by side in the descriptor, at a place that depends on the version. The first thread has none.
pub fn stack_block(reader: &mut WordReader, thread_pointer: u64) -> Option<Range<u64>> {
    let words = words_around(reader, thread_pointer, FIELDS)?;
    let mut blocks = words.windows(2).map(|pair| pair[0]..pair[0].wrapping_add(pair[1]));
    blocks.find(|block| {
        let has_room_for_stack = (4096..1 << 36).contains(&thread_pointer.wrapping_sub(block.start));
        let ends_soon = (1..MOST_ABOVE).contains(&block.end.wrapping_sub(thread_pointer));
        block.start >= 64 << 10 && has_room_for_stack && ends_soon
    })
}

/// The stacks of the threads with these thread pointers, of the first thread, and of any whose descriptor is near the
/// end of a mapping. That finds the threads that have exited too, and needs no pause. The kernel can merge a stack
/// with the mapping above it, so a mapping is also taken to end where one of the `heaps` begins.
pub fn stacks(
    reader: &mut WordReader,
    mappings: &[MemoryMap],
    heaps: &RangeSet<u64>,
    thread_pointers: &[u64],
) -> RangeSet<u64> {
    let mut stacks: RangeSet<u64> = thread_pointers.iter().filter_map(|&it| stack_pages(reader, it)).collect();
    for mapping in mappings.iter().filter(|it| it.inode == 0 && it.perms.contains(MMPermissions::WRITE)) {
        let range = target::range_of(mapping);
        if mapping.pathname == MMapPath::Stack {
            stacks.insert(range);
            continue;
        }
        for mut piece in heaps.gaps(&range) {
            // Stacks with no guard pages are merged too, so another may end where one begins.
            while !piece.is_empty() {
                let found = stacks_at_end(reader, &piece);
                let lowest = found.iter().map(|stack| stack.start).min();
                piece.end = lowest.filter(|&start| start < piece.end).unwrap_or(piece.start);
                stacks.extend(found);
            }
        }
    }
    stacks
}

fn stacks_at_end(reader: &mut WordReader, memory: &Range<u64>) -> Vec<Range<u64>> {
    const NEAR_THE_END: u64 = 16 << 10;
    let start = memory.start.max(memory.end.saturating_sub(NEAR_THE_END));
    let words = reader.words(start, (memory.end - start) as usize / 8).unwrap_or_default();
    let found = descriptor::found_in(start, &words).filter_map(|it| descriptor::thread_pointer(reader, it));
    let thread_pointers: Vec<u64> = found.take(4).collect();
    thread_pointers.into_iter().filter_map(|it| stack_pages(reader, it)).collect()
}

fn stack_pages(reader: &mut WordReader, thread_pointer: u64) -> Option<Range<u64>> {
    let (block, page_size) = (stack_block(reader, thread_pointer)?, procfs::page_size());
    Some(block.start.next_multiple_of(page_size)..block.end - block.end % page_size).filter(|pages| !pages.is_empty())
}
