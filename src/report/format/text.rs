//! Text for a pipe or a file. Its classic lines never change, and further facts start with `#`.

use super::classic::offset_in_function;
use super::{TextOptions, facts, histogram, noun, title, unit};
use crate::model::{Frame, Hex, Measure, ToolName, Totals};
use crate::report::{Report, Stack};
use crate::text::{counted, human_time, printable};
use std::io::{Result, Write};

struct Text<'a> {
    report: &'a Report,
    options: &'a TextOptions,
    out: &'a mut dyn Write,
}

pub fn write(report: &Report, options: &TextOptions, out: &mut dyn Write) -> Result<()> {
    let mut text = Text {
        report,
        options,
        out,
    };
    if report.baseline.is_some() {
        text.changes()?;
    } else {
        match report.tool {
            ToolName::MemLeak => text.leaks()?,
            ToolName::KmallocTop => text.kmallocs()?,
            _ => text.requests()?,
        }
    }
    text.closing_facts()
}

/// The lines that end every report, for a layout that is written elsewhere.
pub fn write_closing_facts(
    report: &Report,
    options: &TextOptions,
    out: &mut dyn Write,
) -> Result<()> {
    Text {
        report,
        options,
        out,
    }
    .closing_facts()
}

impl Text<'_> {
    fn fact(&mut self, text: &str) -> Result<()> {
        writeln!(self.out, "# {}", printable(text))
    }

    fn frame(&mut self, frame: &Frame) -> Result<()> {
        let address = frame
            .address
            .map(|Hex(address)| format!("{address:#x} : "))
            .unwrap_or_default();
        let size = frame
            .symbol_size
            .map(|Hex(size)| format!("/{size:#x}"))
            .unwrap_or_default();
        let offset = match offset_in_function(frame) {
            Some(offset) if frame.symbol_offset.is_some() && !frame.inlined => {
                format!("+{offset:#x}{size}")
            }
            _ => String::new(),
        };
        let module = frame
            .module
            .as_ref()
            .map(|module| format!(" [{module}]"))
            .unwrap_or_default();
        let line = frame
            .line
            .map(|line| format!(":{line}"))
            .unwrap_or_default();
        let source = frame
            .file
            .as_ref()
            .map(|file| format!(" at {file}{line}"))
            .unwrap_or_default();
        let inlined = if frame.inlined { " (inlined)" } else { "" };
        writeln!(
            self.out,
            " {}",
            printable(&format!(
                "{address}{}{offset}{module}{source}{inlined}",
                frame.name()
            ))
        )
    }

    /// The frames, the facts about the stack, and an empty line.
    fn stack(&mut self, stack: &Stack) -> Result<()> {
        let report = self.report;
        for frame in &stack.frames {
            self.frame(frame)?;
        }
        if report.is_cut(stack) {
            writeln!(self.out, " [truncated]")?;
        }
        let mut facts = Vec::from_iter(facts::process_of(stack));
        if report.tool == ToolName::MemLeak {
            facts.push(counted(stack.count, noun(report)));
        }
        if report.tool == ToolName::KmallocTop && report.weight() == Measure::Bytes {
            facts.push(format!("{} bytes", stack.bytes));
        }
        facts.extend(facts::findings(stack));
        if !facts.is_empty() {
            self.fact(&facts.join(", "))?;
        }
        writeln!(self.out)
    }

    /// The layout of mem-leak.
    fn leaks(&mut self) -> Result<()> {
        writeln!(self.out, "=============end============")?;
        for stack in &self.report.stacks {
            writeln!(self.out, "bytes(not free yet): {}", stack.bytes)?;
            histogram::write(&stack.histogram, self.out)?;
            self.stack(stack)?;
        }
        let total = self.report.totals.bytes;
        writeln!(self.out, "total_unfreed_bytes {total}[~{}MB]", total >> 20)
    }

    /// The layout of kmalloc-top.
    fn kmallocs(&mut self) -> Result<()> {
        let report = self.report;
        let options = self.options;
        if !options.exclude.is_empty() {
            writeln!(
                self.out,
                "Will exclude stacks containing: {}",
                printable(&options.exclude.join("|"))
            )?;
        }
        if let Some(top) = options.top {
            writeln!(self.out, "Will print only the top {top} stacks.")?;
        }
        writeln!(
            self.out,
            "Will print stacks with counts >= {}.\n",
            options.min.max(1)
        )?;
        for stack in &report.stacks {
            writeln!(self.out, "This path seen {} times:", stack.count)?;
            self.stack(stack)?;
        }
        let before = report.totals.count;
        let after = report.shown().count;
        writeln!(
            self.out,
            "Num stacks before filtering: {}",
            report.total_stacks
        )?;
        writeln!(
            self.out,
            "Num stacks after filtering: {}",
            report.stacks.len()
        )?;
        writeln!(self.out, "Total kmallocs (before filtering): {before}")?;
        writeln!(self.out, "Total kmallocs (after filtering): {after}")?;
        writeln!(
            self.out,
            "The filter stacks have {:.1} of the total kmallocs",
            100.0 * after as f64 / before.max(1) as f64
        )
    }

    /// The layout of malloc-stacks.
    fn requests(&mut self) -> Result<()> {
        for stack in &self.report.stacks {
            writeln!(self.out, "{}", self.describe_totals(stack.totals()))?;
            self.stack(stack)?;
        }
        writeln!(
            self.out,
            "total: {}",
            self.describe_totals(self.report.totals.plain())
        )
    }

    fn describe_totals(
        &self,
        Totals {
            bytes,
            count,
            time_ns,
        }: Totals,
    ) -> String {
        if self.report.weight() == Measure::Time {
            return format!(
                "{time_ns} ns ({}) in {}",
                human_time(time_ns),
                counted(count, noun(self.report))
            );
        }
        format!("{bytes} bytes in {}", counted(count, noun(self.report)))
    }

    /// The layout of any tool's comparison with a baseline.
    fn changes(&mut self) -> Result<()> {
        let report = self.report;
        for stack in &report.stacks {
            let verb = match stack.change(report.weight()) {
                0 => continue,
                1.. => "grew",
                ..0 => "shrank",
            };
            let change = self.describe_change(stack.baseline.unwrap_or_default(), stack.totals());
            writeln!(self.out, "{verb}: {change}")?;
            self.stack(stack)?;
        }
        let change =
            self.describe_change(report.baseline.unwrap_or_default(), report.totals.plain());
        writeln!(self.out, "total: {change}")
    }

    fn describe_change(&self, before: Totals, after: Totals) -> String {
        let weight = self.report.weight();
        let before = before.of(weight);
        let after = after.of(weight);
        let change = i128::from(after) - i128::from(before);
        format!("{change:+} {}, from {before} to {after}", unit(self.report))
    }

    fn closing_facts(&mut self) -> Result<()> {
        let report = self.report;
        self.fact(&format!(
            "{}, over {:.1} s",
            title(report),
            report.duration_s
        ))?;
        for proviso in report.provisos() {
            self.fact(&proviso)?;
        }
        if let Some(interval) = facts::interval(report.totals.bytes_low, report.totals.bytes_high) {
            self.fact(&format!("total: {interval}"))?;
        }
        // kmalloc-top's classic lines have already said what the filters left.
        if report.is_partial() && report.tool != ToolName::KmallocTop {
            let shown = report.shown().of(report.weight());
            self.fact(&format!(
                "shown: {} of {} stacks, with {shown} {}",
                report.stacks.len(),
                report.total_stacks,
                unit(report)
            ))?;
        }
        for fact in [facts::suppressed(report), facts::processes(report)].concat() {
            self.fact(&fact)?;
        }
        for warning in &report.warnings {
            self.fact(&format!("warning: {warning}"))?;
        }
        Ok(())
    }
}
