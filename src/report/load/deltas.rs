//! Adds up the reports of `--delta`.

use crate::model::Totals;
use crate::report::data::{GrandTotal, Report, Span, Stack};
use crate::report::transform::{Sameness, merge_reports, merge_stacks};
use anyhow::Result;

/// The report of all their intervals together.
pub fn add_up(mut deltas: Vec<Report>) -> Result<Report> {
    if deltas.len() == 1 {
        return Ok(deltas.remove(0));
    }
    deltas.sort_by(|one, other| one.end_time.cmp(&other.end_time));
    let duration_s = deltas.iter().map(|report| report.duration_s).sum();
    let merged_from = Span::of_merged(&deltas);
    // These are one trace's, so unlike the reports of several hosts they keep their processes and
    // their lines.
    let stacks = deltas
        .iter_mut()
        .flat_map(|report| std::mem::take(&mut report.stacks))
        .collect();
    let mut all = Report {
        duration_s,
        merged_from,
        ..merge_reports(deltas)?
    };
    all.stacks = merge_stacks(stacks, Sameness::Address, true, all.depth);

    // Each process is as the last report that has it says.
    let mut seen = foldhash::HashSet::default();
    all.processes.reverse();
    all.processes.retain(|process| seen.insert(process.pid));
    all.processes.reverse();
    if all.baseline.is_some() {
        keep_only_changes(&mut all);
    }
    all.total_stacks = all.stacks.len() as u64;
    Ok(all)
}

/// What was outstanding at the end of each interval has been added up, and so has what was at its
/// start. Only the difference has a meaning.
fn keep_only_changes(report: &mut Report) {
    let net = |now: Totals, before: Totals| (now - before, before - now);
    for stack in &mut report.stacks {
        let (now, before) = net(stack.totals(), stack.baseline.unwrap_or_default());
        let Stack {
            pid,
            complete,
            leak,
            ..
        } = *stack;
        let comm = stack.comm.take();
        let frames = std::mem::take(&mut stack.frames);
        let steps = std::mem::take(&mut stack.steps);
        let bytes = now.bytes;
        let count = now.count;
        *stack = Stack {
            pid,
            comm,
            bytes,
            count,
            complete,
            frames,
            leak,
            steps,
            baseline: Some(before),
            ..Stack::default()
        };
    }
    // One that has grown and shrunk again still has a part in some spans of time.
    report
        .stacks
        .retain(|stack| Some(stack.totals()) != stack.baseline || !stack.steps.is_empty());
    let (now, before) = net(report.totals.plain(), report.baseline.unwrap_or_default());
    report.totals = GrandTotal::new(now, false, None);
    report.baseline = Some(before);
    // If nothing has shrunk, as from the start of a trace nothing can, it reads as any other
    // report.
    if before == Totals::default()
        && report
            .stacks
            .iter()
            .all(|stack| stack.baseline == Some(before))
    {
        report.baseline = None;
        report
            .stacks
            .iter_mut()
            .for_each(|stack| stack.baseline = None);
    }
}
