"""Validated access to data frames. Nothing here modifies the caller's data."""

from collections.abc import Hashable, Iterable, Mapping
from difflib import get_close_matches
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from epiknot.dtypes import convert_arrow_column, convert_narwhals_column, convert_pandas_column, is_canonical
from epiknot.errors import DataError

type FloatArray = NDArray[np.float64]
type BoolArray = NDArray[np.bool_]
type IndexArray = NDArray[np.int64]

_MAX_LISTED_COLUMNS = 12
_SOURCE_LABELS = "epiknot_source_labels"


class _SourceLabels(tuple[str, ...]):
    """All column labels of the caller's data, kept in ``DataFrame.attrs`` for the "no column" error only."""

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # pandas copies attrs in every operation.

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # A pickle must not name unused columns.


def as_frame(data: Any, argument: str = "data", columns: Iterable[Any] | None = None) -> pd.DataFrame:
    """Return ``data`` as pandas: it may be a pandas, polars or Arrow frame, or a mapping of columns.

    With ``columns``, the result is a new frame of only those columns, in the canonical dtypes of
    :mod:`epiknot.dtypes`. ``None`` is skipped, and a name that ``data`` lacks is an error only when it is read.
    Without ``columns``, every column is kept, and a pandas frame is returned unchanged.
    """
    names = None if columns is None else {_check_name(name) for name in columns if name is not None}
    if isinstance(data, pd.DataFrame):
        labels, frame = data.columns, data if names is None else _from_pandas(data, names)
    elif isinstance(data, Mapping):
        labels, frame = data, _from_mapping(data, argument, names)
    else:
        labels, frame = _from_other_library(data, argument, names)
    if len(frame) == 0:
        raise DataError(f"{argument} has no rows. Check the filter or file that made it.")
    if names is not None and len(frame.columns) < len(names):
        frame.attrs[_SOURCE_LABELS] = _SourceLabels(map(str, _get_source_labels(data, labels)))
    return frame


def list_column_labels(data: Any) -> list[Any]:
    """Return the column labels of anything that :func:`as_frame` accepts, and none for anything else."""
    if isinstance(data, pd.DataFrame | Mapping):
        return data.columns.tolist() if isinstance(data, pd.DataFrame) else list(data)
    import narwhals as nw
    import pyarrow as pa

    if isinstance(data, pa.Table | pa.RecordBatch):
        return list(data.column_names)
    table = nw.from_native(data, pass_through=True)
    return table.collect_schema().names() if isinstance(table, nw.DataFrame | nw.LazyFrame) else []


def _get_source_labels(data: Any, labels: Iterable[Any]) -> Iterable[Any]:
    return (data.attrs.get(_SOURCE_LABELS) if isinstance(data, pd.DataFrame) else None) or labels


def _check_name(name: Any) -> str:
    if not isinstance(name, Hashable):
        raise DataError(f"Expected the name of a column, but got a {type(name).__name__}. Pass the name.")
    return str(name)


def _from_pandas(data: pd.DataFrame, names: set[str]) -> pd.DataFrame:
    indices = [index for index, label in enumerate(data.columns.tolist()) if str(label) in names]
    frame = data.copy(deep=False) if len(indices) == data.shape[1] else data.take(indices, axis=1)
    frame.attrs = {}
    for index, dtype in enumerate(frame.dtypes.tolist()):
        if not is_canonical(dtype):
            frame.isetitem(index, convert_pandas_column(frame.iloc[:, index]).array)
    return frame


def _from_mapping(data: Mapping[Any, Any], argument: str, names: set[str] | None) -> pd.DataFrame:
    used = {label: data[label] for label in data if names is None or str(label) in names}
    if all(map(pd.api.types.is_scalar, used.values())):
        # Scalars are repeated to the length of the other columns, which need not be read for that.
        sized = (values for values in data.values() if pd.api.types.is_list_like(values))
        first = next(sized, [None] if data else [])
        frame = pd.DataFrame(used, index=first.index if isinstance(first, pd.Series) else range(len(first)))
    else:
        try:
            frame = pd.DataFrame({label: _from_foreign_series(values) for label, values in used.items()})
        except ValueError as error:
            raise DataError(f"{argument} must map names to columns of one length: {error}.") from error
    return frame if names is None else _from_pandas(frame, names)


