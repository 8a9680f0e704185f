//! Imputation from a GAMLSS family, with mu on the design and the other parameters constant.
//!
//! A missing value with a bound enters the likelihood as censored, and is drawn within its bounds. Coefficients are
//! drawn by sampling-importance resampling from the normal approximation (Rubin 1987), under weak normal priors.

use std::sync::Arc;

use epiknot_additive::censored::{self, Ranges};
use epiknot_additive::posterior::Posterior;
use epiknot_additive::{Fit, Model, Penalty, Predictor, Settings, Start, Table, Term, engine};
use epiknot_distributions::families::{Family, Point};
use epiknot_numerics::autodiff::BLOCK;
use epiknot_numerics::linalg::{add_scaled, dot};
use epiknot_numerics::random::Stream;
use epiknot_numerics::{Control, Error, Result};
use rand::RngExt;
use rand_distr::{Exp1, Open01, StandardNormal};

use super::design::{BlockMatrix, compute_predictors, standardise_design};
use super::newton::PRIOR_SCALE;
use super::truncated::{TruncatedFamily, get_maximum};
use super::{Design, Response, Sampler, split_stream};

const PROPOSAL_COUNT: usize = 24;
/// Limits the correction of the prior's scale for censoring, since every row may be censored.
const MIN_UNCENSORED_FRACTION: f64 = 0.25;
/// The prior standard deviation of the predictors of sigma and nu.
const SHAPE_PRIOR_SD: f64 = 1.5;
/// The Newton decrement at convergence.
const TOLERANCE: f64 = 1e-4;

pub struct Parametric {
    family: Family,
    previous_mode: Vec<f64>,
}

/// The rows of the likelihood: the observed ones, then those with a bound.
#[derive(Default)]
struct Sample {
    rows: Vec<u32>,
    /// NaN in a censored row.
    y: Vec<f64>,
    lower: Vec<f64>,
    upper: Vec<f64>,
}

impl Sample {
    fn push(&mut self, row: u32, y: f64, [lower, upper]: [f64; 2]) {
        self.rows.push(row);
        self.y.push(y);
        self.lower.push(lower);
        self.upper.push(upper);
    }

    fn as_likelihood(&self, family: Family) -> censored::Response<'_> {
        let censoring = Some(Ranges { lower: &self.lower, upper: &self.upper });
        censored::Response { family, y: &self.y, trials: None, weights: None, censoring, truncation: None }
    }
}

/// Independent normal priors. The predictors' offsets hold the means, so every coefficient has mean 0.
struct Prior {
    offsets: [f64; 3],
    location_sd: f64,
    /// The least value of mu's predictor that a missing row may have.
    min_location: f64,
}

const UNBOUNDED: [f64; 2] = [f64::NEG_INFINITY, f64::INFINITY];

impl Parametric {
    pub fn new(family: Family) -> Self {
        Self { family, previous_mode: Vec::new() }
    }

    /// Returns the bounds of `row` as (lower, upper]. A bound that excludes none of the support is infinite.
    fn get_interval(&self, response: &Response, row: u32) -> Result<[f64; 2]> {
        let get_bound = |bounds: Option<&[f64]>| bounds.map_or(f64::NAN, |bounds| bounds[row as usize]);
        let (minimum, maximum) = (self.family.definition().support.0, get_maximum(self.family));
        let (given_lower, given_upper) = (get_bound(response.lower), get_bound(response.upper));
        let (mut lower, mut upper) = (given_lower.max(minimum), given_upper.min(maximum));
        let is_empty = if self.family.is_discrete() {
            (lower, upper) = (lower.ceil() - 1.0, upper.floor());
            lower >= upper
        } else {
            lower > upper || lower >= maximum || upper <= minimum
        };
        if is_empty {
            return Err(Error::Data(format!(
                "No value of the {} family lies between lower={given_lower} and upper={given_upper}. \
                 Correct the bounds, or use another family.",
                self.family.name()
            )));
        }
        Ok([
            if given_lower > minimum { lower } else { UNBOUNDED[0] },
            if upper < maximum { upper } else { UNBOUNDED[1] },
        ])
    }

