//! The Gaussian and Student t copulas, whose correlation is tanh s.

use std::f64::consts::TAU;

use super::form::{Form, Jets, Points, Proposal, Slopes};
use crate::hyperbolic::{cosh, sinh};
use epiknot_numerics::autodiff::{BLOCK, Dual1, Lane, Real};
use epiknot_numerics::simd::{self, vectorised};
use epiknot_numerics::special::Tails;
use epiknot_numerics::special::log_cdf::{self, scaled_normal_tail};

/// The positive half of the 16-point Gauss-Legendre rule.
const NODES: [f64; 8] = [
    0.09501250983763744,
    0.2816035507792589,
    0.45801677765722737,
    0.6178762444026438,
    0.755404408355003,
    0.8656312023878318,
    0.9445750230732326,
    0.9894009349916499,
];
const WEIGHTS: [f64; 8] = [
    0.18945061045506864,
    0.18260341504492364,
    0.16915651939500265,
    0.1495959888165767,
    0.12462897125553407,
    0.0951585116824926,
    0.062253523938647456,
    0.027152459411754176,
];
pub const MAX_PANEL_WIDTH: f64 = 1.5;
/// The integrand is left out once its logarithm has fallen this far: for an exact corner, and an approximate one.
pub const NEGLIGIBLE_LOG_DROP: [f64; 2] = [30.0, 15.0];

/// The margin and radial distribution of an elliptical pair (X, Y), whose squared Mahalanobis distance is q.
pub trait Radial: Send + Sync {
    /// A score that rises with the margin's quantile at the given log odds, and its derivatives in them.
    fn score(&self, odds: f64) -> Dual1;

    /// That quantile, from its score.
    fn quantile(&self, score: f64) -> f64;

    /// The tails of X given Y, from their scores.
    fn conditional<T: Real>(&self, x: T, y: T, s: T) -> Tails<T>;

    /// The log odds of X's margin, where its tails given Y's score have the log odds `odds`.
    fn invert_conditional(&self, odds: f64, y: f64, s: f64) -> f64;

    /// The log probability of a squared distance above q.
    fn ln_radial_survival<T: Real>(&self, q: T) -> T;

    /// The q at which that has fallen by [`NEGLIGIBLE`] more than at `nearest`.
    fn compute_max_distance(&self, nearest: f64, is_approximate: bool) -> f64;

    fn get_max_panel_width(&self, _is_approximate: bool) -> f64 {
        MAX_PANEL_WIDTH
    }
}

pub struct Elliptical<R>(pub R);

impl<R: Radial> Form for Elliptical<R> {
    fn conditional(&self, at: Points, above: bool, out: &mut Jets) {
        at.fill(
            above,
            out,
            #[inline(always)]
            |a, b, s| {
                self.0.conditional(a.through(self.0.score(a.value)), b.through(self.0.score(b.value)), s)
            },
        )
    }

    fn proposal_kind(&self) -> Proposal {
        Proposal::ConditionalQuantile
    }

    fn compute_proposal(&self, at: Points, _above: bool) -> Lane {
        vectorised(
            #[inline(always)]
            move || {
                let (mut scores, mut out) = ([0.0; BLOCK], [0.0; BLOCK]);
                for row in at.rows() {
                    scores[row] = self.0.score(at.get(0, row)).value;
                }
                for row in at.rows() {
                    out[row] = self.0.invert_conditional(at.get(1, row), scores[row], at.get(2, row));
                }
                out
            },
        )
    }

