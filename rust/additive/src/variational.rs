//! Averaging over the effects of areas and groups that have few rows each.
//!
//! The joint mode treats such effects as known. That makes sigma too small and shrinks the coefficients
//! of a binary model. So each row's log-likelihood is averaged over the posterior of its effect, by
//! the three-point Gauss-Hermite rule. That is a Gaussian variational approximation, which for normal
//! errors gives the mixed model's estimates.
//!
//! The posterior variances depend on the fit, so they solve a fixed-point equation. Plain iteration converges
//! slowly when most groups have one row, so every second update extrapolates (Steffensen's method, with the
//! step length of Varadhan and Roland 2008).

use std::ops::Range;

use epiknot_numerics::autodiff::{BLOCK, Lane, row_block};
use epiknot_numerics::linalg::{add_scaled, dot};
use epiknot_numerics::{Control, Result};

use crate::arrowhead::{Arrowhead, FIXING_PRECISION};
use crate::likelihood::Likelihood;
use crate::model::{MAX_PREDICTORS, Model};
use crate::smoothing::{Solution, compute_penalised_edf};
use crate::terms::IndexedTerm;

/// With fewer degrees of freedom a row than this, averaging would change sigma by under 0.5%.
const MIN_EDF_PER_ROW: f64 = 0.01;
/// After this many iterations, an update waits until the coefficients have adjusted to the previous one, and a
/// predictor that is averaged stays so, which prevents cycling.
const WARMUP_ITERATIONS: usize = 10;
const MAX_STEPS_PER_UPDATE: usize = 5;
/// The largest factor by which extrapolation may change a variance.
const MAX_EXTRAPOLATION: f64 = 10.0;
/// A decrement below this puts the coefficients within 0.1 standard errors of their optimum.
const SMALL_DECREMENT: f64 = 1e-2;

pub struct VariationalLikelihood<'a> {
    likelihood: &'a dyn Likelihood,
    /// Whether the first predictor is always averaged, and over all of its terms.
    averages_all_first_terms: bool,
    /// Predictors, each with its rows' posterior standard deviations.
    row_sds: Vec<(usize, Vec<f64>)>,
    /// The row SDs before the last update.
    previous_row_sds: Vec<(usize, Vec<f64>)>,
    /// The change in every variance at the last update, if the next update may extrapolate from it.
    last_change: Option<Vec<f64>>,
    steps_since_update: usize,
    /// The decrement that the last update without extrapolation caused.
    reference_decrement: f64,
    was_extrapolated: bool,
    /// Whether the last update used the posterior at a point near the optimum.
    was_near_optimum: bool,
}

impl Likelihood for VariationalLikelihood<'_> {
    fn evaluate(&self, rows: Range<usize>, eta: &[Lane], out: &mut [Lane]) {
        if !self.is_active() {
            return self.likelihood.evaluate(rows, eta, out);
        }
        let mut shifted_eta = [[0.0; BLOCK]; MAX_PREDICTORS];
        let mut part = [[0.0; BLOCK]; row_block::lane_count(MAX_PREDICTORS)];
        // The centre keeps some weight: without it a large SD would miss the curvature there, and grow further.
        let count = self.row_sds.len() as f64;
        let square = (count + 1.0).max(3.0);
        self.likelihood.evaluate(rows.clone(), eta, out);
        out.as_flattened_mut().iter_mut().for_each(|value| *value *= 1.0 - count / square);
        for (predictor, sds) in &self.row_sds {
            for distance in [-square.sqrt(), square.sqrt()] {
                shifted_eta[..eta.len()].copy_from_slice(eta);
                add_scaled(&mut shifted_eta[*predictor], distance, sds.get(rows.start..).unwrap_or_default());
                self.likelihood.evaluate(rows.clone(), &shifted_eta[..eta.len()], &mut part[..out.len()]);
                add_scaled(out.as_flattened_mut(), 0.5 / square, part.as_flattened());
            }
        }
    }

    fn max_step(&self, predictor: usize) -> f64 {
        self.likelihood.max_step(predictor)
    }
}

fn is_random(term: &IndexedTerm) -> bool {
    term.table.is_indicator() && !term.table.penalties.is_empty()
}

