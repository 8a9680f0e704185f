//! A broken line whose joinpoints are given: generalised least squares, with no search.

use std::f64::consts::TAU;

use super::autocorrelation::{RestrictedLikelihood, RhoDistribution};
use super::problem::{Layout, Series, find_first_row_after_jump};
use super::whitening::Whitening;
use crate::censored_count::inflate_residuals;
use crate::fit::{Fit, Model};
use crate::gram_schmidt::GramSchmidt;
use crate::resampling::{ErrorDistribution, ResamplingPlan, collect_quantities};
use epiknot_numerics::linalg::{add_scaled, dot};
use epiknot_numerics::{Control, Error, Result};

/// The regression of a series on the line's values at its ends and joinpoints, and on any jump.
struct Regression<'a> {
    series: Series<'a>,
    /// The first x, the joinpoints and the last x.
    edges: Vec<f64>,
    /// The first x after the jump, if there is one.
    jump_start: Option<f64>,
    /// The largest root of a weight; the likelihood's roots are relative to it.
    max_sqrt_weight: f64,
    likelihood: RestrictedLikelihood,
}

/// The solution of a [`Regression`] for one value of rho.
struct Solution {
    whitening: Whitening,
    /// Row j gives estimate j, in the order of [`Fit::covariance`], from a whitened response.
    influence: Vec<Vec<f64>>,
    estimates: Vec<f64>,
    /// Whitened, and exactly zero for a perfect fit.
    residuals: Vec<f64>,
}

impl<'a> Regression<'a> {
    fn new(series: Series<'a>, layout: &Layout, knots: &[f64]) -> Result<Self> {
        let (x, count) = (series.x, series.x.len());
        let edges = [&[x[0]], knots, &[x[count - 1]]].concat();
        let jump_start = x.get(find_first_row_after_jump(x, layout)?).copied();
        let mut columns = vec![vec![0.0; count]; edges.len()];
        for (row, &x) in x.iter().enumerate() {
            let segment = knots.partition_point(|&knot| knot < x);
            let fraction = (x - edges[segment]) / (edges[segment + 1] - edges[segment]);
            (columns[segment][row], columns[segment + 1][row]) = (1.0 - fraction, fraction);
        }
        columns.extend(jump_start.map(|start| x.iter().map(|&x| f64::from(x >= start)).collect()));
        let max_sqrt_weight = series.sqrt_weight.iter().copied().fold(0.0, f64::max);
        let sqrt_weight: Vec<f64> =
            series.sqrt_weight.iter().map(|sqrt_weight| sqrt_weight / max_sqrt_weight).collect();
        let likelihood = RestrictedLikelihood {
            columns,
            response: series.z.iter().map(|z| z - series.z[0]).collect(),
            rounding: series
                .z
                .iter()
                .zip(&sqrt_weight)
                .map(|(z, sqrt_weight)| (1e-13 * sqrt_weight * z).powi(2))
                .sum(),
            sqrt_weight,
            correlation: layout.correlation,
        };
        Ok(Self { series, edges, jump_start, max_sqrt_weight, likelihood })
    }

    fn get_df(&self) -> f64 {
        self.series.x.len() as f64 - self.likelihood.columns.len() as f64
    }

    fn get_missing_sse(&self) -> f64 {
        self.series.missing_sse / self.max_sqrt_weight.powi(2)
    }

