//! jemalloc 5's heap.
//!
//! jemalloc divides its memory into *extents* of whole pages. An extent is a slab of small blocks,
//! or one large block, or unused. Each has a record in the metadata, and a radix tree leads from
//! its pages to that record. The search starts in the static data of the library or program, which
//! points to the metadata and to the threads' caches, and holds the root of the tree.

use super::extents::{self, Contents, Extent};
use super::metadata::Metadata;
use super::tree::Tree;
use super::{caches, statics};
use crate::allocators::heap::Census;
use crate::image::{self, Unreadable, WordReader};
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
    let anonymous: RangeSet<u64> = mappings
        .iter()
        .filter(|m| statics::is_anonymous(m))
        .map(image::range_of)
        .collect();
    let mut extents = Vec::new();
    let mut tables = RangeSet::new();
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
        let mut found = extents::read(reader, &tree, &metadata)?;
        caches::mark_as_free(reader, &data, &anonymous, tree.build.version, &mut found)?;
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
    let overlap = extents
        .windows(2)
        .any(|pair| pair[0].pages.end > pair[1].pages.start)
        || extents.iter().any(|extent| tables.overlaps(&extent.pages));
    ensure!(!overlap, "jemalloc's extents overlap");

    let mut memory = tables.clone();
    for neighbours in extents.chunk_by(|before, after| before.pages.end == after.pages.start) {
        memory.insert(neighbours[0].pages.start..neighbours[neighbours.len() - 1].pages.end);
    }
    // A program's hooks can put an arena in a file or in shared memory, which is counted as that.
    let mut census = Census::new(
        &memory & &anonymous,
        &reader.page_map,
        mappings,
        most_blocks,
    )?;
    census.split.frees_lazily = true;
    for table in tables.iter() {
        census.add_bookkeeping(table);
    }
    for Extent { pages, contents } in &extents {
        match contents {
            Contents::Unused => _ = census.add_free(pages, pages),
            Contents::Blocks(blocks) => census.add_slab(pages, blocks),
        }
    }
    Ok(Some(census))
}