    fn build_sample(&self, design: &Design, values: &[f64], intervals: &[[f64; 2]]) -> Result<Sample> {
        let (minimum, maximum) = (self.family.definition().support.0, get_maximum(self.family));
        let mut sample = Sample::default();
        for &row in design.fit_rows {
            let y = values[row as usize];
            let is_supported = match self.family.is_discrete() {
                true => y >= minimum && y <= maximum && y.fract() == 0.0,
                false => y > minimum && y < maximum,
            };
            if !is_supported {
                return Err(Error::Data(format!(
                    "The value {y} is outside the support of the {} family. Use another method.",
                    self.family.name()
                )));
            }
            sample.push(row, y, UNBOUNDED);
        }
        let observed_count = sample.rows.len();
        for (&row, &[lower, upper]) in design.missing_rows.iter().zip(intervals) {
            if lower == upper {
                sample.push(row, lower, UNBOUNDED);
            } else if [lower, upper] != UNBOUNDED {
                sample.push(row, f64::NAN, [lower, upper]);
            }
        }
        let is_one_sided =
            [&sample.lower, &sample.upper].iter().any(|ends| ends.iter().all(|end| end.is_infinite()));
        if observed_count == 0 && is_one_sided && sample.y.iter().all(|y| y.is_nan()) {
            return Err(Error::Data(
                "No value is observed or bounded on the other side, so the likelihood has no finite maximum. \
                 Pass both lower= and upper=, or exclude the column."
                    .into(),
            ));
        }
        Ok(sample)
    }

    /// Centres and scales the priors by the observed values and the finite bounds.
    fn build_prior(&self, sample: &Sample) -> Result<Prior> {
        let values: Vec<f64> = (sample.y.iter().chain(&sample.lower).chain(&sample.upper))
            .filter(|value| value.is_finite())
            .map(|&y| self.family.scale().apply(Point { y, trials: 1.0 }))
            .collect();
        let count = values.len() as f64;
        let mean = values.iter().sum::<f64>() / count;
        let sd = (values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / count).sqrt();
        if !self.family.is_discrete() && values.iter().all(|&value| value == values[0]) {
            return Err(Error::Data(format!(
                "The observed values and the bounds are all equal, so the {} family has no fit. Use another method.",
                self.family.name()
            )));
        }
        // One-sided censoring shrinks `sd` about in proportion to the fraction of rows that it leaves.
        let censored_count =
            sample.lower.iter().zip(&sample.upper).filter(|(a, b)| a.is_finite() != b.is_finite()).count();
        let fraction = (1.0 - censored_count as f64 / sample.rows.len() as f64).max(MIN_UNCENSORED_FRACTION);
        let mut offsets = self.family.compute_start(mean, sd);
        offsets[0] += mean;
        Ok(Prior {
            offsets,
            location_sd: PRIOR_SCALE * if self.family.is_discrete() { 1.0 } else { sd / fraction },
            // Box-Cox's mu has the identity link, but must be positive.
            min_location: match self.family {
                Family::BoxCox => values.iter().copied().fold(f64::INFINITY, f64::min),
                _ => f64::NEG_INFINITY,
            },
        })
    }

    fn build_model(
        &self,
        matrix: &BlockMatrix,
        row_count: usize,
        prior: &Prior,
        control: &Control,
    ) -> Result<Model> {
        let width = matrix.column_count;
        let mut values = Vec::with_capacity(row_count.next_multiple_of(BLOCK) * width);
        for block in matrix.iterate_blocks() {
            (0..BLOCK).for_each(|row| values.extend(block.iter().map(|column| f64::from(column[row]))));
        }
        values.truncate(row_count * width);
        let location = Table {
            starts: vec![0; row_count],
            width,
            values,
            columns: width,
            transform: None,
            penalties: vec![],
        };
        let mut terms = vec![(location, (0..row_count as u32).collect::<Arc<[u32]>>(), prior.location_sd)];
        terms.resize(
            self.family.parameter_count(),
            (Table::indicators(1), vec![0; row_count].into(), SHAPE_PRIOR_SD),
        );
        let predictors = terms.into_iter().zip(prior.offsets).map(|((mut table, codes, sd), offset)| {
            let entries = (0..table.columns).map(|index| (index, index, sd.powi(-2))).collect();
            table.penalties.push(Penalty { entries, rank: table.columns });
            let terms = vec![Term { codes, table: Arc::new(table) }];
            Predictor { rows: row_count, terms, offset: Some(vec![offset; row_count].into()) }
        });
        Model::new(predictors.collect(), control)
    }

