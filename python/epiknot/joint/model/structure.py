"""The data-dependent structure of a joint model: designs, baselines and the order of the parameters.

The parameters are the marker's coefficients; for each cause, its baselines and then its coefficients; log
sigma; and the rows of the factor of the random effects' covariance.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from epiknot import formulas, frames
from epiknot._core.joint import MAX_EFFECTS
from epiknot.errors import DataError, FormulaError, OptionError, SizeError
from epiknot.frames import BoolArray, FloatArray, IndexArray
from epiknot.joint.data.cohort import Cohort
from epiknot.joint.data.covariate_history import flag_first_rows
from epiknot.joint.data.specification import AssociationTerm, EventFormula, JointSpec
from epiknot.joint.data.time_comparison import is_after
from epiknot.joint.interruptible import call_interruptibly
from epiknot.joint.model.baseline import Baseline
from epiknot.joint.model.time_design import MAX_PARAMETERS, TimeDesign
from epiknot.schema import match_levels
from epiknot.validation import validate_float

_COLLINEARITY_TOLERANCE = 1e-9
_MAX_MAGNITUDE = 1e50
# The minimum residual SD of a random effect's column given the earlier ones: a correlation of 0.9.
_MIN_RESIDUAL_SD = 0.43


@dataclass(frozen=True)
class Coefficient:
    """One coefficient of a hazard: a column of its design, times a feature of the marker if it has an association."""

    name: str
    column: int
    association: AssociationTerm | None
    effect: int | None = None


@dataclass(frozen=True)
class Cause:
    """One cause's hazard. Its parameters start at ``first``."""

    name: Any
    formula: EventFormula
    design: TimeDesign
    baseline: Baseline
    strata: tuple[str, ...]
    coefficients: tuple[Coefficient, ...]
    first: int
    strata_levels: tuple[list[Any], ...]

    def get_baseline_indices(self, stratum: int) -> IndexArray:
        """Return the parameter indices of one stratum's baseline."""
        size = len(self.baseline.get_names())
        return self.first + stratum * size + np.arange(size)

    def get_coefficient_indices(self) -> IndexArray:
        """Return the parameter indices of the coefficients."""
        return (
            self.first + len(self.strata) * len(self.baseline.get_names()) + np.arange(len(self.coefficients))
        )

    def encode_strata(self, subjects: pd.DataFrame) -> IndexArray:
        """Each person's stratum."""
        if not self.formula.strata:
            return np.zeros(len(subjects), dtype=np.int64)
        labels = _build_stratum_labels(self.formula, subjects, self.strata_levels)
        codes = pd.Index(self.strata).get_indexer(labels)
        problem = f"the fit never saw. Use one of {list(self.strata)}"
        frames.raise_if_any(codes < 0, labels, ", ".join(self.formula.strata), problem)
        return codes.astype(np.int64)


