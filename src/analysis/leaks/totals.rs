//! Adds blocks up by stack.

use super::{Block, Time};
use crate::analysis::stacks::StackIndex;
use crate::model::{Bucket, Leak, Row, Totals, Weight, bucket_of};
use foldhash::HashMap;
use std::ops::RangeInclusive;

/// Which blocks are reported.
#[derive(Clone)]
pub struct BlockFilter {
    pub older: Time,
    pub sizes: RangeInclusive<u64>,
    /// The time at which their age is taken.
    pub now: Time,
}

/// The blocks of one stack.
#[derive(Clone, Default)]
pub struct StackTotal {
    /// As they were tracked, whatever each stands for.
    blocks: u64,
    bytes: u64,
    variance: f64,
    oldest: Option<Time>,
    /// Counts by bucket. Sampling makes them fractions.
    buckets: Vec<(u64, f64)>,
}

impl StackTotal {
    fn count(&mut self, bucket: u64, count: f64) {
        match self.buckets.iter_mut().find(|(known, _)| *known == bucket) {
            Some((_, total)) => *total += count,
            None => self.buckets.push((bucket, count)),
        }
    }

    pub fn add(&mut self, size: u64, weight: Weight) {
        self.blocks += 1;
        self.bytes = self.bytes.saturating_add(weight.bytes(size));
        self.variance += weight.variance(size);
        self.count(bucket_of(size), weight.count());
    }

    pub fn subtract(&mut self, size: u64, weight: Weight) {
        self.blocks = self.blocks.saturating_sub(1);
        self.bytes = self.bytes.saturating_sub(weight.bytes(size));
        self.variance -= weight.variance(size);
        self.count(bucket_of(size), -weight.count());
    }

    fn absorb(&mut self, other: Self) {
        self.blocks += other.blocks;
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.variance += other.variance;
        self.oldest = self.oldest.max(other.oldest);
        for (bucket, count) in other.buckets {
            self.count(bucket, count);
        }
    }

    /// Like a clone, but it uses its own memory again.
    pub fn copy_from(&mut self, other: &Self) {
        let mut buckets = std::mem::take(&mut self.buckets);
        buckets.clone_from(&other.buckets);
        *self = Self { buckets, ..*other };
    }

    pub fn is_empty(&self) -> bool {
        self.blocks == 0
    }

    /// It has all but its stack and what is known of that.
    pub fn row(&self) -> Row {
        let buckets = self.buckets.iter().map(|&(size, count)| Bucket { size, count: count.round() as u64 });
        let mut histogram: Vec<Bucket> = buckets.filter(|bucket| bucket.count > 0).collect();
        histogram.sort_by_key(|bucket| bucket.size);
        Row {
            totals: Totals { bytes: self.bytes, count: histogram.iter().map(|bucket| bucket.count).sum() },
            variance: Some(self.variance.max(0.0)),
            histogram,
            oldest_s: self.oldest.map(|age| f64::from(age) / 100.0),
            ..Row::default()
        }
    }
}

#[derive(Clone, Default)]
pub struct StackTotals(HashMap<(StackIndex, Option<Leak>), StackTotal>);

impl StackTotals {
    pub fn add(&mut self, block: Block, weight: Weight, leak: Option<Leak>, filter: &BlockFilter) {
        let age = filter.now.saturating_sub(block.born);
        if age < filter.older || !filter.sizes.contains(&block.size()) {
            return;
        }
        let total = self.0.entry((block.stack, leak)).or_default();
        total.add(block.size(), weight);
        total.oldest = total.oldest.max(Some(age));
    }

    pub fn absorb(&mut self, other: Self) {
        for (key, other) in other.0 {
            self.0.entry(key).or_default().absorb(other);
        }
    }

    pub fn stacks(&self) -> impl Iterator<Item = StackIndex> {
        self.0.keys().map(|&(stack, _)| stack)
    }

    pub fn rows(&self) -> impl Iterator<Item = (StackIndex, Row)> {
        self.0.iter().map(|(&(stack, leak), total)| (stack, Row { leak, ..total.row() }))
    }
}
