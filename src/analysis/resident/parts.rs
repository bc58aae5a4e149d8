//! Shares each mapping's resident bytes out among the parts.

use crate::analysis::heaps::Split;
use crate::model::{Part, PartKind};
use crate::target::{self, Page, PageMap};
use anyhow::Result;
use procfs::process::{MMPermissions, MMapPath, MemoryMap};
use rangemap::RangeSet;
use std::collections::BTreeMap;

#[derive(Default)]
struct Parts(BTreeMap<(PartKind, String), u64>);

impl Parts {
    fn add(&mut self, kind: PartKind, name: impl Into<String>, bytes: u64) {
        if bytes > 0 {
            *self.0.entry((kind, name.into())).or_default() += bytes;
        }
    }
}

/// Largest first. They add up to the sum of the mappings' `Rss`.
pub fn parts(
    tid: i32,
    mappings: &[MemoryMap],
    heaps: &[(&str, &Split)],
    stacks: &RangeSet<u64>,
    page_map: &PageMap,
) -> Result<Vec<Part>> {
    // A program can give a thread a block of the heap for its stack, and that must count only once.
    let mut stacks = stacks.clone();
    for range in heaps.iter().flat_map(|(_, split)| split.memory.iter()) {
        stacks.remove(range.clone());
    }
    let (mut parts, mut in_heaps) = (Parts::default(), vec![0; heaps.len()]);
    let in_memory = memory_file_systems(tid);
    for mapping in mappings {
        let resident = target::field(mapping, "Rss");
        let mut anonymous = target::field(mapping, "Anonymous").min(resident);
        let is_shared = mapping.perms.contains(MMPermissions::SHARED)
            && (target::is_named_as_shared_memory(mapping) || in_memory.contains(&mapping.dev));
        parts.add(if is_shared { PartKind::Shared } else { PartKind::File }, name_of(mapping), resident - anonymous);

        // A page that has only been read is present too, as the kernel's page of zeros, which is nobody's.
        let mut take = |ranges: &RangeSet<u64>| -> Result<u64> {
            let taken = if anonymous == 0 {
                0
            } else {
                page_map.bytes_in(ranges, target::range_of(mapping), Page::is_present)?.min(anonymous)
            };
            anonymous -= taken;
            Ok(taken)
        };
        parts.add(PartKind::Stacks, "threads", take(&stacks)?);
        for (bytes, (_, split)) in in_heaps.iter_mut().zip(heaps) {
            *bytes += take(&split.memory)?;
        }
        parts.add(PartKind::Anonymous, name_of_anonymous(mapping), anonymous);
    }
    for (bytes, &(name, split)) in in_heaps.into_iter().zip(heaps) {
        // Pages of zeros come from calloc, so it is what is in use that gives way.
        let free = split.free.min(bytes);
        let bookkeeping = split.bookkeeping.min(bytes - free);
        parts.add(PartKind::HeapFree, name, free);
        parts.add(PartKind::Anonymous, format!("{name}'s bookkeeping"), bookkeeping);
        parts.add(PartKind::HeapUsed, name, bytes - free - bookkeeping);
    }
    let mut parts: Vec<_> = parts.0.into_iter().map(|((kind, name), bytes)| Part { kind, name, bytes }).collect();
    parts.sort_by_key(|part| std::cmp::Reverse(part.bytes));
    Ok(parts)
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
