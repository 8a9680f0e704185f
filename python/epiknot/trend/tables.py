"""The tables of estimates and tests of a trend state, stacked over its series."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.internals import create_dataframe_from_blocks

from epiknot.errors import DataWarning, OptionError, warn
from epiknot.frames import BoolArray, FloatArray, IndexArray
from epiknot.trend.averaged import AveragedIntervals
from epiknot.trend.censored_counts import count_censored_rows
from epiknot.trend.contrasts import (
    Contrasts,
    build_knot_contrasts,
    compute_segment_fractions,
    evaluate_contrasts,
)
from epiknot.trend.fitting import get_term_mask
from epiknot.trend.methods import get_method
from epiknot.trend.methods.base import KnotTestKind
from epiknot.trend.state import Intervals, KnotIntervals, TrendState
from epiknot.wald import compute_wald_interval

type Resampler = Callable[[FloatArray], Intervals] | AveragedIntervals
"""A callable maps ranges to the result of ``fitting.resample_intervals``. ``None`` selects parametric intervals."""


def build_table(
    state: TrendState, series: IndexArray, columns: dict[str, Any], index: pd.Index | None = None
) -> pd.DataFrame:
    """Return a frame of the keys of ``series`` and then ``columns``. A key whose name collides gets the prefix by_."""
    if state.keys is None and index is None and all(map(_is_numeric_array, columns.values())):
        # The DataFrame constructor would take as long as a short fit.
        blocks = [
            (values[None].copy(), np.array([position])) for position, values in enumerate(columns.values())
        ]
        return create_dataframe_from_blocks(
            blocks, pd.RangeIndex(len(series)), _get_labels(tuple(columns)).view()
        )
    keys = {} if state.keys is None else dict(state.keys.items())
    key_columns = {}
    for name, key in keys.items():
        label = name
        while label in columns or label in key_columns or (label != name and label in keys):
            label = f"by_{label}"
        key_columns[label] = key.array.take(series)
    return pd.DataFrame(key_columns | columns, index=index, copy=True)


def _is_numeric_array(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.dtype.kind in "fib"


@lru_cache(maxsize=64)
def _get_labels(names: tuple[str, ...]) -> pd.Index:
    return pd.Index(names)


def build_overview_table(state: TrendState) -> pd.DataFrame:
    """Return each series' row count, knot count, deviance and nuisance parameter."""
    columns = {"n": state.rows.counts, "n_knots": state.n_knots, "deviance": state.deviance}
    if count_censored_rows(state.rows):
        columns["n_censored"] = np.add.reduceat(
            state.rows.is_censored, state.rows.starts[:-1], dtype=np.int64
        )
    if state.settings.nuisance_name:
        columns[state.settings.nuisance_name] = state.nuisance
    return build_table(state, np.arange(len(state)), columns)


def build_segment_table(state: TrendState, level: float, resample: Resampler | None) -> pd.DataFrame:
    """Return each segment's range, slope and APC."""
    mask = state.has_segment
    series = np.nonzero(mask)[0]
    slope = state.slopes[mask]
    se = np.sqrt(state.slope_variances[mask])
    if resample is None:
        df = get_method(state.settings).get_test_df(state)[series]
        intervals = Intervals(*compute_wald_interval(slope, se, level, df))
    elif isinstance(resample, AveragedIntervals):
        intervals = resample.compute_segment_slopes()
    else:
        intervals = resample(state.ranges).select(np.s_[:, 1 : 1 + state.max_segments]).select(mask)
    columns = _build_range_columns(state, state.edges[:, :-1][mask], state.edges[:, 1:][mask])
    columns |= {"slope": slope, "slope_se": se}
    return build_table(state, series, columns | _build_change_columns(state, "apc", series, slope, intervals))


def resolve_ranges(state: TrendState, start: Any, end: Any, last: int | None) -> FloatArray:
    """Return each series' range of x for an average. It starts at NaN if the series has under ``last`` values."""
    ranges = state.ranges
    if last is not None:
        x = state.rows.x
        distinct_rows = np.union1d(state.rows.starts[:-1], np.flatnonzero(np.diff(x)) + 1)
        bounds = np.searchsorted(distinct_rows, state.rows.starts)
        ranges[:, 0] = np.where(
            np.diff(bounds) >= last, x[distinct_rows[np.maximum(bounds[1:] - last, 0)]], np.nan
        )
    if start is not None:
        ranges[:, 0] = state.settings.axis.parse_value("start", start)
    if end is not None:
        ranges[:, 1] = state.settings.axis.parse_value("end", end)
    return ranges


