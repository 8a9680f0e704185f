//! The standardised design columns of all targets: an intercept, the terms, and splines of the smooth terms.

use std::borrow::Cow;
use std::collections::BTreeSet;

use epiknot_numerics::{Control, Result};

use crate::expression::evaluate_natural_spline;
use crate::model::Model;

/// The smooth terms share about this many spline columns, with 1 to `MAX_SPLINES_PER_TERM` each.
const SPLINE_BUDGET: usize = 20;
const MAX_SPLINES_PER_TERM: usize = 4;
/// The outer knots are at this quantile and its complement.
const OUTER_QUANTILE: f64 = 0.05;

/// The design columns of one term: its standardised values, then its splines.
pub struct TermBasis {
    pub first_column: usize,
    centre: f64,
    scale: f64,
    knots: Vec<f64>,
    /// Values of the term are clamped to this range.
    limits: [f64; 2],
}

impl TermBasis {
    fn new(mut values: Vec<f64>, first_column: usize, spline_count: usize, is_clamped: bool) -> Self {
        values.retain(|value| value.is_finite());
        let (centre, sd) = compute_mean_and_sd(&values);
        // The SD of a constant column is rounding error.
        let scale = if sd > 1e-12 * centre.abs() { sd } else { f64::INFINITY };
        let mut knots = Vec::new();
        if spline_count > 0 && scale.is_finite() {
            let step = (1.0 - 2.0 * OUTER_QUANTILE) / (spline_count + 1) as f64;
            for index in 0..spline_count + 2 {
                let rank = ((OUTER_QUANTILE + index as f64 * step) * values.len() as f64) as usize;
                knots.push((*values.select_nth_unstable_by(rank, f64::total_cmp).1 - centre) / scale);
            }
            knots.dedup_by(|next, previous| *next - *previous < 1e-6);
        }
        let find_extreme =
            |select: fn(f64, f64) -> f64| values.iter().copied().reduce(select).filter(|_| is_clamped);
        let limits = [find_extreme(f64::min).unwrap_or(f64::MIN), find_extreme(f64::max).unwrap_or(f64::MAX)];
        Self { first_column, centre, scale, knots, limits }
    }

    /// The indices of the spline columns.
    pub fn list_splines(&self) -> std::ops::Range<usize> {
        self.first_column + 1..self.first_column + 1 + self.knots.len().saturating_sub(2)
    }

    /// Returns the design columns for `values` of the term. A spline's coefficient is a change of slope.
    pub fn expand(&self, mut values: Vec<f64>) -> Vec<Vec<f64>> {
        let factor = self.scale.recip();
        for value in &mut values {
            let is_defined = value.is_finite() && factor > 0.0;
            *value = if is_defined {
                (value.clamp(self.limits[0], self.limits[1]) - self.centre) * factor
            } else {
                0.0
            };
        }
        let evaluate =
            |&knots: &[f64; 3]| values.iter().map(|&x| evaluate_natural_spline(x, knots)).collect();
        let mut columns: Vec<Vec<f64>> = self.knots.array_windows().map(evaluate).collect();
        columns.insert(0, values);
        columns
    }
}

/// The part of the design that all chains share.
pub struct SharedDesign {
    pub bases: Vec<TermBasis>,
    intercept: Vec<f64>,
    /// For each term that no draw changes, its columns.
    fixed_columns: Vec<Option<Vec<Vec<f64>>>>,
}

impl SharedDesign {
    /// Takes the centres, scales and knots from `frame`, a completed copy of the model's columns.
    pub fn new(
        model: &Model,
        smooth_terms: &BTreeSet<usize>,
        frame: &[Cow<[f64]>],
        all_rows: &[u32],
        control: &Control,
    ) -> Result<Self> {
        let mut is_output = vec![false; frame.len()];
        model.list_outputs().for_each(|column| is_output[column] = true);
        // Nonlinear means can amplify each other's extrapolation at every iteration, so as predictors these draws
        // are limited to the observed range. Censored values lie outside that range by definition.
        let extrapolating_targets =
            model.targets.iter().filter(|target| target.method == "residual" && !target.has_bounds());
        let clamped_columns: Vec<_> =
            extrapolating_targets.map(|target| model.flag_dependents(target.column, false)).collect();
        let spline_count = (SPLINE_BUDGET / smooth_terms.len().max(1)).clamp(1, MAX_SPLINES_PER_TERM);
        let mut design =
            Self { bases: Vec::new(), intercept: vec![1.0; all_rows.len()], fixed_columns: Vec::new() };
        for (index, term) in model.terms.iter().enumerate() {
            control.check()?;
            let values = term.evaluate(frame, all_rows);
            let is_clamped = clamped_columns.iter().any(|flags| term.reads_any(flags));
            let spline_count = if smooth_terms.contains(&index) { spline_count } else { 0 };
            let basis = TermBasis::new(values.clone(), design.count_columns(), spline_count, is_clamped);
            design.fixed_columns.push((!term.reads_any(&is_output)).then(|| basis.expand(values)));
            design.bases.push(basis);
        }
        Ok(design)
    }

    pub fn count_columns(&self) -> usize {
        self.bases.last().map_or(1, |basis| basis.list_splines().end)
    }

    /// Returns all design columns for one chain's completed `frame`.
    pub fn build_columns(
        &self,
        model: &Model,
        frame: &[Cow<[f64]>],
        all_rows: &[u32],
        control: &Control,
    ) -> Result<Vec<Cow<'_, [f64]>>> {
        let mut columns = vec![Cow::from(&self.intercept)];
        for ((term, basis), fixed) in model.terms.iter().zip(&self.bases).zip(&self.fixed_columns) {
            control.check()?;
            match fixed {
                Some(fixed) => columns.extend(fixed.iter().map(Cow::from)),
                None => {
                    columns.extend(basis.expand(term.evaluate(frame, all_rows)).into_iter().map(Cow::from))
                }
            }
        }
        Ok(columns)
    }
}

/// The SD has the divisor n. Both are NaN if `values` is empty.
pub fn compute_mean_and_sd(values: &[f64]) -> (f64, f64) {
    let count = values.len() as f64;
    let mean = values.iter().sum::<f64>() / count;
    (mean, (values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / count).sqrt())
}
