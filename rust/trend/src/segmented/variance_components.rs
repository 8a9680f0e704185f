//! Variance components that the model omits: noise shared by the rows at one value of x, such as a year's
//! age groups, and random slopes of groups.

use rand_distr::{ChiSquared, Distribution};

use super::family::Family;
use super::model::{Model, State};
use epiknot_numerics::random::Stream;

/// Variances beyond the model's, on the scaled data.
#[derive(Default)]
pub struct ExcessVariance {
    pub shared: SharedVariance,
    /// Of a slope common to all segments.
    pub slope: f64,
    /// That slope's covariance with the level at the mean x.
    pub with_level: f64,
    /// The model's own variance of that level.
    pub level: f64,
}

/// The analysis of variance that estimates the noise shared by the rows at one x, at unit weight.
#[derive(Default)]
pub struct SharedVariance {
    /// The mean square between x values, and its degrees of freedom; both 0 if there is no such component.
    mean_square: f64,
    df: f64,
    /// The variance that the model gives each row.
    row_variance: f64,
    /// The fraction of the residual degrees of freedom that lie within x values. The sampling error of
    /// `row_variance` already holds the other fraction of that of `mean_square`.
    within_fraction: f64,
}

impl SharedVariance {
    pub fn get_estimate(&self) -> f64 {
        (self.mean_square - self.row_variance).max(0.0)
    }

    /// A draw from the variance's confidence distribution, which gives resampled intervals Student's tails.
    pub fn draw(&self, rng: &mut Stream) -> f64 {
        if self.df == 0.0 {
            return 0.0;
        }
        let error = self.mean_square * (draw_variance_factor(self.df, rng) - 1.0);
        (self.mean_square + self.within_fraction * error - self.row_variance).max(0.0)
    }
}

/// A draw of a variance over its estimate on `df` degrees of freedom.
pub fn draw_variance_factor(df: f64, rng: &mut Stream) -> f64 {
    let df = df.max(1.0);
    df / ChiSquared::new(df).expect("positive degrees of freedom").sample(rng)
}

/// About the square of Student's 97.5% point over the normal's: the inflation for estimating a variance.
fn compute_df_inflation(df: f64) -> f64 {
    1.0 + 2.6 / df
}

/// The small-sample correction of the cluster-robust variance.
pub fn compute_cluster_correction(groups: usize) -> f64 {
    let df = groups as f64 - 1.0;
    groups as f64 / df * compute_df_inflation(df)
}

impl Model<'_> {
    /// Whether any x has several rows. The means at each x are then the independent observations of the trend.
    /// Their analysis is exact whatever variance the rows share, and tends to that of the rows as ties get fewer.
    pub fn has_replicates(&self) -> bool {
        self.data.get_row_count() > self.data.distinct_x.len()
    }

    /// Whether the noise scale is estimated from the data, and not fixed by the family.
    pub fn estimates_noise_scale(&self) -> bool {
        self.data.group_count > 0 || !matches!(self.likelihood.family, Family::Poisson | Family::Binomial)
    }

    /// The residual degrees of freedom of the means at each x.
    pub fn get_between_x_df(&self, knots: usize) -> f64 {
        let parameters = (knots + self.count_estimated_knots(knots) + 2) as f64;
        (self.data.distinct_x.len() as f64 - parameters - self.data.between_x_covariate_df).max(0.0)
    }

    /// The square root of the weight, and the Pearson residual, at each distinct x.
    pub fn compute_between_x_residuals(&self, state: &State) -> (Vec<f64>, Vec<f64>) {
        let (weights, residuals) = self.compute_conditional_residuals(state);
        let sqrt_weights: Vec<f64> =
            self.data.sum_by_x(|row| weights[row]).into_iter().map(f64::sqrt).collect();
        let sums = self.data.sum_by_x(|row| weights[row] * residuals[row]);
        let pearson = sums.iter().zip(&sqrt_weights).map(|(sum, sqrt_weight)| sum / sqrt_weight).collect();
        (sqrt_weights, pearson)
    }

    pub fn compute_between_x_sse(&self, state: &State) -> f64 {
        self.compute_between_x_residuals(state).1.iter().map(|residual| residual * residual).sum()
    }

    /// What `compute_sse_ratio` would be for the means at each x.
    pub fn compute_between_x_sse_ratio(&self, fewer: &State, state: &State) -> f64 {
        let gain = (self.compute_sse_ratio(fewer, state) - 1.0).max(0.0) * self.compute_pearson_sse(state);
        1.0 + gain / self.compute_between_x_sse(state).max(self.likelihood.rounding).max(1e-300)
    }

    pub fn estimate_excess_variance(&self, state: &State) -> ExcessVariance {
        let (count, mut excess) = (state.curve.knots.len(), ExcessVariance::default());
        if self.is_perfect(state) {
            return excess;
        }
        let df = self.get_between_x_df(count);
        if self.has_replicates() && self.estimates_noise_scale() && df.round() >= 1.0 {
            let (is_pooled, row_df) =
                (self.estimates_dispersion() && !self.is_clustered(), self.get_df(count));
            excess.shared = SharedVariance {
                mean_square: self.compute_between_x_sse(state) / df,
                df,
                row_variance: if is_pooled { self.compute_pearson_sse(state) / row_df } else { 1.0 },
                within_fraction: (1.0 - df / row_df).max(0.0),
            };
        }
        if self.data.group_count > 0 && !self.is_clustered() {
            let straight = self.compute_covariance(state, &[]);
            let robust = self.compute_sandwich(state, &[], &straight.unscaled, self.get_df(0));
            let (slope, df) = (robust.len().isqrt() + 1, (self.data.group_count - 1) as f64);
            excess.slope = (robust[slope] * compute_df_inflation(df) - straight.matrix[slope]).max(0.0);
            let mean_x = self.data.compute_mean_x();
            let with_level = |matrix: &[f64]| matrix[1] + mean_x * matrix[slope];
            excess.with_level = with_level(&robust) - with_level(&straight.matrix);
            excess.level = straight.matrix[0] + mean_x * (straight.matrix[1] + with_level(&straight.matrix));
        }
        excess
    }
}
