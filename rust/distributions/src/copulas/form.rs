//! The interface of an unrotated copula, and the block of points at which it is evaluated.
//!
//! a and b are the log odds of u and v, and s is the linear predictor of the copula's parameter.

use epiknot_numerics::autodiff::{BLOCK, Dual1, Dual3, Lane, row_block};
use epiknot_numerics::simd::vectorised;
use epiknot_numerics::special::Tails;

/// A value with its derivatives in a, b and s.
pub type Jets = [Lane; row_block::lane_count(3)];
/// A value with its derivatives in one variable: s, unless the points say b.
pub type Slopes = [Lane; row_block::lane_count(1)];

/// Up to [`BLOCK`] rows. An unrotated copula sees each of a, b and s times its sign.
#[derive(Clone, Copy)]
pub struct Points<'a> {
    values: [&'a Lane; 3],
    signs: [f64; 3],
    /// Which of the three a corner is differentiated in.
    variable_index: usize,
    count: usize,
    /// Whether a corner may be accurate to only six digits, which suffices for a draw.
    pub is_approximate: bool,
}

impl<'a> Points<'a> {
    pub fn new(a: &'a Lane, b: &'a Lane, s: &'a Lane, count: usize) -> Self {
        Self { values: [a, b, s], signs: [1.0; 3], variable_index: 2, count, is_approximate: false }
    }

    pub fn approximate_if(self, is_approximate: bool) -> Self {
        Self { is_approximate, ..self }
    }

    pub fn differentiated_in_b(self) -> Self {
        Self { variable_index: 1, ..self }
    }

    #[inline(always)]
    pub fn is_differentiated_in_s(self) -> bool {
        self.variable_index == 2
    }

    #[inline(always)]
    pub fn rows(self) -> std::ops::Range<usize> {
        0..self.count.min(BLOCK)
    }

    #[inline(always)]
    pub fn get(self, index: usize, row: usize) -> f64 {
        self.values[index][row] * self.signs[index]
    }

    #[inline(always)]
    pub fn dual(self, index: usize, row: usize) -> Dual1 {
        Dual1::variable(self.values[index][row], usize::from(index != self.variable_index))
            * self.signs[index]
    }

    pub fn with_signs(self, signs: [f64; 3]) -> Self {
        Self { signs: [0, 1, 2].map(|index| self.signs[index] * signs[index]), ..self }
    }

    pub fn swapped(self) -> Self {
        let ([a, b, s], [first, second, third]) = (self.values, self.signs);
        Self {
            values: [b, a, s],
            signs: [second, first, third],
            variable_index: [1, 0, 2][self.variable_index],
            ..self
        }
    }

    /// `formula` of a, b and s in each row.
    #[inline(always)]
    pub fn map(self, formula: impl Fn(f64, f64, f64) -> f64) -> Lane {
        vectorised(
            #[inline(always)]
            move || {
                let ([a, b, s], signs, mut out) = (self.values, self.signs, [0.0; BLOCK]);
                for row in self.rows() {
                    out[row] = formula(a[row] * signs[0], b[row] * signs[1], s[row] * signs[2]);
                }
                out
            },
        )
    }

    /// Stores one tail of `conditional` for each row.
    #[inline(always)]
    pub fn fill(
        self,
        above: bool,
        out: &mut Jets,
        conditional: impl Fn(Dual3, Dual3, Dual3) -> Tails<Dual3>,
    ) {
        vectorised(
            #[inline(always)]
            || {
                let ([a, b, s], signs) = ([*self.values[0], *self.values[1], *self.values[2]], self.signs);
                let (mut jets, above) = (*out, above);
                for row in self.rows() {
                    let a = Dual3::variable(a[row], 0) * signs[0];
                    let b = Dual3::variable(b[row], 1) * signs[1];
                    let s = Dual3::variable(s[row], 2) * signs[2];
                    conditional(a, b, s).mirrored_if(above).lower.store(&mut jets, row);
                }
                *out = jets;
            },
        )
    }
}

/// The quantity from which a copula draws V given U: by rejection, or by inversion.
#[derive(Clone, Copy, PartialEq)]
pub enum Proposal {
    /// ln P(U <= u | V = v), without derivatives.
    AcceptanceProbability,
    /// The log odds of V at which P(V <= v | U = u) has the log odds b.
    ConditionalQuantile,
}

/// An unrotated copula, which is symmetric in U and V.
pub trait Form: Send + Sync {
    /// ln P(U <= u | V = v), or ln P(U > u | V = v) if `above`.
    fn conditional(&self, at: Points, above: bool, out: &mut Jets);

    /// ln P(U <= u, V <= v), with each inequality reversed where `above` says so.
    fn corner(&self, at: Points, above: [bool; 2], out: &mut Slopes);

    /// What [`Self::compute_proposal`] returns.
    fn proposal_kind(&self) -> Proposal;

    fn compute_proposal(&self, at: Points, above: bool) -> Lane;
}
