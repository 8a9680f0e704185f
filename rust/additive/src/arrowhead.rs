//! Arrowhead matrices over all coefficients: a sparse skyline part for random effects, with a dense border for the
//! rest.

use std::sync::Arc;

use epiknot_numerics::linalg::{Cholesky, add_product, add_scaled, dot, subtract_upper_product};
use epiknot_numerics::{Control, Result};
use ndarray::{Array2, ArrayView2, ArrayViewMut2};

pub use crate::skyline::Skyline;

/// Adding this to a coefficient's diagonal entry fixes the coefficient at its current value.
pub const FIXING_PRECISION: f64 = 1e100;
const SHAPE_MATCHES: &str = "the layout gives the length of each part";

/// The storage position of each coefficient. Values are stored as: skyline, border by sparse row, dense corner.
#[derive(Clone, Debug)]
pub struct Layout {
    pub permutation: Vec<usize>,
    pub skyline: Skyline,
}

impl Layout {
    pub fn sparse_count(&self) -> usize {
        self.skyline.row_count()
    }

    pub fn dense_count(&self) -> usize {
        self.permutation.len() - self.sparse_count()
    }

    pub fn entry_count(&self) -> usize {
        self.skyline.entry_count() + self.permutation.len() * self.dense_count()
    }

    #[inline]
    fn ordered_positions(&self, i: usize, j: usize) -> (usize, usize) {
        (self.permutation[i].max(self.permutation[j]), self.permutation[i].min(self.permutation[j]))
    }

    /// Where the entry for two coefficients is stored, unless it lies outside the skyline.
    #[inline]
    pub fn index(&self, i: usize, j: usize) -> Option<usize> {
        let (later, earlier) = self.ordered_positions(i, j);
        match later.checked_sub(self.sparse_count()) {
            Some(column) => Some(self.skyline.entry_count() + earlier * self.dense_count() + column),
            None => (earlier >= self.skyline.first[later]).then(|| self.skyline.index(later, earlier)),
        }
    }
}

/// A symmetric matrix, addressed by coefficient.
#[derive(Clone, Debug)]
pub struct Arrowhead {
    pub layout: Arc<Layout>,
    pub values: Vec<f64>,
}

impl Arrowhead {
    pub fn zeros(layout: &Arc<Layout>) -> Self {
        Self { layout: Arc::clone(layout), values: vec![0.0; layout.entry_count()] }
    }

    #[inline]
    pub fn get(&self, i: usize, j: usize) -> f64 {
        self.layout.index(i, j).map_or(0.0, |index| self.values[index])
    }

    /// Adds to entry (i, j), which is entry (j, i) too.
    #[inline]
    pub fn add(&mut self, i: usize, j: usize, value: f64) {
        self.values[self.layout.index(i, j).expect("the skyline holds every entry in use")] += value;
    }

    pub fn add_scaled(&self, factor: f64, other: &Self) -> Self {
        let mut sum = self.clone();
        add_scaled(&mut sum.values, factor, &other.values);
        sum
    }

    /// The Cholesky factor, or the first coefficient at which the matrix is not positive definite.
    pub fn factorise(self, control: &Control) -> Result<std::result::Result<Factor, usize>> {
        let Self { layout, mut values } = self;
        let (sparse, dense) = (layout.sparse_count(), layout.dense_count());
        let coefficient =
            |position| layout.permutation.iter().position(|&candidate| candidate == position).unwrap_or(0);
        let (band, rest) = values.split_at_mut(layout.skyline.entry_count());
        let (border, corner) = rest.split_at_mut(sparse * dense);
        if let Err(row) = layout.skyline.factorise(band, control)? {
            return Ok(Err(coefficient(row)));
        }
        layout.skyline.solve_forward(band, border, dense, control)?;
        let mut corner = ArrayViewMut2::from_shape((dense, dense), corner).expect(SHAPE_MATCHES);
        let border = ArrayView2::from_shape((sparse, dense), border).expect(SHAPE_MATCHES);
        subtract_upper_product(corner.view_mut(), border.t(), border, control)?;
        let schur_diagonal = (0..dense).map(|i| corner[(i, i)]).collect();
        Ok(match Cholesky::new(corner.view(), control)? {
            Ok(corner) => Ok(Factor { layout, values, corner, schur_diagonal }),
            Err(row) => Err(coefficient(sparse + row)),
        })
    }
}

pub struct Factor {
    layout: Arc<Layout>,
    values: Vec<f64>,
    corner: Cholesky,
    /// The diagonal of the matrix that `corner` factorises: the Schur complement of the sparse part.
    schur_diagonal: Vec<f64>,
}

