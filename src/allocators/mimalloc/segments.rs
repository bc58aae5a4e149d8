//! The heap of mimalloc 2.
//!
//! Its memory is in aligned *segments* of 32 MiB, or more for a huge block. A segment starts with a
//! header, and then a record for each of its slices. Nothing lists the segments, but each header has
//! its own address mixed with a random cookie that is in the static main heap.

use super::pages::{self, Layout, Page, Record, SLICE};
use crate::allocators::slabs::{
    ADDRESS_LIMIT, Survey, TRIES, is_address, joined, slab_at, statics,
};
use crate::image::{self, Unreadable, WordReader};
use anyhow::{Context, Result};
use foldhash::HashMap;
use procfs::process::MemoryMap;
use std::collections::BTreeSet;
use std::ops::Range;

const SEGMENT: u64 = 32 << 20;
const MOST_RECORDS: u64 = SEGMENT / SLICE;
const HEADER_WORDS: usize = 48;
/// Enough to tell the layout by.
const SEGMENTS_TO_TRY: usize = 8;

// A heap has a table of pages by size, and then a queue for each size class. A queue ends with the
// size of its blocks.
const TABLE_BYTES: u64 = 129 * 8;
const QUEUE_BYTES: u64 = 24;
const QUEUES: u64 = 75;
const FIRST_SIZES: [u64; 16] = [
    8, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224,
];
/// The cookie is within so many words before the table, or after the queues.
const COOKIE_WITHIN: usize = 40;

struct Segment {
    range: Range<u64>,
    is_unused: bool,
    header_slices: u64,
    records: u64,
    record_count: u64,
}

/// What a segment holds. The rest of it is free.
#[derive(Default)]
struct Contents {
    pages: Vec<Page>,
    unknown: Vec<Range<u64>>,
}

impl Segment {
    fn at(reader: &mut WordReader, start: u64, cookies: &BTreeSet<u64>) -> Option<Self> {
        let words = reader.words(start, HEADER_WORDS).ok()?;
        let cookie = (1..HEADER_WORDS).find(|&it| cookies.contains(&(words[it] ^ start)))?;
        // Later releases have two links after the cookie.
        [cookie + 1, cookie + 3].into_iter().find_map(|index| {
            let &[
                slices,
                header_slices,
                _kind,
                record_count,
                _thread,
                first_record,
            ] = words.get(index..index + 6)?
            else {
                return None;
            };
            let fits = slices < ADDRESS_LIMIT / SLICE
                && (1..record_count).contains(&header_slices)
                && record_count <= slices.min(MOST_RECORDS)
                && first_record == header_slices;
            fits.then(|| Self {
                range: start..start + slices * SLICE,
                is_unused: words[cookie - 1] == 0,
                header_slices,
                records: start + 8 * (index as u64 + 5),
                record_count,
            })
        })
    }

    fn contents(&self, reader: &mut WordReader, layout: &Layout) -> Contents {
        let record_at = |index| self.records + 8 * layout.words as u64 * index;
        reader.fetch(&(self.records..record_at(self.record_count + 1)));
        let mut contents = Contents::default();
        let mut index = self.header_slices;
        while index < self.record_count {
            let start = self.range.start + index * SLICE;
            let record = Record::read(reader, record_at(index)).ok();
            let count = record.as_ref().and_then(Record::slice_count);
            let count = count.filter(|count| start + count * SLICE <= self.range.end);
            let (Some(record), Some(count)) = (record, count) else {
                // The next page starts at the next record that has a count.
                contents.unknown.push(start..start + SLICE);
                index += 1;
                continue;
            };
            let slices = start..start + count * SLICE;
            if !layout.is_unused(&record) {
                match layout.page(&record, Some(&slices)) {
                    Some(page) => contents.pages.push(page),
                    None => contents.unknown.push(slices),
                }
            }
            index += count;
        }
        contents
    }

    fn steady_contents(&self, reader: &mut WordReader, layout: &Layout) -> Contents {
        let mut contents = self.contents(reader, layout);
        for _ in 1..TRIES {
            if !contents.unknown.is_empty() {
                contents = self.contents(reader, layout);
            }
        }
        contents
    }
}

