//! The free chunks that are marked as in use: those in the fast bins, and those in the threads'
//! caches.

use super::arena::{Arena, FAST_BINS, FLAGS, HEADER, SMALLEST_CHUNK, TOP_BEFORE_BINS};
use super::chunks::Chunk;
use super::links::{LinkList, LinkTable};
use crate::image::WordReader;
use anyhow::Result;
use rangemap::RangeSet;

/// A thread's cache has a list for each of this many small sizes.
const SMALL_LISTS: u64 = 64;
/// From 2.42 it also has lists of large chunks, one for each power of two.
const LARGE_LISTS: u64 = 12;
const LONGEST_CACHED_LIST: usize = 1 << 16;

/// A thread's cache is a counter for each list, and then the first block of each.
#[derive(Clone, Copy, PartialEq)]
enum Cache {
    /// Its counters are bytes, and in 2.28 its blocks may have no key.
    Before2_30,
    Before2_42,
    From2_42,
}

impl Cache {
    /// Any chunk can be 16 bytes larger than it need be, and 2.43 may ask for 16 more than it
    /// needs.
    fn in_chunk_of(size: u64) -> Option<Self> {
        match size {
            0x250 | 0x260 => Some(Self::Before2_30),
            0x290 | 0x2a0 => Some(Self::Before2_42),
            0x300 | 0x310 | 0x320 => Some(Self::From2_42),
            _ => None,
        }
    }

    fn lists(self) -> u64 {
        if self == Self::From2_42 {
            SMALL_LISTS + LARGE_LISTS
        } else {
            SMALL_LISTS
        }
    }

    fn counter_bytes(self) -> u64 {
        if self == Self::Before2_30 {
            self.lists()
        } else {
            2 * self.lists()
        }
    }
}

/// The list of a thread's cache that takes chunks of this size.
fn list_for(size: u64) -> Option<u64> {
    let largest_small = size_of_bin(SMALL_LISTS - 1);
    if size <= largest_small {
        return Some(size.checked_sub(SMALLEST_CHUNK)? / HEADER);
    }
    Some(SMALL_LISTS + u64::from(size.ilog2() - largest_small.ilog2()))
}

/// A cached chunk's address and size.
pub type Cached = (u64, u64);

fn size_of_bin(index: u64) -> u64 {
    SMALLEST_CHUNK + HEADER * index
}

/// From 2.32, a link in these lists is scrambled with its own address.
fn unscrambled(link: u64, chunk: u64) -> u64 {
    link ^ (chunk + HEADER) >> 12
}

fn is_link(link: u64, heaps: &RangeSet<u64>) -> bool {
    link == 0 || (link.is_multiple_of(HEADER) && heaps.contains(&link))
}

/// Gathers what it needs during the walk. A fast bin can hold millions of chunks, and to read each
/// where its link leads would take far longer than the walk itself.
pub struct Finder {
    heaps: RangeSet<u64>,
    /// The first chunk of each fast bin that has one.
    fast_bins: Vec<u64>,
    /// A bit for each size that has such a bin.
    fast_sizes: u32,
    is_scrambled: bool,
    /// The chunks that could be in a fast bin, each with the one that it would lead to.
    links: LinkList,
    /// The blocks that could be a thread's cache.
    caches: Vec<(u64, Cache)>,
}

impl Finder {
    pub fn new(reader: &mut WordReader, arenas: &[Arena], heaps: &RangeSet<u64>) -> Result<Self> {
        let mut finder = Self {
            heaps: heaps.clone(),
            fast_bins: Vec::new(),
            fast_sizes: 0,
            is_scrambled: false,
            links: Default::default(),
            caches: Default::default(),
        };
        for arena in arenas.iter().filter(|arena| arena.has_fast_bins()) {
            let bins = arena.bins - TOP_BEFORE_BINS - 8 * FAST_BINS;
            for index in 0..FAST_BINS {
                let first = reader.word(bins + 8 * index)?;
                if first != 0 && is_link(first, heaps) {
                    let link = reader.word(first + HEADER)?;
                    finder.is_scrambled |=
                        !is_link(link, heaps) && is_link(unscrambled(link, first), heaps);
                    finder.fast_bins.push(first);
                    finder.fast_sizes |= 1 << index;
                }
            }
        }
        Ok(finder)
    }

