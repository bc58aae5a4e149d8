//! The memory that jemalloc keeps for its own tables, and what that tells of how it was built.
//!
//! Each arena has a chain of *areas* (base blocks, in jemalloc's words), which it fills from the
//! start and never frees. An area begins with its size, a link to the one before, and the record of
//! an extent: its unused rest.

use crate::allocators::slabs::{ADDRESS_LIMIT, statics};
use crate::image::WordReader;
use anyhow::Result;
use rangemap::RangeSet;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// Areas are made of these, whether or not the kernel backs them with huge pages.
const HUGE_PAGE: u64 = 2 << 20;
pub const CACHE_LINE: u64 = 64;
/// An arena's first area holds the head of the chain, and then the arena. Both start within this
/// many bytes.
const ARENA_WITHIN: u64 = 16 << 10;
/// Where the head of the chain is depends on the size of a lock and of a record. It is within this
/// many words.
const HEAD_WITHIN: usize = 192;
/// Each area is larger than the one before, so the address space has room for no more.
const LONGEST_CHAIN: usize = 256;
/// In the flags of a record, in place of an arena's number.
const NO_ARENA: u64 = 0xfff;

#[derive(Clone, Copy, PartialEq)]
pub enum Version {
    Before5_3,
    From5_3,
}

#[derive(Clone, Copy)]
pub struct Build {
    pub version: Version,
    /// The step between the smallest sizes. It is 16 bytes, but redis builds its own copy with 8.
    quantum: u64,
    /// The number of size classes. An extent that holds no blocks has this for its class.
    pub classes: u64,
}

impl Build {
    /// The record in an area's header always has the same flags, and no class. That shows where
    /// each field is.
    fn of(flags: u64) -> Option<Self> {
        let (version, classes) = match flags & 0x3ffff {
            0xefff => (Version::Before5_3, flags >> 18 & 0xff),
            0xafff => (Version::From5_3, flags >> 20 & 0xff),
            _ => return None,
        };
        let quantum = match classes {
            232 => 16,
            235 => 8,
            _ => return None,
        };
        Some(Self {
            version,
            quantum,
            classes,
        })
    }

    /// The size of each class. They rise by the quantum at first, and then in four steps to each
    /// doubling.
    pub fn sizes(&self) -> Vec<u64> {
        let mut sizes = vec![8, 16];
        let mut size = 16_u64;
        while sizes.len() < self.classes as usize {
            size += self.quantum.max((1 << size.ilog2()) / 4);
            sizes.push(size);
        }
        sizes
    }
}

pub struct Area {
    range: Range<u64>,
    previous: u64,
    pub filled_to: u64,
    pub build: Option<Build>,
}

impl Area {
    /// A page that cannot be read is passed over, because it is not known to be jemalloc's.
    fn at(reader: &mut WordReader, start: u64) -> Option<Self> {
        if start == 0 || start >= ADDRESS_LIMIT || !start.is_multiple_of(HUGE_PAGE) {
            return None;
        }
        let [size, previous, flags, rest, rest_size] = reader.words(start, 5).ok()?[..] else {
            return None;
        };
        let end = start.checked_add(size).filter(|&end| end < ADDRESS_LIMIT)?;
        let fits = size.is_multiple_of(HUGE_PAGE)
            && rest > start
            && rest.checked_add(rest_size) == Some(end);
        let area = Self {
            range: start..end,
            previous,
            filled_to: rest,
            build: Build::of(flags),
        };
        (fits && flags & NO_ARENA == NO_ARENA).then_some(area)
    }
}

/// The areas of all arenas, by address.
pub struct Metadata(BTreeMap<u64, Area>);

impl Metadata {
    /// Static data has a table of the arenas, so the address space need not be searched.
    pub fn find(
        reader: &mut WordReader,
        data: &Range<u64>,
        anonymous: &RangeSet<u64>,
    ) -> Result<Self> {
        let may_be_arena = |to: u64| {
            to.is_multiple_of(CACHE_LINE)
                && to % HUGE_PAGE < ARENA_WITHIN
                && anonymous.contains(&to)
        };
        let pointers = statics::pointers(reader, data, may_be_arena);
        let starts: BTreeSet<u64> = pointers
            .iter()
            .map(|pointer| pointer.to - pointer.to % HUGE_PAGE)
            .collect();
        let mut areas = BTreeMap::new();
        for start in starts {
            if Area::at(reader, start).is_none() {
                continue;
            }
            let heads = reader.words(start, HEAD_WITHIN)?;
            let chain = heads
                .into_iter()
                .find_map(|head| chain(reader, head, start));
            areas.extend(
                chain
                    .into_iter()
                    .flatten()
                    .map(|area| (area.range.start, area)),
            );
        }
        Ok(Self(areas))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.0.values().map(|area| area.range.clone())
    }

    pub fn area_of(&self, address: u64) -> Option<&Area> {
        let (_, area) = self.0.range(..=address).next_back()?;
        area.range.contains(&address).then_some(area)
    }
}

/// The areas from the newest back, if they end with the first.
fn chain(reader: &mut WordReader, newest: u64, first: u64) -> Option<Vec<Area>> {
    let mut areas = Vec::new();
    let mut start = newest;
    while areas.len() < LONGEST_CHAIN {
        let area = Area::at(reader, start)?;
        let previous = area.previous;
        areas.push(area);
        if previous == 0 {
            return (start == first).then_some(areas);
        }
        start = previous;
    }
    None
}
