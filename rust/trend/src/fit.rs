//! What every trend method returns for a series.

use rayon::prelude::*;

use epiknot_numerics::{Error, Result};

#[derive(Clone, Default)]
pub struct Fit {
    pub knots: Vec<f64>,
    /// Each segment's value at its start, and its slope.
    pub lines: Vec<[f64; 2]>,
    /// The jump, or the covariates' coefficients.
    pub covariate_coefficients: Vec<f64>,
    /// Of `lines` and then `covariate_coefficients`, row by row, from lines that need not join.
    pub covariance: Vec<f64>,
    /// The residual degrees of freedom behind `covariance`.
    pub df: f64,
    pub deviance: f64,
    pub loglik: f64,
    /// The error variance, or the factor on the family's variance.
    pub dispersion: f64,
    /// The autocorrelation, the negative binomial's sigma, or the random intercept's SD.
    pub nuisance: f64,
    /// The minimum number of distinct values of x that a segment with continuous knots was allowed.
    pub min_distinct_x: usize,
    /// What noise shared by the rows at one x adds to the lines' variances, as a fraction of them.
    pub shared_variance_ratio: f64,
    /// What random slopes of groups add to the variance of a common slope, and to its covariance with
    /// the level at the mean x.
    pub slope_excess: [f64; 2],
    pub models: Vec<Model>,
    pub tests: Vec<Test>,
    /// The least squares problem that a joinpoint fit of censored counts converged to; otherwise empty.
    pub working_rows: Vec<WorkingRow>,
}

/// A row of the weighted least squares approximation to a likelihood at its maximum.
#[derive(Clone, Copy)]
pub struct WorkingRow {
    pub response: f64,
    pub sqrt_weight: f64,
    /// The fraction of the row's information that censoring removed.
    pub missing_information: f64,
}

/// One of the models compared.
#[derive(Clone, Default)]
pub struct Model {
    pub knots: Vec<f64>,
    pub deviance: f64,
    /// BIC, BIC3 and, for joinpoint, the weight that mixes them.
    pub criteria: [f64; 3],
}

/// One test of fewer knots against more.
#[derive(Clone, Copy)]
pub struct Test {
    pub null_knots: usize,
    pub alternative_knots: usize,
    pub statistic: f64,
    pub p_value: f64,
    pub level: f64,
}

/// Runs `compute` on each series in parallel. One that fails does not stop the others; Ctrl-C does.
pub fn map_series<T: Send>(
    series_count: usize,
    compute: impl Fn(usize) -> Result<T> + Sync,
) -> Result<Vec<Result<T>>> {
    let results = (0..series_count).into_par_iter().with_max_len(1 + series_count / 256).map(|series| {
        match compute(series) {
            Err(Error::Interrupted) => Err(Error::Interrupted),
            result => Ok(result),
        }
    });
    results.collect()
}
