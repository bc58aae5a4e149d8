//! The heap of gperftools' tcmalloc.
//!
//! tcmalloc divides its memory into *spans* of whole pages. A span is free, or is one large block,
//! or is cut into small blocks of one size class. Each has a record in the metadata, and a page map
//! leads from its pages to that record. A free small block is on a chain of its span, or of a cache.

use super::caches::{CACHE_BYTES, Caches};
use super::classes::Classes;
use super::own_block;
use super::page_map::PageMap;
use super::spans::{RECORD_BYTES, Records, Span, Spans};
use crate::allocators::heap::Census;
use crate::allocators::slabs::{self, Survey, joined, pages_around, statics, without};
use crate::image::{self, Unreadable, WordReader};
use anyhow::{Context, Result};
use procfs::process::{MMapPath, MemoryMap};
use rangemap::RangeSet;
use std::ops::Range;

/// tcmalloc takes the memory for its metadata from the kernel in pieces of this size.
const METADATA_CHUNK: u64 = 8 << 20;

pub fn list(
    reader: &mut WordReader,
    mappings: &[MemoryMap],
    most_blocks: usize,
) -> Result<Option<Census>> {
    let mut surveys = Vec::new();
    for data in statics::large_enough(mappings) {
        if let Some(classes) = Classes::find(reader, &data)
            && !classes.some_spans(reader).is_empty()
        {
            surveys.push(survey(reader, mappings, &data, &classes)?);
        }
    }
    slabs::census_of(surveys, reader, mappings, most_blocks)
}

fn survey(
    reader: &mut WordReader,
    mappings: &[MemoryMap],
    data: &Range<u64>,
    classes: &Classes,
) -> Result<Survey> {
    let anonymous = statics::anonymous(mappings);
    let page_map = PageMap::find(reader, data, &anonymous, classes).context(Unreadable(
        "tcmalloc's map of its pages is missing, or is of a version or build that is not known",
    ))?;
    let records = Records {
        page_bits: page_map.page_bits,
        sizes: classes.sizes.clone(),
    };
    let (mut runs, mut tables) = page_map.runs(reader)?;
    runs.sort_unstable_by_key(|run| run.record);
    let spans = Spans::read(reader, &page_map, &records, &runs)?;
    let pages = &spans.known | &spans.doubtful;

    let mut caches = Caches::new(classes, &anonymous);
    caches.add_transfer_caches(reader);
    let threads = caches.add_thread_caches(reader, data, &pages);
    tables.extend(threads.iter().map(|&cache| cache..cache + CACHE_BYTES));
    let of_records = runs.iter().map(|run| run.record..run.record + RECORD_BYTES);
    tables.extend(joined(of_records.map(|record| pages_around(&record))));

    let mut survey = Survey::new(Box::new(move |reader, slab| {
        match records.read(reader, slab.record) {
            Ok(Some(Span::InUse(slab))) => Some(slab),
            _ => None,
        }
    }));
    survey.bookkeeping = metadata(&tables, &pages, mappings);
    survey.memory = (&pages | &survey.bookkeeping)
        .iter()
        .map(pages_around)
        .collect();
    survey.structures = RangeSet::from_iter([page_map.root, classes.central_lists.clone()]);
    survey.unknown = spans.doubtful;
    survey.slabs = spans.in_use;
    survey.slabs.retain(|slab| {
        let is_doubtful = slab.count > 1 && caches.doubtful_sizes.contains(&slab.size);
        if is_doubtful {
            survey.unknown.insert(slab.pages.clone());
        }
        !is_doubtful
    });
    survey.cached = caches.blocks;
    let own = own_block::find(reader, mappings, data.start, &survey.slabs);
    survey.cached.extend(own);
    Ok(survey)
}

/// Nothing lists the chunks of metadata, but they are the gaps between spans that hold `tables`. A
/// gap that is too long for a chunk also has a mapping of the program's, unless it came from `brk`.
fn metadata(
    tables: &RangeSet<u64>,
    spans: &RangeSet<u64>,
    mappings: &[MemoryMap],
) -> RangeSet<u64> {
    /// Room for the alignment of what comes before and after a chunk.
    const SLACK: u64 = 256 << 10;
    let mut all: RangeSet<u64> = tables.iter().map(pages_around).collect();
    for mapping in mappings {
        let whole = image::range_of(mapping);
        if !tables.overlaps(&whole) {
            continue;
        }
        for gap in spans.gaps(&whole).filter(|gap| tables.overlaps(gap)) {
            if mapping.pathname == MMapPath::Heap || gap.end - gap.start <= METADATA_CHUNK + SLACK {
                all.extend(tables.overlapping(&gap).map(|table| {
                    let start = table.start.saturating_sub(METADATA_CHUNK);
                    start.max(gap.start)..(table.end + METADATA_CHUNK).min(gap.end)
                }));
            }
        }
    }
    without(&all, spans)
}
