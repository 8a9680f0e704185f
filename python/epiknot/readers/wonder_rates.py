"""Recomputation of the rates that CDC WONDER prints as "Unreliable" or with too few decimals.

Unreliable rates have the lowest counts, so omitting them biases a trend. Coarse rounding creates steps that are
mistaken for joinpoints.
"""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epiknot.frames import BoolArray, FloatArray
from epiknot.readers.arrow_strings import contains_any, to_strings
from epiknot.readers.table import Table

_DEFAULT_RATE_UNIT = 100_000
# From this many deaths on, WONDER's limits are those of a normal distribution.
_NORMAL_LIMITS_MIN_DEATHS = 100
# Its factors for the limits of fewer are rounded to five decimals.
_FACTOR_ERROR = 1e-4
# The negligible rounding error of a rate and of its standard error, as fractions of that standard error.
_ROUNDING_TOLERANCES = 0.5, 0.25


def add_unreliable_column(table: Table) -> None:
    if flagged := _find_unreliable_cells(table):
        table["Unreliable"] = pc.if_else(np.logical_or.reduce(list(flagged.values())), "yes", "no")


def _find_unreliable_cells(table: Table) -> dict[str, BoolArray]:
    """Return a row mask for each statistic that WONDER flags as unreliable in some row."""
    columns = [table.get_column(name) for name in table.names if name in table.number_names]
    masks = {
        column.name: column.match_shape(".*unreliable.*")
        for column in columns
        if contains_any(column.raw_cells, "Uu")
    }
    return {name: mask for name, mask in masks.items() if mask.any()}


def restore_rates(table: Table, series_names: list[str]) -> None:
    """Restore each row's rates. The columns ``series_names`` identify a series."""
    flagged = _find_unreliable_cells(table)
    for name in flagged:
        if contains_any(table[name], "("):
            # Some databases print the rate beside the flag.
            table[name] = pc.replace_substring_regex(table[name], r"(\d) *\(Unreliable\)$", r"\1")
    count = table.find_column_name("Deaths", "Count")
    crude = table.find_column_name("Crude Rate")
    deaths = table.parse_numbers(count) if count else None
    if deaths is not None and crude and table.has_column("Population"):
        _restore_from_counts(table, crude, deaths, flagged, series_names)
    adjusted = table.find_column_name("Age Adjusted Rate", "Age-Adjusted Rate")
    if adjusted in flagged:
        _restore_from_limits(table, adjusted, flagged[adjusted], deaths, series_names)


def _replace_values(table: Table, name: str, rows: BoolArray, values: FloatArray) -> None:
    table[name] = pc.replace_with_mask(table[name], pa.array(rows), to_strings(pa.array(values[rows])))


def _fill_unreliable_values(
    table: Table, name: str, rows: BoolArray, values: FloatArray, source: str
) -> None:
    if (rows := rows & table.get_column(name).is_missing & np.isfinite(values)).any():
        _replace_values(table, name, rows, values)
        table.source["Unreliable rates"] = "worked out from the other figures in their rows"
        table.notes.append(
            f"{np.count_nonzero(rows):,} values of {name!r} that read 'Unreliable' were worked out from {source}. "
            "They are imprecise, but a trend without them would be biased."
        )


