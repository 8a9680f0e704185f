//! The Box-Cox scale on which residuals are exchanged between rows.

use epiknot_numerics::random::Stream;
use epiknot_numerics::{Control, Result};

use crate::design::compute_mean_and_sd;
use crate::linear::{Regression, draw_index};

#[derive(Clone, Copy, PartialEq)]
pub enum Scale {
    Identity,
    SquareRoot,
    Log,
}

impl Scale {
    pub fn transform(self, value: f64) -> f64 {
        match self {
            Self::Identity => value,
            Self::SquareRoot => 2.0 * value.sqrt(),
            Self::Log => value.ln(),
        }
    }

    fn compute_derivative(self, value: f64) -> f64 {
        match self {
            Self::Identity => 1.0,
            Self::SquareRoot => value.sqrt().recip(),
            Self::Log => value.recip(),
        }
    }

    /// Adds `shift` to `value` on this scale.
    ///
    /// Above the observed range the inverse transformation continues along its tangent, so that an outlying
    /// predictor is not exponentiated. Below the range of a positive column it approaches 0 along a hyperbola.
    pub fn shift_value(self, value: f64, shift: f64, [minimum, maximum]: [f64; 2]) -> f64 {
        let shifted = self.transform(value) + shift;
        let (excess, deficit) = (shifted - self.transform(maximum), self.transform(minimum) - shifted);
        if excess > 0.0 {
            return maximum + excess / self.compute_derivative(maximum);
        }
        if deficit > 0.0 && minimum > 0.0 {
            return minimum / (1.0 + deficit / (minimum * self.compute_derivative(minimum)));
        }
        match self {
            Self::Identity => shifted,
            Self::SquareRoot => 0.25 * shifted * shifted,
            Self::Log => shifted.exp(),
        }
    }

    /// Returns the transformed `values` minus their mean.
    pub fn transform_and_centre(self, values: &[f64]) -> Vec<f64> {
        let mut transformed: Vec<f64> = values.iter().map(|&value| self.transform(value)).collect();
        let mean = transformed.iter().sum::<f64>() / values.len() as f64;
        transformed.iter_mut().for_each(|value| *value -= mean);
        transformed
    }

    /// Draws the scale of `observed` in proportion to its likelihood.
    ///
    /// Donors' residuals need not be normal, so the likelihood uses their estimated density: skewed errors around
    /// a linear mean are no evidence for a transformation.
    pub fn draw(
        regression: &Regression,
        observed: &[f64],
        stream: &mut Stream,
        control: &Control,
    ) -> Result<Self> {
        const CANDIDATES: [Scale; 3] = [Scale::Identity, Scale::SquareRoot, Scale::Log];
        if observed.iter().any(|&value| value <= 0.0) {
            return Ok(Self::Identity);
        }
        let mut logliks = Vec::new();
        for scale in CANDIDATES {
            let mut residuals = scale.transform_and_centre(observed);
            let products = regression.compute_products(&residuals);
            // The candidates use the same random numbers.
            let posterior = regression.fit(&regression.gram, &products, &mut stream.clone(), control)?;
            let means = regression.predict(&posterior.compute_mean());
            residuals
                .iter_mut()
                .zip(regression.fit_rows)
                .for_each(|(value, &row)| *value -= means[row as usize]);
            let log_jacobian: f64 = observed.iter().map(|&value| scale.compute_derivative(value).ln()).sum();
            // The evidence has the residual degrees of freedom, so the other terms are weighted to match.
            let row_terms = log_jacobian / observed.len() as f64 - estimate_standardised_entropy(residuals);
            logliks.push(posterior.log_evidence + posterior.df * row_terms);
        }
        stream.jump();
        Ok(CANDIDATES[draw_index(&logliks, stream).0])
    }
}

/// The entropy of `values` over their SD, from spacings of order sqrt(n) (Vasicek 1976; Ebrahimi et al. 1994).
fn estimate_standardised_entropy(mut values: Vec<f64>) -> f64 {
    let (count, sd) = (values.len(), compute_mean_and_sd(&values).1);
    values.sort_unstable_by(f64::total_cmp);
    let compute_log_spacing = |index: usize| {
        let (first, last) = (index.saturating_sub(count.isqrt()), (index + count.isqrt()).min(count - 1));
        let inverse_density = (values[last] - values[first]) / sd * count as f64 / (last - first) as f64;
        // Tied residuals have no density.
        inverse_density.max(1.0 / count as f64).ln()
    };
    (0..count).map(compute_log_spacing).sum::<f64>() / count as f64
}
