//! Broken lines with continuous knots in generalised linear models: segmented regression and OKLS.

mod bands;
mod binned_resampling;
mod data;
mod descent;
mod family;
mod inference;
mod intervals;
mod knot_constraints;
mod knot_tests;
mod lattice;
mod likelihood;
mod model;
mod moments;
mod okls;
mod options;
mod placement;
mod report;
mod selection;
mod solver;
mod variance_components;
mod working;

pub use bands::BandPoints;
pub use data::Series;
pub use family::Family;
pub use options::{Options, Selection, TestKind};

use super::fit::Fit;
use super::resampling::ResamplingPlan;
use data::Data;
use epiknot_numerics::{Control, Error, Result};
use model::{Model, State};

pub fn fit(series: &Series, options: &Options, control: &Control) -> Result<Fit> {
    let data = Data::new(series, options.family, control)?;
    let model = Model::new(series, &data, options, control)?;
    selection::fit(&model, series, options)
}

/// Runs `compute` on the model that an earlier fit found, rebuilt from its knots.
fn with_restored_fit<T>(
    series: &Series,
    options: &Options,
    knots: &[f64],
    control: &Control,
    compute: impl FnOnce(&Model, State) -> Result<T>,
) -> Result<T> {
    let data = Data::new(series, options.family, control)?;
    let model = Model::new(series, &data, options, control)?;
    let mut state = model.converge(&data.create_knots(series, knots), &model.null, None)?;
    if state.is_none() {
        // Scoring may diverge from a straight line to a steep segment, so repeat the original search.
        let states = selection::fit_candidates(&model, series, options)?.0;
        state = states.into_iter().find(|state| state.curve.knots.len() == knots.len());
    }
    compute(
        &model,
        state.ok_or_else(|| {
            Error::Convergence("Refitting the model at its estimated knots did not converge.".into())
        })?,
    )
}

/// Empirical-quantile intervals of a fit whose segments were allowed `min_distinct_x` distinct x values.
pub fn compute_empirical_intervals(
    series: &Series,
    options: &Options,
    (knots, min_distinct_x): (&[f64], usize),
    range: [f64; 2],
    plan: &ResamplingPlan,
    control: &Control,
) -> Result<Vec<[f64; 3]>> {
    with_restored_fit(series, options, knots, control, |model, state| {
        intervals::compute_empirical_intervals(model, &State { min_distinct_x, ..state }, series, range, plan)
    })
}

/// The margins below and above that same fit at `points`, on the link scale.
pub fn compute_band_margins(
    series: &Series,
    options: &Options,
    (knots, min_distinct_x): (&[f64], usize),
    points: BandPoints,
    plan: &ResamplingPlan,
    control: &Control,
) -> Result<Vec<[f64; 2]>> {
    with_restored_fit(series, options, knots, control, |model, state| {
        bands::compute_margins(model, &State { min_distinct_x, ..state }, series, points, plan)
    })
}

/// The statistic, p-value and best trial location of a test for one knot more than `knots`.
pub fn test_additional_knot(
    series: &Series,
    options: &Options,
    knots: &[f64],
    kind: TestKind,
    control: &Control,
) -> Result<[f64; 3]> {
    with_restored_fit(series, options, knots, control, |model, state| {
        let evidence = knot_tests::test_additional_knot(model, &state, kind)?;
        Ok([evidence.statistic, evidence.p_value, series.x[0] + evidence.location * model.data.span])
    })
}
