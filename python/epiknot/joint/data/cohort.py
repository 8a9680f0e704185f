"""The two tables, checked, matched and put in an order that does not depend on the caller's."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from epiknot import formulas, frames
from epiknot.errors import DataError, DataWarning, FormulaError, OptionError, SizeError, warn
from epiknot.formulas.row_independence import validate_row_independence
from epiknot.frames import BoolArray, FloatArray, IndexArray
from epiknot.joint.data.covariate_history import History, fill_missing, find_first_visit_indicators
from epiknot.joint.data.ids import find_ids, rank_ids, read_ids
from epiknot.joint.data.specification import JointSpec
from epiknot.joint.data.survival import (
    encode_causes,
    evaluate_numbers,
    get_outcome_columns,
    raise_if_extreme,
    read_follow_up,
)
from epiknot.joint.data.time_checks import check_time_scales, raise_if_time_proxy
from epiknot.joint.data.time_comparison import is_after
from epiknot.joint.interruptible import sort_indices

MAX_PEOPLE = 2_000_000
MAX_VISITS = 30_000_000


@dataclass(frozen=True)
class People:
    """One entry a person. ``rows`` are positions in the caller's table, and ``table`` holds those rows."""

    table: pd.DataFrame
    rows: IndexArray
    ids: pd.Index
    entry: FloatArray
    exit: FloatArray
    cause: IndexArray

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, order: Any) -> People:
        """Some of the people, or all in another order."""
        arrays = (self.rows, self.ids, self.entry, self.exit, self.cause)
        return People(self.table.iloc[order], *(values[order] for values in arrays))


@dataclass(frozen=True)
class Visits:
    """One entry a visit, by person and time. ``marker`` is NaN where it was missed or cannot be used."""

    covariates: pd.DataFrame
    rows: IndexArray
    person: IndexArray
    time: FloatArray
    marker: FloatArray
    attended: BoolArray


@dataclass(frozen=True)
class Cohort:
    """People, their visits, and their covariates over time."""

    people: People
    visits: Visits
    history: History
    causes: tuple[Any, ...]
    held: Mapping[str, Any]
    omitted: Mapping[str, int]

    def __getstate__(self) -> dict[str, Any]:
        # Row labels may be identifiers, so a pickle holds row positions instead.
        people, visits, history = self.people, self.visits, self.history
        rows = people.rows.repeat(np.diff(history.starts))
        return self.__dict__ | {
            "people": replace(people, table=people.table.set_axis(people.rows)),
            "visits": replace(visits, covariates=visits.covariates.set_axis(visits.rows)),
            "history": replace(
                history, marker=history.marker.set_axis(rows), hazard=history.hazard.set_axis(rows)
            ),
        }

    def __deepcopy__(self, memo: Any) -> Cohort:
        return self


