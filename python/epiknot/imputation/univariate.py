"""Multiple imputation of one column from a GAMLSS. Functions take a frame or a mapping of arrays."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from epiknot import formulas
from epiknot.additive.gamlss.candidates import rank_families
from epiknot.additive.gamlss.problem import LIKELIHOODS, GamlssData, GamlssSpec, read_response, select_rows
from epiknot.additive.gamlss.state import GamlssState, fit_gamlss
from epiknot.additive.source import SourceData
from epiknot.additive.terms import design
from epiknot.distributions.families import FAMILIES, Family
from epiknot.errors import DataError
from epiknot.frames import FloatArray, IndexArray, get_column
from epiknot.imputation.extrapolation import find_unbounded_rows, warn_of_outliers
from epiknot.imputation.gamlss_draws import (
    DrawOptions,
    GamlssImputation,
    compute_inclusive_bounds,
    draw_values,
)
from epiknot.imputation.imputed_column import METHODS, ImputedColumn, describe_bounds, find_rows_to_impute
from epiknot.imputation.model_averaging import draw_from_best
from epiknot.imputation.outcome import Adjustment, adjust_outcome, prepare_comparison
from epiknot.validation import check_imputations, validate_choice

# Each has a member or a limit with infinite variance, which data censored in that tail cannot exclude.
_HEAVY_TAILED_FAMILIES = frozenset(
    {"student_t", "inverse_gaussian", "bccg", "fisk", "dagum", "singh_maddala"}
)
_BOUNDS = frozenset({Adjustment.BOUNDS})


def impute_column(
    spec: GamlssSpec, frame: Any, family: Any, sigma: Any, incomplete: str, options: DrawOptions
) -> GamlssImputation:
    """Fit each candidate ``family`` and ``sigma``, and impute by model averaging.

    The default families are those whose draws have a finite variance within the bounds of every row.
    """
    adjustments = _BOUNDS | {Adjustment.HURDLE} if family is None else _BOUNDS
    data, families, sigmas, source = prepare_comparison(
        spec, frame, family, _list_default_sigmas(spec.formula) if sigma is None else sigma, adjustments
    )
    # Validate the rows and m before the candidates are fitted.
    rows, omitted = find_rows_to_impute(data, incomplete)
    _reject_categories(data)
    check_imputations(options.m, len(rows))
    lower, upper = data.outcome.compute_intervals(FAMILIES["normal"], rows)

    def is_candidate(candidate: Family, sigma_formula: str) -> bool:
        if families or not find_unbounded_rows(candidate, lower, upper).any():
            return True
        if candidate.name == "lognormal" and sigma is None:
            # With a varying sigma, the mean is doubly exponential in the covariates.
            return design.is_constant(sigma_formula)
        return candidate.name not in _HEAVY_TAILED_FAMILIES

    ranking = rank_families(data, families, sigmas, source, options.executor, is_candidate)
    # A divergent shape can be a spike on tied values, so such fits are used only if there are no others.
    states = [state for state in ranking.states if not state.is_at_shape_limit] or ranking.states
    state, values, notes = draw_from_best(states, data, rows, options)
    column = _build_column(state, data, rows, values, omitted, options)
    return GamlssImputation(replace(column, notes=[*column.notes, *notes]), state, source, ranking.table)


def impute_from_state(
    state: GamlssState,
    source: SourceData,
    overrides: Mapping[str, Any],
    incomplete: str,
    options: DrawOptions,
) -> GamlssImputation:
    """Impute from a fit, which is refitted if its likelihood changes.

    ``overrides`` has new values of ``lower``, ``upper`` and ``likelihood``; None retains the fit's value.
    """
    spec = replace(state.spec, **{name: value for name, value in overrides.items() if value is not None})
    validate_choice("likelihood", spec.likelihood, LIKELIHOODS)
    source = source.add_columns(spec.get_column_names())
    response = read_response(spec, source.frame, state.family)
    data = select_rows(adjust_outcome(response, state.outcome.adjustments | _BOUNDS))
    if _needs_refit(state, data):
        state = fit_gamlss(data, state.family, source)
    rows, omitted = find_rows_to_impute(data, incomplete)
    _reject_categories(data)
    source.warn_if_columns_dropped()
    check_imputations(options.m, len(rows))
    values = draw_values(state, data, rows, options)
    return GamlssImputation(_build_column(state, data, rows, values, omitted, options), state, source)


def _list_default_sigmas(formula: str) -> list[str]:
    """Return a constant formula, and one with the linear terms and splines of ``formula``."""
    parsed = design.parse(formula, response=True)
    terms = [":".join(map(formulas.format_factor, term)) for term in parsed.terms if term]
    terms += [call.label for call in parsed.specials if call.function == "s"]
    return list(dict.fromkeys(["~ 1", f"~ {' + '.join(terms) or 1}"]))


def _reject_categories(data: GamlssData) -> None:
    """Raise DataError if the column is categorical but was read as numbers, since draws would add categories."""
    name = data.outcome.name
    if data.outcome.levels is None and isinstance(get_column(data.frame, name).dtype, pd.CategoricalDtype):
        raise DataError(
            f"Column {name!r} is categorical, and a GAMLSS would draw values outside its categories. Convert it to "
            "numbers, or call ek.impute without family=, sigma= and bounds."
        )


def _needs_refit(state: GamlssState, data: GamlssData) -> bool:
    """Return whether ``data`` gives another likelihood than the one that ``state`` maximised."""
    outcome = data.outcome
    has_support_limit = np.isfinite(outcome.point_masses).any() or outcome.truncation is not None
    # gamlss() applies bounds literally; imputation can treat them as limits of the support, or as rounded.
    is_adjusted = (
        (has_support_limit and data.spec.has_bounds)
        or outcome.is_rounded(state.family)
        or (data.censored_count > 0 and outcome.needs_rounding(state.family))
    )
    has_new_bounds = not (
        np.array_equal(data.spec.lower, state.spec.lower)
        and np.array_equal(data.spec.upper, state.spec.upper)
    )
    return bool(
        data.censored_count != state.censored_count
        or (has_new_bounds and (data.censored_count > 0 or is_adjusted))
        or (is_adjusted and Adjustment.BOUNDS not in state.outcome.adjustments)
    )


def _build_column(
    state: GamlssState,
    data: GamlssData,
    rows: IndexArray,
    values: FloatArray,
    omitted: Mapping[str, int],
    options: DrawOptions,
) -> ImputedColumn:
    lower, upper = compute_inclusive_bounds(data, state.family, rows)
    known_values = np.concatenate([data.outcome.y, lower, upper])
    is_count = state.family.discrete or (data.outcome.rounded and 0 in data.outcome.y)
    warnings = warn_of_outliers(data.outcome, rows, values, known_values, is_count=is_count)
    return ImputedColumn(
        name=data.outcome.name,
        rows=rows,
        values=values,
        lower=lower,
        upper=upper,
        levels=data.outcome.levels,
        seed=options.seed,
        summary_fields=_describe_model(state, data, options.method),
        notes=warnings + _suggest_bounds(state, data, values),
        omitted=omitted,
    )


def _suggest_bounds(state: GamlssState, data: GamlssData, values: FloatArray) -> list[str]:
    """Return notes on draws that cross a probable limit of the variable's range."""
    notes = []
    if data.spec.lower is None and values.min() < 0 <= np.nanmin(data.outcome.y):
        notes.append(
            "Some imputed values are negative, though no observed one is. If that cannot be, pass lower=0."
        )
    may_have_ceiling = data.outcome.rounded and not state.censored_count and data.spec.upper is None
    if may_have_ceiling and values.max() > (maximum := np.nanmax(data.outcome.y)):
        notes.append(
            f"Some imputed values are above {maximum:g}, though no observed one is. If the scale ends there, "
            f"pass upper={maximum:g}."
        )
    return notes


def _describe_model(state: GamlssState, data: GamlssData, method: str) -> dict[str, Any]:
    fields: dict[str, Any] = {"Family": state.family_label}
    fields |= {part: text for part, text in state.formulas.items() if part != "mu"}
    fields |= describe_bounds(data.spec.lower, data.spec.upper)
    for name, overlap in zip(("Lower bound", "Upper bound"), data.outcome.overlaps or (), strict=False):
        if name in fields and state.censored_count and not state.family.discrete:
            fields[name] = (
                f"{fields[name]}; {overlap.max():.0%} of the values equal to it are taken as observed"
            )
    fields["Fitted to"] = "observed and censored rows" if state.censored_count else "complete cases"
    fields["Parameters drawn"] = METHODS[method]
    return fields
