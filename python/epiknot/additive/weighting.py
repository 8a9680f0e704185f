"""The scale of sampling weights, and the terms that they exclude."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from epiknot.additive.response import Outcome
from epiknot.errors import OptionError
from epiknot.formulas.parsing import Formula
from epiknot.frames import IndexArray


def reject_random_effects(parsed: Sequence[Formula]) -> None:
    """Row-level sampling weights bias variance components (Pfeffermann et al. 1998)."""
    for call in (call for formula in parsed for call in formula.specials):
        if call.function in ("re", "mrf"):
            raise OptionError(
                f"sampling_weights= cannot be combined with {call.label}: the variance of a random effect needs "
                "a weight for each stage of sampling, and the sandwich covariance assumes independent rows. "
                f"Use the fixed effect C({call.arguments[0]}), or omit sampling_weights= and add the design "
                "variables as covariates."
            )


def normalise_sampling_weights(outcome: Outcome, rows: IndexArray) -> Outcome:
    """Scale the weights so that their sum over ``rows`` is Kish's effective sample size.

    The sum then equals the sum of squares, so the curvature of the weighted log-likelihood estimates the
    variance of its score if the weights are uninformative. Smoothing selection, Akaike weights and
    convergence tolerances all assume that scale.
    """
    if outcome.weights is None:
        return outcome
    weights = outcome.weights / outcome.weights[rows].max()
    return replace(outcome, weights=weights * (weights[rows].sum() / np.square(weights[rows]).sum()))
