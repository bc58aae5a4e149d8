//! When glibc may have had a chunk in its bins. It can have linked two chunks only if both were
//! there at once.

use super::arena::{SMALLEST_CHUNK, chunk_size};
use foldhash::HashMap;
use std::collections::BTreeMap;

/// A chunk up to this size goes to a fast bin, whose links are of another kind.
const LARGEST_FAST: u64 = 128;
/// Up to this size, it mostly goes to its thread's cache.
const LARGEST_CACHED: u64 = 1040;
/// Beyond this many, all are forgotten.
const MOST_PERIODS: usize = 1 << 19;

/// The last time for which one address began a free chunk. The times are counts of events.
#[derive(Clone, Copy)]
pub struct FreePeriod {
    from: u64,
    until: u64,
    size: u64,
}

impl FreePeriod {
    pub fn overlaps(self, other: Self) -> bool {
        self.from < other.until && other.from < self.until
    }

    pub fn was_surely_binned(self) -> bool {
        self.size > LARGEST_CACHED
    }
}

/// By the address that a block there would have.
#[derive(Clone, Default)]
pub struct FreePeriods {
    open: BTreeMap<u64, FreePeriod>,
    closed: HashMap<u64, FreePeriod>,
    now: u64,
}

impl FreePeriods {
    pub fn freed(&mut self, address: u64, size: u64) {
        if chunk_size(size) > LARGEST_FAST {
            self.open(address, chunk_size(size));
        }
    }

    fn open(&mut self, address: u64, size: u64) {
        if self.open.len() + self.closed.len() >= MOST_PERIODS {
            *self = Self::default();
        }
        self.now += 1;
        self.open.insert(
            address,
            FreePeriod {
                from: self.now,
                until: u64::MAX,
                size,
            },
        );
    }

    pub fn allocated(&mut self, address: u64, size: u64) {
        self.now += 1;
        let end = address.saturating_add(chunk_size(size));
        let mut free_until = 0;
        while let Some((&start, &period)) = self.open.range(address..end).next() {
            self.open.remove(&start);
            self.closed.insert(
                start,
                FreePeriod {
                    until: self.now,
                    ..period
                },
            );
            free_until = start + period.size;
        }
        // What is left of a chunk that was split goes back into a bin.
        if free_until >= end.saturating_add(SMALLEST_CHUNK) {
            self.open(end, free_until - end);
        }
    }

    /// The open one and the last that was closed.
    pub fn at(&self, address: u64) -> impl Iterator<Item = FreePeriod> + Clone {
        self.open
            .get(&address)
            .into_iter()
            .chain(self.closed.get(&address))
            .copied()
    }
}
