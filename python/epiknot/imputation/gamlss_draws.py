"""Draws from a fitted GAMLSS for the missing responses."""

from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from epiknot._core.additive import compute_penalised_loglik
from epiknot.additive.bootstrap import draw_bootstrap_coefficients
from epiknot.additive.gamlss.problem import GamlssData
from epiknot.additive.gamlss.state import GamlssState
from epiknot.additive.prediction import validate_positive_mu
from epiknot.additive.response import Intervals
from epiknot.additive.source import SourceData
from epiknot.additive.terms import design
from epiknot.additive.terms.design import Basis, Predictor
from epiknot.distributions.conditional import Distribution
from epiknot.distributions.families import Family
from epiknot.errors import DataError
from epiknot.frames import BoolArray, FloatArray, IndexArray
from epiknot.imputation.extrapolation import clip_mu, find_unbounded_rows, validate_extrapolation
from epiknot.imputation.imputed_column import METHODS, ImputedColumn
from epiknot.imputation.parameter_draws import draw_posterior_coefficients
from epiknot.parallel import limit_blas_threads
from epiknot.seeds import Rng, create_generator, resolve_draw_seed
from epiknot.validation import validate_choice, validate_int


@dataclass(frozen=True)
class DrawOptions:
    """The number of data sets, and how their parameters are drawn."""

    m: int
    method: str
    seed: int
    executor: Executor | None = None

    @classmethod
    def from_arguments(cls, m: int, method: str, rng: Rng, executor: Executor | None) -> Self:
        """Validate the arguments of a public call, and resolve ``rng`` to a seed."""
        return cls(
            validate_int("m", m, 1),
            validate_choice("method", method, METHODS),
            resolve_draw_seed(rng),
            executor,
        )


@dataclass(frozen=True, eq=False)
class GamlssImputation:
    """An imputed column, the best fit that drew it, and the data that it completes."""

    column: ImputedColumn
    state: GamlssState
    source: SourceData
    comparison: pd.DataFrame | None = None
    """The table of candidates, if the family was selected."""


@limit_blas_threads()
def draw_values(state: GamlssState, data: GamlssData, rows: IndexArray, options: DrawOptions) -> FloatArray:
    """Return a value for each data set and each of ``rows``, with one draw of the coefficients per data set."""
    family = state.family
    outcome = data.outcome
    _validate_finite_location(state)
    bases = build_bases(state.predictors, data, rows)
    lower, upper = outcome.compute_intervals(family, rows)
    trials = outcome.get_trials(family, rows)
    data.reuse_predictors(state.predictors)
    mu = bases["mu"].apply(state.estimates.coefficients[state.spans["mu"]])
    validate_positive_mu(state, state.frame, rows, mu)
    floor, ceiling = outcome.point_masses
    is_unbounded = find_unbounded_rows(family, np.maximum(lower, floor), np.minimum(upper, ceiling))
    validate_extrapolation(
        state, data.get_bases(state.predictors), _find_observed_rows(state, data), bases, rows, is_unbounded
    )

    values = np.empty((options.m, len(rows)))
    for index, coefficients in enumerate(draw_coefficients(state, data, options)):
        eta = [basis.apply(coefficients[state.spans[part]]) for part, basis in bases.items()]
        probabilities = create_generator(options.seed, 2, index).uniform(2.0**-53, 1, len(rows))
        values[index] = clip_mu(Distribution(family, eta, trials), mu).quantile(probabilities, lower, upper)

    if outcome.needs_rounding(family):
        minimum, maximum = compute_inclusive_bounds(data, family, rows)
        values = np.clip(np.rint(values), np.maximum(minimum, family.support[0] + 1), maximum) + 0.0
    return values.clip(floor, ceiling)


def compute_inclusive_bounds(data: GamlssData, family: Family, rows: IndexArray) -> Intervals:
    """Return the smallest and the largest value that may be imputed in each of ``rows``."""
    lower, upper = data.outcome.compute_intervals(family, rows)
    if data.outcome.needs_rounding(family):
        return np.floor(lower + 0.5), np.ceil(upper - 0.5)
    return lower + family.discrete, upper


def build_bases(predictors: Mapping[str, Predictor], data: GamlssData, rows: IndexArray) -> dict[str, Basis]:
    """Return the basis of each predictor on the ``rows`` to impute."""
    frame = design.take_rows(data.frame, data.covariates, rows)
    try:
        return {part: predictor.build_basis(frame) for part, predictor in predictors.items()}
    except DataError as error:
        advice = "no observed response has. Merge it with another level, or use re() in place of the factor"
        raise DataError(str(error).replace("the fit never saw. Use one of its levels", advice)) from None


def _find_observed_rows(state: GamlssState, data: GamlssData) -> BoolArray:
    """Return a mask of the fitted rows that are observed or interval-censored; if there are none, of all."""
    is_observed = np.ones(len(data.rows), dtype=bool)
    if state.censored_count:
        lower, upper = data.outcome.compute_intervals(state.family, data.rows[-state.censored_count :])
        is_observed[-state.censored_count :] = np.isfinite(upper - lower)
    return is_observed | (not is_observed.any())


def draw_coefficients(state: GamlssState, data: GamlssData, options: DrawOptions) -> Iterable[FloatArray]:
    """Return one draw of the coefficients for each data set."""
    if options.method == "bootstrap":
        return draw_bootstrap_coefficients(state, options.m, options.seed, options.executor)
    model = data.get_model(state.family, state.spec.sigma)
    response = data.outcome.build_response(state.family, data.rows)
    log_smoothing = state.estimates.log_smoothing.tolist()
    return draw_posterior_coefficients(
        [state.estimates],
        np.ones(1),
        lambda coefficients: compute_penalised_loglik(model, response, coefficients, log_smoothing),
        state.divergent_indices,
        options.m,
        options.seed,
    )


def _validate_finite_location(state: GamlssState) -> None:
    """Raise DataError if a coefficient of mu diverges under censoring. A divergent shape can still impute."""
    terms = state.divergent_terms
    parts = {part for part, _ in terms}
    is_at_shape_limit = len(state.links) == 3 and parts != {"mu"}
    if "mu" in parts and state.censored_count and not is_at_shape_limit and state.family.name != "binomial":
        raise DataError(
            f"The estimate of {', '.join(label for _, label in terms[:4])} diverges (separation): a group's "
            "values are all censored, so its imputed values would be arbitrary. Merge that group with "
            "another, give the variable a random intercept with re(), or bound the values on both sides."
        )
