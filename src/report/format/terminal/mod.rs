//! Text for a terminal: the largest stacks with short names, and then a summary that stays on the
//! screen.

mod summary;

pub use summary::write_alone as summary;

use super::finding::describe_totals;
use super::screen::{Screen, Style};
use super::{TextOptions, facts};
use crate::model::{Bucket, Frame, FrameKind};
use crate::report::{Report, Stack, own_code, short};
use crate::text::human_bytes;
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
