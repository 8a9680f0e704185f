//! Segment costs for one response. Each omits the rows' own squares, which no knot changes.

use super::grid::Grid;
use super::per_node::PerNode;
use epiknot_numerics::simd::{Lanes, WIDTH};

/// `square v² - 2 linear v + constant`: a minimum cost, given the fitted value v at a node.
#[derive(Clone, Copy, Default)]
pub struct Parabola<T> {
    pub square: T,
    pub linear: T,
    pub constant: T,
}

impl Parabola<Lanes> {
    #[inline(always)]
    pub fn extract_lane(&self, lane: usize) -> Parabola<f64> {
        Parabola { square: self.square.0[lane], linear: self.linear.0[lane], constant: self.constant.0[lane] }
    }
}

/// `uu u² + 2 uv u v + vv v² - 2 uy u - 2 vy v + constant`, for the segments to a block of nodes.
#[derive(Clone, Copy)]
pub struct Segments {
    uu: Lanes,
    uv: Lanes,
    vv: Lanes,
    uy: Lanes,
    vy: Lanes,
    constant: Lanes,
}

impl Segments {
    /// Adds the cost of what comes before the start.
    #[inline(always)]
    pub fn add_start_cost(self, before: &Parabola<f64>) -> Self {
        Self {
            uu: self.uu + Lanes::splat(before.square),
            uy: self.uy + Lanes::splat(before.linear),
            constant: self.constant + Lanes::splat(before.constant),
            ..self
        }
    }

    /// Adds the cost of what comes after the end.
    #[inline(always)]
    pub fn add_end_cost(self, after: &Parabola<Lanes>) -> Self {
        Self {
            vv: self.vv + after.square,
            vy: self.vy + after.linear,
            constant: self.constant + after.constant,
            ..self
        }
    }

    /// What the best u and v take off the constant, as a numerator and a denominator.
    #[inline(always)]
    fn compute_gain(&self) -> (Lanes, Lanes) {
        let Self { uu, uv, vv, uy, vy, .. } = *self;
        // A segment with too few rows to fix u has a determinant of zero, and a `cross` of zero.
        let determinant = (uu * vv - uv * uv).max(Lanes::splat(1e-18) * vv * vv);
        let cross = vv * uy - uv * vy;
        (vy * vy * determinant + cross * cross, vv * determinant)
    }

    #[inline(always)]
    pub fn compute_minimum(&self) -> Lanes {
        let (numerator, denominator) = self.compute_gain();
        self.constant - numerator / denominator
    }

    /// Whether `compute_minimum` is below `cap` in any lane, found without dividing.
    #[inline(always)]
    pub fn has_cost_below(&self, cap: Lanes) -> bool {
        let (numerator, denominator) = self.compute_gain();
        ((self.constant - cap) * denominator).less_than(numerator).any()
    }

    /// The minimum cost over u, as a function of v.
    #[inline(always)]
    pub fn profile_out_start(&self) -> Parabola<Lanes> {
        let per_uu = Lanes::splat(1.0) / self.uu;
        let (uv, uy) = (self.uv * per_uu, self.uy * per_uu);
        Parabola {
            square: self.vv - self.uv * uv,
            linear: self.vy - self.uv * uy,
            constant: self.constant - self.uy * uy,
        }
    }

    /// One lane's minimum cost over v, as a function of u.
    #[inline(always)]
    fn profile_out_end(&self, lane: usize) -> Parabola<f64> {
        let [uu, uv, vv, uy, vy, constant] = [
            self.uu.0[lane],
            self.uv.0[lane],
            self.vv.0[lane],
            self.uy.0[lane],
            self.vy.0[lane],
            self.constant.0[lane],
        ];
        let per_vv = 1.0 / vv;
        Parabola {
            square: uu - uv * uv * per_vv,
            linear: uy - uv * vy * per_vv,
            constant: constant - vy * vy * per_vv,
        }
    }
}

/// The response's products with the whitened columns over one cell, with x measured from zero.
#[derive(Clone, Copy, Default)]
pub struct CellResponse {
    pub one: f64,
    pub x: f64,
    pub step: f64,
}

/// A continuous broken line, with a jump if the grid has one.
#[derive(Clone, Default)]
pub struct BrokenLine {
    /// Each segment's first fitted value, leaving out the jump, and its slope.
    pub lines: Vec<[f64; 2]>,
    pub jump: f64,
}

pub struct Costs<'a> {
    pub grid: &'a Grid,
    /// Running sums of the response, up to and including each node's cell.
    one: PerNode,
    x: PerNode,
    step: PerNode,
}

impl<'a> Costs<'a> {
    pub fn new(grid: &'a Grid) -> Self {
        let empty = PerNode::filled(grid.get_node_count(), 0.0);
        Self { grid, one: empty.clone(), x: empty.clone(), step: empty }
    }

