"""Bounds on the missing values of a column in a chained imputation."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from epiknot import frames
from epiknot._core.imputation import evaluate_program
from epiknot.errors import OptionError
from epiknot.formulas import quote
from epiknot.frames import FloatArray
from epiknot.imputation.chained import programs
from epiknot.imputation.chained.programs import Program
from epiknot.imputation.chained.request import ChainRequest
from epiknot.imputation.chained.variables import Variable, VariableTable


def read_bounds(
    request: ChainRequest, variable: Variable, table: VariableTable
) -> tuple[Program | None, Program | None]:
    """Return the programs of the lower and upper bounds of ``variable``."""
    lower, upper = (
        _compile_bound(mapping.get(variable.name), f"{argument}[{variable.name!r}]", variable, table)
        for argument, mapping in (("lower", request.lower), ("upper", request.upper))
    )
    if lower is not None and upper is not None:
        low, high = evaluate_bounds(table.columns, lower, upper)
        problem = "has a lower bound above its upper bound. Correct lower= or upper="
        frames.raise_if_any(np.isnan(variable.values) & (low > high), variable.series, variable.name, problem)
    return lower, upper


def _compile_bound(value: Any, argument: str, variable: Variable, table: VariableTable) -> Program | None:
    if value is None:
        return None
    if variable.levels is not None:
        raise OptionError(
            f"{argument} bounds a column of categories. Remove it, or impute the column as a number."
        )
    if isinstance(value, Real) and not np.isnan(float(value)):
        return programs.load_constant(float(value))
    if not isinstance(value, str):
        values = np.asarray(value) if isinstance(value, np.ndarray | pd.Series) else np.empty(0)
        if values.shape != variable.values.shape or values.dtype.kind not in "fiu":
            raise OptionError(
                f"{argument} must be a number, a column's name, an expression, or an array with a number for each "
                f"of the {len(variable.values):,} rows."
            )
        if isinstance(value, pd.Series) and not value.index.equals(table.frame.index):
            raise OptionError(f"{argument} has another index than the data. Make it a column of the data.")
        return programs.load_column(table.add_column(values))
    if value in map(str, table.frame.columns):
        series = frames.get_column(table.frame, value)
        if series.dtype.kind == "f" and np.isinf(series).any():
            return programs.load_column(table.add_column(frames.as_numbers(series, value, infinite=True)))
        value = quote(value)
    program = programs.compile_program(value, table, argument)
    if variable.index in programs.find_inputs(program):
        raise OptionError(f"{argument} reads {variable.name!r} itself. Put the bounds in another column.")
    return program


def evaluate_bounds(
    columns: Sequence[FloatArray], lower: Program | None, upper: Program | None
) -> tuple[FloatArray, FloatArray]:
    """Return each row's bounds, which are infinite where there is none."""

    def evaluate_bound(program: Program | None, default: float) -> FloatArray:
        values = evaluate_program(columns, program or programs.load_constant(default))
        return np.where(np.isnan(values), default, values)

    return evaluate_bound(lower, -np.inf), evaluate_bound(upper, np.inf)


def is_censored(request: ChainRequest, variable: Variable) -> bool:
    """Return whether the bounds tell missing rows from observed ones, and are not just the column's range."""
    lower, upper = request.lower.get(variable.name), request.upper.get(variable.name)
    if not (isinstance(lower, Real | None) and isinstance(upper, Real | None)):
        return True
    return bool(
        (lower is not None and np.any(variable.values < float(lower)))
        or (upper is not None and np.any(variable.values > float(upper)))
    )


def find_limit_columns(request: ChainRequest, table: VariableTable) -> set[str]:
    """Return the columns that only hold bounds, and so are neither imputed nor predictors.

    Such a column has infinite values, or is missing wherever the bounded column is observed, or repeats it there.
    """
    names = set()
    for name, value in (*request.lower.items(), *request.upper.items()):
        if isinstance(value, str) and value != name and value in map(str, table.frame.columns):
            limits = frames.get_numbers(table.frame, value, infinite=True)
            values = table.get_variable(name).values
            if np.isinf(limits).any() or np.all(np.isnan(values) | np.isnan(limits) | (limits == values)):
                names.add(value)
    return names
