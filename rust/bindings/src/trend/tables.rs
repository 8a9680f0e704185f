//! Packs the results of many series into named arrays, padded to the maximum knot count among them.

use std::convert::Infallible;
use std::ops::Range;

use epiknot_numerics::{Error, Result};
use epiknot_trend::fit::{Fit, map_series};
use numpy::ndarray::{self, Dimension, Ix1, Ix2, Ix3, ShapeBuilder};
use numpy::{Element, IntoPyArray, PyArray};
use pyo3::prelude::*;
use rayon::prelude::*;

/// An array that is built without the GIL, and moved into NumPy when it is returned.
pub struct Array<T = f64, D = Ix1>(ndarray::Array<T, D>);

impl<'py, T: Element, D: Dimension> IntoPyObject<'py> for Array<T, D> {
    type Target = PyArray<T, D>;
    type Output = Bound<'py, Self::Target>;
    type Error = Infallible;

    fn into_pyobject(self, py: Python<'py>) -> std::result::Result<Self::Output, Infallible> {
        Ok(self.0.into_pyarray(py))
    }
}

/// Returns one field of every item.
pub fn collect_field<Item, T>(items: &[Item], get_field: impl Fn(&Item) -> T) -> Array<T> {
    Array(items.iter().map(get_field).collect())
}

/// Returns an array with one item along each index of its first axis. Entries that `fill` skips are `padding`.
fn stack_padded<Item: Sync, D: Dimension>(
    items: &[Item],
    shape: impl ShapeBuilder<Dim = D>,
    padding: f64,
    fill: impl Fn(&Item, &mut [f64]) + Sync,
) -> Array<f64, D> {
    let mut array = ndarray::Array::zeros(shape);
    let values = array.as_slice_mut().expect("a new array is contiguous");
    let width = (values.len() / items.len().max(1)).max(1);
    values.par_chunks_mut(width).zip(items).with_min_len(256).for_each(|(row, item)| {
        row.fill(padding);
        fill(item, row);
    });
    Array(array)
}

/// Concatenates the rows that `compute_rows` returns for each series.
pub fn concatenate_series<Row: Send>(
    series_count: usize,
    compute_rows: impl Fn(usize) -> Result<Vec<Row>> + Sync,
) -> Result<Vec<Row>> {
    // Long-lived small allocations would fragment the heap between the freed workspaces.
    const BLOCK_SIZE: usize = 1024;
    let mut rows = Vec::new();
    for first in (0..series_count).step_by(BLOCK_SIZE) {
        for result in map_series(BLOCK_SIZE.min(series_count - first), |index| compute_rows(first + index))? {
            rows.extend(result?);
        }
    }
    Ok(rows)
}

/// Returns the row indices of one series.
pub fn get_row_range(starts: &[i64], series: usize) -> Range<usize> {
    starts[series] as usize..starts[series + 1] as usize
}

/// Returns the knots of one series, from a row-major matrix padded with NaN.
pub fn get_knots(padded: &[f64], series: usize, series_count: usize) -> &[f64] {
    let width = padded.len() / series_count;
    let row = &padded[series * width..][..width];
    &row[..row.partition_point(|knot| !knot.is_nan())]
}

fn copy_prefix(row: &mut [f64], values: &[f64]) {
    row[..values.len()].copy_from_slice(values);
}

/// Empirical-quantile intervals, one for each quantity of each series.
#[derive(IntoPyObject)]
pub struct IntervalArrays {
    lower: Array,
    upper: Array,
    p_value: Array,
}

impl From<Vec<[f64; 3]>> for IntervalArrays {
    fn from(rows: Vec<[f64; 3]>) -> Self {
        let [lower, upper, p_value] = split_columns(&rows);
        Self { lower, upper, p_value }
    }
}

/// Returns each column of `rows` as an array.
pub fn split_columns<const WIDTH: usize>(rows: &[[f64; WIDTH]]) -> [Array; WIDTH] {
    std::array::from_fn(|column| collect_field(rows, |row| row[column]))
}

/// The candidate models of all fitted series.
#[derive(IntoPyObject)]
struct ModelArrays {
    series: Array<i64>,
    knots: Array<f64, Ix2>,
    deviance: Array,
    bic: Array,
    bic3: Array,
    weight: Array,
}

impl ModelArrays {
    fn from_fits(fits: &[&Fit]) -> Self {
        let models: Vec<_> = fits
            .iter()
            .zip(0..)
            .flat_map(|(fit, series)| fit.models.iter().map(move |model| (series, model)))
            .collect();
        let max_knots = models.iter().map(|(_, model)| model.knots.len()).max().unwrap_or(0);
        let [bic, bic3, weight] =
            [0, 1, 2].map(|index| collect_field(&models, |(_, model)| model.criteria[index]));
        Self {
            series: collect_field(&models, |&(series, _)| series),
            knots: stack_padded(&models, [models.len(), max_knots], f64::NAN, |(_, model), row| {
                copy_prefix(row, &model.knots);
            }),
            deviance: collect_field(&models, |(_, model)| model.deviance),
            bic,
            bic3,
            weight,
        }
    }
}

