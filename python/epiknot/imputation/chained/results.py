"""The outcome of a chained imputation: the completed columns, and the record of the chains."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from epiknot._core.imputation import evaluate_program
from epiknot.errors import ConvergenceWarning, DataError, DataWarning, warn
from epiknot.frames import FloatArray, IndexArray
from epiknot.imputation.chained.model import ChainPlan, DerivedColumn, Target
from epiknot.imputation.chained.programs import Program, find_inputs
from epiknot.imputation.chained.request import ChainRequest
from epiknot.imputation.chained.sampling import MAX_RHAT, ChainRun
from epiknot.imputation.chained.variables import Variable
from epiknot.imputation.completion import CompletedColumn, CompletionState, convert_draws


@dataclass(frozen=True, kw_only=True, eq=False)
class ChainHistory:
    """What the chains did. The arrays follow ``labels``, which are in the order of visits."""

    labels: tuple[Any, ...]
    methods: Mapping[Any, str]
    """The method of every imputed or derived column."""
    predictors: Mapping[Any, Sequence[str]]
    dropped: Mapping[Any, Sequence[str]]
    cluster_level: tuple[Any, ...]
    means: FloatArray
    sds: FloatArray
    rhat: FloatArray


@dataclass(frozen=True, kw_only=True, eq=False)
class ChainedImputation:
    """The fields of the result of one scenario."""

    state: CompletionState
    history: ChainHistory
    summary_fields: Mapping[str, Any]
    notes: tuple[str, ...]
    omitted: Mapping[str, int]


def build_imputation(
    request: ChainRequest, plan: ChainPlan, run: ChainRun, deltas: Mapping[str, float]
) -> ChainedImputation:
    """Convert the draws of ``run`` to the columns' dtypes, and describe them."""
    columns = _complete_columns(request, plan, run)
    history = _build_history(plan, run)
    omitted = {}
    for column in columns:
        if count := int(np.isnan(column.values).any(axis=0).sum()):
            name = str(column.label)
            if name in request.where:
                omitted[f"the condition of {name} is false in some data set"] = count
                continue
            omitted[f"{name} is undefined in some data set"] = count
            warn(f"derived[{name!r}] is undefined in {count:,} rows, which stay missing.", DataWarning)
    fields = {
        "Iterations": run.means.shape[1],
        "Survival outcome": ", ".join(request.survival),
        "Groups": request.groups,
        "By": ", ".join(request.by),
        "Deltas": ", ".join(f"{name} {delta:+g}" for name, delta in deltas.items()),
        "Excluded": ", ".join(request.exclude),
    }
    notes = list(plan.notes)
    if history.cluster_level:
        notes.append(f"Imputed once for each {request.groups}: {', '.join(map(str, history.cluster_level))}.")
    labels_by_terms: dict[str, list[str]] = {}
    for label, terms in history.dropped.items():
        labels_by_terms.setdefault(", ".join(terms), []).append(str(label))
    notes += [
        f"Dropped from the models of {', '.join(labels)} as collinear or constant: {terms}."
        for terms, labels in labels_by_terms.items()
    ]
    return ChainedImputation(
        state=CompletionState(request.data, columns),
        history=history,
        summary_fields={name: value for name, value in fields.items() if value},
        notes=tuple(notes),
        omitted=omitted,
    )


def warn_if_unmixed(plan: ChainPlan, run: ChainRun) -> None:
    """Warn if some column's R-hat is above the limit."""
    pairs = zip(plan.model.targets, run.rhat, strict=True)
    if unmixed := [f"{rhat:.2f} for {target.name!r}" for target, rhat in pairs if rhat > MAX_RHAT]:
        warn(
            f"The chains have not mixed after {run.means.shape[1]} iterations: R-hat is {', '.join(unmixed)}. "
            "If a column is computed from others, declare it in derived=; otherwise raise iterations=.",
            ConvergenceWarning,
        )


def tabulate_trace(history: ChainHistory) -> pd.DataFrame:
    """Return the mean and SD of the drawn values for each column, chain and iteration."""
    chain_count, iteration_count, _ = history.means.shape
    targets, chains, iterations = np.indices((len(history.labels), chain_count, iteration_count)).reshape(
        3, -1
    )
    return pd.DataFrame(
        {
            "column": pd.Series(history.labels).to_numpy()[targets],
            "chain": chains,
            "iteration": iterations + 1,
            "mean": history.means[chains, iterations, targets],
            "sd": history.sds[chains, iterations, targets],
        }
    )


