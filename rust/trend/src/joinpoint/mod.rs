//! Joinpoint regression with the conventions of NCI's program (Kim et al. 2000, 2017 and 2023).

mod autocorrelation;
pub mod censored;
pub mod comparison;
mod covariance;
pub mod fixed;
pub mod intervals;
mod options;
mod problem;
mod selection;
mod whitening;

pub use options::{Options, Selection};
pub(crate) use problem::find_first_row_after_jump;
pub use problem::{Layout, Series};
pub use whitening::Correlation;
pub(crate) use whitening::Whitening;

use super::fit::{Fit, Model};
use epiknot_numerics::linalg::dot;
use epiknot_numerics::{Control, Result};
use problem::Problem;
use selection::SelectedModel;

pub fn fit(series: Series, options: &Options, control: &Control) -> Result<Fit> {
    let (problem, selected_model) = match options.rho {
        Some(rho) => {
            let problem = Problem::new(series, &options.layout, rho)?;
            let selected_model = selection::select_model(&problem, options, control)?;
            (problem, selected_model)
        }
        None => autocorrelation::select_model(series, options, control)?,
    };
    control.advance(1)?;
    Ok(build_fit(&problem, selected_model, options, control))
}

fn build_fit(problem: &Problem, selected_model: SelectedModel, options: &Options, control: &Control) -> Fit {
    let selected = &selected_model.candidates[selected_model.selected_index];
    let (knots, squared_unit) = (&selected.knots, problem.unit * problem.unit);
    let (mut line, mut residuals) = problem.fit(&problem.create_search(control), &problem.response, knots);
    if selected.sse == 0.0 {
        residuals.fill(0.0);
    }
    let (count, sse) = (residuals.len() as f64, dot(&residuals, &residuals) + problem.get_missing_sse());
    let deviance = sse * squared_unit;
    problem.convert_to_original_units(knots, &mut line);
    problem.whitening.unwhiten(&mut residuals);
    let z_unit = problem.get_line_units()[0];
    let unjoined = if options.slope_errors_omit_jump && problem.has_jump() {
        covariance::compute_without_jump(problem, knots, &residuals, line.jump / z_unit)
    } else {
        covariance::compute_unjoined_covariance(problem, knots, &residuals)
    };
    let log_variance = (std::f64::consts::TAU * sse * z_unit * z_unit / count).ln();
    let locations = |knots: &[usize]| knots.iter().map(|&node| problem.get_location(node)).collect();
    let models = selected_model.candidates.iter().map(|candidate| {
        let [bic, bic3, weight] = candidate.criteria;
        let shift = 2.0 * problem.unit.ln();
        Model {
            knots: locations(&candidate.knots),
            deviance: candidate.sse * squared_unit,
            criteria: [bic + shift, bic3 + shift, weight],
        }
    });
    Fit {
        knots: locations(knots),
        lines: line.lines,
        covariate_coefficients: problem.has_jump().then_some(line.jump).into_iter().collect(),
        covariance: unjoined.covariance,
        df: unjoined.df,
        deviance,
        loglik: -0.5 * (count * (log_variance + 1.0) + problem.whitening.compute_log_determinant()),
        dispersion: unjoined.variance * squared_unit,
        nuisance: problem.rho,
        min_distinct_x: 0,
        shared_variance_ratio: 0.0,
        slope_excess: [0.0; 2],
        models: models.collect(),
        tests: selected_model.tests,
        working_rows: Vec::new(),
    }
}
