//! The radix tree that leads from a page to the record of its extent.
//!
//! It has two levels. The root is static, the leaves are in the metadata, and each takes half the bits of a page's
//! number. A leaf has entries for the first and last pages of every extent, and for all the pages of a slab.

use super::metadata::{Build, CACHE_LINE, Metadata};
use super::{ADDRESS_LIMIT, each_word, statics};
use crate::target::{Page, WordReader};
use anyhow::{Result, ensure};
use std::collections::BTreeSet;
use std::ops::Range;

/// jemalloc's page is fixed when it is built, and may be larger than the kernel's.
const PAGE_SIZES: [u64; 3] = [4 << 10, 16 << 10, 64 << 10];
/// The first entry of a leaf may be for the end of an extent, and others may be changing.
const ENTRIES_TO_TRY: usize = 8;
/// jemalloc has about ten static pointers to tables that are no leaves.
const MOST_TABLES_TO_TRY: usize = 256;

pub struct Tree {
    pub build: Build,
    pub page_size: u64,
    /// The first address that each leaf covers, and where that leaf is. In order.
    leaves: Vec<(u64, u64)>,
}

/// What the tree says of one extent.
pub struct Listing {
    pub record: u64,
    pub pages: Range<u64>,
    pub class: u64,
    pub is_slab: bool,
}

/// The number of entries in the root, and in a leaf.
fn width(page_size: u64) -> u64 {
    (ADDRESS_LIMIT / page_size).isqrt()
}

/// An entry has the size class above the record's address, and flags below it.
fn record_of(entry: u64) -> u64 {
    entry % ADDRESS_LIMIT / CACHE_LINE * CACHE_LINE
}

/// A page in swap is wanted, so that the reader refuses it. To skip it would lose extents without a word.
fn has_entries(page: Page) -> bool {
    page.is_present() || page.is_swapped()
}

fn has_room_for_leaf(metadata: &Metadata, address: u64, page_size: u64) -> bool {
    let fits = |filled_to| address + 8 * width(page_size) <= filled_to;
    address.is_multiple_of(CACHE_LINE) && metadata.area_of(address).is_some_and(|area| fits(area.filled_to))
}

impl Tree {
    /// Nothing marks the root. But a leaf's extents tell which addresses it covers, and so how far into the root the
    /// pointer to that leaf must be.
    pub fn find(reader: &mut WordReader, data: &Range<u64>, metadata: &Metadata) -> Result<Option<Self>> {
        for page_size in PAGE_SIZES.into_iter().filter(|&size| size >= procfs::page_size()) {
            let pointers = statics::pointers(reader, data, |to| has_room_for_leaf(metadata, to, page_size))?;
            for pointer in pointers.iter().take(MOST_TABLES_TO_TRY) {
                let Some(build) = metadata.area_of(pointer.to).and_then(|area| area.build) else { continue };
                let Some(index) = index_in_root(reader, metadata, pointer.to, page_size)? else { continue };
                let Some(start) = pointer.at.checked_sub(8 * index) else { continue };
                let root = start..start + 8 * width(page_size);
                if data.start <= root.start
                    && root.end <= data.end
                    && let Some(leaves) = leaves_of(reader, metadata, &root, page_size)?
                {
                    return Ok(Some(Self { build, page_size, leaves }));
                }
            }
        }
        Ok(None)
    }

    /// In the order of their pages, which cannot overlap. Entries in a row that lead to one record are one extent.
    pub fn listings(&self, reader: &mut WordReader) -> Result<Vec<Listing>> {
        let mut listings = Vec::<Listing>::new();
        for &(first_page, leaf) in &self.leaves {
            each_word(reader, &(leaf..leaf + 8 * width(self.page_size)), has_entries, |at, entry| {
                let (record, page) = (record_of(entry), first_page + (at - leaf) / 8 * self.page_size);
                let (pages, class, is_slab) = (page..page + self.page_size, entry / ADDRESS_LIMIT, entry & 1 == 1);
                match listings.last_mut() {
                    _ if record == 0 => {}
                    Some(last) if last.record == record => last.pages.end = pages.end,
                    _ => listings.push(Listing { record, pages, class, is_slab }),
                }
            })?;
        }
        ensure!(!listings.is_empty(), "jemalloc's map of its pages is empty");
        Ok(listings)
    }
}

/// Which leaf this is, if it is one: an entry's place in it then matches the address in that entry's record.
fn index_in_root(reader: &mut WordReader, metadata: &Metadata, leaf: u64, page_size: u64) -> Result<Option<u64>> {
    let (width, mut entries) = (width(page_size), Vec::new());
    each_word(reader, &(leaf..leaf + 8 * width), has_entries, |at, entry| {
        if entries.len() < ENTRIES_TO_TRY && metadata.area_of(record_of(entry)).is_some() {
            entries.push(((at - leaf) / 8, record_of(entry)));
        }
    })?;
    for (place, record) in entries {
        let page_number = reader.word(record + 8)? / page_size;
        if page_number % width == place && page_number / width < width {
            return Ok(Some(page_number / width));
        }
    }
    Ok(None)
}

/// None, unless every word of the root is zero or could point to a leaf of its own.
fn leaves_of(
    reader: &mut WordReader,
    metadata: &Metadata,
    root: &Range<u64>,
    page_size: u64,
) -> Result<Option<Vec<(u64, u64)>>> {
    let (width, mut leaves) = (width(page_size), Vec::new());
    each_word(reader, root, has_entries, |at, leaf| leaves.push(((at - root.start) / 8 * width * page_size, leaf)))?;
    // A new leaf may lie past where its area was filled to a moment ago, so only its start is checked.
    let mut seen = BTreeSet::new();
    let is_root = leaves.iter().all(|&(_, leaf)| {
        leaf.is_multiple_of(CACHE_LINE) && metadata.area_of(leaf).is_some() && seen.insert(leaf / (8 * width))
    });
    Ok(is_root.then_some(leaves))
}
