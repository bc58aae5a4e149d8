//! What the readers of jemalloc, tcmalloc, mimalloc and musl share. Each of those keeps blocks of
//! one size together in *slabs*, keeps a record of each slab, and is found from its static data.

mod chained;
#[cfg(test)]
pub mod garbage;
mod slots;
pub mod statics;
mod words;

pub use chained::{Chained, Survey, census_of, slab_at};
pub use slots::Slots;
pub use words::{ADDRESS_LIMIT, Run, add_runs, each_word, has_entries, is_address};

use crate::image::{BYTES_PER_READ, WordReader};
use rangemap::RangeSet;
use std::ops::Range;

/// How often a record is read before what it describes is given up as unknown.
pub const TRIES: usize = 4;

/// For ranges that mostly follow one another, this is much quicker than to insert each.
pub fn joined(ranges: impl IntoIterator<Item = Range<u64>>) -> RangeSet<u64> {
    let mut runs = Vec::<Range<u64>>::new();
    for range in ranges.into_iter().filter(|range| !range.is_empty()) {
        match runs.last_mut() {
            Some(last) if (last.start..=last.end).contains(&range.start) => {
                last.end = last.end.max(range.end);
            }
            _ => runs.push(range),
        }
    }
    runs.into_iter().collect()
}

/// The parts of `set` that are not in `other`.
pub fn without(set: &RangeSet<u64>, other: &RangeSet<u64>) -> RangeSet<u64> {
    set.iter().flat_map(|range| other.gaps(range)).collect()
}

/// The whole pages that the range touches.
pub fn pages_around(range: &Range<u64>) -> Range<u64> {
    let page_size = procfs::page_size();
    range.start - range.start % page_size..range.end.next_multiple_of(page_size)
}

/// Has the reader hold `wanted`, along with those of the `following` ranges that are close behind.
pub fn read_ahead(
    reader: &mut WordReader,
    wanted: &Range<u64>,
    following: impl Iterator<Item = Range<u64>>,
) {
    /// To copy this much takes about as long as another read.
    const LONGEST_GAP: u64 = 16 << 10;
    if reader.holds(wanted) {
        return;
    }
    let mut all = pages_around(wanted);
    for next in following {
        if next.start > all.end + LONGEST_GAP || next.end > all.start + BYTES_PER_READ {
            break;
        }
        all.end = all.end.max(next.end);
    }
    reader.fetch(&all);
}
