//! The base distributions, evaluated in logs at one point. Each has a concave log density.

use super::density::{self, LogDensity, TailTerms};
use epiknot_numerics::autodiff::Real;
use epiknot_numerics::simd::vectorised;
use epiknot_numerics::special::gamma::{LN_SQRT_2PI, stirling_error};
use epiknot_numerics::special::{Tails, incomplete, log_cdf};

/// Past this curvature at the mode, the saddlepoint tail is accurate to 1e-9 and continued fractions are slow.
pub const SADDLEPOINT_CURVATURE: f64 = 1e5;

/// The distribution of a standardised variable z, with shapes a and b.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Base {
    Normal,
    /// Survival exp(-e^z).
    Extreme,
    Logistic,
    /// Survival (1 + e^z)^-a.
    Burr,
    /// The logarithm of a gamma variable with mean 1 and shape a.
    Gamma,
    /// The logarithm of an inverse Gaussian variable with mean 1 and variance a.
    InverseGaussian,
    /// asinh(t / sqrt a), where t has a degrees of freedom.
    Student,
    /// The logit of a beta(a, b) variable, minus that of its mean.
    Beta,
}

impl Base {
    /// Whether quantiles need iteration, or a table for each shape.
    pub fn is_iterative(self) -> bool {
        matches!(self, Self::Gamma | Self::InverseGaussian | Self::Student | Self::Beta)
    }

    /// The unnormalised log density and the terms of a tail. In a loop, `self` should be a constant.
    #[inline(always)]
    pub(super) fn evaluate_iterative(self, a: f64, b: f64, z: f64) -> (LogDensity, TailTerms) {
        match self {
            Self::Gamma => density::evaluate_gamma(a, z),
            Self::Student => density::evaluate_student(a, z),
            Self::Beta => density::evaluate_beta(a, b, z),
            _ => density::evaluate_inverse_gaussian(a, z),
        }
    }
}

/// A base distribution with its shapes and the logarithm of its normalising constant.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Shape {
    pub base: Base,
    pub a: f64,
    pub b: f64,
    pub log_constant: f64,
}

/// The log density and both log tails at a point.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Evaluation {
    pub density: LogDensity,
    pub log_below: f64,
    pub log_above: f64,
}

/// ln(1 - p) from ln p. For one value, the standard library is faster than `simd`.
pub(super) fn log_complement(log_p: f64) -> f64 {
    if log_p < -0.05 { (1.0 - log_p.exp()).ln() } else { (-log_p.clamp(-1.0, 0.0).exp_m1()).ln() }
}

#[inline(never)]
fn compute_stirling_error(x: f64) -> f64 {
    vectorised(
        #[inline(always)]
        || stirling_error(x),
    )
}

#[inline(never)]
fn compute_normal_tails(z: f64) -> Tails<f64> {
    let scaled = vectorised(
        #[inline(always)]
        || log_cdf::scaled_normal_tail(z.abs()),
    );
    complete_tails(scaled.ln() - 0.5 * z * z, z <= 0.0)
}

fn complete_tails(log_tail: f64, is_lower: bool) -> Tails<f64> {
    let complement = if log_tail < -40.0 { 0.0 } else { log_complement(log_tail) };
    Tails { lower: log_tail, upper: complement }.mirrored_if(!is_lower)
}

impl Shape {
    pub const NORMAL: Self = Self { base: Base::Normal, a: 0.0, b: 0.0, log_constant: -LN_SQRT_2PI };

    pub fn new(base: Base, a: f64, b: f64) -> Self {
        let error = compute_stirling_error;
        let log_constant = match base {
            Base::Gamma => 0.5 * a.ln() - error(a),
            Base::InverseGaussian => -0.5 * a.ln(),
            Base::Student => 0.5 * a.ln() - 2.0 * error(0.5 * a) + error(a),
            Base::Beta => 0.5 * (a * b / (a + b)).ln() - error(a) - error(b) + error(a + b),
            _ => 0.0,
        };
        Self {
            base,
            a: if base == Base::Logistic { 1.0 } else { a },
            b,
            log_constant: log_constant - LN_SQRT_2PI,
        }
    }

