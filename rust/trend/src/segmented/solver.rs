//! Solves a working problem for any knots.

use std::ops::Range;

use super::data::Knot;
use super::moments::shift_origin;
use super::working::{Curve, WorkingProblem};
use epiknot_numerics::linalg::{add_scaled, dot};
use epiknot_numerics::simd::vectorised;

/// A column with less than this fraction of its squares remaining is a linear combination of the earlier ones.
const COLLINEAR: f64 = 1e-11;

/// Solves one problem for many sets of knots, reusing its memory.
///
/// The unknowns are the fitted values at the ends and knots (two at a free knot), then the covariates.
pub struct Solver<'a> {
    pub working: &'a WorkingProblem<'a>,
    /// Each segment's run of distinct x values at the last solve, with the sums of the weight and the columns over it.
    runs: Vec<(Range<usize>, Vec<[f64; 3]>)>,
    /// Each segment's first unknown, and one over its length.
    segments: Vec<(usize, f64)>,
    /// The cross-products of the unknowns' columns and the response; then their factors L and D.
    matrix: Vec<f64>,
    size: usize,
    scaled_row: Vec<f64>,
    solution: Vec<f64>,
    group_sums: Vec<f64>,
    /// Each segment's run of distinct x values at the last solve, with each group's sums of the weight times 1
    /// and d over it.
    group_runs: Vec<(Range<usize>, Vec<[f64; 2]>)>,
    /// The unknown whose column was a linear combination of the earlier ones, when a solve fails.
    pub aliased: usize,
}

impl<'a> Solver<'a> {
    pub fn new(working: &'a WorkingProblem<'a>) -> Self {
        let empty = Vec::new;
        let (runs, segments) = (Vec::new(), Vec::new());
        Self {
            working,
            runs,
            segments,
            matrix: empty(),
            size: 0,
            scaled_row: empty(),
            solution: empty(),
            group_sums: empty(),
            group_runs: Vec::new(),
            aliased: 0,
        }
    }

    /// The SSE with these knots, unless they leave the model undetermined.
    pub fn compute_sse(&mut self, knots: &[Knot]) -> Option<f64> {
        let values = self.fill(knots);
        let banded = if self.working.shrinkage.is_empty() { values } else { 0 };
        if !self.working.between_x.is_empty() {
            self.subtract_group_terms_by_x(knots, values);
        } else if banded == 0 {
            self.subtract_group_terms(knots, values);
        }
        let size = self.size;
        self.scaled_row.resize(size, 0.0);
        for row in 0..size {
            let (earlier, rest) = self.matrix.split_at_mut(row * size);
            let (entries, first) = (&mut rest[..=row], if row < banded { row.saturating_sub(1) } else { 0 });
            let mut pivot = entries[row];
            for column in first..row {
                let from = first.max(if column < banded { column.saturating_sub(1) } else { 0 });
                let other = &earlier[column * size..][..=column];
                let partial_sum: f64 =
                    other[from..column].iter().zip(&self.scaled_row[from..]).map(|(a, b)| a * b).sum();
                self.scaled_row[column] = entries[column] - partial_sum;
                entries[column] = self.scaled_row[column] / other[column];
                pivot -= entries[column] * self.scaled_row[column];
            }
            if !pivot.is_finite() || row + 1 < size && pivot <= COLLINEAR * entries[row].abs() {
                self.aliased = row;
                return None;
            }
            entries[row] = pivot;
        }
        Some(self.matrix[size * size - 1])
    }

    /// Sets up the cross-products, and returns how many of the unknowns are fitted values.
    fn fill(&mut self, knots: &[Knot]) -> usize {
        let WorkingProblem { data, weight, columns, products, .. } = self.working;
        let values = knots.len() + 2 + knots.iter().filter(|knot| knot.free).count();
        let size = values + columns.len();
        self.size = size;
        self.matrix.clear();
        self.matrix.resize(size * size, 0.0);
        self.segments.clear();
        if self.runs.len() <= knots.len() {
            self.runs.resize(knots.len() + 1, (0..0, vec![[0.0; 3]; columns.len() + 1]));
        }
        let mut u = 0;
        for (index, (run, sums)) in self.runs[..=knots.len()].iter_mut().enumerate() {
            let (distinct_x, start, end) = data.get_segment(knots, index);
            let (shift, per_length) = (data.distinct_x[distinct_x.start] - start, 1.0 / (end - start));
            if *run != distinct_x || distinct_x.is_empty() {
                for (sum, column) in sums.iter_mut().zip(std::iter::once(weight).chain(columns)) {
                    *sum = column.sum_range(distinct_x.clone(), &data.distinct_x);
                }
                *run = distinct_x;
            }
            let [total, first, second] = shift_origin(sums[0], shift);
            let (with_v, vv) = (first * per_length, second * per_length * per_length);
            self.matrix[u * size + u] += total - 2.0 * with_v + vv;
            self.matrix[(u + 1) * size + u] = with_v - vv;
            self.matrix[(u + 1) * size + u + 1] = vv;
            for (row, [total, first, _]) in
                self.matrix[values * size..].chunks_exact_mut(size).zip(&sums[1..])
            {
                row[u + 1] = (first + shift * total) * per_length;
                row[u] += total - row[u + 1];
            }
            self.segments.push((u, per_length));
            u += 1 + usize::from(knots.get(index).is_some_and(|knot| knot.free));
        }
        for (row, entries) in self.matrix[values * size..].chunks_exact_mut(size).zip(products) {
            row[values..values + entries.len()].copy_from_slice(entries);
        }
        values
    }

