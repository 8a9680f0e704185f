//! The outcome of a missing row: P(V <= v | missing) = C(u, v) / u, inverted between two bounds.
//!
//! Draws first use rejection sampling. Proposing again after a rejection, or inverting instead, keeps them exact.

use epiknot_distributions::copulas::{Copula, Points, Proposal};
use epiknot_numerics::autodiff::{BLOCK, Lane, Real};
use epiknot_numerics::simd::{self, vectorised};
use epiknot_numerics::{Control, Result, random};
use rand::RngExt;
use rayon::prelude::*;

const BLOCKS_IN_TASK: usize = 16;
/// Rejection sampling continues while at least one proposal in this many is accepted.
const MAX_PROPOSALS_PER_ACCEPTANCE: usize = 4;
/// Log odds past which plain probabilities would underflow.
const MAX_LOG_ODDS: f64 = 500.0;
/// After this many steps, every second one bisects, so that Halley's method can neither cycle nor stall.
const UNGUARDED_STEPS: usize = 16;
/// Enough for 60 bisections, which shrink any bracket to rounding error.
const MAX_STEPS: usize = UNGUARDED_STEPS + 2 * 60;
/// The error after a step is under the cube of the residual before it.
const RESIDUAL_TOLERANCE: f64 = 2e-3;

/// For each row: a, s, the bounds of b, which may be infinite, and a probability.
#[derive(Clone, Copy)]
pub struct MissingRows<'a> {
    pub a: &'a [f64],
    pub s: &'a [f64],
    pub lower: &'a [f64],
    pub upper: &'a [f64],
    pub p: &'a [f64],
    /// With a seed, the result is a draw, and no longer always the quantile of `p`.
    pub seed: Option<u64>,
}

/// For each row's quantile, the fraction of the marginal probability between the bounds that lies below it.
pub fn compute_quantile_fractions(copula: &Copula, rows: MissingRows, control: &Control) -> Result<Vec<f64>> {
    let mut fractions = vec![0.0; rows.p.len()];
    fractions.par_chunks_mut(BLOCK).enumerate().with_min_len(BLOCKS_IN_TASK).try_for_each(
        |(block, out)| {
            let count = out.len();
            let lane = |all: &[f64]| {
                let mut lane = [0.0; BLOCK];
                lane[..count].copy_from_slice(&all[block * BLOCK..][..count]);
                lane
            };
            let mut lanes = [rows.a, rows.s, rows.lower, rows.upper, rows.p].map(lane);
            vectorised(
                #[inline(always)]
                || {
                    let (mut pending_rows, mut results): ([usize; BLOCK], _) =
                        (std::array::from_fn(|row| row), [0.0; BLOCK]);
                    let mut stream = rows.seed.map(|seed| random::create_stream(seed, &[block as u64]));
                    let mut pending_count = count;
                    while let Some(stream) = stream.as_mut().filter(|_| pending_count > 0) {
                        draw_proposals(copula, &lanes, stream, &mut results[..pending_count]);
                        let proposal_count = std::mem::take(&mut pending_count);
                        for index in 0..proposal_count {
                            out[pending_rows[index]] = results[index];
                            lanes.iter_mut().for_each(|lane| lane[pending_count] = lane[index]);
                            pending_rows[pending_count] = pending_rows[index];
                            pending_count += usize::from(results[index].is_nan());
                        }
                        if (proposal_count - pending_count) * MAX_PROPOSALS_PER_ACCEPTANCE < proposal_count {
                            break;
                        }
                    }
                    if pending_count > 0 {
                        let [a, s, lower, upper, p] = &lanes;
                        invert_cdf(
                            copula,
                            a,
                            s,
                            [lower, upper],
                            p,
                            rows.seed.is_some(),
                            &mut results[..pending_count],
                        );
                        (0..pending_count).for_each(|index| out[pending_rows[index]] = results[index]);
                    }
                },
            );
            control.check()
        },
    )?;
    Ok(fractions)
}