def build_aapc_table(
    state: TrendState, requested_ranges: FloatArray, level: float, resample: Resampler | None
) -> pd.DataFrame:
    """Return each series' average slope over its range, which is NaN if the series does not cover that range."""
    series = np.arange(len(state))
    start, end = requested_ranges.T
    is_covered = (start >= state.edges[:, 0]) & (end <= state.edges[:, -1]) & (start < end)
    if not is_covered.all():
        _report_uncovered_series(state, is_covered)
    ranges = np.where(is_covered[:, None], requested_ranges, state.ranges)
    slope = np.where(
        is_covered, (compute_segment_fractions(state, ranges) * state.slopes).sum(axis=1), np.nan
    )
    se, df = get_method(state.settings).compute_average_slope_se(state, ranges)
    flags = {}
    if resample is None:
        limits = Intervals(*compute_wald_interval(slope, se, level, df))
    elif isinstance(resample, AveragedIntervals):
        slope, flags["is_averaged"], limits = resample.compute_average_slopes(ranges, slope)
        se = np.where(flags["is_averaged"], np.nan, se)
    else:
        limits = resample(ranges).select(np.s_[:, -1])
    intervals = Intervals(*np.where(is_covered, limits, np.nan))
    columns = _build_range_columns(state, start, end)
    if state.settings.link != "log":
        columns |= {"slope": slope, "slope_se": np.where(is_covered, se, np.nan)}
    columns |= _build_change_columns(state, "aapc", series, slope, intervals)
    return build_table(state, series, columns | flags)


def _report_uncovered_series(state: TrendState, is_covered: BoolArray) -> None:
    if not is_covered.any():
        first, last = map(state.settings.axis.format_value, state.ranges[0])
        raise OptionError(f"The range must run forward and lie within the data, from {first} to {last}.")
    uncovered_count = np.count_nonzero(~is_covered)
    warn(f"{uncovered_count:,} series do not cover the range, and have no average over it.", DataWarning)


def _build_range_columns(state: TrendState, start: FloatArray, end: FloatArray) -> dict[str, Any]:
    return {"start": state.settings.axis.restore_dtype(start), "end": state.settings.axis.restore_dtype(end)}


def _build_change_columns(
    state: TrendState, name: str, series: IndexArray, slope: FloatArray, intervals: Intervals
) -> dict[str, FloatArray]:
    """Return ``slope`` and its limits as percent changes under a log link. Otherwise the change is NaN."""
    lower, upper, p_value = intervals
    change = np.full(len(slope), np.nan)
    if state.settings.link == "log":
        with np.errstate(over="ignore"):
            change, lower, upper = 100 * np.expm1([slope, lower, upper])
    p_value = np.where(state.dispersion[series] == 0, np.nan, p_value)
    return {name: change, "lower": lower, "upper": upper, "p_value": p_value}


def _compute_knot_intervals(state: TrendState, level: float) -> KnotIntervals:
    if state.settings.fixed_knots:
        knots = state.knots.ravel()
        return KnotIntervals(np.zeros(len(knots)), knots, knots)
    return get_method(state.settings).compute_knot_intervals(state, level)


def _get_knot_terms(state: TrendState) -> slice:
    """Return the columns of ``get_term_mask`` that are knots. The covariates follow them."""
    return slice(2 * state.max_segments, 3 * state.max_segments - 1)


def build_knot_table(state: TrendState, level: float, resample: Resampler | None) -> pd.DataFrame:
    """Return each knot with its confidence limits and, if they are averaged, its posterior support."""
    intervals: Intervals | KnotIntervals
    support = {}
    if resample is None:
        intervals = _compute_knot_intervals(state, level)
    elif isinstance(resample, AveragedIntervals):
        intervals, support["support"] = resample.compute_knots()
    else:
        intervals = resample(state.ranges).select(np.s_[:, _get_knot_terms(state)]).select(state.has_knot)
    columns = {"knot": state.knots[state.has_knot], "lower": intervals.lower, "upper": intervals.upper}
    columns = {name: state.settings.axis.restore_dtype(x) for name, x in columns.items()}
    return build_table(state, np.nonzero(state.has_knot)[0], columns | support)


