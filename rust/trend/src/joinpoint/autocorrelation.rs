//! Estimates the errors' autocorrelation together with the joinpoints.

use rand::distr::{Distribution, weighted::WeightedIndex};

use super::options::Options;
use super::problem::{Problem, Series};
use super::selection::{self, SelectedModel};
use super::whitening::{Correlation, Whitening};
use crate::gram_schmidt::GramSchmidt;
use crate::optimise::{find_argmin, minimise};
use epiknot_numerics::random::Stream;
use epiknot_numerics::{Control, Result};

const MAX_ABS_RHO: f64 = 0.99;

/// Chooses rho and the joinpoints together.
///
/// The likelihood has two kinds of local maximum: few joinpoints with a high rho, and more joinpoints with a low
/// one. So the alternation starts both from the minimum number of joinpoints and from the BIC3 model under
/// independent errors, and the lower BIC3 of the full likelihood decides.
pub fn select_model<'a>(
    series: Series<'a>,
    options: &Options,
    control: &Control,
) -> Result<(Problem<'a>, SelectedModel)> {
    let independent = Problem::new(series, &options.layout, 0.0)?;
    let max_knots = options.get_max_knots(series.x.len());
    let starts = selection::fit_candidates(&independent, options.min_knots, max_knots, control)?;
    let best_start = find_argmin(starts.iter().map(|candidate| candidate.criteria[1]));
    let first = alternate(&independent, &starts[0].knots, options, control)?;
    if best_start == 0 || starts[best_start].knots == first.1.candidates[first.1.selected_index].knots {
        return Ok(first);
    }
    let second = alternate(&independent, &starts[best_start].knots, options, control)?;
    Ok(if compute_bic3(&second) < compute_bic3(&first) { second } else { first })
}

/// BIC3 for each observation, with the determinant that makes it comparable between values of rho.
fn compute_bic3((problem, selected_model): &(Problem, SelectedModel)) -> f64 {
    selected_model.candidates[selected_model.selected_index].criteria[1]
        + problem.whitening.compute_log_determinant() / problem.x.len() as f64
}

/// Alternates between estimating rho and choosing the joinpoints, from the joinpoints `start`.
///
/// The placements are finite, so one must recur. Unless it is the last, the alternation has a cycle and no fixed
/// point, and the result is the cycle's model with the fewest joinpoints.
fn alternate<'a>(
    independent: &Problem<'a>,
    start: &[usize],
    options: &Options,
    control: &Control,
) -> Result<(Problem<'a>, SelectedModel)> {
    let choose_at = |rho: f64| -> Result<(Problem<'a>, SelectedModel)> {
        let problem = Problem::new(independent.series, &options.layout, rho)?;
        let selected_model = selection::select_model(&problem, options, control)?;
        Ok((problem, selected_model))
    };
    // Each placement, with the rho at which it was chosen.
    let mut visited = vec![(start.to_vec(), 0.0)];
    loop {
        let knots = &visited[visited.len() - 1].0;
        let rho = RestrictedLikelihood::new(independent, knots)
            .estimate_rho(independent.get_df(knots.len()), control)?;
        let (problem, selected_model) = choose_at(rho)?;
        let knots = &selected_model.candidates[selected_model.selected_index].knots;
        let Some(index) = visited.iter().position(|(earlier, _)| earlier == knots) else {
            visited.push((knots.clone(), rho));
            continue;
        };
        let smaller = visited[index + 1..].iter().filter(|(other, _)| other.len() < knots.len());
        return match smaller.min_by_key(|(other, _)| other.len()) {
            Some(&(_, rho)) => choose_at(rho),
            None => Ok((problem, selected_model)),
        };
    }
}

/// The restricted likelihood of rho in the regression of `response` on `columns`.
pub struct RestrictedLikelihood {
    pub columns: Vec<Vec<f64>>,
    pub response: Vec<f64>,
    /// The square roots of the weights, at most 1.
    pub sqrt_weight: Vec<f64>,
    pub correlation: Correlation,
    /// A smaller SSE is a perfect fit.
    pub rounding: f64,
}

