//! Memory over time: from the timeline of one trace, or from the intervals of a sum of deltas.

use super::{is_of_blocks, label_of, unit_of};
use crate::model::{Measure, Timeline};
use crate::report::data::history::{Interval, MOST_SPANS, grid_ms};
use crate::report::overview::{Chart, Curve, Label, Tree, Unit};
use crate::report::{Report, Stack};
use indexmap::IndexMap;
use std::collections::{BTreeMap, BTreeSet};

const TITLE: &str = "Memory over time";
const MOST_LINES: usize = 5;
/// A curve that stays under one part in this many of the total would only lie on the axis.
const FLATTEST: f64 = 100.0;
/// A page with more changes than this would be too large, so it gets fewer spans.
const MOST_CHANGES: usize = 600_000;

fn name_of(label: &Label) -> String {
    format!("{} {}", label.name, label.place())
        .trim_end()
        .into()
}

fn highest(curve: &Curve) -> f64 {
    curve
        .values
        .iter()
        .flatten()
        .fold(0.0, |most, it| most.max(it.abs()))
}

pub fn of_timeline(timeline: &Timeline) -> Option<Chart> {
    let length = timeline.seconds.len();
    if length < 3 || timeline.tracked_bytes.len() != length {
        return None;
    }
    let known = |values: &[u64]| values.iter().copied().map(Some).collect::<Vec<_>>();
    let mut curves = vec![Curve::new("Tracked", known(&timeline.tracked_bytes))];
    if timeline.rss_bytes.len() == length {
        curves.push(Curve::new("RSS", known(&timeline.rss_bytes)));
    }
    // Several of the stacks can end in one line.
    let mut lines = IndexMap::<String, Vec<Option<u64>>>::new();
    for stack in timeline.stacks.iter().filter(|it| it.bytes.len() == length) {
        let name = name_of(&label_of(&stack.frame));
        let sums = lines.entry(name).or_insert_with(|| vec![Some(0); length]);
        for (sum, bytes) in sums.iter_mut().zip(&stack.bytes) {
            *sum = sum
                .zip(*bytes)
                .map(|(sum, bytes)| sum.saturating_add(bytes));
        }
    }
    let least = highest(&curves[0]) / FLATTEST;
    let lines = lines
        .into_iter()
        .map(|(name, bytes)| Curve::new(&name, bytes));
    curves.extend(lines.filter(|it| highest(it) > least));
    Some(Chart {
        title: TITLE,
        unit: Unit::Bytes,
        is_rate: false,
        times: timeline.seconds.clone(),
        is_dated: false,
        curves,
        has_spans: false,
    })
}

/// For how long each of its hosts was traced, on average.
fn seconds_in(span: &[Interval]) -> f64 {
    let hosts: BTreeSet<u64> = span.iter().map(|it| it.series).collect();
    let millis: f64 = span.iter().map(|it| it.length_ms() as f64).sum();
    millis.max(1.0) / 1e3 / hosts.len() as f64
}

/// The spans into which a page divides the time of a sum of deltas. Each has one interval or more.
pub struct Spans {
    grid_ms: u64,
    /// By the number of a span's cell in the grid: its index, and its intervals in their order.
    cells: BTreeMap<u64, (u32, Vec<Interval>)>,
}

impl Spans {
    pub fn of(report: &Report) -> Option<Self> {
        let mut intervals = report.intervals.clone();
        intervals.sort_by_key(|it| it.until_ms);
        let [first, .., last] = &intervals[..] else {
            return None;
        };
        let changes_with = |spans: u64| -> usize {
            let stacks = report.stacks.iter();
            stacks.map(|it| it.steps.len().min(spans as usize)).sum()
        };
        let mut spans = MOST_SPANS;
        while spans > 16 && changes_with(spans) > MOST_CHANGES {
            spans /= 2;
        }
        let mut grid_ms = grid_ms(last.until_ms - first.until_ms, spans);
        // Hosts report at different moments, and each has to be in every span.
        if intervals.iter().any(|it| it.series != first.series) {
            let mut lengths: Vec<u64> = intervals.iter().map(Interval::length_ms).collect();
            lengths.sort_unstable();
            grid_ms = grid_ms.max(lengths[lengths.len() / 2].min(1 << 40).next_power_of_two());
        }
        let mut cells = BTreeMap::<u64, (u32, Vec<Interval>)>::new();
        for interval in intervals {
            let new = (cells.len() as u32, Vec::new());
            let (_, cell) = cells.entry(interval.until_ms / grid_ms).or_insert(new);
            cell.push(interval);
        }
        Some(Self { grid_ms, cells })
    }

