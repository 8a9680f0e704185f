//! Converts a fit to the series' original units.

use super::data::Series;
use super::family::Family;
use super::inference::Covariance;
use super::model::{Model, State};
use super::working::Curve;
use crate::fit::Fit;

impl Model<'_> {
    /// Turns changes in the scaled lines and coefficients into the series' original units.
    fn rescale(&self, values: &mut [f64]) {
        let (lines, coefficients) = values.split_at_mut(values.len() - self.data.covariates.len());
        let mut shift = 0.0;
        for (coefficient, covariate) in coefficients.iter_mut().zip(&self.data.covariates) {
            *coefficient *= self.likelihood.unit / covariate.unit;
            shift += *coefficient * covariate.centre;
        }
        for [value, slope] in lines.as_chunks_mut().0 {
            (*value, *slope) =
                (*value * self.likelihood.unit - shift, *slope * self.likelihood.unit / self.data.span);
        }
    }

    /// A curve's knots, lines and coefficients in the series' original units.
    pub fn convert_estimates(&self, curve: &Curve, series: &Series) -> Fit {
        let [start, slope] = self.straight.lines[0];
        let lines = curve.lines.iter().enumerate().flat_map(|(index, line)| {
            [line[0] + start + slope * self.data.get_segment(&curve.knots, index).1, line[1] + slope]
        });
        let coefficients = curve
            .coefficients
            .iter()
            .zip(&self.straight.coefficients)
            .map(|(value, straight)| value + straight);
        let mut values: Vec<f64> = lines.chain(coefficients).collect();
        self.rescale(&mut values);
        let covariate_coefficients = values.split_off(2 * curve.lines.len());
        let lines = values
            .as_chunks()
            .0
            .iter()
            .map(|[value, slope]| [value + self.likelihood.level, *slope])
            .collect();
        let knots = match self.fixed_knots {
            [] => curve.knots.iter().map(|knot| self.data.get_location(knot, series.x)).collect(),
            fixed => fixed.to_vec(),
        };
        Fit { knots, lines, covariate_coefficients, ..Fit::default() }
    }

    pub fn compute_deviance(&self, state: &State) -> f64 {
        if self.is_perfect(state) {
            0.0
        } else {
            self.likelihood.compute_deviance(&state.eta, &state.quality)
        }
    }

    /// The fit, except for its log-likelihood and the models compared.
    pub fn build_fit(&self, state: &State, series: &Series) -> Fit {
        let Covariance { mut matrix, unscaled, dispersion, df } = self.compute_full_covariance(state);
        let (size, excess) = (matrix.len().isqrt(), self.estimate_excess_variance(state));
        let slopes = (0..state.curve.lines.len()).map(|index| (2 * index + 1) * (size + 1));
        let per_excess = slopes.map(|diagonal| unscaled[diagonal] / matrix[diagonal]).sum::<f64>()
            / state.curve.lines.len() as f64;
        for _ in 0..2 {
            matrix.chunks_mut(size).for_each(|row| self.rescale(row));
            matrix = (0..size * size).map(|entry| matrix[entry % size * size + entry / size]).collect();
        }
        let nuisance = match self.likelihood.family {
            Family::Normal => {
                (state.quality.nuisance * state.quality.deviance / self.data.get_row_count() as f64).sqrt()
                    * self.likelihood.unit
            }
            _ => state.quality.nuisance,
        };
        Fit {
            covariance: matrix,
            df: if df.is_finite() { df } else { self.get_df(state.curve.knots.len()) },
            deviance: self.compute_deviance(state),
            dispersion: dispersion * self.likelihood.deviance_unit,
            nuisance,
            min_distinct_x: state.min_distinct_x,
            shared_variance_ratio: (excess.shared.get_estimate() * per_excess).max(0.0),
            slope_excess: [excess.slope / self.data.span, excess.with_level]
                .map(|value| value * self.likelihood.unit.powi(2) / self.data.span),
            ..self.convert_estimates(&state.curve, series)
        }
    }
}
