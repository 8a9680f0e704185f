"""Weights for correlated errors, with each variance taken at a running mean and not at the noisy observation.

A weight made from the response covaries with its own error. Under AR(1) errors the resulting bias of the level is
multiplied by up to 1 / (1 - rho). A running mean covaries equally with neighbouring errors, which cancels that factor.
"""

import numpy as np

from epiknot.frames import FloatArray, IndexArray

_NEIGHBOUR_COUNT = 4


def sum_neighbours(values: FloatArray, series: IndexArray) -> FloatArray:
    """Return the sum over the nearest rows on each side within a series, without the row itself."""
    sums = np.zeros(len(values))
    for step in range(1, _NEIGHBOUR_COUNT + 1):
        is_same_series = series[step:] == series[:-step]
        sums[step:] += np.where(is_same_series, values[:-step], 0)
        sums[:-step] += np.where(is_same_series, values[step:], 0)
    return sums


def sum_window(values: FloatArray, series: IndexArray) -> FloatArray:
    """Return the sum over each row and its neighbours."""
    return values + sum_neighbours(values, series)


def remove_response_noise(sqrt_weight: FloatArray, response: FloatArray, series: IndexArray) -> FloatArray:
    """Return the square roots of the weights, ``root``, as they would be if ``z`` lay on its running mean.

    The variance function is log-linear in the response (Carroll and Ruppert 1988). Its slope is estimated for each
    series from the deviations about the running means: on the log scale it is 1/2 for a Poisson standard error, 1 for
    a constant one, and 0 for a constant relative one. Differences in precision that ``z`` does not explain are kept.
    """
    weights = sqrt_weight**2
    totals = sum_window(weights, series)
    noise, weight_noise = (
        values - sum_window(weights * values, series) / totals for values in (response, np.log(sqrt_weight))
    )
    squares = np.bincount(series, weights * noise**2)
    # Below this, the deviations of the response are rounding error.
    resolution = np.bincount(series, weights * (1e-12 * response) ** 2)
    slopes = np.bincount(series, weights * noise * weight_noise) / np.where(
        squares > resolution, squares, np.inf
    )
    # No weight moves outside the range of the given weights in its series.
    first_rows = np.flatnonzero(np.diff(series, prepend=-1))
    lowest, highest = (
        np.repeat(extreme.reduceat(sqrt_weight, first_rows), np.diff(first_rows, append=len(sqrt_weight)))
        for extreme in (np.minimum, np.maximum)
    )
    with np.errstate(over="ignore"):
        return np.clip(sqrt_weight * np.exp(-slopes[series] * noise), lowest, highest)
