"""Strata grouped by their set of age labels, each set matched once to the standard population."""

from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any

import numpy as np
import pandas as pd

from epiknot.errors import DataError, DataWarning, warn
from epiknot.frames import BoolArray, FloatArray, IndexArray
from epiknot.rates import age_groups
from epiknot.rates.age_groups import AgeRange
from epiknot.rates.cells import AgeTable
from epiknot.rates.standard_populations import match_standard


@dataclass(frozen=True)
class Grouping:
    """The strata that have one set of age labels, and how those labels map to the standard."""

    strata: IndexArray
    label_indices: list[int]
    age_ranges: list[AgeRange]
    blocks: IndexArray
    weights: FloatArray
    standard_range: AgeRange
    """The ages of the standard that ``age_ranges`` cover."""
    is_truncated: bool

    def select_cells(self, values: FloatArray) -> FloatArray:
        """Return the values of these strata, in order of age."""
        if len(self.strata) < values.shape[1]:
            values = values.take(self.strata, axis=1)
        if self.label_indices != list(range(values.shape[2])):
            values = values.take(self.label_indices, axis=2)
        return values


def _split_by_labels(is_present: BoolArray) -> list[IndexArray]:
    """Return the strata that have each distinct set of age labels."""
    if is_present.all():
        return [np.arange(len(is_present))]
    packed = np.packbits(is_present, axis=1)
    codes = np.unique(packed.view(f"V{packed.shape[1]}").ravel(), return_inverse=True)[1]
    return np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])


def build_groupings(
    cells: AgeTable, standard: list[AgeRange], weights: FloatArray, age: Any, series: IndexArray
) -> list[Grouping]:
    """Match each stratum's own labels to the standard. A stratum that cannot be matched gets a warning."""
    groupings = []
    errors = []
    absent: list[tuple[int, str]] = []
    unmatched: list[tuple[int, str]] = []
    for strata in _split_by_labels(cells.is_present):
        present = np.flatnonzero(cells.is_present[strata[0]]).tolist()
        if not present:
            absent += [(stratum, "every age") for stratum in strata]
            continue
        try:
            partition = age_groups.partition_ages(
                [cells.labels[index] for index in present], f"Column {age!r}"
            )
            age_ranges = [age_range for _, age_range in partition]
            blocks, block_weights, covered_range = match_standard(age_ranges, standard, weights, age)
        except DataError as error:
            errors.append(error)
            if isinstance(error, age_groups.AgeGapError):
                absent += zip(strata.tolist(), repeat(f"ages {error.age_range}"))
            else:
                unmatched += zip(strata.tolist(), repeat(f"where: {str(error).removesuffix('.')}"))
            continue
        is_truncated = covered_range != AgeRange(standard[0].start, standard[-1].end)
        indices = [present[index] for index, _ in partition]
        groupings.append(
            Grouping(strata, indices, age_ranges, blocks, block_weights, covered_range, is_truncated)
        )
    if not groupings:
        raise (
            errors[0] if errors else DataError(f"No row has both an age group in {age!r} and values of by=.")
        )

    # A stratum without its series' youngest or oldest group has absent rows, not a truncated rate.
    first_ages, last_ages = np.full(series.max() + 1, np.inf), np.zeros(series.max() + 1)
    for grouping in groupings:
        np.minimum.at(first_ages, series[grouping.strata], grouping.standard_range.start)
        np.maximum.at(last_ages, series[grouping.strata], grouping.standard_range.end)
    complete = []
    for grouping in groupings:
        start, end = grouping.standard_range
        first, last = first_ages[series[grouping.strata]], last_ages[series[grouping.strata]]
        is_complete = (first == start) & (last == end)
        for index in np.flatnonzero(~is_complete):
            gap = AgeRange(first[index], start) if first[index] < start else AgeRange(end, last[index])
            absent.append((grouping.strata[index], f"ages {gap}"))
        complete.append(replace(grouping, strata=grouping.strata[is_complete]))
    warn_of_missing_rates(absent, "an age group has no row", cells.keys)
    warn_of_missing_rates(unmatched, "their age groups cannot be weighted", cells.keys, remedy="")
    return complete


def warn_of_missing_rates(
    failures: list[tuple[int, str]],
    reason: str,
    keys: pd.DataFrame,
    remedy: str = " Use wider age groups, or fill those cells.",
) -> None:
    if failures:
        stratum, detail = min(failures)
        key = "".join(f"{name} {values.iloc[stratum]}, " for name, values in keys.items())
        warn(
            f"{len(failures):,} of {len(keys):,} rates are missing, as {reason}. The first is {key}{detail}.{remedy}",
            DataWarning,
        )
