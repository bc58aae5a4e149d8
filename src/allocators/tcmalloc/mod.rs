//! The tcmalloc of gperftools.

mod caches;
mod classes;
mod listing;
mod own_block;
mod page_map;
mod spans;
#[cfg(test)]
mod tests;

use super::heap::{Census, FreeMemory, HeapReader};
use super::interface::{Allocator, Links};
use crate::image::{self, WordReader};
use crate::objects::allocators::{Family, Rows};
use crate::text::human_bytes;
use anyhow::Result;
use procfs::process::{MMapPath, MemoryMap};
use rangemap::RangeSet;

pub struct Tcmalloc;

impl Allocator for Tcmalloc {
    fn family(&self) -> Family {
        Family {
            name: "tcmalloc",
            symbols: &["tc_malloc"],
            prefixes: &["tc_"],
            functions: &[("alloc(size)", "malloc_skip_new_handler")],
            exact: EXACT,
            ..Family::default()
        }
    }

    fn library(&self) -> Option<&'static str> {
        Some("libtcmalloc")
    }

    fn telltale_string(&self) -> Option<&'static str> {
        Some("TCMALLOC_RELEASE_RATE")
    }

    fn heap_reader(&self) -> Option<&dyn HeapReader> {
        Some(self)
    }

    fn links(&self) -> Links {
        Links::Single
    }

    /// They are among the library's variables that start as zeros, which are in the anonymous
    /// mapping after its file's.
    fn batch_tables(&self, mappings: &[MemoryMap]) -> RangeSet<u64> {
        let is_its = |mapping: &MemoryMap| matches!(&mapping.pathname, MMapPath::Path(path) if path.to_string_lossy().contains("/libtcmalloc"));
        let pairs = mappings
            .windows(2)
            .filter(|pair| is_its(&pair[0]) && pair[0].address.1 == pair[1].address.0);
        pairs
            .filter(|pair| pair[1].pathname == MMapPath::Anonymous)
            .map(|pair| image::range_of(&pair[1]))
            .collect()
    }

    /// This one runs as it starts.
    fn allocates_for_itself_in(&self, function: &[u8]) -> bool {
        function.starts_with(b"_ZN15MallocExtension8Register")
    }
}

impl HeapReader for Tcmalloc {
    fn list(
        &self,
        reader: &mut WordReader,
        mappings: &[MemoryMap],
        most_blocks: usize,
    ) -> Result<Option<Census>> {
        listing::list(reader, mappings, most_blocks)
    }

    fn advice(&self, free: &FreeMemory<'_>) -> String {
        let release = "MallocExtension_ReleaseFreeMemory()";
        if !free.is_fragmented {
            return format!(
                "tcmalloc gives pages back slowly, and only as the program frees. Call {release}, \
                 or start it with TCMALLOC_RELEASE_RATE=10 or TCMALLOC_AGGRESSIVE_DECOMMIT=1."
            );
        }
        format!(
            "{release} gives back only {}. The rest is in spans that a few blocks keep, or in \
             threads' caches, which TCMALLOC_MAX_TOTAL_THREAD_CACHE_BYTES limits. {}",
            human_bytes(free.heap.returnable_bytes),
            free.next_trace
        )
    }
}

const EXACT: Rows = &[
    (
        "alloc!(size)",
        "tc_new tc_newarray tc_new_nothrow tc_newarray_nothrow tc_new_aligned tc_newarray_aligned",
    ),
    (
        "alloc!(size)",
        "tc_new_aligned_nothrow tc_newarray_aligned_nothrow",
    ),
    (
        "free(ptr)",
        "tc_delete tc_deletearray tc_delete_sized tc_deletearray_sized tc_delete_aligned",
    ),
    (
        "free(ptr)",
        "tc_deletearray_aligned tc_delete_sized_aligned tc_deletearray_sized_aligned",
    ),
    (
        "free(ptr)",
        "tc_delete_nothrow tc_deletearray_nothrow tc_delete_aligned_nothrow \
         tc_deletearray_aligned_nothrow",
    ),
];
