//! The likely cause of a process's size, from its largest part, and what to do next.

use crate::model::{CgroupUsage, HeapFacts, Part, PartKind, ProcessUsage, Totals};
use crate::text::{counted, human_bytes};
use std::collections::BTreeMap;

#[derive(serde::Serialize)]
pub struct Advice {
    pub cause: String,
    pub next: String,
}

pub fn for_process(usage: &ProcessUsage) -> Advice {
    // Files count together, since no one of them need be large.
    let mut by_kind = BTreeMap::<PartKind, u64>::new();
    for part in &usage.parts {
        *by_kind.entry(part.kind).or_default() += part.bytes;
    }
    let (kind, bytes) = by_kind.into_iter().max_by_key(|&(_, bytes)| bytes).unwrap_or((PartKind::File, 0));
    let Some(part) = usage.parts.iter().find(|part| part.kind == kind) else {
        return Advice { cause: "None of it is resident.".into(), next: "Look at its swap.".into() };
    };
    let (pid, size) = (usage.pid, human_bytes(bytes));
    let heap = usage.heaps.iter().find(|heap| heap.allocator == part.name);
    let (cause, next) = match (kind, heap) {
        (PartKind::HeapFree, Some(heap)) => for_free_heap(pid, part, heap),
        (PartKind::HeapUsed | PartKind::HeapFree, _) => for_used_heap(usage, part),
        (PartKind::Stacks, _) => (
            format!(
                "The stacks of {} hold {size}, and a stack keeps every page that it has ever used.",
                counted(usage.threads as u64, "thread")
            ),
            format!("Use fewer threads, or find the deep calls with `malloc-stacks --source faults -p {pid}`."),
        ),
        (PartKind::Shared, _) => (
            format!(
                "{size} is shared memory. It counts in the RSS of every process that has touched it, but exists once."
            ),
            if part.name.contains("SYSV") {
                "`ipcs -m` lists System V's segments, and `ipcs -mp` the processes that made them.".into()
            } else {
                format!("If it grows, `mem-leak --mmap -p {pid}` names the code that maps it.")
            },
        ),
        (PartKind::File, _) => (
            format!(
                "{size} is pages of files. They are shared with the page cache, and the kernel can take them back."
            ),
            format!("That is seldom a problem. `pfaults --summary -p {pid}` shows which files it is reading in."),
        ),
        (PartKind::Anonymous, _) => for_anonymous(usage, &size),
    };
    Advice { cause, next }
}

fn for_used_heap(usage: &ProcessUsage, part: &Part) -> (String, String) {
    let (pid, holds) = (usage.pid, format!("The program itself holds {}", human_bytes(part.bytes)));
    let mut by_size = BTreeMap::<u64, Totals>::new();
    for group in usage.blocks.iter().filter(|_| part.name == "glibc") {
        *by_size.entry(group.size).or_default() += Totals::new(group.resident_bytes, group.count);
    }
    let commonest = by_size.into_iter().max_by_key(|(_, totals)| totals.bytes);
    let Some((group, count)) =
        commonest.and_then(|(size, totals)| Some((usage.blocks.iter().find(|it| it.size == size)?, totals.count)))
    else {
        return (
            format!("{holds}."),
            format!("`mem-leak --in-process -p {pid} -d 10m --growing -t 5` names the code that adds to it."),
        );
    };
    let class = group.class.as_ref().map(|class| format!(", such as {class}")).unwrap_or_default();
    (
        format!("{holds}. The largest share is {} of {} bytes{class}.", counted(count, "block"), group.size),
        format!(
            "`mem-leak -p {pid} --min-size {} --max-size {} -d 60s` names the code that asks for them.",
            group.smallest_request, group.size
        ),
    )
}

fn for_free_heap(pid: i32, part: &Part, heap: &HeapFacts) -> (String, String) {
    let freed = format!("The program has freed {}, which {} keeps", human_bytes(part.bytes), heap.allocator);
    let returnable = human_bytes(heap.returnable_bytes);
    let is_fragmented = heap.returnable_bytes < part.bytes / 2;
    let pins = format!("`mem-leak -p {pid}`, run while it grows, names the blocks that pin the pages.");
    let cause = if is_fragmented {
        format!("{freed}. The heap is fragmented: most of that shares its pages with blocks that are in use.")
    } else {
        format!("{freed}. {returnable} of it is whole pages, which could be given back.")
    };
    let Some(arenas) = heap.arenas else {
        let decay = "MALLOC_CONF=background_thread:true,dirty_decay_ms:1000";
        let next = if is_fragmented {
            format!(
                "A shorter decay ({decay}) gives back only {returnable}. The rest needs the program to move its blocks, as redis does with activedefrag. {pins}"
            )
        } else {
            format!("jemalloc's decay runs only as the program allocates. Start it with {decay}.")
        };
        return (cause, next);
    };
    let mut next = format!("A call of malloc_trim(0) in the program would give back up to {returnable}. ");
    if heap.free_in_other_arenas > part.bytes / 2 {
        next += &format!(
            "The threads have {arenas} arenas, and none uses what is free in another; start it with MALLOC_ARENA_MAX=2. "
        );
    }
    (cause, next + &pins)
}

fn for_anonymous(usage: &ProcessUsage, size: &str) -> (String, String) {
    let pid = usage.pid;
    match usage.heaps.iter().find(|heap| heap.not_split.is_some()) {
        Some(heap) => (
            format!(
                "{size} is anonymous memory, which includes {}'s heap. How much of that is free is not known.",
                heap.allocator
            ),
            format!("`mem-leak -p {pid} -d 60s` shows what it allocates and keeps from now on."),
        ),
        None => (
            format!(
                "{size} is anonymous memory outside the heaps that can be read: a runtime's own heap, another allocator's, or the program's mappings and variables."
            ),
            format!("`malloc-stacks --source faults -p {pid} -d 60s` names the code that touches new pages."),
        ),
    }
}

/// None if the processes' own memory is the largest part, since each has its advice.
pub fn for_cgroup(cgroup: &CgroupUsage) -> Option<Advice> {
    let (part, path) = (cgroup.parts.first()?, &cgroup.path);
    let (what, next) = match part.kind {
        "page_cache" => (
            "page cache, which the kernel takes back before it kills anything",
            format!("`mmfilepage --by-file --cgroup {path}` names the files."),
        ),
        "tmpfs" => (
            "tmpfs and shared memory, which stays until it is deleted",
            "Look at `df -t tmpfs` and `ipcs -m`, and at the processes' shared parts.".into(),
        ),
        "slab" | "kernel" => (
            "the kernel's own memory",
            format!("`mem-leak --kernel --cgroup {path} -d 60s` names the paths that take it."),
        ),
        "sockets" => ("the buffers of sockets", "`ss -m` shows which are full.".into()),
        _ => return None,
    };
    Some(Advice { cause: format!("{} of the cgroup is {what}.", human_bytes(part.bytes)), next })
}