@dataclass(frozen=True)
class ModelStructure:
    """The kernel's random effects are centred and scaled; ``rotation`` turns them into the user's.

    Random effects are normal among those event-free at ``origin``, or at entry if not ``marginal``.
    The marker is held at its value at ``earliest`` where a lag reaches further back.
    """

    spec: JointSpec
    fixed: TimeDesign
    random: TimeDesign
    rotation: FloatArray
    causes: tuple[Cause, ...]
    marginal: bool
    origin: float
    earliest: float
    end: float

    @property
    def effect_count(self) -> int:
        """The number of random effects."""
        return len(self.rotation)

    @cached_property
    def sigma_index(self) -> int:
        """The parameter index of log sigma."""
        return _get_end_index(self.causes[-1])

    @property
    def size(self) -> int:
        """The number of parameters."""
        return self.sigma_index + 1 + self.effect_count * (self.effect_count + 1) // 2

    @cached_property
    def slots(self) -> dict[tuple[int | None, int | None], int]:
        """The number of each product of parameters that a hazard or the marker's path can hold."""
        pairs: list[tuple[int | None, int | None]] = [(None, None)]
        pairs += [(index, None) for index in range(self.sigma_index)]
        for cause in self.causes:
            for index, coefficient in zip(cause.get_coefficient_indices(), cause.coefficients, strict=True):
                if coefficient.association and coefficient.effect is None:
                    pairs += [(int(index), column) for column in range(len(self.fixed.names))]
        return {pair: slot for slot, pair in enumerate(pairs)}

    def format_term(self, cause: Cause, term: str) -> str:
        """A hazard's term as the tables show it."""
        return f"{cause.name}: {term}" if len(self.causes) > 1 else term

    @cached_property
    def reported(self) -> pd.DataFrame:
        """The part, term and index of each parameter, in the order of the tables."""
        rows = [("marker", name, index) for index, name in enumerate(self.fixed.names)]
        for part in ("hazard", "association"):
            for cause in self.causes:
                for index, each in zip(cause.get_coefficient_indices(), cause.coefficients, strict=True):
                    if (each.association is None) == (part == "hazard"):
                        rows.append((part, self.format_term(cause, each.name), int(index)))
        names = self.random.names
        variances = ["sigma", *(f"sd({name})" for name in names)]
        variances += [
            f"corr({names[j]}, {names[i]})" for i, j in zip(*np.tril_indices(len(names), -1), strict=True)
        ]
        rows += [("variance", name, index) for index, name in enumerate(variances, self.sigma_index)]
        for cause in self.causes:
            for stratum, label in enumerate(cause.strata):
                for index, name in zip(
                    cause.get_baseline_indices(stratum), cause.baseline.get_names(), strict=True
                ):
                    rows.append(("baseline", self.format_term(cause, f"{name} {label}".strip()), int(index)))
        return pd.DataFrame(rows, columns=["part", "term", "parameter_index"])

    def unpack_factors(self, parameters: FloatArray) -> FloatArray:
        """The factors of the covariance of the kernel's random effects, for parameters along the last axis."""
        factors = np.zeros((*parameters.shape[:-1], self.effect_count, self.effect_count))
        factors[(..., *np.tril_indices(self.effect_count))] = parameters[..., self.sigma_index + 1 :]
        return factors

    def compute_covariances(self, parameters: FloatArray) -> FloatArray:
        """The covariance of the user's random effects."""
        factors = self.rotation @ self.unpack_factors(parameters)
        return factors @ factors.swapaxes(-1, -2)

    def transform_to_reported(self, parameters: FloatArray) -> FloatArray:
        """The parameters on the scales and in the order of :attr:`reported`."""
        values = parameters.copy()
        first = self.sigma_index
        compute_covariances = self.compute_covariances(parameters)
        below, before = np.tril_indices(self.effect_count, -1)
        sds = np.sqrt(np.diagonal(compute_covariances, axis1=-2, axis2=-1))
        products = np.maximum(sds[..., below] * sds[..., before], np.finfo(float).tiny)
        values[..., first] = np.exp(parameters[..., first])
        values[..., first + 1 :] = np.concatenate(
            [sds, compute_covariances[..., below, before] / products], axis=-1
        )
        for cause in self.causes:
            for stratum in range(len(cause.strata) if cause.baseline.kind == "weibull" else 0):
                values[..., cause.get_baseline_indices(stratum)[1]] += 1
        return values[..., self.reported["parameter_index"].to_numpy()]


def _get_end_index(cause: Cause) -> int:
    return cause.first + len(cause.strata) * len(cause.baseline.get_names()) + len(cause.coefficients)


