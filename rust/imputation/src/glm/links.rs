//! The multinomial and proportional-odds likelihoods of a block of rows.

use epiknot_numerics::autodiff::{BLOCK, Lane};
use epiknot_numerics::linalg::dot;
use epiknot_numerics::simd::{self, vectorised};

/// A model for the level codes 0, 1, and so on, all of which are observed.
///
/// Its parameters are the linear predictors, then the cutpoints. Its log-likelihood is concave.
pub trait LevelModel {
    fn predictor_count(&self) -> usize;

    /// The maximum-likelihood intercepts and cutpoints without slopes, from each level's total weight.
    fn compute_start(&self, totals: &[f64]) -> Vec<f64>;

    /// Returns the weighted log-likelihood, and writes its derivative in each parameter to a lane of `scores`.
    fn evaluate(&mut self, rows: &Rows, eta: &[Lane], cutpoints: &[f64], scores: &mut [Lane]) -> f64;

    /// Writes minus the second derivative in the parameters `first <= second`, at the last `evaluate`.
    /// Returns false, without writing, if it is zero in every row.
    fn fill_curvature(&self, rows: &Rows, first: usize, second: usize, out: &mut Lane) -> bool;

    /// Returns the level at each row's quantile `uniforms`.
    fn compute_quantiles(&mut self, eta: &[Lane], cutpoints: &[f64], uniforms: &Lane) -> [usize; BLOCK];
}

/// The responses of a block. Padding rows have weight 0.
pub struct Rows {
    pub codes: [u32; BLOCK],
    pub weights: Lane,
}

/// Predictor k is the log odds of level k + 1 against level 0. With two levels it is logistic regression.
pub struct Multinomial {
    probabilities: Vec<Lane>,
}

impl Multinomial {
    pub fn new(level_count: usize) -> Self {
        Self { probabilities: vec![[0.0; BLOCK]; level_count - 1] }
    }

    /// Updates `probabilities`, and returns the logarithm of each row's normalising constant.
    fn update_probabilities(&mut self, eta: &[Lane]) -> Lane {
        vectorised(
            #[inline(always)]
            || {
                let mut maximum = [0.0; BLOCK];
                for lane in eta {
                    for row in 0..BLOCK {
                        maximum[row] = if lane[row] > maximum[row] { lane[row] } else { maximum[row] };
                    }
                }
                let mut total = maximum;
                for value in &mut total {
                    *value = simd::exp(-*value);
                }
                for (probabilities, &lane) in self.probabilities.iter_mut().zip(eta) {
                    for row in 0..BLOCK {
                        probabilities[row] = simd::exp(lane[row] - maximum[row]);
                        total[row] += probabilities[row];
                    }
                }
                for row in 0..BLOCK {
                    maximum[row] += simd::ln(total[row]);
                    total[row] = total[row].recip();
                }
                for probabilities in &mut self.probabilities {
                    for row in 0..BLOCK {
                        probabilities[row] *= total[row];
                    }
                }
                maximum
            },
        )
    }
}

impl LevelModel for Multinomial {
    fn predictor_count(&self) -> usize {
        self.probabilities.len()
    }

    fn compute_start(&self, totals: &[f64]) -> Vec<f64> {
        totals[1..].iter().map(|total| (total / totals[0]).ln()).collect()
    }

    fn evaluate(&mut self, rows: &Rows, eta: &[Lane], _: &[f64], scores: &mut [Lane]) -> f64 {
        let log_normalisers = self.update_probabilities(eta);
        vectorised(
            #[inline(always)]
            || {
                let mut loglik = -dot(&rows.weights, &log_normalisers);
                for (index, (scores, probabilities)) in scores.iter_mut().zip(&self.probabilities).enumerate()
                {
                    let mut observed = rows.weights;
                    for (weight, &code) in observed.iter_mut().zip(&rows.codes) {
                        *weight = if code == index as u32 + 1 { *weight } else { 0.0 };
                    }
                    loglik += dot(&observed, &eta[index]);
                    for row in 0..BLOCK {
                        observed[row] -= rows.weights[row] * probabilities[row];
                    }
                    *scores = observed;
                }
                loglik
            },
        )
    }

    fn fill_curvature(&self, rows: &Rows, first: usize, second: usize, out: &mut Lane) -> bool {
        let identity = f64::from(first == second);
        let (first, second) = (&self.probabilities[first], &self.probabilities[second]);
        for row in 0..BLOCK {
            out[row] = rows.weights[row] * first[row] * (identity - second[row]);
        }
        true
    }

    fn compute_quantiles(&mut self, eta: &[Lane], _: &[f64], uniforms: &Lane) -> [usize; BLOCK] {
        self.update_probabilities(eta);
        let (mut levels, mut upper_tails) = ([0; BLOCK], [0.0; BLOCK]);
        for probabilities in self.probabilities.iter().rev() {
            for row in 0..BLOCK {
                upper_tails[row] += probabilities[row];
                levels[row] += usize::from(upper_tails[row] > 1.0 - uniforms[row]);
            }
        }
        levels
    }
}

