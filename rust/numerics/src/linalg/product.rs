//! Matrix products, computed in tiles so that an interrupt is handled between tiles.

use std::ops::Range;

use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayView2, ArrayViewMut2, s};

use crate::{Control, Result};

/// A product of two tiles takes about 2e9 operations. Tests use small tiles, so that matrices have several.
const TILE_SIZE: usize = if cfg!(test) { 5 } else { 1024 };
/// A triangular product of at most this order is computed in full.
const MAX_FULL_ORDER: usize = if cfg!(test) { 3 } else { 64 };

fn split_into_tiles(length: usize) -> impl Iterator<Item = Range<usize>> {
    (0..length).step_by(TILE_SIZE).map(move |start| start..length.min(start + TILE_SIZE))
}

/// Adds `scale * left * right` to `sum`.
pub fn add_product(
    mut sum: ArrayViewMut2<f64>,
    scale: f64,
    left: ArrayView2<f64>,
    right: ArrayView2<f64>,
    control: &Control,
) -> Result<()> {
    for columns in split_into_tiles(right.ncols()) {
        for rows in split_into_tiles(left.nrows()) {
            for inner in split_into_tiles(left.ncols()) {
                control.check()?;
                let left_tile = left.slice(s![rows.clone(), inner.clone()]);
                let right_tile = right.slice(s![inner, columns.clone()]);
                let mut sum_tile = sum.slice_mut(s![rows.clone(), columns.clone()]);
                general_mat_mul(scale, &left_tile, &right_tile, 1.0, &mut sum_tile);
            }
        }
    }
    Ok(())
}

/// The product `left * right`, stored by rows.
pub fn multiply(left: ArrayView2<f64>, right: ArrayView2<f64>, control: &Control) -> Result<Array2<f64>> {
    let mut product = Array2::zeros((left.nrows(), right.ncols()));
    add_product(product.view_mut(), 1.0, left, right, control)?;
    Ok(product)
}

/// Subtracts `left * right` from the upper triangle of `matrix`. The lower triangle becomes unspecified.
pub fn subtract_upper_product(
    mut matrix: ArrayViewMut2<f64>,
    left: ArrayView2<f64>,
    right: ArrayView2<f64>,
    control: &Control,
) -> Result<()> {
    if matrix.nrows() <= MAX_FULL_ORDER {
        return add_product(matrix, -1.0, left, right, control);
    }
    let half = matrix.nrows() / 2;
    let (top, bottom) = (left.slice(s![..half, ..]), left.slice(s![half.., ..]));
    let (first, second) = (right.slice(s![.., ..half]), right.slice(s![.., half..]));
    subtract_upper_product(matrix.slice_mut(s![..half, ..half]), top, first, control)?;
    add_product(matrix.slice_mut(s![..half, half..]), -1.0, top, second, control)?;
    subtract_upper_product(matrix.slice_mut(s![half.., half..]), bottom, second, control)
}
