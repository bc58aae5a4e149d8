//! The large blocks, each of which glibc maps by itself. It keeps no list of them, but only their
//! number and their sum.

use super::arena::{Arena, HEADER};
use super::parameters::Stated;
use super::subset;
use crate::image::{Page, WordReader};
use anyhow::{Context, Result};
use rangemap::RangeSet;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

const IS_MAPPED: u64 = 2;
/// Of a block that has been moved. It limits the search for its header.
const LARGEST_ALIGNMENT: u64 = 4 << 20;
/// The largest block that a program can keep on mapping anew, before glibc moves such to the heap.
const MOST_CHANGE: u64 = 32 << 20;

#[derive(Clone)]
pub struct Mapped {
    pub pages: Range<u64>,
    /// It is further in if the block is aligned.
    pub header: u64,
}

/// `mappings` are those with anonymous pages in use, and `room` is all the anonymous memory that is
/// in no arena. A chunk can span several mappings, since a call such as madvise on a part of it
/// splits its own.
pub fn chunks(
    reader: &mut WordReader,
    main: &Arena,
    stated: &Stated,
    mappings: &[Range<u64>],
    room: &RangeSet<u64>,
) -> Result<Vec<Mapped>> {
    if stated.count == 0 {
        return Ok(Vec::new());
    }
    let mut search = Search {
        reader,
        room,
        stated,
        is_from_2_43: !main.has_fast_bins(),
        borders: mappings
            .iter()
            .flat_map(|mapping| [mapping.start, mapping.end])
            .collect(),
        candidates: BTreeMap::new(),
        covered: RangeSet::new(),
        failure: None,
    };
    // Most begin a mapping, or follow one another.
    for mapping in mappings {
        let mut next = mapping.start;
        while let Some(end) = search.try_at(next) {
            next = end;
        }
    }
    if let Some(chunks) = search.choose(0) {
        return Ok(chunks);
    }
    // The others lie where the kernel has merged two mappings. One of those can be a vast
    // reservation, whose page map is slow to read, so the ends come first.
    let ends = mappings
        .iter()
        .map(|it| it.end.saturating_sub(stated.bytes).max(it.start)..it.end);
    for place in ends.chain(mappings.iter().cloned()) {
        if let Some(chunks) = search.look_in(place, Inside::Skipped)? {
            return Ok(chunks);
        }
    }
    if search.candidates.len() == stated.count
        && let Some(chunks) = search.choose_despite_drift()
    {
        return Ok(chunks);
    }
    // A false one may lie over a real one.
    for place in search.covered.clone() {
        if let Some(chunks) = search.look_in(place, Inside::Searched)? {
            return Ok(chunks);
        }
    }
    if let Some(chunks) = search.choose_despite_drift() {
        return Ok(chunks);
    }
    // If one could be in swap, the reader's refusal is the better reason.
    for mapping in mappings {
        if let Some(run) = search
            .reader
            .page_map
            .runs(mapping.clone(), Page::is_swapped)?
            .first()
        {
            search.try_at(run.start);
        }
    }
    match search.failure.take() {
        Some(failure) => Err(failure),
        None => search
            .choose_despite_changes()
            .context("its mapped blocks do not add up to what it states"),
    }
}

/// What is done with the pages inside a candidate.
#[derive(Clone, Copy, PartialEq)]
enum Inside {
    Skipped,
    Searched,
}

struct Search<'a> {
    reader: &'a mut WordReader,
    room: &'a RangeSet<u64>,
    stated: &'a Stated,
    is_from_2_43: bool,
    /// Where the mappings begin and end.
    borders: BTreeSet<u64>,
    /// All that looks like a chunk, by its start.
    candidates: BTreeMap<u64, Mapped>,
    covered: RangeSet<u64>,
    /// Why a page could not be read. That matters only if the chunks are not all found elsewhere.
    failure: Option<anyhow::Error>,
}

