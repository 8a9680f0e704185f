//! The copulas that have closed forms (Joe 2014, chapter 4), rearranged so that nothing cancels.
//!
//! In the comments u' = 1 - u, x = -ln u, y = -ln v, and h = P(U <= u | V = v).

use std::f64::consts::LN_2;

use super::form::{Form, Jets, Points, Proposal, Slopes};
use crate::hyperbolic::{asinh, sinh};
use epiknot_numerics::autodiff::{Dual1, Lane, Real};
use epiknot_numerics::simd::{self, vectorised};
use epiknot_numerics::special::Tails;
use epiknot_numerics::special::log_cdf::{extreme, logistic};

/// The defaults suit a copula that reflecting V turns into itself with s negated.
pub trait Formulas: Send + Sync {
    /// ln h and ln(1 - h).
    fn conditional<T: Real>(a: T, b: T, s: T) -> Tails<T>;

    /// ln P(U <= u, V <= v).
    fn both_below<T: Real>(a: T, b: T, s: T) -> T;

    /// ln P(U <= u, V > v).
    #[inline(always)]
    fn below_above<T: Real>(a: T, b: T, s: T) -> T {
        Self::both_below(a, -b, -s)
    }

    /// ln P(U > u, V > v).
    #[inline(always)]
    fn both_above<T: Real>(a: T, b: T, s: T) -> T {
        Self::both_below(-a, -b, s)
    }
}

pub struct ClosedForm<F>(pub F);

impl<F: Formulas> Form for ClosedForm<F> {
    fn conditional(&self, at: Points, above: bool, out: &mut Jets) {
        at.fill(
            above,
            out,
            #[inline(always)]
            |a, b, s| F::conditional(a, b, s),
        )
    }

    fn proposal_kind(&self) -> Proposal {
        Proposal::AcceptanceProbability
    }

    fn compute_proposal(&self, at: Points, above: bool) -> Lane {
        at.map(
            #[inline(always)]
            move |a, b, s| F::conditional(a, b, s).mirrored_if(above).lower,
        )
    }

    fn corner(&self, at: Points, above: [bool; 2], out: &mut Slopes) {
        let at = if above == [true, false] { at.swapped() } else { at };
        macro_rules! fill {
            ($formula:ident) => {
                vectorised(
                    #[inline(always)]
                    || {
                        for row in at.rows() {
                            F::$formula(at.dual(0, row), at.dual(1, row), at.dual(2, row)).store(out, row);
                        }
                    },
                )
            };
        }
        match above {
            [false, false] => fill!(both_below),
            [true, true] => fill!(both_above),
            _ => fill!(below_above),
        }
    }
}

/// A probability and its complement, from the log odds.
#[inline(always)]
fn split_odds<T: Real>(odds: T) -> (T, T) {
    let small = simd::exp(-odds.value().abs());
    let large = 1.0 / (1.0 + small);
    let (p, q) = if odds.value() > 0.0 { (large, small * large) } else { (small * large, large) };
    (odds.chain(p, p * q, p * q * (q - p)), odds.chain(q, -p * q, p * q * (p - q)))
}

/// ln(exp(e^t) - 1).
#[inline(always)]
fn ln_expm1_exp<T: Real>(t: T) -> T {
    let Tails { lower, upper } = extreme(Dual1::variable(t.value(), 0));
    t.through(lower - upper)
}

/// ln((e^t - 1) / t).
#[inline(always)]
fn ln_exp_relative<T: Real>(t: T) -> T {
    let (x, positive) = (Dual1::variable(t.value(), 0), t.value() > 0.0);
    let falling = Dual1::select(positive, -x, x).exp_relative().ln();
    t.through(Dual1::select(positive, falling + x, falling))
}

/// ln(-ln(1 - (1 - p)(1 - q))), where p = exp(-e^first) and q = exp(-e^second).
#[inline(always)]
fn ln_overlap<T: Real>(first: T, second: T) -> T {
    let (p, q) = (extreme(first), extreme(second));
    (p.lower + q.lower - p.upper.ln_add_exp(q.upper + p.lower)).ln_softplus()
}

