//! The other continuous families, for responses that are positive or between 0 and 1.

use super::distribution::{Distribution, Point};
use super::location::standardise_power;
use epiknot_numerics::autodiff::Real;
use epiknot_numerics::simd;
use epiknot_numerics::special::gamma::{ln_beta, ln_gamma_kernel};
use epiknot_numerics::special::log_cdf::{extreme, ln_normal_density, logistic, normal};
use epiknot_numerics::special::{Tails, incomplete};

/// ln(mean) and ln(coefficient of variation).
pub struct Gamma;

impl Distribution for Gamma {
    #[inline(always)]
    fn log_density<T: Real>(at: Point, [mu, sigma, _]: [T; 3]) -> T {
        let ln_y = simd::ln(at.y);
        ln_gamma_kernel(sigma * -2.0, -mu + ln_y) - ln_y
    }

    #[inline(always)]
    fn log_tails<T: Real>(at: Point, [mu, sigma, _]: [T; 3]) -> Tails<T> {
        incomplete::gamma(sigma * -2.0, -mu + simd::ln(at.y))
    }
}

/// ln(mean) and ln(sigma), where the variance is sigma^2 mean^3.
pub struct InverseGaussian;

impl Distribution for InverseGaussian {
    #[inline(always)]
    fn log_density<T: Real>(at: Point, [mu, sigma, _]: [T; 3]) -> T {
        let ln_y = simd::ln(at.y);
        let z = (-mu + ln_y).exp_m1() * (-sigma - 0.5 * ln_y).exp();
        ln_normal_density(z) - sigma - 1.5 * ln_y
    }

    #[inline(always)]
    fn log_tails<T: Real>(at: Point, [mu, sigma, _]: [T; 3]) -> Tails<T> {
        let ln_y = simd::ln(at.y);
        let (excess, scale) = ((-mu + ln_y).exp_m1(), (-sigma - 0.5 * ln_y).exp());
        let direct = normal(excess * scale);
        let reflected = normal((excess + 2.0) * scale).upper + (-mu - sigma * 2.0).exp() * 2.0;
        let is_lower = excess.value() < 0.0;
        let tail =
            T::select(is_lower, direct.lower.ln_add_exp(reflected), direct.upper.ln_sub_exp(reflected));
        Tails::from_one(tail, is_lower)
    }
}

/// Cole and Green's Box-Cox family: mu near the median, ln(sigma) and the power nu.
pub struct BoxCox;

impl BoxCox {
    /// ln(y / mu), the normal score, and the tails of the normal at the score's one finite limit.
    #[inline(always)]
    fn scores<T: Real>(y: f64, [mu, sigma, nu]: [T; 3]) -> (T, T, Tails<T>) {
        let (ln_ratio, precision) = (-mu.ln() + simd::ln(y), (-sigma).exp());
        let limit = precision / (nu * nu.value().signum());
        let limit = T::select(limit.value() < 1e6, limit, T::constant(1e6));
        (ln_ratio, ln_ratio * (nu * ln_ratio).exp_relative() * precision, normal(limit))
    }
}

impl Distribution for BoxCox {
    #[inline(always)]
    fn log_density<T: Real>(at: Point, eta @ [_, sigma, nu]: [T; 3]) -> T {
        let (ln_ratio, z, limit) = Self::scores(at.y, eta);
        ln_normal_density(z) + nu * ln_ratio - sigma - limit.lower - simd::ln(at.y)
    }

    #[inline(always)]
    fn log_tails<T: Real>(at: Point, eta @ [_, _, nu]: [T; 3]) -> Tails<T> {
        let (_, z, limit) = Self::scores(at.y, eta);
        // A negative power puts the limit above the scores: mirror it to below.
        let sign = nu.value().signum();
        let untruncated = normal(z * sign);
        let is_lower = z.value() * sign < 0.0;
        let tail =
            T::select(is_lower, untruncated.lower.ln_sub_exp(limit.upper), untruncated.upper) - limit.lower;
        Tails::from_one(tail, is_lower == (sign > 0.0))
    }
}

/// Survival (1 + (y / mu)^sigma)^-nu, with a log link for each parameter.
pub struct SinghMaddala;

#[inline(always)]
fn ln_burr_density<T: Real>(z: T, ln_power: T) -> T {
    ln_power - (-z).softplus() - ln_power.exp() * z.softplus()
}

impl Distribution for SinghMaddala {
    #[inline(always)]
    fn log_density<T: Real>(at: Point, [mu, sigma, nu]: [T; 3]) -> T {
        let (z, ln_slope) = standardise_power(at.y, mu, sigma);
        ln_burr_density(z, nu) + ln_slope
    }

    #[inline(always)]
    fn log_tails<T: Real>(at: Point, [mu, sigma, nu]: [T; 3]) -> Tails<T> {
        extreme(standardise_power(at.y, mu, sigma).0.ln_softplus() + nu)
    }
}

/// Distribution function (1 + (y / mu)^-sigma)^-nu, with a log link for each parameter.
pub struct Dagum;

impl Distribution for Dagum {
    #[inline(always)]
    fn log_density<T: Real>(at: Point, [mu, sigma, nu]: [T; 3]) -> T {
        let (z, ln_slope) = standardise_power(at.y, mu, sigma);
        ln_burr_density(-z, nu) + ln_slope
    }

    #[inline(always)]
    fn log_tails<T: Real>(at: Point, [mu, sigma, nu]: [T; 3]) -> Tails<T> {
        extreme((-standardise_power(at.y, mu, sigma).0).ln_softplus() + nu).mirrored()
    }
}

/// logit(mean) and logit(sigma), where the variance is sigma^2 mean (1 - mean).
pub struct Beta;

impl Beta {
    #[inline(always)]
    fn shapes<T: Real>(mu: T, sigma: T) -> (T, T) {
        let (odds, mean) = ((-sigma).exp(), logistic(mu));
        let total = odds * (odds + 2.0);
        (total * mean.lower.exp(), total * mean.upper.exp())
    }
}

impl Distribution for Beta {
    #[inline(always)]
    fn log_density<T: Real>(at: Point, [mu, sigma, _]: [T; 3]) -> T {
        let (a, b) = Self::shapes(mu, sigma);
        (a - 1.0) * simd::ln(at.y) + (b - 1.0) * simd::ln_1p(-at.y) - ln_beta(a, b)
    }

    #[inline(always)]
    fn log_tails<T: Real>(at: Point, [mu, sigma, _]: [T; 3]) -> Tails<T> {
        let (a, b) = Self::shapes(mu, sigma);
        let logs = Tails { lower: T::constant(simd::ln(at.y)), upper: T::constant(simd::ln_1p(-at.y)) };
        incomplete::beta(a, b, logs)
    }
}
