"""Segmented regression and OKLS for a normal response, by dense algebra and many starts."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

from epiknot.frames import BoolArray, FloatArray


@dataclass(frozen=True)
class Series:
    """A series, its weights, and a matrix of covariates that may have no columns."""

    x: FloatArray
    y: FloatArray
    weights: FloatArray
    covariates: FloatArray
    min_points: int = 2

    @classmethod
    def plain(cls, x: FloatArray, y: FloatArray, min_points: int = 2) -> Series:
        return cls(x, y, np.ones(len(x)), np.empty((len(x), 0)), min_points)

    def design(self, knots: FloatArray) -> FloatArray:
        """The weighted columns for each row of knots: a hinge per knot, the constant, x, the covariates."""
        hinges = np.maximum(self.x[:, None] - knots[..., None, :], 0)
        line = np.column_stack([np.ones(len(self.x)), self.x - self.x.mean(), self.covariates])
        line = np.broadcast_to(line, (*knots.shape[:-1], *line.shape))
        return np.concatenate([hinges, line], axis=-1) * np.sqrt(self.weights)[:, None]

    def sse(self, knots: FloatArray) -> FloatArray:
        design, y = self.design(knots), self.y * np.sqrt(self.weights)
        coefficients = np.linalg.solve(design.swapaxes(-1, -2) @ design, (y @ design)[..., None])
        return ((y - (design @ coefficients)[..., 0]) ** 2).sum(axis=-1)

    def allows(self, knots: FloatArray) -> BoolArray:
        """Whether each segment can be given ``min_points`` values of x; one on a knot may go either way."""
        distinct_x = np.unique(self.x)
        taken, allowed = np.zeros(len(knots), dtype=np.int64), np.ones(len(knots), dtype=bool)
        for knot in knots.T:
            taken = np.maximum(taken + self.min_points, np.searchsorted(distinct_x, knot, side="left"))
            allowed &= taken <= np.searchsorted(distinct_x, knot, side="right")
        return allowed & (len(distinct_x) - taken >= self.min_points)

    def multi_start(
        self, count: int, rng: np.random.Generator, starts: int = 300
    ) -> tuple[FloatArray, float]:
        """The best knots and SSE from random starts, each improved one knot at a time."""
        if count == 0:
            return np.empty(0), float(self.sse(np.empty(0)))
        distinct_x = np.unique(self.x)
        slack = len(distinct_x) - (count + 1) * self.min_points
        cuts = np.sort(rng.integers(0, slack + 1, (starts, count))) + self.min_points * np.arange(
            1, count + 1
        )
        knots = distinct_x[cuts - 1] + rng.random(cuts.shape) * (distinct_x[cuts] - distinct_x[cuts - 1])
        sse, step = self.sse(knots), np.full(starts, np.ptp(distinct_x) / 8)
        while (active := np.flatnonzero(step > 1e-7 * np.ptp(distinct_x))).size:
            before = sse[active]
            for index in range(count):
                for move in ("left", "right", "nearest site", "any site"):
                    trial = knots[active]
                    trial[:, index] = _move_knots(trial[:, index], move, step[active], distinct_x, rng)
                    trial.sort()
                    rows, trial = active[self.allows(trial)], trial[self.allows(trial)]
                    better = (new := self.sse(trial)) < sse[rows] * (1 - 1e-13)
                    knots[rows[better]], sse[rows[better]] = trial[better], new[better]
            step[active] *= np.where(sse[active] < before, 0.95, 0.4)
            # Only the most promising starts are worth polishing.
            step[(step < 1e-3 * np.ptp(distinct_x)) & (sse > 1.002 * sse.min())] = 0
        return knots[sse.argmin()], float(sse.min())

    def change_ratios(self, knots: FloatArray) -> tuple[FloatArray, int]:
        """The t ratio of each change of slope with the knots taken as known, and its degrees of freedom."""
        design, y = self.design(knots), self.y * np.sqrt(self.weights)
        df, inverse = design.shape[0] - design.shape[1], np.linalg.inv(design.T @ design)
        return (inverse @ design.T @ y / np.sqrt(np.diag(inverse) * self.sse(knots) / df))[: len(knots)], df

    def okls_path(
        self, max_knots: int, alpha: float, rng: np.random.Generator
    ) -> list[tuple[FloatArray, float]]:
        """The knots and the weakest one's p-value at each step of the published procedure."""
        path = []
        for count in range(max_knots, 0, -1):
            knots = self.multi_start(count, rng)[0]
            ratios, df = self.change_ratios(knots)
            path.append((knots, 2 * float(stats.t.sf(np.abs(ratios).min(), df))))
            if path[-1][1] <= alpha / count:
                break
        return path

    def score_statistic(self) -> float:
        """The score for a hinge averaged over ten even places, given a straight line."""
        root, line = np.sqrt(self.weights), self.design(np.empty(0))
        hinge = (
            np.maximum(self.x[:, None] - np.linspace(self.x.min(), self.x.max(), 10), 0).mean(axis=1) * root
        )
        hinge, residuals = (
            v - line @ np.linalg.lstsq(line, v, rcond=None)[0] for v in (hinge, self.y * root)
        )
        variance = residuals @ residuals / (line.shape[0] - line.shape[1])
        return float(hinge @ residuals / np.sqrt(variance * hinge @ hinge))


def _move_knots(
    knots: FloatArray, move: str, step: FloatArray, distinct_x: FloatArray, rng: np.random.Generator
) -> FloatArray:
    if move == "nearest site":
        return distinct_x[np.abs(distinct_x - knots[:, None]).argmin(axis=1)]
    if move == "any site":
        return rng.choice(distinct_x, len(knots))
    return knots + step if move == "right" else knots - step
