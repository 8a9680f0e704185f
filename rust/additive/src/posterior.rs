//! The normal approximation to the coefficients' posterior.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use epiknot_numerics::{Control, Error, Result};
use ndarray::{ArrayView1, ArrayView2};

use crate::arrowhead::{Arrowhead, Factor, Inverse};

/// A covariance matrix of all the coefficients, which need not be stored in full.
pub trait Covariance: Sync {
    fn coefficient_count(&self) -> usize;

    /// Returns the entry at (`rows[k]`, `columns[k]`) for each k.
    fn get_entries(&self, rows: &[usize], columns: &[usize], control: &Control) -> Result<Vec<f64>>;

    /// Returns the matrix times `vector`.
    fn multiply(&self, vector: &[f64], control: &Control) -> Result<Vec<f64>>;
}

impl Covariance for ArrayView2<'_, f64> {
    fn coefficient_count(&self) -> usize {
        self.nrows()
    }

    fn get_entries(&self, rows: &[usize], columns: &[usize], control: &Control) -> Result<Vec<f64>> {
        control.check()?;
        Ok(rows.iter().zip(columns).map(|(&i, &j)| self[(i, j)]).collect())
    }

    fn multiply(&self, vector: &[f64], _: &Control) -> Result<Vec<f64>> {
        Ok(self.dot(&ArrayView1::from(vector)).to_vec())
    }
}

/// A posterior defined by its sparse precision matrix. The selected inverse is computed on first use.
pub struct Posterior {
    pub precision: Arrowhead,
    pub factor: Factor,
    inverse: OnceLock<Inverse>,
}

impl Posterior {
    /// Returns `Error::Convergence` unless `precision` is positive definite.
    pub fn new(precision: Arrowhead, control: &Control) -> Result<Self> {
        let factor = precision.clone().factorise(control)?.map_err(|_| {
            Error::Convergence("The fit's information matrix is singular. Simplify the model.".into())
        })?;
        Ok(Self { precision, factor, inverse: OnceLock::new() })
    }

    fn get_inverse(&self, control: &Control) -> Result<&Inverse> {
        if let Some(inverse) = self.inverse.get() {
            return Ok(inverse);
        }
        let inverse = self.factor.invert(control)?;
        Ok(self.inverse.get_or_init(|| inverse))
    }
}

impl Covariance for Posterior {
    fn coefficient_count(&self) -> usize {
        self.precision.layout.permutation.len()
    }

    /// Entries outside the selected inverse cost one solve for each distinct column.
    fn get_entries(&self, rows: &[usize], columns: &[usize], control: &Control) -> Result<Vec<f64>> {
        let inverse = self.get_inverse(control)?;
        let mut values = vec![0.0; rows.len()];
        let mut pending = BTreeMap::<_, Vec<_>>::new();
        for (index, (&i, &j)) in rows.iter().zip(columns).enumerate() {
            control.check()?;
            match inverse.get(i, j) {
                Some(value) => values[index] = value,
                None => pending.entry(j).or_default().push(index),
            }
        }
        for (column, indices) in pending {
            let mut unit = vec![0.0; self.coefficient_count()];
            unit[column] = 1.0;
            let solved = self.multiply(&unit, control)?;
            indices.iter().for_each(|&index| values[index] = solved[rows[index]]);
        }
        Ok(values)
    }

    fn multiply(&self, vector: &[f64], control: &Control) -> Result<Vec<f64>> {
        self.factor.solve(vector, control)
    }
}
