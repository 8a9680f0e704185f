"""Model formulas: the only package that uses formulaic.

A formula is Python code that the caller wrote. Pass a column name from any other source through :func:`quote`.
"""

from epiknot.formulas.names import quote
from epiknot.formulas.parsing import (
    Call,
    Design,
    Formula,
    are_numeric_columns,
    as_call,
    as_column,
    evaluate_column,
    evaluate_expression,
    find_columns,
    format_factor,
    get_column_names,
    get_label,
    parse_formula,
    prepare_columns,
    strip_factor_call,
)

__all__ = [
    "Call",
    "Design",
    "Formula",
    "are_numeric_columns",
    "as_call",
    "as_column",
    "evaluate_column",
    "evaluate_expression",
    "find_columns",
    "format_factor",
    "get_column_names",
    "get_label",
    "parse_formula",
    "prepare_columns",
    "quote",
    "strip_factor_call",
]
