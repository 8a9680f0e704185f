"""The range of a response, such as a score from 0 to 10, as distinct from the censoring of its missing values."""

import math
from dataclasses import replace
from enum import Enum, IntEnum, auto

import numpy as np

from epiknot.additive.response import Outcome
from epiknot.frames import BoolArray, FloatArray
from epiknot.imputation.rounding import has_interior_value, is_integer_valued


class Side(IntEnum):
    """The index of a side in a pair of bounds."""

    LOWER = 0
    UPPER = 1


class BoundKind(Enum):
    """What a bound on the missing values says about the response."""

    CENSORING = auto()
    TRUNCATION = auto()
    POINT_MASS = auto()
    """A floor or a ceiling."""


def classify_bound(bound: FloatArray, observed: FloatArray, side: Side) -> BoundKind:
    """Classify one side's ``bound``, which has a value for each row to impute.

    A constant bound that contains all ``observed`` values is a limit of the support, not censoring. The limit has a
    point mass if it and the values are integers, or if several values equal it.
    """
    limit = float(bound.min())
    contains_observed = limit <= observed.min() if side is Side.LOWER else limit >= observed.max()
    if not (math.isfinite(limit) and limit == bound.max() and contains_observed):
        return BoundKind.CENSORING
    if (limit.is_integer() and is_integer_valued(observed)) or np.count_nonzero(observed == limit) > 1:
        return BoundKind.POINT_MASS
    return BoundKind.TRUNCATION


def apply_support_limits(outcome: Outcome, observed: FloatArray, is_imputable: BoolArray) -> Outcome:
    """Return ``outcome`` with each bound that limits the support converted to truncation, a floor or a ceiling."""
    if outcome.bounds is None or not _can_limit_support(outcome, observed, is_imputable):
        return outcome
    infinite = [np.broadcast_to(limit, len(is_imputable)) for limit in (-math.inf, math.inf)]
    bounds = list(outcome.bounds)
    truncation = list(outcome.truncation or infinite)
    point_masses = list(outcome.point_masses)
    for side, tighten in ((Side.LOWER, np.maximum), (Side.UPPER, np.minimum)):
        bound = bounds[side][is_imputable]
        match classify_bound(bound, observed, side):
            case BoundKind.CENSORING:
                continue
            case BoundKind.TRUNCATION:
                truncation[side] = tighten(truncation[side], bound[0])
            case BoundKind.POINT_MASS:
                point_masses[side] = float(bound[0])
        bounds[side] = infinite[side]
    return replace(
        outcome,
        bounds=(bounds[0], bounds[1]),
        truncation=(truncation[0], truncation[1]) if np.isfinite(np.array(truncation)).any() else None,
        point_masses=(point_masses[0], point_masses[1]),
    )


def _can_limit_support(outcome: Outcome, observed: FloatArray, is_imputable: BoolArray) -> bool:
    return outcome.trials is None and bool(is_imputable.any()) and has_interior_value(observed)
