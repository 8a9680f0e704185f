//! Runs chains: visits each target in turn, and keeps the design and its Gram matrix up to date.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::ops::Range;

use epiknot_numerics::random::{Stream, create_stream};
use epiknot_numerics::{Control, Error, Result};
use rayon::prelude::*;

use crate::design::compute_mean_and_sd;
use crate::expression::{gather, scatter};
use crate::frame::{Frame, evaluate_bounds, recompute_derived};
use crate::gram::Gram;
use crate::groups::Groups;
use crate::linear::{Regression, find_independent_columns};
use crate::method::{Method, Visit};
use crate::model::{Model, Target};
use crate::plan::Plan;

/// Chains run concurrently while their designs together hold at most this many values (2 GiB).
const MAX_CONCURRENT_VALUES: usize = 1 << 28;

/// One chain to run.
pub struct ChainTask<'a> {
    /// Names the chain's random streams.
    pub index: u64,
    /// The `values` of an earlier run, to continue from.
    pub start: Option<Vec<&'a [f64]>>,
}

pub struct ChainResult {
    /// For each target and then each derived column, the values of its NaN rows.
    pub values: Vec<Vec<f64>>,
    /// The mean and SD of the drawn values, by iteration and then by target.
    pub traces: Vec<(f64, f64)>,
    /// The (target, term) pairs in which the term was constant or collinear in some fit.
    pub dropped: BTreeSet<(usize, usize)>,
}

/// Passes each task's result to `receive`, in order.
pub fn run_chains(
    model: &Model,
    tasks: &[ChainTask],
    seed: u64,
    iterations: Range<u64>,
    control: &Control,
    mut receive: impl FnMut(ChainResult),
) -> Result<()> {
    let plan = Plan::new(model, control)?;
    control.add_steps(tasks.len() * iterations.clone().count() * model.targets.len());
    let chain_size = model.count_rows() * (plan.design.count_columns() + plan.schedule.missing_rows.len());
    for batch in tasks.chunks((MAX_CONCURRENT_VALUES / chain_size.max(1)).max(1)) {
        let run_task =
            |task| Chain::new(&plan, task, seed, control)?.run(seed, task.index, iterations.clone());
        let results: Vec<Result<ChainResult>> = batch.par_iter().with_max_len(1).map(run_task).collect();
        for result in results {
            receive(result?);
        }
    }
    Ok(())
}

struct Chain<'a> {
    plan: &'a Plan<'a>,
    frame: Frame<'a>,
    design: Vec<Cow<'a, [f64]>>,
    /// The cross products of `design` over all rows.
    gram: Gram,
    dropped: BTreeSet<(usize, usize)>,
    control: &'a Control,
}

fn borrow_columns<'a>(columns: &'a [Cow<[f64]>]) -> Vec<&'a [f64]> {
    columns.iter().map(Cow::as_ref).collect()
}

fn name_column(target: &Target, error: Error) -> Error {
    let prefix = |message| format!("Cannot impute '{}'. {message}", target.name);
    match error {
        Error::Data(message) => Error::Data(prefix(message)),
        Error::Convergence(message) => Error::Convergence(prefix(message)),
        Error::Interrupted => error,
    }
}

impl<'a> Chain<'a> {
    fn new(plan: &'a Plan<'a>, task: &ChainTask, seed: u64, control: &'a Control) -> Result<Self> {
        let Plan { model, schedule, .. } = plan;
        let frame = match &task.start {
            Some(values) => schedule.restore_frame(model, values),
            None => schedule.initialise_frame(model, &mut create_stream(seed, &[task.index])),
        };
        let design = plan.design.build_columns(model, &frame, &schedule.all_rows, control)?;
        let gram = Gram::compute(&borrow_columns(&design), &schedule.all_rows, control)?;
        Ok(Self { plan, frame, design, gram, dropped: BTreeSet::new(), control })
    }

