//! Bayesian linear regression from cross products, with a ridge prior on some coefficients.

use epiknot_numerics::linalg::{add_scaled, dot};
use epiknot_numerics::random::Stream;
use epiknot_numerics::{Control, Result};
use rand::RngExt;
use rand_distr::{ChiSquared, StandardNormal};

use crate::expression::scatter;
use crate::gram::{Gram, combine_columns, compute_dot};

/// A standardised column is collinear if the earlier columns leave less than this fraction of its sum of squares.
const COLLINEARITY_TOLERANCE: f64 = 1e-9;
/// Smaller fractions of a sum of squares are rounding error.
const MIN_RELATIVE_PIVOT: f64 = 1e-14;
/// Ridge penalties. They and an infinite penalty have equal prior probabilities.
const PENALTIES: [f64; 8] = [1e-3, 1e-2, 1e-1, 1.0, 1e1, 1e2, 1e3, 1e4];

/// A lower triangular Cholesky factor that grows by one row at a time.
#[derive(Default)]
struct Factor(Vec<Vec<f64>>);

impl Factor {
    /// Appends a column, given its products with the earlier ones. Returns false if its pivot is too small.
    fn push(&mut self, mut products: Vec<f64>, diagonal: f64, min_pivot: f64) -> bool {
        self.solve_forward(&mut products);
        let pivot = diagonal - dot(&products, &products);
        products.push(pivot.max(min_pivot).sqrt());
        self.0.push(products);
        pivot > min_pivot
    }

    fn solve_forward(&self, values: &mut [f64]) {
        for (index, row) in self.0.iter().enumerate() {
            values[index] = (values[index] - dot(&values[..index], row)) / row[index];
        }
    }

    fn solve_backward(&self, values: &mut [f64]) {
        for (index, row) in self.0.iter().enumerate().rev() {
            values[index] /= row[index];
            let solved = values[index];
            add_scaled(&mut values[..index], -solved, row);
        }
    }
}

/// Returns the indices below `count` of the columns that are not collinear with earlier ones. Column 0 is the intercept.
///
/// With too few rows to test all columns, only constant columns are omitted.
pub fn find_independent_columns(gram: &Gram, count: usize, control: &Control) -> Result<Vec<usize>> {
    let row_count = gram.get_row(0)[0].round();
    let (mut factor, mut indices) = (Factor::default(), Vec::new());
    for index in 0..count {
        control.check()?;
        let row = gram.get_row(index);
        let products = indices[..factor.0.len()].iter().map(|&other| row[other]).collect();
        let is_independent =
            factor.push(products, row[index], COLLINEARITY_TOLERANCE * (row[index] + row_count));
        if is_independent || index == 0 {
            indices.push(index);
        }
        if index > 0 && (!is_independent || row_count <= count as f64) {
            factor.0.pop();
        }
    }
    Ok(indices)
}

/// The predictors of one regression.
pub struct Regression<'a> {
    /// All rows of the intercept, the linear terms and then the penalised columns.
    pub columns: Vec<&'a [f64]>,
    /// The number of columns before the penalised ones.
    pub linear_count: usize,
    /// The cross products of `columns` over `fit_rows`.
    pub gram: Gram,
    pub fit_rows: &'a [u32],
}

/// The sufficient statistics of a response, apart from the Gram matrix.
#[derive(Clone)]
pub struct ResponseProducts {
    pub with_columns: Vec<f64>,
    pub sum_of_squares: f64,
}

