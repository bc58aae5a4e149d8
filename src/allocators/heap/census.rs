//! Adds up what a heap reader lists: how much is resident, what is in use and what is free, and
//! which blocks are alike.
//!
//! This is a type and not a trait, because a GiB can hold tens of millions of blocks.

use super::blocks::{BlockList, Framing, Place};
use super::resident::{Amount, Resident};
use crate::image::{self, PageMap};
use crate::model::Totals;
use anyhow::Result;
use foldhash::HashMap;
use procfs::process::{MMapPath, MemoryMap};
use rangemap::RangeSet;
use std::ops::Range;

/// Blocks can start with any number of different pointers to constants. Beyond this many, those are
/// not told apart.
const MOST_KINDS: usize = 1 << 18;
const RECENT_KINDS: usize = 64;

/// Blocks that are alike.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Kind {
    /// What the program may use of each.
    pub size: u64,
    /// The first word, if that is aligned and points into a file, as a pointer to a C++ vtable
    /// does.
    pub first_word: Option<u64>,
    /// The least that can have been asked for.
    pub smallest_request: u64,
}

/// One that is in use.
pub struct Block {
    /// With its header.
    pub extent: Range<u64>,
    pub framing: Framing,
    /// What the program may use.
    pub size: u64,
    pub smallest_request: u64,
}

/// Blocks of one size with no headers, which are counted together without a look at any of them.
pub trait Slab {
    fn used_bytes(&self) -> u64;

    /// Each starts at the address that the allocator returned.
    fn in_use(&self) -> impl Iterator<Item = Range<u64>>;
}

/// How the resident bytes of a heap are used. All that is not free or bookkeeping is in blocks that
/// the program has.
#[derive(Default)]
pub struct Split {
    /// The addresses that are the allocator's, in whole pages.
    pub memory: RangeSet<u64>,
    pub free: Amount,
    /// The allocator's tables, where it keeps those apart from the blocks.
    pub bookkeeping: Amount,
    /// The part of `free` that is whole pages, which the allocator could give back to the kernel.
    pub returnable: u64,
    /// Whether the allocator may give those back with `MADV_FREE`, which leaves them resident.
    pub frees_lazily: bool,
}

pub struct Census {
    pub split: Split,
    pub arenas: Option<usize>,
    /// The part of `split.free` that is not in the main arena.
    pub free_in_other_arenas: u64,
    /// The allocator's own structures outside `split.memory`, such as in its static data or in
    /// threads' storage. What they point to is not held by the program.
    pub structures: RangeSet<u64>,
    /// Parts of `split.memory` that could not be made sense of. They count as in use.
    pub unknown: RangeSet<u64>,
    /// Every block in use.
    pub list: BlockList,
    pub resident: Resident,
    /// The blocks that were listed singly: their number, and their resident bytes.
    blocks: HashMap<Kind, Totals>,
    /// In order.
    files: Vec<Range<u64>>,
    /// What has yet to be added to `blocks`, by a hash of the size. Most blocks are like one of the
    /// last few, and this spares them the map.
    recent: [Option<(Kind, Totals)>; RECENT_KINDS],
    /// The resident run that the last block was in.
    run: Range<u64>,
}

impl Census {
    /// `memory` is all that is the allocator's, in whole pages. Beyond `most_blocks`, blocks are
    /// counted but not listed.
    pub fn new(
        memory: RangeSet<u64>,
        page_map: &PageMap,
        mappings: &[MemoryMap],
        most_blocks: usize,
    ) -> Result<Self> {
        let files = mappings
            .iter()
            .filter(|it| matches!(it.pathname, MMapPath::Path(_)))
            .map(image::range_of);
        Ok(Self {
            resident: Resident::of(page_map, &memory, mappings)?,
            split: Split {
                memory,
                ..Split::default()
            },
            arenas: None,
            free_in_other_arenas: 0,
            structures: RangeSet::new(),
            unknown: RangeSet::new(),
            list: BlockList::with_room_for(most_blocks),
            blocks: HashMap::default(),
            files: files.collect::<RangeSet<u64>>().into_iter().collect(),
            recent: [None; RECENT_KINDS],
            run: 0..0,
        })
    }