    fn run(mut self, seed: u64, chain_index: u64, iterations: Range<u64>) -> Result<ChainResult> {
        let Plan { model, schedule, .. } = self.plan;
        let create_method = |target| Method::new(target).map_err(|error| name_column(target, error));
        let mut methods = model.targets.iter().map(create_method).collect::<Result<Vec<_>>>()?;
        let mut traces = Vec::new();
        for iteration in iterations {
            let mut summaries = vec![(f64::NAN, f64::NAN); methods.len()];
            for &index in &schedule.target_order {
                let mut stream = create_stream(seed, &[chain_index, iteration, index as u64]);
                let outcome = self.visit_target(index, &mut methods[index], &mut stream);
                summaries[index] = outcome.map_err(|error| name_column(&model.targets[index], error))?;
                self.control.advance(1)?;
            }
            traces.extend(summaries);
        }
        let outputs = model.list_outputs().zip(&schedule.missing_rows);
        let values = outputs.map(|(column, rows)| gather(&self.frame[column], rows)).collect();
        Ok(ChainResult { values, traces, dropped: self.dropped })
    }

    /// Redraws one target, and returns the mean and SD of the draws.
    fn visit_target(&mut self, index: usize, method: &mut Method, stream: &mut Stream) -> Result<(f64, f64)> {
        let plan = self.plan;
        let (target, nan_rows) = (&plan.model.targets[index], &plan.schedule.missing_rows[index]);
        let missing_rows = self.filter_rows(target, nan_rows);
        let mut draws = Vec::new();
        if !missing_rows.is_empty() {
            let fit_rows = self.filter_rows(target, &plan.targets[index].observed_rows);
            let bounds = evaluate_bounds(target, &self.frame, &missing_rows);
            validate_bounds(&bounds, &missing_rows)?;
            let values = plan.model.columns[target.column];
            let visit =
                Visit { values, missing_rows: &missing_rows, bounds: &bounds, groups: plan.groups.as_ref() };
            draws = match visit.groups.filter(|_| target.is_cluster_level) {
                Some(groups) => self.draw_cluster_values(index, method, &fit_rows, &visit, groups, stream)?,
                None => self.draw_row_values(index, method, &fit_rows, &visit, stream)?,
            };
        }
        let column = self.frame[target.column].to_mut();
        if target.condition.is_some() {
            nan_rows.iter().for_each(|&row| column[row as usize] = target.otherwise);
        }
        scatter(column, &missing_rows, &draws);
        self.propagate_draws(index)?;
        Ok(compute_mean_and_sd(&draws))
    }

