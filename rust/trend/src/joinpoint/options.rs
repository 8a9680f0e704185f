//! The settings of a joinpoint fit.

use super::problem::Layout;

#[derive(Clone, Copy)]
pub enum Selection {
    Bic,
    Bic3,
    WeightedBic,
    Permutation { permutations: usize, alpha: f64, seed: u64 },
}

impl Selection {
    fn get_resample_count(self) -> usize {
        if let Self::Permutation { permutations, .. } = self { permutations } else { 0 }
    }
}

pub struct Options {
    pub layout: Layout,
    pub min_knots: usize,
    /// NCI's default for the length of the series, if none is given.
    pub max_knots: Option<usize>,
    pub selection: Selection,
    /// The errors' autocorrelation; estimated, if none is given.
    pub rho: Option<f64>,
    /// Whether the slopes' standard errors come from lines fitted without the jump, as in NCI's program.
    pub slope_errors_omit_jump: bool,
}

impl Options {
    pub(super) fn get_max_knots(&self, observations: usize) -> usize {
        self.max_knots.unwrap_or((observations.saturating_sub(2) / 5).min(7)).max(self.min_knots)
    }

    /// The steps of progress that fitting a series will report.
    pub fn count_progress_steps(&self, observations: usize) -> usize {
        1 + self.selection.get_resample_count() * (self.get_max_knots(observations) - self.min_knots)
    }
}
