"""Adjustments of a GAMLSS outcome for imputation and for comparing discrete with continuous families."""

from dataclasses import replace
from enum import StrEnum, auto
from typing import Any

import numpy as np

from epiknot.additive.gamlss.problem import GamlssData, GamlssResponse, GamlssSpec, read_response, select_rows
from epiknot.additive.response import omit_rows
from epiknot.additive.source import SourceData
from epiknot.distributions.families import Family, get_family
from epiknot.errors import DataError, OptionError
from epiknot.frames import FloatArray
from epiknot.imputation import rounding
from epiknot.imputation.support_limits import apply_support_limits
from epiknot.validation import as_list


class Adjustment(StrEnum):
    """A transformation of the outcome, recorded in ``Outcome.adjustments``."""

    BINARY = auto()
    """Any two values are a binary response."""
    ROUNDING = auto()
    """A continuous family treats integers as rounded, so that its likelihood is comparable with a count's."""
    BOUNDS = auto()
    """Integer bounds are located within their unit interval, and a constant bound can be a limit of the support."""
    HURDLE = auto()
    """If the bounds make every missing value positive, the likelihood is conditional on a positive response."""


def adjust_outcome(response: GamlssResponse, adjustments: frozenset[str]) -> GamlssResponse:
    """Return ``response`` with the ``adjustments`` applied to its outcome and recorded there."""
    outcome = replace(response.outcome, adjustments=adjustments)
    if Adjustment.BINARY in adjustments and outcome.levels is None:
        y, levels = _as_binary(outcome.y)
        outcome = replace(outcome, y=y, levels=levels)
    is_observed = response.is_usable & ~np.isnan(outcome.y)
    is_imputable = response.is_complete & np.isnan(outcome.y)
    observed = outcome.y[is_observed]
    if Adjustment.BOUNDS in adjustments and response.spec.likelihood == "censored":
        outcome = apply_support_limits(outcome, observed, is_imputable)
    # With only two values, the scale of a rounded family is not identifiable.
    if Adjustment.ROUNDING in adjustments or (
        Adjustment.BOUNDS in adjustments and rounding.has_interior_value(observed)
    ):
        outcome = replace(outcome, rounded=rounding.needs_interval_likelihood(observed))
    if Adjustment.BOUNDS in adjustments and rounding.is_integer_valued(observed):
        bounds = outcome.bounds or (
            np.broadcast_to(-np.inf, len(outcome.y)),
            np.broadcast_to(np.inf, len(outcome.y)),
        )
        outcome = replace(
            outcome, overlaps=rounding.estimate_overlaps(outcome.y, bounds, is_observed | is_imputable)
        )
    response = replace(response, outcome=outcome)
    return _condition_on_positive(response, observed) if Adjustment.HURDLE in adjustments else response


def _condition_on_positive(response: GamlssResponse, observed: FloatArray) -> GamlssResponse:
    """Omit the zeros if no missing value can be 0, so that their frequency does not determine the upper tail."""
    outcome = response.outcome
    if outcome.bounds is None or outcome.trials is not None or outcome.truncation is not None:
        return response
    if not rounding.has_interior_value(observed[observed > 0]) or observed.min() != 0:
        return response
    is_imputable = response.is_complete & np.isnan(outcome.y)
    lower, upper = (bound[is_imputable] for bound in outcome.bounds)
    is_integer = rounding.is_integer_valued(observed)
    if not (lower > 0).all():
        if not is_integer and np.isfinite(upper).any():
            raise DataError(
                f"{outcome.name} has both exact zeros and missing values below upper=, which cannot be told apart. "
                "If the zeros are below a limit of detection too, make them missing (NaN); if not, name a family=."
            )
        return response
    is_usable = response.is_usable.copy()
    omitted = dict(response.omitted)
    omit_rows(is_usable, outcome.y == 0, f"{outcome.name} is zero", omitted)
    if is_integer:
        truncation = np.broadcast_to(1.0, len(is_usable)), np.broadcast_to(np.inf, len(is_usable))
        outcome = replace(outcome, truncation=truncation)
    return replace(response, outcome=outcome, is_usable=is_usable, omitted=omitted)


def _as_binary(y: FloatArray) -> tuple[FloatArray, tuple[float, ...] | None]:
    """Recode a response with two values, such as 1 and 2, as 0 and 1, and return those values as its labels."""
    observed = y[~np.isnan(y)]
    low, high = observed.min(initial=np.inf), observed.max(initial=-np.inf)
    if not low < high or (low, high) == (0, 1) or rounding.has_interior_value(observed):
        return y, None
    return (y - low) / (high - low), (float(low), float(high))


def prepare_comparison(
    spec: GamlssSpec, data: Any, families: Any, sigma: Any, adjustments: frozenset[str] = frozenset()
) -> tuple[GamlssData, list[Family], list[str], SourceData]:
    """Return the rows that every candidate can use, the requested families, sigma's formulas, and the source."""
    requested = (
        []
        if families is None
        else list(dict.fromkeys(map(get_family, as_list("The list of families", families))))
    )
    sigmas = as_list("sigma", sigma)
    if len(requested) == 1:
        replace(spec, sigma="~ 1" if len(sigmas) > 1 else sigmas[0]).validate_for_family(requested[0])
    if spec.trials is not None and any(family.name != "binomial" for family in requested):
        raise OptionError("trials= is for the binomial family alone. Leave it out, or the other families.")
    if not requested and spec.trials is None and not spec.has_bounds and not spec.has_truncation:
        adjustments |= {Adjustment.BINARY}
    if len({family.discrete for family in requested}) != 1:
        adjustments |= {Adjustment.ROUNDING, Adjustment.BOUNDS}
    source = SourceData(data, spec.get_column_names(sigmas))
    response = read_response(spec, source.frame, requested[0] if len(requested) == 1 else None, sigmas)
    return select_rows(adjust_outcome(response, adjustments)), requested, list(dict.fromkeys(sigmas)), source