impl Regression<'_> {
    /// The products of the first `count` columns with `values`, which has one value for each fitted row.
    pub fn multiply_transposed(&self, values: &[f64], count: usize) -> Vec<f64> {
        let mut padded = vec![0.0; self.columns[0].len()];
        scatter(&mut padded, self.fit_rows, values);
        self.columns[..count].iter().map(|column| compute_dot(column, &padded)).collect()
    }

    pub fn compute_products(&self, response: &[f64]) -> ResponseProducts {
        let with_columns = self.multiply_transposed(response, self.columns.len());
        ResponseProducts { with_columns, sum_of_squares: dot(response, response) }
    }

    /// The linear predictor of all rows. Columns beyond the coefficients are unused.
    pub fn predict(&self, coefficients: &[f64]) -> Vec<f64> {
        combine_columns(&self.columns, coefficients)
    }

    /// Draws the penalty from its posterior, and returns the posterior of the coefficients given that penalty.
    pub fn fit(
        &self,
        gram: &Gram,
        products: &ResponseProducts,
        stream: &mut Stream,
        control: &Control,
    ) -> Result<Posterior> {
        // With more coefficients than residual degrees of freedom, the linear terms get the ridge prior too.
        let free_count = if self.fit_rows.len() >= 2 * self.linear_count { self.linear_count } else { 1 };
        let df = (self.fit_rows.len() - free_count).max(1) as f64;
        let mut factor = Factor::default();
        for index in 0..free_count {
            control.check()?;
            let row = gram.get_row(index);
            factor.push(row[..index].to_vec(), row[index], MIN_RELATIVE_PIVOT * row[index].abs());
        }
        let rotate = |products: &[f64]| {
            let mut rotated = products[..free_count].to_vec();
            factor.solve_forward(&mut rotated);
            rotated
        };
        let mut rotated = rotate(&products.with_columns);
        let free_rss = products.sum_of_squares - dot(&rotated, &rotated);
        // Eliminating the unpenalised columns once leaves a small system for each penalty.
        let (mut leading_rows, mut reduced_rows, mut reduced_products) = (Vec::new(), Vec::new(), Vec::new());
        for index in free_count..self.columns.len() {
            control.check()?;
            leading_rows.push(rotate(gram.get_row(index)));
            let leading = &leading_rows[index - free_count];
            let pairs = leading_rows.iter().zip(&gram.get_row(index)[free_count..]);
            reduced_rows
                .push(pairs.map(|(other, product)| product - dot(leading, other)).collect::<Vec<_>>());
            reduced_products.push(products.with_columns[index] - dot(leading, &rotated));
        }
        let min_rss = MIN_RELATIVE_PIVOT * products.sum_of_squares + f64::MIN_POSITIVE;
        let mut candidates = vec![RidgeFit { rss: free_rss.max(min_rss), ..RidgeFit::default() }];
        for penalty in PENALTIES.into_iter().filter(|_| !reduced_rows.is_empty()) {
            let mut fit = RidgeFit { penalty, rotated: reduced_products.clone(), ..RidgeFit::default() };
            for (index, row) in reduced_rows.iter().enumerate() {
                control.check()?;
                fit.factor.push(row[..index].to_vec(), row[index] + penalty, penalty);
                fit.log_determinant += (fit.factor.0[index][index].powi(2) / penalty).ln();
            }
            fit.factor.solve_forward(&mut fit.rotated);
            fit.rss = (free_rss - dot(&fit.rotated, &fit.rotated)).max(min_rss);
            candidates.push(fit);
        }
        let log_weights: Vec<f64> =
            candidates.iter().map(|fit| -0.5 * (df * fit.rss.ln() + fit.log_determinant)).collect();
        let (index, log_evidence) = draw_index(&log_weights, stream);
        let fit = candidates.swap_remove(index);
        let rows = leading_rows.into_iter().zip(fit.factor.0);
        factor.0.extend(rows.map(|(leading, trailing)| [leading, trailing].concat()));
        rotated.extend(fit.rotated);
        Ok(Posterior { factor, rotated, rss: fit.rss, df, free_count, penalty: fit.penalty, log_evidence })
    }
}

/// The fit of the penalised columns after the others are eliminated. The default omits them.
#[derive(Default)]
struct RidgeFit {
    penalty: f64,
    factor: Factor,
    rotated: Vec<f64>,
    rss: f64,
    /// The log determinant of the posterior precision over the prior precision.
    log_determinant: f64,
}

