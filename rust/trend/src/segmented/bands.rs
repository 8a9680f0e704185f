//! Confidence bands and prediction intervals, from the resampled curves.

use rand::RngExt;
use rand_distr::{Binomial, Exp1, Poisson, StandardNormal};
use rayon::prelude::*;

use super::data::Series;
use super::family::Family;
use super::intervals::resample_curves;
use super::model::{Model, State};
use super::variance_components::draw_variance_factor;
use super::working::Curve;
use crate::resampling::{ResamplingPlan, compute_quantile_interval};
use epiknot_numerics::Result;
use epiknot_numerics::linalg::dot;
use epiknot_numerics::random::{Stream, create_stream};

/// Within the data, margins are interpolated between the knots and at most this many of the distinct x values.
const MAX_NODES: usize = 256;
/// The largest count that the samplers are given. Its relative noise is negligible.
const MAX_COUNT: f64 = 1e15;

/// Where margins are requested, in the series' original units.
#[derive(Clone, Copy)]
pub struct BandPoints<'a> {
    pub x: &'a [f64],
    /// The covariates at which the trend is evaluated.
    pub covariates: &'a [f64],
    /// Whether the margins are those of a new observation past the data, and not of the trend.
    pub is_forecast: bool,
}

/// The distances from the fitted line down to the lower limit and up to the upper one, on the link scale.
pub fn compute_margins(
    model: &Model,
    state: &State,
    series: &Series,
    points: BandPoints,
    plan: &ResamplingPlan,
) -> Result<Vec<[f64; 2]>> {
    let (data, curves) = (model.data, resample_curves(model, state, plan)?);
    let covariates: Vec<f64> = (data.covariates.iter().zip(points.covariates))
        .map(|(covariate, value)| (value - covariate.centre) / covariate.unit)
        .collect();
    let effects: Vec<f64> = curves.iter().map(|curve| dot(&curve.coefficients, &covariates)).collect();
    let fitted_effect = dot(&state.curve.coefficients, &covariates);
    let future = points.is_forecast.then(|| FutureModel::new(model, state, series));
    let evaluate_margins = |x: f64| {
        model.control.check()?;
        let estimate = state.curve.evaluate_at(x) + fitted_effect;
        let mut errors: Vec<f64> = curves
            .iter()
            .zip(&effects)
            .map(|(curve, effect)| curve.evaluate_at(x) + effect - estimate)
            .collect();
        if let Some(future) = &future {
            // A stream that no resample uses, and the same at every x.
            let mut rng = create_stream(plan.seed, &[u64::MAX]);
            errors
                .iter_mut()
                .zip(&curves)
                .for_each(|(error, curve)| *error += future.draw(curve, x, &mut rng));
        }
        let [lower, upper, _] =
            compute_quantile_interval(errors, plan.level, future.is_none().then_some(0.0));
        Ok([-lower, upper].map(|margin| margin.max(0.0) * model.likelihood.unit))
    };
    let scale = |x: f64| (x - series.x[0]) / data.span;
    let is_interpolated = |x: f64| future.is_none() && (0.0..=1.0).contains(&x);

    let mut nodes: Vec<f64> = Vec::new();
    if future.is_none() {
        nodes.extend(data.distinct_x.iter().step_by(data.distinct_x.len().div_ceil(MAX_NODES)));
        nodes.extend(state.curve.knots.iter().map(|knot| knot.location).chain([1.0]));
    }
    nodes.extend(points.x.iter().map(|&x| scale(x)).filter(|&x| !is_interpolated(x) && !x.is_nan()));
    nodes.sort_unstable_by(f64::total_cmp);
    nodes.dedup();
    let margins =
        nodes.par_iter().with_min_len(64).map(|&x| evaluate_margins(x)).collect::<Result<Vec<_>>>()?;
    let interpolate = |x: f64| {
        let right = nodes.partition_point(|&node| node < x);
        if x.is_nan() || nodes[right] == x {
            return if x.is_nan() { [f64::NAN; 2] } else { margins[right] };
        }
        let fraction = (x - nodes[right - 1]) / (nodes[right] - nodes[right - 1]);
        [0, 1].map(|side| (1.0 - fraction) * margins[right - 1][side] + fraction * margins[right][side])
    };
    Ok(points.x.iter().map(|&x| interpolate(scale(x))).collect())
}

