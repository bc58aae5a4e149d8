//! Adds a report's stacks up by function, for `--by-function`.

use super::filter::Filter;
use super::merge::{FrameNumbers, Sameness};
use crate::model::{Frame, Measure, Rate, Totals, interval};
use crate::report::data::{Report, Stack};
use std::cmp::{Ordering, Reverse};
use std::sync::Arc;

/// A weight now, and in the baseline. Without a baseline, `before` is zero.
#[derive(Clone, Copy, Default)]
pub struct Weights {
    pub now: Totals,
    pub before: Totals,
}

impl Weights {
    fn add(&mut self, stack: &Stack) {
        self.now += stack.totals();
        self.before += stack.baseline.unwrap_or_default();
    }

    pub fn change(self, weight: Measure) -> i128 {
        i128::from(self.now.of(weight)) - i128::from(self.before.of(weight))
    }
}

#[derive(Clone)]
pub struct FunctionRow {
    /// The first frame that was met of it.
    pub frame: Arc<Frame>,
    pub name: String,
    /// None if it is unknown, or if several modules have a function of this name.
    pub module: Option<Arc<str>>,
    /// Of the stacks that it is in, each taken once.
    pub with_callees: Weights,
    /// Of the stacks whose innermost frame it is.
    pub alone: Weights,
    /// With `--growing`: the sum of its stacks' rates.
    pub rate: Option<Rate>,
    /// Samples are independent, so this is the sum of its stacks' variances.
    bytes_variance: Option<f64>,
    /// The fewest frames between it and the innermost one, in any stack.
    least_depth: usize,
    /// The index of the last stack that was added, so that recursion adds none twice.
    last_stack: Option<usize>,
}

impl FunctionRow {
    fn new(frame: &Arc<Frame>) -> Self {
        Self {
            frame: frame.clone(),
            name: frame.distinct_name(),
            module: frame.module.clone(),
            with_callees: Weights::default(),
            alone: Weights::default(),
            rate: None,
            bytes_variance: None,
            least_depth: usize::MAX,
            last_stack: None,
        }
    }

    /// The function is `depth` frames out from the stack's innermost.
    fn add(&mut self, stack: &Stack, depth: usize) {
        self.with_callees.add(stack);
        if depth == 0 {
            self.alone.add(stack);
        }
        if let Some(growth) = &stack.growth {
            self.rate = Some(self.rate.map_or(growth.rate, |rate| rate + growth.rate));
        }
        if let Some(variance) = stack.bytes_variance {
            *self.bytes_variance.get_or_insert(0.0) += variance;
        }
        self.least_depth = self.least_depth.min(depth);
    }

    /// In a sampled report: the 95% interval of its bytes, callees included.
    pub fn bytes_interval(&self, report: &Report) -> Option<(u64, u64)> {
        Some(interval(
            self.with_callees.now.bytes,
            self.bytes_variance?,
            report.sample.unwrap_or(0),
        ))
    }
}

pub struct FunctionTable {
    /// Largest first.
    pub rows: Vec<FunctionRow>,
    /// The number of functions before `min` and `top` were applied.
    pub total_functions: usize,
    /// These are true of the table only, so a saved report does not keep them.
    pub warnings: Vec<String>,
}

/// With `--by-function`, `-m` and `-t` choose among functions, since many small stacks can make one
/// large function.
#[derive(Clone, Copy)]
pub struct FunctionFilter {
    min: u64,
    top: Option<usize>,
}

impl FunctionFilter {
    /// Takes over the filter's `min` and `top`, so that it lets stacks of any size through.
    pub fn taken_from(filter: &mut Filter) -> Self {
        Self {
            min: std::mem::take(&mut filter.min),
            top: filter.top.take(),
        }
    }

    /// `report` has been through the filters of stacks.
    pub fn table_of(self, report: &Report) -> FunctionTable {
        let weight = report.weight();
        let mut rows = add_up(&report.stacks);
        let total_functions = rows.len();
        rows.retain(|row| row.with_callees.change(weight).unsigned_abs() >= self.min.into());
        rows.sort_by(|a, b| rank(a, b, weight));
        if let Some(top) = self.top {
            rows.truncate(top);
        }
        let mut warnings = Vec::from_iter(cut_stacks_warning(report));
        if rows.is_empty() && total_functions > 0 {
            warnings.push("the table is empty because -m or -t removed every function".into());
        }
        FunctionTable {
            rows,
            total_functions,
            warnings,
        }
    }
}

/// Functions are told apart as they are between a report and its baseline, so that each has one row
/// for both.
fn add_up(stacks: &[Stack]) -> Vec<FunctionRow> {
    let mut numbers = FrameNumbers::new(Sameness::Function);
    let mut rows = Vec::<FunctionRow>::new();
    // A stack with no frames still has a weight, which must show somewhere.
    let unknown = [Arc::new(Frame::default())];
    for (index, stack) in stacks.iter().enumerate() {
        let frames = if stack.frames.is_empty() {
            &unknown[..]
        } else {
            &stack.frames[..]
        };
        for (depth, frame) in frames.iter().enumerate() {
            // Numbers are given out in order, so a new one is the index of the next row.
            let number = numbers.number(frame) as usize;
            if number == rows.len() {
                rows.push(FunctionRow::new(frame));
            }
            let row = &mut rows[number];
            if row.module != frame.module {
                row.module = None;
            }
            if row.last_stack != Some(index) {
                row.last_stack = Some(index);
                row.add(stack, depth);
            }
        }
    }
    rows
}

/// The order of stacks: the fastest growing, then the largest change in either direction. A
/// function weighs the same as the callers that only pass through it, and says more than they do,
/// so among equals the innermost comes first.
fn rank(a: &FunctionRow, b: &FunctionRow, weight: Measure) -> Ordering {
    let rate = |row: &FunctionRow| row.rate.unwrap_or_default();
    let size = |row: &FunctionRow| {
        let change = row.with_callees.change(weight);
        (change.unsigned_abs(), change, Reverse(row.least_depth))
    };
    rate(b)
        .rank(rate(a))
        .then(size(b).cmp(&size(a)))
        .then_with(|| (&a.name, a.frame.kind).cmp(&(&b.name, b.frame.kind)))
}

/// Says so if stacks were cut, since the functions beyond the cut then weigh less than they should.
fn cut_stacks_warning(report: &Report) -> Option<String> {
    let cut: Totals = report
        .stacks
        .iter()
        .filter(|stack| report.is_cut(stack))
        .map(Stack::totals)
        .sum();
    let cut = cut.of(report.weight());
    let all = report.shown().of(report.weight());
    if cut == 0 {
        return None;
    }
    let percent = 100.0 * cut as f64 / all as f64;
    let share = if percent < 0.01 {
        "under 0.01%".into()
    } else {
        format!("{percent:.2}%")
    };
    Some(format!(
        "{share} of the weight is in stacks that were cut, so outer functions may weigh more than \
         is shown; -v says why while tracing"
    ))
}
