//! Exact draws of people's random effects, and the marker paths and risks that follow from them.

use ndarray::{Array3, Array4};
use rand::RngExt;
use rand_distr::{Exp1, StandardNormal};
use rayon::prelude::*;

use super::batched::{
    Normal, ONE, Vector, ZERO, add_outer, add_scaled, compute_inverse_cholesky, dot, identity,
    multiply_transposed_vector, multiply_vector, scale_vector,
};
use super::hazard::{AT_RISK, BEFORE_ENTRY, EVENT, HazardBlock, LinearPredictors, compute_slot_values};
use super::integral::{Nodes, find_peak};
use super::likelihood::{Model, Workspace};
use epiknot_numerics::random::{Stream, create_stream};
use epiknot_numerics::simd::{Lanes, WIDTH, vectorised};
use epiknot_numerics::{Control, Error, Result};

/// The stage whose nodes give the marker at each time. Each later stage leads up to one of those times.
const PATH: usize = EVENT + 1;
const MAX_NEWTON_STEPS: usize = 300;
const MAX_PROPOSALS: usize = 100_000;

pub struct Predictor<'a> {
    pub model: &'a Model,
    pub draws: &'a [&'a [f64]],
    /// One for each person.
    pub seeds: &'a [u64],
}

impl Predictor<'_> {
    /// By person, outcome and draw: the random effects, and then the cumulative hazard while at risk.
    pub fn draw_effects(&self, control: &Control) -> Result<Array3<f64>> {
        let values = self.summarise_draws(None, control, &|values, out| out.extend_from_slice(values))?;
        let shape = (self.seeds.len(), self.model.marker.effect_count + 1, self.draws.len());
        Ok(Array3::from_shape_vec(shape, values).expect("each person has every outcome and draw"))
    }

    /// By person, time, and then the marker and each cause's risk: the mean, the SD and the interval's limits.
    pub fn predict_paths(&self, level: f64, cause_count: usize, control: &Control) -> Result<Array4<f64>> {
        let values = self.summarise_draws(Some(cause_count), control, &|values, out| {
            let count = values.len() as f64;
            let mean = values.iter().sum::<f64>() / count;
            let variance = values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / (count - 1.0);
            out.extend([
                mean,
                variance.sqrt(),
                compute_quantile(values, 0.5 - 0.5 * level),
                compute_quantile(values, 0.5 + 0.5 * level),
            ]);
        })?;
        let time_count = self.model.blocks.first().map_or(0, |block| block.get_node_range(PATH, PATH).len());
        let shape = (self.seeds.len(), time_count, 1 + cause_count, 4);
        Ok(Array4::from_shape_vec(shape, values).expect("all people have the same number of times"))
    }

    fn summarise_draws(
        &self,
        cause_count: Option<usize>,
        control: &Control,
        summarise: &(dyn Fn(&mut [f64], &mut Vec<f64>) + Sync),
    ) -> Result<Vec<f64>> {
        let slots: Vec<Vec<f64>> =
            self.draws.iter().map(|draw| compute_slot_values(&self.model.slots, draw)).collect();
        control.add_steps(self.model.blocks.len());
        let block = |(block_index, seeds): (usize, &[u64])| {
            let mut streams: Vec<Stream> = seeds.iter().map(|&seed| create_stream(seed, &[])).collect();
            let outcomes = with_effects!(
                self.model.marker.effect_count,
                self.simulate(block_index, &slots, cause_count, &mut streams, control)
            )?;
            let width = outcomes.len() / self.draws.len();
            let (mut out, mut values) = (vec![], vec![]);
            for lane in 0..seeds.len() {
                for outcome in 0..width {
                    values.clear();
                    values.extend(outcomes[outcome..].iter().step_by(width).map(|all| all.0[lane]));
                    summarise(&mut values, &mut out);
                }
            }
            control.advance(1).map(|()| out)
        };
        Ok(self.seeds.par_chunks(WIDTH).enumerate().map(block).collect::<Result<Vec<_>>>()?.concat())
    }

    /// One block's outcomes, draw after draw.
    fn simulate<const Q: usize>(
        &self,
        block_index: usize,
        slots: &[Vec<f64>],
        cause_count: Option<usize>,
        streams: &mut [Stream],
        control: &Control,
    ) -> Result<Vec<Lanes>> {
        let block = &self.model.blocks[block_index];
        let (mut workspace, mut outcomes) = (Workspace::default(), vec![]);
        let mut by_cause = vec![[ZERO; 2]; cause_count.unwrap_or(0)];
        vectorised(
            #[inline(always)]
            || {
                for (draw, slots) in self.draws.iter().zip(slots) {
                    control.check()?;
                    let point = self.model.marker.unpack_parameters::<Q>(draw);
                    let conditional =
                        self.model.condition_on_data(block_index, &point, slots, &mut workspace);
                    let past =
                        workspace.standardised_rows.get_nodes(block.get_node_range(BEFORE_ENTRY, AT_RISK));
                    let u = draw_survivor(past, &conditional.normal, streams)?;
                    match cause_count {
                        None => {
                            outcomes.extend(multiply_vector(&point.factor, &u));
                            outcomes.push(compute_cumulative_hazard(
                                workspace.standardised_rows.get_nodes(block.get_node_range(AT_RISK, AT_RISK)),
                                &u,
                            ));
                        }
                        Some(_) => {
                            append_path(block, &workspace.standardised_rows, &u, &mut by_cause, &mut outcomes)
                        }
                    }
                }
                Ok(())
            },
        )?;
        Ok(outcomes)
    }
}

