//! An interruptible Cholesky factorisation. It recurses on halves, so nearly all work is matrix products.

use ndarray::{Array2, ArrayView2, ArrayViewMut2, Axis, s};

use super::product::{add_product, subtract_upper_product};
use super::vector::{add_scaled, dot};
use crate::simd::vectorised;
use crate::{Control, Result};

/// A block of at most this order is handled row by row.
const MAX_LEAF_ORDER: usize = if cfg!(test) { 3 } else { 32 };

/// The factor U of a positive definite matrix U'U, in the upper triangle of a matrix stored by rows.
pub struct Cholesky(Array2<f64>);

impl Cholesky {
    /// Factorises the upper triangle of `matrix`. The inner error is the index of a non-positive pivot.
    pub fn new(matrix: ArrayView2<f64>, control: &Control) -> Result<std::result::Result<Self, usize>> {
        let mut factor = matrix.as_standard_layout().into_owned();
        Ok(factorise_block(factor.view_mut(), control)?.map(|()| Self(factor)))
    }

    /// The diagonal of U.
    pub fn pivots(&self) -> impl Iterator<Item = f64> {
        self.0.diag().into_iter().copied()
    }

    /// Solves U'x = b in place.
    pub fn solve_forward(&self, values: &mut [f64]) {
        for (index, row) in self.iterate_rows().enumerate() {
            values[index] /= row[index];
            let (solved, later) = values.split_at_mut(index + 1);
            add_scaled(later, -solved[index], &row[index + 1..]);
        }
    }

    /// Solves Ux = b in place.
    pub fn solve_backward(&self, values: &mut [f64]) {
        for (index, row) in self.iterate_rows().enumerate().rev() {
            values[index] = (values[index] - dot(&row[index + 1..], &values[index + 1..])) / row[index];
        }
    }

    /// The inverse of U'U.
    pub fn invert(&self, control: &Control) -> Result<Array2<f64>> {
        let mut inverse = Array2::zeros(self.0.dim());
        invert_block(self.0.view(), inverse.view_mut(), control)?;
        Ok(inverse)
    }

    fn iterate_rows(&self) -> std::slice::ChunksExact<'_, f64> {
        self.0.as_slice().expect("the factor is stored by rows").chunks_exact(self.0.ncols().max(1))
    }
}

fn split_into_rows(matrix: ArrayViewMut2<'_, f64>) -> Vec<&mut [f64]> {
    matrix.into_outer_iter_mut().map(|row| row.into_slice().expect("rows are contiguous")).collect()
}

fn factorise_block(
    mut matrix: ArrayViewMut2<f64>,
    control: &Control,
) -> Result<std::result::Result<(), usize>> {
    if matrix.nrows() <= MAX_LEAF_ORDER {
        return Ok(factorise_leaf(&mut split_into_rows(matrix)));
    }
    let half = matrix.nrows() / 2;
    let (mut first, mut cross, second) =
        matrix.multi_slice_mut((s![..half, ..half], s![..half, half..], s![half.., half..]));
    if let Err(index) = factorise_block(first.view_mut(), control)? {
        return Ok(Err(index));
    }
    solve_block(first.view(), Direction::Forward, cross.view_mut(), control)?;
    let mut schur_complement = second;
    subtract_upper_product(schur_complement.view_mut(), cross.t(), cross.view(), control)?;
    Ok(factorise_block(schur_complement, control)?.map_err(|index| half + index))
}

fn factorise_leaf(rows: &mut [&mut [f64]]) -> std::result::Result<(), usize> {
    for index in 0..rows.len() {
        let (finished, remaining) = rows.split_at_mut(index);
        let row = &mut remaining[0][index..];
        for earlier in finished.iter() {
            add_scaled(row, -earlier[index], &earlier[index..]);
        }
        if !(row[0] > 0.0 && row[0].is_finite()) {
            return Err(index);
        }
        let pivot = row[0].sqrt();
        row.iter_mut().for_each(|entry| *entry /= pivot);
    }
    Ok(())
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    /// U'X = B.
    Forward,
    /// UX = B.
    Backward,
}

