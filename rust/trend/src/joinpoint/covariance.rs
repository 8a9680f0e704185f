//! NCI's standard errors: each segment gets a line of its own, without the joinpoints' observations.

use super::problem::Problem;
use crate::gram_schmidt::GramSchmidt;

pub struct UnjoinedCovariance {
    /// Of each segment's line and then the jump, in the series' original units; NaN where undetermined.
    pub covariance: Vec<f64>,
    pub variance: f64,
    pub df: f64,
}

/// The covariance, with the lines' part as NCI's program has it under a jump: from lines fitted without the jump.
pub fn compute_without_jump(
    problem: &Problem,
    knots: &[usize],
    residuals: &[f64],
    jump: f64,
) -> UnjoinedCovariance {
    let with_jump = compute_unjoined_covariance(problem, knots, residuals);
    let mut residuals = residuals.to_vec();
    residuals[problem.after_jump..].iter_mut().for_each(|residual| *residual += jump);
    let mut result = fit_separate_lines(problem, knots, &residuals, false);
    let last = result.covariance.len() - 1;
    result.covariance[last] = with_jump.covariance[last];
    result
}

/// `residuals` are those of the joined fit, unweighted and in the search's units.
pub fn compute_unjoined_covariance(
    problem: &Problem,
    knots: &[usize],
    residuals: &[f64],
) -> UnjoinedCovariance {
    fit_separate_lines(problem, knots, residuals, true)
}

fn fit_separate_lines(
    problem: &Problem,
    knots: &[usize],
    residuals: &[f64],
    fits_jump: bool,
) -> UnjoinedCovariance {
    let (count, stride, after_jump) = (problem.x.len(), problem.stride, problem.after_jump);
    let size = 2 * (knots.len() + 1) + usize::from(problem.has_jump());
    let [value_unit, slope_unit] = problem.get_line_units();
    let mut covariance = vec![0.0; size * size];
    let (mut projection, mut sse, mut df) = (GramSchmidt::default(), problem.get_missing_sse(), 0);
    for index in 0..=knots.len() {
        let (from, to) =
            (problem.get_segment_start(knots, index), problem.get_segment_start(knots, index + 1));
        let mut retained_rows = problem.get_rows_between(from, if index < knots.len() { to - 1 } else { to });
        let contains_jump = fits_jump && problem.get_rows_between(from, to).contains(&after_jump);
        if contains_jump {
            // Without its neighbours the jump could not be told from the segment's level.
            retained_rows = retained_rows.start.min(after_jump - 1)..retained_rows.end.max(after_jump + 1);
            if retained_rows.len() < 3 {
                retained_rows = from / stride..to.div_ceil(stride) + 1;
            }
        }
        // Whitening a column that is zero elsewhere deletes the other rows from the inverse covariance.
        let column = |values: &dyn Fn(usize) -> f64| -> Vec<f64> {
            let affected_rows = retained_rows.start..count.min(retained_rows.end + 1);
            affected_rows
                .map(|row| {
                    problem.whiten(row, |row| if retained_rows.contains(&row) { values(row) } else { 0.0 })
                })
                .collect()
        };
        let start = problem.grid.get_position(from);
        projection.clear();
        projection.add(column(&|_| 1.0).into_iter());
        projection.add(column(&|row| problem.x[row] - start).into_iter());
        if contains_jump {
            projection.add(column(&|row| f64::from(row >= after_jump)).into_iter());
        }
        sse += projection.residualise(&mut column(&|row| residuals[row]));
        df += retained_rows.len() - projection.squares.len();

        let parameters = [(2 * index, value_unit), (2 * index + 1, slope_unit), (size - 1, value_unit)];
        let parameters = &parameters[..2 + usize::from(contains_jump)];
        let inverse = (projection.squares.len() == parameters.len()).then(|| projection.compute_inverse());
        for (first, &(row, row_unit)) in parameters.iter().enumerate() {
            for (second, &(column, column_unit)) in parameters.iter().enumerate() {
                let entry =
                    inverse.as_ref().map_or(f64::NAN, |inverse| inverse[first * parameters.len() + second]);
                covariance[row * size + column] = entry * row_unit * column_unit;
            }
        }
    }
    let variance = if df > 0 { sse / df as f64 } else { f64::NAN };
    covariance.iter_mut().for_each(|entry| *entry *= variance);
    UnjoinedCovariance { covariance, variance, df: df as f64 }
}
