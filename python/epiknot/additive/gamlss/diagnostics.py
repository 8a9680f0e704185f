"""The warnings and quantile residuals of a GAMLSS."""

import numpy as np
import pandas as pd

from epiknot.additive.diagnostics import build_residual_series, draw_residual_uniforms, list_divergence_notes
from epiknot.additive.gamlss.state import GamlssState
from epiknot.additive.terms import design
from epiknot.distributions.conditional import (
    Distribution,
    compute_log_interval_probability,
    interpolate_log_tails,
)
from epiknot.parallel import limit_blas_threads
from epiknot.seeds import Rng

# A value equal to its truncation limit has tail probability 0, whose normal quantile would be infinite.
_MIN_LOG_PROBABILITY = -36


def list_warnings(state: GamlssState) -> list[str]:
    """Return the message on divergent estimates, if there are any."""
    return list_divergence_notes(
        state.family.name,
        state.divergent_terms,
        is_at_shape_limit=state.is_at_shape_limit,
        separation_cause="one group's responses are all censored, zero or equal",
    )


@limit_blas_threads()
def compute_residuals(state: GamlssState, rng: Rng) -> pd.Series:
    """Return quantile residuals, randomised for discrete and censored values (Dunn and Smyth 1996)."""
    rows = state.rows["mu"]
    response = state.outcome.build_response(state.family, rows)
    frame = design.take_rows(state.frame, state.covariates, rows)
    eta = [
        predictor.build_basis(frame).apply(state.estimates.coefficients[state.spans[part]])
        for part, predictor in state.predictors.items()
    ]
    distribution = Distribution(state.family, eta, response.trials)
    lower = response.y - state.family.discrete
    upper = response.y
    if response.censoring is not None:
        lower = np.where(np.isnan(response.y), response.censoring[0], lower)
        upper = np.where(np.isnan(response.y), response.censoring[1], upper)
    log_cdf, log_sf = distribution.log_tails(upper)
    if len(randomised := np.flatnonzero(lower < upper)):
        log_cdf[randomised], log_sf[randomised] = interpolate_log_tails(
            distribution.take(randomised).log_tails(lower[randomised]),
            (log_cdf[randomised], log_sf[randomised]),
            draw_residual_uniforms(state, rows[randomised], rng),
        )
    tails = log_cdf, log_sf
    if response.truncation is not None:
        lower_tails, upper_tails = map(distribution.log_tails, response.truncation)
        log_total = compute_log_interval_probability(lower_tails, upper_tails)
        tails = (
            np.maximum(
                compute_log_interval_probability(lower_tails, tails) - log_total, _MIN_LOG_PROBABILITY
            ),
            np.maximum(
                compute_log_interval_probability(tails, upper_tails) - log_total, _MIN_LOG_PROBABILITY
            ),
        )
    return build_residual_series(state, rows, tails)
