//! The settings of a segmented or OKLS fit.

use super::family::Family;

/// The progress steps that one number of knots reports.
pub(super) const STEPS_PER_FIT: usize = 50;

/// A default search always tries this many knots, if the series is long enough.
const INITIAL_MAX_KNOTS: usize = 7;
const MAX_KNOTS: usize = 30;

/// A test for one more knot.
#[derive(Clone, Copy)]
pub enum TestKind {
    Davies,
    Score,
}

#[derive(Clone)]
pub struct Options {
    pub family: Family,
    /// The covariates' names, for messages.
    pub names: Vec<String>,
    /// The minimum number of distinct values of x in a segment.
    pub min_points: usize,
    pub min_knots: usize,
    /// A default for the length of the series, if none is given.
    pub max_knots: Option<usize>,
    /// Locations to try as additional starting values.
    pub start: Vec<f64>,
    /// Knots that are given and not estimated, in increasing order; empty for a search.
    pub fixed_knots: Vec<f64>,
    pub selection: Selection,
    pub alpha: f64,
}

#[derive(Clone, Copy)]
pub enum Selection {
    Bic,
    Bic3,
    /// Adds knots while this test finds a need for one more.
    Sequential(TestKind),
    OklsWald,
    OklsResampled {
        resamples: usize,
        seed: u64,
    },
}

impl Options {
    /// The most knots that a search may try.
    pub(super) fn get_max_knots(&self, rows: usize) -> usize {
        let is_okls = matches!(self.selection, Selection::OklsWald | Selection::OklsResampled { .. });
        let default_max = if is_okls { rows / 4 } else { rows.saturating_sub(2) / 5 };
        self.max_knots.unwrap_or(default_max.clamp(1, MAX_KNOTS)).max(self.min_knots)
    }

    /// The number of knots past which a search continues only while the data need more.
    pub(super) fn get_initial_max_knots(&self, rows: usize) -> usize {
        self.get_max_knots(rows).min(self.max_knots.unwrap_or(INITIAL_MAX_KNOTS)).max(self.min_knots)
    }

    /// The steps of progress that fitting a series will report.
    pub fn count_progress_steps(&self, rows: usize) -> usize {
        let resamples =
            if let Selection::OklsResampled { resamples, .. } = self.selection { resamples } else { 0 };
        STEPS_PER_FIT * (self.get_initial_max_knots(rows) + 1 - self.min_knots) + resamples
    }
}
