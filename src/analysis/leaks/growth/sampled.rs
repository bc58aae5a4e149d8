//! The rate of a stack of which only some blocks were seen.
//!
//! The floor is of no use here. The least of many noisy readings is too low, and a slow leak can go
//! a whole part of the trace without a sample. A plain sum of weights is unbiased, so the rate is
//! one: by how much the stack's *old* blocks have grown since warm-up. A block is old once it has
//! lasted for a part of the trace, which leaves out requests in flight, bursts and sawteeth,
//! however large they are.
//!
//! Buffers that grow by realloc never get old, so there are two more ways to find a rate: a line
//! through the readings, and the stairs of a buffer so large that it is always sampled.

use super::cohorts::Cohorts;
use super::{PARTS, Reading, floor};
use crate::model::{RateEstimate, Z_95};
use std::ops::Range;

/// Growth is not steady if a steady leak would have so long a pause less often than this.
const LEAST_CHANCE_OF_PAUSE: f64 = 0.005;
/// It takes about three samples to tell a burst from steady growth.
const FEWEST_FOR_A_BURST: f64 = 2.4;
/// Neighbouring readings are alike, so a line goes through the means of this many stretches of
/// them.
const STRETCHES: usize = 2 * (PARTS - 1);
/// Student's t at 97.5%, for the freedom that a line through those leaves.
const T_95: f64 = 2.31;
/// A line has to rise by this many standard errors, since thousands of stacks may each try their
/// luck.
const CLEAR_RISE: f64 = 4.0;
/// Stairs are timed to a step, which makes about this much of an error in their rate.
const ERROR_OF_STAIRS: f64 = 0.1;

pub struct Record<'a> {
    /// One for each of `steps`, and one for the present.
    pub readings: &'a [Reading],
    pub cohorts: &'a Cohorts,
    pub steps: Range<usize>,
    pub step_s: f64,
    /// The most bytes for each sample.
    pub interval: f64,
}

struct Finding {
    estimate: RateEstimate,
    is_steady: bool,
}

