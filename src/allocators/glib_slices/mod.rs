//! GLib's slices.

use super::interface::Allocator;
use crate::objects::allocators::{Family, Rows};

pub struct GlibSlices;

impl Allocator for GlibSlices {
    fn family(&self) -> Family {
        Family {
            name: "GLib slices",
            symbols: &["g_slice_alloc"],
            wrappers: &[("alloc(size)", "g_slice_alloc0 g_slice_copy")],
            until_symbol: Some((NEW_IN_2_76, SLICES)),
            ..Family::default()
        }
    }

    /// Its slabs are blocks of another allocator's heap.
    fn is_named_if_present(&self) -> bool {
        false
    }
}

/// GLib carves these out of slabs of its own. From 2.76 it hands each on to `malloc`.
const SLICES: Rows = &[
    ("alloc(size)", "g_slice_alloc"),
    ("free(_,ptr)", "g_slice_free1"),
    ("free-chain(_,ptr,link)", "g_slice_free_chain_with_offset"),
];
const NEW_IN_2_76: &str = "g_string_free_and_steal";
