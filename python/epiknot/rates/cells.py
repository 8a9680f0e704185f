"""Event counts and populations, validated and tabulated by stratum and age label."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from epiknot import frames
from epiknot.errors import DataError, DataWarning, warn
from epiknot.frames import BoolArray, FloatArray, IndexArray
from epiknot.rates import age_groups

MAX_MAGNITUDE = 1e20
_NEGATIVE_MESSAGE = "is negative. If that is a code for a suppressed value, make it missing"
# The label indices of rows that belong to no age group.
_TOTAL_AGE, _UNKNOWN_AGE, _BLANK_AGE = -1, -2, -3


@dataclass(frozen=True)
class AgeTable:
    """The data by stratum (one rate) and age label, without rows of totals."""

    keys: pd.DataFrame
    labels: list[Any]
    is_present: BoolArray
    values: FloatArray
    """Events and populations, of shape (2, strata, labels)."""
    unknown_strata: IndexArray
    """The stratum of each row of unknown age."""
    unknown_events: FloatArray
    blank_populations: FloatArray
    """The population of each row of unknown age whose label is blank; NaN for the others."""

    def count_unknown_events(self, known_count: FloatArray, population: FloatArray) -> FloatArray:
        """Return each stratum's events of unknown age."""
        strata = self.unknown_strata
        events = self.unknown_events
        if len(strata) == 0:
            return np.zeros(len(self.keys))
        # A row with a blank label that has the whole population and at least all the events is a total.
        is_total = np.isclose(self.blank_populations, population[strata]) & ~(events < known_count[strata])
        if missing_count := np.count_nonzero(np.isnan(events) & ~is_total):
            warn(
                f"{missing_count:,} rows of unknown age have no count, so their rates are not corrected for them.",
                DataWarning,
            )
        weights = np.where(is_total | np.isnan(events), 0, events)
        return np.asarray(np.bincount(strata, weights, len(self.keys)), dtype=np.float64)


def tabulate_cells(
    frame: pd.DataFrame, count: Any, population: Any, age: Any, by: list[Hashable]
) -> AgeTable:
    codes, distinct = pd.factorize(frames.get_column(frame, age))
    # A missing label has code -1, which indexes the blank label at the end.
    all_labels = [*distinct.tolist(), ""]
    label_indices = np.full(len(all_labels), _TOTAL_AGE)
    labels: list[Any] = []
    for code, label in enumerate(all_labels):
        if age_groups.is_unknown(label):
            label_indices[code] = _UNKNOWN_AGE if str(label).strip() else _BLANK_AGE
        elif not age_groups.is_total(label):
            age_groups.parse_label(label, f"Column {age!r}")
            label_indices[code] = len(labels)
            labels.append(label)
    if not labels:
        raise DataError(f"Column {age!r} has no age groups. Give rows such as '0-4', '5-9', ..., '85+'.")
    group = label_indices[codes]
    stratum, keys = _assign_strata(frame, by, group != _TOTAL_AGE)
    if not (is_kept := stratum >= 0).all():
        if unassigned_count := np.count_nonzero(~is_kept & (group >= 0)):
            warn(f"{unassigned_count:,} rows lack a value in by={by!r}, and were left out.", DataWarning)
        frame, group, stratum = frame[is_kept], group[is_kept], stratum[is_kept]
    if len(keys) * len(labels) > max(20 * len(frame), 10**6):
        raise DataError(
            f"by={by!r} makes {len(keys):,} rates of {len(frame):,} rows, so nearly all lack most of the "
            f"{len(labels)} age groups. Name only the columns that identify a rate."
        )
    is_unknown = group < 0
    unknown_strata = stratum[is_unknown]
    unknown_events, blank_populations = np.empty(0), np.empty(0)
    if len(unknown_strata):
        rows = frame[is_unknown]
        is_blank = group[is_unknown] == _BLANK_AGE
        unknown_events = frames.get_numbers(rows, count)
        frames.raise_if_any(unknown_events < 0, frames.get_column(rows, count), count, _NEGATIVE_MESSAGE)
        blank_populations = np.full(len(rows), np.nan)
        blank_populations[is_blank] = frames.get_numbers(rows[is_blank], population)
        frame, group, stratum = frame[~is_unknown], group[~is_unknown], stratum[~is_unknown]
    cell_indices = stratum * len(labels) + group
    is_present = np.zeros((len(keys), len(labels)), dtype=bool)
    is_present.reshape(-1)[cell_indices] = True
    if np.count_nonzero(is_present) < len(cell_indices):
        problem = (
            "occurs twice for one rate. Add the column that tells the rows apart to by=, or sum them first"
        )
        frames.raise_if_any(pd.Index(cell_indices).duplicated(), frames.get_column(frame, age), age, problem)
    values = np.full((2, *is_present.shape), np.nan)
    for table, column in zip(values, _read_counts_and_populations(frame, count, population), strict=True):
        table.reshape(-1)[cell_indices] = column
    return AgeTable(keys, labels, is_present, values, unknown_strata, unknown_events, blank_populations)


def _assign_strata(
    frame: pd.DataFrame, by: list[Hashable], is_used: BoolArray
) -> tuple[IndexArray, pd.DataFrame]:
    """Return each row's stratum index (-1 if unused or a key is missing), and each stratum's values of ``by``."""
    stratum = np.full(len(frame), -1)
    stratum[is_used], keys = frames.factorize_groups(frame if is_used.all() else frame.loc[is_used, by], by)
    return stratum, pd.DataFrame(index=range(1)) if keys is None else keys


def _read_counts_and_populations(
    frame: pd.DataFrame, count: Any, population: Any
) -> tuple[FloatArray, FloatArray]:
    events, populations = frames.get_numbers(frame, count), frames.get_numbers(frame, population)
    for name, values in ((count, events), (population, populations)):
        frames.raise_if_any(values < 0, frames.get_column(frame, name), name, _NEGATIVE_MESSAGE)
        is_extreme = (values > MAX_MAGNITUDE) | ((values > 0) & (values < 1 / MAX_MAGNITUDE))
        frames.raise_if_any(
            is_extreme,
            frames.get_column(frame, name),
            name,
            "cannot be a number of events or people. Correct it",
        )
    problem = "leaves no one to have that row's events. Correct it"
    frames.raise_if_any(
        (populations == 0) & (events > 0), frames.get_column(frame, population), population, problem
    )
    if (events > populations).any() and np.nansum(events - populations) > 0:
        warn(
            f"Column {count!r} has more events than {population!r} has people. Check that they are not swapped, "
            "and that the populations are not in thousands.",
            DataWarning,
        )
    return events, populations
