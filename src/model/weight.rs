//! How much one observation counts for, and sums of observations.

use serde::{Deserialize, Serialize};

/// Samples are dealt at random into this many folds, so that some can choose a peak and others
/// measure it.
pub const FOLDS: usize = 4;
/// A sample that stands for less than this was all but sure to be taken.
const NEARLY_ONE: f64 = 1.02;

/// The number of allocations that one sample stands for: the inverse of its chance of being taken.
/// Each sample carries its own, so sums stay unbiased however the rate varies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Weight {
    scale: f64,
    /// Only the stub's samples can be thinned.
    thinning: Option<Thinning>,
    fold: u8,
}

/// The stub drew `level` so that it is L or more with a chance of `bytes` / 2^L.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Thinning {
    level: u8,
    bytes: f64,
}

impl Weight {
    pub const EXACT: Self = Self {
        scale: 1.0,
        thinning: None,
        fold: 0,
    };

    /// For an allocation that was taken with a chance of its size over `interval`.
    pub fn in_proportion(size: u64, interval: u64) -> Self {
        if size >= interval {
            Self::EXACT
        } else {
            Self {
                scale: interval as f64 / size.max(1) as f64,
                ..Self::EXACT
            }
        }
    }

    /// For one that the stub took, with gaps of `interval` bytes on average. An interval of 1 takes
    /// them all.
    pub fn of_stub(size: u64, interval: u64, level: u8) -> Self {
        let counted = size as f64 + 1.0;
        let chance = if interval <= 1 {
            1.0
        } else {
            -(-counted / interval as f64).exp_m1()
        };
        Self {
            scale: 1.0 / chance,
            thinning: Some(Thinning {
                level,
                bytes: counted.max(interval as f64),
            }),
            fold: 0,
        }
    }

    /// The same for one that a runtime took for its own profile.
    pub fn of_runtime(size: u64, interval: u64) -> Self {
        if interval <= 1 {
            return Self::EXACT;
        }
        Self {
            scale: -1.0 / (-(size.max(1) as f64) / interval as f64).exp_m1(),
            ..Self::EXACT
        }
    }

    /// Gives a block that probes have seen a level, as the stub would have. `uniform` is a random
    /// number above 0, and up to 1. None if it has a level already.
    pub fn with_level(self, size: u64, uniform: f64) -> Option<Self> {
        let bytes = (size as f64 + 1.0) * self.scale;
        let level = (bytes / uniform).log2().min(63.0) as u8;
        self.thinning.is_none().then_some(Self {
            thinning: Some(Thinning { level, bytes }),
            ..self
        })
    }

    pub fn level(self) -> Option<u8> {
        self.thinning.map(|thinning| thinning.level)
    }

    /// None if the sample is dropped when only the levels from `floor` up are kept.
    pub fn thinned(self, floor: u8) -> Option<Self> {
        let Some(Thinning { level, bytes }) = self.thinning else {
            return Some(self);
        };
        let least = f64::from(floor).exp2().max(bytes);
        (level >= floor).then_some(Self {
            scale: self.scale * least / bytes,
            thinning: Some(Thinning {
                level,
                bytes: least,
            }),
            ..self
        })
    }

    /// `draw` is asked for a random number, unless the weight is exact and can never change.
    pub fn dealt(self, draw: impl FnOnce() -> u64) -> Self {
        if self == Self::EXACT {
            self
        } else {
            Self {
                fold: (draw() % FOLDS as u64) as u8,
                ..self
            }
        }
    }

    /// None if it was all but sure to be taken, and so brings no luck with it.
    pub fn fold(self) -> Option<usize> {
        (self.scale >= NEARLY_ONE).then_some(self.fold.into())
    }

    /// About how many bytes there were for each sample when this one was taken. Zero if it was sure
    /// to be.
    pub fn interval(self, size: u64) -> f64 {
        if self.scale <= 1.0 {
            0.0
        } else {
            (size as f64 + 1.0) / -(-1.0 / self.scale).ln_1p()
        }
    }

    pub fn count(self) -> f64 {
        self.scale
    }

    pub fn bytes(self, size: u64) -> u64 {
        if self.scale == 1.0 {
            size
        } else {
            (size as f64 * self.scale).round() as u64
        }
    }

    /// What the sample adds to the variance of a sum of bytes.
    pub fn variance(self, size: u64) -> f64 {
        self.scale * (self.scale - 1.0) * (size as f64).powi(2)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Totals {
    pub bytes: u64,
    pub count: u64,
    /// Spent in page faults. It is zero unless they were timed.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub time_ns: u64,
}

fn is_zero(number: &u64) -> bool {
    *number == 0
}

/// Which of the totals sorts, filters and sizes a report's stacks.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Measure {
    Bytes,
    Count,
    Time,
}

impl Totals {
    pub fn new(bytes: u64, count: u64) -> Self {
        Self {
            bytes,
            count,
            time_ns: 0,
        }
    }

    pub fn of(self, measure: Measure) -> u64 {
        match measure {
            Measure::Bytes => self.bytes,
            Measure::Count => self.count,
            Measure::Time => self.time_ns,
        }
    }
}

impl std::ops::Add for Totals {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            bytes: self.bytes.saturating_add(other.bytes),
            count: self.count.saturating_add(other.count),
            time_ns: self.time_ns.saturating_add(other.time_ns),
        }
    }
}

impl std::ops::Sub for Totals {
    type Output = Self;

    /// Each figure stops at zero.
    fn sub(self, other: Self) -> Self {
        Self {
            bytes: self.bytes.saturating_sub(other.bytes),
            count: self.count.saturating_sub(other.count),
            time_ns: self.time_ns.saturating_sub(other.time_ns),
        }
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
