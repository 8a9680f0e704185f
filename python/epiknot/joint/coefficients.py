"""The coefficient table, covariances and effective degrees of freedom of a fitted joint model."""

from typing import Any

import numpy as np
import pandas as pd

from epiknot.frames import FloatArray
from epiknot.joint.model.kernel_arguments import LinearPrior
from epiknot.joint.state import JointState
from epiknot.wald import build_wald_table, compute_wald_interval


def _count_main_terms(state: JointState) -> int:
    """Return the number of reported parameters that precede the baseline's."""
    return int((state.model.reported["part"] != "baseline").sum())


def build_table(state: JointState, level: float, include_baseline: bool = False) -> pd.DataFrame:
    """Return the estimates with Wald intervals or posterior quantiles at ``level``."""
    names = state.model.reported
    part, term = names["part"].to_numpy(), names["term"].to_list()
    se = np.linalg.norm(state.covariance_factor, axis=1)
    if state.method == "bayes":
        draws = state.reported_draws.reshape(-1, len(names))
        ess, rhat = state.diagnostics
        lower, upper = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0)
        columns = {"part": part, "term": term, "estimate": draws.mean(axis=0), "se": se}
        table = pd.DataFrame(columns | {"lower": lower, "upper": upper, "ess": ess, "rhat": rhat})
    else:
        table = build_wald_table(part, term, state.model.transform_to_reported(state.parameters), se, level)
        table = bound_variances(table, level)
    return table if include_baseline else table.iloc[: _count_main_terms(state)]


def compute_covariance(state: JointState) -> pd.DataFrame:
    """Return the covariance of the estimates, without the baseline's."""
    count = _count_main_terms(state)
    names = pd.MultiIndex.from_frame(state.model.reported.iloc[:count, :2])
    factor = state.covariance_factor[:count]
    return pd.DataFrame(factor @ factor.T, index=names, columns=names)


def get_draws(state: JointState) -> FloatArray:
    """Return the reported draws, chain after chain, without the baseline's columns."""
    return state.reported_draws.reshape(-1, state.model.size)[:, : _count_main_terms(state)].copy()


def compute_random_covariance(state: JointState) -> pd.DataFrame:
    """Return the covariance of the random effects; for a Bayesian fit, its posterior mean."""
    names = list(state.model.random.names)
    return pd.DataFrame(
        state.model.compute_covariances(state.stacked_draws).mean(axis=0), index=names, columns=names
    )


def compute_edf(state: JointState) -> float:
    """Return the parameter count minus the trace of the prior precision times the posterior covariance.

    The trace uses the Hessian at the mode. If the mode search did not converge, it is the covariance of the draws
    with the gradient of the negative log prior, which is the same for a normal posterior.
    """
    mode = state.estimate.mode
    trace = 0.0
    for prior in state.posterior.linear:
        if state.estimate.is_mode_converged:
            precision = _compute_precision(prior, prior.rows @ mode.centre - prior.means)
            trace += precision * np.sum((prior.rows @ mode.factor) ** 2)
        else:
            residuals = state.stacked_draws @ prior.rows.T - prior.means
            products = np.sum(residuals * (residuals - residuals.mean(axis=0)), axis=1)
            trace += np.mean(_compute_precision(prior, residuals) * products)
    return state.model.size - float(trace)


def _compute_precision(prior: LinearPrior, residuals: FloatArray) -> Any:
    """Return the prior's conditional mean precision, given the ``residuals`` along the last axis."""
    if (gamma := prior.precision) is None:
        return 1.0
    return (gamma.shape + len(prior.rows) / 2) / (gamma.rate + np.sum(residuals**2, axis=-1) / 2)


def bound_variances(table: pd.DataFrame, level: float) -> pd.DataFrame:
    """Return ``table`` with Wald limits on the log scale for SDs and on Fisher's z scale for correlations."""
    is_variance = (table["part"] == "variance").to_numpy()
    is_correlation = is_variance & np.array([term.startswith("corr(") for term in table["term"]])
    estimate, se, lower, upper = (
        table[name].to_numpy().copy() for name in ("estimate", "se", "lower", "upper")
    )
    df = table["df"].to_numpy() if "df" in table else np.full(len(table), np.inf)
    lower[is_variance] = np.maximum(lower, np.where(is_correlation, -1, 0))[is_variance]
    upper[is_correlation] = np.minimum(upper, 1)[is_correlation]
    # Near a bound the transformed limits are uninformative, so the clipped untransformed limits remain.
    mask = is_variance & ~is_correlation & (se < estimate / 2)
    lower[mask], upper[mask] = np.exp(
        compute_wald_interval(np.log(estimate[mask]), se[mask] / estimate[mask], level, df[mask])[:2]
    )
    fisher_scale = 1 - estimate**2
    mask = is_correlation & (se < fisher_scale) & (fisher_scale > 1e-6)
    lower[mask], upper[mask] = np.tanh(
        compute_wald_interval(np.arctanh(estimate[mask]), se[mask] / fisher_scale[mask], level, df[mask])[:2]
    )
    return table.assign(lower=lower, upper=upper, p_value=np.where(is_variance, np.nan, table["p_value"]))
