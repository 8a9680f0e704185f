//! The methods with a linear predictor: local residual draws, predictive mean matching and normal draws.

use epiknot_numerics::random::Stream;
use epiknot_numerics::{Control, Result};
use rand::RngExt;
use rand_distr::Exp1;

use crate::donors::{DonorPool, MAX_DONOR_COUNT};
use crate::expression::gather;
use crate::groups::Groups;
use crate::linear::{Regression, draw_normal};
use crate::scale::Scale;
use crate::support::Support;

const PMM_DONOR_COUNT: usize = 5;
/// Alternating least squares steps for the scores of a categorical column, at its first visit.
const INITIAL_SCORING_STEPS: usize = 3;
const UNBOUNDED: [f64; 2] = [f64::NEG_INFINITY, f64::INFINITY];

/// The data of one visit to a column.
pub struct Problem<'a> {
    pub regression: Regression<'a>,
    /// The column's values in the fitted rows. There is at least one.
    pub observed: Vec<f64>,
    pub missing_rows: &'a [u32],
    /// The lower and upper bound of each missing row, or nothing.
    pub bounds: &'a [[f64; 2]],
    pub groups: Option<&'a Groups<'a>>,
    pub level_count: usize,
    pub control: &'a Control,
}

/// What a chain keeps between visits to a column while the fitted rows stay the same.
#[derive(Default)]
pub struct Cache {
    residual_scale: Option<(Scale, Support, Vec<f64>)>,
    level_scores: Vec<f64>,
}

/// Fitted means of the observed rows, drawn means of the missing rows, and the drawn residual SD.
struct Means {
    observed: Vec<f64>,
    missing: Vec<f64>,
    sd: f64,
}

