"""Chained equations for numeric columns, with a least-squares fit from scratch at every visit."""

import numpy as np

from epiknot.frames import FloatArray


def draw_column(
    design: FloatArray, response: FloatArray, method: str, rng: np.random.Generator
) -> FloatArray:
    """Return a draw for each NaN of ``response``. ``residual`` has a linear mean, no transformation and no rounding."""
    is_missing = np.isnan(response)
    x, y, x_missing = design[~is_missing], response[~is_missing], design[is_missing]
    weights = rng.exponential(size=len(y)) if method == "residual" else np.ones(len(y))
    inverse = np.linalg.inv(x.T @ (weights[:, None] * x))
    estimate = inverse @ x.T @ (weights * y)
    fitted = x @ estimate
    if method == "residual":
        means = x_missing @ estimate
        donors = _draw_donors(fitted, means, weights, 10, rng)
        return means + (y - fitted)[donors]
    sd = np.sqrt(np.sum((y - fitted) ** 2) / rng.chisquare(len(y) - len(estimate)))
    means = x_missing @ rng.multivariate_normal(estimate, sd**2 * inverse)
    return rng.normal(means, sd) if method == "normal" else y[_draw_donors(fitted, means, weights, 5, rng)]


def _draw_donors(
    fitted: FloatArray, means: FloatArray, weights: FloatArray, donor_count: int, rng: np.random.Generator
) -> list[int]:
    nearest = np.argsort(np.abs(means[:, None] - fitted), axis=1)[:, :donor_count]
    return [rng.choice(donors, p=weights[donors] / weights[donors].sum()) for donors in nearest]


def run_chain(data: FloatArray, method: str, iteration_count: int, rng: np.random.Generator) -> FloatArray:
    """Return a completed copy of the (rows, columns) array ``data``."""
    is_missing = np.isnan(data)
    completed = data.copy()
    targets = np.flatnonzero(is_missing.any(axis=0))
    for target in targets:
        rows = is_missing[:, target]
        completed[rows, target] = rng.choice(data[~rows, target], rows.sum())
    for _ in range(iteration_count):
        for target in targets:
            design = np.column_stack([np.ones(len(data)), np.delete(completed, target, axis=1)])
            completed[is_missing[:, target], target] = draw_column(design, data[:, target], method, rng)
    return completed
