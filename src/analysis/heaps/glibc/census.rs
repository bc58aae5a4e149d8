//! Goes through the whole of glibc's heap, and adds up what is in use and what is free.

use super::cached::{Cached, Finder};
use super::{Chunk, HEADER, Span, arenas, library_data, mapped};
use crate::analysis::heaps::Split;
use crate::target::{self, Page, WordReader};
use anyhow::{Result, ensure};
use foldhash::HashMap;
use procfs::process::{MMPermissions, MMapPath, MemoryMap};
use rangemap::RangeSet;
use std::ops::Range;

/// Blocks can start with any number of different pointers to constants. Beyond this many, those are not told apart.
const MOST_KINDS: usize = 1 << 18;

/// Blocks that are alike.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Kind {
    /// What the program may use of each.
    pub size: u64,
    /// The first word, if that points into a file, as a pointer to a C++ vtable does.
    pub first_word: Option<u64>,
    pub is_mapped: bool,
}

#[derive(Default)]
pub struct Census {
    pub split: Split,
    pub arenas: usize,
    /// The part of `split.free` that is not in the main arena.
    pub free_in_other_arenas: u64,
    /// The number of blocks in use.
    pub blocks: HashMap<Kind, u64>,
}

/// The resident pages of the heap, in order.
struct Resident(Vec<Range<u64>>);

impl Resident {
    fn bytes_in(&self, range: Range<u64>) -> u64 {
        let runs = self.0[self.0.partition_point(|run| run.end <= range.start)..].iter();
        let overlap = |run: &Range<u64>| run.end.min(range.end).saturating_sub(run.start.max(range.start));
        runs.take_while(|run| run.start < range.end).map(overlap).sum()
    }
}

fn whole_pages(range: &Range<u64>) -> Range<u64> {
    let page_size = procfs::page_size();
    range.start - range.start % page_size..range.end.next_multiple_of(page_size)
}

/// None if glibc's malloc has never been called.
pub fn census(reader: &mut WordReader, mappings: &[MemoryMap]) -> Result<Option<Census>> {
    let data = library_data(mappings);
    let arenas = arenas(reader, &data)?;
    let Some(main) = arenas.first() else { return Ok(None) };
    let main_spans = main.spans(reader)?;
    let heap_start = main_spans.first().map(|span| span.chunks.start);
    let mut spans = main_spans.clone();
    for arena in &arenas[1..] {
        spans.extend(arena.spans(reader)?);
    }

    let own: RangeSet<u64> = mappings.iter().filter(|it| is_private_memory(it)).map(target::range_of).collect();
    let mut heaps = RangeSet::new();
    for pages in spans.iter().map(|span| whole_pages(&span.chunks)) {
        let is_mapped = !pages.is_empty() && own.gaps(&pages).next().is_none();
        ensure!(is_mapped && !heaps.overlaps(&pages), "an arena is not all in one piece");
        heaps.insert(pages);
    }
    let used = mappings.iter().filter(|it| is_private_memory(it) && target::field(it, "Rss") > 0);
    let places: Vec<_> = used.flat_map(|it| heaps.gaps(&target::range_of(it)).collect::<Vec<_>>()).collect();
    let mapped = mapped::chunks(reader, &data, heap_start, &places)?;

    let mut census = Census { arenas: arenas.len(), ..Census::default() };
    census.split.memory = heaps.iter().chain(&mapped).cloned().collect();
    let mut resident = Resident(Vec::new());
    for range in census.split.memory.iter() {
        resident.0.extend(reader.page_map.runs(range.clone(), Page::is_present)?);
    }
    let of_files = mappings.iter().filter(|it| matches!(it.pathname, MMapPath::Path(_))).map(target::range_of);
    let mut counter = Counter { census, resident, files: of_files.collect(), main: heap_start.unwrap_or(0)..0 };
    counter.main.end = main_spans.first().map_or(0, |span| span.chunks.end);

    for chunk in mapped {
        let first_word = reader.word(chunk.start + HEADER)?;
        counter
            .add_used(Chunk { address: chunk.start, size: chunk.end - chunk.start, is_free: false, first_word }, true);
    }
    let finder = Finder::new(reader, &arenas, &heaps)?;
    counter.add_spans(reader, &spans, finder)?;
    Ok(Some(counter.finish()))
}

fn is_private_memory(mapping: &MemoryMap) -> bool {
    mapping.inode == 0 && mapping.perms.contains(MMPermissions::WRITE | MMPermissions::PRIVATE)
}

struct Counter {
    census: Census,
    resident: Resident,
    files: RangeSet<u64>,
    /// The main arena's chunks.
    main: Range<u64>,
}

impl Counter {
    fn add_spans(&mut self, reader: &mut WordReader, spans: &[Span], mut finder: Finder<'_>) -> Result<()> {
        for span in spans {
            span.walk(reader, u64::MAX, |chunk| {
                if chunk.is_free {
                    self.add_free((chunk.address, chunk.size));
                } else if chunk.size > HEADER {
                    self.add_used(chunk, false);
                    finder.note(chunk);
                }
            })?;
        }
        // These have been counted as in use.
        for (address, size) in finder.in_caches(reader).into_iter().chain(finder.in_fast_bins()?) {
            let count =
                self.census.blocks.entry(Kind { size: size - 8, first_word: None, is_mapped: false }).or_default();
            *count = count.saturating_sub(1);
            let bytes = self.add_free((address, size));
            self.census.split.used = self.census.split.used.saturating_sub(bytes);
        }
        Ok(())
    }

    fn add_used(&mut self, chunk: Chunk, is_mapped: bool) {
        self.census.split.used += self.resident.bytes_in(chunk.address..chunk.address + chunk.size);
        let blocks = &mut self.census.blocks;
        let first_word = Some(chunk.first_word).filter(|word| blocks.len() < MOST_KINDS && self.files.contains(word));
        // A block can use the first word of the next chunk, if there is one.
        let size = chunk.size - if is_mapped { HEADER } else { 8 };
        *blocks.entry(Kind { size, first_word, is_mapped }).or_default() += 1;
    }

    /// Returns how much of it is resident.
    fn add_free(&mut self, (address, size): Cached) -> u64 {
        let (page_size, end) = (procfs::page_size(), address + size);
        let bytes = self.resident.bytes_in(address..end);
        self.census.split.free += bytes;
        if !self.main.contains(&address) {
            self.census.free_in_other_arenas += bytes;
        }
        if size > page_size {
            let inner = (address + 3 * HEADER).next_multiple_of(page_size)..end - end % page_size;
            self.census.split.returnable += self.resident.bytes_in(inner);
        }
        bytes
    }

    fn finish(mut self) -> Census {
        let split = &mut self.census.split;
        split.bookkeeping = self.resident.bytes_in(0..u64::MAX).saturating_sub(split.used + split.free);
        self.census.blocks.retain(|_, count| *count > 0);
        self.census
    }
}
