//! Posterior draws of the curve, and the functions of them that are reported.

use rand_distr::{Distribution, Exp1, StandardNormal};

use super::design::Scale;
use epiknot_numerics::random::{Stream, create_stream};

/// Beyond this many knots outside the data, the sum of their effects is drawn as one normal variable.
const MAX_EXTRAPOLATED_KNOTS: usize = 32;
const BATCH_COUNT: usize = 40;
const TAIL_PROBABILITY: f64 = 0.05;

/// One draw without its knots, in the sampler's units.
pub(super) struct Curve {
    pub level: f64,
    pub slope: f64,
    pub jump: f64,
    pub error_sd: f64,
    /// The prior SD of a change of slope.
    pub change_sd: f64,
    pub rho: f64,
}

pub(super) struct Knot {
    pub draw: usize,
    pub position: f64,
    pub change: f64,
}

/// Methods take and return the series' original units. There are no draws if it has no residual degrees of freedom.
pub struct Draws {
    scale: Scale,
    seed: u64,
    pub(super) curves: Vec<Curve>,
    /// Sorted by draw.
    pub(super) knots: Vec<Knot>,
    /// The minimum tail effective sample size among the average slopes that are monitored.
    pub effective_size: f64,
}

impl Draws {
    pub(super) fn new(scale: Scale, seed: u64) -> Self {
        Self { scale, seed, curves: Vec::new(), knots: Vec::new(), effective_size: f64::NAN }
    }

    pub(super) fn reset(&mut self, draw_count: usize) {
        self.curves.clear();
        self.knots.clear();
        self.curves.reserve(draw_count);
        self.knots.reserve(4 * draw_count);
    }

    /// The average slope from `start` to `end`.
    pub(super) fn compute_slopes(&self, start: f64, end: f64) -> Vec<f64> {
        let [start, end] = [start, end].map(|x| self.scale.convert_x(x));
        let unit = self.scale.z_unit / self.scale.x_unit;
        let mut slopes: Vec<f64> = self.curves.iter().map(|curve| unit * curve.slope).collect();
        for knot in &self.knots {
            slopes[knot.draw] += unit * knot.change * ((end - knot.position) / (end - start)).clamp(0.0, 1.0);
        }
        slopes
    }

    pub(super) fn compute_jumps(&self) -> Vec<f64> {
        self.curves.iter().map(|curve| self.scale.z_unit * curve.jump).collect()
    }

    /// The curve at `x`, with any jump. Outside the data it has no further knots.
    pub(super) fn compute_levels(&self, x: f64) -> Vec<f64> {
        let Scale { z_origin, z_unit, jump_location, .. } = self.scale;
        let (position, step) = (self.scale.convert_x(x), f64::from(x > jump_location));
        let evaluate =
            |curve: &Curve| z_origin + z_unit * (curve.level + curve.slope * position + curve.jump * step);
        let mut levels: Vec<f64> = self.curves.iter().map(evaluate).collect();
        for knot in &self.knots {
            levels[knot.draw] += z_unit * knot.change * (position - knot.position).max(0.0);
        }
        levels
    }

    /// The curve at `x`. Outside the data, new knots arrive at each draw's own rate, with changes from their prior.
    pub(super) fn compute_trend(&self, x: f64) -> Vec<f64> {
        let mut levels = self.compute_levels(x);
        let position = self.scale.convert_x(x);
        let distance = (-position).max(position - self.scale.span);
        if distance > 0.0 {
            for knots in self.knots.chunk_by(|a, b| a.draw == b.draw) {
                let draw = knots[0].draw;
                // A stream for each draw makes its path the same at every x.
                let mut rng = create_stream(self.seed, &[1, draw as u64]);
                let deviation = draw_deviation(distance, self.scale.span / knots.len() as f64, &mut rng);
                levels[draw] += self.scale.z_unit * self.curves[draw].change_sd * deviation;
            }
        }
        levels
    }

