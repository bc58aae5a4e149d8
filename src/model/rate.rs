//! How fast a stack grows. A report holds this as it is, so these names are JSON's too.

use super::interval_of_sum;
use serde::{Deserialize, Serialize};

/// Fewer samples than this show no rate. Of many slow leaks, those that have three or four are mostly
/// those that had luck, so their rates would be far too high. Five count as a little less than five
/// if their weights differ.
const FEWEST_SAMPLES: f64 = 4.4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Rate {
    /// None if the samples cannot show it.
    pub bytes_per_s: Option<f64>,
    /// If it comes from samples: its 95% interval, and what that is worked out from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes_per_s_low: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes_per_s_high: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub estimate: Option<RateEstimate>,
}

/// What the samples say, in bytes a second. Unlike a rate that may be unknown, these add up: stacks
/// that have one sample each can show a rate together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RateEstimate {
    pub mean: f64,
    pub variance: f64,
    /// What one more sample would have added, at the most.
    pub one_sample: f64,
    /// The most that it may have grown in a way that did not look steady. This raises only the
    /// upper bound.
    pub unsteady: f64,
}

impl RateEstimate {
    pub fn interval(self) -> (f64, f64) {
        let (low, high) = interval_of_sum(self.mean, self.variance, self.one_sample);
        (low, high + self.unsteady)
    }

    pub fn shows_a_rate(self) -> bool {
        self.rests_on(FEWEST_SAMPLES)
    }

    /// Whether it is as sure as a sum of so many equal samples.
    pub fn rests_on(self, samples: f64) -> bool {
        self.mean > 0.0 && self.mean.powi(2) >= samples * self.variance
    }
}

fn to_tenths(rate: f64) -> f64 {
    (rate * 10.0).round() / 10.0
}

impl Rate {
    pub fn exact(bytes_per_s: f64) -> Self {
        Self {
            bytes_per_s: Some(to_tenths(bytes_per_s)),
            ..Self::default()
        }
    }

    pub fn estimated(estimate: RateEstimate) -> Self {
        let (low, high) = estimate.interval();
        let is_known = estimate.shows_a_rate();
        Self {
            bytes_per_s: is_known.then_some(to_tenths(estimate.mean).max(0.1)),
            bytes_per_s_low: Some(if is_known {
                (low * 10.0).floor() / 10.0
            } else {
                0.0
            }),
            bytes_per_s_high: Some((high * 10.0).ceil() / 10.0),
            estimate: Some(estimate),
        }
    }

    /// Zero if it is unknown.
    pub fn known(self) -> f64 {
        self.bytes_per_s.unwrap_or(0.0)
    }

    /// Known rates rank above unknown ones, and of those, the one for which the samples say most
    /// comes first.
    pub fn rank(self, other: Self) -> std::cmp::Ordering {
        let by_estimate = self.as_estimate().mean.total_cmp(&other.as_estimate().mean);
        self.known().total_cmp(&other.known()).then(by_estimate)
    }

    fn as_estimate(self) -> RateEstimate {
        self.estimate.unwrap_or(RateEstimate {
            mean: self.known(),
            ..RateEstimate::default()
        })
    }
}

impl std::ops::Add for Rate {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        if self.estimate.is_none() && other.estimate.is_none() {
            return Self::exact(self.known() + other.known());
        }
        let one = self.as_estimate();
        let other = other.as_estimate();
        Self::estimated(RateEstimate {
            mean: one.mean + other.mean,
            variance: one.variance + other.variance,
            one_sample: one.one_sample.max(other.one_sample),
            unsteady: one.unsteady + other.unsteady,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of_samples(samples: f64) -> Rate {
        Rate::estimated(RateEstimate {
            mean: samples * 100.0,
            variance: samples * 1e4,
            one_sample: 100.0,
            unsteady: 0.0,
        })
    }

    #[test]
    fn a_rate_without_samples_is_unknown_and_has_a_bound() {
        let rate = of_samples(0.0);
        assert_eq!((rate.bytes_per_s, rate.bytes_per_s_low), (None, Some(0.0)));
        assert!(
            (360.0..375.0).contains(&rate.bytes_per_s_high.unwrap()),
            "{rate:?}"
        );
    }

    #[test]
    fn three_or_four_samples_give_only_a_bound() {
        for samples in [3.0, 4.0] {
            let rate = of_samples(samples);
            assert_eq!(rate.bytes_per_s, None);
            assert!(rate.bytes_per_s_high.unwrap() > 2.0 * samples * 100.0);
        }
        assert_eq!(of_samples(5.0).bytes_per_s, Some(500.0));
    }

    #[test]
    fn stacks_that_show_no_rate_alone_show_one_together() {
        assert_eq!(of_samples(1.0).bytes_per_s, None);
        assert_eq!(
            of_samples(1.0) + of_samples(2.0) + of_samples(3.0),
            of_samples(6.0)
        );
        assert_eq!(of_samples(6.0).bytes_per_s, Some(600.0));
    }

    #[test]
    fn a_known_rate_ranks_above_any_unknown_one() {
        assert!(Rate::exact(1.0).rank(of_samples(2.0)).is_gt());
        assert!(of_samples(2.0).rank(of_samples(0.0)).is_gt());
    }
}
