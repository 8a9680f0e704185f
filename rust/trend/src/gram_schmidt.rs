//! Least squares on a few columns, added one at a time by Gram-Schmidt.

use epiknot_numerics::linalg::{add_scaled, dot};

/// A column with less than this fraction of its squares remaining is a linear combination of the earlier ones.
const COLLINEAR: f64 = 1e-20;

/// Orthogonal columns that span those added so far.
#[derive(Default)]
pub struct GramSchmidt {
    columns: Vec<f64>,
    /// Each orthogonal column's sum of squares.
    pub squares: Vec<f64>,
    /// Each added column's coefficients on the orthogonal ones before it, end to end.
    loadings: Vec<f64>,
}

impl GramSchmidt {
    pub fn clear(&mut self) {
        self.columns.clear();
        self.squares.clear();
        self.loadings.clear();
    }

    /// Adds a column, unless it is a linear combination of the earlier ones.
    pub fn add(&mut self, column: impl Iterator<Item = f64>) -> bool {
        let (start, loadings) = (self.columns.len(), self.loadings.len());
        self.columns.extend(column);
        let (earlier, new) = self.columns.split_at_mut(start);
        let before = dot(new, new);
        for (other, square) in earlier.chunks(new.len().max(1)).zip(&self.squares) {
            let loading = dot(other, new) / square;
            add_scaled(new, -loading, other);
            self.loadings.push(loading);
        }
        let square = dot(new, new);
        let independent = square > COLLINEAR * before;
        if independent {
            self.squares.push(square);
        } else {
            self.columns.truncate(start);
            self.loadings.truncate(loadings);
        }
        independent
    }

    /// Leaves the residuals in `values`, and returns their sum of squares.
    pub fn residualise(&self, values: &mut [f64]) -> f64 {
        for (column, square) in self.columns.chunks(values.len().max(1)).zip(&self.squares) {
            add_scaled(values, -dot(column, values) / square, column);
        }
        dot(values, values)
    }

    /// The inverse of the columns' cross-product matrix, row by row.
    pub fn compute_inverse(&self) -> Vec<f64> {
        let size = self.squares.len();
        // Row j of `transform` gives orthogonal column j in terms of the added ones.
        let (mut transform, mut inverse) = (vec![0.0; size * size], vec![0.0; size * size]);
        let mut loadings = self.loadings.iter();
        for (index, square) in self.squares.iter().enumerate() {
            let (earlier, rest) = transform.split_at_mut(index * size);
            let row = &mut rest[..size];
            row[index] = 1.0;
            for (other, loading) in earlier.chunks(size).zip(&mut loadings) {
                add_scaled(row, -loading, other);
            }
            for (target, entry) in inverse.chunks_mut(size).zip(&*row) {
                add_scaled(target, entry / square, row);
            }
        }
        inverse
    }
}
