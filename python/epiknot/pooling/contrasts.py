"""Linear combinations of the pooled quantities."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from epiknot.errors import DataError, OptionError
from epiknot.frames import FloatArray, IndexArray
from epiknot.pooling import term_names
from epiknot.pooling.covariance import iterate_covariances
from epiknot.pooling.estimates import PoolingInput
from epiknot.pooling.state import PooledState, format_row_label


@dataclass(frozen=True, eq=False)
class Contrasts:
    """Named linear combinations. ``weights`` has a row for each, and a column for each quantity in ``indices``."""

    names: list[Any]
    indices: IndexArray
    weights: FloatArray


def as_term_list(hypothesis: Any) -> list[str] | None:
    """Return ``hypothesis`` as a list of term names, or None if it does not consist of names."""
    if isinstance(hypothesis, str):
        return [hypothesis]
    is_array = isinstance(hypothesis, np.ndarray) and hypothesis.ndim > 0
    if is_array or isinstance(hypothesis, list | tuple | pd.Index | pd.Series):
        terms = list(hypothesis)
        return terms if terms and all(isinstance(term, str) for term in terms) else None
    return None


def select_terms(state: PooledState, terms: list[str], part: str | None) -> Contrasts:
    """Return one contrast for each coefficient of ``terms``."""
    labels = term_names.select_part(state, part)
    indices = sorted({index for term in terms for index in term_names.find_term_indices(labels, term)})
    return Contrasts([labels[index] for index in indices], np.array(indices), np.eye(len(indices)))


def read_contrasts(state: PooledState, weights: Any, part: str | None) -> Contrasts:
    """Read weights by coefficient name, a mapping or frame of several such, or a vector or matrix."""
    labels = term_names.select_part(state, part)
    rows = _as_named_rows(weights)
    if rows is None:
        matrix = np.atleast_2d(_as_finite_array(weights))
        if matrix.ndim != 2 or matrix.shape[1] != len(labels):
            raise OptionError(
                f"The contrast matrix has shape {matrix.shape}. Give it {len(labels)} columns, one for each row of "
                "tidy(), or pass a mapping from coefficient names to weights."
            )
        names: list[Any] = [f"contrast {index + 1}" for index in range(len(matrix))]
        indices = np.array(list(labels))
    else:
        names = [name for name, _ in rows]
        indices = np.arange(state.estimates.shape[1])
        matrix = np.zeros((len(rows), len(indices)))
        for row_index, (_, row) in enumerate(rows):
            for name, weight in row.items():
                if (value := _as_finite_array(weight)).ndim:
                    raise OptionError(f"The weight of {name!r} is {weight!r:.60}. Give one number.")
                matrix[row_index, term_names.find_coefficient_index(state, labels, name)] += value
    if len(matrix) == 0 or not matrix.any(axis=1).all():
        raise OptionError("A contrast is empty or has only zero weights. Give each a non-zero weight.")
    is_used = matrix.any(axis=0)
    return Contrasts(names, indices[is_used], matrix[:, is_used])


def _as_named_rows(weights: Any) -> list[tuple[Any, Any]] | None:
    """Return each contrast's name and its weights by coefficient, or None if ``weights`` has no labels."""
    if isinstance(weights, pd.DataFrame):
        return list(weights.iterrows())
    if not isinstance(weights, Mapping | pd.Series):
        return None
    if all(isinstance(row, Mapping | pd.Series) for _, row in weights.items()):
        return list(weights.items())
    return [("contrast 1", weights)]


def _as_finite_array(weights: Any) -> FloatArray:
    message = "Contrast weights must be finite numbers, as in {{'a': 1, 'b': -1}}, but got {!r:.60}."
    try:
        values = np.asarray(weights, dtype=np.float64)
    except TypeError, ValueError:
        raise OptionError(message.format(weights)) from None
    if not np.isfinite(values).all():
        raise OptionError(message.format(weights))
    return values


def evaluate_contrasts(state: PooledState, contrasts: Contrasts) -> tuple[FloatArray, FloatArray]:
    """Return the contrasts' estimates and covariance matrices, whose first axis is the data set."""
    indices, weights = contrasts.indices, contrasts.weights
    covariances = []
    for covariance in iterate_covariances(state, indices):
        if (is_undefined := np.isnan(covariance.diagonal())).any():
            label = format_row_label(state.names, int(indices[is_undefined.argmax()]))
            raise DataError(f"The fits give no variance for {label}. Leave it out.")
        covariances.append(weights @ covariance @ weights.T)
    return state.estimates[:, indices] @ weights.T, np.array(covariances)


def get_complete_df(state: PooledState, contrasts: Contrasts) -> FloatArray:
    """Return each contrast's complete-data degrees of freedom: the minimum over its quantities."""
    df = np.broadcast_to(state.df_complete, state.estimates.shape[1])[contrasts.indices]
    return np.where(contrasts.weights != 0, df, np.inf).min(axis=1)


def build_contrast_inputs(state: PooledState, contrasts: Contrasts) -> list[PoolingInput]:
    """Return the estimates of ``contrasts`` in each data set."""
    df_complete = get_complete_df(state, contrasts)
    is_untested = None
    if state.is_untested is not None:
        is_untested = (contrasts.weights != 0) @ state.is_untested[contrasts.indices]
    return [
        PoolingInput(
            {"term": contrasts.names},
            estimate,
            # Rounding can make the variance of a constant combination negative.
            np.sqrt(np.maximum(covariance.diagonal(), 0)),
            df_complete,
            is_untested=is_untested,
            get_covariance=partial(np.asarray, covariance),
        )
        for estimate, covariance in zip(*evaluate_contrasts(state, contrasts), strict=True)
    ]