    pub fn load(&mut self, cells: impl Iterator<Item = (usize, CellResponse)>) {
        let (mut sum, mut filled) = (CellResponse::default(), 0);
        let mut fill_to = |end: usize, sum: &CellResponse| {
            for node in filled..end {
                self.one.set(node, sum.one);
                self.x.set(node, sum.x);
                self.step.set(node, sum.step);
            }
            filled = end;
        };
        for (node, cell) in cells {
            fill_to(node, &sum);
            sum = CellResponse { one: sum.one + cell.one, x: sum.x + cell.x, step: sum.step + cell.step };
        }
        fill_to(self.grid.get_node_count(), &sum);
    }

    /// The cost of the rows at the very start of the range.
    #[inline(always)]
    pub fn get_start_cost(&self) -> Parabola<f64> {
        Parabola { square: self.grid.start_weight, linear: self.one.get(0), constant: 0.0 }
    }

    #[inline(always)]
    fn build_segments_without_jump(&self, from: usize, block: usize) -> Segments {
        let shape = self.grid.get_shape(from, block);
        let one = self.one.0[block] - Lanes::splat(self.one.get(from));
        let x = self.x.0[block] - Lanes::splat(self.x.get(from));
        let vy = (x - Lanes::splat(self.grid.get_position(from)) * one) * shape.per_length;
        Segments { uu: shape.uu, uv: shape.uv, vv: shape.vv, uy: one - vy, vy, constant: shape.barrier }
    }

    #[inline(always)]
    pub fn build_segments(&self, from: usize, block: usize) -> Segments {
        let mut segments = self.build_segments_without_jump(from, block);
        if let Some(jump) = self.grid.get_jump_shape(from, block) {
            let with_response = self.step.0[block] - segments.vy;
            segments.uy -= jump.on_u * with_response;
            segments.vy -= jump.on_v * with_response;
            segments.constant -= jump.per_square * with_response * with_response;
        }
        segments
    }

    /// The cost of one last segment from `from`, as a function of the fitted value there.
    #[inline(always)]
    pub fn compute_final_cost(&self, from: usize) -> Parabola<f64> {
        let end = self.grid.get_node_count() - 1;
        self.build_segments(from, end / WIDTH).profile_out_end(end % WIDTH)
    }

    /// The minimum cost with these knots.
    #[inline(always)]
    pub fn compute_cost(&self, knots: &[usize]) -> f64 {
        let (mut from, mut cost) = (0, self.get_start_cost());
        for &to in knots.iter().chain(&[self.grid.get_node_count() - 1]) {
            cost = self
                .build_segments(from, to / WIDTH)
                .add_start_cost(&cost)
                .profile_out_start()
                .extract_lane(to % WIDTH);
            from = to;
        }
        cost.constant - cost.linear * cost.linear / cost.square
    }

    /// The best broken line with these knots.
    #[inline(always)]
    pub fn solve(&self, knots: &[usize], fit: &mut BrokenLine) {
        let node = |index: usize| match index {
            0 => 0,
            _ => knots.get(index - 1).copied().unwrap_or(self.grid.get_node_count() - 1),
        };
        // On the way out each entry says that the best u is `entry[0] - entry[1] * v`.
        fit.lines.clear();
        let mut cost = self.get_start_cost();
        for index in 0..=knots.len() {
            let (to, lane) = (node(index + 1), node(index + 1) % WIDTH);
            let segments = self.build_segments(node(index), to / WIDTH).add_start_cost(&cost);
            let uu = segments.uu.0[lane];
            fit.lines.push([segments.uy.0[lane] / uu, segments.uv.0[lane] / uu]);
            cost = segments.profile_out_start().extract_lane(lane);
        }
        let mut v = cost.linear / cost.square;
        fit.jump = 0.0;
        for index in (0..=knots.len()).rev() {
            let (from, to) = (node(index), node(index + 1));
            let (block, lane) = (to / WIDTH, to % WIDTH);
            let u = fit.lines[index][0] - fit.lines[index][1] * v;
            if let Some(jump) = self.grid.get_jump_shape(from, block).filter(|_| self.grid.jump_cell <= to) {
                let with_response =
                    self.step.get(to) - self.build_segments_without_jump(from, block).vy.0[lane];
                fit.jump =
                    jump.per_square.0[lane] * with_response - jump.on_u.0[lane] * u - jump.on_v.0[lane] * v;
                fit.lines[index + 1..].iter_mut().for_each(|line| line[0] -= fit.jump);
                v -= fit.jump;
            }
            fit.lines[index] = [u, (v - u) * self.grid.get_shape(from, block).per_length.0[lane]];
            v = u;
        }
    }
}