/// What separates a new observation from the extended line: future knots, and noise. The observation is the mean
/// of rows like those at the last x.
struct FutureModel<'a> {
    model: &'a Model<'a>,
    /// The working weight of the rows at the last x, and the fitted curve there.
    last_weight: f64,
    last_value: f64,
    /// The variance of such a mean at unit weight, and its degrees of freedom if it is estimated.
    variance: f64,
    df: Option<f64>,
    /// A binomial's trials at the last x, and the fitted log odds of an event among them.
    trials: f64,
    log_odds: f64,
}

impl<'a> FutureModel<'a> {
    fn new(model: &'a Model<'a>, state: &State, series: &Series) -> Self {
        let (data, count) = (model.data, state.curve.knots.len());
        let (weights, residuals) = model.likelihood.linearise(&state.eta, state.quality.nuisance);
        let last_rows = data.get_rows(data.distinct_x.len() - 1..data.distinct_x.len());
        let sum_last = |value: &dyn Fn(usize) -> f64| last_rows.clone().map(value).sum::<f64>();
        let frequencies = &model.likelihood.weights;
        let trials = sum_last(&|row| frequencies[row] * series.exposure.map_or(1.0, |trials| trials[row]));
        let events = sum_last(&|row| frequencies[row] * series.y[row] - weights[row] * residuals[row]);
        let (sse, df) = match model.get_between_x_df(count) {
            df if model.has_replicates() && df.round() >= 1.0 => (model.compute_between_x_sse(state), df),
            _ => (model.compute_pearson_sse(state), model.get_df(count)),
        };
        let df = model.estimates_noise_scale().then_some(df);
        Self {
            model,
            last_weight: sum_last(&|row| weights[row]),
            last_value: state.curve.evaluate_at(1.0),
            variance: df.map_or(1.0, |df| sse / df),
            df,
            trials,
            log_odds: (events / (trials - events)).ln(),
        }
    }

    /// A new observation at `x` minus the value of the resampled `curve` there, on the link scale.
    fn draw(&self, curve: &Curve, x: f64, rng: &mut Stream) -> f64 {
        let drift = self.draw_future_knots(curve, x, rng);
        let change =
            curve.evaluate_at(x) + drift - self.last_value + self.model.straight.lines[0][1] * (x - 1.0);
        drift + self.draw_noise(change, rng)
    }

    /// Knots go on arriving at their past rate, as a Poisson process. Each changes the slope by as much as a past
    /// one did, in either direction.
    fn draw_future_knots(&self, curve: &Curve, x: f64, rng: &mut Stream) -> f64 {
        let rate = self.model.count_estimated_knots(curve.knots.len());
        let (mut location, mut drift) = (1.0, 0.0);
        while rate > 0 && location < x {
            location += rng.sample::<f64, _>(Exp1) / rate as f64;
            let index = rng.random_range(0..rate);
            let slope_change = curve.lines[index + 1][1] - curve.lines[index][1];
            drift += if rng.random() { slope_change } else { -slope_change } * (x - location).max(0.0);
        }
        drift
    }

    /// The noise of an observation whose linear predictor is `change` above that at the last x. Counts are drawn
    /// as counts, scaled to their variance, so the result is infinite if there are no events.
    fn draw_noise(&self, change: f64, rng: &mut Stream) -> f64 {
        let variance = self.variance * self.df.map_or(1.0, |df| draw_variance_factor(df, rng));
        match self.model.likelihood.family {
            Family::Normal => (variance / self.last_weight).sqrt() * rng.sample::<f64, _>(StandardNormal),
            Family::Binomial => {
                let (trials, log_odds) =
                    ((self.trials / variance).round().clamp(1.0, MAX_COUNT), self.log_odds + change);
                let events = Binomial::new(trials as u64, 1.0 / (1.0 + (-log_odds).exp()))
                    .map_or(f64::NAN, |distribution| rng.sample(distribution) as f64);
                (events / (trials - events)).ln() - log_odds
            }
            _ => {
                // A rise in the mean is not taken to add precision, since the noise may be relative to the mean.
                let mean = (self.last_weight * change.min(0.0).exp() / variance).min(MAX_COUNT);
                Poisson::new(mean)
                    .map_or(f64::NEG_INFINITY, |distribution| (rng.sample(distribution) / mean).ln())
            }
        }
    }
}
