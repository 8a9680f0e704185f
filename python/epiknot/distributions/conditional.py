"""A family at given linear predictors: its tails, mean, quantiles and draws."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from epiknot._core.additive import evaluate_log_density, evaluate_log_tails
from epiknot.distributions.families import Family, apply_inverse_link
from epiknot.distributions.truncated import truncated_quantile
from epiknot.frames import FloatArray

_MAX_COUNT = 2.0**52


@dataclass(frozen=True)
class Distribution:
    """One distribution for each row."""

    family: Family
    eta: Sequence[FloatArray]
    trials: FloatArray | None = None

    def parameters(self) -> dict[str, FloatArray]:
        """mu, sigma and nu on their natural scales."""
        pairs = zip(self.family.parameters, self.family.links, self.eta, strict=True)
        return {name: apply_inverse_link(link, eta) for name, link, eta in pairs}

    def take(self, rows: ArrayLike) -> Distribution:
        indices = np.asarray(rows)
        trials = None if self.trials is None else self.trials[indices]
        return Distribution(self.family, [eta[indices] for eta in self.eta], trials)

    def _broadcast_to_rows(self, values: ArrayLike) -> FloatArray:
        return np.ascontiguousarray(np.broadcast_to(values, self.eta[0].shape), dtype=np.float64)

    def log_density(self, y: ArrayLike) -> FloatArray:
        return evaluate_log_density(
            self.family.kernel, self._broadcast_to_rows(y), self.eta, self.trials
        ).value

    def log_tails(self, y: ArrayLike) -> tuple[FloatArray, FloatArray]:
        """ln P(Y <= y) and ln P(Y > y), for any y."""
        points, (low, high) = self._broadcast_to_rows(y), self.family.support
        below, above = (points < 0 if self.family.discrete else points <= low), points >= high
        inner = np.where(below | above, np.nan, points)
        tails = evaluate_log_tails(self.family.kernel, inner, self.eta, self.trials)
        lower, upper = tails.lower.value, tails.upper.value
        lower[below] = upper[above] = -np.inf
        upper[below] = lower[above] = 0.0
        return lower, upper

    def mean(self) -> FloatArray:
        """The mean: infinite or NaN where the tail is too heavy for one."""
        mu, *shapes = self.parameters().values()
        if self.family.mean is None:
            return mu if self.trials is None else mu * self.trials
        with np.errstate(all="ignore"):
            return self.family.mean(mu, *shapes)

    def quantile(self, p: ArrayLike, lower: ArrayLike = -np.inf, upper: ArrayLike = np.inf) -> FloatArray:
        """The quantile given that the value lies in (lower, upper]."""
        if self.family.discrete:
            return self._search_count_quantile(
                self._broadcast_to_rows(p), self._broadcast_to_rows(lower), self._broadcast_to_rows(upper)
            )
        return truncated_quantile(self.family.name, p, lower=lower, upper=upper, **self.parameters())

    def _search_count_quantile(self, p: FloatArray, lower: FloatArray, upper: FloatArray) -> FloatArray:
        """Return the smallest count whose truncated CDF is at least ``p``, by exponential search from the mean."""
        target_below, target_above = interpolate_log_tails(self.log_tails(lower), self.log_tails(upper), p)
        if self.family.name == "binomial":
            upper = np.minimum(upper, 1.0 if self.trials is None else self.trials)
        low, high = np.maximum(lower, -1.0), np.minimum(upper, _MAX_COUNT)
        mean = np.minimum(self.mean(), _MAX_COUNT)
        probe, stride = np.floor(mean), np.ceil(np.sqrt(mean) / 2 + 1e-9)
        while len(rows := np.flatnonzero(high - low > 1)):
            counts = np.clip(probe[rows], low[rows] + 1, high[rows] - 1)
            below, above = self.take(rows).log_tails(counts)
            use_below = target_below[rows] < target_above[rows]
            reached = np.where(use_below, below >= target_below[rows], above <= target_above[rows])
            high[rows[reached]], low[rows[~reached]] = counts[reached], counts[~reached]
            step = np.minimum(stride[rows], np.ceil((high[rows] - low[rows]) / 2))
            probe[rows], stride[rows] = counts + np.where(reached, -step, step), 2 * step
        return high


def interpolate_log_tails(
    start: tuple[FloatArray, FloatArray], end: tuple[FloatArray, FloatArray], fraction: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Interpolate both log tails linearly in probability, from ``start`` (``fraction=0``) to ``end`` (1)."""
    with np.errstate(divide="ignore", invalid="ignore"):
        start_weight, end_weight = np.log1p(-fraction), np.log(fraction)
        below = np.logaddexp(start[0] + start_weight, end[0] + end_weight)
        above = np.logaddexp(start[1] + start_weight, end[1] + end_weight)
    return below, above


def compute_log_interval_probability(
    start: tuple[FloatArray, FloatArray], end: tuple[FloatArray, FloatArray]
) -> FloatArray:
    """Return the log probability between two points, from their log tails."""
    high = start[1] < end[0]
    larger, smaller = np.where(high, start[1], end[0]), np.where(high, end[1], start[0])
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(smaller < larger, larger + np.log(-np.expm1(smaller - larger)), -np.inf)


def compute_normal_scores(below: FloatArray, above: FloatArray) -> FloatArray:
    """Return the normal quantile with these log tails."""
    return np.where(below < above, 1, -1) * special.ndtri_exp(np.minimum(below, above))
