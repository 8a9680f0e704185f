//! Each row's covariances between the linear predictors, without an n by p design matrix.
//!
//! The covariance of two terms' coefficients is first mapped to their tables' columns. A row then costs one
//! multiplication for each pair of its nonzero basis values.

use std::ops::Range;

use epiknot_numerics::linalg::{add_scaled, dot, multiply};
use epiknot_numerics::simd::vectorised;
use epiknot_numerics::{Control, Result};
use ndarray::{Array2, Array3, ArrayView2, Axis};
use rayon::prelude::*;

use crate::basis_table::factorise_keys;
use crate::posterior::Covariance;

const ROWS_IN_TASK: usize = 1024;
/// For two indicator terms with more columns than this, only the pairs of levels that occur are looked up.
const MAX_DENSE_LEVELS: usize = 8;
/// From this width, two dense tables are multiplied faster by matrix products than row by row.
const MIN_MATRIX_WIDTH: usize = 8;

/// A term's basis on the rows to predict. The fields are those of [`crate::Term`] and [`crate::Table`], borrowed.
pub struct TermView<'a> {
    pub predictor: usize,
    /// The index of the term's first coefficient among all the coefficients.
    pub first_coefficient: usize,
    pub codes: &'a [u32],
    pub starts: &'a [u32],
    pub width: usize,
    pub values: &'a [f64],
    pub columns: usize,
    pub transform: Option<ArrayView2<'a, f64>>,
}

impl TermView<'_> {
    pub fn coefficient_range(&self) -> Range<usize> {
        let count = self.transform.map_or(self.columns, |matrix| matrix.ncols());
        self.first_coefficient..self.first_coefficient + count
    }

    fn has_many_levels(&self) -> bool {
        self.width == 1 && self.transform.is_none() && self.columns > MAX_DENSE_LEVELS
    }

    fn is_wide_and_dense(&self) -> bool {
        self.width == self.columns && self.width >= MIN_MATRIX_WIDTH
    }

    /// Maps a matrix with a row for each coefficient to one with a row for each column.
    fn apply_transform(&self, matrix: Array2<f64>, control: &Control) -> Result<Array2<f64>> {
        match self.transform {
            Some(transform) => multiply(transform, matrix.view(), control),
            None => Ok(matrix),
        }
    }

    /// Returns the covariance of every coefficient with the term, if the term is one linear combination of its
    /// coefficients. That describes an excluded random effect, whose full covariance may be too large to form.
    fn project(&self, covariance: &dyn Covariance, control: &Control) -> Result<Option<Vec<f64>>> {
        let Some(weights) = self.transform.filter(|_| self.columns == 1) else { return Ok(None) };
        let mut vector = vec![0.0; covariance.coefficient_count()];
        self.coefficient_range().zip(weights).for_each(|(index, &weight)| vector[index] = weight);
        covariance.multiply(&vector, control).map(Some)
    }

    fn gather_rows(&self, rows: Range<usize>) -> Array2<f64> {
        let codes = &self.codes[rows];
        Array2::from_shape_fn((codes.len(), self.width), |(row, k)| {
            self.values[codes[row] as usize * self.width + k]
        })
    }
}

enum PairCovariance {
    /// Indexed by the left term's column and the right term's, in row-major order.
    ByColumn(Array2<f64>),
    /// One value for each pair of levels that occurs, with each row's index into `values`.
    ByLevelPair { codes: Vec<u32>, values: Vec<f64> },
}

/// Two terms, of which `left` is not the wider.
struct TermPair<'a> {
    left: &'a TermView<'a>,
    right: &'a TermView<'a>,
    /// 2 for different terms of one predictor, which occur twice in its variance; otherwise 1.
    multiplicity: f64,
    covariance: PairCovariance,
}