def build_jump_table(state: TrendState, level: float, resample: Resampler | None) -> pd.DataFrame:
    """Return each series' jump and, under a log link, its comparability ratio."""
    jump = state.covariate_coefficients[:, 0]
    se = np.sqrt(state.variances[:, state.covariate_indices.start])
    if resample is None:
        lower, upper, p_value = compute_wald_interval(jump, se, level, state.df)
    elif isinstance(resample, AveragedIntervals):
        lower, upper, p_value = resample.compute_jumps()
    else:
        lower, upper, p_value = resample(state.ranges).select(np.s_[:, _get_knot_terms(state).stop])
    ratio = np.full(len(jump), np.nan)
    if state.settings.link == "log":
        ratio, lower, upper = np.exp([jump, lower, upper])
    columns = {
        "jump": jump,
        "jump_se": se,
        "ratio": ratio,
        "lower": lower,
        "upper": upper,
        "p_value": p_value,
    }
    return build_table(state, np.arange(len(state)), columns)


def _build_term_labels(state: TrendState, terms: IndexArray) -> dict[str, Any]:
    """Return the columns ``part`` and ``term`` for the columns ``terms`` of ``get_term_mask``."""
    names = ["Intercept", *(f"slope{number + 1}" for number in range(state.max_segments))]
    names += [f"{kind}{number}" for kind in ("change", "knot") for number in range(1, state.max_segments)]
    names += state.settings.covariate_names
    knot_terms = _get_knot_terms(state)
    is_knot = (terms >= knot_terms.start) & (terms < knot_terms.stop)
    return {"part": np.where(is_knot, "knot", "mu"), "term": np.array(names, dtype=object)[terms]}


def _build_term_contrasts(state: TrendState, series: IndexArray, terms: IndexArray) -> Contrasts:
    """Return each term as a combination of two estimates. The rows of the knots are placeholders."""
    indices = np.arange(state.estimates.shape[1])
    slopes = indices[state.slope_indices]
    covariates = indices[state.covariate_indices]
    first = np.concatenate([[0], slopes, slopes[1:], slopes[1:], covariates])
    second = np.concatenate([[1], slopes, slopes[:-1], slopes[:-1], covariates])
    is_change = (terms > state.max_segments) & (terms < 2 * state.max_segments)
    second_weights = np.where(terms == 0, -state.edges[series, 0], -1.0 * is_change)
    return Contrasts(
        series,
        np.column_stack([first[terms], second[terms]]),
        np.column_stack([np.ones(len(terms)), second_weights]),
    )


def build_coefficient_table(state: TrendState, level: float, resample: Resampler | None) -> pd.DataFrame:
    """Return the intercept, slopes, changes in slope, knots and covariate coefficients, on the link scale."""
    method = get_method(state.settings)
    series, terms = np.nonzero(get_term_mask(state))
    labels = _build_term_labels(state, terms)
    is_knot = labels["part"] == "knot"
    first_covariate = _get_knot_terms(state).stop
    is_covariate = terms >= first_covariate

    estimate, se = evaluate_contrasts(state, _build_term_contrasts(state, series, terms))
    df = method.get_test_df(state)[series]
    multiplier = np.ones(len(terms))
    covariates = series[is_covariate], 1 + terms[is_covariate] - first_covariate
    df[is_covariate], multiplier[is_covariate] = (
        values[covariates] for values in method.compute_small_sample_correction(state)
    )
    lower, upper, p_value = compute_wald_interval(estimate, se * multiplier, level, df)
    estimate[is_knot] = state.knots[state.has_knot]
    se[is_knot], lower[is_knot], upper[is_knot] = _compute_knot_intervals(state, level)
    if isinstance(resample, AveragedIntervals):
        lower, upper, p_value = resample.compute_terms(series, terms, estimate)
    elif resample is not None:
        # A covariate's Wald test has the nominal size, and can give a far smaller p-value than resampling can.
        uses_wald = is_covariate & (state.rows.covariates is not None)
        resampled = resample(state.ranges).select((series, terms))
        lower, upper, p_value = np.where(uses_wald, [lower, upper, p_value], resampled)
    columns = labels | {"estimate": estimate, "se": se, "lower": lower, "upper": upper}
    return build_table(state, series, columns | {"p_value": np.where(is_knot | (se == 0), np.nan, p_value)})


