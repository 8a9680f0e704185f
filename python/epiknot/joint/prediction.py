"""Dynamic prediction: the marker's path and the cumulative incidence from a landmark."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from epiknot import formulas, frames
from epiknot._core.joint import PathSummaries
from epiknot.errors import DataError, DataWarning, OptionError, SizeError, StatisticalWarning, warn
from epiknot.frames import FloatArray, IndexArray
from epiknot.joint.data.cohort import (
    Cohort,
    People,
    build_cohort,
    find_complete_people,
    has_column,
    match_ids,
)
from epiknot.joint.data.ids import format_ids, rank_ids
from epiknot.joint.data.survival import evaluate_numbers
from epiknot.joint.data.tables import get_used_columns
from epiknot.joint.data.time_comparison import is_after
from epiknot.joint.interruptible import sort_indices
from epiknot.joint.model.hazard_design import PATH, HazardDesignBuilder
from epiknot.joint.model.kernel_arguments import HazardColumn, HazardPart
from epiknot.joint.model.posterior import Measurements
from epiknot.joint.model.structure import ModelStructure
from epiknot.joint.state import JointState, draw_parameters
from epiknot.seeds import Rng, create_generator, resolve_fit_seed
from epiknot.validation import (
    validate_bool,
    validate_choice,
    validate_float,
    validate_int,
    validate_probability,
)

MAX_PREDICTIONS = 50_000_000
MAX_TIMES = 500
MAX_DRAWS = 100_000
_DEFAULT_TIMES = 5
_MAX_RANGES_AWAY = 2
# Each node's events are divided between causes in proportion to their hazards, which needs closely spaced nodes.
_LEVEL_FOR_COMPETING = 3


@dataclass(frozen=True)
class PredictionOptions:
    """The options of :meth:`JointFit.predict`."""

    landmark: Any = None
    times: ArrayLike | None = None
    horizons: ArrayLike | None = None
    cause: Any = None
    what: str | None = None
    level: float = 0.95
    se: bool = False
    draws: int = 1000
    rng: Rng = None


def resolve_alias(name: str, value: Any, alias: str, alias_value: Any) -> Any:
    """Return whichever of an argument and its alias is not None."""
    if value is not None and alias_value is not None:
        raise OptionError(f"{alias}= is an alias of {name}=. Give only one of them.")
    return alias_value if value is None else value


def parse_options(keywords: Mapping[str, Any]) -> PredictionOptions:
    """Return the options from keyword arguments, of which ``horizon`` is an alias of ``horizons``."""
    keywords = dict(keywords)
    keywords["horizons"] = resolve_alias(
        "horizons", keywords.get("horizons"), "horizon", keywords.pop("horizon", None)
    )
    valid_names = [field.name for field in fields(PredictionOptions)]
    if unknown := [name for name in keywords if name not in valid_names]:
        raise OptionError(f"{unknown[0]}= is not an option of predict. Use some of {valid_names}.")
    return PredictionOptions(**keywords)


def resolve_tables(
    fit: JointState, visits: Any, subjects: Any, landmark: Any = None, *, outcomes: bool = False
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The used columns of the caller's tables, cast to the fit's schema, or the fit's own tables.

    ``landmark`` may name a further column of the subjects. People with no visits yet need none.
    """
    request, cohort = fit.request, fit.posterior.cohort
    extra_columns = [landmark] if isinstance(landmark, str) else []
    if visits is None and subjects is None:
        table = request.subjects
        if extra_columns and not has_column(table, landmark):
            request.check_column(landmark, "subjects")
            table = request.read_table("subjects", [*table.columns, landmark])
        return request.visits.iloc[cohort.visits.rows], table.iloc[np.sort(cohort.people.rows)]
    if subjects is None:
        raise OptionError("Give the new people's subjects table after their visits, with one row a person.")
    columns = [*get_used_columns(request.spec, "subjects", outcomes=outcomes), *extra_columns]
    table = request.schemas["subjects"].cast(subjects, columns, "subjects")
    if visits is None or (hasattr(visits, "shape") and visits.shape[0] == 0):
        return request.visits.iloc[:0], table
    # A covariate that the fit read from the subjects alone is read from the visits only if the subjects lack it.
    names = get_used_columns(request.spec, "visits")
    columns = [name for name in names if has_column(request.visits, name) or not has_column(table, name)]
    return request.schemas["visits"].cast(visits, columns, "visits"), table


def get_landmarks(landmark: Any, subjects: pd.DataFrame) -> FloatArray:
    """Each person's landmark, from one time or a column."""
    if pd.api.types.is_list_like(landmark):
        raise OptionError(
            "landmark= takes one time. To give each person their own, name a column of the subjects."
        )
    if isinstance(landmark, Real):
        return np.full(len(subjects), validate_float("landmark", landmark))
    return frames.get_numbers(subjects, landmark)


