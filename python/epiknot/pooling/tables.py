"""Adapters for the plain forms: pairs, mappings and tables."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from epiknot.errors import DataError
from epiknot.frames import FloatArray, as_frame, get_numbers
from epiknot.pooling.estimates import DEFAULT_LEVEL, PoolingInput
from epiknot.pooling.links import IDENTITY, LINKS, Link
from epiknot.pooling.rules import get_critical_value

# Columns of a table that are results of the fit, and so do not identify a row.
_RESULT_COLUMNS = {"estimate", "se", "lower", "upper", "p_value", "ess", "rhat", "is_averaged"}
# Relative to the width of an interval. It allows for the rounding of a probability near 1.
_SYMMETRY_TOLERANCE = 1e-4


def is_pair(value: Any) -> bool:
    """Return whether ``value`` is a plain tuple, or a named tuple of ``estimate`` and ``se``.

    Other subclasses of tuple, such as SciPy's (statistic, pvalue), hold other quantities.
    """
    return type(value) is tuple or (
        isinstance(value, tuple) and getattr(value, "_fields", None) == ("estimate", "se")
    )


def read_pair(pair: tuple[Any, ...]) -> PoolingInput:
    """Read ``(estimate, se)``, as two numbers or two vectors, or ``(estimates, covariance matrix)``."""
    if len(pair) != 2 or not all(map(pd.api.types.is_list_like, pair)):
        estimate, se = _parse_numbers(pair)
        return read_vectors([estimate], [se], ["estimate"])
    estimates, errors = pair
    if getattr(errors, "ndim", None) == 2 and errors.shape[0] == errors.shape[1]:
        return _read_covariance_pair(estimates, errors)
    labels = [vector.index for vector in pair if isinstance(vector, pd.Series)]
    if len(labels) == 2 and not labels[0].equals(labels[1]):
        if not (labels[0].is_unique and labels[1].is_unique and set(labels[0]) == set(labels[1])):
            raise DataError(
                "The estimates and their standard errors have different labels. Give both the same."
            )
        errors = errors[labels[0]]
    return read_vectors(estimates, errors, labels[0] if labels else None)


def _read_covariance_pair(estimates: Any, matrix: Any) -> PoolingInput:
    labels = estimates.index if isinstance(estimates, pd.Series) else None
    if isinstance(matrix, pd.DataFrame):
        labels = matrix.index if labels is None else labels
        if not all(axis.is_unique and set(axis) == set(labels) for axis in matrix.axes):
            raise DataError(
                "The estimates and their covariance matrix have different labels. Give both the same."
            )
        matrix = matrix.loc[labels, labels]
    try:
        covariance = np.array(matrix, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise DataError(f"A covariance matrix must hold numbers, but {error}.") from error
    errors = np.sqrt(np.abs(covariance.diagonal()))
    is_asymmetric = np.abs(covariance - covariance.T) > _SYMMETRY_TOLERANCE * np.outer(errors, errors)
    if is_asymmetric.any() or (covariance.diagonal() < 0).any():
        raise DataError("A covariance matrix is asymmetric or has a negative variance. Check the analysis.")
    return read_vectors(estimates, errors, labels, get_covariance=partial(np.asarray, covariance))


def read_mapping(mapping: Mapping[Any, Any]) -> PoolingInput:
    """Read a mapping with the keys ``estimate`` and ``se``, or one from names to pairs."""
    if {"estimate", "se"} <= mapping.keys():
        if pd.api.types.is_list_like(mapping["estimate"]):
            return read_table(as_frame(mapping, "The table"))
        return read_pair((mapping["estimate"], mapping["se"]))
    estimates, errors = np.reshape([_parse_numbers(value) for value in mapping.values()], (-1, 2)).T
    return read_vectors(estimates, errors, pd.Index(list(mapping)))


def _parse_numbers(value: Any) -> tuple[float, float]:
    message = "Expected a pair of numbers (estimate, se), but got {!r}."
    if not (is_pair(value) or isinstance(value, list | np.ndarray | pd.Series)):
        raise DataError(message.format(value))
    try:
        estimate, se = value
        return float(estimate), float(se)
    except TypeError, ValueError:
        raise DataError(message.format(value)) from None


def read_vectors(estimates: Any, errors: Any, terms: Any, part: str = "mu", **details: Any) -> PoolingInput:
    """Copy two vectors and their labels. ``details`` are further fields of :class:`PoolingInput`."""
    try:
        estimate = np.array(estimates, dtype=np.float64)
        se = np.array(errors, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise DataError(f"Estimates and standard errors must be numbers, but {error}.") from error
    if estimate.ndim != 1 or estimate.shape != se.shape:
        raise DataError(
            f"The estimates have shape {estimate.shape} and their standard errors {se.shape}. "
            "Give two vectors of one length."
        )
    parts = [part] * len(se)
    if isinstance(terms, pd.MultiIndex):
        parts = [str(name) for name in terms.get_level_values(0)]
        terms = terms.get_level_values(-1)
    terms = range(len(se)) if terms is None else terms.tolist() if isinstance(terms, pd.Index) else terms
    return PoolingInput({"part": parts, "term": terms}, estimate, se, **details)


def read_table(table: pd.DataFrame) -> PoolingInput:
    """Read a table with the columns ``estimate`` and ``se``, whose other columns or index identify its rows."""
    if table.columns.has_duplicates:
        duplicate = table.columns[table.columns.duplicated()][0]
        raise DataError(f"A table has two columns called {duplicate!r}. Rename or drop one.")
    columns = set(table.columns.tolist())
    if "estimate" not in columns and {"apc", "aapc", "slope"} & columns:
        raise DataError(
            "A table of segments or average changes cannot be pooled as it is. Return the fit, with n_knots= fixed, "
            "to pool its slopes. For an AAPC, return a pair: log1p(aapc / 100), and the width of its interval on "
            "that scale over 3.92."
        )
    if "se" not in columns and columns & {"lower", "risk_lower"}:
        raise DataError(
            "The table has no column 'se'. Add one; or to pool the predictions of epiknot fits, pool the fits and "
            "call predict() on the result."
        )
    has_limits = {"lower", "upper"} <= columns
    return PoolingInput(
        get_row_names(table),
        read_floats(table, "estimate").copy(),
        read_floats(table, "se").copy(),
        table_limits=get_table_limits(table) if has_limits else None,
    )


def read_floats(table: pd.DataFrame, name: str) -> FloatArray:
    """Return a column as floats. Infinite values are reported later, with the fit and quantity that have them."""
    if name in table.columns and (values := table[name].to_numpy()).dtype == np.float64:
        return values
    return get_numbers(table, name, infinite=True)


def get_table_limits(table: pd.DataFrame) -> FloatArray:
    """Return the columns ``lower`` and ``upper`` as two rows."""
    return np.array([read_floats(table, "lower"), read_floats(table, "upper")])


def get_row_names(table: pd.DataFrame) -> dict[Any, Any]:
    """Return the columns that identify the rows of ``table``, with its index where they do not suffice."""
    if any(table.index.names):
        table = table.reset_index(allow_duplicates=True)
        table = table.loc[:, ~table.columns.duplicated()]
    elif not isinstance(table.index, pd.RangeIndex) and set(table.columns) <= _RESULT_COLUMNS:
        table = table.assign(term=table.index.to_flat_index())
    keys = [name for name in table.columns.tolist() if name not in _RESULT_COLUMNS]
    names = {key: table[key].array for key in keys}
    labels = {key: names[key] for key in ("part", "term") if key in names}
    if "term" in labels and _is_unique_key(labels):
        return labels
    if names and "row" not in names and not _is_unique_key(names):
        return {"row": table.index.to_flat_index().array} | names
    return names


def _is_unique_key(columns: dict[Any, Any]) -> bool:
    try:
        if any(len(values.unique()) == len(values) for values in reversed(columns.values())):
            return True
        return not pd.DataFrame(columns).duplicated().any()
    except TypeError:
        raise DataError(
            f"The columns {list(columns)} should name a table's rows, but hold lists. "
            "Keep only labels beside estimate and se."
        ) from None


def apply_table_limits(tables: Sequence[PoolingInput]) -> Sequence[PoolingInput]:
    """Return the tables on the link scale on which their intervals are symmetric, or else with those intervals."""
    if any(table.table_limits is None for table in tables):
        return tables
    values = np.hstack([np.vstack([table.estimate, table.table_limits]) for table in tables])  # type: ignore[list-item]
    values = values[:, ~np.isnan(values).any(axis=0)]
    link = next((link for link in LINKS.values() if _is_symmetric(link, values)), None)
    if link is None:
        return [replace(table, get_limits=partial(_rescale_limits, table)) for table in tables]
    return tables if link is IDENTITY else [transform_estimates(table, link) for table in tables]


def _is_symmetric(link: Link, values: FloatArray) -> bool:
    estimate, lower, upper = link.transform(values)
    with np.errstate(invalid="ignore"):
        return bool(np.all(np.abs(lower + upper - 2 * estimate) <= _SYMMETRY_TOLERANCE * (upper - lower)))


def _rescale_limits(table: PoolingInput, level: float) -> FloatArray:
    """Return a table's limits at ``level``, reading them as 95% limits unless ``se`` implies a wider interval."""
    assert table.table_limits is not None
    distances = table.table_limits - table.estimate
    critical_value = get_critical_value(DEFAULT_LEVEL)
    with np.errstate(divide="ignore", invalid="ignore"):
        shortfall = 2 * critical_value * table.se / (distances[1] - distances[0])
    factor = np.where((shortfall > 1) & (shortfall < math.inf), shortfall, 1)
    return table.estimate + distances * factor * get_critical_value(level) / critical_value


def transform_estimates(natural: PoolingInput, link: Link) -> PoolingInput:
    """Return the estimates and standard errors of ``natural`` on the scale of ``link``."""
    estimate = link.transform(natural.estimate)
    return replace(natural, estimate=estimate, se=link.transform_errors(estimate, natural.se), link=link)