impl TermPair<'_> {
    /// Adds the pair's covariance in each of `rows` to `sums`.
    fn add_rows(&self, rows: Range<usize>, sums: &mut [f64], control: &Control) -> Result<()> {
        let Self { left, right, multiplicity, .. } = *self;
        match &self.covariance {
            PairCovariance::ByLevelPair { codes, values } => {
                for (sum, row) in sums.iter_mut().zip(rows) {
                    let weight =
                        left.values[left.codes[row] as usize] * right.values[right.codes[row] as usize];
                    *sum += multiplicity * weight * values[codes[row] as usize];
                }
            }
            PairCovariance::ByColumn(matrix) if left.is_wide_and_dense() && right.is_wide_and_dense() => {
                let product = multiply(left.gather_rows(rows.clone()).view(), matrix.view(), control)?;
                let row_sums = (product * right.gather_rows(rows)).sum_axis(Axis(1));
                add_scaled(sums, multiplicity, &row_sums.to_vec());
            }
            PairCovariance::ByColumn(matrix) => {
                let matrix = matrix.as_slice().expect("the matrix is in row-major order");
                // Constant widths let the compiler unroll the loops for factors and splines.
                vectorised(
                    #[inline(always)]
                    || match (left.width, right.width) {
                        (1, 1) => self.add_bilinear_forms(matrix, [1, 1], rows, sums),
                        (1, 4) => self.add_bilinear_forms(matrix, [1, 4], rows, sums),
                        (4, 4) => self.add_bilinear_forms(matrix, [4, 4], rows, sums),
                        widths => self.add_bilinear_forms(matrix, widths.into(), rows, sums),
                    },
                );
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn add_bilinear_forms(&self, matrix: &[f64], widths: [usize; 2], rows: Range<usize>, sums: &mut [f64]) {
        let Self { left, right, multiplicity, .. } = *self;
        let [left_width, right_width] = widths;
        for ((sum, &i), &j) in sums.iter_mut().zip(&left.codes[rows.clone()]).zip(&right.codes[rows]) {
            let (i, j) = (i as usize, j as usize);
            let right_values = &right.values[j * right_width..][..right_width];
            let first_entry = left.starts[i] as usize * right.columns + right.starts[j] as usize;
            let mut total = 0.0;
            for (k, value) in left.values[i * left_width..][..left_width].iter().enumerate() {
                total += value * dot(right_values, &matrix[first_entry + k * right.columns..]);
            }
            *sum += multiplicity * total;
        }
    }
}

fn look_up_level_pairs(
    terms: [&TermView; 2],
    covariance: &dyn Covariance,
    control: &Control,
) -> Result<PairCovariance> {
    let get_level = |term: &TermView, row: usize| term.starts[term.codes[row] as usize];
    let [left, right] = terms;
    let keys: Vec<_> = (0..left.codes.len())
        .map(|row| u64::from(get_level(left, row)) << 32 | u64::from(get_level(right, row)))
        .collect();
    let (codes, first_rows, _) = factorise_keys(&keys);
    let [rows, columns] = terms.map(|term| {
        let get_coefficient = |&row: &i64| term.first_coefficient + get_level(term, row as usize) as usize;
        first_rows.iter().map(get_coefficient).collect::<Vec<_>>()
    });
    Ok(PairCovariance::ByLevelPair { codes, values: covariance.get_entries(&rows, &columns, control)? })
}

/// Returns the covariance of the two terms' columns. `projections` are the terms' [`TermView::project`].
fn compute_column_covariance(
    [left, right]: [&TermView; 2],
    projections: [&Option<Vec<f64>>; 2],
    covariance: &dyn Covariance,
    control: &Control,
) -> Result<Array2<f64>> {
    let transform_projection = |term: &TermView, projection: &[f64]| {
        let entries = &projection[term.coefficient_range()];
        term.apply_transform(Array2::from_shape_fn((entries.len(), 1), |(i, _)| entries[i]), control)
    };
    let matrix = match projections {
        [Some(projection), _] => transform_projection(right, projection)?.reversed_axes(),
        [_, Some(projection)] => transform_projection(left, projection)?,
        _ => {
            let (row_range, column_range) = (left.coefficient_range(), right.coefficient_range());
            let shape = (row_range.len(), column_range.len());
            let (rows, columns): (Vec<_>, Vec<_>) =
                row_range.flat_map(|i| column_range.clone().map(move |j| (i, j))).unzip();
            // Entries that are not stored cost a solve for each column, so the smaller term supplies the columns.
            let entries = match shape.0 < shape.1 {
                true => covariance.get_entries(&columns, &rows, control)?,
                false => covariance.get_entries(&rows, &columns, control)?,
            };
            let block = Array2::from_shape_vec(shape, entries).expect("there is an entry for each pair");
            right
                .apply_transform(left.apply_transform(block, control)?.reversed_axes(), control)?
                .reversed_axes()
        }
    };
    Ok(matrix.as_standard_layout().into_owned())
}

fn build_pairs<'a>(
    terms: &'a [TermView<'a>],
    covariance: &dyn Covariance,
    control: &Control,
) -> Result<Vec<TermPair<'a>>> {
    let projections =
        terms.iter().map(|term| term.project(covariance, control)).collect::<Result<Vec<_>>>()?;
    let indices = (0..terms.len()).flat_map(|i| (0..=i).map(move |j| (i, j)));
    let pairs = indices.map(|(i, j)| {
        let (i, j) = if terms[i].width <= terms[j].width { (i, j) } else { (j, i) };
        let (left, right) = (&terms[i], &terms[j]);
        let covariance = if left.has_many_levels() && right.has_many_levels() {
            look_up_level_pairs([left, right], covariance, control)?
        } else {
            let projections = [&projections[i], &projections[j]];
            PairCovariance::ByColumn(compute_column_covariance(
                [left, right],
                projections,
                covariance,
                control,
            )?)
        };
        let multiplicity = if i != j && left.predictor == right.predictor { 2.0 } else { 1.0 };
        Ok(TermPair { left, right, multiplicity, covariance })
    });
    pairs.collect()
}

