//! Shares each mapping's resident bytes out among the parts.

use super::areas::Areas;
use super::backing::Backings;
use super::pool::Pool;
use crate::allocators::heap::{Amount, Resident, Split};
use crate::analysis::threads::Stacks;
use crate::image::{self, PageMap, ProcessImage};
use crate::model::{HeapFacts, Part, PartKind, PartName};
use crate::runtimes::Area;
use anyhow::Result;
use procfs::process::{MMapPath, MemoryMap, VmFlags};
use rangemap::RangeSet;
use std::collections::BTreeMap;

/// They add up to the sum of the mappings' `Rss`.
#[derive(Default)]
pub struct Parts {
    pools: BTreeMap<(PartKind, PartName), Pool>,
    /// By allocator: the heaps that have yet to be split.
    heaps: BTreeMap<&'static str, Heap>,
    pub locked_file_bytes: u64,
}

#[derive(Default)]
struct Heap {
    pool: Pool,
    /// How much of that has been given back with `MADV_FREE`.
    lazy: u64,
}

impl Parts {
    fn add(&mut self, kind: PartKind, name: PartName, pool: Pool) {
        if pool.bytes() > 0 {
            *self.pools.entry((kind, name)).or_default() += pool;
        }
    }

    pub fn measure(
        process: &dyn ProcessImage,
        mappings: &[MemoryMap],
        heaps: &[(&'static str, &RangeSet<u64>)],
        stacks: &Stacks,
        areas: &[Area],
        page_map: &PageMap,
    ) -> Result<Self> {
        // A program can give a thread a block of the heap for its stack, and that must count only
        // once.
        let mut stacks = [
            (PartName::LiveThreads, stacks.live.clone()),
            (PartName::EndedThreads, stacks.ended.clone()),
        ];
        for range in heaps.iter().flat_map(|(_, memory)| memory.iter()) {
            stacks
                .iter_mut()
                .for_each(|(_, memory)| memory.remove(range.clone()));
        }
        let taken = heaps.iter().map(|(_, memory)| *memory);
        let taken = taken.chain(stacks.iter().map(|(_, memory)| memory));
        let mut areas = Areas::new(areas, taken);
        let mut parts = Self::default();
        let backings = Backings::of(process);
        for mapping in mappings {
            let amount_in = |memory: &RangeSet<u64>| -> Result<Amount> {
                Ok(Resident::of(page_map, memory, std::slice::from_ref(mapping))?.amount())
            };
            let mut pool = Pool::of(mapping);
            let bytes = image::field(mapping, "Anonymous");
            let is_mixed = bytes > 0 && bytes < pool.bytes() && pool.private > 0 && pool.shared > 0;
            let private = if is_mixed {
                amount_in(&[image::range_of(mapping)].into())?.private
            } else {
                bytes
            };
            let mut anonymous = pool.take(Amount { bytes, private });
            // A runtime may keep its heap or its code in shared memory, to map it twice.
            let is_shared = || backings.kind_of(mapping) == PartKind::Shared;
            match areas.around(mapping) {
                Some(area) if is_shared() => area.pool += pool,
                _ => parts.add_backed(mapping, &backings, pool),
            }
            if anonymous.bytes() == 0 {
                continue;
            }
            for (name, memory) in &stacks {
                parts.add(
                    PartKind::Stacks,
                    name.clone(),
                    anonymous.take(amount_in(memory)?),
                );
            }
            let mut in_heaps = Vec::new();
            for &(allocator, memory) in heaps {
                in_heaps.push((allocator, anonymous.take(amount_in(memory)?)));
            }
            let mut in_areas = Vec::new();
            for area in areas.within(mapping) {
                let pool = anonymous.take(amount_in(&area.memory)?);
                in_areas.push((area, pool));
            }
            // The kernel says how much of a mapping is lazily freed, but not which pages. glibc
            // never does that, and jemalloc's mappings are not merged with others, so a heap gets
            // only what the rest has no room for.
            let mut lazy = image::field(mapping, "LazyFree");
            let given_back = anonymous.take_bytes(lazy);
            lazy -= given_back.bytes();
            parts.add(
                PartKind::LazyFree,
                PartName::Mappings(name_of_anonymous(mapping)),
                given_back,
            );
            parts.add(
                PartKind::Anonymous,
                PartName::Mappings(name_of_anonymous(mapping)),
                anonymous,
            );
            for (area, mut pool) in in_areas {
                let given_back = pool.take_bytes(lazy);
                lazy -= given_back.bytes();
                let name = PartName::OfRuntime(area.name.into());
                parts.add(PartKind::LazyFree, name, given_back);
                area.pool += pool;
            }
            for (allocator, pool) in in_heaps {
                let heap = parts.heaps.entry(allocator).or_default();
                heap.pool += pool;
                heap.lazy += lazy.min(pool.bytes());
                lazy = lazy.saturating_sub(pool.bytes());
            }
        }
        for (kind, name, pool) in areas.into_parts() {
            parts.add(kind, PartName::OfRuntime(name), pool);
        }
        Ok(parts)
    }

    fn add_backed(&mut self, mapping: &MemoryMap, backings: &Backings<'_>, pool: Pool) {
        if pool.bytes() == 0 {
            return;
        }
        let kind = backings.kind_of(mapping);
        if kind == PartKind::File && mapping.extension.vm_flags.contains(VmFlags::LO) {
            self.locked_file_bytes += pool.bytes();
        }
        self.add(kind, PartName::Mappings(name_of(mapping)), pool);
    }

    pub fn split(&mut self, allocator: &'static str, split: &Split) -> HeapFacts {
        let Heap { mut pool, lazy } = self.heaps.remove(allocator).unwrap_or_default();
        // Pages of zeros come from calloc, so it is what is in use that gives way.
        let mut free = pool.take(split.free);
        let bookkeeping = pool.take(split.bookkeeping);
        // The rest are in blocks, on which the program itself has called madvise.
        let by_allocator = if split.frees_lazily {
            lazy.min(split.returnable)
        } else {
            0
        };
        self.add(
            PartKind::LazyFree,
            PartName::Heap(allocator),
            free.take_bytes(by_allocator),
        );
        self.add(
            PartKind::LazyFree,
            PartName::Heap(allocator),
            pool.take_bytes(lazy - by_allocator),
        );
        self.add(PartKind::HeapFree, PartName::Heap(allocator), free);
        self.add(
            PartKind::Anonymous,
            PartName::Bookkeeping(allocator),
            bookkeeping,
        );
        self.add(PartKind::HeapUsed, PartName::Heap(allocator), pool);
        HeapFacts {
            allocator,
            returnable_bytes: split.returnable - by_allocator,
            ..HeapFacts::default()
        }
    }

    /// Largest first.
    pub fn into_list(mut self) -> Vec<Part> {
        for (allocator, Heap { mut pool, lazy }) in std::mem::take(&mut self.heaps) {
            self.add(
                PartKind::LazyFree,
                PartName::Heap(allocator),
                pool.take_bytes(lazy),
            );
            self.add(PartKind::Anonymous, PartName::UnsplitHeap(allocator), pool);
        }
        let mut parts = Vec::new();
        for ((kind, name), pool) in self.pools {
            parts.push(Part {
                kind,
                name,
                bytes: pool.bytes(),
                private_bytes: pool.private,
                pss_bytes: pool.pss(),
            });
        }
        parts.sort_by_cached_key(|part| {
            (
                std::cmp::Reverse(part.bytes),
                part.kind,
                part.name.to_string(),
            )
        });
        parts
    }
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
