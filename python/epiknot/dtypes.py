"""Conversion of one column, from any frame library, to a canonical pandas dtype.

The canonical dtypes are float64, int64, bool, str, category and datetime64 with or without a time zone.
Integers and booleans with nulls become float64, unless that would round them. A column that fits none of these
(durations, periods, mixed or nested values) keeps its values, and is checked where it is used.
"""

from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from epiknot.errors import DataError

_MAX_EXACT_INTEGER = 2**53
"""The magnitude up to which float64 holds every integer."""


def is_canonical(dtype: Any) -> bool:
    """Return whether every column of ``dtype`` is canonical, whatever its values."""
    if isinstance(dtype, np.dtype):
        return dtype in (np.float64, np.int64, np.bool_)
    if isinstance(dtype, pd.CategoricalDtype):
        return is_canonical(dtype.categories.dtype)
    return isinstance(dtype, pd.StringDtype) and dtype.na_value is not pd.NA


def convert_pandas_column(values: pd.Series) -> pd.Series:
    """Return ``values`` in its canonical dtype, with the same index and name."""
    dtype = values.dtype
    if is_canonical(dtype):
        return values
    if isinstance(dtype, pd.ArrowDtype):
        return convert_arrow_column(values.array.__arrow_array__()).set_axis(values.index).rename(values.name)
    if isinstance(dtype, pd.SparseDtype):
        return convert_pandas_column(values.sparse.to_dense())
    if isinstance(dtype, pd.CategoricalDtype):
        return _convert_categories(values)
    if isinstance(dtype, pd.StringDtype):
        return values.astype("str")
    if dtype.kind in "iu":
        return _convert_integers(values)
    if dtype.kind == "f" or (dtype.kind == "b" and values.hasnans):
        return _convert_to_floats(values)
    if dtype.kind == "b":
        return values.astype(bool)
    return _convert_objects(values) if pd.api.types.is_object_dtype(dtype) else values


def convert_arrow_column(values: Any) -> pd.Series:
    """Return a pyarrow array as a series of its canonical dtype."""
    import pyarrow as pa

    is_dictionary = pa.types.is_dictionary(values.type)
    if pa.types.is_nested(values.type.value_type if is_dictionary else values.type):
        return pd.Series(values.to_pylist(), dtype=object)
    if is_dictionary:
        return _convert_dictionary(pa.chunked_array(values))
    return convert_pandas_column(values.to_pandas(integer_object_nulls=True, date_as_object=False))


def convert_narwhals_column(values: Any) -> pd.Series:
    """Return a narwhals series as a pandas series of its canonical dtype."""
    import narwhals as nw

    dtype = values.dtype
    if dtype in (nw.Categorical, nw.Enum):
        # A polars Categorical sorts lexically, whatever the order of its physical codes.
        labels = convert_arrow_column(values.cast(nw.String).to_arrow())
        return labels.astype(
            pd.CategoricalDtype(list(dtype.categories), True) if dtype == nw.Enum else "category"
        )
    if dtype.is_nested() or dtype in (nw.Object, nw.Unknown, nw.Int128, nw.UInt128):
        return convert_pandas_column(pd.Series(values.to_list(), dtype=object))
    return convert_arrow_column(values.to_arrow())


def _convert_dictionary(values: Any) -> pd.Series:
    """Unlike pandas categories, an Arrow dictionary may hold duplicates and nulls, and differ between chunks."""
    import pyarrow as pa

    entries = pa.chunked_array([chunk.dictionary for chunk in values.chunks], values.type.value_type)
    entry_codes, levels = pd.factorize(convert_arrow_column(entries))
    codes, offset = [np.empty(0, dtype=np.intp)], 0
    for chunk in values.chunks:
        # The index -1, which marks a null, selects the appended code -1.
        chunk_codes = np.append(entry_codes[offset : offset + len(chunk.dictionary)], -1)
        codes.append(chunk_codes[chunk.indices.cast(pa.int64()).fill_null(-1).to_numpy()])
        offset += len(chunk.dictionary)
    return pd.Series(pd.Categorical.from_codes(np.concatenate(codes), levels, ordered=values.type.ordered))


def _convert_to_floats(values: pd.Series) -> pd.Series:
    return pd.Series(values.to_numpy(dtype=np.float64, na_value=np.nan), values.index, name=values.name)


def _convert_integers(values: pd.Series) -> pd.Series:
    present = values.dropna()
    low, high = (int(present.min()), int(present.max())) if len(present) else (0, 0)
    has_nulls = len(present) < len(values)
    if has_nulls and max(-low, high) <= _MAX_EXACT_INTEGER:
        return _convert_to_floats(values)
    for dtype, nullable_dtype in ((np.int64, "Int64"), (np.uint64, "UInt64")):
        if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
            return values.astype(nullable_dtype if has_nulls else dtype)
    return values


def _convert_categories(values: pd.Series) -> pd.Series:
    return values.cat.rename_categories(pd.Index(convert_pandas_column(pd.Series(values.cat.categories))))


def _convert_objects(values: pd.Series) -> pd.Series:
    present = values[values.notna()]
    match infer_dtype(present, skipna=False):
        case "string":
            try:
                return values.astype("str")
            except UnicodeEncodeError as error:
                raise DataError(
                    f"Column {values.name!r} has {error.object!r}, which is not valid Unicode. Read the file "
                    "with its own encoding."
                ) from error
        case "integer":
            return _convert_integers(values)
        case "decimal" if all(value.as_tuple().exponent == 0 for value in present):
            # Databases export long identifiers as decimals with no fraction, which float64 would merge.
            integers = [None if pd.isna(value) else int(value) for value in values]
            return _convert_integers(pd.Series(integers, values.index, dtype=object, name=values.name))
        case "boolean" if len(present) == len(values):
            return values.astype(bool)
        case "boolean" | "floating" | "mixed-integer-float" | "decimal" | "empty":
            return _convert_to_floats(values)
        case "date" | "datetime" | "datetime64" if (
            len({getattr(date, "tzinfo", None) for date in present}) == 1
        ):
            return pd.to_datetime(values)
    return values
