"""GAMLSS with SciPy's distributions, dense matrices and numerical derivatives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg, stats
from scipy.interpolate import BSpline

from epiknot.distributions.families import Family, apply_inverse_link
from epiknot.frames import FloatArray
from epiknot.reference import truncated

RowLoglik = Callable[[FloatArray], FloatArray]


class _BoxCox(truncated.BoxCox):
    def _compute_normal_score(self, y: Any) -> FloatArray:
        return np.expm1(self.nu * np.log(y / self.mu)) / (self.nu * self.sigma)

    def sf(self, y: Any) -> FloatArray:
        with np.errstate(divide="ignore"):
            return self.z.sf(self._compute_normal_score(np.maximum(y, 0)))

    def logpdf(self, y: Any) -> FloatArray:
        return (
            self.z.logpdf(self._compute_normal_score(y))
            + self.nu * np.log(y / self.mu)
            - np.log(y * self.sigma)
        )


def distribution(family: Family, eta: Any, trials: Any = 1) -> Any:
    """SciPy's distribution, for a row of ``eta`` for each parameter."""
    mu, *others = (
        apply_inverse_link(link, predictor) for link, predictor in zip(family.links, eta, strict=True)
    )
    if family.name == "binomial":
        return stats.binom(trials, mu)
    if family.name == "poisson":
        return stats.poisson(mu)
    if family.name == "negative_binomial":
        return stats.nbinom(1 / others[0], 1 / (1 + others[0] * mu))
    return _BoxCox(mu, *others) if family.name == "bccg" else truncated.distribution(family.name, mu, *others)


def row_loglik(
    family: Family,
    y: FloatArray,
    *,
    trials: Any = 1,
    weights: Any = 1.0,
    bounds: tuple[Any, Any] | None = None,
    truncation: tuple[Any, Any] | None = None,
) -> RowLoglik:
    """Each row's log-likelihood as a function of the predictors. Bounds are inclusive."""

    def compute_log_interval_probability(response_distribution: Any, lower: Any, upper: Any) -> FloatArray:
        lower = np.ceil(lower) - 1 if family.discrete else lower
        with np.errstate(divide="ignore", invalid="ignore"):
            below = response_distribution.cdf(lower)
            return np.log(
                np.where(
                    below < 0.5,
                    response_distribution.cdf(upper) - below,
                    response_distribution.sf(lower) - response_distribution.sf(upper),
                )
            )

    def loglik(eta: FloatArray) -> FloatArray:
        response_distribution = distribution(family, eta, trials)
        values = response_distribution.logpmf(y) if family.discrete else response_distribution.logpdf(y)
        if bounds is not None:
            values = np.where(
                np.isnan(y), compute_log_interval_probability(response_distribution, *bounds), values
            )
        return weights * (
            values
            if truncation is None
            else values - compute_log_interval_probability(response_distribution, *truncation)
        )

    return loglik


def derivatives(loglik: RowLoglik, eta: FloatArray, step: float = 2e-3) -> tuple[FloatArray, FloatArray]:
    """Each row's gradient and Hessian, by central differences with one Richardson step."""

    def compute_differences(h: float) -> tuple[FloatArray, FloatArray]:
        moves = h * np.eye(len(eta))[:, :, None]
        gradient = [(loglik(eta + a) - loglik(eta - a)) / (2 * h) for a in moves]
        hessian = np.empty((len(eta), *eta.shape))
        for i, j in zip(*np.tril_indices(len(eta)), strict=True):
            along, across = moves[i] + moves[j], moves[i] - moves[j]
            corners = loglik(eta + along) + loglik(eta - along) - loglik(eta + across) - loglik(eta - across)
            hessian[i, j] = hessian[j, i] = corners / (4 * h * h)
        return np.array(gradient), hessian

    (fine_gradient, fine_hessian), (gradient, hessian) = (
        compute_differences(step / 2),
        compute_differences(step),
    )
    return (4 * fine_gradient - gradient) / 3, (4 * fine_hessian - hessian) / 3


@dataclass(frozen=True)
class Term:
    """Columns of a predictor, with their penalty if they have one."""

    matrix: FloatArray
    penalty: FloatArray | None = None


def _centre_term(matrix: FloatArray, penalty: FloatArray) -> Term:
    free = linalg.null_space(matrix.sum(axis=0, keepdims=True))
    return Term(matrix @ free, free.T @ penalty @ free)