def tabulate_columns(state: CompletionState, history: ChainHistory) -> pd.DataFrame:
    """Return each column's method, number of imputed values, number of predictors and R-hat."""
    rhat = dict(zip(history.labels, history.rhat, strict=True))
    rows = [
        [
            label,
            history.methods[label],
            len(column.rows),
            len(history.predictors.get(label, ())),
            rhat.get(label),
        ]
        for column in state.columns
        for label in [column.label]
    ]
    table = pd.DataFrame(rows, columns=["column", "method", "missing", "predictors", "rhat"])
    return table.astype({"rhat": np.float64})


def _build_history(plan: ChainPlan, run: ChainRun) -> ChainHistory:
    model = plan.model
    labels = {name: variable.series.name for name, variable in plan.variables.items()}
    dropped: dict[Any, list[str]] = {}
    for name, term in run.dropped:
        dropped.setdefault(labels[name], []).append(plan.term_labels[term])
    return ChainHistory(
        labels=tuple(labels[target.name] for target in model.targets),
        methods={labels[target.name]: target.method for target in model.targets}
        | {labels[column.name]: "derived" for column in model.derived},
        predictors={
            labels[target.name]: [plan.term_labels[term] for term in target.predictors]
            for target in model.targets
        },
        dropped=dropped,
        cluster_level=tuple(labels[target.name] for target in model.targets if target.is_cluster_level),
        means=run.means,
        sds=run.sds,
        rhat=run.rhat,
    )


def _complete_columns(request: ChainRequest, plan: ChainPlan, run: ChainRun) -> tuple[CompletedColumn, ...]:
    """Return the completed columns in the order of the frame."""
    model = plan.model
    draws = _Draws(plan, run)
    completed = {}
    is_any_converted = False
    items: list[Target | DerivedColumn] = [*model.targets, *model.derived]
    for item in items:
        variable = plan.variables[item.name]
        rows, values = variable.missing_rows, draws.values[item.column]
        lower: Any = -np.inf
        upper: Any = np.inf
        if isinstance(item, DerivedColumn):
            if is_any_converted:
                # An input was rounded to its dtype, so the column is computed again from what is stored.
                values = draws.evaluate(item.program, rows)
            values = np.where(np.isinf(values), np.nan, values)
        elif np.isinf(values).any():
            raise DataError(f"Some imputed values of {item.name!r} are not finite. Choose another method.")
        elif item.lower or item.upper:
            lower, upper = (
                default if program is None else np.nan_to_num(draws.evaluate(program, rows), nan=default)
                for program, default in ((item.lower, lower), (item.upper, upper))
            )
        levels = variable.levels
        if variable.series.dtype.kind == "f" and request.data.is_boolean(variable.series.name):
            if levels is None and not np.all(np.isnan(values) | (values == 0) | (values == 1)):
                raise DataError(
                    f"Column {item.name!r} is boolean, but it gets values other than 0 and 1. Convert it to floats."
                )
            levels = tuple(map(bool, levels or (0, 1)))
        column = convert_draws(request.data, variable.series, rows, values, lower, upper, levels)
        completed[item.name] = column
        if levels is None:
            is_any_converted |= not np.array_equal(column.values, values, equal_nan=True)
            draws.values[item.column] = column.values
    return tuple(completed[name] for name in map(str, request.frame.columns) if name in completed)


class _Draws:
    """The values of each chain in every row that is missing from the caller's data."""

    def __init__(self, plan: ChainPlan, run: ChainRun) -> None:
        self.columns = plan.model.columns
        self.variables = {variable.index: variable for variable in plan.variables.values()}
        self.values = {
            index: self._add_known(self.variables[index], draws) for index, draws in run.values.items()
        }
        self.chain_count = len(run.means)

    def _add_known(self, variable: Variable, draws: FloatArray) -> FloatArray:
        """Return ``draws`` with the values that were deduced or computed before the chains started."""
        if draws.shape[1] == len(variable.missing_rows):
            return draws
        known = self.columns[variable.index][variable.missing_rows]
        values = np.tile(known, (len(draws), 1))
        values[:, np.isnan(known)] = draws
        return values

    def evaluate(self, program: Program, rows: IndexArray) -> FloatArray:
        """Return the value of ``program`` at ``rows`` in each chain."""
        inputs = find_inputs(program)
        columns = [column[rows] for column in self.columns]
        results = []
        for chain in range(self.chain_count):
            for index in inputs & self.values.keys():
                completed = self.columns[index].copy()
                completed[self.variables[index].missing_rows] = self.values[index][chain]
                columns[index] = completed[rows]
            results.append(evaluate_program(columns, program))
        return np.array(results)