    fn corner(&self, at: Points, above: [bool; 2], out: &mut Slopes) {
        let [first, second] = above.map(|above| if above { -1.0 } else { 1.0 });
        let at = at.with_signs([first, second, first * second]);
        vectorised(
            #[inline(always)]
            || {
                let (mut x, mut y, mut windows) = ([0.0; BLOCK], [[0.0; BLOCK]; 3], [[0.0; BLOCK]; 7]);
                for row in at.rows() {
                    x[row] = self.0.score(at.get(0, row)).value;
                    self.0.score(at.get(1, row)).store(&mut y, row);
                }
                for row in at.rows() {
                    let path = Path::new(self.0.quantile(x[row]), self.0.quantile(y[0][row]));
                    for (lane, value) in
                        windows.iter_mut().zip(self.find_window(path, at.get(2, row), at.is_approximate))
                    {
                        lane[row] = value;
                    }
                }
                out[0] = self.integrate_corners(at, &windows);
                for row in at.rows() {
                    let (a, b) = (at.get(0, row), at.get(1, row));
                    // ln(u + v - 1): the corner's probability at a correlation of -1.
                    let overlap =
                        log_cdf::logistic(a).lower + log_cdf::logistic(b).lower + (-a - b).ln_1m_exp();
                    let floor = if a + b > 0.0 { overlap } else { f64::NEG_INFINITY };
                    out[0][row] = (windows[6][row] + simd::ln(out[0][row] / TAU)).ln_add_exp(floor);
                }
                for row in if at.is_differentiated_in_s() { at.rows() } else { 0..0 } {
                    let s = Dual1::variable(at.get(2, row), 0);
                    let path =
                        Path { level: windows[0][row], rising: windows[1][row], falling: windows[2][row] };
                    let rate =
                        self.0.ln_radial_survival(path.distance((s * 2.0).exp())) - (cosh(s) * TAU).ln();
                    attach_slope(at.dual(2, row), out[0][row], rate).store(out, row);
                }
                for row in if at.is_differentiated_in_s() { 0..0 } else { at.rows() } {
                    let (x, s) = (Dual1::constant(x[row]), Dual1::constant(at.get(2, row)));
                    let v = log_cdf::logistic(Dual1::variable(at.get(1, row), 0));
                    let rate = self.0.conditional(x, Dual1::load(&y, row), s).lower + v.lower + v.upper;
                    attach_slope(at.dual(1, row), out[0][row], rate).store(out, row);
                }
            },
        )
    }
}

/// A corner's logarithm as a function of `variable`, given the logarithm of the corner's slope.
#[inline(always)]
fn attach_slope(variable: Dual1, value: f64, rate: Dual1) -> Dual1 {
    let slope = simd::exp(rate.value - value);
    variable.chain(value, slope, slope * (rate.gradient[0] - slope))
}

/// A point's squared distance as s changes: `level + rising e^2s + falling e^-2s`.
#[derive(Clone, Copy)]
struct Path {
    level: f64,
    rising: f64,
    falling: f64,
}

impl Path {
    #[inline(always)]
    fn new(x: f64, y: f64) -> Self {
        let (rising, falling) = (0.25 * (x - y).powi(2) + 1e-100, 0.25 * (x + y).powi(2) + 1e-100);
        Self { level: 0.5 * (x * x + y * y), rising, falling }
    }

    #[inline(always)]
    fn distance<T: Real>(self, growth: T) -> T {
        growth * self.rising + growth.recip() * self.falling + self.level
    }
}

impl<R: Radial> Elliptical<R> {
    /// Where the integrand of [`Self::integrate_corners`] counts, for s up to `end`: the path, the start, half a
    /// panel's width, the number of panels, and the largest log probability of a greater distance.
    #[inline(always)]
    fn find_window(&self, path: Path, end: f64, is_approximate: bool) -> [f64; 7] {
        let last = simd::exp(2.0 * end);
        let nearest = path.distance((path.falling / path.rising).sqrt().min(last));
        let slack = self.0.compute_max_distance(nearest, is_approximate) - path.level;
        let root = 0.5 * slack * (1.0 + (1.0 - 4.0 * (path.rising / slack) * (path.falling / slack)).sqrt());
        let to = (0.5 * simd::ln(root / path.rising)).min(end);
        let from = (0.5 * simd::ln(path.falling / root)).max(to.min(0.0) - NEGLIGIBLE_LOG_DROP[0]);
        let panels = ((to - from) / self.0.get_max_panel_width(is_approximate)).ceil().clamp(2.0, 50.0);
        let half = 0.5 * (to - from) / panels;
        [path.level, path.rising, path.falling, from, half, panels, self.0.ln_radial_survival(nearest)]
    }

