//! Heaps whose free blocks are chained through their first words, as tcmalloc's and mimalloc's are.
//!
//! A reader first surveys the records, which is quick. The chains are then followed here, in the
//! order of their addresses. A record says how long its chains are, so a slab that has changed in
//! between shows, and is read again.

use super::{Slots, TRIES, joined, read_ahead, statics, without};
use crate::allocators::heap::Census;
use crate::image::{Unreadable, WordReader};
use anyhow::{Result, ensure};
use procfs::process::MemoryMap;
use rangemap::RangeSet;
use std::ops::Range;

/// The slabs that threads are working in may never add up. A heap is refused only if more than
/// these, and most of all, do not.
const DOUBTS_ALWAYS_ALLOWED: usize = 64;
/// With fewer free blocks than one in so many bytes, it is quicker to read each than the slab.
const BYTES_PER_LINK: u64 = 16 << 10;
/// As many as one read can hold.
const SLABS_AHEAD: usize = 64;

/// What its record says of a slab.
#[derive(Clone)]
pub struct Chained {
    pub record: u64,
    pub pages: Range<u64>,
    pub start: u64,
    pub size: u64,
    pub count: u64,
    /// The first free block of each chain, or 0.
    pub heads: [u64; 2],
    /// How many blocks those chains have in all.
    pub free_count: u64,
    /// A chain of unknown length, of blocks that other threads have freed.
    pub remote: u64,
}

impl Chained {
    pub fn has_block_at(&self, address: u64) -> bool {
        let offset = address.wrapping_sub(self.start);
        offset.is_multiple_of(self.size) && offset / self.size < self.count
    }

    /// Where its links are, if it is worth reading all of that.
    fn dense_links(&self) -> Option<Range<u64>> {
        let bytes = self.count * self.size;
        let is_dense = self.remote != 0 || self.free_count * BYTES_PER_LINK >= bytes;
        (is_dense && self.size < BYTES_PER_LINK).then(|| self.start..self.start + bytes)
    }

    fn has_links(&self) -> bool {
        self.free_count > 0 || self.remote != 0
    }

    /// None unless its chains are as the record says.
    fn slots(&self, reader: &mut WordReader) -> Result<Option<Slots>> {
        let mut slots = Slots::all_in_use(self.start, self.size, self.count);
        let is_sound = follow(reader, self.heads[0], &mut slots)?
            && follow(reader, self.heads[1], &mut slots)?
            && slots.free_count() == self.free_count
            && follow(reader, self.remote, &mut slots)?;
        Ok(is_sound.then_some(slots))
    }
}

/// Returns whether the chain ends as it should. No block is passed twice, so it cannot loop.
fn follow(reader: &mut WordReader, head: u64, slots: &mut Slots) -> Result<bool> {
    let mut block = head;
    while block != 0 {
        if !slots.mark_as_free(block) {
            return Ok(false);
        }
        block = reader.word(block)?;
    }
    Ok(true)
}

/// The slabs are in order.
pub fn slab_at(slabs: &[Chained], address: u64) -> Option<&Chained> {
    let after = slabs.partition_point(|slab| slab.pages.start <= address);
    slabs[..after]
        .last()
        .filter(|slab| slab.pages.contains(&address))
}

/// Reads a slab's record again. None if that is no longer the record of a slab.
pub type Reread = Box<dyn Fn(&mut WordReader, &Chained) -> Option<Chained>>;

/// What the records of one copy of an allocator say.
pub struct Survey {
    /// In whole pages. Whatever part of it is none of the next three is free.
    pub memory: RangeSet<u64>,
    /// In order.
    pub slabs: Vec<Chained>,
    pub bookkeeping: RangeSet<u64>,
    pub unknown: RangeSet<u64>,
    pub structures: RangeSet<u64>,
    /// Free blocks that their slabs take to be in use.
    pub cached: Vec<u64>,
    pub reread: Reread,
}

