//! The static data of the program and its libraries, where the search for an allocator starts.

use super::words::{ADDRESS_LIMIT, each_word_of, is_address};
use crate::image::{self, Page, WordReader};
use procfs::process::{MMPermissions, MMapPath, MemoryMap};
use rangemap::RangeSet;
use std::ops::Range;

/// The root of jemalloc's or tcmalloc's page map is static, and is at least this large. Few other
/// libraries have as much.
const PAGE_MAP_ROOT: u64 = 256 << 10;
/// The kernel joins the zeroed part of the data to any like mapping that follows, which may be
/// vast.
const LARGEST_DATA: u64 = 1 << 30;
/// How much is searched at each end of what has been written. A library's variables come before
/// any mapping that is joined to them, and those of an allocator that is linked in come after the
/// program's own arrays.
const BYTES_AT_EACH_END: u64 = 16 << 20;
/// Far more than an allocator has of any kind. It limits the work that a table of other values can
/// cause.
const MOST_FOUND: usize = 1 << 16;

/// A word of the data, and its value.
pub struct Pointer {
    pub at: u64,
    pub to: u64,
}

fn is_anonymous(mapping: &MemoryMap) -> bool {
    mapping.inode == 0
        && mapping.perms.contains(MMPermissions::PRIVATE)
        && mapping.address.1 <= ADDRESS_LIMIT
}

pub fn is_writable(mapping: &MemoryMap) -> bool {
    mapping
        .perms
        .contains(MMPermissions::WRITE | MMPermissions::PRIVATE)
}

/// Where a heap can be.
pub fn anonymous(mappings: &[MemoryMap]) -> RangeSet<u64> {
    mappings
        .iter()
        .filter(|mapping| is_anonymous(mapping))
        .map(image::range_of)
        .collect()
}

/// The data of each file: a writable part of the file, and the zeroed part if there is one.
pub fn of_each_file(mappings: &[MemoryMap]) -> Vec<Range<u64>> {
    let mut found = Vec::new();
    for (index, file) in mappings.iter().enumerate() {
        if !matches!(file.pathname, MMapPath::Path(_)) || !is_writable(file) {
            continue;
        }
        let (start, end) = file.address;
        let zeroed = mappings
            .get(index + 1)
            .filter(|next| next.address.0 == end && is_anonymous(next) && is_writable(next))
            .map_or(0, |next| next.address.1 - end);
        found.push(start.max(end.saturating_sub(LARGEST_DATA))..end + zeroed.min(LARGEST_DATA));
    }
    found
}

/// The data of each file that has enough of it to hold the root of a page map.
pub fn large_enough(mappings: &[MemoryMap]) -> Vec<Range<u64>> {
    let mut all = of_each_file(mappings);
    all.retain(|data| data.end - data.start >= PAGE_MAP_ROOT);
    all
}

/// Visits each word that is not zero, with its address. What cannot be read is passed over, because
/// it is not known to be an allocator's.
pub fn each_written(reader: &mut WordReader, data: &Range<u64>, mut visit: impl FnMut(u64, u64)) {
    let is_readable = |page: Page| page.is_present() || (reader.reads_swap && page.is_swapped());
    let is_written = |page: Page| is_readable(page) && !page.is_of_file();
    let runs = reader.page_map.runs(data.clone(), is_written);
    for run in ends_of(&runs.unwrap_or_default(), BYTES_AT_EACH_END) {
        _ = each_word_of(reader, run, &mut visit);
    }
}

/// The first and the last `bytes` of the runs.
fn ends_of(runs: &[Range<u64>], bytes: u64) -> RangeSet<u64> {
    let total: u64 = runs.iter().map(|run| run.end - run.start).sum();
    let mut ends = RangeSet::new();
    let mut before = 0;
    for run in runs {
        let length = run.end - run.start;
        let head = bytes.saturating_sub(before).min(length);
        let tail = bytes.saturating_sub(total - before - length).min(length);
        let parts = [run.start..run.start + head, run.end - tail..run.end];
        ends.extend(parts.into_iter().filter(|part| !part.is_empty()));
        before += length;
    }
    ends
}

/// The words that are wanted, given their address and their value.
pub fn words(
    reader: &mut WordReader,
    data: &Range<u64>,
    is_wanted: impl Fn(u64, u64) -> bool,
) -> Vec<Pointer> {
    let mut found = Vec::new();
    each_written(reader, data, |at, to| {
        if found.len() < MOST_FOUND && is_wanted(at, to) {
            found.push(Pointer { at, to });
        }
    });
    found
}

/// The words that could point to a structure, and whose values are wanted.
pub fn pointers(
    reader: &mut WordReader,
    data: &Range<u64>,
    is_wanted: impl Fn(u64) -> bool,
) -> Vec<Pointer> {
    words(reader, data, |_, to| is_address(to) && is_wanted(to))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_middle_of_large_data_is_left_out() {
        let ends = |bytes| Vec::from_iter(super::ends_of(&[0..10, 20..50, 60..70], bytes));
        assert_eq!(ends(15), [0..10, 20..25, 45..50, 60..70]);
        assert_eq!(ends(25), [0..10, 20..50, 60..70]);
    }
}
