"""Linear combinations of the estimates of a trend state, with their standard errors."""

from typing import NamedTuple

import numpy as np

from epiknot.frames import FloatArray, IndexArray
from epiknot.trend.state import TrendState


class Contrasts(NamedTuple):
    """Row i is the sum of ``weights[i]`` times the estimates at ``indices[i]`` of the series ``series[i]``."""

    series: IndexArray
    indices: IndexArray
    weights: FloatArray


def evaluate_contrasts(state: TrendState, contrasts: Contrasts) -> tuple[FloatArray, FloatArray]:
    """Return the estimate and the standard error of each contrast."""
    series, indices, weights = contrasts
    estimate = (weights * state.estimates[series[:, None], indices]).sum(axis=1)
    variance = np.zeros(len(series))
    for index, weight in zip(indices.T, weights.T, strict=True):
        products = weight[:, None] * weights
        terms = products * state.covariance[series[:, None], index[:, None], indices]
        variance += terms.sum(axis=1, where=products != 0)
    return estimate, np.sqrt(np.maximum(variance, 0))


def build_line_contrasts(
    state: TrendState, series: IndexArray, segment: IndexArray, x: FloatArray
) -> Contrasts:
    """Return the value at ``x`` of the line of each ``segment``."""
    weights = np.column_stack([np.ones(len(x)), x - state.edges[series, segment]])
    return Contrasts(series, 2 * segment[:, None] + np.arange(2), weights)


def subtract_contrasts(first: Contrasts, second: Contrasts) -> Contrasts:
    """Return ``first`` minus ``second``, which must have the same ``series``."""
    return Contrasts(
        first.series, np.hstack([first.indices, second.indices]), np.hstack([first.weights, -second.weights])
    )


def build_knot_contrasts(state: TrendState) -> tuple[Contrasts, FloatArray]:
    """Return, at each knot, the line before it minus the line after it, and the change in slope.

    To first order, the error of a continuous knot is that difference divided by the change in slope.
    """
    series, segment = np.nonzero(state.has_knot)
    knots = state.knots[series, segment]
    before = build_line_contrasts(state, series, segment, knots)
    after = build_line_contrasts(state, series, segment + 1, knots)
    return subtract_contrasts(before, after), state.slopes[series, segment + 1] - state.slopes[
        series, segment
    ]


def find_segments(state: TrendState, series: IndexArray, x: FloatArray) -> IndexArray:
    """Return the index of the segment that contains each ``x``. A knot belongs to the segment that it ends."""
    segment = np.zeros(len(x), dtype=np.int64)
    for knots in state.knots.T:
        segment += x > knots[series]
    return segment


def evaluate_predictor(
    state: TrendState, series: IndexArray, x: FloatArray, covariates: FloatArray
) -> FloatArray:
    """Return the linear predictor at each row of ``x`` and ``covariates``, without any offset."""
    segment = find_segments(state, series, x)
    distance = x - state.edges[series, segment]
    line = state.estimates[series, 2 * segment] + distance * state.slopes[series, segment]
    return np.asarray(line + np.einsum("ij,ij->i", covariates, state.covariate_coefficients[series]))


def compute_predictor_variance(
    state: TrendState, series: IndexArray, x: FloatArray, covariates: FloatArray
) -> FloatArray:
    """Return the model-based variance of :func:`evaluate_predictor`, with each row's segment taken as known."""
    segment = find_segments(state, series, x)
    intercept, slope = 2 * segment, 2 * segment + 1
    distance = x - state.edges[series, segment]
    slope_term = distance * state.covariance[series, slope, slope]
    slope_term += 2 * state.covariance[series, intercept, slope]
    variance = distance * slope_term + state.covariance[series, intercept, intercept]
    if covariates.size:
        if len(state) == 1:
            covariances = covariates @ state.covariance[0, state.covariate_indices]
        else:
            covariances = np.zeros((len(series), state.estimates.shape[1]))
            for index, values in enumerate(covariates.T, start=state.covariate_indices.start):
                covariances += values[:, None] * state.covariance[series, index]
        rows = np.arange(len(series))
        variance += np.einsum("ij,ij->i", covariates, covariances[:, state.covariate_indices])
        covariance = distance * covariances[rows, slope]
        covariance += covariances[rows, intercept]
        variance += 2 * covariance
    return np.asarray(np.maximum(variance, 0))


def compute_segment_fractions(state: TrendState, ranges: FloatArray) -> FloatArray:
    """Return the fraction of each series' range that lies in each of its segments."""
    return np.diff(np.clip(state.edges, ranges[:, :1], ranges[:, 1:]), axis=1) / np.diff(ranges, axis=1)
