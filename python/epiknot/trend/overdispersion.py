"""Weights for overdispersed counts, whose variance is proportional to ``mean + sigma * mean**2``."""

from dataclasses import replace

import numpy as np

from epiknot._core import trend as kernels
from epiknot.frames import FloatArray
from epiknot.trend.contrasts import compute_predictor_variance
from epiknot.trend.fitted import compute_fitted_predictor, get_fitted_covariates
from epiknot.trend.methods import get_method
from epiknot.trend.series import SeriesRows
from epiknot.trend.settings import SegmentedSettings
from epiknot.trend.state import TrendState

# A linear model of counts may fit a mean of 0 or less.
_MIN_LINEAR_MEAN = 0.5


def reweight_counts(state: TrendState) -> tuple[SeriesRows, FloatArray] | None:
    """Return the rows with weights for each series' estimated ``sigma``, and those estimates.

    The result is ``None`` if no weight changes. The row with the smallest mean keeps its weight, so a series'
    dispersion is that of this row.
    """
    settings = state.settings
    method = get_method(settings)
    if (min_dispersion := method.get_min_count_dispersion()) is None or len(state) == 0:
        return None
    rows = state.rows
    predictor = compute_fitted_predictor(state)
    exposure = 1.0 if rows.exposure is None else rows.exposure
    if settings.link == "log":
        means = exposure * np.exp(predictor)
    else:
        means = np.maximum(exposure * predictor / settings.per, _MIN_LINEAR_MEAN)
    sigma = kernels.estimate_overdispersion(
        starts=rows.starts,
        means=means,
        squared_residuals=method.compute_pearson_residuals(state, predictor) ** 2,
        leverages=_compute_leverages(state, means),
        min_dispersion=min_dispersion,
    )
    if rows.count_bounds is not None:
        # These series are fitted by the censored likelihood, and a censored row has no residual.
        sigma[~np.isnan(rows.count_bounds[rows.starts[:-1], 0])] = 0
    if not sigma.any():
        return None
    series = rows.series
    factors = 1 + sigma[series] * means
    factors /= np.minimum.reduceat(factors, rows.starts[:-1])[series]
    return replace(rows, sqrt_weight=rows.sqrt_weight / np.sqrt(factors)), sigma


def _compute_leverages(state: TrendState, means: FloatArray) -> FloatArray:
    """Return each row's leverage, scaled so that those of a series sum to its number of coefficients."""
    rows = state.rows
    series = rows.series
    # Joinpoint's weights are already the precisions of the transformed counts.
    weights = rows.sqrt_weight**2 * (means if isinstance(state.settings, SegmentedSettings) else 1)
    variances = compute_predictor_variance(state, series, rows.x, get_fitted_covariates(state))
    leverages = np.nan_to_num(weights * variances)
    totals = np.add.reduceat(leverages, rows.starts[:-1])
    coefficient_counts = 2 * state.n_knots + 2 + state.has_covariate.sum(axis=1)
    scales = coefficient_counts / np.where(totals > 0, totals, np.inf)
    return np.asarray(np.minimum(leverages * scales[series], 1))
