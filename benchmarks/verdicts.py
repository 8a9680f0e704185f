"""Table cells for the simulations of defaults. A failure is marked FAILS, and fails the whole run.

A figure fails when it lies more than three Monte Carlo errors past its promise: a level above alpha, a coverage
under 95%, or a bias beyond a tenth of the estimate's standard deviation.
"""

import math

import numpy as np

from .measure import format_proportion

MARK = "FAILS"
_ERRORS = 3


def _mark_failure(text, failed):
    return f"{text} {MARK}" if failed else text


def _is_over(rate, promised, count):
    return rate > promised + _ERRORS * math.sqrt(promised * (1 - promised) / count)


def format_level(rejections, alpha=0.05):
    """The percentage of true null hypotheses rejected."""
    return _mark_failure(format_proportion(rejections), _is_over(np.mean(rejections), alpha, len(rejections)))


def format_coverage(hits, nominal=0.95):
    """The percentage of intervals that hold the truth."""
    return _mark_failure(format_proportion(hits), _is_over(1 - np.mean(hits), 1 - nominal, len(hits)))


def format_bias(estimates, truth):
    """The mean error, in standard deviations of the estimate."""
    size, error = np.mean(np.subtract(estimates, truth)) / np.std(estimates, ddof=1), len(estimates) ** -0.5
    return _mark_failure(f"{size:.2f} ± {error:.2f}", abs(size) > 0.1 + _ERRORS * error)
