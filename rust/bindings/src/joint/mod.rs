//! The `epiknot._core.joint` kernels. Their interface is documented in `_core/joint.pyi`.

mod arguments;
mod results;

use std::sync::Arc;

use epiknot_joint::MAX_EFFECTS;
use epiknot_joint::bfgs::find_mode;
use epiknot_joint::hazard::{HazardBlock, Slot, pack_blocks};
use epiknot_joint::hmc::Sampler;
use epiknot_joint::likelihood::{Model, Task};
use epiknot_joint::log_density::LogDensity;
use epiknot_joint::marker::Marker;
use epiknot_joint::posterior::Posterior;
use epiknot_joint::predict::Predictor;
use epiknot_numerics::simd::WIDTH;
use ndarray::{Array1, Array2};
use numpy::{IntoPyArray, PyArray1, PyArray2, PyReadonlyArray1, PyUntypedArrayMethods};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::runner::run;
use arguments::{
    FloatMatrix, FloatVector, HazardBatch, HazardPart, LinearPrior, MarkerVisits, QuadratureRule, Shear,
    Subsample, VariancePrior, borrow_rows, build_transform,
};
use results::{ChainDraws, EffectDraws, Mode, PathSummaries, PersonTerms};

/// The hazard design at each person's time nodes, packed into SIMD blocks.
#[pyclass(frozen, module = "epiknot._core.joint")]
struct Hazards {
    person_count: usize,
    effect_count: usize,
    blocks: Arc<Vec<HazardBlock>>,
}

#[pymethods]
impl Hazards {
    #[new]
    fn new(person_count: usize, effect_count: usize, batches: &Bound<'_, PyAny>) -> PyResult<Self> {
        if !(1..=MAX_EFFECTS).contains(&effect_count) {
            let message = format!("effect_count must be from 1 to {MAX_EFFECTS}, not {effect_count}");
            return Err(PyValueError::new_err(message));
        }
        let mut blocks = vec![];
        for batch in batches.try_iter()? {
            let HazardBatch { person_count: batch_size, parts } = batch?.extract()?;
            let parts = parts.iter().map(HazardPart::borrow).collect::<PyResult<Vec<_>>>()?;
            blocks.extend(batches.py().detach(|| pack_blocks(&parts, batch_size, effect_count)));
        }
        blocks.resize_with(person_count.div_ceil(WIDTH), || HazardBlock::empty(effect_count));
        Ok(Self { person_count, effect_count, blocks: Arc::new(blocks) })
    }
}

/// A joint model with its priors.
#[pyclass(frozen, module = "epiknot._core.joint")]
struct Density(Posterior);

#[pymethods]
impl Density {
    #[new]
    #[pyo3(signature = (hazards, *, slots, visits, rule, linear_priors, variance_prior, shear, subsample))]
    #[allow(clippy::too_many_arguments)]
    fn new(
        py: Python<'_>,
        hazards: &Hazards,
        slots: Vec<Slot>,
        visits: MarkerVisits,
        rule: QuadratureRule,
        linear_priors: Vec<LinearPrior>,
        variance_prior: Option<VariancePrior>,
        shear: Option<Shear>,
        subsample: Option<Subsample>,
    ) -> PyResult<Self> {
        let visits = visits.borrow()?;
        let tasks = match &subsample {
            Some(subsample) => Task::split_by_weight(subsample.weights.as_slice()?),
            None => Task::split_by_weight(&vec![1.0; hazards.blocks.len()]),
        };
        let model = Model {
            tasks,
            person_count: hazards.person_count,
            marker: run(py, "Summing visits", |control| {
                Marker::new(&visits, hazards.person_count, hazards.effect_count, control)
            })?,
            blocks: Arc::clone(&hazards.blocks),
            slots,
            rule: rule.into(),
        };
        Ok(Self(Posterior {
            model,
            linear: linear_priors.into_iter().map(Into::into).collect(),
            variances: variance_prior.map(Into::into),
            shear: shear.map(Into::into).unwrap_or_default(),
            correction: subsample.map(Into::into),
        }))
    }

