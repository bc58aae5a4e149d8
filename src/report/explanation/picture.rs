//! The tree of holders as stacks, so that the formats for stacks can draw it.

use super::change::{self, Change};
use super::holders_text::holder_title;
use super::machine_text::describe;
use super::{Explained, Explanation, TOOL};
use crate::model::{Frame, HolderKind, MachineUsage, MemoryKind, Source, ToolName, Totals};
use crate::report::format::{Format, render_tree};
use crate::report::{Report, Stack};
use anyhow::{Result, bail};
use std::io::Write;
use std::sync::Arc;

pub fn write(explanation: &Explanation, format: Format, out: &mut dyn Write) -> Result<()> {
    if let Some(machine) = &explanation.machine {
        let stacks = stacks_of_machine(machine, &explanation.machine_change);
        return draw(explanation, stacks, "the memory in use", format, out);
    }
    let processes = &explanation.processes;
    let is_compared = processes.iter().any(|it| it.change.is_some());
    let lacks_holders = |it: &&Explained| it.change.as_ref().is_some_and(|it| it.holders.is_none());
    if let Some(process) = processes
        .iter()
        .filter(lacks_holders)
        .find(|it| it.usage.holders.is_some())
    {
        bail!(
            "the baseline has no holders for process {}, so no change can be drawn; use text or \
             JSON, which compare the parts",
            process.usage.pid
        );
    }
    let stacks: Vec<Stack> = processes
        .iter()
        .flat_map(|process| stacks_of(process, is_compared))
        .collect();
    draw(explanation, stacks, "the heap", format, out)
}

fn draw(
    explanation: &Explanation,
    stacks: Vec<Stack>,
    what: &str,
    format: Format,
    out: &mut dyn Write,
) -> Result<()> {
    let mut changes = explanation.processes.iter().map(|it| &it.change);
    let is_compared = changes.any(Option::is_some) || !explanation.machine_change.is_empty();
    let report = Report {
        tool: ToolName::MemLeak,
        source: Some(Source::Heap),
        host: explanation.host.clone(),
        start_time: explanation.time.clone(),
        baseline: is_compared.then(|| stacks.iter().filter_map(|it| it.baseline).sum()),
        warnings: explanation.warnings.clone(),
        stacks,
        ..Report::default()
    };
    let change = if is_compared { "change in " } else { "" };
    let title = format!("{TOOL}: {change}who holds {what}, {}", explanation.target);
    render_tree(&report, &title, format, out)
}

/// They add up to the memory that is not free.
pub fn stacks_of_machine(machine: &MachineUsage, changes: &[Change<MemoryKind>]) -> Vec<Stack> {
    let present = change::of_machine(&machine.parts, &[]);
    let parts = if changes.is_empty() {
        &present
    } else {
        changes
    };
    let stack = |labels: &[&str], bytes: u64, before: u64| Stack {
        bytes,
        complete: true,
        frames: labels.iter().map(|it| Arc::new(Frame::label(it))).collect(),
        baseline: (!changes.is_empty()).then(|| Totals::new(before, 0)),
        ..Stack::default()
    };
    let mut stacks = Vec::new();
    for part in parts.iter().filter(|part| part.kind != MemoryKind::Free) {
        let name = describe(part.kind);
        let mut rest = part.bytes;
        let mut rest_before = part.baseline_bytes;
        for holder in &part.children {
            stacks.push(stack(
                &[&holder.name, name],
                holder.bytes,
                holder.baseline_bytes,
            ));
            rest = rest.saturating_sub(holder.bytes);
            rest_before = rest_before.saturating_sub(holder.baseline_bytes);
        }
        stacks.extend((rest + rest_before > 0).then(|| stack(&[name], rest, rest_before)));
    }
    stacks
}

