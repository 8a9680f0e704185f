"""Adapters for the result classes of statsmodels. Each receives the result without its pandas wrapper."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from epiknot.errors import DataError
from epiknot.frames import FloatArray
from epiknot.pooling.estimates import PoolingInput
from epiknot.pooling.links import Link
from epiknot.pooling.tables import read_vectors


def _get_residual_df(result: Any) -> float:
    """Return the number of clusters less one if the covariance is clustered, and otherwise ``df_resid``."""
    df = getattr(result, "df_resid_inference", result.df_resid)
    return max(float(df), 1.0)


def _describe_model(result: Any, **settings: Any) -> dict[str, Any]:
    """Return the fields of PoolingInput that describe the model of ``result`` and its rows."""
    model = result.model
    model_name = type(result.model).__name__
    # These two expand each observation to a row for each level of the outcome.
    response = model.endog_orig if model_name in ("OrdinalGEE", "NominalGEE") else model.data.endog
    details = {"settings": {"models": model_name} | settings}
    if response is None:  # after remove_data()
        return details
    # A formula's model keeps its frame; any other lists the rows that missing="drop" removed.
    if isinstance(frame := getattr(model.data, "frame", None), pd.DataFrame):
        omitted_count = len(frame) - len(response)
    else:
        omitted_count = len(getattr(model.data, "missing_row_idx", ()))
    omitted = {"a value is missing": omitted_count} if omitted_count > 0 else {}
    return details | {"row_count": len(response), "omitted": omitted}


def _read_coefficients(result: Any, df: float, part: str = "mu", **settings: Any) -> PoolingInput:
    terms = list(result.model.data.param_names)
    details = _describe_model(result, **settings)
    return read_vectors(
        result.params, result.bse, terms, part, df_complete=df, get_covariance=result.cov_params, **details
    )


def _read_regression(result: Any) -> PoolingInput:
    return _read_coefficients(result, _get_residual_df(result))


def _read_large_sample(result: Any) -> PoolingInput:
    return _read_coefficients(result, math.inf)


def _read_quantile_regression(result: Any) -> PoolingInput:
    return _read_coefficients(result, _get_residual_df(result), quantiles=result.q)


def _get_family_settings(result: Any) -> dict[str, str]:
    family = result.model.family
    return {"families": type(family).__name__, "links": type(family.link).__name__}


def _read_glm(result: Any) -> PoolingInput:
    return _read_coefficients(result, _get_residual_df(result), **_get_family_settings(result))


def _read_beta(result: Any) -> PoolingInput:
    return _read_coefficients(result, _get_residual_df(result), links=type(result.model.link).__name__)


def _read_ordered(result: Any) -> PoolingInput:
    return _read_coefficients(result, _get_residual_df(result), distributions=result.model.distr.name)


def _read_gee(result: Any) -> PoolingInput:
    return _read_coefficients(result, max(result.model.num_group - 1, 1), **_get_family_settings(result))


def _read_qif(result: Any) -> PoolingInput:
    return _read_coefficients(result, max(len(result.model.groups_ix) - 1, 1), **_get_family_settings(result))


def _read_conditional(result: Any) -> PoolingInput:
    estimates = _read_coefficients(result, max(result.nobs - result.n_groups - len(result.params), 1))
    if constant_count := len(result.model.endog) - result.nobs:
        estimates.omitted = {**estimates.omitted, "the outcome is constant in the group": constant_count}
    estimates.row_count = result.nobs
    return estimates


def _read_cox(result: Any) -> PoolingInput:
    # As in R's mice, a survival model's information is counted in events.
    df = int(np.count_nonzero(result.model.status)) - len(result.params)
    if result.groups is not None:
        df = len(pd.unique(result.groups)) - 1
    return _read_coefficients(result, max(df, 1), "hazard")


def _read_multinomial(result: Any) -> PoolingInput:
    if type(result.model).__name__ == "ConditionalMNLogit":
        raise DataError(
            "A ConditionalMNLogit result cannot be pooled, since its params and bse are in different orders. Return "
            "the pair (result.params.to_numpy().ravel(), numpy.sqrt(numpy.diag(result.cov_params())))."
        )
    # The labels of summary(). The columns of params count the equations from 0 instead.
    reference, *outcomes = result._get_endog_name(None, None, all=True)[1]  # noqa: SLF001
    terms = list(result.model.exog_names)
    return PoolingInput(
        {"part": [outcome for outcome in outcomes for _ in terms], "term": terms * len(outcomes)},
        result.params.ravel(order="F"),
        result.bse.ravel(order="F"),
        _get_residual_df(result),
        get_covariance=result.cov_params,
        **_describe_model(result, references=reference),
    )


def _read_mixed(result: Any) -> PoolingInput:
    """Read the fixed effects, and the variance components without standard errors.

    ``params`` holds each variance over the residual variance. ``summary()`` multiplies that ratio's standard error by
    the residual SD, so the result changes with the units of the response and is not the variance's standard error.
    """
    model = result.model
    variances = np.concatenate([np.asarray(result.cov_re)[np.tril_indices(result.k_re)], result.vcomp])
    fixed_df = _get_between_within_df(model)
    return PoolingInput(
        {"part": ["mu"] * result.k_fe + ["variance"] * len(variances), "term": list(model.data.param_names)},
        np.concatenate([result.fe_params, variances]),
        np.concatenate([result.bse_fe, np.full(len(variances), np.nan)]),
        np.concatenate([fixed_df, np.full(len(variances), fixed_df.max())]),
        get_covariance=partial(_get_fixed_effect_covariance, result),
        **_describe_model(result),
    )


def _get_fixed_effect_covariance(result: Any) -> FloatArray:
    """Return a mixed model's covariance matrix, with NaN for the variance components."""
    covariance = np.array(result.cov_params())
    covariance[result.k_fe :] = covariance[:, result.k_fe :] = np.nan
    return covariance


