//! The heap of mimalloc 3.
//!
//! Its pages are cut from large *arenas*, or have a mapping of their own. A page map of two levels,
//! to which a static variable points, leads from each slice to the record of its page.

use super::pages::{self, Layout, Page, Record, SLICE};
use crate::allocators::slabs::{
    self, Chained, Run, Survey, TRIES, is_address, joined, pages_around, slab_at, statics,
};
use crate::image::{Unreadable, WordReader};
use anyhow::{Result, bail};
use rangemap::RangeSet;
use std::collections::BTreeSet;
use std::ops::Range;

const LEAF_ENTRIES: u64 = 1 << 13;
/// The root has an entry for each leaf of an address space of up to 48 bits.
const ROOT_BITS: Range<u32> = 7..20;
/// Later releases put a header before the root.
const LONGEST_HEADER: usize = 16;
/// Enough to tell the layout by.
const PAGES_TO_TRY: usize = 256;
/// In place of a thread's id, in a page that no thread owns. The two low bits are flags.
const DETACHED: u64 = 8;
/// From 3.7 the state that was static has a mapping of its own, which is no larger than this.
const STATE_BYTES: u64 = 64 << 10;

/// None unless the data is that of mimalloc 3, and it has been used.
pub fn survey(
    reader: &mut WordReader,
    anonymous: &RangeSet<u64>,
    data: &Range<u64>,
) -> Result<Option<Survey>> {
    let pointers = statics::pointers(reader, data, |to| {
        to.is_multiple_of(4096) && anonymous.contains(&to)
    });
    let targets: BTreeSet<u64> = pointers.iter().map(|pointer| pointer.to).collect();
    let roots: Vec<_> = targets
        .iter()
        .filter_map(|&it| root_at(reader, it))
        .collect();
    if roots.is_empty() {
        return Ok(None);
    }
    let arenas = Arena::all(reader, &targets, data);
    let mut home = joined([data.clone()]);
    let states = arenas.iter().map(|arena| arena.state);
    home.extend(
        states
            .filter(|it| !data.contains(it))
            .map(|it| it..it + STATE_BYTES),
    );
    for root in roots {
        // Only with an arena is it sure to be mimalloc's.
        let (runs, tables) = match read_map(reader, &root, anonymous) {
            Err(_) if arenas.is_empty() => continue,
            map => map?,
        };
        let tried = || runs.iter().step_by(runs.len() / PAGES_TO_TRY + 1);
        let layout = pages::best_of(pages::OF_RELEASE_3, |layout| {
            let pages = tried().filter_map(|run| page_of(reader, layout, run).ok()?);
            pages.count()
        });
        if let Some(layout) = layout {
            let mut survey = read_pages(reader, layout, &runs, &home)?;
            survey.bookkeeping.extend(tables.iter().map(pages_around));
            for arena in arenas {
                survey.bookkeeping.insert(arena.header);
                survey.memory.insert(arena.range);
            }
            survey.memory.extend(survey.bookkeeping.iter().cloned());
            return Ok(Some(survey));
        }
    }
    if !arenas.is_empty() {
        bail!(Unreadable(super::UNKNOWN_BUILD));
    }
    Ok(None)
}

/// The first entry of the root is known by its leaf, which starts on the page after the root.
fn root_at(reader: &mut WordReader, start: u64) -> Option<Range<u64>> {
    let words = reader.words(start, LONGEST_HEADER).ok()?;
    (start..).step_by(8).zip(words).find_map(|(root, leaf)| {
        ROOT_BITS
            .map(|bits| root..root + (8 << bits))
            .find(|root| pages_around(root).end == leaf)
    })
}

/// The entries in the order of their records, and the memory of the map.
fn read_map(
    reader: &mut WordReader,
    root: &Range<u64>,
    anonymous: &RangeSet<u64>,
) -> Result<(Vec<Run>, RangeSet<u64>)> {
    let mut leaves = Vec::new();
    slabs::each_word(reader, root, slabs::has_entries, |at, leaf| {
        leaves.push(((at - root.start) / 8, leaf));
    })?;
    let mut runs = Vec::new();
    let mut tables = joined([root.clone()]);
    // The first leaf is for the null pointer, and may be shorter than the others.
    for (index, start) in leaves.into_iter().skip(1) {
        let leaf = start..start.saturating_add(8 * LEAF_ENTRIES);
        if is_address(start) && anonymous.contains(&start) && !tables.overlaps(&leaf) {
            slabs::add_runs(
                reader,
                &leaf,
                index * LEAF_ENTRIES * SLICE,
                SLICE,
                &mut runs,
            )?;
            tables.insert(leaf);
        }
    }
    runs.sort_unstable_by_key(|run| run.record);
    Ok((runs, tables))
}

/// None unless the record makes sense, and is of the page that starts in the run.
fn page_of(reader: &mut WordReader, layout: &Layout, run: &Run) -> Result<Option<Page>> {
    let page = layout.page(&Record::read(reader, run.record)?, None);
    Ok(page.filter(|page| run.addresses.contains(&page.slab.start)))
}

