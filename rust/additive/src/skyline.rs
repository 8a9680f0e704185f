//! Skyline storage of sparse symmetric matrices: each row from its first nonzero entry to its diagonal.

use std::ops::Range;

use epiknot_numerics::linalg::{add_scaled, dot};
use epiknot_numerics::simd::vectorised;
use epiknot_numerics::{Control, Result};

/// Where the rows start. A Cholesky factor fills only this skyline.
#[derive(Clone, Debug)]
pub struct Skyline {
    pub first: Vec<usize>,
    offsets: Vec<usize>,
}

impl Skyline {
    pub fn new(first: Vec<usize>) -> Self {
        let mut offsets = vec![0];
        for (row, start) in first.iter().enumerate() {
            offsets.push(offsets[row] + row - start + 1);
        }
        Self { first, offsets }
    }

    /// A narrow skyline for a graph, and the row of each vertex in it (reverse Cuthill-McKee).
    pub fn from_graph(neighbours: &[Vec<usize>]) -> (Self, Vec<usize>) {
        let count = neighbours.len();
        let (mut order, mut sweep_of) = (Vec::with_capacity(count), vec![0; count]);
        for seed in 0..count {
            if sweep_of[seed] > 0 {
                continue;
            }
            // Each sweep starts where the last one ended, which is near an edge of the component.
            let (begin, mut root) = (order.len(), seed);
            for sweep in 1..=3u8 {
                order.truncate(begin);
                order.push(root);
                sweep_of[root] = sweep;
                let mut next = begin;
                while next < order.len() {
                    let level_start = order.len();
                    for &vertex in &neighbours[order[next]] {
                        if std::mem::replace(&mut sweep_of[vertex], sweep) != sweep {
                            order.push(vertex);
                        }
                    }
                    order[level_start..].sort_by_key(|&vertex| neighbours[vertex].len());
                    next += 1;
                }
                root = order[next - 1];
            }
        }
        order.reverse();
        let mut permutation = vec![0; count];
        for (row, &vertex) in order.iter().enumerate() {
            permutation[vertex] = row;
        }
        let leftmost = |&vertex: &usize| {
            neighbours[vertex].iter().fold(permutation[vertex], |offset, &v| offset.min(permutation[v]))
        };
        (Self::new(order.iter().map(leftmost).collect()), permutation)
    }

    pub fn row_count(&self) -> usize {
        self.first.len()
    }

    pub fn entry_count(&self) -> usize {
        self.offsets[self.row_count()]
    }

    /// Where entry (row, column) is stored, for a column from `first[row]` to `row`.
    #[inline(always)]
    pub fn index(&self, row: usize, column: usize) -> usize {
        self.offsets[row] + column - self.first[row]
    }

    #[inline(always)]
    fn span(&self, row: usize, columns: Range<usize>) -> Range<usize> {
        self.index(row, columns.start)..self.index(row, columns.end)
    }

    /// Replaces the matrix by its Cholesky factor, or gives the first row whose pivot is not positive.
    pub fn factorise(&self, values: &mut [f64], control: &Control) -> Result<std::result::Result<(), usize>> {
        vectorised(
            #[inline(always)]
            || {
                for (row, &first) in self.first.iter().enumerate() {
                    control.check()?;
                    for column in first..=row {
                        let shared = first.max(self.first[column])..column;
                        let inner_product =
                            dot(&values[self.span(row, shared.clone())], &values[self.span(column, shared)]);
                        let rest = values[self.index(row, column)] - inner_product;
                        values[self.index(row, column)] = if column < row {
                            rest / values[self.index(column, column)]
                        } else if rest > 0.0 && rest.is_finite() {
                            rest.sqrt()
                        } else {
                            return Ok(Err(row));
                        };
                    }
                }
                Ok(Ok(()))
            },
        )
    }

    /// Solves L X = B in place, for B with `width` columns stored by row.
    pub fn solve_forward(
        &self,
        factor: &[f64],
        right: &mut [f64],
        width: usize,
        control: &Control,
    ) -> Result<()> {
        vectorised(
            #[inline(always)]
            || {
                for (row, &first) in self.first.iter().enumerate() {
                    control.check()?;
                    let (done, current) = right[..(row + 1) * width].split_at_mut(row * width);
                    let entries = &factor[self.span(row, first..row)];
                    if width == 1 {
                        current[0] -= dot(entries, &done[first..]);
                    } else {
                        for (column, entry) in (first..row).zip(entries) {
                            add_scaled(current, -entry, &done[column * width..][..width]);
                        }
                    }
                    let inverse = 1.0 / factor[self.index(row, row)];
                    current.iter_mut().for_each(|value| *value *= inverse);
                }
                Ok(())
            },
        )
    }

    /// Solves L' X = B likewise.
    pub fn solve_backward(
        &self,
        factor: &[f64],
        right: &mut [f64],
        width: usize,
        control: &Control,
    ) -> Result<()> {
        vectorised(
            #[inline(always)]
            || {
                for (row, &first) in self.first.iter().enumerate().rev() {
                    control.check()?;
                    let (pending, current) = right[..(row + 1) * width].split_at_mut(row * width);
                    let inverse = 1.0 / factor[self.index(row, row)];
                    current.iter_mut().for_each(|value| *value *= inverse);
                    let entries = &factor[self.span(row, first..row)];
                    if width == 1 {
                        add_scaled(&mut pending[first..], -current[0], entries);
                    } else {
                        for (column, entry) in (first..row).zip(entries) {
                            add_scaled(&mut pending[column * width..][..width], -entry, current);
                        }
                    }
                }
                Ok(())
            },
        )
    }

    /// The inverse matrix within the skyline: the derivative of ln det, by running `factorise` backwards.
    pub fn invert(&self, factor: &[f64], control: &Control) -> Result<Vec<f64>> {
        let mut slopes = vec![0.0; self.entry_count()];
        vectorised(
            #[inline(always)]
            || {
                for (row, &first) in self.first.iter().enumerate().rev() {
                    control.check()?;
                    let (earlier, current) = slopes[..self.offsets[row + 1]].split_at_mut(self.offsets[row]);
                    let factor_row = &factor[self.span(row, first..row + 1)];
                    let (pivot, last) = (factor_row[row - first], row - first);
                    let diagonal = (2.0 / pivot + current[last]) / (2.0 * pivot);
                    current[last] = diagonal;
                    add_scaled(&mut current[..last], -2.0 * diagonal, factor_row);
                    for column in (first..row).rev() {
                        let (from, offset) = (first.max(self.first[column]), column - first);
                        let slope = current[offset] / factor[self.index(column, column)];
                        let other = &factor[self.span(column, from..column)];
                        add_scaled(&mut current[from - first..offset], -slope, other);
                        add_scaled(
                            &mut earlier[self.span(column, from..column + 1)],
                            -slope,
                            &factor_row[from - first..],
                        );
                        current[offset] = slope / 2.0;
                    }
                }
                Ok(slopes)
            },
        )
    }
}
