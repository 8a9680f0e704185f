"""Multiple imputation from a selection model, for outcomes that are missing not at random (MNAR)."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from epiknot._core.selection import compute_penalised_loglik
from epiknot.additive.prediction import validate_positive_mu
from epiknot.additive.response import may_name_column, read_bounds
from epiknot.additive.sandwich import get_model_based
from epiknot.additive.selection.dependence import compute_mean_row
from epiknot.additive.selection.diagnostics import list_warnings
from epiknot.additive.selection.problem import Likelihood, SelectionData
from epiknot.additive.selection.profile import Profile
from epiknot.additive.selection.state import SelectionState, build_bases, evaluate_predictors
from epiknot.additive.source import SourceData
from epiknot.additive.terms.design import is_constant
from epiknot.distributions.conditional import Distribution
from epiknot.errors import StatisticalWarning, warn
from epiknot.frames import FloatArray, IndexArray
from epiknot.imputation.extrapolation import clip_mu, find_unbounded_rows, validate_extrapolation
from epiknot.imputation.imputed_column import ImputedColumn, describe_bounds, find_rows_to_impute
from epiknot.imputation.parameter_draws import draw_posterior_coefficients
from epiknot.parallel import limit_blas_threads
from epiknot.seeds import Rng, create_generator, resolve_draw_seed
from epiknot.validation import check_imputations

_LARGE_SAMPLE_ROW_COUNT = 20_000


@dataclass(frozen=True)
class ImputationRequest:
    """The validated arguments of an imputation. Each row's value lies in (lower, upper]."""

    m: int
    rows: IndexArray
    lower: FloatArray
    upper: FloatArray
    seed: int
    omitted: dict[str, int]
    summary_fields: dict[str, Any]


def read_request(
    state: SelectionState,
    data: SelectionData,
    source: SourceData,
    m: int,
    lower: Any,
    upper: Any,
    incomplete: str,
    rng: Rng,
) -> ImputationRequest:
    """Validate the arguments of :meth:`SelectionFit.impute`, and read the bounds of the rows to impute."""
    frame = source.add_columns(filter(may_name_column, (lower, upper))).frame
    rows, omitted = find_rows_to_impute(data, incomplete)
    weights = data.outcome.weights
    if weights is not None and not data.has_sampling_weights and (weights[rows] > 1).any():
        warn(
            "Each row gets one draw, whatever its weight, which makes pooled intervals too wide if a row "
            "stands for several people. In that case repeat such rows, and fit without weights.",
            StatisticalWarning,
        )
    is_imputed = np.zeros(len(frame), dtype=bool)
    is_imputed[rows] = True
    outcome = replace(data.outcome, bounds=read_bounds(frame, lower, upper, is_imputed))
    limits = outcome.compute_intervals(state.family, rows)
    source.warn_if_columns_dropped()
    m = check_imputations(m, len(rows))
    return ImputationRequest(m, rows, *limits, resolve_draw_seed(rng), omitted, describe_bounds(lower, upper))


@limit_blas_threads()
def draw_values(
    state: SelectionState,
    data: SelectionData,
    request: ImputationRequest,
    *,
    profile: Profile | None = None,
    coefficient_draws: Iterable[FloatArray] | None = None,
    paired: bool = False,
) -> FloatArray:
    """Return the imputed values at ``coefficient_draws``, or else at posterior draws that follow ``profile``.

    ``paired`` draws by inversion, which is slower, so that fits with one seed have common random numbers.
    """
    rows = request.rows
    lower, upper = request.lower, request.upper
    likelihood = data.build_likelihood(state.candidate)
    bases = build_bases(state, rows)
    mu = bases["mu"].apply(state.estimates.coefficients[state.spans["mu"]])
    validate_positive_mu(state, state.frame, rows, mu)
    is_unbounded = find_unbounded_rows(state.family, lower, upper)
    validate_extrapolation(state, data.get_bases(state.predictors), slice(None), bases, rows, is_unbounded)
    if coefficient_draws is None:
        coefficient_draws = _draw_coefficients(state, data, likelihood, profile, request)
    values = np.empty((request.m, len(rows)))
    for index, coefficients in enumerate(coefficient_draws):
        missing_log_odds, copula_predictor, margin = evaluate_predictors(state, bases, coefficients)
        margin = clip_mu(margin, mu)
        generator = create_generator(request.seed, 2, index)
        columns = [
            missing_log_odds,
            copula_predictor,
            _compute_log_odds(margin, lower),
            _compute_log_odds(margin, upper),
            generator.uniform(2.0**-53, 1, len(rows)),
        ]
        probabilities = likelihood.copula.compute_missing_quantiles(
            *columns, seed=None if paired else resolve_draw_seed(generator)
        )
        values[index] = margin.quantile(probabilities, lower, upper)
    return values


