"""A fitted trend with its pointwise confidence band, and its residuals."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

from epiknot import frames
from epiknot.errors import DataError
from epiknot.frames import FloatArray, IndexArray
from epiknot.schema import Schema
from epiknot.trend.censored_counts import compute_observed_bounds
from epiknot.trend.contrasts import compute_predictor_variance, evaluate_predictor
from epiknot.trend.fitted import compute_fitted_predictor, get_fitted_covariates
from epiknot.trend.methods import get_method
from epiknot.trend.series import MAX_MAGNITUDE, get_formula_columns, list_keys, read_columns
from epiknot.trend.settings import TrendSettings
from epiknot.trend.state import TrendState
from epiknot.trend.tables import build_table
from epiknot.validation import validate_probability

_X_VALUE_TYPES = (list, tuple, range, np.ndarray, pd.Series, pd.Index, pd.Timestamp)


class Band(NamedTuple):
    """Predictions on the response scale. ``se`` is from the delta method, and treats the knots as known."""

    estimate: FloatArray
    se: FloatArray
    lower: FloatArray
    upper: FloatArray


def compute_band(
    state: TrendState,
    series: IndexArray,
    x: FloatArray,
    covariates: FloatArray,
    offset: FloatArray | float,
    level: float,
) -> Band:
    """Return the predictions at ``x``."""
    settings = state.settings
    level = validate_probability("level", level)
    linear = evaluate_predictor(state, series, x, covariates)
    se = _compute_standard_errors(state, series, x, covariates)
    lower, upper = get_method(settings).compute_band_limits(state, series, x, covariates, linear, level)
    with np.errstate(over="ignore", invalid="ignore"):
        estimate, lower, upper = (invert_link(settings, values + offset) for values in (linear, lower, upper))
        if settings.link != "identity":
            se *= estimate if settings.link == "log" else estimate * (1 - estimate)
    return Band(estimate, se, lower, upper)


def compute_line(
    state: TrendState, series: IndexArray, x: FloatArray, covariates: FloatArray, offset: FloatArray | float
) -> FloatArray:
    """Return the ``estimate`` of :func:`compute_band`, without the cost of the band."""
    linear = evaluate_predictor(state, series, x, covariates)
    with np.errstate(over="ignore"):
        return invert_link(state.settings, linear + offset)


def invert_link(settings: TrendSettings, linear_predictor: FloatArray) -> FloatArray:
    """Return ``linear_predictor`` on the scale of the response."""
    if settings.link == "log":
        return settings.per * np.exp(linear_predictor)
    return expit(linear_predictor) if settings.link == "logit" else linear_predictor


def _compute_standard_errors(
    state: TrendState, series: IndexArray, x: FloatArray, covariates: FloatArray
) -> FloatArray:
    """Return the linear predictor's standard errors, with any shared noise and random slopes."""
    variance = compute_predictor_variance(state, series, x, covariates)
    variance *= 1 + state.shared_variance_ratio[series]
    if state.random_slope_variance.any() or state.random_slope_covariance.any():
        centred = x - (np.add.reduceat(state.rows.x, state.rows.starts[:-1]) / state.rows.counts)[series]
        excess = centred * state.random_slope_variance[series] + 2 * state.random_slope_covariance[series]
        variance += np.maximum(centred * excess, 0)
    return np.sqrt(variance)


