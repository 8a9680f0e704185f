//! The interface between the engine and a model's log-likelihood.

use std::ops::Range;

use epiknot_numerics::autodiff::Lane;

pub trait Likelihood: Sync {
    /// Fills `row_block::lane_count(eta.len())` lanes with the weighted log-likelihood of up to `BLOCK` rows and
    /// its derivatives. Derivatives in a predictor are not read past that predictor's rows.
    fn evaluate(&self, rows: Range<usize>, eta: &[Lane], out: &mut [Lane]);

    /// The maximum change of a predictor in one step, as a root mean square over rows. A limit keeps a shape
    /// parameter out of regions where the likelihood is flat.
    fn max_step(&self, _predictor: usize) -> f64 {
        f64::INFINITY
    }
}
