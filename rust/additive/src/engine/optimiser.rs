//! One iteration of the penalised Newton method: smoothing selection, line search and variational update.

use epiknot_numerics::autodiff::BLOCK;
use epiknot_numerics::linalg::{add_scaled, dot};
use epiknot_numerics::{Control, Result};

use super::damping::{AbsoluteCurvature, build_non_finite_error, build_overflow_error, damp_information};
use super::trust_region::{TRANSIENT_ITERATIONS, TrustRegion};
use super::types::{Fit, Settings, Start};
use crate::arrowhead::{Arrowhead, FIXING_PRECISION};
use crate::assemble::{Derivatives, compute_derivatives, compute_loglik};
use crate::likelihood::Likelihood;
use crate::model::{MAX_PREDICTORS, Model};
use crate::smoothing::{Expansion, ROUNDING_DECREMENT, Solution, Termination, compute_penalised_edf};
use crate::variational::{Variance, VariationalLikelihood};

/// The smallest tolerance on the decrement of an averaged likelihood, whose row SDs converge only linearly.
const AVERAGED_TOLERANCE: f64 = 1e-6;
/// After the observed information has succeeded and then failed this often, it no longer selects the smoothing.
const MAX_RELAPSES: usize = 3;
/// After this many iterations, an averaged fit changes its smoothing parameters only together with its row SDs.
const ITERATIONS_TO_COUPLE: usize = 25;

/// The smoothing parameters and Newton step of one iteration.
pub struct Proposal {
    pub solution: Solution,
    /// The information behind `solution`, with any damping.
    information: Arrowhead,
    /// If `information` is damped, the solution for the rows' absolute curvatures and their information.
    approximation: Option<(Solution, Arrowhead)>,
    termination: Termination,
    /// The log smoothing parameters before this iteration.
    previous_smoothing: Vec<f64>,
    is_update_due: bool,
}

/// The current point, with the derivatives there.
pub struct Optimiser<'a> {
    model: &'a Model,
    likelihood: VariationalLikelihood<'a>,
    settings: &'a Settings,
    control: &'a Control,
    derivatives: Derivatives,
    pub coefficients: Vec<f64>,
    /// One for each penalty. NaN, or an empty list, starts from the value that balances data and penalty.
    log_smoothing: Vec<f64>,
    trust_region: TrustRegion,
    may_average: bool,
    pub iterations: usize,
    /// Whether the observed information selected the smoothing in the last iteration.
    used_observed: bool,
    relapse_count: usize,
}

impl<'a> Optimiser<'a> {
    pub fn new(
        model: &'a Model,
        likelihood: &'a dyn Likelihood,
        start: Start,
        settings: &'a Settings,
        control: &'a Control,
    ) -> Result<Self> {
        let Start { coefficients, mut log_smoothing } = start;
        let derivatives = compute_derivatives(model, likelihood, &coefficients, control)?;
        if !derivatives.loglik.is_finite() {
            return Err(build_non_finite_error("The likelihood is zero or undefined at the starting values"));
        }
        log_smoothing.resize(model.penalties.len(), f64::NAN);
        for (log, balanced) in
            log_smoothing.iter_mut().zip(model.compute_balanced_smoothing(&derivatives.information))
        {
            *log = if log.is_nan() { balanced } else { *log };
        }
        let likelihood = VariationalLikelihood::new(likelihood, settings.average_first_predictor);
        Ok(Self {
            may_average: settings.average_random_effects && likelihood.may_apply(model),
            trust_region: TrustRegion::new(model, settings),
            model,
            likelihood,
            settings,
            control,
            derivatives,
            coefficients,
            log_smoothing,
            iterations: 0,
            used_observed: false,
            relapse_count: 0,
        })
    }

    pub fn get_tolerance(&self) -> f64 {
        self.settings.tolerance.max(if self.likelihood.is_active() { AVERAGED_TOLERANCE } else { 0.0 })
    }

