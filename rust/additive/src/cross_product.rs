//! Weighted cross products of two terms' tables.

use epiknot_numerics::linalg::{add_scaled, multiply};
use epiknot_numerics::simd::vectorised;
use epiknot_numerics::{Control, Result};
use ndarray::{Array2, ArrayView2, ShapeBuilder};

use crate::terms::Table;

const MAX_TILES: usize = 1 << 13;
/// The number of multiplications between two checks for a stop request.
const PRODUCTS_PER_CHECK: usize = 1 << 24;

#[derive(Clone, Copy)]
#[repr(align(32))]
struct Run([f64; 4]);

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Tile([f64; 16]);

/// Sums for a spline are stored separately for each start column, since overlapping stores stall the CPU.
enum SumStorage {
    Scalars(Vec<f64>),
    /// By the first table's column and the second's start.
    Runs(Vec<Run>),
    /// By both starts.
    Tiles(Vec<Tile>),
}

/// A' W B for two tables, summed over as many calls as are needed.
pub struct CrossSums<'a> {
    a: &'a Table,
    b: &'a Table,
    swapped: bool,
    store: SumStorage,
}

impl<'a> CrossSums<'a> {
    pub fn new(a: &'a Table, b: &'a Table) -> Self {
        // The inner loop runs along the second table's rows, and is fastest for a spline's four values.
        let rank = |table: &Table| if table.width == 4 { 12 } else { table.width };
        let swapped = rank(a) > rank(b);
        let (a, b) = if swapped { (b, a) } else { (a, b) };
        let size = a.columns * b.columns;
        let store = match (a.width, b.width) {
            (4, 4) if size <= MAX_TILES && a.starts.len().max(b.starts.len()) > size => {
                SumStorage::Tiles(vec![Tile([0.0; 16]); size])
            }
            (_, 4) if size <= 2 * MAX_TILES => SumStorage::Runs(vec![Run([0.0; 4]); size]),
            _ => SumStorage::Scalars(vec![0.0; size]),
        };
        Self { a, b, swapped, store }
    }

    pub fn add(
        &mut self,
        a_codes: &[u32],
        b_codes: &[u32],
        weights: &[f64],
        control: &Control,
    ) -> Result<()> {
        let chunk_size = (PRODUCTS_PER_CHECK / (self.a.width * self.b.width).max(1)).max(1);
        for (start, chunk) in (0..).step_by(chunk_size).zip(weights.chunks(chunk_size)) {
            control.check()?;
            self.add_chunk(&a_codes[start..], &b_codes[start..], chunk);
        }
        Ok(())
    }

