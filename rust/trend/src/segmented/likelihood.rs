//! The likelihood of a series' response, given its linear predictor.

use std::f64::consts::TAU;

use super::data::{Data, Series};
use super::family::Family;
use crate::censored_count::{CountBounds, compute_missing_fraction};
use crate::optimise::minimise;
use epiknot_distributions::families::counts::{
    Binomial, Poisson, binomial_kernel, negative_binomial_kernel, poisson_kernel,
};
use epiknot_distributions::families::{Distribution, Point};
use epiknot_numerics::autodiff::{Dual1, Real};
use epiknot_numerics::linalg::dot;
use epiknot_numerics::simd::{self, vectorised};
use epiknot_numerics::special::Link;
use epiknot_numerics::special::gamma::{ln_gamma, ln_gamma_ratio};
use epiknot_numerics::{Error, Result};

/// The variance ratio is searched as the log of it times the mean group weight. From here on, it is large
/// enough to need sums of squares that do not cancel.
const LARGE_LOG_RATIO: f64 = 17.0;
/// Above this, the intercept's information is lost to rounding in the least squares solver.
const MAX_LOG_RATIO: f64 = 23.0;

/// A floor on a censored row's information, which is a difference of nearly equal terms.
const MIN_CENSORED_INFORMATION: f64 = 1e-10;

/// How well a linear predictor fits.
#[derive(Clone, Copy)]
pub struct FitQuality {
    /// NaN for the negative binomial, whose deviance costs more and is seldom needed.
    pub deviance: f64,
    /// Minus twice the log-likelihood, except for a constant.
    pub objective: f64,
    /// The negative binomial's sigma, or the random intercept's variance over the error's.
    pub nuisance: f64,
}

pub struct Likelihood {
    pub family: Family,
    /// A normal response has its offset taken off, and is in units of `unit`.
    y: Vec<f64>,
    pub weights: Vec<f64>,
    trials: Vec<f64>,
    offset: Vec<f64>,
    pub level: f64,
    pub unit: f64,
    /// A normal deviance in the series' original units is this times the scaled one.
    pub deviance_unit: f64,
    /// Smaller deviances, and smaller changes in the objective, are rounding.
    pub rounding: f64,
    /// The scale of the objective where that is below 1, as it is if the weights or the counts are tiny.
    pub objective_unit: f64,
    saturated: f64,
    /// A negative binomial's distinct counts, each with its total weight.
    count_weights: Vec<(f64, f64)>,
    /// The index and bounds of each censored row. Its `y` is the lower bound, whose terms these correct.
    censored_rows: Vec<(usize, CountBounds)>,
}

impl Likelihood {
    pub fn new(series: &Series, family: Family) -> Self {
        let count = series.y.len();
        let offset = |row: usize| series.offset.map_or(0.0, |offset| offset[row]);
        let exposure = |row: usize| series.exposure.map_or(1.0, |exposure| exposure[row]);
        let (mut y, mut level, mut unit, mut max_sqrt_weight) = (series.y.to_vec(), 0.0, 1.0, 1.0);
        let (mut offsets, mut trials) = (Vec::new(), Vec::new());
        if family == Family::Normal {
            level = y[0] - offset(0);
            y.iter_mut().enumerate().for_each(|(row, y)| *y = *y - offset(row) - level);
            unit = Some(y.iter().fold(0.0, |largest, y| y.abs().max(largest)))
                .filter(|&largest| largest > 0.0)
                .unwrap_or(1.0);
            y.iter_mut().for_each(|y| *y /= unit);
            max_sqrt_weight = series.sqrt_weight.iter().copied().fold(0.0, f64::max);
        } else {
            let binomial = family == Family::Binomial;
            offsets =
                (0..count).map(|row| offset(row) + if binomial { 0.0 } else { exposure(row).ln() }).collect();
            trials = (0..count).map(exposure).collect();
        }
        let weights =
            series.sqrt_weight.iter().map(|sqrt_weight| (sqrt_weight / max_sqrt_weight).powi(2)).collect();
        let deviance_unit = (unit * max_sqrt_weight).powi(2);
        let mut likelihood = Self {
            family,
            y,
            weights,
            trials,
            offset: offsets,
            level,
            unit,
            deviance_unit,
            rounding: 0.0,
            objective_unit: 1.0,
            saturated: 0.0,
            count_weights: Vec::new(),
            censored_rows: (series.count_bounds.unwrap_or_default().iter())
                .map(|&bounds| CountBounds::from(bounds))
                .enumerate()
                .filter(|(_, bounds)| bounds.is_censored())
                .collect(),
        };
        let rows = series.y.iter().zip(&likelihood.weights);
        likelihood.rounding = match family {
            Family::Normal => rows.map(|(y, weight)| weight * (1e-13 * y / unit).powi(2)).sum(),
            _ => rows.map(|(y, weight)| 1e-14 * weight * (1.0 + y)).sum(),
        };
        if family != Family::Normal {
            likelihood.objective_unit = dot(series.y, &likelihood.weights).min(1.0);
        }
        likelihood.saturated = likelihood.sum_saturated_kernel(1.0);
        if family == Family::NegativeBinomial {
            let mut rows: Vec<(f64, f64)> =
                series.y.iter().copied().zip(likelihood.weights.clone()).collect();
            rows.sort_by(|a, b| a.0.total_cmp(&b.0));
            let runs = rows.chunk_by(|a, b| a.0 == b.0);
            likelihood.count_weights =
                runs.map(|run| (run[0].0, run.iter().map(|row| row.1).sum())).collect();
        }
        likelihood
    }

