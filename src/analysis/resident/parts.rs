//! Shares each mapping's resident bytes out among the parts.

use crate::analysis::heaps::{Resident, Split};
use crate::model::{HeapFacts, Part, PartKind};
use crate::target::{self, PageMap};
use anyhow::Result;
use procfs::process::{MMapPath, MemoryMap};
use rangemap::RangeSet;
use std::collections::BTreeMap;

/// They add up to the sum of the mappings' `Rss`.
#[derive(Default)]
pub struct Parts {
    bytes: BTreeMap<(PartKind, String), u64>,
    /// By allocator: the heaps that have yet to be split.
    heaps: BTreeMap<&'static str, u64>,
}

impl Parts {
    fn add(&mut self, kind: PartKind, name: impl Into<String>, bytes: u64) {
        if bytes > 0 {
            *self.bytes.entry((kind, name.into())).or_default() += bytes;
        }
    }

    pub fn measure(
        tid: i32,
        mappings: &[MemoryMap],
        heaps: &[(&'static str, &RangeSet<u64>)],
        stacks: &RangeSet<u64>,
        page_map: &PageMap,
    ) -> Result<Self> {
        // A program can give a thread a block of the heap for its stack, and that must count only once.
        let mut stacks = stacks.clone();
        for range in heaps.iter().flat_map(|(_, memory)| memory.iter()) {
            stacks.remove(range.clone());
        }
        let (mut parts, in_memory) = (Self::default(), memory_file_systems(tid));
        for mapping in mappings {
            let resident = target::field(mapping, "Rss");
            let mut anonymous = target::field(mapping, "Anonymous").min(resident);
            let is_shared = target::is_named_as_shared_memory(mapping) || in_memory.contains(&mapping.dev);
            parts.add(
                if is_shared { PartKind::Shared } else { PartKind::File },
                name_of(mapping),
                resident - anonymous,
            );
            if anonymous == 0 {
                continue;
            }
            // In a mapping that is shared since a fork, pages of zeros can seem to be resident.
            let mut take = |ranges: &RangeSet<u64>| -> Result<u64> {
                let taken = Resident::of(page_map, ranges, std::slice::from_ref(mapping))?.bytes().min(anonymous);
                anonymous -= taken;
                Ok(taken)
            };
            parts.add(PartKind::Stacks, "threads", take(&stacks)?);
            for &(allocator, memory) in heaps {
                *parts.heaps.entry(allocator).or_default() += take(memory)?;
            }
            parts.add(PartKind::Anonymous, name_of_anonymous(mapping), anonymous);
        }
        Ok(parts)
    }

    pub fn split(&mut self, allocator: &'static str, split: &Split) -> HeapFacts {
        let bytes = self.heaps.remove(allocator).unwrap_or(0);
        // Pages of zeros come from calloc, so it is what is in use that gives way.
        let free = split.free.min(bytes);
        let bookkeeping = split.bookkeeping.min(bytes - free);
        self.add(PartKind::HeapFree, allocator, free);
        self.add(PartKind::Anonymous, format!("{allocator}'s bookkeeping"), bookkeeping);
        self.add(PartKind::HeapUsed, allocator, bytes - free - bookkeeping);
        HeapFacts { allocator, returnable_bytes: split.returnable, ..HeapFacts::default() }
    }

    /// Largest first.
    pub fn into_list(mut self) -> Vec<Part> {
        for (allocator, bytes) in std::mem::take(&mut self.heaps) {
            self.add(PartKind::Anonymous, format!("{allocator}'s heap, not split"), bytes);
        }
        let mut parts: Vec<_> =
            self.bytes.into_iter().map(|((kind, name), bytes)| Part { kind, name, bytes }).collect();
        parts.sort_by_key(|part| std::cmp::Reverse(part.bytes));
        parts
    }
}

/// The devices of the tmpfs mounts that the process can see.
fn memory_file_systems(tid: i32) -> Vec<(i32, i32)> {
    let mounts = procfs::process::Process::new(tid).and_then(|process| process.mountinfo());
    let device =
        |text: &str| text.split_once(':').and_then(|(major, minor)| major.parse().ok().zip(minor.parse().ok()));
    mounts.into_iter().flatten().filter(|mount| mount.fs_type == "tmpfs").filter_map(|it| device(&it.majmin)).collect()
}

fn name_of(mapping: &MemoryMap) -> String {
    match &mapping.pathname {
        MMapPath::Path(path) if path.to_string_lossy().starts_with("/dev/zero") => "[shmem]".into(),
        MMapPath::Path(path) => path.to_string_lossy().into(),
        MMapPath::Other(name) => format!("[{name}]"),
        MMapPath::Vdso => "[vdso]".into(),
        _ => "[kernel]".into(),
    }
}

fn name_of_anonymous(mapping: &MemoryMap) -> String {
    match &mapping.pathname {
        MMapPath::Path(_) => "written pages of files".into(),
        MMapPath::Heap => "[heap], not split".into(),
        MMapPath::Other(name) => format!("[{name}]"),
        _ => "unnamed mappings".into(),
    }
}
