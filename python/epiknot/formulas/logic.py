"""Comparisons and logical operators of formulas.

A constant matches a column whatever their dtypes. An undefined operand, such as the logarithm of a negative number,
gives an undefined result as in R's three-valued logic: the result is then float64, with NaN where it is undefined.
"""

import operator
from typing import Any

import numpy as np
import pandas as pd

from epiknot.schema import match_levels

_COMPARISONS = {
    "Eq": operator.eq,
    "NotEq": operator.ne,
    "Lt": operator.lt,
    "LtE": operator.le,
    "Gt": operator.gt,
    "GtE": operator.ge,
}


def is_supported_comparison(operator_name: str) -> bool:
    """Return whether :func:`compare` implements the :mod:`ast` operator called ``operator_name``."""
    return operator_name in _COMPARISONS


def compare(operator_name: str, left: Any, right: Any) -> Any:
    """Apply the comparison that :mod:`ast` calls ``operator_name``."""
    if np.isscalar(right) and not np.isscalar(left):
        left, (right,) = _align_constants(left, [right])
    elif np.isscalar(left) and not np.isscalar(right):
        right, (left,) = _align_constants(right, [left])
    return _mask_undefined(_COMPARISONS[operator_name](left, right), _find_nan(left) | _find_nan(right))


def is_in(values: Any, constants: Any) -> Any:
    """Return whether each value equals one of ``constants``."""
    values, constants = _align_constants(values, list(constants))
    return _mask_undefined(pd.Series(values).isin(constants), _find_nan(values))


def apply_and(left: Any, right: Any) -> Any:
    """Return the conjunction, which is false wherever either operand is false."""
    result = _to_bool(left) & _to_bool(right)
    return _mask_undefined(result, result & (_find_nan(left) | _find_nan(right)))


def apply_or(left: Any, right: Any) -> Any:
    """Return the disjunction, which is true wherever either operand is true."""
    return apply_not(apply_and(apply_not(left), apply_not(right)))


def apply_not(values: Any) -> Any:
    """Return the negation."""
    return _mask_undefined(~_to_bool(values), _find_nan(values))


def select_where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """Return ``np.where``, but undefined where ``condition`` is undefined."""
    return _mask_undefined(np.where(condition, if_true, if_false), _find_nan(condition))


def _to_bool(values: Any) -> Any:
    if np.asarray(values).dtype.kind not in "fiubc":
        raise TypeError("the operands of &, | and ~ must be comparisons, booleans or numbers")
    return np.not_equal(values, 0)


def _get_dtype_kind(values: Any) -> str:
    return str(getattr(getattr(values, "dtype", None), "kind", ""))


def _find_nan(values: Any) -> Any:
    return np.isnan(np.asarray(values)) if _get_dtype_kind(values) == "f" else False


def _mask_undefined(result: Any, is_undefined: Any) -> Any:
    if not np.any(is_undefined):
        return result
    is_numeric = np.asarray(result).dtype.kind in "fiubc"
    return np.where(is_undefined, np.nan, result if is_numeric else np.asarray(result, dtype=object))


def _align_constants(values: Any, constants: list[Any]) -> tuple[Any, list[Any]]:
    """Return ``values`` and ``constants`` in forms that compare by meaning, so that 4 equals "4"."""
    kind = _get_dtype_kind(values)
    if kind in ("O", "U", "T"):
        is_categorical = isinstance(values.dtype, pd.CategoricalDtype)
        levels = values.dtype.categories if is_categorical else pd.unique(values)
        return values, match_levels(constants, levels.tolist(), getattr(values, "name", None))
    if kind in ("f", "i", "u", "b"):
        constants = [
            _parse_number(constant) if isinstance(constant, str) else constant for constant in constants
        ]
    if kind == "f":
        for constant in constants:
            values = _restore_float32(values, constant)
    return values, constants


def _parse_number(text: str) -> Any:
    try:
        return pd.to_numeric(text)
    except ValueError:
        raise TypeError(
            f"a numeric column is compared with the text {text!r}. Compare it with a number"
        ) from None


def _restore_float32(values: Any, constant: Any) -> Any:
    """Replace the single-precision rounding of ``constant``, such as 1.10000002 for 1.1, by ``constant``."""
    if not isinstance(constant, float):
        return values
    rounded = np.float32(constant)
    if float(str(rounded)) != constant:
        return values
    is_rounded = np.asarray(values) == float(rounded)
    return np.where(is_rounded, constant, values) if is_rounded.any() else values
