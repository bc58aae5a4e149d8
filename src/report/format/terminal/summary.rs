//! The last screen: the total, the lines of the program's own code that account for it, and the
//! warnings.

use crate::report::Report;
use crate::report::format::finding::Finding;
use crate::report::format::screen::{Screen, Style, wrap};
use crate::report::format::{facts, title};
use crate::report::overview::Culprit;
use crate::text::counted;
use std::io::{Result, Write};

/// Of 24, which leaves room for a verdict and the prompt.
const HEIGHT: usize = 21;
const HOLDERS_INDENT: &str = "         ";

/// Its lines are wrapped already.
struct Summary {
    head: Vec<String>,
    total: Vec<String>,
    culprits: Vec<Culprit>,
    notes: Vec<String>,
    warnings: Vec<Vec<String>>,
}

impl Summary {
    fn of(report: &Report, more_notes: Option<String>) -> Self {
        let finding = Finding::of(report);
        let title = format!("{}, over {:.1} s", title(report), report.duration_s);
        let head = std::iter::once(title).chain(report.provisos());
        let notes = finding.notes.iter().chain(&more_notes);
        let warnings = report.warnings.iter();
        Self {
            head: head.flat_map(|it| wrap(&it)).collect(),
            total: wrap(&finding.total),
            notes: notes.flat_map(|it| wrap(it)).collect(),
            culprits: finding.culprits,
            warnings: warnings.map(|it| wrap(&format!("warning: {it}"))).collect(),
        }
    }

    /// Without the warnings, as is `write`.
    fn height(&self) -> usize {
        let of_culprits = self.culprits.iter().map(|it| 1 + holders_of(it).len());
        self.head.len() + self.total.len() + of_culprits.sum::<usize>() + self.notes.len()
    }

    fn write(&self, screen: &mut Screen<'_>) -> Result<()> {
        write_lines(&self.head, Style::Plain, screen)?;
        write_lines(&self.total, Style::Bold, screen)?;
        for culprit in &self.culprits {
            let lead = format!("{:>6} {:>13}  ", culprit.share, culprit.amount);
            screen.frame(&lead, (Style::Bold, &culprit.name), &culprit.place)?;
            write_lines(&holders_of(culprit), Style::Plain, screen)?;
        }
        write_lines(&self.notes, Style::Plain, screen)
    }
}

fn holders_of(culprit: &Culprit) -> Vec<String> {
    let text = culprit.holders.iter();
    let lines = text.flat_map(|it| textwrap::wrap(it, 80 - HOLDERS_INDENT.len()));
    lines
        .map(|line| format!("{HOLDERS_INDENT}{line}"))
        .collect()
}

fn write_lines<'a>(
    lines: impl IntoIterator<Item = &'a String>,
    style: Style,
    screen: &mut Screen<'_>,
) -> Result<()> {
    lines
        .into_iter()
        .try_for_each(|line| screen.line(&[(style, line)]))
}

fn write_facts(report: &Report, screen: &mut Screen<'_>) -> Result<()> {
    let facts = [facts::suppressed(report), facts::processes(report)].concat();
    facts
        .iter()
        .try_for_each(|fact| screen.wrapped(Style::Dim, fact))
}

/// `stacks` is how many there are to show, and `shown` how many of those were.
pub fn write(report: &Report, stacks: usize, shown: usize, screen: &mut Screen<'_>) -> Result<()> {
    let summary = Summary::of(report, describe_hidden(stacks, shown));
    // What has no room here goes above, where it can be scrolled to. Warnings have the first claim.
    let mut room = HEIGHT.saturating_sub(summary.height() + 3);
    let (in_view, above): (Vec<_>, Vec<_>) = summary.warnings.iter().partition(|lines| {
        room.checked_sub(lines.len())
            .inspect(|left| room = *left)
            .is_some()
    });
    write_lines(above.iter().copied().flatten(), Style::Warning, screen)?;
    write_facts(report, screen)?;
    screen.line(&[(Style::Dim, &"-".repeat(80))])?;
    summary.write(screen)?;
    write_lines(in_view.into_iter().flatten(), Style::Warning, screen)?;
    if !above.is_empty() {
        let more = counted(above.len() as u64, "more warning");
        screen.wrapped(Style::Warning, &format!("Scroll up for {more}."))?;
    }
    Ok(())
}

/// For a ticket, which also needs to know where and when, and has room for every warning.
pub fn write_alone(report: &Report, out: &mut dyn Write) -> Result<()> {
    let screen = &mut Screen::new(out, false);
    let summary = Summary::of(report, None);
    summary.write(screen)?;
    write_lines(summary.warnings.iter().flatten(), Style::Plain, screen)?;
    write_facts(report, screen)?;
    let host = report.host.iter().map(|host| format!("on {host}"));
    let time = report.start_time.iter().map(|time| format!("from {time}"));
    let origin = host.chain(time).collect::<Vec<_>>().join(" ");
    if !origin.is_empty() {
        screen.wrapped(Style::Plain, &format!("Traced {origin}."))?;
    }
    Ok(())
}

fn describe_hidden(stacks: usize, shown: usize) -> Option<String> {
    let left = stacks.checked_sub(shown).filter(|&left| left > 0)?;
    Some(format!(
        "{} not shown above; use -t {stacks}, or --by-function.",
        counted(left as u64, "more stack")
    ))
}
