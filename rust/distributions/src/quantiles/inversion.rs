//! Quantiles one at a time, by Halley's method or from an interpolation table.

use std::sync::LazyLock;

use super::base::{Base, Evaluation, Shape, compute_softplus, log_complement};
use super::density::LogDensity;
use crate::hyperbolic::asinh;
use crate::quintic::fit_quintic;
use epiknot_numerics::autodiff::Real;
use epiknot_numerics::simd::{self, vectorised};
use epiknot_numerics::special::gamma::LN_SQRT_2PI;

/// A table covers the log odds whose absolute value is below this.
pub const TABLE_LIMIT: f64 = 40.0;
const CELLS_PER_UNIT: f64 = 16.0;
const CELL_COUNT: usize = (2.0 * TABLE_LIMIT * CELLS_PER_UNIT) as usize;
const MAX_ITERATIONS: usize = 200;

pub static NORMAL_TABLE: LazyLock<QuantileTable> = LazyLock::new(|| QuantileTable::new(&Shape::NORMAL));

/// A quintic for each cell, which is accurate to about 1e-11 in the log odds.
pub struct QuantileTable {
    cells: Box<[[f64; 6]; CELL_COUNT]>,
}

impl QuantileTable {
    pub fn new(shape: &Shape) -> Self {
        let mut z = estimate_quantile(shape, -TABLE_LIMIT);
        let nodes: Vec<_> = (0..=CELL_COUNT)
            .map(|node| {
                let quantile = refine_quantile(shape, node as f64 / CELLS_PER_UNIT - TABLE_LIMIT, z);
                let point = shape.evaluate(quantile);
                let (below, above) = compute_hazards(&point);
                let first = 1.0 / (CELLS_PER_UNIT * (below + above));
                let second = -0.5 * (point.density.slope - below + above) * first * first;
                z = quantile + (first + second);
                [quantile, first, second]
            })
            .collect();
        let cells: Vec<_> = nodes.array_windows().map(|&[start, end]| fit_quintic(start, end)).collect();
        Self { cells: cells.try_into().expect("one cell between each pair of nodes") }
    }

    /// The quantile at log odds inside [`TABLE_LIMIT`].
    #[inline(always)]
    pub(super) fn interpolate(&self, log_odds: f64) -> f64 {
        let position = ((log_odds + TABLE_LIMIT) * CELLS_PER_UNIT).max(0.0).min(CELL_COUNT as f64);
        // SAFETY: `position` is between 0 and `CELL_COUNT`, also when `log_odds` is NaN.
        let index = unsafe { position.to_int_unchecked::<i32>() }.min(CELL_COUNT as i32 - 1);
        let (t, [a, b, c, d, e, f]) = (position - f64::from(index), self.cells[index as usize]);
        simd::polynomial(t, &[f, e, d, c, b, a])
    }
}

/// The quantile at finite log odds.
#[inline(never)]
pub fn compute_quantile(shape: &Shape, log_odds: f64) -> f64 {
    match shape.base {
        Base::Extreme if log_odds < -37.0 => log_odds,
        Base::Extreme => compute_softplus(log_odds).ln(),
        Base::Logistic | Base::Burr if log_odds < -600.0 => log_odds - shape.a.ln(),
        Base::Logistic | Base::Burr => {
            let softplus = compute_softplus(log_odds) / shape.a;
            softplus + log_complement(-softplus)
        }
        _ => refine_quantile(shape, log_odds, estimate_quantile(shape, log_odds)),
    }
}

#[inline(never)]
fn estimate_quantile(shape: &Shape, log_odds: f64) -> f64 {
    vectorised(
        #[inline(always)]
        || transform_normal_quantile(shape, log_odds, estimate_normal_quantile(log_odds)),
    )
}

#[inline(always)]
pub(super) fn estimate_normal_quantile(log_odds: f64) -> f64 {
    if log_odds.abs() < TABLE_LIMIT {
        return NORMAL_TABLE.interpolate(log_odds);
    }
    let t = 2.0 * (log_odds.abs() - LN_SQRT_2PI);
    (t - t.ln() * (1.0 - 1.0 / t) - 2.0 / t).sqrt().copysign(log_odds)
}

