//! Levenberg-Marquardt damping of an indefinite information matrix.

use std::ops::Range;

use epiknot_numerics::autodiff::{Lane, row_block};
use epiknot_numerics::{Control, Error, Result};

use crate::arrowhead::Arrowhead;
use crate::likelihood::Likelihood;
use crate::smoothing::{Expansion, Solution};

pub fn build_non_finite_error(cause: &str) -> Error {
    Error::Convergence(format!("{cause}. Check the data for extreme values, or try another family."))
}

/// A likelihood whose row Hessians are replaced by their negated absolute diagonals, so that its information is
/// positive definite.
pub struct AbsoluteCurvature<'a>(pub &'a dyn Likelihood);

impl Likelihood for AbsoluteCurvature<'_> {
    fn evaluate(&self, rows: Range<usize>, eta: &[Lane], out: &mut [Lane]) {
        self.0.evaluate(rows, eta, out);
        for (i, j) in (0..eta.len()).flat_map(|i| (0..=i).map(move |j| (i, j))) {
            let slopes = out[row_block::gradient_lane(i)];
            for (entry, slope) in out[row_block::hessian_lane(eta.len(), i, j)].iter_mut().zip(slopes) {
                *entry = if i == j { -entry.abs().max(1e-4 * slope * slope) } else { 0.0 };
            }
        }
    }
}

/// Adds to the information as little of the `metric` as makes it safely positive definite. Returns the solution,
/// the damped information and the multiple of `metric` that was added.
pub fn damp_information(
    expansion: &Expansion,
    log_smoothing: &[f64],
    metric: &Arrowhead,
    control: &Control,
) -> Result<(Solution, Arrowhead, f64)> {
    let solve_damped = |damping: f64| -> Result<_> {
        let information = expansion.information.add_scaled(damping, metric);
        let solution = Expansion { information: &information, ..*expansion }.solve(log_smoothing, control)?;
        Ok(solution.map(|solution| (solution, information, damping)))
    };
    if let Some(undamped) = solve_damped(0.0)? {
        return Ok(undamped);
    }
    for damping in [1e-7, 1e-5].into_iter().chain((0..24).map(|power| 1e-3 * 4f64.powi(power))) {
        if solve_damped(damping)?.is_some() {
            return solve_damped(2.0 * damping)?.ok_or_else(build_overflow_error);
        }
    }
    Err(build_overflow_error())
}

pub fn build_overflow_error() -> Error {
    build_non_finite_error("The derivatives of the log-likelihood overflowed")
}
