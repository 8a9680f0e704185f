"""Queries the posterior that averages over joinpoint models. A state's draws are sampled once, and cached."""

from collections.abc import Sequence
from concurrent.futures import Executor
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from epiknot._core import trend as kernels
from epiknot.errors import ConvergenceWarning, warn
from epiknot.frames import FloatArray, IndexArray
from epiknot.parallel import map_chunks
from epiknot.trend.settings import JoinpointSettings
from epiknot.trend.state import TrendState, slice_state, split_series_range

# With fewer effective draws, the Monte Carlo error of a 95% limit exceeds about 7% of a normal interval's width.
_MIN_EFFECTIVE_SIZE = 100


class Quantity(IntEnum):
    """A function of the curve, with up to three arguments."""

    SLOPE = 0
    """The average slope from ``start`` to ``end``."""
    CHANGE = 1
    """For ``start``, ``knot`` and ``end``, the average slope after the knot minus that before it."""
    INTERCEPT = 2
    """The value at x = 0 of the chord from ``start`` to ``end``."""
    JUMP = 3
    KNOT = 4
    """Between ``start`` and ``end``, the location of a change of slope with the given ``sign``."""
    TREND = 5
    """The curve at ``x``."""
    FORECAST = 6
    """A new observation at ``x``, which is ``step_count`` rows after the last."""


class Posterior(NamedTuple):
    """Posterior summaries on the link scale, one for each query."""

    lower: FloatArray
    median: FloatArray
    upper: FloatArray
    lower_tail: FloatArray
    """The probability of a value of at most 0."""
    upper_tail: FloatArray
    """The probability of a value of at least 0."""
    effective_size: FloatArray
    """The tail effective sample size of the series' draws."""


class _Queries(NamedTuple):
    starts: IndexArray
    kinds: IndexArray
    arguments: FloatArray


def summarise_posterior(
    state: TrendState,
    series: IndexArray,
    kinds: Quantity | IndexArray,
    arguments: Sequence[FloatArray | IndexArray],
    level: float,
    executor: Executor | None = None,
) -> Posterior:
    """Summarise the quantity ``kinds[i]`` of ``series[i]``, whose arguments are entry i of each of ``arguments``."""
    order = series.argsort(kind="stable")
    matrix = np.zeros((len(series), 3))
    for column, values in enumerate(arguments):
        matrix[:, column] = values[order]
    starts = series[order].searchsorted(np.arange(len(state) + 1))
    queries = _Queries(starts, np.full(len(series), kinds, dtype=np.int64)[order], matrix)
    if executor is None:
        results = _summarise_chunks(level, [(state, queries)])
    else:
        chunks = [
            (slice_state(state, start, stop), _slice_queries(queries, start, stop))
            for start, stop in split_series_range(len(state))
        ]
        results = map_chunks(_summarise_chunks, level, chunks, executor)
    summaries = np.empty((len(Posterior._fields), len(series)))
    summaries[:, order] = np.concatenate(results, axis=1)
    posterior = Posterior(*summaries)
    _warn_if_imprecise(state, series, posterior.effective_size)
    return posterior


def _slice_queries(queries: _Queries, start: int, stop: int) -> _Queries:
    rows = slice(queries.starts[start], queries.starts[stop])
    return _Queries(
        queries.starts[start : stop + 1] - rows.start, queries.kinds[rows], queries.arguments[rows]
    )


def _summarise_chunks(level: float, chunks: Sequence[tuple[TrendState, _Queries]]) -> list[Posterior]:
    results = []
    for state, queries in chunks:
        assert isinstance(state.settings, JoinpointSettings)
        arrays = kernels.summarise_posterior(
            state.rows,
            state.settings,
            knots=state.knots,
            cache=state.draw_cache,
            queries=queries,
            level=level,
        )
        results.append(Posterior(**arrays))
    return results


def _warn_if_imprecise(state: TrendState, series: IndexArray, effective_sizes: FloatArray) -> None:
    draw_count = state.settings.resamples
    is_imprecise = effective_sizes < min(_MIN_EFFECTIVE_SIZE, draw_count / 10)
    if is_imprecise.any():
        warn(
            f"The averaged intervals of {len(np.unique(series[is_imprecise])):,} series have a large Monte Carlo "
            f"error: their effective sample size is as low as {np.nanmin(effective_sizes):.0f}. "
            f"Fit with more draws, as in resamples={min(10 * max(draw_count, 5000), 10**6)}.",
            ConvergenceWarning,
        )
