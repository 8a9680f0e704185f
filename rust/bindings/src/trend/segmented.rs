//! Segmented regression and OKLS, with their intervals and tests.

use epiknot_trend::fit::{Fit, map_series};
use epiknot_trend::resampling::ResamplingPlan;
use epiknot_trend::segmented::{
    self, BandPoints, Family, Options, Selection, Series, TestKind, compute_empirical_intervals, fit,
};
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
    count_bounds: Option<PyReadonlyArray2<'py, f64>>,
    exposure: Option<PyReadonlyArray1<'py, f64>>,
    offset: Option<PyReadonlyArray1<'py, f64>>,
    covariates: Option<PyReadonlyArray2<'py, f64>>,
    groups: Option<PyReadonlyArray1<'py, i64>>,
    is_estimated: Option<PyReadonlyArray2<'py, bool>>,
}

/// A series, and which of the batch's covariates it estimates; `None` means all.
struct MaskedSeries<'a> {
    series: Series<'a>,
    is_estimated: Option<&'a [bool]>,
}

fn select_masked<T: Clone>(values: &[T], mask: &[bool]) -> Vec<T> {
    values.iter().zip(mask.iter().cycle()).filter(|pair| *pair.1).map(|pair| pair.0.clone()).collect()
}

impl MaskedSeries<'_> {
    /// Runs `compute` on the series without the covariates that it does not estimate.
    fn apply_mask<T>(&self, options: &Options, compute: impl FnOnce(&Series, &Options) -> T) -> T {
        let Some(mask) = self.is_estimated else { return compute(&self.series, options) };
        let series = Series { covariates: &select_masked(self.series.covariates, mask), ..self.series };
        compute(&series, &Options { names: select_masked(&options.names, mask), ..options.clone() })
    }

    /// Gives the covariates that were not estimated a coefficient and covariances of zero.
    fn pad_covariates(&self, fit: Fit) -> Fit {
        fn scatter(values: &[f64], mask: impl Iterator<Item = bool>) -> Vec<f64> {
            let mut values = values.iter().copied();
            mask.map(|is_estimated| if is_estimated { values.next().unwrap_or(0.0) } else { 0.0 }).collect()
        }
        let Some(mask) = self.is_estimated else { return fit };
        let full_mask = [&vec![true; 2 * fit.lines.len()], mask].concat();
        let pairs = full_mask.iter().flat_map(|row| full_mask.iter().map(move |column| row & column));
        let (covariate_coefficients, covariance) =
            (scatter(&fit.covariate_coefficients, mask.iter().copied()), scatter(&fit.covariance, pairs));
        Fit { covariate_coefficients, covariance, ..fit }
    }
}

impl SeriesRows<'_> {
    fn split_series(&self) -> PyResult<Vec<MaskedSeries<'_>>> {
        let (starts, x, y, sqrt_weight) = (
            self.starts.as_slice()?,
            self.x.as_slice()?,
            self.response.as_slice()?,
            self.sqrt_weight.as_slice()?,
        );
        let exposure = self.exposure.as_ref().map(|array| array.as_slice()).transpose()?;
        let count_bounds = self.count_bounds.as_ref().map(|array| array.as_slice()).transpose()?;
        let offset = self.offset.as_ref().map(|array| array.as_slice()).transpose()?;
        let groups = self.groups.as_ref().map(|array| array.as_slice()).transpose()?;
        let covariates =
            self.covariates.as_ref().map(|array| array.as_slice()).transpose()?.unwrap_or_default();
        let width = covariates.len() / x.len().max(1);
        let series = (0..starts.len() - 1).map(|series| get_row_range(starts, series)).map(|rows| Series {
            x: &x[rows.clone()],
            y: &y[rows.clone()],
            count_bounds: count_bounds.map(|values| &values.as_chunks().0[rows.clone()]),
            sqrt_weight: &sqrt_weight[rows.clone()],
            exposure: exposure.map(|values| &values[rows.clone()]),
            offset: offset.map(|values| &values[rows.clone()]),
            covariates: &covariates[rows.start * width..rows.end * width],
            groups: groups.map(|values| &values[rows]),
        });
        let masks = self.is_estimated.as_ref().map(|array| array.as_slice()).transpose()?;
        let masked_series = series.zip(starts).map(|(series, &start)| MaskedSeries {
            series,
            is_estimated: masks.map(|masks| &masks[start as usize * width..][..width]),
        });
        Ok(masked_series.collect())
    }
}

#[derive(FromPyObject)]
pub struct Settings {
    family: String,
    covariate_names: Vec<String>,
    min_points: usize,
    min_knots: usize,
    max_knots: Option<usize>,
    start: Vec<f64>,
    fixed_knots: Vec<f64>,
    selection: String,
    alpha: f64,
    permutations: usize,
    resamples: usize,
    seed: u64,
}

fn parse_test_kind(name: &str) -> TestKind {
    if name == "davies" { TestKind::Davies } else { TestKind::Score }
}

impl Settings {
    fn into_options(self) -> Options {
        let family = match self.family.as_str() {
            "normal" => Family::Normal,
            "poisson" => Family::Poisson,
            "quasipoisson" => Family::QuasiPoisson,
            "negative_binomial" => Family::NegativeBinomial,
            _ => Family::Binomial,
        };
        let selection = match self.selection.as_str() {
            "bic" => Selection::Bic,
            "bic3" => Selection::Bic3,
            "wald" => Selection::OklsWald,
            "permutation" => Selection::OklsResampled { resamples: self.permutations, seed: self.seed },
            name => Selection::Sequential(parse_test_kind(name)),
        };
        let Self {
            covariate_names: names, min_points, min_knots, max_knots, start, fixed_knots, alpha, ..
        } = self;
        Options { family, names, min_points, min_knots, max_knots, start, fixed_knots, selection, alpha }
    }
}