def _get_between_within_df(model: Any) -> FloatArray:
    """Return each fixed effect's degrees of freedom: from the groups, unless it is estimated within them."""
    design = model.exog
    row_count, column_count = design.shape
    if model.n_groups == 1:
        # Crossed effects are variance components of a single group.
        return np.full(column_count, max(row_count - column_count, 1.0))
    _, first_rows, group_indices = np.unique(model.groups, return_index=True, return_inverse=True)
    is_between = (design == design[first_rows[group_indices]]).all(axis=0)
    random_columns = model.exog_re.T if model.k_re else ()
    is_random = [any(np.array_equal(column, other) for other in random_columns) for column in design.T]
    within_df = row_count - model.n_groups - np.count_nonzero(~is_between)
    df = np.select(
        [is_between, is_random], [model.n_groups - is_between.sum(), model.n_groups - 1], within_df
    )
    return np.maximum(df, 1.0)


def _read_contrast(result: Any) -> PoolingInput:
    if result.distribution not in ("t", "norm"):
        raise DataError(
            f"A joint {result.distribution} test has no estimate to pool. Return t_test() of the contrasts instead."
        )
    df = max(float(result.df_denom), 1.0) if result.distribution == "t" else math.inf
    return read_vectors(np.ravel(result.effect), np.ravel(result.sd), list(result.c_names), df_complete=df)


def _read_margins(margins: Any) -> PoolingInput:
    if margins.margeff_options["at"] == "all":
        raise DataError("Marginal effects with at='all' have no standard errors. Use at='overall' or 'mean'.")
    table = margins.summary_frame()
    fit = margins.results
    model = ADAPTERS[f"{type(fit).__module__}.{type(fit).__qualname__}"](fit)
    return read_vectors(
        table.iloc[:, 0],
        table["Std. Err."],
        table.index,
        df_complete=model.df_complete,
        settings={"options": margins.margeff_options},
        row_count=model.row_count,
        omitted=model.omitted,
    )


