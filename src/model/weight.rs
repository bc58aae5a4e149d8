//! How much one observation counts for, and sums of observations.

use serde::{Deserialize, Serialize};

/// The number of allocations that one sample stands for: the inverse of its chance of being taken.
/// Each sample carries its own, so sums stay unbiased however the rate varies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Weight(f64);

impl Weight {
    pub const EXACT: Self = Self(1.0);

    /// For an allocation that was taken with a chance of its size over `interval`.
    pub fn in_proportion(size: u64, interval: u64) -> Self {
        Self((interval as f64 / size.max(1) as f64).max(1.0))
    }

    pub fn count(self) -> f64 {
        self.0
    }

    pub fn bytes(self, size: u64) -> u64 {
        if self == Self::EXACT { size } else { (size as f64 * self.0).round() as u64 }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Totals {
    pub bytes: u64,
    pub count: u64,
}

/// Which of the two totals sorts, filters and sizes a report's stacks.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Measure {
    Bytes,
    Count,
}

impl Totals {
    pub fn of(self, measure: Measure) -> u64 {
        match measure {
            Measure::Bytes => self.bytes,
            Measure::Count => self.count,
        }
    }
}

impl std::ops::Add for Totals {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { bytes: self.bytes.saturating_add(other.bytes), count: self.count.saturating_add(other.count) }
    }
}

impl std::ops::AddAssign for Totals {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl std::iter::Sum for Totals {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), std::ops::Add::add)
    }
}