def read_cohort(
    spec: JointSpec,
    visits: pd.DataFrame,
    subjects: pd.DataFrame,
    hold: Mapping[str, Any] | None,
    check_times: bool = True,
    grouping: tuple[str, ...] = (),
) -> Cohort:
    """The data of a fit. People who share the ``grouping`` columns are kept together, which is faster."""
    ids, subject_rows = match_ids(spec.id, visits, subjects)
    in_hazards = (each for event in spec.events for each in event.get_covariates())
    if has_column(subjects, spec.time) and any(
        formulas.as_column(each) == str(spec.time) for each in in_hazards
    ):
        raise DataError(
            f"In the hazard, {spec.time!r} could be the subjects' column or the running time. Rename the subjects' "
            "column, and use its new name if you mean it."
        )
    marker = formulas.as_column(spec.response)
    if marker in get_covariate_names(spec, visits, subjects)[1] and not has_column(subjects, marker):
        raise FormulaError(
            f"The event formula has the marker {marker!r} as a covariate. Write value() instead."
        )
    validate_row_independence([spec.response], visits, remembered=False)
    outcomes = [
        each for event in spec.events for each in (event.entry, event.exit, event.status, *event.strata)
    ]
    validate_row_independence(filter(None, outcomes), subjects, remembered=False)
    held = _resolve_held_values(spec, visits, subjects, subject_rows, hold)
    rows, omitted = find_complete_people(
        spec, visits, subjects, subject_rows, get_outcome_columns(spec, subjects), held
    )
    table = subjects.iloc[rows]
    cause, causes = encode_causes(spec, table)
    statuses = formulas.find_columns([event.status for event in spec.events], subjects)
    for name in statuses if cause.all() else ():
        blank = frames.get_column(subjects, name)
        frames.raise_if_any(
            blank.isna().to_numpy(),
            blank,
            name,
            "is a missing event indicator, and no remaining person is censored. Code no event as 0",
        )
    people = People(table, rows, ids[rows], *read_follow_up(spec, table, cause > 0), cause)
    raise_if_extreme(people.exit, table.index, formulas.get_label(spec.events[0].exit))
    if check_times:
        check_visits(spec, visits, _index_people(people, subject_rows), people.entry, people.exit, cause)
    strata = [expression for event in spec.events for expression in event.strata]
    keys = [pd.factorize(formulas.evaluate_column(key, table), sort=True)[0] for key in (*strata, *grouping)]
    # Adjacent people with similar follow-up share their node count and baseline intervals.
    length = np.ceil(16 * (people.exit - people.entry) / (people.exit.max() - people.entry.min()))
    people = people.take(sort_indices(rank_ids(people.ids), people.exit, people.entry, length, *keys))
    cohort = build_cohort(spec, visits, people, subject_rows, causes, held, omitted)
    _check_measurements(spec, cohort, check_times)
    return cohort


def check_visits(
    spec: JointSpec,
    visits: pd.DataFrame,
    person: IndexArray,
    entry: FloatArray,
    exit: FloatArray,
    cause: IndexArray,
) -> None:
    """Raise ``DataError`` if visits and follow-up differ in time scale. ``person`` is each visit's index, or -1."""
    time = frames.get_numbers(visits, spec.time)
    observed = (person >= 0) & ~np.isnan(time) & ~np.isnan(evaluate_numbers(spec.response, visits))
    check_time_scales(spec, person[observed], time[observed], entry, exit, cause)


def _check_measurements(spec: JointSpec, cohort: Cohort, check_times: bool) -> None:
    visits = cohort.visits
    observed = ~np.isnan(cohort.visits.marker)
    raise_if_extreme(
        visits.marker, visits.covariates.index, formulas.get_label(spec.response), ", model its logarithm"
    )
    raise_if_extreme(visits.time, visits.covariates.index, str(spec.time))
    for name in cohort.history.marker.columns.difference(list(cohort.held)) if check_times else ():
        if (values := visits.covariates[name]).dtype.kind in "fiu":
            raise_if_time_proxy(
                name,
                spec.time,
                frames.as_numbers(values, name)[observed],
                visits.person[observed],
                visits.time[observed],
            )
    same = (np.diff(visits.person) == 0) & (np.diff(visits.time) == 0) & (np.diff(visits.marker) == 0)
    if same.any():
        problem = "repeats a measurement of that person and time. Drop it, unless it was measured again"
        marker = pd.Series(visits.marker, visits.covariates.index)
        warn(frames.describe_rows(1 + np.flatnonzero(same), marker, spec.response, problem), DataWarning)
    if late := cohort.omitted.get("the visit is after exit"):
        warn(
            f"{late:,} measurements came after the person's event or censoring, and were left out.",
            DataWarning,
        )


def _index_people(people: People, subject_rows: IndexArray) -> IndexArray:
    """Return each visit's index into ``people``, or -1."""
    index = np.full(max(subject_rows.max(initial=0), people.rows.max()) + 1, -1)
    index[people.rows] = np.arange(len(people))
    return index[subject_rows]


