//! The `epiknot._core.additive` kernels.

mod basis_table;
mod families;
mod gamlss;
mod jets;
mod model;
mod posterior;
pub mod selection;

use pyo3::prelude::*;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<basis_table::KeyCodes>()?;
    module.add_class::<basis_table::SplineRows>()?;
    module.add_class::<families::LogTails>()?;
    module.add_class::<jets::Jets>()?;
    module.add_class::<model::PyModel>()?;
    module.add_class::<posterior::PyPosterior>()?;
    module.add_function(wrap_pyfunction!(basis_table::factorise_keys, module)?)?;
    module.add_function(wrap_pyfunction!(basis_table::evaluate_splines, module)?)?;
    module.add_function(wrap_pyfunction!(basis_table::compute_column_norms, module)?)?;
    module.add_function(wrap_pyfunction!(families::evaluate_log_density, module)?)?;
    module.add_function(wrap_pyfunction!(families::evaluate_log_tails, module)?)?;
    module.add_function(wrap_pyfunction!(families::compute_quantile_gradient, module)?)?;
    module.add_function(wrap_pyfunction!(gamlss::fit_gamlss, module)?)?;
    module.add_function(wrap_pyfunction!(gamlss::compute_penalised_loglik, module)?)?;
    module.add_function(wrap_pyfunction!(posterior::compute_row_covariances, module)?)
}
