"""The record that every adapter returns, and the checks that several of them describe the same quantities."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from epiknot.errors import DataError
from epiknot.frames import BoolArray, FloatArray
from epiknot.pooling.links import IDENTITY, Link

DEFAULT_LEVEL = 0.95


@dataclass(slots=True)
class PoolingInput:
    """The estimates of one fit. Estimates, standard errors and limits are on the scale of ``link``."""

    names: dict[Any, Any]
    """The columns that identify each quantity."""
    estimate: FloatArray
    se: FloatArray
    df_complete: FloatArray | float = math.inf
    """One value, or one for each quantity."""
    link: Link = IDENTITY
    get_limits: Callable[[float], FloatArray] | None = None
    """Returns the lower and upper limits at a level, where they are not Wald limits. It must be picklable."""
    get_covariance: Callable[[], Any] | None = None
    """Returns the covariance matrix of ``estimate``. It must be picklable, and unaffected by a refit."""
    table_limits: FloatArray | None = None
    """The ``lower`` and ``upper`` columns of a plain table, whose level is not recorded."""
    bounds: tuple[FloatArray | float, FloatArray | float] | None = None
    """The range of the quantities, where the link does not enforce it."""
    is_untested: BoolArray | None = None
    """The quantities for which the fit gives no p-value."""
    draws: FloatArray | None = None
    diagnostics: Mapping[str, FloatArray] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The settings, such as the family, that determine what the estimates mean. Keys are plural nouns."""
    row_count: int | None = None
    """The number of rows fitted, if known."""
    omitted: Mapping[str, int] = field(default_factory=dict)
    """The number of rows that the fit left out, by reason."""


def check_settings(fits: Sequence[PoolingInput]) -> None:
    """Raise DataError if the fits differ in a setting or link, so that their estimates mean different things."""
    first = fits[0]
    for fit in fits[1:]:
        if fit.settings == first.settings and fit.link.name == first.link.name:
            continue
        expected, actual = ({**item.settings, "scales": item.link.name} for item in (first, fit))
        for name, value in expected.items():
            if actual.get(name, value) != value:
                raise DataError(
                    f"The fits have different {name}, {value} and {actual[name]}, so their estimates are not "
                    "on one scale. Fit the same model to every data set, or return predictions in place of fits."
                )


def align_rows(fits: Sequence[PoolingInput]) -> list[Any]:
    """Return, for each fit, the indexer that orders its rows as those of the first fit."""
    first = fits[0]
    if len(first.estimate) == 0:
        raise DataError("Fit 0 has no estimates. Check the analysis.")
    orders: list[Any] = []
    for fit_index, fit in enumerate(fits):
        if _have_equal_names(first, fit):
            orders.append(slice(None))
            continue
        expected_names = _as_table(first)
        actual_names = _as_table(fit)
        expected, actual = (
            list(table.itertuples(index=False, name=None)) for table in (expected_names, actual_names)
        )
        if (
            len(set(expected)) != len(expected_names)
            or len(actual_names) != len(expected_names)
            or set(actual) != set(expected)
        ):
            differing_key = next(
                (
                    key
                    for key in (*expected_names, *actual_names)
                    if set(actual_names.get(key, [])) != set(expected_names.get(key, []))
                ),
                None,
            )
            detail = "their rows differ"
            if differing_key is not None:
                value = min(
                    set(actual_names.get(differing_key, [])) ^ set(expected_names.get(differing_key, [])),
                    key=str,
                )
                detail = f"in the column {differing_key!r}, {value} is in only one"
            raise DataError(
                f"Fits 0 and {fit_index} do not estimate the same quantities: {detail}. Every column beside "
                "estimate and se must be equal across fits, so drop other statistics, use the same terms and "
                "levels, fix a trend's n_knots=, and give a curve one grid with effect() or at=."
            )
        indices = {key: index for index, key in enumerate(actual)}
        orders.append(np.array([indices[key] for key in expected]))
    return orders


def _as_table(fit: PoolingInput) -> pd.DataFrame:
    return pd.DataFrame(fit.names, index=pd.RangeIndex(len(fit.estimate)))


def _have_equal_names(first: PoolingInput, other: PoolingInput) -> bool:
    if list(first.names) != list(other.names) or len(first.estimate) != len(other.estimate):
        return False
    return all(
        type(labels) is type(other_labels)
        and (labels.equals(other_labels) if hasattr(labels, "equals") else labels == other_labels)
        for labels, other_labels in zip(first.names.values(), other.names.values(), strict=True)
    )
