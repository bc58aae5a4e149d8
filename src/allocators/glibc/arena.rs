//! glibc's arenas, and the chunks in them.
//!
//! A chunk starts with two words: the size of the chunk before, if that is free, and its own size
//! with three flags. The block follows. A free chunk keeps its links where the block would be, and
//! they lead to the *starts* of chunks.

use crate::image::{self, WordReader};
use anyhow::{Result, ensure};
use procfs::process::{MMPermissions, MMapPath, MemoryMap};
use rangemap::RangeSet;
use std::ops::Range;

/// From a chunk's start to its block. It is the alignment of both, too.
pub const HEADER: u64 = 16;
pub const SMALLEST_CHUNK: u64 = 32;
pub const FLAGS: u64 = 7;
/// Every arena but the first lives in heaps of this size and alignment.
const HEAP_BYTES: u64 = 64 << 20;
const MOST_ARENAS: usize = 1 << 14;
const TRIES: usize = 64;

// What comes before an arena's bins differs between versions, so its fields are counted from the
// bins.
pub const TOP_BEFORE_BINS: u64 = 16;
const LAST_BIN: u64 = 2016;
const NEXT_ARENA: u64 = 2048;
const SYSTEM_BYTES: u64 = 2072;
const ARENA_END: u64 = 2088;
const MOST_BEFORE_BINS: u64 = 112;
pub const FAST_BINS: u64 = 10;

/// The size of the chunk that a request gets, at the least.
pub fn chunk_size(requested: u64) -> u64 {
    (requested + 8).next_multiple_of(HEADER).max(SMALLEST_CHUNK)
}

#[derive(Clone, Copy)]
pub struct Arena {
    address: u64,
    pub bins: u64,
    is_main: bool,
}

/// A stretch of memory that is all chunks.
#[derive(Clone)]
pub struct Span {
    pub chunks: Range<u64>,
    /// The arena's last chunk, from which it grows, if that is in this span.
    pub top: Option<u64>,
}

/// The data of the C library, or of the program if that is linked into it.
pub fn library_data(mappings: &[MemoryMap]) -> Vec<Range<u64>> {
    let name = |mapping: &MemoryMap| match &mapping.pathname {
        MMapPath::Path(path) => Some(path.file_name()?.to_string_lossy().into_owned()),
        _ => None,
    };
    let is_libc = |name: &str| name.starts_with("libc.so.6") || name.starts_with("libc-2.");
    let is_static = !mappings.iter().filter_map(name).any(|name| is_libc(&name));
    let program = mappings
        .iter()
        .find(|mapping| mapping.perms.contains(MMPermissions::EXECUTE))
        .and_then(name);
    let is_wanted = |mapping: &&MemoryMap| {
        mapping
            .perms
            .contains(MMPermissions::WRITE | MMPermissions::PRIVATE)
            && name(mapping).is_some_and(|name| {
                if is_static {
                    Some(name) == program
                } else {
                    is_libc(&name)
                }
            })
    };
    mappings
        .iter()
        .filter(is_wanted)
        .map(image::range_of)
        .collect()
}

/// The main arena and then the others. The list is empty if glibc's malloc has never been called.
pub fn arenas(reader: &mut WordReader, library_data: &[Range<u64>]) -> Result<Vec<Arena>> {
    for address in library_data.iter().flat_map(|data| data.clone().step_by(8)) {
        // The last bin is never used, and an empty bin's two links lead to itself, as if it were a
        // chunk.
        let itself = address - HEADER;
        if reader.word(address)? == itself
            && reader.word(address + 8)? == itself
            && let Some(ring) = ring_from(reader, address.wrapping_sub(LAST_BIN))?
        {
            return Ok(ring);
        }
    }
    Ok(Vec::new())
}

/// The addresses that the arenas have, or have set aside. None if glibc's malloc has never been
/// called, or if they cannot be read.
pub fn arena_memory(reader: &mut WordReader, mappings: &[MemoryMap]) -> Option<RangeSet<u64>> {
    let arenas = arenas(reader, &library_data(mappings))
        .ok()
        .filter(|arenas| !arenas.is_empty())?;
    let page_size = procfs::page_size();
    let mut memory = RangeSet::new();
    for arena in arenas {
        for Span { chunks, .. } in arena
            .spans(reader)
            .ok()?
            .into_iter()
            .filter(|span| !span.chunks.is_empty())
        {
            let unit = if arena.is_main { page_size } else { HEAP_BYTES };
            memory.insert(
                chunks.start - chunks.start % unit..chunks.end.checked_next_multiple_of(unit)?,
            );
        }
    }
    Some(memory)
}

