"""People's ids, which mean the same in every dtype: 7, 7.0 and "7" are one person."""

from typing import Any

import numpy as np
import pandas as pd

from epiknot import frames
from epiknot.frames import IndexArray
from epiknot.schema import match_levels, normalize_label

_MAX_EXACT_FLOAT = 2**53


def read_ids(table: pd.DataFrame, name: Any, table_name: str) -> pd.Series:
    """Return the id column, which must be complete and must not have been rounded to floats."""
    values = frames.get_column(table, name)
    frames.raise_if_any(
        values.isna().to_numpy(), values, name, f"is no id. Correct that row of the {table_name}"
    )
    if values.dtype.kind == "f":
        problem = f"has more digits than a float holds. Read the ids of the {table_name} as integers or text"
        frames.raise_if_any(np.abs(values.to_numpy()) >= _MAX_EXACT_FLOAT, values, name, problem)
    return values


def find_ids(ids: pd.Index, values: pd.Series) -> IndexArray:
    """Return the position in ``ids`` of each of ``values``, or -1."""
    codes, distinct = pd.factorize(values)
    distinct = pd.Index(distinct.to_numpy())
    if distinct.dtype == ids.dtype != object:
        return ids.get_indexer(distinct).astype(np.int64)[codes]
    # Python compares integers with floats exactly, whereas pandas would round both to floats.
    positions = {label: position for position, label in enumerate(ids.tolist())}
    labels = match_levels(distinct.tolist(), positions, values.name)
    return np.array([positions.get(label, -1) for label in labels], dtype=np.int64)[codes]


def format_ids(ids: pd.Index) -> pd.Index:
    """Return the ids as text that does not depend on their dtype."""
    if ids.dtype.kind in "iu" or isinstance(ids.dtype, pd.StringDtype):
        return ids.astype(str)
    return pd.Index([str(normalize_label(label)) for label in ids], dtype=str)


def rank_ids(ids: pd.Index) -> IndexArray:
    """Return each id's rank. Text sorts by length first, so that whole numbers rank alike as text."""
    if ids.dtype.kind in "fiu":
        return pd.factorize(ids, sort=True)[0].astype(np.int64)
    texts = format_ids(ids)
    ranks = pd.factorize(texts, sort=True)[0]
    return np.asarray(texts.str.len().to_numpy() * len(ids) + ranks, dtype=np.int64)
