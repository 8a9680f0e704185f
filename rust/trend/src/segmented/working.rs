//! Generalised least squares for a broken line with covariates, from sums that suit any knots.

use std::ops::Range;

use super::data::{Covariate, Data, Knot};
use super::moments::Moments;
use epiknot_numerics::Control;
use epiknot_numerics::linalg::{add_scaled, dot};

/// Visiting a row costs about as much as this many pairs of distinct x values.
const PAIRS_PER_ROW: usize = 8;
const MAX_PAIRED_X: usize = 512;

/// A broken line and the covariates' coefficients, on the scaled data.
#[derive(Clone, Default)]
pub struct Curve {
    pub knots: Vec<Knot>,
    /// Each segment's value at its start, and its slope.
    pub lines: Vec<[f64; 2]>,
    pub coefficients: Vec<f64>,
}

impl Curve {
    /// The broken line without the covariates, at each row or each distinct x: `get_indices` gives those of a
    /// run of distinct x values.
    pub fn evaluate_trend(
        &self,
        data: &Data,
        get_indices: impl Fn(Range<usize>) -> Range<usize>,
    ) -> Vec<f64> {
        let mut values = vec![0.0; get_indices(0..data.distinct_x.len()).end];
        for (index, [value, slope]) in self.lines.iter().enumerate() {
            let (distinct_x, start, _) = data.get_segment(&self.knots, index);
            for x_index in distinct_x {
                values[get_indices(x_index..x_index + 1)]
                    .fill(value + slope * (data.distinct_x[x_index] - start));
            }
        }
        values
    }

    /// The broken line without the covariates at any scaled `x`. Its end segments extend past the data.
    pub fn evaluate_at(&self, x: f64) -> f64 {
        let index = self.knots.partition_point(|knot| knot.location < x);
        let [value, slope] = self.lines[index];
        value + slope * (x - index.checked_sub(1).map_or(0.0, |index| self.knots[index].location))
    }

    pub fn evaluate_predictor(&self, data: &Data) -> Vec<f64> {
        let mut values = self.evaluate_trend(data, |distinct_x| data.get_rows(distinct_x));
        for (covariate, &coefficient) in data.covariates.iter().zip(&self.coefficients) {
            add_scaled(&mut values, coefficient, &covariate.values);
        }
        values
    }
}

/// A weighted least squares problem, with a random intercept if `variance_ratio` is above zero.
#[derive(Clone)]
pub struct WorkingProblem<'a> {
    pub data: &'a Data,
    pub weight: Moments,
    /// The inverse covariance times each covariate and, last, the response.
    pub columns: Vec<Moments>,
    /// The lower triangle of those columns' cross-products.
    pub products: Vec<Vec<f64>>,
    /// With a random intercept: the rows' weights, and what turns a group's weighted sum into its intercept.
    pub row_weights: Vec<f64>,
    pub shrinkage: Vec<f64>,
    /// What the random intercept takes from the weight between each pair of distinct x values, if they are few.
    pub between_x: Vec<Vec<f64>>,
}

impl<'a> WorkingProblem<'a> {
    pub fn new(
        data: &'a Data,
        weights: &[f64],
        response: &[f64],
        variance_ratio: f64,
        extra: Option<&Covariate>,
        control: &Control,
    ) -> Self {
        let (mut row_weights, mut shrinkage) = (Vec::new(), Vec::new());
        if variance_ratio > 0.0 {
            row_weights = weights.to_vec();
            shrinkage = data.sum_by_group(|row| weights[row]);
            shrinkage.iter_mut().for_each(|total| *total = variance_ratio / (1.0 + variance_ratio * *total));
        }
        let weight = Moments::new(data.sum_by_x(|row| weights[row]), &data.distinct_x);
        let (columns, products, between_x) = (Vec::new(), Vec::new(), Vec::new());
        let mut working = Self { data, weight, columns, products, row_weights, shrinkage, between_x };
        if data.distinct_x.len() <= MAX_PAIRED_X
            && data.distinct_x.len().pow(2) <= PAIRS_PER_ROW * working.row_weights.len()
        {
            working.between_x = working.compute_shared_weights();
        }
        let covariates = data.covariates.iter().chain(extra).map(|covariate| &covariate.values[..]);
        let input_columns: Vec<&[f64]> = covariates.chain([response]).collect();
        for (index, column) in input_columns.iter().enumerate() {
            let mut weighted: Vec<f64> =
                column.iter().zip(weights).map(|(value, weight)| value * weight).collect();
            for (row, intercept) in working.predict_intercepts(column).into_iter().enumerate() {
                weighted[row] -= weights[row] * intercept;
            }
            // Many covariates make this slow. After a stop request the NaNs fail every solve.
            let product = |other: &&[f64]| control.check().map_or(f64::NAN, |()| dot(other, &weighted));
            working.products.push(input_columns[..=index].iter().map(product).collect());
            let by_x = if data.distinct_x.len() == weighted.len() {
                weighted
            } else {
                data.sum_by_x(|row| weighted[row])
            };
            working.columns.push(Moments::new(by_x, &data.distinct_x));
        }
        working
    }