    /// Each corner's gain since s = -inf, times 2 pi and over e^peak.
    ///
    /// Its slope in s is P(distance > q) / (2 pi cosh s) (Plackett 1954; Genz 2004). That is positive,
    /// so even a tiny corner keeps its digits.
    #[inline(always)]
    fn integrate_corners(&self, at: Points, windows: &[Lane; 7]) -> Lane {
        let [.., from, half, panels, _] = windows;
        let finite = at.rows().filter(|&row| at.get(1, row).is_finite());
        let mut queue = finite.flat_map(|row| (0..panels[row] as usize).map(move |panel| (row, panel)));
        let (mut totals, mut rows, mut batch) = ([0.0; BLOCK], [0; BLOCK], [[0.0; BLOCK]; 7]);
        // Rows differ in their numbers of panels, so the vectors run across a batch of panels.
        loop {
            let mut count = 0;
            for (row, panel) in queue.by_ref().take(BLOCK) {
                batch.iter_mut().zip(windows).for_each(|(to, lane)| to[count] = lane[row]);
                (rows[count], batch[3][count]) = (row, from[row] + half[row] * (2 * panel + 1) as f64);
                count += 1;
            }
            let ([level, rising, falling, middle, half, _, peak], mut sums) = (&batch, [0.0; BLOCK]);
            let (mut centre, mut inverse) = ([0.0; BLOCK], [0.0; BLOCK]);
            for at in 0..count.min(BLOCK) {
                (centre[at], inverse[at]) = (simd::exp(middle[at]), simd::exp(-middle[at]));
            }
            for (node, weight) in NODES.into_iter().zip(WEIGHTS) {
                for at in 0..count.min(BLOCK) {
                    let path = Path { level: level[at], rising: rising[at], falling: falling[at] };
                    let out = simd::exp(half[at] * node);
                    let back = 1.0 / out;
                    let (first, below) =
                        self.evaluate_integrand(path, centre[at] * out, inverse[at] * back, peak[at]);
                    let (second, under) =
                        self.evaluate_integrand(path, centre[at] * back, inverse[at] * out, peak[at]);
                    sums[at] += 2.0 * weight * half[at] * (first * under + second * below) / (below * under);
                }
            }
            (0..count).for_each(|at| totals[rows[at]] += sums[at]);
            if count < BLOCK {
                return totals;
            }
        }
    }

    /// Half the integrand as a fraction, given e^s and e^-s.
    #[inline(always)]
    fn evaluate_integrand(&self, path: Path, power: f64, inverse: f64, peak: f64) -> (f64, f64) {
        let q = path.level + path.rising * power * power + path.falling * inverse * inverse;
        (simd::exp(self.0.ln_radial_survival(q) - peak), power + inverse)
    }
}

pub struct Gaussian;

/// The normal quantile at the given log odds, with its derivatives in them.
#[inline(always)]
pub fn normal_quantile(odds: f64) -> Dual1 {
    const DENSITY_AT_ZERO: f64 = 0.398_942_280_401_432_7;
    // Abramowitz and Stegun's 26.2.23, then two steps of Halley's method on the log tail.
    let depth = odds.abs().softplus();
    let root = (2.0 * depth).sqrt();
    let mut z = root
        - simd::polynomial(root, &[0.010328, 0.802853, 2.515517])
            / simd::polynomial(root, &[0.001308, 0.189269, 1.432788, 1.0]);
    let mut hazard = 0.0;
    for _ in 0..2 {
        let scaled = scaled_normal_tail(z);
        hazard = DENSITY_AT_ZERO / scaled;
        let step = (depth + simd::ln(scaled) - 0.5 * z * z) / hazard;
        let step = step / (1.0 + 0.5 * step * (hazard - z));
        (z, hazard) = (z + step, hazard * (1.0 + step * (hazard - z)));
    }
    let tail = simd::exp(-depth);
    let (slope, sign) = ((1.0 - tail) / hazard, 1f64.copysign(odds));
    Dual1 { value: sign * z, gradient: [slope], hessian: [sign * slope * (2.0 * tail - 1.0 + z * slope)] }
}

impl Radial for Gaussian {
    #[inline(always)]
    fn score(&self, odds: f64) -> Dual1 {
        normal_quantile(odds)
    }

    #[inline(always)]
    fn quantile(&self, score: f64) -> f64 {
        score
    }

    #[inline(always)]
    fn conditional<T: Real>(&self, x: T, y: T, s: T) -> Tails<T> {
        log_cdf::normal(x * cosh(s) - y * sinh(s))
    }

    #[inline(always)]
    fn invert_conditional(&self, odds: f64, y: f64, s: f64) -> f64 {
        let Tails { lower, upper } = log_cdf::normal((normal_quantile(odds).value + y * sinh(s)) / cosh(s));
        lower - upper
    }

    #[inline(always)]
    fn ln_radial_survival<T: Real>(&self, q: T) -> T {
        q * -0.5
    }

    #[inline(always)]
    fn compute_max_distance(&self, nearest: f64, is_approximate: bool) -> f64 {
        nearest + 2.0 * NEGLIGIBLE_LOG_DROP[usize::from(is_approximate)]
    }
}
