//! The GAMLSS fit.

use epiknot_additive::censored::{Ranges, Response};
use epiknot_additive::{Settings, Start, engine, gamlss};
use pyo3::prelude::*;

use super::families::get_family;
use super::model::{FitOutput, Floats, PyModel, as_optional_slice};
use crate::runner::run;

fn view_ranges<'a>(bounds: &'a Option<(Floats, Floats)>) -> PyResult<Option<Ranges<'a>>> {
    bounds
        .as_ref()
        .map(|(lower, upper)| Ok(Ranges { lower: lower.as_slice()?, upper: upper.as_slice()? }))
        .transpose()
}

#[derive(FromPyObject)]
pub struct ResponseInput<'py> {
    kernel: String,
    y: Floats<'py>,
    trials: Option<Floats<'py>>,
    weights: Option<Floats<'py>>,
    censoring: Option<(Floats<'py>, Floats<'py>)>,
    truncation: Option<(Floats<'py>, Floats<'py>)>,
}

impl ResponseInput<'_> {
    fn view(&self) -> PyResult<Response<'_>> {
        Ok(Response {
            family: get_family(&self.kernel)?,
            y: self.y.as_slice()?,
            trials: as_optional_slice(&self.trials)?,
            weights: as_optional_slice(&self.weights)?,
            censoring: view_ranges(&self.censoring)?,
            truncation: view_ranges(&self.truncation)?,
        })
    }
}

/// The penalised log-likelihood at other coefficients.
#[pyfunction]
pub fn compute_penalised_loglik(
    py: Python<'_>,
    model: &PyModel,
    response: ResponseInput,
    coefficients: Floats,
    log_smoothing: Vec<f64>,
) -> PyResult<f64> {
    let response = response.view()?;
    let coefficients = coefficients.as_slice()?;
    run(py, "Likelihood", |control| {
        let loglik = engine::compute_loglik(&model.0, &response, coefficients, control)?;
        Ok(loglik - model.0.compute_half_penalty(coefficients, &log_smoothing))
    })
}

/// A log smoothing parameter is chosen where `log_smoothing` has NaN. `start` holds coefficients.
#[pyfunction]
pub fn fit_gamlss<'py>(
    py: Python<'py>,
    model: &PyModel,
    response: ResponseInput,
    log_smoothing: Vec<f64>,
    start: Option<Vec<f64>>,
) -> PyResult<FitOutput<'py>> {
    let response = response.view()?;
    let fixed_penalties =
        (0..log_smoothing.len()).filter(|&penalty| !log_smoothing[penalty].is_nan()).collect();
    let settings = Settings { fixed_penalties, ..Settings::default() };
    let fit = run(py, "Fitting", |control| {
        let coefficients = match start {
            Some(coefficients) => coefficients,
            None => gamlss::compute_start(&model.0, &response, control)?.coefficients,
        };
        gamlss::fit(&model.0, &response, Start { coefficients, log_smoothing }, &settings, control)
    })?;
    Ok(FitOutput::new(py, fit))
}
