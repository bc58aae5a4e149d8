//! The large blocks, each of which glibc maps by itself. It keeps no list of them, but only their sum.

use crate::target::{Page, WordReader};
use anyhow::{Result, bail, ensure};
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

/// `places` is the anonymous memory that is in no arena.
pub fn chunks(
    reader: &mut WordReader,
    library_data: &[Range<u64>],
    heap_start: Option<u64>,
    places: &[Range<u64>],
) -> Result<Vec<Range<u64>>> {
    let stated = stated(reader, library_data, heap_start)?;
    let sum = |chunks: &[Range<u64>]| chunks.iter().map(|it| it.end - it.start).sum::<u64>();
    // Most begin a mapping, or follow one another. The others lie wherever the kernel has merged two mappings.
    let mut found = Vec::new();
    for place in places {
        let mut next = place.start;
        while let Some(chunk) = chunk_at(reader, next, place)? {
            next = chunk.end;
            found.push(chunk);
        }
    }
    for place in places {
        if sum(&found) == stated {
            return Ok(found);
        }
        found.retain(|chunk| !place.contains(&chunk.start));
        found.extend(search(reader, place)?);
    }
    ensure!(sum(&found) == stated, "its mapped blocks do not add up to what it states");
    Ok(found)
}

fn search(reader: &mut WordReader, place: &Range<u64>) -> Result<Vec<Range<u64>>> {
    let (mut found, mut next) = (Vec::new(), 0);
    for run in reader.page_map.runs(place.clone(), Page::is_present)? {
        next = run.start.max(next);
        while next < run.end {
            let chunk = chunk_at(reader, next, place)?;
            next = chunk.as_ref().map_or(next + procfs::page_size(), |chunk| chunk.end);
            found.extend(chunk);
        }
    }
    Ok(found)
}

fn chunk_at(reader: &mut WordReader, address: u64, place: &Range<u64>) -> Result<Option<Range<u64>>> {
    if address >= place.end || reader.word(address)? != 0 {
        return Ok(None);
    }
    let size = reader.word(address + 8)?.wrapping_sub(IS_MAPPED);
    let fits = size > 0 && size.is_multiple_of(procfs::page_size()) && size <= place.end - address;
    Ok(fits.then(|| address..address + size))
}
