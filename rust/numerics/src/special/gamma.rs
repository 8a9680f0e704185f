//! The gamma function, arranged so that large arguments do not cancel.

use crate::autodiff::{Dual1, Real};

/// ln sqrt(2 pi).
pub const LN_SQRT_2PI: f64 = 0.918_938_533_204_672_8;

/// ln Gamma(x) less Stirling's approximation (x - 1/2) ln x - x + ln sqrt(2 pi), for x > 0.
#[inline(always)]
pub fn stirling_error<T: Real>(argument: T) -> T {
    const SERIES: [f64; 6] =
        [-691.0 / 360_360.0, 1.0 / 1188.0, -1.0 / 1680.0, 1.0 / 1260.0, -1.0 / 360.0, 1.0 / 12.0];
    let x = Dual1::variable(argument.value(), 0);
    let small = x.value < 10.0;
    let large = Dual1::select(small, x + 10.0, x);
    let inverse = large.recip();
    let square = inverse.square();
    let mut series = Dual1::constant(1.0 / 156.0);
    for coefficient in SERIES {
        series = series * square + coefficient;
    }
    // (x + 1) ... (x + 9), with the factors paired about the middle one.
    let middle = x + 5.0;
    let level = middle.square();
    let product = middle * (level - 1.0) * (level - 4.0) * (level - 9.0) * (level - 16.0);
    let shift = (large - 0.5) * large.ln() - (x + 0.5) * x.ln() - product.ln() - 10.0;
    argument.through(series * inverse + Dual1::select(small, shift, Dual1::constant(0.0)))
}

/// ln Gamma(x) for x > 0.
#[inline(always)]
pub fn ln_gamma<T: Real>(x: T) -> T {
    (x - 0.5) * x.ln() - x + LN_SQRT_2PI + stirling_error(x)
}

/// ln(Gamma(x + step) / (Gamma(x) x^step)), which tends to zero as x grows.
#[inline(always)]
pub fn ln_gamma_ratio<T: Real>(argument: T, step: f64) -> T {
    let x = Dual1::variable(argument.value(), 0);
    let stirling = (x + (step - 0.5)) * (x.recip() * step).ln_1p() - step;
    argument.through(stirling + stirling_error(x + step) - stirling_error(x))
}

/// ln B(a, b).
#[inline(always)]
pub fn ln_beta<T: Real>(a: T, b: T) -> T {
    let sum = a + b;
    let log_ratio_terms = (a - 0.5) * (b / a).ln_1p() + (b - 0.5) * (a / b).ln_1p();
    stirling_error(a) + stirling_error(b) - stirling_error(sum) - log_ratio_terms - sum.ln() * 0.5
        + LN_SQRT_2PI
}

/// ln(x^a e^-x / Gamma(a)), given ln a and ln(x / a).
#[inline(always)]
pub fn ln_gamma_kernel<T: Real>(ln_shape: T, ln_ratio: T) -> T {
    let shape = ln_shape.exp();
    shape * (ln_ratio - ln_ratio.exp_m1()) + ln_shape * 0.5 - LN_SQRT_2PI - stirling_error(shape)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_libm() {
        for x in (-60..80).map(|power| 1.3f64.powi(power)) {
            let exact = libm::lgamma(x);
            assert!((ln_gamma(x) - exact).abs() < 3e-14 * (1.0 + exact.abs()), "at {x}");
            let beta = exact + libm::lgamma(2.5) - libm::lgamma(x + 2.5);
            assert!((ln_beta(x, 2.5) - beta).abs() < 1e-13 * (1.0 + exact.abs()), "at {x}");
        }
    }

    #[test]
    fn the_ratio_keeps_its_digits_at_large_arguments() {
        assert!((ln_gamma_ratio(1e9, 3.0) - 3e-9).abs() < 1e-14);
    }
}
