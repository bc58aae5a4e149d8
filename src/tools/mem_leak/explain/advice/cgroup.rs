//! The likely cause of a cgroup's size, where that is not its processes' own memory.

use crate::model::{CgroupPartKind, CgroupUsage};
use crate::report::explanation::Advice;
use crate::text::human_bytes;

/// None if the processes' own memory is the largest part, since each has its advice. `rising` are
/// the kinds that grow.
pub fn for_cgroup(cgroup: &CgroupUsage, rising: &[CgroupPartKind]) -> Option<Advice> {
    let part = cgroup.parts.first()?;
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
            trace("mmfilepage --by-file", "the files"),
        ),
        CgroupPartKind::Tmpfs => (
            "tmpfs and shared memory, which stays until it is deleted",
            "Look at `df -t tmpfs` and `ipcs -m`, and at the processes' shared parts.".into(),
        ),
        CgroupPartKind::Slab => (
            "the kernel's own objects",
            trace("mem-leak --kernel", "the paths that take them"),
        ),
        CgroupPartKind::Kernel => (
            "the kernel's own pages, such as page tables, kernel stacks and the buffers of pipes",
            format!("`cat {path}/memory.stat` divides it further."),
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
