"""Wald intervals and p-values."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special

from epiknot.frames import FloatArray
from epiknot.validation import validate_probability


def compute_wald_interval(
    estimate: ArrayLike, se: ArrayLike, level: float, df: ArrayLike = np.inf
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the lower limit, upper limit and two-sided p-value from Student's t; infinite ``df`` is normal."""
    centre, standard_error = np.asarray(estimate, dtype=np.float64), np.asarray(se, dtype=np.float64)
    distinct_df, df_indices = np.unique(np.asarray(df, dtype=np.float64), return_inverse=True)
    quantile = -special.stdtrit(distinct_df, (1 - validate_probability("level", level)) / 2)[
        df_indices
    ].reshape(np.shape(df))
    with np.errstate(divide="ignore", invalid="ignore"):
        p_value = 2 * special.stdtr(df, -np.abs(centre / standard_error))
    return centre - quantile * standard_error, centre + quantile * standard_error, p_value


def build_wald_table(
    part: Any, term: Sequence[str], estimate: ArrayLike, se: ArrayLike, level: float, df: ArrayLike = np.inf
) -> pd.DataFrame:
    """The ``tidy()`` table of estimates with Wald intervals."""
    lower, upper, p_value = compute_wald_interval(estimate, se, level, df)
    columns = {"part": part, "term": term, "estimate": estimate, "se": se}
    return pd.DataFrame(columns | {"lower": lower, "upper": upper, "p_value": p_value})