    // As calls, the steps that each block takes would lengthen the listing by a tenth.
    #[inline(always)]
    pub fn add_block(&mut self, block: Block, first_word: u64) {
        self.list.add(Place {
            start: block.extent.start + block.framing.header(),
            end: block.extent.end,
            framing: block.framing,
        });
        let has_room = self.blocks.len() < MOST_KINDS;
        let first_word =
            Some(first_word).filter(|&word| has_room && self.may_lead_to_a_vtable(word));
        let kind = Kind {
            size: block.size,
            first_word,
            smallest_request: block.smallest_request,
        };
        let extent = &block.extent;
        let bytes = if self.run.start <= extent.start && extent.end <= self.run.end {
            extent.end - extent.start
        } else {
            self.run = self.resident.run_at(extent.end - 1);
            self.resident.bytes_in(extent)
        };
        match &mut self.recent[slot_of(kind)] {
            Some((known, totals)) if *known == kind => *totals += Totals::new(bytes, 1),
            other => {
                if let Some((kind, totals)) = other.replace((kind, Totals::new(bytes, 1))) {
                    *self.blocks.entry(kind).or_default() += totals;
                }
            }
        }
    }

    /// The search is the dearest step of the walk, and the alignment spares most blocks that.
    #[inline]
    fn may_lead_to_a_vtable(&self, word: u64) -> bool {
        let file = || {
            self.files
                .get(self.files.partition_point(|file| file.end <= word))
        };
        word != 0 && word.is_multiple_of(8) && file().is_some_and(|file| file.start <= word)
    }

    fn add_recent(&mut self) {
        for (kind, totals) in self.recent.iter_mut().filter_map(Option::take) {
            *self.blocks.entry(kind).or_default() += totals;
        }
    }

    /// For a block that looked as if it were in use, and has turned out to be in one of the
    /// allocator's caches.
    pub fn take_back(&mut self, block: Block) {
        self.list
            .remove(block.extent.start + block.framing.header());
        let kind = Kind {
            size: block.size,
            first_word: None,
            smallest_request: block.smallest_request,
        };
        let alike = self.blocks.entry(kind).or_default();
        if let Some((_, totals)) = self.recent[slot_of(kind)].take_if(|it| it.0 == kind) {
            *alike += totals;
        }
        alike.count = alike.count.saturating_sub(1);
        alike.bytes = alike
            .bytes
            .saturating_sub(self.resident.bytes_in(&block.extent));
    }

    /// Whatever part of the pages is not in use is free.
    pub fn add_slab(&mut self, pages: &Range<u64>, slab: &impl Slab) {
        for block in slab.in_use() {
            self.list.add(Place {
                start: block.start,
                end: block.end,
                framing: Framing::Bare,
            });
        }
        let all = self.resident.amount_in(pages);
        let is_uniform =
            all.bytes == pages.end - pages.start && [0, all.bytes].contains(&all.private);
        let mut used = Amount::default();
        if is_uniform {
            used = all.share(slab.used_bytes());
        } else {
            slab.in_use()
                .for_each(|block| used += self.resident.amount_in(&block));
        }
        self.split.free += Amount {
            bytes: all.bytes - used.bytes,
            private: all.private.saturating_sub(used.private),
        };
    }

    /// `returnable` is the part of it that the allocator could give back. Returns how many of its
    /// bytes are resident.
    pub fn add_free(&mut self, range: &Range<u64>, returnable: &Range<u64>) -> u64 {
        let free = self.resident.amount_in(range);
        self.split.free += free;
        self.split.returnable += if returnable == range {
            free.bytes
        } else {
            self.resident.bytes_in(returnable)
        };
        free.bytes
    }

    pub fn add_bookkeeping(&mut self, range: &Range<u64>) {
        self.split.bookkeeping += self.resident.amount_in(range);
    }

    /// For a heap with no slabs, once all else has been listed. The rest is too little to matter
    /// who shares it.
    pub fn take_rest_for_bookkeeping(&mut self) {
        let in_blocks: u64 = self.blocks().map(|(_, alike)| alike.bytes).sum();
        let unknown: u64 = self
            .unknown
            .iter()
            .map(|it| self.resident.bytes_in(it))
            .sum();
        let used = in_blocks + unknown;
        let all = self.resident.amount();
        self.split.bookkeeping = all.share(all.bytes.saturating_sub(used + self.split.free.bytes));
    }

    /// The blocks in use that were listed singly: their number, and their resident bytes.
    pub fn blocks(&mut self) -> impl Iterator<Item = (Kind, Totals)> {
        self.add_recent();
        self.blocks
            .iter()
            .map(|(&kind, &alike)| (kind, alike))
            .filter(|(_, alike)| alike.count > 0)
    }
}

fn slot_of(kind: Kind) -> usize {
    (kind.size / 16) as usize % RECENT_KINDS
}
