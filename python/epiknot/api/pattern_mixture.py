"""The call that runs a pattern-mixture sensitivity analysis."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from epiknot.api.joint_fit import JointFit
from epiknot.api.sensitivity_study import OBSERVED, SensitivityStudy, impute_storable_values
from epiknot.errors import ConvergenceWarning, DataError, OptionError, SizeError, StatisticalWarning, warn
from epiknot.frames import FloatArray
from epiknot.joint.dropout.delta_imputation import (
    Delta,
    Imputer,
    build_missed_rows,
    evaluate_delta,
    fit_by_pattern,
    parse_specific_terms,
)
from epiknot.joint.dropout.patterns import (
    MAX_LEVERAGE_DERIVED,
    MAX_LEVERAGE_EXPLICIT,
    PatternSelection,
    assign_patterns,
    find_dropout,
    merge_sparse_patterns,
)
from epiknot.joint.dropout.refits import Refitter, Scenario, describe_scenario_nonconvergence, refit
from epiknot.joint.dropout.state import StudyState
from epiknot.joint.fitting import warn_of_diagnostics, warn_of_quadrature
from epiknot.joint.prediction import resolve_alias
from epiknot.joint.state import JointState
from epiknot.seeds import Rng, resolve_fit_seed
from epiknot.validation import check_imputations, validate_bool, validate_choice, validate_float, validate_int

if TYPE_CHECKING:
    from concurrent.futures import Executor

MAX_REFITS = 20_000
_MAX_OUT_OF_RANGE_FRACTION = 0.02


def pattern_mixture(
    fit: JointFit,
    deltas: Mapping[Any, Delta] | Sequence[float] | Delta = 0.0,
    *,
    pattern: Any = None,
    specific: str | None = None,
    thin: str = "merge",
    risk_from: str = "pattern",
    m: int = 20,
    floor: float | None = None,
    ceiling: float | None = None,
    lower: float | None = None,
    upper: float | None = None,
    noise: bool = True,
    executor: Executor | None = None,
    rng: Rng = None,
) -> SensitivityStudy:
    """Assess a joint model's sensitivity to dropout that is missing not at random (MNAR), by delta adjustment.

    The planned visits missed after each person's last measurement are imputed from a joint model with a trend
    for each dropout pattern, plus delta times the time since that measurement. The model is then fitted to
    each completed data set, and the fits are pooled (Gorbach and others 2025).

    Parameters
    ----------
    fit
        A joint model whose visits include the missed ones, with a blank marker; see :func:`planned_visits`.
    deltas
        The scenarios by name, or a list of them, or one. Each is a change in the marker per unit of time, or a
        function that gives it from the missed visits: their own and their person's columns, ``time``,
        ``last_seen``, ``elapsed`` and ``pattern``.
    pattern
        The column of dropout patterns. By default, the number of planned visits up to the last one attended.
    specific
        The marker's terms that differ by pattern, as ``"~ male"``. By default the intercept and the time trend.
    thin
        A pattern that cannot support those terms is joined to the one nearest in number of measurements
        (``"merge"``), or is an error (``"refuse"``).
    risk_from
        With ``"pattern"``, the imputation model allows for the immortal time before dropout: each person's risk
        starts at their pattern's shortest follow-up, and has its own level. ``"entry"`` is the paper's model.
    m
        The number of imputations.
    floor, ceiling
        The ends of the scale of the formula's response, to which imputed values are clipped.
    lower, upper
        Aliases of ``floor`` and ``ceiling``.
    noise
        ``False`` imputes the mean with no residual noise, as the paper did. That understates sigma.
    executor
        A ``concurrent.futures.Executor`` for the refits. The result is the same with or without one.
    rng
        A seed or generator. All scenarios share their random numbers. The default seed is fixed.
    """
    if not isinstance(fit, JointFit):
        raise OptionError(f"fit is a {type(fit).__name__}. Pass the result of epiknot.joint_model.")
    state, cohort = fit.state, fit.state.posterior.cohort
    scenarios = _name_scenarios(deltas)
    seed = resolve_fit_seed(rng)
    noise = validate_bool("noise", noise)
    raise_if_thin = validate_choice("thin", thin, ("merge", "refuse")) == "refuse"
    terms = parse_specific_terms(state, specific)
    has_selection = validate_choice("risk_from", risk_from, ("pattern", "entry")) == "pattern"
    floor = resolve_alias("floor", floor, "lower", lower)
    ceiling = resolve_alias("ceiling", ceiling, "upper", upper)
    bounds = _validate_bounds(state, floor, ceiling)
    dropout = find_dropout(state)
    m = check_imputations(validate_int("m", m, 2), len(cohort.visits.rows) * len(scenarios))
    if m * len(scenarios) > MAX_REFITS:
        raise SizeError(f"{m * len(scenarios):,} refits are past the limit of {MAX_REFITS:,}. Lower m.")
    raw_labels = assign_patterns(state, dropout, pattern)
    rows = build_missed_rows(state, dropout, raw_labels)
    rates = {name: evaluate_delta(name, delta, rows) for name, delta in scenarios.items()}
    leverage = MAX_LEVERAGE_DERIVED if pattern is None else MAX_LEVERAGE_EXPLICIT
    labels, notes = merge_sparse_patterns(
        cohort, dropout, raw_labels, terms, str(state.model.spec.time), leverage, raise_if_thin
    )
    if is_single_pattern := bool(notes) and labels.nunique() == 1:
        notes.append(
            "One pattern is left, so a delta of 0 imputes as if missing at random. To keep patterns apart, name "
            "fewer terms in specific=, or give wider groups with pattern=."
        )
    if is_single_pattern or (notes and pattern is not None):
        warn(" ".join(notes), StatisticalWarning)
    model = fit_by_pattern(
        state,
        labels,
        terms,
        PatternSelection.from_patterns(cohort, dropout, raw_labels) if has_selection else None,
        seed,
    )
    warn_of_diagnostics(model, "The imputation model")
    imputer = Imputer.draw(state, model, dropout, rows, m, noise, bounds, seed)
    if not noise:
        notes.append("Imputed values have no residual noise, so sigma and the intervals are too small.")
    values = {name: impute_storable_values(imputer, rate) for name, rate in rates.items()}
    refits = _refit_scenarios(imputer, values, executor)
    for name, scenario in refits.items():
        warn_of_quadrature(
            max(scenario.fits, key=lambda refitted: refitted.quadrature_error), f"Scenario {name!r}"
        )
        if message := describe_scenario_nonconvergence(repr(name), scenario):
            notes.append(message)
            warn(message, ConvergenceWarning)
    return SensitivityStudy(StudyState(imputer, labels, values, refits, tuple(notes)), fit, JointFit(model))


def _refit_scenarios(
    imputer: Imputer, values: Mapping[Any, FloatArray], executor: Executor | None
) -> dict[Any, Scenario]:
    refitter = Refitter.from_fit(imputer.fit, imputer.dropout.missed)
    scenarios = refit(imputer.fit, refitter, list(values.values()), imputer.seed, executor)
    refitter.posterior.release()
    return dict(zip(values, scenarios, strict=True))


def _name_scenarios(deltas: Any) -> dict[Any, Delta]:
    if not isinstance(deltas, Mapping):
        sequence = list(deltas) if np.iterable(deltas) and not isinstance(deltas, str) else [deltas]
        deltas = {
            f"delta {number}" if callable(delta) else f"delta = {validate_float('deltas', delta):.15g}": delta
            for number, delta in enumerate(sequence, 1)
        }
    if not deltas or OBSERVED in deltas:
        raise OptionError(
            f"deltas must name one or more scenarios, none of them {OBSERVED!r}, as in {{'none': 0}}."
        )
    return dict(deltas)


def _validate_bounds(fit: JointState, floor: float | None, ceiling: float | None) -> tuple[float, float]:
    low = -math.inf if floor is None else validate_float("floor", floor)
    high = math.inf if ceiling is None else validate_float("ceiling", ceiling, above=low)
    values = fit.posterior.measurements.values
    if (outside := np.mean((values < low) | (values > high))) > _MAX_OUT_OF_RANGE_FRACTION:
        raise DataError(
            f"floor={floor!r} and ceiling={ceiling!r} leave out {outside:.0%} of {fit.model.spec.response}, which "
            f"runs from {values.min():.4g} to {values.max():.4g}. Give them on the scale of the formula's response."
        )
    return low, high
