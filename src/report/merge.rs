//! Makes one stack of several, and one report of several.

use super::{Report, Stack};
use crate::model::{Bucket, Frame, Leak, Totals, Trend};
use anyhow::{Result, ensure};
use foldhash::HashMap;
use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

/// What makes two frames the same.
#[derive(Clone, Copy, PartialEq)]
pub enum Sameness {
    /// The same call instruction.
    Address,
    Line,
    /// Holds across restarts, hosts and rebuilds.
    Function,
}

#[derive(PartialEq, Eq, Hash)]
struct Key {
    pid: Option<i32>,
    leak: Option<Leak>,
    cut: bool,
    frames: Vec<u32>,
}

/// Numbers the distinct frames, so that comparing stacks compares no strings.
struct Keys {
    sameness: Sameness,
    numbers: HashMap<Frame, u32>,
    /// Holds the frame, so that its address is not used again.
    by_pointer: HashMap<*const Frame, (Arc<Frame>, u32)>,
}

impl Keys {
    fn number(&mut self, frame: &Arc<Frame>) -> u32 {
        if let Some((_, number)) = self.by_pointer.get(&Arc::as_ptr(frame)) {
            return *number;
        }
        let named = Frame { kind: frame.kind, ..Frame::label(&frame.name()) };
        let essence = match self.sameness {
            Sameness::Address => (**frame).clone(),
            Sameness::Line if frame.line.is_some() => Frame { file: frame.file.clone(), line: frame.line, ..named },
            Sameness::Line => Frame { symbol_offset: frame.symbol_offset, ..named },
            Sameness::Function => named,
        };
        let next = self.numbers.len() as u32;
        let number = *self.numbers.entry(essence).or_insert(next);
        if Arc::strong_count(frame) > 1 {
            self.by_pointer.insert(Arc::as_ptr(frame), (frame.clone(), number));
        }
        number
    }
}

/// Frames beyond `depth` are dropped first.
pub fn merge_stacks(stacks: Vec<Stack>, sameness: Sameness, by_process: bool, depth: Option<usize>) -> Vec<Stack> {
    let mut keys = Keys { sameness, numbers: HashMap::default(), by_pointer: HashMap::default() };
    let (mut places, mut merged) = (HashMap::default(), Vec::<Stack>::new());
    for mut stack in stacks {
        let depth = depth.unwrap_or(usize::MAX);
        stack.frames.truncate(depth);
        let frames = stack.frames.iter().map(|frame| keys.number(frame)).collect();
        let cut = !stack.complete && stack.frames.len() < depth;
        match places.entry(Key { pid: stack.pid.filter(|_| by_process), leak: stack.leak, cut, frames }) {
            Entry::Occupied(place) => absorb(&mut merged[*place.get()], stack),
            Entry::Vacant(place) => {
                place.insert(merged.len());
                merged.push(stack);
            }
        }
    }
    merged
}

fn agreed<T: PartialEq + Clone>(one: &Option<T>, other: &Option<T>) -> Option<T> {
    one.clone().filter(|_| one == other)
}

fn either<T>(one: Option<T>, other: Option<T>, both: impl FnOnce(T, T) -> T) -> Option<T> {
    match (one, other) {
        (Some(one), Some(other)) => Some(both(one, other)),
        (one, other) => one.or(other),
    }
}

