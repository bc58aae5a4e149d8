//! Google's tcmalloc, which is not that of gperftools.

use super::interface::Allocator;
use crate::objects::allocators::{Family, Rows};

pub struct GoogleTcmalloc;

impl Allocator for GoogleTcmalloc {
    fn family(&self) -> Family {
        Family {
            name: "Google tcmalloc",
            symbols: &["TCMallocInternalMalloc", "MallocExtension_Internal_*"],
            exact: EXACT,
            ..Family::default()
        }
    }
}

/// The rest of its TCMallocInternal names are aliases of the standard ones.
const EXACT: Rows = &[
    ("alloc(size)", "alloc_at_least TCMallocInternalAllocAtLeast"),
    (
        "alloc(_,size)",
        "aligned_alloc_at_least TCMallocInternalAlignedAllocAtLeast",
    ),
    ("measure(ptr)", "MallocExtension_Internal_GetAllocatedSize"),
];
