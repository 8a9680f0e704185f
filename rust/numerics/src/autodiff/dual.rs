//! Dual numbers, which carry a gradient and a Hessian, and the trait that they share with `f64`.

use std::f64::consts::LN_2;
use std::ops::{Add, Div, Mul, Neg, Sub};

use crate::simd;

/// A plain `f64` may stand on the right of an operator only: write `-x + 1.0` for 1 - x.
pub trait Real:
    Copy
    + Neg<Output = Self>
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Add<f64, Output = Self>
    + Sub<f64, Output = Self>
    + Mul<f64, Output = Self>
{
    fn constant(value: f64) -> Self;

    fn value(self) -> f64;

    /// f(self), given f and its first two derivatives at `self.value()`.
    fn chain(self, value: f64, first: f64, second: f64) -> Self;

    /// A branchless selection. The unselected value may be NaN.
    fn select(condition: bool, yes: Self, no: Self) -> Self;

    /// The 1-norm of the value and all derivatives, for testing the convergence of a series.
    fn magnitude(self) -> f64;

    /// f(self), given f at `Dual1::variable(self.value(), 0)`: cheaper than carrying every derivative.
    #[inline(always)]
    fn through(self, f: Dual1) -> Self {
        self.chain(f.value, f.gradient[0], f.hessian[0])
    }

    #[inline(always)]
    fn square(self) -> Self {
        let x = self.value();
        self.chain(x * x, 2.0 * x, 2.0)
    }

    #[inline(always)]
    fn recip(self) -> Self {
        let inverse = 1.0 / self.value();
        self.chain(inverse, -inverse * inverse, 2.0 * inverse * inverse * inverse)
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        let root = f64::sqrt(self.value());
        let slope = 0.5 / root;
        self.chain(root, slope, -2.0 * slope * slope * slope)
    }

    #[inline(always)]
    fn exp(self) -> Self {
        let power = simd::exp(self.value());
        self.chain(power, power, power)
    }

    #[inline(always)]
    fn exp_m1(self) -> Self {
        let power = simd::exp(self.value());
        self.chain(simd::exp_m1(self.value()), power, power)
    }

    #[inline(always)]
    fn ln(self) -> Self {
        let inverse = 1.0 / self.value();
        self.chain(simd::ln(self.value()), inverse, -inverse * inverse)
    }

    #[inline(always)]
    fn ln_1p(self) -> Self {
        let inverse = 1.0 / (1.0 + self.value());
        self.chain(simd::ln_1p(self.value()), inverse, -inverse * inverse)
    }

    /// ln(1 + e^x).
    #[inline(always)]
    fn softplus(self) -> Self {
        let x = self.value();
        let small = simd::exp(-x.abs());
        let larger_probability = 1.0 / (1.0 + small);
        let (positive_part, probability) =
            if x > 0.0 { (x, larger_probability) } else { (0.0, small * larger_probability) };
        self.chain(
            positive_part + simd::ln_1p(small),
            probability,
            small * larger_probability * larger_probability,
        )
    }

    /// ln(ln(1 + e^x)), which stays finite however negative x is.
    #[inline(always)]
    fn ln_softplus(self) -> Self {
        let x = Dual1::variable(self.value(), 0);
        self.through(Dual1::select(x.value < -40.0, x, x.softplus().ln()))
    }

    /// ln(1 - e^x) for x < 0: the log of one tail from the log of the other.
    #[inline(always)]
    fn ln_1m_exp(self) -> Self {
        let x = self.value();
        let (power, complement) = (simd::exp(x), -simd::exp_m1(x));
        let odds = power / complement;
        let rounding = if x < -LN_2 { ((1.0 - complement) - power) / complement } else { 0.0 };
        self.chain(simd::ln(complement) + rounding, -odds, -odds * (1.0 + odds))
    }

    /// ln(e^self + e^other).
    #[inline(always)]
    fn ln_add_exp(self, other: Self) -> Self {
        let is_larger = self.value() >= other.value();
        let (larger, smaller) = (Self::select(is_larger, self, other), Self::select(is_larger, other, self));
        Self::select(smaller.value() == f64::NEG_INFINITY, larger, larger + (smaller - larger).softplus())
    }

    /// ln(e^self - e^other) for self > other.
    #[inline(always)]
    fn ln_sub_exp(self, other: Self) -> Self {
        Self::select(other.value() == f64::NEG_INFINITY, self, self + (other - self).ln_1m_exp())
    }

    /// (e^x - 1) / x, smooth through zero.
    #[inline(always)]
    fn exp_relative(self) -> Self {
        let x = Dual1::variable(self.value(), 0);
        let mut series = Dual1::constant(1.0);
        for order in 0..11 {
            series = series * x * (1.0 / (12 - order) as f64) + 1.0;
        }
        self.through(Dual1::select(x.value.abs() < 0.1, series, x.exp_m1() / x))
    }
}

