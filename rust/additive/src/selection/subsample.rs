//! The subsample on which the profile likelihood of large data is traced.

use epiknot_numerics::random;
use rand::RngExt;

use crate::model::Model;

const SUBSAMPLE_SIZE: f64 = 16_000.0;
/// With fewer, the effects of areas could mimic perfect dependence.
const ROWS_PER_COEFFICIENT: f64 = 15.0;
/// The subsample holds at least about this many observed rows, and as many missing ones.
const MIN_ROWS_PER_STATUS: f64 = 3_000.0;
const MIN_ROWS_PER_LEVEL: u32 = 2;
const MAX_LEVELS: usize = 1_000;

/// Random rows, with a few observed and a few missing ones from each level of each factor.
pub fn draw_subsample(model: &Model, observed: usize) -> Option<Vec<usize>> {
    let rows = model.row_count();
    let target_size = SUBSAMPLE_SIZE.max(ROWS_PER_COEFFICIENT * model.coefficient_count() as f64);
    let fraction =
        (target_size / rows as f64).max(MIN_ROWS_PER_STATUS / observed.min(rows - observed) as f64);
    if fraction > 0.5 {
        return None;
    }
    let mut stream = random::create_stream(0, &[]);
    let mut is_selected: Vec<_> = (0..rows).map(|_| stream.random::<f64>() < fraction).collect();
    let terms = model.predictors.iter().flat_map(|predictor| &predictor.terms);
    for term in terms.filter(|term| term.table.penalties.is_empty() && term.table.starts.len() <= MAX_LEVELS)
    {
        let mut counts = vec![[0u32; 2]; term.table.starts.len()];
        for (row, &code) in term.codes.iter().enumerate() {
            let count = &mut counts[code as usize][usize::from(row < observed)];
            *count += 1;
            is_selected[row] |= *count <= MIN_ROWS_PER_LEVEL;
        }
    }
    Some((0..rows).filter(|&row| is_selected[row]).collect())
}