/// None unless the data is that of mimalloc 2, and it has been used.
pub fn survey(
    reader: &mut WordReader,
    mappings: &[MemoryMap],
    data: &Range<u64>,
) -> Result<Option<Survey>> {
    let cookies = possible_cookies(reader, data);
    if cookies.is_empty() {
        return Ok(None);
    }
    let segments = find_segments(reader, mappings, &cookies);
    let in_use = || segments.iter().filter(|segment| !segment.is_unused);
    if in_use().next().is_none() {
        return Ok(None);
    }
    let layout = pages::best_of(pages::OF_RELEASE_2, |layout| {
        let tried = in_use().take(SEGMENTS_TO_TRY);
        tried
            .map(|it| it.contents(reader, layout).pages.len())
            .sum()
    })
    .context(Unreadable(super::UNKNOWN_BUILD))?;

    let mut survey = Survey::new(Box::new(|reader, slab| {
        let record = Record::read(reader, slab.record).ok()?;
        let is_same = record.slice_count()? * SLICE == slab.pages.end - slab.pages.start;
        Some(
            layout
                .page(&record, Some(&slab.pages))
                .filter(|_| is_same)?
                .slab,
        )
    }));
    survey.memory = joined(segments.iter().map(|it| it.range.clone()));
    for arena in arenas(reader, mappings, data) {
        for gap in survey.memory.gaps(&arena) {
            // A segment whose header is in swap may be in use, and may be huge.
            let mut starts =
                (gap.start.next_multiple_of(SEGMENT)..gap.end).step_by(SEGMENT as usize);
            let unread = starts.find(|&start| reader.word(start).is_err());
            survey.unknown.extend(unread.map(|start| start..gap.end));
        }
        survey.memory.insert(arena);
    }
    let mut heaps = BTreeSet::new();
    for segment in in_use() {
        let start = segment.range.start;
        survey
            .bookkeeping
            .insert(start..start + segment.header_slices * SLICE);
        let contents = segment.steady_contents(reader, layout);
        survey.unknown.extend(contents.unknown);
        for page in contents.pages {
            heaps.insert(page.heap);
            survey.slabs.push(page.slab);
        }
    }
    // The pages of a thread that has ended have no heap.
    for heap in heaps.into_iter().filter(|&heap| is_address(heap)) {
        survey.structures.insert(pages::heap_at(heap));
        add_delayed_blocks(reader, heap + layout.delayed_free, &mut survey);
    }
    Ok(Some(survey))
}

/// The large words around the queues of each heap in the data.
fn possible_cookies(reader: &mut WordReader, data: &Range<u64>) -> BTreeSet<u64> {
    let last = FIRST_SIZES.len() - 1;
    let mut cookies = BTreeSet::new();
    for found in statics::words(reader, data, |_, word| word == FIRST_SIZES[last]) {
        let first_size = found.at.saturating_sub(last as u64 * QUEUE_BYTES);
        let places = (first_size..).step_by(QUEUE_BYTES as usize);
        let mut sizes = FIRST_SIZES.into_iter().zip(places);
        if !sizes.all(|(size, place)| reader.word(place).is_ok_and(|word| word == size)) {
            continue;
        }
        let queues = first_size.saturating_sub(QUEUE_BYTES - 8);
        let before = queues.saturating_sub(TABLE_BYTES + 8 * COOKIE_WITHIN as u64);
        for start in [before, queues + QUEUES * QUEUE_BYTES] {
            let words = reader.words(start, COOKIE_WITHIN).unwrap_or_default();
            cookies.extend(words.into_iter().filter(|&word| word > u32::MAX.into()));
        }
    }
    cookies
}

/// In order.
fn find_segments(
    reader: &mut WordReader,
    mappings: &[MemoryMap],
    cookies: &BTreeSet<u64>,
) -> Vec<Segment> {
    let anonymous = statics::anonymous(mappings);
    let mut segments = Vec::new();
    let mut start = 0;
    for mapping in mappings.iter().filter(|it| statics::is_writable(it)) {
        let range = image::range_of(mapping);
        if !anonymous.contains(&range.start) {
            continue;
        }
        start = range.start.max(start).next_multiple_of(SEGMENT);
        while start < range.end {
            let mut end = start + SEGMENT;
            if let Some(mut segment) = Segment::at(reader, start, cookies) {
                // The rest of a huge segment that has been freed may be another's by now.
                if segment.is_unused {
                    segment.range.end = segment.range.end.min(end);
                }
                end = segment.range.end.next_multiple_of(SEGMENT);
                segments.push(segment);
            }
            start = end;
        }
    }
    segments
}

/// From 2.1, segments are cut from arenas, where freed ones stay resident for a while. A static
/// record has each arena's start, how many segments fit, and the words in a bitmap of those. Three
/// words before, it has the mapping that the arena is in.
fn arenas(reader: &mut WordReader, mappings: &[MemoryMap], data: &Range<u64>) -> Vec<Range<u64>> {
    let anonymous = statics::anonymous(mappings);
    let is_start = |to: u64| to.is_multiple_of(SEGMENT) && anonymous.contains(&to);
    let starts = statics::pointers(reader, data, is_start).into_iter();
    starts
        .filter_map(|pointer| {
            let [base, _, _, start, count, bitmap_words] =
                reader.words(pointer.at.checked_sub(24)?, 6).ok()?[..]
            else {
                return None;
            };
            let fits = start.wrapping_sub(base) < SEGMENT
                && (1..ADDRESS_LIMIT / SEGMENT).contains(&count)
                && bitmap_words == count.div_ceil(64);
            fits.then(|| start..start + count * SEGMENT)
        })
        .collect()
}

/// The first block that another thread frees in a page goes on a chain of the page's heap. So a
/// chain that keeps to one page has been taken apart, and leads through the program's pointers.
fn add_delayed_blocks(reader: &mut WordReader, head: u64, survey: &mut Survey) {
    /// A page that moves to another heap can get a second.
    const MOST_OF_A_PAGE: u8 = 2;
    let mut counts = HashMap::<u64, u8>::default();
    let mut link = head;
    reader.forget();
    while let Ok(block) = reader.word(link)
        && let Some(slab) = slab_at(&survey.slabs, block)
        && slab.has_block_at(block)
    {
        let count = counts.entry(slab.record).or_default();
        if *count == MOST_OF_A_PAGE {
            return;
        }
        *count += 1;
        survey.cached.push(block);
        link = block;
    }
}
