//! Eight floats handled as one value; inside `vectorised` each operation is a vector instruction.

use std::ops::{Add, AddAssign, BitAnd, BitOr, Div, Mul, Neg, Sub, SubAssign};

pub const WIDTH: usize = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(align(64))]
pub struct Lanes(pub [f64; WIDTH]);

/// All bits set in the lanes where a comparison holds.
#[derive(Clone, Copy)]
pub struct Mask([i64; WIDTH]);

// Not `array::from_fn`, which may stay a call and so be compiled for the baseline CPU, nor a loop: see `unroll`.
macro_rules! each_lane {
    ($lane:ident => $value:expr) => {
        each_lane!(@each $lane, $value, 0 1 2 3 4 5 6 7)
    };
    (@each $lane:ident, $value:expr, $($index:literal)*) => {
        [$({
            let $lane: usize = $index;
            $value
        }),*]
    };
}

macro_rules! operator {
    ($type:ident, $trait:ident, $method:ident) => {
        impl $trait for $type {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(each_lane!(lane => self.0[lane].$method(other.0[lane])))
            }
        }
    };
}

macro_rules! arithmetic {
    ($trait:ident, $method:ident) => {
        operator!(Lanes, $trait, $method);
        impl $trait<f64> for Lanes {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: f64) -> Self {
                self.$method(Self::splat(other))
            }
        }
    };
}

arithmetic!(Add, add);
arithmetic!(Sub, sub);
arithmetic!(Mul, mul);
arithmetic!(Div, div);
operator!(Mask, BitAnd, bitand);
operator!(Mask, BitOr, bitor);

impl Neg for Lanes {
    type Output = Self;
    #[inline(always)]
    fn neg(self) -> Self {
        Self(each_lane!(lane => -self.0[lane]))
    }
}

impl AddAssign for Lanes {
    #[inline(always)]
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl SubAssign for Lanes {
    #[inline(always)]
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}

impl Lanes {
    pub const ZERO: Self = Self([0.0; WIDTH]);
    pub const ONE: Self = Self([1.0; WIDTH]);
    pub const INFINITY: Self = Self([f64::INFINITY; WIDTH]);

    #[inline(always)]
    pub const fn splat(value: f64) -> Self {
        Self([value; WIDTH])
    }

    /// The element indices of vector number `block` in an array of vectors.
    #[inline(always)]
    pub fn from_block_index(block: usize) -> Self {
        Self::splat((block * WIDTH) as f64) + Self(each_lane!(lane => lane as f64))
    }

    /// `self * factor + addend`.
    #[inline(always)]
    pub fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(each_lane!(lane => self.0[lane].mul_add(factor.0[lane], addend.0[lane])))
    }

    #[inline(always)]
    pub fn less_than(self, other: Self) -> Mask {
        Mask(each_lane!(lane => -i64::from(self.0[lane] < other.0[lane])))
    }

    /// The lesser value; `self` where `other` is NaN.
    #[inline(always)]
    pub fn min(self, other: Self) -> Self {
        other.less_than(self).select(other, self)
    }

    /// The greater value; `self` where `other` is NaN.
    #[inline(always)]
    pub fn max(self, other: Self) -> Self {
        self.less_than(other).select(other, self)
    }

    /// `e^x` and `e^-x`, to 12 digits, with x clamped to [-200, 200] so that products of three stay finite.
    /// The bound and the shared even and odd terms make the pair cheaper than one [`super::exp`].
    #[inline(always)]
    pub fn exp_pair(self) -> (Self, Self) {
        const ROUNDER: f64 = 1.5 * (1u64 << 52) as f64;
        const EVEN: [f64; 6] = [1.0 / 3628800.0, 1.0 / 40320.0, 1.0 / 720.0, 1.0 / 24.0, 0.5, 1.0];
        const ODD: [f64; 5] = [1.0 / 362880.0, 1.0 / 5040.0, 1.0 / 120.0, 1.0 / 6.0, 1.0];
        let x = self.min(Self::splat(200.0)).max(Self::splat(-200.0));
        let shifted = x.mul_add(Self::splat(std::f64::consts::LOG2_E), Self::splat(ROUNDER));
        let remainder = (shifted - ROUNDER).mul_add(Self::splat(-std::f64::consts::LN_2), x);
        let square = remainder * remainder;
        let even = Self(each_lane!(lane => super::polynomial(square.0[lane], &EVEN)));
        let odd = remainder * Self(each_lane!(lane => super::polynomial(square.0[lane], &ODD)));
        let (up, down) = (even + odd, even - odd);
        (
            Self(
                each_lane!(lane => f64::from_bits(up.0[lane].to_bits().wrapping_add(shifted.0[lane].to_bits() << 52))),
            ),
            Self(
                each_lane!(lane => f64::from_bits(down.0[lane].to_bits().wrapping_sub(shifted.0[lane].to_bits() << 52))),
            ),
        )
    }

    /// The first of [`Self::exp_pair`].
    #[inline(always)]
    pub fn exp(self) -> Self {
        self.exp_pair().0
    }

    #[inline(always)]
    pub fn ln(self) -> Self {
        Self(each_lane!(lane => super::ln(self.0[lane])))
    }

    #[inline(always)]
    pub fn sqrt(self) -> Self {
        Self(each_lane!(lane => self.0[lane].sqrt()))
    }

    #[inline(always)]
    pub fn copysign(self, other: Self) -> Self {
        Self(each_lane!(lane => self.0[lane].copysign(other.0[lane])))
    }

    #[inline(always)]
    pub fn sum(self) -> f64 {
        self.0.iter().sum()
    }

    #[inline(always)]
    pub fn reduce_min(self) -> f64 {
        let minimum = |a: f64, b: f64| if b < a { b } else { a };
        let [a, b, c, d, e, f, g, h] = self.0;
        minimum(minimum(minimum(a, e), minimum(c, g)), minimum(minimum(b, f), minimum(d, h)))
    }
}

impl Mask {
    #[inline(always)]
    pub fn select(self, if_true: Lanes, if_false: Lanes) -> Lanes {
        Lanes(each_lane!(lane => if self.0[lane] != 0 { if_true.0[lane] } else { if_false.0[lane] }))
    }

    #[inline(always)]
    pub fn any(self) -> bool {
        let [a, b, c, d, e, f, g, h] = self.0;
        a | b | c | d | e | f | g | h != 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pair_of_exponentials_agrees_with_the_standard_library() {
        for step in -25_000..25_000 {
            let x = f64::from(step) / 99.7;
            let (up, down) = Lanes::splat(x).exp_pair();
            let exact = x.clamp(-200.0, 200.0).exp();
            assert!(
                (up.0[0] / exact - 1.0).abs() < 1e-12 && (down.0[7] * exact - 1.0).abs() < 1e-12,
                "at {x}"
            );
        }
    }
}