def predict_trend(state: TrendState, data: Any, level: float) -> pd.DataFrame:
    """Return the predictions for ``data``, or for the fitted rows in their input order if it is ``None``."""
    settings = state.settings
    axis = settings.axis
    x_columns: dict[str, Any] = {}
    columns: dict[str, FloatArray] = {}
    if data is None:
        rows = state.rows
        order = np.argsort(rows.positions)
        series = rows.series[order]
        index = state.index[rows.positions[order]]
        x = rows.x[order]
        x_columns[axis.name] = axis.restore_dtype(x)
        columns["observed"] = rows.observed[order]
        if (bounds := compute_observed_bounds(rows)) is not None:
            columns["observed_min"], columns["observed_max"] = bounds[order].T
        covariates = get_fitted_covariates(state)[order]
        exposure = None if rows.exposure is None else rows.exposure[order]
        offset = 0.0 if rows.offset is None else rows.offset[order]
    else:
        method = get_method(settings)
        frame, series = _assign_series(state, _read_new_rows(state, data))
        index = frame.index
        raw_x, x = axis.read_numbers(frame)
        if axis.column != axis.name:
            x_columns[axis.column] = frames.get_column(frame, axis.column).array
        x_columns[axis.name] = raw_x.array
        covariates = method.build_covariates(frame, state, series, x)
        problem = f"is beyond the limit of {MAX_MAGNITUDE:g}. Check its units"
        frames.raise_if_any(np.abs(x) > MAX_MAGNITUDE, raw_x, axis.name, problem)
        for name, values in zip(settings.covariate_names, covariates.T, strict=False):
            frames.raise_if_any(np.abs(values) > MAX_MAGNITUDE, pd.Series(values, index), name, problem)
        has_exposure = settings.exposure is not None and settings.exposure in frame.columns
        exposure = frames.get_numbers(frame, settings.exposure) if has_exposure else None
        offset = method.read_offset(frame)
    columns |= compute_band(state, series, x, covariates, offset, level)._asdict()
    if exposure is not None:
        columns["expected"] = columns["estimate"] * exposure / settings.per
    x_columns = {f"{name}_x" if name in columns else name: values for name, values in x_columns.items()}
    return build_table(state, series, x_columns | columns, index)


def _read_new_rows(state: TrendState, data: Any) -> pd.DataFrame:
    """Return ``data``, which may be bare values of x, cast to the schema of the fit and of its keys."""
    settings = state.settings
    if isinstance(data, _X_VALUE_TYPES) or np.isscalar(data):
        if state.rows.covariates is not None or state.rows.offset is not None:
            raise DataError(
                "This model needs more than values of x. Pass a frame with its other columns too."
            )
        data = pd.Series(data).to_frame(settings.axis.column)
    key_columns = () if state.keys is None else Schema.from_frame(state.keys, state.keys.columns).columns
    schema = Schema((*key_columns, *settings.schema.columns))
    names = [*get_formula_columns(settings.axis.expression), settings.exposure, *schema.names]
    return schema.cast(data, names) if schema.columns else read_columns(data, names)


def _assign_series(state: TrendState, frame: pd.DataFrame) -> tuple[pd.DataFrame, IndexArray]:
    """Return the rows to predict and their series. A frame without the key columns is repeated for each series."""
    if state.keys is None:
        return frame, np.zeros(len(frame), dtype=np.int64)
    by = list(state.keys.columns)
    if not any(name in frame.columns for name in by):
        repeated = frame.iloc[np.tile(np.arange(len(frame)), len(state))].reset_index(drop=True)
        return repeated, np.repeat(np.arange(len(state)), len(frame))
    keys = pd.MultiIndex.from_arrays([frames.get_column(frame, name) for name in by])
    series = pd.MultiIndex.from_frame(state.keys).get_indexer(keys)
    if (series < 0).any():
        row_keys = pd.Series(list_keys(frame[by]), index=frame.index)
        problem = "is not among the fitted series. Leave out those rows"
        frames.raise_if_any(series < 0, row_keys, ", ".join(map(str, by)), problem)
    return frame, series


def compute_residuals(state: TrendState, kind: str) -> pd.Series:
    """Return the ``"pearson"`` or ``"response"`` residuals of the fitted rows, in their input order."""
    rows = state.rows
    linear_predictor = compute_fitted_predictor(state)
    if kind == "response":
        residuals = rows.observed - invert_link(state.settings, linear_predictor)
    else:
        residuals = get_method(state.settings).compute_pearson_residuals(state, linear_predictor)
    residuals[rows.is_censored] = np.nan
    order = np.argsort(rows.positions)
    return pd.Series(residuals[order], index=state.index[rows.positions[order]], name="residual")
