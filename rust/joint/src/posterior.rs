//! The likelihood with its priors, or with the baseline's penalty alone.

use epiknot_numerics::Control;
use ndarray::{Array1, Array2, aview1};

use super::likelihood::Model;
use super::log_density::{HeavyTail, LogDensity, WhiteningTransform};

/// The density of `rows * parameters - means`: standard normal, or normal with a gamma precision.
pub struct LinearPrior {
    pub rows: Vec<Vec<f64>>,
    pub means: Vec<f64>,
    /// The shape and rate of the precision, which is integrated out.
    pub precision: Option<(f64, f64)>,
}

/// Gamma priors on sigma and the random effects' SDs, and an LKJ prior on their correlations.
#[derive(Clone, Copy)]
pub struct VariancePrior {
    pub shape: f64,
    pub sigma_mean: f64,
    pub sd_mean: f64,
    pub concentration: f64,
}

/// A volume-preserving reparameterisation that removes a curved ridge: it shifts `shifted_indices` by a
/// quadratic in the other coordinates. With `d = position - centre`, each term adds `(lead . d) * (rows * d)`.
#[derive(Default)]
pub struct Shear {
    pub centre: Vec<f64>,
    pub shifted_indices: Vec<usize>,
    pub terms: Vec<(Vec<f64>, Vec<Vec<f64>>)>,
}

/// With a variance prior, a row of the factor is sampled as `w, log sd`, and stands for
/// `sd * (sinh w, 1) / |(sinh w, 1)|`. Without one it is untransformed, so that a variance can be zero.
pub struct Posterior {
    pub model: Model,
    pub linear: Vec<LinearPrior>,
    pub variances: Option<VariancePrior>,
    pub shear: Shear,
    pub correction: Option<QuadraticCorrection>,
}

/// `slope . x + x' curvature x / 2`, where `x = whitening * (position - centre)`.
pub struct QuadraticCorrection {
    pub centre: Array1<f64>,
    pub whitening: Array2<f64>,
    pub slope: Array1<f64>,
    pub curvature: Array2<f64>,
}

impl QuadraticCorrection {
    fn add_log_density(&self, position: &[f64], gradient: &mut [f64]) -> f64 {
        let x = self.whitening.dot(&(&aview1(position) - &self.centre));
        let curvature_term = self.curvature.dot(&x);
        let slopes = (&self.slope + &curvature_term).dot(&self.whitening);
        gradient.iter_mut().zip(slopes.iter()).for_each(|(sum, slope)| *sum += slope);
        x.dot(&self.slope) + 0.5 * x.dot(&curvature_term)
    }
}

impl Shear {
    fn project(&self, row: &[f64], position: &[f64]) -> f64 {
        row.iter()
            .zip(position)
            .zip(&self.centre)
            .map(|((weight, coordinate), centre)| weight * (coordinate - centre))
            .sum()
    }

    fn apply(&self, position: &[f64]) -> Vec<f64> {
        let mut shifted = position.to_vec();
        for (lead, rows) in &self.terms {
            let lead_value = self.project(lead, position);
            for (&shifted_index, row) in self.shifted_indices.iter().zip(rows) {
                shifted[shifted_index] += lead_value * self.project(row, position);
            }
        }
        shifted
    }

    /// The leads and rows are zero at `shifted_indices`, so the gradient there does not change.
    fn backpropagate(&self, position: &[f64], gradient: &mut [f64]) {
        for (lead, rows) in &self.terms {
            let (lead_value, mut lead_gradient) = (self.project(lead, position), 0.0);
            for (&shifted_index, row) in self.shifted_indices.iter().zip(rows) {
                let slope = gradient[shifted_index];
                lead_gradient += slope * self.project(row, position);
                gradient.iter_mut().zip(row).for_each(|(sum, weight)| *sum += slope * lead_value * weight);
            }
            gradient.iter_mut().zip(lead).for_each(|(sum, weight)| *sum += lead_gradient * weight);
        }
    }
}

impl LinearPrior {
    /// The power and rate of the density, if its precision is integrated out.
    fn get_tail_parameters(&self) -> Option<(f64, f64)> {
        self.precision.map(|(shape, rate)| (shape + 0.5 * self.rows.len() as f64, rate))
    }

    fn add_log_density(&self, parameters: &[f64], gradient: &mut [f64]) -> f64 {
        let inner =
            |row: &[f64]| row.iter().zip(parameters).map(|(weight, value)| weight * value).sum::<f64>();
        let residuals: Vec<f64> =
            self.rows.iter().zip(&self.means).map(|(row, mean)| inner(row) - mean).collect();
        let half_squares = 0.5 * residuals.iter().map(|residual| residual * residual).sum::<f64>();
        let (value, precision) = self.get_tail_parameters().map_or((-half_squares, 1.0), |(power, rate)| {
            (-power * (half_squares / rate).ln_1p(), power / (rate + half_squares))
        });
        for (row, residual) in self.rows.iter().zip(residuals) {
            gradient.iter_mut().zip(row).for_each(|(slope, weight)| *slope -= precision * residual * weight);
        }
        value
    }
}

