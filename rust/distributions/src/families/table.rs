//! The table of families: the one definition that the kernels, the sampler and Python read.

use super::definition::Scale::{self, *};
use super::definition::{Definition, Interval, Sampling, Transform};
use super::distribution::{Rows, fill_log_density, fill_log_tails};
use super::{counts, location, skewed};
use crate::quantiles::Base;
use epiknot_numerics::autodiff::Lane;
use epiknot_numerics::simd;
use epiknot_numerics::special::Link;

macro_rules! families {
    ($(
        $variant:ident: $distribution:ty $(| $single:ty)?,
        $name:literal $r_name:literal [$($link:literal),+], $support:expr,
        $scale:expr, $start:expr, $sampling:expr;
    )*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Family {
            $($variant,)*
        }

        impl Family {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub const fn definition(self) -> &'static Definition {
                match self {
                    $(Self::$variant => &Definition {
                        name: $name,
                        r_name: $r_name,
                        links: &[$($link),+],
                        support: $support,
                        sampling: $sampling,
                        scale: $scale,
                        start: $start,
                    },)*
                }
            }

            /// Fills `row_block::lane_count(self.parameter_count())` lanes with the log density and its derivatives.
            pub fn log_density(self, rows: Rows, out: &mut [Lane]) {
                match self {
                    $(Self::$variant => {
                        $(if rows.trials.is_none() {
                            return fill_log_density::<$single, 1, 1>(rows, out);
                        })?
                        const N: usize = Family::$variant.parameter_count();
                        fill_log_density::<$distribution, N, { N * (N + 1) / 2 }>(rows, out)
                    })*
                }
            }

            /// Likewise for ln P(Y <= y) and ln P(Y > y).
            pub fn log_tails(self, rows: Rows, lower: &mut [Lane], upper: &mut [Lane]) {
                match self {
                    $(Self::$variant => {
                        $(if rows.trials.is_none() {
                            return fill_log_tails::<$single, 1, 1>(rows, lower, upper);
                        })?
                        const N: usize = Family::$variant.parameter_count();
                        fill_log_tails::<$distribution, N, { N * (N + 1) / 2 }>(rows, lower, upper)
                    })*
                }
            }
        }
    };
}

/// Builds a [`Sampling`] whose row formula is compiled into a vectorised loop.
macro_rules! sampling {
    ($base:ident, $transform:ident, $ranges:expr, |$parameters:pat_param| $arguments:expr) => {
        Some(Sampling {
            base: Base::$base,
            transform: Transform::$transform,
            parameter_ranges: &$ranges,
            convert_parameters: |[centre, scale, a, b]| {
                simd::vectorised(
                    #[inline(always)]
                    move || {
                        for (((centre, scale), a), b) in centre.iter_mut().zip(scale).zip(a).zip(b) {
                            let $parameters = [*centre, *scale, *a];
                            [*centre, *scale, *a, *b] = $arguments;
                        }
                    },
                )
            },
        })
    };
}

const REAL: Interval = (f64::NEG_INFINITY, f64::INFINITY);
const POSITIVE: Interval = (0.0, f64::INFINITY);
const UNIT: Interval = (0.0, 1.0);
/// Outside these, exp(x) or the fourth power of x overflows.
const EXPONENT: Interval = (-700.0, 700.0);
const SQUARABLE: Interval = (1e-75, 1e75);

const LOGIT: u8 = Link::Logit as u8;
const PROBIT: u8 = Link::Probit as u8;
const CLOGLOG: u8 = Link::Cloglog as u8;

