//! Joinpoint regression of counts of which some are interval-censored, by maximum Poisson likelihood.
//!
//! Scoring turns the likelihood into a weighted least squares problem, whose knots the exact search selects. The two
//! alternate until the search returns the knots at which the likelihood was maximised.

use super::options::Options;
use super::problem::{Layout, Problem, Series};
use super::{build_fit, fixed, selection};
use crate::censored_count::{CountBounds, compute_missing_fraction};
use crate::fit::{Fit, WorkingRow};
use epiknot_distributions::families::counts::poisson_kernel;
use epiknot_numerics::autodiff::{Dual1, Real};
use epiknot_numerics::linalg::dot;
use epiknot_numerics::special::gamma::ln_gamma;
use epiknot_numerics::{Control, Error, Result};

const MAX_STEPS: usize = 100;
const MAX_HALVINGS: i32 = 30;
/// Scoring has converged when no log mean changes by more than this.
const TOLERANCE: f64 = 1e-8;
/// A floor on each row's information, relative to the largest. It does not change the maximum.
const MIN_RELATIVE_INFORMATION: f64 = 1e-8;

/// A series of counts in order of x, with no x repeated.
#[derive(Clone, Copy)]
pub struct Counts<'a> {
    pub x: &'a [f64],
    pub bounds: &'a [[f64; 2]],
    /// A row's mean is its `scale` times `per` times the inverse link of the line.
    pub scale: &'a [f64],
    pub per: f64,
    pub is_logged: bool,
}

/// The weighted least squares problem whose solution is a scoring step.
struct WorkingSeries {
    z: Vec<f64>,
    sqrt_weight: Vec<f64>,
    missing_information: Vec<f64>,
}

impl WorkingSeries {
    fn as_series<'a>(&'a self, x: &'a [f64]) -> Series<'a> {
        let missing_sse = self.missing_information.iter().sum();
        Series { x, z: &self.z, sqrt_weight: &self.sqrt_weight, missing_sse }
    }
}

/// The maximum likelihood fit with given knots.
struct Maximum {
    knots: Vec<f64>,
    loglik: f64,
    working: WorkingSeries,
}

fn compute_row_loglik<T: Real>(bounds: CountBounds, ln_mean: T) -> T {
    poisson_kernel(bounds.lower, ln_mean) + bounds.compute_log_ratio(ln_mean, None)
        - ln_gamma(bounds.lower + 1.0)
}