def build_landmark_cohort(fit: JointState, visits: Any, subjects: Any, landmark: Any) -> Cohort:
    """Return a cohort in which each person exits at their landmark, with the visits up to then."""
    model, spec = fit.model, fit.model.spec
    visits, subjects = resolve_tables(fit, visits, subjects, landmark)
    ids, subject_rows = match_ids(spec.id, visits, subjects)
    landmarks = None if landmark is None else get_landmarks(landmark, subjects)
    by_column = landmark is not None and not isinstance(landmark, Real)
    # A covariate that the fit read from the visits alone follows the visits here too.
    visit_names = [
        str(name) for name in fit.request.visits.columns if not has_column(fit.request.subjects, name)
    ]
    needed = [landmark] if by_column else []
    rows, omitted = find_complete_people(spec, visits, subjects, subject_rows, needed, fit.held, visit_names)
    if omitted:
        omitted_items = frames.to_python_scalar(ids.delete(rows)[0])
        raise DataError(
            f"Cannot predict for {spec.id} {omitted_items!r}: {'; '.join(omitted)}. Fill it in, or leave them out."
        )
    time = frames.get_numbers(visits, spec.time)
    observed = ~np.isnan(evaluate_numbers(spec.response, visits))
    first, last = np.full(len(ids), np.nan), np.full(len(ids), np.nan)
    np.fmin.at(first, subject_rows, time)
    np.fmax.at(last, subject_rows[observed], time[observed])
    entry = np.full(len(ids), np.nan if spec.events[0].entry else 0.0)
    if spec.events[0].entry and all(has_column(subjects, name) for name in _get_entry_columns(fit)):
        entry = evaluate_numbers(spec.events[0].entry, subjects)
    entry = np.where(np.isnan(entry), first, entry)
    if landmarks is None:
        exit = np.where(np.isnan(last), entry, last)
        problem = "has no measurement to start from. Give landmark="
        frames.raise_if_any(np.isnan(exit), frames.get_column(subjects, spec.id), spec.id, problem)
    else:
        exit = landmarks
    # Being event-free at the landmark covers the whole time since the origin.
    entry = np.fmin(model.origin if model.marginal else entry, exit)
    people = People(subjects, rows, ids, entry, exit, np.zeros(len(ids), dtype=np.int64))
    people = people.take(sort_indices(rank_ids(ids), exit))
    cohort = build_cohort(
        spec, visits, people, subject_rows, fit.causes, fit.held, {}, model.end - model.origin, visit_names
    )
    _warn_of_out_of_range_values(fit, cohort, visits)
    if omitted_items := [reason for reason in cohort.omitted if reason.endswith("is missing")]:
        warn(f"Some measurements were not used, since {' or '.join(omitted_items)} there.", DataWarning)
    for name, values in (*cohort.history.marker.items(), *cohort.history.hazard.items()):
        problem = (
            "is all that is known by the landmark. Put that covariate in the subjects, or in an earlier visit"
        )
        frames.raise_if_any(values.isna().to_numpy(), values, name, problem)
    return cohort


def _warn_of_out_of_range_values(fit: JointState, new: Cohort, visits: pd.DataFrame) -> None:
    """Warn of values far outside the fitted range, which suggest missing-value codes or other units."""
    spec, old = fit.model.spec, fit.posterior.cohort
    marker = pd.Series(new.visits.marker, new.visits.covariates.index)
    columns = {spec.response: (marker, fit.posterior.measurements.values)}
    fitted_times = np.concatenate([old.visits.time, old.people.entry, old.people.exit])
    columns[spec.time] = frames.get_column(visits, spec.time), fitted_times
    for new_table, fitted in (
        (new.history.marker, old.history.marker),
        (new.history.hazard, old.history.hazard),
    ):
        for name, values in new_table.items():
            if name not in fit.held and values.dtype.kind in "fiu" and fitted[name].dtype.kind in "fiu":
                columns.setdefault(name, (values, frames.as_numbers(fitted[name], name)))
    for name, (values, fitted) in columns.items():
        low = np.nanmin(fitted)
        high = np.nanmax(fitted)
        numbers = frames.as_numbers(values, name, infinite=True)
        if len(
            outlier_indices := np.flatnonzero(
                np.fmax(low - numbers, numbers - high) > _MAX_RANGES_AWAY * (high - low)
            )
        ):
            problem = (
                f"is far from the fit's {low:.4g} to {high:.4g}. Check its units, or make a missing value NaN"
            )
            warn(frames.describe_rows(outlier_indices, values, name, problem), DataWarning)


def _get_entry_columns(fit: JointState) -> list[str]:
    return formulas.find_columns([str(fit.model.spec.events[0].entry)], fit.request.subjects)


