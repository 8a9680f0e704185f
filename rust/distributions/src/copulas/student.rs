//! Student's t for the copula. Its degrees of freedom are fixed in a fit, so tables replace the
//! continued fractions. They are in w = asinh(t / sqrt(df)), along which the log odds are nearly straight.

use std::sync::OnceLock;

use super::elliptical::{MAX_PANEL_WIDTH, NEGLIGIBLE_LOG_DROP, Radial};
use crate::hyperbolic::{asinh, cosh, sinh};
use crate::quintic::fit_quintic;
use epiknot_numerics::autodiff::{Dual1, Real};
use epiknot_numerics::special::{Tails, incomplete, log_cdf};

const CELL_COUNT: usize = 1024;
/// The log odds up to which the tables go.
const MAX_TABULATED_ODDS: f64 = 40.0;
/// Past this w, t squared would overflow.
const MAX_SCORE: f64 = 150.0;

/// An odd function, as a quintic on each cell that matches it and two derivatives at both ends.
struct Table {
    cells: Vec<[f64; 6]>,
    per_unit: f64,
}

impl Table {
    fn new(end: f64, function: impl Fn(f64) -> Dual1) -> Self {
        let width = end / CELL_COUNT as f64;
        let nodes: Vec<_> = (0..=CELL_COUNT)
            .map(|node| function(node as f64 * width))
            .map(|at| [at.value, at.gradient[0] * width, 0.5 * at.hessian[0] * width * width])
            .collect();
        let cells = nodes.array_windows().map(|&[start, end]| fit_quintic(start, end));
        Self { cells: cells.collect(), per_unit: 1.0 / width }
    }

    /// The function at x; past the table's end, from `exact`.
    #[inline(always)]
    fn at(&self, x: f64, exact: impl Fn(f64) -> Dual1) -> Dual1 {
        let (index, sign) = (x.abs() * self.per_unit, 1f64.copysign(x));
        let size = match self.cells.get(index as usize) {
            Some(&[a, b, c, d, e, f]) => {
                let t = index - index.floor();
                let first = b + t * (2.0 * c + t * (3.0 * d + t * (4.0 * e + t * 5.0 * f)));
                let second = 2.0 * c + t * (6.0 * d + t * (12.0 * e + t * 20.0 * f));
                Dual1 {
                    value: a + t * (b + t * (c + t * (d + t * (e + t * f)))),
                    gradient: [first * self.per_unit],
                    hessian: [second * self.per_unit * self.per_unit],
                }
            }
            None => exact(x.abs()),
        };
        Dual1 { value: sign * size.value, gradient: size.gradient, hessian: [sign * size.hessian[0]] }
    }
}

/// The log odds of the distribution function at w >= 0.
#[inline(never)]
fn log_odds(df: f64, w: f64) -> Dual1 {
    if w.is_nan() {
        return Dual1::constant(w);
    }
    if w > MAX_SCORE {
        return Dual1::variable(w - MAX_SCORE, 0) * df + log_odds(df, MAX_SCORE).value;
    }
    let t = df.sqrt() * w.sinh();
    let Tails { lower, upper } = incomplete::student(t, df);
    let density = incomplete::ln_student_density(t, df) + (df.sqrt() * w.cosh()).ln();
    let (below, above) = ((density - lower).exp(), (density - upper).exp());
    let slope = below + above;
    Dual1 { value: lower - upper, gradient: [slope], hessian: [slope * (above - below - df * w.tanh())] }
}

/// The inverse of [`log_odds`], by Newton's method.
#[inline(never)]
fn quantile(df: f64, odds: f64) -> Dual1 {
    let mut w = odds / df + (odds / df).sqrt().min(1.0);
    let mut at = log_odds(df, w);
    for _ in 0..50 {
        let residual = odds - at.value;
        w = (w + residual / at.gradient[0]).max(0.0);
        at = log_odds(df, w);
        if residual.abs() < 1e-9 * (1.0 + odds) {
            break;
        }
    }
    let slope = 1.0 / at.gradient[0];
    let inner = Dual1 { value: w, gradient: [slope], hessian: [-at.hessian[0] * slope.powi(3)] };
    Dual1::select(w < MAX_SCORE, inner, Dual1::constant(MAX_SCORE))
}

pub struct Student {
    df: f64,
    quantiles: Table,
    /// With the one more degree of freedom that a conditional distribution has.
    log_odds: Table,
    /// The inverses of those two, which only draws need.
    inverses: OnceLock<[Table; 2]>,
    distance_factors: [f64; 2],
}

impl Student {
    pub fn new(df: f64) -> Self {
        Self {
            df,
            quantiles: build_quantile_table(df),
            log_odds: build_log_odds_table(df + 1.0),
            inverses: OnceLock::new(),
            distance_factors: NEGLIGIBLE_LOG_DROP.map(|log_drop| (2.0 * log_drop / df).exp()),
        }
    }
}

fn build_quantile_table(df: f64) -> Table {
    Table::new(MAX_TABULATED_ODDS, |odds| quantile(df, odds))
}

fn build_log_odds_table(df: f64) -> Table {
    Table::new(quantile(df, MAX_TABULATED_ODDS).value, |w| log_odds(df, w))
}

impl Radial for Student {
    #[inline(always)]
    fn score(&self, odds: f64) -> Dual1 {
        self.quantiles.at(odds, |odds| quantile(self.df, odds.min(1e9)))
    }

    #[inline(always)]
    fn quantile(&self, score: f64) -> f64 {
        self.df.sqrt() * sinh(score)
    }

    #[inline(always)]
    fn conditional<T: Real>(&self, x: T, y: T, s: T) -> Tails<T> {
        let w = asinh((cosh(s) * sinh(x) - sinh(s) * sinh(y)) / cosh(y));
        log_cdf::logistic(w.through(self.log_odds.at(w.value(), |w| log_odds(self.df + 1.0, w))))
    }

    #[inline(always)]
    fn invert_conditional(&self, odds: f64, y: f64, s: f64) -> f64 {
        let df = self.df;
        let [margin, conditional] =
            self.inverses.get_or_init(|| [build_log_odds_table(df), build_quantile_table(df + 1.0)]);
        let w = conditional.at(odds, |odds| quantile(df + 1.0, odds)).value;
        margin.at(asinh((sinh(w) * cosh(y) + sinh(s) * sinh(y)) / cosh(s)), |x| log_odds(df, x)).value
    }

    #[inline(always)]
    fn ln_radial_survival<T: Real>(&self, q: T) -> T {
        (q * (1.0 / self.df)).ln_1p() * (-0.5 * self.df)
    }

    #[inline(always)]
    fn compute_max_distance(&self, nearest: f64, is_approximate: bool) -> f64 {
        (self.df + nearest) * self.distance_factors[usize::from(is_approximate)] - self.df
    }

    #[inline(always)]
    fn get_max_panel_width(&self, is_approximate: bool) -> f64 {
        // Heavy tails make the integrand wide and smooth.
        if is_approximate && self.df <= 8.0 { 4.0 } else { MAX_PANEL_WIDTH }
    }
}