/// logit P(Y > k) is the one predictor less cutpoint k. Cutpoint 0 is fixed at 0, so parameter k is cutpoint k.
pub struct ProportionalOdds {
    /// Each row's P(Y > y) and P(Y < y).
    tails: [Lane; 2],
    /// Each level's 1 / (exp(gap) - 1), where the gap is the distance between its cutpoints.
    gap_slopes: Vec<f64>,
}

impl ProportionalOdds {
    pub fn new() -> Self {
        Self { tails: [[0.0; BLOCK]; 2], gap_slopes: Vec::new() }
    }
}

impl LevelModel for ProportionalOdds {
    fn predictor_count(&self) -> usize {
        1
    }

    fn compute_start(&self, totals: &[f64]) -> Vec<f64> {
        let compute_log_odds =
            |level: usize| (totals[level..].iter().sum::<f64>() / totals[..level].iter().sum::<f64>()).ln();
        let intercept = compute_log_odds(1);
        let cutpoints = (2..totals.len()).map(|level| intercept - compute_log_odds(level));
        [intercept].into_iter().chain(cutpoints).collect()
    }

    /// Uses P(Y = y) = P(Y <= y) P(Y >= y) (1 - exp(-gap)), which has no cancellation.
    fn evaluate(&mut self, rows: &Rows, eta: &[Lane], cutpoints: &[f64], scores: &mut [Lane]) -> f64 {
        let limits = [&[f64::NEG_INFINITY, 0.0], cutpoints, &[f64::INFINITY]].concat();
        self.gap_slopes = limits.windows(2).map(|pair| (pair[1] - pair[0]).exp_m1().recip()).collect();
        if !self.gap_slopes.iter().all(|&slope| slope >= 0.0) {
            return f64::NEG_INFINITY;
        }
        let [mut above, mut below, mut inverse_probabilities] = [[0.0; BLOCK]; 3];
        for row in 0..BLOCK {
            let code = rows.codes[row] as usize;
            above[row] = eta[0][row] - limits[code + 1];
            below[row] = limits[code] - eta[0][row];
            inverse_probabilities[row] = 1.0 + self.gap_slopes[code];
        }
        let loglik;
        (loglik, self.tails) = vectorised(
            #[inline(always)]
            move || {
                let mut log_probabilities = [0.0; BLOCK];
                for row in 0..BLOCK {
                    // The cap prevents overflow. Past it, the log probability is linear.
                    let capped = [above[row].min(300.0), below[row].min(300.0)];
                    let excess = (above[row].max(300.0) - 300.0) + (below[row].max(300.0) - 300.0);
                    let odds = [simd::exp(capped[0]), simd::exp(capped[1])];
                    above[row] = odds[0] / (1.0 + odds[0]);
                    below[row] = odds[1] / (1.0 + odds[1]);
                    log_probabilities[row] =
                        -excess - simd::ln(inverse_probabilities[row] * (1.0 + odds[0]) * (1.0 + odds[1]));
                }
                (dot(&rows.weights, &log_probabilities), [above, below])
            },
        );
        scores.fill([0.0; BLOCK]);
        for row in 0..BLOCK {
            let (code, weight) = (rows.codes[row] as usize, rows.weights[row]);
            let (above, below) = (self.tails[0][row], self.tails[1][row]);
            if code < scores.len() {
                scores[code][row] = weight * (above + self.gap_slopes[code]);
            }
            scores[code.saturating_sub(1)][row] = -weight * (below + self.gap_slopes[code]);
            // Written last, since cutpoint 0 is no parameter.
            scores[0][row] = weight * (below - above);
        }
        loglik
    }

    fn fill_curvature(&self, rows: &Rows, first: usize, second: usize, out: &mut Lane) -> bool {
        if first > 0 && second > first + 1 {
            return false;
        }
        for row in 0..BLOCK {
            let code = rows.codes[row] as usize;
            let [above, below] = [0, 1].map(|side| self.tails[side][row] * (1.0 - self.tails[side][row]));
            let gap = self.gap_slopes[code] * (1.0 + self.gap_slopes[code]);
            // The derivatives of the row's upper and lower latent limits in each parameter.
            let [(upper_first, lower_first), (upper_second, lower_second)] = [first, second].map(|index| {
                if index == 0 {
                    (-1.0, -1.0)
                } else {
                    (f64::from(index == code), f64::from(index + 1 == code))
                }
            });
            out[row] = rows.weights[row]
                * (above * upper_first * upper_second
                    + below * lower_first * lower_second
                    + gap * (upper_first - lower_first) * (upper_second - lower_second));
        }
        true
    }

    fn compute_quantiles(&mut self, eta: &[Lane], cutpoints: &[f64], uniforms: &Lane) -> [usize; BLOCK] {
        std::array::from_fn(|row| {
            let latent = eta[0][row] + (uniforms[row] / (1.0 - uniforms[row])).ln();
            usize::from(latent > 0.0) + cutpoints.partition_point(|&cutpoint| cutpoint < latent)
        })
    }
}
