//! Makes a stack tool's report from a snapshot, by naming its frames.

use super::data::{GrandTotal, OVERFLOW_LABEL, Report, SCHEMA, Stack};
use super::own_code;
use super::transform::{Sameness, merge_stacks};
use crate::log::Log;
use crate::model::{Descriptions, Frame, Hex, RawStack, Row, Source, StackEnd, Summary, ToolName};
use crate::objects::Objects;
use crate::objects::symbols::{Namer, Naming};
use crate::runtimes;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::hash::{BuildHasher, DefaultHasher, Hash, Hasher, RandomState};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

pub struct StackSnapshot {
    pub rows: Vec<Row>,
    /// The files that the rows' frames are in.
    pub objects: Objects,
    pub descriptions: Descriptions,
}

pub struct Builder {
    /// What every report of this trace has in common.
    template: Report,
    trace: Hex,
    reports_built: u64,
    namer: Namer,
    log: Log,
}

/// Completes the sentence "These stacks ...".
fn describe_end(end: StackEnd) -> &'static str {
    match end {
        StackEnd::Complete => "are complete",
        StackEnd::TooDeep => {
            "are deeper than --max-depth (or, in the kernel, 127 or kernel.perf_event_max_stack)"
        }
        StackEnd::NoRule => "end in code with neither unwind rules nor a frame pointer",
        StackEnd::UnsupportedRule => {
            "end at a rule that cannot be followed, or in an unreadable file"
        }
        StackEnd::Unreadable => "end where the stack could not be read",
        StackEnd::NotCode => "end at a return address that is not in code",
        StackEnd::Not64Bit => "are of 32-bit code",
        StackEnd::NoTable => {
            "came before their file's table was loaded, and could not be copied whole"
        }
    }
}

/// The analysis numbers stacks as they come. Reports are merged, so there an id is a hash of the
/// names instead.
fn settle_ids(stacks: &mut [Stack]) {
    let wanted: HashSet<Hex> = stacks
        .iter()
        .flat_map(|it| &it.held_by)
        .flat_map(|it| &it.stacks)
        .copied()
        .collect();
    let mut hashes = HashMap::new();
    for stack in stacks.iter_mut() {
        if let Some(number) = stack.id.take().filter(|number| wanted.contains(number)) {
            let mut hasher = DefaultHasher::new();
            for frame in &stack.frames {
                (frame.name(), &frame.module, &frame.file).hash(&mut hasher);
            }
            stack.id = Some(*hashes.entry(number).or_insert(Hex(hasher.finish())));
        }
    }
    for stack in stacks {
        for part in &mut stack.held_by {
            part.stacks = part
                .stacks
                .iter()
                .filter_map(|number| hashes.get(number).copied())
                .collect();
            part.stacks.sort();
            part.stacks.dedup();
        }
        stack
            .held_by
            .sort_by(|one, other| one.stacks.cmp(&other.stacks));
    }
}

/// Tells the tool's PID namespace from every other, on any machine. Its number alone is the same at
/// each boot.
fn pid_namespace() -> Option<Hex> {
    let boot = procfs::sys::kernel::random::boot_id().ok()?;
    let start_of_boot = u64::from_str_radix(boot.get(..8)?, 16).ok()?;
    Some(Hex(
        start_of_boot << 32 | std::fs::metadata("/proc/self/ns/pid").ok()?.ino()
    ))
}

impl Builder {
    pub fn new(template: Report, naming: &Naming, log: &Log) -> Self {
        let host = crate::target::host_name();
        let template = Report {
            schema: SCHEMA,
            host,
            pid_namespace: pid_namespace(),
            weight: Some(template.weight()),
            note: template.note_on_source(),
            ..template
        };
        let trace = Hex(RandomState::new().hash_one(()));
        Self {
            template,
            trace,
            reports_built: 0,
            namer: Namer::new(naming, runtimes::is_interpreter, log.clone()),
            log: log.clone(),
        }
    }

    /// For a trace whose rows have times.
    pub fn with_times(mut self) -> Self {
        self.template.totals.time_ns = Some(0);
        self
    }

    /// `if_empty` says why there may be no rows.
    pub fn build(&mut self, snapshot: StackSnapshot, summary: &Summary, if_empty: &str) -> Report {
        let mut spaces = snapshot
            .rows
            .iter()
            .filter_map(|row| row.stack.as_ref()?.space.as_ref());
        if self.template.source() == Source::Calls
            && let Some(runtime) =
                spaces.find_map(|space| snapshot.descriptions.get(&space.id)?.runtime_with_pools())
            && let Some(warning) = runtimes::pools_warning(runtime, "-p PID")
        {
            self.log.warn(warning);
        }
        let mut stacks = self.name_stacks(snapshot);
        let sample = self.template.sample.max(summary.sample);
        if sample.is_none() {
            for stack in &mut stacks {
                stack.bytes_variance = None;
            }
        }
        let variance = stacks
            .iter()
            .filter_map(|stack| stack.bytes_variance)
            .reduce(|sum, more| sum + more);
        // Where no sample is left at all, there still may be something. Counts that BPF adds up
        // have no variance.
        let has_variance = summary.sample.is_some()
            || (sample.is_some() && self.template.tool == ToolName::MemLeak);
        let variance = variance.or(has_variance.then_some(0.0));
        self.reports_built += 1;
        let mut report = Report {
            duration_s: summary.seconds(),
            totals: GrandTotal::new(
                stacks.iter().map(Stack::totals).sum(),
                self.template.has_times(),
                variance,
            ),
            estimated: sample.is_some(),
            sample,
            unwatched: summary.losses.unwatched.clone(),
            total_stacks: stacks.len() as u64,
            lost: summary.losses.lost,
            joined_late: summary.losses.late,
            stopped_early: summary.stopped_early,
            target: Some(summary.target.clone()),
            start_time: Some(humantime::format_rfc3339_seconds(summary.start_time).to_string()),
            start_ms: summary
                .start_time
                .duration_since(UNIX_EPOCH)
                .ok()
                .map(|time| time.subsec_millis() as u16),
            end_time: summary.stamp(),
            trace: summary.is_one_of_several.then_some(self.trace),
            number: summary.is_one_of_several.then_some(self.reports_built),
            occasion: summary.occasion.clone(),
            delta: summary.is_delta(),
            warnings: [
                self.log.warnings(summary.is_delta()),
                summary.losses.warnings.clone(),
            ]
            .concat(),
            stacks,
            ..self.template.clone()
        };
        // A quiet interval needs no explaining.
        if report.stacks.is_empty()
            && !(summary.is_delta() && summary.is_one_of_several && summary.matched)
        {
            self.warn(&mut report, summary.why_empty(if_empty));
        }
        report
    }

