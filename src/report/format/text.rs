//! The text format. Classic lines never change when piped; further facts start with `#`.

use super::classic::place;
use super::{histogram, noun, title, unit};
use crate::model::{Frame, FrameKind, Hex, Leak, Measure, ToolName};
use crate::report::{Report, Stack};
use crate::text::{counted, human_bytes, printable};
use std::io::{Result, Write};

const MOST_PROCESSES: usize = 10;

#[derive(Clone, Default)]
pub struct TextOptions {
    pub terminal: bool,
    pub colour: bool,
    /// kmalloc-top's classic header repeats these filters.
    pub exclude: Vec<String>,
    pub top: Option<usize>,
    pub min: u64,
}

const BOLD: &str = "1";
const DIM: &str = "2";
const RED: &str = "1;31";
const GREEN: &str = "1;32";
const YELLOW: &str = "33";
const CYAN: &str = "36";

struct Text<'a> {
    report: &'a Report,
    options: &'a TextOptions,
    out: &'a mut dyn Write,
}

pub fn write(report: &Report, options: &TextOptions, out: &mut dyn Write) -> Result<()> {
    let mut text = Text { report, options, out };
    match report.tool {
        _ if report.baseline.is_some() => text.changes()?,
        ToolName::MemLeak => text.leaks()?,
        ToolName::KmallocTop => text.kmallocs()?,
        _ => text.requests()?,
    }
    text.closing_facts()
}

