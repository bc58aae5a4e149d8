//! The likely cause and the next step, where most of a process is Go's.

use super::rows::own_function;
use super::survey::{ALLOCATIONS, GOROUTINES, HEAP, STACKS};
use crate::model::{Advice, PartKind, RuntimeRow, RuntimeUsage};
use crate::runtimes::Situation;
use crate::text::{counted, human_bytes};
use std::collections::BTreeMap;

/// The runtime collects at least every two minutes, so this has two collections.
const TRACE_TIME: &str = "5m";
/// In bytes, for about a thousand goroutines.
const MANY_STACKS: u64 = 2 << 20;

pub fn advice(situation: &Situation<'_>) -> Option<Advice> {
    let bytes_of = |name: &str| -> u64 {
        let parts = situation.usage.parts.iter();
        let parts = parts.filter(|part| part.name.to_string() == name);
        parts.map(|part| part.bytes).sum()
    };
    let stacks = bytes_of(STACKS);
    let free = bytes_of(&format!("{HEAP}, free"));
    let objects = bytes_of(&format!("{HEAP}, in use"));
    // A plugin has nothing to add to what its program says.
    let has_tables = |it: &RuntimeUsage| it.name == situation.runtime.name && !it.tables.is_empty();
    if !has_tables(situation.runtime) && situation.usage.runtimes.iter().any(has_tables) {
        return None;
    }
    match situation.kind {
        PartKind::Stacks if stacks > situation.bytes / 2 => for_goroutines(situation, stacks),
        PartKind::RuntimeHeap => {
            let of_heap = if free > situation.bytes / 3 * 2 {
                for_free(situation, free)
            } else {
                for_objects(situation)
            };
            // Go lets the heap grow by the size of the stacks, and they point into it too.
            let has_many = stacks > (objects / 2).max(MANY_STACKS);
            Some(
                match for_goroutines(situation, stacks).filter(|_| has_many) {
                    Some(of_stacks) => Advice {
                        cause: format!("{} {}", of_stacks.cause, of_heap.cause),
                        next: format!("{} {}", of_stacks.next, of_heap.next),
                    },
                    None => of_heap,
                },
            )
        }
        // Its page faults would blame whichever code makes the most garbage.
        PartKind::Anonymous if objects + free + bytes_of(HEAP) == 0 => Some(Advice {
            cause: format!(
                "{} is anonymous memory, which in a Go program is most likely Go's heap.",
                human_bytes(situation.bytes)
            ),
            next: "If the program serves pprof, its heap profile says what is in use.".into(),
        }),
        _ => None,
    }
}

fn trace(situation: &Situation<'_>) -> String {
    let pid = situation.pid.map_or("PID".into(), |pid| pid.to_string());
    format!("`mem-leak -p {pid} -d {TRACE_TIME}`")
}

fn rows<'a>(situation: &Situation<'a>, table: &str) -> &'a [RuntimeRow] {
    let table = situation.runtime.table(table);
    table.map_or(&[], |table| &table.rows)
}

fn for_goroutines(situation: &Situation<'_>, stacks: u64) -> Option<Advice> {
    let rows = rows(situation, GOROUTINES);
    let largest = rows.first()?;
    let size = human_bytes(stacks);
    if rows.iter().map(|row| row.bytes).sum::<u64>() < stacks / 4 {
        return Some(Advice {
            cause: format!("{size} is stacks, but most are of goroutines that have ended."),
            next: "Go frees those at its next collections. If the bursts matter, limit how many \
                   goroutines are started at once."
                .into(),
        });
    }
    Some(Advice {
        cause: format!(
            "{size} is the stacks of {}. The largest group has {}, in {}.",
            counted(rows.iter().map(|row| row.count).sum(), "goroutine"),
            largest.count,
            largest.name
        ),
        next: "See what should wake them there. A goroutine that waits for ever is never \
               collected, and nor is anything that it points to."
            .into(),
    })
}

fn for_free(situation: &Situation<'_>, free: u64) -> Advice {
    Advice {
        cause: format!(
            "{} of Go's heap is free. Go keeps room for the heap to grow until its next \
             collection, and gives the rest back over some minutes.",
            human_bytes(free)
        ),
        next: format!(
            "A lower GOGC or a GOMEMLIMIT makes it keep less. If that is left from a burst, {} \
             with --peak shows the next.",
            trace(situation)
        ),
    }
}

fn for_objects(situation: &Situation<'_>) -> Advice {
    let size = human_bytes(situation.bytes);
    let trace = trace(situation);
    let mut by_function = BTreeMap::<&str, u64>::new();
    for row in rows(situation, ALLOCATIONS) {
        *by_function.entry(own_function(row)).or_default() += row.bytes;
    }
    let live: u64 = by_function.values().sum();
    // Too few samples, or ones that cover little of the heap, must not take the blame for it.
    let is_telling = live >= (situation.bytes / 8).max(4 << 20);
    let largest = by_function.into_iter().max_by_key(|&(_, bytes)| bytes);
    if let Some((function, bytes)) = largest.filter(|_| is_telling) {
        return Advice {
            cause: format!(
                "{size} is Go's heap. About {} was in use at its last collection, and {function} \
                 had allocated {}% of that.",
                human_bytes(live),
                (100.0 * bytes as f64 / live as f64).round()
            ),
            next: format!("See what keeps those objects. {trace} shows whether they still grow."),
        };
    }
    let why = match situation.runtime.table(ALLOCATIONS) {
        Some(_) => "Its profile has little of that as in use at the last collection.",
        None => "Its profile is off, so nothing says where the objects were allocated.",
    };
    Advice {
        cause: format!("{size} is Go's heap, with the garbage that is not yet collected. {why}"),
        next: format!("{trace} shows the code whose new objects stay in use."),
    }
}
