//! The record of a *page*, which is mimalloc's word for a slab. Its fields have moved from release
//! to release, and a stripped library does not say which it is. So each layout is tried.

use crate::allocators::slabs::{Chained, is_address};
use crate::image::WordReader;
use anyhow::Result;
use std::ops::Range;

/// Pages are made of these.
pub const SLICE: u64 = 64 << 10;
const LONGEST_RECORD: usize = 12;
/// Where the size has only 32 bits, this stands for the size of the page.
const HUGE_SIZE: u64 = 2 << 30;

/// Where a page's first block is.
#[derive(Clone, Copy)]
enum Start {
    /// This word has the address.
    At(usize),
    /// This word has the distance from the record.
    After(usize),
    /// It is this far into the page, given the size of its blocks.
    BySize(fn(u64) -> u64),
}

/// The place of each field. Those of less than a word are given in bytes, and the others in words.
pub struct Layout {
    pub words: usize,
    start: Start,
    size_byte: usize,
    used_byte: usize,
    /// The number of blocks that have been set up, which is followed by the most that fit.
    capacity_byte: usize,
    free: usize,
    local_free: usize,
    thread_free: usize,
    heap: usize,
    /// Release 3 has the owning thread here.
    thread: usize,
    /// Release 2 has a chain of freed blocks at this byte of each heap.
    pub delayed_free: u64,
    /// Whether the page map may still lead to a page that has been freed.
    pub leaves_stale_entries: bool,
}

const V2_0: Layout = Layout {
    words: 10,
    start: Start::BySize(|size| if size <= 1024 { 384 } else { 0 }),
    size_byte: 28,
    used_byte: 24,
    capacity_byte: 10,
    free: 2,
    local_free: 4,
    thread_free: 5,
    heap: 6,
    thread: 0,
    delayed_free: 2840,
    leaves_stale_entries: false,
};

const V2_1: Layout = Layout {
    start: Start::BySize(|size| match size {
        ..=64 => 3 * size,
        65..=512 => size,
        _ => 0,
    }),
    ..V2_0
};

const V2_2: Layout = Layout {
    words: 12,
    start: Start::At(6),
    size_byte: 40,
    used_byte: 32,
    local_free: 3,
    thread_free: 7,
    heap: 8,
    delayed_free: 8,
    ..V2_0
};

const V3_0: Layout = Layout {
    words: 12,
    start: Start::At(6),
    size_byte: 40,
    used_byte: 16,
    capacity_byte: 18,
    free: 1,
    local_free: 3,
    thread_free: 4,
    heap: 8,
    thread: 0,
    delayed_free: 0,
    leaves_stale_entries: true,
};

const V3_6: Layout = Layout {
    start: Start::After(6),
    size_byte: 32,
    used_byte: 40,
    capacity_byte: 56,
    free: 2,
    thread_free: 8,
    heap: 9,
    thread: 1,
    leaves_stale_entries: false,
    ..V3_0
};

const V3_7: Layout = Layout {
    start: Start::At(1),
    thread: 0,
    ..V3_6
};

pub const OF_RELEASE_2: [&Layout; 3] = [&V2_0, &V2_1, &V2_2];
pub const OF_RELEASE_3: [&Layout; 3] = [&V3_0, &V3_6, &V3_7];

pub struct Page {
    pub slab: Chained,
    pub heap: u64,
    pub thread: u64,
}

pub struct Record {
    address: u64,
    words: [u64; LONGEST_RECORD],
}

impl Record {
    pub fn read(reader: &mut WordReader, address: u64) -> Result<Self> {
        let mut words = [0; LONGEST_RECORD];
        for (word, place) in words.iter_mut().zip((address..).step_by(8)) {
            *word = reader.word(place)?;
        }
        Ok(Self { address, words })
    }

    /// The rest of the word that has this byte.
    fn starting_at(&self, byte: usize) -> u64 {
        self.words[byte / 8] >> (byte % 8 * 8)
    }

    /// In release 2, how many slices the page or the free stretch has, if this is its first.
    pub fn slice_count(&self) -> Option<u64> {
        Some(self.words[0]).filter(|count| (1..1 << 32).contains(count))
    }
}

impl Layout {
    /// It is true too of a record in release 2 that is for free slices.
    pub fn is_unused(&self, record: &Record) -> bool {
        record.starting_at(self.used_byte) as u16 == 0 || record.starting_at(self.size_byte) < 8
    }

    /// Release 2 knows the page's `slices`, and for release 3 they follow from the record. None if
    /// it makes no sense.
    pub fn page(&self, record: &Record, slices: Option<&Range<u64>>) -> Option<Page> {
        let number_at = |byte| record.starting_at(byte) & 0xffff;
        let count = number_at(self.capacity_byte);
        let most = number_at(self.capacity_byte + 2);
        let mut size = record.starting_at(self.size_byte);
        let start = match self.start {
            Start::At(word) => record.words[word],
            Start::After(word) => record.address.checked_add(record.words[word])?,
            Start::BySize(offset) => {
                let slices = slices?;
                if size == HUGE_SIZE {
                    size = slices.end - slices.start;
                }
                let start = slices.start + offset(size);
                ((slices.end - start).checked_div(size)? == most).then_some(start)?
            }
        };
        let end = most.checked_mul(size)?.checked_add(start)?;
        if !is_address(start) || !is_address(end) || size < 8 || !(1..=most).contains(&count) {
            return None;
        }
        let touched = start - start % SLICE..end.next_multiple_of(SLICE);
        let slab = Chained {
            record: record.address,
            pages: slices.cloned().unwrap_or(touched),
            start,
            size,
            count,
            heads: [record.words[self.free], record.words[self.local_free]],
            free_count: count.checked_sub(number_at(self.used_byte))?,
            // The low bits are flags.
            remote: record.words[self.thread_free] & !3,
        };
        let is_sound = size.is_multiple_of(8)
            && slab.pages.start <= start
            && end <= slab.pages.end
            && slab
                .heads
                .iter()
                .all(|&it| it == 0 || slab.has_block_at(it));
        is_sound.then(|| Page {
            slab,
            heap: record.words[self.heap],
            thread: record.words[self.thread],
        })
    }
}

/// The layout with the best score, unless none has any.
pub fn best_of(
    layouts: [&'static Layout; 3],
    mut score: impl FnMut(&'static Layout) -> usize,
) -> Option<&'static Layout> {
    let scored = layouts.into_iter().map(|layout| (score(layout), layout));
    let (best, layout) = scored.rev().max_by_key(|&(score, _)| score)?;
    (best > 0).then_some(layout)
}

/// As much of a page's record as every release has.
pub fn record_at(address: u64) -> Range<u64> {
    address..address + 8 * V2_0.words as u64
}

/// As much of a heap as any release has: its tables of pages by size.
pub fn heap_at(address: u64) -> Range<u64> {
    address..address + 2848
}
