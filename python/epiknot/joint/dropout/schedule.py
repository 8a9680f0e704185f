"""Rows for the planned visits that did not take place."""

from collections.abc import Sequence
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from epiknot import frames
from epiknot.errors import DataError, OptionError, SizeError
from epiknot.frames import FloatArray, IndexArray
from epiknot.joint.data.cohort import MAX_VISITS, match_ids
from epiknot.joint.data.covariate_history import find_first_visit_indicators
from epiknot.joint.data.time_comparison import is_after, snap_times
from epiknot.joint.interruptible import sort_indices
from epiknot.joint.prediction import validate_times
from epiknot.schema import Column
from epiknot.validation import validate_float

_MIN_SAMPLE_SIZE = 20


def planned_visits(
    visits: Any,
    subjects: Any,
    *,
    id: Any,
    time: Any,
    marker: Any,
    schedule: Sequence[float],
    start: Any = None,
    count: Any = None,
    until: Any = None,
    tolerance: float | None = None,
) -> pd.DataFrame:
    """The visits, with a row whose marker is blank for each planned visit that was missed.

    Columns that never change within a person are filled in, and so is an indicator of the first visit. Others
    stay blank, and a joint model carries their last value forward.

    Parameters
    ----------
    visits, subjects
        One row a visit that took place, and one row a person.
    id, time
        The column that names people in both tables, and the visits' time.
    marker
        The column, or columns, to leave blank.
    schedule, start
        The planned times, counted from ``start``: a number or a column of the subjects. By default, from each
        person's first visit.
    count
        A column of the subjects that says how many of the planned visits each person was invited to.
    until
        A column of the subjects, such as the time of exit, after which nothing is added.
    tolerance
        A visit this close to a planned time stands for it. By default each visit stands for the nearest one.
    """
    visits = frames.as_frame(visits, "visits")
    subjects = frames.as_frame(subjects, "subjects", [id, start, count, until])
    ids, subject_rows = match_ids(id, visits, subjects)
    offsets = validate_times("schedule", schedule)
    if len(ids) * len(offsets) > MAX_VISITS:
        raise SizeError(f"{len(ids) * len(offsets):,} planned visits are past the limit of {MAX_VISITS:,}.")
    if len(offsets) < 2:
        raise OptionError(f"schedule={schedule!r} must list the planned times, as in [0, 5, 10, 15].")
    blank = [frames.get_label(visits, name) for name in (marker if isinstance(marker, list) else [marker])]
    if len(duplicates := visits.columns[visits.columns.duplicated()]):
        raise DataError(
            f"The visits have several columns called {duplicates[0]!r}. Rename or drop all but one."
        )
    times = frames.get_numbers(visits, time)
    origin = np.full(len(ids), np.nan)
    np.fmin.at(origin, subject_rows, times)
    origin = origin if start is None else _get_person_values("start", start, subjects)
    planned = origin[:, None] + offsets
    missed = np.isfinite(planned)
    if count is not None:
        missed &= np.arange(len(offsets)) < _get_person_values("count", count, subjects)[:, None]
    if until is not None:
        missed &= ~is_after(planned, _get_person_values("until", until, subjects)[:, None], origin[:, None])
    # A visit midway between two planned times stands for the earlier one.
    midpoints = (offsets[1:] + offsets[:-1]) / 2
    nearest = np.searchsorted(
        midpoints, snap_times(times - origin[subject_rows], midpoints, times, origin[subject_rows])
    )
    max_distance = np.inf if tolerance is None else validate_float("tolerance", tolerance, above=0)
    distances = np.abs(times - planned[subject_rows, nearest])
    is_matched = ~np.isnan(distances) & ~is_after(distances, max_distance, times, origin[subject_rows])
    missed[subject_rows[is_matched], nearest[is_matched]] = False
    person, visit_index = np.nonzero(missed)

    order = sort_indices(times, subject_rows)
    is_same_person = np.diff(subject_rows[order]) == 0
    is_later = np.diff(times[order]) > 0
    repeats = (np.diff(nearest[order]) == 0)[is_same_person & is_later]
    if tolerance is None and len(repeats) >= _MIN_SAMPLE_SIZE and repeats.mean() > 0.5:
        raise DataError(
            f"Most visits share their nearest planned time with another: {time!r} runs to {np.nanmax(times):.4g}, "
            f"and the schedule to {offsets[-1]:.4g}. Give them one unit; if most were unplanned, pass tolerance=."
        )
    keys = [frames.get_label(visits, id), frames.get_label(visits, time)]
    others = _get_scalar_columns(visits.drop(columns=[*keys, *blank]).iloc[order])
    constants = _get_constant_columns(others, subject_rows[order], len(ids))
    added = pd.DataFrame(
        {name: values.take(person) for name, values in constants.items()}, range(len(person))
    )
    for name, value in find_first_visit_indicators(others, subject_rows[order]).items():
        added[name] = value
    added[keys[0]] = _get_visit_ids(frames.get_column(visits, id), ids, subject_rows).take(person)
    added[keys[1]] = planned[person, visit_index]
    combined = pd.concat([visits, added] if len(person) else [visits], ignore_index=True)
    rows = sort_indices(np.append(times, planned[person, visit_index]), np.append(subject_rows, person))
    return combined.iloc[rows].reset_index(drop=True)


def _get_scalar_columns(table: pd.DataFrame) -> dict[Any, pd.Series]:
    """Return the columns by label, without those of lists or structs, whose values cannot be compared."""
    columns = {}
    for name in table.columns:
        with suppress(DataError):
            columns[name] = frames.get_column(table, name)
    return columns


def _get_constant_columns(
    columns: dict[Any, pd.Series], subject_rows: IndexArray, person_count: int
) -> dict[Any, Any]:
    """Return each person's value of the columns that never change within a person."""
    constants = {}
    for name, values in columns.items():
        codes = pd.factorize(values)[0]
        rows = np.full(person_count, -1)
        non_missing = np.flatnonzero(codes >= 0)
        rows[subject_rows[non_missing]] = non_missing
        if np.array_equal(codes[non_missing], codes[rows[subject_rows[non_missing]]]):
            constants[name] = values.array.take(rows, allow_fill=True)
    return constants


def _get_visit_ids(visit_ids: pd.Series, ids: pd.Index, subject_rows: IndexArray) -> Any:
    """Return the subjects' ``ids`` as the visits spell them, so that the added rows keep the visits' dtype."""
    rows = np.full(len(ids), -1)
    rows[subject_rows] = np.arange(len(subject_rows))
    if (rows >= 0).all():
        return visit_ids.array.take(rows)
    return Column.from_series(visit_ids.name, visit_ids).cast(pd.Series(ids)).array


def _get_person_values(option: str, argument: Any, subjects: pd.DataFrame) -> FloatArray:
    if isinstance(argument, Real):
        return np.full(len(subjects), validate_float(option, argument))
    values = frames.get_numbers(subjects, argument)
    frames.raise_if_any(
        np.isnan(values), frames.get_column(subjects, argument), argument, f"{option}= cannot use. Fill it in"
    )
    return values