impl Problem<'_> {
    fn split_means(&self, means: &[f64], sd: f64) -> Means {
        Means {
            observed: gather(means, self.regression.fit_rows),
            missing: gather(means, self.missing_rows),
            sd,
        }
    }

    /// Draws the missing rows' means from the normal posterior. Without groups, observed rows get the posterior mean.
    fn draw_posterior_means(&self, response: &[f64], stream: &mut Stream) -> Result<Means> {
        let regression = &self.regression;
        if let Some(groups) = self.groups {
            let draw = groups.draw_mixed_model(regression, response, stream, self.control)?;
            return Ok(self.split_means(&draw.means, draw.sd));
        }
        let posterior =
            regression.fit(&regression.gram, &regression.compute_products(response), stream, self.control)?;
        let sd = posterior.draw_sd(stream);
        Ok(Means {
            observed: gather(&regression.predict(&posterior.compute_mean()), regression.fit_rows),
            missing: gather(&regression.predict(&posterior.draw_coefficients(sd, stream)), self.missing_rows),
            sd,
        })
    }

    fn draw_bootstrap_means(&self, response: &[f64], weights: &[f64], stream: &mut Stream) -> Result<Means> {
        let regression = &self.regression;
        let posterior =
            regression.fit(&regression.gram, &regression.compute_products(response), stream, self.control)?;
        let fitted = gather(&regression.predict(&posterior.compute_mean()), regression.fit_rows);
        let coefficients =
            posterior.draw_bootstrap_coefficients(regression, response, &fitted, weights, stream);
        Ok(self.split_means(&regression.predict(&coefficients), f64::NAN))
    }

    /// Returns `finish(value, uniform, bounds)` for each missing row, where `value` is `propose(donor, mean)`.
    fn draw_from_donors(
        &self,
        pool: &DonorPool,
        means: &[f64],
        donor_count: usize,
        stream: &mut Stream,
        propose: impl Fn(usize, f64) -> f64,
        finish: impl Fn(f64, f64, [f64; 2]) -> f64,
    ) -> Result<Vec<f64>> {
        let mut draws = Vec::with_capacity(means.len());
        for (index, &mean) in means.iter().enumerate() {
            self.control.check()?;
            let uniforms = [stream.random(), stream.random()];
            let bounds @ [lower, upper] = self.bounds.get(index).copied().unwrap_or(UNBOUNDED);
            let is_admissible = |donor| (lower..=upper).contains(&propose(donor, mean));
            let donor = (bounds != UNBOUNDED)
                .then(|| pool.draw_admissible_donor(mean, donor_count, uniforms, is_admissible))
                .flatten()
                .unwrap_or_else(|| pool.draw_donor(mean, donor_count, uniforms));
            draws.push(finish(propose(donor, mean).clamp(lower, upper), stream.random(), bounds));
        }
        Ok(draws)
    }

    /// Adds a near donor's residual to each row's own mean (Schenker and Taylor 1996), with a Bayesian bootstrap.
    pub fn draw_local_residuals(&self, cache: &mut Cache, stream: &mut Stream) -> Result<Vec<f64>> {
        let (scale, support, response) = match &mut cache.residual_scale {
            Some(cached) => cached,
            empty => {
                let scale = Scale::draw(&self.regression, &self.observed, stream, self.control)?;
                let support = Support::new(&self.observed, self.level_count > 0);
                empty.insert((scale, support, scale.transform_and_centre(&self.observed)))
            }
        };
        // The number of draws for the coefficients depends on the penalty, so the donors have their own stream.
        let mut donor_stream = stream.clone();
        donor_stream.long_jump();
        let weights: Vec<f64> = response.iter().map(|_| stream.sample(Exp1)).collect();
        let means = match self.groups {
            Some(_) => self.draw_posterior_means(response, stream)?,
            None => self.draw_bootstrap_means(response, &weights, stream)?,
        };
        // The mean of 10 donors with exponential weights has 9/11 of its sampling variance. Raising the weights to the
        // power 9/8 restores the rest.
        let donor_weights: Vec<f64> =
            weights.iter().map(|weight| weight * weight.sqrt().sqrt().sqrt()).collect();
        let pool = DonorPool::new(&means.observed, Some(&donor_weights));
        // Donors on a floor or ceiling keep their values, so their neighbours carry the whole shift of the mean.
        let is_shifted: Vec<bool> =
            self.observed.iter().map(|&value| !support.is_floor_or_ceiling(value)).collect();
        let fractions =
            is_shifted.contains(&false).then(|| pool.compute_local_fractions(&is_shifted, MAX_DONOR_COUNT));
        let propose = |donor: usize, mean: f64| {
            if !is_shifted[donor] {
                return self.observed[donor];
            }
            let shift =
                (mean - means.observed[donor]) / fractions.as_ref().map_or(1.0, |fractions| fractions[donor]);
            scale.shift_value(self.observed[donor], shift, support.get_range())
        };
        let round = |value, uniform, bounds| support.round(value, uniform, bounds);
        self.draw_from_donors(&pool, &means.missing, MAX_DONOR_COUNT, &mut donor_stream, propose, round)
    }

    /// Predictive mean matching of type 1 (Little 1988). Levels are scored by their first canonical variate.
    pub fn draw_matches(&self, cache: &mut Cache, stream: &mut Stream) -> Result<Vec<f64>> {
        let scores = &mut cache.level_scores;
        let mut step_count = 1;
        if self.level_count > 2 && scores.is_empty() {
            *scores = (0..self.level_count).map(|level| level as f64).collect();
            step_count = INITIAL_SCORING_STEPS;
        }
        let mut draw_means = || {
            if scores.is_empty() {
                return self
                    .draw_posterior_means(&Scale::Identity.transform_and_centre(&self.observed), stream);
            }
            let response: Vec<f64> = self.observed.iter().map(|&code| scores[code as usize]).collect();
            let means =
                self.draw_posterior_means(&Scale::Identity.transform_and_centre(&response), stream)?;
            update_scores(scores, &self.observed, &means.observed);
            Ok(means)
        };
        for _ in 1..step_count {
            draw_means()?;
        }
        let means = draw_means()?;
        let (pool, propose) = (DonorPool::new(&means.observed, None), |donor: usize, _| self.observed[donor]);
        self.draw_from_donors(&pool, &means.missing, PMM_DONOR_COUNT, stream, propose, |value, _, _| value)
    }

    /// Bayesian linear regression (Rubin 1987). It ignores the bounds.
    pub fn draw_normal_values(&self, stream: &mut Stream) -> Result<Vec<f64>> {
        let response = Scale::Identity.transform_and_centre(&self.observed);
        let centre = self.observed.iter().sum::<f64>() / self.observed.len() as f64;
        let Means { missing, sd, .. } = self.draw_posterior_means(&response, stream)?;
        Ok(missing.iter().map(|mean| centre + mean + sd * draw_normal(stream)).collect())
    }
}

/// Sets each level's score to the mean fitted value of its rows, rescaled, unless the fit is constant.
fn update_scores(scores: &mut [f64], codes: &[f64], fitted: &[f64]) {
    let mut totals = vec![(0.0, 0.0); scores.len()];
    for (&code, value) in codes.iter().zip(fitted) {
        let (sum, count) = &mut totals[code as usize];
        (*sum, *count) = (*sum + value, *count + 1.0);
    }
    let means: Vec<f64> = totals.iter().map(|&(sum, count): &(f64, f64)| sum / count.max(1.0)).collect();
    let sd = crate::design::compute_mean_and_sd(&means).1;
    if sd > 1e-9 {
        scores.iter_mut().zip(means).for_each(|(score, mean)| *score = mean / sd);
    }
}