impl Real for f64 {
    #[inline(always)]
    fn constant(value: f64) -> Self {
        value
    }

    #[inline(always)]
    fn value(self) -> f64 {
        self
    }

    #[inline(always)]
    fn chain(self, value: f64, _: f64, _: f64) -> Self {
        value
    }

    #[inline(always)]
    fn select(condition: bool, yes: Self, no: Self) -> Self {
        // A plain `if` can become a choice between two addresses, which keeps a row loop scalar.
        std::hint::select_unpredictable(condition, yes, no)
    }

    #[inline(always)]
    fn magnitude(self) -> f64 {
        self.abs()
    }
}

/// A value with its derivatives in `N` variables. The Hessian's `H` entries lie in [`packed_index`] order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dual<const N: usize, const H: usize> {
    pub value: f64,
    pub gradient: [f64; N],
    pub hessian: [f64; H],
}

pub type Dual1 = Dual<1, 1>;
pub type Dual2 = Dual<2, 3>;
pub type Dual3 = Dual<3, 6>;
pub type Dual4 = Dual<4, 10>;
pub type Dual5 = Dual<5, 15>;

/// The index of entry (i, j) of a symmetric matrix stored as 00, 10, 11, 20, 21, 22, ...
#[inline(always)]
pub const fn packed_index(i: usize, j: usize) -> usize {
    if i >= j { i * (i + 1) / 2 + j } else { j * (j + 1) / 2 + i }
}

/// The row and column of each entry in [`packed_index`] order.
const ROW: [usize; 24] = [0, 1, 1, 2, 2, 2, 3, 3, 3, 3, 4, 4, 4, 4, 4, 5, 5, 5, 5, 5, 5, 6, 6, 6];
const COLUMN: [usize; 24] = [0, 0, 1, 0, 1, 2, 0, 1, 2, 3, 0, 1, 2, 3, 4, 0, 1, 2, 3, 4, 5, 0, 1, 2];

/// An array from an expression in its index.
macro_rules! array {
    ($length:expr, |$index:ident| $entry:expr) => {{
        let mut entries = [0.0; $length];
        unroll!($index < $length => entries[$index] = $entry);
        entries
    }};
}

impl<const N: usize, const H: usize> Dual<N, H> {
    /// The variable with this `index`; past the last variable, a constant.
    #[inline(always)]
    pub fn variable(value: f64, index: usize) -> Self {
        Self { value, gradient: array!(N, |i| if i == index { 1.0 } else { 0.0 }), hessian: [0.0; H] }
    }

    /// Like [`Self::compose`], for arguments of any `Real` type, at a higher cost.
    #[inline(always)]
    pub fn at<T: Real>(self, inner: [T; N]) -> T {
        let mut sum = T::constant(self.value);
        for i in 0..N {
            let mut slope = T::constant(self.gradient[i]);
            for (j, other) in inner.iter().enumerate().take(i + 1) {
                slope = slope
                    + (*other - other.value())
                        * (self.hessian[packed_index(i, j)] * if i == j { 0.5 } else { 1.0 });
            }
            sum = sum + slope * (inner[i] - inner[i].value());
        }
        sum
    }

    /// The chain rule: `self` is a function of `N` arguments, and `inner` are those arguments.
    #[inline(always)]
    pub fn compose<const M: usize, const G: usize>(self, inner: [Dual<M, G>; N]) -> Dual<M, G> {
        let mut result = Dual::constant(self.value);
        for a in 0..N {
            let mut curvature = [0.0; M];
            for (b, other) in inner.iter().enumerate() {
                curvature =
                    array!(M, |i| curvature[i] + self.hessian[packed_index(a, b)] * other.gradient[i]);
            }
            let (slope, argument) = (self.gradient[a], inner[a]);
            result.gradient = array!(M, |i| result.gradient[i] + slope * argument.gradient[i]);
            result.hessian = array!(G, |k| result.hessian[k]
                + slope * argument.hessian[k]
                + argument.gradient[ROW[k]] * curvature[COLUMN[k]]);
        }
        result
    }
}

impl<const N: usize, const H: usize> Real for Dual<N, H> {
    #[inline(always)]
    fn constant(value: f64) -> Self {
        Self { value, gradient: [0.0; N], hessian: [0.0; H] }
    }

    #[inline(always)]
    fn value(self) -> f64 {
        self.value
    }

    #[inline(always)]
    fn chain(self, value: f64, first: f64, second: f64) -> Self {
        let Self { gradient, hessian, .. } = self;
        Self {
            value,
            gradient: array!(N, |i| first * gradient[i]),
            hessian: array!(H, |k| first * hessian[k] + second * gradient[ROW[k]] * gradient[COLUMN[k]]),
        }
    }

