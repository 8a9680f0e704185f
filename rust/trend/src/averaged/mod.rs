//! Bayesian averaging over joinpoint models and the errors' autocorrelation.
//!
//! The model is `z = a + b x + jump + sum of d[j] max(x - t[j], 0) + e`, with AR(1) errors of dispersion `phi`.
//! The coefficients and `phi` are integrated out, and a Metropolis chain visits the knots `t`, `rho`, and the
//! prior variance `g phi` of each `d[j]`.

mod chain;
mod design;
mod dispersion;
mod draws;
mod factor;
mod quantities;

pub use draws::Draws;
pub use quantities::{Quantity, Summary};

use crate::joinpoint::{Layout, Series};
use chain::Chain;
use design::Design;
use epiknot_numerics::{Control, Result};

const BURN_IN_STEPS: usize = 1000;
const MIN_STEPS: usize = 12_000;
const MIN_THINNING: usize = 2;
/// A chain whose effective sample size is too low continues with up to this multiple of its initial thinning.
const MAX_THINNING_FACTOR: usize = 16;
/// The tail effective sample size that Vehtari et al. (2021) recommend.
const TARGET_EFFECTIVE_SIZE: f64 = 400.0;

/// The knots that are averaged over.
#[derive(Clone, Copy)]
pub enum KnotPrior {
    /// Those of the fit, with flat priors on their changes of slope.
    FixedLocations,
    /// As many as the fit has, anywhere.
    FixedCount,
    /// At least `min_count`. The prior's own maximum applies if it exceeds `max_count`.
    Free { min_count: usize, max_count: usize },
}

pub struct Options {
    pub layout: Layout,
    pub knot_prior: KnotPrior,
    /// Averaged over, if `None`.
    pub rho: Option<f64>,
    /// Whether the weights are inverse variances, so that the dispersion is at least 1.
    pub has_dispersion_floor: bool,
    pub draw_count: usize,
    pub seed: u64,
}

/// Draws curves from the posterior. The chain starts at `knots`, which are those of the selected model.
pub fn sample_posterior(
    series: Series,
    knots: &[f64],
    options: &Options,
    control: &Control,
) -> Result<Draws> {
    let design = Design::new(series, knots, options)?;
    if design.df < 1 {
        return Ok(Draws::new(design.scale, options.seed));
    }
    let mut chain = Chain::new(&design, options);
    chain.advance(BURN_IN_STEPS);
    let thinning = MIN_STEPS.div_ceil(options.draw_count).max(MIN_THINNING);
    let target = TARGET_EFFECTIVE_SIZE.min(options.draw_count as f64 / 4.0);
    let mut draws = Draws::new(design.scale, options.seed);
    let mut factor = 1;
    loop {
        draws.reset(options.draw_count);
        for _ in 0..options.draw_count {
            control.check()?;
            chain.advance(thinning * factor);
            chain.append_draw(&mut draws);
        }
        draws.effective_size = draws.estimate_effective_size();
        if draws.effective_size >= target || factor == MAX_THINNING_FACTOR {
            break;
        }
        factor = (factor * (target / draws.effective_size).ceil().max(2.0) as usize).min(MAX_THINNING_FACTOR);
    }
    Ok(draws)
}