    pub fn changes(&self, stack: &Stack, weight: Measure) -> Vec<(u32, i64)> {
        let mut changes = BTreeMap::<u32, i64>::new();
        for step in &stack.steps {
            if let Some((index, _)) = self.cells.get(&(step.at_ms / self.grid_ms)) {
                let change =
                    (step.gained.of(weight) as i64).wrapping_sub(step.lost.of(weight) as i64);
                let sum = changes.entry(*index).or_default();
                *sum = sum.wrapping_add(change);
            }
        }
        changes.into_iter().filter(|it| it.1 != 0).collect()
    }

    fn each(&self) -> impl Iterator<Item = &[Interval]> {
        self.cells.values().map(|(_, intervals)| &intervals[..])
    }

    /// The start of the first, and then the end of each.
    pub fn times(&self) -> Vec<f64> {
        let start = self.each().flatten().map(|it| it.from_ms).min();
        let ends = self.each().filter_map(|span| Some(span.last()?.until_ms));
        start
            .into_iter()
            .chain(ends)
            .map(|it| it as f64 / 1e3)
            .collect()
    }

    /// For each of the times: the sum over the traces that were running, of what each had last
    /// reported. `before` gives the level at an interval's start, and `after` that at its end.
    fn levels(
        &self,
        before: impl Fn(&Interval) -> Option<u64>,
        after: impl Fn(&Interval) -> Option<u64>,
    ) -> Vec<Option<u64>> {
        let mut lives = BTreeMap::<u64, (&Interval, &Interval)>::new();
        for interval in self.each().flatten() {
            lives
                .entry(interval.series)
                .or_insert((interval, interval))
                .1 = interval;
        }
        let start = lives
            .values()
            .map(|(first, _)| first.from_ms)
            .min()
            .unwrap_or(0);
        let is_there_at_start = |it: &&Interval| it.from_ms - start < it.length_ms().max(1);
        let firsts = lives.values().map(|it| it.0).filter(is_there_at_start);
        let mut latest: BTreeMap<_, _> = firsts.map(|it| (it.series, before(it))).collect();
        let sum = |latest: &BTreeMap<u64, Option<u64>>| {
            latest
                .values()
                .flatten()
                .copied()
                .reduce(u64::saturating_add)
        };
        let mut levels = vec![sum(&latest)];
        for span in self.each() {
            latest.extend(span.iter().map(|it| (it.series, after(it))));
            // A trace is over once its next report is overdue, or another has begun after its end.
            let now = span.last().map_or(0, |it| it.until_ms);
            let newest_start = latest.keys().map(|it| lives[it].0.from_ms).max();
            latest.retain(|series, _| {
                let (_, last) = lives[series];
                let is_overdue = now.saturating_sub(last.until_ms) > last.length_ms();
                !is_overdue && Some(last.until_ms) >= newest_start
            });
            levels.push(sum(&latest));
        }
        levels
    }

    pub fn chart(&self, report: &Report, tree: &Tree) -> Chart {
        let weight = report.weight();
        let is_rate = !is_of_blocks(report);
        // What each span has added becomes a running sum for blocks, and a rate for events.
        let curve = |name: &str, changes: Vec<f64>| {
            let mut sum = 0.0;
            let value = |(change, span): (f64, &[Interval])| {
                sum += change;
                Some(if is_rate {
                    change / seconds_in(span)
                } else {
                    sum
                })
            };
            let values = changes.into_iter().zip(self.each()).map(value);
            Curve {
                name: name.into(),
                values: [(!is_rate).then_some(0.0)]
                    .into_iter()
                    .chain(values)
                    .collect(),
            }
        };
        let mut curves = Vec::new();
        if is_rate {
            let sum = |span: &[Interval]| span.iter().map(|it| it.totals.of(weight) as f64).sum();
            curves.push(curve("All", self.each().map(sum).collect()));
        } else {
            let before = |it: &Interval| Some(it.before?.of(weight));
            let levels = self.levels(before, |it| Some(it.totals.of(weight)));
            curves.push(Curve::new("Tracked", levels));
            let sizes = self.levels(|_| None, |it| it.rss_bytes);
            if weight == Measure::Bytes && sizes.iter().any(Option::is_some) {
                curves.push(Curve::new("RSS", sizes));
            }
        }
        let of_rows = tree.rows().into_iter().map(|row| {
            let mut changes = vec![0.0; self.cells.len()];
            for &(span, change) in row.paths.iter().flat_map(|&it| &tree.paths[it].changes) {
                changes[span as usize] += change as f64;
            }
            curve(&name_of(tree.label(row.label)), changes)
        });
        let least = highest(&curves[0]) / FLATTEST;
        let mut lines: Vec<Curve> = of_rows.filter(|it| highest(it) > least).collect();
        lines.sort_by(|one, other| highest(other).total_cmp(&highest(one)));
        curves.extend(lines.into_iter().take(MOST_LINES));
        Chart {
            title: if is_rate { "The rate over time" } else { TITLE },
            unit: unit_of(report),
            is_rate,
            times: self.times(),
            is_dated: true,
            curves,
            has_spans: true,
        }
    }
}
