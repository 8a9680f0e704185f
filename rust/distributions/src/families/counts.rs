//! Families for counts. A `*_kernel` is the part of the log probability that depends on mu.

use super::distribution::{Distribution, Point};
use epiknot_numerics::autodiff::Real;
use epiknot_numerics::simd;
use epiknot_numerics::special::gamma::{ln_gamma, ln_gamma_ratio};
use epiknot_numerics::special::log_cdf::logistic;
use epiknot_numerics::special::{Link, Tails, incomplete};

#[inline(always)]
pub fn poisson_kernel<T: Real>(y: f64, ln_mean: T) -> T {
    ln_mean * y - ln_mean.exp()
}

/// The variance is mean + sigma mean^2.
#[inline(always)]
pub fn negative_binomial_kernel<T: Real>(y: f64, ln_mean: T, ln_sigma: T) -> T {
    ln_mean * y - ((-ln_sigma).exp() + y) * (ln_mean + ln_sigma).softplus()
}

#[inline(always)]
pub fn binomial_kernel<T: Real>(Point { y, trials }: Point, link: Link, eta: T) -> T {
    let (probability, zero) = (link.tails(eta), T::constant(0.0));
    T::select(y > 0.0, probability.lower * y, zero)
        + T::select(y < trials, probability.upper * (trials - y), zero)
}

/// ln(mean).
pub struct Poisson;

impl Distribution for Poisson {
    #[inline(always)]
    fn log_density<T: Real>(at: Point, [mu, ..]: [T; 3]) -> T {
        poisson_kernel(at.y, mu) - ln_gamma(at.y + 1.0)
    }

    #[inline(always)]
    fn log_tails<T: Real>(at: Point, [mu, ..]: [T; 3]) -> Tails<T> {
        if at.y < 0.0 {
            return Tails::below_support();
        }
        let ln_shape = simd::ln_1p(at.y);
        incomplete::gamma(T::constant(ln_shape), mu - ln_shape).mirrored()
    }
}

/// ln(mean) and ln(sigma), where the variance is mean + sigma mean^2.
pub struct NegativeBinomial;

impl Distribution for NegativeBinomial {
    #[inline(always)]
    fn log_density<T: Real>(at: Point, [mu, sigma, _]: [T; 3]) -> T {
        negative_binomial_kernel(at.y, mu, sigma) + ln_gamma_ratio((-sigma).exp(), at.y)
            - ln_gamma(at.y + 1.0)
    }

    #[inline(always)]
    fn log_tails<T: Real>(at: Point, [mu, sigma, _]: [T; 3]) -> Tails<T> {
        if at.y < 0.0 {
            return Tails::below_support();
        }
        incomplete::beta((-sigma).exp(), T::constant(at.y + 1.0), logistic(-mu - sigma))
    }
}

/// The probability of a success through a link, given as `{ Link::Logit as u8 }`.
pub struct Binomial<const LINK: u8>;

impl<const LINK: u8> Binomial<LINK> {
    const LINK: Link = [Link::Logit, Link::Probit, Link::Cloglog][LINK as usize];
}

impl<const LINK: u8> Distribution for Binomial<LINK> {
    #[inline(always)]
    fn log_density<T: Real>(at: Point, [mu, ..]: [T; 3]) -> T {
        let Point { y, trials } = at;
        let ln_combinations = ln_gamma(trials + 1.0) - ln_gamma(y + 1.0) - ln_gamma(trials - y + 1.0);
        binomial_kernel(at, Self::LINK, mu) + if y > 0.0 && y < trials { ln_combinations } else { 0.0 }
    }

    #[inline(always)]
    fn log_tails<T: Real>(Point { y, trials }: Point, [mu, ..]: [T; 3]) -> Tails<T> {
        if y < 0.0 || y >= trials {
            return Tails::below_support().mirrored_if(y >= trials);
        }
        let failure = Self::LINK.tails(mu).mirrored();
        incomplete::beta(T::constant(trials - y), T::constant(y + 1.0), failure)
    }
}

/// Binomial with one trial, which needs no factorials.
pub struct Bernoulli<const LINK: u8>;

impl<const LINK: u8> Distribution for Bernoulli<LINK> {
    #[inline(always)]
    fn log_density<T: Real>(at: Point, [mu, ..]: [T; 3]) -> T {
        binomial_kernel(Point { trials: 1.0, ..at }, Binomial::<LINK>::LINK, mu)
    }

    #[inline(always)]
    fn log_tails<T: Real>(at: Point, [mu, ..]: [T; 3]) -> Tails<T> {
        let edge = Tails::below_support().mirrored_if(at.y > 0.0);
        Tails::select(at.y == 0.0, Binomial::<LINK>::LINK.tails(mu).mirrored(), edge)
    }
}
