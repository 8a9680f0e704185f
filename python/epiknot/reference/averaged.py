"""The posterior that averages over joinpoint models, by enumeration of every set of knots of a short series."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import comb, ndtr, softmax, stdtr

from epiknot.frames import FloatArray

RHO_PRIOR = {0.0: 0.2} | {step / 10: 0.8 / 9 for step in range(1, 10)}


@dataclass(frozen=True)
class Mixture:
    """The posterior of a linear function of the curve. Given its component and phi, it is normal."""

    log_weights: FloatArray
    """Without the factor that depends on phi."""
    means: FloatArray
    unit_variances: FloatArray
    sses: FloatArray
    df: int
    has_dispersion_floor: bool

    def compute_cdf(self, value: float) -> float:
        """Return the probability of at most ``value``."""
        scores = (value - self.means) / np.sqrt(self.unit_variances)
        if not self.has_dispersion_floor:
            weights = softmax(self.log_weights - self.df / 2 * np.log(self.sses))
            return float(weights @ stdtr(self.df, scores / np.sqrt(self.sses / self.df)))
        phi = np.exp(np.arange(0.05, 10, 0.1))[:, None]
        weights = softmax(self.log_weights - self.df / 2 * np.log(phi) - self.sses / (2 * phi))
        return float(np.sum(weights * ndtr(scores / np.sqrt(phi))))


def build_whitening(sd: FloatArray, rho: float) -> FloatArray:
    """Return the matrix that divides each quasi-difference by its standard deviation."""
    variances = sd[1:] ** 2 + rho**2 * sd[:-1] ** 2 - 2 * rho**2 * sd[1:] * sd[:-1]
    differences = np.eye(len(sd)) - rho * np.eye(len(sd), k=-1)
    return np.asarray(differences / np.sqrt(np.r_[sd[0] ** 2, variances])[:, None])


def enumerate_posterior(
    x: FloatArray,
    z: FloatArray,
    contrast: dict[float, float],
    knot_sets: Iterable[Sequence[float]],
    *,
    se: FloatArray | None = None,
    rho: float | None = None,
    jump: float | None = None,
    candidate_count: int | None = None,
) -> Mixture:
    """Return the posterior of the sum of ``weight * curve(location)`` over the items of ``contrast``.

    ``knot_sets`` are subsets of ``candidate_count`` locations, which by default are the interior values of x.
    """
    row_count = len(x)
    sd = np.ones(row_count) if se is None else se
    spacing = np.ptp(x) / (row_count - 1)
    edges = np.linspace(np.log(270 / row_count**3), np.log(1e12), 61)
    log_g = (edges[1:] + edges[:-1]) / 2
    log_g_prior = -0.5 * np.maximum(log_g - np.log(1000), 0)
    prior_variances = np.exp(log_g) / np.mean(sd**-2) / spacing**2
    base_count = 2 if jump is None else 3

    def build_design(at: FloatArray, knots: Sequence[float]) -> FloatArray:
        step = [] if jump is None else [at > jump]
        return np.column_stack(
            [np.ones(len(at)), at - x[0], *step, *(np.maximum(at - knot, 0) for knot in knots)]
        )

    components = []
    for knots in knot_sets:
        count = len(knots)
        log_knot_prior = np.log(0.8**count / comb(candidate_count or row_count - 2, count))
        weights = np.array(list(contrast.values())) @ build_design(np.array(list(contrast)), knots)
        penalties = np.diag([0.0] * base_count + [1.0] * count) / prior_variances[:, None, None]
        for value, probability in (RHO_PRIOR if rho is None else {rho: 1.0}).items():
            whitening = build_whitening(sd, value)
            design, response = whitening @ build_design(x, knots), whitening @ (z - z[0])
            covariances = np.linalg.inv(design.T @ design + penalties)
            coefficients = covariances @ (design.T @ response)
            sses = ((response - coefficients @ design.T) ** 2).sum(axis=1)
            sses += (coefficients[:, base_count:] ** 2).sum(axis=1) / prior_variances
            log_weights = (
                log_knot_prior + log_g_prior + np.log(probability) + np.log(np.diag(whitening)).sum()
            )
            log_weights += (np.linalg.slogdet(covariances)[1] - count * np.log(prior_variances)) / 2
            means = coefficients @ weights + z[0] * weights[0]
            components.append([log_weights, means, covariances @ weights @ weights, sses])
    log_weights, means, variances, sses = np.concatenate(components, axis=1)
    return Mixture(log_weights, means, variances, sses, row_count - base_count, se is not None)