impl Factor {
    fn band(&self) -> &[f64] {
        &self.values[..self.layout.skyline.entry_count()]
    }

    fn border(&self) -> &[f64] {
        &self.values[self.layout.skyline.entry_count()..]
            [..self.layout.sparse_count() * self.layout.dense_count()]
    }

    pub fn ln_determinant(&self) -> f64 {
        let sparse =
            (0..self.layout.sparse_count()).map(|row| self.values[self.layout.skyline.index(row, row)]);
        2.0 * sparse.chain(self.corner.pivots()).map(f64::ln).sum::<f64>()
    }

    /// The matrix's inverse times `right`.
    pub fn solve(&self, right: &[f64], control: &Control) -> Result<Vec<f64>> {
        let mut permuted = vec![0.0; right.len()];
        for (&position, &value) in self.layout.permutation.iter().zip(right) {
            permuted[position] = value;
        }
        let (sparse, dense) = permuted.split_at_mut(self.layout.sparse_count());
        self.layout.skyline.solve_forward(self.band(), sparse, 1, control)?;
        for (&value, row) in sparse.iter().zip(self.border().chunks(dense.len().max(1))) {
            add_scaled(dense, -value, row);
        }
        self.corner.solve_forward(dense);
        self.unwhiten(permuted, control)
    }

    /// Turns independent standard normal values into ones whose covariance is the matrix's inverse.
    pub fn unwhiten(&self, mut white: Vec<f64>, control: &Control) -> Result<Vec<f64>> {
        let (sparse, dense) = white.split_at_mut(self.layout.sparse_count());
        self.corner.solve_backward(dense);
        for (value, row) in sparse.iter_mut().zip(self.border().chunks(dense.len().max(1))) {
            *value -= dot(row, dense);
        }
        self.layout.skyline.solve_backward(self.band(), sparse, 1, control)?;
        Ok(self.layout.permutation.iter().map(|&position| white[position]).collect())
    }

    pub fn invert(&self, control: &Control) -> Result<Inverse> {
        let (sparse, dense) = (self.layout.sparse_count(), self.layout.dense_count());
        let corner = self.corner.invert(control)?;
        let mut regression = self.border().to_vec();
        self.layout.skyline.solve_backward(self.band(), &mut regression, dense, control)?;
        let mut border = vec![0.0; regression.len()];
        let product = ArrayViewMut2::from_shape((sparse, dense), &mut border).expect(SHAPE_MATCHES);
        let slopes = ArrayView2::from_shape((sparse, dense), &regression).expect(SHAPE_MATCHES);
        add_product(product, -1.0, slopes, corner.view(), control)?;
        let band = self.layout.skyline.invert(self.band(), control)?;
        let schur_diagonal = self.schur_diagonal.clone();
        Ok(Inverse { layout: Arc::clone(&self.layout), band, regression, border, corner, schur_diagonal })
    }
}

/// The selected inverse: the entries within the matrix's own sparsity pattern.
pub struct Inverse {
    layout: Arc<Layout>,
    /// The inverse of the sparse part alone, and that times the border.
    band: Vec<f64>,
    regression: Vec<f64>,
    border: Vec<f64>,
    corner: Array2<f64>,
    schur_diagonal: Vec<f64>,
}

impl Inverse {
    pub fn get(&self, i: usize, j: usize) -> Option<f64> {
        let (later, earlier) = self.layout.ordered_positions(i, j);
        let (sparse, dense) = (self.layout.sparse_count(), self.layout.dense_count());
        Some(if earlier >= sparse {
            self.corner[(later - sparse, earlier - sparse)]
        } else if later >= sparse {
            self.border[earlier * dense + later - sparse]
        } else {
            let through_border =
                dot(&self.regression[later * dense..][..dense], &self.border[earlier * dense..]);
            self.band[self.layout.index(i, j)?] - through_border
        })
    }

    /// The covariance of `i` and `j` conditional on every dense coefficient except `free`. Each of `i` and `j`
    /// is either a sparse coefficient or `free`.
    pub fn get_conditional(&self, i: usize, j: usize, free: Option<usize>) -> Option<f64> {
        let (sparse, dense) = (self.layout.sparse_count(), self.layout.dense_count());
        let within_band = if self.layout.ordered_positions(i, j).0 < sparse {
            self.band[self.layout.index(i, j)?]
        } else {
            0.0
        };
        let through_free = free.map_or(0.0, |free| {
            let column = self.layout.permutation[free] - sparse;
            let slope = |k: usize| {
                if k == free { 1.0 } else { -self.regression[self.layout.permutation[k] * dense + column] }
            };
            slope(i) * slope(j) / self.schur_diagonal[column]
        });
        Some(within_band + through_free)
    }