/// Draws an index with probability proportional to `exp(log_weights)`. Also returns the log of the weights' sum.
pub fn draw_index(log_weights: &[f64], stream: &mut Stream) -> (usize, f64) {
    let maximum = log_weights.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let weights: Vec<f64> = log_weights.iter().map(|value| (value - maximum).exp()).collect();
    (select_by_weight(&weights, stream.random()), maximum + weights.iter().sum::<f64>().ln())
}

/// The index at which the cumulative weight passes the fraction `uniform` of the total.
pub fn select_by_weight(weights: &[f64], uniform: f64) -> usize {
    let threshold = uniform * weights.iter().sum::<f64>();
    let (mut cumulative, mut index) = (0.0, 0);
    for weight in &weights[..weights.len() - 1] {
        cumulative += weight;
        index += usize::from(cumulative <= threshold);
    }
    index
}

/// The normal-inverse-gamma posterior of a regression.
pub struct Posterior {
    factor: Factor,
    /// The response's products with the columns, after the forward solve.
    rotated: Vec<f64>,
    rss: f64,
    pub df: f64,
    free_count: usize,
    penalty: f64,
    /// The log marginal likelihood, up to a constant that depends only on the design.
    pub log_evidence: f64,
}

impl Posterior {
    pub fn compute_mean(&self) -> Vec<f64> {
        self.shift_mean(vec![0.0; self.rotated.len()])
    }

    fn shift_mean(&self, mut rotated_shift: Vec<f64>) -> Vec<f64> {
        add_scaled(&mut rotated_shift, 1.0, &self.rotated);
        self.factor.solve_backward(&mut rotated_shift);
        rotated_shift
    }

    pub fn draw_sd(&self, stream: &mut Stream) -> f64 {
        (self.rss / stream.sample(ChiSquared::new(self.df).expect("df is positive"))).sqrt()
    }

    pub fn draw_coefficients(&self, sd: f64, stream: &mut Stream) -> Vec<f64> {
        self.shift_mean(self.rotated.iter().map(|_| sd * draw_normal(stream)).collect())
    }

    /// One Newton step from the mean towards the fit with bootstrap `weights`, whose mean and variance are 1.
    ///
    /// The residuals are rescaled to a drawn SD, and the prior is perturbed too, so that with constant variance the
    /// draws have the posterior covariance. With unequal variances they have the sandwich covariance.
    /// `response` and its `fitted` means are centred.
    pub fn draw_bootstrap_coefficients(
        &self,
        regression: &Regression,
        response: &[f64],
        fitted: &[f64],
        weights: &[f64],
        stream: &mut Stream,
    ) -> Vec<f64> {
        let sd = self.draw_sd(stream);
        let mut scores: Vec<f64> = response.iter().zip(fitted).map(|(value, mean)| value - mean).collect();
        let mean_square = dot(&scores, &scores) / scores.len() as f64;
        let inflation = if mean_square > 0.0 { sd / mean_square.sqrt() } else { 0.0 };
        // A residual is too small by a factor of about 1 - leverage (MacKinnon and White 1985). The leverage along the
        // fitted means costs no solve.
        let leverage_factor = (dot(fitted, fitted) + f64::MIN_POSITIVE).recip();
        for ((score, weight), mean) in scores.iter_mut().zip(weights).zip(fitted) {
            *score *= inflation * (weight - 1.0) * (1.0 + mean * mean * leverage_factor);
        }
        let mut gradient = regression.multiply_transposed(&scores, self.rotated.len());
        for value in &mut gradient[self.free_count..] {
            *value += sd * self.penalty.sqrt() * draw_normal(stream);
        }
        self.factor.solve_forward(&mut gradient);
        self.shift_mean(gradient)
    }
}

pub fn draw_normal(stream: &mut Stream) -> f64 {
    stream.sample(StandardNormal)
}
