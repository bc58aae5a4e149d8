//! The warning for a process that has grown by more than its tracked blocks.

use super::Options;
use crate::model::{ProcessGrowth, Unexplained};
use crate::report::own_code::{own_frame, owner};
use crate::report::{Report, Stack};
use crate::runtimes;
use crate::text::{file_name, human_bytes};

/// The report's stacks are not filtered yet, and its intervals are up to date.
pub fn warning(process: &ProcessGrowth, report: &Report, options: &Options) -> Option<String> {
    let Unexplained {
        copied_bytes,
        freed_bytes,
        shared_bytes,
        stack_bytes,
        other_bytes,
    } = process.unexplained?;
    let growth = process.tracked_bytes
        + copied_bytes
        + freed_bytes
        + shared_bytes
        + stack_bytes
        + other_bytes;
    // With sampling, the blocks may be as much as the top of the interval.
    let margin = report
        .totals
        .bytes_high
        .map_or(0, |high| high.saturating_sub(report.totals.bytes));
    if reported_bytes(process, options) + margin >= growth / 2 {
        return None;
    }
    let pid = process.pid;
    let target = target_of(process);
    let with_mmap = |what: &str| {
        if options.mmap {
            String::new()
        } else {
            format!("; `mem-leak --mmap {target}` {what}")
        }
    };
    let other = match options.stacks.narrowing() {
        Some(narrowing) => format!("is in other mappings, or in blocks that {narrowing} left out"),
        None if report.estimated => "is in other mappings, or is freed but still resident".into(),
        None => "is in other mappings, or is the allocator's overhead".into(),
    };
    let other = match (&process.collected_heap, process.runtime_with_heap) {
        (Some(heap), _) => format!(
            "is likely in {}, as garbage, stacks or room to grow; `mem-leak --explain` divides \
             that up",
            heap.name.title
        ),
        // Its page faults would lead to the collector, or to whichever object came next.
        (None, Some(runtime)) => format!(
            "{other}, and may be in {runtime}'s own heap; `mem-leak --explain` divides that up"
        ),
        (None, None) => format!(
            "{other}; `malloc-stacks --source faults {target}` shows who touches it{}",
            with_mmap("shows who maps it")
        ),
    };
    let mut parts = [
        (
            copied_bytes,
            format!(
                "is copies of pages that it had shared since a fork, which RSS does not show; \
                 `malloc-stacks --source faults {target}` shows who writes to them"
            ),
        ),
        (
            freed_bytes,
            format!("is freed but still resident{}", pins(pid, report)),
        ),
        (
            shared_bytes,
            format!(
                "is shared memory{}",
                with_mmap("names the code that maps it, unless that is shmat")
            ),
        ),
        (stack_bytes, "is the stacks of threads".into()),
        (other_bytes, other),
    ];
    parts.sort_by_key(|(bytes, _)| std::cmp::Reverse(*bytes));
    let notable = parts.iter().filter(|(bytes, _)| *bytes >= growth / 10);
    let sentences: String = notable
        .map(|(bytes, what)| format!(". {} {what}", human_bytes(*bytes)))
        .collect();
    let growth = human_bytes(growth);
    let tracked = human_bytes(process.tracked_bytes);
    Some(format!(
        "{} ({pid}) grew by {growth}, of which tracked blocks explain only {tracked}{sentences}",
        process.comm
    ))
}

/// For a runtime whose pools may hold what the reader is looking for.
pub fn pools_warning(process: &ProcessGrowth, options: &Options) -> Option<String> {
    /// What a runtime takes from the kernel at a time.
    const ARENA: i64 = 1 << 20;
    let reported = reported_bytes(process, options) as i64;
    let may_matter = process.rss_growth_bytes? - reported >= ARENA || reported < ARENA;
    runtimes::pools_warning(
        process.runtime_with_pools.filter(|_| may_matter)?,
        &target_of(process),
    )
}

/// What is tracked now says nothing against a peak that has passed.
fn reported_bytes(process: &ProcessGrowth, options: &Options) -> u64 {
    process
        .peak_bytes
        .filter(|_| options.peak)
        .unwrap_or(process.tracked_bytes)
}

fn target_of(process: &ProcessGrowth) -> String {
    if process.ending.is_none() {
        format!("-p {}", process.pid)
    } else {
        "-- COMMAND".into()
    }
}

/// Names the stack that pins the most.
fn pins(pid: i32, report: &Report) -> String {
    let stacks = report.stacks.iter().filter(|stack| stack.pid == Some(pid));
    match stacks
        .filter_map(|stack| Some((stack.pinned_bytes?, stack)))
        .max_by_key(|(bytes, _)| *bytes)
    {
        Some((bytes, stack)) => format!(
            ", and the blocks from {} pin {} of that",
            place_of(stack),
            human_bytes(bytes)
        ),
        None => String::new(),
    }
}

fn place_of(stack: &Stack) -> String {
    let Some(frame) = own_frame(stack, |frame| owner(frame)) else {
        return "an unknown caller".into();
    };
    match (&frame.file, frame.line) {
        (Some(file), Some(line)) => format!("{} ({}:{line})", frame.name(), file_name(file)),
        _ => frame.name(),
    }
}
