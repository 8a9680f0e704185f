//! GAMLSS: a family's parameters as additive predictors, with starting values from least squares.

use std::ops::Range;

use epiknot_distributions::families::{Family, Point, Scale};
use epiknot_numerics::autodiff::{Lane, row_block};
use epiknot_numerics::{Control, Error, Result, simd};

use crate::censored::Response;
use crate::engine::{self, Fit, Settings, Start, compute_loglik};
use crate::likelihood::Likelihood;
use crate::model::Model;
use crate::terms::Term;

const SMALL_SAMPLE: usize = 1000;
/// A log power below this makes the density almost discontinuous.
const MIN_LOG_POWER: f64 = -5.0;
/// The next Newton step is negligible at a maximum, and stays near 1 for a coefficient that diverges.
const DIVERGENCE_STEP: f64 = 0.02;

/// Fits from a start. The model has one predictor for each parameter of the family, all on the same rows.
///
/// On few rows, a family with three parameters can increase its likelihood without bound by forming a
/// discontinuity at the edge of the data, where standard errors are invalid. It is then fitted again
/// with a prior on its shape, and `next_step` marks the shape as unbounded.
pub fn fit(
    model: &Model,
    response: &Response,
    start: Start,
    settings: &Settings,
    control: &Control,
) -> Result<Fit> {
    let mut result = fit_guarding_sigma(model, response, start.clone(), settings, control);
    let family = response.family;
    if family.parameter_count() < 3 {
        return result;
    }
    let [sigma, nu] = [1, 2].map(|predictor| model.coefficient_range(predictor));
    let is_regular = |fit: &Fit| {
        let intercept =
            |range: &Range<usize>, values: &[f64]| values[range.clone()].first().copied().unwrap_or(0.0);
        fit.converged
            && intercept(&sigma, &fit.next_step).abs() < DIVERGENCE_STEP
            && (family == Family::BoxCox || intercept(&nu, &fit.coefficients) > MIN_LOG_POWER)
    };
    for prior_sd in [1.5, 0.5] {
        if matches!(&result, Err(Error::Interrupted)) || result.as_ref().is_ok_and(is_regular) {
            break;
        }
        let with_prior =
            ShapePrior { response, precision: 1.0 / (prior_sd * prior_sd * model.row_count() as f64) };
        result = fit_guarding_sigma(model, &with_prior, start.clone(), settings, control);
        if let Some(fit) = result.as_mut().ok().filter(|fit| is_regular(fit)) {
            let loglik_without_prior = compute_loglik(model, response, &fit.coefficients, control)?;
            (fit.penalised_loglik, fit.loglik) =
                (fit.penalised_loglik + loglik_without_prior - fit.loglik, loglik_without_prior);
            fit.next_step[nu].iter_mut().take(1).for_each(|step| *step = 1.0);
            break;
        }
    }
    result
}

/// A likelihood with a normal prior on nu's predictor, divided equally among the rows.
struct ShapePrior<'a> {
    response: &'a Response<'a>,
    precision: f64,
}

impl Likelihood for ShapePrior<'_> {
    fn evaluate(&self, rows: Range<usize>, eta: &[Lane], out: &mut [Lane]) {
        self.response.evaluate(rows, eta, out);
        let mut add_log_prior = |predictor: usize, row: usize, deviation: f64| {
            out[0][row] -= 0.5 * self.precision * deviation * deviation;
            out[row_block::gradient_lane(predictor)][row] -= self.precision * deviation;
            out[row_block::hessian_lane(3, predictor, predictor)][row] -= self.precision;
        };
        let centre = self.response.family.compute_start(1.0, 1.0)[2];
        for (row, (&sigma, &nu)) in eta[1].iter().zip(&eta[2]).enumerate() {
            add_log_prior(2, row, nu - centre);
            // The Box-Cox family's ridge runs along sigma instead.
            if self.response.family == Family::BoxCox && sigma > 0.0 {
                add_log_prior(1, row, sigma);
            }
        }
    }

    fn max_step(&self, predictor: usize) -> f64 {
        self.response.max_step(predictor)
    }
}

