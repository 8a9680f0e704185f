"""Counts as a response for weighted least squares.

Weights taken from the counts themselves favour the rows that happen to be high (or, off the log scale, low).
"""

import numpy as np
from scipy.special import digamma

from epiknot.errors import DataWarning, warn
from epiknot.frames import FloatArray, IndexArray
from epiknot.trend.series import NumericColumn
from epiknot.trend.variances import sum_neighbours, sum_window

SMALL_COUNT = 100
# The log and the weight of a zero, which nearly cancel the bias that the digamma function leaves.
_LOG_OF_ZERO = -4.0
_WEIGHT_OF_ZERO = 0.15


def validate_counts(response: NumericColumn, *, as_nci: bool) -> None:
    """Fail each series that does not hold counts, or in which more than half the counts are zero."""
    validator = response.validator
    counts = response.values
    problem = (
        "is not a count. With variance='poisson' or exposure= the response is the count; for a rate give se="
    )
    response.fail_if_any((counts < 0) | (np.abs(counts - np.round(counts)) > 1e-6), problem)
    if not (is_zero := (counts == 0) & validator.is_usable).any():
        return
    response.fail_if_all(is_zero, "like every count of its series shows no trend. Pool it with others")
    if as_nci:
        warn(
            f"{np.count_nonzero(is_zero):,} zero counts in {response.name!r} were taken as 0.5.", DataWarning
        )
        return
    # Runs of zeros fit exactly, and would pass for certainty.
    zero_excess = np.bincount(
        validator.codes[validator.is_usable],
        np.where(is_zero, 1, -1)[validator.is_usable],
        validator.series_count,
    )
    problem = (
        "like over half of its series is zero: too sparse for joinpoint's weighted least squares. "
        "Pool years or groups, or use "
        "segmented(family='poisson')"
    )
    response.fail_if_any(is_zero & (zero_excess[validator.codes] > 0), problem)


def prepare_for_least_squares(
    counts: FloatArray, exposure: FloatArray, starts: IndexArray, *, is_logged: bool, as_nci: bool
) -> tuple[FloatArray, FloatArray]:
    """Return the values to fit and their standard errors. They equal NCI's unless a count is under ``SMALL_COUNT``."""
    counts = np.round(counts).clip(0)
    values = counts.clip(0.5)
    errors = np.sqrt(values)
    is_small = counts < SMALL_COUNT
    if as_nci or not is_small.any():
        return values, errors
    series = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    if is_logged:
        # With the counts as weights, the residuals of their digammas average zero.
        corrected_values = np.exp(np.where(counts > 0, digamma(counts.clip(1)), _LOG_OF_ZERO))
        corrected_errors = corrected_values / np.sqrt(counts.clip(_WEIGHT_OF_ZERO))
    else:
        events, exposed = (sum_neighbours(array, series) for array in (counts, exposure))
        corrected_values = counts
        corrected_errors = np.sqrt(exposure * (events + 0.5) / np.where(exposed > 0, exposed, exposure))
    is_corrected = np.isin(series, series[is_small])
    return np.where(is_corrected, corrected_values, values), np.where(is_corrected, corrected_errors, errors)


def prepare_for_correlated_errors(
    counts: FloatArray, exposure: FloatArray, series: IndexArray, *, is_logged: bool
) -> tuple[FloatArray, FloatArray]:
    """Return the values to fit and their standard errors, with each variance taken at the running mean rate."""
    counts = np.round(counts).clip(0)
    means = exposure * (sum_window(counts, series) + 0.5) / sum_window(exposure, series)
    if not is_logged:
        return counts, np.sqrt(means)
    # For a Poisson count y, the mean of digamma(y + 1) exceeds the log of its mean by under exp(-mean) / mean.
    values = np.exp(digamma(counts + 1))
    return values, values / np.sqrt(means)