/// An initial value from the normal quantile q. In a loop, the base distribution should be a constant.
#[inline(always)]
pub(super) fn transform_normal_quantile(shape: &Shape, log_odds: f64, q: f64) -> f64 {
    let Shape { base, a, b, log_constant } = *shape;
    match base {
        Base::Gamma => {
            // Wilson and Hilferty's cube root, or the power law of the lower tail.
            let sd = 1.0 / (3.0 * a.sqrt());
            let cube_root = 1.0 + sd * (q - sd);
            let central = 3.0 * simd::ln(cube_root.max(0.0));
            let lower_tail = (simd::ln(a) - (-log_odds).softplus() - log_constant) / a - 1.0;
            if cube_root > 0.5 { central } else { central.max(lower_tail) }
        }
        Base::InverseGaussian => {
            2.0 * asinh((0.5 * a.sqrt() * (q - (0.5 * a.sqrt()).min(1.0))).clamp(-1e150, 1e150))
        }
        Base::Student => {
            let t = q * q * (a + 0.5) / (2.0 * a * a);
            (t + simd::ln_1p((-simd::exp_m1(-2.0 * t)).sqrt())).copysign(log_odds)
        }
        Base::Beta => {
            let sd = ((a + b) / (a * b)).sqrt();
            let skew = (a - b) / (a + b) * sd;
            let correction = skew * (q * q + 2.0) * (1.0 / 6.0);
            (q + if skew.abs() * (1.0 + q.abs()) < 3.0 { correction } else { 0.0 }) * sd
        }
        _ => q,
    }
}

/// The density over each tail. Their sum is the derivative of the log odds.
fn compute_hazards(point: &Evaluation) -> (f64, f64) {
    ((point.density.value - point.log_below).exp(), (point.density.value - point.log_above).exp())
}

/// The quantile's Taylor series to the fifth power of w, the remaining probability over the density.
#[inline(always)]
fn sum_quantile_series(density: &LogDensity, w: f64) -> f64 {
    let (p, q, r) = (-density.slope * w, density.curvature * w * w, density.third * w * w * w);
    let fifth = density.fourth * w * w * w * w + 7.0 * q * q + p * (11.0 * r + p * (46.0 * q + 24.0 * p * p));
    let higher = 20.0 * (q + 2.0 * p * p) + 5.0 * (r + p * (7.0 * q + 6.0 * p * p)) + fifth;
    w * (1.0 + 0.5 * p + higher * (1.0 / 120.0))
}

/// Halley's step for a `residual` in the log odds, or the series' step and `true` if that is the last.
#[inline(always)]
pub(super) fn compute_step(density: &LogDensity, residual: f64, (below, above): (f64, f64)) -> (f64, bool) {
    let (rate, correction) = (below + above, 0.5 * (density.slope - below + above) * residual);
    // The series leaves an error in the log odds of about residual^6 / 6.
    let is_final = residual.abs() < 0.025 * if rate > 1.0 { 1.0 } else { rate };
    let odds_excess = residual
        * (1.0
            + residual * (0.5 + residual * (1.0 / 6.0 + residual * (1.0 / 24.0 + residual * (1.0 / 120.0)))));
    let halley = rate + if correction.abs() < 0.5 * rate { correction } else { 0.0 };
    let (numerator, denominator) =
        if is_final { (odds_excess, rate + above * odds_excess) } else { (residual, halley) };
    let w = numerator / denominator;
    (if is_final { sum_quantile_series(density, w) } else { w }, is_final)
}

/// The longest step that is taken from z.
#[inline(always)]
pub(super) fn compute_max_step(z: f64) -> f64 {
    4.0 * (1.0 + z.abs())
}

/// Halley's method from z, safeguarded by bisection.
fn refine_quantile(shape: &Shape, log_odds: f64, mut z: f64) -> f64 {
    let (mut low, mut high) = (f64::NEG_INFINITY, f64::INFINITY);
    for _ in 0..MAX_ITERATIONS {
        let point = shape.evaluate(z);
        let residual = log_odds - (point.log_below - point.log_above);
        let (step, is_final) = compute_step(&point.density, residual, compute_hazards(&point));
        let trial = z + step;
        if is_final || trial == z {
            return trial;
        }
        if residual > 0.0 {
            low = z;
        } else {
            high = z;
        }
        z = if low < trial && trial < high && step.abs() < compute_max_step(z) {
            trial
        } else if (high - low).is_infinite() {
            z + compute_max_step(z).copysign(residual)
        } else {
            0.5 * (low + high)
        };
    }
    z
}