impl<'a> VariationalLikelihood<'a> {
    pub fn new(likelihood: &'a dyn Likelihood, averages_all_first_terms: bool) -> Self {
        Self {
            likelihood,
            averages_all_first_terms,
            row_sds: Vec::new(),
            previous_row_sds: Vec::new(),
            last_change: None,
            steps_since_update: 0,
            reference_decrement: 0.0,
            was_extrapolated: false,
            was_near_optimum: false,
        }
    }

    pub fn is_active(&self) -> bool {
        !self.row_sds.is_empty()
    }

    fn averages_all_terms(&self, predictor: usize) -> bool {
        self.averages_all_first_terms && predictor == 0
    }

    fn needs_average(&self, model: &Model, predictor: usize, random_edf: f64) -> bool {
        self.averages_all_terms(predictor)
            || random_edf > MIN_EDF_PER_ROW * model.predictors[predictor].rows as f64
    }

    /// Whether any predictor would be averaged if its random effects were not shrunk at all.
    pub fn may_apply(&self, model: &Model) -> bool {
        (0..model.predictors.len()).any(|predictor| {
            let terms = model.terms.iter().filter(|term| term.predictor == predictor && is_random(term));
            self.needs_average(model, predictor, terms.map(|term| term.coefficients.len() as f64).sum())
        })
    }

    /// Whether the row SDs are those of the current posterior, so that a small decrement implies a fixed point.
    pub fn is_current(&self, iteration: usize) -> bool {
        iteration > 0
            && (!self.is_active()
                || self.steps_since_update == 0 && self.was_near_optimum && !self.was_extrapolated)
    }

    /// Whether the row SDs should be updated after a Newton step with this `decrement`.
    pub fn is_update_due(&self, decrement: f64, tolerance: f64, iteration: usize) -> bool {
        let has_adjusted = self.steps_since_update > 0 || self.was_extrapolated;
        !self.is_active()
            || iteration < WARMUP_ITERATIONS
            || decrement < tolerance
            || has_adjusted && decrement < 0.01 * self.reference_decrement
            || self.steps_since_update + 1 >= MAX_STEPS_PER_UPDATE
    }

    pub fn record_step(&mut self, decrement: f64) {
        if self.steps_since_update == 0 && !self.was_extrapolated {
            self.reference_decrement = decrement;
        }
        self.steps_since_update += 1;
    }

    /// Takes the row SDs from `solution`, which solves an expansion with this `information`. Returns whether the
    /// likelihood has changed.
    pub fn update(
        &mut self,
        model: &Model,
        solution: &Solution,
        information: &Arrowhead,
        iteration: usize,
        control: &Control,
    ) -> Result<bool> {
        let inverse = solution.invert(control)?;
        let mut edf_by_penalty = compute_penalised_edf(model, inverse, &solution.log_smoothing).into_iter();
        let mut edf = [0.0; MAX_PREDICTORS];
        for term in &model.terms {
            let term_edf: f64 = edf_by_penalty.by_ref().take(term.table.penalties.len()).sum();
            edf[term.predictor] += if is_random(term) { term_edf } else { 0.0 };
        }
        let previous = std::mem::take(&mut self.row_sds);
        let mut conditional = None;
        for (predictor, &edf) in edf.iter().enumerate().take(model.predictors.len()) {
            let is_committed =
                iteration > WARMUP_ITERATIONS && previous.iter().any(|(index, _)| *index == predictor);
            if !is_committed && !self.needs_average(model, predictor, edf) {
                continue;
            }
            let terms = model.terms.iter().filter(|term| term.predictor == predictor);
            let sds = if self.averages_all_terms(predictor) {
                compute_row_sds(model, predictor, terms.collect(), &|i, j| inverse.get(i, j), control)?
            } else {
                // The other terms are held fixed. Otherwise the uncertainty of a group-level covariate's
                // coefficient, which cancels in the predictor, would count as uncertainty of the group's effect.
                let terms: Vec<_> = terms.filter(|term| is_random(term) || is_intercept(term)).collect();
                let is_sparse = is_sparse_part_random(model);
                if !is_sparse && conditional.is_none() {
                    conditional = invert_conditionally(model, solution, information, control)?;
                }
                let intercept =
                    terms.iter().find(|term| is_intercept(term)).map(|term| term.coefficients.start);
                let covariance = |i, j| match is_sparse {
                    true => inverse.get_conditional(i, j, intercept),
                    false => conditional.as_ref()?(i, j),
                };
                compute_row_sds(model, predictor, terms, &covariance, control)?
            };
            self.row_sds.push((predictor, sds));
        }
        self.steps_since_update = 0;
        self.was_extrapolated = false;
        self.was_near_optimum = solution.decrement < SMALL_DECREMENT;
        self.previous_row_sds = previous;
        Ok(self.is_active() || !self.previous_row_sds.is_empty())
    }

