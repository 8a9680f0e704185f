//! From each row's derivatives to the gradient and information of the coefficients.
//!
//! The rows are processed in slabs that stay in cache. Each sum belongs to one task and takes its rows in order,
//! so the result does not depend on the number of threads.

use epiknot_numerics::autodiff::{BLOCK, Lane, row_block};
use epiknot_numerics::linalg::add_scaled;
use epiknot_numerics::{Control, Result};
use ndarray::Array2;
use rayon::prelude::*;

use crate::arrowhead::Arrowhead;
use crate::cross_product::{CrossSums, multiply_cells};
use crate::likelihood::Likelihood;
use crate::model::{MAX_PREDICTORS, Model, Predictions};
use crate::products::{Product, Route};
use crate::row_groups::GroupingPlan;
use crate::terms::Table;

const ROWS_IN_TASK: usize = 16 * BLOCK;
const ROWS_IN_SLAB: usize = 16 * ROWS_IN_TASK;
/// Below this many rows, waking another thread costs more than it saves.
const MIN_PARALLEL_ROWS: usize = 20_000;

/// The log-likelihood with its gradient and minus its Hessian.
pub struct Derivatives {
    pub loglik: f64,
    pub gradient: Vec<f64>,
    pub information: Arrowhead,
}

/// The log-likelihood alone.
pub fn compute_loglik(
    model: &Model,
    likelihood: &dyn Likelihood,
    coefficients: &[f64],
    control: &Control,
) -> Result<f64> {
    let predictions = model.predict(coefficients);
    let count = row_block::lane_count(model.predictors.len());
    let tasks =
        (0..model.row_count()).into_par_iter().step_by(ROWS_IN_TASK).with_min_len(min_task_length(model));
    let sums = tasks.map(|start| {
        control.check()?;
        Ok(evaluate_task(model, likelihood, Some(&predictions), start, &mut vec![[0.0; BLOCK]; count]))
    });
    Ok(sums.collect::<Result<Vec<f64>>>()?.iter().sum())
}

pub fn compute_derivatives(
    model: &Model,
    likelihood: &dyn Likelihood,
    coefficients: &[f64],
    control: &Control,
) -> Result<Derivatives> {
    compute_selected_derivatives(model, likelihood, Some(&model.predict(coefficients)), |_| true, control)
}

/// Computes only the products that pass `is_selected`. Without predictions, the likelihood is given predictors of zero.
pub fn compute_selected_derivatives(
    model: &Model,
    likelihood: &dyn Likelihood,
    predictions: Option<&Predictions>,
    is_selected: impl Fn(&Product) -> bool,
    control: &Control,
) -> Result<Derivatives> {
    let products: Vec<_> = model.products.iter().filter(|product| is_selected(product)).collect();
    let per_block = row_block::lane_count(model.predictors.len());
    let constant = Table::indicators(1);
    let groups: Vec<_> =
        model.plan.groups.iter().map(|group| Table::indicators(group.first_row.len())).collect();
    let mut sums = ProductSums::new(model, &products, &constant, &groups);
    let mut slab = vec![[0.0; BLOCK]; model.row_count().min(ROWS_IN_SLAB).div_ceil(BLOCK) * per_block];
    let mut loglik = 0.0;
    for start in (0..model.row_count()).step_by(ROWS_IN_SLAB) {
        let tasks = slab
            .par_chunks_mut(ROWS_IN_TASK / BLOCK * per_block)
            .enumerate()
            .with_min_len(min_task_length(model));
        let logliks = tasks.map(|(task, out)| {
            control.check()?;
            Ok(evaluate_task(model, likelihood, predictions, start + task * ROWS_IN_TASK, out))
        });
        loglik = logliks.collect::<Result<Vec<f64>>>()?.iter().fold(loglik, |sum, part| sum + part);
        sums.lane_sums.par_iter_mut().with_min_len(min_task_length(model)).try_for_each(|sum| {
            for (start, block) in (start..sum.rows).step_by(BLOCK).zip(slab.chunks(per_block)) {
                control.check()?;
                sum.add(start, &block[sum.lane][..BLOCK.min(sum.rows - start)], control)?;
            }
            Ok(())
        })?;
    }
    let (gradient, information) = sums.finish(model, &products, &constant, control)?;
    Ok(Derivatives { loglik, gradient, information })
}