impl Survey {
    pub fn new(reread: Reread) -> Self {
        Self {
            memory: RangeSet::new(),
            slabs: Vec::new(),
            bookkeeping: RangeSet::new(),
            unknown: RangeSet::new(),
            structures: RangeSet::new(),
            cached: Vec::new(),
            reread,
        }
    }

    fn slots_of(&self, reader: &mut WordReader, slab: &Chained) -> Result<Option<Slots>> {
        let mut slots = slab.slots(reader)?;
        for _ in 1..TRIES {
            if slots.is_some() {
                break;
            }
            reader.forget();
            let Some(now) = (self.reread)(reader, slab).filter(|now| now.pages == slab.pages)
            else {
                break;
            };
            if let Some(links) = now.dense_links() {
                reader.fetch(&links);
            }
            slots = now.slots(reader)?;
        }
        Ok(slots)
    }

    /// Returns the pages of the slabs that it has added. The others become unknown.
    fn add_slabs(&mut self, reader: &mut WordReader, census: &mut Census) -> Result<RangeSet<u64>> {
        self.cached.sort_unstable();
        let mut cached = self.cached.iter().copied().peekable();
        let mut added = Vec::<Range<u64>>::new();
        let mut doubts = 0;
        let mut reason = None;
        for (index, slab) in self.slabs.iter().enumerate() {
            // It may have been mapped since the mappings were read, or have taken another's place.
            let is_clear = census.split.memory.contains(&slab.start)
                && added.last().is_none_or(|last| last.end <= slab.pages.start);
            if !is_clear {
                self.unknown.insert(slab.pages.clone());
                continue;
            }
            if let Some(links) = slab.dense_links() {
                let following = self.slabs[index + 1..].iter().take(SLABS_AHEAD);
                read_ahead(reader, &links, following.filter_map(Chained::dense_links));
            }
            let slots = self.slots_of(reader, slab).unwrap_or_else(|error| {
                reason = Some(error);
                None
            });
            let Some(mut slots) = slots else {
                doubts += 1;
                self.unknown.insert(slab.pages.clone());
                continue;
            };
            while let Some(block) = cached.next_if(|&block| block < slab.pages.end) {
                slots.mark_as_free(block);
            }
            census.add_slab(&slab.pages, &slots);
            match added.last_mut() {
                Some(last) if last.end == slab.pages.start => last.end = slab.pages.end,
                _ => added.push(slab.pages.clone()),
            }
        }
        let chained = self.slabs.iter().filter(|slab| slab.has_links()).count();
        let is_readable = doubts <= DOUBTS_ALWAYS_ALLOWED + chained / 4 * 3;
        if let Some(error) = reason.filter(|_| !is_readable) {
            return Err(error);
        }
        ensure!(
            is_readable,
            Unreadable("its lists of free blocks do not add up, as in a build that encodes them")
        );
        Ok(joined(added))
    }
}

/// None if there are no surveys.
pub fn census_of(
    surveys: Vec<Survey>,
    reader: &mut WordReader,
    mappings: &[MemoryMap],
    most_blocks: usize,
) -> Result<Option<Census>> {
    if surveys.is_empty() {
        return Ok(None);
    }
    let claimed = joined(surveys.iter().flat_map(|it| it.memory.iter().cloned()));
    let mut rest = &claimed & &statics::anonymous(mappings);
    let mut census = Census::new(rest.clone(), &reader.page_map, mappings, most_blocks)?;
    census.split.frees_lazily = true;
    for mut survey in surveys {
        rest = without(&rest, &survey.add_slabs(reader, &mut census)?);
        for table in &rest & &survey.bookkeeping {
            census.add_bookkeeping(&table);
        }
        rest = without(&rest, &survey.bookkeeping);
        census.unknown.extend(&rest & &survey.unknown);
        rest = without(&rest, &survey.unknown);
        let structures = without(&survey.structures, &census.split.memory);
        census.structures.extend(structures);
    }
    for free in rest {
        census.add_free(&free, &free);
    }
    Ok(Some(census))
}
