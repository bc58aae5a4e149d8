//! Where glibc has pointers that are not the program's: in its arenas, and in its free chunks.

use super::arena::{HEADER, arenas, library_data};
use crate::allocators::interface::Arenas;
use crate::image::WordReader;
use procfs::process::MemoryMap;
use rangemap::RangeSet;

/// Whatever cannot be read or does not add up stays a root.
pub fn add_arenas(
    reader: &mut WordReader,
    mappings: &[MemoryMap],
    found: &mut Arenas,
    dead: &mut RangeSet<u64>,
    trusts_free_chunks: bool,
) {
    for arena in arenas(reader, &library_data(mappings)).unwrap_or_default() {
        found.structures.insert(arena.range());
        dead.insert(arena.range());
        for span in arena.spans(reader).unwrap_or_default() {
            if span.chunks.is_empty() {
                continue;
            }
            found.heaps.insert(span.chunks.clone());
            // What the heap has gained while tracing is known to be dead already, but for the
            // blocks.
            let until = dead
                .get(&(span.chunks.end - 1))
                .map_or(u64::MAX, |known| known.start);
            let mut free = Vec::new();
            let walked = span.walk(reader, until, |chunk| {
                if chunk.is_free && chunk.size > HEADER {
                    free.push(chunk.address + HEADER..chunk.address + chunk.size);
                }
            });
            if walked.is_ok_and(|passed_over| passed_over.is_empty()) && trusts_free_chunks {
                dead.extend(free);
            }
        }
    }
}

/// A free chunk's size is a multiple of 16, plus 1 since the chunk before it is in use, and perhaps
/// 4 for its arena.
#[inline]
pub fn could_be_free_size(word: u64) -> bool {
    word & 0b1011 == 1 && (32..1 << 32).contains(&word)
}
