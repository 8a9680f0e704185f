//! The kernels' results, as named arrays. Their shapes are documented in `_core/joint.pyi`.

use epiknot_joint::bfgs;
use epiknot_joint::hmc::Draw;
use ndarray::{Array, Array2, Array3, Array4, ArrayView, Axis, Dimension, s};
use numpy::{Element, IntoPyArray, PyArray, PyArray1, PyArray2, PyArray3};
use pyo3::prelude::*;

fn export_array<T: Element, D: Dimension>(py: Python<'_>, array: Array<T, D>) -> Py<PyArray<T, D>> {
    array.into_pyarray(py).unbind()
}

fn export_copy<D: Dimension>(py: Python<'_>, view: ArrayView<f64, D>) -> Py<PyArray<f64, D>> {
    export_array(py, view.as_standard_layout().into_owned())
}

#[pyclass(frozen, get_all, module = "epiknot._core.joint")]
pub struct Mode {
    centre: Py<PyArray1<f64>>,
    factor: Py<PyArray2<f64>>,
    log_density: f64,
    converged: bool,
}

impl Mode {
    pub fn new(py: Python<'_>, mode: bfgs::Mode) -> Self {
        Self {
            centre: export_array(py, mode.transform.centre),
            factor: export_copy(py, mode.transform.factor.view()),
            log_density: mode.value,
            converged: mode.converged,
        }
    }
}

#[pyclass(frozen, get_all, module = "epiknot._core.joint")]
pub struct ChainDraws {
    coordinates: Py<PyArray3<f64>>,
    gradients: Py<PyArray3<f64>>,
    log_density: Py<PyArray2<f64>>,
    acceptance: Py<PyArray2<f64>>,
    diverged: Py<PyArray2<bool>>,
    step_count: Py<PyArray2<i64>>,
}

impl ChainDraws {
    pub fn new(py: Python<'_>, chains: &[Vec<Draw>], draw_count: usize, dimension: usize) -> Self {
        let shape = (chains.len(), draw_count, dimension);
        let draws = Array2::from_shape_fn((shape.0, shape.1), |(chain, draw)| &chains[chain][draw]);
        Self {
            coordinates: export_array(py, Array3::from_shape_fn(shape, |(i, j, k)| chains[i][j].x[k])),
            gradients: export_array(py, Array3::from_shape_fn(shape, |(i, j, k)| chains[i][j].gradient[k])),
            log_density: export_array(py, draws.map(|draw| draw.value + draw.log_ratio)),
            acceptance: export_array(py, draws.map(|draw| draw.acceptance)),
            diverged: export_array(py, draws.map(|draw| draw.diverged)),
            step_count: export_array(py, draws.map(|draw| draw.step_count as i64)),
        }
    }
}

#[pyclass(frozen, get_all, module = "epiknot._core.joint")]
pub struct PersonTerms {
    log_likelihood: Py<PyArray2<f64>>,
    cumulative_hazard: Py<PyArray2<f64>>,
    effects: Py<PyArray3<f64>>,
}

impl PersonTerms {
    pub fn new(py: Python<'_>, terms: &Array3<f64>) -> Self {
        Self {
            log_likelihood: export_copy(py, terms.index_axis(Axis(2), 0)),
            cumulative_hazard: export_copy(py, terms.index_axis(Axis(2), 1)),
            effects: export_copy(py, terms.slice(s![.., .., 2..])),
        }
    }
}

#[pyclass(frozen, get_all, module = "epiknot._core.joint")]
pub struct EffectDraws {
    effects: Py<PyArray3<f64>>,
    cumulative_hazard: Py<PyArray2<f64>>,
}

impl EffectDraws {
    pub fn new(py: Python<'_>, draws: &Array3<f64>) -> Self {
        Self {
            effects: export_copy(py, draws.slice(s![.., ..-1, ..])),
            cumulative_hazard: export_copy(py, draws.slice(s![.., -1, ..])),
        }
    }
}

#[pyclass(frozen, get_all, module = "epiknot._core.joint")]
pub struct PathSummaries {
    mean: Py<PyArray3<f64>>,
    sd: Py<PyArray3<f64>>,
    lower: Py<PyArray3<f64>>,
    upper: Py<PyArray3<f64>>,
}

impl PathSummaries {
    pub fn new(py: Python<'_>, summaries: &Array4<f64>) -> Self {
        let [mean, sd, lower, upper] =
            std::array::from_fn(|index| export_copy(py, summaries.index_axis(Axis(3), index)));
        Self { mean, sd, lower, upper }
    }
}
