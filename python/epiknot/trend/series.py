"""Splits a frame into validated series, concatenated and each sorted by x."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from epiknot import formulas, frames
from epiknot.dtypes import is_canonical
from epiknot.errors import DataError, OptionError
from epiknot.formulas.row_independence import validate_row_independence
from epiknot.frames import BoolArray, FloatArray, IndexArray
from epiknot.trend.axis import Axis, detect_date_format

type Names = str | int | Sequence[Hashable]

_FLOAT64 = np.dtype(np.float64)
_INT64 = np.dtype(np.int64)
_LOG_FUNCTIONS = ("log", "log2", "log10")
# Squares and ratios of such numbers stay well inside the range of a float.
MAX_MAGNITUDE = 1e50


@dataclass(frozen=True)
class SeriesRows:
    """The usable rows of many series. Series i is ``starts[i]:starts[i + 1]`` of each other array."""

    starts: IndexArray
    positions: IndexArray
    """Each row's position in the input frame."""
    x: FloatArray
    response: FloatArray
    """The response that the kernel fits."""
    sqrt_weight: FloatArray
    """The square root of the weight."""
    observed: FloatArray
    """The response as it is plotted and predicted; NaN if it is censored."""
    exposure: FloatArray | None = None
    offset: FloatArray | None = None
    covariates: FloatArray | None = None
    groups: IndexArray | None = None
    is_estimated: BoolArray | None = None
    """Which covariates each row's series has a coefficient for; ``None`` unless a series lacks a factor's level."""
    level_codes: IndexArray | None = None
    """Each row's level of the factors of which a series lacks a level."""
    count_bounds: FloatArray | None = None
    """Each count's inclusive lower and upper bound in the series that have suppressed values; NaN in the others."""
    count_scale: FloatArray | None = None
    """The count for each unit of ``observed``."""
    missing_information: FloatArray | None = None
    """The fraction of each row's information that censoring removed, in a joinpoint fit."""

    @property
    def is_censored(self) -> BoolArray:
        """Whether each row's count is known only by its bounds. Its ``observed`` is then NaN."""
        return np.isnan(self.observed)

    @property
    def counts(self) -> IndexArray:
        return self.starts[1:] - self.starts[:-1]

    @property
    def series(self) -> IndexArray:
        """The series that each row belongs to."""
        return np.arange(len(self.starts) - 1).repeat(self.counts)

    def take(self, series: IndexArray) -> SeriesRows:
        counts = self.starts[series + 1] - self.starts[series]
        starts = np.concatenate([[0], np.cumsum(counts)])
        rows = np.arange(starts[-1]) + np.repeat(self.starts[series] - starts[:-1], counts)
        columns = {item.name: getattr(self, item.name) for item in fields(self)[1:]}
        return replace(self, starts=starts, **{name: v[rows] for name, v in columns.items() if v is not None})


@dataclass(frozen=True)
class TrendResponse:
    """The left side of a trend formula. ``log(rate)`` is the rate, to be modelled on the log scale."""

    expression: str
    is_logged: bool

    @classmethod
    def from_formula(cls, formula: formulas.Formula) -> TrendResponse:
        return cls._parse_expression(str(formula.response))

    @classmethod
    @lru_cache(maxsize=256)
    def _parse_expression(cls, expression: str) -> TrendResponse:
        call = formulas.as_call(expression.removeprefix("np."))
        if call and call.function in _LOG_FUNCTIONS and len(call.arguments) == 1 and not call.keywords:
            return cls(call.arguments[0], True)
        return cls(expression, False)

    @cached_property
    def name(self) -> str:
        return formulas.get_label(self.expression)


def read_frame(data: Any, formula: str, by: Any, *columns: Any) -> pd.DataFrame:
    """Return a frame with the columns that ``formula``, ``by`` and the other arguments, ``columns``, name."""
    return read_columns(data, [*get_formula_columns(formula), *_list_names(by), *columns])


@lru_cache(maxsize=256)
def get_formula_columns(formula: str) -> tuple[str, ...]:
    """Return the names that a formula or an expression may read as columns."""
    return tuple(formulas.get_column_names(formula))


