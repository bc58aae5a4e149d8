//! Chooses, merges and ranks a report's stacks.

use super::merge::{Sameness, check_comparable, merge_stacks, scope_warning};
use super::suppress::Suppressions;
use crate::model::{Frame, Measure, Totals};
use crate::report::data::{Report, Stack, Suppressed};
use crate::report::frames::callers;
use crate::report::gate::Doubt;
use anyhow::{Context, Result};
use foldhash::HashMap;
use regex::RegexSet;
use std::cmp::Ordering;
use std::sync::Arc;

#[derive(Default)]
pub struct Filter {
    /// What stacks are ranked by. None leaves that to the report.
    pub weight: Option<Measure>,
    /// If there are any, a stack is kept only if one of its frames matches.
    pub include: RegexSet,
    /// A stack is dropped if one of its frames matches.
    pub exclude: RegexSet,
    pub suppressions: Suppressions,
    /// Whether to leave the interpreter's own frames out of stacks that have interpreted ones.
    pub hides_interpreter: bool,
    /// Stacks are cut to this many frames, and those that are then equal are merged.
    pub depth: Option<usize>,
    pub merge_processes: bool,
    /// Whether the stacks are from several inputs, and those with the same functions are to be
    /// merged.
    pub merge_inputs: bool,
    pub baseline: Option<Report>,
    /// The least weight, or change in weight against a baseline, that a stack must have.
    pub min: u64,
    /// The most stacks to keep.
    pub top: Option<usize>,
}

/// A pattern may be anchored to the name or to the module, or span the line as it is printed.
fn matches(patterns: &RegexSet, frame: &Frame) -> bool {
    let name = frame.name();
    let module = frame.module.as_deref().unwrap_or_default();
    let mut whole_line = format!("{name} [{module}]");
    if let Some(file) = &frame.file {
        whole_line += &format!(
            " {}:{}",
            crate::text::file_name(file),
            frame.line.unwrap_or(0)
        );
    }
    patterns.is_match(&name) || patterns.is_match(module) || patterns.is_match(&whole_line)
}

/// Matches stacks against patterns. Stacks share their frames, so each frame's answer is kept.
struct Matcher<'a> {
    patterns: &'a RegexSet,
    /// By the frame's address. That is sound only while no frames are made, since a new one could
    /// reuse an address.
    answers: HashMap<*const Frame, bool>,
}

impl<'a> Matcher<'a> {
    fn new(patterns: &'a RegexSet) -> Self {
        Self {
            patterns,
            answers: HashMap::default(),
        }
    }

    fn matches_any_frame(&mut self, stack: &Stack) -> bool {
        stack.frames.iter().any(|frame| {
            *self
                .answers
                .entry(Arc::as_ptr(frame))
                .or_insert_with(|| matches(self.patterns, frame))
        })
    }
}

/// Why a change against this baseline may not be real.
fn baseline_warnings(baseline: &Report, report: &Report) -> Vec<String> {
    let mut warnings = Vec::new();
    if baseline.is_partial() {
        warnings.push(
            "the baseline was filtered before it was saved, so the stacks it lacks show as new"
                .into(),
        );
    }
    if baseline.lost.events > 0 {
        warnings.push(format!("the baseline lost {} events", baseline.lost.events));
    }
    if baseline.stopped_early {
        warnings.push("the baseline was stopped early by --max-overhead".into());
    }
    if let Some(warning) = scope_warning(baseline, report) {
        warnings.push(warning);
    }
    warnings
}

/// The fastest growing stack comes first, then the largest change in either direction.
/// The pid and the frames break ties, so that the order is the same in every run.
fn rank(a: &Stack, b: &Stack, weight: Measure) -> Ordering {
    let rate = |stack: &Stack| {
        stack
            .growth
            .as_ref()
            .map(|growth| growth.rate)
            .unwrap_or_default()
    };
    let size = |stack: &Stack| {
        (
            stack.change(weight).unsigned_abs(),
            stack.change(weight),
            stack.bytes,
            stack.count,
        )
    };
    rate(b)
        .rank(rate(a))
        .then(size(b).cmp(&size(a)))
        .then_with(|| (a.pid, &a.frames).cmp(&(b.pid, &b.frames)))
}

/// The sum of the increases. A stack that shrank does not offset one that grew.
fn total_increase(stacks: &[Stack], weight: Measure) -> u64 {
    let sum: i128 = stacks.iter().map(|stack| stack.change(weight).max(0)).sum();
    u64::try_from(sum).unwrap_or(u64::MAX)
}

impl Filter {
    /// Fails early, before there is a trace to lose.
    pub fn check_baseline(&self, report: &Report) -> Result<()> {
        if let Some(baseline) = &self.baseline {
            check_comparable(baseline, report).context("cannot compare with the baseline")?;
        }
        Ok(())
    }

