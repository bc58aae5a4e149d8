//! Makes one stack of several, and one report of several.

use crate::model::{Bucket, Frame, KernelKind, Leak, StackHolder, Totals, Trend};
use crate::report::data::history::add_steps;
use crate::report::data::{GrandTotal, Report, Span, Stack};
use crate::text::file_name;
use anyhow::{Result, ensure};
use foldhash::{HashMap, HashSet};
use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::ops::Add;
use std::sync::Arc;

/// What makes two frames the same.
#[derive(Clone, Copy, PartialEq)]
pub enum Sameness {
    /// The same call instruction.
    Address,
    /// The same source line, or the same place in the function if the line is unknown.
    Line,
    /// The same function name. This holds across restarts, hosts and rebuilds.
    Function,
}

/// Stacks with equal keys are merged.
#[derive(PartialEq, Eq, Hash)]
struct Key {
    /// None if stacks of different processes may be merged.
    pid: Option<i32>,
    leak: Option<Leak>,
    /// The kind of kernel memory, and its cache. They part only stacks of the same trace, since
    /// another kernel has other caches, and an older report has none.
    memory: Option<(Option<KernelKind>, Option<String>)>,
    /// Whether unwinding stopped before the wanted depth.
    is_cut: bool,
    /// Numbers from `FrameNumbers`.
    frames: Vec<u32>,
}

impl Key {
    fn of(stack: &Stack, numbers: &mut FrameNumbers, by_process: bool, depth: usize) -> Self {
        Self {
            pid: if by_process { stack.pid } else { None },
            leak: stack.leak,
            memory: (numbers.sameness == Sameness::Address)
                .then(|| (stack.kind, stack.cache.clone())),
            is_cut: !stack.complete && stack.frames.len() < depth,
            frames: stack
                .frames
                .iter()
                .take(depth)
                .map(|frame| numbers.number(frame))
                .collect(),
        }
    }
}

/// Numbers the distinct frames, so that comparing stacks compares no strings.
pub(super) struct FrameNumbers {
    sameness: Sameness,
    by_identity: HashMap<Frame, u32>,
    /// A cache for frames that stacks share. It keeps each frame alive, so that its address is not
    /// used again.
    by_pointer: HashMap<*const Frame, (Arc<Frame>, u32)>,
}

impl FrameNumbers {
    pub fn new(sameness: Sameness) -> Self {
        Self {
            sameness,
            by_identity: HashMap::default(),
            by_pointer: HashMap::default(),
        }
    }

    /// From 0, in the order in which frames are first seen.
    pub fn number(&mut self, frame: &Arc<Frame>) -> u32 {
        if let Some((_, number)) = self.by_pointer.get(&Arc::as_ptr(frame)) {
            return *number;
        }
        let next = self.by_identity.len() as u32;
        let number = *self
            .by_identity
            .entry(identity(frame, self.sameness))
            .or_insert(next);
        // A frame with a single owner will not be seen again.
        if Arc::strong_count(frame) > 1 {
            self.by_pointer
                .insert(Arc::as_ptr(frame), (frame.clone(), number));
        }
        number
    }
}

/// The frame with only the fields that `sameness` compares.
fn identity(frame: &Frame, sameness: Sameness) -> Frame {
    let named = Frame {
        kind: frame.kind,
        ..Frame::label(&frame.distinct_name())
    };
    match sameness {
        Sameness::Address => frame.clone(),
        Sameness::Line if frame.line.is_some() => Frame {
            file: frame.file.clone(),
            line: frame.line,
            ..named
        },
        Sameness::Line => Frame {
            symbol_offset: frame.symbol_offset,
            ..named
        },
        Sameness::Function => named,
    }
}

/// Merges the stacks that are the same, after dropping the frames beyond `depth`.
/// With `by_process`, stacks of different processes stay apart.
pub fn merge_stacks(
    stacks: Vec<Stack>,
    sameness: Sameness,
    by_process: bool,
    depth: Option<usize>,
) -> Vec<Stack> {
    let depth = depth.unwrap_or(usize::MAX);
    let mut numbers = FrameNumbers::new(sameness);
    let mut merged = Vec::<Stack>::new();
    let mut index_in_merged = HashMap::<Key, usize>::default();
    for mut stack in stacks {
        stack.frames.truncate(depth);
        match index_in_merged.entry(Key::of(&stack, &mut numbers, by_process, depth)) {
            Entry::Occupied(index) => add_stack(&mut merged[*index.get()], stack),
            Entry::Vacant(index) => {
                index.insert(merged.len());
                merged.push(stack);
            }
        }
    }
    merged
}

