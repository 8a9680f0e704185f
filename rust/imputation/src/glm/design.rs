//! The standardised design matrix of some rows, stored in blocks that fit in the cache.

use epiknot_numerics::autodiff::{BLOCK, Lane};
use epiknot_numerics::linalg::dot;
use epiknot_numerics::simd::{Lanes, WIDTH, vectorised};
use epiknot_numerics::{Control, Result};

use super::Design;

/// One column of a block. Single precision doubles the speed, and its error in centred values is far below
/// the sampling error. Sums over blocks are in double precision.
pub type Column = [f32; BLOCK];

/// The number of independent partial sums, which hide the latency of a fused multiply-add.
const STRIDE: usize = 4 * WIDTH;

/// A matrix whose first column is the intercept. The last block is padded with arbitrary finite rows.
pub struct BlockMatrix {
    pub column_count: usize,
    values: Vec<Column>,
}

impl BlockMatrix {
    fn new(row_count: usize, column_count: usize) -> Self {
        Self { column_count, values: vec![[1.0; BLOCK]; row_count.div_ceil(BLOCK) * column_count] }
    }

    pub fn iterate_blocks(&self) -> std::slice::ChunksExact<'_, Column> {
        self.values.chunks_exact(self.column_count)
    }

    fn set_column(&mut self, index: usize, values: &[f64], factor: f64) {
        for (block, values) in self.values.chunks_exact_mut(self.column_count).zip(values.chunks(BLOCK)) {
            block[index].iter_mut().zip(values).for_each(|(target, value)| *target = (value * factor) as f32);
        }
    }
}

/// Returns the matrices of `design.fit_rows` and `design.missing_rows`, scaled as in Gelman et al. (2008): in the
/// fitted rows each column has mean 0, and a range of 1 if it has two values or else a standard deviation of 0.5.
/// A column that is constant in the fitted rows becomes 0.
pub fn standardise_design(design: &Design, control: &Control) -> Result<[BlockMatrix; 2]> {
    let [mut fitted, mut missing] = [design.fit_rows, design.missing_rows]
        .map(|rows| BlockMatrix::new(rows.len(), design.columns.len() + 1));
    let mut values = Vec::new();
    for (index, column) in design.columns.iter().enumerate() {
        control.check()?;
        let origin = column[design.fit_rows[0] as usize];
        values.clear();
        values.extend(design.fit_rows.iter().map(|&row| column[row as usize] - origin));
        let (mean, scale) = centre_values(&mut values);
        let factor = if scale > 0.0 { scale.recip() } else { 0.0 };
        fitted.set_column(index + 1, &values, factor);
        values.clear();
        values.extend(design.missing_rows.iter().map(|&row| column[row as usize] - origin - mean));
        missing.set_column(index + 1, &values, factor);
    }
    Ok([fitted, missing])
}

/// Subtracts the mean from `values`, of which the first is 0. Returns the mean and the scale.
fn centre_values(values: &mut [f64]) -> (f64, f64) {
    let count = values.len() as f64;
    vectorised(
        #[inline(always)]
        || {
            let (mut total, mut other, mut has_two_values) = (0.0, 0.0, true);
            for chunk in values.chunks(BLOCK) {
                total += dot(chunk, &[1.0; BLOCK]);
                if other == 0.0 {
                    other = chunk.iter().copied().find(|&value| value != 0.0).unwrap_or(0.0);
                }
                has_two_values = has_two_values
                    && chunk.iter().fold(true, |all, &value| all & ((value == 0.0) | (value == other)));
            }
            let mean = total / count;
            values.iter_mut().for_each(|value| *value -= mean);
            (mean, if has_two_values { other.abs() } else { 2.0 * (dot(values, values) / count).sqrt() })
        },
    )
}

/// Writes `block` times each successive run of `coefficients` to a lane of `eta`.
pub fn compute_predictors(block: &[Column], coefficients: &[f64], eta: &mut [Lane]) {
    vectorised(
        #[inline(always)]
        || {
            for (lane, coefficients) in eta.iter_mut().zip(coefficients.chunks(block.len())) {
                for (index, target) in lane.as_chunks_mut::<STRIDE>().0.iter_mut().enumerate() {
                    let mut sums = [0.0_f32; STRIDE];
                    for (column, &coefficient) in block.iter().zip(coefficients) {
                        let values = &column.as_chunks::<STRIDE>().0[index];
                        for row in 0..STRIDE {
                            sums[row] = values[row].mul_add(coefficient as f32, sums[row]);
                        }
                    }
                    for row in 0..STRIDE {
                        target[row] = sums[row].into();
                    }
                }
            }
        },
    )
}

/// Adds to `totals` the inner product of each of `columns` with `weights` times `factors`.
pub fn accumulate_products(columns: &[Column], weights: &Lane, factors: &Column, totals: &mut [f64]) {
    vectorised(
        #[inline(always)]
        || {
            let mut weighted = *factors;
            for row in 0..BLOCK {
                weighted[row] *= weights[row] as f32;
            }
            for (column, total) in columns.iter().zip(totals) {
                let mut sums = [0.0_f32; STRIDE];
                for (values, weighted) in
                    column.as_chunks::<STRIDE>().0.iter().zip(weighted.as_chunks::<STRIDE>().0)
                {
                    for row in 0..STRIDE {
                        sums[row] = values[row].mul_add(weighted[row], sums[row]);
                    }
                }
                let mut lanes = Lanes::ZERO;
                for lane in 0..WIDTH {
                    let first_half = sums[lane] + sums[lane + WIDTH];
                    lanes.0[lane] = (first_half + (sums[lane + 2 * WIDTH] + sums[lane + 3 * WIDTH])).into();
                }
                *total += lanes.sum();
            }
        },
    )
}
