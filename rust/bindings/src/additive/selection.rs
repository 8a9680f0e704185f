//! The `epiknot._core.selection` kernels.

use epiknot_additive::selection::conditional_quantile::{self, MissingRows};
use epiknot_additive::selection::likelihood::Selection;
use epiknot_additive::selection::search::{self, MaximumSummary, SearchPlan};
use epiknot_additive::{Likelihood, Settings, Start, engine};
use epiknot_distributions::copulas::{Copula, Points};
use epiknot_numerics::autodiff::row_block;
use numpy::PyArray1;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::families::get_family;
use super::jets::{Jets, compute_jets};
use super::model::{FitOutput, Floats, PyModel, Vector, as_optional_slice};
use crate::runner::run;

const HAS_ENOUGH_LANES: &str = "the output has lanes for five variables";

#[pyclass(name = "Copula", module = "epiknot._core.selection", frozen)]
struct PyCopula(Copula);

#[pymethods]
impl PyCopula {
    #[new]
    fn new(name: &str, signs: [f64; 3], df: f64) -> PyResult<Self> {
        let copula = Copula::new(name, signs, df);
        copula.map(Self).ok_or_else(|| PyValueError::new_err(format!("Unknown copula kernel {name:?}.")))
    }

    /// Returns ln P(U > u | V = v) if `u_above`, else ln P(U <= u | V = v). `a` and `b` are the log odds of u and v.
    #[pyo3(signature = (a, b, s, *, u_above, derivatives = false))]
    fn evaluate_conditional<'py>(
        &self,
        a: Floats<'py>,
        b: Floats<'py>,
        s: Floats<'py>,
        u_above: bool,
        derivatives: bool,
    ) -> PyResult<Jets> {
        compute_jets(a.py(), &[&a, &b, &s], if derivatives { 3 } else { 0 }, &|rows, inputs, output| {
            let points = Points::new(&inputs[0], &inputs[1], &inputs[2], rows.len());
            self.0.conditional(points, u_above, output.first_chunk_mut().expect(HAS_ENOUGH_LANES));
        })
    }

    /// Returns the log probability of one quadrant about (u, v).
    #[pyo3(signature = (a, b, s, *, u_above, v_above, derivatives = false))]
    fn evaluate_corner<'py>(
        &self,
        a: Floats<'py>,
        b: Floats<'py>,
        s: Floats<'py>,
        u_above: bool,
        v_above: bool,
        derivatives: bool,
    ) -> PyResult<Jets> {
        compute_jets(a.py(), &[&a, &b, &s], if derivatives { 3 } else { 0 }, &|rows, inputs, output| {
            let points = Points::new(&inputs[0], &inputs[1], &inputs[2], rows.len());
            if derivatives {
                self.0.corner_jets(
                    points,
                    [u_above, v_above],
                    output.first_chunk_mut().expect(HAS_ENOUGH_LANES),
                );
            } else {
                self.0.corner(points, [u_above, v_above], output.first_chunk_mut().expect(HAS_ENOUGH_LANES));
            }
        })
    }

    /// Returns each missing row's quantile `p`, or with a `seed` a draw, as a fraction of the marginal probability
    /// between the log odds `lower` and `upper`.
    #[pyo3(signature = (a, s, lower, upper, p, *, seed = None))]
    fn compute_missing_quantiles<'py>(
        &self,
        a: Floats<'py>,
        s: Floats,
        lower: Floats,
        upper: Floats,
        p: Floats,
        seed: Option<u64>,
    ) -> PyResult<Vector<'py>> {
        let rows = MissingRows {
            a: a.as_slice()?,
            s: s.as_slice()?,
            lower: lower.as_slice()?,
            upper: upper.as_slice()?,
            p: p.as_slice()?,
            seed,
        };
        let fractions = run(a.py(), "Imputing", |control| {
            conditional_quantile::compute_quantile_fractions(&self.0, rows, control)
        })?;
        Ok(PyArray1::from_vec(a.py(), fractions))
    }
}

#[derive(FromPyObject)]
struct LikelihoodInput<'py> {
    link: String,
    family: String,
    discrete: bool,
    copula: PyRef<'py, PyCopula>,
    y: Floats<'py>,
    observed: usize,
    weights: Option<Floats<'py>>,
    fixed: Option<f64>,
    limits: [f64; 2],
}

