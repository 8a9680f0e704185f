"""The bounds of suppressed cells, from their markers and from an export's notes."""

import math
import re

import numpy as np

from epiknot import censoring
from epiknot.frames import FloatArray
from epiknot.readers import column_parsing
from epiknot.readers.table import Table

UNKNOWN_BOUNDS = (0.0, math.nan)
# In an export, these are suppressed only with the statistic that they describe.
_UNCERTAINTY_COLUMN = re.compile(r"(?i)confidence interval|standard error")


def find_case_threshold(notes: str) -> tuple[float, float] | None:
    """Return the bounds that a note such as "not displayed due to fewer than 16 cases" states."""
    match = re.search(
        r"(?i)(?:suppress|not (?:displayed|shown))[^.]*?(?:fewer|less) than (\d{1,4}) cases", notes
    )
    return (0.0, int(match[1]) - 1.0) if match else None


def build_bound_columns(table: Table, name: str, values: FloatArray) -> dict[str, FloatArray]:
    """Return the bound columns of the column ``name``, which has missing ``values``; none if nothing is suppressed."""
    bound_names = censoring.get_bound_names(name)
    if all(map(table.has_column, bound_names)):
        return {bound_name: table.parse_numbers(bound_name) for bound_name in bound_names}
    column = table.get_column(name)
    is_suppressed = column.match_shape(column_parsing.SUPPRESSED_PATTERN)
    if not is_suppressed.any() or (table.kind != "table" and _UNCERTAINTY_COLUMN.search(name)):
        return {}
    stated_bounds = table.count_bounds if column.name == table.roles.count else {}
    distinct = column.distinct
    codes, inverse = np.unique(distinct.codes[is_suppressed], return_inverse=True)
    markers = (column_parsing.fold_name(distinct.texts[code]) for code in codes)
    bounds = np.zeros((len(values), 2))
    bounds[is_suppressed] = np.array(
        [stated_bounds.get(marker) or _parse_marker(marker) for marker in markers]
    )[inverse]
    return censoring.build_bound_columns(name, values, is_suppressed, *bounds.T)


def _parse_marker(marker: str) -> tuple[float, float]:
    """Return the bounds of a count that a marker such as "<5" states."""
    match = re.fullmatch(r"(<=?|≤) ?(\d{1,9})", marker)
    return (0.0, float(int(match[2]) - (match[1] == "<"))) if match else UNKNOWN_BOUNDS