def _restore_from_counts(
    table: Table, crude: str, deaths: FloatArray, flagged: dict[str, BoolArray], series_names: list[str]
) -> None:
    population = table.parse_numbers("Population")
    printed = table.parse_numbers(crude)
    with np.errstate(all="ignore"):
        unit = _get_rate_unit(table, printed, deaths / population)
        rates, errors = unit * (deaths / population), unit * np.sqrt(deaths) / population
        # A rate with another denominator, as for part of a year, stays as printed.
        tolerance = 2 * table.get_column(crude).rounding_errors + _FACTOR_ERROR * printed
        differs = np.abs(rates - printed) > tolerance
        errors = np.where(differs, printed / np.sqrt(deaths), errors)
    is_fillable = _find_consistent_series(table, series_names, np.isfinite(rates - printed), differs)
    error = f"{crude} Standard Error"
    source = "their deaths and populations"
    restored = [(crude, rates, _ROUNDING_TOLERANCES[0])]
    if table.has_column(error):
        restored.append((table.resolve_name(error), errors, _ROUNDING_TOLERANCES[1]))
    else:
        table[error] = pa.array(errors, mask=~np.isfinite(errors) | (np.isnan(printed) & ~is_fillable))
        table.number_names.add(error)
    for name, values, rounding_tolerance in restored:
        printed_values = printed if name == crude else table.parse_numbers(name)
        differences = np.abs(printed_values - values)
        rounding = table.get_column(name).rounding_errors
        # Keep a printed value whose difference exceeds what rounding explains.
        is_coarse = (
            ~differs
            & (rounding > rounding_tolerance * errors)
            & (differences > 1e-12 * printed_values)
            & (differences <= 2 * rounding)
        )
        if name in flagged:
            _fill_unreliable_values(table, name, flagged[name] & is_fillable, values, source)
        if is_coarse.any():
            _replace_values(table, name, is_coarse, values)
            table.notes.append(
                f"{np.count_nonzero(is_coarse):,} values of {name!r} have too few decimals, "
                f"and were worked out from {source}."
            )


def _get_rate_unit(table: Table, printed: FloatArray, proportions: FloatArray) -> float:
    """Return the export's one rate multiplier: from its query or, if the notes were deleted, from its rates."""
    if stated := re.search(r"Rates Per: (1[0,]{1,12})", table.source.get("Query", "")):
        return float(stated[1].replace(",", ""))
    units = (printed / proportions)[(printed > 0) & (proportions > 0)]
    return float(10 ** np.round(np.log10(np.median(units)))) if len(units) else _DEFAULT_RATE_UNIT


def _find_consistent_series(
    table: Table, series_names: list[str], is_checked: BoolArray, differs: BoolArray
) -> BoolArray:
    """Return the rows of each series unless most of its checked rates differ from the recomputed ones."""
    if not differs.any():
        return np.ones(len(differs), dtype=bool)
    series = table.factorize_rows(series_names)
    return (2 * np.bincount(series, differs) <= np.bincount(series, is_checked))[series]


def _restore_from_limits(
    table: Table, name: str, flagged: BoolArray, deaths: FloatArray | None, series_names: list[str]
) -> None:
    """Recover unreliable rates from their confidence limits.

    WONDER's limits are the rate times the Poisson factors of an integer event count, which their ratio identifies.
    """
    from scipy.special import gammaincinv

    limits = [f"{name} {side} 95% Confidence Interval" for side in ("Lower", "Upper")]
    if not all(map(table.has_column, limits)):
        return
    lower, upper, printed = map(table.parse_numbers, (*limits, name))
    rounding = np.minimum(*(table.get_column(limit).rounding_errors for limit in limits))
    events = np.arange(1, _NORMAL_LIMITS_MIN_DEATHS)
    lower_factor, upper_factor = gammaincinv(events, 0.025) / events, gammaincinv(events + 1, 0.975) / events
    ratios = lower_factor / upper_factor
    with np.errstate(all="ignore"):
        nearest = np.searchsorted((ratios[1:] + ratios[:-1]) / 2, lower / upper)
        lower_factor, upper_factor = lower_factor[nearest], upper_factor[nearest]
        rates = (lower_factor * lower + upper_factor * upper) / (lower_factor**2 + upper_factor**2)
        tolerance = 2 * rounding + _FACTOR_ERROR * upper
        is_consistent = (upper > 0) & (np.abs(lower_factor * rates - lower) <= tolerance)
        # The printed rates of few deaths show whether a series' limits are of that kind.
        is_checked = np.isfinite(rates - printed) & (
            (nearest if deaths is None else deaths) < _NORMAL_LIMITS_MIN_DEATHS / 2
        )
        differs = is_checked & (np.abs(rates - printed) > 2 * tolerance)
    is_fillable = _find_consistent_series(table, series_names, is_checked, differs)
    _fill_unreliable_values(
        table, name, flagged & is_consistent & is_fillable, rates, "their confidence limits"
    )
