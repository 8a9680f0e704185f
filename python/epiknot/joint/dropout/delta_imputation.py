"""The imputation model, and the draws from it that every scenario shares."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from epiknot import formulas
from epiknot.errors import ConvergenceError, DataError, OptionError
from epiknot.frames import FloatArray
from epiknot.joint.data.cohort import get_covariate_names, has_column
from epiknot.joint.data.specification import Terms
from epiknot.joint.data.survival import get_outcome_columns
from epiknot.joint.data.tables import KEEP_HINT, SourceTables
from epiknot.joint.dropout.patterns import Dropout, PatternSelection
from epiknot.joint.fitting import fit_cohort, read_request
from epiknot.joint.interruptible import sort_indices
from epiknot.joint.model.posterior import Measurements
from epiknot.joint.prediction import derive_person_seeds
from epiknot.joint.state import FitRequest, JointState, draw_parameters
from epiknot.seeds import create_generator, resolve_draw_seed
from epiknot.validation import validate_float

type Delta = float | Callable[[Any], Any]

_DERIVED_COLUMNS = ("time", "last_seen", "elapsed", "pattern")
# The random streams of a study.
_FIT, _PARAMETERS, _EFFECTS, _NOISE, REFITS = range(5)


def parse_specific_terms(fit: JointState, formula: str | None) -> Terms:
    """The terms that differ by pattern: by default, the intercept and the functions of time alone."""
    if formula is None:
        return ((), *(term for term in fit.model.spec.fixed if term and fit.model.fixed.is_trend(term)))
    terms = formulas.parse_formula(formula, response=False).terms
    marker_terms = {frozenset(term): term for term in ((), *fit.model.spec.fixed)}
    if not terms or any(frozenset(term) not in marker_terms for term in terms):
        term_list = " + ".join(":".join(term) or "1" for term in marker_terms.values())
        raise OptionError(f"specific={formula!r} must name terms of the marker's formula: {term_list}.")
    return tuple(marker_terms[frozenset(term)] for term in terms)


def fit_by_pattern(
    fit: JointState, labels: pd.Series, specific: Terms, selection: PatternSelection | None, seed: int
) -> JointState:
    """Refit the joint model with the ``specific`` terms interacted with the pattern, adjusting for ``selection``."""
    request, cohort, spec = fit.request, fit.posterior.cohort, fit.model.spec
    visits = request.visits.iloc[cohort.visits.rows]
    subjects = cohort.people.table
    marker, hazard = get_covariate_names(spec, visits, subjects)
    used_names = {
        *marker,
        *hazard,
        *get_outcome_columns(spec, subjects),
        *spec.get_response_columns(visits),
        spec.id,
        spec.time,
    }
    used_names |= set(
        formulas.find_columns([expression for event in spec.events for expression in event.strata], subjects)
    )
    name, indicator = _make_unique_name("pattern", used_names), _make_unique_name("dropout", used_names)
    common = [term for term in spec.fixed if term not in specific]
    pattern_terms = [(name, *term) for term in specific] if labels.nunique() > 1 else list(specific)
    terms = tuple(sorted(pattern_terms + common, key=bool))
    replaced_terms = {
        ("marker", column.name)
        for column in fit.model.fixed.columns
        if spec.fixed[column.term_index] in specific
    }
    priors = {key: prior for key, prior in request.priors.coefficients.items() if key not in replaced_terms}
    pattern_request = replace(
        request,
        spec=replace(spec, fixed=terms),
        visits=visits.drop(columns=[name, indicator], errors="ignore"),
        subjects=subjects.assign(**{name: labels.array}),
        hold=cohort.held,
        check_times=False,
        priors=replace(request.priors, coefficients=priors),
        seed=resolve_draw_seed(create_generator(seed, _FIT)),
        source=SourceTables(),
    )
    if selection is not None:
        events = tuple(replace(event, terms=(*event.terms, (indicator,))) for event in spec.events)
        indicator_request = replace(
            pattern_request,
            spec=replace(pattern_request.spec, events=events),
            subjects=pattern_request.subjects.assign(**{indicator: selection.dropped_out}),
        )
        # The hazard's own terms may cover the indicator already, or a group may have no event to estimate it.
        with suppress(DataError, ConvergenceError):
            return _fit_grouped(indicator_request, name, selection.entry)
    try:
        return _fit_grouped(
            pattern_request, name, cohort.people.entry if selection is None else selection.entry
        )
    except (DataError, ConvergenceError) as error:
        raise type(error)(
            "The model cannot be fitted with terms for each pattern. Choose other patterns, or other terms in "
            f"specific=; a covariate that the patterns determine must be left out. The fit failed with: {error}"
        ) from error


def _make_unique_name(stem: str, used_names: set[Any]) -> str:
    return next(
        name for count in range(len(used_names) + 1) if (name := stem + "_" * count) not in used_names
    )


def _fit_grouped(request: FitRequest, pattern: str, entry: FloatArray) -> JointState:
    cohort = read_request(request, grouping=(pattern,))
    return fit_cohort(
        request, replace(cohort, people=replace(cohort.people, entry=entry[cohort.people.rows]))
    )


@dataclass(frozen=True)
class Imputer:
    """The missed visits' ``rows`` and ``columns``, and the draws for them: parameters, effects and unit noise."""

    fit: JointState
    model: JointState
    dropout: Dropout
    rows: pd.DataFrame
    columns: Measurements
    parameters: FloatArray
    effects: FloatArray
    errors: FloatArray
    floor: float
    ceiling: float
    seed: int

    @classmethod
    def draw(
        cls,
        fit: JointState,
        model: JointState,
        dropout: Dropout,
        rows: pd.DataFrame,
        m: int,
        noise: bool,
        bounds: tuple[float, float],
        seed: int,
    ) -> Imputer:
        """Draw the parameters, then each person's random effects given their visits and outcome, then the noise."""
        posterior = model.posterior
        # The imputation model was given the fit's visits in the fit's order.
        missed = Measurements.from_cohort(
            model.model, posterior.cohort, sort_indices(posterior.cohort.visits.rows)[dropout.missed]
        )
        parameters = draw_parameters(
            model, m, resolve_draw_seed(create_generator(seed, _PARAMETERS)), antithetic=False
        )
        seeds = derive_person_seeds(
            resolve_draw_seed(create_generator(seed, _EFFECTS)), posterior.cohort.people.ids
        )
        effects = posterior.build_density(model.estimate.orders).draw_effects(parameters, seeds).effects
        posterior.release()
        errors = create_generator(seed, _NOISE).standard_normal((m, len(rows))) * noise
        return cls(
            fit, model, dropout, rows, missed, parameters, effects[missed.person], errors, *bounds, seed
        )

    def __getstate__(self) -> dict[str, Any]:
        request = self.fit.request
        stored = [*request.visits.columns, *request.subjects.columns, *_DERIVED_COLUMNS]
        rows = self.rows.loc[:, self.rows.columns.isin(stored)]
        if (
            has_column(rows, "time")
            and not has_column(request.visits, "time")
            and not has_column(request.subjects, "time")
        ):
            rows["time"] = self.fit.posterior.cohort.visits.time[self.dropout.missed]
        rows = rows.set_axis(self.fit.posterior.cohort.visits.rows[self.dropout.missed])
        rows.attrs = {}
        return self.__dict__ | {"rows": rows}

    @cached_property
    def unshifted(self) -> FloatArray:
        """The imputations with a delta of 0 and no bounds, by data set and missed visit."""
        columns = self.columns
        sigma = np.exp(self.parameters[:, [self.model.model.sigma_index]])
        mean = self.parameters[:, : columns.fixed.shape[1]] @ columns.fixed.T
        return np.asarray(mean + np.einsum("re,rem->mr", columns.random, self.effects) + sigma * self.errors)

    def impute(self, rates: FloatArray) -> FloatArray:
        """Return the imputations shifted by ``rates`` times the elapsed time, and clipped to the bounds."""
        return np.clip(self.unshifted + rates * self.rows["elapsed"].to_numpy(), self.floor, self.ceiling)