    /// Stores the change that the last update made, or extrapolates if there is an earlier change to compare it
    /// with. The `penalties` are extrapolated with the row SDs.
    pub fn extrapolate_update(&mut self, penalties: &mut [Variance], iteration: usize) {
        let last_change = self.last_change.take();
        let is_comparable = self
            .previous_row_sds
            .iter()
            .map(|(index, _)| index)
            .eq(self.row_sds.iter().map(|(index, _)| index));
        if iteration <= WARMUP_ITERATIONS || !is_comparable {
            return;
        }
        let mut row_sds: Vec<_> = self.row_sds.iter_mut().flat_map(|(_, sd)| sd).collect();
        let weight =
            penalties.iter().map(|penalty| penalty.weight).sum::<f64>().max(1.0) / row_sds.len() as f64;
        let previous = self.previous_row_sds.iter().flat_map(|(_, sd)| sd);
        let rows = row_sds.iter().zip(previous).map(|(new, old)| Variance {
            value: new.powi(2),
            previous: old.powi(2),
            weight,
        });
        let variances: Vec<_> = penalties.iter().copied().chain(rows).collect();
        let Some(last_change) = last_change.filter(|last| last.len() == variances.len()) else {
            self.last_change =
                Some(variances.iter().map(|variance| variance.value - variance.previous).collect());
            return;
        };
        let (mut first_norm, mut second_norm) = (0.0, 0.0);
        for (Variance { value, previous, weight }, last) in variances.iter().zip(&last_change) {
            let scale = (value + previous + last.abs()).max(f64::MIN_POSITIVE);
            first_norm += weight * (last / scale).powi(2);
            second_norm += weight * ((value - previous - last) / scale).powi(2);
        }
        // One step length serves every variance, so that they stay consistent with one another.
        let limits =
            variances.iter().filter(|variance| variance.weight >= weight).map(Variance::get_step_limit);
        let step_length = limits.fold((first_norm / second_norm).sqrt(), f64::min);
        if step_length.is_finite() {
            for (sd, variance) in row_sds.iter_mut().zip(&variances[penalties.len()..]) {
                **sd = variance.extrapolate(step_length).sqrt();
            }
            penalties.iter_mut().for_each(|penalty| penalty.value = penalty.extrapolate(step_length));
            self.was_extrapolated = true;
        }
    }

    /// Halves the last update of the row SDs. Unless `is_at_boundary`, the update then counts as incomplete.
    pub fn backtrack(&mut self, is_at_boundary: bool) {
        for (predictor, sds) in &mut self.row_sds {
            let previous = self.previous_row_sds.iter().find(|(index, _)| index == predictor);
            for (row, value) in sds.iter_mut().enumerate() {
                *value = 0.5 * (*value + previous.map_or(0.0, |(_, sds)| sds[row]));
            }
        }
        self.last_change = None;
        self.was_near_optimum &= is_at_boundary;
    }
}

/// One unknown of the fixed-point equation: a row's posterior variance, or the reciprocal of a smoothing parameter.
#[derive(Clone, Copy)]
pub struct Variance {
    pub value: f64,
    pub previous: f64,
    /// Its weight in the norms that give the step length.
    pub weight: f64,
}

impl Variance {
    /// The step length at which extrapolation changes `value` by the factor `MAX_EXTRAPOLATION`.
    fn get_step_limit(&self) -> f64 {
        let factor = if self.value < self.previous { 1.0 / MAX_EXTRAPOLATION } else { MAX_EXTRAPOLATION };
        1.0 + (factor - 1.0) * self.value / (self.value - self.previous)
    }

    fn extrapolate(&self, step_length: f64) -> f64 {
        self.previous + step_length.min(self.get_step_limit()) * (self.value - self.previous)
    }
}

fn is_intercept(term: &IndexedTerm) -> bool {
    term.key == 0 && term.table.is_indicator() && term.coefficients.len() == 1
}

