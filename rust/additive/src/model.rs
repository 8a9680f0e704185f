//! The linear predictors of a model, stored as small tables and never as an n by p matrix.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use epiknot_numerics::autodiff::{BLOCK, Lane};
use epiknot_numerics::linalg::{add_scaled, dot};
use epiknot_numerics::{Control, Error, Result};

use crate::arrowhead::{Arrowhead, Layout, Skyline};
use crate::products::Product;
use crate::row_groups::{GroupingPlan, Key};
use crate::terms::{IndexedTerm, Penalty, Predictor, Term};

pub const MAX_PREDICTORS: usize = 5;
const MAX_ENTRIES: usize = 50_000_000;
/// Coefficients run by predictor and then by term; so do the penalties.
pub struct Model {
    pub predictors: Vec<Predictor>,
    /// With rows and columns counted among all the coefficients.
    pub penalties: Vec<Penalty>,
    pub layout: Arc<Layout>,
    pub(crate) terms: Vec<IndexedTerm>,
    pub(crate) plan: GroupingPlan,
    pub(crate) products: Vec<Product>,
    pub(crate) gram: OnceLock<Arrowhead>,
}

impl Model {
    /// Returns `Error::Data` if the matrix of the coefficients would be too large.
    pub fn new(predictors: Vec<Predictor>, control: &Control) -> Result<Self> {
        assert!((1..=MAX_PREDICTORS).contains(&predictors.len()));
        let rows = predictors.iter().map(|predictor| predictor.rows).max().unwrap_or(0);
        let mut keys = vec![Key { codes: vec![0; rows].into(), count: 1 }];
        let (mut terms, mut penalties, mut coefficient_count) = (Vec::new(), Vec::new(), 0);
        for (predictor, source) in predictors.iter().enumerate() {
            for Term { codes, table } in &source.terms {
                control.check()?;
                penalties.extend(table.penalties.iter().map(|Penalty { entries, rank }| {
                    Penalty {
                        entries: entries
                            .iter()
                            .map(|&(i, j, value)| (coefficient_count + i, coefficient_count + j, value))
                            .collect(),
                        rank: *rank,
                    }
                }));
                let key = intern_key(&mut keys, Key { codes: Arc::clone(codes), count: table.starts.len() });
                let coefficients = coefficient_count..coefficient_count + table.coefficient_count();
                coefficient_count = coefficients.end;
                terms.push(IndexedTerm { predictor, key, table: Arc::clone(table), coefficients });
            }
        }
        let mut plan = GroupingPlan::new(keys, rows, control)?;
        let products = Product::list_all(&predictors, &terms, &mut plan, control)?;
        let mut links: Vec<_> = penalties.iter().flat_map(|p| &p.entries).map(|&(i, j, _)| (i, j)).collect();
        for product in products.iter().filter(|product| product.is_sparse(&terms)) {
            control.check()?;
            product.for_each_cell(&terms, &plan, |_, i, j, _| links.push((i, j)));
        }
        let layout = Arc::new(select_layout(&terms, &links, coefficient_count, control)?);
        if layout.entry_count() > MAX_ENTRIES {
            return Err(Error::Data(format!(
                "The model's {coefficient_count} coefficients need a matrix of {} entries, and the limit is {MAX_ENTRIES}. \
                 Use fewer areas or groups that cross one another, or fewer other terms.",
                layout.entry_count()
            )));
        }
        Ok(Self { predictors, penalties, layout, terms, plan, products, gram: OnceLock::new() })
    }

    /// The same coefficients and penalties on some of the rows, which must be in ascending order.
    pub fn subsample(&self, rows: &[usize], control: &Control) -> Result<Self> {
        let subsampled = self.predictors.iter().map(|predictor| {
            let rows = &rows[..rows.partition_point(|&row| row < predictor.rows)];
            let terms = predictor.terms.iter().map(|Term { codes, table }| Term {
                codes: rows.iter().map(|&row| codes[row]).collect(),
                table: Arc::clone(table),
            });
            let offset =
                predictor.offset.as_ref().map(|offset| rows.iter().map(|&row| offset[row]).collect());
            Predictor { rows: rows.len(), terms: terms.collect(), offset }
        });
        Self::new(subsampled.collect(), control)
    }

    pub fn row_count(&self) -> usize {
        self.plan.keys[0].codes.len()
    }

    pub fn coefficient_count(&self) -> usize {
        self.layout.permutation.len()
    }

    pub fn coefficient_range(&self, predictor: usize) -> Range<usize> {
        let before =
            |end| self.terms.iter().filter(|t| t.predictor < end).map(|t| t.coefficients.len()).sum();
        before(predictor)..before(predictor + 1)
    }

    /// Adds each penalty, times its smoothing parameter, to a matrix.
    pub fn add_penalties(&self, mut matrix: Arrowhead, log_smoothing: &[f64]) -> Arrowhead {
        for (penalty, log) in self.penalties.iter().zip(log_smoothing) {
            let weight = log.exp();
            penalty.entries.iter().for_each(|&(i, j, value)| matrix.add(i, j, weight * value));
        }
        matrix
    }

    /// The weighted penalties times the coefficients.
    pub fn compute_penalty_gradient(&self, coefficients: &[f64], log_smoothing: &[f64]) -> Vec<f64> {
        let mut gradient = vec![0.0; coefficients.len()];
        for (penalty, log) in self.penalties.iter().zip(log_smoothing) {
            penalty.add_product(log.exp(), coefficients, &mut gradient);
        }
        gradient
    }

