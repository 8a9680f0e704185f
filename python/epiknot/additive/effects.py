"""One term's contribution to a predictor, as a table."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from epiknot import formulas, frames
from epiknot.additive.state import AdditiveState
from epiknot.additive.terms.adjacency import match_labels
from epiknot.additive.terms.smooths import GroupEffect, Spline
from epiknot.errors import OptionError
from epiknot.formulas.names import encode_names
from epiknot.frames import FloatArray, IndexArray
from epiknot.wald import compute_wald_interval

_GRID_SIZE = 101
_MAX_CATEGORICAL_VALUE_COUNT = 2

type _Effect = tuple[dict[str, Any], FloatArray, FloatArray]
"""The columns that identify each row, the estimates, and their variances."""


@dataclass(frozen=True)
class PenalisedTerm:
    """A penalised term, the indices of its coefficients, and the indices of the curves that a label selects."""

    term: Spline | GroupEffect
    indices: IndexArray
    curve_indices: IndexArray


def get_term_aliases(state: AdditiveState, part: str) -> dict[str, list[str]]:
    """Return the label of each term of ``part``, with the variable names that also select it."""
    predictor = state.predictors[part]
    aliases = {
        ":".join(term): [formulas.strip_factor_call(term[0])] if len(term) == 1 else []
        for term in predictor.linear.design.terms
        if term
    }
    aliases |= {term.label: [term.variable] for term in predictor.smooths}
    for names in aliases.values():
        labels = [formulas.get_label(name) for name in names]
        names += [*labels, *map(formulas.quote, labels)]
    return aliases


def get_penalised_terms(state: AdditiveState, part: str) -> dict[str, PenalisedTerm]:
    """Return the penalised terms of ``part`` by label, and each curve of a spline by a factor as ``label[level]``."""
    terms = {}
    for term, span in state.predictors[part].iterate_spans():
        indices = state.spans[part].start + np.arange(span.start, span.stop)
        terms[term.label] = PenalisedTerm(term, indices, np.arange(len(term.curves)))
        for index, level in enumerate(term.curves):
            if level is not None:
                terms[f"{term.label}[{level}]"] = PenalisedTerm(term, indices, np.array([index]))
    return terms


def find_term_labels(state: AdditiveState, term: Any, part: str) -> list[str]:
    """Return the labels that match ``term``: exactly, or else by variable, or else ignoring spaces."""
    aliases = get_term_aliases(state, part)
    labels = list(aliases | get_penalised_terms(state, part))
    text = str(term)
    if text in labels:
        return [text]
    by_variable = [label for label, names in aliases.items() if text in names]
    return by_variable or [label for label in labels if _strip_spaces(label) == _strip_spaces(text)]


def _strip_spaces(label: str) -> str:
    """Remove spaces, except those in column names."""
    return encode_names(label).replace(" ", "")


def compute_effect(state: AdditiveState, term: str, part: str, at: Any, level: float) -> pd.DataFrame:
    """Return the effect of ``term`` on the predictor of ``part`` at the values ``at``, with Wald intervals."""
    label = _resolve_label(state, term, part)
    match get_penalised_terms(state, part).get(label):
        case PenalisedTerm(Spline() as spline, indices, curve_indices):
            keys, estimate, variance = _compute_spline_effect(state, spline, indices, curve_indices, at)
        case PenalisedTerm(GroupEffect() as group_effect, indices):
            keys, estimate, variance = _compute_group_effect(state, group_effect, indices, at)
        case _:
            keys, estimate, variance = _compute_linear_effect(state, part, label, at)
    se = np.sqrt(np.maximum(variance, 0))
    lower, upper, _ = compute_wald_interval(estimate, se, level, state.interval_df)
    results = {"estimate": estimate, "se": se, "lower": lower, "upper": upper}
    return pd.DataFrame(
        {f"{name}_" if name in results else name: values for name, values in keys.items()} | results
    )


def _resolve_label(state: AdditiveState, term: str, part: str) -> str:
    labels = find_term_labels(state, term, part)
    if len(labels) == 1:
        return labels[0]
    choices = ", ".join(map(repr, labels or get_term_aliases(state, part))) or "it has none"
    other_parts = [other for other in state.links if not labels and find_term_labels(state, term, other)]
    hint = f" Or pass part={other_parts[0]!r}." if other_parts else ""
    raise OptionError(f"term={term!r} does not name one term of {part}. Use one of: {choices}.{hint}")


def _get_variable_name(expression: str) -> str:
    return formulas.get_label(formulas.strip_factor_call(expression))


def _parse_grid(at: Any) -> FloatArray:
    try:
        values = np.ravel(np.asarray(at, dtype=np.float64))
    except TypeError, ValueError:
        values = np.array([np.nan])
    if values.size == 0 or not np.isfinite(values).all():
        raise OptionError("at= must be one or more finite numbers.")
    return values


def _compute_contrasts(
    state: AdditiveState, matrix: FloatArray, indices: IndexArray
) -> tuple[FloatArray, FloatArray]:
    """Return the estimates and variances of ``matrix`` times the coefficients at ``indices``."""
    covariance = state.estimates.get_covariance(indices, indices)
    return matrix @ state.estimates.coefficients[indices], np.einsum("rc,rc->r", matrix @ covariance, matrix)


def _compute_spline_effect(
    state: AdditiveState, term: Spline, indices: IndexArray, curve_indices: IndexArray, at: Any
) -> _Effect:
    grid = np.linspace(*term.limits, _GRID_SIZE) if at is None else _parse_grid(at)
    x = np.tile(grid, len(curve_indices))
    curve = np.repeat(curve_indices, len(grid))
    keys: dict[str, Any] = {_get_variable_name(term.variable): x}
    if term.levels is not None:
        keys[_get_variable_name(str(term.by))] = term.levels[term.skipped :][curve]
    return keys, *_compute_contrasts(state, term.evaluate(x, curve).to_dense(), indices)


def _compute_group_effect(state: AdditiveState, term: GroupEffect, indices: IndexArray, at: Any) -> _Effect:
    estimates = state.estimates
    estimate = estimates.coefficients[indices]
    variance = estimates.get_variances(indices)
    if term.mean_weights is not None:
        weights = np.zeros(len(estimates.coefficients))
        weights[indices] = term.mean_weights
        covariance_with_mean = estimates.posterior.solve(weights)[indices]
        estimate = estimate - term.mean_weights @ estimate
        variance = variance - 2 * covariance_with_mean + term.mean_weights @ covariance_with_mean
    selected = (
        np.arange(term.size)
        if at is None
        else match_labels(term.levels, np.ravel(np.asarray(at, dtype=object)))
    )
    if (selected < 0).any():
        unknown = frames.to_python_scalar(np.ravel(at)[selected < 0][0])
        raise OptionError(f"at= has {unknown!r}, which is not in {term.label}.")
    return {_get_variable_name(term.variable): term.levels[selected]}, estimate[selected], variance[selected]


def _find_linear_term(state: AdditiveState, part: str, label: str) -> tuple[int, tuple[str, ...]]:
    """Return the index of the term in the design, and its factors."""
    terms = state.predictors[part].linear.design.terms
    index = [":".join(term) for term in terms].index(label)
    return index, terms[index]


def is_continuous_term(state: AdditiveState, part: str, label: str) -> bool:
    """Return whether the linear term ``label`` is a function of one numeric column with more than two values."""
    return _is_continuous(_find_linear_term(state, part, label)[1], state.get_fitted_frame(part))


def _is_continuous(factors: tuple[str, ...], frame: pd.DataFrame) -> bool:
    names = formulas.find_columns(factors, frame)
    if len(names) != 1 or formulas.strip_factor_call(factors[0]) != factors[0]:
        return False
    values = formulas.evaluate_column(formulas.quote(names[0]), frame)
    return values.dtype.kind in "fiu" and values.nunique() > _MAX_CATEGORICAL_VALUE_COUNT


def _compute_linear_effect(state: AdditiveState, part: str, label: str, at: Any) -> _Effect:
    """Return contrasts along the term's variable if it reads one column, and otherwise its coefficients."""
    linear = state.predictors[part].linear
    frame = state.get_fitted_frame(part)
    term_index, factors = _find_linear_term(state, part, label)
    columns = list(linear.design.columns_of_term[term_index])
    indices = state.spans[part].start + np.argsort(linear.order)[columns]
    scales = linear.scales[columns]
    names = formulas.find_columns(factors, frame)
    if len(names) != 1:
        keys = {"term": [linear.design.names[column] for column in columns]}
        return (
            keys,
            state.estimates.coefficients[indices] / scales,
            state.estimates.get_variances(indices) / scales**2,
        )
    values = formulas.evaluate_column(formulas.quote(names[0]), frame)
    if _is_continuous(factors, frame):
        grid = pd.Series(
            np.linspace(values.min(), values.max(), _GRID_SIZE) if at is None else _parse_grid(at)
        )
        reference = pd.Series([values.mean()])
    else:
        levels = values.drop_duplicates().sort_values(
            key=lambda labels: labels.astype(str) if labels.dtype == object else labels
        )
        grid = levels if at is None else pd.Series(np.ravel(np.asarray(at, dtype=object))).infer_objects()
        reference = levels[:1]
    points = pd.concat([reference, grid], ignore_index=True)
    rows = frame.iloc[np.zeros(len(points), dtype=int)].reset_index(drop=True)
    rows[values.name] = points
    matrix = linear.design.term_matrix(term_index, rows)
    return {names[0]: grid.to_numpy()}, *_compute_contrasts(state, (matrix[1:] - matrix[0]) / scales, indices)
