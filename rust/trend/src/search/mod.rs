//! The exact search for the knots on a grid that give the minimum weighted sum of squares (SSE).
//!
//! The minimum cost up to a knot, as a function of the fitted value there, is the lower envelope of
//! a few parabolas, so dynamic programming over (knots used, node) is exact. Compare Fearnhead,
//! Maidstone and Letchford (2019). A greedy pass gives the upper bound that prunes it, and lines
//! that need not join give the lower bound. Each step handles a block of eight nodes at once.

mod costs;
mod envelope;
mod grid;
mod per_node;
#[cfg(test)]
mod tests;

pub use costs::{BrokenLine, CellResponse};
pub use grid::{Cell, Grid};

use costs::{Costs, Parabola};
use envelope::{Envelope, LowestParabola};
use epiknot_numerics::simd::{Lanes, WIDTH, vectorised};
use epiknot_numerics::{Control, Error, Result};
use per_node::PerNode;

/// Costs that differ by less than this fraction of the response's squares differ only by rounding.
const ROUNDING: f64 = 1e-13;

/// Above any SSE, yet safe to multiply.
pub const NO_LIMIT: f64 = 1e150;

/// A way to reach a node: the cost so far, and the state at the knot before.
#[derive(Clone, Copy)]
struct State {
    cost: Parabola<f64>,
    node: u32,
    parent: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    /// Keeps one state per node, which gives an upper bound.
    Greedy,
    Exact,
}

/// Searches one grid for any number of responses, reusing its memory.
pub struct Search<'a> {
    costs: Costs<'a>,
    control: &'a Control,
    squares: f64,
    /// The cost of a last segment from each node; empty until it is needed.
    final_costs: Vec<Parabola<Lanes>>,
    /// `bounds[r]` is at most the cost after each node with `r + 1` more knots.
    bounds: Vec<PerNode>,
    bounds_ready: usize,
    unjoined: PerNode,
    ranges: Vec<(usize, usize)>,
    states: Vec<State>,
    envelope: Envelope,
    knots: Vec<usize>,
}

impl<'a> Search<'a> {
    pub fn new(grid: &'a Grid, control: &'a Control) -> Self {
        Self {
            costs: Costs::new(grid),
            control,
            squares: 0.0,
            final_costs: Vec::new(),
            bounds: Vec::new(),
            bounds_ready: 0,
            unjoined: PerNode::filled(grid.get_node_count(), 0.0),
            ranges: Vec::new(),
            states: Vec::new(),
            envelope: Envelope::default(),
            knots: Vec::new(),
        }
    }

    /// Takes a response, as (node, its part in that node's cell) in order, with its sum of squares.
    /// SSEs are found by subtraction from that sum, so take a straight line out of the response first.
    pub fn load(&mut self, cells: impl Iterator<Item = (usize, CellResponse)>, squares: f64) {
        self.costs.load(cells);
        self.squares = squares;
        self.final_costs.clear();
        self.bounds_ready = 0;
    }

    /// SSEs closer than this cannot be told apart.
    pub fn get_resolution(&self) -> f64 {
        ROUNDING * self.squares
    }

    /// The knots that the last successful search found.
    pub fn get_knots(&self) -> &[usize] {
        &self.knots
    }

    pub fn compute_sse(&self, knots: &[usize]) -> f64 {
        self.squares + self.costs.compute_cost(knots)
    }

    pub fn solve(&self, knots: &[usize], fit: &mut BrokenLine) {
        self.costs.solve(knots, fit);
    }

    /// The minimum SSE with `count` knots.
    pub fn minimise_sse(&mut self, count: usize) -> Result<f64> {
        self.minimise_sse_below(count, NO_LIMIT)?
            .ok_or_else(|| Error::Data("The weights or the spacing of x are too uneven for the knot search: no placement has a finite SSE.".into()))
    }

    /// The minimum SSE with as many knots as `guess`; the better the guess, the sooner it is found.
    pub fn minimise_sse_from(&mut self, guess: &[usize]) -> Result<f64> {
        let guessed = self.compute_sse(guess);
        self.knots.clear();
        self.knots.extend(guess);
        Ok(if guess.is_empty() {
            guessed
        } else {
            self.minimise_sse_below(guess.len(), guessed)?.unwrap_or(guessed)
        })
    }

    /// The minimum SSE with `count` knots, if it is below `limit`.
    pub fn minimise_sse_below(&mut self, count: usize, limit: f64) -> Result<Option<f64>> {
        self.prepare(count);
        let greedy = self.run_pass(Pass::Greedy, limit)?;
        // With two knots or fewer each node is reached in one way, so the greedy pass is exact.
        Ok(if count <= 2 { greedy } else { self.run_pass(Pass::Exact, greedy.unwrap_or(limit))?.or(greedy) })
    }

