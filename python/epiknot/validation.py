"""Checks of scalar arguments, with messages that name the argument and what it allows."""

import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np

from epiknot.errors import OptionError, SizeError

_MAX_COUNT = 10**15
_MAX_IMPUTED_VALUE_COUNT = 10**9


def validate_choice(name: str, value: Any, allowed: Iterable[str]) -> str:
    """Return ``value`` if it is one of the ``allowed`` strings."""
    words = list(allowed)
    if not isinstance(value, str) or value not in words:
        raise OptionError(f"{name}={value!r} is not known. Use one of {', '.join(map(repr, words))}.")
    return value


def validate_bool(name: str, value: Any) -> bool:
    """Return ``value`` as a bool if it is True or False."""
    if getattr(value, "ndim", 0) or value not in (True, False):
        raise OptionError(f"{name}={value!r} must be True or False.")
    return bool(value)


def validate_int(name: str, value: Any, minimum: int = 0, maximum: int | None = None) -> int:
    """Return ``value`` as an int if it is an integer from ``minimum`` to ``maximum``."""
    is_integer = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if is_integer and maximum is None and value > _MAX_COUNT:
        maximum = _MAX_COUNT
    if (
        isinstance(value, bool)
        or not is_integer
        or value < minimum
        or (maximum is not None and value > maximum)
    ):
        span = f"of at least {minimum:,}" if maximum is None else f"from {minimum:,} to {maximum:,}"
        raise OptionError(f"{name}={value!r} must be a whole number {span}.")
    return int(value)


def validate_float(name: str, value: Any, above: float = -math.inf, below: float = math.inf) -> float:
    """Return ``value`` as a float if it is finite and strictly between ``above`` and ``below``."""
    if isinstance(value, bool) or not isinstance(value, Real) or not above < float(value) < below:
        limits = [
            f"{word} {limit:g}"
            for word, limit in (("above", above), ("below", below))
            if math.isfinite(limit)
        ]
        raise OptionError(f"{name}={value!r} must be a finite number {' and '.join(limits)}".rstrip() + ".")
    return float(value)


def validate_probability(name: str, value: Any) -> float:
    """Return ``value`` as a float if it is strictly between 0 and 1."""
    return validate_float(name, value, above=0, below=1)


def check_imputations(m: Any, row_count: int) -> int:
    """Return ``m`` as an int, or raise SizeError if ``m`` imputations of ``row_count`` rows exceed the limit."""
    m = validate_int("m", m, 1)
    if m * max(row_count, 1) > _MAX_IMPUTED_VALUE_COUNT:
        raise SizeError(
            f"{m:,} imputations of {row_count:,} values are past the limit of {_MAX_IMPUTED_VALUE_COUNT:,} values. "
            "Lower m."
        )
    return m


def as_list(name: str, value: Any) -> list[Any]:
    """Return the argument ``name`` as a non-empty list. A string or scalar becomes its only item."""
    items = list(value) if np.iterable(value) and not isinstance(value, str) else [value]
    if not items:
        raise OptionError(f"{name} is empty. Give at least one, or leave the argument out.")
    return items