    fn subtract_group_terms(&mut self, knots: &[Knot], values: usize) {
        let WorkingProblem { data, row_weights, shrinkage, .. } = self.working;
        self.group_sums.clear();
        self.group_sums.resize(values * data.group_count, 0.0);
        self.group_runs.resize(self.group_runs.len().max(knots.len() + 1), (0..0, Vec::new()));
        for (index, (run, sums)) in self.group_runs[..=knots.len()].iter_mut().enumerate() {
            let ((distinct_x, start, _), (u, per_length)) =
                (data.get_segment(knots, index), self.segments[index]);
            let origin = data.distinct_x[distinct_x.start];
            if *run != distinct_x || distinct_x.is_empty() {
                sums.clear();
                sums.resize(data.group_count, [0.0; 2]);
                for x_index in distinct_x.clone() {
                    for row in data.get_rows(x_index..x_index + 1) {
                        let ([total, first], weight) =
                            (&mut sums[data.groups[row] as usize], row_weights[row]);
                        *total += weight;
                        *first += weight * (data.distinct_x[x_index] - origin);
                    }
                }
                *run = distinct_x;
            }
            let (current, next) = self.group_sums[u * data.group_count..].split_at_mut(data.group_count);
            for ((current, next), [total, first]) in current.iter_mut().zip(next).zip(&*sums) {
                *next = (first + (origin - start) * total) * per_length;
                *current += total - *next;
            }
        }
        for (row, sums) in self.group_sums.chunks_exact(data.group_count).enumerate() {
            self.scaled_row.clear();
            self.scaled_row.extend(sums.iter().zip(shrinkage).map(|(sum, factor)| sum * factor));
            for (column, other) in self.group_sums.chunks_exact(data.group_count).take(row + 1).enumerate() {
                self.matrix[row * self.size + column] -= dot(&self.scaled_row, other);
            }
        }
    }

    fn subtract_group_terms_by_x(&mut self, knots: &[Knot], values: usize) {
        let WorkingProblem { data, between_x, .. } = self.working;
        let count = data.distinct_x.len();
        let basis_values = |index: usize| {
            let ((distinct_x, start, _), (u, per_length)) =
                (data.get_segment(knots, index), self.segments[index]);
            distinct_x.map(move |x_index| (x_index, u, (data.distinct_x[x_index] - start) * per_length))
        };
        let distinct_x = || (0..=knots.len()).flat_map(basis_values);
        // Row u is the shared weights times unknown u's column.
        self.group_sums.clear();
        self.group_sums.resize(values * count, 0.0);
        vectorised(
            #[inline(always)]
            || {
                for (x_index, u, v) in distinct_x() {
                    let (current, next) = self.group_sums[u * count..][..2 * count].split_at_mut(count);
                    for ((current, next), shared) in current.iter_mut().zip(next).zip(&between_x[x_index]) {
                        *current += (1.0 - v) * shared;
                        *next += v * shared;
                    }
                }
            },
        );
        for (x_index, u, v) in distinct_x() {
            for (row, factor) in [(u, 1.0 - v), (u + 1, v)] {
                for column in 0..=row {
                    self.matrix[row * self.size + column] -=
                        factor * self.group_sums[column * count + x_index];
                }
            }
        }
    }

    /// Finds the unknowns of the last solve, for `get_line`.
    pub fn back_substitute(&mut self) {
        let size = self.size;
        self.solution.clear();
        self.solution.extend(&self.matrix[(size - 1) * size..][..size - 1]);
        for row in (1..size - 1).rev() {
            let (earlier, rest) = self.solution.split_at_mut(row);
            add_scaled(earlier, -rest[0], &self.matrix[row * size..][..row]);
        }
    }

    /// A segment's value at its start, and its slope.
    pub fn get_line(&self, index: usize) -> [f64; 2] {
        let (u, per_length) = self.segments[index];
        [self.solution[u], (self.solution[u + 1] - self.solution[u]) * per_length]
    }

    pub fn solve_curve(&mut self, knots: &[Knot]) -> Option<Curve> {
        self.compute_sse(knots)?;
        self.back_substitute();
        let lines = (0..=knots.len()).map(|index| self.get_line(index)).collect();
        let coefficients = self.solution[self.size - self.working.columns.len()..].to_vec();
        Some(Curve { knots: knots.to_vec(), lines, coefficients })
    }

    /// The inverse information of each segment's line and then the covariates, row by row.
    pub fn compute_covariance(&mut self, knots: &[Knot]) -> Option<Vec<f64>> {
        self.compute_sse(knots)?;
        let (size, covariates) = (self.size, self.working.columns.len() - 1);
        let lines =
            self.segments.iter().flat_map(|&(u, per_length)| [(u, 1.0, 0.0), (u, -per_length, per_length)]);
        let contrasts = lines.chain((size - 1 - covariates..size - 1).map(|unknown| (unknown, 1.0, 0.0)));
        let whiten = |(first, current, next): (usize, f64, f64)| {
            let mut vector = vec![0.0; size];
            (vector[first], vector[first + 1]) = (current, next);
            vector.pop();
            (1..size - 1)
                .for_each(|row| vector[row] -= dot(&self.matrix[row * size..][..row], &vector[..row]));
            vector
                .iter_mut()
                .enumerate()
                .for_each(|(row, entry)| *entry /= self.matrix[row * size + row].sqrt());
            vector
        };
        let whitened: Vec<Vec<f64>> = contrasts.map(whiten).collect();
        Some(whitened.iter().flat_map(|first| whitened.iter().map(|second| dot(first, second))).collect())
    }
}
