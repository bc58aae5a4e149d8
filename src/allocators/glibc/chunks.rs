//! Goes from each chunk of a span to the next.

use super::arena::{FLAGS, HEADER, Span};
use crate::image::WordReader;
use anyhow::{Result, ensure};
use std::ops::Range;

const PREVIOUS_IN_USE: u64 = 1;
const IS_MAPPED: u64 = 2;
/// Stands for a word that cannot be read. It is not aligned, so it is taken for no link and no
/// pointer.
pub const UNKNOWN_WORD: u64 = 1;
/// This many headers in a row are no accident.
const CONVINCING: usize = 8;

#[derive(Clone, Copy)]
pub struct Chunk {
    pub address: u64,
    pub size: u64,
    /// A chunk in a fast bin or in a thread's cache is marked as in use.
    pub is_free: bool,
    pub first_word: u64,
}

impl Span {
    /// Visits the chunks that start before `until`, in order. In a process that runs, a chunk can
    /// be merged with another just as the walk comes to it. The walk then goes on from the next
    /// place that has chunks, and returns the stretches that it has passed over. It fails if those
    /// are much of the span.
    pub fn walk(
        &self,
        reader: &mut WordReader,
        until: u64,
        mut visit: impl FnMut(Chunk),
    ) -> Result<Vec<Range<u64>>> {
        let mut passed_over = Vec::new();
        let mut allowed = (self.chunks.end - self.chunks.start) / 8;
        let mut address = self.chunks.start;
        while address < self.last().min(until) {
            if let Some(chunk) = self.chunk_at(reader, address)? {
                visit(chunk);
                address += chunk.size;
                continue;
            }
            reader.forget();
            let next = self.next_row(reader, address..address.saturating_add(allowed))?;
            // Even if it is the same place, the tries have to come to an end.
            let cost = (next - address).max(HEADER);
            ensure!(cost < allowed, "its chunks do not fit together");
            allowed -= cost;
            passed_over.extend((next > address).then_some(address..next));
            address = next;
        }
        if self.top.is_some() && (self.last()..self.chunks.end).contains(&address) {
            visit(Chunk {
                address,
                size: self.chunks.end - address,
                is_free: true,
                first_word: 0,
            });
        }
        Ok(passed_over)
    }

    /// Where the top was. A span that the arena has grown out of ends in a header with no size.
    fn last(&self) -> u64 {
        self.top.unwrap_or(self.chunks.end - HEADER)
    }

    /// None unless its header and the next agree.
    #[inline(always)]
    fn chunk_at(&self, reader: &mut WordReader, address: u64) -> Result<Option<Chunk>> {
        let header = reader.word(address + 8)?;
        let size = header & !FLAGS;
        if size < HEADER || header & (8 | IS_MAPPED) != 0 {
            return Ok(None);
        }
        let room = self.chunks.end - address;
        if size >= room {
            return Ok(self.new_top(address, size));
        }
        // The program may have protected the block, and not the header before it.
        let first_word = reader.word(address + HEADER).unwrap_or(UNKNOWN_WORD);
        let next = address + size;
        let is_free = reader.word(next + 8)? & PREVIOUS_IN_USE == 0;
        let chunk = Chunk {
            address,
            size,
            is_free,
            first_word,
        };
        Ok((!is_free || reader.word(next)? == size).then_some(chunk))
    }

    /// The chunks before the top may have been freed, and merged with it.
    #[cold]
    fn new_top(&self, address: u64, size: u64) -> Option<Chunk> {
        let chunk = Chunk {
            address,
            size,
            is_free: true,
            first_word: 0,
        };
        (self.top.is_some() && address.wrapping_add(size) == self.chunks.end).then_some(chunk)
    }

    /// The first of these addresses from which chunks follow one another, or else their end.
    #[cold]
    fn next_row(&self, reader: &mut WordReader, addresses: Range<u64>) -> Result<u64> {
        let end = addresses.end.next_multiple_of(HEADER).min(self.last());
        for start in (addresses.start..end).step_by(HEADER as usize) {
            let mut address = start;
            let mut count = 0;
            while count < CONVINCING
                && address < self.last()
                && let Some(chunk) = self.chunk_at(reader, address)?
            {
                address += chunk.size;
                count += 1;
            }
            if count == CONVINCING || address >= self.last() {
                return Ok(start);
            }
        }
        Ok(end)
    }
}
