//! Imputation by logistic, multinomial and proportional-odds regression.
//!
//! Coefficients are drawn by the weighted likelihood bootstrap (Newton and Raftery 1994): each draw is the mode of
//! the posterior with exponential row weights and a normal draw for the prior's centre. A normal approximation would
//! inflate the frequency of rare levels; here the score equations of the intercepts preserve it.
//! The prior against separation is Student's t with 7 degrees of freedom and scale 2.5 on standardised slopes
//! (Gelman et al. 2008). Its tails let a predictor that determines the level do so in the draws.

use std::f64::consts::FRAC_1_SQRT_2;

use epiknot_numerics::autodiff::BLOCK;
use epiknot_numerics::random::Stream;
use epiknot_numerics::{Control, Error, Result};
use rand::RngExt;
use rand_distr::{Exp1, Open01, StandardNormal};

use super::design::{compute_predictors, standardise_design};
use super::links::{LevelModel, Multinomial, ProportionalOdds, Rows};
use super::newton::{Objective, PRIOR_SCALE, Solution};
use super::{Design, Response, Sampler, split_stream};

/// The information matrix of this many coefficients takes 200 MB.
const MAX_COEFFICIENTS: usize = 5000;

/// How levels depend on the predictors. With two levels, both are logistic regression.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Link {
    /// An offset is added to the log odds of each later level against the first observed level.
    Multinomial,
    /// An offset is added to the log odds of exceeding each level.
    Ordinal,
}

/// Draws level codes. A level that no fitted row has is never drawn.
pub struct Categorical {
    link: Link,
    level_count: usize,
    /// The last draw, with the observed levels and the number of columns that it is for.
    previous: Option<(Vec<usize>, usize, Solution)>,
}

impl Categorical {
    pub fn new(link: Link, level_count: usize) -> Self {
        Self { link, level_count, previous: None }
    }

    /// Returns the observed levels, their total weights, and the weighted rows with those levels renumbered.
    fn draw_weights(
        &self,
        values: &[f64],
        fit_rows: &[u32],
        stream: &mut Stream,
    ) -> (Vec<usize>, Vec<f64>, Vec<Rows>) {
        let mut totals = vec![0.0; self.level_count];
        let mut blocks = Vec::with_capacity(fit_rows.len().div_ceil(BLOCK));
        for indices in fit_rows.chunks(BLOCK) {
            let mut rows = Rows { codes: [0; BLOCK], weights: [0.0; BLOCK] };
            for (index, &row) in indices.iter().enumerate() {
                rows.codes[index] = values[row as usize] as u32;
                rows.weights[index] = stream.sample(Exp1);
                totals[rows.codes[index] as usize] += rows.weights[index];
            }
            blocks.push(rows);
        }
        let levels: Vec<usize> = (0..self.level_count).filter(|&level| totals[level] > 0.0).collect();
        if levels.len() < self.level_count {
            for code in blocks.iter_mut().flat_map(|rows| &mut rows.codes) {
                *code = levels.partition_point(|&level| level < *code as usize) as u32;
            }
        }
        totals.retain(|&total| total > 0.0);
        (levels, totals, blocks)
    }
}

/// Draws each predictor's coefficients as differences of independent slopes from those of the reference level.
fn draw_prior_means(predictor_count: usize, column_count: usize, stream: &mut Stream) -> Vec<f64> {
    let mut draw_slope = || FRAC_1_SQRT_2 * PRIOR_SCALE * stream.sample::<f64, _>(StandardNormal);
    let reference: Vec<f64> = (0..column_count).map(|_| draw_slope()).collect();
    (0..predictor_count * column_count).map(|index| draw_slope() - reference[index % column_count]).collect()
}

fn build_null_solution(model: &dyn LevelModel, totals: &[f64], column_count: usize) -> Solution {
    let start = model.compute_start(totals);
    let (intercepts, cutpoints) = start.split_at(model.predictor_count());
    let mut coefficients = vec![0.0; intercepts.len() * column_count];
    coefficients
        .iter_mut()
        .step_by(column_count)
        .zip(intercepts)
        .for_each(|(to, &intercept)| *to = intercept);
    coefficients.extend(cutpoints);
    Solution { coefficients, factor: None }
}

impl Sampler for Categorical {
    fn draw(
        &mut self,
        design: &Design,
        response: &Response,
        offsets: &[f64],
        stream: &mut Stream,
        out: &mut [f64],
        control: &Control,
    ) -> Result<()> {
        let [mut weight_stream, mut prior_stream, mut value_stream] = split_stream(stream);
        let (levels, totals, rows) = self.draw_weights(response.values, design.fit_rows, &mut weight_stream);
        let mut model: Box<dyn LevelModel> = match (levels.len(), self.link) {
            (0, _) => return Err(Error::Data("No value is observed. Exclude the column.".into())),
            (1, _) => {
                out.fill(levels[0] as f64);
                return Ok(());
            }
            (count, Link::Multinomial) => Box::new(Multinomial::new(count)),
            (_, Link::Ordinal) => Box::new(ProportionalOdds::new()),
        };
        let (predictor_count, column_count) = (model.predictor_count(), design.columns.len() + 1);
        let coefficient_count = predictor_count * (column_count - 1) + levels.len() - 1;
        if coefficient_count > MAX_COEFFICIENTS {
            return Err(Error::Data(format!(
                "The model for {} levels has {coefficient_count} coefficients, and the limit is {MAX_COEFFICIENTS}. \
                 Merge levels, use fewer predictors, or exclude the column.",
                levels.len()
            )));
        }

        let [fitted, missing] = standardise_design(design, control)?;
        let prior_means = draw_prior_means(predictor_count, column_count, &mut prior_stream);
        let null_solution = build_null_solution(&*model, &totals, column_count);
        let mut objective = Objective {
            model: &mut *model,
            matrix: &fitted,
            rows: &rows,
            prior_means: &prior_means,
            control,
        };
        let mut solution = None;
        if let Some((previous_levels, previous_column_count, start)) = self.previous.take()
            && (&previous_levels, previous_column_count) == (&levels, column_count)
        {
            solution = objective.maximise(start)?;
        }
        if solution.is_none() {
            solution = objective.maximise(null_solution)?;
        }
        let solution = solution.ok_or_else(|| {
            Error::Convergence(
                "The categorical model did not converge. Merge rare levels, or use fewer predictors.".into(),
            )
        })?;

        let cutpoints = &solution.coefficients[prior_means.len()..];
        let mut eta = vec![[0.0; BLOCK]; predictor_count];
        for (index, (block, out)) in missing.iterate_blocks().zip(out.chunks_mut(BLOCK)).enumerate() {
            control.check()?;
            compute_predictors(block, &solution.coefficients, &mut eta);
            for lane in &mut eta {
                lane.iter_mut()
                    .zip(offsets.iter().skip(index * BLOCK))
                    .for_each(|(eta, offset)| *eta += offset);
            }
            let uniforms = std::array::from_fn(|_| value_stream.sample(Open01));
            let codes = model.compute_quantiles(&eta, cutpoints, &uniforms);
            out.iter_mut().zip(codes).for_each(|(value, code)| *value = levels[code] as f64);
        }
        self.previous = Some((levels, column_count, solution));
        Ok(())
    }
}
