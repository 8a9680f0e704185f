//! The normal approximation to the coefficients' posterior, and the covariances of predictions.

use std::borrow::Cow;
use std::sync::Arc;

use epiknot_additive::arrowhead::{Arrowhead, Layout, Skyline};
use epiknot_additive::posterior::{Covariance, Posterior};
use epiknot_additive::row_covariance::{self, TermView};
use epiknot_numerics::Control;
use numpy::{PyArray1, PyArray3, PyArrayMethods, PyReadonlyArray2};
use pyo3::prelude::*;

use super::model::{Floats, Indices, PredictorInput, Vector, copy_row_major, to_usize};
use crate::runner::{run, to_python};

#[derive(FromPyObject)]
struct PrecisionInput<'py> {
    permutation: Indices<'py>,
    first_columns: Indices<'py>,
    values: Floats<'py>,
}

#[pyclass(name = "Posterior", module = "epiknot._core.additive", frozen)]
pub struct PyPosterior(Posterior);

impl PyPosterior {
    fn factorise(py: Python<'_>, precision: Arrowhead) -> PyResult<Self> {
        run(py, "Factorising", |control| Posterior::new(precision, control)).map(Self)
    }
}

#[pymethods]
impl PyPosterior {
    #[new]
    fn new(py: Python<'_>, precision: PrecisionInput) -> PyResult<Self> {
        let skyline = Skyline::new(to_usize(&precision.first_columns));
        let layout = Arc::new(Layout { permutation: to_usize(&precision.permutation), skyline });
        Self::factorise(py, Arrowhead { layout, values: precision.values.to_vec()? })
    }

    /// Returns the posterior after adding `values` to entries of the precision's lower triangle.
    fn add_precision(
        &self,
        py: Python<'_>,
        rows: Indices,
        columns: Indices,
        values: Floats,
    ) -> PyResult<Self> {
        let mut precision = self.0.precision.clone();
        for ((i, j), &value) in to_usize(&rows).into_iter().zip(to_usize(&columns)).zip(values.as_array()) {
            precision.add(i, j, value);
        }
        Self::factorise(py, precision)
    }

    /// Returns the covariance of each pair of coefficients.
    fn get_covariances<'py>(
        &self,
        py: Python<'py>,
        rows: Indices,
        columns: Indices,
    ) -> PyResult<Vector<'py>> {
        let (rows, columns) = (to_usize(&rows), to_usize(&columns));
        let values = run(py, "Covariances", |control| self.0.get_entries(&rows, &columns, control))?;
        Ok(PyArray1::from_vec(py, values))
    }

    /// Returns the covariance matrix times `vector`. One pass over the factor is too short to need interrupting.
    fn solve<'py>(&self, py: Python<'py>, vector: Floats) -> PyResult<Vector<'py>> {
        let product = self.0.multiply(vector.as_slice()?, &Control::default()).map_err(to_python)?;
        Ok(PyArray1::from_vec(py, product))
    }

    /// Transforms independent standard normal values to have the posterior's covariance.
    fn unwhiten<'py>(&self, py: Python<'py>, white: Floats) -> PyResult<Vector<'py>> {
        let values = self.0.factor.unwhiten(white.to_vec()?, &Control::default()).map_err(to_python)?;
        Ok(PyArray1::from_vec(py, values))
    }
}

#[derive(FromPyObject)]
pub enum CovarianceInput<'py> {
    Factorised(PyRef<'py, PyPosterior>),
    Dense(PyReadonlyArray2<'py, f64>),
}

fn view_row_major<'a>(matrix: &'a PyReadonlyArray2<f64>) -> PyResult<Cow<'a, [f64]>> {
    matrix
        .as_array()
        .to_slice()
        .map_or_else(|| copy_row_major(matrix).map(Cow::Owned), |slice| Ok(slice.into()))
}

/// Returns the covariance of predictors i and j in each row, at (i, j, row).
#[pyfunction]
pub fn compute_row_covariances<'py>(
    py: Python<'py>,
    predictors: Vec<PredictorInput>,
    first_coefficients: Vec<usize>,
    covariance: CovarianceInput,
) -> PyResult<Bound<'py, PyArray3<f64>>> {
    let blocks = predictors.iter().flat_map(|predictor| &predictor.blocks);
    let tables = blocks.map(|block| view_row_major(&block.values)).collect::<PyResult<Vec<_>>>()?;
    let mut terms = Vec::new();
    for (predictor, (input, mut first_coefficient)) in predictors.iter().zip(first_coefficients).enumerate() {
        for block in &input.blocks {
            let term = TermView {
                predictor,
                first_coefficient,
                codes: block.codes.as_slice()?,
                starts: block.starts.as_slice()?,
                width: block.values.as_array().ncols(),
                values: &tables[terms.len()],
                columns: block.columns,
                transform: block.transform.as_ref().map(|matrix| matrix.as_array()),
            };
            first_coefficient = term.coefficient_range().end;
            terms.push(term);
        }
    }
    let covariance: &dyn Covariance = match &covariance {
        CovarianceInput::Factorised(posterior) => &posterior.0,
        CovarianceInput::Dense(matrix) => &matrix.as_array(),
    };
    let predictor_count = predictors.len();
    let row_count = predictors.first().map_or(0, |predictor| predictor.rows);
    let result = run(py, "Predicting", |control| {
        row_covariance::compute_row_covariances(&terms, predictor_count, row_count, covariance, control)
    })?;
    Ok(PyArray3::from_owned_array(py, result))
}
