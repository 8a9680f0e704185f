//! The interface of a family, and the loops that evaluate it on a block of rows.

use epiknot_numerics::autodiff::{BLOCK, Dual, Lane, Real, row_block};
use epiknot_numerics::simd::vectorised;
use epiknot_numerics::special::Tails;

/// A response, and its number of trials, which only the binomial family reads.
#[derive(Clone, Copy, Debug)]
pub struct Point {
    pub y: f64,
    pub trials: f64,
}

/// `eta` holds mu, sigma and nu on their link scales; those that the family lacks are ignored.
/// The point must lie inside the support, except that a count may be -1 in `log_tails`.
pub trait Distribution {
    fn log_density<T: Real>(at: Point, eta: [T; 3]) -> T;

    fn log_tails<T: Real>(at: Point, eta: [T; 3]) -> Tails<T>;
}

/// Up to [`BLOCK`] rows, with one lane of `eta` for each parameter of the family.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub y: &'a [f64],
    /// One trial a row if absent.
    pub trials: Option<&'a [f64]>,
    pub eta: &'a [Lane],
}

impl<'a> Rows<'a> {
    /// The slices cut to known lengths, which frees the row loop of bounds checks.
    #[inline(always)]
    fn trim_slices(self, parameters: usize) -> (&'a [f64], &'a [f64], &'a [Lane]) {
        let count = self.y.len().min(BLOCK);
        (&self.y[..count], &self.trials.unwrap_or(&[1.0; BLOCK])[..count], &self.eta[..parameters])
    }
}

#[inline(always)]
fn load_variables<const N: usize, const H: usize>(eta: &[Lane], row: usize) -> [Dual<N, H>; 3] {
    [
        Dual::variable(eta[0][row], 0),
        Dual::variable(eta[1.min(N - 1)][row], 1),
        Dual::variable(eta[2.min(N - 1)][row], 2),
    ]
}

pub(super) fn fill_log_density<D: Distribution, const N: usize, const H: usize>(
    rows: Rows,
    out: &mut [Lane],
) {
    vectorised(
        #[inline(always)]
        || {
            let (y, trials, eta) = rows.trim_slices(N);
            let out = &mut out[..row_block::lane_count(N)];
            for row in 0..y.len() {
                let at = Point { y: y[row], trials: trials[row] };
                D::log_density(at, load_variables::<N, H>(eta, row)).store(out, row);
            }
        },
    )
}

pub(super) fn fill_log_tails<D: Distribution, const N: usize, const H: usize>(
    rows: Rows,
    lower: &mut [Lane],
    upper: &mut [Lane],
) {
    vectorised(
        #[inline(always)]
        || {
            let (y, trials, eta) = rows.trim_slices(N);
            let (lower, upper) =
                (&mut lower[..row_block::lane_count(N)], &mut upper[..row_block::lane_count(N)]);
            for row in 0..y.len() {
                let at = Point { y: y[row], trials: trials[row] };
                let tails = D::log_tails(at, load_variables::<N, H>(eta, row));
                tails.lower.store(lower, row);
                tails.upper.store(upper, row);
            }
        },
    )
}