impl Search<'_> {
    /// Returns the chunks, if they are then all known.
    fn look_in(&mut self, place: Range<u64>, inside: Inside) -> Result<Option<Vec<Mapped>>> {
        let before = self.candidates.len();
        for run in self.reader.page_map.runs(place, Page::is_present)? {
            for page in run.step_by(procfs::page_size() as usize) {
                if inside == Inside::Searched || !self.covered.contains(&page) {
                    self.try_at(page);
                }
            }
        }
        Ok(if self.candidates.len() > before {
            self.choose(0)
        } else {
            None
        })
    }

    /// If a new candidate begins there, notes it and returns its end.
    fn try_at(&mut self, address: u64) -> Option<u64> {
        if self.candidates.contains_key(&address) {
            return None;
        }
        let chunk = self.chunk_at(address).unwrap_or_else(|error| {
            self.failure.get_or_insert(error);
            None
        })?;
        let end = chunk.pages.end;
        self.covered.insert(chunk.pages.clone());
        self.candidates.insert(address, chunk);
        Some(end)
    }

    fn chunk_at(&mut self, start: u64) -> Result<Option<Mapped>> {
        let Some(room) = self.room.get(&start).map(|room| room.end - start) else {
            return Ok(None);
        };
        let Some(first_size) = self.whole_size(start, start)? else {
            return Ok(None);
        };
        let (header, size) = self
            .aligned_header(start, first_size.min(room))?
            .unwrap_or((start, first_size));
        Ok((size <= room.min(self.stated.bytes)).then(|| Mapped {
            pages: start..start + size,
            header,
        }))
    }

    /// The size of the pages from `start`, if `header` is that of a chunk in them. It has its own
    /// distance from their start, and then that to their end. From 2.43, that leaves room for one
    /// more header.
    fn whole_size(&mut self, start: u64, header: u64) -> Result<Option<u64>> {
        let before = self.reader.word(header)?;
        let after = self.reader.word(header + 8)?.wrapping_sub(IS_MAPPED);
        let spare = if self.is_from_2_43 { HEADER } else { 0 };
        let size = before
            .checked_add(after)
            .and_then(|size| size.checked_add(spare));
        Ok(size.filter(|size| {
            size.is_multiple_of(procfs::page_size()) && before == header - start && after > 0
        }))
    }

    /// To align a block, glibc gives it a second header. The first stays, but realloc does not keep
    /// it up to date.
    fn aligned_header(&mut self, start: u64, reach: u64) -> Result<Option<(u64, u64)>> {
        // Nothing is ever written between the two, and that spares most chunks the search.
        if ![0, HEADER].contains(&self.reader.word(start + HEADER)?) {
            return Ok(None);
        }
        let nearest_block = start
            + if self.is_from_2_43 {
                2 * HEADER
            } else {
                3 * HEADER
            };
        let alignments = (5..48)
            .map(|bits| 1 << bits)
            .take_while(|&alignment| alignment < reach);
        let aligned =
            alignments.map(|alignment| nearest_block.next_multiple_of(alignment) - HEADER);
        // Once realloc has moved it, a block is aligned only to a page. Its header then ends the
        // next page that is used.
        let page_size = procfs::page_size();
        let used = self.reader.page_map.runs(
            start + page_size..start + reach.min(LARGEST_ALIGNMENT),
            Page::is_present,
        )?;
        for header in aligned.chain(used.first().map(|run| run.start + page_size - HEADER)) {
            // A page that cannot be read is a part of the block, or the sum will show that it was
            // not.
            if let Ok(Some(size)) = self.whole_size(start, header) {
                return Ok(Some((header, size)));
            }
        }
        Ok(None)
    }

    /// In 2.43 and 2.44, each mremap leaves the stated sum 16 bytes too high, for good. Once every
    /// candidate is known, those whose sum comes nearest to it are the best there is.
    fn choose_despite_drift(&self) -> Option<Vec<Mapped>> {
        let drifts =
            (0..=self.stated.bytes.checked_ilog2()? + 1).map(|bits| 1_u64.unbounded_shl(bits));
        drifts
            .filter(|&drift| self.is_from_2_43 && drift >= procfs::page_size())
            .find_map(|drift| self.choose(drift))
    }

    /// A process that runs can map and unmap a few between our reads. Those that are well placed
    /// are then taken for real, if they come near to the stated sum.
    fn choose_despite_changes(&self) -> Option<Vec<Mapped>> {
        let mut taken = RangeSet::new();
        let mut chunks = Vec::new();
        for (_, chunk) in self
            .ranked()
            .into_iter()
            .filter(|&(good_ends, _)| good_ends > 0)
        {
            if !taken.overlaps(&chunk.pages) {
                taken.insert(chunk.pages.clone());
                chunks.push(chunk.clone());
            }
        }
        let bytes: u64 = taken.iter().map(|pages| pages.end - pages.start).sum();
        (bytes.abs_diff(self.stated.bytes) <= MOST_CHANGE.max(self.stated.bytes / 20))
            .then_some(chunks)
    }

    /// The real chunks, if they are all among the candidates. Their sum may be up to `drift` short
    /// of the stated pages.
    fn choose(&self, drift: u64) -> Option<Vec<Mapped>> {
        let count = self.stated.count;
        let bytes = self.stated.bytes - self.stated.bytes % procfs::page_size();
        if self.candidates.len() < count {
            return None;
        }
        let candidates: Vec<_> = self.ranked().into_iter().map(|(_, chunk)| chunk).collect();
        let ranges: Vec<_> = candidates.iter().map(|chunk| chunk.pages.clone()).collect();
        let chosen = subset::choose(&ranges, count, bytes.saturating_sub(drift)..=bytes)?;
        Some(
            chosen
                .into_iter()
                .map(|index| candidates[index].clone())
                .collect(),
        )
    }

    /// The likeliest first. The kernel puts a new mapping against an old one, so a real chunk
    /// mostly has a neighbour or a border at each end. Each comes with the number of such ends.
    fn ranked(&self) -> Vec<(u8, &Mapped)> {
        let ends: BTreeSet<u64> = self
            .candidates
            .values()
            .map(|chunk| chunk.pages.end)
            .collect();
        let mut ranked = Vec::new();
        for chunk @ Mapped { pages, .. } in self.candidates.values() {
            let starts_well = self.borders.contains(&pages.start) || ends.contains(&pages.start);
            let ends_well =
                self.borders.contains(&pages.end) || self.candidates.contains_key(&pages.end);
            ranked.push((u8::from(starts_well) + u8::from(ends_well), chunk));
        }
        ranked.sort_by_key(|&(good_ends, chunk)| {
            Reverse((good_ends, chunk.pages.end - chunk.pages.start))
        });
        ranked
    }
}
