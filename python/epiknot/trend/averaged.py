"""Intervals for the selected model's terms, from the posterior that averages over joinpoint models."""

from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np

from epiknot.frames import BoolArray, FloatArray, IndexArray
from epiknot.trend.posterior import Posterior, Quantity, summarise_posterior
from epiknot.trend.state import Intervals, TrendState

# Misfit is judged at one level, so that an estimate does not depend on the level of its interval.
_MISFIT_LEVEL = 0.95


@dataclass(frozen=True)
class AveragedIntervals:
    """The averaged intervals of ``state`` at ``level``. Each contains its estimate."""

    state: TrendState
    level: float
    executor: Executor | None

    def compute_segment_slopes(self) -> Intervals:
        """Return the intervals of the average slope over each segment's range of x."""
        state = self.state
        series, segment = np.nonzero(state.has_segment)
        ranges = [state.edges[series, segment], state.edges[series, segment + 1]]
        return _include_estimates(
            self._summarise(series, Quantity.SLOPE, ranges), state.slopes[series, segment]
        )

    def compute_average_slopes(
        self, ranges: FloatArray, estimates: FloatArray
    ) -> tuple[FloatArray, BoolArray, Intervals]:
        """Return each series' average slope, whether it is the posterior median, and its interval.

        The median replaces the selected model's estimate if that is outside the 95% interval.
        """
        series = np.arange(len(self.state))
        posterior = reference = self._summarise(series, Quantity.SLOPE, list(ranges.T))
        if self.level != _MISFIT_LEVEL:
            reference = summarise_posterior(
                self.state, series, Quantity.SLOPE, list(ranges.T), _MISFIT_LEVEL, self.executor
            )
        is_averaged = ((estimates < reference.lower) | (estimates > reference.upper)) & (
            self.state.dispersion > 0
        )
        estimates = np.where(is_averaged, posterior.median, estimates)
        return estimates, is_averaged, _include_estimates(posterior, estimates)

    def compute_jumps(self) -> Intervals:
        """Return the interval of each series' jump."""
        posterior = self._summarise(np.arange(len(self.state)), Quantity.JUMP, [])
        return _include_estimates(posterior, self.state.covariate_coefficients[:, 0])

    def compute_knots(self) -> tuple[Intervals, FloatArray]:
        """Return each knot's interval, and the probability that the slope changes in the fitted direction."""
        state = self.state
        series, segment = np.nonzero(state.has_knot)
        start, knot, end = (state.edges[series, segment + offset] for offset in range(3))
        sign = np.sign(state.slopes[series, segment + 1] - state.slopes[series, segment])
        kinds = np.repeat([Quantity.KNOT, Quantity.CHANGE], len(series))
        arguments = [np.tile(start, 2), np.concatenate([end, knot]), np.concatenate([sign, end])]
        location, change = (
            Posterior(*half)
            for half in np.split(np.array(self._summarise(np.tile(series, 2), kinds, arguments)), 2, 1)
        )
        support = 1 - np.where(sign > 0, change.lower_tail, change.upper_tail)
        return self._bound_knots(location, start, knot, end), support

    def compute_terms(self, series: IndexArray, terms: IndexArray, estimates: FloatArray) -> Intervals:
        """Return the intervals of the columns ``terms`` of ``fitting.get_term_mask``."""
        state = self.state
        knot_count = state.max_segments - 1
        term_counts = [1, knot_count + 1, knot_count, knot_count, 1]
        kinds = np.repeat(
            [Quantity.INTERCEPT, Quantity.SLOPE, Quantity.CHANGE, Quantity.KNOT, Quantity.JUMP], term_counts
        )[terms]
        segment = np.concatenate(list(map(np.arange, term_counts)))[terms]
        start, middle, end = (
            state.edges[series, np.minimum(segment + offset, knot_count + 1)] for offset in range(3)
        )
        is_knot = kinds == Quantity.KNOT
        sign = np.sign(
            state.slopes[series, np.minimum(segment + 1, knot_count)] - state.slopes[series, segment]
        )
        arguments = [start, np.where(is_knot, end, middle), np.where(is_knot, sign, end)]
        posterior = self._summarise(series, kinds, arguments)
        knots = self._bound_knots(posterior, start, middle, end)
        return Intervals(*np.where(is_knot, knots, _include_estimates(posterior, estimates)))

    def _bound_knots(
        self, location: Posterior, start: FloatArray, knot: FloatArray, end: FloatArray
    ) -> Intervals:
        """A knot that no draw has may be anywhere from ``start`` to ``end``."""
        p_value = np.full(len(knot), np.nan)
        if self.state.settings.fixed_knots:
            return Intervals(knot, knot, p_value)
        is_absent = np.isnan(location.median)
        lower = np.where(is_absent, start, np.minimum(location.lower, knot))
        return Intervals(lower, np.where(is_absent, end, np.maximum(location.upper, knot)), p_value)

    def _summarise(
        self, series: IndexArray, kinds: Quantity | IndexArray, arguments: list[FloatArray]
    ) -> Posterior:
        return summarise_posterior(self.state, series, kinds, arguments, self.level, self.executor)


def _include_estimates(posterior: Posterior, estimates: FloatArray) -> Intervals:
    """Extend each interval to its estimate. The p-value is the smallest alpha whose extended interval excludes 0."""
    tail = np.where(estimates > 0, posterior.lower_tail, posterior.upper_tail)
    return Intervals(
        np.minimum(posterior.lower, estimates),
        np.maximum(posterior.upper, estimates),
        np.minimum(2 * tail, 1),
    )
