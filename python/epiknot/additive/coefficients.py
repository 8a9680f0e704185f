"""The linear coefficients of an additive fit on the covariates' scale, and the table of term tests."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from epiknot.additive import term_tests
from epiknot.additive.state import AdditiveState
from epiknot.additive.terms.blocks import Penalty
from epiknot.additive.terms.smooths import MAX_DENSE_SIZE, GroupEffect, Spline
from epiknot.errors import SizeError
from epiknot.frames import FloatArray, IndexArray
from epiknot.parallel import limit_blas_threads
from epiknot.wald import build_wald_table


@dataclass(frozen=True)
class PenaltyEntry:
    """One penalty, with the indices of all its term's coefficients and the index of its curve in the term."""

    part: str
    term: Spline | GroupEffect
    indices: IndexArray
    curve_index: int
    penalty: Penalty


@dataclass(frozen=True)
class _LinearMap:
    """The map from the kernel's standardised coefficients to the reported linear coefficients."""

    names: list[tuple[str, str]]
    indices: IndexArray
    scales: FloatArray
    intercepts: dict[int, FloatArray]
    """For each reported intercept, by position in ``names``, its weights on the kernel's coefficients."""


def iterate_penalties(state: AdditiveState) -> Iterator[PenaltyEntry]:
    """Yield the penalties in the order of ``estimates.log_smoothing``."""
    for part, predictor in state.predictors.items():
        for term, span in predictor.iterate_spans():
            indices = state.spans[part].start + np.arange(span.start, span.stop)
            for curve_index, penalty in enumerate(term.penalties):
                yield PenaltyEntry(part, term, indices, curve_index, penalty)


def _build_linear_map(state: AdditiveState) -> _LinearMap:
    names: list[tuple[str, str]] = []
    indices: list[int] = []
    scales: list[float] = []
    intercepts = {}
    for part, predictor in state.predictors.items():
        linear = predictor.linear
        start = state.spans[part].start
        linear_indices = start + np.argsort(linear.order)
        if linear.has_intercept:
            weights = np.zeros(len(state.estimates.coefficients))
            weights[linear_indices] = -linear.centres / linear.scales
            weights[start] = 1.0
            for term, span in predictor.iterate_spans():
                if isinstance(term, GroupEffect) and term.mean_weights is not None:
                    weights[start + span.start : start + span.stop] = term.mean_weights
            intercepts[len(names)] = weights
        names += [(part, name) for name in linear.design.names]
        indices += linear_indices.tolist()
        scales += linear.scales.tolist()
    return _LinearMap(names, np.array(indices, dtype=np.int64), np.array(scales), intercepts)


@limit_blas_threads()
def compute_coefficients(state: AdditiveState) -> tuple[FloatArray, FloatArray]:
    """Return the linear coefficients and their standard errors."""
    linear_map = _build_linear_map(state)
    estimates = state.estimates
    estimate = estimates.coefficients[linear_map.indices] / linear_map.scales
    se = np.sqrt(estimates.get_variances(linear_map.indices)) / linear_map.scales
    for row, weights in linear_map.intercepts.items():
        estimate[row] = weights @ estimates.coefficients
        se[row] = math.sqrt(weights @ estimates.posterior.solve(weights))
    return estimate, se


def build_coefficient_table(state: AdditiveState, level: float) -> pd.DataFrame:
    """Return the linear coefficients with Wald intervals at ``level``."""
    names = {part: predictor.linear.design.names for part, predictor in state.predictors.items()}
    parts = [part for part in names for _ in names[part]]
    terms = [term for part in names for term in names[part]]
    return build_wald_table(parts, terms, *compute_coefficients(state), level, state.interval_df)


@limit_blas_threads()
def build_covariance_table(state: AdditiveState) -> pd.DataFrame:
    """Return the covariance matrix of the linear coefficients, indexed by part and term."""
    linear_map = _build_linear_map(state)
    indices = linear_map.indices
    intercepts = linear_map.intercepts
    if len(indices) > 2 * MAX_DENSE_SIZE:
        raise SizeError(f"vcov() is limited to {2 * MAX_DENSE_SIZE:,} coefficients. Use tidy() or predict().")
    covariance = state.estimates.get_covariance(indices, indices) / np.outer(
        linear_map.scales, linear_map.scales
    )
    for row, weights in intercepts.items():
        solution = state.estimates.posterior.solve(weights)
        covariance_row = solution[indices] / linear_map.scales
        covariance_row[list(intercepts)] = [other @ solution for other in intercepts.values()]
        covariance[row, :] = covariance[:, row] = covariance_row
    index = pd.MultiIndex.from_tuples(linear_map.names, names=["part", "term"])
    return pd.DataFrame(covariance, index=index, columns=index)


@limit_blas_threads()
def build_term_table(state: AdditiveState) -> pd.DataFrame:
    """Return each term's effective degrees of freedom, test of H0: term = 0, and smoothing parameter."""
    parts = list(state.predictors)
    rows = sorted(
        [*_test_linear_terms(state), *_test_penalised_terms(state)], key=lambda row: parts.index(row[0])
    )
    table = pd.DataFrame(rows, columns=["part", "term", "edf", "chi2", "df", "penalty"])
    table = table.astype(dict.fromkeys(["edf", "chi2", "df", "penalty"], float))
    table.insert(5, "p_value", compute_p_value(state, table["chi2"].to_numpy(), table["df"].to_numpy()))
    return table


def _test_linear_terms(state: AdditiveState) -> Iterator[list[Any]]:
    estimates = state.estimates
    for part, predictor in state.predictors.items():
        indices = state.spans[part].start + np.argsort(predictor.linear.order)
        design = predictor.linear.design
        for factors, columns in zip(design.terms, design.columns_of_term, strict=True):
            if factors:
                statistic = term_tests.compute_wald_statistic(
                    estimates.posterior, estimates.coefficients, indices[list(columns)]
                )
                yield [part, ":".join(factors), len(columns), statistic, len(columns), np.nan]


def _test_penalised_terms(state: AdditiveState) -> Iterator[list[Any]]:
    estimates = state.estimates
    for penalty_index, entry in enumerate(iterate_penalties(state)):
        term = entry.term
        smoothing = math.exp(estimates.log_smoothing[penalty_index])
        size = term.size // len(term.curves)
        edf = size - entry.penalty.rank + estimates.penalised_edf[penalty_index]
        if isinstance(term, GroupEffect):
            test = term_tests.compute_variance_test(estimates, entry.indices, entry.penalty, smoothing)
        else:
            if entry.curve_index == 0:
                block = term.build_block(state.get_fitted_frame(entry.part))
            span = slice(entry.curve_index * size, (entry.curve_index + 1) * size)
            test = term_tests.compute_curve_test(
                estimates, entry.indices[span], block, span, entry.penalty, smoothing
            )
        level = term.curves[entry.curve_index]
        yield [entry.part, term.label if level is None else f"{term.label}[{level}]", edf, *test, smoothing]


def compute_p_value(state: AdditiveState, chi2: FloatArray, df: FloatArray | float) -> FloatArray:
    """Return the p-value of ``chi2``: from the F distribution if ``state.interval_df`` is finite."""
    df = np.maximum(df, 1e-9)
    if math.isinf(state.interval_df):
        return special.chdtrc(df, chi2)
    return special.fdtrc(df, state.interval_df, chi2 / df)
