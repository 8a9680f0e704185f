//! The covariance of a fit, model-based or cluster-robust.

use super::data::Knot;
use super::family::Family;
use super::model::{Model, State};
use super::solver::Solver;
use epiknot_numerics::linalg::{add_scaled, dot};

/// The covariance of each segment's line and then the covariates, row by row, on the scaled data.
pub struct Covariance {
    /// NaN if the model is undetermined.
    pub matrix: Vec<f64>,
    /// What the information would give with a dispersion of 1 and independent rows.
    pub unscaled: Vec<f64>,
    pub dispersion: f64,
    /// For t tests; infinite if the dispersion is known.
    pub df: f64,
}

/// The variance of a knot's change of slope.
pub fn compute_slope_change_variance(matrix: &[f64], index: usize) -> f64 {
    let (size, before, after) = (matrix.len().isqrt(), 2 * index + 1, 2 * index + 3);
    matrix[before * size + before] + matrix[after * size + after] - 2.0 * matrix[before * size + after]
}

impl Model<'_> {
    /// The sum of squared Pearson residuals.
    pub fn compute_pearson_sse(&self, state: &State) -> f64 {
        if self.likelihood.family == Family::Normal {
            return if self.is_perfect(state) { 0.0 } else { state.quality.deviance };
        }
        let (weights, residuals) = self.likelihood.linearise(&state.eta, state.quality.nuisance);
        weights.iter().zip(&residuals).map(|(weight, residual)| weight * residual * residual).sum::<f64>()
            + self.likelihood.compute_missing_sse(&state.eta, state.quality.nuisance)
    }

    /// The error sum of squares of a fit with `fewer` knots over that of `state`, or its analogue in a GLM.
    pub fn compute_sse_ratio(&self, fewer: &State, state: &State) -> f64 {
        let gain = fewer.quality.objective - state.quality.objective;
        match self.likelihood.family {
            Family::Normal => (gain / self.data.get_row_count() as f64).exp(),
            _ => (1.0 + gain / self.compute_pearson_sse(state).max(self.likelihood.rounding)).max(0.5),
        }
    }

    pub fn estimates_dispersion(&self) -> bool {
        matches!(self.likelihood.family, Family::Normal | Family::QuasiPoisson)
    }

    /// Treats the free ones among `knots` as estimated, as Muggeo (2003) does, and the others as known.
    pub fn compute_covariance(&self, state: &State, knots: &[Knot]) -> Covariance {
        let size = 2 * knots.len() + 2 + self.data.covariates.len();
        let unscaled = Solver::new(&self.get_working_problem(state))
            .compute_covariance(knots)
            .unwrap_or(vec![f64::NAN; size * size]);
        let df = self.get_df(0) - (knots.len() + knots.iter().filter(|knot| knot.free).count()) as f64;
        let dispersion = if self.estimates_dispersion() { self.compute_pearson_sse(state) / df } else { 1.0 };
        if self.is_clustered() {
            let (matrix, df) =
                (self.compute_sandwich(state, knots, &unscaled, df), (self.data.group_count - 1) as f64);
            return Covariance { matrix, unscaled, dispersion, df };
        }
        let matrix = unscaled.iter().map(|entry| entry * dispersion).collect();
        Covariance {
            matrix,
            unscaled,
            dispersion,
            df: if self.estimates_dispersion() { df } else { f64::INFINITY },
        }
    }

    /// The cluster-robust covariance, with the CR1 small-sample correction.
    pub fn compute_sandwich(&self, state: &State, knots: &[Knot], bread: &[f64], df: f64) -> Vec<f64> {
        let (data, size) = (self.data, bread.len().isqrt());
        let (weights, residuals) = self.compute_conditional_residuals(state);
        let mut scores = vec![0.0; data.group_count * size];
        data.for_each_row(knots, |row, index, distance| {
            let (group_score, slope) =
                (&mut scores[data.groups[row] as usize * size..][..size], weights[row] * residuals[row]);
            group_score[2 * index] += slope;
            group_score[2 * index + 1] += slope * distance;
            for (score, covariate) in group_score[2 * knots.len() + 2..].iter_mut().zip(&data.covariates) {
                *score += slope * covariate.values[row];
            }
        });
        let groups = data.group_count as f64;
        let factor = groups / (groups - 1.0) * (data.get_row_count() - 1) as f64 / df;
        let mut matrix = vec![0.0; size * size];
        // After a stop request the caller discards the result.
        for group_score in scores.chunks(size).take_while(|_| self.control.check().is_ok()) {
            let influence: Vec<f64> = bread.chunks(size).map(|row| dot(row, group_score)).collect();
            matrix
                .chunks_mut(size)
                .zip(&influence)
                .for_each(|(row, entry)| add_scaled(row, factor * entry, &influence));
        }
        matrix
    }

    /// The covariance that allows for the knots being estimated. An observation on a knot counts in
    /// the later segment if it can, and otherwise in the earlier.
    pub fn compute_full_covariance(&self, state: &State) -> Covariance {
        if !self.fixed_knots.is_empty() {
            return self.compute_covariance(state, &state.curve.knots);
        }
        let suffices =
            |start: usize, end: usize| self.data.find_next_cut(start, state.min_distinct_x.max(2)) <= end;
        let with_side = |later: bool| {
            let mut knots: Vec<Knot> =
                state.curve.knots.iter().map(|&knot| Knot { free: true, ..knot }).collect();
            for index in 0..knots.len() {
                let Knot { location, cut, .. } = knots[index];
                let (left, right) =
                    (self.data.get_segment(&knots, index).0, self.data.get_segment(&knots, index + 1).0);
                if later && location == self.data.distinct_x[cut - 1] && suffices(left.start, cut - 1) {
                    knots[index].cut -= 1;
                } else if !later && location == self.data.distinct_x[cut] && suffices(cut + 1, right.end) {
                    knots[index].cut += 1;
                }
            }
            self.compute_covariance(state, &knots)
        };
        Some(with_side(true))
            .filter(|covariance| !covariance.unscaled[0].is_nan())
            .unwrap_or_else(|| with_side(false))
    }

    /// The working weights, and the residuals minus any random intercepts.
    pub fn compute_conditional_residuals(&self, state: &State) -> (Vec<f64>, Vec<f64>) {
        let (weights, mut residuals) = self.likelihood.linearise(&state.eta, state.quality.nuisance);
        if self.get_variance_ratio(state) > 0.0 {
            let intercepts = self.get_working_problem(state).predict_intercepts(&residuals);
            add_scaled(&mut residuals, -1.0, &intercepts);
        }
        (weights, residuals)
    }
}
