//! Random intercepts and group means.

use std::f64::consts::FRAC_PI_2;

use epiknot_numerics::linalg::{add_scaled, dot};
use epiknot_numerics::random::Stream;
use epiknot_numerics::{Control, Result};

use crate::linear::{Regression, draw_index, draw_normal};

/// The number of quantiles of the half-Cauchy prior on the ratio of the intercepts' SD to the residual SD.
const RATIO_GRID_SIZE: usize = 128;
/// Gibbs steps between the variance ratio and the coefficients, from least squares. The intercepts are integrated out.
const GIBBS_STEP_COUNT: usize = 3;

pub struct Groups<'a> {
    pub codes: &'a [u32],
    sizes: Vec<f64>,
}

/// One posterior draw of a linear model with random intercepts.
pub struct MixedDraw {
    /// For all rows, the fixed part plus the intercept.
    pub means: Vec<f64>,
    /// For all rows, the intercept plus the effects of the penalised columns.
    pub group_effects: Vec<f64>,
    pub sd: f64,
}

impl<'a> Groups<'a> {
    pub fn new(codes: &'a [u32]) -> Self {
        let mut sizes = vec![0.0; codes.iter().max().map_or(0, |&code| code as usize + 1)];
        codes.iter().for_each(|&code| sizes[code as usize] += 1.0);
        Self { codes, sizes }
    }

    pub fn count_groups(&self) -> usize {
        self.sizes.len()
    }

    pub fn compute_means(&self, column: &[f64]) -> Vec<f64> {
        let mut means = vec![0.0; self.sizes.len()];
        for (&code, value) in self.codes.iter().zip(column) {
            means[code as usize] += value / self.sizes[code as usize];
        }
        means
    }

    /// Sums `values`, which has one value for each of `rows`, in each group.
    fn compute_sums(&self, rows: &[u32], values: impl Iterator<Item = f64>) -> Vec<f64> {
        let mut sums = vec![0.0; self.sizes.len()];
        rows.iter().zip(values).for_each(|(&row, value)| sums[self.codes[row as usize] as usize] += value);
        sums
    }

    /// Draws the model of `response`, which has one value for each fitted row.
    pub fn draw_mixed_model(
        &self,
        regression: &Regression,
        response: &[f64],
        stream: &mut Stream,
        control: &Control,
    ) -> Result<MixedDraw> {
        let rows = regression.fit_rows;
        let sum_column =
            |column: &&[f64]| self.compute_sums(rows, rows.iter().map(|&row| column[row as usize]));
        let column_sums: Vec<Vec<f64>> = regression.columns.iter().map(sum_column).collect();
        let (counts, response_sums) = (&column_sums[0], self.compute_sums(rows, response.iter().copied()));
        let summarise_residuals = |means: &[f64]| {
            let residuals: Vec<f64> =
                rows.iter().zip(response).map(|(&row, y)| y - means[row as usize]).collect();
            (dot(&residuals, &residuals), self.compute_sums(rows, residuals.into_iter()))
        };
        let products = regression.compute_products(response);
        let mut means =
            regression.predict(&regression.fit(&regression.gram, &products, stream, control)?.compute_mean());
        let (mut ratio, mut sd, mut coefficients) = (0.0, 0.0, Vec::new());
        for _ in 0..GIBBS_STEP_COUNT {
            let (rss, residual_sums) = summarise_residuals(&means);
            ratio = draw_variance_ratio(counts, &residual_sums, rss, stream);
            let (mut gram, mut products) = (regression.gram.clone(), products.clone());
            for (group, (count, response_sum)) in counts.iter().zip(&response_sums).enumerate() {
                control.check()?;
                let shrinkage = ratio / (1.0 + count * ratio);
                let sums: Vec<f64> = column_sums.iter().map(|sums| sums[group]).collect();
                gram.add_outer_product(-shrinkage, &sums);
                add_scaled(&mut products.with_columns, -shrinkage * response_sum, &sums);
                products.sum_of_squares -= shrinkage * response_sum * response_sum;
            }
            let posterior = regression.fit(&gram, &products, stream, control)?;
            sd = posterior.draw_sd(stream);
            coefficients = posterior.draw_coefficients(sd, stream);
            means = regression.predict(&coefficients);
        }
        let draw_intercept = |(count, sum): (&f64, f64)| {
            let shrinkage: f64 = ratio / (1.0 + count * ratio);
            shrinkage * sum + sd * shrinkage.sqrt() * draw_normal(stream)
        };
        let intercepts: Vec<f64> =
            counts.iter().zip(summarise_residuals(&means).1).map(draw_intercept).collect();
        let mut group_effects = self.broadcast(&intercepts);
        add_scaled(&mut means, 1.0, &group_effects);
        for (column, &coefficient) in
            regression.columns.iter().zip(&coefficients).skip(regression.linear_count)
        {
            add_scaled(&mut group_effects, coefficient, column);
        }
        Ok(MixedDraw { means, group_effects, sd })
    }

    /// Repeats each group's value for its rows.
    pub fn broadcast(&self, group_values: &[f64]) -> Vec<f64> {
        crate::expression::gather(group_values, self.codes)
    }
}

/// Draws the intercepts' variance over the residual variance, given each group's row count and sum of residuals.
fn draw_variance_ratio(counts: &[f64], residual_sums: &[f64], rss: f64, stream: &mut Stream) -> f64 {
    // Groups of equal size share one term of the likelihood: (size, number of groups, sum of squared sums).
    let mut by_size = std::collections::BTreeMap::<u64, (f64, f64)>::new();
    for (&count, sum) in counts.iter().zip(residual_sums) {
        let (group_count, squares) = by_size.entry(count as u64).or_default();
        *group_count += 1.0;
        *squares += sum * sum;
    }
    let row_count: f64 = counts.iter().sum();
    let get_ratio = |index: usize| (FRAC_PI_2 * (index as f64 + 0.5) / RATIO_GRID_SIZE as f64).tan().powi(2);
    let compute_loglik = |ratio: f64| {
        let (mut log_determinant, mut quadratic) = (0.0, rss);
        for (&size, (group_count, squares)) in &by_size {
            log_determinant += group_count * (size as f64 * ratio).ln_1p();
            quadratic -= squares * ratio / (1.0 + size as f64 * ratio);
        }
        -0.5 * (log_determinant + row_count * quadratic.max(f64::MIN_POSITIVE).ln())
    };
    let logliks: Vec<f64> = (0..RATIO_GRID_SIZE).map(get_ratio).map(compute_loglik).collect();
    get_ratio(draw_index(&logliks, stream).0)
}
