//! The survival probability, averaged over normal random effects: `E exp(-sum_k exp(level_k + loading_k . u))`.
//!
//! The cumulative hazard changes mainly in one direction of `u`, its gradient. Each person's axes are
//! rotated to make that the principal axis, which gets an adaptive Gauss-Hermite rule. The orthogonal axes
//! act only at second order and get a small rule. A node's hazard is then a principal factor times an
//! orthogonal factor, so the number of exponentials is the sum of the two rules' sizes, not their product.
#![allow(clippy::needless_range_loop)]

use super::MAX_EFFECTS;
use super::batched::{
    Matrix, Normal, ONE, Vector, ZERO, add_outer, add_scaled, dot, identity, multiply_matrices,
    multiply_transposed_vector, multiply_vector, scale_vector, transpose,
};
use epiknot_numerics::simd::{Lanes, vectorised};

const TINY: f64 = 1e-140;

/// A rule for the standard normal that is symmetric about zero.
#[derive(Clone)]
pub struct SymmetricRule {
    /// Pairs of opposite points, and then the origin if the count is odd.
    points: Vec<[f64; MAX_EFFECTS]>,
    log_weights: Vec<f64>,
}

impl SymmetricRule {
    /// From one point of each pair with the weight of that one; the origin takes the remaining weight.
    pub fn new(half: &[Vec<f64>], weights: &[f64]) -> Self {
        let (mut points, mut log_weights) = (vec![], vec![]);
        for (point, weight) in half.iter().zip(weights) {
            for sign in [1.0, -1.0] {
                points.push(std::array::from_fn(|axis| point.get(axis).map_or(0.0, |value| sign * value)));
                log_weights.push(weight.ln());
            }
        }
        let remaining_weight = 1.0 - 2.0 * weights.iter().sum::<f64>();
        if remaining_weight > 1e-9 {
            points.push([0.0; MAX_EFFECTS]);
            log_weights.push(remaining_weight.ln());
        }
        Self { points, log_weights }
    }
}

#[derive(Clone)]
pub struct QuadratureRule {
    pub principal: SymmetricRule,
    pub orthogonal: SymmetricRule,
    /// How many times the direction and the integrand's peak are estimated.
    pub pass_count: usize,
}

#[derive(Default)]
pub struct Scratch {
    /// For each node: its loadings on the rotated axes, its principal factors, and its orthogonal factors.
    factors: Vec<Lanes>,
    grid: Vec<Lanes>,
    positions: Vec<Lanes>,
}

/// The log of the integral, and the moments of `u` among those with no event.
pub struct SurvivalIntegral<const Q: usize> {
    pub log_probability: Lanes,
    pub mean: Vector<Q>,
    pub square: Matrix<Q>,
}

pub type Nodes<'a, const Q: usize> = (&'a [Lanes], &'a [Vector<Q>]);
pub type NodeGradients<'a, const Q: usize> = (&'a mut [Lanes], &'a mut [Vector<Q>]);

/// Winitzki's approximation to Lambert's W, within 2%.
#[inline(always)]
fn lambert_w(x: Lanes) -> Lanes {
    let log = (x + 1.0).ln();
    log * (ONE - (log + 1.0).ln() / (log + 2.0))
}

/// The integrand's peak is at `centre * direction` in standard units, with this `width` along it.
pub struct Peak<const Q: usize> {
    pub direction: Vector<Q>,
    pub centre: Lanes,
    width: Lanes,
}

/// Approximates the cumulative hazard as log-linear about the previous estimate, which gives the peak in closed form.
#[inline(always)]
pub fn find_peak<const Q: usize>(
    (levels, loadings): Nodes<Q>,
    normal: &Normal<Q>,
    pass_count: usize,
) -> Peak<Q> {
    let mut peak = Peak { direction: [ZERO; Q], centre: ZERO, width: ONE };
    for _ in 0..pass_count {
        let guess = scale_vector(peak.centre, &peak.direction);
        let point = normal.transform_point(&guess);
        let (mut total, mut gradient) = (Lanes::splat(TINY), [ZERO; Q]);
        for (level, loading) in levels.iter().zip(loadings) {
            let hazard = Lanes::exp(*level + dot(loading, &point));
            total += hazard;
            add_scaled(&mut gradient, hazard, loading);
        }
        let mut slope = scale_vector(ONE / total, &multiply_transposed_vector(&normal.factor, &gradient));
        slope[0] += Lanes::splat(TINY);
        let square = dot(&slope, &slope);
        let per_length = ONE / square.sqrt();
        let curvature = lambert_w(square * total * Lanes::exp(-dot(&slope, &guess)));
        let width = ONE / (curvature + 1.0).sqrt();
        peak = Peak { direction: scale_vector(per_length, &slope), centre: -curvature * per_length, width };
    }
    peak
}

