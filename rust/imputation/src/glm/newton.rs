//! The mode of a categorical model's weighted posterior, by Newton's method with a reused information matrix.

use epiknot_numerics::autodiff::BLOCK;
use epiknot_numerics::linalg::{Cholesky, add_scaled, dot};
use epiknot_numerics::{Control, Result};
use ndarray::Array2;

use super::design::{BlockMatrix, Column, accumulate_products, compute_predictors};
use super::links::{LevelModel, Rows};

/// The scale of the t prior on a standardised slope in the log odds of any two levels.
pub const PRIOR_SCALE: f64 = 2.5;
const PRIOR_DF: f64 = 7.0;
/// At this Newton decrement, every contrast is within 0.1 posterior standard deviations of the mode.
const TOLERANCE: f64 = 0.01;
/// The information is recomputed after a step that multiplies the decrement by more than this.
const MAX_CONTRACTION: f64 = 0.25;
/// The tolerance once the line search finds no increase.
const ROUNDING_DECREMENT: f64 = 1.0;
const MAX_ITERATIONS: usize = 200;
const MAX_HALVINGS: usize = 40;

/// The coefficients run by predictor, each with its intercept first; the cutpoints follow.
pub struct Objective<'a> {
    pub model: &'a mut dyn LevelModel,
    pub matrix: &'a BlockMatrix,
    pub rows: &'a [Rows],
    /// One for each coefficient of each predictor. Intercepts and cutpoints have flat priors.
    pub prior_means: &'a [f64],
    pub control: &'a Control,
}

/// Coefficients, and the factor of an information matrix near them. The factor affects only the rate of convergence.
pub struct Solution {
    pub coefficients: Vec<f64>,
    pub factor: Option<Cholesky>,
}

