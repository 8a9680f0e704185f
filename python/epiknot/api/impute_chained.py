"""Multiple imputation of every incomplete column by chained equations."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd

from epiknot.api.imputed import Imputed
from epiknot.errors import OptionError
from epiknot.frames import get_label
from epiknot.imputation.chained import results
from epiknot.imputation.chained.model import build_plan
from epiknot.imputation.chained.request import list_scenarios, read_request
from epiknot.imputation.chained.results import ChainedImputation, ChainHistory
from epiknot.imputation.chained.sampling import run_plan
from epiknot.seeds import Rng, resolve_draw_seed
from epiknot.validation import check_imputations, validate_int

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_CHAIN_COUNT = 10_000
_MAX_ITERATION_COUNT = 10_000


@dataclass(frozen=True, init=False, repr=False, eq=False)
class ChainedImputed(Imputed):
    """The completed data sets of :func:`impute_chained`: an :class:`Imputed` with the record of its chains."""

    history: ChainHistory

    def __init__(self, result: ChainedImputation, seed: int) -> None:
        vars(self).update(
            state=result.state,
            seed=seed,
            model=None,
            history=result.history,
            _summary_fields=result.summary_fields,
            _notes=result.notes,
            _omitted=result.omitted,
        )

    @property
    def iterations(self) -> int:
        """The number of iterations of each chain."""
        return self.history.means.shape[1]

    @property
    def methods(self) -> dict[Any, str]:
        """The method of each imputed column."""
        return {label: self.history.methods[label] for label in self.columns}

    @property
    def predictors(self) -> dict[Any, list[str]]:
        """The design columns of each imputation model, including any in ``dropped``."""
        return {label: list(terms) for label, terms in self.history.predictors.items()}

    @property
    def dropped(self) -> dict[Any, list[str]]:
        """The design columns that were collinear or constant, by the column whose model dropped them."""
        return {label: list(terms) for label, terms in self.history.dropped.items()}

    @property
    def rhat(self) -> pd.Series:
        """Each column's R-hat, from its imputed mean in the second half of the chains. It needs 12 iterations."""
        return pd.Series(self.history.rhat, list(self.history.labels), name="rhat", copy=True)

    def trace(self) -> pd.DataFrame:
        """The imputed values' statistics after each iteration: ``column chain iteration mean sd``.

        Those of a category are of its level codes.
        """
        return results.tabulate_trace(self.history)

    def plot_trace(self, *names: Any) -> Figure:
        """Each chain's imputed mean against the iteration, for the columns ``names`` or else for all."""
        from epiknot.plots.imputation import plot_traces

        labels = [get_label(self.state.data.frame, name) for name in names] or list(self.history.labels)
        if not set(labels) <= set(self.history.labels):
            raise OptionError(
                f"plot_trace() was given {labels!r}. Choose among {list(self.history.labels)!r}."
            )
        trace = self.trace()
        return plot_traces(trace[trace["column"].isin(labels)])

    def _build_tables(self) -> dict[str, pd.DataFrame]:
        return {"Columns": results.tabulate_columns(self.state, self.history)}


def impute_chained(
    data: Any,
    *,
    m: int = 20,
    iterations: int | None = None,
    methods: str | Mapping[Any, str] | None = None,
    formulas: Mapping[Any, str] | None = None,
    derived: Mapping[Any, str] | None = None,
    survival: str | Sequence[str] | None = None,
    lower: Mapping[Any, Any] | None = None,
    upper: Mapping[Any, Any] | None = None,
    where: Mapping[Any, str | tuple[str, Any]] | None = None,
    deltas: Mapping[Any, float | Sequence[float]] | None = None,
    groups: Any = None,
    by: Any = None,
    exclude: Any = None,
    rng: Rng = None,
    executor: Executor | None = None,
) -> Any:
    """Fill in every incomplete column ``m`` times, by chained equations.

    It returns a :class:`ChainedImputed`, or a dict of them if ``deltas`` has a list.

    Parameters
    ----------
    data, m
        The incomplete frame, and the number of completed data sets. Each comes from its own chain.
    iterations
        The length of each chain. By default the chains run until every column's R-hat is at most 1.1.
    methods
        A method for some columns, or one for every column that it suits: ``"residual"``, ``"pmm"``,
        ``"logistic"``, ``"multinomial"``, ``"ordinal"``, or a family such as ``"normal"``. By default each
        column's type decides.
    formulas
        The predictors of some columns, as in ``{"chol": "~ age + s(bili)"}``. By default, all other columns.
    derived
        Columns that are computed from others, as in ``{"bmi": "weight / height**2"}``. They may be new.
    survival
        The outcome of a later survival analysis, as ``"Surv(time, event)"`` or ``"Surv(entry, exit, event)"``,
        or a list for competing events. Its event indicator and Nelson-Aalen hazard enter every model.
    lower, upper
        Inclusive bounds on the missing values of some columns: each a number, a column, an expression or an array.
        Those rows are censored in the column's model.
    where
        The condition under which a column applies, as in ``{"cigarettes": "smoker == 1"}``. A pair such as
        ``("smoker == 1", 0)`` also gives the value where it is false.
    deltas
        The shift of a column's imputed values, for values missing not at random; for a category, of the log odds.
        Lists give a dict with a result for each combination, all from the same random numbers.
    groups
        A column of clusters, which get random intercepts. A column that is constant within each cluster is
        imputed once for each.
    by
        A column or columns whose groups are imputed separately.
    exclude
        Columns that are neither imputed nor default predictors.
    rng, executor
        The seed, and an executor that spreads the chains over its workers. Results do not depend on the latter.

    References
    ----------
    van Buuren (2007), Statistical Methods in Medical Research 16, 219-242.
    White and Royston (2009), Statistics in Medicine 28, 1982-1998.
    """
    request = read_request(data, locals())
    m = validate_int("m", m, 1, _MAX_CHAIN_COUNT)
    checkpoints: Sequence[int] | None = None
    if iterations is not None:
        checkpoints = [validate_int("iterations", iterations, 1, _MAX_ITERATION_COUNT)]
    scenarios = list_scenarios(request.deltas)
    seed = resolve_draw_seed(rng)
    plan = build_plan(request)
    check_imputations(m, plan.missing_count * len(scenarios))
    baseline = None
    if checkpoints is None:
        # The run without deltas sets the length of the chains, so that any two deltas share their random numbers.
        baseline = run_plan(plan, {}, m, seed, None, executor)
        checkpoints = baseline.checkpoints
    imputed = {}
    for key, shifts in scenarios.items():
        run = baseline
        if run is None or any(shifts.values()):
            run = run_plan(plan, shifts, m, seed, checkpoints, executor)
        imputed[key] = ChainedImputed(results.build_imputation(request, plan, run, shifts), seed)
    if baseline is not None:
        results.warn_if_unmixed(plan, baseline)
    return imputed.get((), imputed)
