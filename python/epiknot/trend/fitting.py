"""Fits and resamples many series, in this process or in chunks on an executor."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from epiknot.errors import ConvergenceError, DataError
from epiknot.frames import BoolArray, FloatArray, IndexArray
from epiknot.parallel import map_chunks
from epiknot.trend.censored_counts import store_working_rows
from epiknot.trend.methods import get_method
from epiknot.trend.overdispersion import reweight_counts
from epiknot.trend.series import SeriesRows, SeriesValidator
from epiknot.trend.settings import TrendSettings
from epiknot.trend.state import (
    CandidateModels,
    Intervals,
    SelectionTests,
    TrendState,
    slice_state,
    split_series_range,
)

if TYPE_CHECKING:
    from epiknot._core.trend import BatchResult, Failure


def fit_state(
    settings: TrendSettings, validator: SeriesValidator, rows: SeriesRows, executor: Executor | None
) -> TrendState:
    """Fit the series that pass validation. Those that the kernel cannot fit are added to ``validator.failures``."""
    rows, fitted_series = validator.select_valid_series(rows)
    state, fitted_series = _fit_rows(settings, validator, rows, fitted_series, executor)
    if (reweighted := reweight_counts(state)) is None:
        return state
    rows, sigma = reweighted
    refit, refitted_series = _fit_rows(settings, validator, rows, fitted_series, executor)
    return replace(
        refit,
        overdispersion=sigma[np.isin(fitted_series, refitted_series)],
        unconverged_count=state.unconverged_count + refit.unconverged_count,
    )


def _fit_rows(
    settings: TrendSettings,
    validator: SeriesValidator,
    rows: SeriesRows,
    fitted_series: IndexArray,
    executor: Executor | None,
) -> tuple[TrendState, IndexArray]:
    """Return the fit of ``rows``, whose series are ``fitted_series`` of ``validator``, and those that it retains."""
    if executor is None or len(fitted_series) == 0:
        result = get_method(settings).fit_series(rows)
    else:
        chunks = [rows.take(np.arange(start, stop)) for start, stop in split_series_range(len(fitted_series))]
        results = map_chunks(_fit_chunks, settings, chunks, executor)
        result = _concatenate_results(results, len(settings.covariate_names))
    if failures := result["failures"]:
        for failure in failures:
            if validator.keys is None and failure["is_convergence_error"]:
                raise ConvergenceError(failure["message"])
            validator.fail_series(int(fitted_series[failure["series"]]), failure["message"], DataError)
        retained = np.delete(np.arange(len(fitted_series)), [failure["series"] for failure in failures])
        rows = rows.take(retained)
        fitted_series = fitted_series[retained]
    keys = validator.keys
    state = TrendState(
        settings=settings,
        rows=store_working_rows(rows, result["working_rows"]),
        index=validator.frame.index,
        keys=keys.iloc[fitted_series] if keys is not None and validator.failures else keys,
        omitted={reason: counts[fitted_series] for reason, counts in validator.omitted.items()},
        unassigned_count=validator.unassigned_count,
        unconverged_count=sum(failure["is_convergence_error"] for failure in failures),
        models=CandidateModels(**result["models"]),
        tests=SelectionTests(**result["tests"]),
        overdispersion=np.zeros(len(fitted_series)),
        **result["fits"],
    )
    return state, fitted_series


def _fit_chunks(settings: TrendSettings, chunks: Sequence[SeriesRows]) -> list[BatchResult]:
    return [get_method(settings).fit_series(rows) for rows in chunks]


def _concatenate_results(results: list[BatchResult], covariate_count: int) -> BatchResult:
    """Return what one kernel call on all the series would have returned. ``results`` is modified."""
    max_size = max(result["fits"]["estimates"].shape[1] for result in results)
    failures: list[Failure] = []
    fitted_count = 0
    for result in results:
        fits = result["fits"]
        series_count, size = fits["estimates"].shape
        for failure in result["failures"]:
            failure["series"] += fitted_count + len(failures)
        failures += result["failures"]
        padding = [size - covariate_count] * (max_size - size)
        fits["estimates"] = np.insert(fits["estimates"], padding, 0, axis=1)
        fits["covariance"] = np.insert(np.insert(fits["covariance"], padding, 0, axis=1), padding, 0, axis=2)
        result["models"]["series"] += fitted_count
        result["tests"]["series"] += fitted_count
        fitted_count += series_count
    tables = {
        "fits": _concatenate_tables([result["fits"] for result in results]),
        "models": _concatenate_tables([result["models"] for result in results]),
        "tests": _concatenate_tables([result["tests"] for result in results]),
        "working_rows": _concatenate_tables([result["working_rows"] for result in results]),
    }
    return cast("BatchResult", tables | {"failures": failures})


def _concatenate_tables(tables: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Concatenate each field of ``tables``, with ``knots`` padded by NaN to a common width."""
    columns = {name: [table[name] for table in tables] for name in tables[0]}
    if "knots" in columns:
        width = max(knots.shape[1] for knots in columns["knots"])
        columns["knots"] = [
            np.pad(knots, [(0, 0), (0, width - knots.shape[1])], constant_values=np.nan)
            for knots in columns["knots"]
        ]
    return {name: np.concatenate(arrays) for name, arrays in columns.items()}


def get_term_mask(state: TrendState) -> BoolArray:
    """Return which of the intercept, slopes, changes in slope, knots and covariate coefficients each series has."""
    has_intercept = np.ones((len(state), 1), dtype=bool)
    return np.hstack([has_intercept, state.has_segment, state.has_knot, state.has_knot, state.has_covariate])


def resample_intervals(
    state: TrendState, ranges: FloatArray, level: float, executor: Executor | None
) -> Intervals:
    """Return empirical-quantile intervals with one row for each series, padded with NaN.

    The columns are those of :func:`get_term_mask`, and then the average slope over ``ranges``.
    """
    if executor is None:
        results = _resample_chunks(level, [(state, ranges)])
    else:
        chunks = [
            (slice_state(state, start, stop), ranges[start:stop])
            for start, stop in split_series_range(len(state))
        ]
        results = map_chunks(_resample_chunks, level, chunks, executor)
    mask = np.column_stack([get_term_mask(state), np.ones(len(state), dtype=bool)])
    intervals = Intervals(*np.full((3, *mask.shape), np.nan))
    for padded, arrays in zip(intervals, zip(*results, strict=True), strict=True):
        padded[mask] = np.concatenate(arrays)
    return intervals


def _resample_chunks(level: float, chunks: Sequence[tuple[TrendState, FloatArray]]) -> list[Intervals]:
    return [get_method(state.settings).resample_intervals(state, ranges, level) for state, ranges in chunks]
