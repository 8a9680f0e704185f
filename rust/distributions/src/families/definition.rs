//! The fields of a row in the table of families.

use super::distribution::Point;
use crate::quantiles::Base;
use epiknot_numerics::simd;
use epiknot_numerics::special::Link;

/// Lower and upper limits.
pub type Interval = (f64, f64);

/// All that defines a family, apart from its density and tails.
pub struct Definition {
    pub name: &'static str,
    /// The code in R's gamlss or GJRM. Rows that differ only in their link share it.
    pub r_name: &'static str,
    /// The links of mu, sigma and nu.
    pub links: &'static [&'static str],
    /// A continuous support excludes its limits; a discrete one includes them.
    pub support: Interval,
    /// How to draw from a continuous family. A discrete family has none.
    pub sampling: Option<Sampling>,
    pub(super) scale: Scale,
    /// See `Family::compute_start`.
    pub(super) start: fn(f64, f64) -> [f64; 3],
}

/// The map from a base variable z to the response x. `cython/transforms.pxi` implements each.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum Transform {
    /// x = centre + scale z.
    Linear,
    /// x = centre exp(scale z).
    Exponential,
    /// x = centre (1 + a scale z)^(1 / a).
    BoxCox,
    /// x = centre + scale sinh z.
    Hyperbolic,
    /// logit x = logit centre + z.
    Logit,
}

/// A continuous family as a transform of a base distribution.
pub struct Sampling {
    pub base: Base,
    pub transform: Transform,
    /// The open intervals of mu, sigma and nu in which `convert_parameters` does not overflow.
    pub parameter_ranges: &'static [Interval],
    /// Overwrites the columns mu, sigma, nu and a spare one with the transform's centre and scale and the
    /// base distribution's shapes a and b. Only `Base::Extreme` and `Base::Burr` take a negative scale.
    pub convert_parameters: fn([&mut [f64]; 4]),
}

/// The transformation of the response to about the scale of mu's predictor, for least-squares starting values.
#[derive(Clone, Copy)]
pub enum Scale {
    Identity,
    Log,
    Count,
    Odds,
    Probability(Link),
}

impl Scale {
    #[inline(always)]
    pub fn apply(self, Point { y, trials }: Point) -> f64 {
        let proportion = || (y + 0.5) / (trials + 1.0);
        match self {
            Self::Identity => y,
            Self::Log => simd::ln(y),
            Self::Count => simd::ln(y + 0.5),
            Self::Odds => simd::ln(y / (1.0 - y)),
            Self::Probability(Link::Logit) => simd::ln(proportion() / (1.0 - proportion())),
            Self::Probability(Link::Probit) => 0.6 * simd::ln(proportion() / (1.0 - proportion())),
            Self::Probability(Link::Cloglog) => simd::ln(-simd::ln_1p(-proportion())),
        }
    }
}