    /// Fits from the last mode, and then if necessary from the prior mean.
    fn find_mode(
        &mut self,
        model: &Model,
        likelihood: &censored::Response,
        control: &Control,
    ) -> Result<Fit> {
        let settings = Settings {
            select_smoothing: false,
            average_random_effects: false,
            tolerance: TOLERANCE,
            ..Settings::default()
        };
        let starts = [std::mem::take(&mut self.previous_mode), vec![0.0; model.coefficient_count()]];
        for coefficients in starts.into_iter().filter(|start| start.len() == model.coefficient_count()) {
            let start = Start { coefficients, log_smoothing: vec![0.0; model.penalties.len()] };
            match engine::fit(model, likelihood, start, &settings, control) {
                Ok(fit) if fit.converged => {
                    self.previous_mode.clone_from(&fit.coefficients);
                    return Ok(fit);
                }
                Err(Error::Interrupted) => return Err(Error::Interrupted),
                _ => {}
            }
        }
        Err(Error::Convergence(format!(
            "The {} model did not converge. Use fewer predictors, or another method.",
            self.family.name()
        )))
    }
}

/// Resamples one of `PROPOSAL_COUNT` proposals by its importance weight. If none has a positive one, returns the mode.
fn draw_coefficients(
    model: &Model,
    likelihood: &censored::Response,
    fit: Fit,
    stream: &mut Stream,
    control: &Control,
) -> Result<Vec<f64>> {
    let factor = Posterior::new(fit.precision, control)?.factor;
    let mut selected = (f64::NEG_INFINITY, fit.coefficients.clone());
    for _ in 0..PROPOSAL_COUNT {
        let noise: Vec<f64> = fit.coefficients.iter().map(|_| stream.sample(StandardNormal)).collect();
        // The greatest log weight plus Gumbel noise is a draw in proportion to the weights.
        let mut key = 0.5 * dot(&noise, &noise) - stream.sample::<f64, _>(Exp1).ln();
        let mut proposal = factor.unwhiten(noise, control)?;
        add_scaled(&mut proposal, 1.0, &fit.coefficients);
        key += engine::compute_loglik(model, likelihood, &proposal, control)?
            - model.compute_half_penalty(&proposal, &fit.log_smoothing);
        if key > selected.0 {
            selected = (key, proposal);
        }
    }
    Ok(selected.1)
}

impl Sampler for Parametric {
    fn draw(
        &mut self,
        design: &Design,
        response: &Response,
        offsets: &[f64],
        stream: &mut Stream,
        out: &mut [f64],
        control: &Control,
    ) -> Result<()> {
        let [mut coefficient_stream, mut value_stream] = split_stream(stream);
        let intervals: Vec<_> =
            design.missing_rows.iter().map(|&row| self.get_interval(response, row)).collect::<Result<_>>()?;
        let sample = self.build_sample(design, response.values, &intervals)?;
        let prior = self.build_prior(&sample)?;
        let [fitted, missing] = standardise_design(&Design { fit_rows: &sample.rows, ..*design }, control)?;
        let model = self.build_model(&fitted, sample.rows.len(), &prior, control)?;
        let likelihood = sample.as_likelihood(self.family);
        let fit = self.find_mode(&model, &likelihood, control)?;
        let coefficients = draw_coefficients(&model, &likelihood, fit, &mut coefficient_stream, control)?;

        let mut eta = prior.offsets;
        add_scaled(&mut eta[1..], 1.0, &coefficients[missing.column_count..]);
        let mut distribution = TruncatedFamily::new(self.family);
        let mut locations = [[0.0; BLOCK]];
        for (index, (block, out)) in missing.iterate_blocks().zip(out.chunks_mut(BLOCK)).enumerate() {
            control.check()?;
            compute_predictors(block, &coefficients, &mut locations);
            for ((value, location), row) in out.iter_mut().zip(&locations[0]).zip(index * BLOCK..) {
                eta[0] =
                    (prior.offsets[0] + location + offsets.get(row).unwrap_or(&0.0)).max(prior.min_location);
                *value = distribution.compute_quantile(eta, intervals[row], value_stream.sample(Open01));
                if !value.is_finite() {
                    return Err(Error::Data(format!(
                        "The {} model drew {value} for a row with extreme predictors. Correct them, or use another method.",
                        self.family.name()
                    )));
                }
            }
        }
        Ok(())
    }
}
