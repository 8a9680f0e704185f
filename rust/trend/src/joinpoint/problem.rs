//! One series made ready for the search: scaled, whitened, and with its straight line taken out.

use std::ops::Range;

use super::whitening::{Correlation, Whitening};
use crate::search::{BrokenLine, Cell, CellResponse, Grid, Search};
use epiknot_numerics::linalg::dot;
use epiknot_numerics::{Control, Error, Result};

/// A series in order of x, with no x repeated.
#[derive(Clone, Copy)]
pub struct Series<'a> {
    pub x: &'a [f64],
    /// The response on the model's scale.
    pub z: &'a [f64],
    /// The square roots of the weights.
    pub sqrt_weight: &'a [f64],
    /// What every weighted sum of squared residuals lacks because rows are censored; zero if none is.
    pub missing_sse: f64,
}

/// Where joinpoints may lie, where the series jumps, and how its errors are correlated.
#[derive(Clone, Copy)]
pub struct Layout {
    /// The minimum number of observations between a joinpoint and the end, or between two joinpoints.
    pub from_end: usize,
    pub between: usize,
    /// Extra locations for a joinpoint between neighbouring observations.
    pub grid_points: usize,
    pub jump: Option<f64>,
    pub correlation: Correlation,
}

/// A whitened row: the constant, x and the jump's step.
#[derive(Clone, Copy)]
pub struct Row {
    pub one: f64,
    pub x: f64,
    pub step: f64,
}

pub struct Problem<'a> {
    pub series: Series<'a>,
    pub grid: Grid,
    pub rows: Vec<Row>,
    /// The whitened residuals from the straight line, in units of `unit`.
    pub response: Vec<f64>,
    pub rho: f64,
    pub correlation: Correlation,
    pub whitening: Whitening,
    /// x from 0 to 1.
    pub x: Vec<f64>,
    pub span: f64,
    /// Observation i is node `i * stride`.
    pub stride: usize,
    /// The first observation after the jump; past the end without one.
    pub after_jump: usize,
    /// An SSE in the series' original units is `unit²` times the search's.
    pub unit: f64,
    pub sqrt_weight: Vec<f64>,
    z_unit: f64,
    straight: BrokenLine,
}

impl<'a> Problem<'a> {
    pub fn new(series: Series<'a>, layout: &Layout, rho: f64) -> Result<Self> {
        let count = series.x.len();
        let after_jump = find_first_row_after_jump(series.x, layout)?;
        let largest = |values: &mut dyn Iterator<Item = f64>| values.fold(0.0, f64::max);
        let z_unit = largest(&mut series.z.iter().map(|z| (z - series.z[0]).abs()));
        let z_unit = if z_unit > 0.0 { z_unit } else { 1.0 };
        let max_sqrt_weight = largest(&mut series.sqrt_weight.iter().copied());
        let span = series.x[count - 1] - series.x[0];
        let x: Vec<f64> = series.x.iter().map(|x| (x - series.x[0]) / span).collect();
        let sqrt_weight: Vec<f64> =
            series.sqrt_weight.iter().map(|sqrt_weight| sqrt_weight / max_sqrt_weight).collect();
        let whitening = Whitening::new(&sqrt_weight, rho, layout.correlation);

        let stride = layout.grid_points + 1;
        let positions: Vec<f64> =
            (0..=(count - 1) * stride).map(|node| interpolate_node(&x, stride, node)).collect();
        let mut cells = vec![Cell::default(); positions.len()];
        let mut rows = Vec::with_capacity(count);
        for row in 0..count {
            let origin = positions[(row * stride).saturating_sub(1)];
            let one = whitening.apply(row, |_| 1.0);
            let from_origin = whitening.apply(row, |row| x[row] - origin);
            let step = whitening.apply(row, |row| f64::from(row >= after_jump));
            cells[row * stride].add_row(one, from_origin, step);
            rows.push(Row { one, x: from_origin + origin * one, step });
        }
        let next = (0..positions.len()).map(|node| match node {
            0 => (layout.from_end - 1) * stride + 1,
            _ => (node / stride + layout.between) * stride + 1,
        });
        let last_knot = (count.saturating_sub(layout.from_end) * stride).saturating_sub(1);
        let grid = Grid::new(&positions, &cells, next.collect(), last_knot);

        let straight = BrokenLine { lines: vec![[0.0; 2]], jump: 0.0 };
        let (response, unit) = (Vec::new(), z_unit * max_sqrt_weight);
        let mut problem = Self {
            series,
            grid,
            rows,
            response,
            rho,
            correlation: layout.correlation,
            whitening,
            x,
            span,
            stride,
            after_jump,
            unit,
            sqrt_weight,
            z_unit,
            straight,
        };
        problem.response = problem.transform_response(series.z);
        let mut straight = BrokenLine::default();
        problem.create_search(&Control::default()).solve(&[], &mut straight);
        problem.response = problem.compute_residuals(&problem.response, &[], &straight);
        problem.straight = straight;
        Ok(problem)
    }

    /// Other values of z, treated as the observed ones were.
    pub fn transform_response(&self, z: &[f64]) -> Vec<f64> {
        let scaled = |row: usize| (z[row] - self.series.z[0]) / self.z_unit;
        let whitened: Vec<f64> = (0..z.len()).map(|row| self.whiten(row, scaled)).collect();
        self.compute_residuals(&whitened, &[], &self.straight)
    }