/// One proposal for each row, and NaN where it is rejected.
#[inline(always)]
fn draw_proposals(
    copula: &Copula,
    [a, s, lower, upper, _]: &[Lane; 5],
    stream: &mut impl RngExt,
    out: &mut [f64],
) {
    let count = out.len().min(BLOCK);
    let [mut u, mut uniform] = [[0.0; BLOCK]; 2];
    for value in u[..count].iter_mut().chain(&mut uniform[..count]) {
        *value = stream.random::<f64>().max(f64::EPSILON / 4.0);
    }
    if copula.proposal_kind() == Proposal::AcceptanceProbability {
        // A value from the margin between the bounds is accepted with its probability of being missing.
        let mut b = [0.0; BLOCK];
        for row in 0..count {
            let (start, end, fraction) = (simd::exp(lower[row]), simd::exp(-upper[row]), uniform[row]);
            let (below, above) = (start * (1.0 + end), end * (1.0 + start));
            let inside = 1.0 - start * end;
            b[row] = simd::ln((below + fraction * inside) / (above + (1.0 - fraction) * inside));
        }
        let log_acceptance = copula.compute_proposal(Points::new(a, &b, s, count));
        for row in 0..count {
            let is_accepted = (simd::ln(u[row]) < log_acceptance[row])
                & (lower[row] < MAX_LOG_ODDS)
                & (upper[row] > -MAX_LOG_ODDS);
            out[row] = if is_accepted { uniform[row] } else { f64::NAN };
        }
        return;
    }
    // U is drawn given that the row is missing, and V given U is accepted if it lies between the bounds.
    for row in 0..count {
        u[row] = simd::ln(u[row] / (1.0 - u[row] + simd::exp(-a[row])));
        uniform[row] = simd::ln(uniform[row] / (1.0 - uniform[row]));
    }
    let b = copula.compute_proposal(Points::new(&u, &uniform, s, count));
    for row in 0..count {
        let inside = (lower[row] < b[row]) & (b[row] < upper[row]);
        out[row] = if inside { compute_fraction_below(b[row], lower[row], upper[row]) } else { f64::NAN };
    }
}

/// The fraction of the probability between two log odds that lies below a third.
#[inline(always)]
fn compute_fraction_below(b: f64, start: f64, end: f64) -> f64 {
    let ratio = simd::exp((-end).softplus() - (-b).softplus());
    (ratio * simd::exp_m1(start - b) / simd::exp_m1(start - end)).clamp(1e-300, 1.0 - f64::EPSILON)
}

#[inline(always)]
fn invert_cdf(
    copula: &Copula,
    a: &Lane,
    s: &Lane,
    bounds: [&Lane; 2],
    p: &Lane,
    is_approximate: bool,
    out: &mut [f64],
) {
    let count = out.len().min(BLOCK);
    let [lower, upper] = bounds;
    let corner = |b: &Lane, above: bool| {
        let mut out = [[0.0; BLOCK]; 3];
        copula.corner(Points::new(a, b, s, count).approximate_if(is_approximate), [false, above], &mut out);
        out[0]
    };
    let (start_above, end_below, end_above) =
        (corner(lower, true), corner(upper, false), corner(upper, true));
    let mut start_below = [0.0; BLOCK];
    if upper[..count].iter().all(|&b| b == f64::INFINITY) {
        // The cancellation in this difference is negligible relative to u.
        for row in 0..count {
            start_below[row] = end_below[row] + (start_above[row] - end_below[row]).min(0.0).ln_1m_exp();
        }
    } else {
        start_below = corner(lower, false);
    }
    let odds_ratio = compute_median_odds_ratio(copula, s);

    // Each row is solved in its smaller corner: the one above is the one below with b negated.
    let (mut roots, mut high) = (RootFinder::new(a, s, count), [false; BLOCK]);
    for row in 0..count {
        let p = p[row];
        let below = end_below[row] + simd::ln(p + (1.0 - p) * simd::exp(start_below[row] - end_below[row]));
        let above = start_above[row] + simd::ln(1.0 - p + p * simd::exp(end_above[row] - start_above[row]));
        high[row] = above < below;
        (roots.target[row], roots.b[row]) = if high[row] { (above, below) } else { (below, above) };
    }
    for row in 0..count {
        let (target, other) = (roots.target[row], roots.b[row]);
        let (min_b, max_b, ratio) = match high[row] {
            true => (-upper[row], -lower[row], 1.0 / odds_ratio),
            false => (lower[row], upper[row], odds_ratio),
        };
        // Frechet's bounds bracket the root, and Plackett's copula gives the first guess.
        let (mass, other_mass, outside) =
            (simd::exp(target), simd::exp(other), 1.0 / (1.0 + simd::exp(a[row])));
        let split = outside / (mass + ratio * other_mass);
        let guess = target - other + simd::ln((1.0 + split) / (1.0 + ratio * split));
        roots.low[row] = min_b.max(target - simd::ln(other_mass + outside));
        roots.high[row] = max_b.min(simd::ln(mass + outside) - other);
        roots.b[row] = guess.max(roots.low[row]).min(roots.high[row]);
    }
    let mut b = [f64::NAN; BLOCK];
    for side in [false, true] {
        let mut subset = roots.clone();
        subset.retain(|row| high[row] == side && roots.target[row].is_finite());
        subset.solve(copula, side, is_approximate, &mut b);
    }
    for row in 0..count {
        let fraction = compute_fraction_below(b[row].max(lower[row]).min(upper[row]), lower[row], upper[row]);
        // Between bounds this close the copula is flat, and differences of its values are noise.
        let resolved = b[row].is_finite() & (upper[row] - lower[row] > 1e-7) & !fraction.is_nan();
        out[row] = if resolved { fraction } else { p[row] };
    }
}