def build_structure(
    spec: JointSpec, cohort: Cohort, baseline: str, knots: Any, marginal: bool, origin: Any
) -> ModelStructure:
    """Derive the knots, factor levels and baselines from the observed visits and the events."""
    people, visits = cohort.people, cohort.visits
    observed = np.flatnonzero(~np.isnan(visits.marker))
    if not len(observed):
        raise DataError(
            f"No value of {spec.response} is left to fit. Check the column, and that {spec.time!r} and "
            f"{spec.events[0].exit!r} are on one time scale."
        )
    covariates = visits.covariates.iloc[observed]
    times = visits.time[observed]
    fixed, random = (
        TimeDesign.from_data(terms, covariates, str(spec.time), times) for terms in (spec.fixed, spec.random)
    )
    if len(random.names) > MAX_EFFECTS:
        raise SizeError(f"{len(random.names)} random effects are past the limit of {MAX_EFFECTS}. Use fewer.")
    effects = random.bind(covariates).build_matrix(np.arange(len(observed)), times)
    rotation = _build_rotation(
        effects, flag_first_rows(visits.person[observed]), random.names, () in spec.random
    )
    start = _resolve_origin(origin, baseline, marginal, float(people.entry.min()))
    end = float(people.exit.max())
    causes: list[Cause] = []
    for cause_index in range(len(cohort.causes)):
        cause_baseline = Baseline.from_data(
            baseline, knots, start, end, people.exit[people.cause == cause_index + 1]
        )
        first = _get_end_index(causes[-1]) if causes else len(fixed.names)
        causes.append(_build_cause(spec, cohort, cause_index, cause_baseline, random.names, first))
    earliest = min(0.0, start, float(times.min()))
    model = ModelStructure(spec, fixed, random, rotation, tuple(causes), marginal, start, earliest, end)
    if model.size > MAX_PARAMETERS:
        raise SizeError(
            f"The model has {model.size:,} parameters, past the limit of {MAX_PARAMETERS}. Use fewer strata, "
            "knots or levels."
        )
    return model


def _build_rotation(
    columns: FloatArray, first: BoolArray, names: tuple[str, ...], has_intercept: bool
) -> FloatArray:
    """Return the matrix that centres the intercept at the mean first visit and scales each column to unit RMS.

    Slopes are seldom much correlated with that level, so the prior on correlations is mild there. Columns
    that are nearly collinear, such as age and its square, are also made orthogonal.
    """
    compute_gram_factor(columns, names, "random effect")
    rotation = np.eye(len(names))
    others = slice(int(has_intercept), None)
    if has_intercept:
        rotation[0, 1:] = -columns[first, 1:].mean(axis=0)
    rotation /= np.sqrt(np.mean((columns @ rotation) ** 2, axis=0))
    gram_factor = compute_gram_factor(
        columns @ rotation[:, others], names[others], "random effect"
    ) / np.sqrt(len(columns))
    if np.diag(gram_factor).min(initial=1) < _MIN_RESIDUAL_SD:
        rotation[:, others] = rotation[:, others] @ np.linalg.inv(gram_factor)
    return rotation


def _resolve_origin(origin: Any, baseline: str, marginal: bool, first_entry: float) -> float:
    start = (
        (0.0 if baseline == "weibull" and marginal else first_entry)
        if origin is None
        else validate_float("origin", origin)
    )
    if baseline == "weibull" and min(start, first_entry) < 0:
        raise DataError(
            f"A Weibull hazard starts at 0, but the times start at {min(start, first_entry):g}. Shift them."
        )
    if is_after(start, first_entry):
        raise OptionError(f"origin={origin!r} must be no later than the first entry, {first_entry:g}.")
    return min(start, first_entry)


def validate_magnitudes(columns: FloatArray, names: list[str]) -> None:
    """Raise ``DataError`` for a column whose squares and products would overflow or underflow."""
    sizes = np.maximum(columns.max(axis=0, initial=0), -columns.min(axis=0, initial=0))
    if (extreme := ~(sizes < _MAX_MAGNITUDE) | ((sizes > 0) & (sizes < 1 / _MAX_MAGNITUDE))).any():
        index = int(extreme.argmax())
        raise DataError(f"{names[index]} has values of the order of {sizes[index]:.0e}. Change its units.")


