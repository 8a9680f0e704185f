//! The incomplete gamma and beta functions as log tails, with derivatives in their shapes too.
//!
//! The gamma's series and continued fraction are the classical ones. The beta's fraction is DiDonato and
//! Morris's (1992), which does not cancel when one shape is huge.

use super::gamma::{ln_beta, ln_gamma_kernel, ln_gamma_ratio};
use super::log_cdf::{Tails, ln_normal_density, logistic};
use crate::autodiff::{Dual1, Dual2, Dual3, Real};
use crate::simd;

const TOLERANCE: f64 = 1e-16;
/// Enough for shapes up to about 1e10. A sum that needs more gives NaN.
const MAX_TERMS: u32 = 1_000_000;
const GROUP_TOLERANCE: f64 = 2e-14;
const MAX_GROUP_TERMS: u32 = 1000;

/// The number of continued fractions that advance together.
pub const GROUP_SIZE: usize = 32;
pub type Group = [f64; GROUP_SIZE];

/// The tails at x of the gamma distribution with shape a and scale 1, given ln a and ln(x / a).
#[inline(always)]
pub fn gamma<T: Real>(ln_shape: T, ln_ratio: T) -> Tails<T> {
    let (shape, ln_x) = (ln_shape.exp(), ln_shape + ln_ratio);
    let x = simd::exp(ln_x.value());
    let is_lower = x < shape.value() + 1.0;
    let factor = gamma_factor(shape.value(), x, is_lower).at([shape, ln_x]);
    Tails::from_one(ln_gamma_kernel(ln_shape, ln_ratio) + factor, is_lower)
}

/// The log of a tail over the density of ln x, as a function of the shape and ln x.
#[inline(never)]
fn gamma_factor(shape: f64, x: f64, is_lower: bool) -> Dual2 {
    let ratio = gamma_tail_ratio(Dual1::variable(shape, 0), x, is_lower);
    let sign = if is_lower { 1.0 } else { -1.0 };
    // Only the shape needs differentiating through the sum: the slope of a tail in ln x is the density.
    let (log, hazard) = (ratio.ln(), ratio.recip() * sign);
    let slope = hazard.value - (shape - x);
    let hessian = [log.hessian[0], hazard.gradient[0] - 1.0, x - hazard.value * slope];
    Dual2 { value: log.value, gradient: [log.gradient[0], slope], hessian }
}

/// The lower or upper tail at x of the gamma distribution with shape a, over x^a e^-x / Gamma(a).
pub fn gamma_tail_ratio<T: Real>(a: T, x: f64, is_lower: bool) -> T {
    if is_lower {
        gamma_series(a, x)
    } else {
        evaluate_continued_fraction(-a + (x + 1.0), |order| upper_gamma_term(a, x, order))
    }
}

/// [`gamma_tail_ratio`] for a group of arguments, without derivatives. `is_lower` holds 1 or 0.
#[inline(never)]
pub fn gamma_tail_ratios(a: &Group, x: &Group, is_lower: &Group) -> Group {
    let (a, x, is_lower) = (*a, *x, *is_lower);
    evaluate_continued_fractions(
        #[inline(always)]
        move |i| if is_lower[i] > 0.0 { a[i] } else { x[i] + 1.0 - a[i] },
        #[inline(always)]
        move |i, order| {
            // The series of the lower tail, as Euler's continued fraction.
            let lower = (-(a[i] + (order - 1.0)) * x[i], a[i] + x[i] + order);
            if is_lower[i] > 0.0 { lower } else { upper_gamma_term(a[i], x[i], order) }
        },
    )
}

/// The partial numerator and denominator of Legendre's continued fraction.
#[inline(always)]
fn upper_gamma_term<T: Real>(a: T, x: f64, order: f64) -> (T, T) {
    ((a - order) * order, -a + (x + 2.0 * order + 1.0))
}

fn gamma_series<T: Real>(shape: T, x: f64) -> T {
    let mut term = shape.recip();
    let mut sum = term;
    for order in 1..MAX_TERMS {
        term = term * ((shape + f64::from(order)).recip() * x);
        sum = sum + term;
        if order % 4 == 0 && has_converged(term, sum) {
            return sum;
        }
    }
    T::constant(f64::NAN)
}

/// The tails of the beta distribution, given ln x and ln(1 - x).
#[inline(always)]
pub fn beta<T: Real>(a: T, b: T, at: Tails<T>) -> Tails<T> {
    let kernel = a * at.lower + b * at.upper - ln_beta(a, b);
    let (x, y) = (simd::exp(at.lower.value()), simd::exp(at.upper.value()));
    let is_lower = x * (b.value() + 1.0) < y * (a.value() + 1.0);
    let (a, b, x, y, at) = if is_lower { (a, b, x, y, at) } else { (b, a, y, x, at.mirrored()) };
    let varies = [(a - a.value()).magnitude() != 0.0, (b - b.value()).magnitude() != 0.0];
    let factor = beta_factor([a.value(), b.value()], varies, x, y).at([a, b, at.lower - at.upper]);
    Tails::from_one(kernel + factor, is_lower)
}

