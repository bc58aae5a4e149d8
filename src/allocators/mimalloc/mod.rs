//! mimalloc.

mod page_map;
mod pages;
mod segments;
#[cfg(test)]
mod tests;

use super::heap::{Census, FreeMemory, HeapReader};
use super::interface::{Allocator, Arenas, Links};
use super::slabs::{self, Survey, statics};
use crate::image::WordReader;
use crate::objects::allocators::{Family, Rows};
use crate::text::human_bytes;
use anyhow::Result;
use procfs::process::MemoryMap;
use rangemap::RangeSet;

const UNKNOWN_BUILD: &str = "mimalloc's pages are of a version or build that is not known";

pub struct Mimalloc;

impl Allocator for Mimalloc {
    fn family(&self) -> Family {
        Family {
            name: "mimalloc",
            symbols: &["mi_malloc", "mi_malloc_aligned", "mi_free"],
            prefixes: &["mi_"],
            wrappers: WRAPPERS,
            exact: EXACT,
            exact_after: (&["mi_heap_", "mi_theap_"], OF_HEAPS),
            ..Family::default()
        }
    }

    fn library(&self) -> Option<&'static str> {
        Some("libmimalloc")
    }

    fn telltale_string(&self) -> Option<&'static str> {
        Some("mimalloc: warning: ")
    }

    fn heap_reader(&self) -> Option<&dyn HeapReader> {
        Some(self)
    }

    fn links(&self) -> Links {
        Links::Single
    }

    /// From release 2.2, the record of a page has the address of the page's first block.
    fn add_arenas(
        &self,
        reader: &mut WordReader,
        mappings: &[MemoryMap],
        _found: &mut Arenas,
        dead: &mut RangeSet<u64>,
        _trusts_free_chunks: bool,
    ) {
        for survey in surveys(reader, mappings).unwrap_or_default() {
            dead.extend(survey.slabs.iter().map(|it| pages::record_at(it.record)));
        }
    }

    fn is_behind_new(&self, function: &[u8]) -> bool {
        function.starts_with(b"mi_new")
    }
}

impl HeapReader for Mimalloc {
    fn list(
        &self,
        reader: &mut WordReader,
        mappings: &[MemoryMap],
        most_blocks: usize,
    ) -> Result<Option<Census>> {
        let surveys = surveys(reader, mappings)?;
        slabs::census_of(surveys, reader, mappings, most_blocks)
    }

    fn advice(&self, free: &FreeMemory<'_>) -> String {
        if !free.is_fragmented {
            return "mimalloc gives pages back after a delay, and only as the program allocates or \
                    frees. Call mi_collect(true), or start it with MIMALLOC_PURGE_DELAY=0 \
                    (MIMALLOC_DECOMMIT_DELAY=0 before release 2.1)."
                .into();
        }
        format!(
            "mi_collect(true) is sure to give back only {}. The rest is in pages that a few blocks \
             keep, or whose thread has not yet taken in what other threads freed. {}",
            human_bytes(free.heap.returnable_bytes),
            free.next_trace
        )
    }
}

/// One for each copy of mimalloc that the process has used.
fn surveys(reader: &mut WordReader, mappings: &[MemoryMap]) -> Result<Vec<Survey>> {
    let anonymous = statics::anonymous(mappings);
    let mut surveys = Vec::new();
    for data in statics::of_each_file(mappings) {
        surveys.extend(match page_map::survey(reader, &anonymous, &data)? {
            None => segments::survey(reader, mappings, &data)?,
            survey => survey,
        });
    }
    Ok(surveys)
}

const WRAPPERS: Rows = &[
    ("alloc-string(string)", "mi_mbsdup"),
    ("alloc-string(_,string)", "mi_heap_strdup mi_theap_strdup"),
    (
        "alloc-string(_,string,limit)",
        "mi_heap_strndup mi_theap_strndup",
    ),
    ("alloc-string(string,buffer)", "mi_realpath"),
    ("alloc-string(_,string,buffer)", "mi_heap_realpath"),
    // Releases of mimalloc differ in the width of a character, and in the order of the last one's
    // arguments.
    ("unreadable(_)", "mi_wcsdup mi_dupenv_s _aligned_malloc"),
];

