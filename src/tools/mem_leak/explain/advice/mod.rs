//! The likely cause of a process's size, from the largest of all that it has, and what to do next.

mod cgroup;
mod heap;
mod machine;
mod next_trace;

pub use cgroup::for_cgroup;
pub use machine::for_machine;

use super::watch::Rising;
use crate::model::{MemoryKind, Part, PartKind, PartName, ProcessUsage};
use crate::report::explanation::Advice;
use crate::runtimes::{self, Situation};
use crate::text::{counted, human_bytes};
use heap::{for_free_heap, for_used_heap};
use next_trace::NextTrace;
use std::collections::BTreeMap;

/// What a process's memory can be. Only the parts are in its RSS.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Memory {
    Part(PartKind),
    PageTables,
    Swap,
    Hugetlb,
}

pub fn for_process(usage: &ProcessUsage, rising: Rising) -> Advice {
    let mut sizes = BTreeMap::from([
        (Memory::PageTables, usage.page_table_bytes),
        (Memory::Swap, usage.swap_bytes),
        (Memory::Hugetlb, usage.hugetlb_bytes),
    ]);
    // Files count together, since no one of them need be large.
    for part in &usage.parts {
        *sizes.entry(Memory::Part(part.kind)).or_default() += part.bytes;
    }
    let (memory, bytes) = sizes
        .into_iter()
        .max_by_key(|&(_, bytes)| bytes)
        .unwrap_or((Memory::PageTables, 0));
    // These two have advice of their own below.
    let known = [MemoryKind::PageTables, MemoryKind::Hugetlb];
    let in_kernel = usage.kernel_parts.iter();
    let suspect = machine::prime_suspect(in_kernel.filter(|part| !known.contains(&part.kind)));
    if let Some(suspect) = suspect.filter(|suspect| suspect.bytes > bytes) {
        let has_heap = usage
            .parts
            .iter()
            .any(|it| it.kind == PartKind::RuntimeHeap);
        if has_heap
            && suspect
                .holders
                .iter()
                .any(|it| is_of_runtime(usage, &it.name))
        {
            let mut advice = for_parts(usage, PartKind::RuntimeHeap, rising);
            advice.cause += &format!(
                " The runtime has taken another {} for that heap, which it has not touched, and \
                 which is not in its RSS.",
                human_bytes(suspect.bytes)
            );
            return advice;
        }
        let mut advice = suspect.advice();
        advice.cause += " That is not in its RSS.";
        return advice;
    }
    let size = human_bytes(bytes);
    let next_trace = |is_growing| NextTrace {
        pid: running_pid(usage),
        is_growing,
    };
    let (cause, next) = match memory {
        Memory::Part(kind) => return for_parts(usage, kind, rising),
        Memory::PageTables => (
            format!(
                "{size} is page tables, which are the kernel's and are not in its RSS. Each page \
                 that it touches far from any other needs a table, even if it only reads the \
                 page, and the table stays until that memory is unmapped."
            ),
            next_trace(rising.page_tables).faults("touches the pages"),
        ),
        Memory::Swap => (
            format!(
                "{size} is in swap, and is not in its RSS. The parts above are only what is still \
                 resident."
            ),
            next_trace(rising.anonymous).faults("touches new pages"),
        ),
        Memory::Hugetlb => (
            format!(
                "{size} is huge pages of hugetlbfs, which are not in its RSS. They come from a \
                 pool that nothing else can use."
            ),
            next_trace(false).faults("touches the pages"),
        ),
    };
    Advice { cause, next }
}

fn is_of_runtime(usage: &ProcessUsage, file: &str) -> bool {
    let mut in_use = usage.runtimes.iter();
    in_use.any(|runtime| runtimes::is_heap_file(&runtime.name, file))
}

fn running_pid(usage: &ProcessUsage) -> Option<i32> {
    (!usage.from_core).then_some(usage.pid)
}

