//! Joinpoint fits and their intervals.

use epiknot_trend::fit::map_series;
use epiknot_trend::joinpoint::censored::{self, Counts};
use epiknot_trend::joinpoint::comparison::compare_series;
use epiknot_trend::joinpoint::intervals::{self, Fitted};
use epiknot_trend::joinpoint::{Correlation, Layout, Options, Selection, Series, fit, fixed};
use epiknot_trend::resampling::ResamplingPlan;
use numpy::{PyReadonlyArray1, PyReadonlyArray2};
use pyo3::prelude::*;

use super::tables::{
    Array, BatchResult, IntervalArrays, concatenate_series, get_knots, get_row_range, split_columns,
};
use crate::runner::run;

#[derive(FromPyObject)]
pub struct SeriesRows<'py> {
    starts: PyReadonlyArray1<'py, i64>,
    x: PyReadonlyArray1<'py, f64>,
    response: PyReadonlyArray1<'py, f64>,
    sqrt_weight: PyReadonlyArray1<'py, f64>,
    missing_information: Option<PyReadonlyArray1<'py, f64>>,
    count_bounds: Option<PyReadonlyArray2<'py, f64>>,
    count_scale: Option<PyReadonlyArray1<'py, f64>>,
}

impl SeriesRows<'_> {
    pub fn split_series(&self) -> PyResult<Vec<Series<'_>>> {
        let (starts, x, response, sqrt_weight) = (
            self.starts.as_slice()?,
            self.x.as_slice()?,
            self.response.as_slice()?,
            self.sqrt_weight.as_slice()?,
        );
        let missing_information =
            self.missing_information.as_ref().map(|array| array.as_slice()).transpose()?;
        let rows = (0..starts.len() - 1).map(|series| get_row_range(starts, series));
        Ok(rows
            .map(|rows| Series {
                x: &x[rows.clone()],
                z: &response[rows.clone()],
                missing_sse: missing_information.map_or(0.0, |values| values[rows.clone()].iter().sum()),
                sqrt_weight: &sqrt_weight[rows],
            })
            .collect())
    }

    /// Returns the counts of each series that has censored ones; the bounds of the others are NaN.
    fn split_counts(&self, settings: &Settings) -> PyResult<Vec<Option<Counts<'_>>>> {
        let (starts, x) = (self.starts.as_slice()?, self.x.as_slice()?);
        let (Some(bounds), Some(scale)) = (&self.count_bounds, &self.count_scale) else {
            return Ok(vec![None; starts.len() - 1]);
        };
        let (bounds, scale) = (bounds.as_slice()?.as_chunks::<2>().0, scale.as_slice()?);
        let counts = (0..starts.len() - 1).map(|series| get_row_range(starts, series)).map(|rows| {
            (!bounds[rows.start][0].is_nan()).then(|| Counts {
                x: &x[rows.clone()],
                bounds: &bounds[rows.clone()],
                scale: &scale[rows],
                per: settings.per,
                is_logged: settings.link == "log",
            })
        });
        Ok(counts.collect())
    }
}

#[derive(FromPyObject)]
pub struct Settings {
    link: String,
    per: f64,
    min_from_end: usize,
    min_between: usize,
    grid_points: usize,
    jump: Option<f64>,
    pub min_knots: usize,
    pub max_knots: Option<usize>,
    selection: String,
    permutations: usize,
    alpha: f64,
    rho: Option<f64>,
    pub fixed_rho: Option<f64>,
    pub variance: String,
    uses_nci_correlation: bool,
    slope_errors_omit_jump: bool,
    pub fixed_knots: Vec<f64>,
    pub resamples: usize,
    pub seed: u64,
}

impl Settings {
    pub fn to_layout(&self) -> Layout {
        Layout {
            from_end: self.min_from_end,
            between: self.min_between,
            grid_points: self.grid_points,
            jump: self.jump,
            correlation: if self.uses_nci_correlation {
                Correlation::Nci
            } else {
                Correlation::Antedependence
            },
        }
    }

    fn to_options(&self) -> Options {
        let selection = match self.selection.as_str() {
            "bic" => Selection::Bic,
            "bic3" => Selection::Bic3,
            "wbic" => Selection::WeightedBic,
            _ => {
                Selection::Permutation { permutations: self.permutations, alpha: self.alpha, seed: self.seed }
            }
        };
        Options {
            layout: self.to_layout(),
            min_knots: self.min_knots,
            max_knots: self.max_knots,
            selection,
            rho: self.rho,
            slope_errors_omit_jump: self.slope_errors_omit_jump,
        }
    }
}

