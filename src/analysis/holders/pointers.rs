//! Picks the pointers out of a block's or a root's words.

use super::edges::Edge;
use super::late::LatePointers;
use super::table::{BlockId, Table};
use crate::allocators::heap::Place;

/// An embedded link points at most this far before the place that it has in its own block.
const LINK_BYTES: u64 = 32;

/// Goes through one source, whose words may come in several pieces.
pub struct Pointers<'a> {
    table: &'a Table,
    /// Offsets count from here.
    start: u64,
    /// If the source is a block. Otherwise 0.
    size: u64,
    previous: Option<Edge>,
}

impl<'a> Pointers<'a> {
    pub fn in_block(table: &'a Table, place: Place) -> Self {
        Self {
            size: place.size(),
            ..Self::in_root(table, place.start)
        }
    }

    pub fn in_root(table: &'a Table, start: u64) -> Self {
        Self {
            table,
            start: start / 8 * 8,
            size: 0,
            previous: None,
        }
    }

    #[inline]
    pub fn add(
        &mut self,
        address: u64,
        words: &[u64],
        late: &mut LatePointers,
        mut visit: impl FnMut(Edge),
    ) {
        for (index, &word) in words.iter().enumerate() {
            let offset = address + 8 * index as u64 - self.start;
            let Some((target, place)) = self.table.find(word) else {
                if let Some(target) = late.number_of(word) {
                    visit(Edge {
                        offset,
                        target,
                        ..Edge::default()
                    });
                }
                continue;
            };
            let inset = word - place.start;
            let is_embedded_link = offset.wrapping_sub(inset) <= LINK_BYTES;
            let is_alike = place.size() == self.size && (inset == 0 || is_embedded_link);
            // glibc's own links lead to the header after a block, which the block may use.
            let may_be_allocators = word == place.end && !(is_alike && offset == inset);
            // A large free chunk that is alone in its bin has two links to itself, past the usual two.
            if may_be_allocators && word + 16 == self.start && (16..32).contains(&offset) {
                continue;
            }
            let edge = Edge {
                offset,
                target,
                inset,
                is_alike,
                is_link: false,
                is_weak: may_be_allocators || (inset == 0 && self.is_end(words, index, target)),
            };
            let adds_nothing = self.previous.is_some_and(|it| {
                it.target == target && !it.is_weak && (it.inset == 0 || inset > 0)
            });
            if place.start != self.start && !adds_nothing {
                self.previous = Some(edge);
                visit(edge);
            }
        }
    }

    /// A vector has three pointers: to its start, past its elements, and past its room. Where
    /// blocks have no headers, the last two can be the start of the next block.
    #[inline]
    fn is_end(&self, words: &[u64], index: usize, target: BlockId) -> bool {
        let Some(previous) = self.previous else {
            return false;
        };
        if target == 0 || target.wrapping_sub(previous.target) > 1 {
            return false;
        }
        let before = self.table.place(target - 1);
        let is_vector = |first: Option<usize>| {
            let three = first.and_then(|first| words[first..].first_chunk());
            three.is_some_and(|&[start, used, room]| {
                start == before.start && room == before.end && (start..=room).contains(&used)
            })
        };
        before.end == words[index]
            && (is_vector(index.checked_sub(1)) || is_vector(index.checked_sub(2)))
    }
}

/// Tells whether a block has been written to since it was last read.
#[derive(Default)]
pub struct Checksum(u64);

impl Checksum {
    #[inline]
    pub fn add(&mut self, place: Place, address: u64, words: &[u64]) {
        let Some((&last, others)) = words.split_last() else {
            return;
        };
        // A block's last four bytes can be the header of the next.
        let is_end = address + 8 * words.len() as u64 == place.usable().end;
        let last = if is_end {
            last & u64::from(u32::MAX)
        } else {
            last
        };
        let mut factor = address;
        for word in others.iter().chain([&last]) {
            factor += 8;
            let product = u128::from(*word) * u128::from(factor ^ 0x9e37_79b9_7f4a_7c15);
            self.0 = self.0.wrapping_add(product as u64 ^ (product >> 64) as u64);
        }
    }

    #[inline]
    pub fn finish(self) -> u32 {
        (self.0 ^ self.0 >> 32) as u32
    }
}
