//! Where a process's threads have their stacks.

use crate::target::{self, WordReader};
use procfs::process::{MMPermissions, MMapPath, MemoryMap};
use rangemap::RangeSet;
use std::ops::Range;

/// The memory that was given to a thread: its stack, its storage and its descriptor. Both glibc and musl keep the start
/// and the size side by side in the descriptor, at a place that depends on the version. The first thread has none.
pub fn stack_block(reader: &mut WordReader, descriptor: u64) -> Option<Range<u64>> {
    let words = reader.words(descriptor, 256).ok()?;
    let mut blocks = words.windows(2).map(|pair| pair[0]..pair[0].wrapping_add(pair[1]));
    blocks.find(|block| {
        let has_room_for_stack = (4096..1 << 36).contains(&descriptor.wrapping_sub(block.start));
        let ends_with_descriptor = (1..16 << 10).contains(&block.end.wrapping_sub(descriptor));
        block.start >= 64 << 10 && has_room_for_stack && ends_with_descriptor
    })
}

/// The stacks of the threads with these descriptors, of the first thread, and of any whose descriptor ends a mapping.
/// That finds the threads that have exited too, and needs no pause.
pub fn stacks(reader: &mut WordReader, mappings: &[MemoryMap], descriptors: &[u64]) -> RangeSet<u64> {
    let page_size = procfs::page_size();
    let mut descriptors = descriptors.to_vec();
    let mut stacks = RangeSet::new();
    for mapping in mappings.iter().filter(|it| it.inode == 0 && it.perms.contains(MMPermissions::WRITE)) {
        let range = target::range_of(mapping);
        if mapping.pathname == MMapPath::Stack {
            stacks.insert(range);
            continue;
        }
        // A descriptor begins with its own address.
        let last_page = (range.end - page_size..range.end).step_by(8);
        descriptors.extend(last_page.filter(|&place| reader.word(place).is_ok_and(|word| word == place)).take(4));
    }
    for block in descriptors.into_iter().filter_map(|descriptor| stack_block(reader, descriptor)) {
        let pages = block.start.next_multiple_of(page_size)..block.end - block.end % page_size;
        if !pages.is_empty() {
            stacks.insert(pages);
        }
    }
    stacks
}