/// The log-likelihood of the task that begins at row `first`. `out` has room for each block, or for one.
fn evaluate_task(
    model: &Model,
    likelihood: &dyn Likelihood,
    predictions: Option<&Predictions>,
    first: usize,
    out: &mut [Lane],
) -> f64 {
    let (mut eta, mut sums) = ([[0.0; BLOCK]; MAX_PREDICTORS], [0.0; BLOCK]);
    let (predictors, per_block) = (model.predictors.len(), row_block::lane_count(model.predictors.len()));
    for (block, start) in (first..model.row_count().min(first + ROWS_IN_TASK)).step_by(BLOCK).enumerate() {
        let rows = start..model.row_count().min(start + BLOCK);
        let index = block * per_block % out.len();
        predictions.inspect(|predictions| predictions.fill(rows.clone(), &mut eta));
        likelihood.evaluate(rows.clone(), &eta[..predictors], &mut out[index..index + per_block]);
        add_scaled(&mut sums, 1.0, &out[index][..rows.len()]);
    }
    sums.iter().sum()
}

fn min_task_length(model: &Model) -> usize {
    if model.row_count() < MIN_PARALLEL_ROWS { usize::MAX / 2 } else { 1 }
}

/// A sum over the rows of one lane.
struct LaneSum<'a> {
    lane: usize,
    rows: usize,
    kind: Accumulator<'a>,
}

enum Accumulator<'a> {
    Cells { table: usize, cell_of: &'a [u32], sums: Vec<f64> },
    Cross { codes: [&'a [u32]; 2], sums: CrossSums<'a> },
}

impl LaneSum<'_> {
    fn add(&mut self, start: usize, values: &[f64], control: &Control) -> Result<()> {
        match &mut self.kind {
            Accumulator::Cells { cell_of, sums, .. } => scatter_add(sums, &cell_of[start..], values),
            Accumulator::Cross { codes: [a, b], sums } => {
                sums.add(&a[start..], &b[start..], values, control)?
            }
        }
        Ok(())
    }
}

fn scatter_add(sums: &mut [f64], cell_of: &[u32], values: &[f64]) {
    cell_of.iter().zip(values).for_each(|(&cell, value)| sums[cell as usize] += value);
}

struct ProductSums<'a> {
    lane_sums: Vec<LaneSum<'a>>,
    /// For each product that has no table, its index in `lane_sums`.
    source: Vec<usize>,
    /// The rows of each lane that each table needs, at `table * per_block + lane`.
    rows_needed: Vec<Option<usize>>,
    per_block: usize,
}

/// A product's two tables, each with its key. A gradient is a product with the constant.
fn get_operands<'a>(model: &'a Model, product: &Product, constant: &'a Table) -> [(&'a Table, usize); 2] {
    let side = |term: usize| (&*model.terms[term].table, model.terms[term].key);
    [side(product.left), product.right.map_or((constant, 0), side)]
}

impl<'a> ProductSums<'a> {
    fn new(model: &'a Model, products: &[&Product], constant: &'a Table, groups: &'a [Table]) -> Self {
        let plan = &model.plan;
        let per_block = row_block::lane_count(model.predictors.len());
        let (mut lane_sums, mut source) = (Vec::new(), Vec::<usize>::new());
        let mut rows_needed = vec![None; plan.tables.len() * per_block];
        for (index, &product @ &Product { lane, rows, route, .. }) in products.iter().enumerate() {
            source.push(lane_sums.len());
            let [a, b] = match route {
                Route::Table(table) => {
                    for table in std::iter::successors(Some(table), |&table| plan.tables[table].parent) {
                        rows_needed[table * per_block + lane] = Some(rows);
                    }
                    continue;
                }
                Route::Group { group, untied } => {
                    if let Some(duplicate) =
                        products[..index].iter().position(|p| (p.route, p.lane) == (route, lane))
                    {
                        source[index] = source[duplicate];
                        continue;
                    }
                    let untied = &model.terms[untied];
                    [
                        (&groups[group], &plan.groups[group].cell_of[..]),
                        (&*untied.table, &plan.keys[untied.key].codes[..]),
                    ]
                }
                Route::Rows => get_operands(model, product, constant)
                    .map(|(table, key)| (table, &plan.keys[key].codes[..])),
            };
            lane_sums.push(LaneSum {
                lane,
                rows,
                kind: Accumulator::Cross { codes: [a.1, b.1], sums: CrossSums::new(a.0, b.0) },
            });
        }
        for (index, rows) in rows_needed.iter().enumerate() {
            let (table, lane) = (index / per_block, index % per_block);
            if let (&Some(rows), None) = (rows, plan.tables[table].parent) {
                let sums = vec![0.0; plan.tables[table].count_cells_within(rows)];
                lane_sums.push(LaneSum {
                    lane,
                    rows,
                    kind: Accumulator::Cells { table, cell_of: &plan.tables[table].cell_of, sums },
                });
            }
        }
        Self { lane_sums, source, rows_needed, per_block }
    }

