//! How much memory the kernel has, by its own counters.

use crate::model::KernelKind;
use procfs::{Current, Meminfo};

/// The bytes of each kind that has a counter, and of the rest as `Pages`. None if `/proc` hides it.
pub fn kernel_usage() -> Option<[(KernelKind, i64); 6]> {
    let info = Meminfo::current().ok()?;
    let zones = std::fs::read_to_string("/proc/zoneinfo").ok()?;
    let bytes = |counter: Option<u64>| counter.unwrap_or(0) as i64;
    let slab = info.slab as i64;
    let vmalloc = info.vmalloc_used as i64;
    let percpu = bytes(info.per_cpu);
    let page_tables = bytes(info.page_tables);

    let free = info.mem_free + pages_at_cpus(&zones) * procfs::page_size();
    // `Cached` has the shared memory too.
    let cached = info.cached + info.buffers + info.swap_cached;
    let others = info.mem_total as i64 - (free + cached) as i64 - bytes(info.anon_pages);
    Some([
        (KernelKind::Slab, slab),
        (KernelKind::Vmalloc, vmalloc),
        (KernelKind::Percpu, percpu),
        (KernelKind::PageTables, page_tables),
        (KernelKind::Shared, bytes(info.shmem)),
        (
            KernelKind::Pages,
            others - slab - vmalloc - percpu - page_tables,
        ),
    ])
}

/// The free pages that each CPU keeps at hand, which `MemFree` leaves out. They can be hundreds of
/// megabytes.
fn pages_at_cpus(zones: &str) -> u64 {
    let counts = zones
        .lines()
        .filter_map(|line| line.trim().strip_prefix("count:"));
    counts
        .filter_map(|count| count.trim().parse::<u64>().ok())
        .sum()
}