    pub fn name_stacks(
        &mut self,
        StackSnapshot {
            rows,
            objects,
            descriptions,
        }: StackSnapshot,
    ) -> Vec<Stack> {
        let raw_stacks: Vec<&RawStack> =
            rows.iter().filter_map(|row| row.stack.as_deref()).collect();
        let is_of_kernel = matches!(self.template.source(), Source::Kernel | Source::Kmalloc);
        // This has one list of frames for each row that has a stack, in the order of the rows.
        let mut named_frames = self
            .namer
            .name(&raw_stacks, &objects, &descriptions)
            .into_iter();
        self.log_stack_ends(&rows);

        let mut stacks = Vec::with_capacity(rows.len());
        let mut overflow = Vec::new();
        let mut shortfalls = BTreeSet::new();
        for row in rows {
            let mut stack = Stack {
                bytes: row.totals.bytes,
                count: row.totals.count,
                time_ns: self.template.has_times().then_some(row.totals.time_ns),
                bytes_variance: row.variance.map(f64::round),
                baseline: row.before,
                histogram: row.histogram,
                oldest_s: row.oldest_s,
                growth: row.trend,
                leak: row.leak,
                id: row.id,
                pinned_bytes: row.pinned_bytes,
                held_by: row.held_by,
                holders: row.holders,
                ..Stack::default()
            };
            if let Some(raw) = row.stack {
                stack.pid = raw.space.as_ref().map(|space| space.pid);
                let process = raw
                    .space
                    .as_ref()
                    .and_then(|space| descriptions.get(&space.id));
                stack.comm = process.map(|process| process.comm.clone());
                stack.kind = raw.memory.as_ref().map(|memory| memory.kind);
                stack.cache = raw.memory.as_ref().and_then(|memory| memory.cache.clone());
                stack.frames = named_frames.next().unwrap_or_default();
                let mut in_use = process.iter().flat_map(|process| &process.runtimes);
                let shortfall =
                    in_use.find_map(|runtime| runtimes::shortfall(runtime, &stack.frames));
                stack.complete = raw.end == StackEnd::Complete && shortfall.is_none();
                shortfalls.extend(shortfall);
                stacks.push(stack);
            } else {
                stack.frames = vec![Frame::label(OVERFLOW_LABEL).into()];
                overflow.push(stack);
            }
        }
        for warning in shortfalls {
            self.log.warn(warning);
        }
        settle_ids(&mut stacks);
        // Naming drops the tracing's own frames, so kernel stacks that differed only in those are
        // now equal.
        if is_of_kernel {
            stacks = merge_stacks(stacks, Sameness::Address, true, None);
        }
        stacks.extend(merge_stacks(overflow, Sameness::Address, false, None));
        stacks
    }

    /// For each stack, the innermost frame of the program's own code.
    pub fn own_frames(
        &mut self,
        stacks: &[&RawStack],
        objects: &Objects,
        descriptions: &Descriptions,
    ) -> Vec<Arc<Frame>> {
        let own_frame = |frames| {
            let stack = Stack {
                frames,
                ..Stack::default()
            };
            let frame = own_code::own_frame(&stack, |frame| own_code::owner(frame));
            frame.cloned().unwrap_or_default()
        };
        let named = self.namer.name(stacks, objects, descriptions);
        named.into_iter().map(own_frame).collect()
    }

    /// Says with `-v` how many stacks end in each way.
    fn log_stack_ends(&self, rows: &[Row]) {
        #[derive(Default)]
        struct EndTotals {
            stacks: u64,
            count: u64,
        }
        let mut ends = BTreeMap::<StackEnd, EndTotals>::new();
        for row in rows {
            if let Some(stack) = &row.stack {
                let totals = ends.entry(stack.end).or_default();
                totals.stacks += 1;
                totals.count += row.totals.count;
            }
        }
        for (end, EndTotals { stacks, count }) in ends {
            self.log.detail(&format!(
                "{stacks} stacks, with a count of {count}, {}",
                describe_end(end)
            ));
        }
    }

    /// Warns of something that is true of this report only, so later reports do not repeat it.
    pub fn warn(&self, report: &mut Report, warning: String) {
        self.log.print_warning(&warning);
        report.warnings.push(warning);
    }
}