impl VariancePrior {
    fn add_gamma_prior(&self, log_sd: f64, mean: f64, slope: &mut f64) -> f64 {
        let ratio = log_sd.exp() / mean;
        *slope += self.shape * (1.0 - ratio);
        self.shape * (ratio.ln() - ratio)
    }

    /// Turns the gradient in a row of the factor into that in the sampled `row`, and adds the prior.
    fn add_row_prior(&self, effect_count: usize, row: &[f64], factor: &[f64], gradient: &mut [f64]) -> f64 {
        let last = row.len() - 1;
        let square = 1.0 + row[..last].iter().map(|w| w.sinh().powi(2)).sum::<f64>();
        let radial: f64 = gradient.iter().zip(factor).map(|(slope, entry)| slope * entry).sum();
        let power = effect_count as f64 + 2.0 * self.concentration - 1.0;
        let mut value = -0.5 * power * square.ln();
        for (slope, w) in gradient.iter_mut().zip(&row[..last]) {
            *slope = (*slope * factor[last] - (radial + power) * w.sinh() / square) * w.cosh() + w.tanh();
            value += w.cosh().ln();
        }
        gradient[last] = radial;
        value + self.add_gamma_prior(row[last], self.sd_mean, &mut gradient[last])
    }
}

impl Posterior {
    fn iterate_factor_rows(&self, parameters: usize) -> impl Iterator<Item = std::ops::Range<usize>> {
        let first = self.model.marker.get_sigma_index(parameters) + 1;
        (0..self.model.marker.effect_count)
            .map(move |row| first + row * (row + 1) / 2..first + (row + 1) * (row + 2) / 2)
    }

    /// The likelihood's parameters at a sampled position.
    pub fn compute_parameters(&self, position: &[f64]) -> Vec<f64> {
        let mut parameters = self.shear.apply(position);
        for row in self.iterate_factor_rows(position.len()).filter(|_| self.variances.is_some()) {
            let (diagonal, others) = parameters[row].split_last_mut().expect("a row holds its diagonal");
            others.iter_mut().for_each(|w| *w = w.sinh());
            *diagonal = diagonal.exp() / (1.0 + others.iter().map(|v| v * v).sum::<f64>()).sqrt();
            others.iter_mut().for_each(|v| *v *= *diagonal);
        }
        parameters
    }

    /// The posterior as a target whose evaluations end early, with NaN, once `control` has been stopped.
    pub fn with_control<'a>(&'a self, control: &'a Control) -> InterruptiblePosterior<'a> {
        InterruptiblePosterior { posterior: self, control }
    }

    fn evaluate(
        &self,
        position: &[f64],
        gradient: &mut [f64],
        with_gradient: bool,
        threaded: bool,
        control: &Control,
    ) -> f64 {
        let parameters = self.compute_parameters(position);
        let mut value = self.model.log_likelihood(&parameters, gradient, with_gradient, threaded, control);
        value += self.linear.iter().map(|prior| prior.add_log_density(&parameters, gradient)).sum::<f64>();
        if let Some(prior) = self.variances {
            let sigma = self.model.marker.get_sigma_index(position.len());
            value += prior.add_gamma_prior(position[sigma], prior.sigma_mean, &mut gradient[sigma]);
            for row in self.iterate_factor_rows(position.len()) {
                let effect_count = self.model.marker.effect_count;
                value += prior.add_row_prior(
                    effect_count,
                    &position[row.clone()],
                    &parameters[row.clone()],
                    &mut gradient[row],
                );
            }
        }
        self.shear.backpropagate(position, gradient);
        value
            + self
                .correction
                .as_ref()
                .map_or(0.0, |correction| correction.add_log_density(position, gradient))
    }
}

pub struct InterruptiblePosterior<'a> {
    posterior: &'a Posterior,
    control: &'a Control,
}

impl LogDensity for InterruptiblePosterior<'_> {
    fn log_density(&self, position: &[f64], gradient: &mut [f64], threaded: bool) -> f64 {
        self.posterior.evaluate(position, gradient, true, threaded, self.control)
    }

    fn compute_value(&self, position: &[f64], threaded: bool) -> f64 {
        self.posterior.evaluate(position, &mut vec![0.0; position.len()], false, threaded, self.control)
    }

    fn get_heavy_tails(&self, transform: &WhiteningTransform) -> Vec<HeavyTail> {
        let build_tail = |prior: &LinearPrior| {
            let (power, rate) = prior.get_tail_parameters()?;
            let rows =
                Array2::from_shape_fn((prior.rows.len(), transform.centre.len()), |(i, j)| prior.rows[i][j]);
            let offset = rows.dot(&transform.centre) - aview1(&prior.means);
            Some(HeavyTail { offset, rows: rows.dot(&transform.factor), power, rate })
        };
        self.posterior.linear.iter().filter_map(build_tail).collect()
    }
}
