//! Why a process is big: what its resident memory is, from `/proc` and from its allocator's own structures.
//! Nothing is written to the process, and none of its pages is brought in.

mod cgroup;
mod parts;
mod types;

pub use cgroup::cgroup_usage;

use super::heaps::glibc::{self, Census};
use super::heaps::{Split, jemalloc};
use super::threads;
use crate::model::{BlockGroup, HeapFacts, ProcessUsage};
use crate::target::{self, Status, WordReader};
use crate::text::from_bytes;
use anyhow::{Context, Result};
use foldhash::HashMap;
use procfs::process::{MMapPath, MemoryMap};
use types::TypeNames;

/// The allocators whose heaps cannot be split, by how the names of their libraries begin.
const OTHER_ALLOCATORS: [(&str, &str); 4] =
    [("libtcmalloc", "tcmalloc"), ("libmimalloc", "mimalloc"), ("libsnmalloc", "snmalloc"), ("ld-musl", "musl")];

/// All that has to be read while the process stands still.
pub struct Reading {
    tid: i32,
    mappings: Vec<MemoryMap>,
    usage: ProcessUsage,
    glibc: Option<Census>,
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
            rss_bytes: total(&["Rss"]),
            swap_bytes: total(&["Swap"]),
            huge_page_bytes: total(&["AnonHugePages", "ShmemPmdMapped", "FilePmdMapped"]),
            hugetlb_bytes: total(&["Private_Hugetlb", "Shared_Hugetlb"]),
            page_table_bytes: status.number("VmPTE").unwrap_or(0) as u64 * 1024,
            ..ProcessUsage::default()
        };

        let glibc = note_heap(&mut usage, "glibc", glibc::census(reader, &mappings), |census| &census.split);
        if let (Some(census), Some(facts)) = (&glibc, usage.heaps.last_mut()) {
            (facts.arenas, facts.free_in_other_arenas) = (Some(census.arenas), census.free_in_other_arenas);
        }
        let jemalloc = note_heap(&mut usage, "jemalloc", jemalloc::split(reader, &mappings), |split| split);
        for (_, allocator) in OTHER_ALLOCATORS.iter().filter(|(start, _)| has_library(&mappings, start)) {
            usage.heaps.push(not_split(allocator, "only glibc's and jemalloc's can be read".into()));
        }

        let heaps = [("glibc", glibc.as_ref().map(|census| &census.split)), ("jemalloc", jemalloc.as_ref())];
        let heaps: Vec<_> = heaps.into_iter().filter_map(|(name, split)| Some((name, split?))).collect();
        let stacks = threads::stacks(reader, &mappings, descriptors);
        usage.parts = parts::parts(tid, &mappings, &heaps, &stacks, &reader.page_map)?;
        Ok(Self { tid, mappings, usage, glibc })
    }

    /// Whether a heap did not add up, as happens if it changes while it is read.
    pub fn is_torn(&self) -> bool {
        self.usage.heaps.iter().any(|heap| heap.not_split.is_some() && ["glibc", "jemalloc"].contains(&heap.allocator))
    }

    /// Names the blocks' types, for which the process may run.
    pub fn finish(mut self) -> ProcessUsage {
        let mut types = TypeNames::new(self.tid, &self.mappings);
        let mut groups: HashMap<(u64, bool, Option<String>), u64> = HashMap::default();
        for (kind, count) in self.glibc.map(|census| census.blocks).unwrap_or_default() {
            let class = kind.first_word.and_then(|word| types.of_vtable(word));
            *groups.entry((kind.size, kind.is_mapped, class)).or_default() += count;
        }
        for ((size, is_mapped, class), count) in groups {
            let smallest_request = glibc::smallest_request(size, is_mapped);
            self.usage.blocks.push(BlockGroup { size, count, bytes: size * count, class, smallest_request });
        }
        self.usage.blocks.sort_by(|a, b| (b.bytes, b.size, &a.class).cmp(&(a.bytes, a.size, &b.class)));
        self.usage
    }
}

fn not_split(allocator: &'static str, reason: String) -> HeapFacts {
    HeapFacts { allocator, not_split: Some(reason), returnable_bytes: 0, arenas: None, free_in_other_arenas: 0 }
}

fn note_heap<T>(
    usage: &mut ProcessUsage,
    allocator: &'static str,
    found: Result<Option<T>>,
    split_of: impl Fn(&T) -> &Split,
) -> Option<T> {
    match found.transpose()? {
        Ok(heap) => {
            let returnable_bytes = split_of(&heap).returnable;
            usage.heaps.push(HeapFacts { not_split: None, returnable_bytes, ..not_split(allocator, String::new()) });
            Some(heap)
        }
        Err(error) => {
            usage.heaps.push(not_split(allocator, format!("{error:#}")));
            None
        }
    }
}

fn has_library(mappings: &[MemoryMap], start: &str) -> bool {
    let is_named =
        |path: &std::path::Path| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(start));
    mappings.iter().any(|mapping| matches!(&mapping.pathname, MMapPath::Path(path) if is_named(path)))
}