/// The odds ratio of the copula's four quarters, at the first row's s.
fn compute_median_odds_ratio(copula: &Copula, s: &Lane) -> f64 {
    let mut out = [[0.0; BLOCK]; 3];
    copula.corner(Points::new(&[0.0; BLOCK], &[0.0; BLOCK], s, 1), [false, false], &mut out);
    let quarter = out[0][0].exp();
    (quarter / (0.5 - quarter)).powi(2).clamp(1e-8, 1e8)
}

/// The unfinished rows of a block, packed at the front, each seeking ln C(a, b) = goal.
#[derive(Clone)]
struct RootFinder {
    count: usize,
    rows: [usize; BLOCK],
    a: Lane,
    s: Lane,
    target: Lane,
    b: Lane,
    low: Lane,
    high: Lane,
}

impl RootFinder {
    fn new(a: &Lane, s: &Lane, count: usize) -> Self {
        let [target, b, low, high] = [[0.0; BLOCK]; 4];
        Self { count, rows: std::array::from_fn(|row| row), a: *a, s: *s, target, b, low, high }
    }

    #[inline(always)]
    fn retain(&mut self, predicate: impl Fn(usize) -> bool) {
        let mut retained_count = 0;
        for index in 0..self.count.min(BLOCK) {
            self.rows[retained_count] = self.rows[index];
            for lane in
                [&mut self.a, &mut self.s, &mut self.target, &mut self.b, &mut self.low, &mut self.high]
            {
                lane[retained_count] = lane[index];
            }
            retained_count += usize::from(predicate(index));
        }
        self.count = retained_count;
    }

    /// Halley's method on all the rows in step, with bisection for any that leaves its bracket.
    #[inline(always)]
    fn solve(&mut self, copula: &Copula, negated: bool, is_approximate: bool, roots: &mut Lane) {
        let sign = if negated { -1.0 } else { 1.0 };
        let mut corner = [[0.0; BLOCK]; 3];
        for step in 0..MAX_STEPS {
            let may_take_trial = step < UNGUARDED_STEPS || step % 2 == 0;
            if self.count == 0 {
                return;
            }
            let at = Points::new(&self.a, &self.b, &self.s, self.count).with_signs([1.0, sign, 1.0]);
            copula.corner(
                at.differentiated_in_b().approximate_if(is_approximate),
                [false, negated],
                &mut corner,
            );
            let mut done = [false; BLOCK];
            for (index, done) in done.iter_mut().enumerate().take(self.count) {
                let (b, residual, slope) =
                    (self.b[index], self.target[index] - corner[0][index], corner[1][index]);
                let relative_curvature = residual * corner[2][index] / (slope * slope);
                let trial = b + residual / slope / (1.0 + 0.5 * relative_curvature.clamp(-1.0, 1e300));
                let (low, high) = if residual > 0.0 { (b, self.high[index]) } else { (self.low[index], b) };
                let is_converged =
                    (residual.abs() < RESIDUAL_TOLERANCE) & (relative_curvature.abs() < RESIDUAL_TOLERANCE);
                *done = is_converged | (high - low < 1e-13 * (1.0 + b.abs()));
                let inside = may_take_trial & (low <= trial) & (trial <= high);
                self.b[index] = if inside | is_converged { trial } else { 0.5 * (low + high) };
                (self.low[index], self.high[index]) = (low, high);
            }
            (0..self.count).for_each(|index| roots[self.rows[index]] = sign * self.b[index]);
            self.retain(|index| !done[index]);
        }
    }
}
