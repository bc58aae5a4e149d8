//! Goes through the whole of glibc's heap, and lists what is in use and what is free.

use super::arena::{HEADER, SMALLEST_CHUNK, arenas, library_data};
use super::cached::{Cached, Finder};
use super::chunks::UNKNOWN_WORD;
use super::mapped::{self, Mapped};
use super::parameters;
use crate::allocators::heap::{Block, Census, Framing};
use crate::image::{self, WordReader};
use anyhow::{Result, ensure};
use foldhash::HashMap;
use procfs::process::{MMPermissions, MemoryMap};
use rangemap::RangeSet;
use std::ops::Range;

#[inline(always)]
fn in_arena(address: u64, chunk_size: u64) -> Block {
    // A block can use the first word of the next chunk.
    let size = chunk_size - 8;
    let smallest_request = if size < SMALLEST_CHUNK {
        0
    } else {
        size - (HEADER - 1)
    };
    Block {
        extent: address..address + chunk_size,
        framing: Framing::Chunk,
        size,
        smallest_request,
    }
}

/// It is rounded up to whole pages, and has room to be aligned. Either can be nearly all of it.
fn mapped_alone(address: u64, chunk_size: u64) -> Block {
    let size = chunk_size.saturating_sub(HEADER);
    let alignment = 1 << (address + HEADER).trailing_zeros();
    let most_slack = procfs::page_size() + alignment + 2 * HEADER;
    let smallest_request = if most_slack > size / 2 { 0 } else { size / 2 };
    Block {
        extent: address..address + chunk_size,
        framing: Framing::LoneChunk,
        size,
        smallest_request,
    }
}

fn whole_pages(range: &Range<u64>) -> Range<u64> {
    let page_size = procfs::page_size();
    range.start - range.start % page_size..range.end.next_multiple_of(page_size)
}

/// None if glibc's malloc has never been called.
pub fn list(
    reader: &mut WordReader,
    mappings: &[MemoryMap],
    most_blocks: usize,
) -> Result<Option<Census>> {
    let data = library_data(mappings);
    let arenas = arenas(reader, &data)?;
    let Some(main_arena) = arenas.first() else {
        return Ok(None);
    };
    let mut spans = main_arena.spans(reader)?;
    let main = spans.first().map(|span| span.chunks.clone());
    for arena in &arenas[1..] {
        spans.extend(arena.spans(reader)?);
    }

    // A program can protect a part of a block, so any protection will do.
    let anonymous = || {
        mappings
            .iter()
            .filter(|it| it.inode == 0 && it.perms.contains(MMPermissions::PRIVATE))
    };
    let mut room = anonymous().map(image::range_of).collect::<RangeSet<u64>>();
    let mut taken = mappings
        .iter()
        .map(image::range_of)
        .collect::<RangeSet<u64>>();
    room.iter().for_each(|range| taken.remove(range.clone()));
    let mut heaps = RangeSet::new();
    for pages in spans.iter().map(|span| whole_pages(&span.chunks)) {
        // It can have grown since the mappings were listed.
        ensure!(
            !pages.is_empty() && !taken.overlaps(&pages) && !heaps.overlaps(&pages),
            "an arena is not all in one piece"
        );
        room.remove(pages.clone());
        heaps.insert(pages);
    }
    let in_use = anonymous().filter(|it| image::field(it, "Rss") > 0);
    let in_use: Vec<_> = in_use
        .flat_map(|it| heaps.gaps(&image::range_of(it)).collect::<Vec<_>>())
        .collect();
    let stated = parameters::mapped(reader, &data, main.as_ref().map(|main| main.start))?;
    let mapped = mapped::chunks(reader, main_arena, &stated, &in_use, &room)?;

    let memory = heaps
        .iter()
        .chain(mapped.iter().map(|chunk| &chunk.pages))
        .cloned()
        .collect();
    let mut census = Census::new(memory, &reader.page_map, mappings, most_blocks)?;
    census.arenas = Some(arenas.len());
    census
        .structures
        .extend(arenas.iter().map(|arena| arena.range()));
    let mut finder = Finder::new(reader, &arenas, &census.split.memory)?;

    let mut free = Vec::new();
    for span in &spans {
        let passed_over = span.walk(
            reader,
            u64::MAX,
            #[inline(always)]
            |chunk| {
                if chunk.is_free {
                    free.push((chunk.address, chunk.size));
                } else if chunk.size > HEADER {
                    census.add_block(in_arena(chunk.address, chunk.size), chunk.first_word);
                    finder.note(chunk);
                }
            },
        )?;
        census.unknown.extend(passed_over);
    }
    // They mostly lie above the arenas, and the list is then in order already.
    let mut mapped_sizes = HashMap::default();
    for Mapped { pages, header } in mapped {
        let first_word = reader.word(header + HEADER).unwrap_or(UNKNOWN_WORD);
        census.add_block(mapped_alone(header, pages.end - header), first_word);
        mapped_sizes.insert(header, pages.end - header);
    }

    // These have been listed as in use.
    let mut cached = finder.in_caches(reader);
    cached.extend(finder.in_fast_bins());
    cached.sort_unstable();
    cached.dedup();
    for (address, mut size) in cached {
        // From 2.43, a thread's cache can keep a mapped chunk too.
        if let Some(&mapped_size) = mapped_sizes.get(&address) {
            size = mapped_size;
            census.take_back(mapped_alone(address, size));
        } else {
            census.take_back(in_arena(address, size));
        }
        free.push((address, size));
    }
    add_free(&mut census, free, &main.unwrap_or_default());
    // What is left is the arenas' own structures and some padding.
    census.take_rest_for_bookkeeping();
    Ok(Some(census))
}

/// `main` has the main arena's chunks.
fn add_free(census: &mut Census, mut free: Vec<Cached>, main: &Range<u64>) {
    // malloc_trim first merges the chunks of the fast bins with their neighbours.
    free.sort_unstable();
    let page_size = procfs::page_size();
    for neighbours in free.chunk_by(|&(address, size), &(next, _)| address + size == next) {
        let start = neighbours[0].0;
        let end = start + neighbours.iter().map(|&(_, size)| size).sum::<u64>();
        let returnable = (start + 3 * HEADER).next_multiple_of(page_size)..end - end % page_size;
        let resident = census.add_free(&(start..end), &returnable);
        census.free_in_other_arenas += if main.contains(&start) { 0 } else { resident };
    }
}
