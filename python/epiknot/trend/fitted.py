"""The model's values at the rows that it was fitted to."""

from epiknot.frames import FloatArray
from epiknot.trend.contrasts import evaluate_predictor
from epiknot.trend.methods import get_method
from epiknot.trend.state import TrendState


def get_fitted_covariates(state: TrendState) -> FloatArray:
    """Return the covariate matrix of ``state.rows``."""
    rows = state.rows
    if rows.covariates is None:
        return get_method(state.settings).build_covariates(None, state, rows.series, rows.x)
    return rows.covariates


def compute_fitted_predictor(state: TrendState) -> FloatArray:
    """Return the linear predictor of ``state.rows``, with the formula's offsets and without the exposure."""
    rows = state.rows
    predictor = evaluate_predictor(state, rows.series, rows.x, get_fitted_covariates(state))
    return predictor if rows.offset is None else predictor + rows.offset