impl Record<'_> {
    pub fn estimate(&self) -> RateEstimate {
        let old = self.growth_of_old_blocks();
        let old_high = old.estimate.interval().1;
        // Where nothing is freed, the old blocks say all that the readings do.
        let line = self.line(old.estimate).filter(|_| self.cohorts.has_freed);
        let old_has_rate = old.is_steady && old.estimate.shows_a_rate();
        if let Some(Finding {
            estimate,
            is_steady: true,
        }) = line
            && (!old_has_rate || estimate.mean > old_high)
        {
            return estimate;
        }
        if old_has_rate {
            return old.estimate;
        }
        if let Some(estimate) = self.stairs(old.estimate.one_sample) {
            return estimate;
        }

        let line_high = line.map_or(0.0, |line| {
            line.estimate.mean + Z_95 * line.estimate.variance.sqrt()
        });
        let nothing = RateEstimate {
            one_sample: old.estimate.one_sample,
            ..RateEstimate::default()
        };
        let hint = if old.is_steady { old.estimate } else { nothing };
        RateEstimate {
            unsteady: (old_high.max(line_high) - hint.interval().1).max(0.0),
            ..hint
        }
    }

    fn warm_up(&self) -> usize {
        self.steps.len() / PARTS
    }

    fn growth_of_old_blocks(&self) -> Finding {
        let start = self.steps.start + self.warm_up();
        let mut window = start..self.steps.end - self.warm_up();
        // If the stack keeps blocks and has never been seen to free one, its young blocks will get
        // old too.
        if !self.cohorts.has_freed && self.cohorts.outstanding(window.clone()).samples >= 2 {
            window.end = self.steps.end;
        }
        let seconds = window.len().max(1) as f64 * self.step_s;
        let gained = self.cohorts.outstanding(window.clone());
        // A cache that replaces its entries slowly gains old blocks too, but it loses as many.
        let lost = self.cohorts.freed_late(start);
        let variance = gained.variance + lost.variance;
        let net = gained.bytes - lost.bytes;
        let estimate = RateEstimate {
            mean: net.max(0.0) / seconds,
            variance: variance / seconds.powi(2),
            one_sample: self.interval / seconds,
            unsteady: 0.0,
        };
        if lost.samples > 0 && net < Z_95 * variance.sqrt() {
            // A difference that is mostly noise is no sum of counts, so it gets the normal
            // distribution's bound.
            let unsteady = estimate.mean + Z_95 * estimate.variance.sqrt();
            let estimate = RateEstimate {
                mean: 0.0,
                variance: 0.0,
                unsteady,
                ..estimate
            };
            return Finding {
                estimate,
                is_steady: false,
            };
        }
        // Blocks from when sampling was denser must not make a pause look less likely than it is.
        let samples = (gained.samples as f64).min(gained.bytes / self.interval);
        Finding {
            estimate,
            is_steady: !estimate.rests_on(FEWEST_FOR_A_BURST)
                || self.is_spread_over(window, samples),
        }
    }

    /// Whether the outstanding blocks came all through the window, and not in a burst or until a
    /// cache was full.
    fn is_spread_over(&self, window: Range<usize>, samples: f64) -> bool {
        let steps = self.cohorts.steps_with_outstanding(window.clone());
        let mut longest_pause = 0;
        let mut pause_start = window.start;
        for &step in steps.iter().chain([&window.end]) {
            longest_pause = longest_pause.max(step - pause_start);
            pause_start = step + 1;
        }
        // Each of the gaps between points that fall at random is this long with a chance of (1 -
        // share)^points.
        let share = longest_pause as f64 / window.len() as f64;
        let chance = (samples + 1.0) * (1.0 - share).powf(samples);
        steps.len() >= 3 && (longest_pause < self.warm_up() || chance >= LEAST_CHANCE_OF_PAUSE)
    }

    /// The least-squares line through the readings after warm-up. None if there are too few.
    fn line(&self, old: RateEstimate) -> Option<Finding> {
        let readings = &self.readings[self.warm_up()..self.steps.len()];
        let length = Some(readings.len() / STRETCHES).filter(|&length| length > 0)?;
        let stretches = readings[readings.len() % STRETCHES..].chunks(length);
        let means: Vec<f64> = stretches
            .map(|it| it.iter().map(|it| it.bytes as f64).sum::<f64>() / length as f64)
            .collect();

        let level = means.iter().sum::<f64>() / STRETCHES as f64;
        let from_middle = |index: usize| index as f64 - (STRETCHES - 1) as f64 / 2.0;
        let points = || {
            means
                .iter()
                .enumerate()
                .map(|(index, mean)| (from_middle(index), mean - level))
        };
        let spread: f64 = points().map(|(x, _)| x * x).sum();
        let slope = points().map(|(x, y)| x * y).sum::<f64>() / spread;
        let scatter =
            points().map(|(x, y)| (y - slope * x).powi(2)).sum::<f64>() / (STRETCHES - 2) as f64;

        let stretch_s = length as f64 * self.step_s;
        let mean = slope / stretch_s;
        // An old sample's error is in every later reading, so it tilts the line without scattering
        // them.
        let variance = scatter / spread * (T_95 / Z_95 / stretch_s).powi(2) + old.variance;
        let parts: Vec<f64> = means
            .chunks(2)
            .map(|pair| (pair[0] + pair[1]) / 2.0)
            .collect();
        let rises_in_each_part = parts.windows(2).all(|pair| pair[1] - pair[0] > slope / 2.0);
        let is_steady = rises_in_each_part && mean > CLEAR_RISE * variance.sqrt();
        Some(Finding {
            estimate: RateEstimate {
                mean,
                variance,
                one_sample: old.one_sample,
                unsteady: 0.0,
            },
            is_steady,
        })
    }

    /// Only for a few blocks that were all but sure to be sampled, since any others make stairs by
    /// chance.
    fn stairs(&self, one_sample: f64) -> Option<RateEstimate> {
        let blocks = self.cohorts.outstanding(..);
        let relative_variance = blocks.variance / blocks.bytes.powi(2);
        if !(1..=4).contains(&blocks.samples) || relative_variance > 0.1 {
            return None;
        }
        let mean = floor::rate_of_stairs(&floor::floors(self.readings))? / self.step_s;
        let variance = mean.powi(2) * (relative_variance + ERROR_OF_STAIRS.powi(2));
        Some(RateEstimate {
            mean,
            variance,
            one_sample,
            unsteady: 0.0,
        })
    }
}
