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

#[derive(Clone, Default)]
struct StackTotal {
    bytes: u64,
    oldest: Time,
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
}

#[derive(Clone, Default)]
pub struct StackTotals(HashMap<(StackIndex, Option<Leak>), StackTotal>);

impl StackTotals {
    pub fn add(&mut self, block: Block, weight: Weight, leak: Option<Leak>, filter: &BlockFilter) {
        let (size, age) = (block.size(), filter.now.saturating_sub(block.born));
        if age < filter.older || !filter.sizes.contains(&size) {
            return;
        }
        let total = self.0.entry((block.stack, leak)).or_default();
        total.bytes = total.bytes.saturating_add(weight.bytes(size));
        total.oldest = total.oldest.max(age);
        total.count(bucket_of(size), weight.count());
    }

    pub fn absorb(&mut self, other: Self) {
        for (key, other) in other.0 {
            let total = self.0.entry(key).or_default();
            total.bytes = total.bytes.saturating_add(other.bytes);
            total.oldest = total.oldest.max(other.oldest);
            for (bucket, count) in other.buckets {
                total.count(bucket, count);
            }
        }
    }

    pub fn stacks(&self) -> impl Iterator<Item = StackIndex> {
        self.0.keys().map(|&(stack, _)| stack)
    }

    /// Each has all but its stack and what is known of that.
    pub fn rows(&self) -> impl Iterator<Item = (StackIndex, Row)> {
        self.0.iter().map(|(&(stack, leak), total)| {
            let mut histogram: Vec<Bucket> =
                total.buckets.iter().map(|&(size, count)| Bucket { size, count: count.round() as u64 }).collect();
            histogram.sort_by_key(|bucket| bucket.size);
            let totals = Totals { bytes: total.bytes, count: histogram.iter().map(|bucket| bucket.count).sum() };
            let oldest_s = Some(f64::from(total.oldest) / 100.0);
            (stack, Row { totals, histogram, oldest_s, leak, ..Row::default() })
        })
    }
}
