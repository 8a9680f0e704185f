//! The likelihood of the selection model. Its predictors are selection, the family's, and then theta.

use std::ops::Range;

use epiknot_distributions::copulas::{Copula, Jets, Points};
use epiknot_distributions::families::{Family, Rows};
use epiknot_numerics::autodiff::{BLOCK, Dual1, Lane, Real, row_block};
use epiknot_numerics::simd::{self, vectorised};

use crate::likelihood::Likelihood;

type WideJets = [Lane; row_block::lane_count(5)];
/// The barrier is 1 at a limit of s, and 1e-7 at six tenths of it.
const BARRIER_STEEPNESS: f64 = 40.0;

#[derive(Clone, Copy)]
pub struct Selection<'a> {
    /// The binomial family of being observed.
    pub link: Family,
    pub family: Family,
    pub discrete: bool,
    pub copula: &'a Copula,
    /// The outcomes of the observed rows, which come first.
    pub y: &'a [f64],
    /// How many rows are observed. Those past `y` lack a covariate of the outcome, and inform selection alone.
    pub observed: usize,
    pub weights: Option<&'a [f64]>,
    /// The value of s in a model that has no predictor for it.
    pub fixed: Option<f64>,
    /// The s of near-perfect dependence on either side, or an infinity. The likelihood can increase monotonically
    /// towards perfect dependence, so a barrier penalty is placed there.
    pub limits: [f64; 2],
}

/// The logarithm and the log odds of a distribution function, with their derivatives.
#[inline(always)]
fn compute_log_odds(family: Family, rows: Rows, lower: &mut [Lane], odds: &mut [Lane]) {
    family.log_tails(rows, lower, odds);
    let used = row_block::lane_count(family.parameter_count());
    for (odds, lower) in odds[..used].as_flattened_mut().iter_mut().zip(lower.as_flattened()) {
        *odds = lower - *odds;
    }
}

impl Selection<'_> {
    /// The chain rule, from derivatives in a, b and s to those in the predictors.
    #[inline(always)]
    fn apply_chain_rule(&self, outer: &Jets, a: &[Lane; 3], b: &Jets, out: &mut [Lane]) {
        let shapes = self.family.parameter_count();
        let count = 1 + shapes + usize::from(self.fixed.is_none());
        // Each predictor's argument, and that argument's slope in it.
        let argument = |predictor: usize| match predictor {
            0 => (0, &a[1]),
            shape if shape <= shapes => (1, &b[shape]),
            _ => (2, &[1.0; BLOCK]),
        };
        out[0] = outer[0];
        for i in 0..count {
            let (first, slope) = argument(i);
            let outer_gradient = &outer[row_block::gradient_lane(first)];
            for (row, entry) in out[row_block::gradient_lane(i)].iter_mut().enumerate() {
                *entry = outer_gradient[row] * slope[row];
            }
            for j in 0..=i {
                let (second, other) = argument(j);
                let second_derivative = match (first, second) {
                    (0, 0) => &a[2],
                    (1, 1) => &b[row_block::hessian_lane(shapes, i - 1, j - 1)],
                    _ => &[0.0; BLOCK],
                };
                let curvature = &outer[row_block::hessian_lane(3, first, second)];
                for (row, entry) in out[row_block::hessian_lane(count, i, j)].iter_mut().enumerate() {
                    *entry = curvature[row] * slope[row] * other[row]
                        + outer_gradient[row] * second_derivative[row];
                }
            }
        }
    }

    /// ln f(y) + ln P(observed | y).
    #[inline(always)]
    fn evaluate_continuous(&self, rows: Rows, a: &[Lane; 3], s: &Lane, count: usize, out: &mut [Lane]) {
        let [mut scratch, mut b] = [[[0.0; BLOCK]; row_block::lane_count(3)]; 2];
        let shapes = self.family.parameter_count();
        compute_log_odds(self.family, rows, &mut scratch, &mut b);
        self.copula.conditional(Points::new(&a[0], &b[0], s, rows.y.len()), true, &mut scratch);
        self.apply_chain_rule(&scratch, a, &b, out);
        self.family.log_density(rows, &mut scratch);
        let mut add = |to: usize, from: usize| {
            out[to].iter_mut().zip(&scratch[from]).for_each(|(sum, term)| *sum += term);
        };
        add(0, 0);
        for i in 0..shapes {
            add(row_block::gradient_lane(i + 1), row_block::gradient_lane(i));
            (0..=i).for_each(|j| {
                add(row_block::hessian_lane(count, i + 1, j + 1), row_block::hessian_lane(shapes, i, j))
            });
        }
    }

    /// ln P(observed, y - 1 < Y <= y), as a difference on whichever side of y cancels less.
    #[inline(always)]
    fn evaluate_discrete(&self, rows: Rows, a: &[Lane; 3], s: &Lane, count: usize, out: &mut [Lane]) {
        let [mut scratch, mut b] = [[[0.0; BLOCK]; row_block::lane_count(3)]; 2];
        let mut y = [0.0; BLOCK];
        let mut corners: [[WideJets; 2]; 2] = [[[[0.0; BLOCK]; row_block::lane_count(5)]; 2]; 2];
        for (back, sides) in [1.0, 0.0].into_iter().zip(&mut corners) {
            y.iter_mut().zip(rows.y).for_each(|(end, y)| *end = y - back);
            compute_log_odds(self.family, Rows { y: &y[..rows.y.len()], ..rows }, &mut scratch, &mut b);
            let [value, derivatives @ ..] = &mut b;
            for lane in derivatives {
                lane.iter_mut()
                    .zip(&*value)
                    .for_each(|(entry, b)| *entry = f64::select(b.is_finite(), *entry, 0.0));
            }
            for (above, corner) in [false, true].into_iter().zip(sides) {
                self.copula.corner_jets(
                    Points::new(&a[0], &b[0], s, rows.y.len()),
                    [true, above],
                    &mut scratch,
                );
                self.apply_chain_rule(&scratch, a, &b, corner);
            }
        }
        let [[small, start_above], [large, end_above]] = &mut corners;
        let high: [bool; BLOCK] = std::array::from_fn(|row| start_above[0][row] < large[0][row]);
        for lane in 0..row_block::lane_count(count) {
            for (row, &high) in high.iter().enumerate() {
                large[lane][row] = if high { start_above[lane][row] } else { large[lane][row] };
                small[lane][row] = if high { end_above[lane][row] } else { small[lane][row] };
            }
        }
        subtract_log(large, small, count, out);
    }

    #[inline(always)]
    fn add_barrier(&self, s: &Lane, count: usize, out: &mut [Lane]) {
        for limit in self.limits.into_iter().filter(|limit| s.iter().any(|s| s / limit > 0.4)) {
            for (row, &s) in s.iter().enumerate() {
                let barrier = ((Dual1::variable(s, 0) * limit.recip() - 1.0) * BARRIER_STEEPNESS).exp();
                let row_barrier = barrier * (self.y.len() as f64).recip();
                out[0][row] -= row_barrier.value;
                out[row_block::gradient_lane(count - 1)][row] -= row_barrier.gradient[0];
                out[row_block::hessian_lane(count, count - 1, count - 1)][row] -= row_barrier.hessian[0];
            }
        }
    }
}

