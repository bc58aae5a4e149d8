//! Finds V8's heap among a process's mappings.
//!
//! The heap is made of *pages*, each of 256 KiB or of one large object. They are mapped one by one
//! at multiples of that size, and V8's record of each says where it begins and ends. So they can
//! be told from other memory with no knowledge of the heap's lists, and those of worker threads too.

use super::layout::PageLayout;
use crate::arch::Words;
use crate::image::range_of;
use procfs::process::{MMPermissions, MMapPath, MemoryMap};
use rangemap::RangeSet;

const ALIGNMENT: u64 = 256 << 10;
/// A page's objects begin within this much of its start: after its record, and for code a guard.
const LARGEST_HEADER: u64 = 128 << 10;
/// The flags of the two halves of the young generation.
const YOUNG: u64 = 1 << 3 | 1 << 4;

#[derive(Default)]
pub struct Heap {
    pub old: RangeSet<u64>,
    pub young: RangeSet<u64>,
    pub code: RangeSet<u64>,
}

struct Page {
    end: u64,
    first_object: u64,
    is_young: bool,
}

fn page_at(start: u64, layout: &PageLayout, memory: &mut impl Words) -> Option<Page> {
    let mut word = |base: u64, offset: u64| {
        let words = memory.words_at(base.checked_add(offset)?, 1)?;
        words.first().copied()
    };
    let flags = word(start, layout.flags)?;
    let record = match layout.record {
        Some(offset) => word(start, offset).filter(|&it| it != 0 && it % 8 == 0)?,
        None => start,
    };
    let first_object = word(record, layout.area_start)?;
    let area_end = word(record, layout.area_end)?;
    let end = start.checked_add(word(record, layout.size)?)?;
    let is_page = (1..=LARGEST_HEADER).contains(&first_object.wrapping_sub(start))
        && first_object < area_end
        && end.wrapping_sub(area_end) < ALIGNMENT
        && end % 4096 == 0;
    is_page.then_some(Page {
        end,
        first_object,
        is_young: flags & YOUNG != 0,
    })
}

fn may_have_pages(mapping: &MemoryMap) -> bool {
    let is_anonymous = match &mapping.pathname {
        MMapPath::Anonymous => true,
        MMapPath::Other(name) => name.starts_with("anon:"),
        _ => false,
    };
    let is_empty = mapping.extension.map.get("Rss") == Some(&0);
    is_anonymous && !is_empty && mapping.perms.contains(MMPermissions::READ)
}

/// `mappings` are in order.
pub fn find(mappings: &[MemoryMap], layout: &PageLayout, memory: &mut impl Words) -> Heap {
    let is_code = |address: u64| {
        let index = mappings.partition_point(|mapping| mapping.address.1 <= address);
        let mapping = mappings.get(index);
        mapping.is_some_and(|it| it.perms.contains(MMPermissions::EXECUTE))
    };
    let mut heap = Heap::default();
    let mut next = 0;
    for mapping in mappings.iter().filter(|mapping| may_have_pages(mapping)) {
        let range = range_of(mapping);
        next = range.start.max(next);
        while let Some(start) = next.checked_next_multiple_of(ALIGNMENT)
            && start < range.end
        {
            next = start + 1;
            let Some(page) = page_at(start, layout, memory) else {
                continue;
            };
            let kind = if is_code(page.first_object) {
                &mut heap.code
            } else if page.is_young {
                &mut heap.young
            } else {
                &mut heap.old
            };
            kind.insert(start..page.end);
            next = page.end;
        }
    }
    heap
}
