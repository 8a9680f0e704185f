"""Prediction intervals for the observations that follow a series."""

import numpy as np
import pandas as pd

from epiknot.errors import SizeError
from epiknot.frames import FloatArray
from epiknot.trend.axis import Axis, convert_to_years
from epiknot.trend.methods import get_method
from epiknot.trend.prediction import invert_link
from epiknot.trend.state import TrendState
from epiknot.trend.tables import build_table

MAX_FORECAST_STEPS = 10_000
_MAX_FORECAST_ROWS = 10**7
_SHORTEST_MONTH = np.timedelta64(28, "D")


def build_forecast_table(state: TrendState, step_count: int, level: float) -> pd.DataFrame:
    """Return the forecasts of each series' next ``step_count`` values."""
    if len(state) * step_count > _MAX_FORECAST_ROWS:
        raise SizeError(
            f"steps={step_count:,} for {len(state):,} series exceeds {_MAX_FORECAST_ROWS:,} rows. Use fewer steps."
        )
    settings = state.settings
    steps = np.arange(1, step_count + 1)
    x = np.concatenate(
        [
            _extend_x(np.unique(x), steps, settings.axis)
            for x in np.split(state.rows.x, state.rows.starts[1:-1])
        ]
    )
    series = np.arange(len(state)).repeat(step_count)
    forecasts = get_method(settings).compute_forecast(state, series, x, np.tile(steps, len(state)), level)
    with np.errstate(over="ignore"):
        columns = {
            name: invert_link(settings, values)
            for name, values in zip(("estimate", "lower", "upper"), forecasts, strict=True)
        }
    x_name = f"{settings.axis.name}_x" if settings.axis.name in columns else settings.axis.name
    return build_table(state, series, {x_name: settings.axis.restore_dtype(x)} | columns)


def _extend_x(x: FloatArray, steps: np.ndarray, axis: Axis) -> FloatArray:
    """Continue ``x`` at its median spacing. Dates with a constant offset from a month's start or end keep it."""
    if axis.dated:
        dates = axis.restore_dtype(x)
        for shift in (0, 1):
            months = dates.astype("datetime64[M]") + np.timedelta64(shift, "M")
            offsets = dates - months
            if (offsets == offsets[0]).all() and abs(offsets[0]) < _SHORTEST_MONTH:
                return convert_to_years(months[-1] + steps * _get_median_spacing(months) + offsets[0])
    return np.asarray(x[-1] + steps * _get_median_spacing(x))


def _get_median_spacing(values: np.ndarray) -> np.generic:
    """Return the lower median, which is a spacing that occurs."""
    spacings = np.sort(np.diff(values))
    return spacings[(len(spacings) - 1) // 2]  # type: ignore[no-any-return]