    fn add_chunk(&mut self, a_codes: &[u32], b_codes: &[u32], weights: &[f64]) {
        let (a_codes, b_codes) = if self.swapped { (b_codes, a_codes) } else { (a_codes, b_codes) };
        let (a, b) = (self.a, self.b);
        vectorised(
            #[inline(always)]
            || {
                let rows = a_codes
                    .iter()
                    .zip(b_codes)
                    .zip(weights)
                    .map(|((&i, &j), &w)| (i as usize, j as usize, w));
                let (a_starts, a_values, b_starts, b_values) =
                    (&a.starts[..], &a.values[..], &b.starts[..], &b.values[..]);
                let (a_runs, b_runs, columns) =
                    (a_values.as_chunks::<4>().0, b_values.as_chunks::<4>().0, b.columns);
                let block_index = |i: usize, j: usize| a_starts[i] as usize * columns + b_starts[j] as usize;
                match (&mut self.store, a.width, b.width) {
                    (SumStorage::Tiles(tiles), ..) => {
                        let tiles = &mut tiles[..];
                        for (i, j, weight) in rows {
                            let (left, right, tile) =
                                (a_runs[i], b_runs[j].map(|x| weight * x), &mut tiles[block_index(i, j)].0);
                            *tile = std::array::from_fn(|k| tile[k] + left[k / 4] * right[k % 4]);
                        }
                    }
                    (SumStorage::Runs(runs), 1, _) => {
                        let runs = &mut runs[..];
                        for (i, j, weight) in rows {
                            add_run(&mut runs[block_index(i, j)].0, weight * a_values[i], b_runs[j]);
                        }
                    }
                    (SumStorage::Runs(runs), width, _) => {
                        let runs = &mut runs[..];
                        for (i, j, weight) in rows {
                            let (block_index, right_values) = (block_index(i, j), b_runs[j]);
                            for (step, value) in a_values[i * width..][..width].iter().enumerate() {
                                add_run(
                                    &mut runs[block_index + step * columns].0,
                                    weight * value,
                                    right_values,
                                );
                            }
                        }
                    }
                    (SumStorage::Scalars(sums), 1, 1) => {
                        let sums = &mut sums[..];
                        for (i, j, weight) in rows {
                            sums[block_index(i, j)] += weight * a_values[i] * b_values[j];
                        }
                    }
                    (SumStorage::Scalars(sums), 1, 4) => {
                        let sums = &mut sums[..];
                        for (i, j, weight) in rows {
                            let run = sums[block_index(i, j)..]
                                .first_chunk_mut()
                                .expect("a run ends within its row");
                            add_run(run, weight * a_values[i], b_runs[j]);
                        }
                    }
                    (SumStorage::Scalars(sums), a_width, b_width) => {
                        let sums = &mut sums[..];
                        for (i, j, weight) in rows {
                            let (block_index, right_values) =
                                (block_index(i, j), &b_values[j * b_width..][..b_width]);
                            for (step, value) in a_values[i * a_width..][..a_width].iter().enumerate() {
                                add_scaled(
                                    &mut sums[block_index + step * columns..][..b_width],
                                    weight * value,
                                    right_values,
                                );
                            }
                        }
                    }
                }
            },
        )
    }

    /// The product, taken from the tables' columns to their coefficients.
    pub fn finish(&self, control: &Control) -> Result<Array2<f64>> {
        let Self { a, b, .. } = self;
        let mut product = Array2::from_shape_fn((a.columns, b.columns), |(i, j)| match &self.store {
            SumStorage::Scalars(sums) => sums[i * b.columns + j],
            SumStorage::Runs(runs) => (0..=j.min(3)).map(|left| runs[i * b.columns + j - left].0[left]).sum(),
            SumStorage::Tiles(tiles) => {
                let steps = (0..=i.min(3)).flat_map(|up| (0..=j.min(3)).map(move |left| (up, left)));
                steps.map(|(up, left)| tiles[(i - up) * b.columns + j - left].0[4 * up + left]).sum()
            }
        });
        if let Some(transform) = view_transform(b) {
            product = multiply(product.view(), transform, control)?;
        }
        let product = to_coefficients(a, product, control)?;
        Ok(if self.swapped { product.reversed_axes() } else { product })
    }
}

fn to_coefficients(table: &Table, by_column: Array2<f64>, control: &Control) -> Result<Array2<f64>> {
    let Some(transform) = view_transform(table) else { return Ok(by_column) };
    multiply(transform.t(), by_column.view(), control)
}

fn view_transform(table: &Table) -> Option<ArrayView2<'_, f64>> {
    let shape = (table.columns, table.coefficient_count());
    Some(
        ArrayView2::from_shape(shape, table.transform.as_ref()?)
            .expect("the transform has a row for each column"),
    )
}

/// A' M, where M has a row for each of these rows of the table.
pub fn multiply_cells(
    table: &Table,
    codes: &[u32],
    by_cell: ArrayView2<f64>,
    control: &Control,
) -> Result<Array2<f64>> {
    let mut product = Array2::zeros((table.columns, by_cell.ncols()).f());
    for j in 0..by_cell.ncols() {
        control.check()?;
        let sums = product.column_mut(j).into_slice().expect("the product is stored by columns");
        for (cell, &code) in codes.iter().enumerate() {
            let (start, values) = table.get_row(code);
            add_scaled(&mut sums[start..], by_cell[(cell, j)], values);
        }
    }
    to_coefficients(table, product, control)
}

#[inline(always)]
fn add_run(run: &mut [f64; 4], factor: f64, right_values: [f64; 4]) {
    *run = std::array::from_fn(|k| run[k] + factor * right_values[k]);
}
