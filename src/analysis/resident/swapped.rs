//! Gives the true reason for a heap that was not found because of swap.
//!
//! The search for a heap starts in the static variables, and passes over those that are in swap. To
//! its reader, the allocator then looks absent or of an unknown build.

use crate::allocators::{ALLOCATORS, heap_readers, statics};
use crate::image::{Page, PageMap, ProcessImage};
use crate::model::HeapFacts;
use procfs::process::MemoryMap;
use std::collections::BTreeSet;

pub fn has_variables_in_swap(process: &dyn ProcessImage, mappings: &[MemoryMap]) -> bool {
    let Ok(page_map) = PageMap::of(process) else {
        return false;
    };
    let mut variables = statics::of_each_file(mappings).into_iter();
    variables.any(|range| (page_map.runs(range, Page::is_swapped)).is_ok_and(|it| !it.is_empty()))
}

/// `present` are the allocators whose code has been seen.
pub fn blame_swap(heaps: &mut Vec<HeapFacts>, present: &BTreeSet<&'static str>) {
    // glibc's reader gives up on any program, and has not seen by then whether it has glibc.
    let has_other_c_library =
        (ALLOCATORS.iter()).any(|it| it.family().is_c_library && present.contains(it.name()));
    let is_unseen =
        |heap: &HeapFacts| heap.not_split.is_some() && !present.contains(heap.allocator);
    heaps.retain(|heap| !(has_other_c_library && is_unseen(heap)));
    heaps.sort_by_key(is_unseen);

    let readers = heap_readers();
    for heap in heaps {
        if readers.iter().any(|(name, _)| *name == heap.allocator)
            && let Some(reason) = &mut heap.not_split
            && !heap.may_have_changed
        {
            *reason = "variables that may lead to it are in swap, and to read them would bring \
                       them back in"
                .into();
        }
    }
}