/// Whether the sparse part of the layout holds every random effect and nothing else.
fn is_sparse_part_random(model: &Model) -> bool {
    let is_in_sparse_part = |index: usize| model.layout.permutation[index] < model.layout.sparse_count();
    model.terms.iter().all(|term| {
        term.coefficients.clone().take(1).all(|index| is_in_sparse_part(index) == is_random(term))
    })
}

/// Returns an entry of a covariance matrix, if it is stored.
type EntryLookup<'a> = Box<dyn Fn(usize, usize) -> Option<f64> + 'a>;

/// The covariance of the intercepts and random effects, conditional on every other coefficient.
fn invert_conditionally<'a>(
    model: &Model,
    solution: &'a Solution,
    information: &Arrowhead,
    control: &Control,
) -> Result<Option<EntryLookup<'a>>> {
    let fixed_terms = model.terms.iter().filter(|term| !is_random(term) && !is_intercept(term));
    let fixed: Vec<_> = fixed_terms.flat_map(|term| term.coefficients.clone()).collect();
    // A downdate is cheaper than a factorisation if random effects fill most of the dense part, as crossed ones do.
    if 2 * fixed.len() <= model.layout.dense_count()
        && let Some(inverse) = solution.invert(control)?.condition_on(&fixed, control)?
    {
        return Ok(Some(Box::new(move |i, j| inverse.get(i, j))));
    }
    let mut precision = model.add_penalties(information.clone(), &solution.log_smoothing);
    fixed.iter().for_each(|&index| precision.add(index, index, FIXING_PRECISION));
    let Ok(factor) = precision.factorise(control)? else { return Ok(None) };
    let inverse = factor.invert(control)?;
    Ok(Some(Box::new(move |i, j| inverse.get(i, j))))
}

/// Each row's standard deviation of the sum of these `terms` of the predictor.
fn compute_row_sds(
    model: &Model,
    predictor: usize,
    terms: Vec<&IndexedTerm>,
    covariance: &dyn Fn(usize, usize) -> Option<f64>,
    control: &Control,
) -> Result<Vec<f64>> {
    let (indicator_terms, dense_terms): (Vec<_>, Vec<_>) =
        terms.into_iter().partition(|term| is_random(term) || term.table.is_sparse());
    let covariance = |i: usize, j: usize| covariance(i, j).unwrap_or(0.0);
    let dense: Vec<_> = dense_terms.iter().flat_map(|term| term.coefficients.clone()).collect();
    let block: Vec<Vec<_>> =
        dense.iter().map(|&i| dense.iter().map(|&j| covariance(i, j)).collect()).collect();
    let mut variances = vec![0.0; model.coefficient_count()];
    indicator_terms
        .iter()
        .flat_map(|term| term.coefficients.clone())
        .for_each(|i| variances[i] = covariance(i, i));
    let (mut x, mut indicator_entries) = (Vec::new(), Vec::new());
    let compute_sd = |row: usize| {
        control.check()?;
        let get_code = |term: &'_ IndexedTerm| model.plan.keys[term.key].codes[row];
        x.clear();
        for term in &dense_terms {
            let (start, values) = term.table.get_row(get_code(term));
            let (start_index, size) = (x.len(), term.coefficients.len());
            x.resize(start_index + size, 0.0);
            for (column, &value) in (start..).zip(values) {
                match &term.table.transform {
                    Some(matrix) => add_scaled(&mut x[start_index..], value, &matrix[column * size..]),
                    None => x[start_index + column] = value,
                }
            }
        }
        let mut variance: f64 =
            block.iter().zip(&x).map(|(covariance_row, weight)| weight * dot(covariance_row, &x)).sum();
        indicator_entries.clear();
        for term in &indicator_terms {
            let (column, values) = term.table.get_row(get_code(term));
            let (i, weight) = (term.coefficients.start + column, values[0]);
            let earlier =
                dense.iter().copied().zip(x.iter().copied()).chain(indicator_entries.iter().copied());
            variance += weight
                * (weight * variances[i] + 2.0 * earlier.map(|(j, y)| y * covariance(i, j)).sum::<f64>());
            indicator_entries.push((i, weight));
        }
        Ok(variance.max(0.0).sqrt())
    };
    (0..model.predictors[predictor].rows).map(compute_sd).collect()
}