    #[inline(always)]
    fn select(condition: bool, yes: Self, no: Self) -> Self {
        Self {
            value: f64::select(condition, yes.value, no.value),
            gradient: array!(N, |i| f64::select(condition, yes.gradient[i], no.gradient[i])),
            hessian: array!(H, |k| f64::select(condition, yes.hessian[k], no.hessian[k])),
        }
    }

    #[inline(always)]
    fn magnitude(self) -> f64 {
        self.gradient.iter().chain(&self.hessian).fold(self.value.abs(), |sum, entry| sum + entry.abs())
    }
}

macro_rules! entrywise {
    ($operator:ident, $method:ident, $sign:tt) => {
        impl<const N: usize, const H: usize> $operator for Dual<N, H> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self {
                    value: self.value $sign other.value,
                    gradient: array!(N, |i| self.gradient[i] $sign other.gradient[i]),
                    hessian: array!(H, |k| self.hessian[k] $sign other.hessian[k]),
                }
            }
        }

        impl<const N: usize, const H: usize> $operator<f64> for Dual<N, H> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: f64) -> Self {
                Self { value: self.value $sign other, ..self }
            }
        }
    };
}

entrywise!(Add, add, +);
entrywise!(Sub, sub, -);

impl<const N: usize, const H: usize> Mul<f64> for Dual<N, H> {
    type Output = Self;

    #[inline(always)]
    fn mul(self, factor: f64) -> Self {
        Self {
            value: self.value * factor,
            gradient: array!(N, |i| self.gradient[i] * factor),
            hessian: array!(H, |k| self.hessian[k] * factor),
        }
    }
}

impl<const N: usize, const H: usize> Neg for Dual<N, H> {
    type Output = Self;

    #[inline(always)]
    fn neg(self) -> Self {
        self * -1.0
    }
}

impl<const N: usize, const H: usize> Mul for Dual<N, H> {
    type Output = Self;

    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        let (left, right) = (self.gradient, other.gradient);
        Self {
            value: self.value * other.value,
            gradient: array!(N, |i| left[i] * other.value + self.value * right[i]),
            hessian: array!(H, |k| self.hessian[k] * other.value
                + self.value * other.hessian[k]
                + (left[ROW[k]] * right[COLUMN[k]] + left[COLUMN[k]] * right[ROW[k]])),
        }
    }
}

impl<const N: usize, const H: usize> Div for Dual<N, H> {
    type Output = Self;

    #[inline(always)]
    fn div(self, other: Self) -> Self {
        let inverse = 1.0 / other.value;
        let value = self.value * inverse;
        let denominator_gradient = other.gradient;
        let gradient = array!(N, |i| (self.gradient[i] - value * denominator_gradient[i]) * inverse);
        let hessian = array!(H, |k| (self.hessian[k]
            - value * other.hessian[k]
            - (gradient[ROW[k]] * denominator_gradient[COLUMN[k]]
                + gradient[COLUMN[k]] * denominator_gradient[ROW[k]]))
            * inverse);
        Self { value, gradient, hessian }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn evaluate_formula<T: Real>(x: T, y: T) -> T {
        let mixed = (x * y).softplus() / (y.square() + 1.0).sqrt();
        mixed.ln_add_exp((x - y).exp_relative()) + (-x.exp()).ln_1m_exp() * y.ln_softplus()
    }

    #[test]
    fn derivatives_equal_finite_differences() {
        for (x, y) in [(0.3, 0.31), (-2.0, 1.5), (1.0, -3.0)] {
            let dual = evaluate_formula(Dual2::variable(x, 0), Dual2::variable(y, 1));
            let step = 1e-4;
            let at = |i: f64, j: f64| evaluate_formula(x + i * step, y + j * step);
            let cross = at(1.0, 1.0) - at(1.0, -1.0) - at(-1.0, 1.0) + at(-1.0, -1.0);
            assert!((dual.value - at(0.0, 0.0)).abs() < 1e-14);
            assert!((dual.gradient[1] - (at(0.0, 1.0) - at(0.0, -1.0)) / (2.0 * step)).abs() < 1e-7);
            assert!((dual.hessian[packed_index(0, 1)] - cross / (4.0 * step * step)).abs() < 1e-6);
        }
    }

    #[test]
    fn composition_equals_direct_differentiation() {
        let [a, b, c] = [0, 1, 2].map(|index| Dual3::variable(0.4 + index as f64, index));
        let inner = [a * b.ln(), c / b];
        let outer = evaluate_formula(Dual2::variable(inner[0].value, 0), Dual2::variable(inner[1].value, 1));
        assert!((outer.compose(inner) - evaluate_formula(inner[0], inner[1])).magnitude() < 1e-12);
    }
}
