//! One chain's completed copy of the columns that it writes.

use std::borrow::Cow;

use epiknot_numerics::random::Stream;
use rand::RngExt;

use crate::expression::scatter;
use crate::model::{Model, Target};

pub type Frame<'a> = Vec<Cow<'a, [f64]>>;

/// The rows that a chain writes, and the order in which it writes the columns.
pub struct Schedule {
    pub all_rows: Vec<u32>,
    /// The NaN rows of each target, and then of each derived column.
    pub missing_rows: Vec<Vec<u32>>,
    pub target_order: Vec<usize>,
    pub derived_order: Vec<usize>,
}

impl Schedule {
    pub fn new(model: &Model) -> epiknot_numerics::Result<Self> {
        let all_rows: Vec<u32> = (0..model.count_rows() as u32).collect();
        let find_missing = |column: usize| {
            all_rows.iter().copied().filter(|&row| model.columns[column][row as usize].is_nan()).collect()
        };
        let missing_rows = model.list_outputs().map(find_missing).collect();
        Ok(Self {
            all_rows,
            missing_rows,
            target_order: model.sort_targets(),
            derived_order: model.sort_derived()?,
        })
    }

    /// Fills each target's missing rows with random observed values, and computes the derived columns.
    pub fn initialise_frame<'a>(&self, model: &Model<'a>, stream: &mut Stream) -> Frame<'a> {
        let mut frame: Frame = model.columns.iter().map(|&column| column.into()).collect();
        for (target, rows) in model.targets.iter().zip(&self.missing_rows) {
            let mut candidates: Vec<f64> = model.columns[target.column].to_vec();
            candidates.retain(|value| !value.is_nan());
            if candidates.is_empty() {
                candidates = evaluate_bounds(target, &frame, rows).concat();
                candidates.retain(|value| value.is_finite());
            }
            let column = frame[target.column].to_mut();
            for &row in rows {
                let index = (stream.random::<f64>() * candidates.len() as f64) as usize;
                column[row as usize] = candidates.get(index).copied().unwrap_or(f64::NAN);
            }
        }
        for &index in &self.derived_order {
            recompute_derived(model, index, &mut frame, &self.missing_rows[model.targets.len() + index]);
        }
        frame
    }

    /// Fills the missing rows from the result of an earlier run.
    pub fn restore_frame<'a>(&self, model: &Model<'a>, values: &[&[f64]]) -> Frame<'a> {
        let mut frame: Frame = model.columns.iter().map(|&column| column.into()).collect();
        for ((column, rows), values) in model.list_outputs().zip(&self.missing_rows).zip(values) {
            scatter(frame[column].to_mut(), rows, values);
        }
        frame
    }
}

/// Recomputes a derived column in those of `rows` where it was not observed.
pub fn recompute_derived(model: &Model, index: usize, frame: &mut Frame, rows: &[u32]) {
    let derived = &model.derived[index];
    let rows: Vec<u32> =
        rows.iter().copied().filter(|&row| model.columns[derived.column][row as usize].is_nan()).collect();
    let values = derived.program.evaluate(frame, &rows);
    scatter(frame[derived.column].to_mut(), &rows, &values);
}

/// Returns the lower and upper bound of each of `rows`, infinite where there is none; or nothing if `target` has no bounds.
pub fn evaluate_bounds(target: &Target, frame: &Frame, rows: &[u32]) -> Vec<[f64; 2]> {
    if !target.has_bounds() {
        return Vec::new();
    }
    let mut bounds = vec![[f64::NEG_INFINITY, f64::INFINITY]; rows.len()];
    for (side, program) in [&target.lower, &target.upper].into_iter().enumerate() {
        let values = program.iter().flat_map(|program| program.evaluate(frame, rows));
        bounds
            .iter_mut()
            .zip(values)
            .filter(|(_, value)| !value.is_nan())
            .for_each(|(pair, value)| pair[side] = value);
    }
    bounds
}
