//! Chooses the number of joinpoints.

use rand::seq::SliceRandom;

use super::options::{Options, Selection};
use super::problem::Problem;
use crate::fit::Test;
use crate::gram_schmidt::GramSchmidt;
use crate::optimise::find_argmin;
use crate::resampling::{compute_p_value, resample};
use crate::search::Search;
use epiknot_numerics::linalg::{add_scaled, dot};
use epiknot_numerics::random::derive_seed;
use epiknot_numerics::{Control, Error, Result};

/// The best fit with some number of joinpoints.
pub struct Candidate {
    pub knots: Vec<usize>,
    /// Exactly zero for a perfect fit.
    pub sse: f64,
    pub criteria: [f64; 3],
    residuals: Vec<f64>,
}

pub struct SelectedModel {
    pub candidates: Vec<Candidate>,
    pub selected_index: usize,
    pub tests: Vec<Test>,
}

pub fn select_model(problem: &Problem, options: &Options, control: &Control) -> Result<SelectedModel> {
    let candidates =
        fit_candidates(problem, options.min_knots, options.get_max_knots(problem.x.len()), control)?;
    let mut tests = Vec::new();
    let minimise_criterion = |mix: fn(f64) -> f64| {
        let criteria = candidates.iter().map(|candidate| candidate.criteria);
        find_argmin(criteria.map(|[bic, bic3, weight]| bic + mix(weight) * (bic3 - bic)))
    };
    let selected_index = match options.selection {
        _ if candidates[candidates.len() - 1].sse == 0.0 => candidates.len() - 1,
        Selection::Bic => minimise_criterion(|_| 0.0),
        Selection::Bic3 => minimise_criterion(|_| 1.0),
        Selection::WeightedBic => minimise_criterion(|weight| weight),
        Selection::Permutation { permutations, alpha, seed } => {
            let (mut low, mut high) = (0, candidates.len() - 1);
            while low < high {
                let (null, alternative) = (&candidates[low], &candidates[high]);
                let test = Test {
                    null_knots: null.knots.len(),
                    alternative_knots: alternative.knots.len(),
                    statistic: null.sse / alternative.sse,
                    p_value: run_permutation_test(problem, null, alternative, permutations, seed, control)?,
                    level: alpha / (candidates.len() - 1 - low) as f64,
                };
                (low, high) = if test.p_value < test.level { (low + 1, high) } else { (low, high - 1) };
                tests.push(test);
            }
            low
        }
    };
    Ok(SelectedModel { candidates, selected_index, tests })
}

/// The best fit for each number of joinpoints that the series has room for, up to a perfect fit.
pub fn fit_candidates(
    problem: &Problem,
    min_knots: usize,
    max_knots: usize,
    control: &Control,
) -> Result<Vec<Candidate>> {
    let count = problem.x.len();
    let feasible_knots = problem.grid.get_max_knots().min((problem.get_df(0).max(1.0) as usize - 1) / 2);
    if feasible_knots < min_knots {
        return Err(Error::Data(format!(
            "{count} observations leave room for {feasible_knots} joinpoints, but at least {min_knots} were requested. \
             Request fewer, or lower min_from_end and min_between."
        )));
    }
    let mut search = problem.create_search(control);
    let perfect = problem.compute_rounding_sse().max(search.get_resolution());
    let (mut candidates, mut projection) = (Vec::with_capacity(max_knots + 1), GramSchmidt::default());
    for knot_count in 0..=max_knots.min(feasible_knots) {
        search.minimise_sse(knot_count)?;
        search.prefer_early_knots();
        let knots = search.get_knots().to_vec();
        let residuals = problem.fit(&search, &problem.response, &knots).1;
        let sse = Some(dot(&residuals, &residuals) + problem.get_missing_sse())
            .filter(|&sse| sse > perfect)
            .unwrap_or(0.0);
        if knot_count >= min_knots {
            let cost = (count as f64).ln() / count as f64;
            let bic = (sse / count as f64).ln() + (count as f64 - problem.get_df(knot_count)) * cost;
            let weight = (0..knot_count)
                .map(|index| compute_partial_r_squared(problem, &knots, index, &mut projection));
            let criteria = [bic, bic + knot_count as f64 * cost, weight.fold(0.0, f64::max)];
            candidates.push(Candidate { knots, sse, criteria, residuals });
        } else if sse == 0.0 {
            return Err(Error::Data(format!(
                "{knot_count} joinpoints fit the series exactly, so the locations of {min_knots} are not identifiable. \
                 Use n_knots={knot_count}."
            )));
        }
        if sse == 0.0 {
            break;
        }
    }
    Ok(candidates)
}

/// The fraction of a line's SSE that one joinpoint explains, between its two neighbours.
fn compute_partial_r_squared(
    problem: &Problem,
    knots: &[usize],
    index: usize,
    projection: &mut GramSchmidt,
) -> f64 {
    let window = problem.get_rows_between(
        problem.get_segment_start(knots, index),
        problem.get_segment_start(knots, index + 2),
    );
    let (rows, knot) = (&problem.rows[window.clone()], problem.grid.get_position(knots[index]));
    projection.clear();
    projection.add(rows.iter().map(|row| row.one));
    projection.add(rows.iter().map(|row| row.x - knot * row.one));
    if window.contains(&problem.after_jump) {
        projection.add(rows.iter().map(|row| row.step));
    }
    let mut response = problem.response[window.clone()].to_vec();
    let straight = projection.residualise(&mut response);
    projection.add(window.map(|row| problem.whiten(row, |row| (problem.x[row] - knot).max(0.0))));
    if straight > 0.0 { 1.0 - projection.residualise(&mut response) / straight } else { 0.0 }
}

/// The p-value of the SSE ratio of `null` to `alternative`, from permutations of the null model's residuals.
fn run_permutation_test(
    problem: &Problem,
    null: &Candidate,
    alternative: &Candidate,
    permutations: usize,
    seed: u64,
    control: &Control,
) -> Result<f64> {
    let mut fitted = problem.response.clone();
    add_scaled(&mut fitted, -1.0, &null.residuals);
    let seed = derive_seed(seed, &[null.knots.len() as u64]);
    let start = || (Search::new(&problem.grid, control), fitted.clone());
    let as_extreme = resample(permutations, seed, control, start, |(search, response), rng| {
        response.copy_from_slice(&null.residuals);
        response.shuffle(rng);
        add_scaled(response, 1.0, &fitted);
        problem.load(search, response);
        let limit = search.minimise_sse_from(&null.knots)? * alternative.sse / null.sse;
        search.has_cost_below(alternative.knots.len(), limit + search.get_resolution())
    })?;
    Ok(compute_p_value(&as_extreme))
}
