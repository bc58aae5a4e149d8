//! Adds blocks up by stack.

use super::reach::{Holders, LostBlock};
use super::{Block, Time};
use crate::analysis::stacks::StackIndex;
use crate::model::{Bucket, HeldPart, Hex, Leak, Row, Totals, Weight, bucket_of};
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

    pub fn absorb(&mut self, other: Self) {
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
        let buckets = self.buckets.iter().map(|&(size, count)| Bucket {
            size,
            count: count.round() as u64,
        });
        let mut histogram: Vec<Bucket> = buckets.filter(|bucket| bucket.count > 0).collect();
        histogram.sort_by_key(|bucket| bucket.size);
        Row {
            totals: Totals::new(
                self.bytes,
                histogram.iter().map(|bucket| bucket.count).sum(),
            ),
            variance: Some(self.variance.max(0.0)),
            histogram,
            oldest_s: self.oldest.map(|age| f64::from(age) / 100.0),
            ..Row::default()
        }
    }
}

impl BlockFilter {
    /// The block's age, if it is to be reported.
    pub fn age_of(&self, block: Block) -> Option<Time> {
        let age = self.now.saturating_sub(block.born);
        (age >= self.older && self.sizes.contains(&block.size())).then_some(age)
    }
}

#[derive(Clone, Default)]
pub struct StackTotals {
    rows: HashMap<(StackIndex, Option<Leak>), StackTotal>,
    /// Each stack's blocks that are lost indirectly, by the stacks that lead to them.
    held: HashMap<StackIndex, HashMap<Holders, StackTotal>>,
}

impl StackTotals {
    pub fn add(&mut self, block: Block, weight: Weight, filter: &BlockFilter) {
        if let Some(age) = filter.age_of(block) {
            self.add_to_row(block, weight, None, age);
        }
    }

    fn add_to_row(&mut self, block: Block, weight: Weight, leak: Option<Leak>, age: Time) {
        let total = self.rows.entry((block.stack, leak)).or_default();
        total.add(block.size(), weight);
        total.oldest = total.oldest.max(Some(age));
    }

    pub fn add_lost(
        &mut self,
        &LostBlock {
            block,
            leak,
            ref holders,
        }: &LostBlock,
        filter: &BlockFilter,
    ) {
        let Some(age) = filter.age_of(block) else {
            return;
        };
        self.add_to_row(block, Weight::EXACT, leak, age);
        if !holders.is_empty() {
            let part = self
                .held
                .entry(block.stack)
                .or_default()
                .entry(holders.clone())
                .or_default();
            part.add(block.size(), Weight::EXACT);
        }
    }

    /// For totals that have no stacks of their own.
    pub fn absorb(&mut self, other: Self) {
        for (key, other) in other.rows {
            self.rows.entry(key).or_default().absorb(other);
        }
    }

    pub fn stacks(&self) -> impl Iterator<Item = StackIndex> {
        self.rows.keys().map(|&(stack, _)| stack)
    }

    pub fn rows(&self) -> impl Iterator<Item = (StackIndex, Row)> {
        self.rows.iter().map(|(&(stack, leak), total)| {
            let held_by = if leak == Some(Leak::Indirect) {
                self.held_parts(stack)
            } else {
                Vec::new()
            };
            (
                stack,
                Row {
                    leak,
                    id: leak.map(|_| Hex(stack.into())),
                    held_by,
                    ..total.row()
                },
            )
        })
    }

    fn held_parts(&self, stack: StackIndex) -> Vec<HeldPart> {
        let part = |(holders, total): (&Holders, &StackTotal)| {
            let Row {
                totals: Totals { bytes, count, .. },
                histogram,
                ..
            } = total.row();
            HeldPart {
                stacks: holders.iter().map(|&holder| Hex(holder.into())).collect(),
                bytes,
                count,
                histogram,
            }
        };
        self.held
            .get(&stack)
            .into_iter()
            .flatten()
            .map(part)
            .collect()
    }
}