/// ln(e^large - e^small), with derivatives in `count` variables.
#[inline(always)]
fn subtract_log(large: &WideJets, small: &WideJets, count: usize, out: &mut [Lane]) {
    let mut odds = [0.0; BLOCK];
    for row in 0..BLOCK {
        odds[row] = 1.0 / simd::exp_m1(large[0][row] - small[0][row]);
        out[0][row] = large[0][row].ln_sub_exp(small[0][row]);
    }
    // A corner of negligible probability may have any derivatives.
    let difference =
        |lane: usize, row: usize| f64::select(odds[row] == 0.0, 0.0, large[lane][row] - small[lane][row]);
    for i in 0..count {
        let first = row_block::gradient_lane(i);
        for (row, entry) in out[first].iter_mut().enumerate() {
            *entry = large[first][row] + odds[row] * difference(first, row);
        }
        for j in 0..=i {
            let (second, lane) = (row_block::gradient_lane(j), row_block::hessian_lane(count, i, j));
            for (row, entry) in out[lane].iter_mut().enumerate() {
                let product = (1.0 + odds[row]) * difference(first, row) * difference(second, row);
                *entry = large[lane][row] + odds[row] * (difference(lane, row) - product);
            }
        }
    }
}

impl Likelihood for Selection<'_> {
    fn evaluate(&self, rows: Range<usize>, eta: &[Lane], out: &mut [Lane]) {
        let count = eta.len();
        let y = &self.y[rows.start.min(self.y.len())..rows.end.min(self.y.len())];
        vectorised(
            #[inline(always)]
            || {
                let (mut missing, mut a) = ([[0.0; BLOCK]; 3], [[0.0; BLOCK]; 3]);
                let selection_rows = Rows { y: &[0.0; BLOCK][..rows.len()], trials: None, eta };
                compute_log_odds(self.link, selection_rows, &mut missing, &mut a);
                if !y.is_empty() {
                    let outcome_rows = Rows { y, trials: None, eta: &eta[1..] };
                    let s = self.fixed.map_or(eta[count - 1], |s| [s; BLOCK]);
                    if self.discrete {
                        self.evaluate_discrete(outcome_rows, &a, &s, count, out);
                    } else {
                        self.evaluate_continuous(outcome_rows, &a, &s, count, out);
                    }
                    if self.fixed.is_none() {
                        self.add_barrier(&s, count, out);
                    }
                }
                let partial = y.len()..self.observed.clamp(rows.start, rows.end) - rows.start;
                for (missing, odds) in missing.iter_mut().zip(&a) {
                    partial.clone().for_each(|row| missing[row] -= odds[row]);
                }
                for (from, to) in
                    missing.iter().zip([0, row_block::gradient_lane(0), row_block::hessian_lane(count, 0, 0)])
                {
                    out[to][y.len()..].copy_from_slice(&from[y.len()..]);
                }
                if let Some(weights) = self.weights {
                    for lane in out.iter_mut() {
                        lane.iter_mut()
                            .zip(&weights[rows.clone()])
                            .for_each(|(value, weight)| *value *= weight);
                    }
                }
            },
        )
    }

    fn max_step(&self, predictor: usize) -> f64 {
        match predictor {
            0 => 4.0,
            1 => f64::INFINITY,
            shape if shape <= self.family.parameter_count() => 1.5,
            // Only Frank's predictor is theta itself, with limits in the thousands.
            _ if self.limits[1].is_finite() => (self.limits[1] / 100.0).max(1.0),
            _ => 1.0,
        }
    }
}
