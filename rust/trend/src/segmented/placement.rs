//! Finds the best locations for a given number of knots, with no need of starting values.

use super::data::Knot;
use super::descent::{Descent, Placement, SweepRange};
use super::lattice::Lattice;
use super::model::{Model, State};
use super::working::{Curve, WorkingProblem};
use epiknot_numerics::{Control, Result};

const MAX_ROUNDS: usize = 6;
/// A working problem only approximates a likelihood, so several of its minima are followed.
const MAX_REFINED_MINIMA: usize = 3;
const ADDITIONS: usize = 16;
const FINE_GAP_FRACTIONS: [f64; 5] = [0.0, 0.25, 0.5, 0.75, 1.0];
const MAX_FINE_NODES: usize = 300;
const RESAMPLE_NODES: usize = 64;

/// The best fit with `count` knots, from an `earlier` fit and any `guesses`. If the most promising fits
/// diverges, as when x separates a short segment's events from its non-events, it tries others, and then longer
/// segments.
pub fn find_best_fit(
    model: &Model,
    count: usize,
    earlier: &State,
    guesses: &[Vec<Knot>],
    min_distinct_x: usize,
) -> Result<Option<State>> {
    let mut min_distinct_x = min_distinct_x;
    let mut best = search_with_spacing(model, count, earlier, guesses, min_distinct_x)?;
    if best.is_some() {
        return Ok(best);
    }
    let fewer = match count - 1 {
        0 => Some(model.null.clone()),
        knot_count if knot_count == earlier.curve.knots.len() => Some(earlier.clone()),
        knot_count => find_best_fit(model, knot_count, earlier, &[], min_distinct_x)?,
    };
    let fewer = fewer.unwrap_or_else(|| earlier.clone());
    loop {
        best = find_best_addition(model, count, &fewer, min_distinct_x)?;
        min_distinct_x = (2 * min_distinct_x).max(model.data.distinct_x.len() / (32 * count + 32));
        if best.is_some() || model.data.count_feasible_knots(min_distinct_x, count) < count {
            return Ok(best);
        }
        best = search_with_spacing(model, count, &fewer, guesses, min_distinct_x)?;
        if best.is_some() {
            return Ok(best);
        }
    }
}

/// The best finite fit from adding a knot to `fewer` at locations spread over the series.
fn find_best_addition(
    model: &Model,
    count: usize,
    fewer: &State,
    min_distinct_x: usize,
) -> Result<Option<State>> {
    let (data, mut best): (_, Option<State>) = (model.data, None);
    if fewer.curve.knots.len() + 1 != count {
        return Ok(None);
    }
    for cut in data.get_feasible_cuts(min_distinct_x).step_by(1 + data.distinct_x.len() / ADDITIONS) {
        let mut knots = fewer.curve.knots.clone();
        data.insert(&mut knots, cut, min_distinct_x);
        let best_objective = best.as_ref().map_or(f64::INFINITY, |best| best.quality.objective);
        best = model
            .converge(&knots, fewer, Some(min_distinct_x))?
            .filter(|state| state.quality.objective < best_objective)
            .or(best);
    }
    Ok(best)
}

fn search_with_spacing(
    model: &Model,
    count: usize,
    earlier: &State,
    guesses: &[Vec<Knot>],
    min_distinct_x: usize,
) -> Result<Option<State>> {
    let (mut best, mut refined): (Option<State>, Vec<Vec<Knot>>) = (None, Vec::new());
    let is_exact = model.is_linear() && model.data.covariates.is_empty();
    for _ in 0..if is_exact { 1 } else { MAX_ROUNDS } {
        let around = best.as_ref().unwrap_or(earlier);
        let working = model.get_working_problem(around);
        let mut improved: Option<State> = None;
        let minima =
            find_local_minima(&working, count, &around.curve, guesses, min_distinct_x, model.control)?;
        for Placement { knots, .. } in
            minima.into_iter().take(if model.is_linear() { 1 } else { MAX_REFINED_MINIMA })
        {
            if refined.iter().any(|other| have_same_gaps(other, &knots)) {
                continue;
            }
            let state = model.converge(&knots, around, Some(min_distinct_x))?;
            refined.push(knots);
            refined.extend(state.as_ref().map(|state| state.curve.knots.clone()));
            let best_objective = improved
                .as_ref()
                .or(best.as_ref())
                .map_or(f64::INFINITY, |best| best.quality.objective - model.compute_tolerance(best));
            improved = state.filter(|state| state.quality.objective < best_objective).or(improved);
        }
        if improved.is_none() {
            break;
        }
        best = improved;
    }
    Ok(best)
}

fn have_same_gaps(first: &[Knot], second: &[Knot]) -> bool {
    first.iter().zip(second).all(|(a, b)| a.cut == b.cut || a.location == b.location)
}

