//! The table of two levels that leads from a page to the record of its span.
//!
//! The root is static. A leaf has entries for the first and last pages of every span, and for all
//! the pages of a span of small blocks. No entry is ever cleared, so the others may be stale.

use super::classes::Classes;
use crate::allocators::slabs::{Run, add_runs, each_word, has_entries, is_address, statics};
use crate::image::WordReader;
use anyhow::Result;
use rangemap::RangeSet;
use std::ops::Range;

const ADDRESS_BITS: u32 = 48;
/// tcmalloc's page is 8 KiB, unless it is built with another.
const PAGE_BITS: [u32; 7] = [13, 12, 14, 15, 16, 17, 18];
/// Any span will do to find the root by, unless it is freed just then.
const SPANS_TO_TRY: usize = 8;

pub struct PageMap {
    pub page_bits: u32,
    pub root: Range<u64>,
}

fn leaf_bits(page_bits: u32) -> u32 {
    (ADDRESS_BITS - page_bits).div_ceil(2)
}

impl PageMap {
    /// Nothing marks the root. But a leaf is known by its entry for a span from the central lists,
    /// and that span's address tells how far into the root the pointer to the leaf must be.
    pub fn find(
        reader: &mut WordReader,
        data: &Range<u64>,
        anonymous: &RangeSet<u64>,
        classes: &Classes,
    ) -> Option<Self> {
        let mut pointers = statics::pointers(reader, data, |to| {
            anonymous.contains(&to) && !data.contains(&to)
        });
        pointers.retain(|pointer| !classes.central_lists.contains(&pointer.at));
        let mut spans = classes.some_spans(reader);
        spans.retain(|&record| is_address(record));
        for record in spans.into_iter().take(SPANS_TO_TRY) {
            let Ok(page) = reader.word(record) else {
                continue;
            };
            let is_mapped = |&bits: &u32| {
                page < 1 << (ADDRESS_BITS - bits) && anonymous.contains(&(page << bits))
            };
            for page_bits in PAGE_BITS.into_iter().filter(is_mapped) {
                let leaf_bits = leaf_bits(page_bits);
                let root_bytes = 8 << (ADDRESS_BITS - page_bits - leaf_bits);
                for pointer in &pointers {
                    let root = pointer.at.saturating_sub(8 * (page >> leaf_bits));
                    let entry = pointer.to + 8 * (page % (1 << leaf_bits));
                    if data.start <= root
                        && root + root_bytes <= data.end
                        && reader.word(entry).is_ok_and(|entry| entry == record)
                    {
                        let root = root..root + root_bytes;
                        return Some(Self { page_bits, root });
                    }
                }
            }
        }
        None
    }

    /// All its entries, and the memory of its leaves.
    pub fn runs(&self, reader: &mut WordReader) -> Result<(Vec<Run>, RangeSet<u64>)> {
        let leaf_bits = leaf_bits(self.page_bits);
        let mut pointers = Vec::new();
        each_word(reader, &self.root, has_entries, |at, leaf| {
            pointers.push(((at - self.root.start) / 8, leaf));
        })?;
        let mut runs = Vec::new();
        let mut leaves = RangeSet::new();
        for (index, start) in pointers.into_iter().filter(|it| is_address(it.1)) {
            let leaf = start..start + (8 << leaf_bits);
            if !leaves.overlaps(&leaf) {
                let first = index << leaf_bits << self.page_bits;
                add_runs(reader, &leaf, first, 1 << self.page_bits, &mut runs)?;
                leaves.insert(leaf);
            }
        }
        Ok((runs, leaves))
    }

    /// Where the entry for an address leads now.
    pub fn record_at(&self, reader: &mut WordReader, address: u64) -> Option<u64> {
        let leaf_bits = leaf_bits(self.page_bits);
        let page = address >> self.page_bits;
        reader.forget();
        let mut follow = |place| reader.word(place).ok().filter(|&to| is_address(to));
        let leaf = follow(self.root.start + 8 * (page >> leaf_bits))?;
        follow(leaf + 8 * (page % (1 << leaf_bits)))
    }
}