def match_ids(id: Any, visits: pd.DataFrame, subjects: pd.DataFrame) -> tuple[pd.Index, IndexArray]:
    """The subjects' ids, and the subject's row for each visit."""
    for name, size, limit in (("people", len(subjects), MAX_PEOPLE), ("visits", len(visits), MAX_VISITS)):
        if size > limit:
            raise SizeError(
                f"{size:,} {name} are past the limit of {limit:,}. Use a random sample of the people."
            )
    subject_ids, visit_ids = read_ids(subjects, id, "subjects"), read_ids(visits, id, "visits")
    problem = "is there twice. The subjects need one row a person, and come after the visits in the call"
    frames.raise_if_any(subject_ids.duplicated().to_numpy(), subject_ids, id, problem)
    ids = pd.Index(subject_ids.to_numpy())
    subject_rows = find_ids(ids, visit_ids)
    problem = "is in the visits but not in the subjects. Add that person, or drop their visits"
    frames.raise_if_any(subject_rows < 0, visit_ids, id, problem)
    return ids, subject_rows


def get_covariate_names(
    spec: JointSpec, visits: pd.DataFrame, subjects: pd.DataFrame
) -> tuple[list[str], list[str]]:
    """The columns, other than time, that the marker's and the hazards' terms read from either table."""
    labels = list(dict.fromkeys([*visits.columns, *subjects.columns]))
    both = pd.DataFrame(np.empty((0, len(labels))), columns=labels)
    # The attrs list the caller's other columns, from which an error suggests a name.
    keys = visits.attrs | subjects.attrs
    both.attrs = {key: (*visits.attrs.get(key, labels), *subjects.attrs.get(key, labels)) for key in keys}
    marker = formulas.find_columns(spec.get_marker_expressions(), both)
    terms = [each for event in spec.events for each in event.get_covariates()]
    if uncalled := [each for each in terms if each in ("value", "slope", "area") and each not in labels]:
        raise FormulaError(
            f"The data have no column {uncalled[0]!r}. For the marker's {uncalled[0]}, write {uncalled[0]}()."
        )
    hazard = formulas.find_columns(terms, both)
    return [name for name in marker if name != str(spec.time)], [
        name for name in hazard if name != str(spec.time)
    ]


def has_column(frame: pd.DataFrame, name: Any) -> bool:
    """Whether the frame has this column, under a label that may not be text."""
    return str(name) in map(str, frame.columns)


def find_complete_people(
    spec: JointSpec,
    visits: pd.DataFrame,
    subjects: pd.DataFrame,
    subject_rows: IndexArray,
    required: list[str],
    held: Mapping[str, Any],
    visit_names: Collection[str] = (),
) -> tuple[IndexArray, dict[str, int]]:
    """Return the rows with values in ``required`` and in every covariate, and the omitted counts by reason."""
    marker, hazard = get_covariate_names(spec, visits, subjects)
    strata = formulas.find_columns([each for event in spec.events for each in event.strata], subjects)
    keep = np.ones(len(subjects), dtype=bool)
    omitted = {}
    timed = (
        frames.get_column(visits, spec.time).notna().to_numpy() if len(visits) else np.zeros(0, dtype=bool)
    )
    for name in dict.fromkeys([*required, *strata, *hazard, *(name for name in marker if name not in held)]):
        non_missing = np.zeros(len(subjects), dtype=bool)
        if has_column(subjects, name):
            non_missing |= frames.get_column(subjects, name).notna().to_numpy()
        is_constant = (
            has_column(subjects, name) and name in (*required, *strata, *hazard) and name not in visit_names
        )
        if has_column(visits, name) and not is_constant:
            non_missing[subject_rows[timed & frames.get_column(visits, name).notna().to_numpy()]] = True
        if dropped := int((keep & ~non_missing).sum()):
            omitted[f"a person's {name} is missing"] = dropped
        keep &= non_missing
    if not keep.any():
        raise DataError(
            f"Nobody is left: {'; '.join(omitted)}. Fill in those columns, or drop them from the model."
        )
    return np.flatnonzero(keep), omitted


