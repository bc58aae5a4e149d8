//! Reads an allocator's own structures out of a process. No symbols are needed: each is found by its shape.

pub mod glibc;
pub mod jemalloc;
mod resident;

pub use resident::Resident;

use rangemap::RangeSet;

/// How the resident bytes of a heap are used. The three figures add up to all that is resident in `memory`.
#[derive(Default)]
pub struct Split {
    /// The addresses that are the allocator's, in whole pages.
    pub memory: RangeSet<u64>,
    /// In blocks that the program has, at the sizes that the allocator rounds them to.
    pub used: u64,
    pub free: u64,
    /// The allocator's tables, where it keeps those apart from the blocks.
    pub bookkeeping: u64,
    /// The part of `free` that is whole pages, which the allocator could give back to the kernel.
    pub returnable: u64,
}
