//! Resampled intervals, from the least squares problem that the fit's last step solved.

use rand::RngExt;
use rand_distr::StandardNormal;

use super::binned_resampling::{Draws, bin_data};
use super::data::{Data, Series};
use super::family::Family;
use super::model::{Model, State};
use super::placement::find_resample_knots;
use super::solver::Solver;
use super::variance_components::{ExcessVariance, SharedVariance, compute_cluster_correction};
use super::working::{Curve, WorkingProblem};
use crate::censored_count::inflate_residuals;
use crate::resampling::{ErrorDistribution, ResamplingPlan, collect_quantities, resample};
use epiknot_numerics::Result;
use epiknot_numerics::linalg::dot;
use epiknot_numerics::random::Stream;

/// Longer series draw their errors' sums, and not each error.
const MAX_RESAMPLED_ROWS: usize = 500;

/// Empirical-quantile intervals of the [`collect_quantities`].
pub fn compute_empirical_intervals(
    model: &Model,
    state: &State,
    series: &Series,
    range: [f64; 2],
    plan: &ResamplingPlan,
) -> Result<Vec<[f64; 3]>> {
    let report = |curve: &Curve| {
        let fit = model.convert_estimates(curve, series);
        collect_quantities(series.x[0], &fit.lines, &fit.knots, &fit.covariate_coefficients, range)
    };
    let draws: Vec<Vec<f64>> = resample_curves(model, state, plan)?.iter().map(report).collect();
    Ok(plan.summarise_draws(&draws, Some(&report(&state.curve))))
}

/// The curve that is fitted to each simulated data set. Only the locations of its knots are valid, not their cuts.
pub fn resample_curves(model: &Model, state: &State, plan: &ResamplingPlan) -> Result<Vec<Curve>> {
    let excess = model.estimate_excess_variance(state);
    let refit = |working: &WorkingProblem, around: &Curve, min_distinct_x: usize, rng: &mut Stream| {
        let knots = match model.fixed_knots {
            [] => find_resample_knots(working, around, min_distinct_x, model.control)?,
            _ => around.knots.clone(),
        };
        let solution = Solver::new(working).solve_curve(&knots);
        let mut curve = solution.unwrap_or_else(|| around.clone());
        if excess.slope > 0.0 {
            add_random_slope(&mut curve, around, working.data, &excess, rng);
        }
        Ok(curve)
    };
    let count = state.curve.knots.len();
    let dispersion = if model.estimates_dispersion() {
        model.compute_pearson_sse(state) / model.get_df(count)
    } else {
        1.0
    };
    if model.data.get_row_count() <= MAX_RESAMPLED_ROWS {
        return resample_rows(model, state, dispersion.sqrt(), &excess.shared, plan, |working, rng| {
            refit(working, &state.curve, state.min_distinct_x, rng)
        });
    }
    let (data, curve) = bin_data(model.data, &state.curve);
    let shortest = (0..=count).map(|index| data.get_segment(&curve.knots, index).0.len()).min().unwrap_or(0);
    let min_distinct_x =
        (state.min_distinct_x * data.distinct_x.len() / model.data.distinct_x.len()).max(2).min(shortest);
    let draws = Draws::new(model, state, &data, &curve, dispersion);
    resample(
        plan.resamples,
        plan.seed,
        model.control,
        || draws.exact.clone(),
        |working, rng| {
            draws.draw(working, excess.shared.draw(rng).sqrt(), rng);
            refit(working, &curve, min_distinct_x, rng)
        },
    )
}

/// Adds the error that the groups' own slopes give a common slope, conditional on the error in the level of
/// `curve`, which is a resample of `fitted`.
fn add_random_slope(
    curve: &mut Curve,
    fitted: &Curve,
    data: &Data,
    excess: &ExcessVariance,
    rng: &mut Stream,
) {
    let row_counts: Vec<f64> =
        (0..data.distinct_x.len()).map(|x_index| data.get_rows(x_index..x_index + 1).len() as f64).collect();
    let compute_level = |curve: &Curve| {
        dot(&curve.evaluate_trend(data, |distinct_x| distinct_x), &row_counts) / data.get_row_count() as f64
    };
    let correlation = (excess.with_level / (excess.level * excess.slope).sqrt()).clamp(-1.0, 1.0);
    let level_error = (compute_level(curve) - compute_level(fitted)) / excess.level.sqrt();
    let own_error = (1.0 - correlation * correlation).sqrt() * rng.sample::<f64, _>(StandardNormal);
    let (slope_error, mean_x) =
        (excess.slope.sqrt() * (correlation * level_error + own_error), data.compute_mean_x());
    for (index, [value, slope]) in curve.lines.iter_mut().enumerate() {
        *value += slope_error * (data.get_segment(&curve.knots, index).1 - mean_x);
        *slope += slope_error;
    }
}

/// Draws an error with SD `error_sd` for each row, and one with the `shared` variance for each distinct x.
fn resample_rows(
    model: &Model,
    state: &State,
    error_sd: f64,
    shared: &SharedVariance,
    plan: &ResamplingPlan,
    refit: impl Fn(&WorkingProblem, &mut Stream) -> Result<Curve> + Sync + Send,
) -> Result<Vec<Curve>> {
    let (data, count, ratio) = (model.data, state.curve.knots.len(), model.get_variance_ratio(state));
    let (weights, residuals) = model.likelihood.linearise(&state.eta, state.quality.nuisance);
    let sqrt_weights: Vec<f64> = weights.iter().map(|weight| weight.sqrt()).collect();
    let pearson: Vec<f64> =
        residuals.iter().zip(&sqrt_weights).map(|(residual, sqrt_weight)| residual * sqrt_weight).collect();
    let missing_sse = model.likelihood.compute_missing_sse(&state.eta, state.quality.nuisance);
    let errors = ErrorDistribution::new(&inflate_residuals(&pearson, missing_sse), model.get_df(count));
    let (cluster_correction, x_weights) =
        (compute_cluster_correction(data.group_count).sqrt(), data.sum_by_x(|row| weights[row]));
    let scales_residuals = data.group_count == 0
        && (model.estimates_dispersion() || model.likelihood.family == Family::NegativeBinomial);
    let order = data.sort_within_x(&residuals);
    let draw = |draws: &mut Vec<f64>, rng: &mut Stream| {
        let by_group: Vec<f64> = (0..data.group_count).map(|_| rng.sample(StandardNormal)).collect();
        if scales_residuals {
            errors.fill(draws, rng);
        } else {
            draws.fill_with(|| error_sd * rng.sample::<f64, _>(StandardNormal));
        }
        let mut response = state.eta.clone();
        for (&row, draw) in order.iter().zip(&*draws) {
            let shared = data.groups.get(row).map_or(0.0, |&group| by_group[group as usize]);
            response[row] += if model.is_clustered() {
                cluster_correction * shared * residuals[row]
            } else {
                draw / sqrt_weights[row] + error_sd * ratio.sqrt() * shared
            };
        }
        let shared_sd = shared.draw(rng).sqrt();
        for (x_index, weight) in x_weights.iter().enumerate().filter(|_| shared_sd > 0.0) {
            let shared = shared_sd / weight.sqrt() * rng.sample::<f64, _>(StandardNormal);
            response[data.get_rows(x_index..x_index + 1)].iter_mut().for_each(|value| *value += shared);
        }
        refit(&WorkingProblem::new(data, &weights, &response, ratio, None, model.control), rng)
    };
    resample(plan.resamples, plan.seed, model.control, || vec![0.0; order.len()], draw)
}
