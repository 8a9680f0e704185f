"""The x of a trend. Dates count in years of 365.25 days, so that slopes and APCs are annual."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from epiknot import formulas, frames
from epiknot.dates import parse_local_dates
from epiknot.errors import DataError, OptionError
from epiknot.frames import FloatArray
from epiknot.schema import Column
from epiknot.summary import format_number

_EPOCH = 1970
_SECONDS_PER_YEAR = 365.25 * 86_400


@dataclass(frozen=True)
class Axis:
    """Converts the x column to numbers, and numbers back to the column's type."""

    expression: str
    dated: bool
    column: str
    """The first column that the expression reads."""
    time_zone: Any = None
    """The zone whose calendar the dates are on, if they had one in the fit."""

    @cached_property
    def name(self) -> str:
        return formulas.get_label(self.expression)

    @classmethod
    def from_frame(
        cls, expression: str, frame: pd.DataFrame, time_zone: Any = None
    ) -> tuple[Axis, pd.Series, FloatArray]:
        """Return the axis, its raw column and that column as numbers. Instants are converted to any ``time_zone``."""
        raw_values = formulas.evaluate_column(expression, frame)
        dates = _parse_dates(raw_values, time_zone)
        column = next(iter(formulas.find_columns([expression], frame)), expression)
        dtype = (
            raw_values.dtype.categories.dtype
            if isinstance(raw_values.dtype, pd.CategoricalDtype)
            else raw_values.dtype
        )
        axis = cls(expression, dates is not None, column, getattr(dtype, "tz", None))
        return (
            axis,
            raw_values,
            frames.as_numbers(raw_values, axis.name, infinite=True)
            if dates is None
            else convert_to_years(dates),
        )

    def read_numbers(self, frame: pd.DataFrame) -> tuple[pd.Series, FloatArray]:
        """Return the x column of new rows, raw and as numbers."""
        axis, raw_values, x = self.from_frame(self.expression, frame, self.time_zone)
        if axis.dated != self.dated:
            raise DataError(
                f"Column {self.name!r} must hold {'dates' if self.dated else 'numbers'}, as in the fit."
            )
        frames.raise_if_any(
            ~np.isfinite(x), raw_values, self.name, "is not a finite value to predict at. Leave out that row"
        )
        return raw_values, x

    def replace_column(self, frame: pd.DataFrame, x: FloatArray) -> pd.DataFrame:
        """Return ``frame`` with the numbers ``x`` in place of an x column of dates or text."""
        if (
            formulas.as_column(self.expression) is None
            or frames.get_column(frame, self.name).dtype.kind in "fiu"
        ):
            return frame
        frame = frame.copy(deep=False)
        frame[frames.get_label(frame, self.name)] = x
        return frame

    def parse_value(self, argument: str, value: Any) -> float:
        """Return ``value``, which was passed as the parameter ``argument``, as a number on the axis."""
        series = pd.Series([value])
        dates = _parse_dates(series, self.time_zone)
        if self.dated and dates is not None and dates.notna().all():
            return float(convert_to_years(dates)[0])
        if not self.dated and series.dtype.kind in "fiu" and np.isfinite(series.iloc[0]):
            return float(value)
        kind = "a date such as '2020-03-01'" if self.dated else "a number"
        raise OptionError(f"{argument}={value!r} must be {kind}, like the values of {self.name!r}.")

    def restore_dtype(self, x: FloatArray) -> Any:
        """Return ``x`` as numbers or, rounded to the second, as dates."""
        if not self.dated:
            return x
        seconds = np.round((x - _EPOCH) * _SECONDS_PER_YEAR)
        return np.where(np.isnan(x), np.iinfo(np.int64).min, seconds).astype(np.int64).view("datetime64[s]")

    def format_value(self, x: float) -> str:
        """Return one value as short text."""
        if self.dated:
            return str(np.datetime_as_string(self.restore_dtype(np.array([x]))[0], unit="D"))
        return format_number(x)


def _parse_dates(values: pd.Series, time_zone: Any) -> pd.Series | None:
    """The values on the calendar of ``time_zone``, if they are dates. Of text, only ISO 8601 is unambiguous."""
    if values.dtype.kind in "fiub":
        return None
    if isinstance(values.dtype, pd.CategoricalDtype):
        values = values.astype(object)
    kind = pd.api.types.infer_dtype(values)
    if kind == "period":
        return pd.Series(pd.PeriodIndex(values).to_timestamp(), index=values.index)
    if kind == "string" and values.dropna().str.match(r"\d{4}-\d\d(-\d\d([ T].*)?)?$").all():
        if time_zone is not None:
            return Column(values.name, "date", time_zone=time_zone).cast(values).dt.tz_localize(None)
        dates = parse_local_dates(values)
        problem = "is not a date. Correct it, or give each period one number, such as its middle year"
        frames.raise_if_any((dates.isna() & values.notna()).to_numpy(), values, values.name, problem)
        return dates
    if values.dtype.kind == "M" or kind in ("date", "datetime", "datetime64"):
        dates = pd.DatetimeIndex(values)
        if dates.tz is not None and time_zone is not None:
            dates = dates.tz_convert(time_zone)
        return pd.Series(dates.tz_localize(None), index=values.index)
    return None


def detect_date_format(x: FloatArray) -> str | None:
    """The format of numbers that all read as dates, such as 201801 or 20180131, and span more than one year."""
    for code, per_month in [("%Y%m", 1), ("%Y%m%d", 100)]:
        if 180_000 * per_month < np.fmax.reduce(x[:100], initial=0) < 220_000 * per_month:
            non_missing = x[~np.isnan(x)]
            year, month = np.divmod(non_missing // per_month, 100)
            if (
                (non_missing % 1 == 0).all()
                and 1 <= month.min() <= month.max() <= 12
                and 0 < np.ptp(year) < 400
            ):
                return code
    return None


def convert_to_years(dates: Any) -> FloatArray:
    """Return dates without a time zone as numbers on the axis."""
    seconds = (np.asarray(dates, dtype="datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "s")
    return _EPOCH + seconds / _SECONDS_PER_YEAR