impl Counts<'_> {
    fn get_ln_mean(&self, row: usize, eta: f64) -> f64 {
        if self.is_logged { eta + (self.scale[row] * self.per).ln() } else { (eta * self.scale[row]).ln() }
    }

    /// NaN if a mean is not positive.
    fn compute_loglik(&self, eta: &[f64]) -> f64 {
        let is_valid = self.is_logged || eta.iter().all(|&eta| eta > 0.0);
        let rows = self.bounds.iter().zip(eta).enumerate();
        let terms =
            rows.map(|(row, (&bounds, &eta))| compute_row_loglik(bounds.into(), self.get_ln_mean(row, eta)));
        if is_valid { terms.sum() } else { f64::NAN }
    }

    fn compute_saturated_loglik(&self) -> f64 {
        let rows = self.bounds.iter().map(|&bounds| CountBounds::from(bounds));
        rows.map(|bounds| compute_row_loglik(bounds, (bounds.compute_saturated_mean() + 1e-100).ln())).sum()
    }

    fn compute_initial_predictor(&self) -> Vec<f64> {
        let rows = self.bounds.iter().zip(self.scale);
        let rates = rows.map(|([lower, upper], scale)| (lower.midpoint(*upper) + 0.5) / scale);
        rates.map(|rate| if self.is_logged { (rate / self.per).ln() } else { rate }).collect()
    }

    /// The derivative of the linear predictor with respect to the log mean.
    fn get_link_derivative(&self, eta: f64) -> f64 {
        if self.is_logged { 1.0 } else { eta }
    }

    fn linearise(&self, eta: &[f64]) -> WorkingSeries {
        let terms: Vec<Dual1> = (0..eta.len())
            .map(|row| {
                compute_row_loglik(
                    self.bounds[row].into(),
                    Dual1::variable(self.get_ln_mean(row, eta[row]), 0),
                )
            })
            .collect();
        let floor = MIN_RELATIVE_INFORMATION * terms.iter().map(|term| -term.hessian[0]).fold(0.0, f64::max);
        let mut working =
            WorkingSeries { z: Vec::new(), sqrt_weight: Vec::new(), missing_information: Vec::new() };
        for (row, term) in terms.iter().enumerate() {
            let (information, derivative) =
                ((-term.hessian[0]).max(floor), self.get_link_derivative(eta[row]));
            working.z.push(eta[row] + derivative * term.gradient[0] / information);
            working.sqrt_weight.push(information.sqrt() / derivative);
            working.missing_information.push(if CountBounds::from(self.bounds[row]).is_censored() {
                compute_missing_fraction(-term.hessian[0], self.get_ln_mean(row, eta[row]).exp())
            } else {
                0.0
            });
        }
        working
    }

    /// Scoring with step halving. Returns `None` if the likelihood has no finite maximum with these `knots`.
    fn maximise_likelihood(
        &self,
        layout: &Layout,
        knots: &[f64],
        control: &Control,
    ) -> Result<Option<Maximum>> {
        // Until a full step is taken, `eta` is no broken line, and its likelihood need not be beaten.
        let (mut eta, mut loglik) = (self.compute_initial_predictor(), f64::NEG_INFINITY);
        for step in 0..MAX_STEPS {
            control.check()?;
            let working = self.linearise(&eta);
            let target =
                match fixed::fit(working.as_series(self.x), layout, knots, Some(0.0), &Control::default()) {
                    Ok(fit) => evaluate_line(&fit, self.x, layout),
                    Err(error) if step == 0 => return Err(error),
                    Err(_) => break,
                };
            let mut changes = eta.iter().zip(&target);
            if changes.all(|(old, new)| (new - old).abs() < TOLERANCE * self.get_link_derivative(*old)) {
                return Ok(Some(Maximum {
                    knots: knots.to_vec(),
                    loglik: self.compute_loglik(&eta),
                    working,
                }));
            }
            let mut trials = (0..MAX_HALVINGS).map(|halving| {
                let fraction = 0.5f64.powi(halving);
                let trial: Vec<f64> =
                    eta.iter().zip(&target).map(|(old, new)| old + fraction * (new - old)).collect();
                (halving, self.compute_loglik(&trial), trial)
            });
            let rounding = 1e-13 * self.bounds.iter().map(|bounds| 1.0 + bounds[1]).sum::<f64>();
            let Some((halving, value, trial)) =
                trials.find(|trial| trial.1.is_finite() && trial.1 >= loglik - 100.0 * rounding)
            else {
                break;
            };
            if halving == 0 || loglik.is_finite() {
                loglik = value;
            }
            eta = trial;
        }
        Ok(None)
    }

    /// BIC3, with the deviance in the role of the SSE.
    fn compute_criterion(&self, maximum: &Maximum) -> f64 {
        let count = self.x.len() as f64;
        let deviance = 2.0 * (self.compute_saturated_loglik() - maximum.loglik);
        let missing_sse = maximum.working.as_series(self.x).missing_sse;
        count * (deviance + missing_sse).ln() + 3.0 * maximum.knots.len() as f64 * count.ln()
    }
}

/// The values of a fit's line, with its jump, at `x`.
fn evaluate_line(fit: &Fit, x: &[f64], layout: &Layout) -> Vec<f64> {
    let jump_start = layout.jump.map_or(f64::INFINITY, |jump| x[x.partition_point(|&x| x <= jump)]);
    let jump = fit.covariate_coefficients.first().copied().unwrap_or(0.0);
    let evaluate = |&location: &f64| {
        let segment = fit.knots.partition_point(|&knot| knot < location);
        let start = segment.checked_sub(1).map_or(x[0], |index| fit.knots[index]);
        let [value, slope] = fit.lines[segment];
        value + slope * (location - start) + jump * f64::from(start < jump_start && location >= jump_start)
    };
    x.iter().map(evaluate).collect()
}