/// ln(u'v' + C - uv), given ln ln(C / uv).
#[inline(always)]
fn above_by_excess<T: Real>(a: T, b: T, ln_excess: T) -> T {
    let (u, v) = (logistic(a), logistic(b));
    (u.upper + v.upper).ln_add_exp(u.lower + v.lower + ln_expm1_exp(ln_excess))
}

/// ln(p + q - (p^theta + q^theta)^(1 / theta)) for theta = 1 + e^s, from ln p and ln q.
#[inline(always)]
fn ln_deficit<T: Real>(ln_p: T, ln_q: T, s: T) -> T {
    let (odds, theta) = (ln_p - ln_q, s.exp() + 1.0);
    let Tails { lower, upper } = logistic(odds);
    let ln_deficit_terms = (lower + extreme(s + (-odds).ln_softplus()).lower)
        .ln_add_exp(upper + extreme(s + odds.ln_softplus()).lower);
    let ln_retained = (theta * lower).ln_add_exp(theta * upper);
    ln_p.ln_add_exp(ln_q) + extreme((ln_deficit_terms - ln_retained).ln_softplus() - s.softplus()).lower
}

/// Both corners with U <= u, from `Self::ln_neg_log_ratio` = ln(-ln(C / u)).
macro_rules! corners_from_log_ratio {
    () => {
        #[inline(always)]
        fn both_below<T: Real>(a: T, b: T, s: T) -> T {
            logistic(a).lower + extreme(Self::ln_neg_log_ratio(a, b, s)).upper
        }

        #[inline(always)]
        fn below_above<T: Real>(a: T, b: T, s: T) -> T {
            logistic(a).lower + extreme(Self::ln_neg_log_ratio(a, b, s)).lower
        }
    };
}

/// theta = e^s.
pub struct Clayton;

impl Clayton {
    /// ln ln(1 + u^theta (v^-theta - 1)).
    #[inline(always)]
    fn ln_log_sum<T: Real>(a: T, b: T, s: T) -> T {
        (ln_expm1_exp(s + (-b).ln_softplus()) - s.exp() * (-a).softplus()).ln_softplus()
    }

    #[inline(always)]
    fn ln_neg_log_ratio<T: Real>(a: T, b: T, s: T) -> T {
        Self::ln_log_sum(a, b, s) - s
    }
}

impl Formulas for Clayton {
    corners_from_log_ratio!();

    #[inline(always)]
    fn conditional<T: Real>(a: T, b: T, s: T) -> Tails<T> {
        extreme(Self::ln_log_sum(b, a, s) + (-s).softplus()).mirrored()
    }

    #[inline(always)]
    fn both_above<T: Real>(a: T, b: T, s: T) -> T {
        above_by_excess(a, b, ln_overlap(s + (-a).ln_softplus(), s + (-b).ln_softplus()) - s)
    }
}

/// theta = 1 + e^s.
pub struct Gumbel;

impl Gumbel {
    /// ln ln(1 + (y / x)^theta).
    #[inline(always)]
    fn ln_log_sum<T: Real>(a: T, b: T, s: T) -> T {
        ((s.exp() + 1.0) * ((-b).ln_softplus() - (-a).ln_softplus())).ln_softplus()
    }

    #[inline(always)]
    fn ln_neg_log_ratio<T: Real>(a: T, b: T, s: T) -> T {
        (-a).ln_softplus() + ln_expm1_exp(Self::ln_log_sum(a, b, s) - s.softplus())
    }
}

impl Formulas for Gumbel {
    corners_from_log_ratio!();

    #[inline(always)]
    fn conditional<T: Real>(a: T, b: T, s: T) -> Tails<T> {
        extreme(Self::ln_neg_log_ratio(b, a, s).ln_add_exp(Self::ln_log_sum(b, a, s) - (-s).softplus()))
            .mirrored()
    }

    #[inline(always)]
    fn both_above<T: Real>(a: T, b: T, s: T) -> T {
        above_by_excess(a, b, ln_deficit((-a).ln_softplus(), (-b).ln_softplus(), s))
    }
}

/// theta = e^s.
pub struct Galambos;

impl Galambos {
    /// ln (y / x)^theta.
    #[inline(always)]
    fn ln_ratio<T: Real>(a: T, b: T, s: T) -> T {
        s.exp() * ((-b).ln_softplus() - (-a).ln_softplus())
    }

