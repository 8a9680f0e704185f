//! OKLS: from many knots, drop one and place the rest again until the weakest is significant.

use rand::RngExt;
use rand::seq::SliceRandom;

use super::inference::compute_slope_change_variance;
use super::lattice::Lattice;
use super::model::{Model, State};
use super::solver::Solver;
use crate::fit::Test;
use crate::probability::compute_two_sided_p_value;
use crate::resampling::resample;
use crate::search::Search;
use epiknot_numerics::Result;
use epiknot_numerics::linalg::dot;

const MAX_NODES: usize = 64;

/// The abstract's test: the least significant change of slope, with the knots treated as known.
pub fn run_wald_test(model: &Model, state: &State, alpha: f64) -> Test {
    let (count, lines) = (state.curve.knots.len(), &state.curve.lines);
    let covariance = model.compute_covariance(state, &state.curve.knots);
    let ratios = (0..count).map(|index| {
        (lines[index + 1][1] - lines[index][1]).abs()
            / compute_slope_change_variance(&covariance.matrix, index).sqrt()
    });
    let statistic = ratios.map(|ratio| ratio.max(0.0)).fold(f64::INFINITY, f64::min);
    Test {
        null_knots: count - 1,
        alternative_knots: count,
        statistic,
        p_value: compute_two_sided_p_value(statistic, covariance.df),
        level: alpha / count as f64,
    }
}

/// Minus the log of the weakest knot's nominal p-value. That is the F test, on a location and a change of
/// slope, of the increase in SSE from dropping a knot and placing the rest again.
fn compute_evidence(fewer_sse: f64, sse: f64, df: f64) -> f64 {
    0.5 * df * (fewer_sse / sse.max(1e-300)).max(1.0).ln()
}

/// The strongest evidence at any step up to `max_knots` knots. Upper bounds prune most of the search.
fn find_max_evidence(search: &mut Search, max_knots: usize, rows: usize) -> Result<f64> {
    let mut max_evidence = 0.0;
    for count in 1..=max_knots {
        let df = (rows - 2 * count - 2) as f64;
        let needed = search.find_upper_bound(count - 1)? * (-2.0 * max_evidence / df).exp();
        if let Some(sse) = search.minimise_sse_below(count, needed)? {
            max_evidence = compute_evidence(search.minimise_sse(count - 1)?, sse, df).max(max_evidence);
        }
    }
    Ok(max_evidence)
}

/// What a resample treats as exchangeable.
#[derive(Clone, Copy, PartialEq)]
pub enum ResamplingUnit {
    Rows,
    /// The means at each value of x, whose rows may share noise.
    DistinctX,
    Clusters,
}

impl ResamplingUnit {
    /// The units against which a knot must be significant.
    pub fn iterate_applicable(model: &Model) -> impl Iterator<Item = Self> {
        let (distinct_x, clusters) = (model.has_replicates(), model.is_clustered());
        let used = [
            (Self::Rows, !distinct_x && !clusters),
            (Self::DistinctX, distinct_x),
            (Self::Clusters, clusters),
        ];
        used.into_iter().filter_map(|(unit, used)| used.then_some(unit))
    }
}

/// The strongest evidence that any step finds in each of many resampled straight lines.
pub struct Calibration {
    unit: ResamplingUnit,
    max_evidence: Vec<f64>,
    /// The observed SSE for each number of knots, on the grid that the resamples use.
    on_grid: Vec<f64>,
}

impl Calibration {
    pub fn new(
        model: &Model,
        unit: ResamplingUnit,
        max_knots: usize,
        min_distinct_x: usize,
        resamples: usize,
        seed: u64,
    ) -> Result<Self> {
        let (data, control, working) = (model.data, model.control, model.get_working_problem(&model.null));
        let lattice = Lattice::new(data, &working.weight.by_x, min_distinct_x, &[0.0], MAX_NODES);
        let (mut order, (mut sqrt_weights, mut residuals)) =
            (Vec::new(), model.compute_between_x_residuals(&model.null));
        if unit != ResamplingUnit::DistinctX {
            let (weights, row_residuals) = model.compute_conditional_residuals(&model.null);
            order = data.sort_within_x(&row_residuals);
            sqrt_weights = order.iter().map(|&row| weights[row].sqrt()).collect();
            residuals = order
                .iter()
                .zip(&sqrt_weights)
                .map(|(&row, sqrt_weight)| row_residuals[row] * sqrt_weight)
                .collect();
        }
        let max_knots =
            max_knots.min(lattice.grid.get_max_knots()).min(residuals.len().saturating_sub(3) / 2);
        let squares = dot(&residuals, &residuals);
        let load = |search: &mut Search, errors: &[f64]| {
            let weighted = |index: usize| sqrt_weights[index] * errors[index];
            let sums = if unit == ResamplingUnit::DistinctX {
                (0..errors.len()).map(weighted).collect()
            } else {
                data.sum_by_x(weighted)
            };
            lattice.load(search, &sums, squares);
        };

        let (mut search, mut solver) = (Search::new(&lattice.grid, control), Solver::new(&working));
        if unit == ResamplingUnit::DistinctX {
            load(&mut search, &residuals);
        } else {
            lattice.load(
                &mut search,
                &working.compute_adjusted_response(&model.null.curve),
                working.get_response_squares(),
            );
        }
        let mut on_grid: Vec<f64> = Vec::new();
        for count in 0..=max_knots {
            let mut sse = search.minimise_sse(count)?;
            if unit != ResamplingUnit::DistinctX {
                sse = solver.compute_sse(&lattice.get_knots(&search)).unwrap_or(f64::INFINITY);
            }
            on_grid.push(sse.min(on_grid.last().copied().unwrap_or(sse)));
        }

        let start = || (Search::new(&lattice.grid, control), residuals.clone());
        let max_evidence = resample(resamples, seed, control, start, |(search, errors), rng| {
            errors.copy_from_slice(&residuals);
            if unit == ResamplingUnit::Clusters {
                let signs: Vec<f64> =
                    (0..data.group_count).map(|_| if rng.random() { 1.0 } else { -1.0 }).collect();
                errors
                    .iter_mut()
                    .zip(&order)
                    .for_each(|(error, &row)| *error *= signs[data.groups[row] as usize]);
            } else {
                errors.shuffle(rng);
            }
            load(search, errors);
            find_max_evidence(search, max_knots, errors.len())
        })?;
        Ok(Self { unit, max_evidence, on_grid })
    }

    /// The fraction of straight lines with evidence as strong as this step's. The step counts for no
    /// more than it would on the resamples' grid, and for no more than with continuous knots.
    pub fn test_step(&self, model: &Model, fewer: &State, state: &State, alpha: f64) -> Test {
        let count = state.curve.knots.len();
        let (df, ratio) = match self.unit {
            ResamplingUnit::DistinctX => {
                (model.get_between_x_df(count), model.compute_between_x_sse_ratio(fewer, state))
            }
            _ => (model.get_df(count), model.compute_sse_ratio(fewer, state)),
        };
        let on_grid =
            self.on_grid.get(count).map_or(0.0, |&sse| compute_evidence(self.on_grid[count - 1], sse, df));
        let statistic = compute_evidence(ratio, 1.0, df).min(on_grid);
        let as_strong =
            self.max_evidence.iter().filter(|&&max_evidence| max_evidence >= statistic - 1e-9).count();
        let p_value = (1 + as_strong) as f64 / (1 + self.max_evidence.len()) as f64;
        Test { null_knots: count - 1, alternative_knots: count, statistic, p_value, level: alpha }
    }
}