impl LikelihoodInput<'_> {
    fn view(&self) -> PyResult<Selection<'_>> {
        Ok(Selection {
            link: get_family(&self.link)?,
            family: get_family(&self.family)?,
            discrete: self.discrete,
            copula: &self.copula.0,
            y: self.y.as_slice()?,
            observed: self.observed,
            weights: as_optional_slice(&self.weights)?,
            fixed: self.fixed,
            limits: self.limits,
        })
    }
}

#[derive(IntoPyObject)]
struct MaximumOutput {
    /// The mean of s over the observed rows.
    mean_dependence: f64,
    loglik: f64,
    edf: f64,
    converged: bool,
}

#[derive(IntoPyObject)]
struct SearchOutput<'py> {
    best: FitOutput<'py>,
    other_maxima: Vec<MaximumOutput>,
}

/// Searches for the highest maximum. The keyword arguments are the fields of [`SearchPlan`].
#[pyfunction]
#[pyo3(signature = (model, likelihood, *, grid, origin, only_last, log_smoothing))]
fn fit_selection<'py>(
    py: Python<'py>,
    model: &PyModel,
    likelihood: LikelihoodInput,
    grid: Vec<f64>,
    origin: usize,
    only_last: bool,
    log_smoothing: Vec<f64>,
) -> PyResult<SearchOutput<'py>> {
    let likelihood = likelihood.view()?;
    let plan = SearchPlan { grid: &grid, origin, only_last, smoothing: &log_smoothing };
    let (fit, maxima) = run(py, "Fitting", |control| search::fit(&model.0, likelihood, &plan, control))?;
    let other_maxima =
        maxima.into_iter().map(|MaximumSummary { mean_dependence, loglik, edf, converged }| MaximumOutput {
            mean_dependence,
            loglik,
            edf,
            converged,
        });
    Ok(SearchOutput { best: FitOutput::new(py, fit), other_maxima: other_maxima.collect() })
}

/// Fits from `start`, keeping `log_smoothing` and the `fixed_coefficients` at their starting values.
#[pyfunction]
fn fit_constrained<'py>(
    py: Python<'py>,
    model: &PyModel,
    likelihood: LikelihoodInput,
    start: Floats,
    log_smoothing: Vec<f64>,
    fixed_coefficients: Vec<usize>,
    tolerance: f64,
) -> PyResult<FitOutput<'py>> {
    let likelihood = likelihood.view()?;
    let start = Start { coefficients: start.as_slice()?.to_vec(), log_smoothing };
    let settings = Settings {
        select_smoothing: false,
        average_random_effects: false,
        fixed_coefficients,
        tolerance,
        max_iterations: 60,
        ..Settings::default()
    };
    let fit = run(py, "Profiling", |control| engine::fit(&model.0, &likelihood, start, &settings, control))?;
    Ok(FitOutput::new(py, fit))
}

#[pyfunction]
fn compute_penalised_loglik(
    py: Python<'_>,
    model: &PyModel,
    likelihood: LikelihoodInput,
    coefficients: Floats,
    log_smoothing: Vec<f64>,
) -> PyResult<f64> {
    let likelihood = likelihood.view()?;
    let coefficients = coefficients.as_slice()?;
    run(py, "Likelihood", |control| {
        let loglik = engine::compute_loglik(&model.0, &likelihood, coefficients, control)?;
        Ok(loglik - model.0.compute_half_penalty(coefficients, &log_smoothing))
    })
}

/// Returns each row's log-likelihood and its derivatives in the predictors.
#[pyfunction]
fn evaluate_rows(py: Python<'_>, likelihood: LikelihoodInput, eta: Vec<Floats>) -> PyResult<Jets> {
    let likelihood = likelihood.view()?;
    compute_jets(py, &eta.iter().collect::<Vec<_>>(), eta.len(), &|rows, inputs, output| {
        likelihood.evaluate(rows, inputs, &mut output[..row_block::lane_count(inputs.len())]);
    })
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<PyCopula>()?;
    module.add_function(wrap_pyfunction!(fit_selection, module)?)?;
    module.add_function(wrap_pyfunction!(fit_constrained, module)?)?;
    module.add_function(wrap_pyfunction!(compute_penalised_loglik, module)?)?;
    module.add_function(wrap_pyfunction!(evaluate_rows, module)?)
}
