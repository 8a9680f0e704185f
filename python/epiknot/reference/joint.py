"""The joint model by direct integration, one person at a time, and pattern-mixture imputation row by row."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special, stats

from epiknot.frames import FloatArray

# From times to the marker's mean, with a row for each value of the random effects.
type Path = Callable[[FloatArray], FloatArray]

_TIME_NODES, _TIME_WEIGHTS = np.polynomial.legendre.leggauss(12)


@dataclass(frozen=True)
class Person:
    """One person's data. ``design(t)`` gives the fixed and random columns of the underlying marker.

    ``cause`` counts from 1, with 0 for censoring. The hazard is smooth between the ``breaks``.
    """

    marker: FloatArray
    fixed: FloatArray
    random: FloatArray
    design: Callable[[FloatArray], tuple[FloatArray, FloatArray]]
    entry: float
    exit: float
    cause: int
    covariates: Any
    breaks: Sequence[float]


@dataclass(frozen=True)
class Parameters:
    """Each of ``log_hazards`` takes the person, the times, the marker's path and the random effects."""

    coefficients: FloatArray
    sigma: float
    covariance: FloatArray
    log_hazards: Sequence[Callable[[Person, FloatArray, Path, FloatArray], FloatArray]]


def time_rule(start: float, stop: float, breaks: Sequence[float]) -> tuple[FloatArray, FloatArray]:
    """Gauss-Legendre nodes and weights on each piece between the breaks."""
    edges = np.unique(
        [start, stop, *(breakpoint_time for breakpoint_time in breaks if start < breakpoint_time < stop)]
    )
    half = np.diff(edges)[:, None] / 2
    return (edges[:-1, None] + half * (_TIME_NODES + 1)).ravel(), (half * _TIME_WEIGHTS).ravel()


def slope(path: Path, times: FloatArray, step: float = 1e-5) -> FloatArray:
    """The path's slope, by a central difference."""
    return (path(times + step) - path(times - step)) / (2 * step)


def area(path: Path, starts: FloatArray, stops: FloatArray, breaks: Sequence[float]) -> FloatArray:
    """The path's mean over each interval."""
    rules = [
        time_rule(start, max(stop, start + 1e-9), breaks) for start, stop in zip(starts, stops, strict=True)
    ]
    return np.column_stack([path(times) @ weights / weights.sum() for times, weights in rules])


def _normal_rule(mean: FloatArray, covariance: FloatArray, size: int) -> tuple[FloatArray, FloatArray]:
    """Points, and the log weights that integrate a function of them against Lebesgue measure."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(size)
    grid = np.array(list(itertools.product(range(size), repeat=len(mean))))
    points = mean + nodes[grid] @ np.linalg.cholesky(covariance).T
    log_weights = np.log(weights / weights.sum())[grid].sum(axis=1)
    return points, log_weights - stats.multivariate_normal(mean, covariance).logpdf(points)


def _build_path(person: Person, parameters: Parameters, effects: FloatArray) -> Path:
    def path(times: FloatArray) -> FloatArray:
        fixed, random = person.design(times)
        return np.asarray(fixed @ parameters.coefficients + effects @ random.T)

    return path


def _evaluate_hazards(
    person: Person, parameters: Parameters, effects: FloatArray, times: FloatArray
) -> FloatArray:
    """By cause, value of the random effects, and time."""
    path, shape = _build_path(person, parameters, effects), (len(effects), len(times))
    return np.exp(
        [
            np.broadcast_to(log_hazard(person, times, path, effects), shape)
            for log_hazard in parameters.log_hazards
        ]
    )


def _integrate_hazards(
    person: Person, parameters: Parameters, effects: FloatArray, start: float, stop: float
) -> FloatArray:
    if stop <= start:
        return np.zeros(len(effects))
    times, weights = time_rule(start, stop, person.breaks)
    return np.asarray(_evaluate_hazards(person, parameters, effects, times).sum(axis=0) @ weights)


def weighted_effects(
    person: Person, parameters: Parameters, origin: float | None, size: int
) -> tuple[FloatArray, FloatArray]:
    """Values of the random effects, and the log of weight times joint density with the person's data."""
    prior = stats.multivariate_normal(np.zeros(len(parameters.covariance)), parameters.covariance)
    residuals = person.marker - person.fixed @ parameters.coefficients
    covariance = np.linalg.inv(
        np.linalg.inv(parameters.covariance) + person.random.T @ person.random / parameters.sigma**2
    )
    effects, logs = _normal_rule(
        covariance @ person.random.T @ residuals / parameters.sigma**2, covariance, size
    )
    logs += prior.logpdf(effects) + stats.norm.logpdf(
        residuals - effects @ person.random.T, 0, parameters.sigma
    ).sum(1)
    logs -= _integrate_hazards(
        person, parameters, effects, person.entry if origin is None else origin, person.exit
    )
    if person.cause:
        logs += np.log(
            _evaluate_hazards(person, parameters, effects, np.array([person.exit]))[person.cause - 1, :, 0]
        )
    return effects, logs


def log_likelihood(person: Person, parameters: Parameters, origin: float | None, size: int) -> float:
    """Given no event from ``origin`` to entry; with no origin, the random effects are normal at entry."""
    total = special.logsumexp(weighted_effects(person, parameters, origin, size)[1])
    if origin is not None:
        centre = np.zeros(len(parameters.covariance))
        effects, logs = _normal_rule(centre, parameters.covariance, size)
        logs += stats.multivariate_normal(centre, parameters.covariance).logpdf(effects)
        total -= special.logsumexp(
            logs - _integrate_hazards(person, parameters, effects, origin, person.entry)
        )
    return float(total)


def predict(
    person: Person, parameters: Parameters, origin: float | None, time: float, size: int
) -> tuple[float, FloatArray]:
    """The mean marker at ``time``, and each cause's cumulative incidence from the person's exit until then."""
    effects, logs = weighted_effects(person, parameters, origin, size)
    probabilities, (times, weights) = special.softmax(logs), time_rule(person.exit, time, person.breaks)
    free = np.exp(
        [-_integrate_hazards(person, parameters, effects, person.exit, node_time) for node_time in times]
    ).T
    risks = (_evaluate_hazards(person, parameters, effects, times) * free) @ weights @ probabilities
    return float(probabilities @ _build_path(person, parameters, effects)(np.array([time]))[:, 0]), risks


def impute(
    times: FloatArray,
    marker: FloatArray,
    exit: float,
    had_event: bool,
    draw: Callable[[int], float],
    delta: Callable[[float, float], float],
    floor: float = -np.inf,
    ceiling: float = np.inf,
) -> FloatArray:
    """One person's completed marker. ``draw(row)`` is the model's value, and ``delta(time, last seen)`` the rate."""
    completed, observed_times = marker.copy(), times[~np.isnan(marker)]
    for row, time in enumerate(times):
        followed = time < exit or (time == exit and not had_event)
        if len(observed_times) and time > observed_times.max() and followed:
            shifted = draw(row) + delta(time, observed_times.max()) * (time - observed_times.max())
            completed[row] = min(max(shifted, floor), ceiling)
    return completed