/// `home` is where the heaps are that mimalloc starts with.
fn read_pages(
    reader: &mut WordReader,
    layout: &'static Layout,
    runs: &[Run],
    home: &RangeSet<u64>,
) -> Result<Survey> {
    let mut survey = Survey::new(Box::new(|reader, slab| {
        Some(
            layout
                .page(&Record::read(reader, slab.record).ok()?, None)?
                .slab,
        )
    }));
    let mut records = Vec::new();
    let mut heaps = BTreeSet::new();
    let mut own_pages = Vec::new();
    for run in runs {
        let mut page = page_of(reader, layout, run);
        for _ in 1..TRIES {
            if matches!(page, Ok(None)) && !layout.is_unused(&Record::read(reader, run.record)?) {
                reader.forget();
                page = page_of(reader, layout, run);
            }
        }
        let Page { slab, heap, thread } = match page {
            Ok(Some(page)) => page,
            Ok(None) if layout.leaves_stale_entries => continue,
            _ => {
                survey.unknown.insert(run.addresses.clone());
                continue;
            }
        };
        if slab.free_count == slab.count {
            continue;
        }
        heaps.insert(heap);
        if !slab.pages.contains(&slab.record) {
            records.push(pages_around(&(slab.record..slab.record + 8)));
        }
        // Later releases allocate threads' heaps as blocks, from one that is no thread's.
        if thread & !3 == DETACHED && home.contains(&heap) {
            own_pages.push(slab.pages);
        } else {
            survey.slabs.push(slab);
        }
    }
    survey.slabs.sort_unstable_by_key(|slab| slab.pages.start);
    survey.memory = joined(survey.slabs.iter().map(|slab| slab.pages.clone()));
    survey.bookkeeping = joined(records);
    survey.bookkeeping.extend(own_pages.iter().cloned());
    heaps.retain(|heap| home.contains(heap));
    survey.structures = heaps.into_iter().map(pages::heap_at).collect();
    survey.cached = batched_blocks(reader, &survey.slabs, home, &own_pages);
    Ok(survey)
}

/// From 3.7 a thread gathers the blocks that it frees in other threads' pages. Its heap has a table
/// of batches, each with a page's record, the first and the last block, and their number.
fn batched_blocks(
    reader: &mut WordReader,
    slabs: &[Chained],
    home: &RangeSet<u64>,
    own_pages: &[Range<u64>],
) -> Vec<u64> {
    let mut batches = Vec::new();
    let mut latest = [(0, 0); 3];
    let mut visit = |at: u64, count: u64| {
        let [(start, record), (_, first), (_, last)] = latest;
        if start + 24 == at
            && count <= u16::MAX.into()
            && let Some(slab) = slab_at(slabs, first)
            && slab.record == record
            && count <= slab.count
        {
            batches.push((slab, first, last, count));
        }
        latest = [latest[1], latest[2], (at, count)];
    };
    reader.forget();
    for range in home.iter().chain(own_pages) {
        statics::each_written(reader, range, &mut visit);
    }
    let mut blocks = Vec::new();
    for (slab, first, last, count) in batches {
        let is_block = |&block: &u64| slab.has_block_at(block);
        let next = |&block: &u64| reader.word(block).ok().filter(is_block);
        let chain = std::iter::successors(Some(first).filter(is_block), next);
        let batch: Vec<u64> = chain.take(count as usize).collect();
        if batch.last() == Some(&last) {
            blocks.extend(batch);
        }
    }
    blocks
}

struct Arena {
    range: Range<u64>,
    header: Range<u64>,
    /// The structure that lists the arenas.
    state: u64,
}

impl Arena {
    /// `targets` are what the data points to. Each may be an arena, or a state that has their
    /// number in its fourth word, and then their addresses.
    fn all(reader: &mut WordReader, targets: &BTreeSet<u64>, data: &Range<u64>) -> Vec<Self> {
        const MOST: u64 = 160;
        let mut records = targets.clone();
        for &state in targets {
            if let Ok(count @ ..=MOST) = reader.word(state + 24) {
                records.extend(reader.words(state + 32, count as usize).unwrap_or_default());
            }
        }
        records
            .into_iter()
            .filter_map(|record| Self::at(reader, record))
            .filter(|arena| data.contains(&arena.state) || targets.contains(&arena.state))
            .collect()
    }

    /// Its record is in its header, and points back to the state. A little later it has the
    /// number of slices in the arena and in the header, in later releases after the arena's start.
    fn at(reader: &mut WordReader, record: u64) -> Option<Self> {
        /// From 32 MiB to 16 GiB.
        const SLICES: Range<u64> = 512..(1 << 18) + 1;
        if !is_address(record) || !record.is_multiple_of(SLICE) {
            return None;
        }
        let words = reader.words(record, 9).ok()?;
        words[3..].windows(3).find_map(|fields| {
            let &[before, slices, header_slices] = fields else {
                return None;
            };
            if !SLICES.contains(&slices) || !(1..slices).contains(&header_slices) {
                return None;
            }
            let is_start =
                before.is_multiple_of(SLICE) && record.wrapping_sub(before) < header_slices * SLICE;
            let start = if is_start { before } else { record };
            Some(Self {
                range: start..start + slices * SLICE,
                header: start..start + header_slices * SLICE,
                state: words[3],
            })
        })
    }
}
