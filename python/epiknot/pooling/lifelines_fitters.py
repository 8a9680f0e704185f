"""Adapters for the fitters of lifelines."""

# lifelines has no public accessors for the censoring type, the clusters or the parameter names.
# ruff: noqa: SLF001

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from epiknot.errors import DataError
from epiknot.pooling.estimates import PoolingInput
from epiknot.pooling.tables import read_vectors


def _check_fitted(fitter: Any, attribute: str) -> None:
    if attribute not in vars(fitter):
        raise DataError(f"The {type(fitter).__name__} model has no estimates to pool yet. Call its fit().")


def _count_events(fitter: Any) -> float:
    """Return the number of events, which is a survival model's sample size in R's mice too."""
    weights = np.asarray(fitter.weights, dtype=np.float64)
    if getattr(fitter, "robust", False) or not np.array_equal(weights, np.rint(weights)):
        # These are sampling weights, not frequencies.
        weights = np.ones_like(weights)
    # CoxTimeVaryingFitter records no censoring type.
    censoring = "right" if fitter._censoring_type is None else fitter._censoring_type.value
    if censoring == "interval":
        return float(weights[np.isfinite(np.asarray(fitter.upper_bound))].sum())
    # A left-censored row has had its event too.
    return float(
        weights.sum() if censoring == "left" else weights[np.asarray(fitter.event_observed, bool)].sum()
    )


def _build_estimates(fitter: Any, estimates: Any, errors: Any, terms: Any, part: str = "mu") -> PoolingInput:
    return read_vectors(
        estimates,
        errors,
        terms,
        part,
        df_complete=max(_count_events(fitter) - len(terms), 1.0),
        # The matrix is bound now, since the fitter's next fit() replaces it.
        get_covariance=partial(np.asarray, fitter.variance_matrix_),
        settings={"models": type(fitter).__name__},
        row_count=len(fitter.event_observed),
    )


def _read_semiparametric(fitter: Any) -> PoolingInput:
    _check_fitted(fitter, "params_")
    return _build_estimates(fitter, fitter.params_, fitter.standard_errors_, fitter.params_.index, "hazard")


def _read_parametric_regression(fitter: Any) -> PoolingInput:
    _check_fitted(fitter, "params_")
    estimates = _build_estimates(fitter, fitter.params_, fitter.standard_errors_, fitter.params_.index)
    estimates.names["part"] = [part.rstrip("_") for part in estimates.names["part"]]
    return estimates


def _read_cox(fitter: Any) -> PoolingInput:
    """Read the model to which a CoxPHFitter delegates."""
    _check_fitted(fitter, "_model")
    if fitter.baseline_estimation_method != "breslow":
        return _read_parametric_regression(fitter._model)
    estimates = _read_semiparametric(fitter._model)
    if fitter._model.cluster_col:
        estimates.df_complete = max(len(pd.unique(fitter._model._clusters)) - 1, 1)
    return estimates


def _read_univariate(fitter: Any) -> PoolingInput:
    _check_fitted(fitter, "_fitted_parameters_")
    errors = np.sqrt(np.diag(fitter.variance_matrix_))
    return _build_estimates(fitter, fitter._fitted_parameters_, errors, list(fitter._fitted_parameter_names))


ADAPTERS: dict[str, Callable[[Any], PoolingInput]] = {
    "lifelines.fitters.coxph_fitter.CoxPHFitter": _read_cox,
    "lifelines.fitters.cox_time_varying_fitter.CoxTimeVaryingFitter": _read_semiparametric,
    "lifelines.fitters.ParametricRegressionFitter": _read_parametric_regression,
    "lifelines.fitters.ParametricUnivariateFitter": _read_univariate,
}
"""The adapter of each class and its subclasses, by qualified name. Subclasses change only the hazard."""
