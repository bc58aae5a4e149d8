//! The records of extents, each checked against the radix tree and against itself.
//!
//! A record starts with a word of flags, the extent's address and its size. A slab's ends with a
//! bitmap.

use super::metadata::{Metadata, Version};
use super::tree::{Listing, Tree};
use crate::allocators::heap::Slab;
use crate::image::WordReader;
use anyhow::{Result, ensure};
use std::ops::Range;

const BITMAP_OFFSET: u64 = 64;
const SLAB_FLAG: u64 = 1 << 12;
/// The state of an extent that is not dirty, muzzy or retained, nor on its way to one of those.
const ACTIVE: u64 = 0;

// A thread can be stopped halfway through a change, and one that is not stopped makes changes
// between our reads. So a few extents may fail the checks. They are left out of the heap. More than
// a few are a reason to give up.
const DOUBTS_ALWAYS_ALLOWED: usize = 4;
const EXTENTS_PER_DOUBT: usize = 20;

pub struct Extent {
    pub pages: Range<u64>,
    pub contents: Contents,
}

pub enum Contents {
    Unused,
    Blocks(Blocks),
}

/// Blocks of one size that lie end to end: those of a slab, or a single large one.
pub struct Blocks {
    class: u64,
    start: u64,
    size: u64,
    count: u64,
    /// A bit for each block, set if it is free.
    free: Vec<u64>,
}

impl Blocks {
    fn free_count(&self) -> u64 {
        self.free
            .iter()
            .map(|bits| u64::from(bits.count_ones()))
            .sum()
    }

    /// Does nothing unless a block of this class starts at the address.
    pub fn mark_as_free(&mut self, address: u64, class: u64) {
        let Some(offset) = address.checked_sub(self.start) else {
            return;
        };
        let index = offset / self.size;
        if class == self.class && offset.is_multiple_of(self.size) && index < self.count {
            self.free[(index / 64) as usize] |= 1 << (index % 64);
        }
    }
}

impl Slab for Blocks {
    fn used_bytes(&self) -> u64 {
        (self.count - self.free_count()) * self.size
    }

    fn in_use(&self) -> impl Iterator<Item = Range<u64>> {
        let indexes = (0..self.count)
            .filter(|index| self.free[(index / 64) as usize] >> (index % 64) & 1 == 0);
        indexes.map(|index| self.start + index * self.size..self.start + (index + 1) * self.size)
    }
}

struct Flags {
    state: u64,
    class: u64,
    free_count: u64,
    is_slab: bool,
}

impl Flags {
    fn of(word: u64, tree: &Tree) -> Self {
        let (state, rest) = match tree.build.version {
            Version::Before5_3 => (word >> 16 & 3, word >> 18),
            Version::From5_3 => (word >> 17 & 7, word >> 20),
        };
        let free_count = (rest >> 8) % (2 * most_blocks(tree));
        Self {
            state,
            class: rest & 0xff,
            free_count,
            is_slab: word & SLAB_FLAG != 0,
        }
    }
}

/// In one slab: a page of the smallest size.
fn most_blocks(tree: &Tree) -> u64 {
    tree.page_size() / 8
}

/// In the order of their pages.
pub fn read(reader: &mut WordReader, tree: &Tree, metadata: &Metadata) -> Result<Vec<Extent>> {
    let mut listings = tree.listings(reader)?;
    let sizes = tree.build.sizes();
    // In this order each page of records is read only once.
    listings.sort_unstable_by_key(|listing| listing.record);
    let mut extents = Vec::with_capacity(listings.len());
    for listing in listings
        .iter()
        .filter(|listing| metadata.area_of(listing.record).is_some())
    {
        if let Some(contents) = contents_of(reader, tree, &sizes, listing)? {
            extents.push(Extent {
                pages: listing.pages.clone(),
                contents,
            });
        }
    }
    let listed = listings.len();
    let doubts = listings.len() - extents.len();
    ensure!(
        !extents.is_empty() && doubts <= DOUBTS_ALWAYS_ALLOWED + listed / EXTENTS_PER_DOUBT,
        "{doubts} of jemalloc's {listed} extents do not add up, or changed while they were read"
    );
    extents.sort_unstable_by_key(|extent| extent.pages.start);
    Ok(extents)
}

/// None if the record fails a check.
fn contents_of(
    reader: &mut WordReader,
    tree: &Tree,
    sizes: &[u64],
    listing: &Listing,
) -> Result<Option<Contents>> {
    let flags = Flags::of(reader.word(listing.record)?, tree);
    let start = reader.word(listing.record + 8)?;
    let size_word = reader.word(listing.record + 16)?;
    // A large block starts at a random place in its first page, and the low bits of the size are a
    // serial number.
    let first_page = start - start % tree.page_size();
    let bytes = size_word - size_word % tree.page_size();
    if first_page != listing.pages.start || bytes != listing.pages.end - listing.pages.start {
        return Ok(None);
    }
    // An extent is active with no class while it is being purged, or is about to be used.
    if flags.state != ACTIVE || flags.class == tree.build.classes {
        return Ok(Some(Contents::Unused));
    }
    let Some(&size) = sizes.get(flags.class as usize) else {
        return Ok(None);
    };
    if flags.class != listing.class || flags.is_slab != listing.is_slab {
        return Ok(None);
    }
    if !flags.is_slab {
        // An extent mostly has a page to spare, for the random start. From 5.3.1 a large block is
        // rounded up only to whole pages, and so its class is just the next size up.
        let is_exact = start == first_page && size == bytes;
        let size = if is_exact {
            size
        } else {
            size.min(bytes - tree.page_size())
        };
        let is_of_class = flags.class > 0 && size >= sizes[flags.class as usize - 1];
        let block = Blocks {
            class: flags.class,
            start,
            size,
            count: 1,
            free: vec![0],
        };
        return Ok(is_of_class.then_some(Contents::Blocks(block)));
    }
    let count = bytes / size;
    if start != first_page || count == 0 || count > most_blocks(tree) {
        return Ok(None);
    }
    let free = reader.words(listing.record + BITMAP_OFFSET, count.div_ceil(64) as usize)?;
    let has_stray_bits = !count.is_multiple_of(64) && free[free.len() - 1] >> (count % 64) != 0;
    let blocks = Blocks {
        class: flags.class,
        start,
        size,
        count,
        free,
    };
    Ok((!has_stray_bits && blocks.free_count() == flags.free_count)
        .then_some(Contents::Blocks(blocks)))
}
