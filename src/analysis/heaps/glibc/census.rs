//! Goes through the whole of glibc's heap, and adds up what is in use and what is free.

use super::cached::{Cached, Finder};
use super::mapped::Mapped;
use super::{Chunk, HEADER, SMALLEST_CHUNK, UNKNOWN_WORD, arenas, library_data, mapped, parameters};
use crate::analysis::heaps::{Resident, Split};
use crate::model::Totals;
use crate::target::{self, WordReader};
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
    /// The first word, if that is aligned and points into a file, as a pointer to a C++ vtable does.
    pub first_word: Option<u64>,
    /// The least that can have been asked for.
    pub smallest_request: u64,
}

impl Kind {
    fn in_arena(chunk_size: u64, first_word: Option<u64>) -> Self {
        // A block can use the first word of the next chunk.
        let size = chunk_size - 8;
        Self { size, first_word, smallest_request: if size < SMALLEST_CHUNK { 0 } else { size - (HEADER - 1) } }
    }

    /// It is rounded up to whole pages, and has room to be aligned. Either can be nearly all of it.
    fn mapped(chunk: Chunk, first_word: Option<u64>) -> Self {
        let (size, alignment) = (chunk.size.saturating_sub(HEADER), 1 << (chunk.address + HEADER).trailing_zeros());
        let most_slack = procfs::page_size() + alignment + 2 * HEADER;
        Self { size, first_word, smallest_request: if most_slack > size / 2 { 0 } else { size / 2 } }
    }
}

#[derive(Default)]
pub struct Census {
    pub split: Split,
    pub arenas: usize,
    /// The part of `split.free` that is not in the main arena.
    pub free_in_other_arenas: u64,
    /// The blocks in use: their number, and their resident bytes.
    pub blocks: HashMap<Kind, Totals>,
}

fn whole_pages(range: &Range<u64>) -> Range<u64> {
    let page_size = procfs::page_size();
    range.start - range.start % page_size..range.end.next_multiple_of(page_size)
}

/// None if glibc's malloc has never been called.
pub fn count(reader: &mut WordReader, mappings: &[MemoryMap]) -> Result<Option<Count>> {
    let data = library_data(mappings);
    let arenas = arenas(reader, &data)?;
    let Some(main_arena) = arenas.first() else { return Ok(None) };
    let mut spans = main_arena.spans(reader)?;
    let main = spans.first().map(|span| span.chunks.clone());
    for arena in &arenas[1..] {
        spans.extend(arena.spans(reader)?);
    }

    // A program can protect a part of a block, so any protection will do.
    let anonymous = || mappings.iter().filter(|it| it.inode == 0 && it.perms.contains(MMPermissions::PRIVATE));
    let (mut room, mut heaps) = (anonymous().map(target::range_of).collect::<RangeSet<u64>>(), RangeSet::new());
    for pages in spans.iter().map(|span| whole_pages(&span.chunks)) {
        ensure!(!pages.is_empty() && room.gaps(&pages).next().is_none(), "an arena is not all in one piece");
        room.remove(pages.clone());
        heaps.insert(pages);
    }
    let in_use = anonymous().filter(|it| target::field(it, "Rss") > 0);
    let in_use: Vec<_> = in_use.flat_map(|it| heaps.gaps(&target::range_of(it)).collect::<Vec<_>>()).collect();
    let stated = parameters::mapped(reader, &data, main.as_ref().map(|main| main.start))?;
    let mapped = mapped::chunks(reader, main_arena, &stated, &in_use, &room)?;

    let mut census = Census { arenas: arenas.len(), ..Census::default() };
    census.split.memory = heaps.iter().chain(mapped.iter().map(|chunk| &chunk.pages)).cloned().collect();
    let resident = Resident::of(&reader.page_map, &census.split.memory, mappings)?;
    let files = mappings.iter().filter(|it| matches!(it.pathname, MMapPath::Path(_))).map(target::range_of);
    let files = files.collect::<RangeSet<u64>>().into_iter().collect();
    let finder = Finder::new(reader, &arenas, &census.split.memory)?;
    let mut count = Count {
        census,
        resident,
        files,
        main: main.unwrap_or_default(),
        finder,
        free: Vec::new(),
        cached: Vec::new(),
        mapped: HashMap::default(),
        row: None,
    };

    for Mapped { pages, header: address } in mapped {
        let first_word = reader.word(address + HEADER).unwrap_or(UNKNOWN_WORD);
        let chunk = Chunk { address, size: pages.end - address, is_free: false, first_word };
        count.add_used(chunk, true);
        count.mapped.insert(address, chunk);
    }
    for span in &spans {
        span.walk(reader, u64::MAX, |chunk| count.add(chunk))?;
    }
    count.end_row();
    count.cached = count.finder.in_caches(reader);
    Ok(Some(count))
}

