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
/// The trace is divided into this many parts, to see whether the floor rises in each.
const PARTS: usize = 6;

#[derive(Clone, Copy, Default)]
struct Sample {
    bytes: u64,
    /// The least since the sample before.
    low: u64,
}

/// One stack's outstanding bytes.
#[derive(Clone, Default)]
struct History {
    /// The sample that will be taken next.
    now: Sample,
    /// Empty as long as it has been zero at every sample.
    samples: Vec<Sample>,
}

pub struct Growth {
    /// The time between samples.
    step: Duration,
    /// How many samples there are so far.
    taken: usize,
    /// By stack index.
    histories: Vec<History>,
}

impl Default for Growth {
    fn default() -> Self {
        Self { step: FIRST_STEP, taken: 0, histories: Vec::new() }
    }
}

impl Growth {
    fn now(&mut self, stack: StackIndex) -> &mut Sample {
        if self.histories.len() <= stack as usize {
            self.histories.resize_with(stack as usize + 1, History::default);
        }
        &mut self.histories[stack as usize].now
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
        self.histories.get(stack as usize).map_or(0, |history| history.now.bytes)
    }

    pub fn forget(&mut self, stacks: &[StackIndex]) {
        for &stack in stacks {
            if let Some(history) = self.histories.get_mut(stack as usize) {
                *history = History::default();
            }
        }
    }

    /// Takes the samples that are due before `at`.
    pub fn advance(&mut self, at: Duration) {
        while at >= self.step * (self.taken as u32 + 1) {
            self.take_sample();
            if self.taken == MOST_SAMPLES {
                self.halve_samples();
            }
        }
    }

    fn take_sample(&mut self) {
        for history in &mut self.histories {
            if history.now.bytes == 0 && history.samples.is_empty() {
                continue;
            }
            // A stack's first sample that is not zero needs the zeros before it.
            history.samples.resize(self.taken, Sample::default());
            history.samples.push(history.now);
            history.now.low = history.now.bytes;
        }
        self.taken += 1;
    }

    /// Makes one sample of each two, so that a long trace takes no more memory than a short one.
    fn halve_samples(&mut self) {
        self.taken /= 2;
        self.step *= 2;
        for history in &mut self.histories {
            let (pairs, _) = history.samples.as_chunks();
            history.samples = pairs
                .iter()
                .map(|[first, second]| Sample { bytes: second.bytes, low: first.low.min(second.low) })
                .collect();
        }
    }

    /// Over the time for which the stack's process was traced.
    pub fn trend(&self, stack: StackIndex, life: Range<Duration>) -> Trend {
        let history = self.histories.get(stack as usize).cloned().unwrap_or_default();
        let taken_by = |time: Duration| ((time.as_nanos() / self.step.as_nanos()) as usize).min(self.taken);
        let seconds = |time: Duration| time.as_millis() as f64 / 1e3;

        let mut samples = Vec::new();
        let mut series = Vec::new();
        for index in taken_by(life.start)..taken_by(life.end) {
            let sample = history.samples.get(index).copied().unwrap_or_default();
            samples.push(sample);
            // A sample is taken at the end of its step.
            series.push((seconds(self.step * (index as u32 + 1)), sample.bytes));
        }
        samples.push(history.now);
        series.push((seconds(life.end), history.now.bytes));

        let bytes_per_s = steady_rate(&samples) / self.step.as_secs_f64();
        Trend { bytes_per_s: (bytes_per_s * 10.0).round() / 10.0, series }
    }
}

/// Bytes a step: the floor's rise in the median part, but at most twice that in the slowest. The first
/// part is left out as warm-up, and the last sample because its step is not whole.
fn steady_rate(samples: &[Sample]) -> f64 {
    let last = samples.len().saturating_sub(2);
    if last < PARTS {
        return 0.0;
    }
    let floor = |at: usize| samples[at + 1..].iter().map(|sample| sample.low).min().unwrap_or(0);
    let rate_in = |part: usize| {
        let start = last * part / PARTS;
        let end = last * (part + 1) / PARTS;
        floor(end).saturating_sub(floor(start)) as f64 / (end - start) as f64
    };
    let mut rates: Vec<f64> = (1..PARTS).map(rate_in).collect();
    rates.sort_by(f64::total_cmp);
    let slowest = rates[0];
    let median = rates[rates.len() / 2];
    // The limit makes the rate zero if the floor was flat in any part, as that of a full cache is.
    median.min(2.0 * slowest)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rate(bytes_at: impl Fn(u64) -> u64) -> f64 {
        let mut growth = Growth::default();
        for ms in 0..10_000 {
            growth.advance(Duration::from_millis(ms));
            let was = growth.level(1);
            let is = bytes_at(ms);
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