/// They add up to the heap in use, and the runtimes' tables that are drawn.
pub fn stacks_of(process: &Explained, is_compared: bool) -> Vec<Stack> {
    let usage = &process.usage;
    let mut paths = Paths {
        process,
        is_compared,
        stacks: Vec::new(),
    };
    let present = change::of_holders(usage.holders.as_deref().unwrap_or_default(), &[]);
    let holders = match &process.change {
        Some(change) => change.holders.as_deref().unwrap_or_default(),
        None => &present,
    };
    for holder in holders {
        let frame = Frame::label(&holder_title(holder.kind, &holder.name));
        paths.add_tree(holder, vec![Arc::new(frame)]);
    }

    let tables = usage.runtimes.iter().flat_map(|runtime| &runtime.tables);
    for table in tables.filter(|table| table.is_drawn) {
        match &process.change {
            Some(change) => {
                let same = change.tables.iter().filter(|it| it.name == table.title);
                same.for_each(|change| paths.add_table(change));
            }
            None => paths.add_table(&change::of_table(table, &[])),
        }
    }

    let listed = sums(holders);
    let before = process
        .change
        .as_ref()
        .map(|it| it.baseline_heap_used_bytes);
    let rest = usage.heap_used_bytes().saturating_sub(listed.now.bytes);
    let rest_before = before.unwrap_or(0).saturating_sub(listed.before.bytes);
    let label = if process.omitted_bytes > 0 {
        "[other holders, and not placed]"
    } else {
        "[not placed]"
    };
    let weights = Weights {
        now: Totals::new(rest, 0),
        before: Totals::new(rest_before, 0),
    };
    paths.add(vec![Arc::new(Frame::label(label))], weights);
    paths.stacks
}

struct Weights {
    now: Totals,
    before: Totals,
}

fn sums(changes: &[Change<HolderKind>]) -> Weights {
    let now = |it: &Change<_>| Totals::new(it.bytes, it.count);
    let before = |it: &Change<_>| Totals::new(it.baseline_bytes, it.baseline_count);
    Weights {
        now: changes.iter().map(now).sum(),
        before: changes.iter().map(before).sum(),
    }
}

struct Paths<'a> {
    process: &'a Explained,
    is_compared: bool,
    stacks: Vec<Stack>,
}

impl Paths<'_> {
    /// `frames` lead from the node back to its holder.
    fn add_tree(&mut self, node: &Change<HolderKind>, frames: Vec<Arc<Frame>>) {
        for step in &node.children {
            let frame = Arc::new(Frame::label(&step_label(step, node)));
            self.add_tree(step, [&[frame], &frames[..]].concat());
        }
        let below = sums(&node.children);
        let less = |bytes: u64, count: u64, below: Totals| {
            Totals::new(
                bytes.saturating_sub(below.bytes),
                count.saturating_sub(below.count),
            )
        };
        let weights = Weights {
            now: less(node.bytes, node.count, below.now),
            before: less(node.baseline_bytes, node.baseline_count, below.before),
        };
        self.add(frames, weights);
    }

    fn add_table(&mut self, table: &Change<String>) {
        let root = Frame::label(&format!("[{}]", table.kind));
        let root = Arc::new(root);
        for row in &table.children {
            let places = row.frames.iter().map(|place| Frame {
                file: place.file.as_deref().map(Into::into),
                line: place.line,
                ..Frame::label(&place.function)
            });
            let mut frames: Vec<_> = places.map(Arc::new).collect();
            if frames.is_empty() {
                frames.push(Arc::new(Frame::label(&row.name)));
            }
            frames.push(root.clone());
            let weights = Weights {
                now: Totals::new(row.bytes, row.count),
                before: Totals::new(row.baseline_bytes, row.baseline_count),
            };
            self.add(frames, weights);
        }
    }

    fn add(&mut self, frames: Vec<Arc<Frame>>, Weights { now, before }: Weights) {
        if now == Totals::default() && before == Totals::default() {
            return;
        }
        self.stacks.push(Stack {
            pid: Some(self.process.usage.pid),
            comm: Some(self.process.usage.comm.clone()),
            bytes: now.bytes,
            count: now.count,
            complete: true,
            frames,
            baseline: self.is_compared.then_some(before),
            ..Stack::default()
        });
    }
}

/// It has the whole path, since pprof takes all frames of one name for one function.
fn step_label(step: &Change<HolderKind>, parent: &Change<HolderKind>) -> String {
    match &step.class {
        Some(class) if *class == step.name => class.clone(),
        Some(class) => format!("{} ({class})", step.name),
        None if step.name == parent.name => format!("{} (blocks)", step.name),
        None => step.name.clone(),
    }
}
