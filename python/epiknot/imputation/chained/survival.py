"""A survival outcome as predictors: its event indicator and Nelson-Aalen hazard (White and Royston 2009)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from epiknot import formulas, frames
from epiknot._core.imputation import evaluate_program
from epiknot.errors import FormulaError
from epiknot.frames import FloatArray, IndexArray
from epiknot.imputation.chained.programs import compile_program, load_column
from epiknot.imputation.chained.terms import Term
from epiknot.imputation.chained.variables import VariableTable


def compute_cumulative_hazard(entry: FloatArray | None, stop: FloatArray, event: FloatArray) -> FloatArray:
    """Return each row's Nelson-Aalen cumulative hazard from ``entry`` to ``stop``."""
    times, event_counts = np.unique(stop[event == 1], return_counts=True)
    entered_counts = len(stop) if entry is None else np.searchsorted(np.sort(entry), times)
    risk_counts = entered_counts - np.searchsorted(np.sort(stop), times)
    hazard = np.append(0.0, np.cumsum(event_counts / risk_counts))
    at_stop = hazard[np.searchsorted(times, stop, side="right")]
    return at_stop if entry is None else at_stop - hazard[np.searchsorted(times, entry, side="right")]


def build_survival_terms(
    text: Any, table: VariableTable, strata: Sequence[IndexArray]
) -> tuple[list[Term], set[str]]:
    """Return the two predictors of the outcome ``text``, and the names of the columns that they replace.

    The hazard is estimated within each of ``strata``, which are row positions.
    """
    call = formulas.as_call(text.strip()) if isinstance(text, str) and text.strip() else None
    if call is None or call.function != "Surv" or call.keywords or len(call.arguments) not in (2, 3):
        raise FormulaError(f"survival={text!r} must be 'Surv(time, event)' or 'Surv(entry, exit, event)'.")
    values = [_read_argument(source, table) for source in call.arguments]
    entry, stop, event = values[0] if len(values) == 3 else None, values[-2], values[-1]
    event_source = call.arguments[-1]
    problem = f"is not 0 or 1. Write the event in survival= as a comparison, such as {event_source} == 2"
    frames.raise_if_any(
        (event != 0) & (event != 1), pd.Series(event, table.frame.index), event_source, problem
    )
    if entry is not None:
        problem = f"is not after {call.arguments[0]}. Check the order in Surv(entry, exit, event)"
        frames.raise_if_any(stop <= entry, pd.Series(stop, table.frame.index), call.arguments[1], problem)
    hazard = np.empty(len(stop))
    for rows in strata:
        hazard[rows] = compute_cumulative_hazard(
            None if entry is None else entry[rows], stop[rows], event[rows]
        )
    terms = [
        Term(load_column(table.add_column(event)), label=event_source),
        Term(load_column(table.add_column(hazard)), label=f"cumulative hazard of {event_source}"),
    ]
    # A status with more than two values also records competing events, so it remains a predictor.
    statuses = [table.get_variable(name) for name in formulas.get_column_names(event_source)]
    replaced = {status.name for status in statuses if status.levels is not None and len(status.levels) == 2}
    return terms, replaced | ({formulas.as_column(call.arguments[-2]) or ""} - {""})


def _read_argument(source: str, table: VariableTable) -> FloatArray:
    values = evaluate_program(table.columns, compile_program(source, table, "survival"))
    problem = "survival= cannot use. Leave out the rows whose outcome is missing"
    frames.raise_if_any(~np.isfinite(values), pd.Series(values, table.frame.index), source, problem)
    return values
