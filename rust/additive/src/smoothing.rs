//! Smoothing parameters by restricted likelihood, on the quadratic expansion of the log-likelihood.
//!
//! At the optimum each penalty's value equals its effective degrees of freedom. The Fellner-Schall
//! update (Wood and Fasiolo 2017) multiplies by their ratio, which converges slowly when a term is nearly linear;
//! here Newton's method solves for a log ratio of zero. No step needs a pass over the rows.

use std::cell::OnceCell;

use epiknot_numerics::linalg::{Cholesky, add_scaled, dot};
use epiknot_numerics::{Control, Result};
use ndarray::Array2;

use crate::arrowhead::{Arrowhead, Factor, Inverse};
use crate::model::Model;
use crate::terms::Penalty;

/// A penalty that leaves fewer degrees of freedom than this is effectively infinite.
const NEGLIGIBLE_EDF: f64 = 1e-4;
const MAX_STEP: f64 = 4.0;
/// How far a log smoothing parameter may lie from the one that balances data and penalty.
const MAX_LOG_RANGE: f64 = 30.0;
const MAX_STEPS: usize = 8;
/// Rounding error can hide the gain of a step whose decrement is below this.
pub const ROUNDING_DECREMENT: f64 = 1e-5;

/// Why the search over the smoothing parameters stopped.
#[derive(Clone, Copy, PartialEq)]
pub enum Termination {
    /// The score's gradient is within tolerance of zero.
    Stationary,
    /// The search reached its step limit or the edge of its trust region.
    Limited,
    /// No step raises the score, although its gradient is not zero.
    Stalled,
}

/// The log-likelihood's expansion about `coefficients`.
pub struct Expansion<'a> {
    pub model: &'a Model,
    pub coefficients: &'a [f64],
    pub gradient: &'a [f64],
    pub information: &'a Arrowhead,
}

/// The maximum of a penalised expansion.
pub struct Solution {
    pub log_smoothing: Vec<f64>,
    factor: Factor,
    inverse: OnceCell<Inverse>,
    pub step: Vec<f64>,
    /// The squared Newton decrement: twice the gain that the expansion predicts for `step`.
    pub decrement: f64,
    /// The Laplace approximation to the log marginal likelihood, less the log-likelihood and a constant.
    pub score: f64,
}

impl Solution {
    pub fn invert(&self, control: &Control) -> Result<&Inverse> {
        if let Some(inverse) = self.inverse.get() {
            return Ok(inverse);
        }
        let inverse = self.factor.invert(control)?;
        Ok(self.inverse.get_or_init(|| inverse))
    }
}

/// The degrees of freedom that each penalty leaves to the directions that it acts on.
pub fn compute_penalised_edf(model: &Model, inverse: &Inverse, log_smoothing: &[f64]) -> Vec<f64> {
    let edf = model.penalties.iter().zip(log_smoothing).map(|(penalty, log)| {
        let trace_term = |&(i, j, value): &(usize, usize, f64)| {
            value * inverse.get(i, j).unwrap_or(0.0) * if i == j { 1.0 } else { 2.0 }
        };
        penalty.rank as f64 - log.exp() * penalty.entries.iter().map(trace_term).sum::<f64>()
    });
    edf.collect()
}

