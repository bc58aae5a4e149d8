//! The likely cause of a cgroup's size, where that is not its processes' own memory.

use super::machine::prime_suspect;
use crate::model::{CgroupPartKind, CgroupUsage};
use crate::report::explanation::Advice;
use crate::text::human_bytes;

/// None if the processes' own memory is the largest part, since each has its advice. `rising` are
/// the kinds that grow.
pub fn for_cgroup(cgroup: &CgroupUsage, rising: &[CgroupPartKind]) -> Option<Advice> {
    let part = cgroup.parts.first()?;
    // A holder says more than its part. It may even be larger, since v1 is not charged for sockets.
    let is_cause = |bytes: u64| match part.kind {
        CgroupPartKind::Processes | CgroupPartKind::PageCache => bytes > part.bytes,
        _ => bytes > part.bytes / 2,
    };
    if let Some(suspect) = prime_suspect(&cgroup.kernel_parts).filter(|it| is_cause(it.bytes)) {
        return Some(suspect.advice());
    }
    let path = &cgroup.path;
    let trace = |command: &str, names: &str| {
        if rising.contains(&part.kind) {
            return format!(
                "It is growing now, so `{command} --cgroup {path} -d 30s` names {names}."
            );
        }
        format!(
            "It was not seen to grow, so there may be nothing to trace. `cat {path}/memory.stat` \
             divides it further."
        )
    };
    let (what, next) = match part.kind {
        CgroupPartKind::PageCache => (
            "page cache, which the kernel takes back before it kills anything",
            format!("`mmfilepage --cached --cgroup {path}` lists the files."),
        ),
        CgroupPartKind::Tmpfs => (
            "tmpfs and shared memory, which stays until it is deleted",
            format!("`mmfilepage --cached --cgroup {path}` lists the files and segments."),
        ),
        CgroupPartKind::Slab => (
            "the kernel's own objects",
            format!(
                "`mem-leak --explain` with no target names the caches, and the directories that \
                 have negative dentries. {}",
                trace("mem-leak --kernel", "the paths that take them")
            ),
        ),
        CgroupPartKind::Kernel => (
            "the kernel's own memory, such as page tables, kernel stacks and the buffers of pipes",
            format!(
                "`cat {path}/memory.stat` divides it further, and `mem-leak --explain` with no \
                 target also finds what belongs to no process."
            ),
        ),
        CgroupPartKind::Sockets => (
            "the buffers of sockets",
            "`ss -m` shows which are full.".into(),
        ),
        CgroupPartKind::Hugetlb => (
            "huge pages of hugetlbfs",
            "Look at what each process has of them, beside its RSS.".into(),
        ),
        CgroupPartKind::Processes | CgroupPartKind::Other => return None,
    };
    Some(Advice {
        cause: format!("{} of the cgroup is {what}.", human_bytes(part.bytes)),
        next,
    })
}
