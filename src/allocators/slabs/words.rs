//! Goes through the words of an allocator's large and mostly empty tables.

use super::pages_around;
use crate::image::{Page, WordReader};
use anyhow::Result;
use std::ops::Range;

/// The kernel gives out no higher address unless it is asked to, even to a jemalloc that is built
/// for 57 bits.
pub const ADDRESS_LIMIT: u64 = 1 << 48;

/// Whether a block or a structure could be there.
pub fn is_address(word: u64) -> bool {
    (64 << 10..ADDRESS_LIMIT).contains(&word) && word.is_multiple_of(8)
}

/// A page in swap is wanted, so that the reader refuses it. To skip it would lose blocks without a
/// word.
pub fn has_entries(page: Page) -> bool {
    page.is_in_use()
}

/// Visits each word that is not zero, with its address. The pages that were never touched cost next
/// to nothing.
pub fn each_word(
    reader: &mut WordReader,
    range: &Range<u64>,
    is_wanted: impl Fn(Page) -> bool,
    mut visit: impl FnMut(u64, u64),
) -> Result<()> {
    for run in reader.page_map.runs(pages_around(range), is_wanted)? {
        let part = run.start.max(range.start)..run.end.min(range.end);
        each_word_of(reader, part, &mut visit)?;
    }
    Ok(())
}

pub(super) fn each_word_of(
    reader: &mut WordReader,
    range: Range<u64>,
    mut visit: impl FnMut(u64, u64),
) -> Result<()> {
    for address in range.step_by(8) {
        let word = reader.word(address)?;
        if word != 0 {
            visit(address, word);
        }
    }
    Ok(())
}

/// Addresses in a row whose entries in a page map lead to one record.
pub struct Run {
    pub record: u64,
    pub addresses: Range<u64>,
}

/// Adds the runs of a table that has a word for each `unit` of bytes from the address `first`.
pub fn add_runs(
    reader: &mut WordReader,
    table: &Range<u64>,
    first: u64,
    unit: u64,
    runs: &mut Vec<Run>,
) -> Result<()> {
    each_word(reader, table, has_entries, |at, record| {
        let start = first + (at - table.start) / 8 * unit;
        match runs.last_mut() {
            _ if !is_address(record) => {}
            Some(last) if last.record == record && last.addresses.end == start => {
                last.addresses.end += unit;
            }
            _ => runs.push(Run {
                record,
                addresses: start..start + unit,
            }),
        }
    })
}
