//! The variance function of overdispersed counts: dispersion * mean * (1 + sigma * mean).
//!
//! Its first part is proportional to the Poisson variance, and its second is noise relative to the mean.

use crate::optimise::minimise;
use epiknot_numerics::{Control, Result};

/// The upper bound of the exponent. At 1, sigma is infinite.
const MAX_EXPONENT: f64 = 0.999;

/// Returns sigma, from each row's fitted mean, squared Pearson residual and leverage at sigma = 0.
///
/// It maximises the restricted normal pseudo-likelihood, in which the variance over the mean is at least
/// `min_dispersion`. The leverages allow for spurious knots, which absorb the residuals of overweighted rows.
/// The parameter is the exponent of the mean by which that ratio grows from the smallest mean to the largest. It
/// is shrunk by the empirical Bayes factor 1 - 1 / (likelihood ratio statistic), so sigma is continuous in the
/// data, and exactly 0 unless they are evidence for it.
pub fn estimate_sigma(
    means: &[f64],
    squares: &[f64],
    leverages: &[f64],
    min_dispersion: f64,
    control: &Control,
) -> Result<f64> {
    let smallest = means.iter().copied().fold(f64::INFINITY, f64::min);
    let largest = means.iter().copied().fold(0.0, f64::max);
    let convert_to_sigma = |exponent: f64| {
        let growth = (largest / smallest).powf(exponent);
        (growth - 1.0) / (largest - growth * smallest)
    };
    let df: f64 = leverages.iter().map(|leverage| 1.0 - leverage).sum();
    let compute_loss = |exponent: f64| {
        if control.check().is_err() {
            return f64::NAN;
        }
        let sigma = convert_to_sigma(exponent);
        let (mut log_factors, mut sse) = (0.0, 0.0);
        for ((mean, square), leverage) in means.iter().zip(squares).zip(leverages) {
            let factor = (1.0 + sigma * mean) / (1.0 + sigma * smallest);
            log_factors += (1.0 - leverage) * factor.ln();
            sse += square / factor;
        }
        let dispersion = (sse / df).max(min_dispersion);
        log_factors + df * dispersion.ln() + sse / dispersion
    };
    let exponent = minimise(0.0, MAX_EXPONENT, 1e-3, compute_loss);
    // The statistic is NaN if the means are equal or the fit is exact.
    let statistic = compute_loss(0.0) - compute_loss(exponent);
    control.check()?;
    Ok(if statistic > 1.0 { convert_to_sigma(exponent * (1.0 - 1.0 / statistic)) } else { 0.0 })
}
