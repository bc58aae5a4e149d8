//! How much a process has grown, and what that is where its tracked blocks do not explain it.

mod inherited;

pub use inherited::Inherited;

use super::Heap;
use super::freed_pages::may_be_mapped;
use crate::allocators::glibc;
use crate::analysis::stacks::StackIndex;
use crate::analysis::threads;
use crate::image::{self, Page, PageMap, ProcessImage, Processes, WordReader};
use crate::model::Unexplained;
use anyhow::Result;
use foldhash::HashMap;
use procfs::process::MemoryMap;
use rangemap::RangeSet;
use std::ops::Range;

/// Less growth than this is never worth a word.
pub const NOTABLE_GROWTH: i64 = 4 << 20;
/// A mapping of this size is a reservation, and its page map would take too long to read.
const LARGEST_MAPPING: u64 = 1 << 40;

/// What a process has of its own, or has gained, in bytes.
#[derive(Clone, Copy, Default)]
pub struct Size {
    /// Resident or swapped.
    pub anonymous: i64,
    /// Of a gain: the part of `anonymous` that is copies of pages that it had shared since a fork.
    pub copied: u64,
    pub shared: i64,
    /// Its whole RSS. A gain has none.
    pub resident: u64,
}

impl Size {
    pub fn of(pid: i32, processes: &dyn Processes) -> Option<Self> {
        // The main thread mostly lives, and to ask it first saves the search for one that does.
        let own = processes
            .of_thread(pid)
            .own_memory()
            .or_else(|| processes.of_process(pid)?.own_memory())?;
        Some(Self {
            anonymous: own.anonymous,
            copied: 0,
            shared: own.shared,
            resident: own.resident,
        })
    }

    pub fn since(self, before: Self) -> Self {
        Self {
            anonymous: self.anonymous - before.anonymous,
            copied: 0,
            shared: self.shared - before.shared,
            resident: 0,
        }
    }

    pub fn with_copies(self, copied: u64) -> Self {
        Self {
            anonymous: self.anonymous + copied as i64,
            copied,
            ..self
        }
    }

    /// What this growth has beyond the tracked bytes, if those explain less than half of it.
    pub fn beyond(self, tracked: u64) -> Option<u64> {
        let growth = self.anonymous.max(0) + self.shared.max(0);
        (growth >= NOTABLE_GROWTH && tracked < growth as u64 / 2).then(|| growth as u64 - tracked)
    }
}

/// The anonymous pages that a process has now. Those may hold blocks that are not tracked.
pub fn used_pages(process: &dyn ProcessImage, only_shared: bool) -> Result<RangeSet<u64>> {
    let is_wanted = |page: Page| page.is_in_use() && !(only_shared && page.is_exclusive());
    let page_map = PageMap::of(process)?;
    let mut pages = RangeSet::new();
    for mapping in process.exact_mappings()? {
        if mapping.inode == 0
            && mapping.allows(b'w')
            && mapping.range.end - mapping.range.start < LARGEST_MAPPING
        {
            pages.extend(page_map.runs(mapping.range, is_wanted)?);
        }
    }
    Ok(pages)
}

/// The pages on which blocks were freed. glibc has unmapped those that are outside its arenas, and
/// whatever has taken their place since is not its free memory.
fn freed_in_heap(reader: &mut WordReader, mappings: &[MemoryMap], heap: &Heap) -> RangeSet<u64> {
    let Some(freed) = &heap.freed_pages else {
        return RangeSet::new();
    };
    let small: RangeSet<u64> = freed.small.runs().into_iter().collect();
    let mut large: RangeSet<u64> = freed.large.runs().into_iter().collect();
    if let Some(arenas) = (!large.is_empty())
        .then(|| glibc::arena_memory(reader, mappings))
        .flatten()
    {
        // A small block that is anywhere else is another allocator's, which may keep large ones
        // too.
        let is_mapped_now = |run: &Range<u64>| {
            let index = mappings.partition_point(|mapping| mapping.address.1 <= run.start);
            mappings
                .get(index)
                .is_some_and(|it| it.address.0 <= run.start && it.inode == 0)
        };
        let mut live = heap
            .settled()
            .filter(|&(address, block)| !may_be_mapped(address, block.size()));
        let has_other_allocator = live.any(|(address, _)| !arenas.contains(&address))
            || small
                .iter()
                .any(|run| !arenas.contains(&run.start) && is_mapped_now(run));
        if !has_other_allocator {
            large = &large & &arenas;
        }
    }
    &small | &large
}

