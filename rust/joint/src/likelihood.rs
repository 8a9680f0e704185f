//! The marginal likelihood and its gradient.
//!
//! The parameters are the marker's coefficients, the hazards' coefficients, log sigma, and the rows of
//! the lower triangular factor of the random effects' covariance.

use std::sync::Arc;

use ndarray::Array3;
use rayon::prelude::*;

use super::batched::{Normal, ONE, Vector, ZERO, add_scaled, multiply_vector};
use super::hazard::{
    AT_RISK, BEFORE_ENTRY, EVENT, HazardBlock, LinearPredictors, Slot, add_slot_gradient, compute_slot_values,
};
use super::integral::{QuadratureRule, Scratch};
use super::marker::{ConditionalNormal, Marker, MarkerParameters, iterate_lower_triangle};
use epiknot_numerics::simd::{Lanes, WIDTH, vectorised};
use epiknot_numerics::{Control, Result};

/// Sums are taken over this many blocks at a time, whatever the number of threads.
const BLOCKS_PER_TASK: usize = 128;
/// Under left truncation, if the log probability of surviving to entry is below this, the likelihood is a
/// ratio of two integrals too small to compute accurately, and is set to zero.
const MIN_LOG_ENTRY_PROBABILITY: f64 = -100.0;

pub struct Model {
    pub person_count: usize,
    pub marker: Marker,
    /// Shared, since completed data sets differ only in their markers.
    pub blocks: Arc<Vec<HazardBlock>>,
    pub slots: Vec<Slot>,
    pub rule: QuadratureRule,
    pub tasks: Vec<Task>,
}

/// Blocks whose terms are summed together, and how many times that sum counts.
pub struct Task {
    weight: f64,
    blocks: Vec<usize>,
}

impl Task {
    /// Groups blocks of equal weight; `weights` should have few distinct values. Blocks of weight 0 are omitted.
    pub fn split_by_weight(weights: &[f64]) -> Vec<Self> {
        let mut retained: Vec<usize> = (0..weights.len()).filter(|&block| weights[block] > 0.0).collect();
        retained.sort_by(|&a, &b| weights[a].total_cmp(&weights[b]));
        retained
            .chunk_by(|&a, &b| weights[a] == weights[b])
            .flat_map(|equally_weighted| equally_weighted.chunks(BLOCKS_PER_TASK))
            .map(|blocks| Self { weight: weights[blocks[0]], blocks: blocks.to_vec() })
            .collect()
    }
}

/// What a pass over the blocks computes besides the log-likelihood.
enum Output<'a> {
    ValueOnly,
    Gradient,
    People(&'a mut [f64]),
}

struct Sums {
    value: f64,
    slot_gradient: Vec<f64>,
    parameter_gradient: Vec<f64>,
}

#[derive(Default)]
pub(super) struct Workspace {
    pub effect_rows: LinearPredictors,
    pub standardised_rows: LinearPredictors,
    node_gradients: LinearPredictors,
    scratch: Scratch,
}

impl Model {
    /// The log-likelihood. Its gradient is written to `gradient`, where it is complete only if `with_gradient`.
    /// It is NaN once `control` has been stopped.
    pub fn log_likelihood(
        &self,
        parameters: &[f64],
        gradient: &mut [f64],
        with_gradient: bool,
        threaded: bool,
        control: &Control,
    ) -> f64 {
        let slots = compute_slot_values(&self.slots, parameters);
        let sum = |task: &Task| {
            let requested = if with_gradient { Output::Gradient } else { Output::ValueOnly };
            control.check()?;
            Ok(with_effects!(
                self.marker.effect_count,
                self.sum_blocks(&task.blocks, parameters, &slots, requested)
            ))
        };
        let sums: Result<Vec<Sums>> = if threaded && self.tasks.len() > 1 {
            self.tasks.par_iter().map(sum).collect()
        } else {
            self.tasks.iter().map(sum).collect()
        };
        gradient.fill(0.0);
        let Ok(sums) = sums else { return f64::NAN };
        let mut value = self.marker.compute_fixed_term(parameters, gradient);
        for (mut part, Task { weight, .. }) in sums.into_iter().zip(&self.tasks) {
            value += weight * part.value;
            gradient
                .iter_mut()
                .zip(&part.parameter_gradient)
                .for_each(|(sum, derivative)| *sum += weight * derivative);
            part.slot_gradient.iter_mut().for_each(|derivative| *derivative *= weight);
            add_slot_gradient(&self.slots, parameters, &part.slot_gradient, gradient);
        }
        value
    }

    /// For each of the `draws` of the parameters and each person: the log-likelihood minus the visits' log
    /// density with no random effects, the expected number of events, and the mean random effects.
    pub fn evaluate_people(&self, draws: &[&[f64]], control: &Control) -> Result<Array3<f64>> {
        let size = self.person_count * (2 + self.marker.effect_count);
        let mut out = vec![0.0; draws.len() * size];
        let blocks: Vec<usize> = (0..self.blocks.len()).collect();
        out.par_chunks_mut(size).zip(draws).try_for_each(|(out, parameters)| {
            let slots = compute_slot_values(&self.slots, parameters);
            blocks.chunks(BLOCKS_PER_TASK).try_for_each(|blocks| {
                let output = Output::People(&mut *out);
                with_effects!(self.marker.effect_count, self.sum_blocks(blocks, parameters, &slots, output));
                control.check()
            })
        })?;
        let shape = (draws.len(), self.person_count, 2 + self.marker.effect_count);
        Ok(Array3::from_shape_vec(shape, out).expect("the buffer has this shape"))
    }

