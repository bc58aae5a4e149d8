//! The 95% interval of a sampled total.

/// The normal distribution's 97.5th percentile.
pub const Z_95: f64 = 1.96;

/// A quantile of the gamma distribution with this mean and variance, by Wilson and Hilferty's cube
/// root.
fn gamma_quantile(mean: f64, variance: f64, z: f64) -> f64 {
    if mean <= 0.0 {
        return 0.0;
    }
    let spread = variance / (9.0 * mean * mean);
    mean * (1.0 - spread + z * spread.sqrt()).max(0.0).powi(3)
}

/// Fay and Feuer's interval for a weighted sum of counts, which holds for few samples too. Its
/// upper end allows for one sample more than was seen, of `largest_weight`.
pub fn interval_of_sum(sum: f64, variance: f64, largest_weight: f64) -> (f64, f64) {
    let low = gamma_quantile(sum, variance, -Z_95);
    let high = gamma_quantile(
        sum + largest_weight,
        variance + largest_weight.powi(2),
        Z_95,
    );
    (low.min(sum), high.max(sum))
}

/// The same in whole bytes.
pub fn interval(bytes: u64, variance: f64, largest_weight: u64) -> (u64, u64) {
    let (low, high) = interval_of_sum(bytes as f64, variance, largest_weight as f64);
    ((low as u64).min(bytes), (high.ceil() as u64).max(bytes))
}

#[cfg(test)]
mod tests {
    #[test]
    fn equal_weights_give_poissons_exact_limits() {
        for (samples, low, high) in [(0, 0.0, 3.689), (10, 4.795, 18.39), (100, 81.36, 121.63)] {
            let found = super::interval(samples * 1000, samples as f64 * 1e6, 1000);
            assert!(
                (found.0 as f64 - low * 1e3).abs() < 30.0
                    && (found.1 as f64 - high * 1e3).abs() < 30.0,
                "{found:?}"
            );
        }
    }
}