def validate_times(name: str, values: ArrayLike) -> FloatArray:
    """One or more finite times, sorted and without repeats."""
    try:
        times = np.unique(np.asarray(values, dtype=np.float64))
    except TypeError, ValueError:
        times = np.array([])
    if not len(times) or not np.isfinite(times).all():
        raise OptionError(f"{name}={values!r} must be one or more finite numbers.")
    return times


def build_prediction_times(
    model: ModelStructure, landmarks: FloatArray, options: PredictionOptions
) -> FloatArray:
    """Return the prediction times, with a row for each person."""
    if options.times is not None and options.horizons is not None:
        raise OptionError("Give times= or horizons=, not both.")
    if options.times is not None:
        start = np.zeros(len(landmarks))
        steps = validate_times("times", options.times)
    elif options.horizons is not None:
        start = landmarks
        steps = validate_times("horizons", options.horizons)
    else:
        ends = np.maximum(landmarks, model.end)
        return np.linspace(landmarks, ends, _DEFAULT_TIMES + 1, axis=1)[:, 1:]
    if len(steps) > MAX_TIMES or len(steps) * len(start) > MAX_PREDICTIONS:
        raise SizeError(
            f"{len(steps):,} times for {len(start):,} people are past the limit of {MAX_TIMES} times and "
            f"{MAX_PREDICTIONS:,} predictions. Predict in batches."
        )
    return start[:, None] + steps


def get_cause_indices(causes: tuple[Any, ...], cause: Any) -> list[int]:
    """Return the index of ``cause``, or all indices if it is None."""
    if cause is not None and (not pd.api.types.is_scalar(cause) or cause not in causes):
        raise OptionError(f"cause={cause!r} is not in the model. Use one of {list(causes)}.")
    return list(range(len(causes))) if cause is None else [causes.index(cause)]


def derive_person_seeds(seed: int, ids: pd.Index) -> NDArray[np.uint64]:
    """A seed for each person, which does not depend on who else is there."""
    return pd.util.hash_array(format_ids(ids).to_numpy(dtype=object), categorize=False) ^ np.uint64(seed)