/// The log of the lower tail over the density of logit x, as a function of both shapes and logit x.
#[inline(never)]
fn beta_factor([a, b]: [f64; 2], varies: [bool; 2], x: f64, y: f64) -> Dual3 {
    let both = [Dual2::variable(a, 0), Dual2::variable(b, 1)];
    let ratio = match varies {
        [true, true] => beta_tail_ratio(both[0], both[1], x, y),
        [false, false] => Dual2::constant(beta_tail_ratio(a, b, x, y)),
        [_, second] => {
            let index = usize::from(second);
            both[index].through(beta_tail_ratio(
                Dual1::variable(a, index),
                Dual1::variable(b, 1 - index),
                x,
                y,
            ))
        }
    };
    let (log, hazard) = (ratio.ln(), ratio.recip());
    let slope = hazard.value - (a * y - b * x);
    let ([aa, ab, bb], curvature) = (log.hessian, (a + b) * x * y - hazard.value * slope);
    let hessian = [aa, ab, bb, hazard.gradient[0] - y, hazard.gradient[1] + x, curvature];
    Dual3 { value: log.value, gradient: [log.gradient[0], log.gradient[1], slope], hessian }
}

/// I_x(a, b) over x^a y^b / B(a, b), where y = 1 - x.
pub fn beta_tail_ratio<T: Real>(a: T, b: T, x: f64, y: f64) -> T {
    evaluate_continued_fraction(first_beta_term(a, b, x, y), |order| beta_term(a, b, x, y, order))
}

/// [`beta_tail_ratio`] for a group of arguments, without derivatives.
#[inline(never)]
pub fn beta_tail_ratios(a: &Group, b: &Group, x: &Group, y: &Group) -> Group {
    let (a, b, x, y) = (*a, *b, *x, *y);
    evaluate_continued_fractions(
        #[inline(always)]
        move |i| first_beta_term(a[i], b[i], x[i], y[i]),
        #[inline(always)]
        move |i, order| beta_term(a[i], b[i], x[i], y[i], order),
    )
}

#[inline(always)]
fn first_beta_term<T: Real>(a: T, b: T, x: f64, y: f64) -> T {
    a * (a * y - b * x + 1.0) / (a + 1.0)
}

/// The partial numerator and denominator of order m.
#[inline(always)]
fn beta_term<T: Real>(a: T, b: T, x: f64, y: f64, m: f64) -> (T, T) {
    let offset = a * y - b * x + 1.0;
    let before = (a + (2.0 * m - 1.0)).recip() * x;
    let part = (b - m) * before * m;
    let numerator = (a + (m - 1.0)) * (a + b + (m - 1.0)) * part * before;
    (numerator, part + (a + m) * (offset + m * (1.0 + y)) / (a + (2.0 * m + 1.0)) + m)
}

/// A group of continued fractions by Wallis's recurrence, which needs no division.
///
/// Each keeps the value at which it converged, so it does not depend on the rest of its group.
/// One that needs more than `MAX_GROUP_TERMS` terms is NaN.
#[inline(always)]
fn evaluate_continued_fractions(
    first: impl Fn(usize) -> f64,
    next: impl Fn(usize, f64) -> (f64, f64),
) -> Group {
    const EXPONENT_MASK: u64 = 2047 << 52;
    simd::vectorised(
        #[inline(always)]
        move || {
            let [mut top, mut last_top, mut final_top, mut final_bottom] = [[0.0; GROUP_SIZE]; 4];
            for (i, value) in top.iter_mut().enumerate() {
                *value = 1.0 / first(i);
            }
            let (mut bottom, mut last_bottom) = ([1.0; GROUP_SIZE], top);
            for order in 1..MAX_GROUP_TERMS {
                let mut pending_count = 0u64;
                for i in 0..GROUP_SIZE {
                    let (numerator, denominator) = next(i, f64::from(order));
                    let new_top = denominator.mul_add(top[i], numerator * last_top[i]);
                    let new_bottom = denominator.mul_add(bottom[i], numerator * last_bottom[i]);
                    let cross = new_top * bottom[i];
                    let is_changing =
                        top[i].mul_add(-new_bottom, cross).abs() > GROUP_TOLERANCE * cross.abs();
                    // The power of two that brings the denominator near 1.
                    let scale =
                        f64::from_bits((2046u64 << 52).wrapping_sub(new_bottom.to_bits() & EXPONENT_MASK));
                    (last_top[i], last_bottom[i]) = (top[i] * scale, bottom[i] * scale);
                    (top[i], bottom[i]) = (new_top * scale, new_bottom * scale);
                    // Sums instead of conditional stores, which would not be vectorised.
                    let has_just_converged = (final_bottom[i] == 0.0) & !is_changing;
                    final_top[i] += if has_just_converged { new_top } else { 0.0 };
                    final_bottom[i] += if has_just_converged { new_bottom } else { 0.0 };
                    pending_count += u64::from(final_bottom[i] == 0.0);
                }
                if pending_count == 0 {
                    break;
                }
            }
            for i in 0..GROUP_SIZE {
                final_top[i] /= final_bottom[i];
            }
            final_top
        },
    )
}

