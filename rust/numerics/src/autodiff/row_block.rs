//! A block of rows, stored quantity by quantity so that loops over its rows vectorise.
//!
//! A dual number in `n` variables takes [`lane_count`]`(n)` lanes: its value, gradient and packed Hessian.

use super::{Dual, Real, packed_index};

/// The maximum number of rows in a block.
pub const BLOCK: usize = 256;

/// One quantity for each row of a block.
pub type Lane = [f64; BLOCK];

pub const fn lane_count(variables: usize) -> usize {
    1 + variables + variables * (variables + 1) / 2
}

pub const fn gradient_lane(i: usize) -> usize {
    1 + i
}

pub const fn hessian_lane(variables: usize, i: usize, j: usize) -> usize {
    1 + variables + packed_index(i, j)
}

/// Slice the lanes to `count(N)` and cap the rows at [`BLOCK`] before a loop that calls these:
/// that removes the bounds checks, which would keep it from vectorising.
impl<const N: usize, const H: usize> Dual<N, H> {
    #[inline(always)]
    pub fn load(lanes: &[Lane], row: usize) -> Self {
        let mut dual = Self::constant(lanes[0][row]);
        unroll!(i < N => dual.gradient[i] = lanes[1 + i][row]);
        unroll!(k < H => dual.hessian[k] = lanes[1 + N + k][row]);
        dual
    }

    #[inline(always)]
    pub fn store(self, lanes: &mut [Lane], row: usize) {
        lanes[0][row] = self.value;
        unroll!(i < N => lanes[1 + i][row] = self.gradient[i]);
        unroll!(k < H => lanes[1 + N + k][row] = self.hessian[k]);
    }
}
