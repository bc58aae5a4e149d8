//! Where a process's threads have their stacks.

use crate::arch::descriptor::{self, FIELDS, FLAGS, LIST, MOST_ABOVE};
use crate::image::{self, ProcessImage, WordReader};
use procfs::process::{MMPermissions, MMapPath, MemoryMap};
use rangemap::RangeSet;
use std::collections::BTreeSet;
use std::ops::Range;

/// How far a descriptor can be from the end of its thread's memory.
const NEAR_THE_END: u64 = 16 << 10;
/// Among a descriptor's flags.
pub const EXITING: u64 = 0x10;

/// The words at these distances from the thread pointer.
pub fn words_around(
    reader: &mut WordReader,
    thread_pointer: u64,
    distances: Range<i64>,
) -> Option<Vec<u64>> {
    reader
        .words(
            thread_pointer.saturating_add_signed(distances.start),
            distances.step_by(8).count(),
        )
        .ok()
}

/// The memory that was given to a thread: its stack, its storage and its descriptor. Both glibc and
/// musl keep the start and the size side by side in the descriptor, at a place that depends on the
/// version. The first thread has none.
pub fn stack_block(reader: &mut WordReader, thread_pointer: u64) -> Option<Range<u64>> {
    let words = words_around(reader, thread_pointer, FIELDS)?;
    let mut blocks = words
        .windows(2)
        .map(|pair| pair[0]..pair[0].wrapping_add(pair[1]));
    blocks.find(|block| {
        let has_room_for_stack =
            (4096..1 << 36).contains(&thread_pointer.wrapping_sub(block.start));
        let ends_soon = (1..MOST_ABOVE).contains(&block.end.wrapping_sub(thread_pointer));
        block.start >= 64 << 10 && has_room_for_stack && ends_soon
    })
}

#[derive(Default)]
pub struct Stacks {
    pub live: RangeSet<u64>,
    /// Of threads that have ended: those that have not been joined, and those that glibc saves for
    /// new threads.
    pub ended: RangeSet<u64>,
    pub ended_count: usize,
    /// Those of them that are still glibc's, each with its thread pointer. A stack that the program
    /// had supplied is the program's to use again once its thread has been joined.
    pub unused: Vec<(u64, Range<u64>)>,
}

/// The stacks of the threads with these thread pointers, which are alive, and of all others that
/// can be found with no pause. The kernel can merge a stack with the mapping above it, so a mapping
/// is also taken to end where one of the `heaps` begins.
pub fn stacks(
    process: &dyn ProcessImage,
    reader: &mut WordReader,
    mappings: &[MemoryMap],
    heaps: &RangeSet<u64>,
    thread_pointers: &[u64],
) -> Stacks {
    let live = thread_pointers
        .iter()
        .filter_map(|&it| stack_pages(reader, it))
        .collect();
    let mut search = Search {
        reader,
        stacks: Stacks {
            live,
            ..Stacks::default()
        },
        seen: BTreeSet::new(),
        live_count: 0,
    };
    let threads = process.thread_ids();
    for list in threads.iter().filter_map(|&tid| process.robust_list(tid)) {
        for descriptor in descriptors_near(search.reader, list) {
            search.add_with_list(descriptor);
        }
    }
    for mapping in mappings
        .iter()
        .filter(|it| it.inode == 0 && it.perms.contains(MMPermissions::WRITE))
    {
        let range = image::range_of(mapping);
        if mapping.pathname == MMapPath::Stack {
            search.stacks.live.insert(range);
            continue;
        }
        for piece in heaps.gaps(&range) {
            search.add_from_end(piece);
        }
    }
    // The first thread's stack has no descriptor.
    let is_any_missing = search.live_count + 1 < threads.len();
    for stack_pointer in threads
        .into_iter()
        .filter(|_| is_any_missing)
        .filter_map(|tid| process.waiting_stack_pointer(tid))
    {
        if !search.stacks.live.contains(&stack_pointer) && !heaps.contains(&stack_pointer) {
            search
                .stacks
                .live
                .extend(stack_around(search.reader, stack_pointer));
        }
    }
    let mut stacks = search.stacks;
    // A program can give a thread the memory that an earlier one had for its stack.
    for range in stacks.live.iter() {
        stacks.ended.remove(range.clone());
    }
    stacks
}

/// For a descriptor of any shape, such as musl's. It is above the frames, and has the start and the
/// size of the pages that it lies at the end of.
fn stack_around(reader: &mut WordReader, stack_pointer: u64) -> Option<Range<u64>> {
    const DEEPEST: u64 = 256 << 10;
    const LARGEST: u64 = 1 << 30;
    let page_size = procfs::page_size();
    let mut start = 0_u64;
    for place in (stack_pointer / 8 * 8..stack_pointer.saturating_add(DEEPEST)).step_by(8) {
        let size = reader.word(place).ok()?;
        let pages = start..start.wrapping_add(size);
        let is_whole = (start | size).is_multiple_of(page_size) && start > 0 && size <= LARGEST;
        if is_whole
            && pages.contains(&stack_pointer)
            && (1..=NEAR_THE_END).contains(&pages.end.wrapping_sub(place))
        {
            return Some(pages);
        }
        start = size;
    }
    None
}

