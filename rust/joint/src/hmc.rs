//! Split Hamiltonian Monte Carlo, which integrates the normal part of the density exactly.
//!
//! In whitened coordinates (equivalent to a dense mass matrix) the density is a standard normal times a
//! remainder. The normal's flow is a rotation, and only the remainder needs leapfrog kicks (Shahbaba, Lan,
//! Johnson and Neal 2014). A rotation by pi/2 gives an independent draw, in fewer steps the closer the
//! density is to normal. The Metropolis test makes the chain exact for any whitening transform.
//!
//! Much of the remainder is the heavy tail of a smoothing prior, whose gradient is inexpensive. It is
//! integrated with several substeps between evaluations of the likelihood.
//!
//! Trajectories may follow a surrogate density. A second Metropolis test against the exact density then
//! keeps the chain exact (delayed acceptance), at one exact evaluation per draw.

use std::f64::consts::PI;

use ndarray::Array1;
use rand::RngExt;
use rand_distr::StandardNormal;
use rayon::prelude::*;

use super::log_density::{HeavyTail, LogDensity, WhiteningTransform};
use epiknot_numerics::random::{Stream, create_stream};
use epiknot_numerics::{Control, Result};

/// A trajectory with a larger energy error is divergent, and is rejected.
const MAX_ENERGY_ERROR: f64 = 1000.0;
/// The probability of a much smaller step size, which lets a chain leave a region of high curvature.
const SMALL_STEP_PROBABILITY: f64 = 0.06;
const SMALL_STEP_DIVISOR: f64 = 4.0;
/// As a multiple of pi.
const MIN_PATH_LENGTH: f64 = 0.46;
/// A single step over pi/2 has a larger error than omitting the kicks.
const MIN_STEP_COUNT: usize = 2;
/// The fraction of a step that the path's first and last kicks take: Gregory's end correction.
const END_KICK_FRACTION: f64 = 5.0 / 12.0;
const MAX_PRIOR_STEP_SIZE: f64 = 0.25;

pub struct Draw {
    pub x: Array1<f64>,
    pub gradient: Array1<f64>,
    pub value: f64,
    /// The exact log density minus the surrogate's `value`.
    pub log_ratio: f64,
    pub acceptance: f64,
    pub diverged: bool,
    pub step_count: usize,
}

pub struct Sampler<'a> {
    pub target: &'a dyn LogDensity,
    /// The density to sample, if `target` is a surrogate.
    pub exact_target: Option<&'a dyn LogDensity>,
    pub transform: &'a WhiteningTransform,
    /// The mean angle of a step.
    pub step_size: f64,
    /// As a multiple of pi.
    pub max_path_length: f64,
}

/// The heavy tails, each with the precision of the normal that approximates it in the whitening transform.
struct PriorForce(Vec<(HeavyTail, f64)>);

impl PriorForce {
    fn new(tails: Vec<HeavyTail>) -> Self {
        let with_precision = |tail: HeavyTail| {
            let precision =
                tail.compute_precision(tail.offset.iter().chain(&tail.rows).map(|value| value * value).sum());
            (tail, precision)
        };
        Self(tails.into_iter().map(with_precision).collect())
    }

    /// The gradient of the tails minus that of their normals.
    fn compute_force(&self, x: &Array1<f64>) -> Array1<f64> {
        let mut force = Array1::zeros(x.len());
        for (tail, normal_precision) in &self.0 {
            let residuals = tail.rows.dot(x) + &tail.offset;
            let scale = normal_precision - tail.compute_precision(residuals.dot(&residuals));
            for (row, residual) in tail.rows.rows().into_iter().zip(residuals) {
                force.scaled_add(scale * residual, &row);
            }
        }
        force
    }

    /// Integrates the dynamics of the standard normal and the tails over `angle`, and updates `force`.
    fn integrate_flow(
        &self,
        angle: f64,
        x: &mut Array1<f64>,
        momentum: &mut Array1<f64>,
        force: &mut Array1<f64>,
    ) {
        let step_count = if self.0.is_empty() { 1.0 } else { (angle / MAX_PRIOR_STEP_SIZE).ceil() };
        let (half, (sine, cosine)) = (0.5 * angle / step_count, (angle / step_count).sin_cos());
        for _ in 0..step_count as usize {
            for ((x, momentum), force) in x.iter_mut().zip(momentum.iter_mut()).zip(force.iter()) {
                let kicked = *momentum + half * force;
                (*x, *momentum) = (cosine * *x + sine * kicked, cosine * kicked - sine * *x);
            }
            *force = self.compute_force(x);
            momentum.iter_mut().zip(force.iter()).for_each(|(momentum, force)| *momentum += half * force);
        }
    }
}