    /// Selects the smoothing parameters on the expansion at the current point.
    ///
    /// Away from the optimum, the observed information couples mu and sigma so strongly that less smoothing
    /// makes it indefinite, and the search stalls. The rows' absolute curvatures then select the smoothing instead,
    /// as Wood and Fasiolo (2017) do with the expected information.
    pub fn select_smoothing(&mut self) -> Result<Proposal> {
        let mut information = self.derivatives.information.clone();
        self.settings.fixed_coefficients.iter().for_each(|&i| information.add(i, i, FIXING_PRECISION));
        let previous_smoothing = self.log_smoothing.clone();
        let mut observed = None;
        if self.is_coupled() {
            self.trust_region = TrustRegion::new(self.model, self.settings);
            let solution = self.build_expansion(&information).solve(&self.log_smoothing, self.control)?;
            observed = solution
                .filter(|solution| !self.is_update_due(solution))
                .map(|solution| (solution, Termination::Limited));
        } else if self.relapse_count < MAX_RELAPSES {
            // While the coefficients are over a standard error from their optimum, their step may end the stall.
            let is_usable = |(solution, termination): &(Solution, Termination)| {
                *termination != Termination::Stalled || solution.decrement > 1.0
            };
            observed = self.search_smoothing(&information)?.filter(is_usable);
            self.count_relapses(observed.is_some());
        }
        let (solution, information, approximation, termination, is_update_due) = match observed {
            Some((solution, termination)) => {
                let is_update_due = self.is_update_due(&solution);
                (solution, information, None, termination, is_update_due)
            }
            None => {
                let metric = self.compute_absolute_information(&self.settings.fixed_coefficients)?;
                let (selected, termination) =
                    self.search_smoothing(&metric)?.ok_or_else(build_overflow_error)?;
                let (solution, information, damping) = damp_information(
                    &self.build_expansion(&information),
                    &selected.log_smoothing,
                    &metric,
                    self.control,
                )?;
                (
                    solution,
                    information,
                    (damping > 0.0).then_some((selected, metric)),
                    termination,
                    self.may_average,
                )
            }
        };
        self.trust_region.update_radii(&previous_smoothing, &solution.log_smoothing, self.iterations);
        self.log_smoothing.clone_from(&solution.log_smoothing);
        Ok(Proposal { solution, information, approximation, termination, previous_smoothing, is_update_due })
    }

    /// Whether the smoothing parameters and the row SDs change together, with the coefficients optimised between.
    ///
    /// When most groups have one row, less smoothing at fixed row SDs lowers sigma, which calls for less smoothing
    /// again. The coupled iteration is stable there, but needs more passes over the rows.
    fn is_coupled(&self) -> bool {
        self.likelihood.is_active() && self.iterations >= ITERATIONS_TO_COUPLE
    }

    fn is_update_due(&self, solution: &Solution) -> bool {
        self.may_average
            && self.likelihood.is_update_due(solution.decrement, self.get_tolerance(), self.iterations)
    }

    /// Records whether the observed information has selected the smoothing in this iteration.
    fn count_relapses(&mut self, used_observed: bool) {
        if self.used_observed && !used_observed && self.iterations >= TRANSIENT_ITERATIONS {
            self.relapse_count += 1;
            if self.relapse_count == MAX_RELAPSES {
                self.trust_region = TrustRegion::new(self.model, self.settings);
            }
        }
        self.used_observed = used_observed;
    }

    fn build_expansion<'b>(&'b self, information: &'b Arrowhead) -> Expansion<'b> {
        Expansion {
            model: self.model,
            coefficients: &self.coefficients,
            gradient: &self.derivatives.gradient,
            information,
        }
    }

    /// Returns `None` if the penalised `information` is not positive definite at the current smoothing.
    fn search_smoothing(&self, information: &Arrowhead) -> Result<Option<(Solution, Termination)>> {
        let expansion = self.build_expansion(information);
        let Some(solution) = expansion.solve(&self.log_smoothing, self.control)? else { return Ok(None) };
        if self.trust_region.radii.iter().all(|&radii| radii == 0.0) {
            return Ok(Some((solution, Termination::Stationary)));
        }
        let tolerance =
            (0.03 * solution.decrement.sqrt()).clamp(1e-3, 0.3).max(self.settings.tolerance.sqrt());
        expansion.select_smoothing(solution, &self.trust_region.radii, tolerance, self.control).map(Some)
    }

    /// Whether the current point is a maximum: the undamped penalised information is positive definite, the Newton
    /// decrement is below `tolerance`, and the smoothing parameters and the row SDs solve their fixed-point equations.
    pub fn check_convergence(&self, proposal: &Proposal, tolerance: f64) -> bool {
        proposal.approximation.is_none()
            && proposal.solution.decrement < tolerance
            && proposal.termination == Termination::Stationary
            && (!self.may_average || self.likelihood.is_current(self.iterations))
    }