    #[inline(always)]
    pub fn note(&mut self, chunk: Chunk) {
        let index = (chunk.size / HEADER).wrapping_sub(2);
        if index < FAST_BINS && self.fast_sizes >> index & 1 == 1 {
            let next = if self.is_scrambled {
                unscrambled(chunk.first_word, chunk.address)
            } else {
                chunk.first_word
            };
            // This only keeps the list short, so it does without the search of the heaps that
            // `is_link` makes.
            if next.is_multiple_of(HEADER) && next >> 48 == 0 {
                self.links.add(chunk.address, next | index);
            }
        } else if let Some(cache) = Cache::in_chunk_of(chunk.size) {
            self.caches.push((chunk.address + HEADER, cache));
        }
    }

    /// A thread's cache is a block like any other, and is known by the fact that all its lists hold
    /// together.
    pub fn in_caches(&self, reader: &mut WordReader) -> Vec<Cached> {
        let mut found: Vec<_> = self
            .caches
            .iter()
            .filter_map(|&(block, cache)| self.cache_at(reader, block, cache))
            .flatten()
            .collect();
        found.sort_unstable();
        found.dedup();
        found
    }

    fn cache_at(&self, reader: &mut WordReader, address: u64, cache: Cache) -> Option<Vec<Cached>> {
        let firsts = reader
            .words(address + cache.counter_bytes(), cache.lists() as usize)
            .ok()?;
        if !firsts.iter().all(|&first| is_link(first, &self.heaps)) {
            return None;
        }
        let mut found = Vec::new();
        let mut cache_key = None;
        for (list, mut block) in (0..).zip(firsts) {
            let before = found.len();
            while block != 0 {
                // A cached block has its link, and then a key that is the same in all of them.
                let [stated_size, link, key] = reader.words(block - 8, 3).ok()?[..] else {
                    return None;
                };
                let size = stated_size & !FLAGS;
                let has_key = cache == Cache::Before2_30
                    || (key != 0 && *cache_key.get_or_insert(key) == key);
                if list_for(size) != Some(list)
                    || !has_key
                    || found.len() - before == LONGEST_CACHED_LIST
                {
                    return None;
                }
                found.push((block - HEADER, size));
                block = [unscrambled(link, block - HEADER), link]
                    .into_iter()
                    .find(|&it| is_link(it, &self.heaps))?;
            }
            // With no key to go by, the counter has to agree.
            if cache == Cache::Before2_30 {
                let counters = reader.word(address + list / 8 * 8).ok()?.to_ne_bytes();
                if counters[list as usize % 8] != (found.len() - before) as u8 {
                    return None;
                }
            }
        }
        Some(found)
    }

    pub fn in_fast_bins(self) -> Vec<Cached> {
        let mut links = self.links.into_table();
        let mut found = Vec::new();
        let mut is_torn = false;
        for first in self.fast_bins {
            is_torn |= !take_list(&mut links, first, &mut found);
        }
        // The first chunks of a bin have been handed out since, and the rest is still there. Only
        // the allocator has pointers to the starts of chunks.
        if is_torn {
            for chunk in links.linked() {
                take_list(&mut links, chunk, &mut found);
            }
        }
        found
    }
}

/// Returns whether it came to the end of the list. A link has the number of its bin in its low bits.
fn take_list(links: &mut LinkTable, mut chunk: u64, found: &mut Vec<Cached>) -> bool {
    while let Some(link) = links.take(chunk) {
        found.push((chunk, size_of_bin(link % HEADER)));
        chunk = link - link % HEADER;
    }
    chunk == 0
}
