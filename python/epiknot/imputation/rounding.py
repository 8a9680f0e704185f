"""Responses recorded as integers, such as ages in years, and the position of an integer bound within its year."""

import numpy as np

from epiknot.additive.response import Intervals
from epiknot.frames import BoolArray, FloatArray

# The fraction of the bound's year that was followed up: to a birthday, to any day of the year, or to its end.
_OVERLAPS = np.array([0, 0.5, 1])
# Above this SD, the probability of a unit interval equals the density to 9 digits, and computing it loses precision.
_MAX_INTERVAL_SD = 1e4


def is_integer_valued(values: FloatArray) -> bool:
    """Return whether there are values, and all are integers."""
    return len(values) > 0 and bool((values == np.floor(values)).all())


def has_interior_value(observed: FloatArray) -> bool:
    """Return whether there are at least three distinct values."""
    return bool(
        ((observed > observed.min(initial=np.inf)) & (observed < observed.max(initial=-np.inf))).any()
    )


def needs_interval_likelihood(observed: FloatArray) -> bool:
    """Return whether each value is fitted as the unit interval that contains the exact value."""
    return is_integer_valued(observed) and bool(observed.std() < _MAX_INTERVAL_SD)


def estimate_overlaps(y: FloatArray, bounds: Intervals, is_used: BoolArray) -> Intervals:
    """Return, for each bound and row, the fraction of the bound's unit interval that cannot hold a missing value.

    It is 0 for a bound that is not an integer, and for a band such as 50 to 54, which includes both ends.
    """
    lower, upper = bounds
    return _estimate_row_overlaps(y, lower, upper, is_used), _estimate_row_overlaps(
        -y, -upper, -lower, is_used
    )


def _estimate_row_overlaps(
    y: FloatArray, lower: FloatArray, upper: FloatArray, is_used: BoolArray
) -> FloatArray:
    is_missing = np.isnan(y)
    has_integer_bound = is_used & np.isfinite(lower) & (lower == np.floor(lower))
    is_censored = has_integer_bound & is_missing & (upper > lower + 1)
    if len(np.unique(upper[is_used & is_missing])) > 1:
        is_censored &= np.isinf(upper)
    if not is_censored.any():
        return np.zeros(len(y))
    rows = is_censored | (has_integer_bound & ~is_missing)
    return is_censored * _estimate_overlap(y[rows], lower[rows])


def _estimate_overlap(y: FloatArray, bound: FloatArray) -> float:
    """Return the posterior mean of ``_OVERLAPS`` under a uniform prior, from the count of values equal to their bound.

    That count is Poisson, with a mean of the overlap times the events that a life table expects in the last year.
    Without observed values below their bounds, none are expected and the result is the prior mean, 0.5.
    """
    has_event = y < bound
    times, time_indices = np.unique(np.fmin(y, bound), return_inverse=True)
    events, exits = (np.bincount(time_indices, mask, len(times)) for mask in (has_event, ~has_event))
    at_risk = len(y) - np.cumsum(events + exits) + events
    hazards = events / np.maximum(at_risk, 1)
    # Nobody is followed through the year of the largest bound, such as a top code, so it takes the previous hazard.
    hazards[-1] = hazards[-2:].max()
    # The square root of a Poisson count is nearly normal with variance 1/4, also at a mean of 0.
    deviations = np.sqrt(np.count_nonzero(y == bound)) - np.sqrt(_OVERLAPS * (exits @ hazards))
    weights = np.exp(2 * ((deviations**2).min() - deviations**2))
    # Where values above the bound are observed too, it is a known limit and not the end of follow-up.
    missing_count = np.count_nonzero(np.isnan(y))
    follow_up_fraction = missing_count / (missing_count + np.count_nonzero(y > bound))
    return float(follow_up_fraction * np.average(_OVERLAPS, weights=weights))