    /// Half the weighted penalties' quadratic form: minus the log prior density, up to a constant.
    pub fn compute_half_penalty(&self, coefficients: &[f64], log_smoothing: &[f64]) -> f64 {
        0.5 * dot(coefficients, &self.compute_penalty_gradient(coefficients, log_smoothing))
    }

    /// Prepares the linear predictors at `coefficients`.
    pub fn predict(&self, coefficients: &[f64]) -> Predictions<'_> {
        let (mut by_group, mut by_row) = (Vec::<(usize, usize, Vec<f64>)>::new(), Vec::new());
        for term in &self.terms {
            let term_coefficients = &coefficients[term.coefficients.clone()];
            let columns = term.table.to_columns(term_coefficients);
            let Some(group) = self.plan.find_group(term.key) else {
                by_row.push((term, columns));
                continue;
            };
            let cells = &self.plan.groups[group];
            let codes =
                &cells.get_codes(term.key)[..cells.count_cells_within(self.predictors[term.predictor].rows)];
            let mut values = vec![0.0; codes.len()];
            term.table.add_rows(codes, &columns, &mut values);
            match by_group.iter_mut().find(|sum| (sum.0, sum.1) == (term.predictor, group)) {
                Some((.., sums)) => add_scaled(sums, 1.0, &values),
                None => by_group.push((term.predictor, group, values)),
            }
        }
        Predictions { model: self, by_group, by_row }
    }
}

/// The linear predictors at given coefficients, ready to be read a block at a time.
pub struct Predictions<'a> {
    model: &'a Model,
    by_group: Vec<(usize, usize, Vec<f64>)>,
    by_row: Vec<(&'a IndexedTerm, Vec<f64>)>,
}

impl Predictions<'_> {
    /// Fills a lane for each predictor with up to [`BLOCK`] rows; past a predictor's rows, with zero.
    pub fn fill(&self, rows: Range<usize>, eta: &mut [Lane]) {
        let Model { predictors, plan, .. } = self.model;
        let clip_rows = |predictor: usize| {
            let end = rows.end.min(predictors[predictor].rows);
            rows.start.min(end)..end
        };
        for (index, predictor) in predictors.iter().enumerate() {
            eta[index] = [0.0; BLOCK];
            if let Some(offset) = &predictor.offset {
                eta[index][..clip_rows(index).len()].copy_from_slice(&offset[clip_rows(index)]);
            }
        }
        for (predictor, group, values) in &self.by_group {
            for (sum, &cell) in
                eta[*predictor].iter_mut().zip(&plan.groups[*group].cell_of[clip_rows(*predictor)])
            {
                *sum += values[cell as usize];
            }
        }
        for (term, columns) in &self.by_row {
            term.table.add_rows(
                &plan.keys[term.key].codes[clip_rows(term.predictor)],
                columns,
                &mut eta[term.predictor],
            );
        }
    }

    /// Calls `visit` on each block of rows in order.
    pub fn for_each_block(&self, mut visit: impl FnMut(Range<usize>, &[Lane])) {
        let mut eta = vec![[0.0; BLOCK]; self.model.predictors.len()];
        for start in (0..self.model.row_count()).step_by(BLOCK) {
            let rows = start..self.model.row_count().min(start + BLOCK);
            self.fill(rows.clone(), &mut eta);
            visit(rows, &eta);
        }
    }
}

/// Returns the index of a key that agrees with `key` on all the rows that they share.
fn intern_key(keys: &mut Vec<Key>, key: Key) -> usize {
    let agrees = |existing: &Key| {
        let shared = existing.codes.len().min(key.codes.len());
        existing.codes[..shared] == key.codes[..shared]
    };
    let Some(index) = keys.iter().position(agrees) else {
        keys.push(key);
        return keys.len() - 1;
    };
    if key.codes.len() > keys[index].codes.len() {
        keys[index] = key;
    }
    index
}

/// Puts as many of the largest indicator terms in the sparse part as makes the matrix smallest.
fn select_layout(
    terms: &[IndexedTerm],
    links: &[(usize, usize)],
    size: usize,
    control: &Control,
) -> Result<Layout> {
    let mut candidates: Vec<_> = terms.iter().filter(|term| term.table.is_sparse()).collect();
    candidates.sort_by_key(|term| std::cmp::Reverse(term.coefficients.len()));
    let layouts = (0..=candidates.len()).map(|sparse_term_count| {
        let (mut vertex_of, mut graph) = (vec![None; size], Vec::new());
        for coefficient in candidates[..sparse_term_count].iter().flat_map(|term| term.coefficients.clone()) {
            vertex_of[coefficient] = Some(graph.len());
            graph.push(Vec::new());
        }
        for (a, b) in
            links.iter().filter_map(|&(i, j)| vertex_of[i].zip(vertex_of[j])).filter(|(a, b)| a != b)
        {
            graph[a].push(b);
            graph[b].push(a);
        }
        control.check()?;
        let (skyline, positions) = Skyline::from_graph(&graph);
        let mut border = graph.len()..;
        let permutation =
            vertex_of.iter().filter_map(|vertex| vertex.map(|v| positions[v]).or_else(|| border.next()));
        Ok(Layout { permutation: permutation.collect(), skyline })
    });
    let layouts = layouts.collect::<Result<Vec<_>>>()?;
    // An entry of the skyline costs more time than one of the border, which matrix products handle.
    let cost = |layout: &Layout| layout.entry_count() + 2 * layout.skyline.entry_count();
    Ok(layouts.into_iter().min_by_key(cost).expect("there is always the dense layout"))
}
