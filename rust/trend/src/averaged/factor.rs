//! The square-root-free Cholesky factor `L D L'` of the knots' Gram matrix plus a ridge, updated in O(k²).

use super::design::{Hinge, Regression};

/// Above the limit of 30 knots.
pub const CAPACITY: usize = 32;
/// A pivot or an SSE below this fraction of its initial value is rounding error.
const RESOLUTION: f64 = 1e-14;
const MIN_SSE: f64 = 1e-200;

pub type Row = [f64; CAPACITY];

pub struct Factor<'a> {
    pub regression: &'a Regression,
    /// The prior precision of each change of slope, at unit dispersion.
    pub ridge: f64,
    pub nodes: Vec<usize>,
    /// The penalised SSE.
    pub sse: f64,
    /// The rows of L below its unit diagonal.
    lower: Vec<Row>,
    pub inverse_pivots: Row,
    /// The row that the response would add to L.
    pub response: Row,
}

/// The effect of adding a knot.
#[derive(Clone, Copy)]
pub struct Addition {
    pub pivot: f64,
    /// The inner product of the residuals of the hinge and of the response.
    product: f64,
    pub sse: f64,
}

/// The effect of removing a knot.
pub struct Removal {
    /// The knot's diagonal entry of the inverse matrix, which is the factor on the determinant.
    pub variance: f64,
    coefficient: f64,
    pub sse: f64,
}

impl<'a> Factor<'a> {
    pub fn new(regression: &'a Regression) -> Self {
        Self {
            regression,
            ridge: 0.0,
            nodes: Vec::with_capacity(CAPACITY),
            sse: 0.0,
            lower: vec![[0.0; CAPACITY]; CAPACITY],
            inverse_pivots: [0.0; CAPACITY],
            response: [0.0; CAPACITY],
        }
    }

    /// Factorises the matrix of `nodes`, in O(k³).
    pub fn rebuild(&mut self, regression: &'a Regression, ridge: f64, nodes: &[usize], workspace: &mut Row) {
        (self.regression, self.ridge, self.sse) = (regression, ridge, regression.sse.max(MIN_SSE));
        self.nodes.clear();
        for &node in nodes {
            let addition = self.evaluate_addition(node, workspace);
            self.add_knot(node, addition, workspace);
        }
    }

    /// The determinant of `other`, which has the same knots, over this one's.
    pub fn compute_determinant_ratio(&self, other: &Self) -> f64 {
        self.inverse_pivots[..self.nodes.len()]
            .iter()
            .zip(&other.inverse_pivots)
            .map(|(a, b)| a / b)
            .product()
    }

    pub fn get_hinge(&self, index: usize) -> &Hinge {
        &self.regression.hinges[self.nodes[index]]
    }

    fn clamp_sse(&self, sse: f64) -> f64 {
        sse.max(RESOLUTION * self.regression.sse + MIN_SSE)
    }

    /// Leaves in `solved` the inverse of L times the new column.
    #[inline]
    pub fn evaluate_addition(&self, node: usize, solved: &mut Row) -> Addition {
        let hinge = &self.regression.hinges[node];
        let square = hinge.multiply(hinge);
        let (mut pivot, mut product) = (square, hinge.response_product);
        for (index, (&other, row)) in self.nodes.iter().zip(&self.lower).enumerate() {
            let mut value = hinge.multiply(&self.regression.hinges[other]);
            for (entry, earlier) in row.iter().zip(&solved[..index]) {
                value -= entry * earlier;
            }
            solved[index] = value;
            pivot -= value * value * self.inverse_pivots[index];
            product -= value * self.response[index];
        }
        let pivot = pivot.max(RESOLUTION * square.abs()) + self.ridge;
        Addition { pivot, product, sse: self.clamp_sse(self.sse - product * product / pivot) }
    }

    /// Leaves in `solved[index..]` column `index` of the inverse of L.
    #[inline]
    pub fn evaluate_removal(&self, index: usize, solved: &mut Row) -> Removal {
        solved[index] = 1.0;
        let (mut variance, mut coefficient) = (self.inverse_pivots[index], self.response[index]);
        for row in index + 1..self.nodes.len() {
            let mut value = 0.0;
            for (entry, earlier) in self.lower[row][index..row].iter().zip(&solved[index..row]) {
                value -= entry * earlier;
            }
            solved[row] = value;
            variance += value * value * self.inverse_pivots[row];
            coefficient += value * self.response[row];
        }
        Removal { variance, coefficient, sse: self.sse + coefficient * coefficient / variance }
    }

    /// Returns the SSE, and the factor on the determinant, if knot `index` moves to `node`.
    pub fn evaluate_move(&self, index: usize, node: usize, [added, removed]: &mut [Row; 2]) -> (f64, f64) {
        let addition = self.evaluate_addition(node, added);
        let removal = self.evaluate_removal(index, removed);
        let loading: f64 =
            (index..self.nodes.len()).map(|row| added[row] * removed[row] * self.inverse_pivots[row]).sum();
        let ratio = loading / removal.variance;
        let pivot = addition.pivot + loading * ratio;
        let product = addition.product + removal.coefficient * ratio;
        (self.clamp_sse(removal.sse - product * product / pivot), pivot * removal.variance)
    }

    /// `addition` and `solved` come from [`Self::evaluate_addition`].
    #[inline]
    pub fn add_knot(&mut self, node: usize, addition: Addition, solved: &Row) {
        let count = self.nodes.len();
        for ((entry, value), inverse) in
            self.lower[count].iter_mut().zip(&solved[..count]).zip(&self.inverse_pivots)
        {
            *entry = value * inverse;
        }
        self.inverse_pivots[count] = addition.pivot.recip();
        self.response[count] = addition.product * self.inverse_pivots[count];
        self.sse = addition.sse;
        self.nodes.push(node);
    }

    /// Deletes a row and column, by a rank-one update of the later rows (Gill et al. 1974, method C1).
    pub fn remove_knot(&mut self, index: usize, column: &mut Row) {
        let count = self.nodes.len();
        for (row, value) in column.iter_mut().enumerate().take(count).skip(index + 1) {
            *value = self.lower[row][index];
            let (earlier, later) = self.lower.split_at_mut(row);
            earlier[row - 1][..index].copy_from_slice(&later[0][..index]);
        }
        let (mut weight, mut response) = (self.inverse_pivots[index].recip(), self.response[index]);
        for current in index + 1..count {
            let value = column[current];
            let shrinkage = (1.0 + weight * value * value * self.inverse_pivots[current]).recip();
            self.inverse_pivots[current - 1] = self.inverse_pivots[current] * shrinkage;
            let gain = value * weight * self.inverse_pivots[current - 1];
            weight *= shrinkage;
            for (row, remainder) in column.iter_mut().enumerate().take(count).skip(current + 1) {
                let entry = self.lower[row][current];
                *remainder -= value * entry;
                self.lower[row - 1][current - 1] = entry + gain * *remainder;
            }
            response -= value * self.response[current];
            self.response[current - 1] = self.response[current] + gain * response;
        }
        self.sse += weight * response * response;
        self.nodes.remove(index);
    }

    /// Solves `L' x = values` in place.
    pub fn solve_backward(&self, values: &mut Row) {
        for row in (1..self.nodes.len()).rev() {
            let value = values[row];
            for (target, entry) in values[..row].iter_mut().zip(&self.lower[row]) {
                *target -= entry * value;
            }
        }
    }
}
