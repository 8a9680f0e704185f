//! Distinct values and B-splines, for the tables of terms.

use epiknot_additive::basis_table;
use numpy::{PyArray1, PyArray2, PyArrayMethods, PyReadonlyArray1, PyReadonlyArray2};
use pyo3::prelude::*;

use super::model::{Floats, Vector};

/// Each key's code, and each code's first row and row count.
#[pyclass(module = "epiknot._core.additive", frozen, get_all)]
pub struct KeyCodes {
    codes: Py<PyArray1<u32>>,
    first_rows: Py<PyArray1<i64>>,
    counts: Py<PyArray1<i64>>,
}

/// For each point, the index of its first nonzero cubic B-spline and the four values from there.
#[pyclass(module = "epiknot._core.additive", frozen, get_all)]
pub struct SplineRows {
    starts: Py<PyArray1<u32>>,
    values: Py<PyArray2<f64>>,
}

#[pyfunction]
pub fn factorise_keys(py: Python<'_>, keys: PyReadonlyArray1<u64>) -> PyResult<KeyCodes> {
    let keys = keys.as_slice()?;
    let (codes, first_rows, counts) = py.detach(|| basis_table::factorise_keys(keys));
    Ok(KeyCodes {
        codes: PyArray1::from_vec(py, codes).unbind(),
        first_rows: PyArray1::from_vec(py, first_rows).unbind(),
        counts: PyArray1::from_vec(py, counts).unbind(),
    })
}

#[pyfunction]
pub fn evaluate_splines(
    py: Python<'_>,
    x: Floats,
    limits: (f64, f64),
    interval_count: u32,
) -> PyResult<SplineRows> {
    let x = x.as_slice()?;
    let starts = PyArray1::zeros(py, x.len(), false);
    let values = PyArray2::zeros(py, [x.len(), 4], false);
    basis_table::evaluate_splines(
        x,
        limits,
        interval_count,
        starts.readwrite().as_slice_mut()?,
        values.readwrite().as_slice_mut()?,
    );
    Ok(SplineRows { starts: starts.unbind(), values: values.unbind() })
}

#[pyfunction]
pub fn compute_column_norms<'py>(
    py: Python<'py>,
    starts: PyReadonlyArray1<u32>,
    values: PyReadonlyArray2<f64>,
    counts: Floats,
    column_count: usize,
) -> PyResult<Vector<'py>> {
    let norms = basis_table::compute_column_norms(
        starts.as_slice()?,
        values.as_slice()?,
        counts.as_slice()?,
        column_count,
    );
    Ok(PyArray1::from_vec(py, norms))
}
