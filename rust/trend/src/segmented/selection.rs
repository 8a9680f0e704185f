//! Fits each number of knots, and chooses among them.

use super::data::Series;
use super::family::Family;
use super::inference::compute_slope_change_variance;
use super::knot_tests;
use super::model::{Model, State};
use super::okls::{Calibration, ResamplingUnit, run_wald_test};
use super::options::{Options, STEPS_PER_FIT, Selection};
use super::placement::find_best_fit;
use crate::fit::{self, Fit, Test};
use crate::optimise::find_argmin;
use epiknot_numerics::linalg::dot;
use epiknot_numerics::{Error, Result};

pub fn fit(model: &Model, series: &Series, options: &Options) -> Result<Fit> {
    let (states, mut tests) = fit_candidates(model, series, options)?;
    for state in states.iter().filter(|state| !model.is_perfect(state)) {
        model.likelihood.validate_variance_ratio(model.data, &state.quality)?;
    }
    let constant = model.likelihood.compute_loglik_constant(&model.null.eta, &model.null.quality);
    let last = states.len() - 1;
    let models: Vec<fit::Model> = states
        .iter()
        .zip(compute_criteria(model, &states, constant))
        .map(|(state, [bic, bic3])| fit::Model {
            knots: model.convert_estimates(&state.curve, series).knots,
            deviance: model.compute_deviance(state),
            criteria: [bic, bic3, f64::NAN],
        })
        .collect();

    let mut eliminate = |test: &dyn Fn(usize) -> Test| {
        let retained = (1..=last).rev().find(|&index| {
            tests.push(test(index));
            tests.last().is_some_and(|test| test.p_value <= test.level)
        });
        retained.unwrap_or(0)
    };
    let selected_index = match options.selection {
        _ if last == 0 || model.is_perfect(&states[last]) => last,
        Selection::Bic => find_argmin(models.iter().map(|model| model.criteria[0])),
        Selection::Bic3 => find_argmin(models.iter().map(|model| model.criteria[1])),
        Selection::Sequential(_) => last,
        Selection::OklsWald => eliminate(&|index| run_wald_test(model, &states[index], options.alpha)),
        Selection::OklsResampled { resamples, seed } => {
            let max_knots = states[last].curve.knots.len();
            let calibrate =
                |unit| Calibration::new(model, unit, max_knots, options.min_points, resamples, seed);
            let calibrations =
                ResamplingUnit::iterate_applicable(model).map(calibrate).collect::<Result<Vec<_>>>()?;
            eliminate(&|index| {
                let tests = calibrations.iter().map(|calibration| {
                    calibration.test_step(model, &states[index - 1], &states[index], options.alpha)
                });
                tests.max_by(|a, b| a.p_value.total_cmp(&b.p_value)).expect("every model has a unit")
            })
        }
    };
    let fit = Fit {
        loglik: compute_loglik(model, &states[selected_index], constant),
        models,
        tests,
        ..model.build_fit(&states[selected_index], series)
    };
    model.control.check().map(|()| fit)
}

/// The best fit for each number of knots, up to a perfect fit or the first sequential test to fail.
pub fn fit_candidates(model: &Model, series: &Series, options: &Options) -> Result<(Vec<State>, Vec<Test>)> {
    if !options.fixed_knots.is_empty() {
        let state = model.fit_fixed_knots(&model.data.create_knots(series, &options.fixed_knots))?;
        model.control.advance(STEPS_PER_FIT)?;
        return Ok((vec![state], Vec::new()));
    }
    let (min_knots, distinct_x) = (options.min_knots, model.data.distinct_x.len());
    let feasible_knots = model
        .data
        .count_feasible_knots(options.min_points, options.get_max_knots(model.data.get_row_count()))
        .min((model.get_df(0) as usize - 1) / 2);
    if feasible_knots < min_knots {
        return Err(Error::Data(format!(
            "{} rows at {distinct_x} distinct values of x leave room for {feasible_knots} knots, but at least {min_knots} were requested. \
             Each segment needs {} of those values{}. Request fewer knots.",
            model.data.get_row_count(),
            options.min_points,
            ["", " with events", " with events, and as many with non-events"][model.data.informative.len()]
        )));
    }
    let guesses = [model.data.create_knots(series, &options.start)];
    let fit_knots = |count: usize, earlier: &State| match count {
        0 => Ok(Some(model.null.clone())),
        _ => find_best_fit(model, count, earlier, &guesses, options.min_points),
    };
    let first = fit_knots(min_knots, &model.null)?.ok_or_else(|| {
        Error::Convergence(format!(
            "No placement of {min_knots} knots has a finite maximum likelihood estimate (separation): x or a covariate would separate a segment's \
             events from its non-events. Request fewer knots."
        ))
    })?;
    if min_knots > 0
        && model.is_perfect(&first)
        && fit_knots(min_knots - 1, &model.null)?.is_some_and(|fewer| model.is_perfect(&fewer))
    {
        return Err(Error::Data(format!(
            "Fewer than {min_knots} knots fit the series exactly, so the locations of {min_knots} are not identifiable. Request fewer."
        )));
    }
    let (mut states, mut tests) = (vec![first], Vec::new());
    for count in min_knots + 1..=feasible_knots {
        model.control.advance(STEPS_PER_FIT)?;
        let earlier = &states[states.len() - 1];
        if model.is_perfect(earlier) {
            break;
        }
        if count > options.get_initial_max_knots(model.data.get_row_count()) {
            let is_sequential = matches!(options.selection, Selection::Sequential(_));
            if !is_sequential && !needs_more_knots(model, &states, options.selection) {
                return Ok((states, tests));
            }
            model.control.add_steps(STEPS_PER_FIT);
        }
        if let Selection::Sequential(kind) = options.selection {
            let knot_tests::KnotTest { statistic, p_value, .. } =
                knot_tests::test_additional_knot(model, earlier, kind)?;
            tests.push(Test {
                null_knots: count - 1,
                alternative_knots: count,
                statistic,
                p_value,
                level: options.alpha,
            });
            if p_value > options.alpha || p_value.is_nan() {
                break;
            }
        }
        let Some(state) = fit_knots(count, earlier)? else { break };
        states.push(state);
    }
    model.control.advance(STEPS_PER_FIT)?;
    Ok((states, tests))
}