def read_columns(data: Any, names: list[Any]) -> pd.DataFrame:
    """Return a frame with the columns ``names`` in canonical dtypes. Callers read it by name, and never keep it.

    A pandas frame that needs no conversion is returned whole: selecting columns takes half as long as a short fit.
    """
    if isinstance(data, pd.DataFrame) and all(name is None or isinstance(name, str) for name in names):
        columns = zip(data.columns.tolist(), data.dtypes.tolist(), strict=True)
        used_dtypes = (dtype for label, dtype in columns if str(label) in names)
        if all(dtype is _FLOAT64 or dtype is _INT64 or is_canonical(dtype) for dtype in used_dtypes):
            return frames.as_frame(data)
    return frames.as_frame(data, "data", names)


def take_rows(frame: pd.DataFrame, terms: tuple[tuple[str, ...], ...], rows: IndexArray) -> pd.DataFrame:
    """Return ``rows`` of the columns that ``terms`` read."""
    names = formulas.find_columns([factor for term in terms for factor in term], frame)
    columns = {name: frames.get_column(frame, name).array.take(rows) for name in names}
    return pd.DataFrame(columns, index=frame.index[rows], copy=False)


class SeriesValidator:
    """Splits a frame into series and validates them. With ``by``, an error fails only the series that has it."""

    def __init__(self, frame: pd.DataFrame, by: Any, along: str) -> None:
        self.frame = frame
        self.by = list(dict.fromkeys(frames.get_label(frame, name) for name in _list_names(by)))
        self.codes, self.keys = frames.factorize_groups(frame, self.by)
        self.series_count = 1 if self.keys is None else len(self.keys)
        self.is_usable = self.codes >= 0
        self.unassigned_count = int(np.count_nonzero(~self.is_usable)) if self.by else 0
        self.omitted: dict[str, IndexArray] = {}
        self.failures: dict[int, str] = {}
        validate_row_independence([along], self.frame, remembered=False)
        self.axis, self.raw_x, x = Axis.from_frame(along, self.frame)
        self.x = self._validate_magnitude(x, self.raw_x, self.axis.name)
        if not self.axis.dated and (code := detect_date_format(self.x)):
            raise DataError(
                f"Column {self.axis.name!r} has dates written as numbers, such as {np.nanmin(self.x):.0f}, which jump "
                f"at each new year. Convert it with pandas.to_datetime(column, format={code!r})."
            )

    @cached_property
    def frame_with_numeric_x(self) -> pd.DataFrame:
        """The frame as covariate terms read it."""
        return self.axis.replace_column(self.frame, self.x)

    def read_numbers(self, name: Any, *, expression: bool = False) -> NumericColumn:
        """Read a numeric column or expression, and omit the rows in which it is missing."""
        if expression and (label := formulas.as_column(name)) is not None:
            name = label
            expression = False
        if expression:
            self.omit_missing(formulas.find_columns([name], self.frame))
            raw_values = formulas.evaluate_column(name, self.frame)
            name = formulas.get_label(name)
        else:
            raw_values = frames.get_column(self.frame, name)
        parsed = raw_values
        if self.keys is not None and raw_values.dtype.kind == "O":
            # Text that is not a number fails only its series.
            parsed = pd.to_numeric(raw_values.astype(object), errors="coerce")
            problem = "is not a number. Correct it, or make it missing (NaN)"
            self.fail_if_any((parsed.isna() & raw_values.notna()).to_numpy(), raw_values, name, problem)
        values = frames.as_numbers(parsed, name, infinite=True)
        if expression:
            self.fail_if_any(
                np.isnan(values), raw_values, name, "is not a number. Correct or leave out that row"
            )
        return NumericColumn(self, name, raw_values, self._validate_magnitude(values, raw_values, name))

    def read_row_values(self, name: str, argument: Any) -> NumericColumn:
        """Read the parameter ``name``, whose ``argument`` is a column name, a number, or one number for each row."""
        index = self.frame.index
        if isinstance(argument, str) or (isinstance(argument, Integral) and argument in self.frame.columns):
            return self.read_numbers(argument)
        if isinstance(argument, Real) and not isinstance(argument, bool):
            argument = np.full(len(index), float(argument))
        if isinstance(argument, pd.Series) and not argument.index.equals(index):
            raise DataError(f"{name} is a Series whose index differs from the data's. Pass a column's name.")
        if np.shape(argument) != (len(index),):
            raise OptionError(
                f"{name} must be a number, the name of a column, or one value for each of the {len(index):,} rows."
            )
        raw_values = (
            argument if isinstance(argument, pd.Series) else pd.Series(np.asarray(argument), index=index)
        )
        return NumericColumn(
            self,
            name,
            raw_values,
            self._validate_magnitude(frames.as_numbers(raw_values, name, infinite=True), raw_values, name),
        )

    def _validate_magnitude(self, values: FloatArray, raw_values: pd.Series, name: Any) -> FloatArray:
        """Return ``values``. Those beyond ``MAX_MAGNITUDE`` fail their series and become NaN."""
        if values.min() > -MAX_MAGNITUDE and values.max() < MAX_MAGNITUDE:
            return values
        self.omit_rows(np.isnan(values), f"{name} is missing")
        problem = f"is beyond ±{MAX_MAGNITUDE:g}. Correct it, rescale the column, or make it missing (NaN)"
        self.fail_if_any(is_too_large := np.abs(values) >= MAX_MAGNITUDE, raw_values, name, problem)
        return np.where(is_too_large, np.nan, values)

    def omit_missing(self, names: Iterable[Any]) -> None:
        """Omit the rows in which any of the columns ``names`` is missing."""
        for name in names:
            self.omit_rows(pd.isna(frames.get_column(self.frame, name).array), f"{name} is missing")

    def omit_rows(self, rows: BoolArray, reason: str) -> None:
        if rows.any() and (dropped := rows & self.is_usable).any():
            self.omitted[reason] = self.omitted.get(reason, 0) + np.bincount(
                self.codes[dropped], minlength=self.series_count
            )
            self.is_usable &= ~dropped

    def fail_if_any(self, is_invalid: BoolArray, values: pd.Series, name: Any, problem: str) -> None:
        """Fail each series that has a usable row for which ``is_invalid`` holds."""
        if not is_invalid.any():
            return
        rows = np.flatnonzero(is_invalid & self.is_usable)
        rows = rows[np.argsort(self.codes[rows], kind="stable")]
        for series_rows in np.split(rows, np.flatnonzero(np.diff(self.codes[rows])) + 1) if len(rows) else []:
            self.fail_series(
                int(self.codes[series_rows[0]]), frames.describe_rows(series_rows, values, name, problem)
            )

    def fail_series(self, series: int, message: str, error: type[DataError] = DataError) -> None:
        if self.keys is None:
            raise error(message)
        self.failures.setdefault(series, message)

    def sort_rows(self, *, distinct: bool) -> tuple[IndexArray, IndexArray]:
        """Return the positions of the usable rows sorted by series and x, and the start of each series among them."""
        rows = np.arange(len(self.x)) if self.is_usable.all() else np.flatnonzero(self.is_usable)
        codes, x = (self.codes, self.x) if len(rows) == len(self.x) else (self.codes[rows], self.x[rows])
        is_same_series = codes[1:] == codes[:-1]
        if (codes[1:] < codes[:-1]).any() or (is_same_series & (x[1:] < x[:-1])).any():
            order = np.argsort(x)
            if self.series_count > 1:
                # NumPy sorts 16-bit integers by radix.
                order = order[
                    np.argsort(codes[order].astype(np.min_scalar_type(self.series_count)), kind="stable")
                ]
            rows, codes, x = rows[order], codes[order], x[order]
            is_same_series = codes[1:] == codes[:-1]
        if distinct and (repeats := is_same_series & (x[1:] == x[:-1])).any():
            repeated = np.zeros(len(self.x), dtype=bool)
            repeated[rows[1:][repeats]] = True
            problem = (
                "occurs twice in one series. Split the series with by=, combine the rows, or use segmented"
            )
            self.fail_if_any(repeated, self.raw_x, self.axis.name, problem)
        return rows, codes.searchsorted(np.arange(self.series_count + 1))

    def select_valid_series(self, rows: SeriesRows, min_rows: int = 3) -> tuple[SeriesRows, IndexArray]:
        """Return the rows of the series that passed validation, and the indices of those series."""
        counts = rows.counts
        is_long_enough = counts >= min_rows
        for series in (~is_long_enough).nonzero()[0]:
            reasons = "".join(
                f" {omitted[series]} were left out as {reason}."
                for reason, omitted in self.omitted.items()
                if omitted[series]
            )
            self.fail_series(
                int(series),
                f"A trend needs {min_rows} observations, but there are {counts[series]}.{reasons}",
            )
        candidates = is_long_enough.nonzero()[0]
        spans = rows.x[rows.starts[candidates + 1] - 1] - rows.x[rows.starts[candidates]]
        for index in (spans < 1 / MAX_MAGNITUDE).nonzero()[0]:
            remedy = "Rescale it" if spans[index] else "A trend needs it to vary"
            self.fail_series(
                int(candidates[index]), f"Column {self.axis.name!r} spans only {spans[index]:g}. {remedy}."
            )
        if not self.failures:
            return rows, candidates
        valid_series = np.delete(np.arange(self.series_count), list(self.failures))
        return rows.take(valid_series), valid_series


