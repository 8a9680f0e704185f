//! The likelihood of one response that may be censored and truncated.

use std::ops::Range;

use epiknot_distributions::families::{Family, Rows};
use epiknot_numerics::autodiff::{BLOCK, Dual, Lane, Real, row_block};
use epiknot_numerics::simd::vectorised;
use epiknot_numerics::special::Tails;

use crate::likelihood::Likelihood;

type Jets = [Lane; row_block::lane_count(3)];

/// For each row the range (lower, upper]. A bound at or beyond the boundary of the support must be infinite.
#[derive(Clone, Copy)]
pub struct Ranges<'a> {
    pub lower: &'a [f64],
    pub upper: &'a [f64],
}

/// Evaluation is fastest when rows with the same type of censoring are contiguous.
#[derive(Clone, Copy)]
pub struct Response<'a> {
    pub family: Family,
    /// NaN in a row that is known only to lie in its `censoring` range.
    pub y: &'a [f64],
    pub trials: Option<&'a [f64]>,
    pub weights: Option<&'a [f64]>,
    pub censoring: Option<Ranges<'a>>,
    pub truncation: Option<Ranges<'a>>,
}

impl Response<'_> {
    fn slice_rows<'a>(&'a self, y: &'a [f64], rows: &Range<usize>, eta: &'a [Lane]) -> Rows<'a> {
        Rows { y: &y[rows.clone()], trials: self.trials.map(|trials| &trials[rows.clone()]), eta }
    }

    /// The log probability of each row's range.
    fn compute_log_probability(&self, ranges: Ranges, rows: &Range<usize>, eta: &[Lane]) -> Jets {
        let mut tails = [[[[0.0; BLOCK]; row_block::lane_count(3)]; 2]; 2];
        let bounds = [ranges.lower, ranges.upper];
        let bounded = bounds.map(|end| end[rows.clone()].iter().any(|value| value.is_finite()));
        for (side, [below, above]) in tails.iter_mut().enumerate().filter(|(side, _)| bounded[*side]) {
            self.family.log_tails(self.slice_rows(bounds[side], rows, eta), below, above);
        }
        let bounds = bounds.map(|end| &end[rows.clone()]);
        match eta.len() {
            1 => compute_log_between::<1, 1>(bounds, &tails),
            2 => compute_log_between::<2, 3>(bounds, &tails),
            _ => compute_log_between::<3, 6>(bounds, &tails),
        }
    }
}

fn compute_log_between<const N: usize, const H: usize>(
    [lower, upper]: [&[f64]; 2],
    tails: &[[Jets; 2]; 2],
) -> Jets {
    let mut out = [[0.0; BLOCK]; row_block::lane_count(3)];
    vectorised(
        #[inline(always)]
        || {
            let count = lower.len().min(BLOCK);
            let (lower, upper, below_support) =
                (&lower[..count], &upper[..count], Tails::<Dual<N, H>>::below_support());
            for row in 0..count {
                let start =
                    Tails { lower: Dual::load(&tails[0][0], row), upper: Dual::load(&tails[0][1], row) };
                let end =
                    Tails { lower: Dual::load(&tails[1][0], row), upper: Dual::load(&tails[1][1], row) };
                let (has_start, has_end) = (lower[row].is_finite(), upper[row].is_finite());
                let one_sided = Dual::select(
                    has_start,
                    start.upper,
                    Tails::select(has_end, end, below_support.mirrored()).lower,
                );
                Dual::select(has_start & has_end, start.between(end), one_sided).store(&mut out, row);
            }
        },
    );
    out
}

impl Likelihood for Response<'_> {
    fn evaluate(&self, rows: Range<usize>, eta: &[Lane], out: &mut [Lane]) {
        let y = &self.y[rows.clone()];
        let censored = self.censoring.map_or(0, |_| y.iter().filter(|y| y.is_nan()).count());
        if censored < y.len() {
            self.family.log_density(self.slice_rows(self.y, &rows, eta), out);
        }
        if let Some(ranges) = self.censoring.filter(|_| censored > 0) {
            for (lane, log_probability) in
                out.iter_mut().zip(&self.compute_log_probability(ranges, &rows, eta))
            {
                for ((value, &log_probability), y) in lane.iter_mut().zip(log_probability).zip(y) {
                    *value = if y.is_nan() { log_probability } else { *value };
                }
            }
        }
        if let Some(ranges) = self.truncation {
            let log_normaliser = self.compute_log_probability(ranges, &rows, eta);
            out.as_flattened_mut()
                .iter_mut()
                .zip(log_normaliser.as_flattened())
                .for_each(|(value, log_normaliser)| *value -= log_normaliser);
        }
        if let Some(weights) = self.weights {
            for lane in out {
                lane.iter_mut().zip(&weights[rows.clone()]).for_each(|(value, weight)| *value *= weight);
            }
        }
    }

    fn max_step(&self, predictor: usize) -> f64 {
        if predictor == 0 { f64::INFINITY } else { 2.0 }
    }
}
