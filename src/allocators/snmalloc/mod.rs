//! snmalloc.

use super::interface::Allocator;
use crate::objects::allocators::{Family, Rows};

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
}

const FOR_RUST: Rows = &[
    ("alloc(_,size)", "sn_rust_alloc sn_rust_alloc_zeroed"),
    ("realloc(ptr,_,_,size)", "sn_rust_realloc"),
    ("free(ptr)", "sn_rust_dealloc"),
    ("measure(ptr)", "sn_rust_usable_size"),
];
