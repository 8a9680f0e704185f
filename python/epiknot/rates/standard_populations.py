"""Standard populations, and how the data's age groups map to their weights."""

from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd

from epiknot import frames, validation
from epiknot.errors import DataError, OptionError
from epiknot.frames import FloatArray, IndexArray
from epiknot.rates import age_groups
from epiknot.rates.age_groups import AgeRange

STANDARDS = {
    "us2000": "2000 US standard population",
    "who": "WHO world standard population (2000-2025)",
    "segi": "Segi world standard population",
    "european2013": "2013 European standard population",
}


def standard_population(name: str) -> pd.Series:
    """The weights, by age group, of the standard ``name``: "us2000", "who", "segi" or "european2013"."""
    table = _load_standards()
    return table.weight[table.standard == validation.validate_choice("standard", name, STANDARDS)]


@cache
def _load_standards() -> pd.DataFrame:
    with files(__package__).joinpath("standards.csv").open() as file:
        return pd.read_csv(file, index_col="age")


@cache
def _read_named_standard(name: str) -> tuple[list[AgeRange], FloatArray]:
    return read_standard(standard_population(name))


def read_standard(standard: Any) -> tuple[list[AgeRange], FloatArray]:
    """Return the age ranges of the argument ``standard``, in order, and their weights with a maximum of 1."""
    if isinstance(standard, str):
        return _read_named_standard(standard)
    if isinstance(standard, list | tuple | np.ndarray | Number | None):
        raise OptionError(
            f"standard= is a {type(standard).__name__}. Give one of {', '.join(map(repr, STANDARDS))}, or weights by "
            "age group, as in {'0-44': 60, '45+': 40}."
        )
    if isinstance(standard, Mapping) and not any(map(np.ndim, standard.values())):
        standard = pd.Series(list(standard.values()), index=list(standard))
    elif not isinstance(standard, pd.Series):
        table = frames.as_frame(standard, "standard")
        if table.shape[1] != 2:
            raise OptionError(f"standard= has {table.shape[1]} columns. Give two: age group, then weight.")
        groups, raw_weights = (frames.get_column(table, name) for name in table)
        standard = raw_weights.set_axis(groups)
    standard = standard[np.array([not age_groups.is_total(label) for label in standard.index], dtype=bool)]
    if len(standard) == 0:
        raise OptionError("standard= has no age groups. Give a weight for each.")
    name = "standard" if standard.name is None else standard.name
    weights = frames.as_numbers(standard, name)
    labels = standard.index.tolist()
    frames.raise_if_any(~(weights > 0), standard, name, "is not a positive weight. Correct it")
    is_repeated = pd.Series(
        [str(age_groups.parse_label(label, "standard=")) for label in labels]
    ).duplicated()
    frames.raise_if_any(is_repeated.to_numpy(), standard, name, "is that age group's second weight. Keep one")
    indices, age_ranges = zip(*age_groups.partition_ages(labels, "standard="), strict=True)
    return list(age_ranges), weights[list(indices)] / weights.max()


def match_standard(
    age_ranges: list[AgeRange], standard: list[AgeRange], weights: FloatArray, age: Any
) -> tuple[IndexArray, FloatArray, AgeRange]:
    """Return each age range's block index, each block's normalised weight, and the standard's range used.

    A block is one of the data's groups with the standard's groups nested in it, or the reverse.
    """
    edges = np.array([standard[0].start, *(age_range.end for age_range in standard)])
    for index, age_range in enumerate(age_ranges):
        if age_range.start < edges[0] or age_range.end > edges[-1]:
            raise DataError(
                f"Column {age!r} has ages {age_range}, but the standard covers only {AgeRange(edges[0], edges[-1])}. "
                "Leave out those rows, or use another standard."
            )
        contains_edge = ((edges > age_range.start) & (edges < age_range.end)).any()
        is_last = index == len(age_ranges) - 1
        # Data that extend to age 99 or beyond omit a negligible part of the standard's open-ended group.
        end = edges[-1] if is_last and age_range.end > max(edges[-2], 99) else age_range.end
        for edge, is_outermost in ((age_range.start, index == 0), (end, is_last)):
            if edge not in edges and (is_outermost or contains_edge):
                standard_group = standard[np.searchsorted(edges, edge) - 1]
                raise DataError(
                    f"Column {age!r} has ages {age_range}, which split the standard's group {standard_group}. "
                    "Regroup the ages, use 'us2000' or 'who', which have single years, or give your own standard=."
                )
    starts = np.array([age_range.start for age_range in age_ranges])
    opens_block = np.isin(starts, edges)
    edge_indices = np.searchsorted(edges, [*starts[opens_block], age_ranges[-1].end])
    block_weights = np.add.reduceat(weights[: edge_indices[-1]], edge_indices[:-1])
    return (
        np.cumsum(opens_block) - 1,
        block_weights / block_weights.sum(),
        AgeRange(edges[edge_indices[0]], edges[min(edge_indices[-1], len(standard))]),
    )
