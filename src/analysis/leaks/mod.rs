//! The blocks that are not freed, and the ways to tell a leak from a cache.

mod collected;
mod deferred;
mod freed_pages;
mod growth;
mod heap;
mod peak;
mod reach;
#[cfg(test)]
mod simulation;
mod space;
mod summit;
mod timeline;
mod totals;
mod tracker;
mod unexplained;
mod usage;

pub use deferred::Deferred;
pub use reach::Paused;
pub use space::SpaceSnapshot;
pub use tracker::{LeakOptions, PeakSnapshot, TimelineSnapshot, Tracker};

use heap::{Block, Heap, Owner};
use usage::Usage;

use std::time::Duration;

/// Hundredths of a second since tracing began.
type Time = u32;

fn time_of(at: Duration) -> Time {
    (at.as_millis() / 10).try_into().unwrap_or(Time::MAX)
}
