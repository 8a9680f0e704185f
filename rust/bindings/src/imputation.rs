//! The `epiknot._core.imputation` kernels.

use std::collections::BTreeSet;

use epiknot_imputation::chain::{self, ChainTask};
use epiknot_imputation::expression::Program;
use epiknot_imputation::model;
use epiknot_numerics::{Error, Result};
use numpy::ndarray::{Array2, Array3, ArrayView1};
use numpy::{IntoPyArray, PyArray1, PyArray2, PyArray3, PyReadonlyArray1, PyReadonlyArray2};
use pyo3::prelude::*;

use crate::runner::{run, to_python};

type Source = Vec<(String, Vec<f64>)>;

#[derive(FromPyObject)]
struct Target {
    name: String,
    column: usize,
    method: String,
    level_count: usize,
    predictors: Vec<usize>,
    lower: Option<Source>,
    upper: Option<Source>,
    condition: Option<Source>,
    otherwise: f64,
    delta: f64,
    is_cluster_level: bool,
}

#[derive(FromPyObject)]
struct DerivedColumn {
    name: String,
    column: usize,
    program: Source,
}

#[derive(FromPyObject)]
struct ChainModel<'py> {
    columns: Vec<PyReadonlyArray1<'py, f64>>,
    terms: Vec<Source>,
    smooth_terms: Vec<usize>,
    targets: Vec<Target>,
    derived: Vec<DerivedColumn>,
    groups: Option<PyReadonlyArray1<'py, i64>>,
}

impl ChainModel<'_> {
    fn build_model<'a>(&self, columns: Vec<&'a [f64]>) -> Result<model::Model<'a>> {
        let parse = |source: &Source| Program::parse(source, self.columns.len());
        let build_target = |target: &Target| {
            Ok(model::Target {
                name: target.name.clone(),
                column: target.column,
                method: target.method.clone(),
                level_count: target.level_count,
                predictors: target.predictors.clone(),
                lower: target.lower.as_ref().map(parse).transpose()?,
                upper: target.upper.as_ref().map(parse).transpose()?,
                condition: target.condition.as_ref().map(parse).transpose()?,
                otherwise: target.otherwise,
                delta: target.delta,
                is_cluster_level: target.is_cluster_level,
            })
        };
        let build_derived = |DerivedColumn { name, column, program }: &DerivedColumn| {
            Ok(model::DerivedColumn { name: name.clone(), column: *column, program: parse(program)? })
        };
        let convert_code = |&code: &i64| {
            u32::try_from(code).map_err(|_| Error::Data(format!("The group code {code} is invalid.")))
        };
        let groups = self.groups.as_ref().map(|codes| codes.as_array().iter().map(convert_code).collect());
        Ok(model::Model {
            columns,
            terms: self.terms.iter().map(parse).collect::<Result<_>>()?,
            smooth_terms: self.smooth_terms.clone(),
            targets: self.targets.iter().map(build_target).collect::<Result<_>>()?,
            derived: self.derived.iter().map(build_derived).collect::<Result<_>>()?,
            groups: groups.transpose()?,
        })
    }
}

#[derive(IntoPyObject)]
struct ChainDraws<'py> {
    values: Vec<Bound<'py, PyArray2<f64>>>,
    means: Bound<'py, PyArray3<f64>>,
    sds: Bound<'py, PyArray3<f64>>,
    dropped: Vec<(usize, usize)>,
}

fn borrow_slices<'a>(arrays: &'a [PyReadonlyArray1<f64>]) -> PyResult<Vec<&'a [f64]>> {
    arrays.iter().map(|array| Ok(array.as_slice()?)).collect()
}

#[pyfunction]
fn run_chains<'py>(
    py: Python<'py>,
    model: ChainModel<'py>,
    chains: Vec<u64>,
    seed: u64,
    first_iteration: u64,
    iteration_count: usize,
    start: Option<Vec<PyReadonlyArray2<'py, f64>>>,
) -> PyResult<ChainDraws<'py>> {
    let model = model.build_model(borrow_slices(&model.columns)?).map_err(to_python)?;
    let mut tasks: Vec<ChainTask> = chains.iter().map(|&index| ChainTask { index, start: None }).collect();
    for array in start.iter().flatten() {
        let rows =
            array.as_slice()?.chunks(array.as_array().ncols().max(1)).chain(std::iter::repeat(&[][..]));
        tasks.iter_mut().zip(rows).for_each(|(task, row)| task.start.get_or_insert_default().push(row));
    }
    let (mut values, mut traces, mut dropped) = (Vec::new(), Vec::new(), BTreeSet::new());
    let iterations = first_iteration..first_iteration + iteration_count as u64;
    run(py, "Chains", |control| {
        let mut chain_position = 0;
        chain::run_chains(&model, &tasks, seed, iterations, control, |result| {
            for (output, row) in result.values.iter().enumerate() {
                if chain_position == 0 {
                    values.push(Array2::zeros((tasks.len(), row.len())));
                }
                values[output].row_mut(chain_position).assign(&ArrayView1::from(row));
            }
            traces.extend(result.traces);
            dropped.extend(result.dropped);
            chain_position += 1;
        })
    })?;
    let shape = (tasks.len(), iteration_count, model.targets.len());
    let to_array =
        |values| Array3::from_shape_vec(shape, values).expect("one value for each visit").into_pyarray(py);
    let (means, sds) = traces.into_iter().unzip();
    Ok(ChainDraws {
        values: values.into_iter().map(|array| array.into_pyarray(py)).collect(),
        means: to_array(means),
        sds: to_array(sds),
        dropped: dropped.into_iter().collect(),
    })
}

#[pyfunction]
fn evaluate_program<'py>(
    py: Python<'py>,
    columns: Vec<PyReadonlyArray1<'py, f64>>,
    program: Source,
) -> PyResult<Bound<'py, PyArray1<f64>>> {
    let columns = borrow_slices(&columns)?;
    let program = Program::parse(&program, columns.len()).map_err(to_python)?;
    let rows: Vec<u32> = (0..columns.iter().map(|column| column.len()).min().unwrap_or(0) as u32).collect();
    Ok(py.detach(|| program.evaluate(&columns, &rows)).into_pyarray(py))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(run_chains, module)?)?;
    module.add_function(wrap_pyfunction!(evaluate_program, module)?)?;
    Ok(())
}
