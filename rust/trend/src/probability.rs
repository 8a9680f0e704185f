//! Normal and Student's t probabilities, from the log tails of the numerics crate.

use epiknot_distributions::copulas::normal_quantile;
use epiknot_numerics::special::{incomplete, log_cdf};

/// From these degrees of freedom on, Student's t is replaced by the normal distribution.
const NORMAL_DF: f64 = 1e7;

/// The standard normal quantile of a `probability` strictly between 0 and 1.
pub fn compute_normal_quantile(probability: f64) -> f64 {
    if probability == 0.5 { 0.0 } else { normal_quantile((probability / (1.0 - probability)).ln()).value }
}

/// The normal CDF at `shift` above the quantile of a positive `probability`.
pub fn shift_normal_probability(probability: f64, shift: f64) -> f64 {
    if shift == 0.0 || probability == 1.0 {
        return probability;
    }
    log_cdf::normal(compute_normal_quantile(probability) + shift).lower.exp()
}

/// The two-sided p-value of Student's t; infinite `df` gives the normal distribution.
pub fn compute_two_sided_p_value(t: f64, df: f64) -> f64 {
    if !t.is_finite() {
        return if t.is_nan() { f64::NAN } else { 0.0 };
    }
    let tails =
        if df > 0.0 && df < NORMAL_DF { incomplete::student(t.abs(), df) } else { log_cdf::normal(t.abs()) };
    (2.0 * tails.upper.exp()).min(1.0)
}

#[cfg(test)]
mod tests {
    use statrs::distribution::{ContinuousCDF, Normal, StudentsT};

    use super::*;

    #[test]
    fn normal_quantile_agrees_with_statrs() {
        for probability in (1..2000).map(|step| f64::from(step) / 2000.0).chain([1e-7, 1.0 - 1e-7]) {
            let expected = Normal::standard().inverse_cdf(probability);
            assert!((compute_normal_quantile(probability) - expected).abs() < 1e-12, "at {probability}");
        }
    }

    #[test]
    fn p_value_agrees_with_statrs_and_libm() {
        for t in [0.0, 1e-5, 0.3, -2.0, 7.0, 30.0] {
            for df in [1.0, 2.5, 30.0, 200.0] {
                let expected = 2.0 * StudentsT::new(0.0, 1.0, df).unwrap().sf(f64::abs(t));
                // statrs loses digits near t = 0, where it subtracts from 1.
                let tolerance = if t == 1e-5 { 1e-8 } else { 1e-12 };
                assert!(
                    (compute_two_sided_p_value(t, df) / expected - 1.0).abs() < tolerance,
                    "at {t}, {df}"
                );
            }
            let expected = libm::erfc(f64::abs(t) / std::f64::consts::SQRT_2);
            assert!((compute_two_sided_p_value(t, f64::INFINITY) / expected - 1.0).abs() < 1e-12, "at {t}");
        }
    }

    #[test]
    fn extreme_statistics_have_p_value_zero() {
        for df in [5.0, f64::INFINITY] {
            assert!([1e150, 1e300, f64::INFINITY].iter().all(|&t| compute_two_sided_p_value(t, df) == 0.0));
            assert!(compute_two_sided_p_value(f64::NAN, df).is_nan());
        }
    }
}