def build_covariance_table(state: TrendState) -> pd.DataFrame:
    """Return the covariance matrix of the terms of :func:`build_coefficient_table`, for a state of one series."""
    series, terms = np.nonzero(get_term_mask(state))
    labels = _build_term_labels(state, terms)
    is_knot = labels["part"] == "knot"
    jacobian = _build_dense_matrix(state, _build_term_contrasts(state, series, terms))
    jacobian[is_knot] = 0
    is_undefined = np.zeros(len(terms), dtype=bool)
    if not state.settings.fixed_knots:
        contrasts, slope_changes = build_knot_contrasts(state)
        has_se = np.isfinite(_compute_knot_intervals(state, 0.95).se)
        is_undefined[is_knot] = ~has_se
        jacobian[is_knot] = (
            _build_dense_matrix(state, contrasts) / np.where(has_se, slope_changes, np.inf)[:, None]
        )
    # An undetermined estimate makes only the entries that depend on it NaN.
    is_missing = ~np.isfinite(state.covariance[0])
    covariance = jacobian @ np.where(is_missing, 0, state.covariance[0]) @ jacobian.T
    covariance[(jacobian != 0) @ is_missing @ (jacobian != 0).T | is_undefined | is_undefined[:, None]] = (
        np.nan
    )
    index = pd.MultiIndex.from_arrays(list(labels.values()), names=list(labels))
    return pd.DataFrame(covariance, index=index, columns=index)


def _build_dense_matrix(state: TrendState, contrasts: Contrasts) -> FloatArray:
    matrix = np.zeros((len(contrasts.series), state.estimates.shape[1]))
    np.add.at(matrix, (np.arange(len(matrix))[:, None], contrasts.indices), contrasts.weights)
    return matrix


def build_selection_table(state: TrendState) -> pd.DataFrame:
    """Return each candidate model's knots, deviance and information criteria."""
    models = state.models
    n_knots = models.n_knots
    padded_knots = state.settings.axis.restore_dtype(models.knots).tolist()
    knots = pd.array(
        [tuple(row[:count]) for row, count in zip(padded_knots, n_knots, strict=True)], dtype=object
    )
    columns = {
        "n_knots": n_knots,
        "knots": knots,
        "deviance": models.deviance,
        "bic": models.bic,
        "bic3": models.bic3,
    }
    if not np.isnan(models.weight).all():
        with np.errstate(invalid="ignore"):
            wbic = np.where(
                np.isinf(models.bic), models.bic, models.bic + models.weight * (models.bic3 - models.bic)
            )
        columns |= {"weight": models.weight, "wbic": wbic}
    return build_table(state, models.series, columns | {"selected": n_knots == state.n_knots[models.series]})


def build_test_table(state: TrendState) -> pd.DataFrame:
    """Return the tests that selected the knot counts."""
    columns = {name: values for name, values in vars(state.tests).items() if name != "series"}
    return build_table(state, state.tests.series, columns)


def build_knot_test_table(state: TrendState, kind: KnotTestKind, null_knots: int) -> pd.DataFrame:
    """Return each series' test of ``null_knots`` knots against one more."""
    knots = np.empty((len(state), 0))
    if null_knots:
        knots = np.ascontiguousarray(state.models.knots[state.models.n_knots == null_knots, :null_knots])
        if len(knots) < len(state):
            raise OptionError(
                f"null_knots={null_knots} is not among the models compared. Fit with n_knots={null_knots}."
            )
    tests = get_method(state.settings).test_additional_knot(state, knots, kind)
    location = state.settings.axis.restore_dtype(tests["location"])
    columns = {"statistic": tests["statistic"], "at": location, "p_value": tests["p_value"]}
    return build_table(state, np.arange(len(state)), columns)
