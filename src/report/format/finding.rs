//! What a report of stacks comes to: its total, and the lines of the program's own code that account
//! for it. The terminal's summary and the page both begin with this.

use super::{debug_info, facts, noun};
use crate::model::{Frame, FrameKind, Measure, StackHolder, Totals};
use crate::report::overview::{Culprit, percent};
use crate::report::own_code::{self, Owner};
use crate::report::{Report, Stack, short};
use crate::text::{counted, human_bytes, human_time};
use foldhash::HashMap;
use std::sync::Arc;

const MOST_PLACES: usize = 5;
/// A function is said to account for a report if this much is under it.
const NEARLY_ALL: f64 = 0.9;

pub struct Finding {
    pub total: String,
    pub culprits: Vec<Culprit>,
    /// Sentences.
    pub notes: Vec<String>,
}

impl Finding {
    pub fn of(report: &Report) -> Self {
        let mut shares = Shares::of(report);
        let places = shares.places();
        let first = places.first();
        let mut notes = Vec::from_iter(shares.common_function(first));
        notes.extend(first.and_then(|it| debug_info::cure(it.frame, it.stacks[0])));
        let culprit = |place: &Place<'_>| Culprit {
            share: percent(place.weight, shares.total),
            amount: shares.amount(place.weight),
            name: short::name(place.frame),
            place: short::place(place.frame),
            holders: describe_holders(&place.stacks),
        };
        Self {
            total: describe_total(report),
            culprits: places.iter().map(culprit).collect(),
            notes,
        }
    }
}

/// An amount of the report's weight.
fn amount(report: &Report, weight: i128) -> String {
    let sign = if report.baseline.is_some() && weight > 0 {
        "+"
    } else {
        ""
    };
    match report.weight() {
        Measure::Bytes => format!("{sign}{}", human_bytes(weight)),
        Measure::Time => format!("{sign}{}", human_time(weight)),
        Measure::Count => format!(
            "{sign}{weight} {}{}",
            noun(report),
            if weight.abs() == 1 { "" } else { "s" }
        ),
    }
}

/// `before` is the baseline's, if there is one.
pub fn describe_totals(report: &Report, now: Totals, before: Option<Totals>) -> String {
    let both = |Totals {
                    bytes,
                    count,
                    time_ns,
                }| {
        let amount = if report.weight() == Measure::Time {
            human_time(time_ns)
        } else {
            human_bytes(bytes)
        };
        format!("{amount} in {}", counted(count, noun(report)))
    };
    let Some(before) = before else {
        return both(now);
    };
    let change = i128::from(now.of(report.weight())) - i128::from(before.of(report.weight()));
    // Of a sum of deltas, only the difference is known.
    if report.is_of_changes() && !report.merged_from.is_empty() {
        let count = i128::from(now.count) - i128::from(before.count);
        return format!("{} and {count:+} {}s", amount(report, change), noun(report));
    }
    format!(
        "{}, from {} to {}",
        amount(report, change),
        both(before),
        both(now)
    )
}

fn describe_total(report: &Report) -> String {
    let mut text = format!(
        "Total: {}",
        describe_totals(report, report.totals.plain(), report.baseline)
    );
    if let (Some(low), Some(high)) = (report.totals.bytes_low, report.totals.bytes_high) {
        text += &format!(
            " (95% interval {} to {})",
            human_bytes(low),
            human_bytes(high)
        );
    }
    if report.is_partial() && report.baseline.is_none() {
        text += &format!(
            ". The filters leave {}",
            describe_totals(report, report.shown(), None)
        );
    }
    text
}

fn describe_holders(stacks: &[&Stack]) -> Option<String> {
    let mut holders = stacks.iter().flat_map(|it| it.holders.clone()).collect();
    StackHolder::merge(&mut holders);
    facts::holders(&holders, stacks.iter().map(|it| it.bytes).sum())
}

/// A line of code, and the stacks in which it is the innermost of the program's own.
struct Place<'a> {
    frame: &'a Frame,
    weight: f64,
    stacks: Vec<&'a Stack>,
}