/// The value if both have the same one, and otherwise None.
fn if_equal<T: PartialEq + Clone>(one: &Option<T>, other: &Option<T>) -> Option<T> {
    if one == other { one.clone() } else { None }
}

/// A file is the same one wherever each host has put it.
fn if_same_file(one: &Option<Arc<str>>, other: &Option<Arc<str>>) -> Option<Arc<str>> {
    one.clone()
        .filter(|_| one.as_deref().map(file_name) == other.as_deref().map(file_name))
}

/// Whichever value there is, or the result of `both` if there are two.
fn combine<T>(one: Option<T>, other: Option<T>, both: impl FnOnce(T, T) -> T) -> Option<T> {
    match (one, other) {
        (Some(one), Some(other)) => Some(both(one, other)),
        (one, other) => one.or(other),
    }
}

fn add_stack(stack: &mut Stack, other: Stack) {
    // A stack from the baseline has a count of zero. Its addresses and lines are those of another
    // run, and must not erase the present ones.
    let only_other_is_from_baseline = other.count == 0 && stack.count > 0;
    if !only_other_is_from_baseline {
        keep_common_details(stack, &other);
    }
    let totals = stack.totals() + other.totals();
    stack.bytes = totals.bytes;
    stack.count = totals.count;
    stack.time_ns = combine(stack.time_ns, other.time_ns, u64::saturating_add);
    stack.bytes_variance = combine(stack.bytes_variance, other.bytes_variance, f64::add);
    stack.complete &= other.complete;
    stack.pinned_bytes = combine(stack.pinned_bytes, other.pinned_bytes, u64::saturating_add);
    stack.id = stack.id.or(other.id);
    stack.held_by.extend(other.held_by);
    add_steps(&mut stack.steps, other.steps);
    if !only_other_is_from_baseline {
        stack.holders.extend(other.holders);
        StackHolder::merge(&mut stack.holders);
    }
    stack.may_be_overstated |= other.may_be_overstated;
    stack.oldest_s = combine(stack.oldest_s, other.oldest_s, f64::max);
    stack.baseline = combine(stack.baseline, other.baseline, Totals::add);
    stack.growth = combine(stack.growth.take(), other.growth, add_growth);
    stack.histogram = add_histograms(&stack.histogram, &other.histogram);
}

/// Details on which the two stacks differ become unknown.
fn keep_common_details(stack: &mut Stack, other: &Stack) {
    stack.pid = if_equal(&stack.pid, &other.pid);
    stack.comm = if_equal(&stack.comm, &other.comm);
    stack.kind = if_equal(&stack.kind, &other.kind);
    stack.cache = if_equal(&stack.cache, &other.cache);
    for (frame, other) in stack.frames.iter_mut().zip(&other.frames) {
        if frame == other {
            continue;
        }
        // A frame without a function is named by its offset, so it must keep that.
        let offset = if frame.function.is_none() {
            frame.offset
        } else {
            if_equal(&frame.offset, &other.offset)
        };
        let file = if_same_file(&frame.file, &other.file);
        *frame = Arc::new(Frame {
            address: if_equal(&frame.address, &other.address),
            offset,
            module: if_same_file(&frame.module, &other.module),
            line: if_equal(&frame.line, &other.line).filter(|_| file == frame.file),
            file,
            build_id: if_equal(&frame.build_id, &other.build_id),
            symbol_offset: if_equal(&frame.symbol_offset, &other.symbol_offset),
            symbol_size: if_equal(&frame.symbol_size, &other.symbol_size),
            ..(**frame).clone()
        });
    }
}

fn add_histograms(one: &[Bucket], other: &[Bucket]) -> Vec<Bucket> {
    let mut count_by_size = BTreeMap::<u64, u64>::new();
    for bucket in one.iter().chain(other) {
        let count = count_by_size.entry(bucket.size).or_default();
        *count = count.saturating_add(bucket.count);
    }
    count_by_size
        .into_iter()
        .map(|(size, count)| Bucket { size, count })
        .collect()
}

/// The sum has the times of the longer series. At each, the shorter one adds its latest sample up
/// to that time.
fn add_growth(one: Trend, other: Trend) -> Trend {
    let rate = one.rate + other.rate;
    let (mut series, shorter) = if one.series.len() >= other.series.len() {
        (one.series, other.series)
    } else {
        (other.series, one.series)
    };
    for (time, bytes) in &mut series {
        let so_far = &shorter[..shorter.partition_point(|(at, _)| at <= time)];
        if let Some((_, latest_bytes)) = so_far.last() {
            *bytes = bytes.saturating_add(*latest_bytes);
        }
    }
    Trend { rate, series }
}

