"""Tests of several quantities at once: D1 from estimates and covariances, and D2 from chi-square statistics."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from epiknot.errors import DataError, OptionError
from epiknot.frames import FloatArray
from epiknot.pooling.contrasts import Contrasts, evaluate_contrasts, get_complete_df
from epiknot.pooling.covariance import compute_added_covariance
from epiknot.pooling.rules import get_maximum_df
from epiknot.pooling.state import PooledState, format_row_label
from epiknot.pooling.term_names import normalise_term

TEST_METHODS = ("D1", "D2")
# A correlation matrix with a smaller eigenvalue is singular up to rounding.
_MIN_EIGENVALUE = 1e-12


def compute_wald_test(state: PooledState, contrasts: Contrasts, null: Any, method: str) -> pd.DataFrame:
    """Test H0: ``contrasts`` equal ``null``, by one of ``TEST_METHODS``."""
    if state.is_untested is not None and (is_untested := state.is_untested[contrasts.indices]).any():
        label = format_row_label(state.names, int(contrasts.indices[is_untested.argmax()]))
        raise OptionError(f"A Wald test is not valid for {label}. Leave it out, and use its interval.")
    estimates, covariances = evaluate_contrasts(state, contrasts)
    m, df = estimates.shape
    deviations = estimates - _read_null(null, df)
    if method == "D2":
        statistics = [
            deviation @ _invert_covariance(covariance) @ deviation
            for deviation, covariance in zip(deviations, covariances, strict=True)
        ]
        return compute_d2(np.array(statistics), np.full(m, float(df)))
    return compute_d1(deviations, covariances.mean(axis=0), float(get_complete_df(state, contrasts).min()))


def _read_null(null: Any, count: int) -> FloatArray:
    message = f"null={null!r:.60} must be a finite number, or one for each of the {count} tested quantities."
    try:
        values = np.broadcast_to(np.asarray(null, dtype=np.float64), count)
    except TypeError, ValueError:
        raise OptionError(message) from None
    if not np.isfinite(values).all():
        raise OptionError(message)
    return values


def _invert_covariance(covariance: FloatArray) -> FloatArray:
    """Return the inverse by way of the correlation matrix, so that units do not affect the check of its rank."""
    if (covariance.diagonal() > 0).all() and np.isfinite(covariance).all():
        errors = np.sqrt(covariance.diagonal())
        scales = np.outer(errors, errors)
        eigenvalues, eigenvectors = np.linalg.eigh(covariance / scales)
        if eigenvalues[0] > _MIN_EIGENVALUE:
            return (eigenvectors / eigenvalues) @ eigenvectors.T / scales
    raise DataError(
        f"The covariance matrix of the {len(covariance)} tested quantities is not positive definite. Remove "
        "contrasts that follow from the others, and check the model for collinear terms or too few clusters."
    )


def compute_d1(deviations: FloatArray, within: FloatArray, df_complete: float) -> pd.DataFrame:
    """Return the test of Li, Raghunathan and Rubin (1991). ``deviations`` has a row for each data set."""
    m, df = deviations.shape
    precision = _invert_covariance(within)
    riv = float(np.sum(compute_added_covariance(deviations) * precision)) / df
    mean = deviations.mean(axis=0)
    statistic = float(mean @ precision @ mean) / (df * (1 + riv))
    return _build_test_table(statistic, df, _compute_d1_df(riv, df, m, df_complete))


def _compute_d1_df(riv: float, df: int, m: int, df_complete: float) -> float:
    """Return the denominator degrees of freedom of D1, by Reiter (2007) if ``df_complete`` is finite."""
    t = df * (m - 1)
    with np.errstate(divide="ignore", over="ignore"):
        inverse_riv = 1 / np.float64(riv)
        if t > 4:
            large_sample_df = 4 + (t - 4) * (1 + (1 - 2 / t) * inverse_riv) ** 2
        else:
            large_sample_df = t * (1 + 1 / df) * (1 + inverse_riv) ** 2 / 2
    if math.isinf(df_complete):
        return float(large_sample_df)
    maximum_df = float(get_maximum_df(df_complete))
    if t > 4 and maximum_df > 4 * (1 + (a := riv * t / (t - 2))):
        second, fourth = maximum_df - 2 * (1 + a), maximum_df - 4 * (1 + a)
        ratio = second / fourth
        series = ratio / (1 + a) ** 2 + (8 * ratio + 4) / ((1 + a) * fourth)
        series += (4 / ratio + 16 * ratio + 8) / fourth / fourth
        return 4 + 1 / (1 / fourth + a**2 * series / (t - 4))
    # The moments that Reiter matches do not exist here, so combine the two as Barnard and Rubin (1999) do.
    return float(1 / (1 / large_sample_df + (1 + riv) / maximum_df))


def compute_d2(statistics: FloatArray, dfs: FloatArray) -> pd.DataFrame:
    """Return the test of Li, Meng, Raghunathan and Rubin (1991), from each data set's chi-square and its df."""
    m, df = len(statistics), float(dfs[0])
    if (dfs != df).any():
        # D2 needs one df, so use the chi-squares with the same p-values at the mean df.
        df = float(dfs.mean())
        p_values = special.chdtrc(dfs, statistics)
        statistics = np.where(p_values > 0, special.chdtri(df, p_values), statistics + df - dfs)
    roots = np.sqrt(statistics)
    riv = (1 + 1 / m) * np.var(roots - roots[0], ddof=1)
    statistic = (statistics.mean() / df - (m + 1) / (m - 1) * riv) / (1 + riv)
    with np.errstate(divide="ignore", over="ignore"):
        df_resid = df ** (-3 / m) * (m - 1) * (1 + 1 / riv) ** 2
    return _build_test_table(max(float(statistic), 0.0), df, float(df_resid))


