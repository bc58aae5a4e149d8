//! jemalloc 5's heap.
//!
//! jemalloc divides its memory into *extents* of whole pages. An extent is a slab of small blocks, or one large
//! block, or unused. Each has a record in the metadata, and a radix tree leads from its pages to that record.
//! The search starts in the static data of the library or program, which points to the metadata and to the threads'
//! caches, and holds the root of the tree.

mod caches;
mod extents;
mod metadata;
mod statics;
mod tree;

pub use caches::stack_ends_before_5_3;

use super::{Amount, Resident, Split};
use crate::target::{self, Page, WordReader};
use anyhow::{Result, ensure};
use extents::{Contents, Extent};
use metadata::Metadata;
use procfs::process::MemoryMap;
use rangemap::RangeSet;
use std::ops::Range;
use tree::Tree;

/// The kernel gives out no higher address unless it is asked to, even to a jemalloc that is built for 57 bits.
const ADDRESS_LIMIT: u64 = 1 << 48;

/// The mappings are those of `smaps`, with their sizes. An error is the reason why the heap is not split.
pub fn split(reader: &mut WordReader, mappings: &[MemoryMap]) -> Result<Option<Split>> {
    let anonymous: RangeSet<u64> = mappings.iter().filter(|m| statics::is_anonymous(m)).map(target::range_of).collect();
    let (mut extents, mut tables, mut tables_with_no_tree) = (Vec::new(), RangeSet::new(), Vec::new());
    // A program may have one copy of jemalloc linked in, and another in a library.
    for data in statics::large_enough(mappings) {
        let metadata = Metadata::find(reader, &data, &anonymous)?;
        if metadata.is_empty() {
            continue;
        }
        let Some(tree) = Tree::find(reader, &data, &metadata)? else {
            tables_with_no_tree.extend(metadata.ranges());
            continue;
        };
        let mut found = extents::read(reader, &tree, &metadata)?;
        caches::mark_as_free(reader, &data, &anonymous, tree.build.version, &mut found)?;
        extents.append(&mut found);
        tables.extend(metadata.ranges());
    }
    // Other data may point to the metadata too, as the main thread's storage does.
    let is_all_read = tables_with_no_tree.iter().all(|table| tables.contains(&table.start));
    ensure!(is_all_read, "jemalloc's map of its pages is missing, or is of a version or build that is not known");
    if tables.is_empty() {
        return Ok(None);
    }
    extents.sort_unstable_by_key(|extent| extent.pages.start);
    let overlap = extents.windows(2).any(|pair| pair[0].pages.end > pair[1].pages.start)
        || extents.iter().any(|extent| tables.overlaps(&extent.pages));
    ensure!(!overlap, "jemalloc's extents overlap");

    let mut memory = tables.clone();
    for neighbours in extents.chunk_by(|before, after| before.pages.end == after.pages.start) {
        memory.insert(neighbours[0].pages.start..neighbours[neighbours.len() - 1].pages.end);
    }
    // A program's hooks can put an arena in a file or in shared memory, which is counted as that.
    let memory = &memory & &anonymous;
    let resident = Resident::of(&reader.page_map, &memory, mappings)?;
    let mut split = Split { memory, frees_lazily: true, ..Split::default() };
    for table in tables.iter() {
        split.bookkeeping += resident.amount_in(table);
    }
    for extent in &extents {
        count(extent, &resident, &mut split);
    }
    Ok(Some(split))
}

fn count(extent: &Extent, resident: &Resident, split: &mut Split) {
    let all = resident.amount_in(&extent.pages);
    let is_uniform = all.bytes == extent.pages.end - extent.pages.start && [0, all.bytes].contains(&all.private);
    let mut used = Amount::default();
    match &extent.contents {
        Contents::Unused => split.returnable += all.bytes,
        Contents::Blocks(blocks) if is_uniform => used = all.share(blocks.used_bytes()),
        Contents::Blocks(blocks) => blocks.in_use().for_each(|block| used += resident.amount_in(&block)),
    }
    split.free += Amount { bytes: all.bytes - used.bytes, private: all.private.saturating_sub(used.private) };
}

/// Visits each word that is not zero, with its address. The pages that were never touched cost next to nothing.
fn each_word(
    reader: &mut WordReader,
    range: &Range<u64>,
    is_wanted: impl Fn(Page) -> bool,
    mut visit: impl FnMut(u64, u64),
) -> Result<()> {
    let page_size = procfs::page_size();
    let pages = range.start - range.start % page_size..range.end.next_multiple_of(page_size);
    for run in reader.page_map.runs(pages, is_wanted)? {
        for address in (run.start.max(range.start)..run.end.min(range.end)).step_by(8) {
            let word = reader.word(address)?;
            if word != 0 {
                visit(address, word);
            }
        }
    }
    Ok(())
}