/// Returns the covariance of predictors i and j in each row, at (i, j, row). Every term has `row_count` codes.
pub fn compute_row_covariances<'a>(
    terms: &'a [TermView<'a>],
    predictor_count: usize,
    row_count: usize,
    covariance: &dyn Covariance,
    control: &Control,
) -> Result<Array3<f64>> {
    let pairs = build_pairs(terms, covariance, control)?;
    let mut result = Array3::zeros((predictor_count, predictor_count, row_count));
    let chunks: Vec<_> = result.axis_chunks_iter_mut(Axis(2), ROWS_IN_TASK).collect();
    control.add_steps(chunks.len());
    chunks.into_par_iter().enumerate().with_min_len(16).try_for_each(|(task, mut chunk)| {
        let rows = task * ROWS_IN_TASK..row_count.min((task + 1) * ROWS_IN_TASK);
        let mut sums = vec![vec![0.0; rows.len()]; predictor_count * predictor_count];
        let get_index = |i: usize, j: usize| i.max(j) * predictor_count + i.min(j);
        for pair in &pairs {
            control.check()?;
            pair.add_rows(
                rows.clone(),
                &mut sums[get_index(pair.left.predictor, pair.right.predictor)],
                control,
            )?;
        }
        for (index, mut lane) in chunk.lanes_mut(Axis(2)).into_iter().enumerate() {
            let (i, j) = (index / predictor_count, index % predictor_count);
            // In a group that is fitted exactly, cancellation can leave a variance just below zero. NaN stays NaN.
            let clip = |&sum: &f64| if i == j && sum < 0.0 && sum.is_finite() { 0.0 } else { sum };
            lane.iter_mut().zip(&sums[get_index(i, j)]).for_each(|(entry, sum)| *entry = clip(sum));
        }
        control.advance(1)
    })?;
    Ok(result)
}
