//! Text for a terminal: the largest stacks with short names, and then a summary that stays on the
//! screen.

mod summary;

use super::screen::{Screen, Style};
use super::{TextOptions, facts, noun};
use crate::model::{Bucket, Frame, FrameKind, Measure, Totals};
use crate::report::{Report, Stack, own_code, short};
use crate::text::{counted, human_bytes, human_time};
use std::io::{Result, Write};

const DEFAULT_TOP: usize = 10;
const MOST_SIZES: usize = 3;

/// The report has all the stacks that passed the filters, since the summary is of them all. `-t` is
/// applied here.
pub fn write(report: &Report, options: &TextOptions, out: &mut dyn Write) -> Result<()> {
    let mut screen = Screen::new(out, options.colour);
    let has_changed =
        |stack: &&Stack| report.baseline.is_none() || stack.change(report.weight()) != 0;
    let stacks: Vec<&Stack> = report.stacks.iter().filter(has_changed).collect();
    let shown = options.top.unwrap_or(DEFAULT_TOP).min(stacks.len());
    for stack in &stacks[..shown] {
        write_stack(report, stack, &mut screen)?;
    }
    summary::write(report, stacks.len(), shown, &mut screen)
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
fn describe_totals(report: &Report, now: Totals, before: Option<Totals>) -> String {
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
    format!(
        "{}, from {} to {}",
        amount(report, change),
        both(before),
        both(now)
    )
}

fn write_stack(report: &Report, stack: &Stack, screen: &mut Screen<'_>) -> Result<()> {
    let style = if stack.change(report.weight()) < 0 {
        Style::Shrank
    } else {
        Style::Grew
    };
    screen.wrapped(
        style,
        &describe_totals(report, stack.totals(), stack.baseline),
    )?;
    let mut facts = Vec::from_iter(facts::process_of(stack));
    facts.extend(facts::findings(stack));
    facts.extend(describe_sizes(&stack.histogram));
    if !facts.is_empty() {
        screen.wrapped(Style::Dim, &facts.join(", "))?;
    }
    for frame in own_code::without_start_up(stack) {
        write_frame(frame, screen)?;
    }
    if report.is_cut(stack) {
        screen.line(&[(Style::Grew, "  [truncated]")])?;
    }
    screen.line(&[])
}

fn write_frame(frame: &Frame, screen: &mut Screen<'_>) -> Result<()> {
    let style = if frame.kind == FrameKind::Kernel {
        Style::Warning
    } else {
        Style::Bold
    };
    screen.frame("  ", (style, &short::name(frame)), &short::place(frame))
}

/// The commonest sizes, in place of a histogram.
fn describe_sizes(histogram: &[Bucket]) -> Option<String> {
    let mut buckets = histogram.to_vec();
    buckets.sort_by_key(|bucket| std::cmp::Reverse(bucket.count));
    let describe = |bucket: &Bucket| {
        format!(
            "{} from {}",
            bucket.count,
            human_bytes(bucket.size).replace(".0", "")
        )
    };
    let sizes: Vec<String> = buckets.iter().take(MOST_SIZES).map(describe).collect();
    let more = if buckets.len() > MOST_SIZES {
        " and others"
    } else {
        ""
    };
    (!sizes.is_empty()).then(|| format!("sizes: {}{more}", sizes.join(", ")))
}