// Each row has the variant and its distribution (and a faster one for a single trial); the name, R's code,
// the links and the support; the scale and the starting values; and how to draw from it.
families! {
    Normal: location::Normal, "normal" "NO" ["identity", "log"], REAL,
        Identity, |_, sd| [0.0, sd.ln(), 0.0],
        sampling!(Normal, Linear, [REAL, POSITIVE], |[mu, sigma, _]| [mu, sigma, 0.0, 0.0]);
    LogNormal: location::LogNormal, "lognormal" "LOGNO" ["identity", "log"], POSITIVE,
        Log, |_, sd| [0.0, sd.ln(), 0.0],
        sampling!(Normal, Exponential, [EXPONENT, POSITIVE],
            |[mu, sigma, _]| [simd::exp(mu), sigma, 0.0, 0.0]);
    Logistic: location::Logistic, "logistic" "LO" ["identity", "log"], REAL,
        Identity, |_, sd| [0.0, (0.55 * sd).ln(), 0.0],
        sampling!(Logistic, Linear, [REAL, POSITIVE], |[mu, sigma, _]| [mu, sigma, 0.0, 0.0]);
    GumbelMin: location::GumbelMin, "gumbel_min" "GU" ["identity", "log"], REAL,
        Identity, |_, sd| [0.45 * sd, (0.78 * sd).ln(), 0.0],
        sampling!(Extreme, Linear, [REAL, POSITIVE], |[mu, sigma, _]| [mu, sigma, 0.0, 0.0]);
    GumbelMax: location::GumbelMax, "gumbel_max" "RG" ["identity", "log"], REAL,
        Identity, |_, sd| [-0.45 * sd, (0.78 * sd).ln(), 0.0],
        sampling!(Extreme, Linear, [REAL, POSITIVE], |[mu, sigma, _]| [mu, -sigma, 0.0, 0.0]);
    Weibull: location::Weibull, "weibull" "WEI" ["log", "log"], POSITIVE,
        Log, |_, sd| [0.45 * sd, -(0.78 * sd).ln(), 0.0],
        sampling!(Extreme, Exponential, [POSITIVE, POSITIVE], |[mu, sigma, _]| [mu, 1.0 / sigma, 0.0, 0.0]);
    Gamma: skewed::Gamma, "gamma" "GA" ["log", "log"], POSITIVE,
        Log, |_, sd| [0.5 * sd.min(2.0).powi(2), sd.ln(), 0.0],
        sampling!(Gamma, Exponential, [POSITIVE, SQUARABLE],
            |[mu, sigma, _]| [mu, 1.0, 1.0 / (sigma * sigma), 0.0]);
    InverseGaussian: skewed::InverseGaussian, "inverse_gaussian" "IG" ["log", "log"], POSITIVE,
        Log, |mean, sd| [0.5 * sd.min(2.0).powi(2), sd.ln() - 0.5 * mean, 0.0],
        sampling!(InverseGaussian, Exponential, [SQUARABLE, SQUARABLE],
            |[mu, sigma, _]| [mu, 1.0, mu * (sigma * sigma), 0.0]);
    StudentT: location::StudentT, "student_t" "TF" ["identity", "log", "log"], REAL,
        Identity, |_, sd| [0.0, (0.85 * sd).ln(), 2.0],
        sampling!(Student, Hyperbolic, [REAL, POSITIVE, POSITIVE], |[mu, sigma, nu]| {
            let df = nu.min(1e18); // the normal distribution, to the last digit
            [mu, sigma * df.sqrt(), df, 0.0]
        });
    BoxCox: skewed::BoxCox, "bccg" "BCCG" ["identity", "log", "identity"], POSITIVE,
        Identity, |mean, sd| [0.0, (sd / mean).min(1.0).ln(), 0.5],
        sampling!(Normal, BoxCox, [POSITIVE, POSITIVE, REAL],
            |[mu, sigma, nu]| [mu, sigma, if nu.abs() < 1e-30 { 1e-30 } else { nu }, 0.0]);
    Fisk: location::Fisk, "fisk" "FISK" ["log", "log"], POSITIVE,
        Log, |_, sd| [0.0, -(0.55 * sd).ln(), 0.0],
        sampling!(Logistic, Exponential, [POSITIVE, POSITIVE], |[mu, sigma, _]| [mu, 1.0 / sigma, 0.0, 0.0]);
    Dagum: skewed::Dagum, "dagum" "DAGUM" ["log", "log", "log"], POSITIVE,
        Log, |_, sd| [0.0, -(0.55 * sd).ln(), 0.0],
        sampling!(Burr, Exponential, [POSITIVE; 3], |[mu, sigma, nu]| [mu, -1.0 / sigma, nu, 0.0]);
    SinghMaddala: skewed::SinghMaddala, "singh_maddala" "SM" ["log", "log", "log"], POSITIVE,
        Log, |_, sd| [0.0, -(0.55 * sd).ln(), 0.0],
        sampling!(Burr, Exponential, [POSITIVE; 3], |[mu, sigma, nu]| [mu, 1.0 / sigma, nu, 0.0]);
    Beta: skewed::Beta, "beta" "BE" ["logit", "logit"], UNIT,
        Odds, |_, sd| [0.0, (0.5 * sd).ln(), 0.0],
        sampling!(Beta, Logit, [UNIT, (SQUARABLE.0, 1.0)], |[mu, sigma, _]| {
            let total = (1.0 - sigma) * (1.0 + sigma) / (sigma * sigma);
            [mu, 1.0, mu * total, (1.0 - mu) * total]
        });
    Binomial: counts::Binomial<LOGIT> | counts::Bernoulli<LOGIT>, "binomial" "BI" ["logit"], POSITIVE,
        Probability(Link::Logit), |_, _| [0.0; 3], None;
    BinomialProbit: counts::Binomial<PROBIT> | counts::Bernoulli<PROBIT>,
        "binomial_probit" "BI" ["probit"], POSITIVE,
        Probability(Link::Probit), |_, _| [0.0; 3], None;
    BinomialCloglog: counts::Binomial<CLOGLOG> | counts::Bernoulli<CLOGLOG>,
        "binomial_cloglog" "BI" ["cloglog"], POSITIVE,
        Probability(Link::Cloglog), |_, _| [0.0; 3], None;
    Poisson: counts::Poisson, "poisson" "PO" ["log"], POSITIVE,
        Count, |_, _| [0.0; 3], None;
    NegativeBinomial: counts::NegativeBinomial, "negative_binomial" "NBI" ["log", "log"], POSITIVE,
        Count, |_, sd| [0.0, 2.0 * sd.clamp(0.1, 1.5).ln(), 0.0], None;
}

impl Family {
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|family| family.name() == name)
    }

    pub fn name(self) -> &'static str {
        self.definition().name
    }

    /// The number of parameters: mu, then sigma, then nu.
    pub const fn parameter_count(self) -> usize {
        self.definition().links.len()
    }

    pub fn is_discrete(self) -> bool {
        self.definition().sampling.is_none()
    }

    pub fn scale(self) -> Scale {
        self.definition().scale
    }

    /// Starting values: an offset for mu's predictor, and the predictors of sigma and nu. `mean` is that of
    /// the response and `sd` that of the least-squares residuals, both on [`Self::scale`].
    pub fn compute_start(self, mean: f64, sd: f64) -> [f64; 3] {
        (self.definition().start)(mean, sd)
    }
}
