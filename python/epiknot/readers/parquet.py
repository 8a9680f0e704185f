"""Parsing of Parquet files."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from epiknot.errors import DataError, EpiknotError
from epiknot.readers import arrow_strings
from epiknot.readers.arrow_strings import STORED_NUMBER, CellArray, to_strings, trim_whitespace
from epiknot.readers.sheet import BLOCK_SIZE, Sheet, validate_byte_count, validate_shape


def parse_parquet(data: bytes, path: Path) -> Sheet:
    from pyarrow import parquet

    try:
        file = parquet.ParquetFile(pa.BufferReader(data))
        metadata = file.metadata
        validate_shape(metadata.num_rows, metadata.num_columns)
        validate_byte_count(
            sum(metadata.row_group(group).total_byte_size for group in range(metadata.num_row_groups)), path
        )
        batches = file.iter_batches(BLOCK_SIZE, use_threads=False)
        table = pa.Table.from_batches((batch for batch in batches), file.schema_arrow)
        table.validate(full=True)
        flat_indices = [
            index for index, dtype in enumerate(table.schema.types) if not pa.types.is_nested(dtype)
        ]
        names = table.column_names
        periods = _get_period_types(table.schema)
        columns = []
        categories = {}
        for index in flat_indices:
            values = arrow_strings.combine_chunks(table[index])
            dtype = periods.get(names[index])
            if pa.types.is_dictionary(values.type):
                levels = to_strings(_convert_column(values.dictionary)).unique().to_pylist()
                categories[names[index]] = pd.CategoricalDtype(levels, values.type.ordered)
            columns.append(_convert_column(_convert_periods(values, dtype) if dtype else values))
    except EpiknotError:
        raise
    except (pa.ArrowException, OSError, ValueError, TypeError) as error:
        raise DataError(f"The Parquet file cannot be read ({error}). Write it again.") from error
    rows = np.arange(1, len(table) + 1)
    widths = np.full(len(table), len(columns))
    return Sheet(
        columns, rows, widths, header=[names[index] for index in flat_indices], categories=categories
    )


def _get_period_types(schema: Any) -> dict[str, str]:
    """Return the pandas dtype of each period column, by name."""
    entries = (schema.pandas_metadata or {}).get("columns", ())
    types = {entry.get("field_name"): str(entry.get("numpy_type")) for entry in entries}
    return {name: dtype for name, dtype in types.items() if dtype.startswith("period[")}


def _convert_periods(values: Any, dtype: str) -> Any:
    """Return each period's start time. pandas stores periods as ordinals since 1970."""
    counts = getattr(values, "storage", values).fill_null(pd.NaT.value).to_numpy()
    return pa.array(pd.arrays.PeriodArray(counts, pd.PeriodDtype(dtype)).to_timestamp())


def _convert_column(values: Any) -> CellArray:
    """Return a Parquet column as 64-bit numbers or timestamps, or else as strings."""
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if pa.types.is_date(values.type):
        return values.cast(pa.timestamp("us"))
    if pa.types.is_timestamp(values.type):
        pc.local_timestamp(values[:1])  # Raises if the time zone is unknown.
        return values
    if pa.types.is_integer(values.type):
        # A null would convert the column to float64, which is exact only below 2**53.
        if max(abs(bound.as_py() or 0) for bound in pc.min_max(values).values()) < 2 ** (
            53 if values.null_count else 63
        ):
            return values.cast(pa.int64())
    elif pa.types.is_floating(values.type) or pa.types.is_decimal(values.type):
        # Cast through strings, so that a float32 0.1 becomes the float64 0.1.
        values = values if values.type == pa.float64() else values.cast(pa.string()).cast(pa.float64())
        is_nan = pc.is_nan(values)
        return pc.if_else(is_nan, None, values) if is_nan.true_count else values
    cells = values.cast(pa.string()).fill_null("")
    return trim_whitespace(
        arrow_strings.replace_character(cells, STORED_NUMBER, " ")
        if arrow_strings.contains_any(cells, STORED_NUMBER)
        else cells
    )
