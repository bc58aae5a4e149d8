//! Divides the machine's memory into parts that add up to it, from the kernel's own figures and the
//! holders that have been found.

mod counters;
mod pools;
mod roll_up;
#[cfg(test)]
mod tests;

pub use counters::Counters;
pub use roll_up::{Tally, roll_up};

use crate::model::MemoryKind::{self, *};
use crate::model::{HeldAs, Holding, MachineHolder, MachinePart, MachineUsage, Pool};
use foldhash::HashMap;
use pools::Pools;
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// A smaller holder is listed only if it is one of the first few of its part.
pub const WORTH_LISTING: u64 = 1 << 20;
const ALWAYS_LISTED: usize = 5;
const MOST_LISTED: usize = 1000;

/// The protocols charge ahead of their use, so a smaller difference means nothing.
const WORTH_A_SOCKET_HOLDER: u64 = 8 << 20;

/// Lines of `/proc/meminfo` that are in no part, but tell something of the remainder.
const KNOWN_UNKNOWNS: [(&str, &[&str]); 2] = [
    ("the hypervisor's balloon", &["Balloon"]),
    ("GPU drivers", &["GPUActive", "GPUReclaim"]),
];

fn sum(holders: &[MachineHolder]) -> u64 {
    holders.iter().map(|holder| holder.bytes).sum()
}

/// What the kernel itself gives for each part. It has no figure for pipes or sockets.
fn counted_sizes(counters: &Counters) -> BTreeMap<MemoryKind, u64> {
    let lines = |names: &[&str]| counters.meminfo(names);
    let files = lines(&["Cached", "Buffers"]);
    let stacks = lines(&["KernelStack", "ShadowCallStack"]);
    // These lists also have the anonymous pages that no process maps, as in the swap cache.
    let listed = lines(&["Active", "Inactive", "Unevictable"]);
    let anonymous = lines(&["AnonPages"]).max(listed.saturating_sub(files));
    BTreeMap::from([
        (Processes, anonymous),
        (PageCache, files.saturating_sub(lines(&["Shmem"]))),
        (Shared, lines(&["Shmem"])),
        (Slab, lines(&["Slab"])),
        (Pipes, 0),
        (Sockets, 0),
        (PageTables, lines(&["PageTables", "SecPageTables"])),
        (KernelStacks, stacks),
        // The stacks come from vmalloc.
        (Vmalloc, lines(&["VmallocUsed"]).saturating_sub(stacks)),
        (Percpu, lines(&["Percpu"])),
        (Hugetlb, lines(&["Hugetlb"])),
        (Compressed, counters.zsmalloc.max(lines(&["Zswap"]))),
    ])
}

fn reclaimable_bytes(kind: MemoryKind, counters: &Counters) -> u64 {
    let evictable = counters.meminfo(&["Active(file)", "Inactive(file)"]);
    let files = counters.meminfo(&["Cached", "Buffers"]);
    match kind {
        PageCache => evictable,
        // Pages that were given back with MADV_FREE wait among those of files.
        Processes => evictable.saturating_sub(files.saturating_sub(counters.meminfo(&["Shmem"]))),
        Slab => counters.meminfo(&["SReclaimable"]),
        _ => 0,
    }
}

/// Scales the holders down, if they have more than `room`.
pub fn fit(holders: &mut [MachineHolder], room: u64) {
    let whole: u128 = holders.iter().map(|it| u128::from(it.bytes)).sum();
    if whole > room.into() {
        for holder in holders {
            holder.bytes = (u128::from(holder.bytes) * u128::from(room) / whole) as u64;
        }
    }
}

fn part(kind: MemoryKind, bytes: u64, mut holders: Vec<MachineHolder>) -> MachinePart {
    fit(&mut holders, bytes);
    holders.retain(|holder| holder.bytes > 0);
    holders.sort_by(|one, other| {
        let by_size = other.bytes.cmp(&one.bytes);
        by_size.then_with(|| (&one.name, one.pid).cmp(&(&other.name, other.pid)))
    });
    MachinePart {
        kind,
        bytes,
        reclaimable_bytes: 0,
        holders,
    }
}

fn by_part(holdings: Vec<Holding>) -> BTreeMap<MemoryKind, Vec<MachineHolder>> {
    let mut holders = BTreeMap::<_, Vec<_>>::new();
    for holding in holdings {
        holders
            .entry(holding.part)
            .or_default()
            .push(holding.holder);
    }
    holders
}