/// 1 / (first + a1 / (b1 + a2 / (b2 + ...))) by Steed's method, whose terms shrink to nothing.
#[inline(always)]
fn evaluate_continued_fraction<T: Real>(first: T, next: impl Fn(f64) -> (T, T)) -> T {
    let mut ratio = first.recip();
    let (mut term, mut sum) = (ratio, ratio);
    for order in 1..MAX_TERMS {
        let (numerator, denominator) = next(f64::from(order));
        let carried = numerator * ratio;
        ratio = (denominator + carried).recip();
        term = -term * (carried * ratio);
        sum = sum + term;
        if has_converged(term, sum) {
            return sum;
        }
    }
    T::constant(f64::NAN)
}

#[inline(always)]
fn has_converged<T: Real>(term: T, sum: T) -> bool {
    let excess = term.magnitude() - TOLERANCE * sum.value().abs();
    excess <= 0.0 || excess.is_nan()
}

#[inline(always)]
pub fn ln_student_density<T: Real>(z: T, df: T) -> T {
    let peak = ln_gamma_ratio(df * 0.5, 0.5) + ln_normal_density(0.0);
    peak - (df + 1.0) * (z.square() / df).ln_1p() * 0.5
}

/// The tails of Student's t distribution.
#[inline(always)]
pub fn student<T: Real>(z: T, df: T) -> Tails<T> {
    let square = z.square();
    // The beta form has a square root of z^2, whose derivatives fail at the centre.
    if square.value() < 1e-6 * df.value().min(1.0) {
        let ratio = square / df;
        let first = (ratio + square) * (1.0 / 6.0);
        let series = first * ((ratio * 3.0 + square) * 0.15 - 1.0) + 1.0;
        let peak = ln_student_density(T::constant(0.0), df).exp();
        return Tails::from_one((peak * z * series + 0.5).ln(), true);
    }
    let at = logistic(df.ln() - (z * z.value().signum()).ln() * 2.0);
    let both = beta(df * 0.5, T::constant(0.5), at).lower;
    Tails::from_one(both - std::f64::consts::LN_2, z.value() < 0.0)
}

#[cfg(test)]
mod tests {
    use statrs::function::{beta::beta_reg, gamma::gamma_lr};

    use super::*;

    #[test]
    fn agrees_with_statrs() {
        for a in [0.05f64, 0.7, 1.0, 3.0, 40.0, 900.0] {
            for ratio in [0.3f64, 0.9, 1.0, 1.1, 2.5] {
                let tails = gamma(a.ln(), ratio.ln());
                assert!((tails.lower.exp() - gamma_lr(a, a * ratio)).abs() < 1e-11, "{a} {ratio}");
                let x = ratio / 2.6;
                let tails = beta(a, 4.0, Tails { lower: x.ln(), upper: (-x).ln_1p() });
                assert!((tails.lower.exp() - beta_reg(a, 4.0, x)).abs() < 1e-11, "{a} {x}");
            }
        }
    }

    #[test]
    fn group_ratios_equal_scalar_ratios() {
        let a: Group = std::array::from_fn(|i| 0.05 * 1.3f64.powi(i as i32));
        for (x, is_lower) in [(a.map(|a| 0.8 * a), true), (a.map(|a| 1.2 * a + 2.0), false)] {
            let ratios = gamma_tail_ratios(&a, &x, &[f64::from(is_lower); GROUP_SIZE]);
            for i in 0..GROUP_SIZE {
                assert!((ratios[i] / gamma_tail_ratio(a[i], x[i], is_lower) - 1.0).abs() < 1e-12, "{i}");
            }
        }
        let ratios = beta_tail_ratios(&a, &[2.5; GROUP_SIZE], &[0.2; GROUP_SIZE], &[0.8; GROUP_SIZE]);
        for i in 0..GROUP_SIZE {
            assert!((ratios[i] / beta_tail_ratio(a[i], 2.5, 0.2, 0.8) - 1.0).abs() < 1e-12, "{i}");
        }
    }
}
