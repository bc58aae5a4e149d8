//! Goes through the words of jemalloc's large and mostly empty tables.

use crate::image::{Page, WordReader};
use anyhow::Result;
use std::ops::Range;

/// The kernel gives out no higher address unless it is asked to, even to a jemalloc that is built
/// for 57 bits.
pub const ADDRESS_LIMIT: u64 = 1 << 48;

/// Visits each word that is not zero, with its address. The pages that were never touched cost next
/// to nothing.
pub fn each_word(
    reader: &mut WordReader,
    range: &Range<u64>,
    is_wanted: impl Fn(Page) -> bool,
    mut visit: impl FnMut(u64, u64),
) -> Result<()> {
    let page_size = procfs::page_size();
    let pages = range.start - range.start % page_size..range.end.next_multiple_of(page_size);
    for run in reader.page_map.runs(pages, is_wanted)? {
        for address in (run.start.max(range.start)..run.end.min(range.end)).step_by(8) {
            let word = reader.word(address)?;
            if word != 0 {
                visit(address, word);
            }
        }
    }
    Ok(())
}
