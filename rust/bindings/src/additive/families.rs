//! The families' densities and tails at given linear predictors.

use std::ops::Range;

use epiknot_distributions::families::{Family, Rows};
use epiknot_numerics::autodiff::{BLOCK, Lane, row_block};
use epiknot_numerics::simd::{self, vectorised};
use numpy::PyArray2;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::jets::{Jets, compute_jets, map_blocks};
use super::model::{Floats, as_optional_slice};

/// The lanes of one function of a family's predictors.
const FAMILY_LANES: usize = row_block::lane_count(3);

pub fn get_family(name: &str) -> PyResult<Family> {
    Family::from_name(name).ok_or_else(|| PyValueError::new_err(format!("Unknown family kernel {name:?}.")))
}

/// ln P(Y <= y) and ln P(Y > y).
#[pyclass(module = "epiknot._core.additive", frozen, get_all)]
pub struct LogTails {
    lower: Py<Jets>,
    upper: Py<Jets>,
}

/// Returns the kernels' inputs: `y`, then three predictors. `y` pads a family that has fewer.
fn list_inputs<'a, 'py>(y: &'a Floats<'py>, eta: &'a [Floats<'py>]) -> Vec<&'a Floats<'py>> {
    std::iter::once(y).chain(eta).chain(std::iter::repeat(y)).take(4).collect()
}

fn build_rows<'a>(rows: Range<usize>, inputs: &'a [Lane], trials: Option<&'a [f64]>) -> Rows<'a> {
    Rows { y: &inputs[0][..rows.len()], trials: trials.map(|values| &values[rows]), eta: &inputs[1..] }
}

#[pyfunction]
#[pyo3(signature = (kernel, y, eta, trials, *, derivatives = false))]
pub fn evaluate_log_density<'py>(
    py: Python<'py>,
    kernel: &str,
    y: Floats<'py>,
    eta: Vec<Floats<'py>>,
    trials: Option<Floats>,
    derivatives: bool,
) -> PyResult<Jets> {
    let family = get_family(kernel)?;
    let trials = as_optional_slice(&trials)?;
    let variable_count = if derivatives { family.parameter_count() } else { 0 };
    compute_jets(py, &list_inputs(&y, &eta), variable_count, &|rows, inputs, output| {
        family.log_density(build_rows(rows, inputs, trials), &mut output[..FAMILY_LANES]);
    })
}

#[pyfunction]
#[pyo3(signature = (kernel, y, eta, trials, *, derivatives = false))]
pub fn evaluate_log_tails<'py>(
    py: Python<'py>,
    kernel: &str,
    y: Floats<'py>,
    eta: Vec<Floats<'py>>,
    trials: Option<Floats>,
    derivatives: bool,
) -> PyResult<LogTails> {
    let family = get_family(kernel)?;
    let trials = as_optional_slice(&trials)?;
    let variable_count = if derivatives { family.parameter_count() } else { 0 };
    let lane_count = row_block::lane_count(variable_count);
    let lanes: Vec<_> = (0..lane_count).chain(FAMILY_LANES..FAMILY_LANES + lane_count).collect();
    let array = map_blocks(py, &list_inputs(&y, &eta), &lanes, &|rows, inputs, output| {
        let (lower, upper) = output[..2 * FAMILY_LANES].split_at_mut(FAMILY_LANES);
        family.log_tails(build_rows(rows, inputs, trials), lower, upper);
    })?;
    let view_tail = |first_lane| Py::new(py, Jets::from_lanes(&array, first_lane, variable_count)?);
    Ok(LogTails { lower: view_tail(0)?, upper: view_tail(lane_count)? })
}

/// Returns the gradient in the predictors of a continuous family's `quantiles`, indexed by predictor and row.
///
/// Differentiating F(q) = p gives dq = -dF / f. The smaller tail is used, whose logarithm is the more accurate.
#[pyfunction]
pub fn compute_quantile_gradient<'py>(
    py: Python<'py>,
    kernel: &str,
    quantiles: Floats<'py>,
    eta: Vec<Floats<'py>>,
) -> PyResult<Bound<'py, PyArray2<f64>>> {
    let family = get_family(kernel)?;
    let lanes: Vec<_> = (0..family.parameter_count()).map(row_block::gradient_lane).collect();
    map_blocks(py, &list_inputs(&quantiles, &eta), &lanes, &|rows, inputs, output| {
        let rows = build_rows(rows, inputs, None);
        let (lower, upper) = output[..2 * FAMILY_LANES].split_at_mut(FAMILY_LANES);
        let mut density = [[0.0; BLOCK]; FAMILY_LANES];
        family.log_tails(rows, lower, upper);
        family.log_density(rows, &mut density);
        vectorised(
            #[inline(always)]
            || {
                let ratios: Lane =
                    std::array::from_fn(|row| simd::exp(lower[0][row].min(upper[0][row]) - density[0][row]));
                for &lane in &lanes {
                    for (row, ratio) in ratios.iter().enumerate() {
                        let slope =
                            if lower[0][row] < upper[0][row] { -lower[lane][row] } else { upper[lane][row] };
                        lower[lane][row] = ratio * slope;
                    }
                }
            },
        );
    })
}
