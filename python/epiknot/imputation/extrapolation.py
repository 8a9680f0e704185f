"""A guard against imputing rows whose predictors are extrapolated far beyond the observed rows."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from epiknot import frames
from epiknot.additive.response import Outcome
from epiknot.additive.state import AdditiveState
from epiknot.additive.terms import design
from epiknot.additive.terms.design import Basis
from epiknot.additive.terms.smooths import GroupEffect
from epiknot.distributions.conditional import Distribution
from epiknot.distributions.families import Family
from epiknot.errors import DataError, StatisticalWarning, warn
from epiknot.frames import BoolArray, FloatArray, IndexArray
from epiknot.seeds import create_generator

_DRAW_COUNT = 12
_MARGIN_IN_SDS = 4
_MARGIN_IN_RANGES = 2
_MAX_FACTOR = 20
# The substitutes for a residual standard deviation in predictors that have none.
_COUNT_UNIT = 0.75
_SHAPE_UNIT = 0.5
# Distances from the observed values, in units of their range, above which draws are reported.
_OUTLIER_DISTANCE = 3
_EXTREME_DISTANCE = 10


def find_unbounded_rows(family: Family, lower: FloatArray, upper: FloatArray) -> BoolArray:
    """Return a mask of the rows that have no bound on a side on which the support of ``family`` is infinite."""
    return np.isinf(upper - np.maximum(lower, family.support[0]))


def validate_extrapolation(
    state: AdditiveState,
    fitted_bases: Mapping[str, Basis],
    observed_rows: Any,
    imputed_bases: Mapping[str, Basis],
    rows: IndexArray,
    is_unbounded: BoolArray,
) -> None:
    """Raise DataError if a predictor, plus or minus two standard errors, is far outside its range in observed rows.

    ``observed_rows`` indexes ``fitted_bases``. ``imputed_bases`` are the bases of ``rows``, of which only those with
    ``is_unbounded`` are checked.
    """
    family = state.family
    coefficients = state.estimates.coefficients
    if family.name == "binomial" or not is_unbounded.any():
        return
    posterior = state.estimates.condition_on(state.divergent_indices)
    noise = [
        posterior.unwhiten(white)
        for white in create_generator(0).standard_normal((_DRAW_COUNT, len(coefficients)))
    ]
    for part in family.parameters:
        span = state.spans[part]
        is_slope = _find_slope_coefficients(state, part)
        if not is_slope.any():
            continue
        fitted_basis, basis = (replace(bases[part], offset=None) for bases in (fitted_bases, imputed_bases))
        slopes = coefficients[span] * is_slope
        fitted_eta = fitted_basis.apply(slopes)[observed_rows]
        eta = basis.apply(slopes)
        low, high = fitted_eta.min(), fitted_eta.max()
        half_width = 2 * np.sqrt(sum(basis.apply(draw[span] * is_slope) ** 2 for draw in noise) / _DRAW_COUNT)
        margin = _compute_margin(state, part, fitted_bases, high - low)
        # Counts are bounded below by 0, so a low predictor is harmless.
        is_extrapolated = is_unbounded & (
            (eta + half_width > high + margin) | (eta - half_width < low - margin) & (not family.discrete)
        )
        if is_extrapolated.any():
            worst = int(np.argmax(np.where(is_extrapolated, np.abs(eta - (low + high) / 2) + half_width, 0)))
            raise DataError(
                _format_extrapolation_error(
                    state, part, observed_rows, rows[worst], int(is_extrapolated.sum())
                )
            )


def clip_mu(distribution: Distribution, fitted_mu: FloatArray) -> Distribution:
    """Keep a drawn mu that must be positive above ``fitted_mu / _MAX_FACTOR``, since it has no link to do so."""
    if not distribution.family.needs_positive_predictor:
        return distribution
    return replace(
        distribution, eta=[np.maximum(distribution.eta[0], fitted_mu / _MAX_FACTOR), *distribution.eta[1:]]
    )


def warn_of_outliers(
    outcome: Outcome,
    rows: IndexArray,
    values: FloatArray,
    known_values: FloatArray,
    *,
    is_count: bool = False,
) -> list[str]:
    """Warn of rows in which over a quarter of the draws are outliers or any is extreme; return the message.

    ``known_values`` has the observed values and the bounds.
    """
    finite = known_values[np.isfinite(known_values)]
    low, high = finite.min(), finite.max()
    # Counts above a top code have long tails.
    unit = (3 if is_count else 1) * (high - low or 1.0)
    if max(low - values.min(), values.max() - high) <= _OUTLIER_DISTANCE * unit:
        return []
    distances = np.maximum(low - values, values - high) / unit
    is_flagged = (distances > _OUTLIER_DISTANCE).sum(axis=0) > len(values) / 4
    is_flagged |= (distances > _EXTREME_DISTANCE).any(axis=0)
    if not is_flagged.any():
        return []
    index = np.argmax(is_flagged)
    note = (
        f"Imputed values of {outcome.name} in {is_flagged.sum():,} rows lie far outside the observed values and "
        f"bounds ({low:g} to {high:g}), such as {values[distances[:, index].argmax(), index]:g} in row "
        f"{frames.to_python_scalar(outcome.index[rows[index]])!r}. They are extrapolated. Check the covariates of "
        "that row, and pass both lower= and upper= if you know them."
    )
    warn(note, StatisticalWarning)
    return [note]


def _find_slope_coefficients(state: AdditiveState, part: str) -> BoolArray:
    """Return a mask of the coefficients of ``part``, without the intercept, group effects and divergent ones."""
    predictor = state.predictors[part]
    is_slope = np.ones(len(state.estimates.coefficients), dtype=bool)
    is_slope[state.divergent_indices] = False
    is_slope = is_slope[state.spans[part]]
    is_slope[: int(predictor.linear.has_intercept)] = False
    for term, span in predictor.iterate_spans():
        is_slope[span] &= not isinstance(term, GroupEffect)
    return is_slope


def _compute_margin(
    state: AdditiveState, part: str, fitted_bases: Mapping[str, Basis], eta_range: float
) -> float:
    """Return how far the predictor of ``part`` may lie outside its observed range, whose width is ``eta_range``."""
    if part != "mu":
        unit = _SHAPE_UNIT
    elif state.family.discrete:
        unit = _COUNT_UNIT
    else:
        unit = _estimate_residual_sd(state, fitted_bases)
    max_margin = math.inf if part == "mu" and state.family.in_units else math.log(_MAX_FACTOR)
    return max(_MARGIN_IN_SDS * unit, min(_MARGIN_IN_RANGES * eta_range, max_margin))


def _estimate_residual_sd(state: AdditiveState, fitted_bases: Mapping[str, Basis]) -> float:
    """Return half the width of the central 68% interval at the mean predictors, on the scale of mu's predictor."""
    family = state.family
    coefficients = state.estimates.coefficients
    eta = [
        np.full(2, fitted_bases[part].apply(coefficients[state.spans[part]]).mean())
        for part in family.parameters
    ]
    quantiles = Distribution(family, eta).quantile(np.array([0.16, 0.84]))
    return float(np.ptp(quantiles if family.in_units else np.log(quantiles))) / 2


