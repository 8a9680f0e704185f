"""Bands and prediction intervals of a segmented or OKLS fit, from its resampled curves."""

from typing import NamedTuple

import numpy as np

from epiknot._core import trend as kernels
from epiknot.frames import FloatArray, IndexArray
from epiknot.trend.contrasts import compute_predictor_variance
from epiknot.trend.settings import SegmentedSettings
from epiknot.trend.state import TrendState


class _BandRequest(NamedTuple):
    """Series i is evaluated at ``x[starts[i]:starts[i + 1]]`` and at ``covariates[i]``."""

    starts: IndexArray
    x: FloatArray
    covariates: FloatArray
    is_forecast: bool


def resample_margins(
    state: TrendState,
    settings: SegmentedSettings,
    series: IndexArray,
    x: FloatArray,
    series_covariates: FloatArray,
    level: float,
    *,
    is_forecast: bool,
) -> FloatArray:
    """Return two rows: the distances from the fitted line down and up to its limits, on the link scale.

    ``series_covariates`` has one row for each series.
    """
    order = np.argsort(series, kind="stable")
    starts = np.searchsorted(series[order], np.arange(len(state) + 1))
    request = _BandRequest(starts, x[order], np.ascontiguousarray(series_covariates), is_forecast)
    arrays = kernels.resample_segmented_band(
        state.rows,
        settings,
        knots=state.knots,
        min_distinct_x=state.min_distinct_x,
        request=request,
        level=level,
    )
    margins = np.empty((2, len(x)))
    margins[:, order] = arrays["below"], arrays["above"]
    return margins


def compute_band_margins(
    state: TrendState,
    settings: SegmentedSettings,
    series: IndexArray,
    x: FloatArray,
    covariates: FloatArray,
    level: float,
) -> FloatArray:
    """Return the margins of the trend at each row of ``x`` and ``covariates``.

    They are resampled at each series' central covariates and scaled by the ratio of the standard errors, so a row's
    cost does not grow with the resamples.
    """
    rows = state.rows
    if rows.covariates is None:
        return resample_margins(
            state, settings, series, x, np.empty((len(state), 0)), level, is_forecast=False
        )
    weights = rows.sqrt_weight**2 * (1 if settings.family == "normal" else rows.response)
    centres = np.add.reduceat(weights[:, None] * rows.covariates, rows.starts[:-1])
    centres /= np.add.reduceat(weights, rows.starts[:-1])[:, None]
    variance, central_variance = (
        compute_predictor_variance(state, series, x, values) for values in (covariates, centres[series])
    )
    ratio = np.divide(variance, central_variance, out=np.ones(len(x)), where=central_variance > 0)
    margins = resample_margins(state, settings, series, x, centres, level, is_forecast=False)
    return np.asarray(margins * np.sqrt(ratio))
