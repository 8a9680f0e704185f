"""Whether two series follow the same trend."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd

from epiknot import seeds, validation
from epiknot.api.trend_fit import TrendFit
from epiknot.api.trend_tables import validate_last
from epiknot.errors import OptionError
from epiknot.plots.trend import plot_trends
from epiknot.summary import Result, Summary, describe_omitted_rows
from epiknot.trend import comparison
from epiknot.trend.settings import MAX_KNOTS

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False, eq=False)
class TrendComparison(Result):
    """The result of :func:`compare_trends`."""

    first: TrendFit
    """The first series' fit."""
    second: TrendFit
    """The second series' fit."""
    tests: pd.DataFrame
    """The tests of coincidence and parallelism. The statistic is the common model's SSE over the separate ones'."""
    omitted: dict[str, int]
    """The rows that the tests left out, by reason."""

    def aapc_difference(
        self,
        start: Any = None,
        end: Any = None,
        *,
        last: int | None = None,
        ci: str | None = None,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """The first series' AAPC less the second's, in percentage points, over a range that both cover.

        The series are taken as independent, and their own intervals of kind ``ci`` are combined (Zou and
        Donner 2008). Off the log scale the average slopes are compared.
        """
        settings = self.first.state.settings
        common_range = comparison.find_common_range(
            self.first.state, self.second.state, start, end, validate_last(last, start, end)
        )
        start, end = settings.axis.restore_dtype(common_range)
        first, second = (fit.aapc(start, end, ci=ci, level=level) for fit in (self.first, self.second))
        return comparison.subtract_averages(
            first, second, "aapc" if settings.link == "log" else "slope", level
        )

    def tidy(self, level: float = 0.95, *, ci: str | None = None) -> pd.DataFrame:
        """A row for each of ``tests``, whose statistic is the ``estimate``, and one for :meth:`aapc_difference`."""
        name = "aapc" if self.first.state.settings.link == "log" else "slope"
        return comparison.build_comparison_table(self.tests, self.aapc_difference(ci=ci, level=level), name)

    def plot(self, labels: tuple[str, str] = ("first", "second"), *, ax: Axes | None = None) -> Figure:
        """Both fits in one panel."""
        pair = [(str(labels[0]), self.first.state), (str(labels[1]), self.second.state)]
        return plot_trends([pair], [""], ax=ax, band=False, log_axis=False)

    def summary(self, level: float = 0.95) -> Summary:
        """The tests, and the difference in average change."""
        tables = {
            "Permutation tests": self.tests,
            "Difference in average change": self.aapc_difference(level=level),
        }
        tables = {name: table for name, table in tables.items() if len(table)}
        return Summary("Two trends compared", {}, tables, describe_omitted_rows(self.omitted))


def compare_trends(
    first: TrendFit,
    second: TrendFit,
    *,
    n_knots: int | None = None,
    permutations: int = 4499,
    rng: seeds.Rng = None,
) -> TrendComparison:
    """Test whether two series coincide or run parallel, and compare their average changes.

    Parameters
    ----------
    first, second
        Fits of two independent series. The permutation tests need joinpoint fits with the same
        settings and uncorrelated errors, and use the values of x that both series have.
    n_knots
        The number of joinpoints in every model of the tests; by default the fits' own if that was
        fixed, and otherwise one more than weighted BIC finds in the two series' mean.
    permutations, rng
        The size and seed of each test. 0 leaves the tests out, and then any two trend fits will do.

    Returns
    -------
    TrendComparison
    """
    if not (isinstance(first, TrendFit) and isinstance(second, TrendFit)):
        raise OptionError(
            "compare_trends takes two fits of one series each, such as fits['female'] and fits['male']."
        )
    first_settings, second_settings = first.state.settings, second.state.settings
    if (first_settings.link, first_settings.axis.dated) != (second_settings.link, second_settings.axis.dated):
        raise OptionError("The two fits must share a scale (log or not) and a kind of x (dates or numbers).")
    permutations = validation.validate_int("permutations", permutations, 0, 10**7)
    if permutations == 0:
        return TrendComparison(first, second, pd.DataFrame(columns=comparison.TEST_COLUMNS), {})
    if n_knots is not None:
        n_knots = validation.validate_int("n_knots", n_knots, 0, MAX_KNOTS)
    seed = seeds.resolve_fit_seed(rng)
    tests, omitted = comparison.run_permutation_tests(first.state, second.state, n_knots, permutations, seed)
    return TrendComparison(first, second, tests, omitted)