/// Details on which the two differ become unknown. A stack from the baseline has no say in them.
fn absorb(stack: &mut Stack, other: Stack) {
    if other.count > 0 || stack.count == 0 {
        (stack.pid, stack.comm) = (agreed(&stack.pid, &other.pid), agreed(&stack.comm, &other.comm));
        for (frame, other) in stack.frames.iter_mut().zip(&other.frames).filter(|(frame, other)| frame != other) {
            *frame = Arc::new(Frame {
                address: agreed(&frame.address, &other.address),
                offset: agreed(&frame.offset, &other.offset).or(frame.offset.filter(|_| frame.function.is_none())),
                line: agreed(&frame.line, &other.line),
                build_id: agreed(&frame.build_id, &other.build_id),
                symbol_offset: agreed(&frame.symbol_offset, &other.symbol_offset),
                symbol_size: agreed(&frame.symbol_size, &other.symbol_size),
                ..(**frame).clone()
            });
        }
    }
    Totals { bytes: stack.bytes, count: stack.count } = stack.totals() + other.totals();
    stack.complete &= other.complete;
    stack.may_be_overstated |= other.may_be_overstated;
    stack.oldest_s = either(stack.oldest_s, other.oldest_s, f64::max);
    stack.baseline = either(stack.baseline, other.baseline, std::ops::Add::add);
    stack.growth = either(stack.growth.take(), other.growth, add_growth);

    let mut buckets = BTreeMap::<u64, u64>::new();
    for bucket in stack.histogram.iter().chain(&other.histogram) {
        let count = buckets.entry(bucket.size).or_default();
        *count = count.saturating_add(bucket.count);
    }
    stack.histogram = buckets.into_iter().map(|(size, count)| Bucket { size, count }).collect();
}

/// The sum has the longer series's times.
fn add_growth(one: Trend, other: Trend) -> Trend {
    let bytes_per_s = one.bytes_per_s + other.bytes_per_s;
    let (mut series, shorter) =
        if one.series.len() >= other.series.len() { (one.series, other.series) } else { (other.series, one.series) };
    for (time, bytes) in &mut series {
        let before = &shorter[..shorter.partition_point(|(at, _)| at <= time)];
        *bytes = bytes.saturating_add(before.last().map_or(0, |sample| sample.1));
    }
    Trend { bytes_per_s, series }
}

fn join(one: Option<String>, other: Option<String>) -> Option<String> {
    either(one, other, |one, other| {
        if one.split(", ").any(|part| part == other) || one == other { one } else { format!("{one}, {other}") }
    })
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
    let words =
        |report: &Report| if report.scope.is_empty() { "everything".into() } else { report.scope.join(" and ") };
    (one.scope != other.scope).then(|| {
        format!("the reports do not count the same things: one has {}, the other {}", words(one), words(other))
    })
}

/// One report from several, such as those of many hosts.
pub fn merge_reports(reports: Vec<Report>) -> Result<Report> {
    let several = reports.len() > 1;
    let mut reports = reports.into_iter();
    let mut all = reports.next().unwrap_or_default();
    for report in reports {
        check_comparable(&all, &report)?;
        all.warnings.extend(scope_warning(&all, &report));
        all.totals += report.totals;
        all.baseline = either(all.baseline, report.baseline, std::ops::Add::add);
        all.lost.events = all.lost.events.saturating_add(report.lost.events);
        all.lost.stacks = all.lost.stacks.saturating_add(report.lost.stacks);
        all.joined_late = all.joined_late.saturating_add(report.joined_late);
        all.duration_s = all.duration_s.max(report.duration_s);
        all.estimated |= report.estimated;
        all.sample = all.sample.max(report.sample);
        all.stopped_early |= report.stopped_early;
        all.depth = either(all.depth, report.depth, usize::min);
        all.start_time = either(all.start_time, report.start_time, String::min);
        (all.host, all.target) = (join(all.host, report.host), join(all.target, report.target));
        all.processes.extend(report.processes);
        all.suppressed.extend(report.suppressed);
        all.stacks.extend(report.stacks);
        for (list, more) in [(&mut all.warnings, report.warnings), (&mut all.scope, report.scope)] {
            let new: Vec<String> = more.into_iter().filter(|line| !list.contains(line)).collect();
            list.extend(new);
        }
    }
    if several {
        all.stacks = merge_stacks(all.stacks, Sameness::Function, false, all.depth);
        all.total_stacks = all.stacks.len() as u64;
    }
    Ok(all)
}
