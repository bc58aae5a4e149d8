//! The tracker's part in the timeline.

use super::Tracker;
use crate::analysis::leaks::timeline::{Curve, Recorder};
use crate::analysis::stacks::StackIndex;
use crate::model::{RawStack, Timeline};
use std::sync::Arc;
use std::time::Duration;

pub struct TimelineSnapshot {
    /// It has no stacks yet.
    pub timeline: Timeline,
    pub curves: Vec<(Arc<RawStack>, Curve)>,
}

impl Tracker {
    /// Call it before the first event.
    pub fn keep_timeline(&mut self) {
        self.usage.timeline = Some(Recorder::default());
    }

    pub(super) fn stacks_in_timeline(&self) -> impl Iterator<Item = StackIndex> {
        self.usage.timeline.iter().flat_map(Recorder::stacks)
    }

    /// The curve ends with the last process, and does not fall to zero there.
    pub(super) fn read_for_timeline(&mut self, now: Duration) {
        let is_running = self.has_begun && !self.live.is_empty();
        if let Some(timeline) = self.usage.timeline.as_mut().filter(|_| is_running) {
            let sizes = self.live.values().filter_map(|live| live.resident());
            timeline.read(now, (!self.options.kernel).then(|| sizes.sum()));
        }
    }

    pub fn timeline(&self) -> Option<TimelineSnapshot> {
        let (timeline, curves) = self.usage.timeline.as_ref()?.snapshot();
        let with_stack = |(index, curve)| Some((self.stacks.get(index)?.clone(), curve));
        Some(TimelineSnapshot {
            timeline,
            curves: curves.into_iter().filter_map(with_stack).collect(),
        })
    }
}
