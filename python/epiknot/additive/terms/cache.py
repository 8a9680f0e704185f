"""Reuse of terms and bases between fits to frames that share columns, such as completed data sets."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from epiknot import errors, formulas, frames
from epiknot.frames import FloatArray


@dataclass(frozen=True, eq=False)
class _Entry:
    columns: list[Any]
    value: Any
    warnings: list[tuple[str, type[errors.EpiknotWarning]]]


class TermCache:
    """The values that :func:`get_or_build` returned in the current and the previous activation."""

    def __init__(self) -> None:
        self.previous: dict[Hashable, _Entry] = {}
        self.current: dict[Hashable, _Entry] = {}

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Use the cache in this context. Entries that the last activation did not use are evicted."""
        self.previous, self.current = self.current, {}
        token = _active_cache.set(self)
        try:
            yield
        finally:
            _active_cache.reset(token)


_active_cache: ContextVar[TermCache | None] = ContextVar("active_term_cache", default=None)


def get_or_build[Value](
    key: Hashable,
    expressions: Iterable[str],
    frame: pd.DataFrame,
    build: Callable[[], Value],
    weights: FloatArray | None = None,
) -> Value:
    """Return ``build()``, or its cached value if a cache is active and the inputs are unchanged.

    ``build`` must depend only on ``key``, ``weights`` and the columns of ``frame`` that ``expressions`` read. Its
    value must not be mutated. Its warnings are issued again when the value is reused.
    """
    if (cache := _active_cache.get()) is None:
        return build()
    columns = [frames.get_column(frame, name).array for name in formulas.find_columns(expressions, frame)]
    columns += [] if weights is None else [weights]
    key = key, len(frame), len(columns)
    entry = cache.current.get(key) or cache.previous.pop(key, None)
    if entry is None or not all(map(_are_identical, entry.columns, columns, strict=True)):
        warnings: list[tuple[str, type[errors.EpiknotWarning]]] = []
        token = errors.collected.set(warnings)
        try:
            entry = _Entry([column.copy() for column in columns], build(), warnings)
        finally:
            errors.collected.reset(token)
    cache.current[key] = entry
    for message, category in entry.warnings:
        errors.warn(message, category)
    value: Value = entry.value
    return value


def _are_identical(first: Any, second: Any) -> bool:
    """Return whether two arrays have the same dtype, order of levels and values."""
    if first.dtype != second.dtype:
        return False
    if isinstance(first, pd.Categorical):
        return first.categories.identical(second.categories) and np.array_equal(first.codes, second.codes)
    if isinstance(first, np.ndarray) or type(first) is pd.arrays.NumpyExtensionArray:
        # Bytes, so that 0.0 and -0.0 differ. Objects are compared by identity.
        return np.asarray(first).tobytes() == np.asarray(second).tobytes()
    return bool(first.equals(second))
