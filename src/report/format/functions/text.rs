//! The functions as a table of text. The name comes last, since it can be long and have spaces.

use crate::model::{Measure, Rate};
use crate::report::format::screen::{Screen, Style};
use crate::report::format::{TextOptions, noun, text, title, unit};
use crate::report::{FunctionRow, FunctionTable, Report, own_code, short};
use crate::text::{counted, file_name, human_bytes, human_time, printable};
use std::io::{Result, Write};

const ROWS_ON_TERMINAL: usize = 15;

/// A column of figures.
struct Column {
    heading: String,
    cells: Vec<String>,
}

impl Column {
    fn width(&self) -> usize {
        self.cells
            .iter()
            .chain([&self.heading])
            .map(String::len)
            .max()
            .unwrap_or(0)
    }
}

struct Layout<'a> {
    report: &'a Report,
    rows: &'a [FunctionRow],
    /// On a terminal, sizes and times are in units that people read. Piped, each figure is one
    /// whole number.
    terminal: bool,
}

impl Layout<'_> {
    fn column(&self, heading: &str, cell: impl Fn(&FunctionRow) -> String) -> Column {
        Column {
            heading: heading.into(),
            cells: self.rows.iter().map(cell).collect(),
        }
    }

    fn amount(&self, measure: Measure, amount: impl Into<i128>) -> String {
        match measure {
            Measure::Bytes if self.terminal => human_bytes(amount),
            Measure::Time if self.terminal => human_time(amount),
            _ => amount.into().to_string(),
        }
    }

    fn change(&self, change: i128) -> String {
        let sign = if change > 0 { "+" } else { "" };
        format!("{sign}{}", self.amount(self.report.weight(), change))
    }

    fn heading(&self, measure: Measure) -> String {
        match measure {
            Measure::Bytes => "BYTES".into(),
            Measure::Count => format!("{}S", noun(self.report).to_uppercase()),
            Measure::Time if self.terminal => "TIME".into(),
            Measure::Time => "TIME_NS".into(),
        }
    }

    fn weights(&self) -> Vec<Column> {
        let report = self.report;
        let weight = report.weight();
        let other = if weight == Measure::Count {
            Measure::Bytes
        } else {
            Measure::Count
        };
        let total = report.totals.plain().of(weight).max(1) as f64;
        let mut columns = vec![
            self.column(&self.heading(weight), |row| {
                self.amount(weight, row.with_callees.now.of(weight))
            }),
            self.column("SHARE", |row| {
                format!(
                    "{:.2}%",
                    100.0 * row.with_callees.now.of(weight) as f64 / total
                )
            }),
            self.column("SELF", |row| self.amount(weight, row.alone.now.of(weight))),
            self.column(&self.heading(other), |row| {
                self.amount(other, row.with_callees.now.of(other))
            }),
        ];
        if self.rows.iter().any(|row| row.rate.is_some()) {
            columns.push(self.column("GROWTH/S", |row| {
                self.rate(row.rate.unwrap_or(Rate::exact(0.0)))
            }));
        }
        if weight == Measure::Bytes
            && self
                .rows
                .iter()
                .any(|row| row.bytes_interval(report).is_some())
        {
            let limit =
                |bytes: Option<u64>| bytes.map_or("-".into(), |bytes| self.amount(weight, bytes));
            columns.push(self.column("95%_LOW", |row| {
                limit(row.bytes_interval(report).map(|(low, _)| low))
            }));
            columns.push(self.column("95%_HIGH", |row| {
                limit(row.bytes_interval(report).map(|(_, high)| high))
            }));
        }
        columns
    }

    /// One that is unknown is shown by its upper bound.
    fn rate(&self, rate: Rate) -> String {
        let amount = |rate: f64| self.amount(Measure::Bytes, rate.round() as i64);
        rate.bytes_per_s.map_or_else(
            || format!("<{}", amount(rate.bytes_per_s_high.unwrap_or(0.0))),
            amount,
        )
    }

    fn changes(&self) -> Vec<Column> {
        let weight = self.report.weight();
        vec![
            self.column("CHANGE", |row| self.change(row.with_callees.change(weight))),
            self.column("SELF", |row| self.change(row.alone.change(weight))),
            self.column("BASELINE", |row| {
                self.amount(weight, row.with_callees.before.of(weight))
            }),
            self.column(&self.heading(weight), |row| {
                self.amount(weight, row.with_callees.now.of(weight))
            }),
        ]
    }

    /// Of all stacks, before filtering.
    fn total(&self) -> String {
        let report = self.report;
        let weight = report.weight();
        let now = report.totals.plain().of(weight);
        let has_own_unit = self.terminal && weight != Measure::Count;
        let unit = if has_own_unit {
            String::new()
        } else {
            format!(" {}", unit(report))
        };
        let Some(baseline) = report.baseline else {
            return format!("{}{unit}", self.amount(weight, now));
        };
        let before = baseline.of(weight);
        let change = self.change(i128::from(now) - i128::from(before));
        format!(
            "{change}{unit}, from {} to {}",
            self.amount(weight, before),
            self.amount(weight, now)
        )
    }
}