    #[inline(always)]
    fn ln_neg_log_ratio<T: Real>(a: T, b: T, s: T) -> T {
        (-b).ln_softplus() + extreme(Self::ln_ratio(a, b, s).ln_softplus() - s).lower
    }
}

impl Formulas for Galambos {
    corners_from_log_ratio!();

    /// h = (C / v) (1 - (1 + (y / x)^theta)^(-1 - 1 / theta)).
    #[inline(always)]
    fn conditional<T: Real>(a: T, b: T, s: T) -> Tails<T> {
        let odds = ln_expm1_exp((-s).softplus() + Self::ln_ratio(a, b, s).ln_softplus());
        extreme(Self::ln_neg_log_ratio(b, a, s).ln_add_exp((-odds).ln_softplus())).mirrored()
    }

    #[inline(always)]
    fn both_above<T: Real>(a: T, b: T, s: T) -> T {
        above_by_excess(a, b, (-b).ln_softplus() - Self::ln_ratio(a, b, s).softplus() * (-s).exp())
    }
}

/// theta = 1 + e^s.
pub struct Joe;

impl Joe {
    /// ln(-ln u'^theta).
    #[inline(always)]
    fn ln_cumulative_hazard<T: Real>(a: T, s: T) -> T {
        s.softplus() + a.ln_softplus()
    }

    /// ln ln(1 + v'^theta (u'^-theta - 1)).
    #[inline(always)]
    fn ln_log_sum<T: Real>(a: T, b: T, s: T) -> T {
        (ln_expm1_exp(Self::ln_cumulative_hazard(a, s)) - (s.exp() + 1.0) * b.softplus()).ln_softplus()
    }
}

impl Formulas for Joe {
    /// h = (1 - u'^theta) (1 + u'^theta (v'^-theta - 1))^(1 / theta - 1).
    #[inline(always)]
    fn conditional<T: Real>(a: T, b: T, s: T) -> Tails<T> {
        let first = (-ln_expm1_exp(Self::ln_cumulative_hazard(a, s))).ln_softplus();
        extreme(first.ln_add_exp(Self::ln_log_sum(b, a, s) - (-s).softplus())).mirrored()
    }

    #[inline(always)]
    fn both_below<T: Real>(a: T, b: T, s: T) -> T {
        extreme(ln_overlap(Self::ln_cumulative_hazard(a, s), Self::ln_cumulative_hazard(b, s)) - s.softplus())
            .lower
    }

    #[inline(always)]
    fn below_above<T: Real>(a: T, b: T, s: T) -> T {
        logistic(a).upper + ln_expm1_exp(Self::ln_log_sum(a, b, s) - s.softplus())
    }

    #[inline(always)]
    fn both_above<T: Real>(a: T, b: T, s: T) -> T {
        let (ln_u, ln_v, theta) = (-a.softplus(), -b.softplus(), s.exp() + 1.0);
        let ln_sum = (theta * ln_u).ln_add_exp(theta * ln_v);
        let ln_fraction = -(-theta * ln_u).ln_add_exp(-theta * ln_v);
        let ln_correction =
            extreme((ln_fraction - ln_fraction.ln_1m_exp()).ln_softplus() - s.softplus()).lower;
        ln_deficit(ln_u, ln_v, s).ln_add_exp(ln_sum / theta + ln_correction)
    }
}

/// theta = s.
pub struct Frank;

impl Formulas for Frank {
    #[inline(always)]
    fn conditional<T: Real>(a: T, b: T, s: T) -> Tails<T> {
        let ((u, not_u), (v, _)) = (split_odds(a), split_odds(b));
        logistic(a + s * (u - v) + ln_exp_relative(-s * u) - ln_exp_relative(-s * not_u))
    }

    /// C = w g / (e^g - 1), where e^g = 1 - theta w is written as a sum.
    #[inline(always)]
    fn both_below<T: Real>(a: T, b: T, s: T) -> T {
        let ((u, _), (v, not_v), ln_v) = (split_odds(a), split_odds(b), logistic(b));
        let (below, total) = (ln_v.lower + ln_exp_relative(-s * v), ln_exp_relative(-s));
        let g = (below - s * u).ln_add_exp(ln_v.upper + ln_exp_relative(-s * not_v) - s * v) - total;
        logistic(a).lower + ln_exp_relative(-s * u) + below - total - ln_exp_relative(g)
    }
}

