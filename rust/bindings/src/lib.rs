//! The `epiknot._core` extension: arrays in, arrays out, interpreter lock released.

mod additive;
mod distributions;
mod imputation;
mod joint;
mod runner;
mod sampler_api;
mod trend;

use pyo3::prelude::*;

type Register = fn(&Bound<'_, PyModule>) -> PyResult<()>;

#[pymodule]
fn _core(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let areas: [(&str, Register); 6] = [
        ("distributions", distributions::register),
        ("trend", trend::register),
        ("additive", additive::register),
        ("selection", additive::selection::register),
        ("imputation", imputation::register),
        ("joint", joint::register),
    ];
    let imported = module.py().import("sys")?.getattr("modules")?;
    for (name, register) in areas {
        let full_name = format!("epiknot._core.{name}");
        let area = PyModule::new(module.py(), &full_name)?;
        register(&area)?;
        module.add(name, &area)?;
        imported.set_item(full_name, area)?;
    }
    Ok(())
}