    /// Each table's weights, with the narrower tables summed from the wider.
    fn take_weights(&mut self, plan: &GroupingPlan) -> Vec<Vec<f64>> {
        let mut weights = vec![Vec::new(); self.rows_needed.len()];
        for LaneSum { lane, kind, .. } in &mut self.lane_sums {
            if let Accumulator::Cells { table, sums, .. } = kind {
                weights[*table * self.per_block + *lane] = std::mem::take(sums);
            }
        }
        for (index, rows) in self.rows_needed.iter().enumerate() {
            let cells = &plan.tables[index / self.per_block];
            if let Some((rows, parent)) = rows.zip(cells.parent) {
                let mut sums = vec![0.0; cells.count_cells_within(rows)];
                scatter_add(
                    &mut sums,
                    &cells.cell_of,
                    &weights[parent * self.per_block + index % self.per_block],
                );
                weights[index] = sums;
            }
        }
        weights
    }

    fn finish(
        mut self,
        model: &Model,
        products: &[&Product],
        constant: &Table,
        control: &Control,
    ) -> Result<(Vec<f64>, Arrowhead)> {
        let Model { terms, plan, .. } = model;
        let weights = self.take_weights(plan);
        let weights = |table: usize, product: &Product| &weights[table * self.per_block + product.lane][..];
        let multiply = |(product, &source): (&&Product, &usize)| {
            let [a, b] = get_operands(model, product, constant);
            match (product.route, self.lane_sums.get(source).map(|sum| &sum.kind)) {
                (Route::Table(table), _) if !product.is_sparse(terms) => {
                    let (mut sums, cells) = (CrossSums::new(a.0, b.0), &plan.tables[table]);
                    sums.add(cells.get_codes(a.1), cells.get_codes(b.1), weights(table, product), control)?;
                    sums.finish(control)
                }
                (Route::Group { group, untied }, Some(Accumulator::Cross { sums, .. })) => {
                    let (cells, (table, key)) =
                        (&plan.groups[group], if untied == product.left { b } else { a });
                    let block = multiply_cells(
                        table,
                        &cells.get_codes(key)[..cells.count_cells_within(product.rows)],
                        sums.finish(control)?.view(),
                        control,
                    )?;
                    Ok(if untied == product.left { block.reversed_axes() } else { block })
                }
                (Route::Rows, Some(Accumulator::Cross { sums, .. })) => sums.finish(control),
                _ => Ok(Array2::zeros((0, 0))),
            }
        };
        let tasks = products.par_iter().zip(&self.source).with_min_len(min_task_length(model));
        let (mut gradient, mut information) =
            (vec![0.0; model.coefficient_count()], Arrowhead::zeros(&model.layout));
        for (product, block) in products.iter().zip(tasks.map(multiply).collect::<Result<Vec<_>>>()?) {
            let rows = terms[product.left].coefficients.clone().enumerate();
            match (product.right, product.route) {
                (None, _) => rows.for_each(|(i, row)| gradient[row] = block[(i, 0)]),
                (_, Route::Table(table)) if product.is_sparse(terms) => {
                    let weights = weights(table, product);
                    product.for_each_cell(terms, plan, |cell, i, j, value| {
                        information.add(i, j, -weights[cell] * value)
                    });
                }
                (Some(right), _) => {
                    for (i, row) in rows {
                        control.check()?;
                        for (j, column) in
                            terms[right].coefficients.clone().take_while(|&c| c <= row).enumerate()
                        {
                            information.add(row, column, -block[(i, j)]);
                        }
                    }
                }
            }
        }
        Ok((gradient, information))
    }
}
