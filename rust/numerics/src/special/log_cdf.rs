//! Both tails of the standard distributions, as logarithms that stay exact far from the centre.

use super::gamma::LN_SQRT_2PI;
use crate::autodiff::Real;
use crate::simd;

/// ln P(Y <= y) and ln P(Y > y). The compiler drops the one that goes unused.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tails<T> {
    pub lower: T,
    pub upper: T,
}

impl<T: Real> Tails<T> {
    /// From one tail, which should be the smaller or near it.
    #[inline(always)]
    pub fn from_one(tail: T, is_lower: bool) -> Self {
        Self { lower: tail, upper: tail.ln_1m_exp() }.mirrored_if(!is_lower)
    }

    /// The tails of -Y at -y.
    #[inline(always)]
    pub fn mirrored(self) -> Self {
        Self { lower: self.upper, upper: self.lower }
    }

    #[inline(always)]
    pub fn mirrored_if(self, condition: bool) -> Self {
        Self::select(condition, self.mirrored(), self)
    }

    #[inline(always)]
    pub fn select(condition: bool, yes: Self, no: Self) -> Self {
        let lower = T::select(condition, yes.lower, no.lower);
        Self { lower, upper: T::select(condition, yes.upper, no.upper) }
    }

    /// The tails at a point below every possible value.
    #[inline(always)]
    pub fn below_support() -> Self {
        Self { lower: T::constant(f64::NEG_INFINITY), upper: T::constant(0.0) }
    }

    /// ln P(a < Y <= b) from the tails at a and at b, by way of whichever side does not cancel.
    #[inline(always)]
    pub fn between(self, end: Self) -> T {
        let high = self.upper.value() < end.lower.value();
        T::select(high, self.upper, end.lower).ln_sub_exp(T::select(high, end.upper, self.lower))
    }
}

/// The link of a probability.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    Logit,
    Probit,
    Cloglog,
}

impl Link {
    pub fn from_name(name: &str) -> Option<Self> {
        match name {
            "logit" => Some(Self::Logit),
            "probit" => Some(Self::Probit),
            "cloglog" => Some(Self::Cloglog),
            _ => None,
        }
    }

    /// ln p as `lower` and ln(1 - p) as `upper`. In a row loop the link should be a constant.
    #[inline(always)]
    pub fn tails<T: Real>(self, eta: T) -> Tails<T> {
        match self {
            Self::Logit => logistic(eta),
            Self::Probit => normal(eta),
            Self::Cloglog => extreme(eta),
        }
    }
}

#[inline(always)]
pub fn logistic<T: Real>(z: T) -> Tails<T> {
    Tails { lower: -(-z).softplus(), upper: -z.softplus() }
}

/// The minimum-type Gumbel distribution, 1 - exp(-e^z).
#[inline(always)]
pub fn extreme<T: Real>(z: T) -> Tails<T> {
    let hazard = simd::exp(z.value()).clamp(1e-300, 1e300);
    let slope = hazard / simd::exp_m1(hazard);
    let value = if z.value() < -40.0 { z.value() } else { (-hazard).ln_1m_exp() };
    Tails { lower: z.chain(value, slope, slope * (1.0 - hazard - slope)), upper: -z.exp() }
}

#[inline(always)]
pub fn normal<T: Real>(z: T) -> Tails<T> {
    const DENSITY_AT_ZERO: f64 = 0.398_942_280_401_432_7;
    let size = z.value().abs();
    let (scaled, gaussian_kernel) = (scaled_normal_tail(size), simd::exp(-0.5 * size * size));
    let (outer_slope, inner_slope) =
        (DENSITY_AT_ZERO / scaled, DENSITY_AT_ZERO * gaussian_kernel / (1.0 - scaled * gaussian_kernel));
    let positive = z.value() > 0.0;
    let away = z * if positive { 1.0 } else { -1.0 };
    let inner =
        away.chain(simd::ln_1p(-scaled * gaussian_kernel), inner_slope, -inner_slope * (size + inner_slope));
    let outer_curvature = if size > 1e4 { -1.0 } else { outer_slope * (size - outer_slope) };
    let outer = away.chain(simd::ln(scaled) - 0.5 * size * size, -outer_slope, outer_curvature);
    Tails { lower: outer, upper: inner }.mirrored_if(positive)
}

#[inline(always)]
pub fn ln_normal_density<T: Real>(z: T) -> T {
    z.square() * -0.5 - LN_SQRT_2PI
}

/// P(Z > x) exp(x^2 / 2) for x >= 0.
#[inline(always)]
pub fn scaled_normal_tail(x: f64) -> f64 {
    // The Chebyshev interpolant of (x + 5) times the result, in (x - 5) / (x + 5); its error is 2e-17.
    const FIT: [f64; 24] = [
        -1.4191921893580604e-10,
        -7.842796363635921e-10,
        1.322102962781694e-09,
        9.268659037027118e-09,
        -7.068045653980906e-09,
        -6.740161179772032e-08,
        3.87533092243584e-08,
        4.334561019475754e-07,
        -3.337060350835977e-07,
        -2.768861633372941e-06,
        3.979457180792049e-06,
        1.6680843519640492e-05,
        -4.976236467507681e-05,
        -5.9375585163440916e-05,
        0.0005448989774454366,
        -0.0007978694284287862,
        -0.002993376760347635,
        0.02079506680331947,
        -0.06911863870695671,
        0.16502036617018967,
        -0.31353315667128584,
        0.49530561596998063,
        -0.6653825028900568,
        0.769193049750063,
    ];
    let inverse = 1.0 / (x + 5.0);
    simd::polynomial(inverse.mul_add(-10.0, 1.0), &FIT) * inverse
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::autodiff::Dual1;

    #[test]
    fn normal_tails_agree_with_libm() {
        for z in (-3000..3000).map(|step| step as f64 / 99.0) {
            let small = 0.5 * libm::erfc(z.abs() / std::f64::consts::SQRT_2);
            let exact = if z < 0.0 { small.ln() } else { (-small).ln_1p() };
            assert!((normal(z).lower / exact - 1.0).abs() < 3e-15 * (1.0 + z * z), "at {z}");
        }
    }

    #[test]
    fn links_keep_finite_derivatives_far_out() {
        for link in [Link::Logit, Link::Probit, Link::Cloglog] {
            for eta in [-2000.0, -50.0, 0.0, 50.0, 600.0] {
                let Tails { lower, upper } = link.tails(Dual1::variable(eta, 0));
                assert!((lower.magnitude() + upper.magnitude()).is_finite(), "{link:?} at {eta}");
                assert!((lower.value.exp() + upper.value.exp() - 1.0).abs() < 1e-15);
            }
        }
    }
}