impl RestrictedLikelihood {
    /// For estimated `knots`, whose lines need not join.
    pub fn new(problem: &Problem, knots: &[usize]) -> Self {
        let (count, z) = (problem.x.len(), problem.series.z);
        let mut columns: Vec<Vec<f64>> =
            vec![(0..count).map(|row| f64::from(row >= problem.after_jump)).collect()];
        for segment in 0..=knots.len() {
            let from = problem.get_segment_start(knots, segment);
            let rows = problem.get_rows_between(from, problem.get_segment_start(knots, segment + 1));
            let inside = |row| f64::from(rows.contains(&row));
            columns.push((0..count).map(inside).collect());
            columns.push(
                (0..count)
                    .map(|row| inside(row) * (problem.x[row] - problem.grid.get_position(from)))
                    .collect(),
            );
        }
        Self {
            columns,
            response: z.iter().map(|value| (value - z[0]) / problem.get_line_units()[0]).collect(),
            sqrt_weight: problem.sqrt_weight.clone(),
            correlation: problem.correlation,
            rounding: problem.compute_rounding_sse(),
        }
    }

    /// Minus twice the restricted log-likelihood at `rho`, and the SSE.
    fn evaluate(&self, rho: f64) -> (f64, f64) {
        let (count, whitening) =
            (self.sqrt_weight.len(), Whitening::new(&self.sqrt_weight, rho, self.correlation));
        let mut projection = GramSchmidt::default();
        for column in &self.columns {
            projection.add((0..count).map(|row| whitening.apply(row, |row| column[row])));
        }
        let mut response = self.response.clone();
        whitening.whiten(&mut response);
        let sse =
            Some(projection.residualise(&mut response)).filter(|&sse| sse > self.rounding).unwrap_or(0.0);
        let information: f64 = projection.squares.iter().map(|square| square.ln()).sum();
        let df = (count - projection.squares.len()) as f64;
        (df * sse.ln() + whitening.compute_log_determinant() + information, sse)
    }

    /// The maximum over a grid of rho, refined between its neighbours. `df` is the residual degrees of freedom.
    pub fn estimate_rho(&self, df: f64, control: &Control) -> Result<f64> {
        // After a stop request the remaining evaluations are skipped.
        let deviance = |rho: f64| control.check().map_or(f64::NAN, |()| self.evaluate(rho).0);
        let trial = |step: usize| (step as f64 / 10.0 - 1.0).clamp(-MAX_ABS_RHO, MAX_ABS_RHO);
        // With one degree of freedom, or a perfect fit, rho is not identifiable.
        if df < 2.0 || !self.evaluate(0.0).0.is_finite() {
            return Ok(0.0);
        }
        let deviances: [f64; 21] = std::array::from_fn(|step| deviance(trial(step)));
        let best = find_argmin(deviances.into_iter());
        let refined = minimise(trial(best.saturating_sub(1)), trial(best + 1), 1e-7, deviance);
        let rho = if deviance(refined) <= deviances[best] { refined } else { trial(best) };
        control.check().map(|()| rho)
    }
}

/// Values of rho weighted by their restricted likelihood, so that intervals allow for its error.
pub struct RhoDistribution {
    /// Each rho's whitening, with the size of its errors relative to the estimate's.
    choices: Vec<(Whitening, f64)>,
    weights: WeightedIndex<f64>,
}

impl RhoDistribution {
    /// `None` if the likelihood is not finite, as for a perfect fit.
    pub fn new(likelihood: &RestrictedLikelihood, estimate: f64, control: &Control) -> Result<Option<Self>> {
        let (min_deviance, sse_at_estimate) = likelihood.evaluate(estimate);
        let (mut choices, mut weights) = (Vec::new(), Vec::new());
        for rho in (-99..=99).map(|step| MAX_ABS_RHO * f64::from(step) / 99.0) {
            control.check()?;
            let (deviance, sse) = likelihood.evaluate(rho);
            let whitening = Whitening::new(&likelihood.sqrt_weight, rho, likelihood.correlation);
            choices.push((whitening, (sse / sse_at_estimate).sqrt()));
            weights.push((0.5 * (min_deviance - deviance)).exp());
        }
        Ok(WeightedIndex::new(weights).ok().map(|weights| Self { choices, weights }))
    }

    /// Gives independent errors a drawn correlation, and whitens them for the estimated one.
    pub fn apply_drawn_correlation(&self, errors: &mut [f64], estimated: &Whitening, rng: &mut Stream) {
        let (drawn, size) = &self.choices[self.weights.sample(rng)];
        errors.iter_mut().for_each(|error| *error *= size);
        drawn.unwhiten(errors);
        estimated.whiten(errors);
    }
}