    /// An SSE that `count` knots can reach: quick to find, and usually the minimum or near it.
    pub fn find_upper_bound(&mut self, count: usize) -> Result<f64> {
        self.prepare(count);
        Ok(self.run_pass(Pass::Greedy, NO_LIMIT)?.unwrap_or(NO_LIMIT))
    }

    /// Whether any placement of `count` knots has an SSE below `limit`.
    pub fn has_cost_below(&mut self, count: usize, limit: f64) -> Result<bool> {
        self.prepare(count);
        self.has_cost_below_in_ranges(limit)
    }

    /// Moves the knots found to the earliest nodes that fit equally well, so rounding breaks no tie.
    pub fn prefer_early_knots(&mut self) {
        let limit = self.compute_sse(&self.knots) + self.get_resolution();
        for index in 0..self.knots.len() {
            loop {
                self.knots[index] -= 1;
                if !(self.costs.grid.allows(&self.knots) && self.compute_sse(&self.knots) <= limit) {
                    self.knots[index] += 1;
                    break;
                }
            }
        }
    }

    /// The first and last node of knot `index` over all placements with an SSE below `limit`,
    /// of which `feasible_knots` is one.
    pub fn find_knot_range(
        &mut self,
        feasible_knots: &[usize],
        index: usize,
        limit: f64,
    ) -> Result<(usize, usize)> {
        self.prepare(feasible_knots.len());
        let (earliest, latest) = self.ranges[index];
        let (mut first, mut last) = (feasible_knots[index], feasible_knots[index]);
        let (mut lower_bound, mut upper_bound) = (earliest, latest);
        while lower_bound < first {
            let middle = lower_bound.midpoint(first - 1);
            self.ranges[index] = (lower_bound, middle);
            if self.has_cost_below_in_ranges(limit)? {
                first = self.knots[index];
            } else {
                lower_bound = middle + 1;
            }
        }
        while last < upper_bound {
            let middle = upper_bound.midpoint(last + 2);
            self.ranges[index] = (middle, upper_bound);
            if self.has_cost_below_in_ranges(limit)? {
                last = self.knots[index];
            } else {
                upper_bound = middle - 1;
            }
        }
        Ok((first, last))
    }

    fn has_cost_below_in_ranges(&mut self, limit: f64) -> Result<bool> {
        Ok(self.run_pass(Pass::Greedy, limit)?.is_some()
            || self.ranges.len() > 2 && self.run_pass(Pass::Exact, limit)?.is_some())
    }

    fn prepare(&mut self, count: usize) {
        self.ranges.clear();
        self.ranges.extend(self.costs.grid.iterate_knot_ranges(count));
        vectorised(
            #[inline(always)]
            || {
                if count > 0 && self.final_costs.is_empty() {
                    self.compute_final_costs();
                }
                if count > 2 && self.bounds_ready < count - 1 {
                    self.compute_lower_bounds(count - 1);
                }
            },
        );
    }

    #[inline(always)]
    fn compute_final_costs(&mut self) {
        let grid = self.costs.grid;
        let forbidden = Parabola { square: Lanes::ZERO, linear: Lanes::ZERO, constant: Lanes::INFINITY };
        self.final_costs.resize(grid.latest[0] / WIDTH + 1, forbidden);
        for node in grid.next[0]..=grid.latest[0] {
            let (cost, block, lane) =
                (self.costs.compute_final_cost(node), &mut self.final_costs[node / WIDTH], node % WIDTH);
            (block.square.0[lane], block.linear.0[lane]) = (cost.square, cost.linear);
            block.constant.0[lane] = cost.constant;
        }
    }

    /// Bounds the cost after each node by lines that need join only at the last knot.
    #[inline(always)]
    fn compute_lower_bounds(&mut self, depth: usize) {
        let grid = self.costs.grid;
        if self.bounds.len() < depth {
            self.bounds.resize(depth, PerNode::filled(grid.get_node_count(), f64::INFINITY));
        }
        for from in (grid.next[0]..=grid.latest[1]).rev() {
            let first_block = grid.next[from] / WIDTH;
            let mut minimum = Lanes::INFINITY;
            for block in first_block..self.final_costs.len() {
                let segments = self.costs.build_segments(from, block);
                self.unjoined.0[block] = segments.compute_minimum();
                minimum = minimum.min(segments.add_end_cost(&self.final_costs[block]).compute_minimum());
            }
            self.bounds[0].set(from, minimum.reduce_min());
            for more in (1..depth).take_while(|&more| from <= grid.latest[more + 1]) {
                let mut minimum = Lanes::INFINITY;
                for block in first_block..=grid.latest[more] / WIDTH {
                    minimum = minimum.min(self.unjoined.0[block] + self.bounds[more - 1].0[block]);
                }
                self.bounds[more].set(from, minimum.reduce_min());
            }
        }
        self.bounds_ready = depth;
    }

