"""A guard against terms such as ``I(age - age.mean())``, whose value depends on which rows are at hand."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from epiknot.errors import FormulaError
from epiknot.formulas import parsing


def validate_row_independence(expressions: Iterable[str], frame: pd.DataFrame, *, remembered: bool) -> None:
    """Each expression must give a row alone the value that it gives it among all.

    Transforms such as ``center`` pass only where their state is ``remembered``.
    """
    for expression in map(parsing.strip_factor_call, expressions):
        if parsing.as_column(expression) is not None:
            continue
        columns, state = parsing.prepare_columns([expression], frame).dropna(), dict[str, Any]()
        together = _first_column(expression, columns, state) if len(columns) else np.empty(0)
        if len(together) != len(columns):
            continue
        for row in _select_rows(together):
            try:
                alone = _first_column(expression, columns.iloc[[row]], state if remembered else {})
            except FormulaError:
                alone = np.full(1, np.nan)
            if not _are_equal(alone, together[[row]]):
                remedy = "Use center() or scale(), or write" if remembered else "Write"
                raise FormulaError(
                    f"{expression} depends on the other rows, so it would change for new rows. "
                    f"{remedy} the mean, median or other summary as a number."
                )


def _select_rows(values: Any) -> Any:
    """Return the indices of the minimum and maximum, or of the first and last distinct label."""
    if values.dtype.kind not in "fiub":
        codes = pd.factorize(values)[0]
        values = np.where(codes < 0, np.nan, codes)
    finite = np.flatnonzero(np.isfinite(values))
    return finite[[values[finite].argmin(), values[finite].argmax()]] if len(finite) else finite


def _are_equal(first: Any, second: Any) -> bool:
    if first.dtype.kind in "fiub" and second.dtype.kind in "fiub":
        return bool(np.allclose(first.astype(float), second.astype(float), rtol=1e-9, atol=1e-12))
    return bool(first.tolist() == second.tolist())


def _first_column(expression: str, columns: pd.DataFrame, state: dict[str, Any]) -> Any:
    result = parsing.evaluate_expression(expression, columns, state)
    result = getattr(result, "__wrapped__", result)
    values = np.atleast_1d(next(iter(result.values())) if isinstance(result, Mapping) else np.asarray(result))
    return values.reshape(len(values), -1)[:, 0]
