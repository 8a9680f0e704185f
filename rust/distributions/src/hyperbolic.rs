//! Hyperbolic functions without branches, for floats and dual numbers.

use epiknot_numerics::autodiff::Real;
use epiknot_numerics::simd;

#[inline(always)]
pub fn sinh<T: Real>(t: T) -> T {
    let grown = simd::exp_m1(t.value().abs());
    let size = 0.5 * (grown + grown / (1.0 + grown));
    let value = size.copysign(t.value());
    t.chain(value, 1.0 + grown - size, value)
}

#[inline(always)]
pub fn cosh<T: Real>(t: T) -> T {
    let power = simd::exp(t.value());
    let (value, slope) = (0.5 * (power + 1.0 / power), sinh(t.value()));
    t.chain(value, slope, value)
}

#[inline(always)]
pub fn asinh<T: Real>(t: T) -> T {
    let x = t.value();
    let root = (1.0 + x * x).sqrt();
    let slope = 1.0 / root;
    t.chain(simd::ln_1p(x.abs() + x * x / (1.0 + root)).copysign(x), slope, -x * slope * slope * slope)
}
