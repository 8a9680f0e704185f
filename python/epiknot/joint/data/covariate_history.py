"""Covariates between visits, by last observation carried forward."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from epiknot import frames
from epiknot.frames import BoolArray, FloatArray, IndexArray
from epiknot.joint.data.time_comparison import is_after
from epiknot.joint.interruptible import call_interruptibly
from epiknot.schema import Column

# Some people's first visit may have been left out or missed.
_MIN_FIRST_VISIT_FRACTION = 0.9


def flag_first_rows(person: IndexArray) -> BoolArray:
    """Which entries start a new person, in an array sorted by person."""
    return np.diff(person, prepend=-1) != 0


def find_first_visit_indicators(covariates: Mapping[Any, pd.Series], person: IndexArray) -> dict[Any, Any]:
    """Of covariates sorted by person and time, those that only mark the first visit, with their later value."""
    first = flag_first_rows(person)
    indicators = {}
    for name, column in covariates.items():
        non_missing = column.notna().to_numpy()
        early = column[non_missing & first].to_numpy()
        later = column[non_missing & ~first].to_numpy()
        if (
            len(early)
            and len(later)
            and (later == later[0]).all()
            and np.mean(early != later[0]) >= _MIN_FIRST_VISIT_FRACTION
        ):
            indicators[name] = frames.to_python_scalar(later[0])
    return indicators


def fill_missing(values: pd.Series, fallback: pd.Series) -> pd.Series:
    """Fill the missing ``values`` from ``fallback``, which may hold the same covariate in another dtype."""
    if not values.hasnans:
        return values
    if values.isna().all():
        return fallback
    fallback = Column.from_series(fallback.name, values).cast(fallback)
    if isinstance(values.dtype, pd.CategoricalDtype):
        values = values.cat.set_categories(fallback.cat.categories)
    return values.fillna(fallback)


def expand_counts(counts: IndexArray) -> tuple[IndexArray, IndexArray]:
    """For groups of these sizes, each member's group and its index in the group."""
    group = np.repeat(np.arange(len(counts)), counts)
    return group, np.arange(len(group)) - (np.cumsum(counts) - counts)[group]


@dataclass(frozen=True)
class History:
    """States in which the covariates are constant. Person i has the states from ``starts[i]`` on.

    A person's first state also covers the time before their first visit. The marker and the hazards have
    a table each, since the marker prefers a column of the visits and the hazards one of the subjects.
    """

    marker: pd.DataFrame
    hazard: pd.DataFrame
    starts: IndexArray
    since: FloatArray
    _times: FloatArray
    _keys: IndexArray

    @classmethod
    def from_visits(
        cls,
        covariates: pd.DataFrame,
        person: IndexArray,
        time: FloatArray,
        subjects: pd.DataFrame,
        marker_names: list[str],
        hazard_names: list[str],
        held: Mapping[str, Any],
        visit_names: Collection[str],
    ) -> History:
        """From the covariates at the visits, and the subjects' table.

        The hazards read ``visit_names`` from the visits even if the subjects have those columns.
        """
        subject_columns = set(map(str, subjects.columns))
        time_varying = [name for name in marker_names if name not in held]
        constant = subject_columns.difference(visit_names)
        time_varying += [name for name in hazard_names if name not in constant]
        changes = np.zeros(len(person), dtype=bool)
        for name in time_varying:
            values = covariates[name].to_numpy()
            changes[1:] |= values[1:] != values[:-1]
        first = flag_first_rows(person)
        starts = np.append(0, np.cumsum(1 + np.bincount(person[changes & ~first], minlength=len(subjects))))
        subject_rows, _ = expand_counts(np.diff(starts))
        row = np.full(len(subject_rows), -1)
        row[np.isin(subject_rows, person)] = np.flatnonzero(changes | first)
        since = np.append(time, -np.inf)[row]
        since[starts[:-1]] = -np.inf

        def get_subject_values(name: str) -> pd.Series:
            return pd.Series(frames.get_column(subjects, name).array.take(subject_rows), name=name)

        def get_recorded_values(name: str) -> pd.Series:
            if name in subject_columns and not len(person):
                return get_subject_values(name)
            values = pd.Series(covariates[name].array.take(row, allow_fill=True))
            return fill_missing(values, get_subject_values(name)) if name in subject_columns else values

        marker = {name: held[name] if name in held else get_recorded_values(name) for name in marker_names}
        hazard = {
            name: get_subject_values(name) if name in constant else get_recorded_values(name)
            for name in hazard_names
        }
        index = pd.RangeIndex(len(subject_rows))
        labels = subjects.index[subject_rows]
        tables = (pd.DataFrame(columns, index=index).set_axis(labels) for columns in (marker, hazard))
        times, rank = call_interruptibly(np.unique, since, return_inverse=True)
        return cls(next(tables), next(tables), starts, since, times, subject_rows * len(times) + rank)

    def find_state(
        self, person: IndexArray, time: FloatArray, side: Literal["left", "right"] = "left", lag: float = 0.0
    ) -> IndexArray:
        """The state just before each time, or with ``side="right"`` just after.

        A time within rounding of a change counts as equal to it. ``lag`` was subtracted to compute ``time``.
        """
        if len(self._times) == 1:
            return person
        keys = person * len(self._times) + np.searchsorted(self._times, time, side=side)
        state = np.searchsorted(self._keys, keys) - 1
        if side == "left":
            return state - ~is_after(time, self.since[state], time + lag if lag else 0.0)
        following = np.minimum(state + 1, self.starts[person + 1] - 1)
        return np.where(is_after(self.since[following], time), state, following)

    def get_change_times(self, person: IndexArray) -> tuple[IndexArray, FloatArray]:
        """The times at which these people's covariates change, each with its index in ``person``."""
        index, number = expand_counts(self.starts[person + 1] - self.starts[person] - 1)
        return index, self.since[self.starts[person[index]] + 1 + number]
