//! What the kernel has charged to a cgroup.

use crate::model::{CgroupPart, CgroupPartKind, CgroupUsage};
use anyhow::{Context, Result};
use std::path::Path;

pub fn cgroup_usage(dir: &Path) -> Result<CgroupUsage> {
    let read = |name: &str| {
        std::fs::read_to_string(dir.join(name)).with_context(|| {
            format!(
                "{} has no {name}; add +memory to its parent's cgroup.subtree_control",
                dir.display()
            )
        })
    };
    let current_bytes = read("memory.current")?.trim().parse::<u64>()?;
    let statistics = read("memory.stat")?;
    let stat = |name: &str| {
        statistics
            .lines()
            .find_map(|line| {
                line.strip_prefix(name)?
                    .strip_prefix(' ')?
                    .parse::<u64>()
                    .ok()
            })
            .unwrap_or(0)
    };
    let named = [
        (CgroupPartKind::Processes, stat("anon")),
        (
            CgroupPartKind::PageCache,
            stat("file").saturating_sub(stat("shmem")),
        ),
        (CgroupPartKind::Tmpfs, stat("shmem")),
        (CgroupPartKind::Slab, stat("slab")),
        (CgroupPartKind::Sockets, stat("sock")),
        (
            CgroupPartKind::Kernel,
            stat("kernel").saturating_sub(stat("slab")),
        ),
        (CgroupPartKind::Hugetlb, stat("hugetlb")),
    ];
    // The kernel charges ahead in batches, and the two files are not read at one instant.
    let mut left = current_bytes;
    let mut parts = Vec::new();
    for (kind, bytes) in named.into_iter().chain([(CgroupPartKind::Other, u64::MAX)]) {
        parts.push(CgroupPart {
            kind,
            bytes: bytes.min(left),
        });
        left -= bytes.min(left);
    }
    parts.sort_by_key(|part| std::cmp::Reverse(part.bytes));
    let max_bytes = read("memory.max")?.trim().parse().ok();
    Ok(CgroupUsage {
        path: dir.display().to_string(),
        current_bytes,
        max_bytes,
        parts,
    })
}
