//! A model's predictors in, and its fit out.

use std::sync::Arc;

use epiknot_additive::{Fit, Model, Penalty, Predictor, Table, Term};
use numpy::ndarray::Axis;
use numpy::{PyArray1, PyArrayMethods, PyReadonlyArray1, PyReadonlyArray2};
use pyo3::{import_exception, prelude::*};

use crate::runner::run;

import_exception!(epiknot.errors, SizeError);

const VALUES_PER_CHECK: usize = 1 << 22;

pub type Floats<'py> = PyReadonlyArray1<'py, f64>;
pub type Indices<'py> = PyReadonlyArray1<'py, i64>;
pub type Vector<'py, T = f64> = Bound<'py, PyArray1<T>>;

pub fn as_optional_slice<'a>(values: &'a Option<Floats>) -> PyResult<Option<&'a [f64]>> {
    Ok(values.as_ref().map(|values| values.as_slice()).transpose()?)
}

pub fn to_usize(indices: &Indices) -> Vec<usize> {
    indices.as_array().iter().map(|&index| index as usize).collect()
}

#[derive(FromPyObject)]
struct PenaltyInput<'py> {
    rows: Indices<'py>,
    columns: Indices<'py>,
    values: Floats<'py>,
    rank: usize,
}

#[derive(FromPyObject)]
pub struct BlockInput<'py> {
    pub codes: PyReadonlyArray1<'py, u32>,
    pub starts: PyReadonlyArray1<'py, u32>,
    pub values: PyReadonlyArray2<'py, f64>,
    pub columns: usize,
    pub transform: Option<PyReadonlyArray2<'py, f64>>,
    penalties: Vec<PenaltyInput<'py>>,
}

#[derive(FromPyObject)]
pub struct PredictorInput<'py> {
    pub rows: usize,
    pub blocks: Vec<BlockInput<'py>>,
    offset: Option<Floats<'py>>,
}

/// Copies a matrix in row-major order, checking for Ctrl-C between chunks.
pub fn copy_row_major(matrix: &PyReadonlyArray2<f64>) -> PyResult<Vec<f64>> {
    let view = matrix.as_array();
    let mut values = Vec::with_capacity(view.len());
    for chunk in view.axis_chunks_iter(Axis(0), (VALUES_PER_CHECK / view.ncols().max(1)).max(1)) {
        matrix.py().check_signals()?;
        match chunk.as_slice() {
            Some(slice) => values.extend_from_slice(slice),
            None => chunk.iter().for_each(|&value| values.push(value)),
        }
    }
    Ok(values)
}

impl BlockInput<'_> {
    fn to_term(&self) -> PyResult<Term> {
        let penalties = self.penalties.iter().map(|PenaltyInput { rows, columns, values, rank }| {
            let indices = to_usize(rows).into_iter().zip(to_usize(columns));
            let entries = indices.zip(values.as_array()).map(|((i, j), &value)| (i, j, value)).collect();
            Penalty { entries, rank: *rank }
        });
        let table = Table {
            starts: self.starts.to_vec()?,
            width: self.values.as_array().ncols(),
            values: copy_row_major(&self.values)?,
            columns: self.columns,
            transform: self.transform.as_ref().map(copy_row_major).transpose()?,
            penalties: penalties.collect(),
        };
        Ok(Term { codes: self.codes.as_slice()?.into(), table: Arc::new(table) })
    }
}

/// The predictors of a model, arranged for fitting.
#[pyclass(name = "Model", module = "epiknot._core.additive", frozen)]
pub struct PyModel(pub Model);

#[pymethods]
impl PyModel {
    #[new]
    fn new(py: Python<'_>, predictors: Vec<PredictorInput<'_>>) -> PyResult<Self> {
        let predictors = predictors.iter().map(|PredictorInput { rows, blocks, offset }| {
            let terms = blocks.iter().map(BlockInput::to_term).collect::<PyResult<_>>()?;
            let offset = offset.as_ref().map(|values| values.as_slice().map(Arc::from)).transpose()?;
            Ok(Predictor { rows: *rows, terms, offset })
        });
        let predictors = predictors.collect::<PyResult<_>>()?;
        let model = run(py, "Preparing the model", |control| Ok(Model::new(predictors, control)))?;
        model.map(Self).map_err(|error| SizeError::new_err(error.to_string()))
    }

    fn find_collinear(&self, py: Python<'_>) -> PyResult<Vec<usize>> {
        run(py, "Checking the terms", |control| self.0.find_collinear(control))
    }
}

/// An arrowhead matrix: each coefficient's storage position, each skyline row's first column, and the entries.
#[derive(IntoPyObject)]
struct PrecisionOutput<'py> {
    permutation: Vector<'py, i64>,
    first_columns: Vector<'py, i64>,
    values: Vector<'py>,
}

/// The fields of [`Fit`], as a dictionary.
#[derive(IntoPyObject)]
pub struct FitOutput<'py> {
    coefficients: Vector<'py>,
    log_smoothing: Vector<'py>,
    penalised_edf: Vector<'py>,
    next_step: Vector<'py>,
    loglik: f64,
    penalised_loglik: f64,
    score: f64,
    edf: f64,
    converged: bool,
    iterations: usize,
    precision: PrecisionOutput<'py>,
}

impl<'py> FitOutput<'py> {
    pub fn new(py: Python<'py>, fit: Fit) -> Self {
        let to_indices = |values: &[usize]| PyArray1::from_iter(py, values.iter().map(|&value| value as i64));
        Self {
            coefficients: PyArray1::from_vec(py, fit.coefficients),
            log_smoothing: PyArray1::from_vec(py, fit.log_smoothing),
            penalised_edf: PyArray1::from_vec(py, fit.penalised_edf),
            next_step: PyArray1::from_vec(py, fit.next_step),
            loglik: fit.loglik,
            penalised_loglik: fit.penalised_loglik,
            score: fit.score,
            edf: fit.edf,
            converged: fit.converged,
            iterations: fit.iterations,
            precision: PrecisionOutput {
                permutation: to_indices(&fit.precision.layout.permutation),
                first_columns: to_indices(&fit.precision.layout.skyline.first),
                values: PyArray1::from_vec(py, fit.precision.values),
            },
        }
    }
}