/// Whether a search should go on past `states`. It should if the criterion is least at one of the last two, since
/// a peak or a step takes two knots. It also should if the last one's residuals are so serially correlated that
/// this outweighs a knot's penalty, as when only many knots together improve the fit.
fn needs_more_knots(model: &Model, states: &[State], selection: Selection) -> bool {
    let (criteria, column) =
        (compute_criteria(model, states, 0.0), usize::from(!matches!(selection, Selection::Bic)));
    if find_argmin(criteria.iter().map(|criteria| criteria[column])) + 2 >= states.len() {
        return true;
    }
    let residuals = model.compute_between_x_residuals(&states[states.len() - 1]).1;
    let correlation = dot(&residuals[1..], &residuals[..residuals.len() - 1]) / dot(&residuals, &residuals);
    let observations = residuals.len() as f64;
    correlation > 0.0 && -observations * (-correlation * correlation).ln_1p() > 3.0 * observations.ln()
}

fn compute_loglik(model: &Model, state: &State, constant: f64) -> f64 {
    if model.is_perfect(state) { f64::INFINITY } else { constant - 0.5 * state.quality.objective }
}

/// Each state's BIC and BIC3. `constant` is that of the log-likelihood.
fn compute_criteria(model: &Model, states: &[State], constant: f64) -> Vec<[f64; 2]> {
    let rows = model.data.get_row_count() as f64;
    let variances = match model.likelihood.family {
        Family::Normal => 1 + usize::from(model.data.group_count > 0),
        family => usize::from(family == Family::NegativeBinomial),
    };
    let losses: Vec<f64> = if model.is_clustered() {
        let scale = compute_design_effect(model, &states[states.len() - 1]);
        states.iter().map(|state| state.quality.objective / scale).collect()
    } else if model.likelihood.family == Family::QuasiPoisson {
        // As for a normal model, n ln(SSE), with each step judged against its own dispersion.
        let steps = states.array_windows().scan(0.0, |loss, [fewer, more]| {
            *loss -= rows * model.compute_sse_ratio(fewer, more).ln();
            Some(*loss)
        });
        std::iter::once(0.0).chain(steps).collect()
    } else {
        states.iter().map(|state| -2.0 * compute_loglik(model, state, constant)).collect()
    };
    let (capped, observations) =
        (cap_loss_reductions(model, states, &losses), model.data.distinct_x.len() as f64);
    let criteria = states.iter().zip(losses.iter().zip(capped)).map(|(state, (loss, capped))| {
        let count = state.curve.knots.len();
        let parameters = rows - model.get_df(count) + variances as f64;
        [
            loss + parameters * rows.ln(),
            capped + (parameters + model.count_estimated_knots(count) as f64) * observations.ln(),
        ]
    });
    criteria.collect()
}

/// The losses, with no step counting for more than it does among the means at each x.
fn cap_loss_reductions(model: &Model, states: &[State], losses: &[f64]) -> Vec<f64> {
    let mut capped = losses.to_vec();
    if model.has_replicates() && model.estimates_noise_scale() {
        for (index, state) in states.iter().enumerate().skip(1).filter(|(_, state)| !model.is_perfect(state))
        {
            let by_x = model.get_between_x_df(state.curve.knots.len())
                * model.compute_between_x_sse_ratio(&states[index - 1], state).ln();
            capped[index] = capped[index - 1] - by_x.min(losses[index - 1] - losses[index]);
        }
    }
    capped
}

/// What clustering does to the variance of a model's changes of slope; no less than its dispersion.
fn compute_design_effect(model: &Model, state: &State) -> f64 {
    let (count, covariance) = (state.curve.knots.len(), model.compute_covariance(state, &state.curve.knots));
    let effects = (0..count).map(|index| {
        compute_slope_change_variance(&covariance.matrix, index)
            / compute_slope_change_variance(&covariance.unscaled, index)
    });
    (effects.sum::<f64>() / count as f64).max(covariance.dispersion)
}
