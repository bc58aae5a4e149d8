//! What the kernel has charged to a cgroup, in either version of the memory controller.

use crate::model::{CgroupPart, CgroupPartKind, CgroupUsage};
use anyhow::{Context, Result};
use nix::sys::statfs::{CGROUP_SUPER_MAGIC, statfs};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Each is in every cgroup of its version that counts memory.
const V1_USED: &str = "memory.usage_in_bytes";
const V2_USED: &str = "memory.current";

fn is_of_v1(dir: &Path) -> bool {
    let is_cgroup = statfs(dir).is_ok_and(|it| it.filesystem_type() == CGROUP_SUPER_MAGIC);
    is_cgroup && dir.join(V1_USED).exists()
}

/// As `cgroup_dir`, but it prefers a cgroup that counts memory. On a machine that has both
/// versions, that is the one of the same name in v1.
pub fn memory_cgroup_dir(path: &Path) -> Result<PathBuf> {
    if is_of_v1(path) {
        return Ok(path.into());
    }
    let of_v2 = super::cgroup_dir(path);
    if of_v2.as_ref().is_ok_and(|dir| dir.join(V2_USED).exists()) {
        return of_v2;
    }
    let mounts = procfs::mounts().unwrap_or_default();
    let tops = |kind| mounts.iter().filter(move |it| it.fs_vfstype == kind);
    let name = tops("cgroup2").find_map(|top| path.strip_prefix(&top.fs_file).ok());
    let name = name.unwrap_or(path.strip_prefix("/").unwrap_or(path));
    let mut of_v1 = tops("cgroup").map(|top| Path::new(&top.fs_file).join(name));
    match of_v1.find(|dir| is_of_v1(dir) && name.file_name().is_some()) {
        Some(dir) => Ok(dir),
        None => of_v2,
    }
}

/// The number by which the kernel knows it, if it counts memory.
pub fn memory_cgroup_id(dir: &Path) -> Option<u64> {
    let counts = [V1_USED, V2_USED].iter().any(|it| dir.join(it).exists());
    Some(dir.metadata().ok().filter(|_| counts)?.ino())
}

struct Files<'a> {
    dir: &'a Path,
    statistics: String,
}

impl Files<'_> {
    fn number(&self, name: &str) -> Option<u64> {
        let text = std::fs::read_to_string(self.dir.join(name)).ok()?;
        text.trim().parse().ok()
    }

    fn stat(&self, name: &str) -> u64 {
        let value = |line: &str| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok();
        self.statistics.lines().find_map(value).unwrap_or(0)
    }

    fn usage_in_v2(&self) -> Option<CgroupUsage> {
        let less = |whole, part| self.stat(whole).saturating_sub(self.stat(part));
        let named = [
            (CgroupPartKind::Processes, self.stat("anon")),
            (CgroupPartKind::PageCache, less("file", "shmem")),
            (CgroupPartKind::Tmpfs, self.stat("shmem")),
            (CgroupPartKind::Slab, self.stat("slab")),
            (CgroupPartKind::Sockets, self.stat("sock")),
            (CgroupPartKind::Kernel, less("kernel", "slab")),
            (CgroupPartKind::Hugetlb, self.stat("hugetlb")),
        ];
        Some(self.usage(self.number(V2_USED)?, self.number("memory.max"), &named))
    }

    /// v1 has one figure for all the kernel's memory, and does not charge sockets with the rest.
    fn usage_in_v1(&self) -> Option<CgroupUsage> {
        /// It states no limit as nearly the largest number.
        const UNLIMITED: u64 = 1 << 62;
        let tmpfs = self.stat("total_shmem");
        let page_cache = self.stat("total_cache").saturating_sub(tmpfs);
        let kernel = self.number("memory.kmem.usage_in_bytes").unwrap_or(0);
        let named = [
            (CgroupPartKind::Processes, self.stat("total_rss")),
            (CgroupPartKind::PageCache, page_cache),
            (CgroupPartKind::Tmpfs, tmpfs),
            (CgroupPartKind::Kernel, kernel),
        ];
        let limit = self.number("memory.limit_in_bytes");
        let limit = limit.filter(|&limit| limit < UNLIMITED);
        Some(self.usage(self.number(V1_USED)?, limit, &named))
    }

    fn usage(&self, used: u64, limit: Option<u64>, named: &[(CgroupPartKind, u64)]) -> CgroupUsage {
        // The kernel charges ahead in batches, and the files are not read at one instant.
        let mut left = used;
        let mut parts = Vec::new();
        for &(kind, bytes) in named.iter().chain(&[(CgroupPartKind::Other, u64::MAX)]) {
            let bytes = bytes.min(left);
            parts.push(CgroupPart { kind, bytes });
            left -= bytes;
        }
        parts.sort_by_key(|part| std::cmp::Reverse(part.bytes));
        CgroupUsage {
            path: self.dir.display().to_string(),
            current_bytes: used,
            max_bytes: limit,
            parts,
            kernel_parts: Vec::new(),
        }
    }
}

pub fn cgroup_usage(dir: &Path) -> Result<CgroupUsage> {
    let files = Files {
        dir,
        statistics: std::fs::read_to_string(dir.join("memory.stat")).unwrap_or_default(),
    };
    let usage = files.usage_in_v2().or_else(|| files.usage_in_v1());
    usage.with_context(|| {
        format!(
            "{} has no {V2_USED}; add +memory to its parent's cgroup.subtree_control",
            dir.display()
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cgroup_of_v1_is_divided_with_those_under_it() {
        let dir = tempfile::tempdir().unwrap();
        let statistics =
            "cache 1\nrss 2\ntotal_cache 500\ntotal_rss_huge 7\ntotal_rss 40\ntotal_shmem 200\n";
        for (name, text) in [
            ("memory.stat", statistics),
            (V1_USED, "1000\n"),
            ("memory.kmem.usage_in_bytes", "450\n"),
            ("memory.limit_in_bytes", "9223372036854771712\n"),
        ] {
            std::fs::write(dir.path().join(name), text).unwrap();
        }
        let usage = cgroup_usage(dir.path()).unwrap();
        let sizes: Vec<u64> = usage.parts.iter().map(|part| part.bytes).collect();
        assert_eq!(sizes, [450, 300, 200, 40, 10]);
        assert!(usage.parts[0].kind == CgroupPartKind::Kernel);
        assert_eq!(usage.max_bytes, None);
    }
}
