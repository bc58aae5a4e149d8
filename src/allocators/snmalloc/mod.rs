//! snmalloc.

use super::interface::Allocator;
use crate::objects::allocators::{Family, Rows};
use std::ops::Range;

/// A slab is at least this large, and is aligned to its size.
const SMALLEST_SLAB: u64 = 16 << 10;

pub struct Snmalloc;

impl Allocator for Snmalloc {
    fn family(&self) -> Family {
        Family {
            name: "snmalloc",
            symbols: &["*__malloc_end_pointer", "sn_rust_alloc", "_ZN8snmalloc*"],
            prefixes: &["sn_"],
            exact: FOR_RUST,
            ..Family::default()
        }
    }

    fn library(&self) -> Option<&'static str> {
        Some("libsnmalloc")
    }

    /// A slab's record has a queue of its free blocks: the head, and then where the last link is.
    /// While the queue is empty, the last link is the head itself, and has the slab's start.
    fn starts_of_slabs(&self, address: u64, words: &[u64]) -> Vec<Range<u64>> {
        let queues = words.windows(2).zip((address..).step_by(8));
        queues
            .filter(|&(queue, head)| queue[1] == head && queue[0].is_multiple_of(SMALLEST_SLAB))
            .map(|(_, head)| head..head + 8)
            .collect()
    }
}

const FOR_RUST: Rows = &[
    ("alloc(_,size)", "sn_rust_alloc sn_rust_alloc_zeroed"),
    ("realloc(ptr,_,_,size)", "sn_rust_realloc"),
    ("free(ptr)", "sn_rust_dealloc"),
    ("measure(ptr)", "sn_rust_usable_size"),
];
