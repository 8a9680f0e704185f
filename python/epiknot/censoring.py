"""The columns that mark suppressed values, which the readers write and the trend models read.

A column ``Deaths`` with suppressed cells is followed by ``Deaths Censored Min`` and ``Deaths Censored Max``. Where the
value is known, both equal it. Where it is suppressed, it is missing and they hold its inclusive bounds; the maximum
is missing if it is unknown. Being ordinary columns, they survive any operation on rows and any conversion.
"""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from epiknot import frames
from epiknot.frames import BoolArray, FloatArray

_MIN_SUFFIX = " Censored Min"
_MAX_SUFFIX = " Censored Max"


def get_bound_names(name: Hashable) -> tuple[str, str]:
    """Return the names of the columns with the lower and upper bounds of the column ``name``."""
    return f"{name}{_MIN_SUFFIX}", f"{name}{_MAX_SUFFIX}"


def is_bound_name(name: Hashable) -> bool:
    return isinstance(name, str) and name.endswith((_MIN_SUFFIX, _MAX_SUFFIX))


def list_bound_names(data: Any) -> list[str]:
    """Return the names of the bound columns of a frame of any supported library."""
    return list(filter(is_bound_name, frames.list_column_labels(data)))


def build_bound_columns(
    name: Hashable, values: Any, is_suppressed: BoolArray, lower: Any = 0.0, upper: Any = np.nan
) -> dict[str, FloatArray]:
    """Return the bound columns of ``values``, with ``lower`` and ``upper`` in the suppressed rows."""
    bounds = (np.where(is_suppressed, bound, values).astype(np.float64) for bound in (lower, upper))
    return dict(zip(get_bound_names(name), bounds, strict=True))


def read_bounds(frame: pd.DataFrame, name: Hashable) -> tuple[FloatArray, FloatArray]:
    """Return the lower and upper bounds of the column ``name``; NaN where ``frame`` has none."""
    lower, upper = (
        frames.get_numbers(frame, label) if label in frame.columns else np.full(len(frame), np.nan)
        for label in get_bound_names(name)
    )
    return lower, upper


def find_suppressed_rows(frame: pd.DataFrame, name: Hashable) -> BoolArray:
    """Return where the column ``name`` is missing because of suppression.

    A column without bounds of its own may be renamed or derived from a suppressed one, so any bounds count for it.
    """
    is_missing = frames.get_column(frame, name).isna().to_numpy()
    if get_bound_names(name)[0] in frame.columns:
        return is_missing & ~np.isnan(read_bounds(frame, name)[0])
    is_marked = np.zeros(len(frame), dtype=bool)
    for label in list_bound_names(frame):
        if label.endswith(_MIN_SUFFIX):
            lower, upper = read_bounds(frame, label.removesuffix(_MIN_SUFFIX))
            is_marked |= ~np.isnan(lower) & ((lower != upper) | (upper == 0))
    return is_missing & is_marked
