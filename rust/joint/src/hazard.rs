//! The log hazard at each person's time nodes, as a sparse linear map.
//!
//! At a node the log hazard is `level + loading . b`. The level and each loading are sums of data
//! columns times slots, where a slot is a parameter or the product of two (an association and a marker
//! coefficient). Eight people share a [`HazardBlock`], which stores a column once if it does not change over
//! their nodes and not at all where it is zero. So causes, strata and lags need no code here.

use std::ops::Range;

use super::batched::{
    Matrix, Vector, ZERO, add_outer, add_scaled, multiply_transposed_vector, multiply_vector,
};
use epiknot_numerics::simd::{Lanes, WIDTH, vectorised};

/// The stages of a block, in order. Predictions add their own after these.
pub const BEFORE_ENTRY: usize = 0;
pub const AT_RISK: usize = 1;
pub const EVENT: usize = 2;

/// The log weight of a node that only pads a SIMD lane.
const PADDING_LOG_WEIGHT: f64 = -1e300;

pub struct HazardColumn<'a> {
    /// 0 for the level, or 1 + the index of a random effect.
    pub target: usize,
    pub slot: usize,
    pub values: &'a [f64],
}

/// The nodes of one cause in one stage.
pub struct HazardPart<'a> {
    pub stage: usize,
    /// Person `i` has the nodes `starts[i]..starts[i + 1]`.
    pub starts: &'a [i64],
    /// Absent where the nodes are not integrated over.
    pub log_weights: Option<&'a [f64]>,
    pub columns: Vec<HazardColumn<'a>>,
}

/// The indices of two parameters to multiply; `None` stands for 1.
pub type Slot = (Option<usize>, Option<usize>);

pub fn compute_slot_values(slots: &[Slot], parameters: &[f64]) -> Vec<f64> {
    let value = |index: Option<usize>| index.map_or(1.0, |index| parameters[index]);
    slots.iter().map(|&(first, second)| value(first) * value(second)).collect()
}

/// Adds the gradient in the slots to the gradient in the parameters.
pub fn add_slot_gradient(slots: &[Slot], parameters: &[f64], slot_gradient: &[f64], gradient: &mut [f64]) {
    for (&(first, second), derivative) in slots.iter().zip(slot_gradient) {
        for (parameter, other) in [(first, second), (second, first)] {
            if let Some(parameter) = parameter {
                gradient[parameter] += derivative * other.map_or(1.0, |index| parameters[index]);
            }
        }
    }
}

#[derive(Default)]
pub struct HazardBlock {
    effect_count: usize,
    /// The stage and nodes of each part. After all the nodes comes one shared row for each part.
    parts: Vec<(usize, Range<usize>)>,
    log_weights: Vec<Lanes>,
    /// The cell of [`LinearPredictors`] and the slot of each value.
    entries: Vec<(u32, u32)>,
    values: Vec<Lanes>,
}

/// A level for each row, then the loadings of each row; or the gradient in those.
#[derive(Default)]
pub struct LinearPredictors {
    cells: Vec<Lanes>,
    count: usize,
}

impl LinearPredictors {
    #[inline(always)]
    pub fn clear(&mut self, block: &HazardBlock) {
        self.count = block.get_row_count();
        self.cells.clear();
        self.cells.resize(self.count * (1 + block.effect_count), ZERO);
    }

    #[inline(always)]
    pub fn get_nodes<const Q: usize>(&self, nodes: Range<usize>) -> (&[Lanes], &[Vector<Q>]) {
        let (levels, loadings) = self.cells.split_at(self.count);
        (&levels[nodes.clone()], &loadings.as_chunks().0[nodes])
    }

    #[inline(always)]
    pub fn get_nodes_mut<const Q: usize>(&mut self, nodes: Range<usize>) -> (&mut [Lanes], &mut [Vector<Q>]) {
        let (levels, loadings) = self.cells.split_at_mut(self.count);
        (&mut levels[nodes.clone()], &mut loadings.as_chunks_mut().0[nodes])
    }
}

impl HazardBlock {
    /// Packs at most eight `people`. The parts come in the order of their stages.
    pub fn new(parts: &[HazardPart], people: Range<usize>, effect_count: usize) -> Self {
        let mut block = Self { effect_count, ..Self::default() };
        let nodes_of = |part: &HazardPart| -> [Range<usize>; WIDTH] {
            std::array::from_fn(|lane| match people.start + lane {
                person if person < people.end => {
                    part.starts[person] as usize..part.starts[person + 1] as usize
                }
                _ => 0..0,
            })
        };
        let gather = |values: &[f64], nodes: &[Range<usize>; WIDTH], node: usize, padding: f64| {
            Lanes(std::array::from_fn(|lane| {
                values[nodes[lane].clone()].get(node).copied().unwrap_or(padding)
            }))
        };
        for part in parts {
            let nodes = nodes_of(part);
            let first = block.log_weights.len();
            for node in 0..nodes.iter().map(Range::len).max().unwrap_or(0) {
                block
                    .log_weights
                    .push(part.log_weights.map_or(ZERO, |all| gather(all, &nodes, node, PADDING_LOG_WEIGHT)));
            }
            block.parts.push((part.stage, first..block.log_weights.len()));
        }
        let rows = block.get_row_count();
        for (index, part) in parts.iter().enumerate() {
            let (nodes, part_rows) = (nodes_of(part), block.parts[index].1.clone());
            let shared = block.log_weights.len() + index;
            for column in &part.columns {
                let constant =
                    nodes.iter().all(|lane| column.values[lane.clone()].array_windows().all(|[a, b]| a == b));
                for (node, row) in if constant { shared..shared + 1 } else { part_rows.clone() }.enumerate() {
                    let values = gather(column.values, &nodes, node, 0.0);
                    if values != ZERO {
                        let cell = column
                            .target
                            .checked_sub(1)
                            .map_or(row, |effect| rows + row * effect_count + effect);
                        block.entries.push((cell as u32, column.slot as u32));
                        block.values.push(values);
                    }
                }
            }
        }
        block.entries.shrink_to_fit();
        block.values.shrink_to_fit();
        block
    }

