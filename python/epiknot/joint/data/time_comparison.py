"""Comparison of times that may differ by floating-point rounding, such as ``0.7 + 0.1`` and a recorded 0.8."""

import numpy as np
from numpy.typing import ArrayLike

from epiknot.frames import BoolArray, FloatArray

_FLOAT64_TOLERANCE = 1e-9
"""Relative. It allows for cancellation, as in the difference of two ages, and for text with 10 digits."""
_FLOAT32_TOLERANCE = float(np.finfo(np.float32).eps)


def get_rounding_error(times: ArrayLike) -> FloatArray:
    """Return a bound on each time's rounding error. A fraction that float32 holds may have been stored in it."""
    values = np.asarray(times, dtype=np.float64)
    with np.errstate(over="ignore"):
        is_float32 = (values.astype(np.float32) == values) & (np.floor(values) != values)
    errors = np.abs(values) * np.where(is_float32, _FLOAT32_TOLERANCE, _FLOAT64_TOLERANCE)
    return np.where(np.isfinite(values), errors, 0.0)


def is_after(time: ArrayLike, limit: ArrayLike, *operands: ArrayLike) -> BoolArray:
    """Return whether ``time`` exceeds ``limit`` by more than rounding.

    ``operands`` are the values that either was computed from, whose errors add to the tolerance.
    """
    values = [np.asarray(value) for value in (time, limit, *operands)]
    gap = values[0] - values[1]
    # Most calls have no gap small enough to need each value's own bound.
    largest = sum(float(np.max(np.abs(each), initial=0, where=np.isfinite(each))) for each in values)
    if not np.any((gap > 0) & (gap <= _FLOAT32_TOLERANCE * largest)):
        return np.asarray(gap > 0)
    return np.asarray(gap > sum(get_rounding_error(each) for each in values))


def snap_times(times: FloatArray, targets: FloatArray, *operands: ArrayLike) -> FloatArray:
    """Replace each time that is within rounding of one of the sorted ``targets`` by that target."""
    if not len(targets):
        return times
    nearest = targets[np.searchsorted((targets[1:] + targets[:-1]) / 2, times)]
    is_tied = ~is_after(np.maximum(times, nearest), np.minimum(times, nearest), *operands)
    return np.where(is_tied, nearest, times)


def merge_ties(times: FloatArray) -> FloatArray:
    """Replace times that differ only by rounding by the earliest of them."""
    distinct, inverse = np.unique(times, return_inverse=True)
    is_first = np.append(True, is_after(distinct[1:], distinct[:-1]))
    return distinct[is_first][np.cumsum(is_first) - 1][inverse]