impl Objective<'_> {
    /// Returns the mode, or `None` if the iterations from `start` do not converge.
    pub fn maximise(&mut self, start: Solution) -> Result<Option<Solution>> {
        let Solution { mut coefficients, mut factor } = start;
        let (mut value, mut gradient) = self.evaluate(&coefficients, None)?;
        let mut previous_decrement = f64::INFINITY;
        'iterations: for _ in 0..MAX_ITERATIONS {
            let is_reused = factor.is_some();
            if !is_reused {
                factor = self.factorise_information(&coefficients)?;
            }
            let Some(cholesky) = factor.as_ref().filter(|_| value.is_finite()) else { break };
            let mut step = gradient.clone();
            cholesky.solve_forward(&mut step);
            let decrement = dot(&step, &step);
            if decrement < TOLERANCE {
                return Ok(Some(Solution { coefficients, factor }));
            }
            if is_reused && decrement > MAX_CONTRACTION * previous_decrement {
                factor = None;
                continue;
            }
            previous_decrement = decrement;
            cholesky.solve_backward(&mut step);
            // Backtracking line search with Armijo's condition.
            for halving in 0..MAX_HALVINGS {
                let length = 0.5f64.powi(halving as i32);
                let mut trial = coefficients.clone();
                add_scaled(&mut trial, length, &step);
                let (trial_value, trial_gradient) = self.evaluate(&trial, None)?;
                if trial_value > value + 0.1 * length * decrement {
                    (coefficients, value, gradient) = (trial, trial_value, trial_gradient);
                    continue 'iterations;
                }
                factor = None;
            }
            // Under separation in a large sample, rounding in the huge predictors can hide the last gain.
            return Ok((decrement < ROUNDING_DECREMENT).then_some(Solution { coefficients, factor }));
        }
        Ok(None)
    }

    fn factorise_information(&mut self, coefficients: &[f64]) -> Result<Option<Cholesky>> {
        let mut information = Array2::zeros((coefficients.len(), coefficients.len()));
        self.evaluate(coefficients, Some(&mut information))?;
        Ok(Cholesky::new(information.view(), self.control)?.ok())
    }

    /// Returns the log posterior and its gradient, and adds minus its Hessian to the upper triangle of `information`.
    pub fn evaluate(
        &mut self,
        coefficients: &[f64],
        mut information: Option<&mut Array2<f64>>,
    ) -> Result<(f64, Vec<f64>)> {
        let (predictor_count, slope_count) = (self.model.predictor_count(), self.prior_means.len());
        let cutpoints = &coefficients[slope_count..];
        let mut eta = vec![[0.0; BLOCK]; predictor_count];
        let mut scores = vec![[0.0; BLOCK]; predictor_count + cutpoints.len()];
        let mut gradient = vec![0.0; coefficients.len()];
        let mut value = self.add_prior(coefficients, &mut gradient, information.as_deref_mut());
        for (block, rows) in self.matrix.iterate_blocks().zip(self.rows) {
            self.control.check()?;
            compute_predictors(block, coefficients, &mut eta);
            value += self.model.evaluate(rows, &eta, cutpoints, &mut scores);
            for (lane, totals) in scores.iter().zip(gradient[..slope_count].chunks_mut(block.len())) {
                accumulate_products(block, lane, &[1.0; BLOCK], totals);
            }
            for (total, lane) in gradient[slope_count..].iter_mut().zip(&scores[predictor_count..]) {
                *total += dot(lane, &[1.0; BLOCK]);
            }
            if let Some(information) = information.as_deref_mut() {
                self.add_information(block, rows, scores.len(), information)?;
            }
        }
        Ok((value, gradient))
    }

    /// Each column's slopes have a multivariate t prior that is exchangeable in the levels, so it does not depend on
    /// the reference level. The information is that of its normal minoriser, as in EM, which is positive definite.
    fn add_prior(
        &self,
        coefficients: &[f64],
        gradient: &mut [f64],
        mut information: Option<&mut Array2<f64>>,
    ) -> f64 {
        let (column_count, dimension) = (self.matrix.column_count, self.model.predictor_count() as f64);
        let get_deviation = |index: usize| coefficients[index] - self.prior_means[index];
        // A ridge at the level of the sums' rounding keeps the information positive definite under separation.
        let ridge = f64::from(f32::EPSILON) * (self.rows.len() * BLOCK) as f64;
        let mut value = 0.0;
        for column in 1..column_count {
            let indices = (column..self.prior_means.len()).step_by(column_count);
            let mean = indices.clone().map(get_deviation).sum::<f64>() / (dimension + 1.0);
            let squares: f64 =
                indices.clone().map(|index| get_deviation(index) * (get_deviation(index) - mean)).sum();
            let spread = PRIOR_DF * PRIOR_SCALE * PRIOR_SCALE + 2.0 * squares;
            value -= 0.5 * (PRIOR_DF + dimension) * spread.ln() + ridge * squares;
            let precision = 2.0 * ((PRIOR_DF + dimension) / spread + ridge);
            for first in indices.clone() {
                gradient[first] -= precision * (get_deviation(first) - mean);
                if let Some(information) = information.as_deref_mut() {
                    for second in indices.clone() {
                        information[(first, second)] +=
                            precision * (f64::from(first == second) - 1.0 / (dimension + 1.0));
                    }
                }
            }
        }
        value
    }

    /// Adds the information of the block last evaluated. A cutpoint's design is the intercept column alone.
    fn add_information(
        &self,
        block: &[Column],
        rows: &Rows,
        parameter_count: usize,
        information: &mut Array2<f64>,
    ) -> Result<()> {
        let (width, predictor_count) = (block.len(), self.model.predictor_count());
        let get_columns = |parameter: usize| match parameter.checked_sub(predictor_count) {
            None => (parameter * width, block),
            Some(cutpoint) => (predictor_count * width + cutpoint, &block[..1]),
        };
        let (mut curvature, mut products) = ([0.0; BLOCK], vec![0.0; width]);
        for second in 0..parameter_count {
            self.control.check()?;
            for first in 0..=second {
                if !self.model.fill_curvature(rows, first, second, &mut curvature) {
                    continue;
                }
                let ((row_start, left), (column_start, right)) = (get_columns(first), get_columns(second));
                // Between two predictors the products are symmetric, so half are computed.
                for (j, factors) in right.iter().enumerate() {
                    products.fill(0.0);
                    accumulate_products(&left[j..], &curvature, factors, &mut products);
                    for (i, product) in (j..left.len()).zip(&products) {
                        information[(row_start + i, column_start + j)] += product;
                        if i > j && right.len() > 1 {
                            information[(row_start + j, column_start + i)] += product;
                        }
                    }
                }
            }
        }
        Ok(())
    }
}
