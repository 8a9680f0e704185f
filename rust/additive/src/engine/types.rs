//! The inputs and the result of a fit.

use crate::arrowhead::Arrowhead;

#[derive(Clone, Debug)]
pub struct Start {
    pub coefficients: Vec<f64>,
    /// One for each penalty. NaN, or an empty list, starts from the value that balances data and penalty.
    pub log_smoothing: Vec<f64>,
}

#[derive(Clone, Debug)]
pub struct Settings {
    /// Whether to choose the smoothing parameters, or keep those of the start.
    pub select_smoothing: bool,
    /// Penalties that keep their starting smoothing parameter in any case.
    pub fixed_penalties: Vec<usize>,
    /// Unpenalised coefficients that keep their starting value.
    pub fixed_coefficients: Vec<usize>,
    pub max_iterations: usize,
    /// The fit has converged when a step would gain less than half of this in log-likelihood.
    pub tolerance: f64,
    /// Whether to integrate out, by a variational approximation, the random effects that have few rows each.
    pub average_random_effects: bool,
    /// Whether to average over every term of the first predictor too.
    pub average_first_predictor: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            select_smoothing: true,
            fixed_penalties: Vec::new(),
            fixed_coefficients: Vec::new(),
            max_iterations: 200,
            tolerance: 1e-9,
            average_random_effects: true,
            average_first_predictor: false,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Fit {
    pub coefficients: Vec<f64>,
    pub log_smoothing: Vec<f64>,
    pub loglik: f64,
    pub penalised_loglik: f64,
    /// The Laplace approximation to the log marginal likelihood, up to a constant of the model.
    pub score: f64,
    pub edf: f64,
    /// For each penalty, the degrees of freedom left to the directions that it acts on.
    pub penalised_edf: Vec<f64>,
    /// The penalised observed information: the inverse of the coefficients' posterior covariance.
    /// In a fit that did not converge it may be damped, to make it positive definite.
    pub precision: Arrowhead,
    /// The next Newton step. It is tiny, except for a coefficient whose estimate diverges (separation).
    /// On a curved ridge, where each step is short, it is the displacement along the ridge instead.
    pub next_step: Vec<f64>,
    pub converged: bool,
    pub iterations: usize,
}

impl Fit {
    pub fn as_start(&self) -> Start {
        Start { coefficients: self.coefficients.clone(), log_smoothing: self.log_smoothing.clone() }
    }
}
