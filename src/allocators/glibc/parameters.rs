//! What glibc's parameters say of its mapped chunks.

use super::arena::HEADER;
use crate::image::WordReader;
use anyhow::{Result, bail};
use std::ops::Range;

const DEFAULT_MOST_MAPPED: u32 = 65536;
/// Those of the counters, the bytes that are mapped, their highest sum, and the start of the main
/// heap.
const WORDS: usize = 6;

pub struct Stated {
    pub count: usize,
    pub bytes: u64,
}

/// `heap_start` is that of the main arena's chunks, by which the parameters are found.
pub fn mapped(
    reader: &mut WordReader,
    library_data: &[Range<u64>],
    heap_start: Option<u64>,
) -> Result<Stated> {
    let to_last = 8 * (WORDS as u64 - 1);
    for address in library_data
        .iter()
        .flat_map(|data| (data.start..data.end - to_last).step_by(8))
    {
        if reader
            .word(address + to_last)?
            .checked_next_multiple_of(HEADER)
            != Some(heap_start.unwrap_or(0))
        {
            continue;
        }
        let [first, second, third, bytes, most_bytes, _] = reader.words(address, WORDS)?[..] else {
            continue;
        };
        let (count, limit) = count_and_limit([first, second, third]);
        let is_possible =
            bytes.is_multiple_of(HEADER) && bytes <= most_bytes && u64::from(count) <= bytes / 4096;
        // With no main heap there is little to go by, but for the limit.
        if is_possible && (heap_start.is_some() || limit == DEFAULT_MOST_MAPPED) {
            return Ok(Stated {
                count: count as usize,
                bytes,
            });
        }
    }
    bail!("its parameters were not found")
}

/// There are four counters of 32 bits: the chunks, the limit on those, the most that there have
/// been, and a flag. They end where the words do, but from 2.35 they are moved by half a word, and
/// padding follows.
fn count_and_limit(words: [u64; 3]) -> (u32, u32) {
    let [_, second, third] = words;
    let low = second as u32;
    let high = (second >> 32) as u32;
    let is_moved = third <= 1 && low >= high;
    if is_moved {
        ((words[0] >> 32) as u32, low)
    } else {
        (low, high)
    }
}

#[cfg(test)]
mod tests {
    use super::count_and_limit;

    #[test]
    fn the_counters_are_read_in_both_layouts() {
        let pair = |low: u32, high: u32| u64::from(high) << 32 | u64::from(low);
        for (count, limit, most, flag) in [
            (0, 65536, 0, 0),
            (1, 65536, 1, 0),
            (3, 65536, 9, 1),
            (5, 5, 5, 1),
        ] {
            assert_eq!(
                count_and_limit([8, pair(count, limit), pair(most, flag)]),
                (count, limit)
            );
            assert_eq!(
                count_and_limit([pair(0, count), pair(limit, most), pair(flag, 0)]),
                (count, limit)
            );
        }
    }
}