@dataclass(frozen=True)
class NumericColumn:
    """A numeric column, in the row order of the input frame."""

    validator: SeriesValidator
    name: Any
    raw_values: pd.Series
    values: FloatArray

    def fail_if_any(self, is_invalid: BoolArray, problem: str) -> None:
        self.validator.fail_if_any(is_invalid, self.raw_values, self.name, problem)

    def fail_if_all(self, is_invalid: BoolArray, problem: str) -> None:
        """Fail each series in which ``is_invalid`` holds for every usable row."""
        if is_invalid.any():
            codes = self.validator.codes
            valid_counts = np.bincount(
                codes[self.validator.is_usable & ~is_invalid], minlength=self.validator.series_count
            )
            self.fail_if_any(is_invalid & (valid_counts[codes] == 0), problem)

    def validate_positive(self, remedy: str) -> FloatArray:
        """Return the values. One that is not positive fails its series, and becomes 1."""
        if self.values.min() > 1 / MAX_MAGNITUDE:
            return self.values
        self.fail_if_any(self.values <= 0, f"is not positive. {remedy}")
        self.fail_if_any(
            self.values <= 1 / MAX_MAGNITUDE, f"is below {1 / MAX_MAGNITUDE:g}. Rescale the column"
        )
        return np.where(self.values > 1 / MAX_MAGNITUDE, self.values, 1.0)

    def validate_exposure(self, events: FloatArray) -> FloatArray:
        """Return the values, which must be positive. A row with neither exposure nor events is omitted."""
        self.validator.omit_rows((self.values == 0) & (events == 0), f"{self.name} is zero")
        return self.validate_positive("A row with events needs an exposure; correct or leave out that row")

    def validate_scale(self) -> None:
        """Fail each series whose values are all so small that their squares would underflow."""
        sizes = np.abs(self.values)
        if ((sizes > 0) & (sizes < 1 / MAX_MAGNITUDE)).any():
            self.fail_if_all(
                sizes < 1 / MAX_MAGNITUDE,
                f"like the rest of its series is below {1 / MAX_MAGNITUDE:g}. Rescale it",
            )


def _list_names(by: Any) -> list[Hashable]:
    if by is None:
        return []
    if isinstance(by, pd.Series | np.ndarray):
        raise OptionError(
            "by= takes the names of columns, not their values. Put them in the data and name them."
        )
    return list(by) if isinstance(by, list | tuple) else [by]


def list_keys(keys: pd.DataFrame) -> list[Hashable]:
    """Return each row of ``keys`` as a scalar, or as a tuple if there are several columns."""
    columns = [values.tolist() for _, values in keys.items()]
    return columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))