/// An orthogonal matrix whose first column is the unit vector `direction`: a Householder reflection.
#[inline(always)]
fn build_rotation<const Q: usize>(direction: &Vector<Q>) -> Matrix<Q> {
    let (mut reflector, sign) = (*direction, ONE.copysign(direction[0]));
    reflector[0] += sign;
    let mut axes = identity();
    add_outer(&mut axes, &scale_vector(-sign / reflector[0], &reflector), &reflector);
    for i in 0..Q {
        axes[i][0] = direction[i];
    }
    axes
}

impl QuadratureRule {
    /// Returns the integral. With `gradient = Some((sign, output))`, also adds `sign` times the gradient of the
    /// log integral in each node's level and loading to `output`, and computes the moments.
    #[inline(always)]
    pub fn integrate<const Q: usize>(
        &self,
        nodes: Nodes<Q>,
        normal: &Normal<Q>,
        gradient: Option<(f64, NodeGradients<Q>)>,
        scratch: &mut Scratch,
    ) -> SurvivalIntegral<Q> {
        if const { Q <= 2 } && self.get_sizes::<Q, false>() == self.get_sizes::<Q, true>() {
            return self.integrate_sized::<Q, true>(nodes, normal, gradient, scratch);
        }
        self.integrate_sized::<Q, false>(nodes, normal, gradient, scratch)
    }

    /// The sizes of the principal and orthogonal rules. Default sizes are constants, so their loops unroll.
    #[inline(always)]
    fn get_sizes<const Q: usize, const DEFAULT_SIZE: bool>(&self) -> (usize, usize) {
        if DEFAULT_SIZE { (7, Q) } else { (self.principal.points.len(), self.orthogonal.points.len()) }
    }

    #[inline(never)]
    fn integrate_sized<const Q: usize, const DEFAULT_SIZE: bool>(
        &self,
        nodes: Nodes<Q>,
        normal: &Normal<Q>,
        gradient: Option<(f64, NodeGradients<Q>)>,
        scratch: &mut Scratch,
    ) -> SurvivalIntegral<Q> {
        vectorised(
            #[inline(always)]
            || {
                let peak = find_peak(nodes, normal, self.pass_count);
                let rotated = Normal {
                    mean: normal.mean,
                    factor: multiply_matrices(&normal.factor, &build_rotation(&peak.direction)),
                };
                self.fill_grid::<Q, DEFAULT_SIZE>(nodes, &rotated, &peak, scratch);
                let log_probability = normalise_log_weights(&mut scratch.grid) + peak.width.ln();
                let (mean, square) = match gradient {
                    Some((sign, node_gradients)) => {
                        self.compute_moments::<Q, DEFAULT_SIZE>(&rotated, sign, node_gradients, scratch)
                    }
                    None => ([ZERO; Q], [[ZERO; Q]; Q]),
                };
                SurvivalIntegral { log_probability, mean, square }
            },
        )
    }

    /// Stores the log of weight times integrand at each point of the grid.
    #[inline(always)]
    fn fill_grid<const Q: usize, const DEFAULT_SIZE: bool>(
        &self,
        nodes: Nodes<Q>,
        normal: &Normal<Q>,
        peak: &Peak<Q>,
        scratch: &mut Scratch,
    ) {
        let (principal, orthogonal) = self.get_sizes::<Q, DEFAULT_SIZE>();
        let Scratch { factors, grid, positions } = scratch;
        let stride = Q + principal + orthogonal;
        if factors.len() < nodes.0.len() * stride {
            factors.resize(nodes.0.len() * stride, ZERO);
        }
        grid.resize(principal * orthogonal, ZERO);
        positions.resize(principal, ZERO);
        let (grid, principal_points) =
            (&mut grid[..principal * orthogonal], &self.principal.points[..principal]);
        let orthogonal_points = &self.orthogonal.points[..orthogonal];
        for (principal_index, point) in self.principal.points.iter().enumerate() {
            let position = peak.width * point[0] + peak.centre;
            let log_weight = position * position * -0.5
                + (self.principal.log_weights[principal_index] + 0.5 * point[0].powi(2));
            positions[principal_index] = position;
            for (orthogonal_index, weight) in self.orthogonal.log_weights.iter().enumerate() {
                grid[orthogonal_index * principal + principal_index] = log_weight + *weight;
            }
        }
        for ((level, loading), node_factors) in
            nodes.0.iter().zip(nodes.1).zip(factors.chunks_exact_mut(stride))
        {
            let rotated = multiply_transposed_vector(&normal.factor, loading);
            let (stored_loadings, node_factors) = node_factors.split_at_mut(Q);
            stored_loadings.copy_from_slice(&rotated);
            let (principal_factors, orthogonal_factors) = node_factors.split_at_mut(principal);
            let middle = Lanes::exp(rotated[0].mul_add(peak.centre, *level + dot(loading, &normal.mean)));
            let step = rotated[0] * peak.width;
            (principal_factors[principal - 1], orthogonal_factors[orthogonal - 1]) = (middle, ONE);
            for (pair, points) in
                principal_factors.as_chunks_mut::<2>().0.iter_mut().zip(principal_points.as_chunks::<2>().0)
            {
                let (up, down) = (step * points[0][0]).exp_pair();
                *pair = [middle * up, middle * down];
            }
            for (pair, points) in
                orthogonal_factors.as_chunks_mut::<2>().0.iter_mut().zip(orthogonal_points.as_chunks::<2>().0)
            {
                let mut exponent = ZERO;
                for axis in 1..Q {
                    exponent = rotated[axis].mul_add(Lanes::splat(points[0][axis - 1]), exponent);
                }
                (pair[0], pair[1]) = exponent.exp_pair();
            }
            for orthogonal_index in 0..orthogonal {
                let factor = -orthogonal_factors[orthogonal_index];
                for principal_index in 0..principal {
                    let cell = &mut grid[orthogonal_index * principal + principal_index];
                    *cell = principal_factors[principal_index].mul_add(factor, *cell);
                    if !DEFAULT_SIZE {
                        prevent_loop_vectorisation();
                    }
                }
            }
        }
    }

