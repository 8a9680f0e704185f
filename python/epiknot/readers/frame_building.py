"""Conversion of a table's columns to a typed data frame, with a note for each kind of missing value."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from epiknot.errors import DataError
from epiknot.frames import BoolArray, FloatArray
from epiknot.readers import arrow_strings, column_parsing, suppression
from epiknot.readers.arrow_strings import StringArray, is_blank
from epiknot.readers.column_parsing import CellColumn
from epiknot.readers.interrupts import run_interruptibly
from epiknot.readers.table import Table

_SUPPRESSION_WARNING = (
    " Small values are suppressed, so the remaining ones are too high on average. The trend models take a count as"
    " censored within its bounds, and refuse a value that has none."
)

type _MissingCounts = dict[str, list[str]]
"""For each missing-value marker, phrases such as "3 in 'rate'"."""


def build_frame(
    table: Table, numbers: Sequence[str], labels: Sequence[str], *, categorical: bool
) -> pd.DataFrame:
    """Return the ``labels`` and ``numbers`` columns under the requested names, and add to ``table.notes``.

    The bound columns of those with suppressed cells come last: see :mod:`epiknot.censoring`.
    """
    if len(table.body.rows) == 0:
        raise DataError("No rows of data are left. Check the file, and any filter on it.")

    def convert_columns() -> pd.DataFrame:
        missing_counts: _MissingCounts = {}
        columns = {
            name: _convert_labels(table, name, categorical, missing_counts) for name in dict.fromkeys(labels)
        }
        bounds: dict[str, FloatArray] = {}
        for name in dict.fromkeys(numbers):
            columns[name] = values = _convert_numbers(table, name, missing_counts)
            if values.dtype.kind == "f" and np.isnan(values).any():
                bounds |= suppression.build_bound_columns(table, name, values)
        table.notes += _describe_missing_values(missing_counts, table.body.has_uncalculated_formulas)
        return pd.DataFrame(columns | bounds, copy=False)

    return run_interruptibly(convert_columns, is_large=table.is_large)


def _convert_labels(table: Table, name: str, categorical: bool, missing_counts: _MissingCounts) -> Any:
    cells = table[name]
    if (
        arrow_strings.contains_any(cells, "#:")
        and (is_error := table.get_column(name).match_shape(column_parsing.FORMULA_ERROR_PATTERN)).any()
    ):
        _count_markers(table.get_column(name), is_error, missing_counts)
        cells = pc.if_else(is_error, "", cells)
    if (dtype := table.get_stored_dtype(name)) is not None:
        stored = _to_pandas_strings(column_parsing.clean_labels(cells)).array.astype(dtype)
        return stored.remove_unused_categories() if categorical else stored
    return (
        column_parsing.to_categorical(cells)
        if categorical
        else _to_pandas_strings(column_parsing.clean_labels(cells))
    )


def _convert_numbers(table: Table, name: str, missing_counts: _MissingCounts) -> Any:
    values = table.parse_values(name)
    column = table.get_column(name)
    if (is_missing := pd.isna(values)).any():
        _count_markers(column, is_missing, missing_counts)
    elif values.dtype.kind == "f" and _are_integers(values[:8]) and _are_integers(values):
        values = values.astype(np.int64)
    return column.raw_cells.to_pandas() if column.time_zone else values


def _count_markers(column: CellColumn, is_missing: BoolArray, missing_counts: _MissingCounts) -> None:
    value_counts = arrow_strings.to_strings(column.raw_cells.filter(pa.array(is_missing))).value_counts()
    counts = Counter[str]()
    for marker, count in zip(*(part.to_pylist() for part in value_counts.flatten()), strict=True):
        counts[column_parsing.clean_label(marker)] += count
    for marker, count in counts.items():
        missing_counts.setdefault(marker, []).append(f"{count:,} in {column.name!r}")


def _describe_missing_values(missing_counts: _MissingCounts, has_uncalculated_formulas: bool) -> list[str]:
    notes = []
    for marker, phrases in missing_counts.items():
        if marker:
            warning = (
                _SUPPRESSION_WARNING
                if re.fullmatch(column_parsing.SUPPRESSED_PATTERN, marker, re.IGNORECASE)
                else ""
            )
            notes.append(f"Values that read {marker!r} are missing, not zero: {', '.join(phrases)}.{warning}")
    if has_uncalculated_formulas and "" in missing_counts:
        notes.append(
            f"Some cells read as blank ({', '.join(missing_counts[''])}), and the workbook has formulas with no "
            "saved value. Open it in a spreadsheet program and save it again."
        )
    return notes


def _to_pandas_strings(labels: StringArray) -> Any:
    """Return ``labels`` as a series of dtype str, with blanks as missing."""
    is_empty = is_blank(labels)
    return (pc.if_else(is_empty, None, labels) if is_empty.any() else labels).to_pandas()


def _are_integers(values: FloatArray) -> bool:
    return bool(((np.abs(values) < 2**53) & (np.rint(values) == values)).all())
