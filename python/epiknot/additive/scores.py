"""Each row's score: the gradient of its weighted log-likelihood with respect to the linear predictors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from epiknot._core.additive import evaluate_log_density, evaluate_log_tails
from epiknot.additive.response import Intervals, Response
from epiknot.distributions.conditional import compute_log_interval_probability
from epiknot.frames import FloatArray


class _LogTail(NamedTuple):
    value: FloatArray
    gradient: FloatArray


def compute_row_scores(response: Response, eta: Sequence[FloatArray]) -> FloatArray:
    """Return the scores of a GAMLSS, with shape (predictor count, row count)."""
    scores = evaluate_log_density(
        response.kernel, response.y, eta, response.trials, derivatives=True
    ).gradient
    if response.censoring is not None:
        scores = np.where(
            np.isnan(response.y), _compute_interval_scores(response, response.censoring, eta), scores
        )
    if response.truncation is not None:
        scores = scores - _compute_interval_scores(response, response.truncation, eta)
    return scores if response.weights is None else scores * response.weights


def _compute_interval_scores(
    response: Response, intervals: Intervals, eta: Sequence[FloatArray]
) -> FloatArray:
    """Return the gradient of ln P(lower < Y <= upper)."""
    (start_lower, start_upper), (end_lower, end_upper) = (
        _compute_log_tails(response, bound, eta) for bound in intervals
    )
    log_probability = compute_log_interval_probability(
        (start_lower.value, start_upper.value), (end_lower.value, end_upper.value)
    )
    # Differencing the smaller pair of tails avoids cancellation.
    use_upper_tails = start_upper.value < end_lower.value
    scores = np.zeros_like(start_lower.gradient)
    for sign, upper, lower in ((1, start_upper, end_lower), (-1, end_upper, start_lower)):
        ratio = np.exp(np.where(use_upper_tails, upper.value, lower.value) - log_probability)
        gradient = np.where(use_upper_tails, upper.gradient, lower.gradient)
        scores += sign * ratio * np.where(ratio > 0, gradient, 0.0)
    return scores


def _compute_log_tails(
    response: Response, bound: FloatArray, eta: Sequence[FloatArray]
) -> tuple[_LogTail, _LogTail]:
    """Return ln P(Y <= bound) and ln P(Y > bound). ``bound`` may be infinite."""
    is_infinite = np.isinf(bound)
    points = np.where(is_infinite, np.nan, bound)
    tails = evaluate_log_tails(response.kernel, points, eta, response.trials, derivatives=True)
    for tail, empty_at in ((tails.lower, -np.inf), (tails.upper, np.inf)):
        tail.value[is_infinite] = tail.gradient[:, is_infinite] = 0.0
        tail.value[bound == empty_at] = -np.inf
    return _LogTail(tails.lower.value, tails.lower.gradient), _LogTail(
        tails.upper.value, tails.upper.gradient
    )
