"""Posterior draws of a fit's coefficients, one for each imputed data set."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

import numpy as np

from epiknot._core.additive import Posterior
from epiknot.additive.posterior import PenalisedEstimates
from epiknot.additive.sandwich import get_model_based
from epiknot.frames import FloatArray, IndexArray
from epiknot.seeds import create_generator

_PILOT_DRAW_COUNT = 12
_MAX_PROPOSAL_COUNT = 100
_MAX_LOG_RATIO_DEFICIT = 20
_INVERSE_GOLDEN_RATIO = (5**0.5 - 1) / 2


def draw_posterior_coefficients(
    fits: Sequence[PenalisedEstimates],
    probabilities: FloatArray,
    penalised_loglik: Callable[[FloatArray], float] | None,
    fixed_indices: IndexArray,
    m: int,
    seed: int,
) -> Iterator[FloatArray]:
    """Yield ``m`` draws from a mixture of the ``fits``' normal approximations, with ``fixed_indices`` at their
    estimates.

    Where a shape parameter is weakly identified, the likelihood is far from quadratic and the approximation proposes
    values of negligible posterior density. So rejection sampling accepts each proposal with probability equal to the
    ratio of the posterior to the approximation, capped at 1. Without ``penalised_loglik``, all are accepted. With
    sampling weights, the ratio uses the model-based proposal, since the pseudo-likelihood has that curvature, and the
    draw is the same white noise with the sandwich covariance.
    """

    @cache
    def get_approximation(component: int) -> tuple[Posterior, Posterior, FloatArray, float]:
        fit = fits[component]
        model_based = get_model_based(fit)
        proposal = model_based.condition_on(fixed_indices)
        target = proposal if fit is model_based else fit.condition_on(fixed_indices)
        return (
            proposal,
            target,
            fit.coefficients,
            penalised_loglik(fit.coefficients) if penalised_loglik else 0.0,
        )

    def draw_proposal(component: int, generator: np.random.Generator) -> tuple[float, FloatArray]:
        posterior, target, mode, max_log_posterior = get_approximation(component)
        noise = generator.standard_normal(len(mode))
        noise[fits[component].precision.permutation[fixed_indices]] = 0.0
        draw = mode + posterior.unwhiten(noise)
        log_ratio = (
            penalised_loglik(draw) - max_log_posterior + float(np.sum(noise**2)) / 2
            if penalised_loglik
            else 0.0
        )
        if target is not posterior:
            draw = mode + target.unwhiten(noise)
        return (log_ratio if np.isfinite(log_ratio) else -np.inf), draw

    # With thousands of areas every ratio is far below 1, so the envelope is the pilot's upper quartile.
    pilot = create_generator(seed, 0)
    ratios = sorted(draw_proposal(int(np.argmax(probabilities)), pilot)[0] for _ in range(_PILOT_DRAW_COUNT))
    log_envelope = max(ratios[3 * _PILOT_DRAW_COUNT // 4], -0.01 * len(fits[0].coefficients))
    for index, component in enumerate(sample_mixture_indices(probabilities, m, pilot.random()).tolist()):
        generator = create_generator(seed, 1, index)
        # If every proposal is far below the envelope, the mode is used instead.
        best = log_envelope - _MAX_LOG_RATIO_DEFICIT, fits[component].coefficients
        for _ in range(_MAX_PROPOSAL_COUNT):
            proposal = draw_proposal(component, generator)
            if proposal[0] - log_envelope > -generator.standard_exponential():
                best = proposal
                break
            best = max(best, proposal, key=lambda pair: pair[0])
        yield best[1]


def sample_mixture_indices(probabilities: FloatArray, m: int, offset: float) -> IndexArray:
    """Return ``m`` component indices from a low-discrepancy sequence, so that a small ``m`` covers every mode."""
    return np.searchsorted(np.cumsum(probabilities)[:-1], (offset + np.arange(m) * _INVERSE_GOLDEN_RATIO) % 1)