/// Takes what the holdings have out of the pools, and corrects the sizes of the parts for it.
fn settle(holdings: &[Holding], pools: &mut Pools, sizes: &mut BTreeMap<MemoryKind, u64>) {
    let mut drawn = HashMap::<Pool, u64>::default();
    for holding in holdings {
        for &(pool, bytes) in &holding.drawn {
            *drawn.entry(pool).or_default() += bytes;
            if pool == Pool::Uncounted {
                *sizes.entry(holding.part).or_default() += bytes;
            } else if holding.part == Sockets {
                let slab = sizes.entry(Slab).or_default();
                *slab = slab.saturating_sub(bytes);
            }
        }
    }
    for (pool, bytes) in drawn {
        pools.draw(pool, bytes);
    }
}

/// `unowned_buffers` is what TCP and UDP have been charged for, beyond the sockets that were found.
pub fn account(counters: &Counters, holdings: Vec<Holding>, unowned_buffers: u64) -> MachineUsage {
    let mut sizes = counted_sizes(counters);
    let mut pools = Pools::of(counters);
    settle(&holdings, &mut pools, &mut sizes);
    let mut holders = by_part(holdings);
    let [caches, callers] = pools.into_holders();
    let mut pooled = BTreeMap::from([(Slab, caches), (Vmalloc, callers)]);

    let total_bytes = counters.meminfo(&["MemTotal"]);
    let mut left = total_bytes;
    let mut parts = Vec::new();
    for (kind, counted) in sizes {
        let mut holders = holders.remove(&kind).unwrap_or_default();
        // The holders were read after the kernel's figure, and may have grown since. That comes off
        // what was free.
        let bytes = counted.max(sum(&holders)).min(left);
        let mut others = pooled.remove(&kind).unwrap_or_default();
        fit(&mut others, bytes.saturating_sub(sum(&holders)));
        holders.append(&mut others);
        left -= bytes;
        parts.push(MachinePart {
            reclaimable_bytes: reclaimable_bytes(kind, counters).min(bytes),
            ..part(kind, bytes, holders)
        });
    }
    let free = left.min(counters.meminfo(&["MemFree"]) + counters.free_on_cpus);
    left -= free;
    // Some of those buffers may be in the slab or the page cache, so only the remainder can tell.
    if unowned_buffers.min(left) >= WORTH_A_SOCKET_HOLDER {
        left -= add_unowned_buffers(&mut parts, unowned_buffers.min(left));
    }
    let known = KNOWN_UNKNOWNS
        .map(|(name, lines)| MachineHolder::new(HeldAs::Other, name, counters.meminfo(lines)));
    parts.push(part(Free, free, Vec::new()));
    parts.push(part(Unknown, left, known.into()));
    parts.sort_by_key(|part| Reverse(part.bytes));
    MachineUsage {
        total_bytes,
        available_bytes: counters.meminfo(&["MemAvailable"]).min(total_bytes),
        parts,
    }
}

fn add_unowned_buffers(parts: &mut [MachinePart], bytes: u64) -> u64 {
    let Some(sockets) = parts.iter_mut().find(|part| part.kind == Sockets) else {
        return 0;
    };
    let mut holders = std::mem::take(&mut sockets.holders);
    let name = "TCP and UDP buffers whose process is not known";
    holders.push(MachineHolder::new(HeldAs::Other, name, bytes));
    *sockets = part(Sockets, sockets.bytes + bytes, holders);
    bytes
}

/// For a process or a cgroup: just what its holders have, largest first.
pub fn parts_of(holdings: Vec<Holding>) -> Vec<MachinePart> {
    let mut parts = Vec::new();
    for (kind, holders) in by_part(holdings) {
        let reclaimable = holders.iter().filter(|holder| holder.reclaimable);
        parts.push(MachinePart {
            reclaimable_bytes: reclaimable.map(|holder| holder.bytes).sum(),
            ..part(kind, sum(&holders), holders)
        });
    }
    parts.retain(|part| part.bytes > 0);
    parts.sort_by_key(|part| Reverse(part.bytes));
    parts
}

/// Leaves out the holders that are too small or too many for a report.
pub fn shorten(parts: &mut [MachinePart]) {
    for part in parts {
        let large = part.holders.partition_point(|it| it.bytes >= WORTH_LISTING);
        part.holders
            .truncate(large.clamp(ALWAYS_LISTED, MOST_LISTED));
    }
}
