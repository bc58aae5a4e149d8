//! Each stack's outstanding bytes over time, and how steadily they grow.
//!
//! This file keeps the record. `floor` finds the rate if every block was seen, and `sampled` if
//! only some were.

mod cohorts;
mod floor;
mod sampled;
#[cfg(test)]
mod tests;

use super::{Block, Time};
use crate::analysis::stacks::StackIndex;
use crate::model::{Rate, Trend, Weight};
use cohorts::Cohorts;
use std::ops::Range;
use std::time::Duration;

const FIRST_STEP: Duration = Duration::from_millis(20);
/// At this many readings, neighbours are merged and the step doubles.
const MOST_READINGS: usize = 96;
/// The trace is divided into this many parts. The first is warm-up, and a leak grows in each of the
/// others.
const PARTS: usize = 6;
/// A buffer's successor has this long to appear. It takes microseconds, unless its thread is kept
/// off the CPU.
const TIME_TO_REPLACE: Duration = Duration::from_millis(250);

/// Why a block no longer counts.
#[derive(Clone, Copy, PartialEq)]
pub enum Release {
    Freed,
    /// By realloc, whose new block comes next.
    Resized,
    /// It has just been counted anew, with another weight or in pieces, or thinning has dropped it.
    Recounted,
}

/// A stack's outstanding bytes at the end of a step.
#[derive(Clone, Copy, Default)]
struct Reading {
    bytes: u64,
    /// The least within the step.
    low: u64,
}

/// Bytes that were released, but may be about to come back as a larger block. A buffer that grows
/// is gone for an instant each time, and if that counted, the least that its stack holds would
/// never rise.
#[derive(Clone, Copy)]
struct Replacing {
    bytes: u64,
    is_realloc: bool,
    deadline: Duration,
}

/// One stack's outstanding bytes.
#[derive(Clone, Default)]
struct History {
    /// The reading that will be taken next.
    now: Reading,
    replacing: Option<Replacing>,
    /// Empty as long as it has been zero at every reading.
    readings: Vec<Reading>,
    /// Kept only if blocks may be sampled.
    cohorts: Cohorts,
}

impl History {
    fn held(&self) -> u64 {
        self.now
            .bytes
            .saturating_add(self.replacing.map_or(0, |it| it.bytes))
    }

    fn note_low(&mut self) {
        self.now.low = self.now.low.min(self.held());
    }

    fn give_up_replacing(&mut self, now: Duration) {
        self.replacing.take_if(|it| it.deadline < now);
        self.note_low();
    }

    fn add(&mut self, bytes: u64, now: Duration) {
        self.give_up_replacing(now);
        match self.replacing.take() {
            // Several threads can each be in a realloc.
            Some(old) if old.is_realloc && bytes < old.bytes => {
                self.replacing = Some(Replacing {
                    bytes: old.bytes - bytes,
                    ..old
                });
            }
            // After a free, only a larger block is taken for the same buffer.
            Some(old) if !old.is_realloc && bytes <= old.bytes => self.note_low(),
            _ => {}
        }
        self.now.bytes = self.now.bytes.saturating_add(bytes);
    }

    fn subtract(&mut self, bytes: u64, release: Release, now: Duration) {
        self.give_up_replacing(now);
        self.now.bytes = self.now.bytes.saturating_sub(bytes);
        let is_realloc = release == Release::Resized;
        let was_only_block = release == Release::Freed && self.now.bytes == 0;
        match &mut self.replacing {
            Some(replacing) if is_realloc => {
                replacing.bytes = replacing.bytes.saturating_add(bytes)
            }
            None if is_realloc || was_only_block => {
                self.replacing = Some(Replacing {
                    bytes,
                    is_realloc,
                    deadline: now + TIME_TO_REPLACE,
                });
            }
            _ => {}
        }
        self.note_low();
    }
}

pub struct Growth {
    /// The time between readings.
    step: Duration,
    /// How many readings there are so far.
    taken: usize,
    now: Duration,
    /// By stack index.
    histories: Vec<History>,
    /// The stack whose block a realloc has just released.
    resized_from: Option<StackIndex>,
    /// If blocks may be sampled: the fewest bytes for each sample.
    least_interval: Option<u64>,
    /// By step: the most bytes for each sample.
    intervals: [f64; MOST_READINGS],
}

impl Growth {
    pub fn new(least_interval: Option<u64>) -> Self {
        Self {
            step: FIRST_STEP,
            taken: 0,
            now: Duration::ZERO,
            histories: Vec::new(),
            resized_from: None,
            least_interval,
            intervals: [0.0; MOST_READINGS],
        }
    }

    fn history(&mut self, stack: StackIndex) -> &mut History {
        if self.histories.len() <= stack as usize {
            self.histories
                .resize_with(stack as usize + 1, History::default);
        }
        &mut self.histories[stack as usize]
    }

    /// The step that this time is in.
    fn step_at(&self, time: Duration) -> usize {
        ((time.as_millis() / self.step.as_millis()) as usize).min(self.taken)
    }

    fn step_of(&self, time: Time) -> usize {
        self.step_at(Duration::from_millis(10 * u64::from(time)))
    }