    /// Evaluates the block's nodes into `workspace`, and conditions on its visits and its events.
    #[inline(always)]
    pub(super) fn condition_on_data<const Q: usize>(
        &self,
        block_index: usize,
        point: &MarkerParameters<Q>,
        slots: &[f64],
        workspace: &mut Workspace,
    ) -> ConditionalNormal<Q> {
        let block = &self.blocks[block_index];
        block.evaluate(slots, &point.factor, &mut workspace.effect_rows, &mut workspace.standardised_rows);
        let (levels, loadings) =
            workspace.standardised_rows.get_nodes::<Q>(block.get_node_range(EVENT, EVENT));
        let (mut level, mut tilt) = (ZERO, [ZERO; Q]);
        for (event_level, loading) in levels.iter().zip(loadings) {
            level += *event_level;
            add_scaled(&mut tilt, ONE, loading);
        }
        let mut conditional = self.marker.condition_on_visits(block_index, point, &tilt);
        conditional.log_scale += level;
        conditional
    }

    fn sum_blocks<const Q: usize>(
        &self,
        blocks: &[usize],
        parameters: &[f64],
        slots: &[f64],
        mut requested: Output,
    ) -> Sums {
        let point = self.marker.unpack_parameters::<Q>(parameters);
        let needs_derivatives = !matches!(requested, Output::ValueOnly);
        let (mut workspace, mut min_log_entry_probability) = (Workspace::default(), ZERO);
        let (mut slot_gradient, mut coefficient_gradient) =
            (vec![ZERO; slots.len()], vec![ZERO; self.marker.get_column_count()]);
        let (mut value, mut sigma_gradient, mut factor_gradient) = (ZERO, ZERO, [[ZERO; Q]; Q]);
        vectorised(
            #[inline(always)]
            || {
                for &block_index in blocks {
                    let block = &self.blocks[block_index];
                    let conditional = self.condition_on_data(block_index, &point, slots, &mut workspace);
                    let Workspace { effect_rows, standardised_rows, node_gradients, scratch } =
                        &mut workspace;
                    node_gradients.clear(block);
                    let all = block.get_node_range(BEFORE_ENTRY, AT_RISK);
                    let gradient =
                        needs_derivatives.then_some((1.0, node_gradients.get_nodes_mut(all.clone())));
                    let survivors = self.rule.integrate(
                        standardised_rows.get_nodes(all),
                        &conditional.normal,
                        gradient,
                        scratch,
                    );
                    let mut contribution = conditional.log_scale + survivors.log_probability;
                    let before = block.get_node_range(BEFORE_ENTRY, BEFORE_ENTRY);
                    if !before.is_empty() {
                        let gradient = needs_derivatives
                            .then_some((-1.0, node_gradients.get_nodes_mut::<Q>(before.clone())));
                        let entrants = self.rule.integrate(
                            standardised_rows.get_nodes(before),
                            &Normal::standard(),
                            gradient,
                            scratch,
                        );
                        contribution -= entrants.log_probability;
                        min_log_entry_probability = min_log_entry_probability.min(entrants.log_probability);
                    }
                    value += contribution;
                    if let Output::People(out) = &mut requested {
                        let at_risk = node_gradients.get_nodes::<Q>(block.get_node_range(AT_RISK, AT_RISK)).0;
                        record_people(
                            out,
                            block_index,
                            contribution,
                            at_risk,
                            &multiply_vector(&point.factor, &survivors.mean),
                        );
                    }
                    if !matches!(requested, Output::Gradient) {
                        continue;
                    }
                    let (level_gradient, loading_gradient) =
                        node_gradients.get_nodes_mut::<Q>(block.get_node_range(EVENT, EVENT));
                    level_gradient.fill(ONE);
                    loading_gradient.fill(survivors.mean);
                    block.add_gradient(
                        &point.factor,
                        effect_rows,
                        node_gradients,
                        &mut slot_gradient,
                        &mut factor_gradient,
                    );
                    let sums = (&mut coefficient_gradient[..], &mut sigma_gradient, &mut factor_gradient);
                    self.marker.add_gradient(
                        block_index,
                        &point,
                        &conditional,
                        (&survivors.mean, &survivors.square),
                        sums,
                    );
                }
            },
        );
        if min_log_entry_probability
            .0
            .iter()
            .any(|&log_probability| log_probability < MIN_LOG_ENTRY_PROBABILITY)
        {
            value = Lanes::splat(f64::NEG_INFINITY);
        }
        let mut parameter_gradient: Vec<f64> =
            coefficient_gradient.iter().map(|derivative| derivative.sum()).collect();
        parameter_gradient.resize(self.marker.get_sigma_index(parameters.len()), 0.0);
        parameter_gradient.push(sigma_gradient.sum());
        parameter_gradient.extend(iterate_lower_triangle(Q).map(|(i, j)| factor_gradient[i][j].sum()));
        Sums {
            value: value.sum(),
            slot_gradient: slot_gradient.iter().map(|derivative| derivative.sum()).collect(),
            parameter_gradient,
        }
    }
}

#[inline(never)]
fn record_people<const Q: usize>(
    out: &mut [f64],
    block: usize,
    value: Lanes,
    node_gradients: &[Lanes],
    effects: &Vector<Q>,
) {
    for (lane, row) in out.chunks_mut(2 + Q).skip(block * WIDTH).take(WIDTH).enumerate() {
        row[0] = value.0[lane];
        row[1] = -node_gradients.iter().map(|derivative| derivative.0[lane]).sum::<f64>();
        row[2..].iter_mut().zip(effects).for_each(|(cell, effect)| *cell = effect.0[lane]);
    }
}
