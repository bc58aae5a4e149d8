//! Makes a stack tool's report from a snapshot, by naming its frames.

use super::{OVERFLOW_LABEL, Report, SCHEMA, Sameness, Stack, merge_stacks};
use crate::log::Log;
use crate::model::{Frame, RawStack, Row, StackEnd, Summary};
use crate::objects::Objects;
use crate::objects::symbols::{Namer, Naming};
use std::collections::BTreeMap;

pub struct StackSnapshot {
    pub rows: Vec<Row>,
    /// The files that the rows' frames are in.
    pub objects: Objects,
}

pub struct Builder {
    /// What every report of this trace has in common.
    template: Report,
    namer: Namer,
    log: Log,
}

fn cause(end: StackEnd) -> &'static str {
    match end {
        StackEnd::Complete => "are complete",
        StackEnd::TooDeep => "are deeper than --max-depth (or, in the kernel, 127 or kernel.perf_event_max_stack)",
        StackEnd::NoRule => "end in code with neither unwind rules nor a frame pointer",
        StackEnd::UnsupportedRule => "end at a rule that cannot be followed, or in an unreadable file",
        StackEnd::Unreadable => "end where the stack could not be read",
        StackEnd::NotCode => "end at a return address that is not in code",
        StackEnd::Not64Bit => "are of 32-bit code",
        StackEnd::NoTable => "came before their file's table was loaded, and could not be copied whole",
    }
}

impl Builder {
    pub fn new(template: Report, naming: &Naming, log: &Log) -> Self {
        let host = nix::unistd::gethostname().ok().map(|name| name.to_string_lossy().into());
        let template = Report { schema: SCHEMA, host, weight: Some(template.weight()), ..template };
        Self { template, namer: Namer::new(naming, log.clone()), log: log.clone() }
    }

    /// `if_empty` says why there may be no rows.
    pub fn build(&mut self, snapshot: StackSnapshot, summary: &Summary, if_empty: &str) -> Report {
        let stacks = self.name(snapshot);
        let mut report = Report {
            duration_s: summary.seconds(),
            totals: stacks.iter().map(Stack::totals).sum(),
            total_stacks: stacks.len() as u64,
            lost: summary.losses.lost,
            joined_late: summary.losses.late,
            stopped_early: summary.stopped_early,
            target: Some(summary.target.clone()),
            start_time: Some(humantime::format_rfc3339_seconds(summary.start_time).to_string()),
            warnings: [self.log.warnings(), summary.losses.warnings.clone()].concat(),
            stacks,
            ..self.template.clone()
        };
        if report.stacks.is_empty() {
            self.warn(&mut report, summary.why_empty(if_empty));
        }
        report
    }

    fn name(&mut self, StackSnapshot { rows, objects }: StackSnapshot) -> Vec<Stack> {
        let raw: Vec<&RawStack> = rows.iter().filter_map(|row| row.stack.as_deref()).collect();
        let is_of_kernel = raw.iter().all(|stack| stack.space.is_none());
        let mut named = self.namer.name(&raw, &objects).into_iter();
        let (mut stacks, mut overflow) = (Vec::with_capacity(rows.len()), Vec::new());
        // For each way in which stacks end: how many do, and their count.
        let mut ends = BTreeMap::<StackEnd, (u64, u64)>::new();
        for Row { stack: raw, totals, histogram, oldest_s, trend, leak, may_be_overstated } in rows {
            let (bytes, count, growth) = (totals.bytes, totals.count, trend);
            let stack =
                Stack { bytes, count, histogram, oldest_s, growth, leak, may_be_overstated, ..Stack::default() };
            let Some(raw) = raw else {
                overflow.push(Stack { frames: vec![Frame::label(OVERFLOW_LABEL).into()], ..stack });
                continue;
            };
            let end = ends.entry(raw.end).or_default();
            *end = (end.0 + 1, end.1 + count);
            stacks.push(Stack {
                pid: raw.space.as_ref().map(|space| space.pid),
                comm: raw.space.as_ref().map(|space| space.comm()),
                complete: raw.end == StackEnd::Complete,
                frames: named.next().unwrap_or_default(),
                ..stack
            });
        }
        for (end, (stacks, count)) in ends {
            self.log.detail(&format!("{stacks} stacks, with a count of {count}, {}", cause(end)));
        }
        // Kernel stacks that differed only in the tracing's own frames are one.
        if is_of_kernel {
            stacks = merge_stacks(stacks, Sameness::Address, true, None);
        }
        stacks.extend(merge_stacks(overflow, Sameness::Address, false, None));
        stacks
    }

    /// For what is true of this report only.
    pub fn warn(&self, report: &mut Report, warning: String) {
        self.log.print_warning(&warning);
        report.warnings.push(warning);
    }
}
