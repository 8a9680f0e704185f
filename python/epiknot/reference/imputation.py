"""Imputation of one column by a categorical or a censored normal regression, with SciPy's general tools.

``design`` has a row for each row of the data and no intercept, and ``response`` is NaN where it is to be drawn.
"""

import numpy as np
from scipy import optimize, special

from epiknot.frames import BoolArray, FloatArray

PRIOR_SCALE, PRIOR_DF = 2.5, 7


def standardise_design(design: FloatArray, is_observed: BoolArray) -> FloatArray:
    """Centre each column, and divide it by its range if it has two values, else by twice its standard deviation."""
    observed = design[is_observed]
    scales = [np.ptp(column) if len(set(column)) == 2 else 2 * column.std() for column in observed.T]
    return (design - observed.mean(axis=0)) / scales


def compute_probabilities(design: FloatArray, intercepts: FloatArray, slopes: FloatArray) -> FloatArray:
    """Return (rows, levels) probabilities: multinomial for a matrix of ``slopes``, and ordinal for a vector.

    The ordinal model's ``intercepts`` are the levels' logits, up to a constant, where the linear predictor is 0.
    """
    if slopes.ndim == 2:
        return special.softmax(intercepts + design @ slopes, axis=1)
    cutpoints = special.logit(np.cumsum(special.softmax(intercepts))[:-1])
    return np.diff(special.expit(cutpoints - (design @ slopes)[:, None]), prepend=0, append=1)


def draw_level_probabilities(
    design: FloatArray, response: FloatArray, is_ordinal: bool, rng: np.random.Generator
) -> FloatArray:
    """Return the missing rows' probabilities of each observed level, for one weighted likelihood bootstrap draw."""
    is_observed = ~np.isnan(response)
    design = standardise_design(design, is_observed)
    levels, codes = np.unique(response[is_observed], return_inverse=True)
    weights = rng.standard_exponential(len(codes))
    # Every level has its own slopes, so a difference of two has the scale PRIOR_SCALE.
    scale = PRIOR_SCALE if is_ordinal else PRIOR_SCALE / np.sqrt(2)
    dimension = 1 if is_ordinal else len(levels) - 1
    prior_means = rng.normal(0, scale, design.shape[1] if is_ordinal else (design.shape[1], len(levels)))

    def split_parameters(parameters: FloatArray) -> tuple[FloatArray, FloatArray]:
        return parameters[: len(levels)], parameters[len(levels) :].reshape(prior_means.shape)

    def compute_loss(parameters: FloatArray) -> float:
        intercepts, slopes = split_parameters(parameters)
        probabilities = compute_probabilities(design[is_observed], intercepts, slopes)
        loglik = weights @ np.log(np.maximum(probabilities[np.arange(len(codes)), codes], 1e-300))
        deviations = (slopes - prior_means) / scale
        squares = deviations**2 if is_ordinal else len(levels) * deviations.var(axis=1)
        return float((PRIOR_DF + dimension) / 2 * np.log1p(squares / PRIOR_DF).sum() - loglik)

    mode = optimize.minimize(compute_loss, np.zeros(len(levels) + prior_means.size), tol=1e-2).x
    return compute_probabilities(design[~is_observed], *split_parameters(mode))


def draw_censored_normal(
    design: FloatArray,
    response: FloatArray,
    lower: FloatArray,
    upper: FloatArray,
    draw_count: int,
    rng: np.random.Generator,
) -> FloatArray:
    """Return (draws, missing rows) successive values of a Gibbs sampler with flat priors on beta and log sigma.

    ``lower`` and ``upper`` have a bound, which may be infinite, for each missing row.
    """
    is_missing = np.isnan(response)
    matrix = np.column_stack([np.ones(len(design)), design])
    covariance = np.linalg.inv(matrix.T @ matrix)
    completed = np.where(is_missing, np.nanmean(response), response)
    draws = []
    for _ in range(100 + draw_count):
        estimate = covariance @ matrix.T @ completed
        residual_squares = np.sum((completed - matrix @ estimate) ** 2)
        sigma = np.sqrt(residual_squares / rng.chisquare(len(matrix) - len(estimate)))
        mu = matrix[is_missing] @ rng.multivariate_normal(estimate, sigma**2 * covariance)
        limits = (lower - mu) / sigma, (upper - mu) / sigma
        completed[is_missing] = mu + sigma * special.ndtri(rng.uniform(*special.ndtr(limits)))
        draws.append(completed[is_missing])
    return np.array(draws[100:])