    /// Makes a linear predictor part of the offset, so that later ones are small.
    pub fn add_to_offset(&mut self, eta: &[f64]) {
        match self.family {
            Family::Normal => self.y.iter_mut().zip(eta).for_each(|(y, eta)| *y -= eta),
            _ => self.offset.iter_mut().zip(eta).for_each(|(offset, eta)| *offset += eta),
        }
    }

    /// The link of each response, once `padding` is added to the events and to any non-events.
    fn compute_empirical_link(&self, row: usize, padding: f64) -> f64 {
        let failures =
            if self.family == Family::Binomial { self.trials[row] - self.y[row] + padding } else { 1.0 };
        ((self.y[row] + padding) / failures).ln()
    }

    /// A linear predictor to start from.
    pub fn compute_initial_predictor(&self) -> Vec<f64> {
        match self.family {
            Family::Normal => self.y.clone(),
            _ => self.compute_saturated_predictor(0.5),
        }
    }

    /// The linear predictor that fits each row best, once `padding` is added to its events.
    fn compute_saturated_predictor(&self, padding: f64) -> Vec<f64> {
        let mut eta: Vec<f64> = (0..self.offset.len())
            .map(|row| self.compute_empirical_link(row, padding) - self.offset[row])
            .collect();
        for &(row, bounds) in &self.censored_rows {
            eta[row] = (bounds.compute_saturated_mean() + padding).ln() - self.offset[row];
        }
        eta
    }

    /// What the censored rows add to the log-likelihood of their lower bounds.
    fn sum_censored_terms<T: Real>(&self, eta: &[f64], ln_sigma: T) -> T {
        let ln_sigma = (self.family == Family::NegativeBinomial).then_some(ln_sigma);
        self.censored_rows.iter().fold(T::constant(0.0), |sum, &(row, bounds)| {
            sum + bounds.compute_log_ratio(T::constant(eta[row] + self.offset[row]), ln_sigma)
                * self.weights[row]
        })
    }

    /// The score and the observed information of a censored row of unit weight.
    fn differentiate_censored_row(&self, bounds: CountBounds, ln_mean: f64, ln_sigma: f64) -> (f64, f64) {
        let (ln_mean, point) = (Dual1::variable(ln_mean, 0), Point { y: bounds.lower, trials: 1.0 });
        let overdispersion = (self.family == Family::NegativeBinomial).then(|| Dual1::constant(ln_sigma));
        let loglik = Self::evaluate_kernel(self.family, point, ln_mean, ln_sigma)
            + bounds.compute_log_ratio(ln_mean, overdispersion);
        (loglik.gradient[0], -loglik.hessian[0])
    }

