//! The cause and the next step for a process that is mostly heap.

use super::next_trace::NextTrace;
use crate::allocators;
use crate::allocators::heap::FreeMemory;
use crate::model::{
    BlockGroup, HeapFacts, Holder, HolderKind, Part, PartName, ProcessUsage, Totals,
};
use crate::text::{counted, file_name, human_bytes};
use std::collections::BTreeMap;

/// A second holder is named too if it has this part of what the first has.
const WORTH_NAMING: u64 = 3;

pub fn for_used_heap(usage: &ProcessUsage, part: &Part, next_trace: NextTrace) -> (String, String) {
    let holders = usage.holders.as_deref().unwrap_or_default();
    let Some(first) = holders
        .first()
        .filter(|first| first.bytes >= usage.unplaced_bytes)
    else {
        return by_sizes(usage, part, next_trace);
    };
    let large = holders
        .iter()
        .take(2)
        .filter(|it| it.bytes >= first.bytes / WORTH_NAMING);
    let causes: Vec<_> = large.clone().map(cause_of).collect();
    let mut steps: Vec<_> = large.map(step_for).collect();
    steps.dedup();
    let size = fullest_step(first).block_size;
    let group = usage.blocks.iter().find(|group| Some(group.size) == size);
    steps.push(next_trace.blocks(&group.map(filter_for).unwrap_or_default()));
    (causes.join(" "), steps.join(" "))
}

fn cause_of(holder: &Holder) -> String {
    let name = &holder.name;
    let size = human_bytes(holder.bytes);
    let place = match (&holder.file, holder.line) {
        (Some(file), Some(line)) => format!(" ({}:{line})", file_name(file)),
        _ => String::new(),
    };
    let claim = match holder.kind {
        HolderKind::Variable | HolderKind::Runtime(_) => {
            format!("The variable {name}{place} holds {size}")
        }
        HolderKind::ThreadLocal => format!("The thread-local {name}{place} holds {size}"),
        HolderKind::Stack => format!("The local variables of {name} hold {size}"),
        HolderKind::Mapping => format!("Memory outside the heap ({name}) holds {size} of it"),
        HolderKind::Lost => format!("The program has lost {size}, and can never free it"),
    };
    let fullest = fullest_step(holder);
    match holder.most_telling_step() {
        Some(Holder {
            class: Some(class),
            own_count,
            children,
            ..
        }) => {
            let more = if children.is_empty() {
                ""
            } else {
                " and what is under them"
            };
            format!("{claim}: mostly {own_count} x {class}{more}.")
        }
        _ => match fullest
            .block_size
            .filter(|_| 2 * fullest.own_bytes >= holder.bytes)
        {
            Some(size) => format!(
                "{claim}: mostly {} of {size} bytes.",
                counted(fullest.own_count, "block")
            ),
            None => format!("{claim}, in {}.", counted(holder.count, "block")),
        },
    }
}

fn step_for(holder: &Holder) -> String {
    let name = &holder.name;
    match holder.kind {
        HolderKind::Variable | HolderKind::ThreadLocal | HolderKind::Runtime(_) => {
            format!("Look at what adds to {name}, and whether anything takes from it.")
        }
        HolderKind::Stack => format!("Look at what {name} collects while it runs."),
        HolderKind::Mapping => {
            "Such memory is often a runtime's own heap, whose objects own the blocks.".into()
        }
        HolderKind::Lost => {
            "Look for a path that drops the lost blocks with no free or delete.".into()
        }
    }
}

/// The one whose own blocks have the most bytes.
fn fullest_step(holder: &Holder) -> &Holder {
    let steps = holder.children.iter().map(fullest_step).chain([holder]);
    steps.max_by_key(|step| step.own_bytes).unwrap_or(holder)
}

fn filter_for(group: &BlockGroup) -> String {
    format!(
        " --min-size {} --max-size {}",
        group.smallest_request, group.size
    )
}

/// Where the holders are not known.
fn by_sizes(usage: &ProcessUsage, part: &Part, next_trace: NextTrace) -> (String, String) {
    let holds = format!("The program itself holds {}", human_bytes(part.bytes));
    let mut by_size = BTreeMap::<u64, Totals>::new();
    for group in usage
        .blocks
        .iter()
        .filter(|group| part.name == PartName::Heap(group.allocator))
    {
        *by_size.entry(group.size).or_default() += Totals::new(group.resident_bytes, group.count);
    }
    let commonest = by_size.into_iter().max_by_key(|(_, totals)| totals.bytes);
    let Some((group, count)) = commonest.and_then(|(size, totals)| {
        Some((
            usage.blocks.iter().find(|it| it.size == size)?,
            totals.count,
        ))
    }) else {
        return (format!("{holds}."), next_trace.blocks(""));
    };
    let class = group
        .class
        .as_ref()
        .map(|class| format!(", such as {class}"))
        .unwrap_or_default();
    (
        format!(
            "{holds}. The largest share is {} of {} bytes{class}.",
            counted(count, "block"),
            group.size
        ),
        next_trace.blocks(&filter_for(group)),
    )
}

pub fn for_free_heap(part: &Part, heap: &HeapFacts, next_trace: NextTrace) -> (String, String) {
    let freed = format!(
        "The program has freed {}, which {} keeps",
        human_bytes(part.bytes),
        heap.allocator
    );
    let returnable = human_bytes(heap.returnable_bytes);
    let is_fragmented = heap.returnable_bytes < part.bytes / 2;
    // The blocks may be freed as the program ends, so there are reports on the way.
    let pins = next_trace.step(
        "mem-leak",
        "mem-leak -i 1m",
        "the blocks that pin the pages",
    );
    let cause = if is_fragmented {
        format!(
            "{freed}. The heap is fragmented: most of that shares its pages with blocks that are \
             in use."
        )
    } else {
        format!("{freed}. {returnable} of it is whole pages, which could be given back.")
    };
    let free = FreeMemory {
        heap,
        bytes: part.bytes,
        is_fragmented,
        next_trace: &pins,
    };
    let reader = allocators::named(heap.allocator).and_then(|allocator| allocator.heap_reader());
    (
        cause,
        reader.map_or_else(|| pins.clone(), |reader| reader.advice(&free)),
    )
}