    pub(super) fn add(&mut self, block: Block, weight: Weight) {
        let now = self.now;
        let bytes = weight.bytes(block.size());
        self.follow_buffer(block.stack, bytes);
        self.history(block.stack).add(bytes, now);
        if self.least_interval.is_some() {
            let born = self.step_of(block.born);
            self.intervals[born] = self.intervals[born].max(weight.interval(block.size()));
            self.history(block.stack)
                .cohorts
                .add(born, block.size(), weight);
        }
    }

    /// A buffer that several places append to belongs to whichever has enlarged it last. If it is
    /// all that either stack holds, its history goes with it.
    fn follow_buffer(&mut self, to: StackIndex, bytes: u64) {
        let Some(from) = self.resized_from.take().filter(|&from| from != to) else {
            return;
        };
        let old = self.history(from);
        let was_only_block =
            old.now.bytes == 0 && old.replacing.is_some_and(|old| old.bytes < bytes);
        if was_only_block && self.history(to).now.bytes == 0 {
            self.histories.swap(from as usize, to as usize);
        }
    }

    /// The block's process has been traced `since` then.
    pub(super) fn subtract(
        &mut self,
        block: Block,
        weight: Weight,
        release: Release,
        since: Duration,
    ) {
        let now = self.now;
        self.resized_from = (release == Release::Resized).then_some(block.stack);
        self.history(block.stack)
            .subtract(weight.bytes(block.size()), release, now);
        if self.least_interval.is_some() {
            let born = self.step_of(block.born);
            let halfway = self.step_at((since + now) / 2);
            let cohorts = &mut self.history(block.stack).cohorts;
            cohorts.remove(born, block.size(), weight);
            if release != Release::Recounted {
                cohorts.note_freed(born..halfway, block.size(), weight);
            }
        }
    }

    #[cfg(test)]
    pub fn level(&self, stack: StackIndex) -> u64 {
        self.histories
            .get(stack as usize)
            .map_or(0, |history| history.now.bytes)
    }

    pub fn forget(&mut self, stacks: &[StackIndex]) {
        for &stack in stacks {
            if let Some(history) = self.histories.get_mut(stack as usize) {
                *history = History::default();
            }
        }
    }

    /// Takes the readings that are due before `at`.
    pub fn advance(&mut self, at: Duration) {
        while at >= self.step * (self.taken as u32 + 1) {
            self.take_readings();
            if self.taken == MOST_READINGS {
                self.halve_readings();
            }
        }
        self.now = self.now.max(at);
    }

    fn take_readings(&mut self) {
        let now = self.step * (self.taken as u32 + 1);
        for history in &mut self.histories {
            history.give_up_replacing(now);
            if history.now.bytes == 0 && history.readings.is_empty() {
                continue;
            }
            // A stack's first reading that is not zero needs the zeros before it.
            history.readings.resize(self.taken, Reading::default());
            history.readings.push(history.now);
            history.now.low = history.held();
        }
        self.taken += 1;
    }

    /// Makes one reading of each two, so that a long trace takes no more memory than a short one.
    fn halve_readings(&mut self) {
        self.taken /= 2;
        self.step *= 2;
        for history in &mut self.histories {
            let (pairs, _) = history.readings.as_chunks();
            history.readings = pairs
                .iter()
                .map(|[first, second]| Reading {
                    bytes: second.bytes,
                    low: first.low.min(second.low),
                })
                .collect();
            history.cohorts.halve_steps();
        }
        let (pairs, _) = self.intervals.as_chunks::<2>();
        self.intervals =
            std::array::from_fn(|step| pairs.get(step).map_or(0.0, |pair| pair[0].max(pair[1])));
    }

    /// Over the time for which the stack's process was traced.
    pub fn trend(&self, stack: StackIndex, life: Range<Duration>) -> Trend {
        let unused = History::default();
        let history = self.histories.get(stack as usize).unwrap_or(&unused);
        let seconds = |time: Duration| time.as_millis() as f64 / 1e3;
        let steps = self.step_at(life.start)..self.step_at(life.end);

        let mut readings = Vec::new();
        let mut series = Vec::new();
        for index in steps.clone() {
            let reading = history.readings.get(index).copied().unwrap_or_default();
            readings.push(reading);
            // A reading is taken at the end of its step.
            series.push((seconds(self.step * (index as u32 + 1)), reading.bytes));
        }
        readings.push(history.now);
        series.push((seconds(life.end), history.now.bytes));

        let step_s = self.step.as_secs_f64();
        let rate = match self.interval_after_warm_up(&steps) {
            None => Rate::exact(floor::steady_rate(&readings) / step_s),
            Some(interval) => {
                let record = sampled::Record {
                    readings: &readings,
                    cohorts: &history.cohorts,
                    steps,
                    step_s,
                    interval,
                };
                Rate::estimated(record.estimate())
            }
        };
        Trend { rate, series }
    }

    /// The most bytes for each sample. None if every block was taken.
    fn interval_after_warm_up(&self, steps: &Range<usize>) -> Option<f64> {
        let seen = &self.intervals[steps.start + steps.len() / PARTS..=steps.end];
        let most = seen
            .iter()
            .copied()
            .fold(self.least_interval? as f64, f64::max);
        (most > 1.0).then_some(most)
    }
}