struct Search<'a> {
    reader: &'a mut WordReader,
    stacks: Stacks,
    /// The descriptors.
    seen: BTreeSet<u64>,
    live_count: usize,
}

impl Search<'_> {
    /// Stacks with no guard pages are merged too, so another may end where one begins.
    fn add_from_end(&mut self, mut memory: Range<u64>) {
        while !memory.is_empty() {
            let found = descriptors_in(
                self.reader,
                memory.start.max(memory.end.saturating_sub(NEAR_THE_END))..memory.end,
            );
            let lowest = found
                .into_iter()
                .filter_map(|descriptor| self.add_with_list(descriptor))
                .min();
            memory.end = lowest
                .filter(|&start| start < memory.end)
                .unwrap_or(memory.start);
        }
    }

    /// Adds a stack, and returns its start. Adds the others of its list too, which reaches those
    /// that nothing else does.
    fn add_with_list(&mut self, first: u64) -> Option<u64> {
        let start = self.add(first);
        for link in [LIST, LIST + 8] {
            let mut descriptor = first;
            // The list's head is in the library's data, and ends the walk in each direction.
            while let Some(next) = self
                .reader
                .word(descriptor + link)
                .ok()
                .and_then(|to| to.checked_sub(LIST))
                && !self.seen.contains(&next)
                && descriptors_near(self.reader, next + LIST).contains(&next)
            {
                self.add(next);
                descriptor = next;
            }
        }
        start
    }

    fn add(&mut self, descriptor: u64) -> Option<u64> {
        let is_new = self.seen.insert(descriptor);
        let thread_pointer = descriptor::thread_pointer(self.reader, descriptor)?;
        let pages = stack_pages(self.reader, thread_pointer)?;
        if is_new && !self.stacks.live.contains(&pages.start) && self.has_ended(descriptor) {
            self.stacks.ended.insert(pages.clone());
            self.stacks.ended_count += 1;
            if is_listed(self.reader, descriptor) {
                self.stacks.unused.push((thread_pointer, pages.clone()));
            }
        } else if is_new {
            self.stacks.live.insert(pages.clone());
            self.live_count += 1;
        }
        Some(pages.start)
    }

    /// A thread that a fork has left behind never exits, but its id, which follows the links, is
    /// cleared.
    fn has_ended(&mut self, descriptor: u64) -> bool {
        self.reader
            .word(descriptor + FLAGS)
            .is_ok_and(|flags| flags & EXITING != 0)
            || self
                .reader
                .word(descriptor + LIST + 16)
                .is_ok_and(|id| id as i32 <= 0)
    }
}

fn stack_pages(reader: &mut WordReader, thread_pointer: u64) -> Option<Range<u64>> {
    let block = stack_block(reader, thread_pointer)?;
    let page_size = procfs::page_size();
    Some(block.start.next_multiple_of(page_size)..block.end - block.end % page_size)
        .filter(|pages| !pages.is_empty())
}

/// The descriptors that may have a field at the address.
fn descriptors_near(reader: &mut WordReader, address: u64) -> Vec<u64> {
    const REACH: u64 = 1024;
    let middle = address - address % REACH;
    descriptors_in(
        reader,
        middle.saturating_sub(REACH)..middle.saturating_add(2 * REACH),
    )
}

/// A page that cannot be read, such as a guard, is passed over.
fn descriptors_in(reader: &mut WordReader, memory: Range<u64>) -> Vec<u64> {
    const STEP: usize = 1024;
    let mut found = Vec::new();
    for start in memory.step_by(STEP) {
        found.extend(descriptor::found_in(
            start,
            &reader.words(start, STEP / 8).unwrap_or_default(),
        ));
    }
    found.truncate(4);
    found
}

/// For a thread that is not stopped. Only glibc's can be found this way.
pub fn thread_pointer_of(
    process: &dyn ProcessImage,
    reader: &mut WordReader,
    tid: i32,
) -> Option<u64> {
    let descriptor = *descriptors_near(reader, process.robust_list(tid)?).first()?;
    descriptor::thread_pointer(reader, descriptor)
}

/// Whether glibc has the thread's stack in its list of those in use, or in that of the saved ones.
pub fn is_listed(reader: &mut WordReader, descriptor: u64) -> bool {
    let list = descriptor + LIST;
    let back = reader
        .word(list)
        .and_then(|next| reader.word(next.wrapping_add(8)));
    back.is_ok_and(|back| back == list)
}
