"""Quadrature rules over time and over the random effects, each at several orders."""

import itertools
import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from epiknot.frames import FloatArray, IndexArray
from epiknot.joint.data.covariate_history import expand_counts
from epiknot.joint.model.kernel_arguments import QuadratureRule, SymmetricRule

# For each order: the minimum nodes in a segment, and the nodes divided among segments in proportion to length.
_TIME_NODES = ((1, 8), (2, 14), (3, 26), (5, 50), (8, 100))
_PRINCIPAL_NODES = (7, 11, 17, 27, 45, 75)
_ORTHOGONAL_NODES = (2, 3, 5, 9, 15)
_MAX_ORTHOGONAL_POINTS = 1000
_MAX_TIME_NODES = 110


class QuadratureOrders(NamedTuple):
    """The orders of the rules in time, on the hazard's principal axis, and on the axes orthogonal to it."""

    time: int = 0
    principal: int = 0
    orthogonal: int = 0

    def refine(self, effects: int, *rules: int) -> QuadratureOrders:
        """Return the orders with each of ``rules`` raised by one, up to its maximum."""
        sizes = [size for size in _ORTHOGONAL_NODES if size ** (effects - 1) <= _MAX_ORTHOGONAL_POINTS]
        counts = (len(_TIME_NODES), len(_PRINCIPAL_NODES), len(sizes) if effects > 1 else 1)
        return QuadratureOrders(
            *(min(level + (rule in rules), counts[rule] - 1) for rule, level in enumerate(self))
        )


@cache
def build_effect_rule(principal: int, orthogonal: int, effects: int) -> QuadratureRule:
    """The kernel's rule over the random effects."""
    others = effects - 1
    if orthogonal == 0:  # two points on each axis: exact to the third degree
        rule = SymmetricRule(math.sqrt(others) * np.eye(others), np.full(others, 0.5 / max(others, 1)))
    else:
        rule = _build_half_hermite_rule(_ORTHOGONAL_NODES[orthogonal], others)
    return QuadratureRule(
        _build_half_hermite_rule(_PRINCIPAL_NODES[principal], 1),
        rule,
        pass_count=1 + (principal + orthogonal > 0),
    )


def _build_half_hermite_rule(size: int, dimensions: int) -> SymmetricRule:
    nodes, weights = np.polynomial.hermite_e.hermegauss(size)
    # In this order the second half of the grid mirrors the first.
    cells = np.array(list(itertools.product(range(size), repeat=dimensions)), dtype=int)[
        : size**dimensions // 2
    ]
    return SymmetricRule(nodes[cells], (weights / weights.sum())[cells].prod(axis=1))


@cache
def _build_legendre_rule(count: int) -> FloatArray:
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return np.array([(nodes + 1) / 2, weights / 2])


@dataclass(frozen=True)
class Nodes:
    """Nodes in order of time for a set of intervals. Interval i has those from ``starts[i]`` on."""

    starts: IndexArray
    interval: IndexArray
    time: FloatArray
    weight: FloatArray


def build_time_nodes(
    start: FloatArray,
    stop: FloatArray,
    cuts: tuple[IndexArray, FloatArray],
    level: int,
    span: float,
    power: float = 1,
) -> Nodes:
    """Gauss-Legendre nodes between the ``cuts``, which are pairs of an interval and a time.

    The rule is laid out in the ``power``-th root of time, which smooths a Weibull hazard at 0.
    """
    interval = np.flatnonzero(stop > start)
    low, high = start[interval], stop[interval]
    inside = (cuts[1] > start[cuts[0]]) & (cuts[1] < stop[cuts[0]])
    if inside.any():
        interval, low = np.append(interval, cuts[0][inside]), np.append(low, cuts[1][inside])
        order = np.lexsort([low, interval])
        interval, low = interval[order], low[order]
        high = np.where(np.diff(interval, append=-1) == 0, np.roll(low, -1), stop[interval])
        wide = high > low
        interval, low, high = interval[wide], low[wide], high[wide]
    if power != 1:
        low, high, span = low ** (1 / power), high ** (1 / power), span ** (1 / power)
    min_count, proportional_count = _TIME_NODES[level]
    counts = np.minimum(
        min_count + np.ceil(proportional_count * (high - low) / span), _MAX_TIME_NODES
    ).astype(np.int64)
    table = np.zeros((2, counts.max(initial=0) + 1, counts.max(initial=0)))
    for count in np.flatnonzero(np.bincount(counts)):
        table[:, count, :count] = _build_legendre_rule(int(count))
    piece, offset = expand_counts(counts)
    cell = counts[piece] * table.shape[2] + offset
    width = (high - low)[piece]
    time = low[piece] + width * table[0].ravel()[cell]
    weight = width * table[1].ravel()[cell]
    if power != 1:
        time, weight = time**power, weight * power * time ** (power - 1)
    starts = np.append(0, np.cumsum(np.bincount(interval, counts, len(start)))).astype(np.int64)
    return Nodes(starts, interval[piece], time, weight)


def repeat_cuts(intervals: int, times: FloatArray | list[float]) -> tuple[IndexArray, FloatArray]:
    """The same cuts for every interval."""
    return np.repeat(np.arange(intervals), len(times)), np.tile(
        np.asarray(times, dtype=np.float64), intervals
    )