def build_column(state: SelectionState, request: ImputationRequest, values: FloatArray) -> ImputedColumn:
    """Return ``values`` with their bounds and a description of the model."""
    fields = {"Family": state.family.name, "Copula": state.candidate.copula.name, "Kendall's tau": state.tau}
    return ImputedColumn(
        name=state.outcome.name,
        rows=request.rows,
        values=values,
        lower=request.lower + state.family.discrete,
        upper=request.upper,
        levels=state.outcome.levels,
        seed=request.seed,
        summary_fields=fields | request.summary_fields,
        notes=[message for message, _ in list_warnings(state)],
        omitted=request.omitted,
    )


def _compute_log_odds(margin: Distribution, bound: FloatArray) -> FloatArray:
    return bound if np.isinf(bound).all() else np.subtract(*margin.log_tails(bound))


def _draw_coefficients(
    state: SelectionState,
    data: SelectionData,
    likelihood: Likelihood,
    profile: Profile | None,
    request: ImputationRequest,
) -> Iterator[FloatArray]:
    model = data.get_model(state.candidate.parts)
    log_smoothing = state.estimates.log_smoothing.tolist()
    fixed_indices = state.divergent_indices
    if state.dependence.at_boundary or (profile and len(profile.fits) > 1):
        span = state.spans["theta"]
        fixed_indices = np.union1d(fixed_indices, np.arange(span.start, span.stop))

    def compute_log_posterior(coefficients: FloatArray) -> float:
        return compute_penalised_loglik(model, likelihood, coefficients, log_smoothing)

    # Rejection sampling costs more than the fit, and a large sample seldom needs it.
    is_normal = data.observed_count > _LARGE_SAMPLE_ROW_COUNT and _is_posterior_quadratic(
        state, data, fixed_indices, compute_log_posterior
    )
    return draw_posterior_coefficients(
        profile.fits if profile else [state.estimates],
        profile.probabilities if profile else np.ones(1),
        None if is_normal else compute_log_posterior,
        fixed_indices,
        request.m,
        request.seed,
    )


def _is_posterior_quadratic(
    state: SelectionState,
    data: SelectionData,
    fixed_indices: IndexArray,
    compute_log_posterior: Callable[[FloatArray], float],
) -> bool:
    """Return whether the log posterior drops by 2 ± 0.5 at two standard errors in nu and in a varying theta."""
    parts = ["nu"] if "nu" in state.links else []
    if not is_constant(state.formulas.get("theta", "~ 1")):
        parts.append("theta")
    mode = state.estimates.coefficients
    posterior = get_model_based(state.estimates).condition_on(fixed_indices)
    for part in parts:
        contrast = np.zeros(len(mode))
        contrast[state.spans[part]] = compute_mean_row(data.get_basis(part))
        step = posterior.solve(contrast)
        step *= 2 / np.sqrt(contrast @ step + 1e-300)
        drops = (
            state.estimates.penalised_loglik - compute_log_posterior(mode + sign * step) for sign in (-1, 1)
        )
        if not all(abs(drop - 2) < 0.5 for drop in drops):
            return False
    return True