fn build_separation_error(counts: &Counts, knot_count: usize) -> Error {
    let cause = if counts.is_logged {
        "every count of a segment may be zero (separation)"
    } else {
        "a mean reaches zero, which the log scale would avoid"
    };
    Error::Convergence(format!(
        "With {knot_count} joinpoints the censored counts have no maximum likelihood estimate: {cause}. \
         Use fewer joinpoints, a shorter period or wider groups."
    ))
}

/// Fits `counts` with `fixed_knots` or, if there are none, with selected knots. `options.rho` must be zero.
pub fn fit(counts: Counts, options: &Options, fixed_knots: &[f64], control: &Control) -> Result<Fit> {
    let start = counts
        .maximise_likelihood(&options.layout, fixed_knots, control)?
        .ok_or_else(|| build_separation_error(&counts, fixed_knots.len()))?;
    let (fit, Maximum { loglik, working, .. }) = if fixed_knots.is_empty() {
        select_knots(&counts, start, options, control)?
    } else {
        (
            fixed::fit(start.working.as_series(counts.x), &options.layout, fixed_knots, Some(0.0), control)?,
            start,
        )
    };
    let working_rows = (0..counts.x.len()).map(|row| WorkingRow {
        response: working.z[row],
        sqrt_weight: working.sqrt_weight[row],
        missing_information: working.missing_information[row],
    });
    Ok(Fit { loglik, working_rows: working_rows.collect(), ..fit })
}

/// Alternates the search and scoring, from the straight line `start`.
fn select_knots(
    counts: &Counts,
    start: Maximum,
    options: &Options,
    control: &Control,
) -> Result<(Fit, Maximum)> {
    let mut options = Options { max_knots: Some(options.get_max_knots(counts.x.len())), ..*options };
    let mut visited = vec![start];
    loop {
        let current = &visited[visited.len() - 1];
        let problem = Problem::new(current.working.as_series(counts.x), &options.layout, 0.0)?;
        let selected_model = selection::select_model(&problem, &options, control)?;
        let nodes = &selected_model.candidates[selected_model.selected_index].knots;
        let knots: Vec<f64> = nodes.iter().map(|&node| problem.get_location(node)).collect();
        if knots == current.knots {
            control.advance(1)?;
            let fit = build_fit(&problem, selected_model, &options, control);
            return Ok((fit, visited.swap_remove(visited.len() - 1)));
        }
        if let Some(cycle_start) = visited.iter().position(|maximum| maximum.knots == knots) {
            let best = visited
                .drain(cycle_start..)
                .min_by(|a, b| counts.compute_criterion(a).total_cmp(&counts.compute_criterion(b)))
                .expect("a cycle is not empty");
            return Ok((build_fit_at(counts, &best, &options, control)?, best));
        }
        match counts.maximise_likelihood(&options.layout, &knots, control)? {
            Some(maximum) => visited.push(maximum),
            None if knots.len() > options.min_knots => {
                options.max_knots = Some(knots.len() - 1);
                visited.truncate(1);
            }
            None => return Err(build_separation_error(counts, knots.len())),
        }
    }
}

/// The fit with the knots of `maximum`, where the search of its working series prefers others of the same cycle.
fn build_fit_at(counts: &Counts, maximum: &Maximum, options: &Options, control: &Control) -> Result<Fit> {
    let problem = Problem::new(maximum.working.as_series(counts.x), &options.layout, 0.0)?;
    let mut selected_model = selection::select_model(&problem, options, control)?;
    let nodes = problem.find_nodes(&maximum.knots);
    let residuals = problem.fit(&problem.create_search(control), &problem.response, &nodes).1;
    let sse = dot(&residuals, &residuals) + problem.get_missing_sse();
    selected_model.selected_index = nodes.len() - options.min_knots;
    let candidate = &mut selected_model.candidates[selected_model.selected_index];
    let shift = (sse / candidate.sse).ln();
    candidate.criteria[..2].iter_mut().for_each(|criterion| *criterion += shift);
    (candidate.knots, candidate.sse) = (nodes, sse);
    control.advance(1)?;
    Ok(build_fit(&problem, selected_model, options, control))
}
