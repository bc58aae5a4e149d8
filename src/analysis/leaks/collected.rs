//! The objects that a collected heap has gained during the trace, from its runtime's profile.
//!
//! The profile says how many samples of each site were taken and how many were freed, but not which.
//! So a free is taken to be of the youngest. What that leaves is sure to be from within the trace.
//! It is less than the truth where new objects have only taken the place of old ones, which is no
//! leak. An age is then for how long the site has had that many, if not the very same ones.
//!
//! A sample counts only once a collection has let it live. Until then most are garbage.

#[cfg(test)]
mod tests;

use super::growth::{Growth, Release};
use super::totals::{BlockFilter, StackTotals};
use super::{Block, Time, Usage, time_of};
use crate::analysis::stacks::{StackIndex, StackStore};
use crate::model::{CollectedHeap, CollectedHeapName, ProfileReading, SiteCounts, Trend, Weight};
use foldhash::HashMap;
use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::time::Duration;

/// A damaged count must not keep the tool busy for ever.
const MOST_SAMPLES: u64 = 1 << 26;
/// The samples that have come between two readings are spread over that time in this many steps.
const MOST_STEPS: u64 = 8;

/// Samples of one site that were first seen together.
#[derive(Clone, Copy)]
struct Cohort {
    block: Block,
    weight: Weight,
    count: u64,
}

struct Site {
    stack: StackIndex,
    /// Samples from before the trace count as judged from the start.
    counts: SiteCounts,
    /// The most of those that can still be there.
    old: u64,
    /// Both have the oldest first.
    unjudged: VecDeque<Cohort>,
    kept: Vec<Cohort>,
}

/// What a reading has changed.
#[derive(Default)]
struct Changes {
    gained: Vec<Cohort>,
    lost: Vec<Cohort>,
}

pub struct Collected {
    name: CollectedHeapName,
    sites: HashMap<u64, Site>,
    /// The largest that there has been.
    interval: u64,
    collections: u64,
    /// When the process was first traced, and when the last collection was.
    since: Duration,
    collected_at: Duration,
    last_read: Time,
    /// Its clock stands at that collection, since nothing is known of the time after.
    growth: Option<Growth>,
    samples: u64,
}

impl Site {
    fn new(stack: StackIndex, before: SiteCounts) -> Self {
        Self {
            stack,
            counts: SiteCounts {
                judged: before.sampled,
                ..before
            },
            old: before.sampled.saturating_sub(before.freed),
            unjudged: VecDeque::new(),
            kept: Vec::new(),
        }
    }

    fn new_and_live(&self) -> u64 {
        self.live().saturating_sub(self.old)
    }

    fn live(&self) -> u64 {
        self.counts.judged.saturating_sub(self.counts.freed)
    }

    /// `fresh` is what any new samples are like. They have come since `last_read`.
    fn note_samples(&mut self, sampled: u64, fresh: Cohort, last_read: Time) {
        let mut count = sampled.saturating_sub(self.counts.sampled);
        let span = u64::from(fresh.block.born.saturating_sub(last_read));
        let steps = count.min(MOST_STEPS);
        for left in (1..=steps).rev() {
            let mut cohort = Cohort {
                count: count / left,
                ..fresh
            };
            cohort.block.born -= (span * (left - 1) / steps) as Time;
            count -= cohort.count;
            self.unjudged.push_back(cohort);
        }
    }

    /// What a collection has judged was there before `collected_at`.
    fn update(&mut self, counts: SiteCounts, collected_at: Time, changes: &mut Changes) {
        let mut judged = take_oldest(
            &mut self.unjudged,
            counts.judged.saturating_sub(self.counts.judged),
        );
        let before = self.new_and_live();
        self.counts = SiteCounts {
            sampled: counts.sampled.max(self.counts.sampled),
            judged: counts.judged.max(self.counts.judged),
            freed: counts.freed.max(self.counts.freed),
        };
        self.old = self.old.min(self.live());
        let after = self.new_and_live();
        let mut gained = take_youngest(&mut judged, after.saturating_sub(before));
        for Cohort { block, .. } in &mut gained {
            block.born = block.born.min(collected_at);
        }
        self.kept.extend(&gained);
        changes.gained.extend(gained);
        let lost = take_youngest(&mut self.kept, before.saturating_sub(after));
        changes.lost.extend(lost);
    }
}

fn take_oldest(cohorts: &mut VecDeque<Cohort>, mut wanted: u64) -> Vec<Cohort> {
    let mut taken = Vec::new();
    while let Some(oldest) = cohorts.front_mut().filter(|_| wanted > 0) {
        taken.push(oldest.split_off(&mut wanted));
        if oldest.count == 0 {
            cohorts.pop_front();
        }
    }
    taken
}

/// What it returns has the oldest first too.
fn take_youngest(cohorts: &mut Vec<Cohort>, mut wanted: u64) -> Vec<Cohort> {
    let mut taken = Vec::new();
    while let Some(youngest) = cohorts.last_mut().filter(|_| wanted > 0) {
        taken.push(youngest.split_off(&mut wanted));
        cohorts.pop_if(|youngest| youngest.count == 0);
    }
    taken.reverse();
    taken
}

