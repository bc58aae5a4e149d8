//! What each stack held when the total was highest.
//!
//! To copy every stack at each new high would be slow, as a growing total has one at each allocation. So a new
//! high only starts a new *round*. The first change to a stack in a round saves what it held before that change,
//! which is what it held at the high. A stack that has not changed since still holds it.

use super::totals::StackTotal;
use super::{Block, Time};
use crate::analysis::stacks::StackIndex;
use crate::model::Weight;

#[derive(Clone, Default)]
struct Level {
    now: StackTotal,
    at_peak: StackTotal,
    /// The round for which `at_peak` was saved.
    round: u64,
}

#[derive(Default)]
pub struct Peak {
    levels: Vec<Level>,
    total: u64,
    highest: u64,
    round: u64,
    /// When the total was highest.
    pub time: Time,
}

impl Peak {
    fn change(&mut self, stack: StackIndex) -> &mut StackTotal {
        if self.levels.len() <= stack as usize {
            self.levels.resize_with(stack as usize + 1, Level::default);
        }
        let level = &mut self.levels[stack as usize];
        if level.round != self.round {
            level.round = self.round;
            level.at_peak.copy_from(&level.now);
        }
        &mut level.now
    }

    pub fn add(&mut self, block: Block, weight: Weight, now: Time) {
        self.change(block.stack).add(block.size(), weight);
        self.total = self.total.saturating_add(weight.bytes(block.size()));
        if self.total > self.highest {
            self.highest = self.total;
            self.round += 1;
            self.time = now;
        }
    }

    pub fn subtract(&mut self, block: Block, weight: Weight) {
        self.change(block.stack).subtract(block.size(), weight);
        self.total = self.total.saturating_sub(weight.bytes(block.size()));
    }

    /// None if the stack held nothing then.
    pub fn of(&self, stack: StackIndex) -> Option<&StackTotal> {
        let level = self.levels.get(stack as usize)?;
        Some(if level.round == self.round { &level.at_peak } else { &level.now }).filter(|total| !total.is_empty())
    }

    pub fn stacks(&self) -> impl Iterator<Item = (StackIndex, &StackTotal)> {
        (0..self.levels.len() as StackIndex).filter_map(|stack| Some((stack, self.of(stack)?)))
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
            let (mut peak, mut live, mut best) = (Peak::default(), Vec::<Block>::new(), [0; 4]);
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
                prop_assert_eq!([0, 1, 2, 3].map(|stack| peak.of(stack).map_or(0, |it| it.row().totals.bytes)), best);
            }
        }
    }
}