    #[inline(never)]
    pub fn evaluate(&self, z: f64) -> Evaluation {
        let second_order =
            |value, slope, curvature| LogDensity { value, slope, curvature, third: 0.0, fourth: 0.0 };
        let (density, tails) = match self.base {
            _ if z.is_infinite() => (
                second_order(f64::NEG_INFINITY, -z, f64::INFINITY),
                Tails::below_support().mirrored_if(z > 0.0),
            ),
            Base::Normal => (second_order(log_cdf::ln_normal_density(z), -z, 1.0), compute_normal_tails(z)),
            Base::Extreme => {
                let hazard = z.exp();
                let lower = if z < -37.0 { z } else { log_complement(-hazard) };
                (second_order(z - hazard, 1.0 - hazard, hazard), Tails { lower, upper: -hazard })
            }
            Base::Logistic | Base::Burr => {
                let (a, softplus) = (self.a, compute_softplus(z));
                let hazard = (a + 1.0) * (z - softplus).exp();
                let lower = if z < -600.0 { z + a.ln() } else { log_complement(-a * softplus) };
                let value = a.ln() + z - (a + 1.0) * softplus;
                (
                    second_order(value, 1.0 - hazard, hazard * (-softplus).exp()),
                    Tails { lower, upper: -a * softplus },
                )
            }
            _ => self.evaluate_iterative(z),
        };
        Evaluation { density, log_below: tails.lower, log_above: tails.upper }
    }

    fn evaluate_iterative(&self, z: f64) -> (LogDensity, Tails<f64>) {
        let Self { base, a, b, log_constant } = *self;
        let (kernel, terms) = vectorised(
            #[inline(always)]
            move || base.evaluate_iterative(a, b, z),
        );
        let density = LogDensity { value: kernel.value + log_constant, ..kernel };
        if density.value == f64::NEG_INFINITY {
            return (density, complete_tails(density.value, terms.is_lower));
        }
        let (mode_curvature, skew) = match base {
            Base::Gamma => (a, 1.0),
            Base::Beta => (a * (b / (a + b)), (b - a) / (a + b)),
            _ => (0.0, 0.0),
        };
        if mode_curvature > SADDLEPOINT_CURVATURE && z.abs() < 0.1 {
            return (density, compute_saddlepoint_tails(&kernel, z, mode_curvature, skew));
        }
        let ratio = terms.factor
            * match base {
                Base::Gamma => incomplete::gamma_tail_ratio(terms.a, terms.x, terms.is_lower),
                Base::InverseGaussian => 1.0,
                _ => incomplete::beta_tail_ratio(terms.a, terms.b, terms.x, terms.y),
            };
        let log_tail = if terms.offset > 0.0 {
            (terms.offset + density.value.exp() * ratio).ln()
        } else {
            density.value + ratio.ln()
        };
        (density, complete_tails(log_tail, terms.is_lower))
    }
}

#[inline(never)]
pub(super) fn compute_softplus(x: f64) -> f64 {
    vectorised(
        #[inline(always)]
        || x.softplus(),
    )
}

/// Barndorff-Nielsen's r*. `kernel.value` is the log density minus its value at the mode.
fn compute_saddlepoint_tails(kernel: &LogDensity, z: f64, mode_curvature: f64, skew: f64) -> Tails<f64> {
    let signed_root = (-2.0 * kernel.value).max(0.0).sqrt().copysign(z);
    let correction = if signed_root.abs() < 0.01 {
        skew / (3.0 * mode_curvature.sqrt())
    } else {
        (-kernel.slope / (mode_curvature.sqrt() * signed_root)).ln() / signed_root
    };
    compute_normal_tails(signed_root + correction)
}
