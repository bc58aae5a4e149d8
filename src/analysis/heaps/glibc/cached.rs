//! The free chunks that are marked as in use: those in the fast bins, and those in the threads' caches.

use super::links::LinkList;
use super::{Arena, Chunk, HEADER, SMALLEST_CHUNK, TOP_BEFORE_BINS};
use crate::target::WordReader;
use anyhow::{Context, Result, ensure};
use rangemap::RangeSet;

const FAST_BINS: u64 = 10;
const CACHE_BINS: u64 = 64;
/// For each version of a thread's cache: the size of its chunk, and where its lists begin in the block.
const CACHES: [(u64, u64); 3] = [(0x250, 64), (0x290, 128), (0x300, 152)];
const LONGEST_CACHED_LIST: usize = 1 << 16;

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

/// Gathers what it needs during the walk. A fast bin can hold millions of chunks, and to read each where its link
/// leads would take far longer than the walk itself.
pub struct Finder {
    heaps: RangeSet<u64>,
    /// The first chunk of each fast bin that has one.
    fast_bins: Vec<Cached>,
    /// A bit for each size that has such a bin.
    fast_sizes: u32,
    is_scrambled: bool,
    /// The chunks that could be in a fast bin, each with the one that it would lead to.
    links: LinkList,
    /// The places of the lists in each block that could be a thread's cache.
    caches: Vec<u64>,
}

impl Finder {
    pub fn new(reader: &mut WordReader, arenas: &[Arena], heaps: &RangeSet<u64>) -> Result<Self> {
        let (links, caches) = Default::default();
        let mut finder =
            Self { heaps: heaps.clone(), fast_bins: Vec::new(), fast_sizes: 0, is_scrambled: false, links, caches };
        for arena in arenas {
            // The newest versions have no fast bins.
            let bins = arena.bins - TOP_BEFORE_BINS - 8 * FAST_BINS;
            for index in (0..FAST_BINS).filter(|_| bins > arena.address) {
                let first = reader.word(bins + 8 * index)?;
                if first != 0 {
                    ensure!(is_link(first, heaps), "a fast bin leads out of the heap");
                    finder.is_scrambled |= !is_link(reader.word(first + HEADER)?, heaps);
                    finder.fast_bins.push((first, size_of_bin(index)));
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
            let next = if self.is_scrambled { unscrambled(chunk.first_word, chunk.address) } else { chunk.first_word };
            // This only keeps the list short, so it does without the search of the heaps that `is_link` makes.
            if next.is_multiple_of(HEADER) && next >> 48 == 0 {
                self.links.add(chunk.address, next);
            }
        } else if let Some((_, lists)) = CACHES.iter().find(|(size, _)| *size == chunk.size) {
            self.caches.push(chunk.address + HEADER + lists);
        }
    }

    /// A thread's cache is a block like any other, and is known by the fact that all its lists hold together.
    /// This reads the process, so call it during the pause.
    pub fn in_caches(&self, reader: &mut WordReader) -> Vec<Cached> {
        let mut found: Vec<_> =
            self.caches.iter().filter_map(|&lists| self.cache_at(reader, lists)).flatten().collect();
        found.sort_unstable();
        found.dedup();
        found
    }

    fn cache_at(&self, reader: &mut WordReader, lists: u64) -> Option<Vec<Cached>> {
        let firsts = reader.words(lists, CACHE_BINS as usize).ok()?;
        if !firsts.iter().all(|&first| is_link(first, &self.heaps)) {
            return None;
        }
        let (mut found, mut cache_key) = (Vec::new(), None);
        for (mut block, size) in firsts.into_iter().zip((0..).map(size_of_bin)) {
            while block != 0 {
                // A cached block has its link, and then a key that is the same in all of them.
                let [stated_size, link, key] = reader.words(block - 8, 3).ok()?[..] else { return None };
                let is_whole = stated_size & !7 == size && key != 0 && *cache_key.get_or_insert(key) == key;
                if !is_whole || found.len() == LONGEST_CACHED_LIST {
                    return None;
                }
                found.push((block - HEADER, size));
                block = [unscrambled(link, block - HEADER), link].into_iter().find(|&it| is_link(it, &self.heaps))?;
            }
        }
        Some(found)
    }

    /// This is slow, and reads nothing, so the process may run.
    pub fn in_fast_bins(self) -> Result<Vec<Cached>> {
        let mut links = self.links.into_table();
        let mut found = Vec::new();
        for (mut chunk, size) in self.fast_bins {
            while chunk != 0 {
                found.push((chunk, size));
                chunk = links.take(chunk).context("a fast bin leads to no free chunk")?;
            }
        }
        Ok(found)
    }
}
