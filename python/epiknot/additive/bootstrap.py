"""Coefficient draws by the Bayesian bootstrap (Rubin 1981), which unlike resampling never drops a rare level."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from epiknot.additive.coefficients import iterate_penalties
from epiknot.additive.sandwich import get_model_based
from epiknot.additive.state import AdditiveState, Refitter
from epiknot.errors import ConvergenceError
from epiknot.frames import FloatArray
from epiknot.parallel import map_chunks
from epiknot.seeds import create_generator

if TYPE_CHECKING:
    from concurrent.futures import Executor

_MAX_ATTEMPTS = 5


def draw_bootstrap_coefficients(
    state: AdditiveState, m: int, seed: int, executor: Executor | None
) -> list[FloatArray]:
    """Return the coefficients of ``m`` refits, each perturbed by a draw from the penalties' prior."""
    return map_chunks(_draw_replicates, (state, seed), range(m), executor)


def _draw_replicates(shared: tuple[AdditiveState, int], indices: Sequence[int]) -> list[FloatArray]:
    state, seed = shared
    refit = state.create_refitter()
    posterior = get_model_based(state.estimates).condition_on(state.divergent_indices)
    draws = []
    for index in indices:
        generator = create_generator(seed, 1, index)
        coefficients = _refit_until_converged(state, refit, generator)
        draws.append(coefficients + posterior.solve(_draw_penalty_gradient(state, generator)))
    return draws


def _refit_until_converged(
    state: AdditiveState, refit: Refitter, generator: np.random.Generator
) -> FloatArray:
    for _ in range(_MAX_ATTEMPTS):
        if (estimates := refit(_draw_weights(state, generator))).converged:
            return estimates.coefficients
    raise ConvergenceError(
        f"The {state.family.name} model did not converge on {_MAX_ATTEMPTS} consecutive bootstrap samples. "
        "Simplify it, or use method='posterior'."
    )


def _draw_weights(state: AdditiveState, generator: np.random.Generator) -> FloatArray:
    """Return bootstrap weights from one exponential variate for each sampled unit."""
    rows = max(state.rows.values(), key=len)
    weights = np.ones(len(rows)) if state.outcome.weights is None else state.outcome.weights[rows]
    if state.has_sampling_weights:
        return weights * generator.standard_exponential(len(weights))
    return generator.standard_gamma(weights)


def _draw_penalty_gradient(state: AdditiveState, generator: np.random.Generator) -> FloatArray:
    """Draw from N(0, S), with S the penalty matrix: the posterior variance that reweighting rows omits."""
    gradient = np.zeros(len(state.estimates.coefficients))
    for entry, smoothing in zip(iterate_penalties(state), np.exp(state.estimates.log_smoothing), strict=True):
        # Each penalty is a sum of squared differences between neighbours, plus a ridge.
        penalty = entry.penalty
        size = len(entry.indices)
        values = smoothing * penalty.values
        is_pair = penalty.rows != penalty.columns
        first, second = penalty.rows[is_pair], penalty.columns[is_pair]
        ridge = np.bincount(penalty.rows, values, size) + np.bincount(second, values[is_pair], size)
        noise = np.sqrt(-values[is_pair]) * generator.standard_normal(len(first))
        gradient[entry.indices] += np.bincount(first, noise, size) - np.bincount(second, noise, size)
        gradient[entry.indices] += np.sqrt(ridge.clip(0)) * generator.standard_normal(size)
    return gradient