struct Shares<'a> {
    report: &'a Report,
    /// With `--growing`, a stack weighs what it gains in a second.
    is_by_rate: bool,
    /// The sum of the weights above zero.
    total: f64,
    /// By the frame's address, since stacks share their frames.
    owners: HashMap<*const Frame, Owner>,
}

impl<'a> Shares<'a> {
    fn of(report: &'a Report) -> Self {
        let is_by_rate = report
            .stacks
            .iter()
            .any(|it| it.growth.as_ref().is_some_and(|it| it.rate.known() > 0.0));
        let mut shares = Self {
            report,
            is_by_rate,
            total: 0.0,
            owners: HashMap::default(),
        };
        shares.total = report.stacks.iter().map(|stack| shares.weight(stack)).sum();
        shares
    }

    fn weight(&self, stack: &Stack) -> f64 {
        let rate = stack
            .growth
            .as_ref()
            .map_or(0.0, |growth| growth.rate.known());
        if self.is_by_rate {
            rate
        } else {
            stack.change(self.report.weight()) as f64
        }
        .max(0.0)
    }

    fn amount(&self, weight: f64) -> String {
        if self.is_by_rate {
            format!("{}/s", human_bytes(weight as i128))
        } else {
            amount(self.report, weight as i128)
        }
    }

    fn owner(&mut self, frame: &Arc<Frame>) -> Owner {
        *self
            .owners
            .entry(Arc::as_ptr(frame))
            .or_insert_with(|| own_code::owner(frame))
    }

    /// The heaviest first.
    fn places(&mut self) -> Vec<Place<'a>> {
        let mut by_line = HashMap::<_, (&Frame, f64, Vec<&Stack>)>::default();
        for stack in &self.report.stacks {
            if let Some(frame) = own_code::own_frame(stack, |frame| self.owner(frame)) {
                let (_, weight, stacks) = by_line
                    .entry((frame.name(), &frame.file, frame.line))
                    .or_insert((frame, 0.0, Vec::new()));
                *weight += self.weight(stack);
                stacks.push(stack);
            }
        }
        let mut lines: Vec<_> = by_line
            .into_values()
            .filter(|(_, weight, _)| *weight > 0.0)
            .collect();
        lines.sort_by(|one, other| other.1.total_cmp(&one.1).then(one.0.cmp(other.0)));
        let place = |(frame, weight, stacks)| Place {
            frame,
            weight,
            stacks,
        };
        lines.into_iter().take(MOST_PLACES).map(place).collect()
    }

    /// If no one line accounts for the report: the innermost function that does, with what it
    /// calls.
    fn common_function(&mut self, heaviest: Option<&Place<'_>>) -> Option<String> {
        if heaviest?.weight >= NEARLY_ALL * self.total {
            return None;
        }
        // For each function: the weight under it, and the last stack that added to that, for the
        // sake of recursion.
        let mut under = HashMap::<_, (f64, usize)>::default();
        for (index, stack) in self.report.stacks.iter().enumerate() {
            for function in stack.frames.iter().filter_map(|frame| function_of(frame)) {
                let (weight, last) = under.entry(function).or_insert((0.0, usize::MAX));
                if std::mem::replace(last, index) != index {
                    *weight += self.weight(stack);
                }
            }
        }
        let frames = own_code::without_start_up(self.report.stacks.first()?);
        // Every system call of a process goes through the same few functions of the kernel's.
        let is_of_process = frames.iter().any(|it| it.kind != FrameKind::Kernel);
        let may_account = |it: &&Arc<Frame>| !is_of_process || it.kind != FrameKind::Kernel;
        for frame in frames.iter().filter(may_account) {
            let Some(function) =
                function_of(frame).filter(|(name, _)| !["main", "<module>"].contains(name))
            else {
                continue;
            };
            let (weight, _) = under[&function];
            if weight >= NEARLY_ALL * self.total && self.owner(frame) < Owner::Unnamed {
                return Some(format!(
                    "{} is under {}.",
                    percent(weight, self.total),
                    short::name(frame)
                ));
            }
        }
        None
    }
}

/// Its name, and for interpreted code its file, since names recur there.
fn function_of(frame: &Frame) -> Option<(&str, Option<&str>)> {
    Some((
        frame.function.as_deref()?,
        frame.file.as_deref().filter(|_| frame.is_interpreted()),
    ))
}