impl Text<'_> {
    fn paint(&self, style: &str, text: &str) -> String {
        if self.options.colour && !text.is_empty() {
            format!("\x1b[{style}m{}\x1b[0m", printable(text))
        } else {
            printable(text).into()
        }
    }

    fn line(&mut self, style: &str, text: &str) -> Result<()> {
        writeln!(self.out, "{}", self.paint(style, text))
    }

    fn fact(&mut self, text: &str) -> Result<()> {
        self.line(DIM, &format!("# {text}"))
    }

    /// On a terminal only.
    fn beside(&self, bytes: impl Into<i128> + Copy) -> String {
        if self.options.terminal && bytes.into().abs() >= 1024 {
            format!(" ({})", human_bytes(bytes))
        } else {
            String::new()
        }
    }

    fn frame(&mut self, frame: &Frame) -> Result<()> {
        let address = frame.address.map(|Hex(address)| format!("{address:#x} : ")).unwrap_or_default();
        let size = frame.symbol_size.map(|Hex(size)| format!("/{size:#x}")).unwrap_or_default();
        let known = frame.symbol_offset.is_some() && !frame.inlined;
        let offset = place(frame).filter(|_| known).map(|offset| format!("+{offset:#x}{size}")).unwrap_or_default();
        let module = frame.module.as_ref().map(|module| format!(" [{module}]")).unwrap_or_default();
        let line = frame.line.map(|line| format!(":{line}")).unwrap_or_default();
        let source = frame.file.as_ref().map(|file| format!(" at {file}{line}")).unwrap_or_default();
        let parts = [
            self.paint(DIM, &address),
            self.paint(if frame.kind == FrameKind::Kernel { YELLOW } else { BOLD }, &frame.name()),
            self.paint(DIM, &(offset + &module)),
            self.paint(CYAN, &source),
        ];
        writeln!(self.out, " {}{}", parts.concat(), if frame.inlined { " (inlined)" } else { "" })
    }

    /// The frames, the facts about the stack, and an empty line.
    fn stack(&mut self, stack: &Stack) -> Result<()> {
        stack.frames.iter().try_for_each(|frame| self.frame(frame))?;
        if self.report.is_cut(stack) {
            self.line(RED, " [truncated]")?;
        }
        let process = match (stack.pid, &stack.comm) {
            (Some(pid), Some(comm)) => Some(format!("pid {pid} ({comm})")),
            (_, comm) => comm.clone(),
        };
        let facts = [
            process,
            (self.report.tool == ToolName::MemLeak).then(|| counted(stack.count, noun(self.report))),
            (self.report.tool == ToolName::KmallocTop && self.report.weight() == Measure::Bytes)
                .then(|| format!("{} bytes{}", stack.bytes, self.beside(stack.bytes))),
            stack.oldest_s.map(|age| format!("oldest {age:.1} s")),
            stack.leak.map(|leak| if leak == Leak::Direct { "directly lost" } else { "indirectly lost" }.into()),
            stack.growth.as_ref().map(|growth| match growth.bytes_per_s {
                0.0 => "no steady growth".into(),
                rate => format!("growing by {rate:.0} bytes a second{}", self.beside(rate as i64)),
            }),
            stack.may_be_overstated.then(|| "may be overstated: some of its frees cannot be seen".into()),
        ];
        let facts: Vec<String> = facts.into_iter().flatten().collect();
        if !facts.is_empty() {
            self.fact(&facts.join(", "))?;
        }
        writeln!(self.out)
    }

    fn leaks(&mut self) -> Result<()> {
        writeln!(self.out, "=============end============")?;
        for stack in &self.report.stacks {
            self.line(RED, &format!("bytes(not free yet): {}{}", stack.bytes, self.beside(stack.bytes)))?;
            histogram::write(&stack.histogram, self.out)?;
            self.stack(stack)?;
        }
        let total = self.report.totals.bytes;
        self.line(BOLD, &format!("total_unfreed_bytes {total}[~{}MB]{}", total >> 20, self.beside(total)))
    }

    fn kmallocs(&mut self) -> Result<()> {
        let (report, options) = (self.report, self.options);
        if !options.exclude.is_empty() {
            writeln!(self.out, "Will exclude stacks containing: {}", printable(&options.exclude.join("|")))?;
        }
        if let Some(top) = options.top {
            writeln!(self.out, "Will print only the top {top} stacks.")?;
        }
        writeln!(self.out, "Will print stacks with counts >= {}.\n", options.min.max(1))?;
        for stack in &report.stacks {
            self.line(RED, &format!("This path seen {} times:", stack.count))?;
            self.stack(stack)?;
        }
        let (before, after) = (report.totals.count, report.shown().count);
        writeln!(self.out, "Num stacks before filtering: {}", report.total_stacks)?;
        writeln!(self.out, "Num stacks after filtering: {}", report.stacks.len())?;
        writeln!(self.out, "Total kmallocs (before filtering): {before}")?;
        writeln!(self.out, "Total kmallocs (after filtering): {after}")?;
        writeln!(
            self.out,
            "The filter stacks have {:.1} of the total kmallocs",
            100.0 * after as f64 / before.max(1) as f64
        )
    }

    fn requests(&mut self) -> Result<()> {
        let report = self.report;
        for stack in &report.stacks {
            self.line(
                RED,
                &format!("{} bytes{} in {}", stack.bytes, self.beside(stack.bytes), counted(stack.count, noun(report))),
            )?;
            self.stack(stack)?;
        }
        let totals = report.totals;
        self.line(
            BOLD,
            &format!(
                "total: {} bytes{} in {}",
                totals.bytes,
                self.beside(totals.bytes),
                counted(totals.count, noun(report))
            ),
        )
    }

    fn changes(&mut self) -> Result<()> {
        let (report, weight) = (self.report, self.report.weight());
        let describe = |text: &Self, before: u64, after: u64| {
            let change = i128::from(after) - i128::from(before);
            let beside = if weight == Measure::Bytes { text.beside(change) } else { String::new() };
            format!("{change:+} {}{beside}, from {before} to {after}", unit(report))
        };
        for stack in report.stacks.iter().filter(|stack| stack.change(weight) != 0) {
            let (style, verb) = if stack.change(weight) > 0 { (RED, "grew") } else { (GREEN, "shrank") };
            let change = describe(self, stack.baseline.unwrap_or_default().of(weight), stack.totals().of(weight));
            self.line(style, &format!("{verb}: {change}"))?;
            self.stack(stack)?;
        }
        let change = describe(self, report.baseline.unwrap_or_default().of(weight), report.totals.of(weight));
        self.line(BOLD, &format!("total: {change}"))
    }

    fn closing_facts(&mut self) -> Result<()> {
        let report = self.report;
        self.fact(&format!("{}, over {:.1} s", title(report), report.duration_s))?;
        report.provisos().iter().try_for_each(|proviso| self.fact(proviso))?;
        if report.is_partial() && report.tool != ToolName::KmallocTop {
            let shown = report.shown().of(report.weight());
            self.fact(&format!(
                "shown: {} of {} stacks, with {shown} {}",
                report.stacks.len(),
                report.total_stacks,
                unit(report)
            ))?;
        }
        for hidden in &report.suppressed {
            self.fact(&format!(
                "suppressed by {}: {} bytes in {}",
                hidden.rule,
                hidden.bytes,
                counted(hidden.count, noun(report))
            ))?;
        }
        for process in report.processes.iter().take(MOST_PROCESSES) {
            let growth = process
                .rss_growth_bytes
                .map_or("was not measured".into(), |bytes| format!("grew by {}", human_bytes(bytes)));
            let pause = process.paused_s.map(|pause| format!("; paused for {:.0} ms", pause * 1e3)).unwrap_or_default();
            let tracked = human_bytes(process.tracked_bytes);
            self.fact(&format!(
                "pid {} ({}): {tracked} tracked; anonymous RSS plus swap {growth}{pause}",
                process.pid, process.comm
            ))?;
        }
        if report.processes.len() > MOST_PROCESSES {
            self.fact(&format!("JSON lists the other {} processes", report.processes.len() - MOST_PROCESSES))?;
        }
        report.warnings.iter().try_for_each(|warning| self.line(YELLOW, &format!("# warning: {warning}")))
    }
}
