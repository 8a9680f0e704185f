"""Approximate tests that a whole term is zero. Each gives a chi-square and its degrees of freedom."""

import math
from dataclasses import replace

import numpy as np

from epiknot._core.additive import Posterior
from epiknot.additive.posterior import PenalisedEstimates, get_covariance_block
from epiknot.additive.terms.blocks import Block, Penalty
from epiknot.errors import ConvergenceError
from epiknot.frames import FloatArray, IndexArray

_MAX_DENSE_SIZE = 100
_MAX_TABLE_ROW_COUNT = 2000


def compute_wald_statistic(posterior: Posterior, coefficients: FloatArray, indices: IndexArray) -> float:
    """Return b' V^-1 b for the coefficients at ``indices``."""
    values, variances = coefficients[indices], posterior.get_covariances(indices, indices)
    if len(indices) <= _MAX_DENSE_SIZE:
        scales = np.sqrt(variances)
        correlation = get_covariance_block(posterior, indices, indices) / np.outer(scales, scales)
        return float(values / scales @ np.linalg.lstsq(correlation, values / scales, rcond=None)[0])
    # V^-1 b is the Lagrange multiplier that constrains the coefficients to b, here by a quadratic penalty.
    constraint_precision, right_side = 1e8 / variances, np.zeros(len(coefficients))
    right_side[indices] = constraint_precision * values
    constrained = posterior.add_precision(indices, indices, constraint_precision).solve(right_side)[indices]
    return float(values @ (constraint_precision * (values - constrained)))


def compute_curve_test(
    estimates: PenalisedEstimates,
    indices: IndexArray,
    block: Block,
    span: slice,
    penalty: Penalty,
    smoothing: float,
) -> tuple[float, float]:
    """Test the curve's fitted values in their leading eigenvectors (Wood 2013, with an integer rank)."""
    covariance = estimates.get_covariance(indices, indices)
    roughness = np.zeros(len(indices))
    roughness[penalty.rows - span.start] = smoothing * penalty.values
    influence = np.eye(len(indices)) - covariance * roughness
    rank = min(
        len(indices), max(1, math.ceil(2 * np.trace(influence) - np.sum(influence * influence.T) - 0.05))
    )
    # Only this curve's columns are formed: a term with by= can have thousands of others.
    assert block.transform is not None
    curve_block = replace(block, transform=block.transform[:, span])
    triangular_factor = np.asarray(np.linalg.qr(_build_weighted_rows(curve_block), mode="r"))
    variances, directions = np.linalg.eigh(triangular_factor @ covariance @ triangular_factor.T)
    rank = min(rank, int(np.sum(variances > 1e-12 * variances[-1])))
    scores = directions[:, -rank:].T @ triangular_factor @ estimates.coefficients[indices]
    return float(np.sum(scores**2 / variances[-rank:])), rank


def _build_weighted_rows(block: Block) -> FloatArray:
    """Return a matrix whose cross product approximates that of the basis, from a systematic sample of rows."""
    counts = block.count_rows()
    if len(counts) <= _MAX_TABLE_ROW_COUNT:
        return block.to_dense(np.arange(len(counts))) * np.sqrt(counts)[:, None]
    order = np.argsort(
        block.starts + (block.values[:, 2] + block.values[:, 3]) / (1 + np.abs(block.values).sum(1))
    )
    target_ranks = (np.arange(_MAX_TABLE_ROW_COUNT) + 0.5) * len(block.codes) / _MAX_TABLE_ROW_COUNT
    return block.to_dense(order[np.searchsorted(np.cumsum(counts[order]), target_ranks)])


def compute_variance_test(
    estimates: PenalisedEstimates, indices: IndexArray, penalty: Penalty, smoothing: float
) -> tuple[float, float]:
    """Test H0: the variance of the area or group effects is zero.

    Under H0, the Wald statistic is a sum of chi-squares weighted by each direction's degrees of
    freedom. It is shifted and scaled to the one chi-square with the same three moments. The fit's own
    smoothing adapts to the noise and would reject too often, so the test sets one that depends on the design alone.
    """
    rows, columns = indices[penalty.rows], indices[penalty.columns]
    entries = penalty.values * np.where(rows == columns, 1, 2)

    def evaluate_smoothing(weight: float) -> tuple[Posterior, float]:
        posterior = estimates.posterior.add_precision(rows, columns, (weight - smoothing) * penalty.values)
        return posterior, penalty.rank - weight * float(entries @ posterior.get_covariances(rows, columns))

    weight, target = smoothing, min(math.sqrt(penalty.rank), penalty.rank / 4)
    (posterior, edf), step_scale = evaluate_smoothing(weight), 1.0
    for _ in range(16):
        log_ratio = math.log(max(edf, 1e-6) / target)
        if abs(log_ratio) < 0.03:
            break
        trial = weight * math.exp(step_scale * max(log_ratio * (1.25 if edf > 0.1 else 1), -7))
        try:
            trial_result = evaluate_smoothing(trial)
        except ConvergenceError:
            # In a small sample, less smoothing can make the information indefinite.
            step_scale /= 2
            continue
        # Areas without data can leave fewer degrees of freedom than were aimed at.
        if edf > 0.1 and trial_result[1] < 1.1 * edf and trial < 0.7 * weight:
            break
        weight, (posterior, edf) = trial, trial_result
    if edf < 1e-4:
        return math.nan, math.nan
    # Each weight f is w / (w + smoothing), so the derivatives of smoothing times their sum give those of f^2 and f^3.
    first_difference, second_difference = (
        factor * evaluate_smoothing(factor * weight)[1] - edf for factor in (1.01, 1.02)
    )
    second_derivative = (second_difference - 2 * first_difference) / 0.01**2
    squares = max(first_difference / 0.01 - 0.005 * second_derivative, edf**2 / penalty.rank)
    cubes = min(max(squares + second_derivative / 2, squares**2 / edf), squares**1.5)
    penalty_gradient, beta, is_off_diagonal = (
        np.zeros(len(estimates.coefficients)),
        estimates.coefficients,
        rows != columns,
    )
    np.add.at(penalty_gradient, rows, penalty.values * beta[columns])
    np.add.at(penalty_gradient, columns[is_off_diagonal], (penalty.values * beta[rows])[is_off_diagonal])
    shifted = beta - (weight - smoothing) * posterior.solve(penalty_gradient)
    df = squares**3 / cubes**2
    return max((compute_wald_statistic(posterior, shifted, indices) - edf) * squares / cubes + df, 0.0), df