impl Cohort {
    /// Takes as many as it has of those that are wanted.
    fn split_off(&mut self, wanted: &mut u64) -> Self {
        let count = self.count.min(*wanted);
        self.count -= count;
        *wanted -= count;
        Self { count, ..*self }
    }

    fn samples(&self) -> impl Iterator<Item = (Block, Weight)> + use<> {
        let count = self.count.min(MOST_SAMPLES) as usize;
        std::iter::repeat_n((self.block, self.weight), count)
    }
}

fn duration_of(time: Time) -> Duration {
    Duration::from_millis(10 * u64::from(time))
}

impl Collected {
    pub fn new(reading: &ProfileReading, since: Duration, has_growth: bool) -> Self {
        Self {
            name: reading.heap,
            sites: HashMap::default(),
            interval: reading.interval,
            collections: 0,
            since,
            collected_at: since,
            last_read: time_of(since),
            growth: has_growth.then(|| Growth::new(Some(reading.interval))),
            samples: 0,
        }
    }

    /// Sites of other `sizes` are left out.
    pub fn apply(
        &mut self,
        reading: ProfileReading,
        at: Duration,
        sizes: &RangeInclusive<u64>,
        stacks: &mut StackStore,
        usage: &mut Usage,
    ) {
        self.interval = self.interval.max(reading.interval);
        if reading.collections > self.collections {
            self.collections = reading.collections;
            self.collected_at = reading
                .collected_at
                .clamp(self.collected_at, at.max(self.collected_at));
        }
        let mut changes = Changes::default();
        for site in reading.sites {
            if let Some((stack, before)) = site.first.filter(|_| sizes.contains(&site.size)) {
                self.sites
                    .insert(site.id, Site::new(stacks.intern(stack), before));
            }
            let Some(known) = self.sites.get_mut(&site.id) else {
                continue;
            };
            self.samples += 1;
            let weight = Weight::of_runtime(site.size, reading.interval);
            let fresh = Cohort {
                block: Block::new(site.size, 0, known.stack, time_of(at)),
                // The top bits of a multiple of the golden ratio are as even as a fair draw.
                weight: weight.dealt(|| self.samples.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56),
                count: 0,
            };
            known.note_samples(site.counts.sampled, fresh, self.last_read);
            known.update(site.counts, time_of(self.collected_at), &mut changes);
        }
        self.last_read = time_of(at);
        self.count(changes, usage);
    }

    fn count(&mut self, mut changes: Changes, usage: &mut Usage) {
        usage.now = time_of(self.collected_at);
        for (block, weight) in changes.lost.iter().flat_map(Cohort::samples) {
            usage.leave_peak(block, weight);
        }
        for (block, weight) in changes.gained.iter().flat_map(Cohort::samples) {
            usage.join_peak(block, weight);
        }
        let Some(growth) = &mut self.growth else {
            return;
        };
        changes.gained.sort_by_key(|cohort| cohort.block.born);
        for (block, weight) in changes.gained.iter().flat_map(Cohort::samples) {
            growth.advance(duration_of(block.born));
            growth.add(block, weight);
        }
        growth.advance(self.collected_at);
        for (block, weight) in changes.lost.iter().flat_map(Cohort::samples) {
            growth.subtract(block, weight, Release::Freed, self.since);
        }
    }

    fn kept(&self) -> impl Iterator<Item = (Block, Weight)> {
        let cohorts = self.sites.values().flat_map(|site| &site.kept);
        cohorts.flat_map(Cohort::samples)
    }

    /// Its process has exited, or called exec.
    pub fn close(&self, usage: &mut Usage) {
        for (block, weight) in self.kept() {
            usage.leave_peak(block, weight);
        }
    }

    /// A site's stack is told only once, so it is needed even while it has no blocks.
    pub fn stacks(&self) -> impl Iterator<Item = StackIndex> {
        self.sites.values().map(|site| site.stack)
    }

    /// An object is known to have lived only until the last collection, so that is its age.
    pub fn add_to(&self, totals: &mut StackTotals, filter: &BlockFilter) {
        let filter = BlockFilter {
            now: time_of(self.collected_at),
            ..filter.clone()
        };
        for (block, weight) in self.kept() {
            totals.add(block, weight, &filter);
        }
    }

    pub fn trends(&self) -> HashMap<StackIndex, Trend> {
        let Some(growth) = &self.growth else {
            return HashMap::default();
        };
        let mut trends = HashMap::default();
        for site in self.sites.values().filter(|site| !site.kept.is_empty()) {
            let trend = || growth.trend(site.stack, self.since..self.collected_at);
            trends.entry(site.stack).or_insert_with(trend);
        }
        trends
    }

    pub fn state(&self, now: Duration) -> CollectedHeap {
        let unjudged = self.sites.values().flat_map(|site| &site.unjudged);
        let bytes = |it: &Cohort| it.weight.bytes(it.block.size()).saturating_mul(it.count);
        let lag = now.saturating_sub(self.collected_at);
        CollectedHeap {
            name: self.name,
            sample: self.interval,
            collections: self.collections,
            lag_s: (self.collections > 0).then(|| lag.as_millis() as f64 / 1e3),
            unjudged_bytes: unjudged.map(bytes).fold(0, u64::saturating_add),
        }
    }
}
