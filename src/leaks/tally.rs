//! Adds blocks up by stack.

use super::{Block, Time};
use crate::format::histogram::bucket_of;
use crate::report::{Bucket, Leak, Stack};
use crate::stacks::StackIndex;
use foldhash::HashMap;
use std::ops::RangeInclusive;

/// Which blocks count, and for how much.
#[derive(Clone)]
pub struct Selector {
    pub older: Time,
    pub sizes: RangeInclusive<u64>,
    pub sample: u64,
}

#[derive(Clone, Default)]
struct Tally {
    bytes: u64,
    oldest: Time,
    /// Counts by bucket. Sampling makes them fractions.
    buckets: Vec<(u64, f64)>,
}

impl Tally {
    fn count(&mut self, bucket: u64, count: f64) {
        match self.buckets.iter_mut().find(|(known, _)| *known == bucket) {
            Some((_, total)) => *total += count,
            None => self.buckets.push((bucket, count)),
        }
    }
}

#[derive(Clone, Default)]
pub struct Tallies {
    by_stack: HashMap<(StackIndex, Option<Leak>), Tally>,
    /// Of every block offered, whether or not it counted.
    pub all_bytes: u64,
}

impl Tallies {
    /// `sampled` is false for mappings, every one of which is seen.
    pub fn add(&mut self, block: Block, leak: Option<Leak>, sampled: bool, now: Time, selector: &Selector) {
        let (size, age) = (block.size(), now.saturating_sub(block.born));
        let stands_for = if sampled { size.max(selector.sample) } else { size };
        let bytes = if size == 0 { 0 } else { stands_for };
        self.all_bytes = self.all_bytes.saturating_add(bytes);
        if age < selector.older || !selector.sizes.contains(&size) {
            return;
        }
        let tally = self.by_stack.entry((block.stack, leak)).or_default();
        tally.bytes = tally.bytes.saturating_add(bytes);
        tally.oldest = tally.oldest.max(age);
        tally.count(bucket_of(size), stands_for.max(1) as f64 / size.max(1) as f64);
    }

    pub fn absorb(&mut self, other: Self) {
        for (key, other) in other.by_stack {
            let tally = self.by_stack.entry(key).or_default();
            (tally.bytes, tally.oldest) = (tally.bytes.saturating_add(other.bytes), tally.oldest.max(other.oldest));
            other.buckets.into_iter().for_each(|(bucket, count)| tally.count(bucket, count));
        }
    }

    pub fn stacks(&self) -> impl Iterator<Item = StackIndex> {
        self.by_stack.keys().map(|&(stack, _)| stack)
    }

    pub fn rows(&self) -> impl Iterator<Item = (StackIndex, Stack)> {
        self.by_stack.iter().map(|(&(stack, leak), tally)| {
            let mut histogram: Vec<Bucket> =
                tally.buckets.iter().map(|&(size, count)| Bucket { size, count: count.round() as u64 }).collect();
            histogram.sort_by_key(|bucket| bucket.size);
            let (count, oldest_s) =
                (histogram.iter().map(|bucket| bucket.count).sum(), Some(f64::from(tally.oldest) / 100.0));
            (stack, Stack { bytes: tally.bytes, count, histogram, oldest_s, leak, ..Stack::default() })
        })
    }
}