    fn compute_shared_weights(&self) -> Vec<Vec<f64>> {
        self.data.compute_group_products(|row| self.row_weights[row], &[], |group| self.shrinkage[group])
    }

    /// The lower triangle of the information on a level at each distinct x, and then on the covariates.
    pub fn compute_information(&self) -> Vec<Vec<f64>> {
        let count = self.data.distinct_x.len();
        let mut rows = if self.shrinkage.is_empty() {
            vec![vec![0.0; count]; count]
        } else {
            self.compute_shared_weights()
        };
        for (x_index, row) in rows.iter_mut().enumerate() {
            row.iter_mut().for_each(|entry| *entry = -*entry);
            row[x_index] += self.weight.by_x[x_index];
        }
        let covariates = self.columns.iter().zip(&self.products).take(self.columns.len() - 1);
        rows.extend(covariates.map(|(column, products)| [&column.by_x[..], products].concat()));
        rows
    }

    /// Makes the response that of `exact` plus errors, given by their weighted sums in the order of
    /// `compute_information`.
    pub fn add_errors(&mut self, exact: &Self, sums: &[f64]) {
        let (last, (at_x, with_covariates)) =
            (self.columns.len() - 1, sums.split_at(self.data.distinct_x.len()));
        let mut by_x = exact.columns[last].by_x.clone();
        add_scaled(&mut by_x, 1.0, at_x);
        self.columns[last] = Moments::new(by_x, &self.data.distinct_x);
        self.products[last].clone_from(&exact.products[last]);
        add_scaled(&mut self.products[last], 1.0, with_covariates);
        // Every SSE shares the response's squares, so any value that keeps them positive is valid.
        let weights = exact.weight.by_x.iter().chain((0..last).map(|index| &exact.products[index][index]));
        let squares: f64 = sums.iter().zip(weights).map(|(sum, weight)| sum * sum / weight).sum();
        self.products[last][last] = 2.0 * (exact.get_response_squares() + squares);
    }

    /// Each row's random intercept, were `values` the residuals; empty without one.
    pub fn predict_intercepts(&self, values: &[f64]) -> Vec<f64> {
        if self.shrinkage.is_empty() {
            return Vec::new();
        }
        let sums = self.data.sum_by_group(|row| self.row_weights[row] * values[row]);
        self.data.groups.iter().map(|&group| sums[group as usize] * self.shrinkage[group as usize]).collect()
    }

    /// Whether a solve is inexpensive enough to try thousands: a random intercept makes each visit every row, or
    /// every pair of distinct x values.
    pub fn is_solve_inexpensive(&self) -> bool {
        self.row_weights.len().min(self.data.distinct_x.len().pow(2) / PAIRS_PER_ROW) <= 2000
    }

    /// The response's generalised sum of squares.
    pub fn get_response_squares(&self) -> f64 {
        self.products[self.columns.len() - 1][self.columns.len() - 1]
    }

    /// The weighted response at each distinct x, minus the covariates and random intercepts of `around`.
    pub fn compute_adjusted_response(&self, around: &Curve) -> Vec<f64> {
        let mut sums = self.columns[self.columns.len() - 1].by_x.clone();
        for (column, &coefficient) in self.columns.iter().zip(&around.coefficients) {
            add_scaled(&mut sums, -coefficient, &column.by_x);
        }
        if !self.between_x.is_empty() {
            let trend = around.evaluate_trend(self.data, |distinct_x| distinct_x);
            sums.iter_mut().zip(&self.between_x).for_each(|(sum, shared)| *sum += dot(shared, &trend));
        } else if !self.shrinkage.is_empty() {
            let intercepts = self.predict_intercepts(
                &around.evaluate_trend(self.data, |distinct_x| self.data.get_rows(distinct_x)),
            );
            add_scaled(&mut sums, 1.0, &self.data.sum_by_x(|row| self.row_weights[row] * intercepts[row]));
        }
        sums
    }
}
