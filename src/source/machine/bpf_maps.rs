//! The memory of a BPF map, from its shape. The kernel's own figure is right only from Linux 6.4,
//! and does not say which allocator the memory is from.

use crate::bpf::walks::BpfMap;
use crate::model::{MemoryKind, Pool};
use libbpf_rs::{MapType, libbpf_sys};

/// What the kernel adds to each of these.
const HASH_ENTRY: u64 = 48;
const HASH_BUCKET: u64 = 16;
const STACK_BUCKET: u64 = 16;
const POINTER: u64 = 8;

/// Its bytes in each part, and the pool that they are counted in there.
pub fn weigh(map: &BpfMap, cpus: u64) -> Vec<(MemoryKind, Option<Pool>, u64)> {
    let most = u64::from(map.max_entries);
    let key = u64::from(map.key_size).next_multiple_of(8);
    let value = u64::from(map.value_size).next_multiple_of(8);
    // A smaller area comes from kmalloc, and is left to its cache.
    let area = |bytes: u64| {
        let is_large = bytes > 8 * procfs::page_size();
        let bytes = if is_large { bytes } else { 0 };
        (MemoryKind::Vmalloc, Some(Pool::BpfAreas), bytes)
    };
    let per_cpu = |count: u64| (MemoryKind::Percpu, None, count * value * cpus);
    let hash = |stored: u64, is_per_cpu: bool| {
        let entry = HASH_ENTRY + key + stored;
        let block = entry.next_power_of_two();
        let is_preallocated = map.flags & libbpf_sys::BPF_F_NO_PREALLOC == 0;
        let count = if is_preallocated {
            most
        } else {
            map.entries.min(most)
        };
        let entries = match (is_preallocated, block * 3 / 4) {
            (true, _) => area(count * entry),
            // Two of the caches lie between powers of two.
            (false, size @ (96 | 192)) if entry <= size => slab(size, count),
            (false, _) => slab(block, count),
        };
        let buckets = area(most.next_power_of_two() * HASH_BUCKET);
        vec![
            entries,
            buckets,
            per_cpu(if is_per_cpu { count } else { 0 }),
        ]
    };
    match MapType::from(map.map_type) {
        MapType::Array | MapType::Queue | MapType::Stack => vec![area(most * value)],
        MapType::ProgArray | MapType::ArrayOfMaps | MapType::Sockmap => vec![area(most * POINTER)],
        MapType::PercpuArray => vec![area(most * POINTER), per_cpu(most)],
        MapType::Hash | MapType::LruHash | MapType::HashOfMaps => hash(value, false),
        MapType::PercpuHash | MapType::LruPercpuHash => hash(POINTER, true),
        MapType::StackTrace => vec![area(most * (STACK_BUCKET + value + POINTER))],
        // Its pages are only mapped among vmalloc's addresses.
        MapType::RingBuf | MapType::UserRingBuf => {
            vec![(MemoryKind::Vmalloc, Some(Pool::Uncounted), most)]
        }
        _ => Vec::new(),
    }
}

fn slab(block: u64, count: u64) -> (MemoryKind, Option<Pool>, u64) {
    (MemoryKind::Slab, Some(Pool::Kmalloc(block)), block * count)
}
