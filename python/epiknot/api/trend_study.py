"""The simulation study that compares joinpoint, segmented regression and OKLS."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from epiknot import seeds, validation
from epiknot.api.joinpoint import joinpoint
from epiknot.api.segmented import okls, segmented
from epiknot.errors import OptionError
from epiknot.plots.trend import plot_study
from epiknot.summary import Result, Summary
from epiknot.trend.study import FORECAST_HORIZON, Fitter, TrendScenario, aggregate_replicates, run_study

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PAPER_SCENARIOS = tuple(
    TrendScenario(n, k, r2) for n, k in [(15, 0), (10, 1), (25, 3), (50, 5)] for r2 in (0.3, 0.7)
)
METHODS: Mapping[str, Fitter] = {
    "joinpoint, permutation": partial(joinpoint, log=False, selection="permutation", permutations=999),
    "joinpoint, WBIC": partial(joinpoint, log=False),
    "segmented, BIC": partial(segmented, selection="bic"),
    "segmented, BIC3": partial(segmented, selection="bic3"),
    "OKLS": okls,
    "OKLS, Wald": partial(okls, test="wald"),
}


@dataclass(frozen=True, repr=False, eq=False)
class TrendStudy(Result):
    """The result of :func:`trend_study`."""

    replicates: pd.DataFrame
    """One row per scenario, method and replicate: the knots chosen, mean squared errors, and seconds."""

    def tidy(self) -> pd.DataFrame:
        """One row per scenario and method; each ``_se`` column is a Monte Carlo error."""
        return aggregate_replicates(self.replicates)

    def summary(self) -> Summary:
        """The table of :meth:`tidy`, with notes that define its columns."""
        notes = [
            "right and too_many are fractions of the replicates, by the number of knots chosen.",
            "knot_rmse and coefficient_rmse are at the true number of knots.",
            f"forecast_rmse is of the chosen line against the true one, over the next {FORECAST_HORIZON} values of x.",
            "seconds is the CPU time to choose and fit, per series.",
        ]
        metadata = {"replicates": self.replicates.replicate.nunique()}
        return Summary(
            "Trend methods compared on synthetic series", metadata, {"Results": self.tidy()}, notes
        )

    def plot(self) -> Figure:
        """Each measure by scenario and method, with 95% Monte Carlo intervals."""
        return plot_study(self.tidy())


def trend_study(
    scenarios: Sequence[TrendScenario] = PAPER_SCENARIOS,
    *,
    methods: Mapping[str, Fitter] | Sequence[str] = METHODS,
    replicates: int = 200,
    rng: seeds.Rng = None,
    executor: Executor | None = None,
) -> TrendStudy:
    """Compare the trend methods on synthetic series; by default, in the OKLS abstract's eight scenarios.

    Parameters
    ----------
    scenarios
        A list of :class:`TrendScenario`.
    methods
        Some of the default methods' names, or a mapping of names to fitting functions such as
        ``functools.partial(ek.okls, alpha=0.01)``. Every method sees the same series.
    replicates, rng
        The number of series per scenario, and their seed; fixed by default.
    executor
        Spreads blocks of replicates over other processes or machines.
    """
    scenarios = np.ravel(np.array(scenarios, dtype=object)).tolist()
    if not isinstance(methods, Mapping):
        names = np.ravel(np.array(methods, dtype=object))
        methods = {name: METHODS[validation.validate_choice("methods", name, METHODS)] for name in names}
    if not scenarios or not all(isinstance(scenario, TrendScenario) for scenario in scenarios):
        raise OptionError("scenarios must be a list such as [ek.TrendScenario(n=25, knots=2, r2=0.7)].")
    if not methods or not all(map(callable, methods.values())):
        raise OptionError(
            "methods must map names to functions, as in {'strict': partial(ek.okls, alpha=0.01)}."
        )
    replicates = validation.validate_int("replicates", replicates, 2, 10**7)
    return TrendStudy(run_study(scenarios, dict(methods), replicates, seeds.resolve_fit_seed(rng), executor))