def _from_foreign_series(values: Any) -> Any:
    """Convert a polars or Arrow column, which pandas would read through NumPy and so lose its nulls."""
    if isinstance(values, pd.Series | pd.Index | np.ndarray | list) or pd.api.types.is_scalar(values):
        return values
    import narwhals as nw
    import pyarrow as pa

    if isinstance(values, pa.Array | pa.ChunkedArray):
        return convert_arrow_column(values).array
    series = nw.from_native(values, series_only=True, pass_through=True)
    return convert_narwhals_column(series).array if isinstance(series, nw.Series) else values


def _from_other_library(data: Any, argument: str, names: set[str] | None) -> tuple[list[str], pd.DataFrame]:
    """Return all of the column labels, and the frame of the columns ``names``."""
    import narwhals as nw
    import pyarrow as pa

    if isinstance(data, pa.Table | pa.RecordBatch):
        # Not through narwhals, which refuses a repeated name even if the column is unused.
        labels = data.column_names
        indices = [index for index, label in enumerate(labels) if names is None or label in names]
        arrays = {index: convert_arrow_column(data.column(index)) for index in indices}
        frame = pd.DataFrame(arrays, index=pd.RangeIndex(len(data)), copy=False)
        return labels, frame.set_axis([labels[index] for index in indices], axis=1)
    table = nw.from_native(data, pass_through=True)
    if not isinstance(table, nw.DataFrame | nw.LazyFrame):
        raise DataError(f"{argument} is a {type(data).__name__}. Pass a pandas, polars or Arrow data frame.")
    labels = table.collect_schema().names()
    used = [label for label in labels if names is None or label in names]
    if isinstance(table, nw.LazyFrame):
        # By index, since polars reads some names as patterns. One column is needed to count the rows.
        indices = [labels.index(label) for label in used or labels[:1]]
        table = table.select(nw.nth(indices)).collect()
    columns = {label: convert_narwhals_column(table.get_column(label)) for label in used}
    return labels, pd.DataFrame(columns, index=pd.RangeIndex(len(table)), copy=False)


def get_label(frame: pd.DataFrame, name: Any) -> Hashable:
    """Return the frame's label for ``name``; a formula spells the integer label 0 as "0"."""
    _check_name(name)
    if name in frame.columns:
        return name
    labels = {str(label): label for label in frame.columns}
    if str(name) in labels:
        return labels[str(name)]
    if name in frame.index.names and name is not None:
        raise DataError(f"{name!r} is in the data's index, not among its columns. Pass data.reset_index().")
    valid_names = list(dict.fromkeys(map(str, _get_source_labels(frame, labels))))
    folded = {text.strip().casefold(): text for text in valid_names}
    if matches := get_close_matches(str(name).strip().casefold(), folded, n=1):
        hint = f"Did you mean {folded[matches[0]]!r}?"
    else:
        more = ", ..." if len(valid_names) > _MAX_LISTED_COLUMNS else ""
        hint = f"Use one of {', '.join(map(repr, valid_names[:_MAX_LISTED_COLUMNS]))}{more}."
    raise DataError(f"The data have no column {name!r}. {hint}")


def get_column(frame: pd.DataFrame, name: Any) -> pd.Series:
    """Return the one column called ``name``."""
    values = frame[get_label(frame, name)]
    if isinstance(values, pd.DataFrame):
        raise DataError(
            f"The data have {values.shape[1]} columns called {name!r}. Rename or drop all but one."
        )
    if _may_hold_collections(values):
        nested = np.array([not pd.api.types.is_hashable(value) for value in values.tolist()])
        raise_if_any(nested, values, name, "is not a single value. Give each row one number or label")
    return values


def _may_hold_collections(values: pd.Series) -> bool:
    if isinstance(values.dtype, pd.ArrowDtype):
        return values.dtype.type in (list, dict)
    return values.dtype == object and pd.api.types.infer_dtype(values).startswith("mixed")


def get_numbers(frame: pd.DataFrame, name: Any, *, infinite: bool = False) -> FloatArray:
    """Return a column as floats, with NaN where it is missing. The result may be a view: do not modify it."""
    return as_numbers(get_column(frame, name), name, infinite=infinite)