def spline(x: FloatArray, size: int = 20, rows: Any = True) -> Term:
    """A P-spline that sums to zero over the chosen ``rows``, and is zero on the others."""
    low, high = x.min() - 0.001 * np.ptp(x), x.max() + 0.001 * np.ptp(x)
    knots = low + (high - low) / (size - 3) * np.arange(-3, size + 1)
    compute_differences = np.diff(np.eye(size), 2, axis=0)
    basis = BSpline.design_matrix(x, knots, 3).toarray()
    return _centre_term(basis * np.reshape(rows, (-1, 1)), compute_differences.T @ compute_differences)


def field(area: Any, adjacency: FloatArray) -> Term:
    """A Markov random field on a connected map, for areas numbered from 0."""
    return _centre_term(np.eye(len(adjacency))[area], np.diag(adjacency.sum(axis=1)) - adjacency)


def intercepts(group: Any) -> Term:
    """Random intercepts, for groups numbered from 0."""
    return Term(np.eye(group.max() + 1)[group], np.eye(group.max() + 1))


@dataclass(frozen=True)
class Fit:
    """``eta`` and ``eta_se`` have a row for each predictor."""

    coefficients: FloatArray
    covariance: FloatArray
    smoothing: FloatArray
    loglik: float
    edf: float
    eta: FloatArray
    eta_se: FloatArray


def fit(
    loglik: RowLoglik,
    predictors: Sequence[Sequence[Term]],
    eta: FloatArray,
    smoothing: Sequence[float] | None = None,
) -> Fit:
    """Newton's method from the predictors ``eta``; smoothing not given comes from Fellner-Schall updates."""
    terms = [term for predictor in predictors for term in predictor]
    full_design = linalg.block_diag(
        *(np.hstack([term.matrix for term in predictor]) for predictor in predictors)
    )
    design = full_design.reshape(len(predictors), -1, full_design.shape[1])
    zeros = [np.zeros((term.matrix.shape[1],) * 2) for term in terms]
    penalties = [
        linalg.block_diag(*zeros[:index], term.penalty, *zeros[index + 1 :])
        for index, term in enumerate(terms)
        if term.penalty is not None
    ]
    ranks = np.array([np.linalg.matrix_rank(penalty) for penalty in penalties])
    weights = np.ones(len(penalties)) if smoothing is None else np.array(smoothing)
    beta = np.linalg.lstsq(full_design, eta.ravel(), rcond=None)[0]

    def sum_penalties(weights: FloatArray) -> FloatArray:
        return sum(
            (w * penalty for w, penalty in zip(weights, penalties, strict=True)), np.zeros((len(beta),) * 2)
        )

    def compute_objective(beta: FloatArray) -> float:
        return float(loglik(design @ beta).sum() - beta @ sum_penalties(weights) @ beta / 2)

    for _ in range(200):
        slopes, curvatures = derivatives(loglik, design @ beta)
        gradient = full_design.T @ slopes.ravel()
        information = -full_design.T @ np.einsum("ijr,jrc->irc", curvatures, design).reshape(
            full_design.shape
        )
        smoothing_gradient = np.zeros(len(penalties))
        for _ in range(50 if smoothing is None and penalties else 0):
            covariance = np.linalg.inv(information + sum_penalties(weights))
            ahead = covariance @ (information @ beta + gradient)
            edf = ranks - weights * [np.sum(covariance * penalty) for penalty in penalties]
            roughness = np.array([ahead @ penalty @ ahead for penalty in penalties])
            smoothing_gradient = (edf - weights * roughness) / 2
            weights = np.minimum(np.abs(edf) / roughness, 1e9)
        values, vectors = np.linalg.eigh(information + sum_penalties(weights))
        covariance = vectors / np.abs(values) @ vectors.T
        step = covariance @ (slope := gradient - sum_penalties(weights) @ beta)
        if step @ slope < 1e-10 and values[0] > 0 and np.all(np.abs(smoothing_gradient) < 1e-4):
            se = np.sqrt(np.einsum("irc,irc->ir", design @ covariance, design))
            edf = float(np.sum(covariance * information))
            return Fit(beta, covariance, weights, float(loglik(design @ beta).sum()), edf, design @ beta, se)
        with np.errstate(all="ignore"):
            while not compute_objective(beta + step) >= compute_objective(beta) - 1e-9:
                step = step / 2
        beta = beta + step
    raise ArithmeticError("The reference fit did not converge.")