/// The model selection tests of all fitted series.
#[derive(IntoPyObject)]
struct TestArrays {
    series: Array<i64>,
    null_knots: Array<i64>,
    alternative_knots: Array<i64>,
    statistic: Array,
    p_value: Array,
    level: Array,
}

impl TestArrays {
    fn from_fits(fits: &[&Fit]) -> Self {
        let tests: Vec<_> = fits
            .iter()
            .zip(0..)
            .flat_map(|(fit, series)| fit.tests.iter().map(move |test| (series, test)))
            .collect();
        Self {
            series: collect_field(&tests, |&(series, _)| series),
            null_knots: collect_field(&tests, |(_, test)| test.null_knots as i64),
            alternative_knots: collect_field(&tests, |(_, test)| test.alternative_knots as i64),
            statistic: collect_field(&tests, |(_, test)| test.statistic),
            p_value: collect_field(&tests, |(_, test)| test.p_value),
            level: collect_field(&tests, |(_, test)| test.level),
        }
    }
}

/// One row for each fitted series.
#[derive(IntoPyObject)]
struct FitArrays {
    knots: Array<f64, Ix2>,
    estimates: Array<f64, Ix2>,
    covariance: Array<f64, Ix3>,
    df: Array,
    deviance: Array,
    loglik: Array,
    dispersion: Array,
    nuisance: Array,
    min_distinct_x: Array<i64>,
    shared_variance_ratio: Array,
    random_slope_variance: Array,
    random_slope_covariance: Array,
}

impl FitArrays {
    fn from_fits(fits: &[&Fit], covariate_count: usize) -> Self {
        let max_knots = fits.iter().map(|fit| fit.knots.len()).max().unwrap_or(0);
        let first_covariate = 2 * max_knots + 2;
        let size = first_covariate + covariate_count;
        Self {
            knots: stack_padded(fits, [fits.len(), max_knots], f64::NAN, |fit, row| {
                copy_prefix(row, &fit.knots)
            }),
            estimates: stack_padded(fits, [fits.len(), size], 0.0, |fit, row| {
                copy_prefix(row, fit.lines.as_flattened());
                copy_prefix(&mut row[first_covariate..], &fit.covariate_coefficients);
            }),
            covariance: stack_padded(fits, [fits.len(), size, size], 0.0, |fit, matrix| {
                let line_size = 2 * fit.lines.len();
                for (index, entries) in fit.covariance.chunks(line_size + covariate_count).enumerate() {
                    let padded_index =
                        if index < line_size { index } else { index - line_size + first_covariate };
                    let row = &mut matrix[size * padded_index..];
                    copy_prefix(row, &entries[..line_size]);
                    copy_prefix(&mut row[first_covariate..], &entries[line_size..]);
                }
            }),
            df: collect_field(fits, |fit| fit.df),
            deviance: collect_field(fits, |fit| fit.deviance),
            loglik: collect_field(fits, |fit| fit.loglik),
            dispersion: collect_field(fits, |fit| fit.dispersion),
            nuisance: collect_field(fits, |fit| fit.nuisance),
            min_distinct_x: collect_field(fits, |fit| fit.min_distinct_x as i64),
            shared_variance_ratio: collect_field(fits, |fit| fit.shared_variance_ratio),
            random_slope_variance: collect_field(fits, |fit| fit.slope_excess[0]),
            random_slope_covariance: collect_field(fits, |fit| fit.slope_excess[1]),
        }
    }
}

/// The working rows of the fitted series that have them, concatenated.
#[derive(IntoPyObject)]
struct WorkingRowArrays {
    response: Array,
    sqrt_weight: Array,
    missing_information: Array,
}

impl WorkingRowArrays {
    fn from_fits(fits: &[&Fit]) -> Self {
        let rows: Vec<_> = fits.iter().flat_map(|fit| &fit.working_rows).collect();
        Self {
            response: collect_field(&rows, |row| row.response),
            sqrt_weight: collect_field(&rows, |row| row.sqrt_weight),
            missing_information: collect_field(&rows, |row| row.missing_information),
        }
    }
}

/// A series that could not be fitted. `series` is its index among the input series.
#[derive(IntoPyObject)]
struct Failure {
    series: usize,
    message: String,
    is_convergence_error: bool,
}

/// The arrays of the fitted series, and the errors of the others.
#[derive(IntoPyObject)]
pub struct BatchResult {
    fits: FitArrays,
    models: ModelArrays,
    tests: TestArrays,
    working_rows: WorkingRowArrays,
    failures: Vec<Failure>,
}

impl BatchResult {
    pub fn new(results: Vec<Result<Fit>>, covariate_count: usize) -> Self {
        let failures = results.iter().enumerate().filter_map(|(series, result)| {
            let error = result.as_ref().err()?;
            let is_convergence_error = matches!(error, Error::Convergence(_));
            Some(Failure { series, message: error.to_string(), is_convergence_error })
        });
        let fits: Vec<&Fit> = results.iter().flatten().collect();
        let batch = Self {
            fits: FitArrays::from_fits(&fits, covariate_count),
            models: ModelArrays::from_fits(&fits),
            tests: TestArrays::from_fits(&fits),
            working_rows: WorkingRowArrays::from_fits(&fits),
            failures: failures.collect(),
        };
        results.into_par_iter().with_min_len(256).for_each(drop);
        batch
    }
}
