//! mem-leak's books, and the ways to tell a leak from a cache.

mod growth;
mod heap;
mod jemalloc;
mod ledger;
mod reach;
mod snapshot;
mod tally;

pub use heap::{Block, Heap, Owner};
pub use ledger::Ledger;
pub use reach::unreachable_blocks;
pub use snapshot::Snapshot;
pub use tally::{Selector, Tallies};

use std::time::Duration;

/// Hundredths of a second since tracing began.
pub type Time = u32;

pub fn time_of(at: Duration) -> Time {
    (at.as_millis() / 10).try_into().unwrap_or(Time::MAX)
}