def _build_predictions(result: Any, estimate: Any, se: Any, **details: Any) -> PoolingInput:
    labels = result.row_labels
    terms = labels.to_flat_index() if isinstance(labels, pd.Index) else labels
    df = math.inf if result.df is None else max(float(result.df), 1.0)
    return read_vectors(np.atleast_1d(estimate), np.atleast_1d(se), terms, df_complete=df, **details)


def _read_predictions(result: Any) -> PoolingInput:
    return _build_predictions(result, result.predicted, result.se)


def _read_linear_predictions(result: Any) -> PoolingInput:
    return _build_predictions(result, result.predicted_mean, result.se_mean)


def _read_glm_predictions(result: Any) -> PoolingInput:
    link = Link(type(result.link).__name__.lower(), result.link.inverse)
    return _build_predictions(result, result.linpred.predicted_mean, result.linpred.se_mean, link=link)


def _read_monotonic_predictions(result: Any) -> PoolingInput:
    return _build_predictions(result, result.linpred, result.linpred_se, link=Link("link", result.func))


_ADAPTERS_BY_MODULE: dict[str, dict[str, Callable[[Any], PoolingInput]]] = {
    "base._prediction_inference": {
        "PredictionResultsBase": _read_predictions,
        "PredictionResultsDelta": _read_predictions,
        "PredictionResultsMean": _read_glm_predictions,
        "PredictionResultsMonotonic": _read_monotonic_predictions,
    },
    "base.model": {"GenericLikelihoodModelResults": _read_regression},
    "discrete.conditional_models": {"ConditionalResults": _read_conditional},
    "discrete.count_model": {
        "ZeroInflatedGeneralizedPoissonResults": _read_regression,
        "ZeroInflatedNegativeBinomialResults": _read_regression,
        "ZeroInflatedPoissonResults": _read_regression,
    },
    "discrete.discrete_margins": {"DiscreteMargins": _read_margins},
    "discrete.discrete_model": {
        "GeneralizedPoissonResults": _read_regression,
        "LogitResults": _read_regression,
        "MultinomialResults": _read_multinomial,
        "NegativeBinomialPResults": _read_regression,
        "NegativeBinomialResults": _read_regression,
        "PoissonResults": _read_regression,
        "ProbitResults": _read_regression,
    },
    "discrete.truncated_model": {
        "HurdleCountResults": _read_regression,
        "TruncatedLFPoissonResults": _read_regression,
        "TruncatedNegativeBinomialResults": _read_regression,
    },
    "duration.hazard_regression": {"PHRegResults": _read_cox},
    "gam.generalized_additive_model": {"GLMGamResults": _read_glm},
    "genmod.generalized_estimating_equations": {
        "GEEMargins": _read_margins,
        "GEEResults": _read_gee,
        "NominalGEEResults": _read_gee,
        "OrdinalGEEResults": _read_gee,
    },
    "genmod.generalized_linear_model": {"GLMResults": _read_glm},
    "genmod.qif": {"QIFResults": _read_qif},
    "miscmodels.ordinal_model": {"OrderedResults": _read_ordered},
    "othermod.betareg": {"BetaResults": _read_beta},
    "regression._prediction": {"PredictionResults": _read_linear_predictions},
    "regression.linear_model": {"OLSResults": _read_regression, "RegressionResults": _read_regression},
    "regression.mixed_linear_model": {"MixedLMResults": _read_mixed},
    "regression.quantile_regression": {"QuantRegResults": _read_quantile_regression},
    "robust.robust_linear_model": {"RLMResults": _read_regression},
    "sandbox.regression.gmm": {"IVRegressionResults": _read_regression},
    "stats.contrast": {"ContrastResults": _read_contrast},
    "tsa.arima.model": {"ARIMAResults": _read_large_sample},
    "tsa.statespace.sarimax": {"SARIMAXResults": _read_large_sample},
}
ADAPTERS = {
    f"statsmodels.{module}.{name}": adapter
    for module, adapters in _ADAPTERS_BY_MODULE.items()
    for name, adapter in adapters.items()
}
"""The adapter of each class, by its qualified name."""
