//! The search for the highest maximum.
//!
//! The likelihood often has one maximum near independence and another at strong dependence. So the search
//! first traces the profile likelihood along a grid of s, each fit starting from its neighbour, and
//! then frees theta from every peak. In large data the profile is traced on a subsample.

use epiknot_numerics::{Control, Error, Result};
use rayon::prelude::*;

use super::likelihood::Selection;
use super::subsample::draw_subsample;
use crate::censored::Response;
use crate::engine::{self, Fit, Settings, Start};
use crate::gamlss;
use crate::likelihood::Likelihood;
use crate::model::Model;

/// Below this s, a copula with no barrier on that side has reached the end of its range.
const SATURATED_DEPENDENCE: f64 = -8.0;
/// The fraction of the distance to a barrier at which |tau| is about 0.98; for Frank's copula, more.
const EXTREME_FRACTION: f64 = 0.6;
const RESTRICTED_STEP: f64 = 0.35;
/// The tolerance on the restricted log-likelihood, which puts theta within 0.1 standard errors of its maximum.
const RESTRICTED_TOLERANCE: f64 = 0.005;
const MAX_PEAKS: usize = 4;

pub struct SearchPlan<'a> {
    /// Values of s, ascending or descending.
    pub grid: &'a [f64],
    /// The index in `grid` that is nearest to independence.
    pub origin: usize,
    /// Whether to maximise from the grid's last value alone.
    pub only_last: bool,
    /// The log smoothing parameters that are fixed, and NaN for the others.
    pub smoothing: &'a [f64],
}

/// The end point of one local maximisation.
#[derive(Clone, Debug)]
pub struct MaximumSummary {
    /// The mean of s over the observed rows.
    pub mean_dependence: f64,
    pub loglik: f64,
    pub edf: f64,
    pub converged: bool,
}

struct LocalMaximum {
    fit: Fit,
    summary: MaximumSummary,
    is_final: bool,
}

/// The best fit, and the other distinct local maxima. The fit has not converged only if none did.
pub fn fit(
    model: &Model,
    likelihood: Selection,
    plan: &SearchPlan,
    control: &Control,
) -> Result<(Fit, Vec<MaximumSummary>)> {
    let search = Search { model, likelihood, plan, control };
    if let Some(rows) = draw_subsample(model, likelihood.y.len()) {
        let y: Vec<_> = rows.iter().filter_map(|&row| likelihood.y.get(row).copied()).collect();
        let weights =
            likelihood.weights.map(|weights| rows.iter().map(|&row| weights[row]).collect::<Vec<_>>());
        let observed = rows.partition_point(|&row| row < likelihood.observed);
        let likelihood = Selection { y: &y, observed, weights: weights.as_deref(), ..likelihood };
        let subsample_search = Search { model: &model.subsample(&rows, control)?, likelihood, ..search };
        let result =
            subsample_search.find_peaks().and_then(|peaks| subsample_search.find_local_maxima(peaks));
        let result = result.and_then(|maxima| {
            search.select_best_fit(maxima.iter().map(|maximum| maximum.fit.as_start()).collect())
        });
        // A subsample can be unrepresentative, so that its maxima are poor starting values.
        if let Some(result) =
            discard_convergence_error(result)?.filter(|(fit, others)| is_conclusive(fit, others))
        {
            return Ok(result);
        }
    }
    search.select_best_fit(search.find_peaks()?)
}

fn is_conclusive(fit: &Fit, others: &[MaximumSummary]) -> bool {
    fit.converged
        && others.iter().all(|other| other.converged || other.loglik - other.edf < compute_aic_score(fit))
}

/// Maps a convergence error, which means a non-finite likelihood, to `None`.
fn discard_convergence_error<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(Error::Convergence(_)) => Ok(None),
        other => other.map(Some),
    }
}

/// The vertex of the parabola through three points (x, y), and its height above the highest, `middle`.
fn find_vertex(left: (f64, f64), middle: (f64, f64), right: (f64, f64)) -> (f64, f64) {
    let [left_slope, right_slope] = [left, right].map(|(x, y)| (y - middle.1) / (x - middle.0));
    let curvature = (right_slope - left_slope) / (right.0 - left.0);
    let slope = left_slope + curvature * (middle.0 - left.0);
    let distance = if curvature < 0.0 { -0.5 * slope / curvature } else { 0.0 };
    (middle.0 + distance, 0.5 * slope * distance)
}

/// Minus half the AIC. The restricted likelihood would reward a boundary for its lack of curvature.
fn compute_aic_score(fit: &Fit) -> f64 {
    fit.loglik - fit.edf
}

#[derive(Clone, Copy)]
struct Search<'a> {
    model: &'a Model,
    likelihood: Selection<'a>,
    plan: &'a SearchPlan<'a>,
    control: &'a Control,
}

