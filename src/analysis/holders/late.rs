//! Pointers to blocks that were allocated after the heap was listed.
//!
//! Such a block can be the only way to all the others: the newest node of a growing list, or the
//! new array of a vector. So a word that could point to one gets a number at once, and what is
//! there is found out afterwards.

use super::table::BlockId;
use crate::image;
use indexmap::IndexSet;
use procfs::process::{MMapPath, MemoryMap};
use rangemap::RangeSet;
use std::ops::Range;

/// How far from its old memory a heap is expected to grow, in the seconds that a reading takes.
const REACH: u64 = 1 << 30;
/// Smaller words are mostly plain numbers.
const LOWEST: u64 = 1 << 22;

/// The default takes no word for such a pointer.
#[derive(Default)]
pub struct LatePointers {
    /// Where a heap is, or has room to grow. In order.
    places: Vec<Range<u64>>,
    /// By their number, less `first`.
    pub addresses: IndexSet<u64, foldhash::fast::RandomState>,
    first: usize,
    most: usize,
}

impl LatePointers {
    /// `listed` is the number of blocks.
    pub fn new(mappings: &[MemoryMap], heaps: &RangeSet<u64>, listed: usize) -> Self {
        let around = |it: &Range<u64>| it.start.saturating_sub(REACH).max(LOWEST)..it.end + REACH;
        let mut places: RangeSet<u64> = heaps.iter().map(around).collect();
        let is_taken = |it: &&MemoryMap| {
            it.pathname != MMapPath::Heap && (it.inode != 0 || image::field(it, "Rss") > 0)
        };
        for mapping in mappings.iter().filter(is_taken) {
            places.remove(image::range_of(mapping));
        }
        places.extend(heaps.iter().cloned());
        Self {
            places: places.into_iter().collect(),
            addresses: IndexSet::default(),
            first: listed,
            most: listed / 16 + (1 << 16),
        }
    }

    /// For a word that points to no listed block.
    #[inline(always)]
    pub fn number_of(&mut self, word: u64) -> Option<BlockId> {
        let is_address = word.is_multiple_of(8) && (LOWEST..1 << 48).contains(&word);
        if is_address { self.search(word) } else { None }
    }

    fn search(&mut self, word: u64) -> Option<BlockId> {
        let place = self
            .places
            .get(self.places.partition_point(|it| it.end <= word));
        place.filter(|it| it.start <= word)?;
        let index = match self.addresses.len() < self.most {
            true => self.addresses.insert_full(word).0,
            false => self.addresses.get_index_of(&word)?,
        };
        Some((self.first + index) as BlockId)
    }

    /// The first reading may have used up its share on stale pointers.
    pub fn make_room(&mut self) {
        self.most *= 2;
    }
}