/// Overwrites `values`, which is B, with the solution X.
fn solve_block(
    factor: ArrayView2<f64>,
    direction: Direction,
    values: ArrayViewMut2<f64>,
    control: &Control,
) -> Result<()> {
    if factor.nrows() <= MAX_LEAF_ORDER {
        solve_leaf(factor, direction, &mut split_into_rows(values));
        return Ok(());
    }
    let half = factor.nrows() / 2;
    let (first, second) = (factor.slice(s![..half, ..half]), factor.slice(s![half.., half..]));
    let cross = factor.slice(s![..half, half..]);
    let (mut top, mut bottom) = values.split_at(Axis(0), half);
    if direction == Direction::Forward {
        solve_block(first, direction, top.view_mut(), control)?;
        add_product(bottom.view_mut(), -1.0, cross.t(), top.view(), control)?;
        solve_block(second, direction, bottom, control)
    } else {
        solve_block(second, direction, bottom.view_mut(), control)?;
        add_product(top.view_mut(), -1.0, cross, bottom.view(), control)?;
        solve_block(first, direction, top, control)
    }
}

fn solve_leaf(factor: ArrayView2<f64>, direction: Direction, rows: &mut [&mut [f64]]) {
    let order = rows.len();
    let coefficients = if direction == Direction::Forward { factor.t() } else { factor.view() };
    vectorised(
        #[inline(always)]
        || {
            for step in 0..order {
                let index = if direction == Direction::Forward { step } else { order - 1 - step };
                let row = std::mem::take(&mut rows[index]);
                for solved in if direction == Direction::Forward { 0..index } else { index + 1..order } {
                    add_scaled(row, -coefficients[(index, solved)], rows[solved]);
                }
                let scale = coefficients[(index, index)].recip();
                row.iter_mut().for_each(|entry| *entry *= scale);
                rows[index] = row;
            }
        },
    )
}

/// Fills `inverse`, which starts as zero, by the block form of Takahashi's recurrence.
fn invert_block(factor: ArrayView2<f64>, mut inverse: ArrayViewMut2<f64>, control: &Control) -> Result<()> {
    let order = factor.nrows();
    if order <= MAX_LEAF_ORDER {
        inverse.diag_mut().fill(1.0);
        let mut rows = split_into_rows(inverse);
        solve_leaf(factor, Direction::Forward, &mut rows);
        solve_leaf(factor, Direction::Backward, &mut rows);
        return Ok(());
    }
    let half = order / 2;
    let first_factor = factor.slice(s![..half, ..half]);
    let (mut first, mut cross, mut second) =
        inverse.multi_slice_mut((s![..half, ..half], s![..half, half..], s![half.., half..]));
    invert_block(first_factor, first.view_mut(), control)?;
    invert_block(factor.slice(s![half.., half..]), second.view_mut(), control)?;
    let mut regression = factor.slice(s![..half, half..]).as_standard_layout().into_owned();
    solve_block(first_factor, Direction::Backward, regression.view_mut(), control)?;
    add_product(cross.view_mut(), -1.0, regression.view(), second.view(), control)?;
    subtract_upper_product(first, cross.view(), regression.t(), control)?;
    for column in 0..half {
        for row in column + 1..order {
            inverse[(row, column)] = inverse[(column, row)];
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use ndarray::aview1;
    use rand::RngExt;

    use super::*;

    fn build_positive_definite(order: usize) -> Array2<f64> {
        let mut generator = crate::random::create_stream(1, &[order as u64]);
        let root = Array2::from_shape_simple_fn((order, order), || generator.random_range(-1.0..1.0));
        root.t().dot(&root) + Array2::<f64>::eye(order)
    }

    #[test]
    fn the_inverse_and_the_solves_undo_the_matrix() {
        let control = &Control::default();
        for order in 0..26 {
            let matrix = build_positive_definite(order);
            let factor = Cholesky::new(matrix.view(), control).unwrap().unwrap();
            let error = factor.invert(control).unwrap().dot(&matrix) - Array2::<f64>::eye(order);
            assert!(error.iter().all(|entry| entry.abs() < 1e-12), "order {order}");

            let expected: Vec<f64> = (0..order).map(|index| index as f64 - 3.0).collect();
            let mut values = matrix.dot(&aview1(&expected)).to_vec();
            factor.solve_forward(&mut values);
            factor.solve_backward(&mut values);
            assert!(values.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-11), "order {order}");
        }
    }

    #[test]
    fn a_negative_pivot_is_reported_by_its_index() {
        for index in 0..14 {
            let mut matrix = build_positive_definite(14);
            matrix[(index, index)] = -1.0;
            assert_eq!(Cholesky::new(matrix.view(), &Control::default()).unwrap().err(), Some(index));
        }
    }
}
