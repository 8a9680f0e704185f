//! Penalised Newton's method for any likelihood with up to five linear predictors.

mod damping;
mod optimiser;
mod trust_region;
mod types;

use epiknot_numerics::{Control, Result};
use optimiser::Optimiser;
pub use types::{Fit, Settings, Start};

pub use crate::assemble::compute_loglik;
use crate::likelihood::Likelihood;
use crate::model::Model;
use crate::smoothing::ROUNDING_DECREMENT;

/// The tolerance on the decrement where the maximum lies at the infinite end of a ridge.
const RIDGE_DECREMENT: f64 = 1e-3;

/// Maximises the penalised likelihood. A fit that runs out of iterations or stalls comes back with
/// `converged` false; it is an error only if the likelihood or its derivatives are not finite.
pub fn fit(
    model: &Model,
    likelihood: &dyn Likelihood,
    start: Start,
    settings: &Settings,
    control: &Control,
) -> Result<Fit> {
    let mut optimiser = Optimiser::new(model, likelihood, start, settings, control)?;
    let mut ridge = RidgeDetector::default();
    loop {
        let proposal = optimiser.select_smoothing()?;
        let drift = ridge.detect_drift(proposal.solution.decrement, &optimiser.coefficients);
        let tolerance = if drift.is_some() { RIDGE_DECREMENT } else { optimiser.get_tolerance() };
        let mut converged = optimiser.check_convergence(&proposal, tolerance);
        if !converged && optimiser.iterations < settings.max_iterations {
            let is_within_rounding = optimiser.check_convergence(&proposal, ROUNDING_DECREMENT);
            if optimiser.take_step(&proposal, is_within_rounding)? {
                continue;
            }
            converged = is_within_rounding;
        }
        return optimiser.build_fit(likelihood, proposal, drift, converged);
    }
}

/// Detects iterations that move along a flat curved ridge, towards a limiting case of the family.
#[derive(Default)]
struct RidgeDetector {
    step_count: usize,
    start: Vec<f64>,
}

impl RidgeDetector {
    /// Returns the displacement along the ridge, once the decrement has been negligible for over 40 consecutive steps.
    fn detect_drift(&mut self, decrement: f64, coefficients: &[f64]) -> Option<Vec<f64>> {
        self.step_count = if decrement < RIDGE_DECREMENT { self.step_count + 1 } else { 0 };
        if self.step_count == 1 {
            self.start = coefficients.to_vec();
        }
        (self.step_count > 40).then(|| {
            coefficients.iter().zip(&self.start).map(|(current, initial)| current - initial).collect()
        })
    }
}