#[inline(always)]
fn compute_cumulative_hazard<const Q: usize>((levels, loadings): Nodes<Q>, u: &Vector<Q>) -> Lanes {
    let mut total = ZERO;
    for (level, loading) in levels.iter().zip(loadings) {
        total += (*level + dot(loading, u)).exp();
    }
    total
}

/// Appends the marker and each cause's cumulative incidence at each time.
#[inline(always)]
fn append_path<const Q: usize>(
    block: &HazardBlock,
    rows: &LinearPredictors,
    u: &Vector<Q>,
    by_cause: &mut [[Lanes; 2]],
    out: &mut Vec<Lanes>,
) {
    let mut survival = ONE;
    by_cause.fill([ZERO; 2]);
    let (levels, loadings) = rows.get_nodes::<Q>(0..block.get_node_range(PATH, usize::MAX - 1).end);
    for (time, marker) in block.get_node_range(PATH, PATH).enumerate() {
        let stage = PATH + 1 + time;
        let interval_nodes = block.get_node_range(stage, stage);
        let count = interval_nodes.len() / by_cause.len();
        for first in interval_nodes.start..interval_nodes.start + count {
            let mut total = Lanes::splat(f64::MIN_POSITIVE);
            for (cause, [hazard, _]) in by_cause.iter_mut().enumerate() {
                let node = first + cause * count;
                *hazard = Lanes::exp(levels[node] + dot(&loadings[node], u));
                total += *hazard;
            }
            let next_survival = survival * Lanes::exp(-total);
            let per_hazard = (survival - next_survival) / total;
            for [hazard, risk] in by_cause.iter_mut() {
                *risk = hazard.mul_add(per_hazard, *risk);
            }
            survival = next_survival;
        }
        out.push(levels[marker] + dot(&loadings[marker], u));
        out.extend(by_cause.iter().map(|[_, risk]| risk.min(ONE)));
    }
}

/// A draw from `normal` times the survival probability. The cumulative hazard is convex, so its tangent
/// near the peak gives a normal envelope for rejection sampling.
#[inline(always)]
fn draw_survivor<const Q: usize>(
    nodes: Nodes<Q>,
    normal: &Normal<Q>,
    streams: &mut [Stream],
) -> Result<Vector<Q>> {
    let start = find_peak(nodes, normal, 1);
    let mut tangent_point = scale_vector(start.centre, &start.direction);
    let (mut cumulative_hazard, mut tangent) = (ZERO, [ZERO; Q]);
    for remaining_steps in (0..MAX_NEWTON_STEPS).rev() {
        let point = normal.transform_point(&tangent_point);
        let mut curvature = identity::<Q>();
        (cumulative_hazard, tangent) = (ZERO, [ZERO; Q]);
        for (level, loading) in nodes.0.iter().zip(nodes.1) {
            let hazard = Lanes::exp(*level + dot(loading, &point));
            let rotated = multiply_transposed_vector(&normal.factor, loading);
            cumulative_hazard += hazard;
            add_scaled(&mut tangent, hazard, &rotated);
            add_outer(&mut curvature, &scale_vector(hazard, &rotated), &rotated);
        }
        let mut gradient = tangent;
        add_scaled(&mut gradient, ONE, &tangent_point);
        // Only unconverged lanes are updated, so that a draw does not depend on the other lanes.
        let unconverged = Lanes(dot(&gradient, &gradient).0.map(|square| f64::from(square > 0.1)));
        if unconverged == ZERO || remaining_steps == 0 {
            break;
        }
        let factor = compute_inverse_cholesky(&curvature);
        add_scaled(
            &mut tangent_point,
            -unconverged,
            &multiply_vector(&factor, &multiply_transposed_vector(&factor, &gradient)),
        );
    }
    let mut pending: [bool; WIDTH] = std::array::from_fn(|lane| lane < streams.len());
    let (mut z, mut threshold) = ([ZERO; Q], ZERO);
    for _ in 0..MAX_PROPOSALS {
        draw_proposals(streams, &pending, &tangent, &mut z, &mut threshold);
        let point = normal.transform_point(&z);
        let excess = compute_cumulative_hazard(nodes, &point) - cumulative_hazard
            + dot(&tangent, &tangent_point)
            - dot(&tangent, &z);
        for (lane, is_pending) in pending.iter_mut().enumerate() {
            *is_pending &= !(..=threshold.0[lane]).contains(&excess.0[lane]);
        }
        if pending == [false; WIDTH] {
            return Ok(point);
        }
    }
    Err(Error::Data(
        "Under the model, a person's probability of staying event-free for so long is numerically 0. Check the units of the marker, \
         the covariates and the times against those of the fit."
            .into(),
    ))
}

#[inline(never)]
fn draw_proposals(
    streams: &mut [Stream],
    pending: &[bool],
    tangent: &[Lanes],
    z: &mut [Lanes],
    threshold: &mut Lanes,
) {
    for (lane, random) in streams.iter_mut().enumerate().filter(|(lane, _)| pending[*lane]) {
        for (z, tangent) in z.iter_mut().zip(tangent) {
            z.0[lane] = random.sample::<f64, _>(StandardNormal) - tangent.0[lane];
        }
        threshold.0[lane] = random.sample(Exp1);
    }
}

/// By linear interpolation between order statistics. It reorders the values.
fn compute_quantile(values: &mut [f64], probability: f64) -> f64 {
    let rank = probability * (values.len() - 1) as f64;
    let (_, below, above) = values.select_nth_unstable_by(rank as usize, f64::total_cmp);
    let next = above.iter().copied().reduce(f64::min).unwrap_or(*below);
    *below + rank.fract() * (next - *below)
}
