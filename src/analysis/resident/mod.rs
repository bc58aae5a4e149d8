//! Why a process is big: what its resident memory is, from its mappings and from its allocator's
//! own structures. Nothing is written to the process, and none of its heap is brought in.

mod areas;
mod backing;
mod parts;
mod pool;
mod present;
mod swapped;

use super::classes::Classes;
use super::heaps::Heaps;
use super::threads;
use crate::allocators::heap::Census;
use crate::allocators::heap_readers;
use crate::image::{self, ProcessImage, Unreadable, WordReader};
use crate::model::{BlockGroup, HeapFacts, ProcessUsage, Totals};
use crate::runtimes::Area;
use anyhow::{Context, Result};
use foldhash::HashMap;
use parts::Parts;

/// All of it but the holders and the other heaps. `thread_pointers` are those of the threads that are known to be
/// alive.
pub fn usage(
    process: &dyn ProcessImage,
    heaps: &mut Heaps,
    classes: &mut Classes<'_>,
    thread_pointers: &[u64],
    areas: &[Area],
) -> Result<ProcessUsage> {
    let mappings = &heaps.mappings;
    let total = |names: &[&str]| {
        mappings
            .iter()
            .flat_map(|it| names.iter().map(|name| image::field(it, name)))
            .sum()
    };
    let summary = process.summary().context("it has exited")?;
    let mut usage = ProcessUsage {
        pid: summary.pid,
        comm: summary.comm,
        threads: summary.threads,
        is_forked: summary.is_forked,
        rss_bytes: total(&["Rss"]),
        swap_bytes: total(&["Swap"]),
        huge_page_bytes: total(&["AnonHugePages", "ShmemPmdMapped", "FilePmdMapped"]),
        hugetlb_bytes: total(&["Private_Hugetlb", "Shared_Hugetlb"]),
        page_table_bytes: summary.page_table_bytes,
        ..ProcessUsage::default()
    };

    let reader = &mut WordReader::of(process)?;
    let memories: Vec<_> = heaps
        .split()
        .map(|(allocator, census)| (allocator, &census.split.memory))
        .collect();
    let of_any_heap = memories
        .iter()
        .flat_map(|(_, memory)| memory.iter().cloned())
        .collect();
    let stacks = threads::stacks(process, reader, mappings, &of_any_heap, thread_pointers);
    usage.ended_threads = stacks.ended_count;
    let mut parts = Parts::measure(
        process,
        mappings,
        &memories,
        &stacks,
        areas,
        &reader.page_map,
    )?;

    for (allocator, census) in &mut heaps.censuses {
        match census {
            Ok(census) => {
                usage.heaps.push(HeapFacts {
                    arenas: census.arenas,
                    free_in_other_arenas: census.free_in_other_arenas,
                    ..parts.split(allocator, &census.split)
                });
                usage
                    .blocks
                    .extend(block_groups(allocator, census, classes));
            }
            Err(error) => usage.heaps.push(refused(allocator, error)),
        }
    }
    usage.blocks.sort_by(|a, b| {
        (b.resident_bytes, b.size, &a.class).cmp(&(a.resident_bytes, a.size, &b.class))
    });
    usage.locked_file_bytes = parts.locked_file_bytes;
    usage.parts = parts.into_list();
    usage.private_bytes = usage.parts.iter().map(|part| part.private_bytes).sum();
    usage.pss_bytes = usage.parts.iter().map(|part| part.pss_bytes).sum();
    Ok(usage)
}

/// Names the allocators whose code is there, and whose heap has not been read. This reads only
/// files, so the process need not stand still.
pub fn add_other_heaps(usage: &mut ProcessUsage, process: &dyn ProcessImage) {
    let mappings = process.plain_mappings().unwrap_or_default();
    let present = present::present(process, &mappings);
    for &allocator in &present {
        if !usage.heaps.iter().any(|heap| heap.allocator == allocator) {
            usage.heaps.push(not_read(allocator));
        }
    }
    if usage.swap_bytes > 0 {
        swapped::blame_swap(&mut usage.heaps, &present);
    }
}

fn block_groups(
    allocator: &'static str,
    census: &mut Census,
    classes: &mut Classes<'_>,
) -> Vec<BlockGroup> {
    let mut alike: HashMap<(u64, u64, Option<String>), Totals> = HashMap::default();
    for (kind, totals) in census.blocks() {
        let class = classes.of_first_word(kind.first_word.unwrap_or(0));
        let class = classes.name(class).map(String::from);
        *alike
            .entry((kind.size, kind.smallest_request, class))
            .or_default() += totals;
    }
    let mut groups = Vec::new();
    for (
        (size, smallest_request, class),
        Totals {
            bytes: resident,
            count,
            ..
        },
    ) in alike
    {
        let bytes = size * count;
        let resident_bytes = resident.min(bytes);
        groups.push(BlockGroup {
            allocator,
            size,
            count,
            bytes,
            resident_bytes,
            class,
            smallest_request,
        });
    }
    groups
}

/// A heap whose reader has given up.
fn refused(allocator: &'static str, error: &anyhow::Error) -> HeapFacts {
    let may_have_changed = !error.is::<Unreadable>();
    HeapFacts {
        allocator,
        not_split: Some(format!("{error:#}")),
        may_have_changed,
        ..HeapFacts::default()
    }
}

/// An allocator whose code is there, and whose heap no reader has found.
fn not_read(allocator: &'static str) -> HeapFacts {
    let readable: Vec<&str> = heap_readers().into_iter().map(|(name, _)| name).collect();
    let reason = if readable.contains(&allocator) {
        "it is not of a version or build that is known, or has not been used".into()
    } else {
        format!("only {}'s can be read", readable.join("'s, "))
    };
    HeapFacts {
        allocator,
        not_split: Some(reason),
        ..HeapFacts::default()
    }
}