def _describe_outlying_covariates(
    state: AdditiveState, part: str, observed_rows: Any, row: int
) -> Iterator[tuple[float, str]]:
    """Yield the relative excess and a description of each numeric covariate of ``row`` outside its observed range."""
    for name in design.find_used_columns([state.predictors[part].formula], state.frame):
        if (column := frames.get_column(state.frame, name)).dtype.kind in "fiu":
            values: FloatArray = frames.as_numbers(column, name)
            observed = values[state.rows[part][observed_rows]]
            low, high = observed.min(), observed.max()
            value = values[row]
            if (excess := max(low - value, value - high)) > 0:
                text = f"{name} is {value:g}, but runs from {low:g} to {high:g} where {state.outcome.name} is observed"
                yield excess / (high - low or 1.0), text


def _format_extrapolation_error(
    state: AdditiveState, part: str, observed_rows: Any, row: int, count: int
) -> str:
    _, cause = max(
        _describe_outlying_covariates(state, part, observed_rows, row),
        default=(0, "few observed rows have covariates like its own"),
    )
    remedy = "make its curve a linear term" if part == "mu" else f"pass {part}='~ 1'"
    label = frames.to_python_scalar(state.frame.index[row])
    return (
        f"The data say too little about the {state.family.name} model's {part} in {count:,} of the rows to be "
        f"imputed, which need extrapolation. In row {label!r}, {cause}. Correct that covariate, leave out such "
        f"rows, {remedy}, or bound the values with both lower= and upper=."
    )