def evaluate_delta(name: Any, delta: Delta, rows: pd.DataFrame, *, allow_bool: bool = False) -> FloatArray:
    """Return the MNAR shift per unit of time at each missed visit. Booleans are valid only with ``allow_bool``."""
    if not callable(delta):
        if not isinstance(delta, Real):
            raise OptionError(
                f"The delta of {name!r} is {delta!r}. Give a number, or a function of the visits."
            )
        return np.full(len(rows), validate_float(f"the delta of {name!r}", delta))
    try:
        result = _call_delta(delta, rows.copy())
    except (AttributeError, KeyError) as error:
        raise OptionError(
            f"The delta of {name!r} failed with {error!r}. The missed visits have the columns {list(rows)}. "
            f"{KEEP_HINT}"
        ) from error
    if np.ndim(result) > 1 or np.size(result) not in (1, len(rows)):
        raise OptionError(
            f"The delta of {name!r} gave {np.size(result):,} values for {len(rows):,} missed visits."
        )
    if not allow_bool and pd.api.types.infer_dtype(np.ravel(result)) == "boolean":
        raise OptionError(
            f"The delta of {name!r} gave True and False; before a condition, a minus means 'not'. Multiply instead, "
            "as in -1.0 * (v.last_seen >= 60)."
        )
    try:
        rates = np.broadcast_to(np.asarray(result, dtype=np.float64), len(rows))
    except TypeError, ValueError:
        rates = np.full(len(rows), np.nan)
    if not np.isfinite(rates).all():
        label = rows.index[np.isfinite(rates).argmin()]
        raise OptionError(
            f"The delta of {name!r} gave no finite number for row {label} of the visits. It must give one for "
            f"each of the {len(rates):,} missed visits."
        )
    return rates


def _call_delta(delta: Callable[[Any], Any], rows: pd.DataFrame) -> Any:
    try:
        result = delta(rows)
    except ValueError, TypeError:  # written for one row, with `if` or `math`
        return [delta(row) for _, row in rows.iterrows()]
    # Labels may repeat, so rows are matched by position; a reordered Series is realigned.
    reordered = isinstance(result, pd.Series) and rows.index.is_unique and not result.index.equals(rows.index)
    return result.reindex(rows.index) if reordered and result.index.isin(rows.index).all() else result


def build_missed_rows(fit: JointState, dropout: Dropout, labels: pd.Series) -> pd.DataFrame:
    """The missed visits, with their person's columns, ``time``, ``last_seen``, ``elapsed`` and ``pattern``."""
    people, visits = fit.posterior.cohort.people, fit.posterior.cohort.visits
    person, time = visits.person[dropout.missed], visits.time[dropout.missed]
    rows = fit.request.read_table("visits").iloc[visits.rows[dropout.missed]].copy()
    subjects = fit.request.read_table("subjects")
    for name, values in subjects.loc[:, ~subjects.columns.duplicated()].items():
        if name not in rows or (name != fit.model.spec.time and rows[name].isna().all(axis=None)):
            rows[name] = values.array.take(people.rows[person])
    for name, values in visits.covariates.items():
        rows[name] = values.array.take(dropout.missed)
    last_seen = dropout.last_seen[person]
    rows = rows.assign(last_seen=last_seen, elapsed=time - last_seen, pattern=np.asarray(labels)[person])
    return rows if has_column(rows, "time") else rows.assign(time=time)
