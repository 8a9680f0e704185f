"""The columns of a chained imputation as the kernel reads them: numbers or level codes, with NaN where missing."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from epiknot import frames
from epiknot.errors import DataError
from epiknot.frames import FloatArray, IndexArray

MAX_LEVEL_COUNT = 100
_MAX_CODE_COUNT = 20
"""The most levels of a text column of digits that is read as codes, and not refused as unconverted numbers."""


@dataclass(frozen=True, eq=False)
class Variable:
    """One column of the data."""

    series: pd.Series
    """The column in its canonical dtype."""
    index: int
    """The position of ``values`` among the kernel's columns."""
    values: FloatArray
    levels: tuple[Any, ...] | None
    """The observed levels in order, which ``values`` index; None for numbers and dates."""
    missing_rows: IndexArray

    @property
    def name(self) -> str:
        """The label as formulas spell it."""
        return str(self.series.name)

    @property
    def is_complete(self) -> bool:
        return len(self.missing_rows) == 0

    @property
    def is_date(self) -> bool:
        """Whether the column holds dates or durations, which ``values`` has in days."""
        return self.series.dtype.kind in "mM"

    @property
    def is_ordered(self) -> bool:
        return bool(getattr(self.series.dtype, "ordered", False))

    @property
    def is_constant(self) -> bool:
        """Whether the observed values are all equal."""
        return bool(np.fmin.reduce(self.values) == np.fmax.reduce(self.values))

    @property
    def has_numeric_levels(self) -> bool:
        return self.levels is not None and all(isinstance(level, int | float) for level in self.levels)


@dataclass(eq=False)
class VariableTable:
    """The kernel's columns. A column of ``frame`` is encoded when it is first read."""

    frame: pd.DataFrame
    categorical_names: frozenset[str]
    """The numeric columns to encode as categories."""
    continuous_names: frozenset[str]
    """The numeric columns to keep as numbers even if they have only two values."""
    columns: list[FloatArray] = field(default_factory=list)
    variables: dict[str, Variable] = field(default_factory=dict)

    def get_variable(self, name: Any) -> Variable:
        """Return the column ``name``, or raise DataError if it is absent or has an unusable type."""
        if (key := str(name)) not in self.variables:
            series = frames.get_column(self.frame, name)
            values, levels = self._encode(series)
            index = self.add_column(values)
            self.variables[key] = Variable(series, index, values, levels, np.flatnonzero(np.isnan(values)))
        return self.variables[key]

    def add_column(self, values: FloatArray) -> int:
        """Append ``values`` to the kernel's columns, and return their index."""
        self.columns.append(np.ascontiguousarray(values, dtype=np.float64))
        return len(self.columns) - 1

    def _encode(self, series: pd.Series) -> tuple[FloatArray, tuple[Any, ...] | None]:
        name = str(series.name)
        if series.dtype.kind in "mM":
            days = (series - series.min()) / pd.Timedelta(days=1)
            return days.to_numpy(np.float64, na_value=np.nan), None
        if series.dtype.kind not in "fiub":
            return _encode_labels(series)
        values = frames.as_numbers(series, series.name)
        if name in self.continuous_names:
            return values, None
        low, high = np.fmin.reduce(values), np.fmax.reduce(values)
        if name in self.categorical_names or (low < high and not np.any((values > low) & (values < high))):
            return _encode_labels(series)
        return values, None


def _encode_labels(series: pd.Series) -> tuple[FloatArray, tuple[Any, ...]]:
    kind = pd.api.types.infer_dtype(series)
    if kind not in ("string", "categorical", "floating", "integer", "boolean", "empty"):
        raise DataError(
            f"Column {series.name!r} holds {kind} values, which a model cannot use. Convert it to numbers or "
            "text, or list it in exclude=."
        )
    codes, levels = pd.factorize(series, sort=True)
    return np.where(codes < 0, np.nan, codes), tuple(levels.tolist())


def is_identifier(variable: Variable) -> bool:
    """Return whether a complete column only names its rows: distinct labels, or the row numbers in any order."""
    row_count = len(variable.values)
    if variable.levels is not None:
        return len(variable.levels) == row_count
    first = variable.values.min()
    return (
        not variable.is_date
        and first in (0, 1)
        and variable.values.max() == first + row_count - 1
        and np.array_equal(np.sort(variable.values), first + np.arange(row_count))
    )


def check_levels(variable: Variable) -> None:
    """Raise DataError if ``variable`` has labels that are not the levels of a category."""
    if variable.levels is None:
        return
    label, level_count = variable.series.name, len(variable.levels)
    if isinstance(variable.series.dtype, pd.StringDtype) and level_count > 2:
        is_number = ~np.isnan(pd.to_numeric(np.array(variable.levels, dtype=object), errors="coerce"))
        if is_number.mean() > 0.75 and (level_count > _MAX_CODE_COUNT or not is_number.all()):
            raise DataError(
                f"Column {label!r} is text, such as {variable.levels[int(is_number.argmin())]!r}, but mostly holds "
                "numbers. Convert it with pandas.to_numeric, or to a categorical type if the values are categories."
            )
    is_unique = level_count > 2 and level_count == len(variable.values) - len(variable.missing_rows)
    if level_count > MAX_LEVEL_COUNT or (is_unique and isinstance(variable.series.dtype, pd.StringDtype)):
        reason = "one for each observed row" if is_unique else f"past the limit of {MAX_LEVEL_COUNT}"
        raise DataError(
            f"Column {label!r} has {level_count:,} levels, {reason}. List it in exclude=, merge some levels, or "
            "pass it as groups= if it identifies clusters."
        )


def check_imputable(variable: Variable, *, has_both_bounds: bool) -> None:
    """Raise DataError unless a model can be fitted to the observed values or the bounds of ``variable``."""
    label = variable.series.name
    if len(variable.missing_rows) == len(variable.values) and not has_both_bounds:
        raise DataError(f"Column {label!r} has no observed values to impute from. List it in exclude=.")
    if variable.is_date:
        raise DataError(
            f"Column {label!r} has type {variable.series.dtype} and {len(variable.missing_rows):,} missing values. "
            "Convert it to a number, such as days since entry, or list it in exclude=."
        )
    check_levels(variable)
