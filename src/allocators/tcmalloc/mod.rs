//! The tcmalloc of gperftools.

use super::interface::{Allocator, Links};
use crate::image;
use crate::objects::allocators::{Family, Rows};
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
