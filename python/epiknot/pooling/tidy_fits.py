"""Readers for fits whose ``tidy()`` has epiknot's columns."""

from functools import partial
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pandas as pd

from epiknot.frames import FloatArray
from epiknot.pooling.estimates import PoolingInput
from epiknot.pooling.tables import read_floats


@runtime_checkable
class SampledFit(Protocol):
    """A fit with posterior draws, from any library."""

    def tidy(self) -> pd.DataFrame:
        """Return the columns that identify the rows, and then ``estimate``, ``se``, ``ess`` and ``rhat``."""

    def coefficient_draws(self) -> FloatArray:
        """Return the draws, with a column for each row of ``tidy()``."""


def read_terms(table: pd.DataFrame, **details: Any) -> PoolingInput:
    """Read a ``tidy()`` table, whose rows are identified by ``part`` and ``term``, after a batch's keys."""
    columns = table.columns.tolist()
    keys = columns[: columns.index("estimate")]
    names = {key: table[key].array for key in keys}
    return PoolingInput(names, read_floats(table, "estimate"), read_floats(table, "se"), **details)


def read_sampled_fit(fit: SampledFit) -> PoolingInput:
    """Read a fit's posterior summaries and draws."""
    table = fit.tidy()
    estimates = read_terms(table)
    estimates.df_complete = getattr(fit, "df_residual", None) or np.inf
    estimates.draws = fit.coefficient_draws()
    estimates.diagnostics = {name: read_floats(table, name) for name in ("ess", "rhat")}
    estimates.get_covariance = partial(_compute_draw_covariance, estimates.draws, estimates.se)
    return estimates


def _compute_draw_covariance(draws: FloatArray, errors: FloatArray) -> FloatArray:
    """Return the covariance matrix with the correlations of ``draws`` and the standard errors ``errors``."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.nan_to_num(np.corrcoef(draws, rowvar=False)) * np.outer(errors, errors)