def as_numbers(values: pd.Series, name: Any, *, infinite: bool = False) -> FloatArray:
    """Return a series as floats, with NaN where it is missing. The result may be a view: do not modify it."""
    if values.dtype.kind in "mMc":
        raise DataError(f"Column {name!r} has type {values.dtype}. Convert it to plain numbers.")
    if values.dtype.kind not in "fiub":
        raw_values = values.astype(object)
        values = pd.to_numeric(raw_values, errors="coerce")
        is_unparsed = (values.isna() & raw_values.notna()).to_numpy()
        raise_if_any(is_unparsed, raw_values, name, "is not a number. Correct it, or make it missing (NaN)")
    if isinstance(values.dtype, np.dtype):
        floats = np.ascontiguousarray(values.to_numpy(), dtype=np.float64)
    else:
        floats = values.to_numpy(dtype=np.float64, na_value=np.nan)
    if not infinite:
        raise_if_any(np.isinf(floats), values, name, "is not finite. Correct it, or make it missing (NaN)")
    return floats


def get_binary_labels(values: pd.Series) -> list[str]:
    """Return the labels of a column with exactly two alphabetic values, such as yes and no, or else []."""
    words = [] if values.dtype.kind in "fiub" else list(values.dropna().unique())
    return words if len(words) == 2 and all(isinstance(w, str) and w.isalpha() for w in words) else []


def raise_if_any(is_invalid: BoolArray, values: pd.Series, name: Any, problem: str) -> None:
    """Raise "Column 'x' has -1 in row 7, which <problem>." if any row ``is_invalid``."""
    if is_invalid.any():
        raise DataError(describe_rows(np.flatnonzero(is_invalid), values, name, problem))


def describe_rows(rows: IndexArray, values: pd.Series, name: Any, problem: str) -> str:
    """Name the column, the first offending value and its row label, and count the others."""
    others = f" (and {len(rows) - 1:,} more)" if len(rows) > 1 else ""
    value, label = to_python_scalar(values.iloc[rows[0]]), to_python_scalar(values.index[rows[0]])
    return f"Column {name!r} has {value!r} in row {label!r}{others}, which {problem}."


def to_python_scalar(value: Any) -> Any:
    """Convert a NumPy scalar to a Python scalar, whose repr has no type name."""
    return value.item() if isinstance(value, np.generic) else value


def find_complete_rows(frame: pd.DataFrame, names: Iterable[Any]) -> tuple[BoolArray, dict[str, int]]:
    """Return the mask of rows that have all of ``names``, and the number omitted for each reason."""
    is_complete, omitted = np.ones(len(frame), dtype=bool), {}
    for name in dict.fromkeys(names):
        is_dropped = is_complete & get_column(frame, name).isna().to_numpy()
        if count := int(is_dropped.sum()):
            omitted[f"{name} is missing"] = count
            is_complete &= ~is_dropped
    return is_complete, omitted


def factorize_groups(frame: pd.DataFrame, by: list[Hashable]) -> tuple[IndexArray, pd.DataFrame | None]:
    """Return each row's index into the sorted distinct keys of `by` (-1 if a key is missing), and those keys."""
    if not by:
        return np.zeros(len(frame), dtype=np.int64), None
    codes, levels = _factorize_sorted(get_column(frame, by[0]))
    for name in by[1:]:
        column_codes, levels = _factorize_sorted(get_column(frame, name))
        is_complete = (codes >= 0) & (column_codes >= 0)
        codes[is_complete], levels = _factorize_sorted(
            pd.Series(codes[is_complete] * len(levels) + column_codes[is_complete])
        )
        codes[~is_complete] = -1
    if len(levels) == 0:
        raise DataError(f"Every row lacks a value in by={by!r}. Fill those columns, or leave out by=.")
    example_rows = np.empty(len(levels) + 1, dtype=np.int64)
    example_rows[codes] = np.arange(len(codes))
    return codes, frame[by].iloc[example_rows[:-1]].reset_index(drop=True)


def _factorize_sorted(keys: pd.Series) -> tuple[IndexArray, Any]:
    # Without the hint pandas clears a hash table with room for every row, which takes longer than filling it.
    return pd.factorize(
        keys.to_numpy() if isinstance(keys.dtype, np.dtype) else keys, sort=True, size_hint=1024
    )
