//! The pointers of many blocks, at three or four bytes each.
//!
//! Blocks that point to each other were mostly allocated at about the same time, and so have close
//! numbers. An edge is therefore stored as its distance from the one before, in as few bytes as
//! that takes.

use super::table::BlockId;

const IS_LINK: u64 = 1;
const IS_ALIKE: u64 = 2;
const IS_WEAK: u64 = 4;
const IS_INWARD: u64 = 8;
const FLAG_BITS: u32 = 4;

/// A pointer to a block.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Edge {
    /// Where it is in its block or root. It is a multiple of 8.
    pub offset: u64,
    pub target: BlockId,
    /// How far into the target it points.
    pub inset: u64,
    /// It could be a link of a list or a tree, since the target is like its own block.
    pub is_alike: bool,
    /// It is such a link.
    pub is_link: bool,
    /// There is reason to think that it is not meant for the target.
    pub is_weak: bool,
}

/// The edges of each source in turn. A source is a block, or a piece of a root.
#[derive(Default)]
pub struct Edges {
    /// Where each source's edges end.
    ends: Vec<u32>,
    bytes: Vec<u8>,
    last: Edge,
}

impl Edges {
    pub const MOST_BYTES: u64 = u32::MAX as u64;

    /// Adds to the source that is under way, in the order of the offsets.
    #[inline]
    pub fn add(&mut self, edge: Edge) {
        let flag = |is_set, bit| if is_set { bit } else { 0 };
        let flags = flag(edge.is_alike, IS_ALIKE)
            | flag(edge.is_weak, IS_WEAK)
            | flag(edge.inset > 0, IS_INWARD);
        self.put(((edge.offset - self.last.offset) / 8) << FLAG_BITS | flags);
        let distance = edge.target.wrapping_sub(self.last.target) as i32;
        self.put(u64::from((distance << 1 ^ distance >> 31) as u32));
        if edge.inset > 0 {
            self.put(edge.inset);
        }
        self.last = edge;
    }

    #[inline]
    pub fn end_source(&mut self) {
        self.ends.push(self.bytes.len() as u32);
        self.last = before_first(self.ends.len() as u32);
    }

    #[inline]
    fn put(&mut self, mut number: u64) {
        while number >= 0x80 {
            self.bytes.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.bytes.push(number as u8);
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.len() as u64
    }

    #[inline]
    pub fn of(&self, source: u32) -> Reader<'_> {
        let previous = source.checked_sub(1);
        let start = previous.map_or(0, |it| self.ends[it as usize]);
        Reader {
            bytes: &self.bytes[..self.ends[source as usize] as usize],
            position: start as usize,
            last: before_first(source),
        }
    }

    /// Takes what `Reader::position` gave just before the edge was read.
    pub fn mark_as_link(&mut self, position: usize) {
        self.bytes[position] |= IS_LINK as u8;
    }
}

fn before_first(source: u32) -> Edge {
    Edge {
        target: source,
        ..Edge::default()
    }
}

#[derive(Clone)]
pub struct Reader<'a> {
    bytes: &'a [u8],
    position: usize,
    last: Edge,
}

impl Reader<'_> {
    pub fn position(&self) -> usize {
        self.position
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.position == self.bytes.len()
    }

    /// Whether there are at least about that many edges left.
    #[inline]
    pub fn has_about(&self, count: usize) -> bool {
        self.bytes.len() - self.position >= 3 * count
    }

    #[inline(always)]
    fn take(&mut self) -> Option<u64> {
        let mut number = 0;
        let mut shift = 0;
        loop {
            let byte = *self.bytes.get(self.position)?;
            self.position += 1;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(number);
            }
            shift += 7;
        }
    }
}

impl Iterator for Reader<'_> {
    type Item = Edge;

    #[inline(always)]
    fn next(&mut self) -> Option<Edge> {
        let first = self.take()?;
        let folded = self.take()? as u32;
        let distance = folded >> 1 ^ (folded & 1).wrapping_neg();
        self.last = Edge {
            offset: self.last.offset + 8 * (first >> FLAG_BITS),
            target: self.last.target.wrapping_add(distance),
            inset: if first & IS_INWARD == 0 {
                0
            } else {
                self.take()?
            },
            is_alike: first & IS_ALIKE != 0,
            is_link: first & IS_LINK != 0,
            is_weak: first & IS_WEAK != 0,
        };
        Some(self.last)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn edges_come_back_as_they_were(
            sources in prop::collection::vec(
                prop::collection::vec((0..1u64 << 36, any::<(u32, bool, bool)>(), 0..300u64), 0..5),
                1..5,
            ),
        ) {
            let mut edges = Edges::default();
            let mut expected = Vec::new();
            for mut source in sources {
                source.sort();
                let source: Vec<_> = source.into_iter().map(|(words, (target, is_alike, is_weak), inset)| {
                    Edge { offset: 8 * words, target, inset, is_alike, is_weak, is_link: false }
                }).collect();
                source.iter().for_each(|&edge| edges.add(edge));
                edges.end_source();
                expected.push(source);
            }
            for (source, expected) in (0..).zip(expected) {
                prop_assert_eq!(edges.of(source).collect::<Vec<_>>(), expected);
            }
        }
    }
}
