"""The tables of one trend or of many, stacked. Both results offer them through this base."""

from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from epiknot import validation
from epiknot.errors import OptionError
from epiknot.frames import FloatArray
from epiknot.summary import Result
from epiknot.trend import tables
from epiknot.trend.averaged import AveragedIntervals
from epiknot.trend.fitting import resample_intervals
from epiknot.trend.forecast import MAX_FORECAST_STEPS, build_forecast_table
from epiknot.trend.methods import get_method
from epiknot.trend.prediction import compute_residuals
from epiknot.trend.settings import has_jump
from epiknot.trend.state import Intervals, TrendState


@dataclass(frozen=True, repr=False, eq=False)
class TrendTables(Result):
    """The tables that one trend and a batch share."""

    state: TrendState

    def segments(
        self, level: float = 0.95, *, ci: str | None = None, executor: Executor | None = None
    ) -> pd.DataFrame:
        """Each segment's slope and annual percent change (APC).

        ``lower`` and ``upper`` bound the APC. Off the log scale there is none, and they bound the slope.
        """
        return tables.build_segment_table(self.state, level, self._create_resampler(ci, level, executor))

    def aapc(
        self,
        start: Any = None,
        end: Any = None,
        *,
        last: int | None = None,
        ci: str | None = None,
        level: float = 0.95,
        executor: Executor | None = None,
    ) -> pd.DataFrame:
        """The average annual percent change: overall, from ``start`` to ``end``, or over the ``last`` values of x.

        ``lower`` and ``upper`` bound the AAPC. Off the log scale there is none, and they bound the average ``slope``.
        With averaged intervals, ``is_averaged`` marks a range that the selected model misfits, whose estimate is
        the posterior median.
        """
        ranges = tables.resolve_ranges(self.state, start, end, validate_last(last, start, end))
        return tables.build_aapc_table(self.state, ranges, level, self._create_resampler(ci, level, executor))

    def knot_intervals(
        self, level: float = 0.95, *, ci: str | None = None, executor: Executor | None = None
    ) -> pd.DataFrame:
        """Each knot with its interval. Averaged ones add ``support``, the probability of its direction of change."""
        return tables.build_knot_table(self.state, level, self._create_resampler(ci, level, executor))

    def comparability_ratio(
        self, level: float = 0.95, *, ci: str | None = None, executor: Executor | None = None
    ) -> pd.DataFrame:
        """The jump of a jump model and, on the log scale, its ratio, which ``lower`` and ``upper`` then bound."""
        if not has_jump(self.state.settings):
            raise OptionError("This model has no jump. Fit it with joinpoint(..., jump=...).")
        return tables.build_jump_table(self.state, level, self._create_resampler(ci, level, executor))

    def tidy(
        self, level: float = 0.95, *, ci: str | None = None, executor: Executor | None = None
    ) -> pd.DataFrame:
        """The intercept, slopes, changes of slope, knots and other coefficients, on the model's scale."""
        return tables.build_coefficient_table(self.state, level, self._create_resampler(ci, level, executor))

    def forecast(self, steps: int = 5, *, level: float = 0.95) -> pd.DataFrame:
        """The next ``steps`` observations, at the median spacing of x, with prediction intervals.

        The intervals allow for the uncertain trend, for future joinpoints and for the new observation's own error.
        """
        steps = validation.validate_int("steps", steps, 1, MAX_FORECAST_STEPS)
        return build_forecast_table(self.state, steps, validation.validate_probability("level", level))

    @property
    def selection(self) -> pd.DataFrame:
        """The models compared: for each number of knots its best placement, deviance and criteria."""
        return tables.build_selection_table(self.state)

    @property
    def tests(self) -> pd.DataFrame:
        """The tests that chose the number of knots, in the order that they were made."""
        return tables.build_test_table(self.state)

    def davies_test(self, null_knots: int = 0) -> pd.DataFrame:
        """Davies' test of ``null_knots`` against one more; ``at`` is the best of its ten trial locations."""
        return tables.build_knot_test_table(
            self.state, "davies", validation.validate_int("null_knots", null_knots)
        )

    def score_test(self, null_knots: int = 0) -> pd.DataFrame:
        """Muggeo's score test of ``null_knots`` against one more."""
        null_knots = validation.validate_int("null_knots", null_knots)
        return tables.build_knot_test_table(self.state, "score", null_knots).drop(columns="at")

    def residuals(self, kind: str = "pearson") -> pd.Series:
        """The residuals of the fitted rows, with the index of :meth:`predict`.

        ``"pearson"`` divides each residual by its standard deviation at a dispersion of 1; a model of the log takes
        it on the log scale. ``"response"`` is ``observed`` minus ``estimate``. Neither removes a random intercept or
        the autocorrelation.
        """
        return compute_residuals(
            self.state, validation.validate_choice("kind", kind, ("pearson", "response"))
        )

    @property
    def converged(self) -> bool:
        """Whether every series converged. Otherwise a fit raises ``ConvergenceError``, and a batch has ``failures``."""
        return self.state.unconverged_count == 0

    @cached_property
    def _interval_cache(self) -> dict[tuple[float, bytes], Intervals]:
        return {}

    def _create_resampler(
        self, ci: str | None, level: float, executor: Executor | None
    ) -> tables.Resampler | None:
        """Validate ``ci`` and ``level``. Return a memoised resampler, or ``None`` for parametric intervals."""
        ci = get_method(self.state.settings).resolve_ci(ci)
        level = validation.validate_probability("level", level)
        if ci == "averaged":
            return AveragedIntervals(self.state, level, executor)

        def get_intervals(ranges: FloatArray) -> Intervals:
            if (key := (level, ranges.tobytes())) not in self._interval_cache:
                self._interval_cache[key] = resample_intervals(self.state, ranges, level, executor)
            return self._interval_cache[key]

        return get_intervals if ci == "empirical" else None


def validate_last(last: int | None, start: Any, end: Any) -> int | None:
    """Return ``last``, which must be at least 2 and excludes ``start`` and ``end``."""
    if last is None:
        return None
    if start is not None or end is not None:
        raise OptionError("Give either last=, or start= and end=.")
    return validation.validate_int("last", last, 2)