def build_cohort(
    spec: JointSpec,
    visits: pd.DataFrame,
    people: People,
    subject_rows: IndexArray,
    causes: tuple[Any, ...],
    held: Mapping[str, Any],
    omitted: Mapping[str, int],
    time_span: float = 0.0,
    visit_names: Collection[str] = (),
) -> Cohort:
    """Attach the visits up to each person's exit, and build the history of their covariates.

    ``time_span`` sets the rounding tolerance for an exit near 0 that was computed from larger times. The hazards
    read ``visit_names`` from the visits even if the subjects have those columns.
    """
    person = _index_people(people, subject_rows)
    time = frames.get_numbers(visits, spec.time)
    marker = evaluate_numbers(spec.response, visits)
    attended = ~np.isnan(marker)
    late = is_after(time, people.exit[person], time_span)
    keep = np.ones(len(visits), dtype=bool)
    omitted = dict(omitted)
    reasons = {"the visit's person is left out": person < 0, f"{spec.time} is missing": np.isnan(time)}
    for reason, dropped in (reasons | {"the visit is after exit": late}).items():
        if count := int((keep & dropped & attended).sum()):
            omitted[reason] = count
        keep &= ~dropped
    rows = np.flatnonzero(keep)
    rows = rows[sort_indices(marker[rows], time[rows], person[rows])]
    person, time, marker, attended = person[rows], time[rows], marker[rows], attended[rows]
    marker_names, hazard_names = get_covariate_names(spec, visits, people.table)
    columns = {
        name: _get_visit_values(name, visits, rows, people, person, name in visit_names)
        for name in dict.fromkeys(marker_names + hazard_names)
    }
    for name in marker_names:
        if count := int((dropped := columns[name].isna().to_numpy() & ~np.isnan(marker)).sum()):
            omitted[f"{name} is missing"] = count
            marker[dropped] = np.nan
    covariates = pd.DataFrame(columns, index=pd.RangeIndex(len(rows)))
    for name, values in columns.items():
        if values.hasnans:
            filled = (
                fill_missing(values, pd.Series(held[name], values.index, name=name))
                if name in held
                else values
            )
            grouped = filled.groupby(person)
            covariates[name] = grouped.ffill().fillna(grouped.bfill())
    history = History.from_visits(
        covariates, person, time, people.table, marker_names, hazard_names, held, visit_names
    )
    sorted_visits = Visits(covariates.set_axis(visits.index[rows]), rows, person, time, marker, attended)
    return Cohort(people, sorted_visits, history, causes, held, omitted)


def _get_visit_values(
    name: str, visits: pd.DataFrame, rows: IndexArray, people: People, person: IndexArray, prefer_visits: bool
) -> pd.Series:
    """A covariate at each visit: the visit's own value, or else the person's.

    With ``prefer_visits``, the person's value is used only if none of their visits has one.
    """
    sources = [
        (table, at) for table, at in ((visits, rows), (people.table, person)) if has_column(table, name)
    ]
    values, *others = (
        pd.Series(frames.get_column(table, name).array.take(at), name=name) for table, at in sources
    )
    if not others:
        return values
    if prefer_visits:
        return fill_missing(values, others[0].mask(np.isin(person, person[values.notna().to_numpy()])))
    return fill_missing(values, others[0])


def _resolve_held_values(
    spec: JointSpec, visits: pd.DataFrame, subjects: pd.DataFrame, subject_rows: IndexArray, hold: Any
) -> dict[str, Any]:
    names = get_covariate_names(spec, visits, subjects)[0]
    if hold is None:
        time = frames.get_numbers(visits, spec.time)
        observed = np.flatnonzero(~np.isnan(time + evaluate_numbers(spec.response, visits)))
        observed = observed[sort_indices(time[observed], subject_rows[observed])]
        columns = {
            name: frames.get_column(visits, name).iloc[observed] for name in names if has_column(visits, name)
        }
        return find_first_visit_indicators(columns, subject_rows[observed])
    if not isinstance(hold, Mapping) or any(
        not pd.api.types.is_scalar(v) or pd.isna(v) for v in hold.values()
    ):
        raise OptionError(f"hold={hold!r} must map covariates to values, as in {{'first': 0}}.")
    if unknown := [name for name in hold if str(name) not in names]:
        raise OptionError(f"hold= names {unknown[0]!r}, but the marker's covariates are {names}.")
    return {str(name): value for name, value in hold.items()}
