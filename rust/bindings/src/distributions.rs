//! `epiknot._core.distributions`: the tables of families and copulas, and the sampler's C functions.

use std::ptr::NonNull;

use epiknot_distributions::copulas::FORMS;
use epiknot_distributions::families::{Family, Interval};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::sampler_api::{CAPSULE_NAME, SAMPLER_API};

#[pyclass(frozen, get_all, module = "epiknot._core.distributions")]
struct FamilyDefinition {
    index: usize,
    name: &'static str,
    r_name: &'static str,
    links: Vec<&'static str>,
    support: Interval,
    is_discrete: bool,
    parameter_ranges: Vec<Interval>,
    has_iterative_quantile: bool,
}

#[pyclass(frozen, get_all, module = "epiknot._core.distributions")]
struct CopulaDefinition {
    name: &'static str,
    r_name: &'static str,
    link: &'static str,
    max_predictor: f64,
    is_one_sided: bool,
}

#[pyfunction]
fn list_families() -> Vec<FamilyDefinition> {
    let describe = |(index, family): (usize, &Family)| {
        let definition = family.definition();
        let sampling = definition.sampling.as_ref();
        FamilyDefinition {
            index,
            name: definition.name,
            r_name: definition.r_name,
            links: definition.links.to_vec(),
            support: definition.support,
            is_discrete: family.is_discrete(),
            parameter_ranges: sampling.map_or(Vec::new(), |sampling| sampling.parameter_ranges.to_vec()),
            has_iterative_quantile: sampling.is_some_and(|sampling| sampling.base.is_iterative()),
        }
    };
    Family::ALL.iter().enumerate().map(describe).collect()
}

#[pyfunction]
fn list_copulas() -> Vec<CopulaDefinition> {
    FORMS
        .iter()
        .map(|form| CopulaDefinition {
            name: form.name,
            r_name: form.r_name,
            link: form.link,
            max_predictor: form.max_predictor,
            is_one_sided: form.is_one_sided,
        })
        .collect()
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    // SAFETY: the pointer is to a static, which the sampler only reads.
    let capsule = unsafe {
        PyCapsule::new_with_pointer(module.py(), NonNull::from(&SAMPLER_API).cast(), CAPSULE_NAME)
    }?;
    module.add("SAMPLER_API", capsule)?;
    module.add_class::<FamilyDefinition>()?;
    module.add_class::<CopulaDefinition>()?;
    module.add_function(wrap_pyfunction!(list_families, module)?)?;
    module.add_function(wrap_pyfunction!(list_copulas, module)?)
}
