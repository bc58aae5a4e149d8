//! The records of spans.
//!
//! A record has the number of the span's first page, its length in pages, two links, its first
//! free block, and a word of flags. One that is no longer needed has a link in place of the page.

use super::page_map::PageMap;
use crate::allocators::slabs::{ADDRESS_LIMIT, Chained, Run, joined};
use crate::image::WordReader;
use anyhow::Result;
use rangemap::RangeSet;
use std::ops::Range;

pub const RECORD_BYTES: u64 = 48;
/// The count of blocks that have left a span has 16 bits.
const MOST_BLOCKS: u64 = 1 << 16;
const IN_USE: u64 = 0;

pub enum Span {
    Free(Range<u64>),
    /// Small blocks, or a single large one.
    InUse(Chained),
}

impl Span {
    fn pages(&self) -> &Range<u64> {
        match self {
            Self::Free(pages) | Self::InUse(Chained { pages, .. }) => pages,
        }
    }
}

/// What it takes to read a record.
#[derive(Clone)]
pub struct Records {
    pub page_bits: u32,
    pub sizes: Vec<u64>,
}

impl Records {
    /// None if it makes no sense.
    pub fn read(&self, reader: &mut WordReader, record: u64) -> Result<Option<Span>> {
        let mut words = [0; RECORD_BYTES as usize / 8];
        for (word, place) in words.iter_mut().zip((record..).step_by(8)) {
            *word = reader.word(place)?;
        }
        Ok(self.parse(record, words))
    }

    fn parse(&self, record: u64, [page, length, _, _, head, flags]: [u64; 6]) -> Option<Span> {
        let last_page = ADDRESS_LIMIT >> self.page_bits;
        if length == 0 || page.checked_add(length)? >= last_page {
            return None;
        }
        let pages = page << self.page_bits..(page + length) << self.page_bits;
        if flags >> 24 & 3 != IN_USE {
            return Some(Span::Free(pages));
        }
        let bytes = pages.end - pages.start;
        let (size, taken, head) = match flags >> 16 & 0xff {
            0 => (bytes, 1, 0),
            class => (*self.sizes.get(class as usize)?, flags & 0xffff, head),
        };
        let count = bytes / size;
        let slab = Chained {
            record,
            start: pages.start,
            pages,
            size,
            count,
            heads: [head, 0],
            free_count: count.checked_sub(taken)?,
            remote: 0,
        };
        (count <= MOST_BLOCKS).then_some(Span::InUse(slab))
    }
}

#[derive(Default)]
pub struct Spans {
    /// In order.
    pub in_use: Vec<Chained>,
    /// The pages of all spans.
    pub known: RangeSet<u64>,
    /// Pages that have an entry in the map, and are in no span that was found.
    pub doubtful: RangeSet<u64>,
}

impl Spans {
    /// The runs are in the order of their records, so that each page of those is read only once.
    pub fn read(
        reader: &mut WordReader,
        page_map: &PageMap,
        records: &Records,
        runs: &[Run],
    ) -> Result<Self> {
        let mut spans = Self::default();
        let mut pages = Vec::new();
        let mut stale = Vec::new();
        for run in runs {
            let span = records.read(reader, run.record)?;
            match span.filter(|span| run.addresses.contains(&span.pages().start)) {
                Some(span) => pages.push(spans.add(span)),
                None => stale.push(run.addresses.clone()),
            }
        }
        pages.sort_unstable_by_key(|pages| pages.start);
        spans.known = joined(pages);
        stale.retain(|pages| spans.known.gaps(pages).next().is_some());

        // A span that was split or merged since the map was read has left a gap.
        let ends = spans.known.iter().map(|pages| pages.end);
        let gaps: Vec<u64> = ends.chain(stale.iter().map(|pages| pages.start)).collect();
        for mut address in gaps {
            while !spans.known.contains(&address)
                && let Some(record) = page_map.record_at(reader, address)
                && let Some(span) = records.read(reader, record)?
                && span.pages().start == address
            {
                let pages = spans.add(span);
                address = pages.end;
                spans.known.insert(pages);
            }
        }
        spans.doubtful = stale.iter().flat_map(|it| spans.known.gaps(it)).collect();
        spans.in_use.sort_unstable_by_key(|slab| slab.pages.start);
        Ok(spans)
    }

    /// Returns its pages.
    fn add(&mut self, span: Span) -> Range<u64> {
        let pages = span.pages().clone();
        if let Span::InUse(slab) = span {
            self.in_use.push(slab);
        }
        pages
    }
}
