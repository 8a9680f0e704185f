//! Log densities, without branches, of the base distributions whose quantiles need iteration.

use std::f64::consts::LN_2;

use epiknot_numerics::simd;
use epiknot_numerics::special::log_cdf::scaled_normal_tail;

const SQRT_2PI: f64 = 2.506_628_274_631_000_7;

/// A log density and its slope; then minus its second, third and fourth derivatives.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct LogDensity {
    pub value: f64,
    pub slope: f64,
    pub curvature: f64,
    pub third: f64,
    pub fourth: f64,
}

/// A tail probability as `offset + factor * density * ratio`, where the ratio is the incomplete gamma or beta
/// function's at `a`, `b`, `x` and `y`, or 1 for the inverse Gaussian.
#[derive(Clone, Copy, Default)]
pub struct TailTerms {
    pub a: f64,
    pub b: f64,
    pub x: f64,
    pub y: f64,
    pub factor: f64,
    pub offset: f64,
    pub is_lower: bool,
}

/// Each function of this module leaves the normalising constant out of `LogDensity::value`.
#[inline(always)]
pub fn evaluate_gamma(a: f64, z: f64) -> (LogDensity, TailTerms) {
    let (excess, x) = (simd::exp_m1(z), a * simd::exp(z));
    let is_lower = x < a + 1.0 + 2.0 * a.sqrt().min(a);
    (
        LogDensity { value: a * (z - excess), slope: -a * excess, curvature: x, third: x, fourth: x },
        TailTerms { a, b: 0.0, x, y: 0.0, factor: 1.0, offset: 0.0, is_lower },
    )
}

#[inline(always)]
pub fn evaluate_student(df: f64, z: f64) -> (LogDensity, TailTerms) {
    let excess = simd::exp_m1(-2.0 * z.abs());
    let inverse = 1.0 / (2.0 + excess);
    let tanh = -excess * inverse;
    let (x, y) = (4.0 * simd::exp(-2.0 * z.abs()) * inverse * inverse, tanh * tanh);
    let log = simd::ln_1p(if y < 0.5 { -y } else { 1.0 + excess });
    let ln_x = if y < 0.5 { log } else { 2.0 * (LN_2 - z.abs() - log) };
    let (slope, curvature) = (-df * tanh.copysign(z), df * x);
    let (third, fourth) = (2.0 * x * slope, curvature * (6.0 * y - 2.0));
    // Near the centre, the continued fraction gives the probability between -z and z.
    let is_outer = (df + 2.0) * y > 5.0 * x;
    let (a, b, x, y) = if is_outer { (0.5 * df, 0.5, x, y) } else { (0.5, 0.5 * df, y, x) };
    let (factor, offset) = if is_outer { (0.5 * tanh, 0.0) } else { (-0.5 * tanh, 0.5) };
    (
        LogDensity { value: 0.5 * df * ln_x, slope, curvature, third, fourth },
        TailTerms { a, b, x, y, factor, offset, is_lower: z <= 0.0 },
    )
}

#[inline(always)]
pub fn evaluate_beta(a: f64, b: f64, z: f64) -> (LogDensity, TailTerms) {
    // By symmetry, work on the side where z is negative.
    let is_mirrored = z > 0.0;
    let (a, b) = if is_mirrored { (b, a) } else { (a, b) };
    let inverse = 1.0 / (a + b);
    let (mean, complement) = (a * inverse, b * inverse);
    let (excess, ratio) = (simd::exp_m1(-z.abs()), simd::exp(-z.abs()));
    let total = complement + mean * ratio;
    let (x, y) = (mean * ratio / total, complement / total);
    let rounding_error = if total > 0.5 { (mean * excess - (total - 1.0)) * (2.0 - total) } else { 0.0 };
    let curvature = (a + b) * x * y;
    let density = LogDensity {
        value: -(a * z.abs() + (a + b) * (simd::ln(total) + rounding_error)),
        slope: (a * y * excess).copysign(-z),
        curvature,
        third: curvature * if is_mirrored { x - y } else { y - x },
        fourth: curvature * (1.0 - 6.0 * x * y),
    };
    let is_inner = (a + 1.0) * y > (b + 1.0) * x;
    let (a, b, x, y) = if is_inner { (a, b, x, y) } else { (b, a, y, x) };
    (density, TailTerms { a, b, x, y, factor: 1.0, offset: 0.0, is_lower: is_inner != is_mirrored })
}

/// The tails are a sum or a difference of normal tails, at the scores `near` and `far`.
#[inline(always)]
pub fn evaluate_inverse_gaussian(variance: f64, z: f64) -> (LogDensity, TailTerms) {
    let (sd, excess) = (variance.sqrt(), simd::exp_m1(0.5 * z.abs()));
    let inverse = 1.0 / (1.0 + excess);
    let (near, difference) = (excess * (1.0 + inverse) / sd, 2.0 * inverse / sd);
    let (far, middle) = (near + difference, near + 0.5 * difference);
    let is_lower = z <= 0.0;
    // Where the difference of the Mills ratios would cancel, use their derivative at the midpoint.
    let cancels = !is_lower & (difference <= 1e-4 * middle.max(1.0));
    let near_mills = SQRT_2PI * scaled_normal_tail(if cancels { middle } else { near });
    let far_mills = SQRT_2PI * scaled_normal_tail(far);
    let derivative = if middle < 300.0 { 1.0 - middle * near_mills } else { 1.0 / (middle * middle + 3.0) };
    let upper = if cancels { difference * derivative } else { near_mills - far_mills };
    let factor = sd * if is_lower { (near_mills + far_mills) * inverse } else { upper * (1.0 + excess) };
    let (third, curvature) = ((0.5 * near * far).copysign(z), 0.25 * (near * near + far * far));
    (
        LogDensity {
            value: -0.5 * (z + near * near),
            slope: -0.5 - third,
            curvature,
            third,
            fourth: curvature,
        },
        TailTerms { factor, is_lower, ..TailTerms::default() },
    )
}