    /// What the sum of squared Pearson residuals lacks because rows are censored.
    pub fn compute_missing_sse(&self, eta: &[f64], sigma: f64) -> f64 {
        let fractions = self.censored_rows.iter().map(|&(row, bounds)| {
            let ln_mean = eta[row] + self.offset[row];
            let information = self.differentiate_censored_row(bounds, ln_mean, sigma.ln()).1;
            self.weights[row] * compute_missing_fraction(information, ((-ln_mean).exp() + sigma).recip())
        });
        fractions.sum()
    }

    #[inline(always)]
    fn evaluate_kernel<T: Real>(family: Family, point: Point, eta: T, ln_sigma: f64) -> T {
        match family {
            Family::Binomial => binomial_kernel(point, Link::Logit, eta),
            Family::NegativeBinomial => negative_binomial_kernel(point.y, eta, T::constant(ln_sigma)),
            _ => poisson_kernel(point.y, eta),
        }
    }

    /// Each row's value of `of(family, response, linear predictor with its offset)`, times its weight.
    #[inline(always)]
    fn map_weighted_rows(&self, eta: &[f64], of: impl Fn(Family, Point, f64) -> f64) -> Vec<f64> {
        let count = eta.len();
        let mut values = self.weights[..count].to_vec();
        let (y, trials, offset) = (&self.y[..count], &self.trials[..count], &self.offset[..count]);
        // A loop for each family, so that each is free of branches.
        macro_rules! fill {
            ($family:expr) => {
                for row in 0..count {
                    values[row] *=
                        of($family, Point { y: y[row], trials: trials[row] }, eta[row] + offset[row]);
                }
            };
        }
        vectorised(
            #[inline(always)]
            || match self.family {
                Family::Binomial => fill!(Family::Binomial),
                Family::NegativeBinomial => fill!(Family::NegativeBinomial),
                _ => fill!(Family::Poisson),
            },
        );
        values
    }

    fn sum_kernel(&self, eta: &[f64], sigma: f64) -> f64 {
        let ln_sigma = sigma.ln();
        self.map_weighted_rows(
            eta,
            #[inline(always)]
            |family, point, eta| Self::evaluate_kernel(family, point, eta, ln_sigma),
        )
        .iter()
        .sum::<f64>()
            + self.sum_censored_terms(eta, ln_sigma)
    }

    fn sum_saturated_kernel(&self, sigma: f64) -> f64 {
        self.sum_kernel(&self.compute_saturated_predictor(1e-100), sigma)
    }

    /// The weights and residuals of the least squares problem that Fisher scoring solves at `eta`.
    pub fn linearise(&self, eta: &[f64], nuisance: f64) -> (Vec<f64>, Vec<f64>) {
        if self.family == Family::Normal {
            return (self.weights.clone(), self.y.iter().zip(eta).map(|(y, eta)| y - eta).collect());
        }
        let ln_sigma = nuisance.ln();
        // The curvature is linear in the response, so its expectation is its value at the mean.
        let mut weights = self.map_weighted_rows(
            eta,
            #[inline(always)]
            |family, point, eta| {
                let y = if family == Family::Binomial {
                    point.trials / (1.0 + simd::exp(-eta))
                } else {
                    simd::exp(eta)
                };
                (-Self::evaluate_kernel(family, Point { y, ..point }, Dual1::variable(eta, 0), ln_sigma)
                    .hessian[0])
                    .max(1e-100)
            },
        );
        let mut residuals = self.map_weighted_rows(
            eta,
            #[inline(always)]
            |family, point, eta| {
                Self::evaluate_kernel(family, point, Dual1::variable(eta, 0), ln_sigma).gradient[0]
            },
        );
        for &(row, bounds) in &self.censored_rows {
            let (score, information) =
                self.differentiate_censored_row(bounds, eta[row] + self.offset[row], ln_sigma);
            residuals[row] = self.weights[row] * score;
            weights[row] = self.weights[row] * information.max(MIN_CENSORED_INFORMATION);
        }
        residuals.iter_mut().zip(&weights).for_each(|(slope, weight)| *slope /= weight);
        (weights, residuals)
    }

