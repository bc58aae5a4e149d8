//! The blocks in threads' caches and in the transfer caches between them. They are free, but their
//! spans count them as taken.
//!
//! A thread's cache is in the metadata, and starts with a list for each size class. The caches are
//! linked to one another, and from a static pointer.

use super::classes::{self, Classes};
use crate::allocators::slabs::{is_address, statics};
use crate::image::{Unreadable, WordReader};
use rangemap::RangeSet;
use std::collections::BTreeSet;
use std::ops::Range;

/// A list has its first block, its length, two limits, and the size of its blocks.
const LIST_BYTES: u64 = 32;
const SIZE_OFFSET: u64 = 24;
/// There are lists for up to 128 classes, and the links are among the few words after them.
pub const CACHE_BYTES: u64 = 128 * LIST_BYTES + 128;
const CACHE_LINE: u64 = 64;
const MOST_THREADS: usize = 1 << 16;
/// tcmalloc lets no list or batch grow beyond 8,192 blocks, but for a moment.
const LONGEST_LIST: u64 = 1 << 14;
/// The caches hold 32 MiB unless they are told otherwise, and no block is smaller than 8 bytes.
const MOST_LINKS: u64 = 1 << 23;
/// A busy thread takes the first blocks of a list and puts them back all the time. A walk that goes
/// wrong does so there, so another try costs little.
const TRIES: usize = 32;
const TRIES_OF_A_LINK: usize = 4;
/// How much a list may change in length while its first blocks are passed.
const LEEWAY: u64 = 64;

pub struct Caches<'a> {
    classes: &'a Classes,
    anonymous: &'a RangeSet<u64>,
    links_left: u64,
    pub blocks: Vec<u64>,
    /// Free blocks of these sizes may be missing, because a list leads into swap.
    pub doubtful_sizes: BTreeSet<u64>,
}

impl<'a> Caches<'a> {
    pub fn new(classes: &'a Classes, anonymous: &'a RangeSet<u64>) -> Self {
        Self {
            classes,
            anonymous,
            links_left: MOST_LINKS,
            blocks: Vec::new(),
            doubtful_sizes: BTreeSet::new(),
        }
    }

    /// A batch that does not lead to its last block has just been taken by a thread.
    pub fn add_transfer_caches(&mut self, reader: &mut WordReader) {
        let classes = self.classes;
        for (list, &size) in classes.each_central_list().zip(&classes.sizes) {
            for (first, last) in classes::batches(reader, list) {
                let batch = self.walk(reader, first, LONGEST_LIST, size);
                self.blocks.extend(
                    batch
                        .into_iter()
                        .filter(|it| it.last() == Some(&last))
                        .flatten(),
                );
            }
        }
    }

    /// Returns where the caches are. None is in the pages of `spans`.
    pub fn add_thread_caches(
        &mut self,
        reader: &mut WordReader,
        data: &Range<u64>,
        spans: &RangeSet<u64>,
    ) -> BTreeSet<u64> {
        let anonymous = self.anonymous;
        let may_be_cache = |to: u64| {
            to.is_multiple_of(CACHE_LINE) && anonymous.contains(&to) && !spans.contains(&to)
        };
        let pointers = statics::pointers(reader, data, may_be_cache);
        let mut candidates: Vec<u64> = pointers.iter().map(|pointer| pointer.to).collect();
        let mut caches = BTreeSet::new();
        let classes = self.classes;
        while caches.len() < MOST_THREADS
            && let Some(cache) = candidates.pop()
        {
            if caches.contains(&cache) || !self.is_cache(reader, cache) {
                continue;
            }
            caches.insert(cache);
            let words = reader.words(cache, CACHE_BYTES as usize / 8);
            let words = words.unwrap_or_default();
            let mut lists = words.chunks(LIST_BYTES as usize / 8);
            let places = (cache..).step_by(LIST_BYTES as usize);
            for ((&size, list), place) in classes.sizes.iter().zip(&mut lists).zip(places) {
                if size > 0 && list[0] != 0 {
                    self.add_list(reader, place, size);
                }
            }
            candidates.extend(lists.flatten().filter(|&&word| may_be_cache(word)));
        }
        caches
    }

    fn is_cache(&self, reader: &mut WordReader, address: u64) -> bool {
        let places = (address + SIZE_OFFSET..).step_by(LIST_BYTES as usize);
        let mut sizes = self.classes.sizes.iter().zip(places);
        sizes.all(|(&size, place)| reader.word(place).is_ok_and(|it| it & 0xffff_ffff == size))
    }

    /// A block that has been taken may lead on through the program's own pointers. So a walk is
    /// believed only if it is about as long as the list should be, or if the list stands still, as
    /// that of a thread does that was stopped halfway through a change.
    fn add_list(&mut self, reader: &mut WordReader, list: u64, size: u64) {
        let mut previous = None;
        for _ in 0..TRIES {
            let Ok(&[first, counts]) = reader.fresh_words(list, 2).as_deref() else {
                return;
            };
            let length = (counts & 0xffff_ffff).min(LONGEST_LIST);
            let Some(blocks) = self.walk(reader, first, 2 * length + LEEWAY, size) else {
                continue;
            };
            let is_close = length.abs_diff(blocks.len() as u64) <= LEEWAY.min(length / 2);
            let outcome = Some((first, counts, blocks.len()));
            if is_close || previous == outcome {
                return self.blocks.extend(blocks);
            }
            previous = outcome;
        }
    }

    /// None unless the chain comes to an end within `most` blocks.
    fn walk(
        &mut self,
        reader: &mut WordReader,
        first: u64,
        most: u64,
        size: u64,
    ) -> Option<Vec<u64>> {
        let mut blocks = Vec::new();
        let mut block = first;
        while block != 0 {
            if !is_address(block) || blocks.len() as u64 == most {
                return None;
            }
            blocks.push(block);
            block = self.link_in(reader, block, size)?;
        }
        Some(blocks)
    }

    /// A block that holds no link is in use just now, and is likely to be back in a moment.
    fn link_in(&mut self, reader: &mut WordReader, block: u64, size: u64) -> Option<u64> {
        for _ in 0..TRIES_OF_A_LINK {
            self.links_left = self.links_left.checked_sub(1)?;
            match reader.word(block) {
                Ok(next) if next == 0 || is_address(next) => return Some(next),
                Err(error) if error.is::<Unreadable>() => _ = self.doubtful_sizes.insert(size),
                _ => {}
            }
            reader.forget();
        }
        None
    }
}