#[pyfunction]
pub fn fit_joinpoint(py: Python<'_>, rows: SeriesRows<'_>, settings: Settings) -> PyResult<BatchResult> {
    let series = rows.split_series()?;
    let counts = rows.split_counts(&settings)?;
    let options = settings.to_options();
    run(py, "Joinpoint", |control| {
        control.add_steps(series.iter().map(|series| options.count_progress_steps(series.x.len())).sum());
        let results =
            map_series(series.len(), |index| match (counts[index], settings.fixed_knots.as_slice()) {
                (Some(counts), knots) => censored::fit(counts, &options, knots, control),
                (None, []) => fit(series[index], &options, control),
                (None, knots) => fixed::fit(series[index], &options.layout, knots, options.rho, control),
            })?;
        Ok(BatchResult::new(results, usize::from(settings.jump.is_some())))
    })
}

/// Pairs each series with the `knots` and `rho` of its fit.
fn restore_fits<'a>(
    rows: &'a SeriesRows,
    settings: &Settings,
    knots: &'a [f64],
    rho: &[f64],
) -> PyResult<Vec<Fitted<'a>>> {
    let fits = rows.split_series()?.into_iter().enumerate().map(|(index, series)| Fitted {
        series,
        layout: settings.to_layout(),
        rho: rho[index],
        rho_is_estimated: settings.rho.is_none(),
        knots: get_knots(knots, index, rho.len()),
    });
    Ok(fits.collect())
}

/// Profile confidence limits, one pair for each knot of each series.
#[derive(IntoPyObject)]
pub struct KnotLimitArrays {
    lower: Array,
    upper: Array,
}

#[pyfunction]
#[pyo3(signature = (rows, settings, *, knots, rho, max_sse_ratios))]
pub fn profile_joinpoints<'py>(
    py: Python<'py>,
    rows: SeriesRows<'py>,
    settings: Settings,
    knots: PyReadonlyArray2<'py, f64>,
    rho: PyReadonlyArray1<'py, f64>,
    max_sse_ratios: PyReadonlyArray1<'py, f64>,
) -> PyResult<KnotLimitArrays> {
    let fits = restore_fits(&rows, &settings, knots.as_slice()?, rho.as_slice()?)?;
    let max_sse_ratios = max_sse_ratios.as_slice()?;
    let limits = run(py, "Joinpoint intervals", |control| {
        control.add_steps(fits.len());
        concatenate_series(fits.len(), |index| {
            intervals::compute_knot_limits(&fits[index], max_sse_ratios[index], control)
        })
    })?;
    let [lower, upper] = split_columns(&limits);
    Ok(KnotLimitArrays { lower, upper })
}

#[pyfunction]
#[pyo3(signature = (rows, settings, *, knots, rho, ranges, level))]
pub fn resample_joinpoint<'py>(
    py: Python<'py>,
    rows: SeriesRows<'py>,
    settings: Settings,
    knots: PyReadonlyArray2<'py, f64>,
    rho: PyReadonlyArray1<'py, f64>,
    ranges: PyReadonlyArray2<'py, f64>,
    level: f64,
) -> PyResult<IntervalArrays> {
    let fits = restore_fits(&rows, &settings, knots.as_slice()?, rho.as_slice()?)?;
    let ranges = ranges.as_slice()?.as_chunks().0;
    let plan = ResamplingPlan { resamples: settings.resamples, level, seed: settings.seed };
    let resample = if settings.fixed_knots.is_empty() {
        intervals::compute_empirical_intervals
    } else {
        fixed::compute_empirical_intervals
    };
    run(py, "Resampled intervals", |control| {
        control.add_steps(fits.len() * plan.resamples);
        Ok(concatenate_series(fits.len(), |index| resample(&fits[index], ranges[index], &plan, control))?
            .into())
    })
}

/// The permutation tests of coincidence and of parallelism, in that order.
#[derive(IntoPyObject)]
pub struct ComparisonArrays {
    statistic: Array,
    p_value: Array,
}

#[pyfunction]
#[pyo3(signature = (rows, settings, *, n_knots))]
pub fn compare_joinpoint_series(
    py: Python<'_>,
    rows: SeriesRows<'_>,
    settings: Settings,
    n_knots: usize,
) -> PyResult<ComparisonArrays> {
    let series = rows.split_series()?;
    let tests = run(py, "Comparing trends", |control| {
        control.add_steps(2 * settings.permutations);
        compare_series(
            [series[0], series[1]],
            &settings.to_layout(),
            n_knots,
            settings.permutations,
            settings.seed,
            control,
        )
    })?;
    let [statistic, p_value] = split_columns(&tests);
    Ok(ComparisonArrays { statistic, p_value })
}
