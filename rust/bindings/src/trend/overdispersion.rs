//! The variance function of overdispersed counts.

use epiknot_trend::overdispersion::estimate_sigma;
use numpy::PyReadonlyArray1;
use pyo3::prelude::*;

use super::tables::{Array, collect_field, concatenate_series, get_row_range};
use crate::runner::run;

#[pyfunction]
#[pyo3(signature = (*, starts, means, squared_residuals, leverages, min_dispersion))]
pub fn estimate_overdispersion<'py>(
    py: Python<'py>,
    starts: PyReadonlyArray1<'py, i64>,
    means: PyReadonlyArray1<'py, f64>,
    squared_residuals: PyReadonlyArray1<'py, f64>,
    leverages: PyReadonlyArray1<'py, f64>,
    min_dispersion: f64,
) -> PyResult<Array> {
    let (starts, means, squares) = (starts.as_slice()?, means.as_slice()?, squared_residuals.as_slice()?);
    let leverages = leverages.as_slice()?;
    let sigmas = run(py, "Estimating overdispersion", |control| {
        concatenate_series(starts.len() - 1, |series| {
            let rows = get_row_range(starts, series);
            let [means, squares, leverages] = [means, squares, leverages].map(|values| &values[rows.clone()]);
            Ok(vec![estimate_sigma(means, squares, leverages, min_dispersion, control)?])
        })
    })?;
    Ok(collect_field(&sigmas, |&sigma| sigma))
}
