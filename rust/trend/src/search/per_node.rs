//! A quantity at every node of the grid.

use epiknot_numerics::simd::{Lanes, WIDTH};

/// One number per node, stored in blocks.
#[derive(Clone, Default)]
pub struct PerNode(pub Vec<Lanes>);

impl PerNode {
    pub fn filled(nodes: usize, value: f64) -> Self {
        Self(vec![Lanes::splat(value); nodes.div_ceil(WIDTH)])
    }

    #[inline(always)]
    pub fn get(&self, node: usize) -> f64 {
        self.0[node / WIDTH].0[node % WIDTH]
    }

    #[inline(always)]
    pub fn set(&mut self, node: usize, value: f64) {
        self.0[node / WIDTH].0[node % WIDTH] = value;
    }
}