/// Guards a smooth for sigma against collapse.
///
/// Where mu interpolates an isolated row, the likelihood is unbounded as sigma tends to 0 there. Averaging over mu's
/// posterior bounds it. That is always done in small samples, and in others after a failed fit.
fn fit_guarding_sigma(
    model: &Model,
    response: &dyn Likelihood,
    start: Start,
    settings: &Settings,
    control: &Control,
) -> Result<Fit> {
    let is_curve = |term: &Term| !term.table.penalties.is_empty() && !term.table.is_indicator();
    let may_collapse = model.predictors[1..].iter().any(|predictor| predictor.terms.iter().any(is_curve));
    if !may_collapse || model.row_count() >= SMALL_SAMPLE {
        let fit = engine::fit(model, response, start.clone(), settings, control);
        if !may_collapse
            || model.row_count() > 50 * SMALL_SAMPLE
            || matches!(fit, Ok(Fit { converged: true, .. }) | Err(Error::Interrupted))
        {
            return fit;
        }
    }
    engine::fit(
        model,
        response,
        start,
        &Settings { average_first_predictor: true, ..settings.clone() },
        control,
    )
}

/// A row's value, or a representative value for a censored one, on about the scale of mu's predictor.
#[inline(always)]
fn compute_working_response(response: &Response, scale: Scale, row: usize) -> f64 {
    let mut y = response.y[row];
    if let Some(ranges) = response.censoring.filter(|_| y.is_nan()) {
        y = match (ranges.lower[row], ranges.upper[row]) {
            (lower, f64::INFINITY) => lower,
            (f64::NEG_INFINITY, upper) => upper,
            (lower, upper) => 0.5 * (lower + upper),
        };
    }
    scale.apply(Point { y, trials: response.trials.map_or(1.0, |trials| trials[row]) })
}

pub fn compute_start(model: &Model, response: &Response, control: &Control) -> Result<Start> {
    let rows = model.row_count();
    let family = response.family;
    let mut working = vec![0.0; rows];
    simd::vectorised(
        #[inline(always)]
        || {
            for (row, value) in working.iter_mut().enumerate() {
                *value = compute_working_response(response, family.scale(), row);
            }
        },
    );
    let centre = working.iter().sum::<f64>() / rows as f64;
    let offset =
        |predictor: usize, row: usize| model.predictors[predictor].offset.as_ref().map_or(0.0, |o| o[row]);
    let ones = model.solve_for_ones(control)?;

    // Least squares may put mu outside its range, such as below zero; the fallback is a constant mu.
    let mut best = (f64::NEG_INFINITY, ones.clone());
    for is_constant in [false, true] {
        let base = model.solve_least_squares(
            &|predictor, row| match predictor {
                0 => (if is_constant { centre } else { working[row] }) - offset(0, row),
                _ => -offset(predictor, row),
            },
            control,
        )?;
        let mut squares = 0.0;
        model.predict(&base).for_each_block(|rows, eta| {
            squares += working[rows].iter().zip(&eta[0]).map(|(y, mu)| (y - mu).powi(2)).sum::<f64>();
        });
        let residual_sd = (squares / rows as f64).sqrt().max(1e-12 * centre.abs()).max(1e-150);
        // A few outliers can call for a far wider scale than the residual SD suggests.
        for doubling in 0..if family.parameter_count() > 1 { 12 } else { 1 } {
            let mut trial = base.clone();
            let intercepts = family.compute_start(centre, residual_sd * 2f64.powi(doubling));
            for (predictor, intercept) in intercepts.iter().enumerate().take(family.parameter_count()) {
                model.coefficient_range(predictor).for_each(|i| trial[i] += intercept * ones[i]);
            }
            let loglik = compute_loglik(model, response, &trial, control)?;
            if loglik > best.0 {
                best = (loglik, trial);
            } else if best.0.is_finite() {
                break;
            }
        }
        if best.0.is_finite() {
            break;
        }
    }
    Ok(Start { coefficients: best.1, log_smoothing: Vec::new() })
}