    fn solve(&self, rho: f64) -> Result<Solution> {
        let RestrictedLikelihood { columns, response, sqrt_weight, correlation, rounding } = &self.likelihood;
        let whitening = Whitening::new(sqrt_weight, rho, *correlation);
        let (mut columns, mut response, mut projection) =
            (columns.clone(), response.clone(), GramSchmidt::default());
        columns.iter_mut().chain([&mut response]).for_each(|column| whitening.whiten(column));
        if self.get_df() < 1.0 || !columns.iter().all(|column| projection.add(column.iter().copied())) {
            return Err(Error::Data(format!(
                "{} observations do not determine the {} coefficients and the error variance of this model. \
                 Give fewer knots=, or move them away from jump=.",
                response.len(),
                columns.len()
            )));
        }
        let combine_columns = |factors: &[f64]| {
            let mut sum = vec![0.0; response.len()];
            columns.iter().zip(factors).for_each(|(column, &factor)| add_scaled(&mut sum, factor, column));
            sum
        };
        let by_column: Vec<Vec<f64>> =
            projection.compute_inverse().chunks(columns.len()).map(combine_columns).collect();
        let mut influence = Vec::new();
        for (segment, &[start, end]) in self.edges.array_windows().enumerate() {
            let mut value = by_column[segment].clone();
            let slope = by_column[segment + 1].iter().zip(&value).map(|(b, a)| (b - a) / (end - start));
            let slope = slope.collect();
            // The lines of later segments include the jump.
            if self.jump_start.is_some_and(|jump_start| start >= jump_start) {
                add_scaled(&mut value, 1.0, &by_column[self.edges.len()]);
            }
            influence.extend([value, slope]);
        }
        influence.extend(by_column.get(self.edges.len()).cloned());
        let mut estimates: Vec<f64> = influence.iter().map(|row| dot(row, &response)).collect();
        estimates[..2 * (self.edges.len() - 1)].iter_mut().step_by(2).for_each(|z| *z += self.series.z[0]);
        if projection.residualise(&mut response) <= *rounding {
            response.fill(0.0);
        }
        Ok(Solution { whitening, influence, estimates, residuals: response })
    }
}

/// Fits the line through `knots`, which lie inside the range of x in increasing order. `None` estimates rho.
pub fn fit(
    series: Series,
    layout: &Layout,
    knots: &[f64],
    rho: Option<f64>,
    control: &Control,
) -> Result<Fit> {
    let regression = Regression::new(series, layout, knots)?;
    let (count, df) = (series.x.len() as f64, regression.get_df());
    let rho = rho.map_or_else(|| regression.likelihood.estimate_rho(df, control), Ok)?;
    let Solution { whitening, influence, estimates, residuals } = regression.solve(rho)?;
    control.advance(1)?;
    let sse = dot(&residuals, &residuals) + regression.get_missing_sse();
    let deviance = sse * regression.max_sqrt_weight.powi(2);
    let bic = (deviance / count).ln() + (count - df) * count.ln() / count;
    let (lines, covariate_coefficients) = estimates.as_chunks();
    let products = influence.iter().flat_map(|first| influence.iter().map(|second| dot(first, second)));
    Ok(Fit {
        knots: knots.to_vec(),
        lines: lines.to_vec(),
        covariate_coefficients: covariate_coefficients.to_vec(),
        covariance: products.map(|product| product * sse / df).collect(),
        df,
        deviance,
        loglik: -0.5 * (count * ((TAU * sse / count).ln() + 1.0) + whitening.compute_log_determinant()),
        dispersion: deviance / df,
        nuisance: rho,
        models: vec![Model { knots: knots.to_vec(), deviance, criteria: [bic, bic, f64::NAN] }],
        ..Fit::default()
    })
}

/// Empirical-quantile intervals of the [`collect_quantities`], with the joinpoints held in every resample.
pub fn compute_empirical_intervals(
    fitted: &super::intervals::Fitted,
    range: [f64; 2],
    plan: &ResamplingPlan,
    control: &Control,
) -> Result<Vec<[f64; 3]>> {
    let regression = Regression::new(fitted.series, &fitted.layout, fitted.knots)?;
    let Solution { whitening, influence, estimates, residuals } = regression.solve(fitted.rho)?;
    let distribution = ErrorDistribution::new(
        &inflate_residuals(&residuals, regression.get_missing_sse()),
        regression.get_df(),
    );
    let other_rhos = if fitted.rho_is_estimated && regression.get_df() >= 2.0 {
        RhoDistribution::new(&regression.likelihood, fitted.rho, control)?
    } else {
        None
    };
    let draw = |errors: &mut Vec<f64>, rng: &mut _| {
        distribution.fill(errors, rng);
        if let Some(rhos) = &other_rhos {
            rhos.apply_drawn_correlation(errors, &whitening, rng);
        }
        let drawn: Vec<f64> =
            estimates.iter().zip(&influence).map(|(estimate, row)| estimate + dot(row, errors)).collect();
        let (lines, covariate_coefficients) = drawn.as_chunks();
        Ok(collect_quantities(fitted.series.x[0], lines, fitted.knots, covariate_coefficients, range))
    };
    plan.compute_intervals(control, || residuals.clone(), draw)
}
