"""The record that every imputation function returns, and the selection of the rows to impute."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from epiknot import formulas, frames
from epiknot.additive.problem import AdditiveData
from epiknot.additive.response import omit_rows
from epiknot.additive.terms import design
from epiknot.errors import DataError, FormulaError
from epiknot.frames import FloatArray, IndexArray
from epiknot.validation import validate_choice

METHODS = {"posterior": "from the approximate posterior", "bootstrap": "by the bootstrap"}
"""The methods of drawing the parameters, with their descriptions in a summary."""


@dataclass(frozen=True, kw_only=True, eq=False)
class ImputedColumn:
    """The draws for one column's missing values, before conversion to the column's dtype."""

    name: str
    rows: IndexArray
    values: FloatArray
    """A row for each data set, and a column for each of ``rows``."""
    lower: FloatArray
    upper: FloatArray
    """With ``lower``, the inclusive bounds of each of ``rows``."""
    levels: tuple[Any, ...] | None
    """The labels of 0 and 1 in a binary column."""
    seed: int
    summary_fields: Mapping[str, Any]
    notes: Sequence[str]
    omitted: Mapping[str, int]
    """The number of rows left missing, by reason."""


def find_rows_to_impute(data: AdditiveData, incomplete: str) -> tuple[IndexArray, dict[str, int]]:
    """Return the positions of the missing responses with complete covariates, and the count of others by reason."""
    response = str(design.parse(data.spec.formula, response=True).response)
    name = formulas.as_column(response)
    if name is None:
        raise FormulaError(
            f"Only a column can be imputed, not {response}. Make it a column of the data first."
        )
    missing_rows = np.flatnonzero(np.isnan(data.outcome.y))
    if len(missing_rows) == 0:
        raise DataError(
            f"Column {name!r} has no missing values to impute. "
            "If a code such as -99 stands for them, make it NaN."
        )
    is_complete = np.ones(len(missing_rows), dtype=bool)
    omitted: dict[str, int] = {}
    for covariate in data.covariates:
        is_missing = frames.get_column(data.frame, covariate).isna().to_numpy()[missing_rows]
        omit_rows(is_complete, is_missing, f"{covariate} is missing", omitted)
    is_strict = validate_choice("incomplete", incomplete, ("error", "skip")) == "error"
    if (is_strict and omitted) or not is_complete.any():
        reasons = "; ".join(f"{count:,} where {reason}" for reason, count in omitted.items())
        remedy = ", or pass incomplete='skip' to leave such rows missing" if is_complete.any() else ""
        label = frames.to_python_scalar(data.frame.index[missing_rows[np.argmin(is_complete)]])
        raise DataError(
            f"{'Some' if is_complete.any() else 'The'} missing values of {name!r} cannot be imputed, first in row "
            f"{label!r}: {reasons}. Fill in those covariates or take them out of the formulas{remedy}."
        )
    return missing_rows[is_complete], omitted


def describe_bounds(lower: Any, upper: Any) -> dict[str, Any]:
    """Return the summary fields for the arguments ``lower`` and ``upper``."""
    return {
        name: bound if np.ndim(bound) == 0 else "one for each row"
        for name, bound in (("Lower bound", lower), ("Upper bound", upper))
        if bound is not None
    }