    /// By Stein's identity the moments of `u` follow from the means of each hazard and of it times `u`.
    /// Unlike moments summed over the grid, these remain accurate when the orthogonal rule has only two points.
    #[inline(always)]
    fn compute_moments<const Q: usize, const DEFAULT_SIZE: bool>(
        &self,
        normal: &Normal<Q>,
        sign: f64,
        (level_gradient, loading_gradient): NodeGradients<Q>,
        scratch: &Scratch,
    ) -> (Vector<Q>, Matrix<Q>) {
        let (principal, orthogonal) = self.get_sizes::<Q, DEFAULT_SIZE>();
        let (mut mean, mut square) = ([ZERO; Q], identity::<Q>());
        let (grid, positions) = (&scratch.grid[..principal * orthogonal], &scratch.positions[..principal]);
        let orthogonal_points = &self.orthogonal.points[..orthogonal];
        let factors = scratch.factors.chunks_exact(Q + principal + orthogonal);
        for ((level_gradient, loading_gradient), node_factors) in
            level_gradient.iter_mut().zip(loading_gradient).zip(factors)
        {
            let (rotated, node_factors) = node_factors.split_at(Q);
            let (principal_factors, orthogonal_factors) = node_factors.split_at(principal);
            let (mut hazard, mut moment) = (ZERO, [ZERO; Q]);
            for orthogonal_index in 0..orthogonal {
                let (mut sum, mut weighted) = (ZERO, ZERO);
                let row = &grid[orthogonal_index * principal..][..principal];
                for ((probability, factor), position) in row.iter().zip(principal_factors).zip(positions) {
                    let term = *probability * *factor;
                    sum += term;
                    weighted = term.mul_add(*position, weighted);
                }
                let sum = sum * orthogonal_factors[orthogonal_index];
                hazard += sum;
                moment[0] = weighted.mul_add(orthogonal_factors[orthogonal_index], moment[0]);
                for axis in 1..Q {
                    moment[axis] = sum
                        .mul_add(Lanes::splat(orthogonal_points[orthogonal_index][axis - 1]), moment[axis]);
                }
            }
            for i in 0..Q {
                mean[i] -= rotated[i] * hazard;
                for j in 0..i + 1 {
                    square[i][j] -= rotated[i] * moment[j];
                }
            }
            let mut times_u = multiply_vector(&normal.factor, &moment);
            add_scaled(&mut times_u, hazard, &normal.mean);
            *level_gradient -= hazard * sign;
            add_scaled(loading_gradient, Lanes::splat(-sign), &times_u);
        }
        for i in 0..Q {
            for j in 0..i + 1 {
                square[i][j] -= mean[i] * mean[j];
                square[j][i] = square[i][j];
            }
        }
        let mean = normal.transform_point(&mean);
        let mut square =
            multiply_matrices(&multiply_matrices(&normal.factor, &square), &transpose(&normal.factor));
        add_outer(&mut square, &mean, &mean);
        (mean, square)
    }
}

/// Converts log weights to probabilities, and returns the log of the total weight.
#[inline(always)]
fn normalise_log_weights(grid: &mut [Lanes]) -> Lanes {
    let mut largest = grid[0];
    for cell in grid.iter() {
        largest = largest.max(*cell);
    }
    let mut total = ZERO;
    for cell in grid.iter_mut() {
        *cell = Lanes::exp(*cell - largest);
        total += *cell;
    }
    let scale = ONE / total;
    for cell in grid.iter_mut() {
        *cell = *cell * scale;
        prevent_loop_vectorisation();
    }
    total.ln() + largest
}

/// Stops the compiler from vectorising across iterations that are each a full SIMD vector already.
#[inline(always)]
fn prevent_loop_vectorisation() {
    std::hint::black_box(());
}