/// Adds a name to a list that commas separate, unless it is already there.
fn add_name(list: String, name: String) -> String {
    let is_listed = list == name || list.split(", ").any(|listed| listed == name);
    if is_listed {
        list
    } else {
        format!("{list}, {name}")
    }
}

/// Adds the lines that `lines` does not have yet.
fn add_new_lines(lines: &mut Vec<String>, mut more: Vec<String>) {
    more.retain(|line| !lines.contains(line));
    lines.extend(more);
}

pub(super) fn check_comparable(one: &Report, other: &Report) -> Result<()> {
    ensure!(
        one.source() == other.source(),
        "one report counts {} and the other {}; use reports of one source",
        one.source(),
        other.source()
    );
    Ok(())
}

pub(super) fn scope_warning(one: &Report, other: &Report) -> Option<String> {
    if one.scope == other.scope {
        return None;
    }
    let words = |report: &Report| {
        if report.scope.is_empty() {
            "everything".into()
        } else {
            report.scope.join(" and ")
        }
    };
    Some(format!(
        "the reports do not count the same things: one has {}, the other {}",
        words(one),
        words(other)
    ))
}

/// One report from several, such as those of many hosts. Their stacks stay apart until they have
/// been filtered, since two with the same functions can be in different files, of which a rule
/// matches only one.
pub fn merge_reports(reports: Vec<Report>) -> Result<Report> {
    let several = reports.len() > 1;
    let lacks_variance = reports
        .iter()
        .any(|report| report.estimated && report.totals.bytes_variance.is_none());
    let has_times = reports.iter().all(Report::has_times);
    let spans = Span::of_merged(&reports);
    let mut reports = reports.into_iter();
    let mut all = reports.next().unwrap_or_default();
    for report in reports {
        check_comparable(&all, &report)?;
        if let Some(warning) = scope_warning(&all, &report) {
            add_new_lines(&mut all.warnings, vec![warning]);
        }
        if all.peak_bytes_high.or(report.peak_bytes_high).is_some() {
            let most = |report: &Report| report.peak_bytes_high.unwrap_or(report.totals.bytes);
            all.peak_bytes_high = Some(most(&all).saturating_add(most(&report)));
        }
        let variance = combine(
            all.totals.bytes_variance,
            report.totals.bytes_variance,
            f64::add,
        );
        all.totals = GrandTotal::new(
            all.totals.plain() + report.totals.plain(),
            has_times,
            variance,
        );
        // The peaks were at different times.
        all.peak_s = None;
        all.timeline = None;
        all.intervals.extend(report.intervals);
        // Two traces of one machine have each seen the same growth.
        all.kernel_counters.clear();
        add_new_lines(&mut all.unwatched, report.unwatched);
        all.baseline = combine(all.baseline, report.baseline, Totals::add);
        all.lost.events = all.lost.events.saturating_add(report.lost.events);
        all.lost.stacks = all.lost.stacks.saturating_add(report.lost.stacks);
        all.joined_late = all.joined_late.saturating_add(report.joined_late);
        all.duration_s = all.duration_s.max(report.duration_s);
        all.estimated |= report.estimated;
        all.sample = all.sample.max(report.sample);
        all.stopped_early |= report.stopped_early;
        all.depth = combine(all.depth, report.depth, usize::min);
        all.start_time = combine(all.start_time, report.start_time, String::min);
        all.start_ms = None;
        all.pid_namespace = None;
        all.end_time = all.end_time.max(report.end_time);
        all.trace = None;
        all.number = None;
        all.occasion = None;
        all.delta &= report.delta;
        all.host = combine(all.host, report.host, add_name);
        all.target = combine(all.target, report.target, add_name);
        all.processes.extend(report.processes);
        all.suppressed.extend(report.suppressed);
        all.stacks.extend(report.stacks);
        all.doubtful.extend(report.doubtful);
        add_new_lines(&mut all.warnings, report.warnings);
        add_new_lines(&mut all.scope, report.scope);
    }
    // An interval that left out one input's error would be too narrow.
    if several && lacks_variance {
        all.totals.bytes_variance = None;
        for stack in &mut all.stacks {
            stack.bytes_variance = None;
        }
    }
    // A time that left out one input would be too short.
    if !has_times {
        for stack in &mut all.stacks {
            stack.time_ns = None;
        }
    }
    if several {
        all.merged_from = spans;
        let mut numbers = FrameNumbers::new(Sameness::Function);
        let depth = all.depth.unwrap_or(usize::MAX);
        let keys: HashSet<Key> = all
            .stacks
            .iter()
            .map(|stack| Key::of(stack, &mut numbers, false, depth))
            .collect();
        all.total_stacks = keys.len() as u64;
    }
    Ok(all)
}