/// theta = e^s.
pub struct Plackett;

impl Formulas for Plackett {
    #[inline(always)]
    fn conditional<T: Real>(a: T, b: T, s: T) -> Tails<T> {
        // Further out the squares overflow, and the log odds of h just follow a.
        let near = T::select(a.value().abs() > 200.0, T::constant(200f64.copysign(a.value())), a);
        let (v, not_v) = split_odds(b);
        logistic(asinh(not_v * sinh((near + s) * 0.5) + v * sinh((near - s) * 0.5)) * 2.0 + (a - near))
    }

    #[inline(always)]
    fn both_below<T: Real>(a: T, b: T, s: T) -> T {
        let ((u, not_u), (v, not_v), theta) = (split_odds(a), split_odds(b), s.exp());
        let remainder = not_u * not_v - u * v;
        let (sum, difference) = (remainder + theta * (u + v), remainder + theta * (v * not_u - u * not_v));
        let root = (difference.square() + theta * u * not_u * 4.0).sqrt();
        let direct = s + logistic(a).lower + logistic(b).lower - (sum + root).ln() + LN_2;
        T::select(sum.value() > 0.0, direct, ((sum - root) / s.exp_m1()).ln() - LN_2)
    }
}

/// The Farlie-Gumbel-Morgenstern copula; theta = tanh s, which is `plus - minus`.
pub struct Morgenstern;

impl Formulas for Morgenstern {
    #[inline(always)]
    fn conditional<T: Real>(a: T, b: T, s: T) -> Tails<T> {
        let ((u, not_u), (v, not_v), (plus, minus)) = (split_odds(a), split_odds(b), split_odds(s * 2.0));
        let (raised, lowered) = ((plus * not_v + minus * v) * 2.0, (plus * v + minus * not_v) * 2.0);
        logistic(a + ((u + raised * not_u) / (not_u + lowered * u)).ln())
    }

    #[inline(always)]
    fn both_below<T: Real>(a: T, b: T, s: T) -> T {
        logistic(a).lower + logistic(b).lower + tilt_factor(a, b, s).ln()
    }
}

/// 1 + u'v' tanh s.
#[inline(always)]
fn tilt_factor<T: Real>(a: T, b: T, s: T) -> T {
    let ((u, not_u), (v, not_v), (plus, _)) = (split_odds(a), split_odds(b), split_odds(s * 2.0));
    u + not_u * (v + plus * not_v * 2.0)
}

/// theta = tanh s.
pub struct AliMikhailHaq;

impl Formulas for AliMikhailHaq {
    #[inline(always)]
    fn conditional<T: Real>(a: T, b: T, s: T) -> Tails<T> {
        let ((u, not_u), (v, not_v), (plus, minus)) = (split_odds(a), split_odds(b), split_odds(s * 2.0));
        let remainder = not_u * (v + minus * not_v * 2.0).square() + u * (plus * v + minus * not_v) * 2.0;
        logistic(a + ((u + minus * not_u * 2.0) / remainder).ln())
    }

    #[inline(always)]
    fn both_below<T: Real>(a: T, b: T, s: T) -> T {
        logistic(a).lower + logistic(b).lower - tilt_factor(a, b, -s).ln()
    }

    #[inline(always)]
    fn below_above<T: Real>(a: T, b: T, s: T) -> T {
        let ((u, not_u), (_, minus)) = (split_odds(a), split_odds(s * 2.0));
        logistic(a).lower + logistic(b).upper + ((u + minus * not_u * 2.0) / tilt_factor(a, b, -s)).ln()
    }

    #[inline(always)]
    fn both_above<T: Real>(a: T, b: T, s: T) -> T {
        let ((u, not_u), (v, not_v), (plus, minus)) = (split_odds(a), split_odds(b), split_odds(s * 2.0));
        let sum = plus * (u + v) + minus * (not_u + not_v);
        logistic(a).upper + logistic(b).upper + (sum / tilt_factor(a, b, -s)).ln()
    }
}