    /// `likelihood` is the one without averaging, and `drift` the distance moved along a ridge.
    pub fn build_fit(
        self,
        likelihood: &dyn Likelihood,
        proposal: Proposal,
        drift: Option<Vec<f64>>,
        converged: bool,
    ) -> Result<Fit> {
        let Self { model, control, coefficients, log_smoothing, iterations, .. } = self;
        let Proposal { solution, information, .. } = proposal;
        let fixed_count = self.settings.fixed_coefficients.len();
        let penalised_edf = compute_penalised_edf(model, solution.invert(control)?, &log_smoothing);
        let penalised_edf: Vec<_> = penalised_edf.iter().map(|edf| edf.max(0.0)).collect();
        let removed: f64 =
            model.penalties.iter().zip(&penalised_edf).map(|(p, edf)| p.rank as f64 - edf).sum();
        let loglik = match self.likelihood.is_active() {
            true => compute_loglik(model, likelihood, &coefficients, control)?,
            false => self.derivatives.loglik,
        };
        Ok(Fit {
            loglik,
            penalised_loglik: loglik - model.compute_half_penalty(&coefficients, &log_smoothing),
            score: loglik + solution.score + 0.5 * FIXING_PRECISION.ln() * fixed_count as f64,
            edf: (model.coefficient_count() - fixed_count) as f64 - removed,
            precision: model.add_penalties(information, &log_smoothing),
            next_step: drift.unwrap_or(solution.step),
            coefficients,
            log_smoothing,
            penalised_edf,
            converged,
            iterations,
        })
    }

    /// Returns a positive definite approximation to the information.
    fn compute_absolute_information(&self, fixed_coefficients: &[usize]) -> Result<Arrowhead> {
        let mut metric = compute_derivatives(
            self.model,
            &AbsoluteCurvature(&self.likelihood),
            &self.coefficients,
            self.control,
        )?
        .information;
        for i in 0..self.model.coefficient_count() {
            metric.add(i, i, (1e-8 * metric.get(i, i)).max(1e-100));
        }
        fixed_coefficients.iter().for_each(|&i| metric.add(i, i, FIXING_PRECISION));
        Ok(metric)
    }

    /// Takes a step with a line search, and updates the average over areas and groups if that is due. Returns
    /// false if the line search failed and another iteration cannot help.
    pub fn take_step(&mut self, proposal: &Proposal, is_within_rounding: bool) -> Result<bool> {
        let solution = &proposal.solution;
        let is_coupled = self.is_coupled();
        self.iterations += 1;
        self.likelihood.record_step(solution.decrement);
        let keep_derivatives = !(proposal.is_update_due && self.likelihood.is_active());
        let (loglik, derivatives) = match self.search_line(solution, keep_derivatives)? {
            Some(accepted) => accepted,
            // The coefficients are at their optimum, but the smoothing or the row SDs are not.
            None if solution.decrement < ROUNDING_DECREMENT
                && proposal.approximation.is_none()
                && !is_within_rounding =>
            {
                (self.derivatives.loglik, None)
            }
            None => return Ok(false),
        };
        if !(proposal.is_update_due && self.update_average(proposal, is_coupled)?) {
            self.derivatives = match derivatives {
                Some(derivatives) => derivatives,
                None => compute_derivatives(self.model, &self.likelihood, &self.coefficients, self.control)?,
            };
            return Ok(true);
        }
        // Averaging lowers a quadratic log-likelihood by at most 1/2 for each coefficient. A far greater loss means
        // that the new row SDs reach where the expansion fails, so the update is shortened.
        let lowest_loglik = loglik - self.model.coefficient_count() as f64;
        for _ in 0..60 {
            self.derivatives =
                compute_derivatives(self.model, &self.likelihood, &self.coefficients, self.control)?;
            if self.derivatives.loglik.is_finite() && self.derivatives.loglik > lowest_loglik {
                break;
            }
            self.likelihood.backtrack(!self.derivatives.loglik.is_finite());
        }
        Ok(true)
    }

