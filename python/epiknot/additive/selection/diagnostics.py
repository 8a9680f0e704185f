"""The warnings and quantile residuals of a selection model."""

import math

import numpy as np
import pandas as pd

from epiknot.additive.diagnostics import build_residual_series, draw_residual_uniforms, list_divergence_notes
from epiknot.additive.selection.state import SelectionState, build_bases, evaluate_predictors
from epiknot.distributions.conditional import interpolate_log_tails
from epiknot.errors import EpiknotWarning, StatisticalWarning
from epiknot.frames import FloatArray
from epiknot.parallel import limit_blas_threads
from epiknot.seeds import Rng


def list_warnings(state: SelectionState) -> list[tuple[str, type[EpiknotWarning]]]:
    """Return the message and category of each warning about the fit."""
    terms = [(part, label) for part, label in state.divergent_terms if part != "theta"]
    notes = list_divergence_notes(
        state.family.name,
        terms,
        is_at_shape_limit=all(part == state.family.parameters[-1] != "mu" for part, _ in terms),
        separation_cause="one group is always or never observed, or has one value",
    )
    if state.family.name == "poisson":
        notes += _list_overdispersion_notes(state)
    warnings = state.dependence.list_warnings(state.has_exclusion_restriction)
    return warnings + [(note, StatisticalWarning) for note in notes]


def _list_overdispersion_notes(state: SelectionState) -> list[str]:
    rows = state.rows["mu"]
    weights = None if state.outcome.weights is None else state.outcome.weights[rows]
    sd = math.sqrt(np.cov(compute_residuals(state, None).to_numpy()[rows], aweights=weights))
    if sd > 1.1 + 3 / math.sqrt(state.mean_weight * len(rows)):
        return [
            f"The counts are overdispersed relative to the poisson family (the residuals' SD is {sd:.2f}), "
            "which biases tau. Use family='negative_binomial'."
        ]
    return []


@limit_blas_threads()
def compute_residuals(state: SelectionState, rng: Rng) -> pd.Series:
    """Return the quantile residuals of the outcome conditional on selection, randomised for discrete margins."""
    rows = state.rows["mu"]
    kernel = state.candidate.build_kernel()
    log_odds, s, margin = evaluate_predictors(state, build_bases(state, rows), state.estimates.coefficients)

    def compute_log_tails(values: FloatArray) -> tuple[FloatArray, FloatArray]:
        outcome_log_odds = np.subtract(*margin.log_tails(values))
        log_cdf, log_sf = (
            kernel.evaluate_corner(log_odds, outcome_log_odds, s, u_above=True, v_above=side).value
            + np.logaddexp(0, log_odds)
            for side in (False, True)
        )
        return log_cdf, log_sf

    y = state.outcome.y[rows]
    tails = compute_log_tails(y)
    if state.family.discrete:
        tails = interpolate_log_tails(
            compute_log_tails(y - 1), tails, draw_residual_uniforms(state, rows, rng)
        )
    return build_residual_series(state, rows, tails)