    /// Conditions on the `fixed` coefficients by a low-rank downdate, which needs no new factorisation.
    ///
    /// Returns `None` if one of them is in the sparse part, or if their covariance is numerically singular.
    pub fn condition_on(&self, fixed: &[usize], control: &Control) -> Result<Option<DowndatedInverse<'_>>> {
        if fixed.iter().any(|&index| self.layout.permutation[index] < self.layout.sparse_count()) {
            return Ok(None);
        }
        let get = |i: usize, k: usize| self.get(i, fixed[k]).expect("the dense columns are stored in full");
        let block = Array2::from_shape_fn((fixed.len(), fixed.len()), |(j, k)| get(fixed[j], k));
        let Ok(factor) = Cholesky::new(block.view(), control)? else { return Ok(None) };
        let mut loadings = Vec::with_capacity(self.layout.permutation.len() * fixed.len());
        for i in 0..self.layout.permutation.len() {
            control.check()?;
            loadings.extend((0..fixed.len()).map(|k| get(i, k)));
            factor.solve_forward(&mut loadings[i * fixed.len()..]);
        }
        Ok(Some(DowndatedInverse { inverse: self, loadings, rank: fixed.len() }))
    }
}

/// A selected inverse less `loadings` times its transpose.
pub struct DowndatedInverse<'a> {
    inverse: &'a Inverse,
    /// `rank` values for each coefficient.
    loadings: Vec<f64>,
    rank: usize,
}

impl DowndatedInverse<'_> {
    pub fn get(&self, i: usize, j: usize) -> Option<f64> {
        let downdate = dot(&self.loadings[i * self.rank..][..self.rank], &self.loadings[j * self.rank..]);
        Some(self.inverse.get(i, j)? - downdate)
    }
}

#[cfg(test)]
mod tests {
    use linfa_linalg::cholesky::{Cholesky as _, InverseC};
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn agrees_with_dense_algebra(
            sparse in 0..25usize,
            dense in 0..11usize,
            links in prop::collection::vec((0..30usize, 0..30usize, -1.0..1.0f64), 0..60),
        ) {
            let size = sparse + dense;
            let links: Vec<_> = links.into_iter().filter(|&(i, j, _)| i < size && j < i).collect();
            let mut graph = vec![vec![]; sparse];
            for &(i, j, _) in links.iter().filter(|link| link.0 < sparse) {
                graph[i].push(j);
                graph[j].push(i);
            }
            let (skyline, mut permutation) = Skyline::from_graph(&graph);
            permutation.extend(sparse..size);
            let mut matrix = Arrowhead::zeros(&Arc::new(Layout { permutation, skyline }));
            (0..size).for_each(|i| matrix.add(i, i, 0.5));
            for (i, j, value) in links {
                matrix.add(i, j, value);
                matrix.add(i, i, value.abs());
                matrix.add(j, j, value.abs());
            }
            let full_matrix = Array2::from_shape_fn((size, size), |(i, j)| matrix.get(i, j));
            let lower = full_matrix.cholesky().unwrap();
            let control = &Control::default();
            let (exact, factor) = (full_matrix.invc().unwrap(), matrix.factorise(control).unwrap().unwrap());
            let inverse = factor.invert(control).unwrap();
            let fixed: Vec<_> = (size - dense / 2..size).collect();
            let free_count = size - fixed.len();
            let downdated = inverse.condition_on(&fixed, control).unwrap().unwrap();
            let free_block = full_matrix.slice(ndarray::s![..free_count, ..free_count]).to_owned();
            for ((i, j), expected) in free_block.invc().unwrap().indexed_iter() {
                prop_assert!(downdated.get(i, j).is_none_or(|entry| (entry - expected).abs() < 1e-12));
            }
            let ln_determinant: f64 = (0..size).map(|i| 2.0 * lower[(i, i)].ln()).sum();
            prop_assert!((factor.ln_determinant() - ln_determinant).abs() < 1e-10);
            for i in 0..size {
                let unit: Vec<_> = (0..size).map(|j| f64::from(j == i)).collect();
                let solved = factor.solve(&unit, control).unwrap();
                for j in 0..size {
                    prop_assert!((solved[j] - exact[(i, j)]).abs() < 1e-12);
                    prop_assert!(inverse.get(i, j).is_none_or(|entry| (entry - exact[(i, j)]).abs() < 1e-12));
                }
            }
        }
    }
}
