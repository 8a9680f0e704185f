//! Cross products of columns over a subset of rows.

use epiknot_numerics::linalg::{add_scaled, dot};
use epiknot_numerics::simd::vectorised;
use epiknot_numerics::{Control, Result};

/// The number of rows that are gathered at a time.
const TILE_ROWS: usize = 256;
const LANES: usize = 4;
/// Products are computed for 3 by 3 blocks of columns, whose sums fit in the registers.
const BLOCK: usize = 3;

/// A symmetric matrix of cross products, stored in full by rows.
#[derive(Clone)]
pub struct Gram {
    size: usize,
    values: Vec<f64>,
}

impl Gram {
    pub fn compute(columns: &[&[f64]], rows: &[u32], control: &Control) -> Result<Self> {
        let size = columns.len();
        let mut gram = Self { size, values: vec![0.0; size * size] };
        let mut tile = vec![[0.0; TILE_ROWS]; size.next_multiple_of(BLOCK)];
        for tile_rows in rows.chunks(TILE_ROWS) {
            control.check()?;
            let length = tile_rows.len().next_multiple_of(LANES);
            for (buffer, column) in tile.iter_mut().zip(columns) {
                gather_tile(buffer, column, tile_rows);
                buffer[tile_rows.len()..length].fill(0.0);
            }
            vectorised(
                #[inline(always)]
                || gram.add_lower_products(&tile, length),
            );
        }
        for row in 0..size {
            for column in 0..row {
                gram.values[column * size + row] = gram.values[row * size + column];
            }
        }
        Ok(gram)
    }

    #[inline(always)]
    fn add_lower_products(&mut self, tile: &[[f64; TILE_ROWS]], length: usize) {
        let blocks = tile.as_chunks::<BLOCK>().0;
        for (left_index, left) in blocks.iter().enumerate() {
            for (right_index, right) in blocks[..=left_index].iter().enumerate() {
                let sums = multiply_blocks(left, right, length);
                for (row, row_sums) in (left_index * BLOCK..self.size).zip(sums) {
                    for (column, [a, b, c, d]) in (right_index * BLOCK..=row).zip(row_sums) {
                        self.values[row * self.size + column] += (a + c) + (b + d);
                    }
                }
            }
        }
    }

    pub fn get_row(&self, row: usize) -> &[f64] {
        &self.values[row * self.size..][..self.size]
    }

    /// The submatrix of the columns `indices`.
    pub fn select(&self, indices: &[usize]) -> Self {
        let values =
            indices.iter().flat_map(|&row| indices.iter().map(move |&column| self.get_row(row)[column]));
        Self { size: indices.len(), values: values.collect() }
    }

    pub fn subtract(&mut self, other: &Self) {
        add_scaled(&mut self.values, -1.0, &other.values);
    }

    /// Adds `factor` times the outer product of `vector` with itself.
    pub fn add_outer_product(&mut self, factor: f64, vector: &[f64]) {
        for (row, value) in self.values.chunks_mut(self.size).zip(vector) {
            add_scaled(row, factor * value, vector);
        }
    }

    /// Accounts for changes to `columns`, which hold the new values.
    ///
    /// Each change is the index of a column, and its new minus its old values at `rows`.
    pub fn update(
        &mut self,
        columns: &[&[f64]],
        rows: &[u32],
        changes: &[(usize, Vec<f64>)],
        control: &Control,
    ) -> Result<()> {
        // With N the new design and D the change, the increment is D'N + N'D - D'D.
        let mut products = vec![0.0; changes.len() * self.size];
        let mut buffer = [0.0; TILE_ROWS];
        for (index, column) in columns.iter().enumerate() {
            control.check()?;
            for (tile_index, tile_rows) in rows.chunks(TILE_ROWS).enumerate() {
                gather_tile(&mut buffer, column, tile_rows);
                for (sums, (_, change)) in products.chunks_mut(self.size).zip(changes) {
                    sums[index] += compute_dot(&buffer[..tile_rows.len()], &change[tile_index * TILE_ROWS..]);
                }
            }
        }
        for (sums, (changed, change)) in products.chunks(self.size).zip(changes) {
            for (index, sum) in sums.iter().enumerate() {
                self.values[changed * self.size + index] += sum;
                self.values[index * self.size + changed] += sum;
            }
            for (other, other_change) in changes {
                self.values[changed * self.size + other] -= compute_dot(change, other_change);
            }
        }
        Ok(())
    }
}

fn gather_tile(buffer: &mut [f64; TILE_ROWS], column: &[f64], rows: &[u32]) {
    for (value, &row) in buffer.iter_mut().zip(rows) {
        *value = column[row as usize];
    }
}

#[inline(always)]
fn multiply_blocks(
    left: &[[f64; TILE_ROWS]; BLOCK],
    right: &[[f64; TILE_ROWS]; BLOCK],
    length: usize,
) -> [[[f64; LANES]; BLOCK]; BLOCK] {
    let mut sums = [[[0.0; LANES]; BLOCK]; BLOCK];
    for step in 0..length.min(TILE_ROWS) / LANES {
        for (row_sums, first) in sums.iter_mut().zip(left) {
            let a = first.as_chunks::<LANES>().0[step];
            for (sum, second) in row_sums.iter_mut().zip(right) {
                let b = second.as_chunks::<LANES>().0[step];
                for lane in 0..LANES {
                    sum[lane] = a[lane].mul_add(b[lane], sum[lane]);
                }
            }
        }
    }
    // Without the barrier, the compiler vectorises across the sums instead of across the lanes.
    std::hint::black_box(sums)
}

/// The inner product over the length of `first`, with the widest vector instructions.
#[inline(never)]
pub fn compute_dot(first: &[f64], second: &[f64]) -> f64 {
    vectorised(
        #[inline(always)]
        || dot(first, second),
    )
}

/// Returns the sum of `columns` times `coefficients`, for every row.
pub fn combine_columns(columns: &[&[f64]], coefficients: &[f64]) -> Vec<f64> {
    const CHUNK_SIZE: usize = 2048;
    let mut sums = vec![0.0; columns[0].len()];
    vectorised(
        #[inline(always)]
        || {
            for (index, chunk) in sums.chunks_mut(CHUNK_SIZE).enumerate() {
                for (column, &coefficient) in columns.iter().zip(coefficients) {
                    add_scaled(chunk, coefficient, &column[index * CHUNK_SIZE..]);
                }
            }
        },
    );
    sums
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_updated_matrix_equals_plain_cross_products() {
        let control = Control::default();
        let mut columns: Vec<Vec<f64>> =
            (1..6).map(|column| (0..999).map(|row| f64::from(row * column).sin()).collect()).collect();
        let all_rows: Vec<u32> = (0..999).collect();
        let slices: Vec<&[f64]> = columns.iter().map(Vec::as_slice).collect();
        let mut gram = Gram::compute(&slices, &all_rows, &control).unwrap();
        let rows: Vec<u32> = (0..999).step_by(3).collect();
        let changes =
            [1, 4].map(|index| (index, rows.iter().map(|&row| f64::from(row).cos()).collect::<Vec<_>>()));
        for (index, change) in &changes {
            rows.iter().zip(change).for_each(|(&row, step)| columns[*index][row as usize] += step);
        }
        let slices: Vec<&[f64]> = columns.iter().map(Vec::as_slice).collect();
        gram.update(&slices, &rows, &changes, &control).unwrap();
        for (row, first) in columns.iter().enumerate() {
            for (actual, second) in gram.get_row(row).iter().zip(&columns) {
                assert!((actual - dot(first, second)).abs() < 1e-10);
            }
        }
    }
}
