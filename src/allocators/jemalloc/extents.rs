//! The records of extents, each checked against the radix tree and against itself.
//!
//! A record starts with a word of flags, the extent's address and its size. A slab's ends with a
//! bitmap.

use super::metadata::{Metadata, Version};
use super::tree::{Listing, Tree};
use crate::allocators::slabs::{ADDRESS_LIMIT, Slots, TRIES, joined, without};
use crate::image::WordReader;
use anyhow::{Result, ensure};
use rangemap::RangeSet;
use std::ops::Range;

const BITMAP_OFFSET: u64 = 64;
const SLAB_FLAG: u64 = 1 << 12;
/// The state of an extent that is not dirty, muzzy or retained, nor on its way to one of those.
const ACTIVE: u64 = 0;

/// A thread can be stopped halfway through a change, and one that is not stopped makes changes
/// between our reads. So some extents may fail the checks every time. The heap is refused only if
/// they are more than these, and more than those that pass.
const DOUBTS_ALWAYS_ALLOWED: usize = 64;

pub struct Extent {
    pub pages: Range<u64>,
    pub contents: Contents,
}

pub enum Contents {
    Unused,
    /// Those of a slab, or a single large one.
    Blocks {
        class: u64,
        slots: Slots,
    },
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

/// The extents in the order of their pages, and the pages of those that do not add up.
pub fn read(
    reader: &mut WordReader,
    tree: &Tree,
    metadata: &Metadata,
) -> Result<(Vec<Extent>, RangeSet<u64>)> {
    let sizes = tree.build.sizes();
    let mut extents = Vec::new();
    let mut doubtful = Vec::new();
    let mut unknown = RangeSet::new();
    let mut to_read = joined(std::iter::once(0..ADDRESS_LIMIT));
    for _ in 0..TRIES {
        doubtful.clear();
        for among in to_read {
            reader.forget();
            let mut listings = tree.listings(reader, &among)?;
            // In this order each page of records is read only once.
            listings.sort_unstable_by_key(|listing| listing.record);
            for listing in listings {
                let contents = match metadata.area_of(listing.record) {
                    Some(_) => contents_of(reader, tree, &sizes, &listing)?,
                    None => None,
                };
                let pages = listing.pages;
                match contents {
                    Some(contents) => extents.push(Extent { pages, contents }),
                    None => doubtful.push(pages),
                }
            }
        }
        to_read = doubtful.iter().cloned().collect();
        unknown.extend(doubtful.iter().cloned());
    }
    let doubts = doubtful.len();
    let listed = extents.len() + doubts;
    ensure!(
        !extents.is_empty() && doubts <= DOUBTS_ALWAYS_ALLOWED.max(extents.len()),
        "{doubts} of jemalloc's {listed} extents do not add up, or changed while they were read"
    );
    extents.sort_unstable_by_key(|extent| extent.pages.start);
    let known = joined(extents.iter().map(|extent| extent.pages.clone()));
    Ok((extents, without(&unknown, &known)))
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
        let block = Contents::Blocks {
            class: flags.class,
            slots: Slots::all_in_use(start, size, 1),
        };
        return Ok(is_of_class.then_some(block));
    }
    let count = bytes / size;
    if start != first_page || count == 0 || count > most_blocks(tree) {
        return Ok(None);
    }
    let free = reader.words(listing.record + BITMAP_OFFSET, count.div_ceil(64) as usize)?;
    let has_stray_bits = !count.is_multiple_of(64) && free[free.len() - 1] >> (count % 64) != 0;
    let slots = Slots::with_free(start, size, count, free);
    let adds_up = !has_stray_bits && slots.free_count() == flags.free_count;
    let class = flags.class;
    Ok(adds_up.then_some(Contents::Blocks { class, slots }))
}
