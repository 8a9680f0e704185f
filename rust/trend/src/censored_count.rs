//! The probability of a count that is known only to lie between two bounds.

use epiknot_numerics::autodiff::Real;
use epiknot_numerics::special::gamma::ln_gamma;

/// An interval-censored count. The bounds are inclusive integers, and equal for an exact count.
#[derive(Clone, Copy)]
pub struct CountBounds {
    pub lower: f64,
    pub upper: f64,
}

impl From<[f64; 2]> for CountBounds {
    fn from([lower, upper]: [f64; 2]) -> Self {
        Self { lower, upper }
    }
}

impl CountBounds {
    pub fn is_censored(self) -> bool {
        self.lower < self.upper
    }

    /// ln P(lower <= Y <= upper) - ln P(Y = lower), which turns the log-likelihood of `lower` into the censored one.
    /// Y is negative binomial with variance mean + sigma mean^2, or Poisson if `ln_sigma` is `None`.
    pub fn compute_log_ratio<T: Real>(self, ln_mean: T, ln_sigma: Option<T>) -> T {
        let ln_odds = ln_sigma.map_or(ln_mean, |ln_sigma| ln_mean - (ln_mean + ln_sigma).softplus());
        let sigma = ln_sigma.map(Real::exp);
        // Horner's rule on the ratios P(count + 1) / P(count), on the log scale.
        (self.lower as u64..self.upper as u64).rev().fold(T::constant(0.0), |total, count| {
            let count = count as f64;
            let ln_ratio = ln_odds - (count + 1.0).ln();
            (total + sigma.map_or(ln_ratio, |sigma| ln_ratio + (sigma * count).ln_1p())).softplus()
        })
    }

    /// The Poisson mean that maximises the probability: the geometric mean of the possible counts.
    pub fn compute_saturated_mean(self) -> f64 {
        if self.lower == 0.0 || !self.is_censored() {
            return self.lower;
        }
        ((ln_gamma(self.upper + 1.0) - ln_gamma(self.lower)) / (self.upper - self.lower + 1.0)).exp()
    }
}

/// The fraction of a row's information that censoring removed (Orchard and Woodbury 1972). It is also about what
/// the row's squared Pearson residual lacks, so estimates of the dispersion add it.
pub fn compute_missing_fraction(information: f64, complete_information: f64) -> f64 {
    (1.0 - information / complete_information).clamp(0.0, 1.0)
}

/// Returns `residuals` scaled so that their sum of squares grows by `missing_sse`.
pub fn inflate_residuals(residuals: &[f64], missing_sse: f64) -> Vec<f64> {
    let sse: f64 = residuals.iter().map(|residual| residual * residual).sum();
    let factor = if sse > 0.0 { (1.0 + missing_sse / sse).sqrt() } else { 1.0 };
    residuals.iter().map(|residual| factor * residual).collect()
}
