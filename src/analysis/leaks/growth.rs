//! Each stack's outstanding bytes over time, and how steadily they grow.
//!
//! A stack's floor at some moment is the least that it holds from then on. A cache's floor
//! stops rising when the cache is full, and a sawtooth's rises only in its last tooth. A
//! leak's rises in every part of the trace.

use crate::analysis::stacks::StackIndex;
use crate::model::Trend;
use std::ops::Range;
use std::time::Duration;

const FIRST_STEP: Duration = Duration::from_millis(20);
/// At this many samples, neighbours are merged and the step doubles.
const MOST_SAMPLES: usize = 96;
const PARTS: usize = 6;

#[derive(Clone, Copy, Default)]
struct Sample {
    bytes: u64,
    /// The least since the sample before.
    low: u64,
}

#[derive(Clone, Default)]
struct Level {
    now: Sample,
    /// Empty as long as it has been zero at every sample.
    samples: Vec<Sample>,
}

pub struct Growth {
    step: Duration,
    taken: usize,
    levels: Vec<Level>,
}

impl Default for Growth {
    fn default() -> Self {
        Self { step: FIRST_STEP, taken: 0, levels: Vec::new() }
    }
}

impl Growth {
    fn now(&mut self, stack: StackIndex) -> &mut Sample {
        if self.levels.len() <= stack as usize {
            self.levels.resize_with(stack as usize + 1, Level::default);
        }
        &mut self.levels[stack as usize].now
    }

    pub(super) fn add(&mut self, stack: StackIndex, bytes: u64) {
        self.now(stack).bytes += bytes;
    }

    pub(super) fn subtract(&mut self, stack: StackIndex, bytes: u64) {
        let now = self.now(stack);
        now.bytes = now.bytes.saturating_sub(bytes);
        now.low = now.low.min(now.bytes);
    }

    #[cfg(test)]
    pub fn level(&self, stack: StackIndex) -> u64 {
        self.levels.get(stack as usize).map_or(0, |level| level.now.bytes)
    }

    pub fn forget(&mut self, stacks: &[StackIndex]) {
        for &stack in stacks {
            if let Some(level) = self.levels.get_mut(stack as usize) {
                *level = Level::default();
            }
        }
    }

    /// Takes the samples that are due before `at`.
    pub fn advance(&mut self, at: Duration) {
        while at >= self.step * (self.taken as u32 + 1) {
            self.taken += 1;
            for level in self.levels.iter_mut().filter(|level| level.now.bytes > 0 || !level.samples.is_empty()) {
                level.samples.resize(self.taken - 1, Sample::default());
                level.samples.push(level.now);
                level.now.low = level.now.bytes;
            }
            if self.taken == MOST_SAMPLES {
                (self.taken, self.step) = (self.taken / 2, self.step * 2);
                for level in &mut self.levels {
                    let pairs = level.samples.as_chunks().0.iter();
                    level.samples =
                        pairs.map(|[first, second]| Sample { low: first.low.min(second.low), ..*second }).collect();
                }
            }
        }
    }

    /// Over the time for which the stack's process was traced.
    pub fn trend(&self, stack: StackIndex, life: Range<Duration>) -> Trend {
        let level = self.levels.get(stack as usize).cloned().unwrap_or_default();
        let index = |time: Duration| ((time.as_nanos() / self.step.as_nanos()) as usize).min(self.taken);
        let sample = |index: usize| level.samples.get(index).copied().unwrap_or_default();
        let samples: Vec<Sample> = (index(life.start)..index(life.end)).map(sample).chain([level.now]).collect();
        let times =
            (index(life.start) as u32 + 1..=index(life.end) as u32).map(|count| self.step * count).chain([life.end]);
        let series = times.zip(&samples).map(|(time, sample)| (time.as_millis() as f64 / 1e3, sample.bytes)).collect();
        Trend { bytes_per_s: (steady_rate(&samples) / self.step.as_secs_f64() * 10.0).round() / 10.0, series }
    }
}

/// Bytes a step: the floor's rise in the median part, but at most twice that in the slowest. The first
/// part is left out as warm-up, and the last sample because its step is not whole.
fn steady_rate(samples: &[Sample]) -> f64 {
    let Some(last) = samples.len().checked_sub(2).filter(|&last| last >= PARTS) else { return 0.0 };
    let floor = |at: usize| samples[at + 1..].iter().map(|sample| sample.low).min().unwrap_or(0);
    let edge = |part: usize| last * part / PARTS;
    let rate = |from: usize, to: usize| {
        floor(edge(to)).saturating_sub(floor(edge(from))) as f64 / (edge(to) - edge(from)) as f64
    };
    let mut rates: Vec<f64> = (1..PARTS).map(|part| rate(part, part + 1)).collect();
    rates.sort_by(f64::total_cmp);
    rates[rates.len() / 2].min(2.0 * rates[0])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rate(bytes_at: impl Fn(u64) -> u64) -> f64 {
        let mut growth = Growth::default();
        for ms in 0..10_000 {
            growth.advance(Duration::from_millis(ms));
            let (was, is) = (growth.level(1), bytes_at(ms));
            if is > was { growth.add(1, is - was) } else { growth.subtract(1, was - is) }
        }
        let result = growth.trend(1, Duration::ZERO..Duration::from_secs(10));
        assert!((MOST_SAMPLES / 2..=MOST_SAMPLES).contains(&result.series.len()));
        assert_eq!(result.series.last(), Some(&(10.0, bytes_at(9999))));
        result.bytes_per_s
    }

    #[test]
    fn only_steady_growth_has_a_rate() {
        assert_eq!(rate(|ms| ms * 2), 2000.0);
        assert_eq!(rate(|ms| ms.min(7000) * 1000), 0.0, "a cache");
        for period in [37, 1000, 3300, 6000] {
            assert_eq!(rate(|ms| ms % period * 1000), 0.0, "a sawtooth of {period} ms");
        }
        assert!((1500.0..2500.0).contains(&rate(|ms| ms * 2 + ms % 100 * 1000)), "a leak under a sawtooth");
    }
}
