"""Validate imputed values, convert them to their column's dtype, and build completed frames."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from epiknot.dtypes import convert_pandas_column
from epiknot.errors import DataError
from epiknot.frames import FloatArray, IndexArray, as_frame, as_numbers, get_column
from epiknot.validation import check_imputations

type Bound = FloatArray | float


@dataclass(frozen=True, eq=False)
class IncompleteData:
    """A snapshot of the caller's frame."""

    frame: pd.DataFrame
    """The data if they are a pandas frame or a mapping; otherwise only the columns to impute."""
    native: Any
    """The data as a narwhals frame if they are from another library; otherwise None."""

    @classmethod
    def from_data(cls, data: Any, names: Sequence[Any]) -> Self:
        """Return a snapshot of ``data``. Of another library's frame, only the columns ``names`` are converted."""
        if isinstance(data, pd.DataFrame | Mapping):
            return cls(as_frame(data).copy(deep=False), None)
        native = _as_narwhals(data)
        return cls(as_frame(native.to_native(), columns=names), native)

    def add_empty_columns(self, names: Sequence[str]) -> Self:
        """Return the data with a float column of missing values for each of ``names``."""
        if not names:
            return self
        frame, native = self.frame.copy(deep=False), self.native
        for name in names:
            frame[name] = np.nan
        if native is not None:
            import narwhals as nw

            empty = [None] * len(frame)
            native = native.with_columns(
                *(nw.new_series(name, empty, nw.Float64, backend=native.implementation) for name in names)
            )
        return type(self)(frame, native)

    def is_boolean(self, label: Any) -> bool:
        """Return whether the column ``label`` holds booleans, which are floats in its canonical dtype."""
        if self.native is not None:
            return bool(self.native.schema[label].is_boolean())
        return pd.api.types.infer_dtype(self.frame[label]) == "boolean"

    def to_native(self) -> Any:
        """Return the incomplete frame in the caller's library."""
        return self.frame if self.native is None else self.native.to_native()


@dataclass(frozen=True, eq=False)
class CompletedColumn:
    """One column, and its imputed values in every data set."""

    series: pd.Series
    """The column in its canonical dtype, with its missing values."""
    rows: IndexArray
    values: FloatArray
    """A row for each data set, as the column's dtype stores them; indices into ``levels`` if there are any.

    NaN marks a cell that stays missing in that data set.
    """
    levels: tuple[Any, ...] | None
    is_rounded: bool
    """Whether an integer dtype changed any value."""

    @property
    def label(self) -> Any:
        """The column's label."""
        return self.series.name


@dataclass(frozen=True, eq=False)
class CompletionState:
    """All that is needed to build each completed frame: the caller's frame once, and imputed cells m times."""

    data: IncompleteData
    columns: tuple[CompletedColumn, ...]

    @property
    def m(self) -> int:
        """The number of completed data sets."""
        return len(self.columns[0].values)


def build_column(
    data: IncompleteData,
    name: Any,
    rows: IndexArray,
    values: ArrayLike,
    lower: FloatArray,
    upper: FloatArray,
    levels: tuple[Any, ...] | None = None,
) -> CompletedColumn:
    """Validate ``values``, and convert them to the column's dtype within each row's ``lower`` and ``upper``."""
    series = convert_pandas_column(get_column(data.frame, name))
    draws = _validate_values(data, series, rows, values, levels)
    _validate_enum_levels(data, series.name, levels)
    _validate_rows(series, rows)
    return convert_draws(data, series, rows, draws, lower, upper, levels)


def convert_draws(
    data: IncompleteData,
    series: pd.Series,
    rows: IndexArray,
    draws: FloatArray,
    lower: Bound,
    upper: Bound,
    levels: tuple[Any, ...] | None,
) -> CompletedColumn:
    """Convert valid ``draws`` to the dtype that ``series`` has in ``data``, within ``lower`` and ``upper``."""
    dtype, decimal_count = _get_storage_type(data, series.name)
    stored = draws
    is_rounded = False
    if levels is not None:
        if dtype.kind in "fiu":
            numbers = np.append(as_numbers(pd.Series(levels), "levels"), np.nan)
            stored = numbers[np.nan_to_num(draws, nan=-1).astype(np.int64)]
            levels = None
    elif decimal_count is not None:
        stored = _round_to_decimals(draws, lower, upper, decimal_count)
    elif dtype.kind == "f" and dtype.itemsize < 8:
        stored = _round_to_narrow_float(draws, lower, upper, dtype)
    elif dtype.kind in "iu":
        stored = _round_to_integers(draws, lower, upper, dtype, series.name)
        is_rounded = not np.array_equal(stored, draws, equal_nan=True)
    return CompletedColumn(series, _view_read_only(rows), _view_read_only(stored), levels, is_rounded)


