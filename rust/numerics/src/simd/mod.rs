//! Vector instructions chosen at run time, and the elementary functions that can use them.
//!
//! Write a plain loop over slices or fixed arrays inside [`vectorised`]. The closure and all that
//! it calls must be `#[inline(always)]`, or that part is compiled for the baseline CPU. A loop
//! that writes through one captured reference while it reads through others may stay scalar, since they
//! could overlap: work on local copies.

mod lanes;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use lanes::{Lanes, Mask, WIDTH};

/// Runs `work` compiled for the widest vectors that this CPU has.
#[inline(always)]
pub fn vectorised<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    match *x86::LEVEL {
        // SAFETY: `LEVEL` is detected from the features that each function enables.
        x86::Level::Avx512 => return unsafe { x86::run_with_avx512(work) },
        x86::Level::Avx2 => return unsafe { x86::run_with_avx2(work) },
        x86::Level::Baseline => {}
    }
    work()
}

const LN_2_HIGH: f64 = 0.693_147_180_369_123_8;
const LN_2_LOW: f64 = 1.908_214_929_270_587_7e-10;
/// Adding this leaves the nearest integer in the low bits of a float.
const ROUNDER: f64 = 1.5 * (1u64 << 52) as f64;

/// Evaluates a polynomial whose coefficients run from the highest power down.
#[inline(always)]
pub fn polynomial<const N: usize>(x: f64, coefficients: &[f64; N]) -> f64 {
    let mut sum = coefficients[0];
    unroll!(index < N - 1 => sum = sum.mul_add(x, coefficients[index + 1]));
    sum
}

/// Splits e^x into `(1 + small) * first * second`; two powers of two reach the subnormals.
#[inline(always)]
fn split_exp(x: f64) -> (f64, f64, f64) {
    const TAYLOR: [f64; 12] = {
        let (mut terms, mut factorial, mut power) = ([0.0; 12], 1.0, 2);
        while power <= 13 {
            factorial *= power as f64;
            terms[13 - power] = 1.0 / factorial;
            power += 1;
        }
        terms
    };
    let x = x.clamp(-750.0, 710.0);
    let shifted = x.mul_add(std::f64::consts::LOG2_E, ROUNDER);
    let exponent = shifted - ROUNDER;
    let remainder = exponent.mul_add(-LN_2_LOW, exponent.mul_add(-LN_2_HIGH, x));
    let small = (remainder * remainder).mul_add(polynomial(remainder, &TAYLOR), remainder);
    let half = exponent.mul_add(0.5, ROUNDER).to_bits();
    let power_of_two = |bits: u64| f64::from_bits(bits.wrapping_add(1023) << 52);
    let other_half = shifted.to_bits().wrapping_sub(half);
    (small, power_of_two(half), power_of_two(other_half))
}

/// e^x without branches, to about one unit in the last place.
#[inline(always)]
pub fn exp(x: f64) -> f64 {
    let (small, first, second) = split_exp(x);
    small.mul_add(first, first) * second
}

/// e^x - 1 without branches, accurate near zero.
#[inline(always)]
pub fn exp_m1(x: f64) -> f64 {
    let (small, first, second) = split_exp(x);
    let scale = first * second;
    if x > 40.0 { small.mul_add(first, first) * second } else { small.mul_add(scale, scale - 1.0) }
}

/// The natural logarithm without branches, to about one unit in the last place.
#[inline(always)]
pub fn ln(x: f64) -> f64 {
    const ATANH: [f64; 10] = {
        let (mut terms, mut power) = ([0.0; 10], 1);
        while power <= 10 {
            terms[10 - power] = 2.0 / (2 * power + 1) as f64;
            power += 1;
        }
        terms
    };
    const SQRT_HALF_BITS: u64 = std::f64::consts::FRAC_1_SQRT_2.to_bits();
    const TWO_52: f64 = (1u64 << 52) as f64;
    let subnormal = x < f64::MIN_POSITIVE;
    let normal = if subnormal { x * TWO_52 } else { x };
    let bits = normal.to_bits().wrapping_add(1f64.to_bits() - SQRT_HALF_BITS);
    let bias = if subnormal { 1075.0 } else { 1023.0 };
    let exponent = f64::from_bits((bits >> 52) | TWO_52.to_bits()) - (TWO_52 + bias);
    let excess = f64::from_bits((bits & ((1 << 52) - 1)) + SQRT_HALF_BITS) - 1.0;
    let ratio = excess / (2.0 + excess);
    let square = ratio * ratio;
    let tail = square.mul_add(polynomial(square, &ATANH), -excess);
    let value = exponent.mul_add(LN_2_HIGH, ratio.mul_add(tail, exponent * LN_2_LOW) + excess);
    let outside = if x == 0.0 { f64::NEG_INFINITY } else { f64::NAN };
    let finite = if x > 0.0 { value } else { outside };
    if x == f64::INFINITY { x } else { finite }
}

/// ln(1 + x) without branches, accurate near zero.
#[inline(always)]
pub fn ln_1p(x: f64) -> f64 {
    let sum = 1.0 + x;
    let rounding = (x - (sum - 1.0)) / sum;
    ln(sum) + if rounding.is_finite() { rounding } else { 0.0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_agrees(function: fn(f64) -> f64, reference: fn(f64) -> f64) {
        let edges = [0.0, 1.0, 709.7, 745.0, 5e-324, f64::INFINITY, f64::NAN];
        let powers = (-31_000..31_000).map(|step| 10f64.powf(step as f64 / 100.3));
        let even = (0..75_000).map(|step| step as f64 / 99.7);
        for size in powers.chain(even).chain(edges) {
            for x in [size, -size] {
                let (actual, expected) = (function(x), reference(x));
                let close = (actual - expected).abs() <= 5e-16 * expected.abs() + 5e-324;
                assert!(
                    close && expected.is_finite()
                        || actual == expected
                        || actual.is_nan() && expected.is_nan(),
                    "at {x:e}: {actual:e} for {expected:e}"
                );
            }
        }
    }

    #[test]
    fn elementary_functions_agree_with_the_standard_library() {
        assert_agrees(exp, f64::exp);
        assert_agrees(exp_m1, f64::exp_m1);
        assert_agrees(ln, f64::ln);
        assert_agrees(ln_1p, f64::ln_1p);
    }
}
