"""A log-linear broken line for interval-censored counts, by a general-purpose optimiser."""

from collections.abc import Sequence

import numpy as np
from scipy import optimize, special, stats

from epiknot.frames import FloatArray


def fit_censored_line(
    x: FloatArray,
    lower: FloatArray,
    upper: FloatArray,
    exposure: FloatArray,
    knots: Sequence[float] = (),
    *,
    overdispersed: bool = False,
) -> tuple[FloatArray, float]:
    """Return the slope of each segment and the maximum log-likelihood of counts between ``lower`` and ``upper``."""
    span = np.ptp(x)
    design = np.column_stack([np.ones(len(x)), x - x.mean(), *(np.maximum(x - knot, 0) for knot in knots)])
    design[:, 1:] /= span
    counts = lower[:, None] + np.arange((upper - lower).max() + 1)

    def compute_loss(parameters: FloatArray) -> float:
        mean = (exposure / exposure.mean() * np.exp(design @ parameters[: design.shape[1]]))[:, None]
        if overdispersed:
            size = np.exp(-parameters[-1])
            terms = stats.nbinom.logpmf(counts, size, size / (size + mean))
        else:
            terms = special.xlogy(counts, mean) - mean - special.gammaln(counts + 1)
        return float(-special.logsumexp(np.where(counts <= upper[:, None], terms, -np.inf), axis=1).sum())

    start = np.r_[np.log(upper.mean()), np.zeros(design.shape[1] - 1), [-1.0] * overdispersed]
    result = optimize.minimize(compute_loss, start, method="BFGS", jac="3-point")
    return np.cumsum(result.x[1 : design.shape[1]]) / span, -float(result.fun)
