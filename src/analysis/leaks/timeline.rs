//! Records the tracked total, RSS and the largest stacks over time, in a fixed amount of memory.
//!
//! Time is divided into steps, and of each step the reading with the highest total is kept. So a
//! peak survives when the steps are doubled to make room.

use super::Block;
use crate::analysis::stacks::StackIndex;
use crate::model::{Timeline, Weight};
use std::time::Duration;

const FIRST_STEP: Duration = Duration::from_millis(50);
const MOST_READINGS: usize = 128;
const MOST_SHOWN: usize = 5;
/// More are followed than are shown, since the order changes as the trace goes on.
const MOST_FOLLOWED: usize = 16;

#[derive(Clone)]
struct Reading {
    at: Duration,
    tracked: u64,
    resident: Option<u64>,
    /// Of those that were followed then.
    stacks: Vec<(StackIndex, u64)>,
}

struct Followed {
    stack: StackIndex,
    highest: u64,
}

/// A stack's bytes at each reading.
pub type Curve = Vec<Option<u64>>;

#[derive(Default)]
pub struct Recorder {
    total: u64,
    by_stack: Vec<u64>,
    /// Highest first.
    followed: Vec<Followed>,
    readings: Vec<Reading>,
    latest: Option<Reading>,
    doublings: u32,
}

impl Recorder {
    pub fn add(&mut self, block: Block, weight: Weight) {
        let index = block.stack as usize;
        if index >= self.by_stack.len() {
            self.by_stack.resize(index + 1, 0);
        }
        let bytes = weight.bytes(block.size());
        self.by_stack[index] = self.by_stack[index].saturating_add(bytes);
        self.total = self.total.saturating_add(bytes);
    }

    pub fn subtract(&mut self, block: Block, weight: Weight) {
        let bytes = weight.bytes(block.size());
        if let Some(of_stack) = self.by_stack.get_mut(block.stack as usize) {
            *of_stack = of_stack.saturating_sub(bytes);
        }
        self.total = self.total.saturating_sub(bytes);
    }

    pub fn read(&mut self, at: Duration, resident: Option<u64>) {
        let step = FIRST_STEP * (1 << self.doublings);
        let slot = |at: Duration| at.as_millis() / step.as_millis();
        // The first reading stays, so that the curve begins where the trace does.
        let last = self.readings.last().filter(|_| self.readings.len() > 1);
        let rival = last.filter(|it| slot(it.at) == slot(at));
        let rival = rival.map(|it| it.tracked);
        if rival.is_none_or(|tracked| self.total > tracked + tracked / 8) {
            self.follow_largest();
        }
        let of_stack = |it: &Followed| (it.stack, self.by_stack[it.stack as usize]);
        let reading = Reading {
            at,
            tracked: self.total,
            resident,
            stacks: self.followed.iter().map(of_stack).collect(),
        };
        self.latest = Some(reading.clone());
        match rival {
            Some(tracked) if tracked >= self.total => return,
            Some(_) => drop(self.readings.pop()),
            None => {}
        }
        self.readings.push(reading);
        if self.readings.len() > MOST_READINGS {
            self.double_step(step * 2);
        }
    }

    fn double_step(&mut self, step: Duration) {
        self.doublings += 1;
        let slot = |it: &Reading| it.at.as_millis() / step.as_millis();
        let later = self.readings.split_off(1);
        let steps = later.chunk_by(|one, next| slot(one) == slot(next));
        let highest = steps.filter_map(|step| step.iter().max_by_key(|it| it.tracked));
        self.readings.extend(highest.cloned());
    }

