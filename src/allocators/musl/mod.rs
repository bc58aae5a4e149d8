//! musl's malloc.

mod groups;
mod listing;
#[cfg(test)]
mod tests;

use super::heap::{Census, FreeMemory, HeapReader};
use super::interface::Allocator;
use crate::image::WordReader;
use crate::objects::allocators::Family;
use anyhow::Result;
use procfs::process::MemoryMap;

pub struct Musl;

impl Allocator for Musl {
    fn family(&self) -> Family {
        Family {
            name: "musl",
            symbols: &[
                "__libc_malloc_impl",
                "_dlstart",
                "__dls2b",
                "__simple_malloc",
            ],
            is_c_library: true,
            ..Family::default()
        }
    }

    fn library(&self) -> Option<&'static str> {
        Some("ld-musl")
    }

    fn telltale_string(&self) -> Option<&'static str> {
        Some("No error information")
    }

    fn heap_reader(&self) -> Option<&dyn HeapReader> {
        Some(self)
    }
}

impl HeapReader for Musl {
    fn list(
        &self,
        reader: &mut WordReader,
        mappings: &[MemoryMap],
        most_blocks: usize,
    ) -> Result<Option<Census>> {
        listing::list(reader, mappings, most_blocks)
    }

    fn advice(&self, free: &FreeMemory<'_>) -> String {
        format!(
            "musl unmaps a group of up to 32 blocks as soon as all are free, and has no setting \
             that gives back more. The rest is in groups that a few blocks keep. {}",
            free.next_trace
        )
    }
}