const EXACT: Rows = &[
    (
        "alloc(size)",
        "mi_malloc_small mi_zalloc mi_zalloc_small mi_malloc_aligned mi_malloc_aligned_at",
    ),
    (
        "alloc(size)",
        "mi_zalloc_aligned mi_zalloc_aligned_at mi_malloc_reserve mi_zalloc_reserve",
    ),
    (
        "alloc(size)",
        "mi_umalloc mi_umalloc_small mi_umalloc_aligned mi_uzalloc mi_uzalloc_small \
         mi_uzalloc_aligned",
    ),
    (
        "alloc(count,size)",
        "mi_mallocn mi_calloc_aligned mi_calloc_aligned_at mi_ucalloc",
    ),
    ("alloc-words(size)", "mi_wmalloc_small mi_wzalloc_small"),
    (
        "alloc!(size)",
        "mi_new mi_new_aligned mi_new_nothrow mi_new_aligned_nothrow",
    ),
    ("alloc!(count,size)", "mi_new_n"),
    (
        "realloc(ptr,size)",
        "mi_rezalloc mi_realloc_aligned mi_realloc_aligned_at mi_rezalloc_aligned",
    ),
    (
        "realloc(ptr,size)",
        "mi_rezalloc_aligned_at mi_urealloc mi_urealloc_aligned mi_expand mi__expand",
    ),
    (
        "realloc(ptr,_,size)",
        "mi_rezalloc_sized mi_rezalloc_aligned_sized mi_rezalloc_aligned_at_sized",
    ),
    (
        "realloc(ptr,count,size)",
        "mi_reallocn mi_recalloc_aligned mi_recalloc_aligned_at",
    ),
    (
        "realloc(ptr,count,size)",
        "mi_aligned_recalloc mi_aligned_offset_recalloc",
    ),
    (
        "realloc(ptr,_,count,size)",
        "mi_recalloc_sized mi_recalloc_aligned_sized mi_recalloc_aligned_at_sized",
    ),
    ("realloc!(ptr,size)", "mi_new_realloc"),
    ("realloc!(ptr,count,size)", "mi_new_reallocn"),
    (
        "free(ptr)",
        "mi_free_size mi_free_size_aligned mi_free_sized_aligned mi_free_aligned mi_ufree",
    ),
    (
        "free(ptr)",
        "mi_free_small mi_free_small_nonnull mi_free_small_local mi_free_small_local_nonnull",
    ),
    ("free-all(_)", "mi_heap_destroy mi_subproc_destroy"),
];

/// It has these for a heap, and from release 3 for one thread's part of a heap.
const OF_HEAPS: Rows = &[
    (
        "alloc(_,size)",
        "malloc malloc_small malloc_aligned malloc_aligned_at malloc_reserve",
    ),
    (
        "alloc(_,size)",
        "zalloc zalloc_small zalloc_aligned zalloc_aligned_at zalloc_reserve",
    ),
    (
        "alloc(_,count,size)",
        "calloc mallocn calloc_aligned calloc_aligned_at",
    ),
    ("alloc-words(_,size)", "wmalloc_small wzalloc_small"),
    ("alloc!(_,size)", "alloc_new alloc_new_nothrow"),
    ("alloc!(_,count,size)", "alloc_new_n"),
    (
        "realloc(_,ptr,size)",
        "realloc realloc_aligned realloc_aligned_at rezalloc rezalloc_aligned rezalloc_aligned_at",
    ),
    (
        "realloc(_,ptr,_,size)",
        "rezalloc_sized rezalloc_aligned_sized rezalloc_aligned_at_sized",
    ),
    (
        "realloc(_,ptr,count,size)",
        "reallocn recalloc recalloc_aligned recalloc_aligned_at",
    ),
    (
        "realloc(_,ptr,_,count,size)",
        "recalloc_sized recalloc_aligned_sized recalloc_aligned_at_sized",
    ),
    ("realloc-or-free(_,ptr,size)", "reallocf"),
];