fn name_and_module(row: &FunctionRow) -> String {
    match &row.module {
        Some(module) => format!("{} [{}]", row.name, file_name(module)),
        None => row.name.clone(),
    }
}

/// The figures of the heading and of each row, each ending where the name begins.
fn figures(layout: &Layout<'_>) -> Vec<String> {
    let columns = if layout.report.baseline.is_some() {
        layout.changes()
    } else {
        layout.weights()
    };
    let mut lines = vec![String::new(); layout.rows.len() + 1];
    for column in &columns {
        let width = column.width();
        for (line, cell) in lines
            .iter_mut()
            .zip([&column.heading].into_iter().chain(&column.cells))
        {
            *line += &format!("{cell:>width$}  ");
        }
    }
    lines
}

fn depth_note(report: &Report) -> Option<String> {
    Some(format!(
        "only the innermost {} frames of each stack are counted",
        report.depth?
    ))
}

pub fn write(
    report: &Report,
    table: &FunctionTable,
    options: &TextOptions,
    out: &mut dyn Write,
) -> Result<()> {
    if options.terminal {
        return write_on_terminal(report, table, options, out);
    }
    let layout = Layout {
        report,
        rows: &table.rows,
        terminal: false,
    };
    let names = ["FUNCTION".into()]
        .into_iter()
        .chain(table.rows.iter().map(name_and_module));
    for (figures, name) in figures(&layout).iter().zip(names) {
        writeln!(out, "{figures}{}", printable(&name))?;
    }
    writeln!(out, "total: {}", layout.total())?;
    if table.rows.len() < table.total_functions {
        writeln!(
            out,
            "# listed: {} of {} functions",
            table.rows.len(),
            table.total_functions
        )?;
    }
    if let Some(note) = depth_note(report) {
        writeln!(out, "# {note}")?;
    }
    text::write_closing_facts(report, options, out)?;
    table
        .warnings
        .iter()
        .try_for_each(|warning| writeln!(out, "# warning: {warning}"))
}

/// The facts come first, so that the table stays on the screen.
fn write_on_terminal(
    report: &Report,
    table: &FunctionTable,
    options: &TextOptions,
    out: &mut dyn Write,
) -> Result<()> {
    let mut screen = Screen::new(out, options.colour);
    let is_worth_a_row =
        |row: &&FunctionRow| options.top.is_some() || !own_code::is_start_up(&row.frame);
    let rows = table
        .rows
        .iter()
        .filter(is_worth_a_row)
        .take(options.top.unwrap_or(ROWS_ON_TERMINAL));
    let rows: Vec<FunctionRow> = rows.cloned().collect();
    let layout = Layout {
        report,
        rows: &rows,
        terminal: true,
    };

    screen.wrapped(
        Style::Plain,
        &format!("{}, over {:.1} s", title(report), report.duration_s),
    )?;
    for note in report.provisos().into_iter().chain(depth_note(report)) {
        screen.wrapped(Style::Plain, &note)?;
    }
    let figures = figures(&layout);
    screen.line(&[(Style::Dim, &figures[0]), (Style::Dim, "FUNCTION")])?;
    for (figures, row) in figures[1..].iter().zip(&rows) {
        screen.frame(
            figures,
            (Style::Bold, &short::distinct_name(&row.frame)),
            "",
        )?;
    }
    screen.wrapped(Style::Bold, &format!("Total: {}", layout.total()))?;
    if rows.len() < table.rows.len() || options.top.is_some() && rows.len() < table.total_functions
    {
        let left = counted((table.total_functions - rows.len()) as u64, "more function");
        screen.wrapped(
            Style::Plain,
            &format!("{left} not shown; use -t {}.", table.total_functions),
        )?;
    }
    let mut warnings = report.warnings.iter().chain(&table.warnings);
    warnings.try_for_each(|warning| screen.wrapped(Style::Warning, &format!("warning: {warning}")))
}