impl Sampler<'_> {
    /// Returns `draw_count` draws from each chain, whose initial whitened positions are `starts`.
    pub fn sample_chains(
        &self,
        starts: &[Array1<f64>],
        draw_count: usize,
        seed: u64,
        control: &Control,
    ) -> Result<Vec<Vec<Draw>>> {
        control.add_steps(draw_count * starts.len());
        let threaded = rayon::current_num_threads() > starts.len();
        let prior_force = PriorForce::new(self.target.get_heavy_tails(self.transform));
        let chain = |(index, start): (usize, &Array1<f64>)| {
            let mut random = create_stream(seed, &[index as u64]);
            let (value, gradient) = self.transform.evaluate(self.target, start, threaded);
            let log_ratio = self.compute_log_ratio(start, value, threaded);
            let first = Draw {
                x: start.clone(),
                gradient,
                value,
                log_ratio,
                acceptance: 1.0,
                diverged: false,
                step_count: 0,
            };
            let mut draws: Vec<Draw> = Vec::with_capacity(draw_count);
            for _ in 0..draw_count {
                let current = draws.last().unwrap_or(&first);
                draws.push(self.transition(current, &prior_force, &mut random, threaded, control)?);
                control.advance(1)?;
            }
            Ok(draws)
        };
        starts.par_iter().enumerate().map(chain).collect()
    }

    fn transition(
        &self,
        current: &Draw,
        prior_force: &PriorForce,
        random: &mut Stream,
        threaded: bool,
        control: &Control,
    ) -> Result<Draw> {
        let angle = PI * random.random_range(MIN_PATH_LENGTH..self.max_path_length);
        let step_divisor = if random.random_bool(SMALL_STEP_PROBABILITY) { SMALL_STEP_DIVISOR } else { 1.0 };
        let step_count =
            ((step_divisor * angle / self.step_size + random.random::<f64>()) as usize).max(MIN_STEP_COUNT);
        let step_size = angle / step_count as f64;
        let mut momentum =
            Array1::<f64>::from_shape_simple_fn(current.x.len(), || random.sample(StandardNormal));
        let start_energy = 0.5 * momentum.dot(&momentum) - current.value;
        let (mut x, mut gradient, mut value) = (current.x.clone(), current.gradient.clone(), current.value);
        let (mut energy_error, mut diverged, mut force) = (0.0, false, prior_force.compute_force(&x));
        for step_index in 0..step_count {
            control.check()?;
            let kick_fraction = match step_index {
                0 => END_KICK_FRACTION,
                last if last + 1 == step_count => 1.0 - END_KICK_FRACTION,
                _ => 0.5,
            };
            momentum.scaled_add(kick_fraction * step_size, &(&gradient + &x - &force));
            prior_force.integrate_flow(step_size, &mut x, &mut momentum, &mut force);
            (value, gradient) = self.transform.evaluate(self.target, &x, threaded);
            momentum.scaled_add((1.0 - kick_fraction) * step_size, &(&gradient + &x - &force));
            energy_error = 0.5 * momentum.dot(&momentum) - value - start_energy;
            diverged = energy_error.is_nan() || energy_error > MAX_ENERGY_ERROR;
            if diverged {
                break;
            }
        }
        let acceptance = if diverged { 0.0 } else { (-energy_error).exp().min(1.0) };
        if random.random::<f64>() < acceptance {
            let log_ratio = self.compute_log_ratio(&x, value, threaded);
            if random.random::<f64>() < (log_ratio - current.log_ratio).exp() {
                return Ok(Draw { x, gradient, value, log_ratio, acceptance, diverged, step_count });
            }
        }
        Ok(Draw {
            x: current.x.clone(),
            gradient: current.gradient.clone(),
            acceptance,
            diverged,
            step_count,
            ..*current
        })
    }

    fn compute_log_ratio(&self, x: &Array1<f64>, value: f64, threaded: bool) -> f64 {
        self.exact_target.map_or(0.0, |exact_target| {
            let position = self.transform.unwhiten(x).to_vec();
            exact_target.compute_value(&position, threaded) - value
        })
    }
}

#[cfg(test)]
mod tests {
    use super::super::log_density::examples::{LogGamma, create_identity_transform};
    use super::*;

    const SHAPES: [f64; 2] = [1.0, 3.0];

    /// Reports a heavy tail that the density does not have, which may slow the chain but must not bias it.
    struct WithTail(LogGamma);

    impl LogDensity for WithTail {
        fn log_density(&self, position: &[f64], gradient: &mut [f64], threaded: bool) -> f64 {
            self.0.log_density(position, gradient, threaded)
        }

        fn get_heavy_tails(&self, transform: &WhiteningTransform) -> Vec<HeavyTail> {
            vec![HeavyTail { offset: Array1::ones(2), rows: transform.factor.clone(), power: 3.0, rate: 1.0 }]
        }
    }

    #[test]
    fn skewed_density_is_sampled_exactly_with_poor_whitening() {
        assert_exact(&WithTail(LogGamma(SHAPES.to_vec())), None);
    }

    #[test]
    fn inaccurate_surrogate_leaves_chain_exact() {
        assert_exact(&LogGamma(vec![0.8, 3.6]), Some(&LogGamma(SHAPES.to_vec())));
    }

    fn assert_exact(target: &dyn LogDensity, exact_target: Option<&dyn LogDensity>) {
        let sampler = Sampler {
            target,
            exact_target,
            transform: &create_identity_transform(2),
            step_size: 0.6,
            max_path_length: 0.7,
        };
        let chains =
            sampler.sample_chains(&vec![Array1::zeros(2); 4], 25_000, 1, &Control::default()).unwrap();
        for (index, shape) in SHAPES.iter().enumerate() {
            let mean_of = |power: f64| {
                chains.iter().flatten().map(|draw| (power * draw.x[index]).exp()).sum::<f64>() / 100_000.0
            };
            assert!((mean_of(1.0) / shape - 1.0).abs() < 0.02);
            assert!((mean_of(2.0) / (shape * (shape + 1.0)) - 1.0).abs() < 0.04);
        }
    }
}