    /// The fit of `eta` with the best nuisance parameter, optimised from the starting value `nuisance`.
    pub fn evaluate_fit(&self, data: &Data, eta: &[f64], nuisance: f64) -> FitQuality {
        match self.family {
            Family::Normal => self.evaluate_normal_fit(data, eta),
            Family::NegativeBinomial => {
                let (nuisance, loglik) = self.estimate_sigma(eta, nuisance);
                FitQuality { deviance: f64::NAN, objective: -2.0 * loglik, nuisance }
            }
            _ => {
                let objective = 2.0 * (self.saturated - self.sum_kernel(eta, 1.0));
                FitQuality { deviance: objective.max(0.0), objective, nuisance: 0.0 }
            }
        }
    }

    pub fn compute_deviance(&self, eta: &[f64], quality: &FitQuality) -> f64 {
        if self.family != Family::NegativeBinomial {
            return quality.deviance * self.deviance_unit;
        }
        (2.0 * (self.sum_saturated_kernel(quality.nuisance) - self.sum_kernel(eta, quality.nuisance)))
            .max(0.0)
    }

    fn evaluate_normal_fit(&self, data: &Data, eta: &[f64]) -> FitQuality {
        let residual = |row: usize| self.y[row] - eta[row];
        let squares: f64 = (0..eta.len()).map(|row| self.weights[row] * residual(row).powi(2)).sum();
        let (totals, sums) = (
            data.sum_by_group(|row| self.weights[row]),
            data.sum_by_group(|row| self.weights[row] * residual(row)),
        );
        // Groups mostly share a few sizes, which then share a logarithm.
        let mut sizes = totals.clone();
        sizes.sort_unstable_by(f64::total_cmp);
        let build_quality = |ratio: f64, deviance: f64| {
            let log_determinant: f64 =
                sizes.chunk_by(|a, b| a == b).map(|run| run.len() as f64 * (ratio * run[0]).ln_1p()).sum();
            let objective = eta.len() as f64 * deviance.max(self.rounding).max(1e-300).ln() + log_determinant;
            FitQuality { deviance, objective, nuisance: ratio }
        };
        let evaluate = |ratio: f64| {
            let mut deviance = squares;
            for (total, sum) in totals.iter().zip(&sums) {
                deviance -= ratio / (1.0 + ratio * total) * sum * sum;
            }
            build_quality(ratio, deviance)
        };
        if totals.is_empty() {
            return evaluate(0.0);
        }
        let inverse_size = totals.len() as f64 / totals.iter().sum::<f64>();
        let to_ratio = |log_ratio: f64| inverse_size * log_ratio.exp();
        let log_ratio = minimise(-12.0, LARGE_LOG_RATIO + 1.0, 1e-6, |x| evaluate(to_ratio(x)).objective);
        if log_ratio < LARGE_LOG_RATIO {
            let (best, at_zero) = (evaluate(to_ratio(log_ratio)), evaluate(0.0));
            return if best.objective < at_zero.objective { best } else { at_zero };
        }
        // Subtracting from `squares` now cancels, so add the sums of squares within and between groups.
        let within_squares: f64 = (data.groups.iter().map(|&group| group as usize).enumerate())
            .map(|(row, group)| self.weights[row] * (residual(row) - sums[group] / totals[group]).powi(2))
            .sum();
        let evaluate_large = |log_ratio: f64| {
            let ratio = to_ratio(log_ratio);
            let between =
                totals.iter().zip(&sums).map(|(total, sum)| sum * sum / (total * (1.0 + ratio * total)));
            build_quality(ratio, within_squares + between.sum::<f64>())
        };
        evaluate_large(minimise(LARGE_LOG_RATIO - 1.0, MAX_LOG_RATIO + 1.0, 1e-6, |x| {
            evaluate_large(x).objective
        }))
    }

    /// Fails if the random intercept's variance ratio is past [`MAX_LOG_RATIO`], where it may be a search bound.
    pub fn validate_variance_ratio(&self, data: &Data, quality: &FitQuality) -> Result<()> {
        if self.family != Family::Normal || data.group_count == 0 {
            return Ok(());
        }
        let max_ratio = MAX_LOG_RATIO.exp() * data.group_count as f64 / self.weights.iter().sum::<f64>();
        if quality.nuisance <= max_ratio {
            return Ok(());
        }
        Err(Error::Convergence(format!(
            "The random intercept's SD is over {:.0} times the residual SD, so their ratio cannot be estimated: \
             the model fits almost exactly within each level of groups=. Check that column, or subtract each \
             group's intercept from the response and leave groups= out.",
            max_ratio.sqrt()
        )))
    }

