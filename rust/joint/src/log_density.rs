//! A smooth log density, and whitened coordinates in which it is approximately standard normal.

use ndarray::{Array1, Array2};

pub fn compute_norm(vector: &Array1<f64>) -> f64 {
    vector.dot(vector).sqrt()
}

pub trait LogDensity: Sync {
    /// Returns the log density and writes its `gradient`. It may use the thread pool if `threaded`.
    fn log_density(&self, position: &[f64], gradient: &mut [f64], threaded: bool) -> f64;

    /// The log density alone, which may cost less.
    fn compute_value(&self, position: &[f64], threaded: bool) -> f64 {
        self.log_density(position, &mut vec![0.0; position.len()], threaded)
    }

    /// Factors of the density that are far from normal but cheap to evaluate. They need not be exact.
    fn get_heavy_tails(&self, _frame: &WhiteningTransform) -> Vec<HeavyTail> {
        vec![]
    }
}

/// The factor `(1 + |offset + rows * x|^2 / (2 rate))^-power`, in whitened coordinates.
pub struct HeavyTail {
    pub offset: Array1<f64>,
    pub rows: Array2<f64>,
    pub power: f64,
    pub rate: f64,
}

impl HeavyTail {
    /// The conditional mean of the precision, where `squares` is the sum of squared residuals.
    pub fn compute_precision(&self, squares: f64) -> f64 {
        self.power / (self.rate + 0.5 * squares)
    }
}

/// The position of `x` is `centre + factor * x`. A factor with fewer columns than rows spans a subspace.
#[derive(Clone)]
pub struct WhiteningTransform {
    pub centre: Array1<f64>,
    pub factor: Array2<f64>,
}

impl WhiteningTransform {
    pub fn get_dimension(&self) -> usize {
        self.factor.ncols()
    }

    pub fn unwhiten(&self, x: &Array1<f64>) -> Array1<f64> {
        self.factor.dot(x) + &self.centre
    }

    /// The log density and its gradient in `x`; minus infinity where either cannot be computed.
    pub fn evaluate(&self, target: &dyn LogDensity, x: &Array1<f64>, threaded: bool) -> (f64, Array1<f64>) {
        let position = self.unwhiten(x).to_vec();
        let mut gradient = vec![0.0; position.len()];
        let value = target.log_density(&position, &mut gradient, threaded);
        if !value.is_finite() || gradient.iter().any(|derivative| !derivative.is_finite()) {
            return (f64::NEG_INFINITY, Array1::zeros(self.get_dimension()));
        }
        (value, Array1::from(gradient).dot(&self.factor))
    }
}

#[cfg(test)]
pub(super) mod examples {
    use super::*;

    /// The logs of independent gamma variables with these shapes: skewed, with known modes and moments.
    pub struct LogGamma(pub Vec<f64>);

    impl LogDensity for LogGamma {
        fn log_density(&self, position: &[f64], gradient: &mut [f64], _: bool) -> f64 {
            let terms = position.iter().zip(&self.0).zip(gradient).map(|((x, shape), derivative)| {
                *derivative = shape - x.exp();
                shape * x - x.exp()
            });
            terms.sum()
        }
    }

    pub fn create_identity_transform(get_dimension: usize) -> WhiteningTransform {
        WhiteningTransform { centre: Array1::zeros(get_dimension), factor: Array2::eye(get_dimension) }
    }
}
