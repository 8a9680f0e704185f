//! The Metropolis chain over the knots, rho and the prior variance ratio `g`.

use std::ops::RangeInclusive;

use rand::Rng;
use rand_distr::{Distribution, Exp1, StandardNormal};

use super::design::{BASE_COUNT, Design};
use super::dispersion::Dispersion;
use super::draws::{Curve, Draws, Knot};
use super::factor::{CAPACITY, Factor, Row};
use super::{KnotPrior, Options};
use epiknot_numerics::random::{Stream, create_stream};

/// The prior probability of k + 1 knots over that of k.
const COUNT_RATIO: f64 = 0.8;
const MAX_KNOT_COUNT: usize = 11;
/// The minimum `g` times the cubed row count. A central change of slope is then about one standard error.
const MIN_SCALED_G: f64 = 270.0;
/// The prior of ln(g) is flat up to this `g`, and proportional to `g^(-1/2)` beyond it.
const MAX_FLAT_G: f64 = 1e3;
const MAX_G: f64 = 1e12;
const MAX_LOG_G_STEP: f64 = 3.0;

/// Uniform indices from 64 random bits, of which a step uses under 40.
struct RandomBits(u64);

impl RandomBits {
    #[inline]
    fn take_index(&mut self, count: usize) -> usize {
        let product = u128::from(self.0) * count as u128;
        self.0 = product as u64;
        (product >> 64) as usize
    }

    /// A step in either direction from `index`, of at most `max_distance`. It wraps to a huge index below 0.
    #[inline]
    fn take_neighbour(&mut self, index: usize, max_distance: usize) -> usize {
        let distance = 1 + self.take_index(max_distance);
        if self.take_index(2) == 0 { index + distance } else { index.wrapping_sub(distance) }
    }
}

pub struct Chain<'a> {
    design: &'a Design,
    dispersion: Dispersion,
    knot_counts: RangeInclusive<usize>,
    /// False if the knots are fixed or must be absent.
    has_free_knots: bool,
    log_g_range: RangeInclusive<f64>,
    /// For each k, the log ratio of priors and proposals for adding a knot to k knots.
    log_addition_ratios: Vec<f64>,
    rho_index: usize,
    log_g: f64,
    factor: Factor<'a>,
    /// The dispersion's log marginal at `factor.sse`.
    log_marginal: f64,
    proposal: Factor<'a>,
    workspace: [Row; 2],
    rng: Stream,
}

impl<'a> Chain<'a> {
    pub fn new(design: &'a Design, options: &Options) -> Self {
        let regression = &design.regressions[0];
        let (node_count, selected_count) = (regression.hinges.len(), design.selected_nodes.len());
        let knot_counts = match options.knot_prior {
            KnotPrior::Free { min_count, max_count } => {
                min_count.min(selected_count)
                    ..=max_count.max(MAX_KNOT_COUNT).max(selected_count).min(node_count)
            }
            _ => selected_count..=selected_count,
        };
        let compute_ratio =
            |count: usize| (COUNT_RATIO * node_count as f64 / (node_count - count) as f64).ln();
        let min_log_g = (MIN_SCALED_G / (design.scale.span + 1.0).powi(3)).ln();
        let mut chain = Self {
            design,
            dispersion: Dispersion::new(design.df, options.has_dispersion_floor),
            has_free_knots: !matches!(options.knot_prior, KnotPrior::FixedLocations)
                && *knot_counts.end() > 0,
            log_addition_ratios: (0..*knot_counts.end()).map(compute_ratio).collect(),
            knot_counts,
            log_g_range: min_log_g..=MAX_G.ln(),
            rho_index: 0,
            log_g: min_log_g,
            factor: Factor::new(regression),
            log_marginal: 0.0,
            proposal: Factor::new(regression),
            workspace: [[0.0; CAPACITY]; 2],
            rng: create_stream(options.seed, &[0]),
        };
        chain.factor.rebuild(
            regression,
            chain.compute_ridge(min_log_g),
            &design.selected_nodes,
            &mut chain.workspace[0],
        );
        chain.log_marginal = chain.dispersion.compute_log_marginal(chain.factor.sse);
        // Start at the best g, so that the burn-in does not discard the selected knots.
        for step in 1..(MAX_G.ln() - min_log_g) as u32 {
            chain.propose_hyperparameters(0, min_log_g + f64::from(step), 0.0);
        }
        chain
    }

    pub fn advance(&mut self, step_count: usize) {
        for _ in 0..step_count {
            let mut bits = RandomBits(self.rng.next_u64());
            let threshold = -Distribution::<f64>::sample(&Exp1, &mut self.rng);
            match bits.take_index(16) {
                0..2 => self.propose_rho(bits, threshold),
                _ if !self.has_free_knots => {}
                2..4 => {
                    let step =
                        MAX_LOG_G_STEP * ((bits.take_index(1 << 20) as f64 + 0.5) / f64::from(1 << 19) - 1.0);
                    self.propose_hyperparameters(self.rho_index, self.log_g + step, threshold);
                }
                4..8 => self.propose_addition(bits, threshold),
                8..12 => self.propose_removal(bits, threshold),
                _ => self.propose_move(bits, threshold),
            }
        }
    }

    fn compute_ridge(&self, log_g: f64) -> f64 {
        if self.has_free_knots { (-log_g).exp() } else { 0.0 }
    }

