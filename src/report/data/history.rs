//! What each interval has contributed to a sum of deltas, so that a page can take the sum apart
//! again. It is kept only while such a page is being made, and is never saved.

use super::Report;
use crate::model::Totals;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::UNIX_EPOCH;

/// A page divides its time into no more spans than this.
pub const MOST_SPANS: u64 = 512;

/// One report.
#[derive(Clone, Debug, PartialEq)]
pub struct Interval {
    /// The same for the reports of one host and target.
    pub series: u64,
    /// Milliseconds since 1970.
    pub from_ms: u64,
    pub until_ms: u64,
    pub totals: Totals,
    /// For blocks: what was outstanding at its start.
    pub before: Option<Totals>,
    pub rss_bytes: Option<u64>,
}

impl Interval {
    pub fn length_ms(&self) -> u64 {
        self.until_ms - self.from_ms
    }
}

/// What a stack gained and lost in the intervals that ended at about one time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Step {
    pub at_ms: u64,
    pub gained: Totals,
    pub lost: Totals,
}

/// The least power of two that divides the time into no more than so many spans. Spans begin at
/// multiples of it, so those of a finer grid never straddle those of a coarser one.
pub fn grid_ms(length_ms: u64, spans: u64) -> u64 {
    (length_ms / spans).saturating_add(1).next_power_of_two()
}

/// Keeps the list short, and still finer than the page will be.
pub fn add_steps(steps: &mut Vec<Step>, more: Vec<Step>) {
    steps.extend(more);
    if steps.len() as u64 <= 4 * MOST_SPANS {
        return;
    }
    steps.sort_by_key(|step| step.at_ms);
    let grid = grid_ms(steps[steps.len() - 1].at_ms - steps[0].at_ms, MOST_SPANS);
    steps.dedup_by(|later, kept| {
        let is_same = later.at_ms / grid == kept.at_ms / grid;
        if is_same {
            kept.gained += later.gained;
            kept.lost += later.lost;
        }
        is_same
    });
}

impl Report {
    /// Does nothing unless it is a delta that says when it was made.
    pub(in crate::report) fn begin_history(&mut self) {
        let end = self.end_time.as_deref().filter(|_| self.delta);
        let end = end.and_then(|it| humantime::parse_rfc3339(it).ok());
        let Some(end) = end.and_then(|it| it.duration_since(UNIX_EPOCH).ok()) else {
            return;
        };
        let until_ms = end.as_millis() as u64;
        let sizes = self.processes.iter().filter_map(|it| it.rss_bytes);
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        self.intervals = vec![Interval {
            series: hasher.hash_one((&self.host, &self.target)),
            from_ms: until_ms.saturating_sub((self.duration_s * 1e3) as u64),
            until_ms,
            totals: self.totals.plain(),
            before: self.baseline,
            rss_bytes: sizes.reduce(u64::saturating_add),
        }];
        for stack in &mut self.stacks {
            let before = stack.baseline.unwrap_or_default();
            stack.steps = vec![Step {
                at_ms: until_ms,
                gained: stack.totals() - before,
                lost: before - stack.totals(),
            }];
        }
    }
}
