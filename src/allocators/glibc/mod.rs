//! glibc's malloc.

mod arena;
mod cached;
mod chunks;
mod free_periods;
mod links;
mod listing;
mod mapped;
mod parameters;
mod stale;
mod subset;
#[cfg(test)]
mod tests;

pub use arena::{HEADER, arena_memory, chunk_size};
pub use free_periods::FreePeriods;
pub use stale::could_be_free_size;

use super::heap::{Census, FreeMemory, HeapReader};
use super::interface::{Allocator, Arenas, Links};
use crate::image::WordReader;
use crate::objects::allocators::Family;
use crate::text::human_bytes;
use anyhow::Result;
use procfs::process::MemoryMap;
use rangemap::RangeSet;

pub struct Glibc;

impl Allocator for Glibc {
    fn family(&self) -> Family {
        Family {
            name: "glibc",
            symbols: &[
                "__malloc_fork_lock_parent",
                "_int_malloc",
                "gnu_get_libc_version",
            ],
            is_c_library: true,
            ..Family::default()
        }
    }

    /// It is in nearly every process, and is known to be used by its arena.
    fn is_named_if_present(&self) -> bool {
        false
    }

    fn heap_reader(&self) -> Option<&dyn HeapReader> {
        Some(self)
    }

    fn links(&self) -> Links {
        Links::Paired
    }

    fn add_arenas(
        &self,
        reader: &mut WordReader,
        mappings: &[MemoryMap],
        found: &mut Arenas,
        dead: &mut RangeSet<u64>,
        trusts_free_chunks: bool,
    ) {
        stale::add_arenas(reader, mappings, found, dead, trusts_free_chunks);
    }
}

impl HeapReader for Glibc {
    fn list(
        &self,
        reader: &mut WordReader,
        mappings: &[MemoryMap],
        most_blocks: usize,
    ) -> Result<Option<Census>> {
        listing::list(reader, mappings, most_blocks)
    }

    fn advice(&self, free: &FreeMemory<'_>) -> String {
        let returnable = human_bytes(free.heap.returnable_bytes);
        let mut next =
            format!("A call of malloc_trim(0) in the program would give back up to {returnable}. ");
        if let Some(arenas) = free.heap.arenas
            && free.heap.free_in_other_arenas > free.bytes / 2
        {
            next += &format!(
                "The threads have {arenas} arenas, and none uses what is free in another; start \
                 it with MALLOC_ARENA_MAX=2. "
            );
        }
        next + free.next_trace
    }
}
