//! The text format. Classic lines never change when piped; further facts start with `#`.

use super::classic::offset_in_function;
use super::{histogram, noun, title, unit};
use crate::model::{Frame, FrameKind, Hex, Leak, Measure, ProcessEnd, ProcessGrowth, ToolName, Totals};
use crate::report::{Report, Stack};
use crate::text::{counted, human_bytes, printable};
use nix::sys::signal::Signal;
use std::io::{Result, Write};

const MOST_PROCESSES: usize = 10;

#[derive(Clone, Default)]
pub struct TextOptions {
    /// Whether the text goes to a terminal, where sizes are also given in KiB, MiB and so on.
    pub terminal: bool,
    pub colour: bool,
    /// kmalloc-top's classic header repeats these filters.
    pub exclude: Vec<String>,
    pub top: Option<usize>,
    pub min: u64,
}

// The parameters of ANSI escape sequences.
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

    /// The size in a larger unit, to follow a number of bytes. It is empty unless the text goes to a terminal.
    fn human_size(&self, bytes: impl Into<i128> + Copy) -> String {
        if self.options.terminal && bytes.into().abs() >= 1024 {
            format!(" ({})", human_bytes(bytes))
        } else {
            String::new()
        }
    }

    fn frame(&mut self, frame: &Frame) -> Result<()> {
        let address = frame.address.map(|Hex(address)| format!("{address:#x} : ")).unwrap_or_default();
        let size = frame.symbol_size.map(|Hex(size)| format!("/{size:#x}")).unwrap_or_default();
        let offset = match offset_in_function(frame) {
            Some(offset) if frame.symbol_offset.is_some() && !frame.inlined => format!("+{offset:#x}{size}"),
            _ => String::new(),
        };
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
        for frame in &stack.frames {
            self.frame(frame)?;
        }
        if self.report.is_cut(stack) {
            self.line(RED, " [truncated]")?;
        }
        let facts = self.facts_about(stack);
        if !facts.is_empty() {
            self.fact(&facts.join(", "))?;
        }
        writeln!(self.out)
    }

    fn facts_about(&self, stack: &Stack) -> Vec<String> {
        let report = self.report;
        let mut facts = Vec::new();
        if let Some(comm) = &stack.comm {
            facts.push(match stack.pid {
                Some(pid) => format!("pid {pid} ({comm})"),
                None => comm.clone(),
            });
        }
        if report.tool == ToolName::MemLeak {
            facts.push(counted(stack.count, noun(report)));
        }
        if report.tool == ToolName::KmallocTop && report.weight() == Measure::Bytes {
            facts.push(format!("{} bytes{}", stack.bytes, self.human_size(stack.bytes)));
        }
        facts.extend(describe_interval(stack.bytes_low, stack.bytes_high));
        if let Some(age) = stack.oldest_s {
            facts.push(format!("oldest {age:.1} s"));
        }
        match stack.leak {
            Some(Leak::Direct) => facts.push("directly lost".into()),
            Some(Leak::Indirect) => facts.push("indirectly lost".into()),
            None => {}
        }
        if let Some(growth) = &stack.growth {
            let rate = growth.bytes_per_s;
            if rate == 0.0 {
                facts.push("no steady growth".into());
            } else {
                facts.push(format!("growing by {rate:.0} bytes a second{}", self.human_size(rate as i64)));
            }
        }
        if let Some(bytes) = stack.pinned_bytes {
            facts.push(format!("pins {} of freed memory", human_bytes(bytes)));
        }
        if stack.may_be_overstated {
            facts.push("may be overstated: some of its frees cannot be seen".into());
        }
        facts
    }

    /// The layout of mem-leak.
    fn leaks(&mut self) -> Result<()> {
        writeln!(self.out, "=============end============")?;
        for stack in &self.report.stacks {
            self.line(RED, &format!("bytes(not free yet): {}{}", stack.bytes, self.human_size(stack.bytes)))?;
            histogram::write(&stack.histogram, self.out)?;
            self.stack(stack)?;
        }
        let total = self.report.totals.bytes;
        self.line(BOLD, &format!("total_unfreed_bytes {total}[~{}MB]{}", total >> 20, self.human_size(total)))
    }

    /// The layout of kmalloc-top.
    fn kmallocs(&mut self) -> Result<()> {
        let report = self.report;
        let options = self.options;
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
        let before = report.totals.count;
        let after = report.shown().count;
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

    /// The layout of malloc-stacks.
    fn requests(&mut self) -> Result<()> {
        for stack in &self.report.stacks {
            self.line(RED, &self.describe_totals(stack.totals()))?;
            self.stack(stack)?;
        }
        self.line(BOLD, &format!("total: {}", self.describe_totals(self.report.totals.plain())))
    }

    fn describe_totals(&self, Totals { bytes, count }: Totals) -> String {
        format!("{bytes} bytes{} in {}", self.human_size(bytes), counted(count, noun(self.report)))
    }

    /// The layout of any tool's comparison with a baseline.
    fn changes(&mut self) -> Result<()> {
        let report = self.report;
        for stack in &report.stacks {
            let (style, verb) = match stack.change(report.weight()) {
                0 => continue,
                1.. => (RED, "grew"),
                ..0 => (GREEN, "shrank"),
            };
            let change = self.describe_change(stack.baseline.unwrap_or_default(), stack.totals());
            self.line(style, &format!("{verb}: {change}"))?;
            self.stack(stack)?;
        }
        let change = self.describe_change(report.baseline.unwrap_or_default(), report.totals.plain());
        self.line(BOLD, &format!("total: {change}"))
    }

    fn describe_change(&self, before: Totals, after: Totals) -> String {
        let weight = self.report.weight();
        let before = before.of(weight);
        let after = after.of(weight);
        let change = i128::from(after) - i128::from(before);
        let size = if weight == Measure::Bytes { self.human_size(change) } else { String::new() };
        format!("{change:+} {}{size}, from {before} to {after}", unit(self.report))
    }

    fn closing_facts(&mut self) -> Result<()> {
        let report = self.report;
        self.fact(&format!("{}, over {:.1} s", title(report), report.duration_s))?;
        for proviso in report.provisos() {
            self.fact(&proviso)?;
        }
        if let Some(interval) = describe_interval(report.totals.bytes_low, report.totals.bytes_high) {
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
        for hidden in &report.suppressed {
            self.fact(&format!(
                "suppressed by {}: {} bytes in {}",
                hidden.rule,
                hidden.bytes,
                counted(hidden.count, noun(report))
            ))?;
        }
        self.process_facts()?;
        for warning in &report.warnings {
            self.line(YELLOW, &format!("# warning: {warning}"))?;
        }
        Ok(())
    }

    /// For each process, what was tracked and what the kernel says that it gained.
    fn process_facts(&mut self) -> Result<()> {
        let report = self.report;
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
            self.peak_and_end(process)?;
        }
        if report.processes.len() > MOST_PROCESSES {
            self.fact(&format!("JSON lists the other {} processes", report.processes.len() - MOST_PROCESSES))?;
        }
        Ok(())
    }

    fn peak_and_end(&mut self, process: &ProcessGrowth) -> Result<()> {
        let Some(peak) = process.peak_bytes else { return Ok(()) };
        let has_passed = peak >= 1 << 20 && peak / 2 > process.tracked_bytes && self.report.peak_s.is_none();
        let ending = match process.ending {
            Some(ProcessEnd::Exited { status }) => format!("; it exited with status {status}"),
            Some(ProcessEnd::Killed { signal }) => match Signal::try_from(i32::from(signal)) {
                Ok(name) => format!("; it was killed by {name}"),
                Err(_) => format!("; it was killed by signal {signal}"),
            },
            Some(ProcessEnd::OomKilled) => "; it was ended by the OOM killer".into(),
            None => String::new(),
        };
        let hint = if has_passed { ", for which --peak shows the stacks" } else { "" };
        self.fact(&format!("  its peak was {}{hint}{ending}", human_bytes(peak)))
    }
}

fn describe_interval(low: Option<u64>, high: Option<u64>) -> Option<String> {
    Some(format!("95% interval {} to {} bytes", low?, high?))
}