#[pyfunction]
pub fn fit_segmented(py: Python<'_>, rows: SeriesRows<'_>, settings: Settings) -> PyResult<BatchResult> {
    let series = rows.split_series()?;
    let options = settings.into_options();
    run(py, "Placing knots", |control| {
        control
            .add_steps(series.iter().map(|masked| options.count_progress_steps(masked.series.x.len())).sum());
        let results = map_series(series.len(), |index| {
            let result =
                series[index].apply_mask(&options, |series, options| fit(series, options, control))?;
            Ok(series[index].pad_covariates(result))
        })?;
        Ok(BatchResult::new(results, options.names.len()))
    })
}

#[pyfunction]
#[pyo3(signature = (rows, settings, *, knots, min_distinct_x, ranges, level))]
pub fn resample_segmented<'py>(
    py: Python<'py>,
    rows: SeriesRows<'py>,
    settings: Settings,
    knots: PyReadonlyArray2<'py, f64>,
    min_distinct_x: PyReadonlyArray1<'py, i64>,
    ranges: PyReadonlyArray2<'py, f64>,
    level: f64,
) -> PyResult<IntervalArrays> {
    let plan = ResamplingPlan { resamples: settings.resamples, level, seed: settings.seed };
    let series = rows.split_series()?;
    let options = settings.into_options();
    let knots = knots.as_slice()?;
    let min_distinct_x = min_distinct_x.as_slice()?;
    let ranges = ranges.as_slice()?.as_chunks().0;
    run(py, "Resampled intervals", |control| {
        control.add_steps(series.len() * plan.resamples);
        let intervals = concatenate_series(series.len(), |index| {
            let fitted = (get_knots(knots, index, series.len()), min_distinct_x[index] as usize);
            series[index].apply_mask(&options, |series, options| {
                compute_empirical_intervals(series, options, fitted, ranges[index], &plan, control)
            })
        })?;
        Ok(intervals.into())
    })
}

/// The points of a band: series i has `x[starts[i]..starts[i + 1]]`, at the covariates in row i.
#[derive(FromPyObject)]
pub struct BandRequest<'py> {
    starts: PyReadonlyArray1<'py, i64>,
    x: PyReadonlyArray1<'py, f64>,
    covariates: PyReadonlyArray2<'py, f64>,
    is_forecast: bool,
}

/// The distances from the fitted line to its limits, on the link scale.
#[derive(IntoPyObject)]
pub struct MarginArrays {
    below: Array,
    above: Array,
}

#[pyfunction]
#[pyo3(signature = (rows, settings, *, knots, min_distinct_x, request, level))]
pub fn resample_segmented_band<'py>(
    py: Python<'py>,
    rows: SeriesRows<'py>,
    settings: Settings,
    knots: PyReadonlyArray2<'py, f64>,
    min_distinct_x: PyReadonlyArray1<'py, i64>,
    request: BandRequest<'py>,
    level: f64,
) -> PyResult<MarginArrays> {
    let plan = ResamplingPlan { resamples: settings.resamples, level, seed: settings.seed };
    let series = rows.split_series()?;
    let options = settings.into_options();
    let (knots, min_distinct_x) = (knots.as_slice()?, min_distinct_x.as_slice()?);
    let (starts, x, covariates) =
        (request.starts.as_slice()?, request.x.as_slice()?, request.covariates.as_slice()?);
    let (width, is_forecast) = (options.names.len(), request.is_forecast);
    let margins = run(py, "Resampled bands", |control| {
        control.add_steps(starts.array_windows().filter(|[start, end]| start < end).count() * plan.resamples);
        concatenate_series(series.len(), |index| {
            let x = &x[get_row_range(starts, index)];
            if x.is_empty() {
                return Ok(Vec::new());
            }
            let mut covariates = covariates[index * width..][..width].to_vec();
            if let Some(mask) = series[index].is_estimated {
                covariates = select_masked(&covariates, mask);
            }
            let points = BandPoints { x, covariates: &covariates, is_forecast };
            let fitted = (get_knots(knots, index, series.len()), min_distinct_x[index] as usize);
            series[index].apply_mask(&options, |series, options| {
                segmented::compute_band_margins(series, options, fitted, points, &plan, control)
            })
        })
    })?;
    let [below, above] = split_columns(&margins);
    Ok(MarginArrays { below, above })
}

/// One test for an additional knot in each series.
#[derive(IntoPyObject)]
pub struct KnotTestArrays {
    statistic: Array,
    p_value: Array,
    location: Array,
}

#[pyfunction]
#[pyo3(signature = (rows, settings, *, knots, kind))]
pub fn test_additional_knot<'py>(
    py: Python<'py>,
    rows: SeriesRows<'py>,
    settings: Settings,
    knots: PyReadonlyArray2<'py, f64>,
    kind: &str,
) -> PyResult<KnotTestArrays> {
    let series = rows.split_series()?;
    let options = settings.into_options();
    let knots = knots.as_slice()?;
    let kind = parse_test_kind(kind);
    let tests = run(py, "Testing", |control| {
        control.add_steps(series.len());
        concatenate_series(series.len(), |index| {
            control.advance(1)?;
            let knots = get_knots(knots, index, series.len());
            Ok(vec![series[index].apply_mask(&options, |series, options| {
                segmented::test_additional_knot(series, options, knots, kind, control)
            })?])
        })
    })?;
    let [statistic, p_value, location] = split_columns(&tests);
    Ok(KnotTestArrays { statistic, p_value, location })
}
