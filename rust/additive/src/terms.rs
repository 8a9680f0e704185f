//! The terms of a linear predictor: tables of distinct basis rows, and their penalties.

use std::ops::Range;
use std::sync::Arc;

use epiknot_numerics::linalg::dot;
use epiknot_numerics::simd::vectorised;

/// A term with one entry a row and at least this many columns is worth treating as sparse.
const MIN_SPARSE_COLUMNS: usize = 24;

/// A quadratic penalty with one smoothing parameter. A term's penalties cover separate coefficients.
#[derive(Clone, Debug)]
pub struct Penalty {
    /// The lower triangle, as (row, column, value).
    pub entries: Vec<(usize, usize, f64)>,
    pub rank: usize,
}

impl Penalty {
    pub(crate) fn add_product(&self, weight: f64, vector: &[f64], sum: &mut [f64]) {
        for &(i, j, value) in &self.entries {
            sum[i] += weight * value * vector[j];
            if i != j {
                sum[j] += weight * value * vector[i];
            }
        }
    }
}

/// The distinct rows of a term's basis. Each has `width` values in a run of columns.
#[derive(Clone, Debug)]
pub struct Table {
    pub starts: Vec<u32>,
    pub width: usize,
    pub values: Vec<f64>,
    pub columns: usize,
    /// A matrix stored by row that takes the coefficients to the columns, for constraints.
    pub transform: Option<Vec<f64>>,
    pub penalties: Vec<Penalty>,
}

impl Table {
    /// The identity matrix: a column for each row.
    pub fn indicators(count: usize) -> Self {
        let starts = (0..count as u32).collect();
        Self {
            starts,
            width: 1,
            values: vec![1.0; count],
            columns: count,
            transform: None,
            penalties: vec![],
        }
    }

    pub fn coefficient_count(&self) -> usize {
        self.transform.as_ref().map_or(self.columns, |matrix| matrix.len() / self.columns)
    }

    /// Applies the transform to `coefficients`, which gives a multiplier for each column.
    pub(crate) fn to_columns(&self, coefficients: &[f64]) -> Vec<f64> {
        match &self.transform {
            Some(matrix) => matrix.chunks(coefficients.len()).map(|row| dot(row, coefficients)).collect(),
            None => coefficients.to_vec(),
        }
    }

    #[inline(always)]
    pub(crate) fn get_row(&self, code: u32) -> (usize, &[f64]) {
        (self.starts[code as usize] as usize, &self.values[code as usize * self.width..][..self.width])
    }

    /// Adds these rows of the table, times the `columns`, to the `sums`.
    pub(crate) fn add_rows(&self, codes: &[u32], columns: &[f64], sums: &mut [f64]) {
        let (starts, values, width) = (&self.starts[..], &self.values[..], self.width);
        vectorised(
            #[inline(always)]
            || {
                let rows = sums
                    .iter_mut()
                    .zip(codes)
                    .map(|(sum, &code)| (sum, code as usize, starts[code as usize] as usize));
                match width {
                    1 => rows.for_each(|(sum, row, start)| *sum += values[row] * columns[start]),
                    4 => {
                        for (sum, row, start) in rows {
                            let (run, multipliers) =
                                (values.as_chunks::<4>().0[row], &columns[start..start + 4]);
                            *sum += (run[0] * multipliers[0] + run[2] * multipliers[2])
                                + (run[1] * multipliers[1] + run[3] * multipliers[3]);
                        }
                    }
                    _ => {
                        for (sum, row, start) in rows {
                            *sum += dot(&values[row * width..][..width], &columns[start..]);
                        }
                    }
                }
            },
        )
    }

    /// Whether each row selects one coefficient, as for areas and groups.
    pub(crate) fn is_indicator(&self) -> bool {
        self.width == 1 && self.transform.is_none()
    }

    pub(crate) fn is_sparse(&self) -> bool {
        self.is_indicator() && self.columns >= MIN_SPARSE_COLUMNS
    }
}

/// For each row of the data, its row of the table.
#[derive(Clone, Debug)]
pub struct Term {
    pub codes: Arc<[u32]>,
    pub table: Arc<Table>,
}

/// A linear predictor on the first `rows` rows. With no terms it equals its offset.
#[derive(Clone, Debug)]
pub struct Predictor {
    pub rows: usize,
    pub terms: Vec<Term>,
    pub offset: Option<Arc<[f64]>>,
}

/// A term with the indices of its predictor, key and coefficients.
pub(crate) struct IndexedTerm {
    pub predictor: usize,
    pub key: usize,
    pub table: Arc<Table>,
    pub coefficients: Range<usize>,
}
