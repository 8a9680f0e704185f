//! Resamples of a long series, at a cost that does not grow with its rows.
//!
//! The rows are binned onto about a hundred values of x. A fit then sees the errors only through their weighted
//! sums at those distinct x values and against the covariates, which are approximately normal, so those sums
//! are drawn directly.

use rand::RngExt;
use rand_distr::StandardNormal;

use super::data::{Data, Knot};
use super::model::{Model, State};
use super::variance_components::compute_cluster_correction;
use super::working::{Curve, WorkingProblem};
use epiknot_numerics::linalg::dot;
use epiknot_numerics::random::Stream;

const BIN_COUNT: f64 = 128.0;
const MIN_BINS_PER_SEGMENT: f64 = 8.0;

/// The data on fewer distinct x values, and the fitted curve on them. No bin straddles a knot.
pub fn bin_data(data: &Data, curve: &Curve) -> (Data, Curve) {
    // Equal steps in rank plus x cover both dense and sparse ranges of x.
    let progress =
        |x_index: usize| 0.5 * (x_index as f64 / data.distinct_x.len() as f64 + data.distinct_x[x_index]);
    let (mut firsts, mut knots) = (Vec::new(), Vec::new());
    for index in 0..=curve.knots.len() {
        let distinct_x = data.get_segment(&curve.knots, index).0;
        let step = ((progress(distinct_x.end - 1) - progress(distinct_x.start)) / MIN_BINS_PER_SEGMENT)
            .min(1.0 / BIN_COUNT);
        let mut next_threshold = 0.0;
        for x_index in distinct_x {
            if progress(x_index) >= next_threshold {
                firsts.push(x_index);
                next_threshold = progress(x_index) + step;
            }
        }
        knots.extend(curve.knots.get(index).map(|&knot| Knot { cut: firsts.len(), ..knot }));
    }
    (data.merge_bins(&firsts), Curve { knots, ..curve.clone() })
}

/// The least squares problem of the fitted curve, and the errors to add to it.
pub struct Draws<'a> {
    pub exact: WorkingProblem<'a>,
    /// The lower Cholesky factor of the sums' covariance, row by row.
    cholesky_factor: Vec<Vec<f64>>,
    /// What a unit of noise shared at each x adds to each sum.
    shared_loadings: Vec<Vec<f64>>,
}

impl<'a> Draws<'a> {
    pub fn new(model: &Model, state: &State, data: &'a Data, curve: &Curve, dispersion: f64) -> Self {
        let (weights, residuals) = model.likelihood.linearise(&state.eta, state.quality.nuisance);
        let ratio = model.get_variance_ratio(state);
        let exact =
            WorkingProblem::new(data, &weights, &curve.evaluate_predictor(data), ratio, None, model.control);
        let information = exact.compute_information();
        let (mut covariance, factor) = if model.is_clustered() {
            let scores =
                data.compute_group_products(|row| weights[row] * residuals[row], &data.covariates, |_| 1.0);
            (scores, compute_cluster_correction(data.group_count))
        } else {
            (information.clone(), dispersion)
        };
        covariance.iter_mut().flatten().for_each(|entry| *entry *= factor);
        let shared_loadings = information
            .iter()
            .map(|row| {
                row.iter().zip(&exact.weight.by_x).map(|(entry, weight)| entry / weight.sqrt()).collect()
            })
            .collect();
        Self { exact, cholesky_factor: factorise_semidefinite(covariance), shared_loadings }
    }

    /// Gives `working`, a copy of the exact problem, new errors. `shared_sd` is the SD of the noise that the rows
    /// at one x share, at unit weight.
    pub fn draw(&self, working: &mut WorkingProblem<'a>, shared_sd: f64, rng: &mut Stream) {
        let mut sums = vec![0.0; self.cholesky_factor.len()];
        for (loadings, sd) in [(&self.cholesky_factor, 1.0), (&self.shared_loadings, shared_sd)] {
            if sd > 0.0 {
                let normals: Vec<f64> = sums.iter().map(|_| rng.sample(StandardNormal)).collect();
                for (sum, row) in sums.iter_mut().zip(loadings) {
                    *sum += sd * dot(row, &normals[..row.len()]);
                }
            }
        }
        working.add_errors(&self.exact, &sums);
    }
}

/// The Cholesky factor of a positive semidefinite matrix.
fn factorise_semidefinite(mut rows: Vec<Vec<f64>>) -> Vec<Vec<f64>> {
    for index in 0..rows.len() {
        let (earlier, rest) = rows.split_at_mut(index);
        let row = &mut rest[0];
        row.truncate(index + 1);
        for (column, other) in earlier.iter().enumerate() {
            let remainder = row[column] - dot(&row[..column], &other[..column]);
            row[column] = if other[column] > 0.0 { remainder / other[column] } else { 0.0 };
        }
        let pivot = row[index] - dot(&row[..index], &row[..index]);
        row[index] = if pivot > 1e-9 * row[index] { pivot.sqrt() } else { 0.0 };
    }
    rows
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cholesky_factor_reproduces_singular_matrix() {
        let columns = [[1.0, 2.0], [2.0, 4.0], [0.5, -1.0], [0.0, 0.0], [3.0, 1.0]];
        let matrix: Vec<Vec<f64>> =
            columns.iter().map(|a| columns.iter().map(|b| dot(a, b)).collect()).collect();
        let cholesky_factor = factorise_semidefinite(matrix.clone());
        for (row, current_row) in cholesky_factor.iter().enumerate() {
            for (column, other) in cholesky_factor[..=row].iter().enumerate() {
                assert!((dot(&current_row[..=column], other) - matrix[row][column]).abs() < 1e-12);
            }
        }
    }
}