    /// Returns those of `rows` in which the target's condition is true.
    fn filter_rows<'r>(&self, target: &Target, rows: &'r [u32]) -> Cow<'r, [u32]> {
        let Some(condition) = &target.condition else { return rows.into() };
        let flags = condition.evaluate(&self.frame, rows);
        rows.iter().zip(flags).filter(|(_, flag)| flag.abs() > 0.0).map(|(&row, _)| row).collect()
    }

    fn draw_row_values(
        &mut self,
        index: usize,
        method: &mut Method,
        fit_rows: &[u32],
        visit: &Visit,
        stream: &mut Stream,
    ) -> Result<Vec<f64>> {
        let (target, indices) = (&self.plan.model.targets[index], &self.plan.targets[index].design_columns);
        let columns: Vec<&[f64]> = indices.iter().map(|&column| &*self.design[column]).collect();
        let mut gram = self.gram.select(indices);
        // A GLM uses the Gram matrix only to omit collinear terms, and all rows show those.
        if method.has_linear_predictor() || visit.groups.is_some() {
            if target.condition.is_none() && visit.missing_rows.len() < fit_rows.len() {
                gram.subtract(&Gram::compute(&columns, visit.missing_rows, self.control)?);
            } else {
                gram = Gram::compute(&columns, fit_rows, self.control)?;
            }
        }
        let regression =
            build_regression(self.plan, index, &columns, &gram, fit_rows, &mut self.dropped, self.control)?;
        method.draw(target, regression, visit, stream, self.control)
    }

    /// Draws one value for each group without an observed value, from the group means of the predictors.
    fn draw_cluster_values(
        &mut self,
        index: usize,
        method: &mut Method,
        fit_rows: &[u32],
        visit: &Visit,
        groups: &Groups,
        stream: &mut Stream,
    ) -> Result<Vec<f64>> {
        let get_group = |row: &u32| groups.codes[*row as usize] as usize;
        let mut values = vec![f64::NAN; groups.count_groups()];
        fit_rows.iter().for_each(|row| values[get_group(row)] = visit.values[*row as usize]);
        let mut group_bounds = vec![None; values.len()];
        for (position, row) in visit.missing_rows.iter().enumerate() {
            let [lower, upper] =
                group_bounds[get_group(row)].get_or_insert([f64::NEG_INFINITY, f64::INFINITY]);
            if let Some(&[row_lower, row_upper]) = visit.bounds.get(position) {
                (*lower, *upper) = (row_lower.max(*lower), row_upper.min(*upper));
                validate_bounds(&[[*lower, *upper]], &[*row])?;
            }
        }
        let (mut missing_groups, fit_groups): (Vec<u32>, Vec<u32>) =
            (0..values.len() as u32).partition(|&group| values[group as usize].is_nan());
        missing_groups.retain(|&group| group_bounds[group as usize].is_some());
        if !missing_groups.is_empty() {
            let bounded_groups = missing_groups.iter().filter(|_| !visit.bounds.is_empty());
            let bounds: Vec<[f64; 2]> =
                bounded_groups.filter_map(|&group| group_bounds[group as usize]).collect();
            let indices = &self.plan.targets[index].design_columns;
            let means: Vec<Cow<[f64]>> =
                indices.iter().map(|&column| groups.compute_means(&self.design[column]).into()).collect();
            let columns = borrow_columns(&means);
            let gram = Gram::compute(&columns, &fit_groups, self.control)?;
            let regression = build_regression(
                self.plan,
                index,
                &columns,
                &gram,
                &fit_groups,
                &mut self.dropped,
                self.control,
            )?;
            let visit =
                Visit { values: &values, missing_rows: &missing_groups, bounds: &bounds, groups: None };
            let draws =
                method.draw(&self.plan.model.targets[index], regression, &visit, stream, self.control)?;
            scatter(&mut values, &missing_groups, &draws);
        }
        Ok(visit.missing_rows.iter().map(|row| values[get_group(row)]).collect())
    }

    /// Updates the derived columns, the design and the Gram matrix in the rows of a target's new draws.
    fn propagate_draws(&mut self, index: usize) -> Result<()> {
        let Plan { model, schedule, design, targets, .. } = self.plan;
        let rows = &schedule.missing_rows[index];
        for &derived in &targets[index].changed_derived {
            recompute_derived(model, derived, &mut self.frame, rows);
        }
        let mut changes = Vec::new();
        for &term in &targets[index].changed_terms {
            let basis = &design.bases[term];
            for (column, mut values) in
                (basis.first_column..).zip(basis.expand(model.terms[term].evaluate(&self.frame, rows)))
            {
                let stored = self.design[column].to_mut();
                for (value, &row) in values.iter_mut().zip(rows) {
                    *value -= std::mem::replace(&mut stored[row as usize], *value);
                }
                changes.push((column, values));
            }
        }
        if changes.is_empty() {
            return Ok(());
        }
        self.gram.update(&borrow_columns(&self.design), rows, &changes, self.control)
    }
}

/// Omits the collinear terms from a target's `columns`, and records them in `dropped`.
fn build_regression<'a>(
    plan: &Plan,
    index: usize,
    columns: &[&'a [f64]],
    gram: &Gram,
    fit_rows: &'a [u32],
    dropped: &mut BTreeSet<(usize, usize)>,
    control: &Control,
) -> Result<Regression<'a>> {
    let terms = &plan.targets[index].terms;
    let mut kept = find_independent_columns(gram, 1 + terms.len(), control)?;
    let omitted = terms.iter().zip(1..).filter(|(_, position)| kept.binary_search(position).is_err());
    dropped.extend(omitted.map(|(&term, _)| (index, term)));
    let linear_count = kept.len();
    kept.extend(1 + terms.len()..columns.len());
    let columns = kept.iter().map(|&position| columns[position]).collect();
    Ok(Regression { columns, linear_count, gram: gram.select(&kept), fit_rows })
}

fn validate_bounds(bounds: &[[f64; 2]], rows: &[u32]) -> Result<()> {
    match bounds.iter().zip(rows).find(|([lower, upper], _)| lower > upper) {
        Some(([lower, upper], row)) => Err(Error::Data(format!(
            "Its lower bound {lower} exceeds its upper bound {upper} in the row at position {row}. Correct lower= or upper=."
        ))),
        None => Ok(()),
    }
}