def read_row_positions(rows: ArrayLike) -> IndexArray:
    """Return a copy of the argument ``rows`` as integer positions."""
    positions = np.asarray(rows)
    if positions.ndim != 1 or (positions.size and positions.dtype.kind not in "iu"):
        raise DataError("rows must be a list of positions. For a mask, pass numpy.flatnonzero(mask).")
    return positions.astype(np.int64)


def get_rounding_notes(column: CompletedColumn) -> list[str]:
    """Return the summary's note on rounding to an integer dtype, if that changed any value."""
    return [f"Values are rounded, since {column.label} has an integer type."] if column.is_rounded else []


def complete_frame(state: CompletionState, index: int) -> Any:
    """Return data set ``index``, with the library, row labels, column order and dtypes of the caller's frame."""
    cells = {column.label: _decode_cells(column, index) for column in state.columns}
    if state.data.native is None:
        return _fill_pandas_frame(state.data, cells)
    return _fill_native_frame(state.data, cells)


def stack_frames(state: CompletionState, name: str, *, include_original: bool) -> pd.DataFrame:
    """Return the data sets stacked and numbered from 1 in the column ``name``. The original is number 0."""
    m = state.m
    frames = [state.data.to_native()] if include_original else []
    frames += [complete_frame(state, index) for index in range(m)]
    stacked = pd.concat(map(as_frame, frames))
    stacked.insert(0, name, np.repeat(np.arange(0 if include_original else 1, m + 1), len(state.data.frame)))
    return stacked


def encode_series(series: pd.Series, levels: Sequence[Any] | None) -> FloatArray:
    """Return ``series`` as numbers, or as indices into ``levels``, with NaN where it is missing."""
    is_numeric = series.dtype.kind in "fiu"
    if levels is None or (is_numeric and any(isinstance(level, str) for level in levels)):
        return as_numbers(series, series.name)
    # A boolean column with nulls is read as floats, which equal its levels only as numbers.
    labels = pd.Index(levels, dtype=np.float64 if is_numeric else object)
    codes = labels.get_indexer(pd.Index(series, dtype=labels.dtype))
    return np.where(codes < 0, np.nan, codes)


def _decode_cells(column: CompletedColumn, index: int) -> tuple[IndexArray, Any]:
    """Return the rows that data set ``index`` fills, and their numbers or labels."""
    is_filled = ~np.isnan(column.values[index])
    values = column.values[index][is_filled]
    if column.levels is not None:
        values = np.array(column.levels, dtype=object)[values.astype(int)]
    return column.rows[is_filled], values


def _as_narwhals(data: Any) -> Any:
    import narwhals as nw

    as_frame(data, columns=[])  # raises DataError for anything but a frame with rows and unique names
    table = nw.from_native(data)
    return table.collect() if isinstance(table, nw.LazyFrame) else table.clone()


def _view_read_only(array: Any) -> Any:
    view = array.view()
    view.flags.writeable = False
    return view


