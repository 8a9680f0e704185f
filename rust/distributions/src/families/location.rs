//! Families in which the response, or its logarithm, has a location and a scale.

use super::distribution::{Distribution, Point};
use epiknot_numerics::autodiff::Real;
use epiknot_numerics::simd;
use epiknot_numerics::special::Tails;
use epiknot_numerics::special::incomplete::{ln_student_density, student};
use epiknot_numerics::special::log_cdf::{extreme, ln_normal_density, logistic, normal};

/// The standardised response z, and ln dz/dy.
#[inline(always)]
fn standardise<T: Real>(y: f64, mu: T, ln_sigma: T) -> (T, T) {
    ((-mu + y) * (-ln_sigma).exp(), -ln_sigma)
}

#[inline(always)]
fn standardise_log<T: Real>(y: f64, mu: T, ln_sigma: T) -> (T, T) {
    let ln_y = simd::ln(y);
    let (z, ln_slope) = standardise(ln_y, mu, ln_sigma);
    (z, ln_slope - ln_y)
}

/// For e^z = (y / scale)^shape.
#[inline(always)]
pub(super) fn standardise_power<T: Real>(y: f64, ln_scale: T, ln_shape: T) -> (T, T) {
    standardise_log(y, ln_scale, -ln_shape)
}

macro_rules! location_scale {
    ($($(#[$doc:meta])* $name:ident: $standardise:ident, |$z:ident| $density:expr, $tails:expr;)*) => {$(
        $(#[$doc])*
        pub struct $name;

        impl Distribution for $name {
            #[inline(always)]
            fn log_density<T: Real>(at: Point, [mu, sigma, _]: [T; 3]) -> T {
                let ($z, ln_slope) = $standardise(at.y, mu, sigma);
                $density + ln_slope
            }

            #[inline(always)]
            fn log_tails<T: Real>(at: Point, [mu, sigma, _]: [T; 3]) -> Tails<T> {
                let ($z, _) = $standardise(at.y, mu, sigma);
                $tails
            }
        }
    )*};
}

location_scale! {
    /// The mean and ln(standard deviation).
    Normal: standardise, |z| ln_normal_density(z), normal(z);
    /// The mean and ln(standard deviation) of ln y.
    LogNormal: standardise_log, |z| ln_normal_density(z), normal(z);
    /// The mean and ln(scale).
    Logistic: standardise, |z| z - z.softplus() * 2.0, logistic(z);
    /// The mode and ln(scale); skewed to the left.
    GumbelMin: standardise, |z| z - z.exp(), extreme(z);
    /// The mode and ln(scale); skewed to the right.
    GumbelMax: standardise, |z| -z - (-z).exp(), extreme(-z).mirrored();
    /// ln(scale) and ln(shape).
    Weibull: standardise_power, |z| z - z.exp(), extreme(z);
    /// The log-logistic distribution: ln(median) and ln(shape).
    Fisk: standardise_power, |z| z - z.softplus() * 2.0, logistic(z);
}

/// The centre, ln(scale) and ln(degrees of freedom).
pub struct StudentT;

impl Distribution for StudentT {
    #[inline(always)]
    fn log_density<T: Real>(at: Point, [mu, sigma, nu]: [T; 3]) -> T {
        let (z, ln_slope) = standardise(at.y, mu, sigma);
        ln_student_density(z, nu.exp()) + ln_slope
    }

    #[inline(always)]
    fn log_tails<T: Real>(at: Point, [mu, sigma, nu]: [T; 3]) -> Tails<T> {
        student(standardise(at.y, mu, sigma).0, nu.exp())
    }
}