/// All that has to be read from the process. The rest of the work waits until that runs again.
pub struct Count {
    census: Census,
    resident: Resident,
    /// In order.
    files: Vec<Range<u64>>,
    /// The main arena's chunks.
    main: Range<u64>,
    finder: Finder,
    free: Vec<Cached>,
    /// These have been counted as in use.
    cached: Vec<Cached>,
    /// By the address of the header.
    mapped: HashMap<u64, Chunk>,
    row: Option<Row>,
}

/// The latest chunks, which are alike and follow one another. A GiB holds tens of millions of small ones, and to count
/// them by the row keeps the pause short.
struct Row {
    kind: Kind,
    chunks: Range<u64>,
    count: u64,
}

impl Count {
    pub fn memory(&self) -> &RangeSet<u64> {
        &self.census.split.memory
    }

    // As calls, the steps that each chunk takes would lengthen the pause by a tenth.
    #[inline(always)]
    fn add(&mut self, chunk: Chunk) {
        if chunk.is_free {
            self.free.push((chunk.address, chunk.size));
        } else if chunk.size > HEADER {
            self.add_used(chunk, false);
            self.finder.note(chunk);
        }
    }

    #[inline(always)]
    fn add_used(&mut self, chunk: Chunk, is_mapped: bool) {
        let has_room = self.census.blocks.len() < MOST_KINDS;
        let first_word = Some(chunk.first_word).filter(|&word| has_room && self.may_lead_to_a_vtable(word));
        let kind = if is_mapped { Kind::mapped(chunk, first_word) } else { Kind::in_arena(chunk.size, first_word) };
        let end = chunk.address + chunk.size;
        match &mut self.row {
            Some(row) if row.kind == kind && row.chunks.end == chunk.address => {
                row.chunks.end = end;
                row.count += 1;
            }
            _ => {
                self.end_row();
                self.row = Some(Row { kind, chunks: chunk.address..end, count: 1 });
            }
        }
    }

    /// The search is the dearest step of the walk, and the alignment spares most blocks that.
    fn may_lead_to_a_vtable(&self, word: u64) -> bool {
        let file = || self.files.get(self.files.partition_point(|file| file.end <= word));
        word.is_multiple_of(8) && file().is_some_and(|file| file.start <= word)
    }

    fn end_row(&mut self) {
        if let Some(Row { kind, chunks, count }) = self.row.take() {
            *self.census.blocks.entry(kind).or_default() += Totals::new(self.resident.bytes_in(&chunks), count);
        }
    }

    pub fn finish(self) -> Result<Census> {
        let Self { mut census, resident, main, finder, mut free, mut cached, mapped, .. } = self;
        cached.extend(finder.in_fast_bins()?);
        cached.sort_unstable();
        for (address, size) in &mut cached {
            // From 2.43, a thread's cache can keep a mapped chunk too.
            let mapped = mapped.get(address);
            *size = mapped.map_or(*size, |chunk| chunk.size);
            let kind = mapped.map_or_else(|| Kind::in_arena(*size, None), |&chunk| Kind::mapped(chunk, None));
            let alike = census.blocks.entry(kind).or_default();
            alike.count = alike.count.saturating_sub(1);
            alike.bytes = alike.bytes.saturating_sub(resident.bytes_in(&(*address..*address + *size)));
        }
        census.blocks.retain(|_, alike| alike.count > 0);

        // malloc_trim first merges the chunks of the fast bins with their neighbours.
        free.extend(cached);
        free.sort_unstable();
        let (split, page_size) = (&mut census.split, procfs::page_size());
        for neighbours in free.chunk_by(|&(address, size), &(next, _)| address + size == next) {
            let start = neighbours[0].0;
            let end = start + neighbours.iter().map(|&(_, size)| size).sum::<u64>();
            let free = resident.amount_in(&(start..end));
            split.free += free;
            split.returnable +=
                resident.bytes_in(&((start + 3 * HEADER).next_multiple_of(page_size)..end - end % page_size));
            census.free_in_other_arenas += if main.contains(&start) { 0 } else { free.bytes };
        }
        // What is left is the arenas' own structures and some padding, which is too little to matter who shares it.
        let used: u64 = census.blocks.values().map(|alike| alike.bytes).sum();
        let all = resident.amount();
        split.bookkeeping = all.share(all.bytes.saturating_sub(used + split.free.bytes));
        Ok(census)
    }
}
