//! Reads an allocator's own structures out of a process. No symbols are needed: each is found by its shape.

pub mod glibc;
pub mod jemalloc;
mod resident;

pub use resident::{Amount, Resident};

use rangemap::RangeSet;

/// How the resident bytes of a heap are used. All that is not free or bookkeeping is in blocks that the program has.
#[derive(Default)]
pub struct Split {
    /// The addresses that are the allocator's, in whole pages.
    pub memory: RangeSet<u64>,
    pub free: Amount,
    /// The allocator's tables, where it keeps those apart from the blocks.
    pub bookkeeping: Amount,
    /// The part of `free` that is whole pages, which the allocator could give back to the kernel.
    pub returnable: u64,
    /// Whether the allocator may give those back with `MADV_FREE`, which leaves them resident.
    pub frees_lazily: bool,
}
