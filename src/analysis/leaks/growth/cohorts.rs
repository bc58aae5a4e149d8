//! One stack's sampled blocks, by the step in which they were allocated.

use crate::model::Weight;
use std::collections::BTreeMap;
use std::ops::{Range, RangeBounds};

/// Some samples, and what they stand for. It is negative where it takes some away from a running
/// sum.
#[derive(Clone, Copy, Default)]
pub struct Sum {
    pub samples: i64,
    pub bytes: f64,
    pub variance: f64,
}

impl Sum {
    fn of(size: u64, weight: Weight) -> Self {
        Self {
            samples: 1,
            bytes: weight.bytes(size) as f64,
            variance: weight.variance(size),
        }
    }

    fn negated(self) -> Self {
        Self {
            samples: -self.samples,
            bytes: -self.bytes,
            variance: -self.variance,
        }
    }

    fn add(&mut self, other: Self) {
        self.samples += other.samples;
        self.bytes += other.bytes;
        self.variance += other.variance;
    }
}

/// Most stacks have samples in few steps, so only those take room.
#[derive(Clone, Default)]
struct ByStep(BTreeMap<usize, Sum>);

impl ByStep {
    fn add(&mut self, step: usize, more: Sum) {
        let sum = self.0.entry(step).or_default();
        sum.add(more);
        if sum.samples == 0 && sum.bytes == 0.0 {
            self.0.remove(&step);
        }
    }

    fn sum(&self, steps: impl RangeBounds<usize>) -> Sum {
        let mut total = Sum::default();
        self.0.range(steps).for_each(|(_, &sum)| total.add(sum));
        // Rounding can leave a trace of what has been taken away again.
        Sum {
            variance: total.variance.max(0.0),
            ..total
        }
    }

    fn halve_steps(&mut self) {
        for (step, sum) in std::mem::take(&mut self.0) {
            self.add(step / 2, sum);
        }
    }
}

#[derive(Clone, Default)]
pub struct Cohorts {
    outstanding: ByStep,
    /// Its sum up to a step is of the freed blocks that were there by then, and lasted until twice
    /// that time.
    lasted: ByStep,
    pub has_freed: bool,
}

impl Cohorts {
    pub fn add(&mut self, born: usize, size: u64, weight: Weight) {
        self.outstanding.add(born, Sum::of(size, weight));
    }

    pub fn remove(&mut self, born: usize, size: u64, weight: Weight) {
        self.outstanding.add(born, Sum::of(size, weight).negated());
    }

    /// `steps` are from the block's allocation to half of the time at which it was freed.
    pub fn note_freed(&mut self, steps: Range<usize>, size: u64, weight: Weight) {
        self.has_freed = true;
        if !steps.is_empty() {
            self.lasted.add(steps.start, Sum::of(size, weight));
            self.lasted.add(steps.end, Sum::of(size, weight).negated());
        }
    }

    pub fn halve_steps(&mut self) {
        self.outstanding.halve_steps();
        self.lasted.halve_steps();
    }

    /// Of the blocks that were allocated in these steps.
    pub fn outstanding(&self, steps: impl RangeBounds<usize>) -> Sum {
        self.outstanding.sum(steps)
    }

    /// Those of the steps that have any.
    pub fn steps_with_outstanding(&self, steps: Range<usize>) -> Vec<usize> {
        self.outstanding
            .0
            .range(steps)
            .map(|(&step, _)| step)
            .collect()
    }

    /// The blocks from before this step that were freed after twice its time.
    pub fn freed_late(&self, step: usize) -> Sum {
        self.lasted.sum(..step)
    }
}
