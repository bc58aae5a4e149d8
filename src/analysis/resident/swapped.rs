//! Gives swap as a reason for the heaps that were not found.
//!
//! The search for a heap passes over pages that are in swap. To its reader, the allocator then looks
//! absent or of an unknown build.

use crate::allocators::{ALLOCATORS, heap_readers};
use crate::model::HeapFacts;
use std::collections::BTreeSet;

/// For a process that has pages in swap. `present` are the allocators whose code has been seen.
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
            && let Some(reason) = heap.not_split.as_mut().filter(|it| !it.contains("swap"))
        {
            *reason =
                format!("what leads to it may be in swap, which is not read; or else {reason}");
        }
    }
}
