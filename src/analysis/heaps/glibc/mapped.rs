//! The large blocks, each of which glibc maps by itself. It keeps no list of them, but only their sum.

use super::HEADER;
use crate::target::{Page, WordReader};
use anyhow::{Result, bail, ensure};
use rangemap::{RangeMap, RangeSet};
use std::ops::Range;

const IS_MAPPED: u64 = 2;
const DEFAULT_MOST_MAPPED: u32 = 65536;

/// The bytes in mapped chunks. glibc's parameters have those, their highest sum, and then the start of the main heap.
fn stated(reader: &mut WordReader, library_data: &[Range<u64>], heap_start: Option<u64>) -> Result<u64> {
    let page_size = procfs::page_size();
    for address in library_data.iter().flat_map(|data| (data.start..data.end - 32).step_by(8)) {
        let start = reader.word(address + 32)?;
        if start.checked_next_multiple_of(16) != Some(heap_start.unwrap_or(0)) {
            continue;
        }
        let [first, second, bytes, most_bytes] = reader.words(address, 4)?[..] else { continue };
        // With no main heap there is little to go by, but for the limit on their number, which comes a little before.
        let has_limit = [first, first >> 32, second].iter().any(|&half| half as u32 == DEFAULT_MOST_MAPPED);
        if bytes.is_multiple_of(page_size) && bytes <= most_bytes && (heap_start.is_some() || has_limit) {
            return Ok(bytes);
        }
    }
    bail!("its parameters were not found")
}

/// The pages of a mapped chunk, and its header, which is further in if the block is aligned.
pub type Mapped = (Range<u64>, u64);

/// `mappings` are those with anonymous pages in use, and `room` is all the anonymous memory that is in no arena. A chunk
/// can span several mappings, since a call such as madvise on a part of it splits its own.
pub fn chunks(
    reader: &mut WordReader,
    library_data: &[Range<u64>],
    heap_start: Option<u64>,
    mappings: &[Range<u64>],
    room: &RangeSet<u64>,
) -> Result<Vec<Mapped>> {
    let stated = stated(reader, library_data, heap_start)?;
    let mut found = Found { room, chunks: RangeMap::new(), bytes: 0 };
    // Most begin a mapping, or follow one another.
    for mapping in mappings {
        let mut next = mapping.start;
        while let Some(end) = found.try_at(reader, next)? {
            next = end;
        }
    }
    // The others lie where the kernel has merged two mappings. One of those can be a vast reservation, whose page map
    // is slow to read, so the ends come first.
    let ends = mappings.iter().map(|it| it.end.saturating_sub(stated).max(it.start)..it.end);
    for place in ends.chain(mappings.iter().cloned()) {
        if found.bytes >= stated {
            break;
        }
        for run in reader.page_map.runs(place, Page::is_present)? {
            for page in run.step_by(procfs::page_size() as usize) {
                found.try_at(reader, page)?;
            }
        }
    }
    ensure!(found.bytes == stated, "its mapped blocks do not add up to what it states");
    Ok(found.chunks.into_iter().collect())
}

struct Found<'a> {
    room: &'a RangeSet<u64>,
    /// Each has its header as its value, which also keeps neighbours from merging.
    chunks: RangeMap<u64, u64>,
    bytes: u64,
}

impl Found<'_> {
    /// If a new chunk begins there, notes it and returns its end.
    fn try_at(&mut self, reader: &mut WordReader, address: u64) -> Result<Option<u64>> {
        let Some(room) = self.room.get(&address) else { return Ok(None) };
        if self.chunks.contains_key(&address) {
            return Ok(None);
        }
        let Some(first_size) = whole_size(reader, address, address)? else { return Ok(None) };
        let (header, size) =
            aligned_header(reader, address, first_size.min(room.end - address))?.unwrap_or((address, first_size));
        if size > room.end - address || self.chunks.overlaps(&(address..address + size)) {
            return Ok(None);
        }
        self.chunks.insert(address..address + size, header);
        self.bytes += size;
        Ok(Some(address + size))
    }
}

/// The size of the pages from `start`, if `header` is that of a chunk in them. It has its own distance from their start,
/// and then that to their end.
fn whole_size(reader: &mut WordReader, start: u64, header: u64) -> Result<Option<u64>> {
    let (before, after) = (reader.word(header)?, reader.word(header + 8)?.wrapping_sub(IS_MAPPED));
    let size = before.checked_add(after).filter(|size| size.is_multiple_of(procfs::page_size()));
    Ok(size.filter(|_| before == header - start && after > 0))
}

/// To align a block, glibc gives it a second header. The first stays, but realloc does not keep it up to date.
fn aligned_header(reader: &mut WordReader, start: u64, reach: u64) -> Result<Option<(u64, u64)>> {
    // Nothing is ever written between the two, and that spares most chunks the search.
    if reader.word(start + HEADER)? != 0 {
        return Ok(None);
    }
    for alignment in (5..48).map(|bits| 1 << bits).take_while(|&alignment| alignment < reach) {
        let header = (start + 3 * HEADER).next_multiple_of(alignment) - HEADER;
        if let Some(size) = whole_size(reader, start, header)? {
            return Ok(Some((header, size)));
        }
    }
    Ok(None)
}