def _draw_mixture(fits: Sequence[JointState], count: int, seed: int) -> FloatArray:
    """Return equally many draws from each fit, with the between-fit variance inflated as in Rubin's rules."""
    m = len(fits)
    draws = np.array(
        [
            draw_parameters(fit, -(-count // m), int(create_generator(seed, index).integers(2**63)))
            for index, fit in enumerate(fits)
        ]
    )
    if m > 1:
        centres = np.array([fit.parameters for fit in fits])
        draws += (np.sqrt((m + 1) / (m - 1)) - 1) * (centres - centres.mean(axis=0))[:, None]
    return np.concatenate(draws)


def simulate_paths(
    fits: Sequence[JointState], cohort: Cohort, times: FloatArray, options: PredictionOptions
) -> PathSummaries:
    """The mean, SD and limits by person, time, and the marker then each cause. Several fits are mixed evenly."""
    fit = fits[0]
    model = fits[0].model
    seed = resolve_fit_seed(options.rng)
    level = validate_probability("level", options.level)
    count = validate_int("draws", options.draws, 20, MAX_DRAWS)
    draws = _draw_mixture(fits, count, seed)
    builder = HazardDesignBuilder(model, cohort, max(1, fit.estimate.orders.time), float(times.max()))
    cause_indices = list(range(len(model.causes)))
    time_order = max(builder.level, _LEVEL_FOR_COMPETING * (len(cause_indices) > 1))

    def build_future_parts(batch: IndexArray) -> list[HazardPart]:
        person = np.repeat(batch, times.shape[1])
        at = times[batch].ravel()
        fixed, random = builder.build_marker_columns(cohort.history.find_state(person, at, "right"), at)
        columns = [HazardColumn(0, model.slots[index, None], values) for index, values in fixed]
        columns += [HazardColumn(1 + effect, model.slots[None, None], values) for effect, values in random]
        parts = [HazardPart(PATH, np.arange(len(batch) + 1) * times.shape[1], None, columns)]
        edges = np.maximum(
            np.column_stack([cohort.people.exit[batch], times[batch]]), cohort.people.exit[batch, None]
        )
        for step in range(times.shape[1]):
            nodes = builder.build_nodes(batch, edges[:, step], edges[:, step + 1], cause_indices, time_order)
            parts += [builder.build_part(PATH + 1 + step, cause, batch, nodes) for cause in cause_indices]
        return parts

    posterior = replace(fit.posterior, cohort=cohort, measurements=Measurements.from_cohort(model, cohort))
    density = posterior.build_density(fit.estimate.orders, builder.pack(build_future_parts))
    return density.predict_paths(
        draws, derive_person_seeds(seed, cohort.people.ids), level=level, cause_count=len(cause_indices)
    )


def predict_scenarios(
    fits: Mapping[Any, Sequence[JointState]], visits: Any, subjects: Any, options: PredictionOptions
) -> pd.DataFrame:
    """The table of :meth:`JointFit.predict` for each scenario's fits, in the order of the subjects."""
    fit = next(iter(fits.values()))[0]
    causes = get_cause_indices(fit.causes, options.cause)
    with_se = validate_bool("se", options.se)
    if options.what is not None:
        validate_choice("what", options.what, ("risk", "marker"))
    if visits is None and subjects is None and options.landmark is not None:
        visits, subjects = _select_event_free(fit, options.landmark)
    cohort = build_landmark_cohort(fit, visits, subjects, options.landmark)
    options = replace(options, rng=resolve_fit_seed(options.rng))
    people = cohort.people
    times = build_prediction_times(fit.model, cohort.people.exit, options)
    model = fit.model
    ahead = times.max(axis=1) > people.exit
    if (
        outside := is_after(times.max(axis=1), model.end) | (ahead & is_after(model.origin, people.exit))
    ).any():
        warn(
            f"Follow-up runs from {model.origin:g} to {model.end:g}, so predictions for {outside.sum():,} of "
            f"{len(outside):,} people, from {people.exit[outside].min():g} to {times[outside].max():g}, "
            f"extrapolate the "
            "marker's trend and the baseline hazard beyond the data.",
            StatisticalWarning,
        )
    order = np.argsort(people.rows)
    tables = []
    keys = {
        "id": people.ids[order].repeat(times.shape[1] * len(causes)),
        "time": times[order].repeat(len(causes)),
    }
    if not isinstance(options.landmark, Real):
        keys["landmark"] = people.exit[order].repeat(times.shape[1] * len(causes))
    if len(causes) > 1:
        keys["cause"] = np.tile(np.array(fit.causes, dtype=object), times.size)
    for states in fits.values():
        paths = simulate_paths(states, cohort, times, options)
        table = dict(keys)
        for name, indices in (("marker", [0] * len(causes)), ("risk", [1 + cause for cause in causes])):
            mean, sd, lower, upper = (
                values[order][:, :, indices].ravel()
                for values in (paths.mean, paths.sd, paths.lower, paths.upper)
            )
            table |= {name: mean} | ({f"{name}_se": sd} if with_se else {})
            table |= {f"{name}_lower": lower, f"{name}_upper": upper}
        if options.what is not None:
            suffixes = ("se", "lower", "upper") if with_se else ("lower", "upper")
            table["estimate"] = table[options.what]
            table |= {suffix: table[f"{options.what}_{suffix}"] for suffix in suffixes}
        tables.append(pd.DataFrame(table))
    return concat_scenarios(list(fits), tables)


def _select_event_free(fit: JointState, landmark: Any) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the fitted tables without the people whose event occurred by ``landmark``."""
    visits, subjects = resolve_tables(fit, None, None, landmark)
    people = fit.posterior.cohort.people
    landmarks = get_landmarks(landmark, subjects)[np.argsort(np.argsort(people.rows))]
    is_event_free = (people.cause == 0) | is_after(people.exit, landmarks)
    return visits[is_event_free[fit.posterior.cohort.visits.person]], subjects[
        is_event_free[np.argsort(people.rows)]
    ]


def concat_scenarios(names: list[Any], tables: list[pd.DataFrame]) -> pd.DataFrame:
    """The tables stacked, with their names in a first column."""
    stacked = pd.concat(tables, ignore_index=True)
    stacked.insert(0, "scenario", pd.Series(names).repeat([len(table) for table in tables]).to_numpy())
    return stacked


def compute_baseline_hazard(
    fit: JointState, times: ArrayLike | None, level: float, compute_offsets: Any = None
) -> pd.DataFrame:
    """Return the baseline's median and limits. ``compute_offsets(cause_index, draws)`` is added to its log."""
    model = fit.model
    tables = []
    start = float(fit.posterior.cohort.people.entry.min())
    grid = np.linspace(start, model.end, 201)[1:] if times is None else validate_times("times", times)
    draws = draw_parameters(fit, 4000, fit.seed)
    for cause_index, cause in enumerate(model.causes):
        for stratum, label in enumerate(cause.strata):
            log_hazards = draws[:, cause.get_baseline_indices(stratum)] @ cause.baseline.evaluate_basis(grid)
            log_hazards += 0 if compute_offsets is None else compute_offsets(cause_index, draws)
            lower, median, upper = np.exp(
                np.quantile(log_hazards, [(1 - level) / 2, 0.5, (1 + level) / 2], axis=0)
            )
            columns = {"cause": cause.name, "stratum": label, "time": grid}
            tables.append(pd.DataFrame(columns | {"hazard": median, "lower": lower, "upper": upper}))
    return pd.concat(tables, ignore_index=True)
