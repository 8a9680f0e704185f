"""Quantile residuals, and the notes on divergent estimates and basis sizes, that all additive fits share."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from epiknot.additive.coefficients import iterate_penalties
from epiknot.additive.state import AdditiveState
from epiknot.additive.terms.smooths import Spline
from epiknot.distributions.conditional import compute_normal_scores
from epiknot.frames import FloatArray, IndexArray
from epiknot.seeds import Rng, create_generator, resolve_fit_seed

_MAX_LISTED_TERMS = 4
_MAX_EDF_FRACTION = 0.9
_LIMITING_CASES = {
    "student_t": "the tails are no heavier than the normal family's",
    "negative_binomial": "there is no overdispersion relative to the poisson family",
    "singh_maddala": "the family has reached a limiting case, such as the weibull",
    "bccg": "the family has reached a limiting case",
    "dagum": "the family has reached a limiting case",
}


def _format_terms(terms: Sequence[tuple[str, str]]) -> str:
    labels = [f"{label} in {part}" for part, label in terms[:_MAX_LISTED_TERMS]]
    return ", ".join([*labels, "..."] if len(terms) > _MAX_LISTED_TERMS else labels)


def describe_unconverged_terms(state: AdditiveState) -> str:
    """Return a clause that names the coefficients whose Newton step is still large, or "" if there are none."""
    terms = state.divergent_terms
    return f", with large Newton steps in {_format_terms(terms)}" if terms else ""


def list_divergence_notes(
    family_name: str, terms: Sequence[tuple[str, str]], *, is_at_shape_limit: bool, separation_cause: str
) -> list[str]:
    """Return a note on the ``terms`` whose estimates are infinite, if there are any."""
    if not terms:
        return []
    prefix = f"The maximum likelihood estimate for {_format_terms(terms)} is infinite"
    if is_at_shape_limit and family_name in _LIMITING_CASES:
        return [f"{prefix}: {_LIMITING_CASES[family_name]}. Ignore those estimates."]
    return [f"{prefix} (separation): {separation_cause}. Ignore those estimates, or merge that level."]


def list_basis_size_notes(state: AdditiveState) -> list[str]:
    """Return a note for each spline whose effective degrees of freedom are close to its basis size."""
    notes = {
        f"{entry.term.label} in {entry.part} uses nearly all of its {entry.term.basis_size} basis functions. "
        "Try a larger k=."
        for entry, edf in zip(iterate_penalties(state), state.estimates.penalised_edf, strict=True)
        if isinstance(entry.term, Spline) and edf > _MAX_EDF_FRACTION * entry.penalty.rank
    }
    return sorted(notes)


def build_residual_series(
    state: AdditiveState, rows: IndexArray, log_tails: tuple[FloatArray, FloatArray]
) -> pd.Series:
    """Return the normal quantiles of ``log_tails`` in ``rows``, and NaN in the other rows of the data."""
    residuals = np.full(len(state.frame), np.nan)
    residuals[rows] = compute_normal_scores(*log_tails)
    return pd.Series(residuals, index=state.frame.index, name="residual")


def draw_residual_uniforms(state: AdditiveState, rows: IndexArray, rng: Rng) -> FloatArray:
    """Return the uniform variates that randomise the quantile residuals of ``rows``."""
    return create_generator(resolve_fit_seed(rng)).uniform(math.ulp(0.5), 1, len(state.frame))[rows]