    fn evaluate<'py>(
        &self,
        py: Python<'py>,
        position: Vec<f64>,
    ) -> PyResult<(f64, Bound<'py, PyArray1<f64>>)> {
        let mut gradient = vec![0.0; position.len()];
        let value = run(py, "Likelihood", |control| {
            Ok(self.0.with_control(control).log_density(&position, &mut gradient, true))
        })?;
        Ok((value, gradient.into_pyarray(py)))
    }

    fn compute_parameters<'py>(&self, positions: FloatMatrix<'py>) -> PyResult<Bound<'py, PyArray2<f64>>> {
        let rows = borrow_rows(&positions)?;
        let values = rows.iter().flat_map(|position| self.0.compute_parameters(position)).collect();
        let parameters = Array2::from_shape_vec((rows.len(), positions.shape()[1]), values)
            .expect("a position has one coordinate for each parameter");
        Ok(parameters.into_pyarray(positions.py()))
    }

    #[pyo3(signature = (centre, factor, *, warm_start, tolerance))]
    fn find_mode(
        &self,
        py: Python<'_>,
        centre: FloatVector,
        factor: FloatMatrix,
        warm_start: bool,
        tolerance: f64,
    ) -> PyResult<Mode> {
        let start = build_transform(&centre, &factor);
        let mode = run(py, "Finding the mode", |control| {
            find_mode(&self.0.with_control(control), start, warm_start, tolerance, control)
        })?;
        Ok(Mode::new(py, mode))
    }

    #[pyo3(signature = (starts, *, centre, factor, step_size, max_path_length, draw_count, seed, exact_density))]
    #[allow(clippy::too_many_arguments)]
    fn sample(
        &self,
        py: Python<'_>,
        starts: FloatMatrix,
        centre: FloatVector,
        factor: FloatMatrix,
        step_size: f64,
        max_path_length: f64,
        draw_count: usize,
        seed: u64,
        exact_density: Option<&Self>,
    ) -> PyResult<ChainDraws> {
        let transform = &build_transform(&centre, &factor);
        let starts: Vec<Array1<f64>> = borrow_rows(&starts)?.iter().map(|row| row.to_vec().into()).collect();
        let chains = run(py, "Sampling", |control| {
            let target = &self.0.with_control(control);
            let exact_target = exact_density.map(|density| density.0.with_control(control));
            let exact_target = exact_target.as_ref().map(|target| target as &dyn LogDensity);
            let sampler = Sampler { target, exact_target, transform, step_size, max_path_length };
            sampler.sample_chains(&starts, draw_count, seed, control)
        })?;
        Ok(ChainDraws::new(py, &chains, draw_count, transform.get_dimension()))
    }

    fn evaluate_people(&self, py: Python<'_>, draws: FloatMatrix) -> PyResult<PersonTerms> {
        let draws = borrow_rows(&draws)?;
        let terms = run(py, "Likelihood", |control| self.0.model.evaluate_people(&draws, control))?;
        Ok(PersonTerms::new(py, &terms))
    }

    fn draw_effects(
        &self,
        py: Python<'_>,
        draws: FloatMatrix,
        seeds: PyReadonlyArray1<u64>,
    ) -> PyResult<EffectDraws> {
        let predictor =
            Predictor { model: &self.0.model, draws: &borrow_rows(&draws)?, seeds: seeds.as_slice()? };
        Ok(EffectDraws::new(py, &run(py, "Random effects", |control| predictor.draw_effects(control))?))
    }

    #[pyo3(signature = (draws, seeds, *, level, cause_count))]
    fn predict_paths(
        &self,
        py: Python<'_>,
        draws: FloatMatrix,
        seeds: PyReadonlyArray1<u64>,
        level: f64,
        cause_count: usize,
    ) -> PyResult<PathSummaries> {
        let predictor =
            Predictor { model: &self.0.model, draws: &borrow_rows(&draws)?, seeds: seeds.as_slice()? };
        let summaries =
            run(py, "Predicting", |control| predictor.predict_paths(level, cause_count, control))?;
        Ok(PathSummaries::new(py, &summaries))
    }
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("MAX_EFFECTS", MAX_EFFECTS)?;
    module.add("PEOPLE_PER_BLOCK", WIDTH)?;
    module.add_class::<Hazards>()?;
    module.add_class::<Density>()?;
    module.add_class::<Mode>()?;
    module.add_class::<ChainDraws>()?;
    module.add_class::<PersonTerms>()?;
    module.add_class::<EffectDraws>()?;
    module.add_class::<PathSummaries>()
}
