//! What all the address spaces share: the cap on blocks, and each stack's running total.

use super::growth::{Growth, Release};
use super::peak::Peak;
use super::summit::Summit;
use super::timeline::Recorder;
use super::{Block, Time};
use crate::model::Weight;
use std::ops::RangeInclusive;
use std::time::Duration;

pub struct Usage {
    /// How many more blocks can be tracked.
    room: usize,
    /// Allocations that came when there was no room.
    pub turned_away: u64,
    pub growth: Option<Growth>,
    pub peak: Option<Peak>,
    pub timeline: Option<Recorder>,
    /// Of the address space whose event is in hand, which lends it for that long.
    pub space: Box<SpaceUsage>,
    /// The time of the event in hand.
    pub now: Time,
    /// Mappings of other sizes do not count. They are still followed, since a piece of one may come
    /// to.
    pub mapping_sizes: RangeInclusive<u64>,
}

/// One address space's running total.
#[derive(Default)]
pub struct SpaceUsage {
    /// From when it has been traced.
    pub since: Duration,
    pub total: Summit,
}

impl Usage {
    pub fn new(room: usize, growth: Option<Growth>) -> Self {
        Self {
            room,
            turned_away: 0,
            growth,
            peak: None,
            timeline: None,
            space: Box::default(),
            now: 0,
            mapping_sizes: 0..=u64::MAX,
        }
    }

    pub fn counts(&self, mapping: Block) -> bool {
        self.mapping_sizes.contains(&mapping.size())
    }

    /// Returns false if there is no room for the block.
    pub fn admit(&mut self, block: Block, weight: Weight) -> bool {
        if self.room == 0 {
            self.turned_away += 1;
            return false;
        }
        self.room -= 1;
        self.add(block, weight);
        true
    }

    pub fn release(&mut self, block: Block, weight: Weight) {
        self.make_room(1);
        self.subtract(block, weight);
    }

    /// For a block that realloc has replaced.
    pub fn release_resized(&mut self, block: Block, weight: Weight) {
        self.make_room(1);
        self.leave_growth(block, weight, Release::Resized);
        self.leave_peak(block, weight);
    }

    pub fn make_room(&mut self, blocks: usize) {
        self.room += blocks;
    }

    /// These two change only the running totals. Mappings take no room.
    pub fn add(&mut self, block: Block, weight: Weight) {
        self.join_growth(block, weight);
        self.join_peak(block, weight);
    }

    pub fn subtract(&mut self, block: Block, weight: Weight) {
        self.leave_growth(block, weight, Release::Freed);
        self.leave_peak(block, weight);
    }

    fn join_growth(&mut self, block: Block, weight: Weight) {
        if let Some(growth) = &mut self.growth {
            growth.add(block, weight);
        }
    }

    fn leave_growth(&mut self, block: Block, weight: Weight, release: Release) {
        if let Some(growth) = &mut self.growth {
            growth.subtract(block, weight, release, self.space.since);
        }
    }

    pub fn join_peak(&mut self, block: Block, weight: Weight) {
        self.space.total.add(block.size(), weight);
        if let Some(timeline) = &mut self.timeline {
            timeline.add(block, weight);
        }
        if let Some(peak) = &mut self.peak {
            peak.add(block, weight, self.now);
        }
    }

    /// A block of a process that has exited is no part of any later peak, though it stays in the
    /// report.
    pub fn leave_peak(&mut self, block: Block, weight: Weight) {
        self.space.total.subtract(block.size(), weight);
        if let Some(timeline) = &mut self.timeline {
            timeline.subtract(block, weight);
        }
        if let Some(peak) = &mut self.peak {
            peak.subtract(block, weight);
        }
    }

    /// Some of a mapping is gone, and these pieces of it are left.
    pub fn cut(&mut self, mapping: Block, left: Vec<Block>) {
        let counted = |blocks: Vec<Block>| -> Vec<_> {
            blocks
                .into_iter()
                .filter(|&block| self.counts(block))
                .map(|block| (block, Weight::EXACT))
                .collect()
        };
        let old = counted(vec![mapping]);
        let new = counted(left);
        self.replace(
            &old,
            &new,
            if new.is_empty() {
                Release::Freed
            } else {
                Release::Recounted
            },
        );
    }

    /// Each block had the first weight, and now has the second or is dropped.
    pub fn reweigh(&mut self, changes: &[(Block, Weight, Option<Weight>)]) {
        let old: Vec<_> = changes
            .iter()
            .map(|&(block, old, _)| (block, old))
            .collect();
        let new: Vec<_> = changes
            .iter()
            .filter_map(|&(block, _, new)| Some((block, new?)))
            .collect();
        self.make_room(old.len() - new.len());
        self.replace(&old, &new, Release::Recounted);
    }

    /// On the way, no stack's total may dip, which would look like the end of its growth, and the
    /// whole may not rise, which would look like a peak.
    fn replace(&mut self, old: &[(Block, Weight)], new: &[(Block, Weight)], release: Release) {
        for &(block, weight) in new {
            self.join_growth(block, weight);
        }
        for &(block, weight) in old {
            self.leave_growth(block, weight, release);
            self.leave_peak(block, weight);
        }
        for &(block, weight) in new {
            self.join_peak(block, weight);
        }
    }
}
