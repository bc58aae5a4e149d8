//! Where every block in use is, at eight bytes a block.

use foldhash::HashMap;
use std::ops::Range;

const SIZE_BITS: u32 = 17;
const FRAMING_BITS: u32 = 2;
/// In words. It stands for any larger size too.
const LARGE: u64 = (1 << SIZE_BITS) - 1;
/// No allocator asks the kernel for addresses beyond this.
const ADDRESS_LIMIT: u64 = 1 << 48;

/// What an allocator puts around a block.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Framing {
    Bare,
    /// Two words come before the block, and the block may use the first word of the next such pair.
    Chunk,
    /// Two words come before the block, and nothing after.
    LoneChunk,
}

impl Framing {
    pub fn header(self) -> u64 {
        match self {
            Self::Bare => 0,
            Self::Chunk | Self::LoneChunk => 16,
        }
    }

    pub fn overhang(self) -> u64 {
        if self == Self::Chunk { 8 } else { 0 }
    }
}

/// From the top: the address in words, the framing, and the size in words. So they sort by address.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Entry(u64);

impl Entry {
    #[inline]
    fn start(self) -> u64 {
        self.0 >> (SIZE_BITS + FRAMING_BITS) << 3
    }

    #[inline]
    fn framing(self) -> Framing {
        match self.0 >> SIZE_BITS & 3 {
            0 => Framing::Bare,
            1 => Framing::Chunk,
            _ => Framing::LoneChunk,
        }
    }
}

/// One that is in use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Place {
    /// As the allocator returned it.
    pub start: u64,
    /// Without the overhang.
    pub end: u64,
    pub framing: Framing,
}

impl Place {
    /// With its header. No two overlap.
    #[inline]
    pub fn extent(self) -> Range<u64> {
        self.start - self.framing.header()..self.end
    }

    /// What the program may use.
    #[inline]
    pub fn usable(self) -> Range<u64> {
        self.start..self.end + self.framing.overhang()
    }

    #[inline]
    pub fn size(self) -> u64 {
        self.usable().end - self.start
    }
}

/// Blocks are added in any order, and can be looked up once they have been sorted.
#[derive(Default)]
pub struct BlockList {
    entries: Vec<Entry>,
    /// The sizes that do not fit into an entry, by address.
    large: HashMap<u64, u64>,
    removed: Vec<u64>,
    /// How many more it may take. It takes none by default.
    room: usize,
    is_cut_short: bool,
}

impl BlockList {
    pub fn with_room_for(blocks: usize) -> Self {
        Self {
            room: blocks,
            ..Self::default()
        }
    }

    #[inline]
    pub fn add(
        &mut self,
        Place {
            start,
            end,
            framing,
        }: Place,
    ) {
        if self.room == 0 {
            self.is_cut_short = true;
            return;
        }
        if start < framing.header() || end < start || end >= ADDRESS_LIMIT {
            return;
        }
        self.room -= 1;
        let words = end / 8 - start / 8;
        if words >= LARGE {
            self.large.insert(start / 8 * 8, 8 * words);
        }
        let address_and_framing = (start / 8) << FRAMING_BITS | framing as u64;
        self.entries
            .push(Entry(address_and_framing << SIZE_BITS | words.min(LARGE)));
    }

    /// It takes effect when the list is sorted.
    pub fn remove(&mut self, start: u64) {
        self.removed.push(start);
    }

    pub fn append(&mut self, mut other: Self) {
        if other.entries.len() > self.entries.len() {
            std::mem::swap(&mut self.entries, &mut other.entries);
        }
        self.entries.append(&mut other.entries);
        self.removed.append(&mut other.removed);
        self.large.extend(other.large);
        self.is_cut_short |= other.is_cut_short;
    }

    /// Whether it has had no room for some.
    pub fn is_cut_short(&self) -> bool {
        self.is_cut_short
    }

    /// A heap that changes while it is read can list one place twice. Only the first is kept.
    pub fn sort(&mut self) {
        // They come in a few long runs, which this kind of sort only has to merge.
        self.entries.sort();
        let mut removed = std::mem::take(&mut self.removed);
        removed.sort_unstable();
        let mut removed = removed.into_iter().peekable();
        let mut entries = std::mem::take(&mut self.entries);
        let mut end = 0;
        entries.retain(|&entry| {
            let place = self.place_of(entry);
            while removed.next_if(|&start| start < place.start).is_some() {}
            let is_kept = place.extent().start >= end && removed.peek() != Some(&place.start);
            if is_kept {
                end = place.end;
            }
            is_kept
        });
        entries.shrink_to_fit();
        self.entries = entries;
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline]
    pub fn start(&self, index: usize) -> u64 {
        self.entries[index].start()
    }

    #[inline]
    pub fn get(&self, index: usize) -> Place {
        self.place_of(self.entries[index])
    }

    pub fn iter(&self) -> impl Iterator<Item = Place> {
        self.entries.iter().map(|&entry| self.place_of(entry))
    }

    /// The first of these blocks that starts after the address.
    #[inline]
    pub fn first_after(&self, among: Range<usize>, address: u64) -> usize {
        among.start + self.entries[among].partition_point(|entry| entry.start() <= address)
    }

    #[inline]
    fn place_of(&self, entry: Entry) -> Place {
        let start = entry.start();
        let size = match entry.0 & LARGE {
            LARGE => self.large[&start],
            words => 8 * words,
        };
        Place {
            start,
            end: start + size,
            framing: entry.framing(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bare(range: Range<u64>) -> Place {
        Place {
            start: range.start,
            end: range.end,
            framing: Framing::Bare,
        }
    }

    #[test]
    fn sorting_drops_what_was_removed_and_what_overlaps() {
        let huge = Place {
            framing: Framing::Chunk,
            ..bare(0x7f00_0000_0010..0x7f09_0000_0000)
        };
        let mut list = BlockList::with_room_for(5);
        list.add(huge);
        for range in [96..128, 32..64, 40..48, 64..96] {
            list.add(bare(range));
        }
        list.remove(64);
        list.sort();
        let places: Vec<_> = list.iter().collect();
        assert_eq!(places, [bare(32..64), bare(96..128), huge]);
        assert!(!list.is_cut_short());
        list.add(bare(8..16));
        assert!(list.is_cut_short());
    }
}
