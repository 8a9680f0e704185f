//! The part of the search that is independent of the response: where knots may lie, and each segment's cost.
//!
//! Nodes are the two ends of the range and the locations open to knots. The rows after one node, up
//! to and including the next, form the later node's cell. A row is whitened: the line
//! `a + b (x - origin)` predicts `a * one + b * x` for it, and its error has unit variance.

use super::per_node::PerNode;
use epiknot_numerics::simd::{Lanes, WIDTH};

/// Sums of products of the whitened columns over some rows.
#[derive(Clone, Copy, Default)]
pub struct Cell {
    pub one_one: f64,
    pub one_x: f64,
    pub x_x: f64,
    pub step_one: f64,
    pub step_x: f64,
    pub step_step: f64,
}

impl Cell {
    /// Adds a row; `x` is measured from the node before the cell, and `step` is the jump's column.
    pub fn add_row(&mut self, one: f64, x: f64, step: f64) {
        self.one_one += one * one;
        self.one_x += one * x;
        self.x_x += x * x;
        self.step_one += step * one;
        self.step_x += step * x;
        self.step_step += step * step;
    }

    /// Adds a cell whose origin lies `shift` after this one's.
    #[inline(always)]
    fn add_cell(&mut self, other: &Self, shift: f64) {
        let one_x = other.one_x + shift * other.one_one;
        self.one_one += other.one_one;
        self.one_x += one_x;
        self.x_x += other.x_x + shift * (other.one_x + one_x);
        self.step_one += other.step_one;
        self.step_x += other.step_x + shift * other.step_one;
        self.step_step += other.step_step;
    }
}

/// The terms `uu u² + 2 uv u v + vv v²` of the segments from one node to a block of nodes, where
/// u and v are the fitted values at the two ends.
#[derive(Clone, Copy)]
pub struct Shape {
    pub uu: Lanes,
    pub uv: Lanes,
    pub vv: Lanes,
    pub per_length: Lanes,
    /// Zero, or infinity where the spacing rules forbid the segment.
    pub barrier: Lanes,
}

/// The jump's regression on u and v, in segments that hold the jump.
#[derive(Clone, Copy, Default)]
pub struct JumpShape {
    pub on_u: Lanes,
    pub on_v: Lanes,
    pub per_square: Lanes,
}

pub struct Grid {
    pub(super) position: PerNode,
    /// The earliest knot that may follow each node.
    pub(super) next: Vec<usize>,
    /// The latest node for a knot that has 0, 1, ... more knots after it.
    pub(super) latest: Vec<usize>,
    pub(super) start_weight: f64,
    /// The first cell after the jump, or 0 without one.
    pub(super) jump_cell: usize,
    /// Where each node's blocks start in the tables, and the first block's number.
    rows: Vec<(usize, usize)>,
    shapes: Vec<Shape>,
    jumps: Vec<JumpShape>,
}

impl Grid {
    /// `next[a]` is the earliest knot after node `a`, and `last_knot` the latest of all.
    pub fn new(positions: &[f64], cells: &[Cell], next: Vec<usize>, last_knot: usize) -> Self {
        let nodes = positions.len();
        let mut position = PerNode::filled(nodes, 0.0);
        positions.iter().enumerate().for_each(|(node, &at)| position.set(node, at));
        let mut latest = Vec::new();
        let mut limit = Some(last_knot);
        while let Some(node) = limit.filter(|&node| node >= next[0]) {
            latest.push(node);
            limit = (1..node).rev().find(|&earlier| next[earlier] <= node);
        }
        let mut grid = Self {
            position,
            next,
            latest,
            start_weight: cells[0].one_one,
            jump_cell: cells.iter().position(|cell| cell.step_step > 0.0).unwrap_or(0),
            rows: Vec::with_capacity(nodes),
            shapes: Vec::with_capacity(nodes * (nodes.div_ceil(WIDTH) + 1) / 2),
            jumps: Vec::new(),
        };
        (0..nodes - 1).for_each(|from| grid.add_segments_from(from, positions, cells));
        grid
    }

    fn add_segments_from(&mut self, from: usize, positions: &[f64], cells: &[Cell]) {
        let end = positions.len() - 1;
        let first = self.next[from].min(end);
        self.rows.push((self.shapes.len(), first / WIDTH));
        let (one, zero) = (Lanes::splat(1.0), Lanes::ZERO);
        let forbidden = Shape { uu: one, uv: zero, vv: one, per_length: zero, barrier: Lanes::INFINITY };
        self.shapes.resize(self.shapes.len() + end / WIDTH + 1 - first / WIDTH, forbidden);
        if from < self.jump_cell {
            self.jumps.resize(self.shapes.len(), JumpShape::default());
        }
        let mut sums = Cell::default();
        for to in from + 1..=end {
            sums.add_cell(&cells[to], positions[to - 1] - positions[from]);
            if to < first {
                continue;
            }
            let per_length = 1.0 / (positions[to] - positions[from]);
            let (one_v, mut vv) = (sums.one_x * per_length, sums.x_x * per_length * per_length);
            let mut uv = one_v - vv;
            let mut uu = sums.one_one - one_v - uv;
            let (index, lane) = (self.get_table_index(from, to / WIDTH), to % WIDTH);
            if from < self.jump_cell && self.jump_cell <= to {
                // v is the level after the jump, so the jump's column is the step minus v's column.
                let step_v = sums.step_x * per_length;
                let (with_u, with_v) = (sums.step_one - step_v - uv, step_v - vv);
                let square = sums.step_step - step_v - with_v;
                uu -= with_u * with_u / square;
                uv -= with_u * with_v / square;
                vv -= with_v * with_v / square;
                let jump = &mut self.jumps[index];
                (jump.on_u.0[lane], jump.on_v.0[lane]) = (with_u / square, with_v / square);
                jump.per_square.0[lane] = 1.0 / square;
            }
            let shape = &mut self.shapes[index];
            shape.uu.0[lane] = uu;
            (shape.uv.0[lane], shape.vv.0[lane]) = (uv, vv);
            (shape.per_length.0[lane], shape.barrier.0[lane]) = (per_length, 0.0);
        }
    }

    pub fn get_node_count(&self) -> usize {
        self.next.len()
    }

    pub fn get_position(&self, node: usize) -> f64 {
        self.position.get(node)
    }

    /// The maximum number of knots that the spacing rules leave room for.
    pub fn get_max_knots(&self) -> usize {
        self.latest.len()
    }

    /// The first and last node open to each of `count` knots.
    pub fn iterate_knot_ranges(&self, count: usize) -> impl Iterator<Item = (usize, usize)> {
        (0..count).rev().scan(0, |earliest, later| {
            *earliest = self.next[*earliest];
            Some((*earliest, self.latest[later]))
        })
    }

    /// Whether the spacing rules allow these knots.
    pub fn allows(&self, knots: &[usize]) -> bool {
        let before = std::iter::once(&0).chain(knots);
        before.zip(knots).all(|(&from, &to)| self.next[from] <= to && to <= self.latest[0])
    }

    #[inline(always)]
    fn get_table_index(&self, from: usize, block: usize) -> usize {
        let (start, first_block) = self.rows[from];
        start + block - first_block
    }

    #[inline(always)]
    pub(super) fn get_shape(&self, from: usize, block: usize) -> &Shape {
        &self.shapes[self.get_table_index(from, block)]
    }

    #[inline(always)]
    pub(super) fn get_jump_shape(&self, from: usize, block: usize) -> Option<&JumpShape> {
        (from < self.jump_cell).then(|| &self.jumps[self.get_table_index(from, block)])
    }
}
