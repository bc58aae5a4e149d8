//! Finds the moment at which a total was highest, and how high that was.
//!
//! With every block seen, that is a running maximum. With samples, the highest estimate is mostly
//! the one whose noise was greatest: a flat heap of 10 MB seems to reach 100 MB. So the samples are
//! dealt into *folds*. Each fold is measured at the moment that the other folds find highest, and
//! its own luck has no say in that. The sum of the folds is then an unbiased estimate of the total
//! at those moments.

use crate::model::{FOLDS, Weight, interval};

/// A moment's estimate is discounted by a factor of e^(CAUTION / samples) before moments are
/// compared. Otherwise one that is barely sampled would win by chance, and the measurement would be
/// as coarse. Simulations of flat, rising and spiking heaps do best at about this value.
const CAUTION: f64 = 25.0;
/// An estimate from this many samples is good enough that the peak should not be given as less.
const SAMPLES_TO_TRUST: f64 = 100.0;

#[derive(Clone, Copy, Default)]
struct Sum {
    bytes: u64,
    variance: f64,
}

impl Sum {
    fn add(&mut self, size: u64, weight: Weight) {
        self.bytes = self.bytes.saturating_add(weight.bytes(size));
        self.variance += weight.variance(size);
    }

    fn subtract(&mut self, size: u64, weight: Weight) {
        self.bytes = self.bytes.saturating_sub(weight.bytes(size));
        // Rounding must not leave a variance behind.
        self.variance = if self.bytes == 0 {
            0.0
        } else {
            (self.variance - weight.variance(size)).max(0.0)
        };
    }
}

#[derive(Clone, Copy, Default)]
struct Fold {
    now: Sum,
    /// The most that the other folds have made of any moment, and what this one had then.
    best_score: f64,
    measured: u64,
}

/// For whom the present is the best moment so far.
#[derive(Default)]
pub struct NewHighs {
    pub of_seen: bool,
    pub of_folds: [bool; FOLDS],
}

#[derive(Default)]
pub struct Summit {
    all: Sum,
    /// The bytes of the blocks themselves, whatever they stand for. The peak is certain to be no
    /// less than their most.
    seen: u64,
    most_seen: u64,
    all_at_most_seen: u64,
    /// Of the blocks that are in no fold, as they were sure to be sampled. They are measured with
    /// the first fold.
    certain: u64,
    /// None until there is a block that was not.
    folds: Option<Box<[Fold; FOLDS]>>,
    /// What the latest such block stands for.
    one_sample: u64,
    upper_bound: u64,
}

impl Summit {
    pub fn add(&mut self, size: u64, weight: Weight) -> NewHighs {
        match weight.fold() {
            None => self.certain = self.certain.saturating_add(size),
            Some(fold) => {
                self.one_sample = weight.interval(size) as u64;
                self.start_folds()[fold].now.add(size, weight);
            }
        }
        self.all.add(size, weight);
        self.seen = self.seen.saturating_add(size);
        let of_seen = self.seen > self.most_seen;
        if of_seen {
            self.most_seen = self.seen;
            self.all_at_most_seen = self.all.bytes;
        }
        NewHighs {
            of_seen,
            of_folds: self.compare_moments(weight.fold()),
        }
    }

    pub fn subtract(&mut self, size: u64, weight: Weight) {
        match weight.fold() {
            None => self.certain = self.certain.saturating_sub(size),
            Some(fold) => self.start_folds()[fold].now.subtract(size, weight),
        }
        self.all.subtract(size, weight);
        self.seen = self.seen.saturating_sub(size);
    }

    /// Until now every fold would have chosen the same moment.
    fn start_folds(&mut self) -> &mut [Fold; FOLDS] {
        self.folds.get_or_insert_with(|| {
            let mut folds = [Fold {
                best_score: self.most_seen as f64,
                ..Fold::default()
            }; FOLDS];
            folds[0].measured = self.most_seen;
            folds.into()
        })
    }

    /// A block has just been added, to this fold if to any.
    fn compare_moments(&mut self, added_to: Option<usize>) -> [bool; FOLDS] {
        let Some(folds) = &mut self.folds else {
            return [false; FOLDS];
        };
        self.upper_bound = self
            .upper_bound
            .max(interval(self.all.bytes, self.all.variance, self.one_sample).1);
        let sampled_bytes: f64 = folds.iter().map(|fold| fold.now.bytes as f64).sum();
        let sampled_variance: f64 = folds.iter().map(|fold| fold.now.variance).sum();
        let scale = FOLDS as f64 / (FOLDS - 1) as f64;
        std::array::from_fn(|index| {
            let fold = &mut folds[index];
            let bytes = self.certain as f64 + scale * (sampled_bytes - fold.now.bytes as f64);
            let variance = scale * scale * (sampled_variance - fold.now.variance).max(0.0);
            let score = bytes * (-CAUTION * variance / (bytes * bytes)).exp();
            // A fold's own sample must not decide when it is measured.
            let is_best = added_to != Some(index) && score > fold.best_score;
            if is_best {
                fold.best_score = score;
                fold.measured =
                    fold.now
                        .bytes
                        .saturating_add(if index == 0 { self.certain } else { 0 });
            }
            is_best
        })
    }

    pub fn has_folds(&self) -> bool {
        self.folds.is_some()
    }

    /// None if there are no folds, or they have so few samples that they come to less than was
    /// really seen. The peak is then the moment at which most was seen.
    pub fn measured_by_folds(&self) -> Option<u64> {
        let bytes = self
            .folds
            .as_ref()?
            .iter()
            .map(|fold| fold.measured)
            .fold(0, u64::saturating_add);
        (bytes >= self.most_seen).then_some(bytes)
    }

    pub fn present(&self) -> u64 {
        self.all.bytes
    }

    pub fn highest(&self) -> u64 {
        let measured = self.measured_by_folds().unwrap_or(self.all_at_most_seen);
        let is_present_trusted =
            (self.all.bytes as f64).powi(2) >= SAMPLES_TO_TRUST * self.all.variance;
        if is_present_trusted {
            measured.max(self.all.bytes)
        } else {
            measured
        }
    }

    /// With samples: the highest upper end that any moment's interval had. The true peak may have
    /// come when the samples were too few for that moment to be chosen, but it was one of these.
    pub fn upper_bound(&self) -> Option<u64> {
        self.has_folds().then_some(self.upper_bound)
    }
}