def _validate_values(
    data: IncompleteData,
    series: pd.Series,
    rows: IndexArray,
    raw_values: ArrayLike,
    levels: Sequence[Any] | None,
) -> FloatArray:
    try:
        values = np.asarray(raw_values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise DataError(f"values must be an array of numbers, but {error}.") from error
    if values.ndim != 2 or values.shape[1:] != rows.shape or len(values) == 0:
        raise DataError(f"values has shape {values.shape}. Give an array of m by {rows.size} rows.")
    check_imputations(*values.shape)
    if not np.isfinite(values).all():
        raise DataError(f"Some imputed values of {series.name!r} are not finite. Check the model.")
    if levels is not None and not np.isin(values, range(len(levels))).all():
        raise DataError(f"values must be positions among levels={levels!r}, counted from 0.")
    if levels is None and series.dtype.kind in "mMc":
        raise DataError(
            f"Column {series.name!r} has type {data.frame[series.name].dtype}. Convert it to floats."
        )
    return values


def _validate_enum_levels(data: IncompleteData, label: Any, levels: Sequence[Any] | None) -> None:
    """Raise DataError if the column is a polars Enum that lacks one of ``levels``."""
    dtype = None if data.native is None else data.native.schema[label]
    if (categories := getattr(dtype, "categories", None)) is None:
        return
    if absent := [level for level in levels or () if level not in categories]:
        raise DataError(f"Column {label!r} is an Enum without the level {absent[0]!r}. Add it to the Enum.")


def _validate_rows(series: pd.Series, rows: IndexArray) -> None:
    is_missing = series.isna().to_numpy()
    is_in_range = (rows >= 0) & (rows < len(is_missing))
    if not is_in_range.all() or not is_missing[rows].all() or np.bincount(rows).max(initial=0) > 1:
        raise DataError(f"rows must be distinct positions at which {series.name!r} is missing.")


def _get_storage_type(data: IncompleteData, label: Any) -> tuple[np.dtype[Any], int | None]:
    """Return the NumPy dtype that holds the column's values, and the scale of a decimal dtype."""
    if data.native is not None:
        dtype = data.native.schema[label]
        if dtype.is_decimal():
            return np.dtype(np.float64), dtype.scale
        # NumPy has no 128-bit integers, and no imputed value needs one.
        return np.dtype(str(dtype).lower().replace("128", "64") if dtype.is_numeric() else object), None
    dtype = data.frame[label].dtype
    if (scale := getattr(getattr(dtype, "pyarrow_dtype", None), "scale", None)) is not None:
        return np.dtype(np.float64), scale
    dtype = getattr(dtype, "numpy_dtype", dtype)
    return dtype if isinstance(dtype, np.dtype) else np.dtype(object), None


def _round_to_decimals(values: FloatArray, lower: Bound, upper: Bound, decimal_count: int) -> FloatArray:
    step = 10.0**-decimal_count
    rounded = values.round(decimal_count)
    return (rounded + step * (rounded < lower) - step * (rounded > upper)).round(decimal_count)


def _round_to_narrow_float(
    values: FloatArray, lower: Bound, upper: Bound, dtype: np.dtype[Any]
) -> FloatArray:
    largest = np.finfo(dtype).max
    stored = np.clip(values, -largest, largest).astype(dtype)
    stored = np.where(stored.astype(float) < lower, np.nextafter(stored, largest), stored)
    return np.where(stored.astype(float) > upper, np.nextafter(stored, -largest), stored).astype(float)


def _round_to_integers(
    values: FloatArray, lower: Bound, upper: Bound, dtype: np.dtype[Any], column: Any
) -> FloatArray:
    minimum, maximum = np.ceil(lower), np.floor(upper)
    stored = np.clip(np.rint(values), minimum, maximum)
    limits = np.iinfo(dtype)
    if np.any(minimum > maximum):
        required = "values within the bounds of every row"
    elif np.any((stored < limits.min) | (stored > limits.max)):
        required = f"imputed values from {np.nanmin(stored):g} to {np.nanmax(stored):g}"
    else:
        return stored
    raise DataError(
        f"Column {column!r} has type {dtype}, which cannot hold {required}. Convert it to floats."
    )


def _fill_pandas_frame(data: IncompleteData, cells: Mapping[Any, tuple[IndexArray, Any]]) -> pd.DataFrame:
    frame = data.frame.copy(deep=False)
    for label, (rows, values) in cells.items():
        series = frame[label].copy()
        if isinstance(series.dtype, pd.CategoricalDtype):
            series = series.cat.add_categories(pd.Index(values).unique().difference(series.cat.categories))
        elif series.dtype != object and pd.api.types.is_string_dtype(series.dtype):
            values = values.astype(str)
        elif series.dtype == object and values.dtype != object:
            values = _convert_to_objects(values, series)
        if isinstance(series.dtype, pd.SparseDtype):
            dense = series.sparse.to_dense()
            dense.iloc[rows] = values
            series = dense.astype(series.dtype)
        else:
            series.iloc[rows] = pd.array(values, dtype=series.dtype)
        # An array of objects would be converted to the dtype that pandas infers.
        frame.isetitem(frame.columns.get_loc(label), series if series.dtype == object else series.array)
    return frame


def _convert_to_objects(values: FloatArray, series: pd.Series) -> list[Any]:
    """Return ``values`` in the type of the observed objects of ``series``, unless that would round them."""
    match pd.api.types.infer_dtype(series):
        case "integer":
            return [int(value) if value.is_integer() else value for value in values.tolist()]
        case "decimal":
            return [Decimal(str(value)) for value in values]
    return list(values.tolist())


def _fill_native_frame(data: IncompleteData, cells: Mapping[Any, tuple[IndexArray, Any]]) -> Any:
    import narwhals as nw

    completed = []
    for label, (rows, values) in cells.items():
        if len(rows):
            series = data.native.get_column(label)
            items = values.tolist() if values.dtype == object else values
            imputed = nw.new_series(label, items, backend=data.native.implementation)
            if data.native.implementation.is_pyarrow() and series.dtype == nw.Categorical:
                # narwhals casts to a dictionary of text, whatever the type of the column's levels.
                arrow_type = series.to_native().type
                encoded = imputed.to_native().cast(arrow_type.value_type).dictionary_encode()
                imputed = nw.from_native(encoded.cast(arrow_type), series_only=True)
            else:
                imputed = imputed.cast(series.dtype)
            completed.append(series.scatter(rows.tolist(), imputed))
    return data.native.with_columns(*completed).to_native()
