//! What to do next about a JVM's memory. Its own tools know what is in its heap.

use super::NAME;
use super::heap::MAPPED_THRICE;
use crate::model::{Advice, HolderKind, PartKind};
use crate::runtimes::Situation;
use crate::text::human_bytes;

/// The bytes of its parts of this kind whose names end so.
fn bytes_of(situation: &Situation<'_>, ending: &str) -> u64 {
    let parts = situation.usage.parts.iter().filter(|part| {
        let name = part.name.to_string();
        part.kind == situation.kind && name.starts_with(NAME) && name.ends_with(ending)
    });
    parts.map(|part| part.bytes).sum()
}

fn for_heap(situation: &Situation<'_>, bytes: u64) -> Advice {
    let size = human_bytes(bytes);
    let free = bytes_of(situation, ", free");
    let mut parts = situation.usage.parts.iter();
    let repeated = parts.find(|part| part.name.to_string().ends_with(MAPPED_THRICE));
    let cause = if let Some(part) = repeated.filter(|_| situation.pid.is_some()) {
        format!(
            "{size} is the Java heap. ZGC maps each of its pages up to three times, and RSS counts \
             each time, so it really takes {}.",
            human_bytes(part.pss_bytes)
        )
    } else if free > bytes / 2 {
        format!(
            "{size} is the Java heap, and {} of that holds no objects. The collector keeps what it \
             has once used, up to -Xmx, so a lower -Xmx may be all that it needs.",
            human_bytes(free)
        )
    } else {
        format!("{size} is the Java heap: live objects, and garbage that is yet to be collected.")
    };
    let next = match situation.pid {
        Some(pid) => format!(
            "Run `jcmd {pid} GC.class_histogram` as the JVM's user, for the live objects by class. \
             It makes a full collection, which stops the JVM for roughly a second for each GiB of \
             live objects. For what holds them, `jcmd {pid} GC.heap_dump FILE` stops it for longer, \
             and writes a file as large as they are."
        ),
        None => "Run `jhsdb jmap --histo --exe JAVA --core CORE` with the same JDK, for the \
                 objects by class. It can take minutes for each GiB."
            .into(),
    };
    Advice { cause, next }
}

fn for_code(situation: &Situation<'_>, bytes: u64) -> Advice {
    let next = match situation.pid {
        Some(pid) => format!(
            "Run `jcmd {pid} Compiler.codecache` as the JVM's user to see how full it is. That \
             does not stop the JVM."
        ),
        None => "Lower that limit if the memory matters more than the speed.".into(),
    };
    Advice {
        cause: format!(
            "{} is the methods that the JVM has compiled. -XX:ReservedCodeCacheSize limits it.",
            human_bytes(bytes)
        ),
        next,
    }
}

/// Page faults would lead to the collector and the class loader, whatever the cause.
fn for_the_rest(situation: &Situation<'_>) -> Advice {
    let next = match situation.pid {
        Some(pid) => format!(
            "Run `jcmd {pid} VM.metaspace` as the JVM's user for the memory of classes, which \
             stops the JVM for a moment. If that is not it, `mem-leak -p {pid}` shows the code \
             that maps more."
        ),
        None => "Run `jhsdb jmap --clstats --exe JAVA --core CORE` with the same JDK, for the \
                 memory of classes by their loader."
            .into(),
    };
    Advice {
        cause: format!(
            "{} is anonymous memory outside the Java heap. In a JVM that is mostly the metadata of \
             classes and the collector's own tables, or else what a native library has mapped.",
            human_bytes(situation.bytes)
        ),
        next,
    }
}

/// None unless most of `malloc`'s heap is held from outside it, as the Java heap's objects do.
fn for_native_blocks(situation: &Situation<'_>) -> Option<Advice> {
    let pid = situation.pid?;
    let first = situation.usage.holders.as_ref()?.first()?;
    let is_most = first.kind == HolderKind::Mapping && first.bytes > situation.bytes / 2;
    is_most.then(|| Advice {
        cause: format!(
            "{} is blocks from malloc, which in a JVM are mostly kept by Java objects: direct \
             buffers, inflaters that were not closed, or the handles of a native library.",
            human_bytes(first.bytes)
        ),
        next: format!(
            "Run `mem-leak -p {pid}` while it grows, for the Java methods that ask for them."
        ),
    })
}

pub fn advice(situation: &Situation<'_>) -> Option<Advice> {
    let parts = situation.usage.parts.iter();
    let has_heap = parts
        .filter(|part| part.kind == PartKind::RuntimeHeap)
        .any(|part| part.name.to_string().starts_with(NAME));
    match (situation.kind, bytes_of(situation, "")) {
        (PartKind::RuntimeHeap, bytes @ 1..) => Some(for_heap(situation, bytes)),
        (PartKind::CompiledCode, bytes @ 1..) => Some(for_code(situation, bytes)),
        (PartKind::HeapUsed, _) if has_heap => for_native_blocks(situation),
        (PartKind::Anonymous, _) if has_heap => Some(for_the_rest(situation)),
        (PartKind::Anonymous, _) if situation.runtime.version.is_some() => {
            let pid = situation.pid?;
            Some(Advice {
                cause: format!(
                    "{} is anonymous memory, which in a JVM is mostly the Java heap.",
                    human_bytes(situation.bytes)
                ),
                next: format!(
                    "Run `jcmd {pid} GC.heap_info` as the JVM's user for the size of the heap. \
                     That does not stop the JVM."
                ),
            })
        }
        _ => None,
    }
}
