"""The sensitivity of a pooled analysis to the assumed dependence between selection and the outcome."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd

from epiknot.additive.selection.state import SelectionState
from epiknot.additive.source import SourceData
from epiknot.api.imputed import build_imputed
from epiknot.api.pooled import Pooled
from epiknot.errors import ConvergenceError, ConvergenceWarning, OptionError, warn
from epiknot.imputation.selection_draws import ImputationRequest, build_column
from epiknot.imputation.tau_scenarios import TauFit, TauScenario, build_tau_grid, draw_scenario
from epiknot.parallel import map_chunks, map_tasks
from epiknot.pooling.rules import check_pooling
from epiknot.summary import Result, Summary
from epiknot.validation import as_list

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False)
class _PooledScenario:
    fit: TauFit
    pooled: Pooled


def run_tau_sensitivity(
    state: SelectionState,
    source: SourceData,
    request: ImputationRequest,
    analysis: Callable[[Any], Any],
    taus: Any,
    get_dependence: Callable[[], pd.DataFrame],
    executor: Executor | None,
) -> TauSensitivity:
    """Implement :meth:`SelectionFit.sensitivity`. ``get_dependence`` is the fit's ``dependence`` method."""
    if not callable(analysis):
        raise OptionError(f"analysis={analysis!r} must be a function that takes a completed frame.")
    check_pooling(request.m, None, None)
    grid = build_tau_grid(state.candidate.copula, taus)
    # The analysis may read any column, but workers receive only those that the model uses.
    is_deferred = executor is not None and source.has_unused_columns
    results = map_chunks(
        _run_chunk, (state, request, None if is_deferred else (source, analysis)), grid, executor
    )
    scenarios = []
    failures = {}
    for tau, result in zip(grid, results, strict=True):
        if isinstance(result, ConvergenceError):
            failures[tau] = str(result)
        elif isinstance(result, TauScenario):
            scenarios.append(_analyse_scenario(state, request, result, source, analysis))
        else:
            scenarios.append(result)
    if not scenarios:
        raise ConvergenceError(failures[grid[0]])
    for tau, reason in failures.items():
        warn(f"tau = {tau:g} is left out. {reason}", ConvergenceWarning)
    label = "Held tau"
    if "theta" in state.links:
        label = "Fitted tau, mean over rows" if state.dependence.varies else "Fitted tau"
    return TauSensitivity(tuple(scenarios), failures, get_dependence().iloc[1].rename(label), request.seed)


def _run_chunk(
    shared: tuple[SelectionState, ImputationRequest, tuple[SourceData, Callable[[Any], Any]] | None],
    taus: Sequence[float],
) -> list[_PooledScenario | TauScenario | ConvergenceError]:
    state, request, analysis_inputs = shared
    data = state.restore_data()

    def run_scenario(tau: float) -> _PooledScenario | TauScenario | ConvergenceError:
        result = draw_scenario(state, data, request, tau)
        if analysis_inputs is None or isinstance(result, ConvergenceError):
            return result
        return _analyse_scenario(state, request, result, *analysis_inputs)

    return map_tasks(run_scenario, taus, "Sensitivity to tau")


def _analyse_scenario(
    state: SelectionState,
    request: ImputationRequest,
    scenario: TauScenario,
    source: SourceData,
    analysis: Callable[[Any], Any],
) -> _PooledScenario:
    imputed = build_imputed(source.data, build_column(state, request, scenario.values))
    return _PooledScenario(scenario.fit, imputed.analyse(analysis))


@dataclass(frozen=True, repr=False, eq=False)
class TauSensitivity(Result):
    """A pooled analysis at each value of tau, as :meth:`SelectionFit.sensitivity` returns it.

    Attributes
    ----------
    pooled, failures
        Each tau's pooled result, or else the reason that its fit failed.
    seed
        The seed of the imputations, which every tau shares.
    """

    _scenarios: tuple[_PooledScenario, ...]
    _failures: dict[float, str]
    _fitted_tau: pd.Series
    seed: int

    @property
    def pooled(self) -> dict[float, Pooled]:
        """The pooled result at each tau."""
        return {scenario.fit.tau: scenario.pooled for scenario in self._scenarios}

    @property
    def failures(self) -> dict[float, str]:
        """The error message for each tau at which the fit failed."""
        return dict(self._failures)

    def profile(self) -> pd.DataFrame:
        """How well the selection model fits at each tau."""
        table = pd.DataFrame([scenario.fit for scenario in self._scenarios])
        return table.assign(delta_aic=table["aic"] - table["aic"].min())

    def tidy(self, level: float = 0.95) -> pd.DataFrame:
        """The pooled tables, stacked, with a first column ``tau`` and intervals at ``level``."""
        tables = {tau: pooled.tidy(level) for tau, pooled in self.pooled.items()}
        stacked = pd.concat(tables, names=["tau"])
        alias = "tau"
        while alias in stacked.columns:  # The analysis may have a variable named tau.
            alias += "_"
        return stacked.rename(columns={"tau": alias}).reset_index(level=0).reset_index(drop=True)

    def summary(self, level: float = 0.95) -> Summary:
        """The fit and the pooled estimates at each tau, with intervals at ``level``."""
        fields = {"Data sets at each tau": next(iter(self.pooled.values())).m, "Seed": self.seed}
        fields |= {str(self._fitted_tau.name): self._fitted_tau["estimate"]}
        notes = [f"tau = {tau:g} is left out. {reason}" for tau, reason in self.failures.items()]
        tables = {"Selection model": self.profile(), "Pooled estimates": self.tidy(level)}
        return Summary("Sensitivity to the dependence", fields, tables, notes)

    def plot(
        self,
        terms: str | Sequence[str] | None = None,
        *,
        part: str | None = None,
        level: float = 0.95,
        ax: Axes | None = None,
    ) -> Figure:
        """Pooled estimates and their intervals against tau, with the fitted tau marked.

        ``terms`` and ``part`` pick the estimates, by default all; a single one may be drawn on ``ax``.
        ``level`` is the bands' confidence level.
        """
        from epiknot.plots.imputation import plot_tau_sensitivity

        table = _select_rows(_select_rows(self.tidy(level), "term", terms), "part", part)
        return plot_tau_sensitivity(table, self._fitted_tau, ax)


def _select_rows(table: pd.DataFrame, column: str, requested: Any) -> pd.DataFrame:
    """Return the rows whose ``column`` is one of the ``requested`` labels; for None, all rows."""
    if requested is None:
        return table
    labels = as_list(column, requested)
    valid_labels = table.get(column, [])
    if not all(isinstance(label, str) for label in labels) or not set(labels) <= set(valid_labels):
        names = ", ".join(map(repr, dict.fromkeys(valid_labels)))
        raise OptionError(f"The analysis has no {column} {requested!r}. Use one of: {names}.")
    return table[table[column].isin(labels)]
