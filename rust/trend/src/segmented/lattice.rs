//! A grid of locations for knots, on which the exact search finds starting values.

use super::data::{Data, Knot};
use crate::search::{Cell, CellResponse, Grid, NO_LIMIT, Search};
use epiknot_numerics::{Control, Result};

pub struct Lattice<'a> {
    pub grid: Grid,
    data: &'a Data,
    /// The start, the locations open to knots, and the end; each holds the distinct x values before its `cut`.
    nodes: Vec<Knot>,
}

impl<'a> Lattice<'a> {
    /// Puts nodes at the given `gap_fractions` of each gap or, if that made more than `max_nodes`, on some
    /// distinct x values.
    pub fn new(
        data: &'a Data,
        weights: &[f64],
        min_distinct_x: usize,
        gap_fractions: &[f64],
        max_nodes: usize,
    ) -> Self {
        let (distinct_x, (first, last)) =
            (&data.distinct_x, data.get_feasible_cuts(min_distinct_x).into_inner());
        let node = |cut: usize, fraction: f64| Knot {
            location: (1.0 - fraction) * distinct_x[cut - 1] + fraction * distinct_x[cut],
            cut,
            free: false,
        };
        let mut nodes = vec![Knot { location: 0.0, cut: 1, free: false }];
        if (last + 1 - first) * gap_fractions.len() <= max_nodes {
            nodes.extend(
                (first..=last).flat_map(|cut| gap_fractions.iter().map(move |&fraction| node(cut, fraction))),
            );
        } else {
            // Equal steps in rank plus x cover both dense and sparse ranges of x.
            let progress = |cut: usize| cut as f64 / distinct_x.len() as f64 + distinct_x[cut - 1];
            let step = if last - first < max_nodes { 0.0 } else { 2.0 / max_nodes as f64 };
            let mut next_threshold = 0.0;
            for cut in first..=last {
                if progress(cut) >= next_threshold {
                    nodes.push(node(cut, gap_fractions[0]));
                    next_threshold = progress(cut) + step;
                }
            }
        }
        if nodes.last() != Some(&node(last, 1.0)) {
            nodes.push(node(last, 1.0));
        }
        nodes.push(Knot { location: 1.0, cut: distinct_x.len(), free: false });

        let mut cells = vec![Cell::default(); nodes.len()];
        cells[0].one_one = weights[0];
        for (cell, [previous, current]) in cells[1..].iter_mut().zip(nodes.array_windows()) {
            for x_index in previous.cut..current.cut {
                let distance = distinct_x[x_index] - previous.location;
                cell.one_one += weights[x_index];
                cell.one_x += weights[x_index] * distance;
                cell.x_x += weights[x_index] * distance * distance;
            }
        }
        let next = nodes.iter().enumerate().map(|(index, from)| match index {
            0 => 1,
            _ => {
                let earliest = data.find_next_cut(from.cut, min_distinct_x);
                nodes.partition_point(|node| node.cut < earliest)
            }
        });
        let positions: Vec<f64> = nodes.iter().map(|node| node.location).collect();
        Self { grid: Grid::new(&positions, &cells, next.collect(), nodes.len() - 2), data, nodes }
    }

    /// Loads a response, given as its weighted sum at each distinct x.
    pub fn load(&self, search: &mut Search, sums: &[f64], squares: f64) {
        let cells = self.nodes.iter().scan(0, |first, node| {
            let distinct_x = std::mem::replace(first, node.cut)..node.cut;
            let x = sums[distinct_x.clone()]
                .iter()
                .zip(&self.data.distinct_x[distinct_x.clone()])
                .map(|(sum, x_index)| sum * x_index)
                .sum();
            Some(CellResponse { one: sums[distinct_x].iter().sum(), x, step: 0.0 })
        });
        search.load(cells.enumerate(), squares);
    }

    /// The best `count` knots for a response given as to `load`, if there is room for them.
    pub fn find_optimum(
        &self,
        count: usize,
        sums: &[f64],
        squares: f64,
        control: &Control,
    ) -> Result<Option<Vec<Knot>>> {
        if self.grid.get_max_knots() < count {
            return Ok(None);
        }
        let mut search = Search::new(&self.grid, control);
        self.load(&mut search, sums, squares);
        Ok(search.minimise_sse_below(count, NO_LIMIT)?.map(|_| self.get_knots(&search)))
    }

    /// The knots that the search last found.
    pub fn get_knots(&self, search: &Search) -> Vec<Knot> {
        search.get_knots().iter().map(|&node| self.nodes[node]).collect()
    }
}