fn for_parts(usage: &ProcessUsage, kind: PartKind, rising: Rising) -> Advice {
    let parts: Vec<&Part> = usage
        .parts
        .iter()
        .filter(|part| part.kind == kind)
        .collect();
    let largest = parts[0];
    let bytes: u64 = parts.iter().map(|part| part.bytes).sum();
    let size = human_bytes(bytes);
    let pid = running_pid(usage);
    let next_trace = NextTrace {
        pid,
        is_growing: if kind == PartKind::Shared {
            rising.shared
        } else {
            rising.anonymous
        },
    };
    let heap = usage
        .heaps
        .iter()
        .find(|heap| largest.name == PartName::Heap(heap.allocator));
    // Of several runtimes, the one that has the largest part is asked first.
    let mut runtimes: Vec<_> = usage.runtimes.iter().collect();
    runtimes.sort_by_key(|runtime| !largest.name.to_string().starts_with(&runtime.name));
    let of_runtime = runtimes.into_iter().find_map(|runtime| {
        runtimes::advice(&Situation {
            usage,
            runtime,
            kind,
            bytes,
            pid,
            is_growing: next_trace.is_growing,
        })
    });
    let for_any_program = || match (kind, heap) {
        (PartKind::RuntimeHeap | PartKind::CompiledCode, _) => (
            format!("{size} belongs to a language's runtime ({}).", largest.name),
            "Ask the runtime's own tools what is in it.".into(),
        ),
        (PartKind::HeapFree, Some(heap)) => for_free_heap(largest, heap, next_trace),
        (PartKind::HeapUsed | PartKind::HeapFree, _) => for_used_heap(usage, largest, next_trace),
        (PartKind::Stacks, _) => for_stacks(usage, largest, next_trace),
        (PartKind::Anonymous, _) => (
            for_anonymous(usage, &size),
            next_trace.faults("touches new pages"),
        ),
        (PartKind::LazyFree, _) => (
            format!(
                "{size} has already been given back, with MADV_FREE. It counts as resident until \
                 the kernel wants it, and is then dropped at no cost."
            ),
            format!(
                "There is nothing to mend. Without that, it has {}.",
                human_bytes(usage.rss_bytes - bytes)
            ),
        ),
        (PartKind::Shared, _) => (
            format!(
                "{size} is shared memory. It counts in the RSS of every process that has touched \
                 it, but exists once."
            ),
            if largest.name.to_string().contains("SYSV") {
                "`ipcs -m` lists System V's segments, and `ipcs -mp` the processes that made them."
                    .into()
            } else {
                next_trace.faults("touches it")
            },
        ),
        (PartKind::Device, _) => (
            format!(
                "{size} is {} that the process has mapped ({}). The kernel cannot reclaim that \
                 while it is open.",
                if largest.name.to_string().starts_with("socket:") {
                    "a socket's ring"
                } else {
                    "a buffer of the kernel or a driver"
                },
                largest.name
            ),
            format!(
                "The program chose its size, so look at its settings.{}",
                pid.map(|pid| format!(" `cat /proc/{pid}/maps` lists each such mapping."))
                    .unwrap_or_default()
            ),
        ),
        (PartKind::File, _) => for_files(usage, bytes),
    };
    // A runtime's advice may have spoken of one holder only.
    let what = if of_runtime.is_some() {
        "the whole heap"
    } else {
        "that"
    };
    let (mut cause, next) = of_runtime.map_or_else(for_any_program, |it| (it.cause, it.next));
    let is_inherited = matches!(
        kind,
        PartKind::HeapUsed | PartKind::HeapFree | PartKind::Anonymous | PartKind::RuntimeHeap
    );
    if is_inherited {
        cause += &about_fork(
            usage,
            what,
            bytes,
            parts.iter().map(|part| part.private_bytes).sum(),
        );
    }
    Advice { cause, next }
}

/// A sentence, or nothing.
fn about_fork(usage: &ProcessUsage, what: &str, bytes: u64, private: u64) -> String {
    let own = human_bytes(private);
    if private < bytes / 2 {
        format!(
            " Only {own} of {what} is private: the rest is shared since a fork, and exists once."
        )
    } else if usage.is_forked {
        format!(
            " It was forked, and {own} of {what} is private. That includes a copy of each page of \
             its parent's that it has written to, if only to change a reference count."
        )
    } else {
        String::new()
    }
}

