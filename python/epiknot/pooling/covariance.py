"""The covariance matrices of the fits, which are read only when they are needed."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from epiknot.errors import DataError
from epiknot.frames import FloatArray, IndexArray
from epiknot.pooling.state import PooledState, format_row_label

_REMEDY = "Return a fitted model, or the pair (estimates, covariance matrix)"


def iterate_covariances(state: PooledState, indices: IndexArray) -> Iterator[FloatArray]:
    """Yield each fit's covariance matrix of the quantities at ``indices``, on the link scale."""
    if len(indices) == 1:
        yield from state.errors[:, indices, None] ** 2
        return
    if not state.covariance_getters:
        raise DataError(f"These estimates have standard errors but no covariance matrix. {_REMEDY}.")
    for fit_index, (get_covariance, order) in enumerate(state.covariance_getters):
        fit_indices = np.arange(state.errors.shape[1])[order][indices]
        covariance = np.asarray(get_covariance(), dtype=np.float64)[np.ix_(fit_indices, fit_indices)]
        variances = state.errors[fit_index, indices] ** 2
        if (is_different := np.abs(covariance.diagonal() - variances) > 1e-6 * variances).any():
            label = format_row_label(state.names, int(indices[is_different.argmax()]))
            raise DataError(
                f"The covariance matrix of fit {fit_index} does not match its standard error of {label}. With "
                "robust=True or cluster_col=, lifelines stores no robust covariance matrix. Use statsmodels' "
                "PHReg with fit(groups=...), or return the pair (estimates, covariance matrix)."
            )
        yield covariance


def compute_added_covariance(estimates: FloatArray) -> FloatArray:
    """Return (1 + 1/m) times the covariance of the m rows of ``estimates``."""
    # About the first row, so that equal estimates have a covariance of exactly 0.
    return (1 + 1 / len(estimates)) * np.atleast_2d(np.cov(estimates - estimates[0], rowvar=False))


def build_covariance_table(state: PooledState) -> pd.DataFrame:
    """Return the total covariance matrix of Rubin's rules, indexed by the columns that identify the quantities."""
    m, quantity_count = state.estimates.shape
    within = sum(iterate_covariances(state, np.arange(quantity_count))) / m
    index = pd.DataFrame(state.names).set_index(list(state.names)).index if state.names else None
    return pd.DataFrame(within + compute_added_covariance(state.estimates), index=index, columns=index)