/// What a look at a live process has shown of the pages that it has gained.
#[derive(Default)]
pub struct NewPages {
    /// Of the pages on which a block was freed: what no block takes up now.
    freed: u64,
    stacks: u64,
    /// The shared memory of a stub. It is the tool's doing, and no growth of the program's.
    pub journal: u64,
    /// Those of the freed bytes that lie beside a block of each stack, and so cannot be given back.
    pub pinned: HashMap<StackIndex, u64>,
}

impl NewPages {
    /// `old` are the pages that it had before.
    pub fn of(process: &dyn ProcessImage, heap: &Heap, old: &RangeSet<u64>) -> Result<Self> {
        let reader = &mut WordReader::of(process)?;
        let mappings = process.plain_mappings()?;
        let stacks = threads::stacks(process, reader, &mappings, &RangeSet::new(), &[]);
        let stacks = &stacks.live | &stacks.ended;
        let mut new = Self::default();
        for part in stacks.iter().flat_map(|stack| old.gaps(stack)) {
            new.stacks += reader
                .page_map
                .runs(part, Page::is_in_use)?
                .iter()
                .map(|run| run.end - run.start)
                .sum::<u64>();
        }
        for range in image::memory_of_stubs(&mappings) {
            let runs = reader
                .page_map
                .runs(range, |page| page.is_present() && page.is_of_file())?;
            new.journal += runs.iter().map(|run| run.end - run.start).sum::<u64>();
        }
        // What has been unmapped since may be a file or a stack now.
        let mut not_heap = stacks;
        not_heap.extend(
            mappings
                .iter()
                .filter(|it| it.inode != 0)
                .map(image::range_of),
        );
        let mut freed = Vec::new();
        for run in freed_in_heap(reader, &mappings, heap) {
            for part in old.gaps(&run) {
                for part in not_heap.gaps(&part) {
                    freed.extend(reader.page_map.runs(part, Page::is_in_use)?);
                }
            }
        }
        new.add_gaps(&freed, heap);
        Ok(new)
    }

    /// Goes through the stretches of those pages that lie between blocks.
    fn add_gaps(&mut self, pages: &[Range<u64>], heap: &Heap) {
        let reach = procfs::page_size();
        let is_near = |block: &Range<u64>| {
            let next = pages.get(pages.partition_point(|run| run.end + reach <= block.start));
            next.is_some_and(|run| run.start < block.end.saturating_add(reach))
        };
        let placed = heap
            .settled()
            .chain(heap.mappings())
            .map(|(at, it)| (at..at.saturating_add(it.extent()), it.stack));
        let mut blocks: Vec<_> = placed.filter(|(range, _)| is_near(range)).collect();
        blocks.sort_unstable_by_key(|(range, _)| range.start);

        for run in pages {
            let mut index = blocks.partition_point(|(range, _)| range.end <= run.start);
            let mut start = run.start;
            while start < run.end {
                let before = index.checked_sub(1).and_then(|index| blocks.get(index));
                let after = blocks.get(index);
                let end = after.map_or(run.end, |(range, _)| range.start.clamp(start, run.end));
                // A heap shrinks from its top, so the block above a gap is the first to blame.
                let above = after.filter(|(range, _)| range.start < end + reach);
                let below = before.filter(|(range, _)| range.end.saturating_add(reach) > start);
                self.freed += end - start;
                if let Some((_, stack)) = above.or(below).filter(|_| end > start) {
                    *self.pinned.entry(*stack).or_default() += end - start;
                }
                start = after.map_or(run.end, |(range, _)| range.end.max(start));
                index += 1;
            }
        }
    }

    /// Shares out the growth that the blocks do not explain. The parts were not all measured at one
    /// instant.
    pub fn share_out(&self, mut left: u64, growth: Size) -> Unexplained {
        let mut take = |bytes: u64| {
            let taken = bytes.min(left);
            left -= taken;
            taken
        };
        let copied_bytes = take(growth.copied);
        let freed_bytes = take(self.freed);
        let stack_bytes = take(self.stacks);
        let shared_bytes = take(growth.shared.max(0) as u64);
        Unexplained {
            copied_bytes,
            freed_bytes,
            shared_bytes,
            stack_bytes,
            other_bytes: left,
        }
    }
}