    /// The minimum SSE that the pass finds below `limit` with knots in `self.ranges`.
    fn run_pass(&mut self, pass: Pass, limit: f64) -> Result<Option<f64>> {
        let limit = limit - self.squares;
        if self.ranges.is_empty() {
            self.knots.clear();
            return Ok(Some(self.costs.compute_cost(&[]))
                .filter(|&cost| cost < limit)
                .map(|cost| cost + self.squares));
        }
        self.states.clear();
        self.states.push(State { cost: self.costs.get_start_cost(), node: 0, parent: 0 });
        vectorised(
            #[inline(always)]
            || {
                let mut first_parent = 0;
                for index in 0..self.ranges.len() - 1 {
                    let first_child = self.states.len();
                    self.add_knot(pass == Pass::Exact && index > 0, index, first_parent, limit)?;
                    if self.states.len() == first_child {
                        return Ok(None);
                    }
                    first_parent = first_child;
                }
                Ok(self.add_last_knot(first_parent, limit).map(|cost| cost + self.squares))
            },
        )
    }

    /// Extends the states from `first_parent` on to each node open to knot `index`.
    #[inline(always)]
    fn add_knot(&mut self, exact: bool, index: usize, first_parent: usize, limit: f64) -> Result<()> {
        let Self { costs, states, envelope, .. } = self;
        let (count, parents) = (self.ranges.len(), first_parent..states.len());
        let earliest = self.ranges[index].0.max(costs.grid.next[states[first_parent].node as usize]);
        let latest = self.ranges[index].1;
        for block in earliest / WIDTH..=latest / WIDTH {
            self.control.check()?;
            let cap = match count {
                2 => Lanes::splat(NO_LIMIT),
                _ => Lanes::splat(limit) - self.bounds[count - index - 2].0[block],
            };
            let cap = mask_node_range(earliest, latest, block, cap, -Lanes::INFINITY);
            let mut lowest = LowestParabola::below(cap);
            for parent in parents.clone() {
                let State { cost, node, .. } = &states[parent];
                if costs.grid.next[*node as usize] / WIDTH > block {
                    break;
                }
                let segments = costs.build_segments(*node as usize, block).add_start_cost(cost);
                if segments.has_cost_below(cap) {
                    let (parabola, minimum) = (segments.profile_out_start(), segments.compute_minimum());
                    lowest.update(&parabola, minimum, parent as f64);
                    if exact {
                        envelope.add(parabola, minimum, cap, parent as f64);
                    }
                }
            }
            envelope.prune(lowest);
            envelope.for_each_retained(|lane, parent, cost| {
                states.push(State { cost, node: (block * WIDTH + lane) as u32, parent: parent as u32 });
            });
        }
        Ok(())
    }

    /// Finds the best last knot, and traces the others back from it.
    #[inline(always)]
    fn add_last_knot(&mut self, first_parent: usize, limit: f64) -> Option<f64> {
        let (earliest, latest) = self.ranges[self.ranges.len() - 1];
        let (mut minimum, mut best_transition) = (limit, None);
        for (parent, State { cost, node, .. }) in self.states.iter().enumerate().skip(first_parent) {
            for block in earliest.max(self.costs.grid.next[*node as usize]) / WIDTH..=latest / WIDTH {
                let segments = self
                    .costs
                    .build_segments(*node as usize, block)
                    .add_start_cost(cost)
                    .add_end_cost(&self.final_costs[block]);
                if segments.has_cost_below(Lanes::splat(minimum)) {
                    let totals =
                        mask_node_range(earliest, latest, block, segments.compute_minimum(), Lanes::INFINITY);
                    for (lane, &total) in totals.0.iter().enumerate() {
                        if total < minimum {
                            (minimum, best_transition) = (total, Some((parent, block * WIDTH + lane)));
                        }
                    }
                }
            }
        }
        let (mut parent, last_knot) = best_transition?;
        self.knots.clear();
        self.knots.push(last_knot);
        while parent > 0 {
            self.knots.push(self.states[parent].node as usize);
            parent = self.states[parent].parent as usize;
        }
        self.knots.reverse();
        Some(minimum)
    }
}

/// `inside` for the block's nodes from `earliest` to `latest`, and `outside` for the others.
#[inline(always)]
fn mask_node_range(earliest: usize, latest: usize, block: usize, inside: Lanes, outside: Lanes) -> Lanes {
    let nodes = Lanes::from_block_index(block);
    (nodes.less_than(Lanes::splat(earliest as f64)) | Lanes::splat(latest as f64).less_than(nodes))
        .select(outside, inside)
}