    /// The block of people who have no hazard.
    pub fn empty(effect_count: usize) -> Self {
        Self { effect_count, ..Self::default() }
    }

    #[inline(always)]
    fn get_row_count(&self) -> usize {
        self.log_weights.len() + self.parts.len()
    }

    /// The nodes of the stages from `first` to `last`.
    #[inline(always)]
    pub fn get_node_range(&self, first: usize, last: usize) -> Range<usize> {
        let start_of = |stage| self.parts.iter().find(|part| part.0 >= stage).map(|part| part.1.start);
        let end = self.log_weights.len();
        start_of(first).unwrap_or(end)..start_of(last + 1).unwrap_or(end)
    }

    /// Fills `effect_rows` with levels and loadings on `b`, and `standardised_rows` with the nodes' loadings on `u`.
    #[inline(always)]
    pub fn evaluate<const Q: usize>(
        &self,
        slots: &[f64],
        factor: &Matrix<Q>,
        effect_rows: &mut LinearPredictors,
        standardised_rows: &mut LinearPredictors,
    ) {
        effect_rows.clear(self);
        standardised_rows.clear(self);
        self.multiply(slots, &mut effect_rows.cells);
        let (levels, loadings) = effect_rows.get_nodes_mut::<Q>(0..self.get_row_count());
        let (levels_u, loadings_u) = standardised_rows.get_nodes_mut::<Q>(0..self.get_row_count());
        for (shared, (_, nodes)) in (self.log_weights.len()..).zip(&self.parts) {
            let (level, loading) = (levels[shared], loadings[shared]);
            for node in nodes.clone() {
                levels_u[node] = levels[node] + level + self.log_weights[node];
                add_scaled(&mut loadings[node], Lanes::splat(1.0), &loading);
                loadings_u[node] = multiply_transposed_vector(factor, &loadings[node]);
            }
        }
    }

    /// Back-propagates `node_gradients`, the gradient in `standardised_rows`, to the slots and the factor.
    /// It overwrites `node_gradients`.
    #[inline(always)]
    pub fn add_gradient<const Q: usize>(
        &self,
        factor: &Matrix<Q>,
        effect_rows: &LinearPredictors,
        node_gradients: &mut LinearPredictors,
        slot_gradient: &mut [Lanes],
        factor_gradient: &mut Matrix<Q>,
    ) {
        let loadings = effect_rows.get_nodes::<Q>(0..self.get_row_count()).1;
        let (level_gradient, loading_gradient) = node_gradients.get_nodes_mut::<Q>(0..self.get_row_count());
        for (shared, (_, nodes)) in (self.log_weights.len()..).zip(&self.parts) {
            let (mut level, mut loading) = (ZERO, [ZERO; Q]);
            for node in nodes.clone() {
                add_outer(factor_gradient, &loadings[node], &loading_gradient[node]);
                loading_gradient[node] = multiply_vector(factor, &loading_gradient[node]);
                level += level_gradient[node];
                add_scaled(&mut loading, Lanes::splat(1.0), &loading_gradient[node]);
            }
            (level_gradient[shared], loading_gradient[shared]) = (level, loading);
        }
        self.multiply_transposed(&node_gradients.cells, slot_gradient);
    }

    #[inline(never)]
    fn multiply(&self, slots: &[f64], cells: &mut [Lanes]) {
        vectorised(
            #[inline(always)]
            || {
                for (&(cell, slot), values) in self.entries.iter().zip(&self.values) {
                    let cell = &mut cells[cell as usize];
                    *cell = values.mul_add(Lanes::splat(slots[slot as usize]), *cell);
                }
            },
        );
    }

    #[inline(never)]
    fn multiply_transposed(&self, cells: &[Lanes], slot_gradient: &mut [Lanes]) {
        vectorised(
            #[inline(always)]
            || {
                for (&(cell, slot), values) in self.entries.iter().zip(&self.values) {
                    let sum = &mut slot_gradient[slot as usize];
                    *sum = values.mul_add(cells[cell as usize], *sum);
                }
            },
        );
    }
}

/// Packs `person_count` people into blocks.
pub fn pack_blocks(parts: &[HazardPart], person_count: usize, effect_count: usize) -> Vec<HazardBlock> {
    (0..person_count)
        .step_by(WIDTH)
        .map(|first| HazardBlock::new(parts, first..person_count.min(first + WIDTH), effect_count))
        .collect()
}
