//! jemalloc 5's heap.
//!
//! jemalloc divides its memory into *extents* of whole pages. An extent is a slab of small blocks,
//! or one large block, or unused. Each has a record in the metadata, and a radix tree leads from
//! its pages to that record. The search starts in the static data of the library or program, which
//! points to the metadata and to the threads' caches, and holds the root of the tree.

use super::caches::Caches;
use super::extents::{self, Contents, Extent};
use super::metadata::Metadata;
use super::tree::Tree;
use crate::allocators::heap::Census;
use crate::allocators::slabs::{joined, statics, without};
use crate::image::{Unreadable, WordReader};
use anyhow::{Result, ensure};
use procfs::process::MemoryMap;
use rangemap::RangeSet;

/// The mappings are those of `smaps`, with their sizes. An error is the reason why the heap is not
/// split.
pub fn list(
    reader: &mut WordReader,
    mappings: &[MemoryMap],
    most_blocks: usize,
) -> Result<Option<Census>> {
    let anonymous = statics::anonymous(mappings);
    let mut extents = Vec::new();
    let mut tables = RangeSet::new();
    let mut structures = RangeSet::new();
    let mut own_blocks = Vec::new();
    let mut unknown = RangeSet::new();
    let mut tables_with_no_tree = Vec::new();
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
        let (mut found, doubtful) = extents::read(reader, &tree, &metadata)?;
        let mut caches = Caches::new(&tree, &mut found);
        caches.empty_those_of_threads(reader, &data, &anonymous);
        caches.empty_explicit_ones(reader, &data, &metadata);
        structures.extend(caches.structures);
        structures.insert(tree.root.clone());
        own_blocks.extend(caches.own_blocks);
        unknown.extend(doubtful);
        extents.append(&mut found);
        tables.extend(metadata.ranges());
    }
    // Other data may point to the metadata too, as the main thread's storage does.
    let is_all_read = tables_with_no_tree
        .iter()
        .all(|table| tables.contains(&table.start));
    ensure!(
        is_all_read,
        Unreadable(
            "jemalloc's map of its pages is missing, or is of a version or build that is not known"
        )
    );
    if tables.is_empty() {
        return Ok(None);
    }
    extents.sort_unstable_by_key(|extent| extent.pages.start);
    // Only a record that was read in the middle of a change can claim what is another's.
    let mut end = 0;
    extents.retain(|Extent { pages, .. }| {
        let is_clear = end <= pages.start && !tables.overlaps(pages);
        if is_clear {
            end = pages.end;
        } else {
            unknown.insert(pages.clone());
        }
        is_clear
    });

    let known = &joined(extents.iter().map(|extent| extent.pages.clone())) | &tables;
    // A program's hooks can put an arena in a file or in shared memory, which is counted as that.
    let memory = &(&known | &unknown) & &anonymous;
    let mut census = Census::new(memory, &reader.page_map, mappings, most_blocks)?;
    census.split.frees_lazily = true;
    census.unknown = without(&census.split.memory, &known);
    census.structures = without(&structures, &census.split.memory);
    for table in tables.iter() {
        census.add_bookkeeping(table);
    }
    for Extent { pages, contents } in &extents {
        match contents {
            Contents::Unused => _ = census.add_free(pages, pages),
            Contents::Blocks { slots, .. } => census.add_slab(pages, slots),
        }
    }
    // Their slabs have counted them as free.
    for block in own_blocks {
        let amount = census.resident.amount_in(&block);
        let free = &mut census.split.free;
        free.bytes = free.bytes.saturating_sub(amount.bytes);
        free.private = free.private.saturating_sub(amount.private);
        census.add_bookkeeping(&block);
    }
    Ok(Some(census))
}