fn for_files(usage: &ProcessUsage, bytes: u64) -> (String, String) {
    let size = human_bytes(bytes);
    let list = match running_pid(usage) {
        Some(pid) => format!("`mem-leak --explain -p {pid} -f json` lists every file."),
        None => "`-f json` lists every file.".into(),
    };
    if usage.locked_file_bytes > bytes / 2 {
        let locked = human_bytes(usage.locked_file_bytes);
        let cause = format!(
            "{size} is pages of files. It has locked {locked} of them, which cannot be reclaimed."
        );
        return (
            cause,
            format!("Look for a setting that makes it call mlock or mlockall. {list}"),
        );
    }
    (
        format!(
            "{size} is pages of files. They are shared with the page cache, and the kernel can \
             take them back."
        ),
        format!(
            "That is seldom a problem. {list} If the machine is short of memory, \
             `mem-leak --explain` with no target also finds what belongs to no process."
        ),
    )
}

fn for_stacks(usage: &ProcessUsage, part: &Part, next_trace: NextTrace) -> (String, String) {
    let size = human_bytes(part.bytes);
    if part.name == PartName::EndedThreads {
        let threads = counted(usage.ended_threads as u64, "thread");
        return (
            format!(
                "The stacks of {threads} that have ended hold {size}. A stack stays until its \
                 thread is joined."
            ),
            "Call pthread_join or pthread_detach for every thread that the program starts.".into(),
        );
    }
    let threads = counted(usage.threads as u64, "thread");
    (
        format!(
            "The stacks of {threads} hold {size}, and a stack keeps every page that it has ever \
             used."
        ),
        format!(
            "Use fewer threads, or find the deep calls. {}",
            next_trace.faults("touches the pages")
        ),
    )
}

fn for_anonymous(usage: &ProcessUsage, size: &str) -> String {
    match usage.heaps.iter().find(|heap| heap.not_split.is_some()) {
        Some(heap) => format!(
            "{size} is anonymous memory, which includes {}'s heap. How much of it is that heap, \
             and how much of that is free, is not known.",
            heap.allocator
        ),
        None => format!(
            "{size} is anonymous memory outside the heaps that can be read: a runtime's own heap, \
             another allocator's, or the program's mappings and variables."
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn usage_with(file_bytes: u64) -> ProcessUsage {
        let parts = vec![Part {
            kind: PartKind::File,
            name: PartName::Mappings("libc.so.6".into()),
            bytes: file_bytes,
            private_bytes: 0,
            pss_bytes: 0,
        }];
        ProcessUsage {
            pid: 7,
            rss_bytes: file_bytes,
            parts,
            ..ProcessUsage::default()
        }
    }

    #[test]
    fn what_is_outside_rss_is_weighed_too() {
        let cause = |usage: ProcessUsage| for_process(&usage, Rising::default()).cause;
        assert!(
            cause(ProcessUsage {
                swap_bytes: 999,
                ..usage_with(1000)
            })
            .contains("1000 B is pages of files")
        );
        assert!(
            cause(ProcessUsage {
                swap_bytes: 1001,
                ..usage_with(1000)
            })
            .contains("1001 B is in swap")
        );
        assert!(
            cause(ProcessUsage {
                hugetlb_bytes: 1001,
                ..usage_with(1000)
            })
            .contains("1001 B is huge pages")
        );
        assert!(cause(ProcessUsage::default()).starts_with("0 B"));
    }

    #[test]
    fn only_the_size_that_is_to_blame_decides_whether_to_attach() {
        let usage = ProcessUsage {
            page_table_bytes: 2000,
            ..usage_with(1000)
        };
        let attaches = |rising| for_process(&usage, rising).next.contains("-p 7 -d");
        assert!(attaches(Rising {
            page_tables: true,
            ..Rising::default()
        }));
        assert!(!attaches(Rising {
            anonymous: true,
            shared: true,
            page_tables: false
        }));
    }
}
