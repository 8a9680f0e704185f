//! The linear map that makes weighted, autocorrelated errors independent with unit variance.

/// How the weights enter the covariance of autocorrelated errors. The two agree if the weights are equal.
#[derive(Clone, Copy)]
pub enum Correlation {
    /// First-order antedependence (Gabriel 1962): the quasi-differences `e[i] - rho e[i-1]` are independent.
    Antedependence,
    /// NCI's covariance, `rho^|i-j| / sqrt(w[i] w[j])`. Its whitened intercept column holds the differences of the
    /// weights. If those follow the response, a shift of the whole line can fit the noise.
    Nci,
}

/// Whitened row i is `factors[i][0]` times row i, minus `factors[i][1]` times row i - 1.
pub struct Whitening {
    factors: Vec<[f64; 2]>,
}

impl Whitening {
    /// `sqrt_weight` holds the square roots of the weights.
    pub fn new(sqrt_weight: &[f64], rho: f64, correlation: Correlation) -> Self {
        let innovation_variance = 1.0 - rho * rho;
        let scale = innovation_variance.sqrt().recip();
        let later = sqrt_weight.array_windows().map(|&[previous, current]| match correlation {
            Correlation::Antedependence if rho != 0.0 && current != previous => {
                // One over the quasi-difference's SD, for errors with SDs 1 / root and correlation rho.
                let factor =
                    current / (innovation_variance + (rho * (1.0 - current / previous)).powi(2)).sqrt();
                [factor, rho * factor]
            }
            _ => [scale * current, scale * rho * previous],
        });
        Self { factors: std::iter::once([sqrt_weight[0], 0.0]).chain(later).collect() }
    }

    /// One whitened row of a column that is given observation by observation.
    #[inline]
    pub fn apply(&self, row: usize, column: impl Fn(usize) -> f64) -> f64 {
        let [current, previous] = self.factors[row];
        if previous == 0.0 {
            current * column(row)
        } else {
            current * column(row) - previous * column(row - 1)
        }
    }

    pub fn whiten(&self, values: &mut [f64]) {
        let mut before = 0.0;
        for (value, [current, previous]) in values.iter_mut().zip(&self.factors) {
            (*value, before) = (current * *value - previous * before, *value);
        }
    }

    pub fn unwhiten(&self, values: &mut [f64]) {
        let mut before = 0.0;
        for (value, [current, previous]) in values.iter_mut().zip(&self.factors) {
            // The division does not wait for the previous row.
            let sd = current.recip();
            *value = *value * sd + previous * sd * before;
            before = *value;
        }
    }

    /// The log-determinant of the errors' covariance at unit dispersion.
    pub fn compute_log_determinant(&self) -> f64 {
        // Sixteen factors, each within 1e-9 to 1e2, share a logarithm without underflow.
        let products = self.factors.chunks(16).map(|run| run.iter().map(|row| row[0]).product::<f64>());
        -2.0 * products.map(f64::ln).sum::<f64>()
    }
}
