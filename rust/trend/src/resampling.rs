//! Resampling shared by permutation tests and bootstrap intervals.

use rand::RngExt;
use rand_distr::{ChiSquared, Distribution};
use rayon::prelude::*;

use crate::probability::{compute_normal_quantile, shift_normal_probability};
use epiknot_numerics::random::{Stream, create_stream};
use epiknot_numerics::{Control, Result};

const CHUNK: usize = 32;

/// `count` outcomes of `draw` in parallel, each from its own stream. `start` makes its workspace.
pub fn resample<W, T: Send>(
    count: usize,
    seed: u64,
    control: &Control,
    start: impl Fn() -> W + Sync + Send,
    draw: impl Fn(&mut W, &mut Stream) -> Result<T> + Sync + Send,
) -> Result<Vec<T>> {
    let chunks =
        (0..count.div_ceil(CHUNK)).into_par_iter().with_max_len(4).map_init(start, |workspace, chunk| {
            let mut outcomes = Vec::with_capacity(CHUNK);
            for number in chunk * CHUNK..count.min((chunk + 1) * CHUNK) {
                control.check()?;
                outcomes.push(draw(workspace, &mut create_stream(seed, &[number as u64]))?);
            }
            control.advance(outcomes.len())?;
            Ok(outcomes)
        });
    Ok(chunks.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
}

/// The p-value of a Monte Carlo test, from whether each resample was as extreme as the data.
pub fn compute_p_value(as_extreme: &[bool]) -> f64 {
    (1 + as_extreme.iter().filter(|&&extreme| extreme).count()) as f64 / (1 + as_extreme.len()) as f64
}

/// Errors drawn from the residuals' empirical distribution, interpolated and extended at both ends
/// (Kim et al. 2017). Residuals are smaller than errors, and their size is itself uncertain, so each
/// set is scaled to a variance drawn as SSE / chi-squared(df).
pub struct ErrorDistribution {
    /// The intervals between adjacent points are equally likely. The mean is 0, the variance the SSE.
    points: Vec<f64>,
    scale: ChiSquared<f64>,
}

impl ErrorDistribution {
    pub fn new(residuals: &[f64], df: f64) -> Self {
        let count = residuals.len();
        let mut points = residuals.to_vec();
        points.sort_unstable_by(f64::total_cmp);
        let tail_width = (3.0 + (count as f64).ln()).ln() * (points[3 * count / 4] - points[count / 4]);
        points.insert(0, points[0] - tail_width);
        points.push(points[count] + tail_width);
        let average = |of: fn(f64, f64) -> f64| {
            points.array_windows().map(|&[low, high]| of(low, high)).sum::<f64>() / (count + 1) as f64
        };
        let mean = average(f64::midpoint);
        let variance = average(|low, high| (low * low + low * high + high * high) / 3.0) - mean * mean;
        let sse: f64 = residuals.iter().map(|residual| residual * residual).sum();
        let factor = if variance > 0.0 { (sse / variance).sqrt() } else { 0.0 };
        points.iter_mut().for_each(|point| *point = (*point - mean) * factor);
        Self { points, scale: ChiSquared::new(df.max(1.0)).expect("positive degrees of freedom") }
    }

    pub fn fill(&self, errors: &mut [f64], rng: &mut Stream) {
        let (scale, interval_count) = (self.scale.sample(rng).sqrt().recip(), self.points.len() - 1);
        for error in errors {
            let position = rng.random::<f64>() * interval_count as f64;
            let interval = (position as usize).min(interval_count - 1);
            let (low, high) = (self.points[interval], self.points[interval + 1]);
            *error = scale * (low + (position - interval as f64) * (high - low));
        }
    }
}

/// How intervals are resampled.
pub struct ResamplingPlan {
    pub resamples: usize,
    pub level: f64,
    pub seed: u64,
}

impl ResamplingPlan {
    /// The lower limit, upper limit and two-sided p-value of each quantity that `draw` gives.
    pub fn compute_intervals<W>(
        &self,
        control: &Control,
        start: impl Fn() -> W + Sync + Send,
        draw: impl Fn(&mut W, &mut Stream) -> Result<Vec<f64>> + Sync + Send,
    ) -> Result<Vec<[f64; 3]>> {
        Ok(self.summarise_draws(&resample(self.resamples, self.seed, control, start, draw)?, None))
    }

    /// The same for given `draws`. With the `estimates`, each interval also spans the bias-corrected one.
    pub fn summarise_draws(&self, draws: &[Vec<f64>], estimates: Option<&[f64]>) -> Vec<[f64; 3]> {
        let interval = |quantity: usize| {
            let values = draws.iter().map(|draw| draw[quantity]).collect();
            compute_quantile_interval(values, self.level, estimates.map(|estimates| estimates[quantity]))
        };
        (0..draws.first().map_or(0, Vec::len)).map(interval).collect()
    }
}

/// A search for knots overstates their changes of slope, and resampling the fit overstates them again. So the
/// limit on the side opposite to the draws' bias is extended by Efron's bias correction.
pub(crate) fn compute_quantile_interval(mut values: Vec<f64>, level: f64, estimate: Option<f64>) -> [f64; 3] {
    let count = values.len();
    let proportion = |predicate: &dyn Fn(f64) -> bool| {
        (1 + values.iter().filter(|&&value| predicate(value)).count()) as f64 / (1 + count) as f64
    };
    let bias = estimate.map_or(0.0, |estimate| {
        let below =
            0.5 * (1.0 + proportion(&|value| value < estimate) - proportion(&|value| value > estimate));
        2.0 * compute_normal_quantile(below)
    });
    let (down, up) = (-bias.min(0.0), bias.max(0.0));
    let p_value = 2.0
        * shift_normal_probability(proportion(&|value| value <= 0.0), down)
            .min(shift_normal_probability(proportion(&|value| value >= 0.0), up));
    let tail_rank = |shift: f64| {
        (((count + 1) as f64 * shift_normal_probability(0.5 * (1.0 - level), -shift) + 1e-9) as usize)
            .saturating_sub(1)
    };
    let mut order_statistic = |rank| *values.select_nth_unstable_by(rank, f64::total_cmp).1;
    [order_statistic(tail_rank(down)), order_statistic(count - 1 - tail_rank(up)), p_value.min(1.0)]
}

/// What a resample records: the intercept, the slopes, their changes, the knots, the covariate coefficients, and the
/// average slope over `range`. The first of `lines` starts at `start`.
pub fn collect_quantities(
    start: f64,
    lines: &[[f64; 2]],
    knots: &[f64],
    covariate_coefficients: &[f64],
    range: [f64; 2],
) -> Vec<f64> {
    let edge = |index: usize| knots.get(index).map_or(range[1], |knot| knot.clamp(range[0], range[1]));
    let width = |index: usize| edge(index) - index.checked_sub(1).map_or(range[0], edge);
    let rise: f64 = lines.iter().enumerate().map(|(index, line)| line[1] * width(index)).sum();
    let mut values = Vec::with_capacity(3 * lines.len() + covariate_coefficients.len());
    values.push(lines[0][0] - lines[0][1] * start);
    values.extend(lines.iter().map(|line| line[1]));
    values.extend(lines.array_windows().map(|[before, after]| after[1] - before[1]));
    values.extend(knots.iter().chain(covariate_coefficients));
    values.push(rise / (range[1] - range[0]));
    values
}
