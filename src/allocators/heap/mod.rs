//! What all heap readers share. A reader only lists its blocks and its free memory, and the census
//! adds them up.

mod blocks;
mod census;
mod resident;

pub use blocks::{BlockList, Framing, Place};
pub use census::{Block, Census, Slab, Split};
pub use resident::{Amount, Resident};

use crate::image::WordReader;
use crate::model::HeapFacts;
use anyhow::Result;
use procfs::process::MemoryMap;

/// Reads an allocator's own structures out of an image. No symbols are needed: each is found by its
/// shape.
pub trait HeapReader {
    /// The process may be running, so a part that does not add up is left out, or added to the
    /// census as unknown. The mappings have their sizes. None if it has no such heap. An error is
    /// the reason why the heap is not split. `most_blocks` is for `Census::new`.
    fn list(
        &self,
        reader: &mut WordReader,
        mappings: &[MemoryMap],
        most_blocks: usize,
    ) -> Result<Option<Census>>;

    /// What to do if most of a process is this heap's free memory.
    fn advice(&self, free: &FreeMemory<'_>) -> String;
}

pub struct FreeMemory<'a> {
    pub heap: &'a HeapFacts,
    pub bytes: u64,
    /// Most of it shares its pages with blocks that are in use.
    pub is_fragmented: bool,
    /// The sentences that say how to find those blocks.
    pub next_trace: &'a str,
}
