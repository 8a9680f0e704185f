//! Summaries of the posterior that averages over joinpoint models.

use std::sync::OnceLock;

use epiknot_trend::averaged::{Draws, KnotPrior, Options, Quantity, sample_posterior};
use numpy::{PyReadonlyArray1, PyReadonlyArray2};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rayon::prelude::*;

use super::joinpoint::{SeriesRows, Settings};
use super::tables::{Array, concatenate_series, get_knots, get_row_range, split_columns};
use crate::runner::run;

/// About 100 MB. The series beyond it are sampled again for each call, with the same result.
const MAX_CACHED_DRAWS: usize = 1 << 20;

/// The draws of the first series of one fit.
#[pyclass(frozen, module = "epiknot._core.trend")]
#[derive(Default)]
pub struct DrawCache(OnceLock<Vec<OnceLock<Draws>>>);

#[pymethods]
impl DrawCache {
    #[new]
    fn new() -> Self {
        Self::default()
    }
}

/// The quantities of series i are rows `starts[i]..starts[i + 1]`.
#[derive(FromPyObject)]
pub struct Queries<'py> {
    starts: PyReadonlyArray1<'py, i64>,
    kinds: PyReadonlyArray1<'py, i64>,
    arguments: PyReadonlyArray2<'py, f64>,
}

/// `kind` is a value of `epiknot.trend.posterior.Quantity`.
fn parse_quantity((&kind, &[first, second, third]): (&i64, &[f64; 3])) -> PyResult<Quantity> {
    Ok(match kind {
        0 => Quantity::Slope { start: first, end: second },
        1 => Quantity::Change { start: first, knot: second, end: third },
        2 => Quantity::Intercept { start: first, end: second },
        3 => Quantity::Jump,
        4 => Quantity::Knot { start: first, end: second, sign: third },
        5 => Quantity::Trend { x: first },
        6 => Quantity::Forecast { x: first, step_count: second as i32 },
        _ => return Err(PyValueError::new_err(format!("kind={kind} is not a quantity."))),
    })
}

fn build_options(settings: &Settings) -> Options {
    let knot_prior = if !settings.fixed_knots.is_empty() {
        KnotPrior::FixedLocations
    } else if settings.max_knots == Some(settings.min_knots) {
        KnotPrior::FixedCount
    } else {
        KnotPrior::Free { min_count: settings.min_knots, max_count: settings.max_knots.unwrap_or(0) }
    };
    Options {
        layout: settings.to_layout(),
        knot_prior,
        rho: settings.fixed_rho,
        has_dispersion_floor: settings.variance == "se",
        draw_count: settings.resamples,
        seed: settings.seed,
    }
}

/// One entry for each query.
#[derive(IntoPyObject)]
pub struct PosteriorArrays {
    lower: Array,
    median: Array,
    upper: Array,
    lower_tail: Array,
    upper_tail: Array,
    effective_size: Array,
}

#[pyfunction]
#[pyo3(signature = (rows, settings, *, knots, cache, queries, level))]
pub fn summarise_posterior<'py>(
    py: Python<'py>,
    rows: SeriesRows<'py>,
    settings: Settings,
    knots: PyReadonlyArray2<'py, f64>,
    cache: &DrawCache,
    queries: Queries<'py>,
    level: f64,
) -> PyResult<PosteriorArrays> {
    let (series, knots, starts) = (rows.split_series()?, knots.as_slice()?, queries.starts.as_slice()?);
    let quantities = queries.kinds.as_slice()?.iter().zip(queries.arguments.as_slice()?.as_chunks().0);
    let quantities: Vec<Quantity> = quantities.map(parse_quantity).collect::<PyResult<_>>()?;
    let options = build_options(&settings);
    let slot_count = series.len().min(MAX_CACHED_DRAWS / options.draw_count);
    let slots = cache.0.get_or_init(|| (0..slot_count).map(|_| OnceLock::new()).collect());
    let summaries = run(py, "Averaged intervals", |control| {
        control.add_steps(quantities.len());
        concatenate_series(series.len(), |index| {
            let quantities = &quantities[get_row_range(starts, index)];
            if quantities.is_empty() {
                return Ok(Vec::new());
            }
            let uncached = OnceLock::new();
            let slot = slots.get(index).unwrap_or(&uncached);
            let draws = match slot.get() {
                Some(draws) => draws,
                None => {
                    let draws = sample_posterior(
                        series[index],
                        get_knots(knots, index, series.len()),
                        &options,
                        control,
                    )?;
                    slot.get_or_init(|| draws)
                }
            };
            let summarise = |quantity: &Quantity| {
                control.advance(1)?;
                let summary = quantity.summarise(draws, level);
                let [lower_tail, upper_tail] = summary.tails;
                Ok([
                    summary.lower,
                    summary.median,
                    summary.upper,
                    lower_tail,
                    upper_tail,
                    draws.effective_size,
                ])
            };
            // A thread that waits for a nested task starts another series, so nesting would not bound the memory.
            if series.len() == 1 {
                quantities.par_iter().with_min_len(16).map(summarise).collect()
            } else {
                quantities.iter().map(summarise).collect()
            }
        })
    })?;
    let [lower, median, upper, lower_tail, upper_tail, effective_size] = split_columns(&summaries);
    Ok(PosteriorArrays { lower, median, upper, lower_tail, upper_tail, effective_size })
}