    /// Accepts a change of the knots if its log ratio exceeds `threshold`. The caller then updates the factor.
    #[inline]
    fn accept_knots(&mut self, sse: f64, determinant_ratio: f64, threshold: f64) -> bool {
        let log_marginal = self.dispersion.compute_log_marginal(sse);
        let is_accepted = log_marginal - self.log_marginal - 0.5 * determinant_ratio.ln() > threshold;
        if is_accepted {
            self.log_marginal = log_marginal;
        }
        is_accepted
    }

    fn propose_addition(&mut self, mut bits: RandomBits, threshold: f64) {
        let count = self.factor.nodes.len();
        let node = bits.take_index(self.factor.regression.hinges.len());
        if count == *self.knot_counts.end() || self.factor.nodes.contains(&node) {
            return;
        }
        let addition = self.factor.evaluate_addition(node, &mut self.workspace[0]);
        let threshold = threshold - self.log_addition_ratios[count];
        if self.accept_knots(addition.sse, addition.pivot / self.factor.ridge, threshold) {
            self.factor.add_knot(node, addition, &self.workspace[0]);
        }
    }

    fn propose_removal(&mut self, mut bits: RandomBits, threshold: f64) {
        let count = self.factor.nodes.len();
        if count == *self.knot_counts.start() {
            return;
        }
        let index = bits.take_index(count);
        let removal = self.factor.evaluate_removal(index, &mut self.workspace[0]);
        let threshold = threshold + self.log_addition_ratios[count - 1];
        if self.accept_knots(removal.sse, removal.variance * self.factor.ridge, threshold) {
            self.factor.remove_knot(index, &mut self.workspace[0]);
        }
    }

    /// The maximum distance is a random power of 2, so that both sharp and vague knots mix.
    fn propose_move(&mut self, mut bits: RandomBits, threshold: f64) {
        let node_count = self.factor.regression.hinges.len();
        if self.factor.nodes.is_empty() {
            return;
        }
        let index = bits.take_index(self.factor.nodes.len());
        let max_distance = 1 << bits.take_index(node_count.ilog2() as usize + 1);
        let node = bits.take_neighbour(self.factor.nodes[index], max_distance);
        if node >= node_count || self.factor.nodes.contains(&node) {
            return;
        }
        let (sse, determinant_ratio) = self.factor.evaluate_move(index, node, &mut self.workspace);
        if self.accept_knots(sse, determinant_ratio, threshold) {
            let solved = &mut self.workspace[0];
            self.factor.remove_knot(index, solved);
            let addition = self.factor.evaluate_addition(node, solved);
            self.factor.add_knot(node, addition, solved);
        }
    }

    fn propose_rho(&mut self, mut bits: RandomBits, threshold: f64) {
        let rho_count = self.design.regressions.len();
        let rho_index = bits.take_neighbour(self.rho_index, rho_count / 2);
        if rho_index < rho_count {
            self.propose_hyperparameters(rho_index, self.log_g, threshold);
        }
    }

    fn propose_hyperparameters(&mut self, rho_index: usize, log_g: f64, threshold: f64) {
        if !self.log_g_range.contains(&log_g) {
            return;
        }
        let ridge = if log_g == self.log_g { self.factor.ridge } else { self.compute_ridge(log_g) };
        let regression = &self.design.regressions[rho_index];
        self.proposal.rebuild(regression, ridge, &self.factor.nodes, &mut self.workspace[0]);
        let log_marginal = self.dispersion.compute_log_marginal(self.proposal.sse);
        let compute_log_weight = |factor: &Factor, log_g: f64| {
            let tail = (log_g - MAX_FLAT_G.ln()).max(0.0);
            factor.regression.log_weight - 0.5 * (factor.nodes.len() as f64 * log_g + tail)
        };
        let log_ratio =
            compute_log_weight(&self.proposal, log_g) - compute_log_weight(&self.factor, self.log_g);
        let log_determinant_ratio = self.factor.compute_determinant_ratio(&self.proposal).ln();
        if log_ratio - 0.5 * log_determinant_ratio + log_marginal - self.log_marginal > threshold {
            std::mem::swap(&mut self.factor, &mut self.proposal);
            (self.rho_index, self.log_g, self.log_marginal) = (rho_index, log_g, log_marginal);
        }
    }

    /// Draws the dispersion and the coefficients, given the chain's state.
    pub fn append_draw(&mut self, draws: &mut Draws) {
        let (factor, changes) = (&self.factor, &mut self.workspace[0]);
        let error_sd = self.dispersion.draw(factor.sse, &mut self.rng).sqrt();
        let mut draw_error = || error_sd * Distribution::<f64>::sample(&StandardNormal, &mut self.rng);
        let count = factor.nodes.len();
        for (index, change) in changes[..count].iter_mut().enumerate() {
            *change = factor.response[index] + draw_error() * factor.inverse_pivots[index].sqrt();
        }
        factor.solve_backward(changes);
        let mut base: [f64; BASE_COUNT] =
            factor.regression.base_products.map(|product| product + draw_error());
        for (index, &change) in changes[..count].iter().enumerate() {
            let hinge = factor.get_hinge(index);
            for (value, product) in base.iter_mut().zip(hinge.base_products) {
                *value -= product * change;
            }
            draws.knots.push(Knot { draw: draws.curves.len(), position: hinge.position, change });
        }
        let [level, slope, jump] = factor.regression.solve_base(base);
        let change_sd = if self.has_free_knots { error_sd / factor.ridge.sqrt() } else { 0.0 };
        draws.curves.push(Curve { level, slope, jump, error_sd, change_sd, rho: factor.regression.rho });
    }
}