    /// Updates the row SDs from the proposal's posterior, and returns whether the likelihood has changed.
    fn update_average(&mut self, proposal: &Proposal, is_coupled: bool) -> Result<bool> {
        let (posterior, information) = match &proposal.approximation {
            Some((solution, metric)) => (solution, metric),
            None => (&proposal.solution, &proposal.information),
        };
        if !self.likelihood.update(self.model, posterior, information, self.iterations, self.control)? {
            return Ok(false);
        }
        let mut penalties = Vec::new();
        if is_coupled {
            let edf = compute_penalised_edf(self.model, posterior.invert(self.control)?, &self.log_smoothing);
            penalties.extend(self.log_smoothing.iter().zip(&proposal.previous_smoothing).zip(edf).map(
                |((log, previous), edf)| Variance {
                    value: (-log).exp(),
                    previous: (-previous).exp(),
                    weight: edf.max(0.0),
                },
            ));
        }
        self.likelihood.extrapolate_update(&mut penalties, self.iterations);
        for (log, penalty) in self.log_smoothing.iter_mut().zip(penalties) {
            if penalty.value != penalty.previous {
                *log = -penalty.value.ln();
            }
        }
        Ok(true)
    }

    /// The line search, which returns the new log-likelihood. The first trial is usually accepted, so with
    /// `keep_derivatives` its derivatives are computed at once and returned too.
    fn search_line(
        &mut self,
        solution: &Solution,
        keep_derivatives: bool,
    ) -> Result<Option<(f64, Option<Derivatives>)>> {
        let Solution { step, decrement, log_smoothing, .. } = solution;
        let model = self.model;
        let objective =
            self.derivatives.loglik - model.compute_half_penalty(&self.coefficients, log_smoothing);
        let rounding = 1e-14 * (objective.abs() + model.row_count() as f64);
        let mut length = self.compute_max_step_length(step)?;
        for attempt in 0..40 {
            let mut trial = self.coefficients.clone();
            add_scaled(&mut trial, length, step);
            let needs_derivatives = attempt == 0 && keep_derivatives;
            let derivatives = needs_derivatives
                .then(|| compute_derivatives(model, &self.likelihood, &trial, self.control))
                .transpose()?;
            let loglik = match &derivatives {
                Some(derivatives) => derivatives.loglik,
                None => compute_loglik(model, &self.likelihood, &trial, self.control)?,
            };
            let gain = loglik - model.compute_half_penalty(&trial, log_smoothing) - objective;
            let predicted_gain = length * decrement;
            if gain.is_finite() && gain >= 1e-4 * predicted_gain - rounding {
                self.coefficients = trial;
                return Ok(Some((loglik, derivatives)));
            }
            if predicted_gain < rounding.max(1e-10) {
                break;
            }
            let parabola = 0.5 * predicted_gain / (predicted_gain - gain);
            length *= if parabola.is_finite() { parabola.clamp(0.2, 0.5) } else { 0.2 };
        }
        Ok(None)
    }

    /// Returns the largest fraction of `step` that keeps each predictor's change within `Likelihood::max_step`.
    fn compute_max_step_length(&self, step: &[f64]) -> Result<f64> {
        let model = self.model;
        let (stepped, baseline) = (model.predict(step), model.predict(&vec![0.0; step.len()]));
        let (mut after, mut before) = ([[0.0; BLOCK]; MAX_PREDICTORS], [[0.0; BLOCK]; MAX_PREDICTORS]);
        let (mut squares, mut counts) = ([0.0; MAX_PREDICTORS], [0.0; MAX_PREDICTORS]);
        // A pass over the rows is needed only if the step is long.
        let limited = |predictor: &usize| {
            let max_step = self.likelihood.max_step(*predictor);
            max_step.is_finite()
                && step[model.coefficient_range(*predictor)].iter().map(|x| x.abs()).sum::<f64>()
                    > 0.1 * max_step
        };
        let limited: Vec<_> = (0..model.predictors.len()).filter(limited).collect();
        for start in (0..model.row_count()).step_by(BLOCK).filter(|_| !limited.is_empty()) {
            let rows = start..model.row_count().min(start + BLOCK);
            self.control.check()?;
            stepped.fill(rows.clone(), &mut after);
            baseline.fill(rows.clone(), &mut before);
            for &i in &limited {
                add_scaled(&mut after[i], -1.0, &before[i]);
                squares[i] += dot(&after[i], &after[i]);
                counts[i] = model.predictors[i].rows as f64;
            }
        }
        Ok(limited.iter().fold(1.0, |length, &i| {
            length.min(self.likelihood.max_step(i) / (squares[i] / counts[i]).sqrt())
        }))
    }
}
