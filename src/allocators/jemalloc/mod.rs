//! jemalloc.

mod caches;
mod extents;
mod listing;
mod metadata;
mod stale;
#[cfg(test)]
mod tests;
mod tree;

use super::heap::{Census, FreeMemory, HeapReader};
use super::interface::{Allocator, FindTables};
use crate::image::WordReader;
use crate::objects::allocators::{Family, Rows};
use crate::text::human_bytes;
use anyhow::Result;
use procfs::process::MemoryMap;
use std::ops::Range;

pub struct Jemalloc;

impl Allocator for Jemalloc {
    fn family(&self) -> Family {
        Family {
            name: "jemalloc",
            symbols: &["*mallocx", "*je_sdallocx", "_rjem_*"],
            prefixes: &["je_", "_rjem_"],
            names_after_any_prefix: &["sdallocx", "mallocx"],
            functions: FUNCTIONS,
            ..Family::default()
        }
    }

    fn library(&self) -> Option<&'static str> {
        Some("libjemalloc")
    }

    fn telltale_string(&self) -> Option<&'static str> {
        Some("<jemalloc>: %s: %.*s:%.*s\n")
    }

    fn heap_reader(&self) -> Option<&dyn HeapReader> {
        Some(self)
    }

    fn tables_finder(&self) -> Option<FindTables> {
        Some(stale::metadata_at)
    }

    fn thread_caches(&self, address: u64, storage: &[u64]) -> Vec<Range<u64>> {
        let mut caches = stale::keys_of_leaves(address, storage);
        caches.extend(stale::thread_cache(storage));
        caches
    }
}

const FUNCTIONS: Rows = &[
    ("alloc(size)", "mallocx"),
    ("alloc-into(ptr,_,size)", "allocm"),
    ("realloc(ptr,size)", "rallocx"),
    ("realloc-into(ptr,_,size)", "rallocm"),
    ("resize(ptr,size)", "xallocx"),
    ("free(ptr)", "dallocx dallocm sdallocx sdallocx_noflags"),
    ("measure(ptr)", "sallocx"),
];

impl HeapReader for Jemalloc {
    fn list(
        &self,
        reader: &mut WordReader,
        mappings: &[MemoryMap],
        most_blocks: usize,
    ) -> Result<Option<Census>> {
        listing::list(reader, mappings, most_blocks)
    }

    fn advice(&self, free: &FreeMemory<'_>) -> String {
        let returnable = human_bytes(free.heap.returnable_bytes);
        let decay = "MALLOC_CONF=background_thread:true,dirty_decay_ms:1000";
        if !free.is_fragmented {
            return format!(
                "jemalloc's decay runs only as the program allocates. Start it with {decay}."
            );
        }
        format!(
            "A shorter decay ({decay}) gives back only {returnable}. The rest needs the program \
             to move its blocks, as redis does with activedefrag. {}",
            free.next_trace
        )
    }
}