impl Search<'_> {
    /// Settings for a model whose penalties are those numbered in `penalties`.
    fn build_settings(
        &self,
        penalties: std::ops::Range<usize>,
        max_iterations: usize,
        tolerance: f64,
    ) -> Settings {
        let fixed = &self.plan.smoothing[penalties];
        let fixed_penalties = (0..fixed.len()).filter(|&penalty| !fixed[penalty].is_nan()).collect();
        Settings {
            fixed_penalties,
            max_iterations,
            tolerance,
            average_random_effects: false,
            ..Settings::default()
        }
    }

    /// The two margins fitted separately, as they would be under independence.
    fn fit_margins(&self) -> Result<Start> {
        let Selection { link, family, y, observed, weights, .. } = self.likelihood;
        let is_observed: Vec<_> = (0..self.model.row_count()).map(|row| f64::from(row < observed)).collect();
        let mut start = Start { coefficients: Vec::new(), log_smoothing: Vec::new() };
        for (first, family, y) in [(0, link, &is_observed[..]), (1, family, y)] {
            let model = Model::new(
                self.model.predictors[first..][..family.parameter_count()].to_vec(),
                self.control,
            )?;
            let response = Response { family, y, trials: None, weights, censoring: None, truncation: None };
            let penalties = start.log_smoothing.len()..start.log_smoothing.len() + model.penalties.len();
            let log_smoothing = self.plan.smoothing[penalties.clone()].to_vec();
            let margin_start =
                Start { log_smoothing, ..gamlss::compute_start(&model, &response, self.control)? };
            let fit = engine::fit(
                &model,
                &response,
                margin_start,
                &self.build_settings(penalties, 12, 0.05),
                self.control,
            )?;
            start.coefficients.extend(fit.coefficients);
            start.log_smoothing.extend(fit.log_smoothing);
        }
        Ok(start)
    }

    /// A start at each peak of the profile likelihood, the highest first.
    fn find_peaks(&self) -> Result<Vec<Start>> {
        let SearchPlan { grid, origin, only_last, .. } = *self.plan;
        let (margins, theta) = self.model.predictors.split_at(1 + self.likelihood.family.parameter_count());
        let (model, independent) = (Model::new(margins.to_vec(), self.control)?, self.fit_margins()?);
        let settings = Settings { select_smoothing: false, ..self.build_settings(0..0, 12, 0.02) };
        let fit_at = |s: f64, neighbour: &Option<Fit>| {
            let start = neighbour.as_ref().map_or_else(|| independent.clone(), Fit::as_start);
            let likelihood = Selection { fixed: Some(s), ..self.likelihood };
            discard_convergence_error(engine::fit(&model, &likelihood, start, &settings, self.control))
        };
        let first = fit_at(grid[origin], &None)?;
        let outward = |values: &mut dyn Iterator<Item = &f64>| {
            let mut fits: Vec<Option<Fit>> = Vec::new();
            for &s in values {
                fits.push(fit_at(s, fits.last().unwrap_or(&first))?);
            }
            Ok(fits)
        };
        let (below, above): (Result<_>, Result<_>) = rayon::join(
            || outward(&mut grid[..origin].iter().rev()),
            || outward(&mut grid[origin + 1..].iter()),
        );
        let profile: Vec<Option<Fit>> = below?.into_iter().rev().chain([first]).chain(above?).collect();

        let slopes = (0..grid.len()).into_par_iter().map(|index| match &profile[index] {
            Some(fit) if !only_last => self.compute_profile_slope(&model, grid[index], fit),
            _ => Ok(f64::NAN),
        });
        let slopes = slopes.collect::<Result<Vec<_>>>()?;
        let get_objective =
            |index: usize| profile.get(index).and_then(Option::as_ref).map(|fit| fit.penalised_loglik);
        let is_peak = |&index: &usize| {
            let (before, after) = (index.wrapping_sub(1), index + 1);
            // A shallow peak can hide between two points, where only their slopes show it.
            let next = if (slopes[index] > 0.0) == (grid[0] < grid[grid.len() - 1]) { after } else { before };
            let turns = slopes.get(next).is_some_and(|slope| slope * slopes[index] < 0.0);
            match only_last {
                true => after == grid.len(),
                false => {
                    get_objective(index) >= get_objective(next) && turns
                        || get_objective(index) >= get_objective(after)
                            && get_objective(index) > get_objective(before)
                }
            }
        };
        let peaks =
            (0..grid.len()).filter(is_peak).filter_map(|index| Some((grid[index], profile[index].as_ref()?)));
        let mut peaks: Vec<_> = peaks.collect();
        peaks.sort_by(|(_, first), (_, second)| second.penalised_loglik.total_cmp(&first.penalised_loglik));
        let theta = if theta.is_empty() { None } else { Some(Model::new(theta.to_vec(), self.control)?) };
        let starts =
            peaks.into_iter().take(MAX_PEAKS).map(|(s, fit)| {
                let mut start = fit.as_start();
                if let Some(theta) = &theta {
                    let offset = theta.predictors[0].offset.as_deref();
                    start.coefficients.extend(theta.solve_least_squares(
                        &|_, row| s - offset.map_or(0.0, |all| all[row]),
                        self.control,
                    )?);
                    start.log_smoothing.extend(&self.plan.smoothing[model.penalties.len()..]);
                }
                Ok(start)
            });
        starts.collect()
    }

    /// The profile's slope at s, which is that of the likelihood at the other parameters' best values.
    fn compute_profile_slope(&self, model: &Model, s: f64, fit: &Fit) -> Result<f64> {
        let best: Vec<_> = fit.coefficients.iter().zip(&fit.next_step).map(|(at, step)| at + step).collect();
        let at = |s| {
            engine::compute_loglik(
                model,
                &Selection { fixed: Some(s), ..self.likelihood },
                &best,
                self.control,
            )
        };
        Ok((at(s + 1e-5)? - at(s)?) / 1e-5)
    }

    fn summarise_fit(&self, fit: &Fit) -> MaximumSummary {
        let observed = self.likelihood.y.len();
        let mean_dependence = self.likelihood.fixed.unwrap_or_else(|| {
            let mut sum = 0.0;
            // The predictor is zero past the observed rows.
            self.model
                .predict(&fit.coefficients)
                .for_each_block(|_, eta| sum += eta[eta.len() - 1].iter().sum::<f64>());
            sum / observed as f64
        });
        MaximumSummary { mean_dependence, loglik: fit.loglik, edf: fit.edf, converged: fit.converged }
    }

    fn build_full_settings(&self, max_iterations: usize, tolerance: f64) -> Settings {
        self.build_settings(0..self.model.penalties.len(), max_iterations, tolerance)
    }

    fn try_fit(&self, start: Start, settings: &Settings) -> Result<Option<Fit>> {
        discard_convergence_error(engine::fit(self.model, &self.likelihood, start, settings, self.control))
    }

    /// Maximises from `start` with a loose tolerance.
    fn maximise_locally(&self, start: Start) -> Result<Option<LocalMaximum>> {
        let theta = self.model.coefficient_range(self.model.predictors.len() - 1);
        let may_diverge =
            self.likelihood.fixed.is_none() && theta.len() == 1 && !self.model.penalties.is_empty();
        let settings = self.build_full_settings(if may_diverge { 30 } else { 100 }, 1e-4);
        let Some(fit) = self.try_fit(start.clone(), &settings)? else { return Ok(None) };
        let summary = self.summarise_fit(&fit);
        let is_extreme =
            self.likelihood.limits.iter().any(|limit| summary.mean_dependence / limit > EXTREME_FRACTION);
        if may_diverge
            && (is_extreme || !fit.converged)
            && let Some(fit) = self.maximise_restricted(start)?
        {
            return Ok(Some(LocalMaximum { summary: self.summarise_fit(&fit), fit, is_final: true }));
        }
        Ok(Some(LocalMaximum { fit, summary, is_final: false }))
    }

    /// A constant theta by restricted likelihood, as a smoothing parameter is chosen, if that has a peak.
    ///
    /// Many small areas can mimic perfect dependence, so that theta and their effects diverge together in
    /// the penalised likelihood. Integrating the effects out removes that reward.
    fn maximise_restricted(&self, start: Start) -> Result<Option<Fit>> {
        let last = self.model.coefficient_count() - 1;
        let fit_at = |mut start: Start, s: f64, tolerance: f64| {
            start.coefficients[last] = s;
            let settings =
                Settings { fixed_coefficients: vec![last], ..self.build_full_settings(40, tolerance) };
            Ok(self.try_fit(start, &settings)?.filter(|fit| fit.converged))
        };
        let mut s = start.coefficients[last];
        // Frank's predictor, the only one allowed long steps, is not a logarithm.
        let mut step = RESTRICTED_STEP
            * if self.likelihood.max_step(self.model.predictors.len() - 1) > 1.0 {
                s.abs().max(1.0)
            } else {
                1.0
            };
        let Some(mut behind) = fit_at(start, s - step, 1e-3)? else { return Ok(None) };
        let Some(mut best) = fit_at(behind.as_start(), s, 1e-3)? else { return Ok(None) };
        if behind.score > best.score {
            (behind, best, s, step) = (best, behind, s - step, -step);
        }
        for _ in 0..8 {
            let Some(ahead) = fit_at(best.as_start(), s + step, 1e-3)? else { break };
            if ahead.score > best.score {
                (behind, best, s) = (best, ahead, s + step);
                continue;
            }
            let (mut left, mut middle, mut right) =
                ((s - step, behind.score), (s, best.score), (s + step, ahead.score));
            let mut result = None;
            // Successive parabolic interpolation, until the next vertex predicts no greater gain than the tolerance.
            for _ in 0..12 {
                let (vertex, gain) = find_vertex(left, middle, right);
                if gain < RESTRICTED_TOLERANCE {
                    result = fit_at(best.as_start(), vertex, 1e-9)?;
                    break;
                }
                let Some(trial) = fit_at(best.as_start(), vertex, 1e-3)? else { break };
                let (point, is_left) = ((vertex, trial.score), (vertex - middle.0) * step < 0.0);
                match (trial.score > middle.1, is_left) {
                    (true, true) => (right, middle, best) = (middle, point, trial),
                    (true, false) => (left, middle, best) = (middle, point, trial),
                    (false, true) => left = point,
                    (false, false) => right = point,
                }
            }
            let Some(profile_fit) = result else { break };
            // The standard errors need the curvature in theta too.
            let no_steps = Settings { select_smoothing: false, ..self.build_full_settings(0, 0.0) };
            let free = self.try_fit(profile_fit.as_start(), &no_steps)?;
            return Ok(free.map(|free| Fit {
                precision: free.precision,
                edf: profile_fit.edf + 1.0,
                ..profile_fit
            }));
        }
        Ok(None)
    }

    /// Returns the distinct local maxima reached from `starts`, the best first.
    fn find_local_maxima(&self, starts: Vec<Start>) -> Result<Vec<LocalMaximum>> {
        let mut maxima = Vec::new();
        for start in starts {
            maxima.extend(self.maximise_locally(start)?);
        }
        maxima.sort_by(|first, second| {
            compute_aic_score(&second.fit).total_cmp(&compute_aic_score(&first.fit))
        });
        let mut distinct: Vec<LocalMaximum> = Vec::new();
        for maximum in maxima {
            let is_same = |existing: &MaximumSummary, summary: &MaximumSummary| {
                (existing.mean_dependence - summary.mean_dependence).abs()
                    < 0.02 * (1.0 + summary.mean_dependence.abs())
                    || (existing.loglik - summary.loglik).abs() < 1e-3
                    || existing.mean_dependence.max(summary.mean_dependence) < SATURATED_DEPENDENCE
                        && self.likelihood.limits[0].is_infinite()
            };
            match distinct.iter_mut().find(|existing| is_same(&existing.summary, &maximum.summary)) {
                Some(existing) if maximum.fit.converged && !existing.fit.converged => *existing = maximum,
                Some(_) => {}
                None => distinct.push(maximum),
            }
        }
        Ok(distinct)
    }

    /// Maximises with the full tolerance, averaging over the effects of small groups as a GAMLSS does.
    ///
    /// That average ignores how strong dependence ties the equations' effects, and is dropped if it fails.
    fn refine_fit(&self, fit: &Fit) -> Result<Option<Fit>> {
        let unaveraged =
            self.build_full_settings(Settings::default().max_iterations, Settings::default().tolerance);
        let averaged = Settings { average_random_effects: true, max_iterations: 70, ..unaveraged.clone() };
        match self.try_fit(fit.as_start(), &averaged)? {
            Some(refined)
                if refined.converged && compute_aic_score(&refined) > compute_aic_score(fit) - fit.edf =>
            {
                Ok(Some(refined))
            }
            _ => self.try_fit(fit.as_start(), &unaveraged),
        }
    }

    /// Returns the best local maximum that converges with the full tolerance, and summaries of the others.
    fn select_best_fit(&self, starts: Vec<Start>) -> Result<(Fit, Vec<MaximumSummary>)> {
        let (mut maxima, mut best) = (self.find_local_maxima(starts)?, None);
        for (index, LocalMaximum { fit, summary, is_final }) in maxima.iter_mut().enumerate() {
            if *is_final {
                best = Some(index);
                break;
            }
            let Some(refined) = self.refine_fit(fit)? else { continue };
            *fit = Fit { iterations: fit.iterations + refined.iterations, ..refined };
            summary.converged = fit.converged;
            if fit.converged || best.is_none() {
                best = Some(index);
            }
            if fit.converged {
                break;
            }
        }
        let advice = "Check the data for extreme values, or try another family or copula.";
        let best = best
            .ok_or_else(|| Error::Convergence(format!("The likelihood is zero at every start. {advice}")))?;
        let mut fit = maxima.remove(best).fit;
        let without_barrier = Selection { limits: [f64::NEG_INFINITY, f64::INFINITY], ..self.likelihood };
        fit.loglik = engine::compute_loglik(self.model, &without_barrier, &fit.coefficients, self.control)?;
        Ok((fit, maxima.into_iter().map(|maximum| maximum.summary).collect()))
    }
}