    /// Newton's method in ln(sigma), with bisection if a step leaves the bracket of the score's sign change.
    /// Returns sigma and the log-likelihood, which is NaN if the iteration does not converge.
    fn estimate_sigma(&self, eta: &[f64], from: f64) -> (f64, f64) {
        let floor = (1e-8 / self.count_weights[self.count_weights.len() - 1].0.max(1.0)).ln();
        let (mut ln_sigma, mut low, mut high) = (from.ln().max(floor), f64::NEG_INFINITY, f64::INFINITY);
        for _ in 0..200 {
            let loglik = self.compute_sigma_loglik(eta, ln_sigma);
            let (slope, curvature) = (loglik.gradient[0], loglik.hessian[0]);
            if !(slope + curvature).is_finite() {
                break;
            }
            *(if slope > 0.0 { &mut low } else { &mut high }) = ln_sigma;
            let step = if curvature < 0.0 { (-slope / curvature).clamp(-2.0, 2.0) } else { slope.signum() };
            let next = (ln_sigma + step).max(floor);
            if (next - ln_sigma).abs().min(high - low) < 1e-7 {
                return (ln_sigma.exp(), loglik.value);
            }
            ln_sigma = if low < next && next < high { next } else { low.midpoint(high) };
        }
        (ln_sigma.exp(), f64::NAN)
    }

    /// The negative binomial log-likelihood except for its factorials, with its derivatives in ln(sigma).
    fn compute_sigma_loglik(&self, eta: &[f64], ln_sigma: f64) -> Dual1 {
        let (count, sigma) = (eta.len(), Dual1::variable(ln_sigma, 0));
        let (y, weights, offset) = (&self.y[..count], &self.weights[..count], &self.offset[..count]);
        let (mut values, mut slopes, mut curvatures) = (vec![0.0; count], vec![0.0; count], vec![0.0; count]);
        vectorised(
            #[inline(always)]
            || {
                for row in 0..count {
                    let term =
                        negative_binomial_kernel(y[row], Dual1::constant(eta[row] + offset[row]), sigma);
                    (values[row], slopes[row], curvatures[row]) =
                        (term.value, term.gradient[0], term.hessian[0]);
                }
            },
        );
        let mut total = Dual1::constant(dot(&values, weights));
        (total.gradient[0], total.hessian[0]) = (dot(&slopes, weights), dot(&curvatures, weights));
        let (total, size) = (total + self.sum_censored_terms(eta, sigma), (-sigma).exp());
        self.count_weights.iter().fold(total, |sum, &(y, weight)| sum + ln_gamma_ratio(size, y) * weight)
    }

    fn sum_weighted_rows<T: Real>(&self, eta: &[f64], of: impl Fn(Point, f64) -> T) -> T {
        eta.iter().enumerate().fold(T::constant(0.0), |sum, (row, eta)| {
            sum + of(Point { y: self.y[row], trials: self.trials[row] }, eta + self.offset[row])
                * self.weights[row]
        })
    }

    /// What turns minus half the objective into the log-likelihood; a quasi-likelihood has none.
    pub fn compute_loglik_constant(&self, eta: &[f64], quality: &FitQuality) -> f64 {
        match self.family {
            Family::Normal => {
                let count = eta.len() as f64;
                let log_weights: f64 =
                    self.weights.iter().filter(|&&weight| weight != 1.0).map(|weight| weight.ln()).sum();
                0.5 * (log_weights - count * ((TAU / count).ln() + 1.0)) - count * self.unit.ln()
            }
            Family::QuasiPoisson => f64::NAN,
            Family::NegativeBinomial => {
                -self.count_weights.iter().map(|&(y, weight)| weight * ln_gamma(y + 1.0)).sum::<f64>()
            }
            Family::Poisson => {
                self.sum_weighted_rows(eta, |point, eta| Poisson::log_density(point, [eta; 3]))
                    + self.sum_censored_terms(eta, 0.0)
                    + 0.5 * quality.objective
            }
            Family::Binomial => {
                self.sum_weighted_rows(eta, |point, eta| Binomial::<0>::log_density(point, [eta; 3]))
                    + 0.5 * quality.objective
            }
        }
    }
}
