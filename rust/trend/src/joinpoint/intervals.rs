//! Intervals that need the search again: resampled ones, and the joinpoints' confidence region.

use super::autocorrelation::{RestrictedLikelihood, RhoDistribution};
use super::problem::{Layout, Problem, Series};
use crate::censored_count::inflate_residuals;
use crate::resampling::{ErrorDistribution, ResamplingPlan, collect_quantities};
use crate::search::{BrokenLine, Search};
use epiknot_numerics::linalg::{add_scaled, dot};
use epiknot_numerics::{Control, Result};

/// A series with the model that was fitted to it.
pub struct Fitted<'a> {
    pub series: Series<'a>,
    pub layout: Layout,
    pub rho: f64,
    pub rho_is_estimated: bool,
    pub knots: &'a [f64],
}

/// Each joinpoint's limits over the placements with an SSE within `factor` of the minimum, moved one
/// grid point outward as NCI's program does.
pub fn compute_knot_limits(fitted: &Fitted, factor: f64, control: &Control) -> Result<Vec<[f64; 2]>> {
    control.advance(1)?;
    if fitted.knots.is_empty() {
        return Ok(Vec::new());
    }
    let problem = Problem::new(fitted.series, &fitted.layout, fitted.rho)?;
    let (knots, mut search) = (problem.find_nodes(fitted.knots), problem.create_search(control));
    let limit = search.compute_sse(&knots).max(0.0) * factor + search.get_resolution();
    let limits =
        problem.grid.iterate_knot_ranges(knots.len()).enumerate().map(|(index, (earliest, latest))| {
            let (first, last) = search.find_knot_range(&knots, index, limit)?;
            Ok([problem.get_location(earliest.max(first - 1)), problem.get_location(latest.min(last + 1))])
        });
    limits.collect()
}

/// Empirical-quantile intervals of the [`collect_quantities`].
pub fn compute_empirical_intervals(
    fitted: &Fitted,
    range: [f64; 2],
    plan: &ResamplingPlan,
    control: &Control,
) -> Result<Vec<[f64; 3]>> {
    let problem = Problem::new(fitted.series, &fitted.layout, fitted.rho)?;
    let knots = problem.find_nodes(fitted.knots);
    let residuals = problem.fit(&problem.create_search(control), &problem.response, &knots).1;
    let mut mean = problem.response.clone();
    add_scaled(&mut mean, -1.0, &residuals);
    let errors = ErrorDistribution::new(
        &inflate_residuals(&residuals, problem.get_missing_sse()),
        problem.get_df(knots.len()),
    );
    let informative =
        fitted.rho_is_estimated && problem.get_df(knots.len()) >= 2.0 && dot(&residuals, &residuals) > 0.0;
    let other_rhos = if informative {
        RhoDistribution::new(&RestrictedLikelihood::new(&problem, &knots), problem.rho, control)?
    } else {
        None
    };
    let start = || (Search::new(&problem.grid, control), mean.clone(), BrokenLine::default(), Vec::new());
    plan.compute_intervals(control, start, |(search, response, line, locations), rng| {
        errors.fill(response, rng);
        if let Some(rhos) = &other_rhos {
            rhos.apply_drawn_correlation(response, &problem.whitening, rng);
        }
        add_scaled(response, 1.0, &mean);
        problem.load(search, response);
        search.minimise_sse_from(&knots)?;
        search.solve(search.get_knots(), line);
        locations.clear();
        locations.extend(search.get_knots().iter().map(|&node| problem.get_location(node)));
        problem.convert_to_original_units(search.get_knots(), line);
        let jump = problem.has_jump().then_some(line.jump);
        Ok(collect_quantities(fitted.series.x[0], &line.lines, locations, jump.as_slice(), range))
    })
}