def compute_gram_factor(columns: FloatArray, names: Any, what: str) -> FloatArray:
    """The upper triangular R with R'R = X'X. A column that the earlier ones determine is an error."""
    if columns.shape[1] > MAX_PARAMETERS:
        raise SizeError(
            f"{columns.shape[1]:,} {what}s are past the limit of {MAX_PARAMETERS}. Use fewer levels."
        )
    validate_magnitudes(columns, [f"The {what} {name}" for name in names])
    gram_factor = np.zeros((columns.shape[1],) * 2)
    gram_factor[: len(columns)] = call_interruptibly(np.linalg.qr, columns, mode="r")
    if (
        is_collinear := np.abs(np.diag(gram_factor))
        <= _COLLINEARITY_TOLERANCE * np.linalg.norm(gram_factor, axis=0)
    ).any():
        raise DataError(
            f"The {what} {names[int(is_collinear.argmax())]} is constant, "
            f"or collinear with the terms before it, in these "
            "data. Remove it from the formula."
        )
    return gram_factor * np.sign(np.diag(gram_factor))[:, None]


def _build_stratum_labels(
    formula: EventFormula, subjects: pd.DataFrame, fitted_levels: tuple[list[Any], ...]
) -> pd.Series:
    labels = []
    for expression, known in zip(formula.strata, fitted_levels, strict=True):
        codes, distinct = pd.factorize(formulas.evaluate_column(expression, subjects))
        levels = match_levels(distinct.tolist(), known, expression)
        texts = [f"{level:.15g}" if isinstance(level, float) else str(level) for level in levels]
        labels.append(
            np.array([f"{formulas.get_label(expression)}={text}" for text in texts], dtype=object)[codes]
        )
    return pd.Series(sum((", " + each for each in labels[1:]), labels[0]), index=subjects.index)


def _build_cause(
    spec: JointSpec,
    cohort: Cohort,
    cause_index: int,
    baseline: Baseline,
    effects: tuple[str, ...],
    first: int,
) -> Cause:
    formula = spec.get_event_formula(cause_index)
    people = cohort.people
    history = cohort.history
    kinds = [association.kind for association in formula.associations.values()]
    labels = {
        name: association.kind if kinds.count(association.kind) == 1 else name.replace("()", "")
        for name, association in formula.associations.items()
    }
    labels |= {
        name: "random()" for name, association in formula.associations.items() if association.kind == "random"
    }
    exits = np.repeat(people.exit, np.diff(history.starts))
    design = TimeDesign.from_data(formula.terms, history.hazard, str(spec.time), exits, labels)
    time_only_terms = [term for term in formula.terms if term and design.is_trend(term)]
    if time_only_terms and baseline.kind == "spline":
        raise FormulaError(
            f"{':'.join(time_only_terms[0])} depends on time alone, which the baseline hazard covers. "
            f"Remove it, or give a "
            "person's value at entry another name."
        )
    coefficients = []
    for column, column_spec in enumerate(design.columns[1:], 1):
        name, factor = column_spec.name, column_spec.association
        association = formula.associations[factor] if factor else None
        if association and association.kind == "random":
            named = [name.replace("random()", f"random({effect})") for effect in effects]
            coefficients += [
                Coefficient(each, column, association, effect) for effect, each in enumerate(named)
            ]
        else:
            coefficients.append(Coefficient(name, column, association))
    levels = tuple(formulas.evaluate_column(each, people.table).unique().tolist() for each in formula.strata)
    strata = (
        tuple(sorted(_build_stratum_labels(formula, people.table, levels).unique()))
        if formula.strata
        else ("",)
    )
    if len(strata) > MAX_PARAMETERS:
        raise SizeError(
            f"{len(strata):,} strata are past the limit of {MAX_PARAMETERS} parameters. Use fewer."
        )
    cause = Cause(
        cohort.causes[cause_index], formula, design, baseline, strata, tuple(coefficients), first, levels
    )
    stratum = cause.encode_strata(people.table)
    for code, label in enumerate(strata):
        group = f" of {cause.name!r}" + (f" where {label}" if label else "")
        baseline.check_events(people.exit[(people.cause == cause_index + 1) & (stratum == code)], group)
    return cause
