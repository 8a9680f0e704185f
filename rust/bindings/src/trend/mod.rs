//! The `epiknot._core.trend` kernels. Each takes the concatenated rows of many series.

mod averaged;
mod joinpoint;
mod overdispersion;
mod segmented;
mod tables;

use pyo3::prelude::*;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(joinpoint::fit_joinpoint, module)?)?;
    module.add_function(wrap_pyfunction!(joinpoint::profile_joinpoints, module)?)?;
    module.add_function(wrap_pyfunction!(joinpoint::resample_joinpoint, module)?)?;
    module.add_function(wrap_pyfunction!(joinpoint::compare_joinpoint_series, module)?)?;
    module.add_function(wrap_pyfunction!(segmented::fit_segmented, module)?)?;
    module.add_function(wrap_pyfunction!(segmented::resample_segmented, module)?)?;
    module.add_function(wrap_pyfunction!(segmented::test_additional_knot, module)?)?;
    module.add_function(wrap_pyfunction!(averaged::summarise_posterior, module)?)?;
    module.add_class::<averaged::DrawCache>()?;
    module.add_function(wrap_pyfunction!(segmented::resample_segmented_band, module)?)?;
    module.add_function(wrap_pyfunction!(overdispersion::estimate_overdispersion, module)?)?;
    Ok(())
}
