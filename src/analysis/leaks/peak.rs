//! What each stack held when the total was highest.
//!
//! To copy every stack at each new high would be slow, as a growing total has one at each
//! allocation. So a new high only starts a new *round*. The first change to a stack in a round
//! saves what it held before that change, which is what it held at the high. A stack that has not
//! changed since still holds it.

use super::summit::Summit;
use super::totals::StackTotal;
use super::{Block, Time};
use crate::analysis::stacks::StackIndex;
use crate::model::{FOLDS, Row, Weight};
use foldhash::HashMap;

/// Where the same samples have chosen a moment and measured it, the interval is made twice as wide.
const VARIANCE_OF_OWN_CHOICE: f64 = 4.0;

#[derive(Clone, Default)]
struct Level {
    now: StackTotal,
    at_peak: StackTotal,
    /// The round for which `at_peak` was saved.
    round: u64,
}

/// The stacks as they are, and as they were at one chosen moment.
#[derive(Clone, Default)]
struct Moment {
    levels: HashMap<StackIndex, Level>,
    round: u64,
    time: Time,
}

impl Moment {
    fn change(&mut self, stack: StackIndex) -> &mut StackTotal {
        let level = self.levels.entry(stack).or_default();
        if level.round != self.round {
            level.round = self.round;
            level.at_peak.copy_from(&level.now);
        }
        &mut level.now
    }

    fn choose(&mut self, now: Time) {
        self.round += 1;
        self.time = now;
    }

    /// None if the stack held nothing then.
    fn of(&self, stack: StackIndex) -> Option<&StackTotal> {
        let level = self.levels.get(&stack)?;
        Some(if level.round == self.round {
            &level.at_peak
        } else {
            &level.now
        })
        .filter(|total| !total.is_empty())
    }

    fn stacks(&self) -> impl Iterator<Item = (StackIndex, &StackTotal)> {
        self.levels
            .keys()
            .filter_map(|&stack| Some((stack, self.of(stack)?)))
    }
}

#[derive(Default)]
pub struct Peak {
    summit: Summit,
    /// Of all the blocks.
    most_seen: Moment,
    /// Of each fold's samples, once there are any.
    folds: Vec<Moment>,
}

impl Peak {
    pub fn add(&mut self, block: Block, weight: Weight, now: Time) {
        let highs = self.summit.add(block.size(), weight);
        if self.summit.has_folds() && self.folds.is_empty() {
            self.folds = vec![self.most_seen.clone()];
            self.folds.resize_with(FOLDS, Moment::default);
        }
        self.change(block, weight, StackTotal::add);
        if highs.of_seen {
            self.most_seen.choose(now);
        }
        for (fold, _) in self
            .folds
            .iter_mut()
            .zip(highs.of_folds)
            .filter(|(_, is_high)| *is_high)
        {
            fold.choose(now);
        }
    }

    pub fn subtract(&mut self, block: Block, weight: Weight) {
        self.summit.subtract(block.size(), weight);
        self.change(block, weight, StackTotal::subtract);
    }

    fn change(
        &mut self,
        block: Block,
        weight: Weight,
        change: impl Fn(&mut StackTotal, u64, Weight),
    ) {
        change(self.most_seen.change(block.stack), block.size(), weight);
        if let Some(fold) = self.folds.get_mut(weight.fold().unwrap_or(0)) {
            change(fold.change(block.stack), block.size(), weight);
        }
    }

    fn moments(&self) -> impl Iterator<Item = &Moment> {
        std::iter::once(&self.most_seen).chain(&self.folds)
    }

    /// Whether a report of the peak may have this stack.
    pub fn needs(&self, stack: StackIndex) -> bool {
        self.moments().any(|moment| moment.of(stack).is_some())
    }

    pub fn needed(&self) -> impl Iterator<Item = StackIndex> {
        self.moments()
            .flat_map(Moment::stacks)
            .map(|(stack, _)| stack)
    }

    /// The moments whose stacks add up to the peak.
    fn chosen(&self) -> &[Moment] {
        if self.summit.measured_by_folds().is_some() {
            &self.folds
        } else {
            std::slice::from_ref(&self.most_seen)
        }
    }

    /// When the total was highest.
    pub fn time(&self) -> Time {
        self.chosen()[0].time
    }

    pub fn upper_bound(&self) -> Option<u64> {
        self.summit.upper_bound()
    }

    /// Each has all but its stack.
    pub fn rows(&self) -> HashMap<StackIndex, Row> {
        let mut totals = HashMap::<StackIndex, StackTotal>::default();
        for (stack, total) in self.chosen().iter().flat_map(Moment::stacks) {
            totals.entry(stack).or_default().absorb(total.clone());
        }
        let factor = if self.summit.measured_by_folds().is_some() {
            1.0
        } else {
            VARIANCE_OF_OWN_CHOICE
        };
        let widened = |row: Row| Row {
            variance: row.variance.map(|variance| variance * factor),
            ..row
        };
        totals
            .into_iter()
            .map(|(stack, total)| (stack, widened(total.row())))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn it_matches_a_copy_taken_at_every_high(steps in prop::collection::vec((0..4u32, 1..500u64, any::<bool>()), 0..100)) {
            let mut peak = Peak::default();
            let mut live = Vec::<Block>::new();
            let mut best = [0; 4];
            for (stack, size, frees) in steps {
                if frees && !live.is_empty() {
                    peak.subtract(live.swap_remove(size as usize % live.len()), Weight::EXACT);
                } else {
                    live.push(Block::new(size, 0, stack, 0));
                    peak.add(live[live.len() - 1], Weight::EXACT, 0);
                }
                let now = [0, 1, 2, 3].map(|stack| live.iter().filter(|it| it.stack == stack).map(|it| it.size()).sum::<u64>());
                if now.iter().sum::<u64>() > best.iter().sum() {
                    best = now;
                }
                prop_assert_eq!([0, 1, 2, 3].map(|stack| peak.rows().get(&stack).map_or(0, |it| it.totals.bytes)), best);
            }
        }
    }
}
