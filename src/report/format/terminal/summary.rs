//! The last screen: the total, the lines of the program's own code that account for it, and the
//! warnings.

use super::{amount, describe_totals};
use crate::model::{Frame, StackHolder};
use crate::report::format::screen::{Screen, Style, wrap};
use crate::report::format::{facts, title};
use crate::report::own_code::{self, Owner};
use crate::report::{Report, Stack, short};
use crate::text::{counted, human_bytes};
use foldhash::HashMap;
use std::io::Result;
use std::sync::Arc;

/// Of 24, which leaves room for a verdict and the prompt.
const HEIGHT: usize = 21;
const MOST_PLACES: usize = 5;
const HOLDERS_INDENT: &str = "         ";
/// A function is said to account for a report if this much is under it.
const NEARLY_ALL: f64 = 0.9;

/// `stacks` is how many there are to show, and `shown` how many of those were.
pub fn write(report: &Report, stacks: usize, shown: usize, screen: &mut Screen<'_>) -> Result<()> {
    let mut shares = Shares::of(report);
    let places = shares.places();
    let mut head = wrap(&format!(
        "{}, over {:.1} s",
        title(report),
        report.duration_s
    ));
    head.extend(report.provisos().iter().flat_map(|proviso| wrap(proviso)));
    let total = wrap(&describe_total(report));
    let mut notes = Vec::from_iter(shares.common_function(places.first()));
    notes.extend(describe_hidden(stacks, shown));
    let notes: Vec<String> = notes.iter().flat_map(|note| wrap(note)).collect();

    // What has no room here goes above, where it can be scrolled to. Warnings have the first claim.
    let of_places: usize = places.iter().map(|place| 1 + place.holders.len()).sum();
    let mut room = HEIGHT.saturating_sub(head.len() + total.len() + of_places + notes.len() + 3);
    let warnings: Vec<Vec<String>> = report
        .warnings
        .iter()
        .map(|it| wrap(&format!("warning: {it}")))
        .collect();
    let (in_view, above): (Vec<_>, Vec<_>) = warnings.iter().partition(|lines| {
        room.checked_sub(lines.len())
            .inspect(|left| room = *left)
            .is_some()
    });
    for line in above.iter().copied().flatten() {
        screen.line(&[(Style::Warning, line)])?;
    }
    for fact in [facts::suppressed(report), facts::processes(report)].concat() {
        screen.wrapped(Style::Dim, &fact)?;
    }

    screen.line(&[(Style::Dim, &"-".repeat(80))])?;
    head.iter()
        .try_for_each(|line| screen.line(&[(Style::Plain, line)]))?;
    total
        .iter()
        .try_for_each(|line| screen.line(&[(Style::Bold, line)]))?;
    for place in &places {
        let lead = format!(
            "{:>6} {:>13}  ",
            shares.percent(place.weight),
            shares.amount(place.weight)
        );
        screen.frame(&lead, (Style::Bold, &place.name), &place.place)?;
        for line in &place.holders {
            screen.line(&[(Style::Plain, &format!("{HOLDERS_INDENT}{line}"))])?;
        }
    }
    notes
        .iter()
        .try_for_each(|line| screen.line(&[(Style::Plain, line)]))?;
    for line in in_view.into_iter().flatten() {
        screen.line(&[(Style::Warning, line)])?;
    }
    if !above.is_empty() {
        screen.wrapped(
            Style::Warning,
            &format!(
                "Scroll up for {}.",
                counted(above.len() as u64, "more warning")
            ),
        )?;
    }
    Ok(())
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

fn describe_holders(stacks: &[&Stack]) -> Vec<String> {
    let mut holders = stacks.iter().flat_map(|it| it.holders.clone()).collect();
    StackHolder::merge(&mut holders);
    let text = facts::holders(&holders, stacks.iter().map(|it| it.bytes).sum());
    let lines = text
        .iter()
        .flat_map(|it| textwrap::wrap(it, 80 - HOLDERS_INDENT.len()));
    lines.map(String::from).collect()
}

fn describe_hidden(stacks: usize, shown: usize) -> Option<String> {
    let left = stacks.checked_sub(shown).filter(|&left| left > 0)?;
    Some(format!(
        "{} not shown above; use -t {stacks}, or --by-function.",
        counted(left as u64, "more stack")
    ))
}

/// A line of code, and the weight of the stacks in which it is the innermost of the program's own.
struct Place {
    name: String,
    place: String,
    weight: f64,
    /// The lines that say who holds its blocks.
    holders: Vec<String>,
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

    /// Rounded down, so that only the whole is 100%.
    fn percent(&self, weight: f64) -> String {
        format!(
            "{:.1}%",
            (1000.0 * weight / self.total + 1e-9).floor() / 10.0
        )
    }

    fn owner(&mut self, frame: &Arc<Frame>) -> Owner {
        *self
            .owners
            .entry(Arc::as_ptr(frame))
            .or_insert_with(|| own_code::owner(frame))
    }

    /// The heaviest first.
    fn places(&mut self) -> Vec<Place> {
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
        let place = |(frame, weight, stacks): (_, _, Vec<_>)| Place {
            name: short::name(frame),
            place: short::place(frame),
            weight,
            holders: describe_holders(&stacks),
        };
        lines.into_iter().take(MOST_PLACES).map(place).collect()
    }

    /// If no one line accounts for the report: the innermost function that does, with what it
    /// calls.
    fn common_function(&mut self, heaviest: Option<&Place>) -> Option<String> {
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
        for frame in own_code::without_start_up(self.report.stacks.first()?) {
            let Some(function) =
                function_of(frame).filter(|(name, _)| !["main", "<module>"].contains(name))
            else {
                continue;
            };
            let (weight, _) = under[&function];
            if weight >= NEARLY_ALL * self.total && self.owner(frame) < Owner::Unnamed {
                return Some(format!(
                    "{} is under {}.",
                    self.percent(weight),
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