impl Expansion<'_> {
    /// Returns `None` unless the penalised information is positive definite.
    pub fn solve(&self, log_smoothing: &[f64], control: &Control) -> Result<Option<Solution>> {
        let precision = self.model.add_penalties(self.information.clone(), log_smoothing);
        let Ok(factor) = precision.factorise(control)? else { return Ok(None) };
        let penalty_gradient = self.model.compute_penalty_gradient(self.coefficients, log_smoothing);
        let slope: Vec<_> = self
            .gradient
            .iter()
            .zip(&penalty_gradient)
            .map(|(gradient, penalty_gradient)| gradient - penalty_gradient)
            .collect();
        let step = factor.solve(&slope, control)?;
        let decrement = dot(&step, &slope);
        let prior: f64 =
            self.model.penalties.iter().zip(log_smoothing).map(|(p, log)| p.rank as f64 * log).sum();
        let score =
            0.5 * (decrement - dot(&penalty_gradient, self.coefficients) + prior - factor.ln_determinant());
        Ok(score.is_finite().then(|| Solution {
            log_smoothing: log_smoothing.to_vec(),
            factor,
            inverse: OnceCell::new(),
            step,
            decrement,
            score,
        }))
    }

    /// Maximises the score within the trust region `radii`. A radius of 0 fixes its log smoothing parameter.
    pub fn select_smoothing(
        &self,
        mut best: Solution,
        radii: &[f64],
        tolerance: f64,
        control: &Control,
    ) -> Result<(Solution, Termination)> {
        let balance = self.model.compute_balanced_smoothing(self.information);
        let (bounds, trust_region): (Vec<_>, Vec<_>) = (0..radii.len())
            .map(|j| {
                let (current, range) = (best.log_smoothing[j], MAX_LOG_RANGE);
                let (low, high) = if radii[j] == 0.0 {
                    (current, current)
                } else {
                    (current.min(balance[j] - range), current.max(balance[j] + range))
                };
                ((low, high), (low.max(current - radii[j]), high.min(current + radii[j])))
            })
            .unzip();
        let is_solved = |terms: &[FreePenalty]| terms.iter().all(|term| term.log_ratio.abs() < tolerance);
        'search: for _ in 0..MAX_STEPS {
            let mut free = self.find_free_terms(&best, &bounds, control)?;
            if is_solved(&free) {
                return Ok((best, Termination::Stationary));
            }
            // The score's gradient times the Fellner-Schall step, doubled: the analogue of Newton's decrement.
            let decrement: f64 =
                free.iter().map(|term| (term.edf - term.quadratic_form) * term.log_ratio).sum();
            free.retain(|term| term.can_move(best.log_smoothing[term.index], trust_region[term.index]));
            let mut termination = Termination::Limited;
            if !is_solved(&free) {
                for step in self.propose_steps(&best, &free, control)? {
                    let moved: Vec<_> = (0..step.len())
                        .map(|j| {
                            (best.log_smoothing[j] + step[j]).clamp(trust_region[j].0, trust_region[j].1)
                        })
                        .collect();
                    if let Some(trial) = self.solve(&moved, control)?.filter(|trial| trial.score > best.score)
                    {
                        best = trial;
                        continue 'search;
                    }
                }
                termination = Termination::Stalled;
            }
            let is_negligible = decrement < ROUNDING_DECREMENT.max(tolerance * tolerance);
            return Ok((best, if is_negligible { Termination::Stationary } else { termination }));
        }
        Ok((best, Termination::Limited))
    }

    /// The penalties whose log smoothing parameter is neither effectively infinite nor fixed at one of its `bounds`.
    fn find_free_terms(
        &self,
        solution: &Solution,
        bounds: &[(f64, f64)],
        control: &Control,
    ) -> Result<Vec<FreePenalty>> {
        let edf = compute_penalised_edf(self.model, solution.invert(control)?, &solution.log_smoothing);
        let mut fitted = self.coefficients.to_vec();
        add_scaled(&mut fitted, 1.0, &solution.step);
        let terms = self.model.penalties.iter().enumerate().map(|(index, penalty)| {
            let mut penalty_gradient = vec![0.0; fitted.len()];
            penalty.add_product(solution.log_smoothing[index].exp(), &fitted, &mut penalty_gradient);
            let (edf, quadratic_form) = (edf[index], dot(&penalty_gradient, &fitted).max(1e-300));
            FreePenalty {
                index,
                penalty_gradient,
                quadratic_form,
                edf,
                log_ratio: (edf / quadratic_form).max(0.1).ln(),
            }
        });
        let is_free = |term: &FreePenalty| {
            let is_infinite = term.edf > term.quadratic_form && term.edf < NEGLIGIBLE_EDF;
            // Where the information is indefinite, the degrees of freedom are negative and uninformative.
            let is_informative = term.edf > 1e-9 || term.quadratic_form > NEGLIGIBLE_EDF;
            is_informative
                && !is_infinite
                && term.can_move(solution.log_smoothing[term.index], bounds[term.index])
        };
        Ok(terms.filter(is_free).collect())
    }

    /// Steps in the log smoothing parameters to try in turn.
    fn propose_steps(
        &self,
        solution: &Solution,
        free: &[FreePenalty],
        control: &Control,
    ) -> Result<[Vec<f64>; 3]> {
        let (penalties, inverse) = (&self.model.penalties, solution.invert(control)?);
        let responses = free
            .iter()
            .map(|term| solution.factor.solve(&term.penalty_gradient, control))
            .collect::<Result<Vec<_>>>()?;
        let mut curvature = Array2::from_shape_fn((free.len(), free.len()), |(i, j)| {
            -dot(&free[i].penalty_gradient, &responses[j])
        });
        for (i, term) in free.iter().enumerate() {
            // The fraction of the term that the data determine, averaged by penalty and by degree of freedom.
            let fraction_by_penalty = (1.0 + curvature[(i, i)] / term.quadratic_form).max(1e-9);
            let squares =
                compute_squared_edf(&penalties[term.index], solution.log_smoothing[term.index], inverse);
            let fraction_by_edf =
                squares.filter(|_| term.edf > 0.0).map_or(fraction_by_penalty, |squares| squares / term.edf);
            curvature[(i, i)] = term.quadratic_form
                * (2.0 * fraction_by_penalty - fraction_by_edf).max(0.25 * fraction_by_penalty);
        }
        let slopes: Vec<f64> = free.iter().map(|term| term.quadratic_form * term.log_ratio).collect();
        let joint = Cholesky::new(curvature.t(), control)?.ok().map(|factor| {
            let mut step = slopes.clone();
            factor.solve_forward(&mut step);
            factor.solve_backward(&mut step);
            step
        });
        let mut steps = [0; 3].map(|_| vec![0.0; penalties.len()]);
        for (i, term) in free.iter().enumerate() {
            let diagonal_step = slopes[i] / curvature[(i, i)];
            // Go no further than is needed to make the term negligible.
            let max_step = if term.log_ratio > 0.0 {
                MAX_STEP.min((term.edf / NEGLIGIBLE_EDF).ln() + 1.0)
            } else {
                MAX_STEP
            };
            steps[0][term.index] =
                joint.as_ref().map_or(diagonal_step, |joint| joint[i]).clamp(-max_step, max_step);
            steps[1][term.index] = 0.3 * diagonal_step.clamp(-max_step, max_step);
            steps[2][term.index] = 0.5 * term.log_ratio.clamp(-1.0, 1.0);
        }
        Ok(steps)
    }
}

/// A penalty whose smoothing parameter may still move.
struct FreePenalty {
    index: usize,
    penalty_gradient: Vec<f64>,
    quadratic_form: f64,
    edf: f64,
    log_ratio: f64,
}

impl FreePenalty {
    /// Whether the score's gradient at `log_smoothing` points into the interval.
    fn can_move(&self, log_smoothing: f64, (low, high): (f64, f64)) -> bool {
        if self.edf > self.quadratic_form { log_smoothing < high } else { log_smoothing > low }
    }
}

/// The sum of squares of the degrees of freedom by direction, for a small diagonal penalty.
fn compute_squared_edf(penalty: &Penalty, log_smoothing: f64, inverse: &Inverse) -> Option<f64> {
    if penalty.entries.len() > 200 || penalty.entries.iter().any(|(i, j, _)| i != j) {
        return None;
    }
    let (weight, mut sum) = (log_smoothing.exp(), 0.0);
    for &(i, _, first) in &penalty.entries {
        for &(j, _, second) in &penalty.entries {
            sum += (f64::from(i == j) - weight * (first * second).sqrt() * inverse.get(i, j)?).powi(2);
        }
    }
    Some(sum)
}
