"""The times at which a formula term has a jump or kink, found by evaluating the conditions inside it."""

from collections.abc import Callable

import numpy as np

from epiknot.frames import BoolArray, FloatArray, IndexArray

_MAX_BREAKPOINTS = 256
"""For each state. A finer staircase is integrated as a smooth term, subject to the quadrature check."""
_POINTS_PER_EVALUATION = 2**16
_MIN_INITIAL_SECTIONS, _MAX_SECTIONS = 16, 256
_SIGNIFICANT_DIGITS = 13


def locate_breakpoints(
    evaluate: Callable[[IndexArray, FloatArray], list[FloatArray]],
    state_count: int,
    start: float,
    stop: float,
) -> tuple[IndexArray, FloatArray]:
    """Return the states and times, from ``start`` to ``stop``, at which ``evaluate(state, time)`` changes.

    Each change on a grid is bracketed to ``_SIGNIFICANT_DIGITS``, so a threshold of 85 is found as exactly 85.
    """
    decimals = _SIGNIFICANT_DIGITS - int(np.ceil(np.log10(max(abs(start), abs(stop)) or 1)))
    batch_size = _POINTS_PER_EVALUATION // _MIN_INITIAL_SECTIONS
    states = [np.empty(0, dtype=np.int64)]
    times = [np.empty(0)]
    for first in range(0, state_count, batch_size):
        state = np.arange(first, min(first + batch_size, state_count))
        low, high = np.full(len(state), start), np.full(len(state), stop)
        min_sections = _MIN_INITIAL_SECTIONS
        while len(state) and (high - low).max() > 0.1 * 10.0**-decimals:
            section_count = min(max(_POINTS_PER_EVALUATION // len(state), min_sections), _MAX_SECTIONS)
            grid = np.linspace(low, high, section_count + 1, axis=1)
            rows, sections = np.nonzero(_find_changes(evaluate, state, grid))
            is_retained = np.bincount(state[rows] - first)[state[rows] - first] <= _MAX_BREAKPOINTS
            rows = rows[is_retained]
            sections = sections[is_retained]
            min_sections = 2
            state = state[rows]
            low = grid[rows, sections]
            high = grid[rows, sections + 1]
        states.append(state)
        times.append(np.round(low, decimals))
    return np.concatenate(states), np.concatenate(times)


def _find_changes(
    evaluate: Callable[[IndexArray, FloatArray], list[FloatArray]], state: IndexArray, grid: FloatArray
) -> BoolArray:
    """Return whether the value changes within each section of each row of ``grid``."""
    values = np.reshape(evaluate(state.repeat(grid.shape[1]), grid.ravel()), (-1, *grid.shape))
    left = values[..., :-1]
    right = values[..., 1:]
    return np.asarray(((left != right) & ~(np.isnan(left) & np.isnan(right))).any(axis=0))