    fn follow_largest(&mut self) {
        let all = (0..).zip(&self.by_stack).filter(|(_, bytes)| **bytes > 0);
        let mut largest: Vec<(StackIndex, &u64)> = all.collect();
        if largest.len() > MOST_FOLLOWED {
            largest.select_nth_unstable_by_key(MOST_FOLLOWED, |it| std::cmp::Reverse(it.1));
            largest.truncate(MOST_FOLLOWED);
        }
        for (stack, &highest) in largest {
            match self.followed.iter_mut().find(|it| it.stack == stack) {
                Some(known) => known.highest = known.highest.max(highest),
                None => self.followed.push(Followed { stack, highest }),
            }
        }
        self.followed
            .sort_by_key(|it| std::cmp::Reverse(it.highest));
        let left_out: Vec<StackIndex> = self.stacks().skip(MOST_FOLLOWED).collect();
        self.forget(&left_out);
    }

    /// They have to be kept, to be named in the report.
    pub fn stacks(&self) -> impl Iterator<Item = StackIndex> {
        self.followed.iter().map(|it| it.stack)
    }

    /// Their indexes may be used again.
    pub fn forget(&mut self, stacks: &[StackIndex]) {
        let gone = self
            .followed
            .extract_if(.., |it| stacks.contains(&it.stack));
        for Followed { stack, .. } in gone {
            for reading in self.readings.iter_mut().chain(&mut self.latest) {
                reading.stacks.retain(|it| it.0 != stack);
            }
        }
    }

    /// The timeline has no stacks, which are beside it since they have yet to be named.
    pub fn snapshot(&self) -> (Timeline, Vec<(StackIndex, Curve)>) {
        let last = self.readings.last().map(|it| it.at);
        let latest = self.latest.iter().filter(|it| Some(it.at) > last);
        let readings: Vec<&Reading> = self.readings.iter().chain(latest).collect();
        let seconds = readings.iter().map(|it| it.at.as_millis() as f64 / 1e3);
        let resident: Option<Vec<u64>> = readings.iter().map(|it| it.resident).collect();
        let timeline = Timeline {
            seconds: seconds.collect(),
            tracked_bytes: readings.iter().map(|it| it.tracked).collect(),
            rss_bytes: resident.unwrap_or_default(),
            stacks: Vec::new(),
        };
        let curve = |stack| {
            let bytes_in = |reading: &&Reading| {
                let found = reading.stacks.iter().find(|it| it.0 == stack);
                // If those that were followed had everything, this one had nothing.
                let otherwise = (reading.tracked
                    == reading.stacks.iter().map(|it| it.1).sum::<u64>())
                .then_some(0);
                found.map(|it| it.1).or(otherwise)
            };
            (stack, readings.iter().map(bytes_in).collect())
        };
        (
            timeline,
            self.stacks().take(MOST_SHOWN).map(curve).collect(),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_brief_peak_and_its_stack_outlast_a_day_of_readings() {
        let mut recorder = Recorder::default();
        let spike = Block::new(1 << 30, 0, 7, 0);
        for second in 0..86_400 {
            recorder.add(Block::new(100, 0, 1, 0), Weight::EXACT);
            if second == 5000 {
                recorder.add(spike, Weight::EXACT);
            }
            recorder.read(Duration::from_secs(second), Some(second));
            if second == 5000 {
                recorder.subtract(spike, Weight::EXACT);
            }
        }
        let (timeline, curves) = recorder.snapshot();
        assert!((60..=130).contains(&timeline.seconds.len()));
        assert_eq!(timeline.seconds.first(), Some(&0.0));
        assert_eq!(timeline.tracked_bytes.last(), Some(&8_640_000));
        let peak = timeline
            .rss_bytes
            .iter()
            .position(|&it| it == 5000)
            .unwrap();
        assert_eq!(timeline.tracked_bytes[peak], (1 << 30) + 500_100);
        assert_eq!((curves[0].0, curves[0].1[peak]), (7, Some(1 << 30)));
        assert_eq!((curves[0].1[0], curves[0].1[peak + 1]), (Some(0), Some(0)));

        recorder.forget(&[7]);
        assert_eq!(Vec::from_iter(recorder.stacks()), [1]);
    }
}
