//! Why a process is big: what its resident memory is, from its mappings and from its allocator's
//! own structures. Nothing is written to the process, and none of its pages is brought in.

mod backing;
mod parts;
mod pool;
mod present;
mod types;

use super::threads;
use crate::allocators::heap::{Census, Listing};
use crate::allocators::heap_readers;
use crate::image::{self, ProcessImage, Unreadable, WordReader};
use crate::model::{BlockGroup, HeapFacts, ProcessUsage, Totals};
use crate::objects::elf::Image;
use anyhow::{Context, Result};
use foldhash::HashMap;
use parts::Parts;
use procfs::process::MemoryMap;
use std::fs::File;
use types::TypeNames;

/// All that has to be read while the process stands still.
pub struct Reading {
    process: Box<dyn ProcessImage>,
    mappings: Vec<MemoryMap>,
    usage: ProcessUsage,
    /// By allocator. An error is the reason why that heap is not split.
    heaps: Vec<(&'static str, Result<Box<dyn Listing>>)>,
    parts: Parts,
}

impl Reading {
    /// `thread_pointers` are those of the threads that are known to be alive.
    pub fn take(process: Box<dyn ProcessImage>, thread_pointers: &[u64]) -> Result<Self> {
        let mappings = process
            .detailed_mappings()
            .context("cannot read its mappings")?;
        let reader = &mut WordReader::of(&*process)?;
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

        let mut heaps = Vec::new();
        for (allocator, heap_reader) in heap_readers() {
            heaps.extend(
                heap_reader
                    .list(reader, &mappings, 0)
                    .transpose()
                    .map(|listing| (allocator, listing)),
            );
        }
        let memories: Vec<_> = heaps
            .iter()
            .filter_map(|(allocator, listing)| Some((*allocator, listing.as_ref().ok()?.memory())))
            .collect();
        let of_any_heap = memories
            .iter()
            .flat_map(|(_, memory)| memory.iter().cloned())
            .collect();
        let stacks = threads::stacks(&*process, reader, &mappings, &of_any_heap, thread_pointers);
        usage.ended_threads = stacks.ended_count;
        let parts = Parts::measure(&*process, &mappings, &memories, &stacks, &reader.page_map)?;
        Ok(Self {
            process,
            mappings,
            usage,
            heaps,
            parts,
        })
    }

    /// Whether a heap did not add up, as happens if it changes while it is read.
    pub fn is_torn(&self) -> bool {
        self.heaps.iter().any(|(_, listing)| listing.is_err())
    }

    /// Does the rest, for which the process may run.
    pub fn finish(self) -> ProcessUsage {
        let Self {
            process,
            mappings,
            mut usage,
            heaps,
            mut parts,
        } = self;
        let mut types = TypeNames::new(&*process, &mappings);
        for (allocator, listing) in heaps {
            match listing.and_then(Listing::finish) {
                Ok(mut census) => {
                    usage.heaps.push(HeapFacts {
                        arenas: census.arenas,
                        free_in_other_arenas: census.free_in_other_arenas,
                        ..parts.split(allocator, &census.split)
                    });
                    usage
                        .blocks
                        .extend(block_groups(allocator, &mut census, &mut types));
                }
                Err(error) => usage.heaps.push(refused(allocator, &error)),
            }
        }
        usage.blocks.sort_by(|a, b| {
            (b.resident_bytes, b.size, &a.class).cmp(&(a.resident_bytes, a.size, &b.class))
        });
        for allocator in present::present(&*process, &mappings) {
            if !usage.heaps.iter().any(|heap| heap.allocator == allocator) {
                usage.heaps.push(not_read(allocator));
            }
        }
        usage.locked_file_bytes = parts.locked_file_bytes;
        usage.parts = parts.into_list();
        usage.private_bytes = usage.parts.iter().map(|part| part.private_bytes).sum();
        usage.pss_bytes = usage.parts.iter().map(|part| part.pss_bytes).sum();
        usage
    }
}

fn block_groups(
    allocator: &'static str,
    census: &mut Census,
    types: &mut TypeNames<'_>,
) -> Vec<BlockGroup> {
    let mut alike: HashMap<(u64, u64, Option<String>), Totals> = HashMap::default();
    for (kind, totals) in census.blocks() {
        let class = kind.first_word.and_then(|word| types.of_vtable(word));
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
        format!("only {}'s can be read", readable.join("'s and "))
    };
    HeapFacts {
        allocator,
        not_split: Some(reason),
        ..HeapFacts::default()
    }
}

/// None unless it is a mapping of a 64-bit ELF file.
fn mapped_elf(process: &dyn ProcessImage, mapping: &MemoryMap) -> Option<File> {
    process.mapped_file(mapping).filter(Image::is_elf64)
}
