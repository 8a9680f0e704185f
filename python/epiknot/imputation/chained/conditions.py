"""Conditional imputation: a column that applies only to the rows where a condition holds."""

from numbers import Real
from typing import Any

import numpy as np

from epiknot._core.imputation import evaluate_program
from epiknot.errors import DataError, FormulaError, OptionError
from epiknot.imputation.chained.programs import Program, compile_program, find_inputs
from epiknot.imputation.chained.variables import Variable, VariableTable
from epiknot.schema import match_levels


def read_condition(value: Any, variable: Variable, table: VariableTable) -> tuple[Program, float]:
    """Return the condition of ``variable``, and the value or code of its missing rows where that is false.

    ``value`` is a condition, or a pair of a condition and the value. The default value is the one that all observed
    rows have where the condition is false, or else NaN.
    """
    argument = f"where[{variable.name!r}]"
    is_pair = isinstance(value, tuple) and len(value) == 2
    condition = compile_program(value[0] if is_pair else value, table, argument)
    if variable.index in find_inputs(condition):
        raise FormulaError(f"{argument} reads {variable.name!r} itself. Write a condition on other columns.")
    if is_pair:
        return condition, _encode_value(value[1], variable, argument)
    is_false = evaluate_program(table.columns, condition) == 0
    values = np.unique(variable.values[is_false & ~np.isnan(variable.values)])
    return condition, float(values[0]) if len(values) == 1 else np.nan


def _encode_value(value: Any, variable: Variable, argument: str) -> float:
    if value is None or (isinstance(value, float) and np.isnan(value)):
        return np.nan
    if variable.levels is None:
        if not isinstance(value, Real) or not np.isfinite(float(value)):
            raise OptionError(f"The value {value!r} in {argument} must be a finite number or None.")
        return float(value)
    level = match_levels([value], variable.levels, variable.name)[0] if np.isscalar(value) else None
    if level not in variable.levels:
        raise DataError(
            f"The value {value!r} in {argument} is not among the observed levels {list(variable.levels)!r:.100}. "
            "Fill it in where the condition is known to be false."
        )
    return float(variable.levels.index(level))


def deduce_levels(condition: Program, otherwise: float, variable: Variable, table: VariableTable) -> None:
    """Fill in the kernel's columns where an observed value of ``variable`` leaves one level possible.

    Someone who reports 20 cigarettes is a smoker, whatever the model of smoking would draw.
    """
    truth = evaluate_program(table.columns, condition)
    is_observed = ~np.isnan(variable.values)
    is_informative = is_observed & (variable.values != otherwise)
    if np.any(is_informative & (truth == 0)):
        return
    implied = np.where(is_informative, 1.0, np.nan)
    if not np.any((variable.values == otherwise) & (truth > 0)):
        implied[variable.values == otherwise] = 0.0
    inputs = find_inputs(condition)
    for source in table.variables.values():
        if source.index not in inputs or source.levels is None or source.is_complete:
            continue
        rows = source.missing_rows[~np.isnan(implied[source.missing_rows])]
        if len(rows) == 0:
            continue
        columns = [column[rows] for column in table.columns]
        is_possible = np.empty((len(source.levels), len(rows)), dtype=bool)
        for code in range(len(source.levels)):
            columns[source.index] = np.full(len(rows), float(code))
            result = evaluate_program(columns, condition)
            is_possible[code] = np.isnan(result) | ((result != 0) == implied[rows])
        is_determined = is_possible.sum(axis=0) == 1
        table.columns[source.index] = table.columns[source.index].copy()
        table.columns[source.index][rows[is_determined]] = is_possible.argmax(axis=0)[is_determined]
