"""Joinpoint regression by exhaustive search and dense generalised least squares."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations, pairwise

import numpy as np
from scipy import stats

from epiknot.frames import FloatArray

Knots = tuple[float, ...]


@dataclass(frozen=True)
class Series:
    """A series in order of x, on the model's scale, with the settings of its search."""

    x: FloatArray
    z: FloatArray
    weights: FloatArray
    rho: float = 0.0
    jump: float | None = None
    min_from_end: int = 2
    min_between: int = 2
    grid_points: int = 0

    @property
    def precision(self) -> FloatArray:
        lags = np.abs(np.subtract.outer(np.arange(len(self.x)), np.arange(len(self.x))))
        return np.linalg.inv(self.rho**lags / np.sqrt(np.outer(self.weights, self.weights))).astype(float)

    @property
    def grid(self) -> FloatArray:
        steps = np.arange((len(self.x) - 1) * (self.grid_points + 1) + 1) / (self.grid_points + 1)
        return np.interp(steps, np.arange(len(self.x)), self.x)

    def placements(self, count: int) -> Iterator[Knots]:
        """Every set of joinpoints that the spacing rules allow."""
        x, min_from_end = self.x, self.min_from_end
        inner = [
            location
            for location in self.grid
            if min(np.sum(x < location), np.sum(x > location)) >= min_from_end
        ]
        for knots in combinations(inner, count):
            if all(np.sum((x > left) & (x < right)) >= self.min_between for left, right in pairwise(knots)):
                yield knots

    def design(self, knots: Knots) -> FloatArray:
        """The constant, x, a hinge per joinpoint, and any jump."""
        columns = [
            np.ones(len(self.x)),
            self.x - self.x[0],
            *(np.maximum(self.x - knot, 0) for knot in knots),
        ]
        return np.column_stack(columns if self.jump is None else [*columns, self.x > self.jump])

    def fit(self, knots: Knots) -> tuple[FloatArray, float]:
        """The coefficients of the design, and the SSE."""
        return _least_squares(self.design(knots), self.z, self.precision)

    def sse_by_placement(self, count: int) -> dict[Knots, float]:
        precision = self.precision
        return {
            knots: _least_squares(self.design(knots), self.z, precision)[1]
            for knots in self.placements(count)
        }

    def slope_errors(self, knots: Knots) -> FloatArray:
        """From lines that need not join, fitted without the observations on joinpoints."""
        segment, keep_mask = np.searchsorted(knots, self.x), ~np.isin(self.x, knots)
        inside = segment[:, None] == np.arange(len(knots) + 1)
        columns = [inside * (self.x - self.x[0])[:, None], inside]
        design = np.column_stack(columns if self.jump is None else [*columns, self.x > self.jump])[keep_mask]
        precision = self.precision[np.ix_(keep_mask, keep_mask)]
        variance = _least_squares(design, self.z[keep_mask], precision)[1] / (len(design) - design.shape[1])
        return np.sqrt(variance * np.diag(np.linalg.inv(design.T @ precision @ design))[: len(knots) + 1])

    def criterion_weight(self, knots: Knots) -> float:
        """The weighted BIC's weight for independent errors: the largest partial R-squared of a joinpoint."""
        edges, partial_r_squared = [-np.inf, *knots, np.inf], [0.0]
        for left, knot, right in zip(edges, edges[1:], edges[2:], strict=False):
            near = (self.x > left) & (self.x <= right)
            part = Series(self.x[near], self.z[near], self.weights[near])
            partial_r_squared.append(1 - part.fit((knot,))[1] / part.fit(())[1])
        return max(partial_r_squared)

    def knot_limits(self, count: int, level: float = 0.95) -> FloatArray:
        """Each joinpoint's extent over the placements that an F test keeps, one grid point wider."""
        sse, df, grid = self.sse_by_placement(count), len(self.x) - 2 * count - 2, self.grid
        limit = min(sse.values()) * (1 + count * stats.f.ppf(level, count, df) / df)
        every, keep_mask = np.array(list(sse)), np.array([knots for knots in sse if sse[knots] <= limit])
        lower, upper = (
            grid[np.searchsorted(grid, keep_mask.min(0)) - 1],
            grid[np.searchsorted(grid, keep_mask.max(0)) + 1],
        )
        return np.column_stack([np.maximum(lower, every.min(0)), np.minimum(upper, every.max(0))])

    def permutation_p_value(
        self, fewer: int, more: int, permutations: int, rng: np.random.Generator
    ) -> float:
        whitener = np.linalg.inv(np.linalg.cholesky(np.linalg.inv(self.precision)))
        bases = {
            count: [np.linalg.qr(whitener @ self.design(knots))[0] for knots in self.placements(count)]
            for count in (fewer, more)
        }

        def compute_sse_ratio(z: FloatArray) -> FloatArray:
            min_sse = [
                np.min([((z - z @ q @ q.T) ** 2).sum(axis=-1) for q in bases[k]], axis=0)
                for k in (fewer, more)
            ]
            return min_sse[0] / min_sse[1]

        z = whitener @ self.z
        fitted = min((z @ q @ q.T for q in bases[fewer]), key=lambda fitted: float(np.sum((z - fitted) ** 2)))
        shuffled = fitted + rng.permuted(np.tile(z - fitted, (permutations, 1)), axis=1)
        return float(1 + np.sum(compute_sse_ratio(shuffled) >= compute_sse_ratio(z))) / (1 + permutations)


def _least_squares(design: FloatArray, z: FloatArray, precision: FloatArray) -> tuple[FloatArray, float]:
    whitener = np.linalg.cholesky(precision).T
    coefficients = np.linalg.lstsq(whitener @ design, whitener @ z, rcond=None)[0]
    return coefficients, float(np.sum((whitener @ (z - design @ coefficients)) ** 2))