/// Distinct local minima of a working problem, best first.
fn find_local_minima(
    working: &WorkingProblem,
    count: usize,
    around: &Curve,
    guesses: &[Vec<Knot>],
    min_distinct_x: usize,
    control: &Control,
) -> Result<Vec<Placement>> {
    let mut descent = Descent::new(working, min_distinct_x, control);
    let mut starts = find_grid_starts(working, count, around, min_distinct_x, control)?;
    starts.extend(guesses.iter().cloned());
    match around.knots.len() {
        knot_count if knot_count == count => starts.push(around.knots.clone()),
        knot_count if knot_count + 1 == count && knot_count > 0 => {
            starts.push(descent.add_best_knot(&around.knots)?)
        }
        _ => {}
    }
    if starts.is_empty() {
        let distinct_x = working.data.distinct_x.len();
        starts.push(
            (1..=count)
                .map(|index| working.data.create_free_knot(index * distinct_x / (count + 1)))
                .collect(),
        );
    }
    let mut minima: Vec<Placement> = Vec::new();
    let keep = |minima: &mut Vec<Placement>, candidate: Placement| {
        let is_new = candidate.sse.is_finite()
            && !minima
                .iter()
                .any(|other| have_same_gaps(&other.knots, &candidate.knots) && other.sse <= candidate.sse);
        if is_new {
            minima.push(candidate);
        }
        is_new
    };
    for start in starts.iter().filter(|start| start.len() == count) {
        let near = descent.descend_from(start, SweepRange::Near)?;
        let knots = near.knots.clone();
        if !near.sse.is_finite() || keep(&mut minima, near) && working.is_solve_inexpensive() {
            keep(&mut minima, descent.descend_from(&knots, SweepRange::Everywhere)?);
        }
    }
    minima.sort_by(|a, b| a.sse.total_cmp(&b.sse));
    // Coupled knots can only improve jointly: remove one, re-optimise the rest, and add one.
    if let Some(best) =
        minima.first().filter(|_| count > 1 && working.is_solve_inexpensive()).map(|best| best.knots.clone())
    {
        for index in 0..count {
            let rest =
                descent.descend_from(&[&best[..index], &best[index + 1..]].concat(), SweepRange::Near)?;
            let start = descent.add_best_knot(&rest.knots)?;
            if start.len() == count {
                keep(&mut minima, descent.descend_from(&start, SweepRange::Near)?);
            }
        }
        minima.sort_by(|a, b| a.sse.total_cmp(&b.sse));
    }
    Ok(minima)
}

/// The best of the minima below a curve's own knots and below the optimum on one grid: enough for a resample.
pub fn find_resample_knots(
    working: &WorkingProblem,
    around: &Curve,
    min_distinct_x: usize,
    control: &Control,
) -> Result<Vec<Knot>> {
    if around.knots.is_empty() {
        return Ok(Vec::new());
    }
    let mut descent = Descent::new(working, min_distinct_x, control);
    let mut best = descent.descend_from(&around.knots, SweepRange::Near)?;
    let lattice = Lattice::new(working.data, &working.weight.by_x, min_distinct_x, &[0.5], RESAMPLE_NODES);
    let response = working.compute_adjusted_response(around);
    if let Some(start) =
        lattice.find_optimum(around.knots.len(), &response, working.get_response_squares(), control)?
    {
        best = Some(descent.descend_from(&start, SweepRange::Near)?)
            .filter(|candidate| candidate.sse < best.sse)
            .unwrap_or(best);
    }
    Ok(best.knots)
}

/// The exact optima on several grids, which often lie in different basins of attraction.
fn find_grid_starts(
    working: &WorkingProblem,
    count: usize,
    around: &Curve,
    min_distinct_x: usize,
    control: &Control,
) -> Result<Vec<Vec<Knot>>> {
    let response = working.compute_adjusted_response(around);
    // The search's cost rises steeply with both nodes and knots.
    let max_nodes = if count <= 3 { 256 } else { 128 };
    let mut starts = Vec::new();
    let mut grids = vec![(&[0.0, 1.0][..], max_nodes), (&[0.5], max_nodes), (&[0.25, 0.75], max_nodes)];
    // With no earlier fit to build on, a finer grid is worth its cost.
    if around.knots.is_empty()
        && count > 1
        && FINE_GAP_FRACTIONS.len() * working.data.distinct_x.len() <= MAX_FINE_NODES
    {
        grids.push((&FINE_GAP_FRACTIONS, MAX_FINE_NODES));
    }
    for (gap_fractions, max_nodes) in grids {
        let lattice =
            Lattice::new(working.data, &working.weight.by_x, min_distinct_x, gap_fractions, max_nodes);
        starts.extend(lattice.find_optimum(count, &response, working.get_response_squares(), control)?);
        if working.data.distinct_x.len() > 4 * max_nodes {
            break;
        }
    }
    Ok(starts)
}