/// The arenas, if those that follow one with these bins lead back to it.
fn ring_from(reader: &mut WordReader, bins: u64) -> Result<Option<Vec<Arena>>> {
    // How far the bins are into an arena is known only once the ring has closed.
    for before_bins in (TOP_BEFORE_BINS + 8..=MOST_BEFORE_BINS).rev().step_by(8) {
        let main = Arena {
            address: bins.wrapping_sub(before_bins),
            bins,
            is_main: true,
        };
        let mut ring = vec![main];
        while let Some(last) = ring.last()
            && ring.len() < MOST_ARENAS
        {
            let next = reader.word(last.bins.wrapping_add(NEXT_ARENA))?;
            if next == main.address {
                return Ok(Some(ring));
            }
            // Any other arena lies just after the header of its first heap, which points to it.
            if next == 0 || next % 4096 > 64 || reader.word(next - next % 4096)? != next {
                break;
            }
            ring.push(Arena {
                address: next,
                bins: next + before_bins,
                is_main: false,
            });
        }
    }
    Ok(None)
}

impl Arena {
    /// The arena's own structure.
    pub fn range(&self) -> Range<u64> {
        self.address..self.bins + ARENA_END
    }

    /// glibc 2.43 has done away with them.
    pub fn has_fast_bins(&self) -> bool {
        self.bins - self.address > TOP_BEFORE_BINS + 8 * FAST_BINS
    }

    /// Fails unless they add up to what the arena says that it has taken from the kernel.
    pub fn spans(&self, reader: &mut WordReader) -> Result<Vec<Span>> {
        // The top moves with every call, so it may have moved between two reads.
        for _ in 0..TRIES {
            reader.forget();
            let first = self.spans_now(reader);
            reader.forget();
            let same_memory = |one: &Span, other: &Span| {
                one.chunks == other.chunks && one.chunks.end.is_multiple_of(procfs::page_size())
            };
            if let (Ok(first), Ok(second)) = (first, self.spans_now(reader))
                && first.len() == second.len()
                && first
                    .iter()
                    .zip(&second)
                    .all(|(one, other)| same_memory(one, other))
            {
                return Ok(second);
            }
        }
        self.spans_now(reader)
    }

    fn spans_now(&self, reader: &mut WordReader) -> Result<Vec<Span>> {
        let top = reader.word(self.bins - TOP_BEFORE_BINS)?;
        let taken = reader.word(self.bins + SYSTEM_BYTES)?;
        if taken == 0 {
            return Ok(Vec::new());
        }
        ensure!(top < 1 << 56 && taken < 1 << 56, "an arena has no top");
        if self.is_main {
            let end = top.saturating_add(reader.word(top + 8)? & !FLAGS);
            let start = end.saturating_sub(taken).next_multiple_of(HEADER);
            return Ok(vec![Span {
                chunks: start..end,
                top: Some(top),
            }]);
        }
        let first_heap = self.address - self.address % HEAP_BYTES;
        let mut spans = Vec::new();
        let mut heap = top - top % HEAP_BYTES;
        let mut total = 0;
        while heap != 0 && total < taken {
            let [arena, previous, size] = reader.words(heap, 3)?[..] else {
                break;
            };
            ensure!(
                arena == self.address && (1..=HEAP_BYTES).contains(&size),
                "an arena's heaps are not in a chain"
            );
            let header = if heap == first_heap {
                self.range().end
            } else {
                self.address
            } - first_heap;
            let chunks = heap + header.next_multiple_of(HEADER)..heap + size;
            spans.push(Span {
                top: chunks.contains(&top).then_some(top),
                chunks,
            });
            heap = previous;
            total += size;
        }
        ensure!(
            heap == 0 && total == taken,
            "an arena's heaps do not add up to its size"
        );
        Ok(spans)
    }
}
