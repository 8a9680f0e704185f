"""Directly age-standardised rates."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import gammaincinv

from epiknot import censoring, frames, validation
from epiknot.errors import DataError, DataWarning, OptionError, warn
from epiknot.frames import BoolArray, FloatArray, IndexArray
from epiknot.rates.age_groups import AgeRange
from epiknot.rates.cells import MAX_MAGNITUDE, tabulate_cells
from epiknot.rates.groupings import Grouping, build_groupings, warn_of_missing_rates
from epiknot.rates.standard_populations import read_standard

_COLUMNS = ("ages", "count", "population", "crude_rate", "rate", "se", "lower", "upper")


def age_standardise(
    data: Any,
    *,
    count: Any,
    population: Any,
    age: Any,
    standard: Any,
    by: Any = None,
    per: float = 100_000,
    level: float = 0.95,
) -> pd.DataFrame:
    """Directly age-standardised rates, with standard errors and gamma intervals.

    Parameters
    ----------
    data
        A frame with one row for each age group in each combination of ``by``.
    count, population, age
        The columns of events, of people or person-years, and of age groups such as "<1", "1-4" and "85+".
    standard
        ``"us2000"``, ``"who"``, ``"segi"`` or ``"european2013"``; or your own weights, as a mapping or series
        by age group, or a frame of two columns: age group and weight.
    by
        The columns that each rate belongs to, such as ``["sex", "year"]``.
    per, level
        The rates' unit, and the intervals' level.

    Returns
    -------
    The ``by`` columns, then ``ages count population crude_rate rate se lower upper``. Where an age group is
    absent or lacks a value, the rate is missing and a warning says so. A ``by`` column named like a result, such as
    ``rate``, becomes ``by_rate``. Events of unknown age count as in IARC's Cancer Incidence in Five Continents: the
    rate, its standard error and its limits are multiplied by all events over those of known age. If a reader marked
    counts as suppressed, ``rate Censored Min`` and ``rate Censored Max`` mark the rates that they make missing.
    """
    return compute_rates(data, count, population, age, standard, by, per=per, level=level)


def compute_rates(
    data: Any,
    count: Any,
    population: Any,
    age: Any,
    standard: Any,
    by: Any,
    *,
    per: float = 100_000,
    level: float = 0.95,
    series_columns: Sequence[Hashable] = (),
) -> pd.DataFrame:
    """As :func:`age_standardise`. Rates need the same age range only where they share ``series_columns``."""
    per = validation.validate_float("per", per, 1 / MAX_MAGNITUDE, MAX_MAGNITUDE)
    level = validation.validate_probability("level", level)
    by = [] if by is None else list(by) if isinstance(by, list | tuple) else [by]
    frame = frames.as_frame(data, "data", [count, population, age, *by, *censoring.list_bound_names(data)])
    by = _validate_by_columns(frame, by, [count, population, age])
    cells = tabulate_cells(frame, count, population, age, by)
    keys = cells.keys
    series_indices = frames.factorize_groups(keys, list(series_columns))[0]
    groupings = build_groupings(cells, *read_standard(standard), age, series_indices)
    age_labels = np.full(len(keys), None)
    known_age_count, total_population, rate, variance, max_event_weight = np.full((5, len(keys)), np.nan)
    incomplete, unpopulated = [], []
    for grouping in groupings:
        strata = grouping.strata
        age_ranges = grouping.age_ranges
        events, populations = values = grouping.select_cells(cells.values)
        incomplete += _list_gaps(np.isnan(events + populations), strata, age_ranges)
        if len(grouping.weights) < len(age_ranges):
            block_starts = np.flatnonzero(np.diff(grouping.blocks, prepend=-1))
            events, populations = np.add.reduceat(values, block_starts, axis=2)
        unpopulated += _list_gaps((populations == 0)[:, grouping.blocks], strata, age_ranges)
        # The contribution of one event in each block to the rate.
        event_weights = per * grouping.weights / np.where(populations > 0, populations, np.nan)
        rate[strata] = np.einsum("ra,ra->r", event_weights, events)
        variance[strata] = np.einsum("ra,ra,ra->r", event_weights, event_weights, events)
        max_event_weight[strata] = event_weights.max(axis=1)
        known_age_count[strata], total_population[strata] = (
            np.einsum("ra->r", events),
            np.einsum("ra->r", populations),
        )
        age_labels[strata] = str(AgeRange(age_ranges[0].start, age_ranges[-1].end))
    warn_of_missing_rates(incomplete, "an age group has no count or no population", keys)
    warn_of_missing_rates(unpopulated, "an age group has a population of 0", keys)

    unknown_count = cells.count_unknown_events(known_age_count, total_population)
    total = known_age_count + unknown_count
    if unknown_count.any():
        factor = _compute_unknown_age_factor(known_age_count, unknown_count, groupings, keys, age)
        rate, variance, max_event_weight = rate * factor, variance * factor**2, max_event_weight * factor
    columns = [age_labels, total, total_population]
    columns += [
        per * total / np.where(total_population > 0, total_population, np.nan),
        rate,
        np.sqrt(variance),
    ]
    columns += _compute_gamma_interval(rate, variance, max_event_weight, level)
    key_columns = {_get_key_name(name, by): values for name, values in keys.items()}
    results = dict(zip(_COLUMNS, columns, strict=True))
    if (is_suppressed := _find_suppressed_strata(frame, count, keys) & np.isnan(rate)).any():
        results |= censoring.build_bound_columns("rate", rate, is_suppressed)
    return pd.DataFrame(key_columns | results, index=keys.index)


def _find_suppressed_strata(frame: pd.DataFrame, count: Any, keys: pd.DataFrame) -> BoolArray:
    """Return which rows of ``keys`` have a row of ``frame`` whose ``count`` is suppressed."""
    is_suppressed = censoring.find_suppressed_rows(frame, count)
    if keys.columns.empty or not is_suppressed.any():
        return np.full(len(keys), is_suppressed.any())
    return pd.MultiIndex.from_frame(keys).isin(
        pd.MultiIndex.from_frame(frame.loc[is_suppressed, keys.columns])
    )


def _get_key_name(name: Hashable, by: list[Hashable]) -> Hashable:
    """Return the name of a ``by`` column in the result, prefixed if a result column has that name."""
    if name in _COLUMNS:
        while name in _COLUMNS or name in by:
            name = f"by_{name}"
    return name


def _validate_by_columns(frame: pd.DataFrame, by: list[Any], value_columns: list[Any]) -> list[Hashable]:
    names = list(dict.fromkeys(frames.get_column(frame, name).name for name in by))
    for name in names:
        if name in [frames.get_label(frame, other) for other in value_columns]:
            raise OptionError(f"by= has {name!r}, which is the age, count or population. Leave it out.")
    return names


def _compute_unknown_age_factor(
    known_age_count: FloatArray,
    unknown_count: FloatArray,
    groupings: list[Grouping],
    keys: pd.DataFrame,
    age: Any,
) -> FloatArray:
    """Return IARC's correction for each stratum: all its events, divided by those of known age."""
    for grouping in groupings:
        if grouping.is_truncated and (event_count := unknown_count[grouping.strata].sum()):
            raise DataError(
                f"Column {age!r} has {event_count:,.10g} events of unknown age, but its groups cover only ages "
                f"{grouping.standard_range}, so the share of those events in that range is unknown. Add the other "
                "age groups, leave out the rows of unknown age, or give a standard= of only these ages to count "
                "them all."
            )
    warn(
        f"{unknown_count.sum():,.10g} events of unknown age were distributed over the age groups of their own "
        "rates, in proportion to the events of known age.",
        DataWarning,
    )
    is_undefined = (known_age_count == 0) & (unknown_count > 0)
    undefined = [(int(stratum), "every age") for stratum in np.flatnonzero(is_undefined)]
    warn_of_missing_rates(undefined, "none of their events has a known age", keys, remedy="")
    return np.where(
        is_undefined, np.nan, 1 + unknown_count / np.where(known_age_count > 0, known_age_count, 1)
    )


def _list_gaps(is_gap: BoolArray, strata: IndexArray, age_ranges: list[AgeRange]) -> list[tuple[int, str]]:
    """Return each stratum that has a gap, with the ages of its first gap."""
    if not is_gap.any():
        return []
    has_gap, descriptions = (
        is_gap.any(axis=1),
        np.array([f"ages {age_range}" for age_range in age_ranges], dtype=object),
    )
    return list(zip(strata[has_gap].tolist(), descriptions[is_gap[has_gap].argmax(axis=1)], strict=True))


def _compute_gamma_interval(
    rate: FloatArray, variance: FloatArray, max_event_weight: FloatArray, level: float
) -> list[FloatArray]:
    """Return Fay and Feuer's gamma limits. The upper limit adds one event with the maximum weight."""

    def compute_quantile(mean: FloatArray, gamma_variance: FloatArray, probability: float) -> FloatArray:
        with np.errstate(invalid="ignore"):
            return np.where(
                mean == 0, 0, gamma_variance / mean * gammaincinv(mean**2 / gamma_variance, probability)
            )

    tail = (1 - level) / 2
    return [
        compute_quantile(rate, variance, tail),
        compute_quantile(rate + max_event_weight, variance + max_event_weight**2, 1 - tail),
    ]
