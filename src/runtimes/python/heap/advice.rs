//! The cause and the next step for a process that is mostly Python's objects.
//!
//! Page faults are never the next step. A pool's page is first touched by whichever object comes
//! next, which is mostly a short-lived one.

use super::tree::{MOVED, NO_HOLDER, SMALL_HOLDERS};
use crate::model::{Advice, Holder, HolderKind, PartKind};
use crate::runtimes::Situation;
use crate::runtimes::python::NAME;
use crate::text::{counted, file_name, human_bytes};

/// A second holder is named too if it has this part of what the first has.
const WORTH_NAMING: u64 = 3;

pub fn advice(situation: &Situation<'_>) -> Option<Advice> {
    match situation.kind {
        PartKind::Anonymous if situation.runtime.version.is_none() => Some(unread(situation)),
        PartKind::RuntimeHeap => {
            let advice = for_free_pools(situation).or_else(|| for_holders(situation));
            Some(advice.unwrap_or_else(|| for_pools(situation)))
        }
        PartKind::HeapUsed => for_holders(situation),
        _ => None,
    }
}

fn unread(situation: &Situation<'_>) -> Advice {
    Advice {
        cause: format!(
            "{} is anonymous memory, which includes Python's own heap. That could not be read.",
            human_bytes(situation.bytes)
        ),
        next: "Start the program as `python3 -X tracemalloc`, and have it call \
               tracemalloc.take_snapshot(), which names the lines whose objects are alive. That \
               can double its time and its memory."
            .into(),
    }
}

fn for_free_pools(situation: &Situation<'_>) -> Option<Advice> {
    // The rest of the parts is free. Those of another runtime do not begin with this name.
    let parts = situation.usage.parts.iter();
    let own = parts.filter(|it| it.kind == situation.kind && it.name.to_string().starts_with(NAME));
    let resident: u64 = own.map(|part| part.bytes).sum();
    let free = resident.saturating_sub(situation.runtime.heap_used_bytes);
    (free > situation.usage.heap_used_bytes()).then(|| Advice {
        cause: format!(
            "The program has freed {} of small objects, which Python keeps. An arena of 1 MiB is \
             given back only when all of it is free, and a few objects are left in each.",
            human_bytes(free)
        ),
        next: "New objects will fill that before it grows again. To have it back, lower the peak: \
               work in smaller batches, or in a process that then exits."
            .into(),
    })
}

fn for_pools(situation: &Situation<'_>) -> Advice {
    Advice {
        cause: format!(
            "{} is Python's pools of small objects.",
            human_bytes(situation.bytes)
        ),
        next: next_trace(situation),
    }
}

fn for_holders(situation: &Situation<'_>) -> Option<Advice> {
    let holders = situation.usage.holders.as_deref()?;
    let is_ours = |holder: &&Holder| holder.kind == HolderKind::Runtime(NAME);
    let first = holders.first().filter(is_ours)?;
    if first.bytes < situation.usage.unplaced_bytes {
        return None;
    }
    let is_variable = |it: &&Holder| {
        ![NO_HOLDER, MOVED].contains(&it.name.as_str()) && !it.name.ends_with(SMALL_HOLDERS)
    };
    let second = holders.get(1).filter(is_ours).filter(is_variable);
    let second = second.filter(|it| it.bytes >= first.bytes / WORTH_NAMING);
    let large = [first].into_iter().chain(second);
    let (causes, mut steps): (Vec<_>, Vec<_>) = large.map(cause_and_step).unzip();
    steps.push(next_trace(situation));
    Some(Advice {
        cause: causes.join(" "),
        next: steps.join(" "),
    })
}

fn cause_and_step(holder: &Holder) -> (String, String) {
    let size = human_bytes(holder.bytes);
    let mostly = match holder.most_telling_step() {
        Some(step) => {
            let class = step.class.as_deref().unwrap_or_default();
            let more = if step.children.is_empty() {
                ""
            } else {
                " and what is under them"
            };
            format!(": mostly {} x {class}{more}", step.own_count)
        }
        None => format!(", in {}", counted(holder.count, "object")),
    };
    let file = holder
        .file
        .as_deref()
        .map(|file| format!(" ({})", file_name(file)));
    match holder.name.as_str() {
        name if name.ends_with(SMALL_HOLDERS) => (
            format!("No one variable holds much. The largest share is {size}, in {name}."),
            "Such memory comes with the modules that it imports.".into(),
        ),
        MOVED => (
            format!("The program changed too fast to say who holds {size} of its objects{mostly}."),
            "Add --pause, which keeps it still for the whole reading.".into(),
        ),
        NO_HOLDER => (
            format!("No variable leads to {size} of Python's objects{mostly}."),
            "Objects with no variable are cycles that wait for gc.collect(), or only C code has \
             them, or an extension has forgotten to release them."
                .into(),
        ),
        name => (
            format!("{name}{} holds {size}{mostly}.", file.unwrap_or_default()),
            format!("Look at what adds to {name}, and whether anything takes from it."),
        ),
    }
}

fn next_trace(situation: &Situation<'_>) -> String {
    let lines = "names the lines whose objects stay";
    match situation.pid {
        None => format!("On a process that is growing, `mem-leak -p PID` {lines}."),
        Some(pid) if situation.is_growing => {
            format!("It is growing now, so `mem-leak -p {pid} -d 30s` {lines}.")
        }
        Some(pid) => format!(
            "It was not seen to grow, and a trace shows only what happens after it begins. \
             `mem-leak -p {pid}` {lines}; press Ctrl-C once it has grown."
        ),
    }
}