    /// Filters the report, and returns the totals of the stacks that passed, including those that
    /// `top` then cut off. With a baseline, it returns how much they grew.
    pub fn apply(&self, report: &mut Report) -> Totals {
        let weight = self.weight.unwrap_or(report.weight());
        report.weight = Some(weight);
        let saved_depth = report.depth;
        // Frames that were cut from a saved report cannot come back, so the smallest depth holds
        // for all.
        let baseline_depth = self.baseline.as_ref().and_then(|baseline| baseline.depth);
        report.depth = [self.depth, report.depth, baseline_depth]
            .into_iter()
            .flatten()
            .min();

        let suppressed = self.choose(&mut report.stacks);
        report.suppressed.extend(suppressed);
        if self.merge_inputs {
            report.stacks = merge_stacks(
                std::mem::take(&mut report.stacks),
                Sameness::Function,
                false,
                saved_depth,
            );
        }
        let merged = self.hide_interpreter(&mut report.stacks);
        report.total_stacks = report.total_stacks.saturating_sub(merged as u64);

        if let Some(baseline) = &self.baseline {
            self.compare_with(baseline, report);
        } else if self.merge_processes || self.depth.is_some() {
            let stacks = std::mem::take(&mut report.stacks);
            report.stacks = merge_stacks(stacks, Sameness::Line, !self.merge_processes, self.depth);
        }

        let stacks = &mut report.stacks;
        stacks.retain(|stack| stack.change(weight).unsigned_abs() >= self.min.into());
        stacks.sort_by(|a, b| rank(a, b, weight));
        let passed = Totals::new(
            total_increase(stacks, Measure::Bytes),
            total_increase(stacks, Measure::Count),
        );
        if let Some(top) = self.top {
            stacks.truncate(top);
        }
        report.update_intervals();
        passed
    }

    /// The bytes that `include` leaves out, but which it might have matched in frames that are
    /// missing. With a baseline, it is how much they grew.
    pub fn undecided_bytes(&self, report: &Report) -> u64 {
        let bytes_in = |report: &Report| {
            let is_short = |it: &Stack| {
                !it.complete || report.depth.is_some_and(|depth| it.frames.len() >= depth)
            };
            let mut include = Matcher::new(&self.include);
            let mut exclude = Matcher::new(&self.exclude);
            let mut stacks: Vec<Stack> = report
                .stacks
                .iter()
                .filter(|stack| is_short(stack))
                .cloned()
                .collect();
            stacks.retain(|stack| {
                !include.matches_any_frame(stack) && !exclude.matches_any_frame(stack)
            });
            self.suppressions
                .apply(&mut stacks, &self.suppressions.hiders(&report.stacks));
            stacks.iter().map(Stack::totals).sum::<Totals>().bytes
        };
        if self.include.is_empty() {
            return 0;
        }
        bytes_in(report).saturating_sub(self.baseline.as_ref().map_or(0, bytes_in))
    }

    /// What is in doubt and would have passed the filters, if any is. With a baseline, it is how
    /// much that grew.
    pub fn doubt(&self, report: &Report) -> Option<Doubt> {
        let chosen = |report: &Report| {
            let mut stacks = report.doubtful.clone();
            self.choose(&mut stacks);
            stacks
        };
        let bytes_in = |stacks: &[Stack]| stacks.iter().map(Stack::totals).sum::<Totals>().bytes;
        let stacks = chosen(report);
        let before = self.baseline.as_ref().map_or(0, |it| bytes_in(&chosen(it)));
        let largest = stacks.iter().max_by_key(|it| (it.bytes, &it.frames))?;
        Some(Doubt {
            bytes: bytes_in(&stacks).checked_sub(before).filter(|&it| it > 0)?,
            caller: callers(largest).first().map(|frame| frame.name()),
        })
    }

    /// Removes what the patterns and the suppressions leave out, and returns what each of the
    /// latter hid.
    fn choose(&self, stacks: &mut Vec<Stack>) -> Vec<Suppressed> {
        // A suppressed stack hides what it leads to even if a pattern has removed it.
        let hiders = self.suppressions.hiders(stacks);
        self.apply_patterns(stacks);
        self.suppressions.apply(stacks, &hiders)
    }

    /// Stacks that are then equal are merged. Returns how many fewer there are.
    fn hide_interpreter(&self, stacks: &mut Vec<Stack>) -> usize {
        if !self.hides_interpreter {
            return 0;
        }
        let mut interpreted: Vec<Stack> = stacks
            .extract_if(.., |it| it.frames.iter().any(|it| it.is_interpreted()))
            .collect();
        for stack in &mut interpreted {
            stack.frames.retain(|frame| !frame.is_interpreter());
        }
        let before = stacks.len() + interpreted.len();
        stacks.extend(merge_stacks(interpreted, Sameness::Address, true, None));
        before - stacks.len()
    }

    /// Keeps the stacks that `include` and `exclude` allow.
    fn apply_patterns(&self, stacks: &mut Vec<Stack>) {
        if !self.include.is_empty() {
            let mut include = Matcher::new(&self.include);
            stacks.retain(|stack| include.matches_any_frame(stack));
        }
        if !self.exclude.is_empty() {
            let mut exclude = Matcher::new(&self.exclude);
            stacks.retain(|stack| !exclude.matches_any_frame(stack));
        }
    }

    /// Gives each stack its totals in the baseline, and adds the stacks that only the baseline has.
    fn compare_with(&self, baseline: &Report, report: &mut Report) {
        let mut old_stacks = baseline.stacks.clone();
        self.choose(&mut old_stacks);
        self.hide_interpreter(&mut old_stacks);

        // A new stack starts with nothing in the baseline, and an old one with nothing in the
        // present. Merging adds up both, which pairs each stack with its counterpart if it has one.
        let mut stacks = std::mem::take(&mut report.stacks);
        for stack in &mut stacks {
            stack.baseline = Some(Totals::default());
        }
        stacks.extend(old_stacks.into_iter().map(|old| Stack {
            baseline: Some(old.totals()),
            complete: old.complete,
            leak: old.leak,
            comm: old.comm,
            frames: old.frames,
            ..Stack::default()
        }));
        report.stacks = merge_stacks(stacks, Sameness::Function, false, report.depth);

        report.baseline = Some(baseline.totals.plain());
        report.warnings.extend(baseline_warnings(baseline, report));
        report.estimated |= baseline.estimated;
    }
}