    /// A search loaded with the observed response.
    pub fn create_search<'s>(&'s self, control: &'s Control) -> Search<'s> {
        let mut search = Search::new(&self.grid, control);
        self.load(&mut search, &self.response);
        search
    }

    pub fn load(&self, search: &mut Search, response: &[f64]) {
        let cells = self.rows.iter().zip(response).enumerate().map(|(index, (row, value))| {
            (
                index * self.stride,
                CellResponse { one: row.one * value, x: row.x * value, step: row.step * value },
            )
        });
        search.load(cells, dot(response, response) + self.get_missing_sse());
    }

    /// [`Series::missing_sse`] in the search's units.
    pub fn get_missing_sse(&self) -> f64 {
        self.series.missing_sse / self.unit / self.unit
    }

    /// A whitened row of a column that is given observation by observation.
    pub fn whiten(&self, row: usize, column: impl Fn(usize) -> f64) -> f64 {
        self.whitening.apply(row, column)
    }

    pub fn has_jump(&self) -> bool {
        self.after_jump < self.x.len()
    }

    /// Observations minus parameters, counting each joinpoint's location as one.
    pub fn get_df(&self, knots: usize) -> f64 {
        self.x.len() as f64 - (2 * knots + 2 + usize::from(self.has_jump())) as f64
    }

    /// The node where a segment starts; `index` may be one past the last segment.
    pub fn get_segment_start(&self, knots: &[usize], index: usize) -> usize {
        index
            .checked_sub(1)
            .map_or(0, |index| knots.get(index).copied().unwrap_or(self.grid.get_node_count() - 1))
    }

    /// The observations after one node and up to another; from the first node, that one too.
    pub fn get_rows_between(&self, from: usize, to: usize) -> Range<usize> {
        from / self.stride + usize::from(from > 0)..to / self.stride + 1
    }

    /// The residuals of a whitened response from `fit`.
    pub fn compute_residuals(&self, response: &[f64], knots: &[usize], fit: &BrokenLine) -> Vec<f64> {
        let mut residuals = response.to_vec();
        for (index, [value, slope]) in fit.lines.iter().enumerate() {
            let from = self.get_segment_start(knots, index);
            let intercept = value - slope * self.grid.get_position(from);
            for row in self.get_rows_between(from, self.get_segment_start(knots, index + 1)) {
                let Row { one, x, step } = self.rows[row];
                residuals[row] -= intercept * one + slope * x + fit.jump * step;
            }
        }
        residuals
    }

    /// The fit with these knots of the response that `search` holds, and its residuals.
    pub fn fit(&self, search: &Search, response: &[f64], knots: &[usize]) -> (BrokenLine, Vec<f64>) {
        let mut fit = BrokenLine::default();
        search.solve(knots, &mut fit);
        let residuals = self.compute_residuals(response, knots, &fit);
        (fit, residuals)
    }

    /// An SSE that is no more than the rounding of the response.
    pub fn compute_rounding_sse(&self) -> f64 {
        let sizes = self
            .series
            .z
            .iter()
            .zip(&self.sqrt_weight)
            .map(|(z, sqrt_weight)| (1e-13 * sqrt_weight * z / self.z_unit).powi(2));
        sizes.sum()
    }

    pub fn get_location(&self, node: usize) -> f64 {
        interpolate_node(self.series.x, self.stride, node)
    }

    /// The nodes of knots that an earlier fit of this series found.
    pub fn find_nodes(&self, knots: &[f64]) -> Vec<usize> {
        let nodes: Vec<usize> = (0..self.grid.get_node_count()).collect();
        knots.iter().map(|&knot| nodes.partition_point(|&node| self.get_location(node) < knot)).collect()
    }

    /// Puts the straight line and the series' units back. Lines after the jump come to include it.
    pub fn convert_to_original_units(&self, knots: &[usize], fit: &mut BrokenLine) {
        let [start, straight_slope] = self.straight.lines[0];
        fit.jump = (fit.jump + self.straight.jump) * self.z_unit;
        for (index, [value, slope]) in fit.lines.iter_mut().enumerate() {
            let node = self.get_segment_start(knots, index);
            let level = self.series.z[0] + if node >= self.after_jump * self.stride { fit.jump } else { 0.0 };
            *value = level + (*value + start + straight_slope * self.grid.get_position(node)) * self.z_unit;
            *slope = (*slope + straight_slope) * self.z_unit / self.span;
        }
    }

    /// The factors that turn a value and a slope of the search into the series' original units.
    pub fn get_line_units(&self) -> [f64; 2] {
        [self.z_unit, self.z_unit / self.span]
    }
}

fn interpolate_node(x: &[f64], stride: usize, node: usize) -> f64 {
    match (node / stride, node % stride) {
        (row, 0) => x[row],
        (row, part) => x[row] + (x[row + 1] - x[row]) * part as f64 / stride as f64,
    }
}

/// The index of the first observation after the jump; past the end without one.
pub fn find_first_row_after_jump(x: &[f64], layout: &Layout) -> Result<usize> {
    let Some(jump) = layout.jump else { return Ok(x.len()) };
    let before = x.partition_point(|&x| x <= jump);
    if before < 2 || x.len() - before < 2 {
        return Err(Error::Data(format!(
            "The jump has {before} observations before it and {} after, but needs 2 on each side. \
             Check jump=, or leave it out.",
            x.len() - before
        )));
    }
    Ok(before)
}
