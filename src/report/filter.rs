//! Chooses, merges and ranks a report's stacks.

use super::merge::{Sameness, check_comparable, merge_stacks, scope_warning};
use super::{Report, Stack, Suppressions};
use crate::model::{Frame, Measure, Totals};
use anyhow::{Context, Result};
use foldhash::HashMap;
use regex::RegexSet;
use std::sync::Arc;

#[derive(Default)]
pub struct Filter {
    pub weight: Option<Measure>,
    pub include: RegexSet,
    pub exclude: RegexSet,
    pub suppressions: Suppressions,
    pub depth: Option<usize>,
    pub merge_processes: bool,
    pub baseline: Option<Report>,
    pub min: u64,
    pub top: Option<usize>,
}

/// A pattern may be anchored to the name or to the module, or span the line as it is printed.
fn matches(patterns: &RegexSet, frame: &Frame) -> bool {
    let (name, module) = (frame.name(), frame.module.as_deref().unwrap_or_default());
    let source =
        frame.file.as_ref().map(|file| format!(" {}:{}", crate::text::file_name(file), frame.line.unwrap_or(0)));
    let whole = format!("{name} [{module}]{}", source.unwrap_or_default());
    [&*name, module, &whole].iter().any(|text| patterns.is_match(text))
}

/// Why a change against this baseline may not be real.
fn caveats(baseline: &Report, report: &Report) -> Vec<String> {
    let all = [
        baseline
            .is_partial()
            .then(|| "the baseline was filtered before it was saved, so the stacks it lacks show as new".into()),
        (baseline.lost.events > 0).then(|| format!("the baseline lost {} events", baseline.lost.events)),
        baseline.stopped_early.then(|| "the baseline was stopped early by --max-overhead".into()),
        scope_warning(baseline, report),
    ];
    all.into_iter().flatten().collect()
}

impl Filter {
    /// Fails early, before there is a trace to lose.
    pub fn check_baseline(&self, report: &Report) -> Result<()> {
        self.baseline
            .iter()
            .try_for_each(|baseline| check_comparable(baseline, report))
            .context("cannot compare with the baseline")
    }

    /// Returns what passed, which is before `top` cuts the list. With a baseline, that is what grew.
    pub fn apply(&self, report: &mut Report) -> Totals {
        let weight = self.weight.unwrap_or(report.weight());
        report.weight = Some(weight);
        report.depth =
            self.depth.into_iter().chain(report.depth).chain(self.baseline.as_ref().and_then(|it| it.depth)).min();
        let mut stacks = self.chosen(std::mem::take(&mut report.stacks));
        report.suppressed.extend(self.suppressions.apply(&mut stacks));

        if let Some(baseline) = &self.baseline {
            let mut before = self.chosen(baseline.stacks.clone());
            self.suppressions.apply(&mut before);
            stacks.iter_mut().for_each(|stack| stack.baseline = Some(Totals::default()));
            stacks.extend(before.into_iter().map(|old| Stack {
                baseline: Some(old.totals()),
                complete: old.complete,
                leak: old.leak,
                comm: old.comm,
                frames: old.frames,
                ..Stack::default()
            }));
            stacks = merge_stacks(stacks, Sameness::Function, false, report.depth);
            report.baseline = Some(baseline.totals);
            report.warnings.extend(caveats(baseline, report));
            report.estimated |= baseline.estimated;
        } else if self.merge_processes || self.depth.is_some() {
            stacks = merge_stacks(stacks, Sameness::Line, !self.merge_processes, self.depth);
        }

        stacks.retain(|stack| stack.change(weight).unsigned_abs() >= self.min.into());
        let rate = |stack: &Stack| stack.growth.as_ref().map_or(0.0, |growth| growth.bytes_per_s);
        let size =
            |stack: &Stack| (stack.change(weight).unsigned_abs(), stack.change(weight), stack.bytes, stack.count);
        stacks.sort_by(|a, b| {
            rate(b)
                .total_cmp(&rate(a))
                .then(size(b).cmp(&size(a)))
                .then_with(|| (a.pid, &a.frames).cmp(&(b.pid, &b.frames)))
        });
        let grown =
            |weight| stacks.iter().map(|stack| stack.change(weight).max(0)).sum::<i128>().min(u64::MAX.into()) as u64;
        let passed = Totals { bytes: grown(Measure::Bytes), count: grown(Measure::Count) };
        stacks.truncate(self.top.unwrap_or(usize::MAX));
        report.stacks = stacks;
        passed
    }

    fn chosen(&self, mut stacks: Vec<Stack>) -> Vec<Stack> {
        for (patterns, wanted) in [(&self.include, true), (&self.exclude, false)] {
            // No frame is made while this runs, so an address stands for one frame.
            let mut known = HashMap::default();
            let mut is_match =
                |frame: &Arc<Frame>| *known.entry(Arc::as_ptr(frame)).or_insert_with(|| matches(patterns, frame));
            stacks.retain(|stack| patterns.is_empty() || stack.frames.iter().any(&mut is_match) == wanted);
        }
        stacks
    }
}