    /// A new observation at `x`, which is `step_count` rows after the last.
    pub(super) fn compute_forecasts(&self, x: f64, step_count: i32) -> Vec<f64> {
        let scale = &self.scale;
        let last_levels = self.compute_levels(scale.x_origin + scale.span * scale.x_unit);
        let mut rng = create_stream(self.seed, &[2]);
        let mut values = self.compute_trend(x);
        for ((value, curve), last_level) in values.iter_mut().zip(&self.curves).zip(last_levels) {
            let last_error =
                scale.last_sqrt_weight * (scale.z_origin + scale.z_unit * scale.last_z - last_level);
            let correlation = curve.rho.powi(step_count);
            let innovation_sd = scale.z_unit * curve.error_sd * (1.0 - correlation * correlation).sqrt();
            *value +=
                (correlation * last_error + innovation_sd * draw_normal(&mut rng)) / scale.future_sqrt_weight;
        }
        values
    }

    /// For each draw that bends in the direction of `sign` between `start` and `end`, the knot farthest from its chord.
    pub(super) fn locate_knots(&self, start: f64, end: f64, sign: f64) -> Vec<f64> {
        let [start, end] = [start, end].map(|x| self.scale.convert_x(x));
        let is_inside = |knot: &&Knot| knot.position > start && knot.position < end;
        let locate = |knots: &[Knot]| {
            let (mut max_distance, mut location) = (0.0, None);
            for knot in knots.iter().filter(is_inside) {
                let distances = knots.iter().filter(is_inside).map(|other| {
                    other.change
                        * (knot.position.min(other.position) - start)
                        * (end - knot.position.max(other.position))
                });
                let distance = sign * distances.sum::<f64>();
                if distance > max_distance {
                    (max_distance, location) = (distance, Some(knot.position));
                }
            }
            location.map(|position| self.scale.x_origin + self.scale.x_unit * position)
        };
        self.knots.chunk_by(|a, b| a.draw == b.draw).filter_map(locate).collect()
    }

    /// Monitors the average slope over each third of the series.
    pub(super) fn estimate_effective_size(&self) -> f64 {
        let get_edge =
            |third: u32| self.scale.x_origin + self.scale.x_unit * self.scale.span * f64::from(third) / 3.0;
        let sizes = (0..3)
            .map(|third| estimate_tail_size(&self.compute_slopes(get_edge(third), get_edge(third + 1))));
        sizes.fold(self.curves.len() as f64, f64::min)
    }
}

fn draw_normal(rng: &mut Stream) -> f64 {
    StandardNormal.sample(rng)
}

/// The effect, at `distance`, of knots from a Poisson process with `mean_gap`, whose changes are standard normal.
fn draw_deviation(mut distance: f64, mean_gap: f64, rng: &mut Stream) -> f64 {
    let mut deviation = 0.0;
    for _ in 0..MAX_EXTRAPOLATED_KNOTS {
        distance -= mean_gap * Distribution::<f64>::sample(&Exp1, rng);
        if distance <= 0.0 {
            return deviation;
        }
        deviation += distance * draw_normal(rng);
    }
    deviation + distance * (distance / (3.0 * mean_gap)).sqrt() * draw_normal(rng)
}

/// The effective sample size of the indicators of both tails, from the variance of their batch means.
fn estimate_tail_size(values: &[f64]) -> f64 {
    let batch_size = values.len().div_ceil(BATCH_COUNT);
    let rank = (TAIL_PROBABILITY * values.len() as f64) as usize;
    let mut sorted = values.to_vec();
    let [lower, upper] =
        [rank, values.len() - 1 - rank].map(|rank| *sorted.select_nth_unstable_by(rank, f64::total_cmp).1);
    let compute_squared_error = |batch: &[f64]| {
        let below = batch.iter().filter(|&&value| value < lower).count();
        let above = batch.iter().filter(|&&value| value > upper).count();
        [below, above]
            .map(|count| (count as f64 / batch_size as f64 - TAIL_PROBABILITY).powi(2))
            .iter()
            .sum::<f64>()
    };
    let batch_count = (values.len() / batch_size) as f64;
    let variance =
        values.chunks_exact(batch_size).map(compute_squared_error).sum::<f64>() / (2.0 * (batch_count - 1.0));
    // A constant has no Monte Carlo error.
    if lower == upper {
        f64::INFINITY
    } else {
        batch_count * TAIL_PROBABILITY * (1.0 - TAIL_PROBABILITY) / variance
    }
}
