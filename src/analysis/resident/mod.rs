//! Why a process is big: what its resident memory is, from `/proc` and from its allocator's own structures.
//! Nothing is written to the process, and none of its pages is brought in.

mod allocators;
mod backing;
mod cgroup;
mod parts;
mod pool;
mod types;

pub use cgroup::cgroup_usage;

use super::heaps::glibc::{self, Census, Count};
use super::heaps::{Split, jemalloc};
use super::threads;
use crate::files::{Root, open_regular};
use crate::model::{BlockGroup, HeapFacts, ProcessUsage, Totals};
use crate::objects::elf::Image;
use crate::target::{self, Status, WordReader, proc_path};
use crate::text::from_bytes;
use anyhow::{Context, Result};
use foldhash::HashMap;
use parts::Parts;
use procfs::process::{MMapPath, MemoryMap};
use std::fs::File;
use types::TypeNames;

const PF_FORKNOEXEC: u32 = 0x40;

/// All that has to be read while the process stands still.
pub struct Reading {
    tid: i32,
    mappings: Vec<MemoryMap>,
    usage: ProcessUsage,
    glibc: Result<Option<Count>>,
    jemalloc: Result<Option<Split>>,
    parts: Parts,
}

impl Reading {
    /// `descriptors` are the threads' pointers, if those are known.
    pub fn take(pid: i32, descriptors: &[u64]) -> Result<Self> {
        let tid = target::live_thread(pid, 0).context("it has exited")?;
        let mappings = target::detailed_mappings(tid).context("cannot read its mappings")?;
        let reader = &mut WordReader::of(tid)?;
        let total =
            |names: &[&str]| mappings.iter().flat_map(|it| names.iter().map(|name| target::field(it, name))).sum();
        let status = Status::of(tid).context("it has exited")?;
        let mut usage = ProcessUsage {
            pid,
            comm: from_bytes(&target::comm(pid).unwrap_or_default()),
            threads: status.number("Threads").unwrap_or(1) as usize,
            is_forked: target::stat(pid).is_some_and(|stat| stat.flags & PF_FORKNOEXEC != 0),
            rss_bytes: total(&["Rss"]),
            swap_bytes: total(&["Swap"]),
            huge_page_bytes: total(&["AnonHugePages", "ShmemPmdMapped", "FilePmdMapped"]),
            hugetlb_bytes: total(&["Private_Hugetlb", "Shared_Hugetlb"]),
            page_table_bytes: status.number("VmPTE").unwrap_or(0) as u64 * 1024,
            ..ProcessUsage::default()
        };

        let (glibc, jemalloc) = (glibc::count(reader, &mappings), jemalloc::split(reader, &mappings));
        let mut heaps = Vec::new();
        if let Ok(Some(count)) = &glibc {
            heaps.push(("glibc", count.memory()));
        }
        if let Ok(Some(split)) = &jemalloc {
            heaps.push(("jemalloc", &split.memory));
        }
        let of_any_heap = heaps.iter().flat_map(|(_, memory)| memory.iter().cloned()).collect();
        let stacks = threads::stacks(tid, reader, &mappings, &of_any_heap, descriptors);
        usage.ended_threads = stacks.ended_count;
        let parts = Parts::measure(tid, &mappings, &heaps, &stacks, &reader.page_map)?;
        Ok(Self { tid, mappings, usage, glibc, jemalloc, parts })
    }

    /// Whether a heap did not add up, as happens if it changes while it is read.
    pub fn is_torn(&self) -> bool {
        self.glibc.is_err() || self.jemalloc.is_err()
    }

    /// Does the rest, for which the process may run.
    pub fn finish(self) -> ProcessUsage {
        let Self { tid, mappings, mut usage, glibc, jemalloc, mut parts } = self;
        match glibc.and_then(|count| count.map(Count::finish).transpose()) {
            Ok(Some(census)) => {
                let (arenas, free_in_other_arenas) = (Some(census.arenas), census.free_in_other_arenas);
                usage.heaps.push(HeapFacts { arenas, free_in_other_arenas, ..parts.split("glibc", &census.split) });
                usage.blocks = block_groups(census, TypeNames::new(tid, &mappings));
            }
            Ok(None) => {}
            Err(error) => usage.heaps.push(not_split("glibc", format!("{error:#}"))),
        }
        match jemalloc {
            Ok(split) => usage.heaps.extend(split.map(|split| parts.split("jemalloc", &split))),
            Err(error) => usage.heaps.push(not_split("jemalloc", format!("{error:#}"))),
        }
        for allocator in allocators::present(tid, &mappings) {
            let reason = match allocator {
                _ if usage.heaps.iter().any(|heap| heap.allocator == allocator) => continue,
                "jemalloc" => "it is not of a version or build that is known, or has not been used",
                _ => "only glibc's and jemalloc's can be read",
            };
            usage.heaps.push(not_split(allocator, reason.into()));
        }
        usage.locked_file_bytes = parts.locked_file_bytes;
        usage.parts = parts.into_list();
        usage.private_bytes = usage.parts.iter().map(|part| part.private_bytes).sum();
        usage.pss_bytes = usage.parts.iter().map(|part| part.pss_bytes).sum();
        usage
    }
}

fn block_groups(census: Census, mut types: TypeNames<'_>) -> Vec<BlockGroup> {
    let mut alike: HashMap<(u64, u64, Option<String>), Totals> = HashMap::default();
    for (kind, totals) in census.blocks {
        let class = kind.first_word.and_then(|word| types.of_vtable(word));
        *alike.entry((kind.size, kind.smallest_request, class)).or_default() += totals;
    }
    let mut groups = Vec::new();
    for ((size, smallest_request, class), Totals { bytes: resident, count, .. }) in alike {
        let bytes = size * count;
        groups.push(BlockGroup { size, count, bytes, resident_bytes: resident.min(bytes), class, smallest_request });
    }
    groups.sort_by(|a, b| (b.resident_bytes, b.size, &a.class).cmp(&(a.resident_bytes, a.size, &b.class)));
    groups
}

fn not_split(allocator: &'static str, reason: String) -> HeapFacts {
    HeapFacts { allocator, not_split: Some(reason), ..HeapFacts::default() }
}

/// None unless it is a mapping of a 64-bit ELF file.
fn open_mapped(tid: i32, mapping: &MemoryMap) -> Option<File> {
    let MMapPath::Path(path) = &mapping.pathname else { return None };
    let (start, end) = mapping.address;
    // Only root may open the very file, which a process's own user has to find by its path.
    let in_root = || Root::at(proc_path(tid, "root"))?.open(path);
    let file = open_regular(proc_path(tid, &format!("map_files/{start:x}-{end:x}"))).or_else(|_| in_root());
    file.ok().filter(Image::is_elf64)
}
