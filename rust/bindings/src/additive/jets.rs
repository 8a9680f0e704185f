//! Values with their derivatives in each row, and the loop over row blocks that computes them.

use std::ops::Range;

use epiknot_numerics::autodiff::{BLOCK, Lane, row_block};
use numpy::ndarray::{Array2, ArrayView1, Axis, s};
use numpy::{PyArray1, PyArray2};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PySlice;
use rayon::prelude::*;

use super::model::Floats;
use crate::runner::run;

const ROWS_IN_TASK: usize = 1 << 14;
/// The lanes of one function of five variables, or of two functions of three.
const MAX_LANES: usize = row_block::lane_count(5);

/// Computes output lanes from a range of rows and their input lanes.
pub type BlockKernel<'a> = dyn Fn(Range<usize>, &[Lane], &mut [Lane]) + Sync + 'a;

/// A function's value in each row, its gradient, and the lower triangle of its Hessian in row-major order.
#[pyclass(module = "epiknot._core.additive", frozen, get_all)]
pub struct Jets {
    value: Py<PyArray1<f64>>,
    gradient: Py<PyArray2<f64>>,
    hessian: Py<PyArray2<f64>>,
}

impl Jets {
    /// Views the lanes of `array` from `first_lane`. With a `variable_count` of 0 the derivatives are empty.
    pub fn from_lanes(
        array: &Bound<PyArray2<f64>>,
        first_lane: usize,
        variable_count: usize,
    ) -> PyResult<Self> {
        let view_lanes = |start: usize, end: usize| -> PyResult<_> {
            let lanes =
                PySlice::new(array.py(), (first_lane + start) as isize, (first_lane + end) as isize, 1);
            Ok(array.get_item(lanes)?.cast_into()?.unbind())
        };
        Ok(Self {
            value: array.get_item(first_lane)?.cast_into()?.unbind(),
            gradient: view_lanes(1, 1 + variable_count)?,
            hessian: view_lanes(1 + variable_count, row_block::lane_count(variable_count))?,
        })
    }
}

/// Calls `kernel` on each block of rows of `inputs`, and returns its `output_lanes`, indexed by lane and row.
pub fn map_blocks<'py>(
    py: Python<'py>,
    inputs: &[&Floats],
    output_lanes: &[usize],
    kernel: &BlockKernel,
) -> PyResult<Bound<'py, PyArray2<f64>>> {
    let inputs = inputs.iter().map(|values| values.as_slice()).collect::<Result<Vec<_>, _>>()?;
    let row_count = inputs.first().map_or(0, |values| values.len());
    if inputs.iter().any(|values| values.len() != row_count) {
        return Err(PyValueError::new_err("The input arrays differ in length."));
    }
    let result = run(py, "Probabilities", |control| {
        let mut result = Array2::zeros((output_lanes.len(), row_count));
        let chunks: Vec<_> = result.axis_chunks_iter_mut(Axis(1), ROWS_IN_TASK).collect();
        chunks.into_par_iter().enumerate().try_for_each(|(task, mut chunk)| {
            let mut block = vec![[0.0; BLOCK]; inputs.len()];
            let mut output = [[0.0; BLOCK]; MAX_LANES];
            for start in (0..chunk.ncols()).step_by(BLOCK) {
                control.check()?;
                let count = BLOCK.min(chunk.ncols() - start);
                let first_row = task * ROWS_IN_TASK + start;
                for (lane, values) in block.iter_mut().zip(&inputs) {
                    lane[..count].copy_from_slice(&values[first_row..][..count]);
                }
                kernel(first_row..first_row + count, &block, &mut output);
                for (index, &lane) in output_lanes.iter().enumerate() {
                    chunk
                        .slice_mut(s![index, start..start + count])
                        .assign(&ArrayView1::from(&output[lane][..count]));
                }
            }
            Ok(())
        })?;
        Ok(result)
    })?;
    Ok(PyArray2::from_owned_array(py, result))
}

/// Evaluates a `kernel` that fills the lanes of one function, keeping derivatives in `variable_count` variables.
pub fn compute_jets(
    py: Python,
    inputs: &[&Floats],
    variable_count: usize,
    kernel: &BlockKernel,
) -> PyResult<Jets> {
    let lanes: Vec<_> = (0..row_block::lane_count(variable_count)).collect();
    Jets::from_lanes(&map_blocks(py, inputs, &lanes, kernel)?, 0, variable_count)
}