def read_statistics(statistics: Any, df: Any) -> tuple[FloatArray, FloatArray]:
    """Validate the arguments of :func:`epiknot.pool_chi2`, and return them with a value for each data set."""
    try:
        values = np.array([np.asarray(value, dtype=np.float64).item() for value in statistics])
        dfs = np.broadcast_to(np.asarray(df, dtype=np.float64), values.shape)
    except (TypeError, ValueError) as error:
        raise DataError(
            f"statistics must have one number for each data set, and df one number or as many, but {error}."
        ) from error
    for name, array, is_valid, requirement in (
        ("statistics", values, values >= 0, "non-negative"),
        ("df", dfs, dfs > 0, "positive"),
    ):
        if (is_invalid := ~(is_valid & np.isfinite(array))).any():
            index = int(is_invalid.argmax())
            raise DataError(
                f"{name} is {array[index]} for data set {index}. It must be finite and {requirement}."
            )
    return values, dfs


def compute_penalised_test(tables: Sequence[pd.DataFrame], term: str, part: str | None) -> pd.DataFrame:
    """Return D2 for the penalised ``term``, from the ``terms()`` table of each additive fit."""
    rows = []
    for table in tables:
        matches = table[table["penalty"].notna() & (part is None or table["part"] == part)]
        labels = matches["term"].tolist()
        if term in labels:
            matches = matches[matches["term"] == term]
        else:
            matches = matches.loc[[normalise_term(label) == normalise_term(term) for label in labels]]
        if len(matches) != 1:
            options = list(zip(table["part"], table["term"], strict=True))
            raise OptionError(
                f"{term!r} matches {len(matches)} penalised terms. Name one of {options}, with part= if needed."
            )
        rows.append(matches[["chi2", "df"]].to_numpy()[0])
    return compute_d2(*read_statistics(*np.transpose(rows)))


def _build_test_table(statistic: float, df: float, df_resid: float) -> pd.DataFrame:
    # Past this df the F distribution equals its limit in double precision.
    is_limit = df_resid > 1e17
    p_value = special.chdtrc(df, df * statistic) if is_limit else special.fdtrc(df, df_resid, statistic)
    return pd.DataFrame({"statistic": [statistic], "df": [df], "df_resid": [df_resid], "p_value": [p_value]})
